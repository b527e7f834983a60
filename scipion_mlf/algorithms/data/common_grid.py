"""Resampling of images with different pixel sizes and boxes onto one grid."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import Callable

import numpy as np

from ..backend.kernels import Array
from ..imaging.fourier import get_max_shell

PIXEL_SIZE_TOLERANCE = 1e-3  # relative; tables round pixel sizes


@dataclass(frozen=True)
class ImageGrid:
    """The sampling of an image: `box_size` in pixels and `pixel_size` in Å."""

    box_size: int
    pixel_size: float

    @property
    def box_size_angstrom(self) -> float:
        return self.box_size * self.pixel_size

    def matches_grid(self, other: ImageGrid) -> bool:
        """Return whether the boxes are equal, and the pixel sizes within the tolerance."""
        ratio = self.pixel_size / other.pixel_size
        return self.box_size == other.box_size and abs(ratio - 1) < PIXEL_SIZE_TOLERANCE


def choose_common_grid(grids: list[ImageGrid]) -> ImageGrid:
    """Return the finest pixel size with the largest box that every one of `grids` covers."""
    if all(grid.matches_grid(grids[0]) for grid in grids):
        return grids[0]
    pixel_size = min(grid.pixel_size for grid in grids)
    pixel_count = min(grid.box_size_angstrom for grid in grids) / pixel_size
    box_size = int(pixel_count * (1 + PIXEL_SIZE_TOLERANCE))
    native = ImageGrid(box_size, pixel_size)
    return native if native in grids else ImageGrid(box_size - box_size % 2, pixel_size)


@dataclass(frozen=True)
class ResamplingReader:
    """Reads images or volumes that are stored on several grids, and resamples them onto one.

    Attributes
    ----------
    read_stored : callable
        Maps the indices of particles that share a grid to their stored images.
    grids : list of ImageGrid
        The distinct stored grids.
    grid_indices : (N,) int
        Each particle's index in `grids`.
    target : ImageGrid
        Grid of the returned images.
    dimensions : int
        2 for images, 3 for volumes.
    """

    read_stored: Callable[[Array], Array]
    grids: list[ImageGrid]
    grid_indices: Array
    target: ImageGrid
    dimensions: int

    def __call__(self, particle_indices: Array) -> Array:
        if all(grid.matches_grid(self.target) for grid in self.grids):
            return self.read_stored(particle_indices)
        shape = len(particle_indices), *[self.target.box_size] * self.dimensions
        images = np.empty(shape, np.float32)
        grid_indices = self.grid_indices[particle_indices]
        for grid_index in np.unique(grid_indices):
            selected = grid_indices == grid_index
            grid = self.grids[grid_index]
            values = self.read_stored(particle_indices[selected])
            if not grid.matches_grid(self.target):
                # Each image has its own product, so that rounding does not depend on the batch.
                for _ in range(self.dimensions):
                    values = np.moveaxis(values @ _make_interpolator(grid, self.target), -1, 1)
            images[selected] = values
        return images


@lru_cache(maxsize=16)
def _make_interpolator(source: ImageGrid, target: ImageGrid) -> Array:
    """Return the matrix (source, target) that evaluates a row's Fourier series on `target`.

    The series is truncated at the lower of the two Nyquist frequencies.
    """
    source_x, target_x = (
        (np.arange(grid.box_size) - grid.box_size // 2) * grid.pixel_size
        for grid in (source, target)
    )
    target_nyquist = int(source.box_size_angstrom / (2 * target.pixel_size))
    max_frequency = min(get_max_shell(source.box_size), target_nyquist)
    frequencies = np.arange(-max_frequency, max_frequency + 1) / source.box_size_angstrom
    analysis, synthesis = (
        np.exp(2j * np.pi * np.outer(x, frequencies)) for x in (source_x, target_x)
    )
    return ((analysis.conj() @ synthesis.T).real / source.box_size).astype(np.float32)
