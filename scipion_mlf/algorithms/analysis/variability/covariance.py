"""Eigenvolumes, their eigenvalues on held-out particles, and per-particle latent coordinates."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable, NamedTuple

import numpy as np
from scipy.special import chdtri

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...data.partition import CV_FOLD_COUNT
from ...em.config import MIN_COMPONENT_GAIN, MODEL_ERROR_GAIN, EMConfig, RandomStreamId
from ...em.e_step import get_reconstruction_max_shell
from ...em.map_update.shared_basis import combine_basis
from ...em.ppca import create_held_out_projectors, project_basis
from ...em.residual_analysis import scatter_results
from ...em.selection.latent_mixture import LatentData, LatentMixture
from ...em.state import EMState
from ...imaging.contrast import detect_contrast_sign
from ...imaging.fourier import VolumeGrid
from ...methods.memory_estimates import estimate_classification_bytes
from .consensus import Consensus
from .dense import MAX_BLOB_COUNT
from .moments import CovarianceEquations, estimate_mean_coordinates

_VALIDATION_FRACTION = 0.2  # of the images
_MAX_VALIDATION_SIZE = 10_000  # images
_FALSE_POSITIVE_RATE = 0.001  # family-wise, over all components
_MODEL_ERROR = 0.06  # systematic error, relative to the noise variance of a coordinate

ComponentEstimator = Callable[[ParticleSource, EMConfig, Executor, EMState, Array, int], Array]


class DataSplit(NamedTuple):
    """The inliers that fit the components, and those that test them, each in a random order."""

    training_indices: Array
    validation_indices: Array

    @classmethod
    def from_consensus(cls, consensus: Consensus) -> DataSplit:
        rng = consensus.config.create_rng(0, RandomStreamId.SAMPLE)
        order = rng.permutation(consensus.inlier_indices)
        # One symmetry copy of a validation image is used, and all are excluded from training.
        image_indices = order // consensus.particles.symmetry_copy_count
        first_copies = np.sort(np.unique(image_indices, return_index=True)[1])
        size = min(int(np.ceil(_VALIDATION_FRACTION * len(first_copies))), _MAX_VALIDATION_SIZE)
        is_excluded = np.isin(image_indices, image_indices[first_copies[:size]])
        return cls(order[~is_excluded], order[first_copies[:size]])


@dataclass(frozen=True)
class Covariance:
    """R components, the significant ones first and then by decreasing eigenvalue.

    Attributes
    ----------
    maps
        (folds, R, z, y, x). Their mean over folds is orthonormal on the particles' grid.
    eigenvalues
        (R,) variances along the components, in squared density units.
    noise_levels
        (R,) significance thresholds of the eigenvalues.
    overlaps, grams
        (N, R) and (N, R, R): g and G of `em.ppca`, centred in each fold.
    """

    maps: Array
    eigenvalues: Array
    noise_levels: Array
    overlaps: Array
    grams: Array

    @classmethod
    def from_consensus(
        cls,
        consensus: Consensus,
        split: DataSplit,
        component_count: int,
        fit_components: ComponentEstimator,
    ) -> Covariance:
        """Fit components to a training subset, and estimate eigenvalues on the other particles."""
        particles, config = consensus.particles, consensus.config
        training_indices, validation_indices = split
        order = consensus.inlier_indices
        inputs = particles, config, consensus.executor, consensus.state
        maps = fit_components(*inputs, np.sort(training_indices), component_count)
        axes = consensus.executor.run_replicated(find_principal_axes, maps, particles.box_size)
        maps = combine_basis(maps, axes)
        get_projector = create_held_out_projectors(
            maps, particles.cv_fold_index, config.mask.padding
        )
        overlaps = np.zeros((len(particles), maps.shape[1]), np.float32)
        grams = np.zeros((*overlaps.shape, maps.shape[1]), np.float32)
        consensus.map_reduce(
            np.arange(len(particles)),
            lambda residuals: project_basis(residuals, get_projector(residuals))[1:],
            scatter_results(overlaps, grams),
        )
        for fold in range(CV_FOLD_COUNT):
            is_in_fold = particles.cv_fold_index == fold
            fold_inliers = order[is_in_fold[order]]
            mean = estimate_mean_coordinates(overlaps[fold_inliers], grams[fold_inliers])
            overlaps[is_in_fold] -= grams[is_in_fold] @ mean

        eigenvalues, levels = _estimate_eigenvalues(
            overlaps[validation_indices].astype(float), grams[validation_indices].astype(float)
        )
        ranking = np.lexsort((-eigenvalues, eigenvalues <= levels))
        overlaps, grams = overlaps[:, ranking], grams[:, ranking][:, :, ranking]
        return cls(maps[:, ranking], eigenvalues[ranking], levels[ranking], overlaps, grams)

    @property
    def significant_count(self) -> int:
        return int(np.sum(self.eigenvalues > self.noise_levels))

    def compute_whitening(self) -> Array:
        """Return the basis (R, S) of the significant components in which the mean G is I."""
        selection = np.eye(len(self.eigenvalues))[:, : max(self.significant_count, 1)]
        data = LatentData(self.overlaps, self.grams)
        return selection @ data.change_basis(selection).compute_whitening()

    def count_supported_components(self, validation_indices: Array) -> int:
        """Return the number of components up to the last that raises the held-out likelihood."""
        data = LatentData(self.overlaps, self.grams)[validation_indices]
        origin = LatentMixture(np.zeros((1, data.rank)), np.ones(1))
        ratios = compute_gain_ratios(data, origin, np.diag(np.maximum(self.eigenvalues, 0)))
        return max([self.significant_count, *(np.flatnonzero(ratios > 1) + 1).tolist()])

    def truncate_components(self, count: int) -> Covariance:
        kept = np.s_[:count]
        arrays = self.overlaps[:, kept], self.grams[:, kept, kept]
        return Covariance(
            self.maps[:, kept], self.eigenvalues[kept], self.noise_levels[kept], *arrays
        )

    def compute_coordinates(self) -> Array:
        """Return the posterior means (N, R), in the units of the eigenvalues' square roots."""
        prior_precision = np.diag(1 / np.maximum(self.eigenvalues, self.noise_levels)).astype(
            np.float32
        )
        return np.linalg.solve(self.grams + prior_precision, self.overlaps[..., None])[..., 0]


class CovarianceResults(NamedTuple):
    """The results of a covariance job. Maps are centred, on the particles' grid."""

    mean: Array
    eigenvolumes: list[Array]
    coordinates: Array  # (N, R)
    labels: Array  # (N,), from 0


def estimate_covariance_bytes(
    particles: ParticleSource,
    config: EMConfig,
    thread_count: int,
    component_count: int,
    class_count: int,
    is_dense: bool,
) -> float:
    """Estimate the memory of a classification, the padded transforms and their slices."""
    basis_size = MAX_BLOB_COUNT if is_dense else component_count
    max_shell = get_reconstruction_max_shell(config.max_allowed_shell, particles.box_size)
    voxel_count = (2 * max_shell + 4) ** 3
    map_bytes = (basis_size + 4 * component_count) * 50 * voxel_count + 24 * basis_size**4
    slice_bytes = (thread_count + 1) * particles.batch_size * basis_size * 60 * max_shell**2
    gram_bytes = 16 * component_count**2 * len(particles)
    config = replace(config, class_count=max(component_count, class_count))
    classification_bytes = estimate_classification_bytes(particles, config, thread_count)
    return classification_bytes + map_bytes + slice_bytes + gram_bytes


def compute_gain_ratios(validation: LatentData, mixture: LatentMixture, covariance: Array) -> Array:
    """Return (R,): the log-likelihood that each component adds, over what noise can add.

    The coordinates follow `mixture`, with the `covariance` (R, R) around each of its classes.
    """
    mean = mixture.fractions @ mixture.centers

    def compute_log_likelihood(is_kept: Array) -> float:
        data, offsets = validation.marginalize_variation(covariance * np.outer(is_kept, is_kept))
        reduced = replace(mixture, centers=np.where(is_kept, mixture.centers, mean))
        return reduced.compute_log_likelihood(data) + offsets.sum(dtype=float)

    full = compute_log_likelihood(np.ones(validation.rank, bool))
    values = [compute_log_likelihood(is_kept) for is_kept in ~np.eye(validation.rank, dtype=bool)]
    return (full - np.array(values)) / (MIN_COMPONENT_GAIN + MODEL_ERROR_GAIN * len(validation))


def _estimate_eigenvalues(overlaps: Array, grams: Array) -> tuple[Array, Array]:
    """Return each component's variance and its significance threshold, both (R,)."""
    particle_count, component_count = overlaps.shape

    def create_equations(noise_variances: Array) -> CovarianceEquations:
        """Return the normal equations in which `noise_variances` (R,) count as noise."""
        inverse = np.linalg.inv(np.eye(component_count) + grams * noise_variances)
        equations = CovarianceEquations(component_count)
        equations.add_particles((inverse @ overlaps[..., None])[..., 0], inverse @ grams)
        return equations

    variances = np.maximum(
        np.diag(create_equations(np.zeros(component_count)).solve_covariance()), 0
    )
    systems = [create_equations(variances * is_other) for is_other in 1 - np.eye(component_count)]
    eigenvalues = np.diag([np.diag(system.solve_covariance()) for system in systems])
    errors = np.diag([system.compute_standard_errors() for system in systems])
    # The quantile is chi-squared, because a mean of few squares is skewed.
    quantile = chdtri(particle_count, _FALSE_POSITIVE_RATE / component_count)
    z_threshold = (quantile - particle_count) / np.sqrt(2 * particle_count)
    model_errors = _MODEL_ERROR * np.diag(np.linalg.pinv(grams.mean(axis=0)))
    return eigenvalues, z_threshold * errors + model_errors


def find_principal_axes(components: Array, box_size: int) -> Array:
    """Return the weights (R, R) of `components` (folds, R, z, y, x) in their eigenvolumes.

    These are orthonormal on a grid of `box_size`, and have positive contrast.
    """
    mean = components.mean(axis=0).reshape(components.shape[1], -1).astype(float)
    eigenvalues, axes = np.linalg.eigh(
        mean @ mean.T * (VolumeGrid.from_maps(components).size / box_size) ** 3
    )
    axes = (axes / np.sqrt(np.maximum(eigenvalues, 1e-10 * eigenvalues[-1])))[:, ::-1]
    axes *= [detect_contrast_sign(volume) for volume in axes.T @ mean]
    return axes
