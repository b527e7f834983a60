"""The EM configuration for a job's input."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..algorithms.data.particles import ParticleSource
from ..algorithms.em.config import EMConfig
from ..algorithms.em.pose_space import PoseSpace, PoseSpace3D
from ..algorithms.imaging.fourier import get_max_shell
from .job_input import JobInput

_DEFAULT_MAX_CYCLES = 50  # per diameter
_MAX_AUTOMATIC_CLASS_COUNT = {2: 200, 3: 64}  # by dimensions
_VALIDATION_SHELL_COUNT = 2  # always excluded from alignment, so that their FSC is unbiased


def create_em_config(
    data: JobInput,
    pose_space: PoseSpace,
    class_count: int | None,
    max_resolution: float | None = None,
    scale: str = "micrograph",
) -> EMConfig:
    """Return a configuration with the input's solvent mask and seed.

    A `class_count` of None is selected by the run. `max_resolution` is in Å, and `scale` names
    the particles that share an intensity scale.
    """
    particles = data.particles
    max_shell = _DEFAULT_MAX_CYCLES / data.diameter
    if max_resolution:
        max_shell = convert_resolution_to_shell(particles, max_resolution)
    scale_groups = {
        "micrograph": particles.micrograph_index,
        "particle": np.arange(len(particles)),
        "none": np.zeros(len(particles), int),
    }
    return EMConfig(
        data.total_power,
        pose_space,
        data.create_solvent_mask(pose_space.dimensions),
        class_count or _MAX_AUTOMATIC_CLASS_COUNT[pose_space.dimensions],
        scale_groups[scale],
        min(int(max_shell), particles.max_shell - _VALIDATION_SHELL_COUNT),
        data.seed,
        selects_class_count=class_count is None,
    )


def create_fixed_pose_config(
    data: JobInput, symmetry: str, max_resolution: float | None = None
) -> EMConfig:
    """Return the configuration of one 3D class at the input's poses. `max_resolution` is in Å."""
    config = create_em_config(data, PoseSpace3D(data.get_point_group(symmetry)), 1, max_resolution)
    return replace(config, fixed_poses=data.read_poses())


def convert_resolution_to_shell(particles: ParticleSource, resolution: float) -> float:
    """Return the fractional shell of a `resolution` in Å, limited to the usable shells."""
    shell = particles.box_size_angstrom / resolution
    return float(np.clip(shell, 2, get_max_shell(particles.box_size)))


def convert_shell_to_resolution(particles: ParticleSource, shell: int) -> float:
    """Return the resolution in Å, rounded for a report."""
    return round(particles.box_size_angstrom / max(shell, 1), 2)
