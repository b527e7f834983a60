"""The full covariance of a small region, in a basis of Gaussian blobs."""

from __future__ import annotations

from functools import partial
from typing import Iterator

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...data.partition import CV_FOLD_COUNT
from ...em.config import BLOB_SIGMAS, EMConfig
from ...em.ppca import project_basis
from ...em.residual_analysis import (
    WhitenedResidualBatch,
    get_residual_sampling,
    map_reduce_residuals,
)
from ...em.selection.residual_variance import BlobSites
from ...em.state import EMState
from ...imaging.fourier import VolumeGrid
from ...imaging.projection import Projector
from .moments import CovarianceEquations, estimate_mean_coordinates

MAX_BLOB_COUNT = 64  # the normal equations grow with its fourth power
_MEAN_SAMPLE_SIZE = 10_000  # particles
_BLOB_SPACING = 2.0  # blob sigmas


def fit_dense_components(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    component_count: int,
) -> Array:
    """Return the leading components (folds, R, z, y, x), which are the same for all folds."""
    basis = _create_basis(config, get_residual_sampling(particles, state.model).max_shell)
    projector = Projector.from_maps(basis)
    map_reduce = partial(map_reduce_residuals, particles, config, executor, state)

    def project_batch(residuals: WhitenedResidualBatch) -> tuple[Array, Array]:
        return project_basis(residuals, projector)[1:]

    batch_sums = map_reduce(
        particle_indices[:: -(-len(particle_indices) // _MEAN_SAMPLE_SIZE)],
        project_batch,
        lambda results: [[array.sum(axis=0) for array in arrays] for _, arrays in results],
    )
    mean = estimate_mean_coordinates(*map(np.array, zip(*batch_sums)))
    equations = CovarianceEquations(len(basis))

    def add_batches(results: Iterator[tuple[Array, tuple[Array, Array]]]) -> tuple[Array, Array]:
        for _, (overlaps, grams) in results:
            equations.add_particles(overlaps - grams @ mean, grams)
        return equations.right_hand_side, equations.gram_products

    map_reduce(particle_indices, project_batch, add_batches)
    eigenvalues, eigenvectors = np.linalg.eigh(equations.solve_covariance())
    loadings = (eigenvectors * np.sqrt(np.abs(eigenvalues)))[:, : -component_count - 1 : -1]
    return np.stack([np.tensordot(loadings.astype(np.float32).T, basis, 1)] * CV_FOLD_COUNT)


def _create_basis(config: EMConfig, max_shell: int) -> Array:
    """Return orthonormal maps (S, z, y, x) that span the narrowest blobs that fill the region."""
    grid = VolumeGrid.from_max_shell(max_shell, 3)
    sigma = BLOB_SIGMAS[0] / 2
    while (
        len((sites := BlobSites.from_config(config, (sigma,), _BLOB_SPACING)).sigmas)
        > MAX_BLOB_COUNT
    ):
        sigma *= 1.05
    blobs = sites.render_blobs(grid) * (config.focus_mask or config.mask).render_mask(grid)
    _, singular_values, basis = np.linalg.svd(blobs.reshape(len(blobs), -1), full_matrices=False)
    return basis[singular_values > 0.03 * singular_values[0]].reshape(-1, *grid.shape)
