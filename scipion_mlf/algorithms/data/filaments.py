"""Helical segments: the filament that each belongs to, and its prior orientation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..backend.kernels import Array, in_batches
from ..imaging.fourier import FourierSampling, VolumeGrid
from ..imaging.poses import create_in_plane_rotations
from ..imaging.projection import Projector


@dataclass(frozen=True)
class Filaments:
    """The filament metadata of N segments.

    Attributes
    ----------
    filament_index : (N,) int
        Zero-based index of each segment's filament.
    tilt, psi : (N,)
        Prior Euler angles in degrees. At psi = 0 a filament lies along x, with unknown polarity.
    """

    filament_index: Array
    tilt: Array
    psi: Array

    def get_frame_rotations(self, particle_indices: Array) -> Array:
        """Return rotations (n, 3, 3) from image coordinates to those with the filament along x."""
        return create_in_plane_rotations(self.psi[particle_indices])

    def split_batches(self, particle_indices: Array, batch_size: int) -> list[Array]:
        """Split `particle_indices` into batches of about `batch_size`, between filaments.

        A batch that would exceed twice `batch_size` is divided within a filament.
        """
        indices = particle_indices[np.argsort(self.filament_index[particle_indices], kind="stable")]
        filament_starts = np.searchsorted(
            self.filament_index[indices], self.filament_index[indices]
        )
        groups = np.split(indices, np.flatnonzero(np.diff(filament_starts // batch_size)) + 1)
        return [batch for group in groups for batch in in_batches(group, 2 * batch_size)]


def project_helical_axes(rotations: Array, dimensions: int) -> Array:
    """Return the helical axis (..., 2) in the image plane, for poses `rotations` (..., 3, 3).

    The axis is z of a 3D map, and -x of a 2D class average; `dimensions` says which.
    """
    return rotations[..., 2, :2] if dimensions == 3 else -rotations[..., 0, :2]


def rotate_coefficients(coefficients: Array, sampling: FourierSampling, rotations: Array) -> Array:
    """Return the `coefficients` (N, P) of images after a circular mask and in-plane `rotations`.

    `rotations` (N, 3, 3) take the input's coordinates to the output's.
    """
    grid = VolumeGrid.from_max_shell(sampling.max_shell, 2)
    images = sampling.with_size(grid.size, sampling.max_shell).compute_inverse_fft(coefficients)
    masked = np.fft.ifftshift(images, axes=(1, 2))[:, None] * grid.create_sphere_mask(0.45, 0.05)
    return Projector.from_maps(masked).extract_slices(
        np.arange(len(masked)), rotations.swapaxes(1, 2), sampling
    )
