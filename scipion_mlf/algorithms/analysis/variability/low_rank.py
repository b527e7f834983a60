"""The low-rank covariance C = W Wᵀ of probabilistic PCA, for maps of any size."""

from __future__ import annotations

from functools import partial
from typing import Callable

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...data.partition import CV_FOLD_COUNT
from ...em import ppca
from ...em.config import EMConfig, RandomStreamId
from ...em.residual_analysis import WhitenedResidualBatch, get_residual_sampling
from ...em.selection.residual_variance import ResidualVarianceAnalysis
from ...em.state import EMState

_SAMPLE_SIZE = 5000  # particles
_SAMPLE_ITERATIONS = 6
_FULL_ITERATIONS = 2


def fit_low_rank_components(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    component_count: int,
) -> Array:
    """Return held-out components W (folds, R, z, y, x) of the residuals of `state`."""
    inputs = particles, config, executor, state
    rng = config.create_rng(0, RandomStreamId.SEEDS)
    sample = np.sort(rng.permutation(particle_indices)[:_SAMPLE_SIZE])
    analysis = ResidualVarianceAnalysis(*inputs, sample)
    patterns = analysis.find_patterns(np.arange(len(sample)), component_count)
    initial_scores = np.transpose([scores / (scores.std() + 1e-20) for _, scores in patterns])

    def get_initial_scores(residuals: WhitenedResidualBatch) -> ppca.ScoredBatch:
        scores = initial_scores[np.searchsorted(sample, residuals.batch.particle_indices)]
        poses = ppca.repeat_particle_poses(residuals, component_count)
        noise_covariance = np.eye(component_count) * len(scores) / 2
        noise_bias = np.zeros((*scores.shape, 1), np.complex64)
        return ppca.ScoredBatch(
            residuals.residual, poses, scores.astype("f4"), noise_covariance, noise_bias
        )

    def score_batch(
        get_projector: ppca.ProjectorLookup, residuals: WhitenedResidualBatch
    ) -> ppca.ScoredBatch:
        poses = ppca.repeat_particle_poses(residuals, component_count)
        return ppca.infer_scores(residuals, get_projector(residuals), poses)

    components = _update_components(*inputs, sample, component_count, get_initial_scores)
    for indices in [sample] * _SAMPLE_ITERATIONS + [particle_indices] * _FULL_ITERATIONS:
        get_projector = ppca.create_held_out_projectors(
            components, particles.cv_fold_index, config.mask.padding
        )
        components = _update_components(
            *inputs, indices, component_count, partial(score_batch, get_projector)
        )
    return components


def _update_components(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    component_count: int,
    score_batch: Callable[[WhitenedResidualBatch], ppca.ScoredBatch],
) -> Array:
    """Run one iteration, with the scores centred in each fold.

    An error of a fold's consensus map is common to all its residuals, and is not variability. An
    extra score that is always 1 accumulates the sums that remove it.
    """

    def append_constant_score(residuals: WhitenedResidualBatch) -> ppca.ScoredBatch:
        residual, _, scores, noise_covariance, noise_bias = score_batch(residuals)
        return ppca.ScoredBatch(
            residual,
            ppca.repeat_particle_poses(residuals, component_count + 1),
            np.pad(scores, [(0, 0), (0, 1)], constant_values=1),
            np.pad(noise_covariance, (0, 1)),
            np.pad(noise_bias, [(0, 0), (0, 1), (0, 0)]),
        )

    accumulators, products, noise_sum = ppca.accumulate_statistics(
        particles,
        config,
        executor,
        state,
        particle_indices,
        append_constant_score,
        volume_count=component_count + 1,
        slice_count=component_count + 1,
        symmetry=config.pose_space.symmetry,
    )
    means = products[:, -1, :-1] / np.maximum(products[:, -1, -1:], 1)
    identities = np.tile(np.eye(component_count), (CV_FOLD_COUNT, 1, 1))
    centering = np.concatenate([identities, -means[..., None]], axis=2)
    scatter = np.sum(centering @ products @ centering.swapaxes(1, 2), axis=0)
    count = len(particle_indices)
    mixing = ppca.compute_nystrom_matrix(scatter / count, noise_sum[:-1, :-1] / count) @ centering
    max_shell = get_residual_sampling(particles, state.model).max_shell
    return ppca.solve_components(config, executor, state.model, accumulators, mixing, max_shell)
