"""Variance maps, eigenvolumes and coordinates recover simulated variability without artefacts."""

import mrcfile
import numpy as np
import pytest
from helpers import read_class_numbers, write_map_file, write_posed_variant
from scipy.spatial.transform import Rotation

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.algorithms.analysis.variability.moments import CovarianceEquations
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, center_origin
from scipion_mlf.algorithms.imaging.masks import create_sphere_union_mask
from scipion_mlf.algorithms.imaging.poses import convert_eulers_to_rotations
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.tests.synthetic import (
    BOX_SIZE_ANGSTROM,
    DIAMETER,
    compute_correlation,
    simulate_dataset,
)


def count_significant_components(report):
    return sum(entry["significant"] for entry in report["components"])


def get_ligand_center(mixture):
    return mixture.states[1].centers[len(mixture.states[0].centers) :].mean(axis=0)


@pytest.fixture(scope="module")
def posed_path(mixture, tmp_path_factory):
    return write_posed_variant(mixture, tmp_path_factory.mktemp("posed"))


@pytest.fixture(scope="module")
def covariance_run(posed_path):
    output_directory = posed_path.with_name("covariance")
    return output_directory, scipion_mlf.covariance(
        posed_path, output_directory, components=2, diameter=DIAMETER
    )


def test_moment_estimator_matches_least_squares_and_its_standard_errors(rng):
    projections = rng.standard_normal((20_000, 2, 3))
    factor = rng.standard_normal((3, 3))
    grams, covariances = projections.swapaxes(1, 2) @ projections, []
    for amplitude in (1, *[0] * 60):
        maps = amplitude * factor @ rng.standard_normal((20_000, 3, 1))
        images = projections @ maps + rng.standard_normal((20_000, 2, 1))
        moments = CovarianceEquations(3)
        moments.add_particles((projections.swapaxes(1, 2) @ images)[..., 0], grams)
        covariances.append(moments.solve_covariance())
        if amplitude:
            design = np.einsum("nai,nbj->nabij", projections, projections).reshape(-1, 9)
            targets = (images @ images.swapaxes(1, 2) - np.eye(2)).ravel()
            expected = np.linalg.lstsq(design, targets, rcond=None)[0].reshape(3, 3)
    np.testing.assert_allclose(covariances[0], expected, atol=1e-3)
    np.testing.assert_allclose(covariances[0], factor @ factor.T, atol=0.3)
    np.testing.assert_allclose(
        np.diag(np.std(covariances[1:], axis=0)), moments.compute_standard_errors(), rtol=0.3
    )


def test_ligand_is_the_only_component_and_has_the_true_eigenvalue(mixture, covariance_run):
    (output_directory, report) = covariance_run
    ligand = mixture.render_volume(1) - mixture.render_volume(0)
    assert (count_significant_components(report), report["motion"]) == (1, None)
    assert compute_correlation(mrcfile.read(output_directory / "eigenvolume_001.mrc"), ligand) > 0.9
    expected = np.sum(ligand**2) * mixture.labels.var()
    assert report["components"][0]["eigenvalue"] == pytest.approx(expected, rel=0.35)
    coordinates = np.load(output_directory / "coordinates.npy")
    column_values = ParticleTable(output_directory / "particles.star").columns.parse_numbers(
        "mlfCoordinate2"
    )
    np.testing.assert_allclose(column_values, coordinates[:, 1], rtol=1e-4)
    assert compute_correlation(coordinates[:, 0], mixture.labels) > 0.85
    first, last = (mrcfile.read(output_directory / f"series_00{number}.mrc") for number in (1, 9))
    assert compute_correlation(last - first, ligand) > 0.9


def test_covariance_classes_match_the_states_and_initialize_a_classification(
    mixture, covariance_run, classify_mixture, tmp_path
):
    output_directory, report = covariance_run
    assert mixture.compute_purity(read_class_numbers(output_directory)) == pytest.approx(
        report["confidence"], abs=0.03
    )
    assert report["confidence"] > 0.93
    references = sorted(output_directory.glob("class_00[12].mrc"))
    classify_mixture(tmp_path, reference=references, low_pass=20, iterations=3)
    assert np.mean(read_class_numbers(tmp_path) == read_class_numbers(output_directory)) > 0.9


def test_dense_estimator_agrees_in_a_small_region(mixture, posed_path, covariance_run, tmp_path):
    region = center_origin(
        create_sphere_union_mask(get_ligand_center(mixture)[None], 0.15, VolumeGrid(32, 3))
    )
    options = {"focus": write_map_file(tmp_path, region, mixture.pixel_size), "diameter": DIAMETER}
    dense = scipion_mlf.covariance(
        posed_path, tmp_path / "out", method="dense", components=2, **options
    )
    first, second = (entry["eigenvalue"] for entry in dense["components"])
    assert second < first / 10
    volumes = [
        mrcfile.read(directory / "eigenvolume_001.mrc")
        for directory in (tmp_path / "out", covariance_run[0])
    ]
    assert compute_correlation(*volumes) > 0.88
    assert np.sum(volumes[0][region == 0] ** 2) < 0.02
    eigenvalues = [report["components"][0]["eigenvalue"] for report in (dense, covariance_run[1])]
    assert eigenvalues[0] == pytest.approx(eigenvalues[1], rel=0.25)


def test_first_coordinate_follows_a_hinge_motion(tmp_path, rng):
    body = GaussianPhantom.create_random_molecule(rng)
    arm = GaussianPhantom.create_random_cluster(rng, np.array([0.27, 0, 0]), 0.07, 30).centers
    rotations = (Rotation.from_euler("z", angle, True) for angle in np.linspace(-10, 10, 11))
    dataset = simulate_dataset(
        tmp_path / "input",
        rng,
        [body + GaussianPhantom(rotation.apply(arm), 0) for rotation in rotations],
        800,
    )
    report = scipion_mlf.covariance(
        write_posed_variant(dataset, tmp_path), tmp_path / "out", components=2
    )
    assert (
        abs(compute_correlation(np.load(tmp_path / "out/coordinates.npy")[:, 0], dataset.labels))
        > 0.85
    )
    assert report["motion"]["shape"] == "open curve"
    assert "<h2>Trajectory</h2>" in (tmp_path / "out/report.html").read_text()
    assert count_significant_components(report) >= 1


def test_preferred_orientation_and_scale_variation_give_no_false_components(tmp_path, rng):
    tilts = np.where(rng.random(1000) < 0.8, rng.uniform(0, 20, 1000), rng.uniform(0, 180, 1000))
    views = convert_eulers_to_rotations(
        np.column_stack([rng.uniform(0, 360, 1000), tilts, rng.uniform(0, 360, 1000)])
    )
    scales = [str(value) for value in rng.uniform(0.6, 1.4, 1000)]
    dataset = simulate_dataset(
        tmp_path / "input",
        rng,
        [GaussianPhantom.create_random_molecule(rng)],
        1000,
        rotations=views,
        rlnCtfScalefactor=scales,
    )
    posed_path = write_posed_variant(dataset, tmp_path, rlnCtfScalefactor=None)
    report = scipion_mlf.covariance(posed_path, tmp_path / "a", diameter=DIAMETER)
    assert (len(report["components"]), report["motion"]) == (1, None)
    assert (
        count_significant_components(report),
        sum(not entry["junk"] for entry in report["classes"]),
    ) == (0, 1)
    assert "No component exceeds the noise level" in str(report["warnings"])
    report = scipion_mlf.variance(posed_path, tmp_path / "b", method="bootstrap", resamples=250)
    z_scores = mrcfile.read(tmp_path / "b/significance.mrc")
    assert not report["peaks"]
    assert z_scores[z_scores != 0].std() == pytest.approx(1, abs=0.3)


def test_bootstrap_variance_at_the_ligand_has_the_expected_magnitude(mixture, posed_path, tmp_path):
    options = {"method": "bootstrap", "keep_resamples": True, "diameter": DIAMETER}
    report = scipion_mlf.variance(posed_path, tmp_path, **options)
    ligand = mixture.render_volume(1) - mixture.render_volume(0)
    assert (
        np.linalg.norm(
            report["peaks"][0]["position"] - BOX_SIZE_ANGSTROM * get_ligand_center(mixture)
        )
        < 10
    )
    assert mrcfile.read(tmp_path / "focus.mrc")[ligand > ligand.max() / 3].min() > 0.9
    blurred = VolumeGrid(32, 3).apply_gaussian_blur(ligand, DIAMETER / BOX_SIZE_ANGSTROM / 27)
    expected = 8 * blurred.max() ** 2 * mixture.labels.var()
    assert mrcfile.read(tmp_path / "variance.mrc").max() == pytest.approx(expected, rel=0.4)
    assert len(mrcfile.read(tmp_path / "resamples.mrc")) == report["resamples"] >= 500
    assert abs(compute_correlation(mrcfile.read(tmp_path / "eigenvolume_001.mrc"), ligand)) > 0.4


def test_inconsistent_options_are_rejected(posed_path, tmp_path):
    with pytest.raises(InputError, match="give --method bootstrap"):
        scipion_mlf.variance(posed_path, tmp_path, keep_resamples=True)
    with pytest.raises(InputError, match="no component 5"):
        scipion_mlf.covariance(posed_path, tmp_path, components=4, series=5)
