"""Local resolution from the correlation of half maps in a moving window (Cardone et al. 2013)."""

from __future__ import annotations

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...imaging.fourier import VolumeGrid
from ...imaging.fsc import FSC_THRESHOLD
from ...imaging.local_correlation import (
    FrequencyBand,
    compute_local_correlation,
    interpolate_field,
    iterate_bands,
)

_BAND_RATIO = 1.15
_WINDOW_WAVELENGTHS = 1.5  # sigma; the correlation of noise then has a deviation of about 0.05
_MAX_RESOLUTION_GAIN = 1.5  # no region is searched further beyond the global resolution
_MAX_GRID_SIZE = 96  # voxels; the windows make the result smoother than this grid
_MIN_SHELL = 4


def compute_local_resolution(
    half_maps: Array, resolved_shell: int, max_shell: int, executor: Executor
) -> Array:
    """Return (z, y, x): the fractional shell at which the local FSC first falls to 0.143.

    `half_maps` (2, z, y, x) have the global resolution `resolved_shell`, and data to `max_shell`.
    """
    grid = VolumeGrid.from_maps(half_maps)
    coarse_grid = grid.with_size(min(grid.size, _MAX_GRID_SIZE))
    max_shell = min(max_shell, max(int(_MAX_RESOLUTION_GAIN * resolved_shell), _MIN_SHELL))
    spectra = grid.compute_fft(half_maps)
    bands = [band for band in iterate_bands(max_shell, _BAND_RATIO) if band.center >= _MIN_SHELL]

    def correlate_band(band: FrequencyBand) -> Array:
        first, second = band.extract_maps(spectra)
        correlation = compute_local_correlation(first, second, _WINDOW_WAVELENGTHS / band.center)
        return interpolate_field(correlation, coarse_grid)

    shells = np.full(coarse_grid.shape, _MIN_SHELL, np.float32)
    correlations = executor.limit_tasks(grid.size**3).map_to_list(correlate_band, bands)
    is_resolved = np.ones(coarse_grid.shape, bool)
    for band, previous, current in zip(bands[1:], correlations, correlations[1:]):
        is_resolved &= previous > FSC_THRESHOLD
        fraction = (previous - FSC_THRESHOLD) / np.maximum(previous - current, 1e-6)
        shells += is_resolved * fraction.clip(0, 1) * np.float32(band.center - band.lower)
    return interpolate_field(np.minimum(shells, max_shell), grid)
