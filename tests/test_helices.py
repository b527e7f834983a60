"""Helical segments: symmetry, polarity and metadata columns."""

import mrcfile
import numpy as np
import pytest
from helpers import read_posteriors

import scipion_mlf
from scipion_mlf.algorithms.analysis.partition_metrics import (
    compute_contingency_table,
    compute_matched_accuracy,
)
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, center_origin
from scipion_mlf.algorithms.imaging.helix import HelicalSymmetrizer
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.jobs.context import open_job
from scipion_mlf.options import Classify2dOptions
from scipion_mlf.tests.synthetic import Filament, compute_correlation, simulate_segments

TUBE_DIAMETER = 95


def compute_polarity_agreement(directory, dataset, selection=slice(None)):
    polarities = (
        ParticleTable(directory / "particles.star").columns.parse_numbers("mlfPolarity") > 0
    )
    return compute_matched_accuracy(
        compute_contingency_table(polarities[selection].astype(int), dataset.is_reversed[selection])
    )


def test_helical_symmetrization_denoises_and_its_parameters_are_recovered(rng):
    volume = Filament(65).render_volume(40)
    symmetrizer = HelicalSymmetrizer(VolumeGrid(40, 3), 0.4)
    half_maps = volume + 2 * volume.std() * rng.standard_normal((2, *volume.shape))
    central_slab = np.s_[8:-8]
    symmetrized = symmetrizer.impose_symmetry(half_maps[0], np.array([65, 0.03]))
    assert (
        compute_correlation(
            center_origin(symmetrized)[central_slab], center_origin(volume)[central_slab]
        )
        > 0.9
    )
    opposite_hand = symmetrizer.impose_symmetry(volume, np.array([-65, 0.03]))
    assert (
        compute_correlation(
            center_origin(opposite_hand)[central_slab], center_origin(volume)[central_slab]
        )
        < 0.7
    )
    parameters = np.array([66, 0.031])
    for _ in range(30):  # each step is regularised towards its starting value
        parameters = symmetrizer.refine_symmetry(half_maps, parameters)
    np.testing.assert_allclose(parameters, [65, 0.03], 4e-3)


def test_twist_rise_and_handedness_match_relion(tmp_path, run_relion):
    volume = center_origin(Filament(65).render_volume(40))
    write_mrc(tmp_path / "helix.mrc", volume, 5)
    arguments = "--twist 65 --rise 6 --angpix 5 --cyl_outer_diameter 120 --z_percentage 0.3"
    run_relion(f"relion_helix_toolbox --impose --i helix.mrc --o imposed.mrc {arguments}", tmp_path)
    assert compute_correlation(mrcfile.read(tmp_path / "imposed.mrc")[10:-10], volume[10:-10]) > 0.9


def test_two_twists_and_their_polarities_are_recovered_from_one_initial_estimate(tmp_path, rng):
    dataset = simulate_segments(tmp_path, rng, [65, 68])
    options = {"helix": (66.5, 6.1), "helix_search": 6, "classes": 2, "diameter": TUBE_DIAMETER}
    report = scipion_mlf.classify3d(dataset.star, tmp_path / "run", max_resolution=16, **options)
    assert dataset.compute_purity(read_posteriors(tmp_path / "run").argmax(axis=1)) > 0.95
    parameters = sorted((entry["twist"], entry["rise"]) for entry in report["classes"][:2])
    np.testing.assert_allclose(parameters, [[65, 6], [68, 6]], 0.01)
    for label in 0, 1:
        assert compute_polarity_agreement(tmp_path / "run", dataset, dataset.labels == label) > 0.95


def test_2d_classes_are_horizontal_with_one_polarity_per_filament(tmp_path, rng):
    dataset = simulate_segments(tmp_path, rng, [65])
    report = scipion_mlf.classify2d(dataset.star, tmp_path / "run", helical=True, classes=3)
    assert abs(report["diameter"] - TUBE_DIAMETER) < 25
    columns = ParticleTable(tmp_path / "run/particles.star").columns
    psi_deviation = np.radians(
        columns.parse_numbers("rlnAnglePsi") - columns.parse_numbers("rlnAnglePsiPrior")
    )
    assert np.cos(psi_deviation).min() > 0.9
    assert compute_polarity_agreement(tmp_path / "run", dataset) > 0.9


def test_filament_stays_in_one_fold_and_missing_columns_are_reported(tmp_path, rng):
    dataset = simulate_segments(tmp_path, rng, [65], 8, 25)
    options = Classify2dOptions(helical=True)
    for removed_label, group_size in (None, 25), ("rlnHelicalTubeID", 50):
        ParticleTable(dataset.star).write_star(
            dataset.star, None, dataset.pixel_size, {removed_label: []}
        )
        with open_job(dataset.star, options, tmp_path, TUBE_DIAMETER) as (data, _, _):
            folds = data.particles.cv_fold_index.reshape(-1, group_size)
        assert (folds == folds[:, :1]).all()
        assert set(folds[:, 0]) == {0, 1, 2, 3}
    ParticleTable(dataset.star).write_star(
        dataset.star, None, dataset.pixel_size, {"rlnAnglePsiPrior": []}
    )
    with pytest.raises(scipion_mlf.InputError, match="rlnAnglePsiPrior is missing"):
        scipion_mlf.classify2d(dataset.star, tmp_path / "run", helical=True)
