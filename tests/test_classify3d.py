"""MLF3D recovers the ground truth of synthetic data."""

import json
from pathlib import Path

import mrcfile
import numpy as np
import pytest
from helpers import (
    read_class_numbers,
    read_dataset_images,
    read_posteriors,
    read_result_poses,
    write_map_file,
    write_variant,
)

from scipion_mlf.algorithms.imaging.fourier import center_origin, get_fourier_sampling
from scipion_mlf.algorithms.imaging.poses import (
    convert_eulers_to_rotations,
    convert_rotations_to_eulers,
)
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.checkpoint import load_state
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import read_star
from scipion_mlf.tests.synthetic import (
    compute_correlation,
    create_two_states,
    simulate_dataset,
    symmetrize_phantom,
)


def assert_recovered(dataset, directory, min_purity=0.95, max_degrees=5, symmetry="C1"):
    assert dataset.compute_purity(read_class_numbers(directory)) > min_purity
    assert (
        np.median(dataset.compute_angular_errors(read_result_poses(directory).rotations, symmetry))
        < max_degrees
    )


def resolve_images(rows, directory):
    """Return each row's image number and absolute stack path, resolved against `directory`."""
    parts = (name.split("@", 1) for name in rows.get_strings("rlnImageName"))
    return [(int(number), (directory / path).resolve()) for number, path in parts]


def test_classes_poses_and_difference_map_are_recovered(mixture, finished_run):
    assert_recovered(mixture, finished_run)
    assert np.median(np.abs(read_result_poses(finished_run).origins - mixture.poses.origins)) < 0.4
    bound_number = np.bincount(read_class_numbers(finished_run)[mixture.labels == 1]).argmax()
    with_ligand, without_ligand = (
        mrcfile.read(finished_run / f"class_00{number}.mrc")
        for number in (bound_number, 3 - bound_number)
    )
    assert compute_correlation(without_ligand, mixture.render_volume(0)) > 0.88
    # The maps have the images' intensity scale, and the ligand does not leak into the other class.
    ligand = mixture.render_volume(1) - mixture.render_volume(0)
    amplitude = np.sum((with_ligand - without_ligand) * ligand) / np.sum(ligand**2)
    assert amplitude == pytest.approx(1, abs=0.2)


def test_median_map_correlation_over_three_datasets_exceeds_0_9(classify_mixture, tmp_path):
    """The 600 particles of `mixture` give only 0.89 to 0.91, depending on the seed."""
    correlations = []
    for seed in (1, 2, 3):
        rng = np.random.default_rng(seed)
        dataset = simulate_dataset(tmp_path / f"input_{seed}", rng, create_two_states(rng), 900)
        directory = tmp_path / f"run_{seed}"
        classify_mixture(directory, dataset.star, reference=dataset.reference)
        number = np.bincount(read_class_numbers(directory)[dataset.labels == 0]).argmax()
        unbound_map = mrcfile.read(directory / f"class_{number:03d}.mrc")
        correlations.append(compute_correlation(unbound_map, dataset.render_volume(0)))
    assert np.median(correlations) > 0.9, correlations


def test_outputs_are_consistent_and_preserve_the_input_columns(mixture, finished_run):
    posteriors = read_posteriors(finished_run)
    report = json.loads((finished_run / "report.json").read_text())
    output_rows, input_rows = (
        read_star(star_path)["particles"]
        for star_path in (finished_run / "particles.star", mixture.star)
    )
    for label in set(input_rows.columns) - {"rlnImageName"}:
        assert output_rows.get_strings(label) == input_rows.get_strings(label), label
    # The output may name the stack by another path, which works from the working directory.
    assert resolve_images(output_rows, Path()) == resolve_images(input_rows, mixture.star.parent)
    np.testing.assert_allclose(posteriors.sum(axis=1), 1, atol=1e-5)
    np.testing.assert_array_equal(posteriors.argmax(axis=1) + 1, read_class_numbers(finished_run))
    np.testing.assert_allclose(
        output_rows.parse_numbers("mlfClassProbability"), posteriors.max(axis=1), atol=1e-5
    )
    np.testing.assert_allclose(
        [entry["share"] for entry in report["classes"]], posteriors.mean(axis=0), atol=1e-5
    )
    first, last = report["iterations"][0], report["iterations"][-1]
    assert report["converged"]
    assert last["log_likelihood"] > first["log_likelihood"]
    assert last["limit"] < first["limit"] / 2


def test_posteriors_are_calibrated_at_low_snr(classify_mixture, tmp_path, rng):
    dataset = simulate_dataset(tmp_path, rng, create_two_states(rng), 2500, snr=0.06)
    report = classify_mixture(tmp_path / "out", dataset.star, reference=dataset.reference)
    purity = dataset.compute_purity(read_class_numbers(tmp_path / "out"))
    assert 0.75 < purity < 0.96
    assert report["confidence"] == pytest.approx(purity, abs=0.03)


def test_rare_state_is_recovered(classify_mixture, tmp_path, rng):
    dataset = simulate_dataset(tmp_path, rng, create_two_states(rng), 1500, shares=[0.92, 0.08])
    report = classify_mixture(tmp_path / "out", dataset.star, reference=dataset.reference)
    assert dataset.compute_purity(read_class_numbers(tmp_path / "out")) > 0.98
    assert min(entry["share"] for entry in report["classes"]) == pytest.approx(
        dataset.labels.mean(), abs=0.02
    )


@pytest.mark.parametrize("symmetry", ["C1", "D2"])
def test_pure_noise_gains_no_resolution_from_the_reference(
    classify_mixture, mixture, tmp_path, rng, symmetry
):
    star_path = write_variant(mixture, tmp_path, rng.standard_normal((600, 32, 32)))
    volume = center_origin(symmetrize_phantom(mixture.states[0], symmetry).render_volume(32))
    options = {"reference": write_map_file(tmp_path, volume, mixture.pixel_size), "low_pass": 40}
    report = classify_mixture(tmp_path / "out", star_path, symmetry=symmetry, **options)
    assert all(entry["resolution"] >= 40 for entry in report["classes"])
    assert report["scoring_limit"] >= 40
    assert "reference bias" in " ".join(report["warnings"])


@pytest.mark.parametrize("symmetry", ["C5", "D3", "T", "O", "I"])
def test_symmetric_particles_are_aligned(classify_mixture, tmp_path, rng, symmetry):
    subunit = GaussianPhantom.create_random_cluster(
        rng, np.array([0.22, 0.05, 0.14]), 0.1, {"C5": 25, "D3": 20, "I": 2}.get(symmetry, 6)
    )
    dataset = simulate_dataset(
        tmp_path, rng, [symmetrize_phantom(subunit, symmetry)], 300, 40, snr=0.5
    )
    options = {"reference": dataset.reference, "classes": 1, "symmetry": symmetry, "low_pass": 25}
    classify_mixture(tmp_path / "out", dataset.star, **options)
    assert_recovered(dataset, tmp_path / "out", max_degrees=3, symmetry=symmetry)
    assert (
        compute_correlation(mrcfile.read(tmp_path / "out/class_001.mrc"), dataset.render_volume())
        > 0.93
    )


@pytest.mark.parametrize("tilt_range", [(60, 120), (88, 92)])
def test_views_stay_within_the_tilt_range(classify_mixture, tmp_path, rng, tilt_range):
    eulers = rng.uniform([-180, tilt_range[0], -180], [180, tilt_range[1], 180], (400, 3))
    state = symmetrize_phantom(
        GaussianPhantom.create_random_cluster(rng, np.array([0.15, 0, 0]), 0.2, 30), "C3"
    )
    dataset = simulate_dataset(
        tmp_path, rng, [state], 400, rotations=convert_eulers_to_rotations(eulers)
    )
    options = {"reference": dataset.reference, "classes": 1, "symmetry": "C3", "low_pass": 30}
    classify_mixture(tmp_path / "out", dataset.star, view_tilt=tilt_range, **options)
    assert_recovered(dataset, tmp_path / "out", symmetry="C3")
    estimated_tilts = convert_rotations_to_eulers(read_result_poses(tmp_path / "out").rotations)[
        :, 1
    ]
    assert (
        tilt_range[0] - 0.01
        <= estimated_tilts.min()
        <= estimated_tilts.max()
        <= tilt_range[1] + 0.01
    )


def test_solvent_mask_is_applied_to_the_alignment_maps(classify_mixture, mixture, tmp_path):
    left_half = np.broadcast_to(np.arange(48) < 24, (48, 48, 48))
    classify_mixture(
        tmp_path / "out",
        mask=write_map_file(tmp_path, left_half, mixture.pixel_size * 32 / 48),
        iterations=2,
    )
    alignment_maps = center_origin(load_state(tmp_path / "out/checkpoint.npz").model.maps)
    center_index = alignment_maps.shape[-1] // 2
    assert np.abs(alignment_maps[..., center_index + 2 :]).max() < 0.03 * alignment_maps.max()


@pytest.mark.parametrize("factor", [1e-3, 1e3, -1])
def test_result_is_independent_of_the_reference_grid_and_intensity_scale(
    classify_mixture, mixture, finished_run, tmp_path, factor
):
    reference = factor * (np.pad(center_origin(mixture.states[0].render_volume(45)), 5) + 0.01)
    report = classify_mixture(
        tmp_path / "out",
        reference=write_map_file(tmp_path, reference, mixture.pixel_size * 32 / 45),
    )
    agreement = np.mean(read_class_numbers(tmp_path / "out") == read_class_numbers(finished_run))
    assert max(agreement, 1 - agreement) > 0.98
    assert ("contrast" in " ".join(report["warnings"])) == (factor < 0)


@pytest.mark.parametrize("class_count", [None, 3])
def test_multiple_references_separate_different_molecules(
    classify_mixture, tmp_path, rng, class_count
):
    molecules = [
        GaussianPhantom.create_random_molecule(rng),
        GaussianPhantom.create_random_molecule(rng),
    ]
    dataset = simulate_dataset(tmp_path, rng, molecules, shares=[0.7, 0.3])
    references = [
        dataset.reference,
        write_map_file(tmp_path, 50 * dataset.render_volume(1), dataset.pixel_size),
    ]
    report = classify_mixture(
        tmp_path / "out", dataset.star, reference=references, classes=class_count
    )
    assert len(report["classes"]) == (class_count or 2)
    assert np.mean((read_class_numbers(tmp_path / "out") == 2) == dataset.labels) > 0.98


def test_phase_flipped_images_are_not_flipped_twice(classify_mixture, mixture, tmp_path):
    sampling = get_fourier_sampling(32, 15)
    ctf = (
        ParticleTable(mixture.star)
        .read_ctf()
        .evaluate_transfer(np.arange(600), sampling, mixture.pixel_size)
    )
    flipped = sampling.compute_inverse_fft(
        sampling.compute_fft(read_dataset_images(mixture)) * np.sign(ctf)
    )
    classify_mixture(
        tmp_path / "by_option", write_variant(mixture, tmp_path / "a", flipped), phase_flipped=True
    )
    flagged_path = write_variant(
        mixture, tmp_path / "b", flipped, {"rlnCtfDataArePhaseFlipped": [1]}
    )
    classify_mixture(tmp_path / "by_column", flagged_path)
    assert_recovered(mixture, tmp_path / "by_option")
    np.testing.assert_array_equal(
        read_posteriors(tmp_path / "by_option"), read_posteriors(tmp_path / "by_column")
    )


def test_optics_groups_and_phase_shifts_are_applied(classify_mixture, tmp_path, rng):
    is_odd = np.arange(600) % 2
    columns = {
        "rlnVoltage": np.where(is_odd, "100", "300"),
        "rlnPhaseShift": np.where(is_odd, "0", "100"),
    }
    dataset = simulate_dataset(tmp_path / "input", rng, create_two_states(rng), snr=0.6, **columns)
    optics = {
        name: [*values, *values]
        for name, values in read_star(dataset.star)["optics"].columns.items()
    }
    optics.update(rlnOpticsGroup=[7, 3], rlnVoltage=[100, 300])
    star_path = write_variant(
        dataset, tmp_path, None, optics, rlnVoltage=None, rlnOpticsGroup=3 + 4 * is_odd
    )
    classify_mixture(tmp_path / "out", star_path, reference=dataset.reference)
    assert_recovered(dataset, tmp_path / "out")


def test_unnormalized_images_give_the_same_classes(
    classify_mixture, mixture, finished_run, tmp_path, rng
):
    factor = 10 ** rng.uniform(-2, 6, (600, 1, 1))
    offset = rng.uniform(0, 5, (600, 1, 1))
    classify_mixture(
        tmp_path / "out",
        write_variant(mixture, tmp_path, factor * (read_dataset_images(mixture) + offset)),
    )
    assert np.mean(read_class_numbers(tmp_path / "out") == read_class_numbers(finished_run)) > 0.98


@pytest.mark.parametrize("scale", ["micrograph", "particle"])
def test_intensity_scale_is_recovered(classify_mixture, tmp_path, rng, scale):
    expected = np.repeat(rng.uniform(0.6, 1.4, 12), 50)
    dataset = simulate_dataset(
        tmp_path / "input", rng, create_two_states(rng)[:1], rlnCtfScalefactor=expected.astype(str)
    )
    star_path = write_variant(dataset, tmp_path, rlnCtfScalefactor=None)
    classify_mixture(
        tmp_path / "out", star_path, reference=dataset.reference, classes=1, scale=scale
    )
    fitted = load_state(tmp_path / "out/checkpoint.npz").model.scale
    assert compute_correlation(fitted, expected) > (0.95 if scale == "micrograph" else 0.6)


def test_large_dataset_starts_with_a_subset_and_ends_with_all_particles(
    classify_mixture, tmp_path, rng, monkeypatch
):
    monkeypatch.setattr("scipion_mlf.algorithms.em.config.INITIAL_SUBSET_SIZE", 400)
    dataset = simulate_dataset(tmp_path, rng, create_two_states(rng), 1200)
    report = classify_mixture(tmp_path / "out", dataset.star, reference=dataset.reference)
    assert {record["particles"] for record in report["iterations"]} == {400, 1200}
    assert_recovered(dataset, tmp_path / "out")
