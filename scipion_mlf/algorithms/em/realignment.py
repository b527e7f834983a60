"""Thorough searches for the outliers of a 3D run, since misaligned particles look like junk."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..backend.executor import Executor
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..imaging.fourier import VolumeGrid
from . import config as thresholds
from . import schedule
from .config import EMConfig
from .e_step import evaluate_particles
from .pose_space import PoseSpace3D
from .search.strategies import CoarseToFineSearch
from .state import EMState, Model, ParticleEstimates


def realign_outliers(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    min_search_factor: float = 1,
) -> ParticleEstimates:
    """Search the outliers among `particle_indices` again, if a trial recovers enough of them.

    The search has more candidates, at least `min_search_factor` times the usual resolution, and
    separate templates for the classes that do not resemble their consensus map. It ends at the
    coarse limit, so the caller evaluates the particles again.
    """
    estimates, pose_space = state.estimates, config.pose_space
    if config.fixed_poses or config.search_class or particles.dimensions == 3:
        return estimates
    is_outlier = estimates.is_assigned & (estimates.inlier_probability < 0.5)
    outliers = particle_indices[is_outlier[particle_indices]]
    if not isinstance(pose_space, PoseSpace3D) or not len(outliers):
        return estimates
    coarse_model = state.limit_resolution(schedule.get_coarse_max_shell(config)).model
    model = executor.run_replicated(_separate_dissimilar_classes, config, coarse_model)
    config = schedule.scale_global_search(config, state, min_search_factor)
    key = len(state.history) + 1
    search = CoarseToFineSearch(key, thresholds.REALIGNMENT_DRAW_COUNT, wide_shift_search=True)
    is_trial = (
        np.arange(len(outliers)) % (len(outliers) // thresholds.REALIGNMENT_TRIAL_SIZE + 1) == 0
    )
    for indices in outliers[is_trial], outliers[~is_trial]:
        if len(indices):
            estimates = estimates.reset_convergence(np.isin(np.arange(len(particles)), indices))
            estimates, _ = evaluate_particles(
                particles, config, executor, model, search, estimates, indices, key
            )
            if np.mean(estimates.inlier_probability[indices]) < thresholds.MIN_RECOVERY_RATE:
                break
    # Without this, the next E-step would repeat the search that has just succeeded.
    is_recovered = is_outlier & (estimates.inlier_log_ratio > thresholds.DECISIVE_INLIER_LOG_RATIO)
    return replace(estimates, pose_converged=estimates.pose_converged | is_recovered)


def _separate_dissimilar_classes(config: EMConfig, model: Model) -> Model:
    """Give the classes that differ most from their consensus map a group, and so a search, each."""
    priors = model.priors
    max_shell = round(config.pose_space.search_cycles / config.mask.diameter_box_fraction)
    grid = VolumeGrid.from_max_shell(max_shell, 3)
    # The factor stands in for the CTF and the noise, which both weight the lowest shells down.
    spectra = grid.compute_fft(grid.resample_maps(model.maps[0])) * np.sqrt(grid.radial_frequency)
    spectra = spectra.reshape(len(spectra), -1)
    means = (priors.within_group_fractions @ spectra)[priors.class_group]
    ratios = np.linalg.norm(spectra - means, axis=1) / (np.linalg.norm(means, axis=1) + 1e-30)
    labels = np.argsort(-ratios)[: thresholds.MAX_SEPARATE_CLASS_COUNT]
    labels = labels[ratios[labels] ** 2 > thresholds.MIN_SEPARATE_CLASS_POWER]
    groups = priors.class_group.copy()
    groups[labels] = groups.max() + 1 + np.arange(len(labels))
    _, first_labels, groups = np.unique(groups, return_index=True, return_inverse=True)
    density = priors.direction_density[priors.class_group[first_labels]]
    return model.replace_priors(class_group=groups, direction_density=density)
