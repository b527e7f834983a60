"""The search for 3D states: the mixture in a subspace, and whole runs with many or rare states."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from helpers import read_class_numbers, read_posteriors, write_posed_variant
from scipy.stats import multivariate_normal
from true_model import open_e_step_inputs

import scipion_mlf
from scipion_mlf.algorithms.backend.executor import Executor
from scipion_mlf.algorithms.em.cross_validation import create_initial_state
from scipion_mlf.algorithms.em.e_step import evaluate_particles
from scipion_mlf.algorithms.em.map_update.shared_basis import pool_onto_basis, remove_shrinkage
from scipion_mlf.algorithms.em.pose_space import PoseSpace3D
from scipion_mlf.algorithms.em.realignment import realign_outliers
from scipion_mlf.algorithms.em.search.strategies import CoarseToFineSearch
from scipion_mlf.algorithms.em.selection.calibration import estimate_inverse_temperature
from scipion_mlf.algorithms.em.selection.class_count import (
    absorb_gaussian_variation,
    add_classes,
)
from scipion_mlf.algorithms.em.selection.latent_mixture import LatentData, LatentMixture
from scipion_mlf.algorithms.em.state import ParticleEstimates
from scipion_mlf.algorithms.imaging.backprojection import FourierAccumulator
from scipion_mlf.algorithms.imaging.difference import compute_difference_z_scores
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid
from scipion_mlf.algorithms.imaging.masks import SoftMask
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.tests.synthetic import DIAMETER, create_two_states, simulate_dataset

SITES = np.array([[-0.24, 0, 0.1], [0.24, 0.05, -0.1], [0, 0.24, 0.1], [0, -0.22, -0.14]])


def observe_coordinates(rng, coordinates, pixel_count=8):
    """Return the latent data, projection matrices and images of particles at `coordinates`."""
    count, rank = coordinates.shape
    projections = rng.normal(0, pixel_count**-0.5, (count, pixel_count, rank))
    images = np.einsum("npr,nr->np", projections, coordinates)
    images += rng.standard_normal(images.shape)
    overlaps = np.einsum("npr,np->nr", projections, images)
    grams = projections.swapaxes(1, 2) @ projections
    return LatentData(overlaps.astype("f4"), grams.astype("f4")), projections, images


def find_classes(rng, coordinates):
    data = observe_coordinates(rng, coordinates)[0]
    single = LatentMixture.from_posteriors(data, np.ones((1, len(data))))
    points = add_classes(data, single, 64, 15, rng, 3)
    return points, absorb_gaussian_variation(data, points)


def classify_at_fixed_poses(dataset, directory, **options):
    star_path = write_posed_variant(dataset, directory / "posed")
    report = scipion_mlf.classify3d(
        star_path, directory / "out", keep_poses=True, diameter=DIAMETER, **options
    )
    return [entry for entry in report["classes"] if not entry["junk"]], report


def test_latent_likelihood_equals_the_gaussian_density_of_the_images(rng):
    data, projections, images = observe_coordinates(rng, rng.normal(0, 2, (5, 3)))
    center, root = rng.standard_normal(3), rng.standard_normal((3, 2))
    marginal, offsets = data.marginalize_variation(root @ root.T)
    expected = [
        multivariate_normal.logpdf(image, p @ center, np.eye(8) + p @ root @ root.T @ p.T)
        - multivariate_normal.logpdf(image, np.zeros(8))
        for image, p in zip(images, projections)
    ]
    actual = marginal.score_centers(center[None])[0] + offsets
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_points_are_recovered_down_to_a_small_class(rng):
    centers = np.array([[0, 0], [3, 0], [0, 3.5], [-3, -3]])
    fractions = [0.55, 0.3, 0.14, 0.01]
    mixture = find_classes(rng, centers[rng.choice(4, 8000, p=fractions)])[1].sort_by_size()
    np.testing.assert_allclose(mixture.centers, centers, atol=0.4)
    np.testing.assert_allclose(mixture.fractions, fractions, rtol=0.25)


def test_mixture_fit_is_bit_identical_on_several_threads(rng):
    data = observe_coordinates(rng, rng.choice([-2, 2], (10_000, 2)))[0]
    start = LatentMixture(rng.standard_normal((4, 2)), np.full(4, 0.25))
    serial, threaded = (
        start.fit_parameters(replace(data, executor=executor)) for executor in (None, Executor(3))
    )
    assert threaded.compute_log_likelihood(data) > start.compute_log_likelihood(data) + 1000
    np.testing.assert_array_equal(threaded.centers, serial.centers)


def test_narrow_gaussian_variation_adds_no_class(rng):
    coordinates = np.outer(rng.random(20_000) < 0.3, [5, 0]) + rng.normal(0, [0, 0.8], (20_000, 2))
    points, mixture = find_classes(rng, coordinates)
    assert len(points) > len(mixture) == 2


def test_fraction_intervals_cover_the_truth_if_classes_overlap(rng):
    z_scores, fixed_center_z_scores = [], []
    for _ in range(100):
        data = observe_coordinates(rng, 1.8 * (rng.random((2000, 1)) < 0.3))[0]
        start = LatentMixture(np.array([[0.2], [1.5]]), np.array([0.6, 0.4]))
        mixture = start.fit_parameters(data, 50)
        deviation = mixture.fractions[1] - 0.3
        z_scores.append(deviation / mixture.estimate_fraction_errors(data, np.eye(1))[1])
        fixed_center_z_scores.append(
            deviation / mixture.estimate_fraction_errors(data, np.zeros((1, 0)))[1]
        )
    assert np.mean(np.abs(z_scores) < 1.96) >= 0.9
    assert np.mean(np.abs(fixed_center_z_scores) < 1.96) < 0.8


def test_shared_basis_reproduces_classes_with_different_views(rng):
    grid = VolumeGrid(8, 3)
    basis = rng.standard_normal((2, *grid.shape)).astype("f4") * np.float32([[[[10]]], [[[1]]]])
    spectra = grid.compute_fft(basis * grid.compute_interpolation_envelope(1))
    weights = rng.uniform(0.1, 1, (1, 5, *grid.spectrum_shape)).astype("f4")
    centers = rng.standard_normal((5, 2))
    centers -= np.average(centers, axis=0, weights=weights.sum(axis=(0, 2, 3, 4)))
    expected = np.tensordot(centers.astype("f4"), spectra, 1)
    loadings, pooled = pool_onto_basis(FourierAccumulator(weights * expected, weights), basis[None])
    actual = np.tensordot(loadings, pooled.numerator[0] / pooled.weights[0], 1)
    np.testing.assert_allclose(actual, expected, atol=1e-3 * np.abs(expected).max())


def test_shrunken_class_maps_are_restored_from_held_out_sums(rng):
    grid = VolumeGrid(8, 3)
    truth = rng.standard_normal((3, *grid.shape)).astype("f4")
    spectra = grid.compute_fft(truth * grid.compute_interpolation_envelope(1))
    weights = rng.uniform(0.1, 1, (4, 3, *grid.spectrum_shape)).astype("f4")
    maps = np.stack([0.6 * truth + 0.4 * truth.mean(axis=0)] * 4)
    remove_shrinkage(Executor(), FourierAccumulator(weights * spectra, weights), maps)
    np.testing.assert_allclose(maps[0], truth, atol=2e-3)


def test_variation_within_classes_gives_calibrated_probabilities(rng):
    labels = rng.integers(2, size=20_000)
    coordinates = 3.0 * labels + rng.normal(0, 1, len(labels))
    # The two classes' maps are the points 0 and 3, and the noise has unit variance.
    centers, measured = np.float32([0, 3]), coordinates + rng.standard_normal(len(labels))
    grams = np.tile(np.outer(centers, centers), (len(labels), 1, 1))
    data = LatentData(np.outer(measured, centers).astype("f4"), grams)
    exponent = estimate_inverse_temperature([(data, np.array([0.5, 0.5]))])
    assert exponent == pytest.approx(0.5, abs=0.05)  # the noise is half of the variance
    posteriors = LatentMixture(np.eye(2), np.array([0.5, 0.5])).evaluate_particles(data)[0].T
    estimates = ParticleEstimates(posteriors, None, None, None).temper_posteriors(exponent)
    accuracy = np.mean(estimates.labels == labels)
    assert posteriors.max(axis=1).mean() > accuracy + 0.05
    assert estimates.posteriors.max(axis=1).mean() == pytest.approx(accuracy, abs=0.015)


def test_dissimilar_class_is_recovered_from_the_outliers(tmp_path, rng):
    whole = GaussianPhantom.create_random_molecule(rng)
    states = [whole, GaussianPhantom(whole.centers[:56], whole.sigma)]
    dataset = simulate_dataset(tmp_path, rng, states, 200, labels=np.ones(200, int))
    with open_e_step_inputs(dataset, PoseSpace3D(np.eye(3, dtype="f4")[None]), [0, 0]) as inputs:
        particles, config, executor, model = inputs
        model = model.replace_priors(class_fractions=np.array([0.97, 0.03]), outlier_fraction=0.1)
        indices, unassigned = np.arange(200), ParticleEstimates.from_particles(particles, 2)
        before, _ = evaluate_particles(
            *inputs[:3], model, CoarseToFineSearch(1), unassigned, indices, 1
        )
        state = replace(create_initial_state(particles, config, model), estimates=before)
        after = realign_outliers(particles, config, executor, state, indices)
    was_outlier = before.inlier_probability < 0.5
    assert was_outlier.sum() > 20
    for estimates, expected in (before, 0), (after, 1):
        is_aligned = dataset.compute_angular_errors(estimates.poses.rotations) < 15
        assert is_aligned[was_outlier].mean() == pytest.approx(expected, abs=0.2)


def test_difference_map_ignores_the_scale_of_a_class(rng):
    apo, bound = (state.render_volume(32) for state in create_two_states(rng))
    noise = rng.normal(0, 0.01 * apo.max(), (2, 2, *apo.shape))
    z_scores = compute_difference_z_scores(
        0.7 * bound + noise[0], apo + noise[1], SoftMask(0.9), VolumeGrid(32, 3)
    )
    ligand = bound - apo
    assert z_scores[ligand > ligand.max() / 2].min() > 5
    assert np.abs(z_scores[(ligand < ligand.max() / 1000) & (apo > apo.max() / 2)]).mean() < 1.5


def test_sixteen_states_are_found_with_calibrated_probabilities(tmp_path, rng):
    core = GaussianPhantom.create_random_molecule(rng)
    ligands = [GaussianPhantom.create_random_cluster(rng, site, 0.05, 8) for site in SITES]
    states = [
        sum((ligand for ligand, is_bound in zip(ligands, bound) if is_bound), core)
        for bound in product((False, True), repeat=4)
    ]
    shares = rng.permutation(np.geomspace(6, 1, 16))
    dataset = simulate_dataset(tmp_path, rng, states, 3000, shares=shares / shares.sum())
    classes, report = classify_at_fixed_poses(dataset, tmp_path)
    numbers = read_class_numbers(tmp_path / "out")
    class_states = [np.bincount(dataset.labels[numbers == c["number"]]).argmax() for c in classes]
    assert sorted(class_states) == list(range(16))
    assert report["confidence"] == pytest.approx(dataset.compute_purity(numbers), abs=0.03)
    assert report["confidence"] > 0.85
    errors = [
        abs(entry["share"] - shares[state] / shares.sum()) / entry["share_error"]
        for entry, state in zip(classes, class_states)
    ]
    assert np.sum(np.array(errors) < 1.96) >= 14
    assert not report["warnings"]


def test_state_in_one_percent_of_the_particles_is_found(tmp_path, rng):
    core = GaussianPhantom.create_random_molecule(rng)
    states = [core, core + GaussianPhantom.create_random_cluster(rng, SITES[0], 0.05, 8)]
    dataset = simulate_dataset(tmp_path, rng, states, 4000, shares=[0.99, 0.01])
    (_, rare), _ = classify_at_fixed_poses(dataset, tmp_path)
    is_member = read_class_numbers(tmp_path / "out") == rare["number"]
    assert 2 * np.sum(is_member & dataset.labels) / np.sum(is_member + dataset.labels) > 0.85


def test_too_few_classes_are_reported_as_unresolved(mixture, tmp_path):
    (entry,), report = classify_at_fixed_poses(mixture, tmp_path, classes=1)
    assert entry["unresolved"]
    assert "still differ" in " ".join(report["warnings"])


def test_surplus_classes_are_pooled_in_the_run_and_in_predictions(mixture, tmp_path):
    classes, _ = classify_at_fixed_poses(mixture, tmp_path, classes=4)
    assert sum(bool(entry["particles"]) for entry in classes) == 2 < len(classes)
    for entry in classes:
        assert bool(entry["particles"]) == (entry["gain"] > 3 * entry["gain_error"])
    scipion_mlf.predict(tmp_path / "out/particles.star", tmp_path / "new", run=tmp_path / "out")
    for name in ("out", "new"):
        numbers = read_class_numbers(tmp_path / name)
        assert np.sum(np.bincount(numbers) > 5) == 2
        assert mixture.compute_purity(numbers) > 0.95
        assert read_posteriors(tmp_path / name).max(axis=1).mean() > 0.95
