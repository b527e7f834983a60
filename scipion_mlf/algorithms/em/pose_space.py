"""Pose spaces: the dimensions, symmetry and allowed poses of 2D and 3D classes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from ..backend.kernels import Array
from ..imaging.contrast import detect_contrast_sign
from ..imaging.fourier import VolumeGrid
from ..imaging.poses import (
    Poses,
    convert_eulers_to_rotations,
    convert_rotations_to_eulers,
    create_in_plane_rotations,
    create_uniform_views,
    draw_random_rotations,
)

GENERIC_DIRECTION = np.array([0.31, 0.13, 0.94])  # lies on no symmetry axis


class PoseSpace(Protocol):
    """What the engine needs to know about the classes and their poses."""

    @property
    def dimensions(self) -> int:
        """2 for class averages and 3 for maps."""

    @property
    def symmetry(self) -> Array:
        """The rotations (S, 3, 3) of the point group."""

    @property
    def free_parameter_mask(self) -> Array:
        """1 for each free pose parameter, else 0: rotations about x, y and z, then the origin."""

    @property
    def search_cycles(self) -> float:
        """The resolution of the global search, in cycles per particle diameter."""

    @property
    def shares_consensus_map(self) -> bool:
        """Whether the classes of an accepted split stay in one class group."""

    @property
    def covers_all_views(self) -> bool:
        """Whether one class explains its particles from every view direction."""

    @property
    def min_class_size(self) -> int:
        """A class with fewer than twice this many particles is not split."""

    @property
    def orientation_volume(self) -> float:
        """The measure of the distinct orientations, with angles in radians."""

    @property
    def view_directions(self) -> Array:
        """The unit vectors (D, 3) at which the direction prior is tabulated."""

    @property
    def is_frame_unconstrained(self) -> bool:
        """Whether neither a reference nor input poses fix the coordinate frame."""

    @property
    def psi_range(self) -> float:
        """The half-width in degrees of the global search's in-plane rotations."""

    @property
    def max_axial_shift(self) -> float:
        """The half-width in pixels of the global search's shifts along x."""

    def sample_views(self, step: float, rng: np.random.Generator) -> Array:
        """Return rotations (V, 3, 3) with distinct view directions `step` radians apart."""

    def draw_rotations(self, particle_indices: Array, rng: np.random.Generator) -> Array:
        """Return a random initial rotation (3, 3) for each of the particles."""

    def constrain_rotations(self, rotations: Array) -> Array:
        """Return the nearest allowed rotations."""

    def compute_center_offsets(self, maps: Array) -> Array:
        """Return the offsets (K, 3) to remove from `maps` (K, z, y, x), as box fractions."""


@dataclass(frozen=True)
class PoseSpace2D:
    """2D class averages under in-plane rotation and, optionally, mirroring."""

    mirrors: bool = False
    dimensions = 2
    free_parameter_mask = np.array([0, 0, 1, 1, 1])
    symmetry = np.eye(3, dtype=np.float32)[None]
    shares_consensus_map = False
    covers_all_views = False
    psi_range = 180.0
    max_axial_shift = np.inf
    is_frame_unconstrained = False
    min_class_size = 75  # splits are uneven, so classes end with about 100 particles

    @property
    def search_cycles(self) -> float:
        return 10.0

    @property
    def orientation_volume(self) -> float:
        return 2 * np.pi * len(self._mirror_rotations)

    @cached_property
    def _mirror_rotations(self) -> Array:
        return convert_eulers_to_rotations(np.array([[0, 0, 0], [0, 180, 0]]))[
            : 1 + self.mirrors
        ].round()

    @property
    def view_directions(self) -> Array:
        return self._mirror_rotations[:, :, 2]

    def sample_views(self, step: float, rng: np.random.Generator) -> Array:
        return self._mirror_rotations

    def draw_rotations(self, particle_indices: Array, rng: np.random.Generator) -> Array:
        return create_in_plane_rotations(rng.uniform(0, 360, len(particle_indices)))

    def constrain_rotations(self, rotations: Array) -> Array:
        """Remove the tilt that rounding errors build up, with which Xmipp misreads a mirror."""
        constrained = np.zeros_like(rotations)
        constrained[..., :2, :2] = rotations[..., :2, :2]
        constrained[..., 2, 2] = np.sign(rotations[..., 2, 2])
        return constrained

    def compute_center_offsets(self, maps: Array) -> Array:
        return _compute_centroids(maps)


@dataclass(frozen=True)
class PoseSpace3D:
    """3D maps with a point group, projected at tilt angles within `tilt_range` degrees."""

    symmetry: Array
    tilt_range: tuple[float, float] = (0, 180)
    is_frame_unconstrained: bool = False
    search_resolution_factor: float = 1
    dimensions = 3
    free_parameter_mask = np.ones(5)
    view_directions = create_uniform_views(192)[:, :, 2]
    shares_consensus_map = True
    covers_all_views = True
    psi_range = 180.0
    max_axial_shift = np.inf
    min_class_size = 100

    @property
    def orientation_volume(self) -> float:
        return 8 * np.pi**2 / len(self.symmetry)

    @property
    def search_cycles(self) -> float:
        # The cost is cycles⁵ / group order. Half of symmetry's saving goes into resolution.
        return self.search_resolution_factor * min(7.5 * len(self.symmetry) ** 0.1, 12)

    def sample_views(self, step: float, rng: np.random.Generator) -> Array:
        views = draw_random_rotations(rng, 1) @ create_uniform_views(round(4 * np.pi / step**2))
        # Views just outside the tilt range are clamped into it, so a narrow range is not empty.
        clamped = self.constrain_rotations(views)
        views = clamped[np.sum(clamped[:, :, 2] * views[:, :, 2], axis=1) > np.cos(0.7 * step)]
        # Of the allowed symmetry-equivalent directions, keep the one nearest a generic direction.
        equivalents = np.einsum("gij,vj->vgi", self.symmetry, views[:, :, 2])
        tilts = np.degrees(np.arccos(np.clip(equivalents[..., 2], -1, 1)))
        is_allowed = (tilts > self.tilt_range[0] - 0.1) & (tilts < self.tilt_range[1] + 0.1)
        cosines = np.where(is_allowed, equivalents @ GENERIC_DIRECTION, -np.inf)
        return views[cosines[:, 0] >= cosines.max(axis=1) - step**2 / 4]

    def draw_rotations(self, particle_indices: Array, rng: np.random.Generator) -> Array:
        return draw_random_rotations(rng, len(particle_indices))

    def constrain_rotations(self, rotations: Array) -> Array:
        if self.tilt_range == (0, 180):
            return rotations
        eulers = convert_rotations_to_eulers(rotations)
        eulers[..., 1] = np.clip(eulers[..., 1], *self.tilt_range)
        return convert_eulers_to_rotations(eulers)

    def compute_center_offsets(self, maps: Array) -> Array:
        """Return zeros if a reference fixes the frame, because the user's masks lie in it."""
        if self.is_frame_unconstrained:
            return _compute_centroids(maps)
        return np.zeros((len(maps), 3), np.float32)


@dataclass(frozen=True)
class SubtomogramPoseSpace(PoseSpace3D):
    """3D maps observed as volumes, each of which is as informative as about 100 images."""

    free_parameter_mask = np.ones(6)
    min_class_size = 6

    @property
    def search_cycles(self) -> float:
        return min(5.5 * len(self.symmetry) ** 0.1, 8)


@dataclass(frozen=True)
class InputPosePrior:
    """Restricts each particle's rotation to within `max_angle` radians of its row in `poses`."""

    poses: Poses
    max_angle: float


def _compute_centroids(maps: Array) -> Array:
    """Return the centres of mass (K, 3) of bright or dark particles, as box fractions."""
    grid = VolumeGrid.from_maps(maps)
    blurred = grid.apply_gaussian_blur(maps, 0.02)
    mass = np.maximum(detect_contrast_sign(blurred) * blurred, 0)
    moments = [(mass * axis).sum(axis=(1, 2, 3)) for axis in grid.coordinates[::-1]]
    return np.transpose(moments / (mass.sum(axis=(1, 2, 3)) + 1e-20))
