"""Rigid registration of maps that have drifted apart by a fraction of their resolution.

Shells below 40 Å fix the orientation of a small particle only to about a degree. The folds' frames
would wander by that much, and their sum would be blurred more than by the errors of the poses.
Six numbers per map carry no noise from one half set to the other.
"""

from __future__ import annotations

import numpy as np

from ...backend.arrays import to_host
from ...backend.executor import Executor
from ...backend.kernels import Array
from ...imaging.fourier import VolumeGrid

_MAX_FIT_SIZE = 80  # voxels; finer shells would add little precision
_MAX_PHASE_STEP = 1.0  # radians at the last shell, up to which a first-order correction holds


def register_maps(maps: Array, max_shell: int, executor: Executor) -> Array:
    """Move each of the host's `maps` (M, z, y, x) towards their mean by one Gauss-Newton step."""
    grid = VolumeGrid(maps.shape[-1], 3, executor.backend)
    fit_grid = grid.with_size(min(grid.size, _MAX_FIT_SIZE))
    coarse_maps = fit_grid.resample_maps(maps)
    mean_map = coarse_maps.mean(axis=0)
    z, y, x = fit_grid.coordinates
    dz, dy, dx = _compute_gradient(fit_grid, mean_map)
    derivatives = np.stack([y * dz - z * dy, z * dx - x * dz, x * dy - y * dx, dx, dy, dz])
    derivatives = derivatives.reshape(6, -1)
    gram = to_host(derivatives @ derivatives.T).astype(float)
    overlaps = to_host(derivatives @ (coarse_maps - mean_map).reshape(len(maps), -1).T)
    # A helix is invariant under one combination of the parameters, which the cut-off drops.
    steps = np.linalg.lstsq(gram, overlaps.astype(float), rcond=1e-4)[0].T

    def move_map(index: int) -> Array:
        rotation, shift = steps[index, :3], steps[index, 3:]
        displacement = np.linalg.norm(rotation) / 4 + np.linalg.norm(shift)  # at a typical radius
        excess = max(2 * np.pi * max_shell * displacement / _MAX_PHASE_STEP, 1)
        rx, ry, rz, sx, sy, sz = (steps[index] / excess).tolist()
        volume = grid.backend.to_device(maps[index])
        z, y, x = grid.coordinates
        dz, dy, dx = _compute_gradient(grid, volume)
        change = (sx + ry * z - rz * y) * dx + (sy + rz * x - rx * z) * dy
        return to_host(volume - change - (sz + rx * y - ry * x) * dz)

    return np.stack(executor.map_distributed(move_map, range(len(maps))))


def _compute_gradient(grid: VolumeGrid, volume: Array) -> Array:
    """Return the derivatives (3, z, y, x) along z, y and x, per box unit."""
    spectrum = grid.compute_fft(volume) * np.float32(2 * np.pi)
    return grid.compute_inverse_fft(grid.compute_gradient_spectra(spectrum))
