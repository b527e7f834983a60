"""Cross-validated probabilistic PCA of particle images at fixed poses.

A particle's map is the consensus map plus W z, with components W and latent coordinates
z ~ N(0, I). Given its whitened projection operator P and residual r, a particle reduces to the
overlaps g = WᵀPᵀr and the Gram matrix G = WᵀPᵀPW. One iteration has four steps:

1. `project_basis` gives g and G, and `infer_scores` the posterior means of z, or scores.
2. `accumulate_statistics` back-projects each residual, weighted by its scores. Without the noise
   bias this is C Q, the covariance C = W Wᵀ applied to the filters Q that gave the scores.
3. `compute_nystrom_matrix` gives (QᵀC Q)^(-1/2), because W = C Q (QᵀC Q)^(-1/2).
4. `solve_components` regularises the new W, each fold's from the particles of the other folds.

A particle sees V volumes as M slices. M exceeds V if symmetry mates share a volume.
"""

from __future__ import annotations

from typing import Callable, Iterator, NamedTuple

import numpy as np
import scipy.linalg

from ..backend.executor import Executor
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..data.partition import CV_FOLD_COUNT
from ..imaging.backprojection import Backprojector, FourierAccumulator
from ..imaging.fourier import VolumeGrid
from ..imaging.poses import Poses
from ..imaging.projection import Projector
from .config import EMConfig
from .map_update.differences import estimate_held_out_differences
from .residual_analysis import WhitenedResidualBatch, get_residual_sampling, map_reduce_residuals
from .state import EMState, Model

_MIN_SCORE_SNR = 0.2  # variance ratio; keeps the norm of a component without signal finite

ProjectorLookup = Callable[[WhitenedResidualBatch], Projector]


class ProjectedBasis(NamedTuple):
    """Basis volumes as a batch sees them, with the nuisance variation projected out."""

    slices: Array  # (B, M, P), whitened
    overlaps: Array  # (B, M): g
    grams: Array  # (B, M, M): G


class ScoredBatch(NamedTuple):
    """The E-step result of one batch."""

    residual: Array  # (B, P)
    poses: Poses  # (B, M), with origins relative to the particle's
    scores: Array  # (B, M)
    noise_covariance: Array  # (M, M): the batch's sum of the scores' covariance under pure noise
    noise_bias: Array  # (B, M, P): the expectation of residual · score under pure noise


class SubspaceStatistics(NamedTuple):
    """The sufficient statistics of the M-step."""

    accumulators: FourierAccumulator  # (folds, V, ...)
    score_products: Array  # (folds, M, M): sums of the scores' outer products
    noise_covariance: Array  # (M, M), summed over particles


def create_held_out_projectors(
    maps: Array, cv_fold_index: Array, padding: float, executor: Executor | None = None
) -> ProjectorLookup:
    """Return a function from a batch to the projector of its fold of `maps` (folds, V, z, y, x)."""
    projectors = [Projector.from_maps(fold_maps, padding, executor) for fold_maps in maps]
    return lambda residuals: projectors[cv_fold_index[residuals.batch.particle_indices[0]]]


def repeat_particle_poses(residuals: WhitenedResidualBatch, slice_count: int) -> Poses:
    """Return poses (B, `slice_count`) that all equal the particle's."""
    rotations = residuals.estimates.poses.rotations[:, None].repeat(slice_count, 1)
    return Poses(rotations, np.zeros((*rotations.shape[:2], 2), np.float32))


def extract_whitened_slices(
    residuals: WhitenedResidualBatch, projector: Projector, poses: Poses
) -> Array:
    """Return slices (B, M, P) at `poses` (B, M). Each volume gives M / V consecutive slices."""
    sampling = residuals.batch.sampling
    batch_size, slice_count = poses.origins.shape[:2]
    volume_indices = _assign_volumes(len(projector.spectra), slice_count).repeat(batch_size)
    slices = projector.extract_slices(volume_indices, _order_by_slice(poses.rotations), sampling)
    if poses.origins.any():
        slices *= sampling.compute_shift_phases(_order_by_slice(poses.origins))
    slices = slices.reshape(slice_count, batch_size, -1).swapaxes(0, 1)
    return np.multiply(slices, residuals.transfer[:, None], order="C")


def project_basis(
    residuals: WhitenedResidualBatch, projector: Projector, poses: Poses | None = None
) -> ProjectedBasis:
    """Project the volumes at `poses` (B, M), or by default each once at the particle's pose."""
    if poses is None:
        poses = repeat_particle_poses(residuals, len(projector.spectra))
    slices = residuals.remove_nuisances(extract_whitened_slices(residuals, projector, poses))
    real_slices = slices.view(np.float32)
    overlaps = real_slices @ residuals.residual.view(np.float32)[..., None]
    # The real and the imaginary part each have a noise variance of 1/2.
    return ProjectedBasis(
        slices, 2 * overlaps[..., 0], 2 * real_slices @ real_slices.swapaxes(1, 2)
    )


def infer_scores(
    residuals: WhitenedResidualBatch, projector: Projector, poses: Poses
) -> ScoredBatch:
    """Compute the posterior means (G + I)⁻¹ g of the components at `poses` (B, M)."""
    slices, overlaps, grams = project_basis(residuals, projector, poses)
    covariances = np.linalg.inv(grams + np.eye(grams.shape[1], dtype=np.float32))
    return ScoredBatch(
        residuals.residual,
        poses,
        scores=(covariances @ overlaps[..., None])[..., 0],
        noise_covariance=(covariances @ grams @ covariances).sum(axis=0),
        noise_bias=(covariances @ slices.view(np.float32)).view(np.complex64),
    )


def accumulate_statistics(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    score_batch: Callable[[WhitenedResidualBatch], ScoredBatch],
    *,
    volume_count: int,
    slice_count: int,
    symmetry: Array,
) -> SubspaceStatistics:
    """Back-project the residuals of the sorted `particle_indices`, weighted by their scores.

    Parameters
    ----------
    score_batch
        The E-step: `infer_scores`, or any other source of scores.
    volume_count, slice_count
        V and M.
    symmetry
        (G, 3, 3) rotations to impose on the volumes.
    """
    sampling = get_residual_sampling(particles, state.model)
    grid = VolumeGrid.from_max_shell(sampling.max_shell, 3)
    volume_indices = _assign_volumes(volume_count, slice_count)

    def weight_residuals(residuals: WhitenedResidualBatch) -> tuple[Array, ...]:
        residual, poses, scores, noise_covariance, noise_bias = score_batch(residuals)
        values = residual[:, None] * scores[..., None] - noise_bias
        if poses.origins.any():
            values *= sampling.compute_shift_phases(-poses.origins.reshape(-1, 2)).reshape(
                values.shape
            )
        data_weight = residuals.transfer * sampling.multiplicity
        weights = np.tile(residuals.transfer * data_weight, (slice_count, 1))
        values = _order_by_slice(values * data_weight[:, None])
        return (
            _order_by_slice(poses.rotations),
            values,
            weights,
            scores.T @ scores,
            noise_covariance,
        )

    def sum_batches(
        results: Iterator[tuple[Array, tuple[Array, ...]]],
    ) -> tuple[FourierAccumulator, Array, Array]:
        backprojector = Backprojector(
            CV_FOLD_COUNT * volume_count, grid, sampling, symmetry, executor
        )
        product_sums = np.zeros((CV_FOLD_COUNT, slice_count, slice_count))
        noise_sum = np.zeros((slice_count, slice_count))
        for positions, (rotations, values, weights, products, noise_covariance) in results:
            fold = particles.cv_fold_index[particle_indices[positions[0]]]
            targets = (int(fold) * volume_count + volume_indices).repeat(len(positions))
            backprojector.add_slices(targets, rotations, values, weights)
            product_sums[fold] += products
            noise_sum += noise_covariance
        return backprojector.collect_sums(), product_sums, noise_sum

    sums, *score_sums = map_reduce_residuals(
        particles, config, executor, state, particle_indices, weight_residuals, sum_batches
    )
    shape = CV_FOLD_COUNT, volume_count, *grid.spectrum_shape
    accumulators = FourierAccumulator(sums.numerator.reshape(shape), sums.weights.reshape(shape))
    return SubspaceStatistics(accumulators, *score_sums)


def compute_nystrom_matrix(score_covariance: Array, noise_covariance: Array) -> Array:
    """Return (QᵀC Q)^(-1/2), (R, R), with its rows in order of decreasing signal-to-noise ratio.

    QᵀC Q is the signal of the scores: `score_covariance` less `noise_covariance`, both (R, R).
    """
    ridge = 1e-6 * np.trace(noise_covariance) * np.eye(len(noise_covariance))
    variance_ratios, axes = scipy.linalg.eigh(score_covariance, noise_covariance + ridge)
    return (axes / np.sqrt(np.maximum(variance_ratios - 1, _MIN_SCORE_SNR))).T[::-1]


def solve_components(
    config: EMConfig,
    executor: Executor,
    model: Model,
    accumulators: FourierAccumulator,
    mixing: Array,
    max_shell: int,
) -> Array:
    """Return held-out components (folds, R, z, y, x), inside the focus mask of `config`.

    `mixing`, (R, V) or (folds, R, V), combines `accumulators` (folds, V, ...) of equal weights.
    """
    numerator = accumulators.numerator
    mixed = mixing.astype(np.float32) @ numerator.reshape(*numerator.shape[:2], -1)
    weights = accumulators.weights[:, : mixed.shape[1]]
    components = FourierAccumulator(mixed.reshape(weights.shape), weights)
    consensus_maps = VolumeGrid.from_max_shell(max_shell, 3).resample_maps(model.maps[:, 0])
    return estimate_held_out_differences(config, executor, components, consensus_maps, max_shell)


def _order_by_slice(values: Array) -> Array:
    """Flatten (B, M, ...) to (M · B, ...), so that one volume at a time is in the CPU's cache."""
    return np.ascontiguousarray(values.swapaxes(0, 1)).reshape(-1, *values.shape[2:])


def _assign_volumes(volume_count: int, slice_count: int) -> Array:
    return np.arange(volume_count).repeat(slice_count // volume_count)
