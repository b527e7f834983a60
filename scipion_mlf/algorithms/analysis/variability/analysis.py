"""The steps of a covariance analysis: the number of components, and then any motion."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...em.config import EMConfig
from ...em.e_step import get_reconstruction_max_shell
from ...imaging.fourier import VolumeGrid
from . import motion, trajectory
from .consensus import Consensus
from .covariance import ComponentEstimator, Covariance, DataSplit
from .motion import Motion, detect_motion, refine_motion
from .nuisances import NUISANCE_COUNT

_INITIAL_COMPONENT_COUNT = 6  # three harmonics of a motion; each further trial has twice as many
_SPARE_COUNT = 2  # components; with fewer, a weak one can stay mixed with noise
_COARSE_CYCLES = 7  # per diameter; resolves a domain


class Variability(NamedTuple):
    consensus: Consensus  # with refined poses, if there is a motion
    covariance: Covariance
    coordinates: Array  # (N, R) posterior means
    motion: Motion | None


def estimate_motion_bytes(
    particles: ParticleSource, config: EMConfig, component_count: int
) -> float:
    """Estimate the memory that a motion adds to that of `estimate_covariance_bytes`."""
    max_shell = get_reconstruction_max_shell(config.max_allowed_shell, particles.box_size)
    voxel_count = VolumeGrid.from_max_shell(max_shell, 3).size ** 3
    refinement_bytes = (16 * motion.BIN_COUNT + 100 * motion.POSE_MAP_COUNT) * voxel_count
    joint_gram_bytes = 4 * (component_count + NUISANCE_COUNT) ** 2 * len(particles)
    size = VolumeGrid.from_max_shell(min(particles.max_shell, trajectory.MAX_SHELL), 3).size
    return max(refinement_bytes + joint_gram_bytes, 26 * trajectory.BIN_COUNT * size**3)


def analyze_variability(
    consensus: Consensus,
    fit_components: ComponentEstimator,
    count_range: tuple[int, int],
    refines_poses: bool,
) -> Variability:
    """Find the components that held-out particles support, within `count_range`. Collective."""
    split, (min_count, max_count) = DataSplit.from_consensus(consensus), count_range
    count = min(max(_INITIAL_COMPONENT_COUNT, min_count), max_count)
    # A large motion is found at a fraction of the cost at low resolution, and is then refined.
    coarse_shell = round(_COARSE_CYCLES / consensus.config.mask.diameter_box_fraction)
    stages = [consensus]
    has_finer_shells = consensus.state.model.alignment_max_shell > 1.5 * coarse_shell
    if has_finer_shells and not consensus.config.focus_mask:
        stages.insert(0, replace(consensus, state=consensus.state.limit_resolution(coarse_shell)))
    may_move = True
    for stage in stages:
        while True:
            covariance = Covariance.from_consensus(stage, split, count, fit_components)
            supported_count = consensus.executor.run_replicated(
                covariance.count_supported_components, split.validation_indices
            )
            is_complete = supported_count + _SPARE_COUNT <= count or count == max_count
            fit = detect_motion(stage, covariance, split, is_complete) if may_move else None
            if result := fit and refine_motion(consensus, fit, split, count_range, refines_poses):
                return Variability(result.consensus, result.covariance, result.coordinates, result)
            may_move = may_move and not fit
            if is_complete:
                break
            count = min(2 * count, max_count)
        count = int(np.clip(supported_count + _SPARE_COUNT + 1, min_count, max_count))
    covariance = covariance.truncate_components(max(supported_count, min_count))
    return Variability(consensus, covariance, covariance.compute_coordinates(), None)
