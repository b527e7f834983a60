"""Pose spaces of helical segments, in the frame in which their filament lies along x."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backend.kernels import Array
from ...data.filaments import Filaments
from ...em.pose_space import PoseSpace2D, PoseSpace3D
from ...imaging.poses import convert_eulers_to_rotations, create_in_plane_rotations

ANGULAR_PRIOR_SIGMA = 5.0  # degrees, for tilt and psi
ANGULAR_SEARCH_RANGE = 3 * ANGULAR_PRIOR_SIGMA


@dataclass(frozen=True)
class HelicalPoseSpace2D(PoseSpace2D):
    """2D class averages of `filaments`, whose `width` is a fraction of the box edge."""

    filaments: Filaments | None = None
    width: float = 1
    psi_range = ANGULAR_SEARCH_RANGE

    @property
    def search_cycles(self) -> float:
        return _get_search_cycles(self.width)

    @property
    def orientation_volume(self) -> float:
        return len(self.view_directions)  # the prior on psi is already a density

    def draw_rotations(self, particle_indices: Array, rng: np.random.Generator) -> Array:
        super().draw_rotations(particle_indices, rng)  # advances `rng`; seeded results depend on it
        return _draw_near_priors(self.filaments, particle_indices, rng, is_3d=False)


@dataclass(frozen=True)
class HelicalPoseSpace3D(PoseSpace3D):
    """3D maps of `filaments`, whose `width` is a fraction of the box edge."""

    filaments: Filaments | None = None
    width: float = 1
    # Half a rise; a longer shift is equivalent to a rotation about the axis.
    max_axial_shift: float = 0
    psi_range = ANGULAR_SEARCH_RANGE

    @property
    def search_cycles(self) -> float:
        return _get_search_cycles(self.width)

    @property
    def orientation_volume(self) -> float:
        return 2 * np.pi / len(self.symmetry)  # the priors on tilt and psi are already densities

    def draw_rotations(self, particle_indices: Array, rng: np.random.Generator) -> Array:
        super().draw_rotations(particle_indices, rng)  # advances `rng`; seeded results depend on it
        return _draw_near_priors(self.filaments, particle_indices, rng, is_3d=True)

    def compute_center_offsets(self, maps: Array) -> Array:
        """Return zeros, because the helical symmetry fixes the axis."""
        return np.zeros((len(maps), 3), np.float32)


def _get_search_cycles(width: float) -> float:
    """Return a resolution that includes layer lines, which alone determine the azimuth."""
    return float(np.clip(9 / width, 12, 22))


def _draw_near_priors(
    filaments: Filaments | None, particle_indices: Array, rng: np.random.Generator, is_3d: bool
) -> Array:
    """Return rotations at the priors on tilt and psi, with random azimuth and polarity."""
    assert filaments
    azimuths = rng.uniform(0, 360, len(particle_indices))
    flips = 180 * rng.integers(2, size=len(particle_indices))
    eulers = np.column_stack([azimuths, filaments.tilt[particle_indices], 0 * azimuths]) * is_3d
    return convert_eulers_to_rotations(eulers) @ create_in_plane_rotations(
        flips + filaments.psi[particle_indices]
    )
