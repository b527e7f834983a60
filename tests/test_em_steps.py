"""The E-step matches a posterior summed over a dense grid, and EM steps preserve their inputs."""

import pickle

import numpy as np
import pytest
from scipy.special import logsumexp, softmax
from true_model import BOX_SIZE, MAX_SHELL, SHIFT_SIGMA, open_e_step_inputs

from scipion_mlf.algorithms.em.e_step import run_e_step
from scipion_mlf.algorithms.em.m_step import run_m_step
from scipion_mlf.algorithms.em.pose_space import PoseSpace2D, PoseSpace3D
from scipion_mlf.algorithms.em.search.strategies import CoarseToFineSearch
from scipion_mlf.algorithms.em.state import ParticleEstimates
from scipion_mlf.algorithms.imaging.fourier import get_fourier_sampling
from scipion_mlf.algorithms.imaging.point_groups import get_symmetry_operators
from scipion_mlf.algorithms.imaging.poses import (
    Poses,
    compute_rotation_cosines,
    create_in_plane_rotations,
    create_uniform_views,
)
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.tests.synthetic import (
    create_two_states,
    draw_top_views,
    simulate_dataset,
)


def compute_exact_log_joint(particles, config, states, rotations):
    """Return log f(X, κ, rotation) as (N, K, R), from closed-form projections and equation 3."""
    sampling = get_fourier_sampling(BOX_SIZE, MAX_SHELL)
    spectra, ctf = particles.load_spectra(np.arange(len(particles)), sampling)
    variance = config.total_power.compute_variance(particles.optics_group, ctf, sampling)
    coefficients = np.s_[..., 1 : sampling.coefficient_count]
    shifts = np.mgrid[-3.5:3.6:0.5, -3.5:3.6:0.5].reshape(2, -1).T
    shift_phases = np.exp(-2j * np.pi * (shifts @ sampling.frequencies) / BOX_SIZE)
    log_prior = -np.sum(shifts**2, axis=1, dtype=np.float32) / (2 * SHIFT_SIGMA**2)
    shifted = (2 * spectra * ctf / variance)[:, None] * shift_phases
    shifted = np.ascontiguousarray(shifted[coefficients], np.complex64).view(np.float32)

    def compute_log_joint(state, batch):
        # The smallest box that contains MAX_SHELL has the same coefficients, at a lower cost.
        poses = Poses(batch, np.zeros((len(batch), 2)))
        slices = state.compute_projection_spectra(poses, 2 * MAX_SHELL + 2)[coefficients].copy()
        powers = (ctf**2 / variance)[coefficients] @ (np.abs(slices) ** 2).T
        scores = shifted @ slices.view(np.float32).T + log_prior[:, None]
        # SciPy's logsumexp is several times slower than these in-place steps.
        peaks = scores.max(axis=1)
        scores -= peaks[:, None]
        np.exp(np.maximum(scores, -60, out=scores), out=scores)
        return peaks + np.log(scores.sum(axis=1)) - powers

    batches = np.array_split(rotations, len(rotations) // 120)
    by_class = [
        np.hstack([compute_log_joint(state, batch) for batch in batches]) for state in states
    ]
    return np.stack(by_class, axis=1, dtype=float)


def run_search_and_exact_summation(dataset, pose_space, class_groups, rotations):
    """Return the E-step's estimates, and the exact log joint density on `rotations`."""
    with open_e_step_inputs(dataset, pose_space, class_groups) as inputs:
        particles, config, *_ = inputs
        estimates = ParticleEstimates.from_particles(particles, 2)
        search = CoarseToFineSearch(1, draw_count=64)
        estimates, _ = run_e_step(*inputs, search, estimates, np.arange(len(particles)), 1)
        return estimates, compute_exact_log_joint(particles, config, dataset.states, rotations)


def assert_agreement(estimates, joint, rotations, tolerance):
    exact = softmax(logsumexp(joint, axis=2), axis=1)
    assert 0.6 < exact.max(axis=1).mean() < 0.95, "the posteriors must not be saturated"
    assert np.abs(estimates.posteriors - exact)[:, 0].mean() < tolerance
    assert estimates.posteriors.max(axis=1).mean() == pytest.approx(
        exact.max(axis=1).mean(), abs=0.025
    )
    # The estimated pose lies on a mode with at least half the mass of the highest mode.
    pose_posterior = softmax(joint[np.arange(len(joint)), estimates.labels], axis=1)

    def compute_mass_near(poses):
        cosines = np.array(
            [
                compute_rotation_cosines(rotations, pose, get_symmetry_operators("C1"))
                for pose in poses
            ]
        )
        return np.sum(pose_posterior * (cosines > np.cos(np.radians(12))), axis=1)

    peak_mass = compute_mass_near(rotations[pose_posterior.argmax(axis=1)])
    assert np.mean(compute_mass_near(estimates.poses.rotations) > peak_mass / 2) > 0.9


@pytest.mark.parametrize("snr", [0.02, 0.1])
def test_2d_posteriors_match_exact_summation(tmp_path, rng, snr):
    views = draw_top_views(rng, 200, mirrored=True)
    dataset = simulate_dataset(tmp_path, rng, create_two_states(rng), 200, snr=snr, rotations=views)
    in_plane = create_in_plane_rotations(np.arange(0, 360, 2.0))
    rotations = np.concatenate([in_plane, in_plane * np.float32([-1, 1, -1])[:, None]])
    assert_agreement(
        *run_search_and_exact_summation(dataset, PoseSpace2D(mirrors=True), [0, 1], rotations),
        rotations,
        0.04,
    )


def test_3d_posteriors_match_exact_summation(tmp_path, rng):
    states = [GaussianPhantom(state.centers, 0.035) for state in create_two_states(rng)]
    dataset = simulate_dataset(tmp_path, rng, states, 60, snr=0.15)
    rotations = (
        create_uniform_views(1100)[:, None] @ create_in_plane_rotations(np.arange(0, 360, 6.0))
    ).reshape(-1, 3, 3)
    assert_agreement(
        *run_search_and_exact_summation(
            dataset, PoseSpace3D(get_symmetry_operators("C1")), [0, 0], rotations
        ),
        rotations,
        0.04,
    )


@pytest.mark.parametrize("dimensions", [2, 3])
def test_e_step_and_m_step_do_not_modify_their_inputs(tmp_path, rng, dimensions):
    dataset = simulate_dataset(tmp_path, rng, create_two_states(rng), 40)
    symmetry = get_symmetry_operators("C1")
    pose_space = PoseSpace2D(mirrors=True) if dimensions == 2 else PoseSpace3D(symmetry)
    with open_e_step_inputs(dataset, pose_space, [0, 0]) as inputs:
        particles, config, _, model = inputs
        indices = np.arange(len(particles))
        initial = ParticleEstimates.from_particles(particles, 2)

        def serialize_inputs(*step_inputs):
            particle_arrays = particles.origins, particles.normalization_factor
            values = model, config.total_power, indices, *particle_arrays, *step_inputs
            return [pickle.dumps(value) for value in values]

        expected = serialize_inputs(initial)
        estimates, statistics = run_e_step(*inputs, CoarseToFineSearch(1), initial, indices, 1)
        assert serialize_inputs(initial) == expected
        expected = serialize_inputs(estimates, statistics)
        run_m_step(*inputs, statistics, estimates, indices)
        assert serialize_inputs(estimates, statistics) == expected
