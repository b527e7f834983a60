"""Real-space masks. Lengths are in box units unless stated."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

import numpy as np

from ..backend.kernels import Array
from .fourier import VolumeGrid, compute_cosine_edge

_EDGE_FRACTION = 0.12  # width of the soft edge, relative to the diameter
_TUBE_LENGTH = 0.84  # box units


@dataclass(frozen=True)
class SoftMask:
    """A soft-edged sphere, optionally multiplied by a custom mask. It is 1 on the particle.

    Attributes
    ----------
    diameter_box_fraction : float
        Particle diameter.
    custom_mask : (z, y, x), optional
        Origin-first mask with values from 0 to 1, on any `VolumeGrid` of the box.
    """

    diameter_box_fraction: float
    custom_mask: Array | None = None

    @property
    def outer_diameter(self) -> float:
        """The diameter including the soft edge, in box units."""
        return min(self.diameter_box_fraction * (1 + 1.5 * _EDGE_FRACTION), 1)

    @property
    def padding(self) -> float:
        """The padding factor that makes the box at least twice `outer_diameter`."""
        return max(2 * self.outer_diameter, 1)

    def render_mask(self, grid: VolumeGrid) -> Array:
        """Return the origin-first mask (z, y, x) on `grid`."""
        edge_width = _EDGE_FRACTION * self.diameter_box_fraction
        sphere = grid.create_sphere_mask(self.outer_diameter / 2 - 0.9 * edge_width, edge_width)
        if self.custom_mask is None:
            return sphere
        # A hard edge would ring after Fourier cropping, and would correlate the half maps' noise.
        softened = grid.apply_gaussian_blur(grid.resample_maps(self.custom_mask), 0.7 / grid.size)
        return sphere * np.clip(softened * (softened.size / self.custom_mask.size), 0, 1)

    def contains_points(self, points: Array) -> Array:
        """Return (N,): whether the mask reaches half its maximum at `points` (N, 3: x, y, z)."""
        grid = VolumeGrid(
            64, 3 if self.custom_mask is None else VolumeGrid.from_maps(self.custom_mask).dimensions
        )
        x, y, z = np.rint(points * grid.size).astype(int).T
        mask = self.render_mask(grid)
        return mask[z, y, x] >= mask.max() / 2


def create_tube_mask(width: float, dimensions: int) -> SoftMask:
    """Return the mask of a filament of `width`, along z in 3D and along x in 2D.

    A sphere limits its length to the part that stays inside the box in any orientation.
    """
    grid = VolumeGrid(96, dimensions)
    edge_width = _EDGE_FRACTION * width
    _, y, x = grid.coordinates
    axis_distance = np.hypot(x, y) if dimensions == 3 else np.abs(y)
    profile = compute_cosine_edge((width + edge_width) / 2 - axis_distance, edge_width)
    return SoftMask(max(_TUBE_LENGTH, width), profile * np.ones(grid.shape, np.float32))


def create_sphere_union_mask(centers: Array, radius: float, grid: VolumeGrid) -> Array:
    """Return the origin-first union of spheres of `radius` at `centers` (N, 3: x, y, z)."""
    z, y, x = grid.coordinates
    squared_distances = ((x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 for a, b, c in centers)
    return compute_cosine_edge(
        radius - np.sqrt(reduce(np.minimum, squared_distances)), 1 / grid.size
    )


def compute_pixel_radii(box_size: int, dimensions: int = 2) -> Array:
    """Return each pixel's distance, in pixels, from the center of a centered image or volume."""
    axis = np.arange(box_size, dtype=np.float32) - box_size // 2
    return np.sqrt(sum(np.ix_(*[axis**2] * dimensions)))
