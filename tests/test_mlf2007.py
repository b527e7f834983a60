"""The algorithms of Scheres et al. (2007): their formulas, and recovery of the ground truth."""

import numpy as np
import pytest
from helpers import read_class_numbers, read_posteriors, read_result_poses

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.algorithms.imaging.art import BlobGrid, solve_wls_art
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, get_fourier_sampling
from scipion_mlf.algorithms.imaging.poses import Poses, draw_random_rotations
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.algorithms.methods.mlf2007 import wiener
from scipion_mlf.algorithms.methods.mlf2007.groups import DefocusGroups, group_by_defocus
from scipion_mlf.algorithms.methods.mlf2007.posterior import compute_posterior
from scipion_mlf.io.images import read_map
from scipion_mlf.jobs.context import open_job
from scipion_mlf.options import ParticleOptions
from scipion_mlf.tests.synthetic import (
    DIAMETER,
    compute_correlation,
    draw_top_views,
    simulate_dataset,
    symmetrize_phantom,
)

METHODS = ["mlf-2007", "gem", "white-noise"]


@pytest.fixture(scope="module")
def rings(tmp_path_factory):
    rng = np.random.default_rng(0)
    subunit = GaussianPhantom(np.array([[0.25, 0, 0]]), 0.05)
    states = [symmetrize_phantom(subunit, name) for name in ("C5", "C6")]
    directory = tmp_path_factory.mktemp("rings")
    return simulate_dataset(
        directory, rng, states, 400, snr=0.5, rotations=draw_top_views(rng, 400)
    )


@pytest.fixture(scope="module")
def trimer(tmp_path_factory):
    rng = np.random.default_rng(2)
    state = symmetrize_phantom(
        GaussianPhantom(GaussianPhantom.create_random_molecule(rng).centers[::2], 0.035), "C3"
    )
    return simulate_dataset(tmp_path_factory.mktemp("trimer"), rng, [state], 300, snr=0.6)


def get_log_likelihoods(report):
    return np.array([iteration["log_likelihood"] for iteration in report["iterations"]])


def test_ssnr_and_wiener_filter_match_manual_calculation():
    # Groups of 3 and 2 images: the mean CTF² is (3 · 1 + 2 · 0.25) / 5 = 0.7.
    ctf, sizes = np.array([[1.0, 1], [0.5, 0.5]]), np.array([3, 2])
    signal, variance = np.array([42, 2.1]), np.array([[2, 2], [1.5, 1.5]])
    ssnr = wiener.compute_ssnr(signal, ctf, variance, sizes, damping=0.5)
    # 0.5 · (1 / 0.7) · 42 / (2 · 3/2) - 1 = 9, and 0.5 · (0.25 / 0.7) · 42 / (1.5 · 2/1) - 1 = 1.5
    np.testing.assert_allclose(ssnr, [[9, 0], [1.5, 0]])
    assert wiener.find_last_signal_shell(ssnr) == 0
    # The denominator is 1 + 3 · 9 · 1 + 2 · 1.5 · 0.25 = 28.75.
    wiener_filter = wiener.compute_wiener_filter(ssnr, ctf, sizes)
    np.testing.assert_allclose(wiener_filter, [[45 / 28.75, 0], [3.75 / 28.75, 0]])


def test_signal_power_in_2d_and_3d_matches_manual_calculation():
    power, sizes = np.array([[6.0, 6, 6], [2, 2, 2]]), np.array([10, 30])
    np.testing.assert_allclose(wiener.compute_signal_power(power, sizes, 2, 1), [60, 60, 60])
    np.testing.assert_allclose(wiener.compute_signal_power(power, sizes, 3, 2)[1:], [60, 30])


def test_posterior_matches_equation_4(rng):
    images, phases, templates = (
        (rng.normal(size=(row_count, 128, 2)) @ [0.3, 0.3j]).astype(np.complex64)
        for row_count in (3, 5, 7)
    )
    shift_prior = rng.normal(size=(3, 5))
    offsets = rng.normal(size=7)
    labels = np.arange(7) // 4
    is_selected = rng.random((3, 7)) < 0.8
    posterior = compute_posterior(
        images, phases, shift_prior, is_selected, templates, offsets, labels, 2, 40, np.float64
    )
    shifted = images[:, None] * phases
    scores = np.einsum("nsp,up->nus", shifted, templates.conj()).real
    joint = is_selected[..., None] * np.exp(scores + offsets[:, None] + shift_prior[:, None])
    weights = joint / joint.sum(axis=(1, 2), keepdims=True)
    np.testing.assert_allclose(posterior.log_evidence, np.log(joint.sum(axis=(1, 2))), atol=1e-5)
    np.testing.assert_allclose(
        posterior.class_probabilities[:, 0], weights[:, :4].sum(axis=(1, 2)), atol=1e-5
    )
    np.testing.assert_allclose(
        posterior.image_sums, np.einsum("nus,nsp->up", weights, shifted), atol=1e-5
    )


def test_wlsart_converges_to_the_weighted_least_squares_solution(rng):
    blob_grid = BlobGrid(VolumeGrid(12, 3), 0.2, 5)
    sampling = get_fourier_sampling(12, 5)
    rotations = draw_random_rotations(rng, 12)
    blob_count = len(blob_grid.centers)
    system = blob_grid.blob_spectrum[:, None] * np.array(
        [
            [
                blob_grid.project_centers(unit_vector, rotation)
                for unit_vector in np.eye(blob_count, dtype=np.float32)
            ]
            for rotation in rotations
        ]
    ).swapaxes(1, 2)
    images = system @ rng.normal(size=blob_count) + rng.normal(size=(12, len(sampling), 2)) @ [
        1,
        1j,
    ]
    weights = rng.uniform(0.05, 1, (12, 1)) ** 2 * rng.uniform(0.5, 1, images.shape)

    def solve_least_squares(weights):
        sqrt_weights = np.sqrt(weights)
        matrix = (sqrt_weights[..., None] * system).reshape(-1, blob_count)
        targets = (sqrt_weights * images).ravel()
        real_system = np.vstack([matrix.real, matrix.imag]), np.hstack([targets.real, targets.imag])
        return system @ np.linalg.lstsq(*real_system, rcond=None)[0]

    def compute_error(projections):
        return np.linalg.norm(np.sqrt(weights) * (projections - solve_least_squares(weights)))

    errors = [
        compute_error(
            system
            @ solve_wls_art(blob_grid, rotations[:, None], weights * images, weights, sweep_count)
        )
        for sweep_count in (10, 100, 1500)
    ]
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.2 * compute_error(solve_least_squares(np.ones_like(weights)))


def test_blob_expansion_reproduces_the_map_from_its_projections(rng):
    grid = VolumeGrid(32, 3)
    phantom = GaussianPhantom(GaussianPhantom.create_random_molecule(rng).centers, 0.035)
    poses = Poses(draw_random_rotations(rng, 100), np.zeros((100, 2), np.float32))
    spectra = phantom.compute_projection_spectra(poses, 32)
    blob_grid = BlobGrid(grid, 0.5, 15)
    volume = blob_grid.render_volume(
        solve_wls_art(blob_grid, poses.rotations[:, None], spectra, np.ones(spectra.shape))
    )
    assert np.linalg.norm(volume - phantom.render_volume(32)) < 0.05 * np.linalg.norm(volume)


def test_defocus_groups_have_similar_ctfs_and_the_correct_first_zero(mixture, tmp_path):
    with open_job(mixture.star, ParticleOptions(), tmp_path, DIAMETER) as (data, _, _):
        particles = data.particles
        defoci = data.table.columns.parse_numbers("rlnDefocusU")
        groups = DefocusGroups.from_labels(particles, group_by_defocus(particles))
        assert np.bincount(group_by_defocus(particles, 3)).tolist() == [200] * 3
    assert groups.sizes.min() >= 50
    assert max(np.ptp(defoci[groups.labels == label]) for label in set(groups.labels)) < 3500
    first_zero = 200 / np.sqrt(0.0197 * defoci.max())  # the shell at which χ is π
    assert first_zero - 1.5 < groups.first_zero_shell <= first_zero


@pytest.mark.parametrize("method", METHODS)
def test_fivefold_and_sixfold_rings_are_separated(rings, tmp_path, method):
    report = scipion_mlf.classify2d(rings.star, tmp_path, classes=2, method=method)
    assert rings.compute_purity(read_class_numbers(tmp_path)) > 0.97
    assert report["converged"]


@pytest.mark.parametrize("options", [{}, {"prefilter_snr": 5, "mirrors": True}])
def test_gem_likelihood_increases_monotonically_in_2d(rings, tmp_path, options):
    report = scipion_mlf.classify2d(
        rings.star, tmp_path, classes=3, method="gem", iterations=20, angular_step=12, **options
    )
    assert len(report["iterations"]) > 8
    assert np.all(np.diff(get_log_likelihoods(report)) > 0)


@pytest.mark.parametrize(
    ("method", "reconstruction"),
    [*((method, "fourier") for method in METHODS), ("gem", "wlsart"), ("mlf-2007", "wlsart")],
)
def test_poses_and_map_are_recovered_in_3d(trimer, tmp_path, method, reconstruction):
    report = scipion_mlf.classify3d(
        trimer.star,
        tmp_path,
        reference=trimer.reference,
        classes=1,
        symmetry="C3",
        method=method,
        reconstruction=reconstruction,
        angular_step=15,
        low_pass=40,
        iterations=6,
    )
    assert (
        np.median(trimer.compute_angular_errors(read_result_poses(tmp_path).rotations, "C3")) < 11
    )
    if method != "white-noise":  # that method does not correct the CTF
        assert (
            compute_correlation(read_map(tmp_path / "class_001.mrc")[0], trimer.render_volume())
            > 0.9
        )
    assert method != "gem" or np.all(np.diff(get_log_likelihoods(report)) > 0)


@pytest.mark.parametrize("method", METHODS)
def test_run_resumes_with_another_thread_count(rings, tmp_path, method):
    for directory, stages in ("uninterrupted", [(5, 1)]), ("resumed", [(2, 3), (5, 2)]):
        for max_iterations, thread_count in stages:
            options = {
                "classes": 2,
                "method": method,
                "iterations": max_iterations,
                "threads": thread_count,
            }
            scipion_mlf.classify2d(rings.star, tmp_path / directory, **options)
    np.testing.assert_array_equal(
        *(read_posteriors(tmp_path / name) for name in ("uninterrupted", "resumed"))
    )


def test_defocus_groups_are_read_from_a_column(rings, tmp_path, caplog):
    caplog.set_level("INFO")
    options = {"classes": 2, "method": "mlf-2007", "iterations": 1}
    scipion_mlf.classify2d(rings.star, tmp_path, defocus_groups="rlnMicrographName", **options)
    assert "Defocus groups: 8, of at least 50" in caplog.text
    with pytest.raises(InputError, match="rlnGroupName is missing"):
        scipion_mlf.classify2d(rings.star, tmp_path, defocus_groups="rlnGroupName", **options)


def test_option_of_another_method_is_rejected(rings, tmp_path):
    with pytest.raises(InputError, match="--ssnr-damping has no effect on the method mlf;"):
        scipion_mlf.classify2d(rings.star, tmp_path, ssnr_damping=0.25)
