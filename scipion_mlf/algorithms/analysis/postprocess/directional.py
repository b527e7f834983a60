"""The FSC within cones of directions, which reveals preferred orientation (Tan et al. 2017)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backend.kernels import Array
from ...imaging.fourier import VolumeGrid, compute_power
from ...imaging.fsc import smooth_curves
from .resolution import find_crossing_shell

_CONE_HALF_ANGLE = 20  # degrees
_BIN_COUNTS = (24, 24)  # equal areas of the hemisphere x ≥ 0: in z, and in the azimuth


@dataclass(frozen=True)
class DirectionalFsc:
    """The FSC `curves` (D, shells) in cones around the unit vectors `directions` (D, 3: x, y, z).

    `areas` (D,) are the curves' means over the well-resolved shells, weighted by their sizes.
    """

    directions: Array
    curves: Array
    areas: Array

    @property
    def area_ratio(self) -> float:
        """The smallest area divided by the largest, which is 1 for an isotropic map."""
        return float(self.areas.min() / self.areas.max()) if self.areas.min() > 0 else 0.0

    @property
    def resolved_shells(self) -> Array:
        """(D,) the shell at which each curve falls to 0.143."""
        return np.array([find_crossing_shell(curve) for curve in self.curves])


def compute_directional_fsc(
    masked_half_maps: Array, area_shell: int, max_shell: int
) -> DirectionalFsc:
    """Return the conical FSCs of `masked_half_maps` (2, z, y, x), up to `max_shell`.

    Their areas end at `area_shell`.
    """
    grid = VolumeGrid.from_maps(masked_half_maps)
    first, second = grid.compute_fft(masked_half_maps)
    kz, ky, kx = grid.frequencies
    z_count, azimuth_count = _BIN_COUNTS
    z_bins = (kz / np.maximum(grid.radial_frequency, 1) + 1) * (z_count / 2)
    azimuth_bins = (np.arctan2(ky, kx) / np.pi + 0.5) * azimuth_count
    bins = np.minimum(z_bins.astype(np.int32), z_count - 1) * azimuth_count
    bins += np.minimum(azimuth_bins.astype(np.int32), azimuth_count - 1)
    shell_count = len(grid.shell_sizes)
    indices = (bins * shell_count + grid.shell_indices).ravel()

    z, azimuth = np.indices(_BIN_COUNTS).reshape(2, -1) + 0.5
    z, azimuth = 2 * z / z_count - 1, np.pi * (azimuth / azimuth_count - 0.5)
    radius = np.sqrt(1 - z**2)
    directions = np.column_stack([radius * np.cos(azimuth), radius * np.sin(azimuth), z])
    is_in_cone = np.abs(directions @ directions.T) > np.cos(np.radians(_CONE_HALF_ANGLE))

    def sum_cones(values: Array) -> Array:
        sums = np.bincount(indices, values.ravel(), len(directions) * shell_count)
        return is_in_cone @ sums.reshape(-1, shell_count)[:, : max_shell + 1]

    norms = np.sqrt(sum_cones(compute_power(first)) * sum_cones(compute_power(second)))
    cross_power = sum_cones(first.real * second.real + first.imag * second.imag)
    # In the lowest shells, a cone may contain no coefficient.
    curves = smooth_curves(np.divide(cross_power, norms, np.ones_like(norms), where=norms > 0))
    shells = np.arange(max(area_shell, 1) + 1)
    return DirectionalFsc(directions, curves, np.average(curves[:, shells], 1, shells**2))
