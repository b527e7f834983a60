"""The M-step: a new model from the sufficient statistics of an E-step."""

from __future__ import annotations

from dataclasses import replace
from typing import Callable

import numpy as np

from ..backend.executor import Executor
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..imaging.fourier import VolumeGrid
from ..imaging.fsc import find_significant_shells
from ..imaging.noise_model import NoiseModel
from . import config as thresholds
from .config import EMConfig
from .driver import MStepResult
from .e_step import SufficientStatistics
from .map_update.consensus_difference import pool_halves, update_maps
from .pose_space import PoseSpace
from .state import Model, ParticleEstimates, Priors

_DIRECTION_BATCH_SIZE = 4096  # particles; bounds the size of their matrix of cosines


def run_m_step(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    model: Model,
    statistics: SufficientStatistics,
    estimates: ParticleEstimates,
    particle_indices: Array,
    update_maps: Callable[..., tuple[Array, Array]] = update_maps,
) -> MStepResult:
    """Return the new model, and origins that follow its maps at `particle_indices`."""
    evaluated = estimates[particle_indices]
    priors = update_priors(particles, config, model.priors, evaluated, statistics)
    if config.map_constraint and priors.constraint_parameters is not None:
        parameters = config.map_constraint.refine_parameters(
            executor,
            pool_halves(statistics.accumulators).to_host(),
            statistics.reconstruction_max_shell,
            priors.constraint_parameters,
        )
        priors = replace(priors, constraint_parameters=parameters)
    maps, fsc = update_maps(config, executor, priors, statistics, model.maps)
    maps, offsets = recenter_maps(config.pose_space, priors, maps, particles.box_size)
    origins = estimates.poses.origins.copy()
    origins[particle_indices] = evaluated.poses.compute_recentered_origins(
        offsets[evaluated.labels]
    )
    updated = Model(
        maps,
        _update_alignment_max_shell(particles, config, model, fsc),
        update_noise(config, model.noise, statistics),
        _update_scale(config.scale_groups, model.scale, statistics.scale_sums),
        priors,
        fsc=fsc,
    )
    return MStepResult(updated, origins)


def update_noise(
    config: EMConfig, noise: NoiseModel, statistics: SufficientStatistics
) -> NoiseModel:
    """Refit the noise spectra to the residual power."""
    min_power = thresholds.MIN_NOISE_FRACTION * config.total_power.additive_power
    return noise.fit_moments(statistics.noise_moments, min_power)


def update_priors(
    particles: ParticleSource,
    config: EMConfig,
    priors: Priors,
    estimates: ParticleEstimates,
    statistics: SufficientStatistics,
) -> Priors:
    """Refit the priors to the `estimates` of the particles behind `statistics`.

    Class groups keep equal fractions, because with flat posteriors any lead would amplify itself.
    """
    inlier_probability = estimates.inlier_probability
    inlier_count = inlier_probability.sum()
    fractions = estimates.posteriors.sum(axis=0) / inlier_count
    fractions = np.maximum(fractions, thresholds.MIN_RELATIVE_CLASS_FRACTION / len(fractions))
    priors = replace(priors, class_fractions=fractions / fractions.sum())
    shift_sigma = np.sqrt(statistics.squared_shift_sum / (particles.dimensions * inlier_count))
    min_shift_sigma = thresholds.MIN_SHIFT_SIGMA * (
        config.mask.diameter_box_fraction * particles.box_size
    )
    outlier_fraction = np.clip(1 - inlier_probability.mean(), *thresholds.OUTLIER_FRACTION_RANGE)
    return replace(
        priors,
        class_fractions=priors.within_group_fractions.mean(axis=0),
        direction_density=_estimate_direction_density(config.pose_space, priors, estimates),
        shift_sigma=float(max(shift_sigma, min_shift_sigma)),
        outlier_fraction=float(outlier_fraction) if priors.outlier_fraction else 0.0,
    )


def recenter_maps(
    pose_space: PoseSpace, priors: Priors, maps: Array, box_size: int
) -> tuple[Array, Array]:
    """Centre `maps` (folds, K, z, y, x) by group; return them and the offsets (K, 3) in pixels."""
    class_offsets = pose_space.compute_center_offsets(maps.mean(axis=0))
    offsets = (priors.within_group_fractions @ class_offsets)[priors.class_group]
    if not offsets.any():
        return maps, offsets
    grid = VolumeGrid.from_maps(maps)
    kz, ky, kx = grid.frequencies
    x, y, z = offsets.T[..., None, None, None]
    phases = np.exp(2j * np.pi * (x * kx + y * ky + z * kz)).astype(np.complex64)
    return grid.compute_inverse_fft(grid.compute_fft(maps) * phases), offsets * box_size


def refit_class_fractions(
    posteriors: Array, class_fractions: Array, pseudocounts: Array | float
) -> Array:
    """Return `posteriors` (N, K), computed under `class_fractions`, under the MAP fractions.

    The `pseudocounts`, in particles per class, keep similar classes from collapsing into one.
    """
    likelihoods = posteriors / class_fractions.astype(np.float32)
    inlier_probability = posteriors.sum(axis=1)
    for _ in range(20):
        posteriors = likelihoods * (inlier_probability @ posteriors + np.float32(pseudocounts))
        posteriors /= posteriors.sum(axis=1, keepdims=True)
    return posteriors * inlier_probability[:, None]


def _estimate_direction_density(
    pose_space: PoseSpace, priors: Priors, estimates: ParticleEstimates
) -> Array:
    """Return (G, D): each group's histogram of view directions, smoothed and symmetrised."""
    directions = pose_space.view_directions
    views = estimates.poses.rotations[:, :, 2]
    batches = np.split(views, range(_DIRECTION_BATCH_SIZE, len(views), _DIRECTION_BATCH_SIZE))
    bins = np.concatenate([(batch @ directions.T).argmax(axis=1) for batch in batches])
    counts = np.zeros(priors.direction_density.shape)
    np.add.at(counts, (priors.class_group[estimates.labels], bins), estimates.inlier_probability)
    cosines = directions @ pose_space.symmetry @ directions.T
    sigma = np.radians(thresholds.DIRECTION_SMOOTHING_DEGREES)
    smoothing = np.exp((cosines - 1) / sigma**2).sum(axis=0)
    density = (counts + 1) @ (smoothing / smoothing.sum(axis=0))
    uniform_weight = thresholds.UNIFORM_DIRECTION_WEIGHT
    return uniform_weight + (1 - uniform_weight) * density / density.mean(axis=1, keepdims=True)


def _update_alignment_max_shell(
    particles: ParticleSource, config: EMConfig, model: Model, fsc: Array
) -> int:
    """Return the last shell at which the FSC is significant both there and one shell further.

    Alignment correlates the noise up to the current limit, and the mask spreads that by one shell.
    """
    pose_space = config.pose_space
    parameters = model.priors.constraint_parameters
    redundancy: float = len(pose_space.symmetry)
    if config.map_constraint and parameters is not None:
        redundancy *= config.map_constraint.count_copies(parameters)
    redundancy *= particles.symmetry_copy_count / len(model.priors.direction_density)
    is_significant = find_significant_shells(
        fsc, config.mask.diameter_box_fraction, pose_space.dimensions, redundancy
    )
    max_shell = np.flatnonzero(is_significant[:-1] & is_significant[1:]).max(initial=0)
    return int(max(min(max_shell, config.max_allowed_shell), model.alignment_max_shell))


def _update_scale(groups: Array, scale: Array, scale_sums: Array) -> Array:
    """Return (N,): each group's least-squares scale, shrunk to the mean by empirical Bayes."""
    overlap = np.bincount(groups, scale_sums[:, 0] / scale)
    energy = np.bincount(groups, scale_sums[:, 1] / scale**2)
    if overlap.sum() <= 0:
        return scale
    has_data = energy > 0
    mean = overlap.sum() / energy.sum()
    deviation = overlap[has_data] / energy[has_data] / mean - 1
    error_variance = 1 / (2 * energy[has_data] * mean**2)
    true_variance = max(np.average(deviation**2 - error_variance, weights=energy[has_data]), 0)
    group_scale = np.ones(len(has_data), np.float32)
    group_scale[has_data] += deviation * true_variance / (true_variance + error_variance)
    return np.clip(group_scale, *thresholds.SCALE_RANGE)[groups]
