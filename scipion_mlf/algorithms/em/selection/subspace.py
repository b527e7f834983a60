"""A subspace of maps that holds the differences between states, learnt at fixed poses.

This is the probabilistic PCA of `em.ppca` with a mixture of classes as the prior on the latent
coordinates. A Gaussian prior weights every particle by its coordinate, so the noise of the many
hides the signal of a rare state; the mixture weights only the likely members of that state.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Callable

import numpy as np
import scipy.linalg

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...data.partition import CV_FOLD_COUNT
from ...imaging.fourier import VolumeGrid
from .. import config as thresholds
from .. import ppca
from ..config import EMConfig
from ..map_update.differences import estimate_held_out_differences
from ..map_update.shared_basis import find_class_basis
from ..residual_analysis import (
    WhitenedResidualBatch,
    get_residual_sampling,
    map_reduce_residuals,
    scatter_results,
)
from ..state import EMState
from .latent_mixture import LatentData, LatentMixture
from .local_components import propose_components

_LINEAR_SCORE_WEIGHT = 0.05  # the prior variance with which a component without classes is updated


@dataclass(frozen=True)
class GroupSubspace:
    """The passes over the particles of one class group. A basis is (folds, R, z, y, x).

    Attributes
    ----------
    state
        Gives the poses, and the resolution of all passes.
    labels
        The classes of the group.
    """

    particles: ParticleSource
    config: EMConfig
    executor: Executor
    state: EMState
    labels: Array

    @cached_property
    def _max_shell(self) -> int:
        return get_residual_sampling(self.particles, self.state.model).max_shell

    @cached_property
    def _grid(self) -> VolumeGrid:
        return VolumeGrid.from_max_shell(self._max_shell, 3)

    @cached_property
    def mean_maps(self) -> Array:
        """(folds, z, y, x): the origin of the subspace, on the grid of the model."""
        model = self.state.model
        fractions = model.priors.within_group_fractions.sum(axis=0)[self.labels]
        return np.tensordot(fractions, model.maps[:, self.labels], (0, 1))

    def create_class_basis(self) -> Array:
        """Return the principal components of the differences between the class maps."""
        basis = find_class_basis(self.state.model.maps[:, self.labels])
        return self._grid.resample_maps(basis)[:, : thresholds.MAX_SUBSPACE_RANK]

    def create_seed_basis(self, particle_indices: Array, count: int) -> Array:
        """Return up to `count` local components, which are the same for all folds."""
        inputs = self.particles, self.config, self.executor, self.state
        maps = propose_components(*inputs, particle_indices, count, self._grid)
        return np.stack([maps] * CV_FOLD_COUNT)

    def project_particles(self, basis: Array, particle_indices: Array) -> LatentData:
        """Return the overlaps and Gram matrices of the sorted `particle_indices`."""
        get_projector, subtract_mean = self._create_projectors(basis), self._mean_subtraction
        overlaps = np.zeros((len(particle_indices), basis.shape[1]), np.float32)
        grams = np.zeros((*overlaps.shape, basis.shape[1]), np.float32)

        def project_batch(residuals: WhitenedResidualBatch) -> tuple[Array, Array]:
            return ppca.project_basis(subtract_mean(residuals), get_projector(residuals))[1:]

        inputs = self.particles, self.config, self.executor, self.state
        map_reduce_residuals(
            *inputs, particle_indices, project_batch, scatter_results(overlaps, grams)
        )
        return LatentData(overlaps, grams, self.executor)

    def update_basis(
        self, basis: Array, particle_indices: Array, data: LatentData, mixture: LatentMixture
    ) -> Array:
        """Return the next basis, strongest first, from the particles' `data` in this `basis`."""
        folds = self.particles.cv_fold_index[particle_indices]
        scores, jacobians = _compute_scores(data, mixture, folds)
        get_projector, subtract_mean = self._create_projectors(basis), self._mean_subtraction

        def score_batch(residuals: WhitenedResidualBatch) -> ppca.ScoredBatch:
            positions = np.searchsorted(particle_indices, residuals.batch.particle_indices)
            poses = ppca.repeat_particle_poses(residuals, data.rank)
            slices = residuals.remove_nuisances(
                ppca.extract_whitened_slices(residuals, get_projector(residuals), poses)
            )
            # By Stein's lemma, noise correlates with the scores through their Jacobian.
            noise_bias = (jacobians[positions] @ slices.view(np.float32)).view(np.complex64)
            residual = subtract_mean(residuals).residual
            unused = np.zeros((data.rank, data.rank))
            return ppca.ScoredBatch(residual, poses, scores[positions], unused, noise_bias)

        statistics = ppca.accumulate_statistics(
            self.particles,
            self.config,
            self.executor,
            self.state,
            particle_indices,
            score_batch,
            volume_count=data.rank,
            slice_count=data.rank,
            symmetry=self.config.pose_space.symmetry,
        )
        mean_maps = self._grid.resample_maps(self.mean_maps)
        return estimate_held_out_differences(
            self.config, self.executor, statistics.accumulators, mean_maps, self._max_shell
        )

    def _create_projectors(self, basis: Array) -> ppca.ProjectorLookup:
        folds = self.particles.cv_fold_index
        return ppca.create_held_out_projectors(
            basis, folds, self.config.mask.padding, self.executor
        )

    @cached_property
    def _mean_subtraction(self) -> Callable[[WhitenedResidualBatch], WhitenedResidualBatch]:
        """Refers residuals to the mean map. The nuisances remain those of each one's class."""
        if len(self.labels) == 1:
            return lambda residuals: residuals
        get_projector = self._create_projectors(self._grid.resample_maps(self.mean_maps)[:, None])

        def subtract_mean(residuals: WhitenedResidualBatch) -> WhitenedResidualBatch:
            poses = ppca.repeat_particle_poses(residuals, 1)
            mean = ppca.extract_whitened_slices(residuals, get_projector(residuals), poses)[:, 0]
            return replace(residuals, residual=residuals.residual + residuals.predicted - mean)

        return subtract_mean


def _compute_scores(data: LatentData, mixture: LatentMixture, folds: Array) -> tuple[Array, Array]:
    """Return uncorrelated scores (N, R) of unit variance, and their Jacobians (N, R, R) in g.

    The scores span the posterior means of the coordinates, and are centred in each of the `folds`.
    """
    posteriors = mixture.evaluate_particles(data)[0].T
    centers = mixture.centers.astype(np.float32)
    means = posteriors @ centers
    covariances = np.tensordot(posteriors, centers[:, :, None] * centers[:, None], 1)
    covariances -= means[:, :, None] * means[:, None]
    identity = np.eye(data.rank, dtype=np.float32)
    jacobians = covariances + _LINEAR_SCORE_WEIGHT * (identity - data.grams @ covariances)
    scores = means + _LINEAR_SCORE_WEIGHT * data.subtract_coordinates(means)
    for fold in np.unique(folds):
        scores[folds == fold] -= scores[folds == fold].mean(axis=0)
    # Unlike a rotation, Gram-Schmidt does not mix a weak local component with the noise of others.
    stacked = np.vstack([scores.astype(float), _LINEAR_SCORE_WEIGHT * identity])
    triangle, order = scipy.linalg.qr(stacked, mode="r", pivoting=True)
    matrix = identity[:, order] @ np.linalg.inv(triangle[: data.rank]) * np.sqrt(len(data))
    matrix = matrix.astype(np.float32)
    return scores @ matrix, matrix.T @ jacobians
