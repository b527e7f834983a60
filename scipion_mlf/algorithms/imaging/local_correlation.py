"""The correlation of two maps as a function of both position and spatial frequency."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Iterator

import numpy as np

from ..backend.kernels import Array
from .fourier import MAP_AXES, VolumeGrid, crop_or_pad_axis

_MIN_BAND_SPACING = 2  # shells; a narrower band has no spatial resolution within the particle
_BAND_MARGIN = 3  # shells, for the side bands that a spatially varying gain creates
_WINDOW_BANDWIDTH = 0.5  # cycles per sigma; the Gaussian's transform is below 1 % beyond it


@dataclass(frozen=True)
class FrequencyBand:
    """A triangular filter that is 1 at the shell `center`, and 0 at the neighbouring bands'."""

    lower: float
    center: float
    upper: float

    def get_grid(self, full_grid: VolumeGrid) -> VolumeGrid:
        """Return the smallest grid that holds the band, up to the size of `full_grid`."""
        size = VolumeGrid.from_max_shell(int(self.upper) + _BAND_MARGIN, 3).size
        return full_grid.with_size(min(size, full_grid.size))

    def extract_maps(self, spectra: Array) -> Array:
        """Return the band of `spectra` (..., z, y, x // 2 + 1) as maps on `get_grid`."""
        grid = self.get_grid(VolumeGrid.from_maps(spectra))
        shells = np.arange(len(grid.shell_sizes))
        gains = np.interp(shells, [self.lower, self.center, self.upper], [0, 1, 0])
        return grid.compute_inverse_fft(resize_spectra(spectra, grid) * grid.expand_shells(gains))


def iterate_bands(max_shell: int, ratio: float) -> Iterator[FrequencyBand]:
    """Yield bands whose centres grow by `ratio`, and whose filters sum to 1 up to `max_shell`."""
    lower, center = -1.0, 0.0
    while lower < max_shell:
        upper = max(center * ratio, center + _MIN_BAND_SPACING)
        yield FrequencyBand(lower, center, upper)
        lower, center = center, upper


def resize_spectra(spectra: Array, grid: VolumeGrid) -> Array:
    """Crop or zero-pad `spectra` (..., z, y, x // 2 + 1) to `grid`."""
    if spectra.shape[-2] == grid.size:
        return spectra
    spectra = spectra[..., : grid.size // 2 + 1]
    for axis in MAP_AXES[:2]:
        spectra = crop_or_pad_axis(spectra, grid.size, axis)
    if spectra.shape[-1] == grid.spectrum_shape[-1]:
        return spectra
    padded = grid.backend.xp.zeros((*spectra.shape[:-1], grid.spectrum_shape[-1]), spectra.dtype)
    padded[..., : spectra.shape[-1]] = spectra
    return padded


def compute_local_correlation(first: Array, second: Array, window_sigma: float) -> Array:
    """Return 2 <first · second> / <first² + second²> in a Gaussian window around each point.

    For two maps (z, y, x) with equal noise, this is also the least-squares gain with which either
    predicts the other. `window_sigma` is in box units. The result is on a grid just fine enough
    for that window; `interpolate_field` resamples it.
    """
    grid = VolumeGrid.from_maps(first)
    size = VolumeGrid.from_max_shell(int(2 * _WINDOW_BANDWIDTH / window_sigma) + 2, 3).size
    coarse_grid = grid.with_size(min(size, grid.size))
    cross_power, power = (
        coarse_grid.apply_gaussian_blur(coarse_grid.resample_maps(product), window_sigma)
        for product in (2 * first * second, first * first + second * second)
    )
    # Far from all density, the windowed power is only the rounding error of the FFT.
    return cross_power / np.maximum(power, np.float32(1e-4 * float(power.mean()) + 1e-30))


def interpolate_field(values: Array, grid: VolumeGrid) -> Array:
    """Resample the periodic, origin-first `values` (z, y, x) onto `grid`, linearly.

    Unlike Fourier interpolation, this keeps them within their range.
    """
    size = values.shape[-1]
    distances = (np.arange(grid.size)[:, None] * size / grid.size - np.arange(size) + 1) % size - 1
    matrix = grid.backend.to_device(np.maximum(1 - np.abs(distances), 0), np.float32)
    values = matrix @ values.reshape(size, size * size)
    values = matrix @ values.reshape(grid.size, size, size)
    return (values.reshape(-1, size) @ matrix.T).reshape(grid.shape)
