"""B-factor sharpening with FSC weights (Rosenthal and Henderson 2003)."""

from __future__ import annotations

import numpy as np

from ...backend.kernels import Array
from ...imaging.fourier import VolumeGrid, compute_cosine_edge, compute_power

_WILSON_RESOLUTION = 10  # Å; beyond it, a protein's own amplitudes are nearly constant
_MIN_FIT_SHELL_COUNT = 4


def compute_fsc_weights(fsc: Array) -> Array:
    """Return C_ref = sqrt(2 FSC / (1 + FSC)), the full map's correlation with the true map."""
    fsc = fsc.clip(0, 1)
    return np.sqrt(2 * fsc / (1 + fsc))


def estimate_b_factor(masked_map: Array, fsc: Array, pixel_size: float) -> float | None:
    """Return the negative B in Å² that flattens the Guinier plot, or None if it is too short.

    `fsc` (shells,) ends at the map's resolution, and so does the fit.
    """
    grid = VolumeGrid.from_maps(masked_map)
    frequencies = np.arange(len(fsc)) / (grid.size * pixel_size)
    power = grid.average_shells(compute_power(grid.compute_fft(masked_map)))[: len(fsc)]
    amplitudes = np.sqrt(power) * compute_fsc_weights(fsc)
    is_fitted = (frequencies >= 1 / _WILSON_RESOLUTION) & (amplitudes > 0)
    if is_fitted.sum() < _MIN_FIT_SHELL_COUNT:
        return None
    slope = np.polyfit(frequencies[is_fitted] ** 2, np.log(amplitudes[is_fitted]), 1)[0]
    return min(4 * float(slope), 0.0)


def sharpen_map(volume: Array, fsc: Array, pixel_size: float, b_factor: float) -> Array:
    """Return `volume` times C_ref exp(-B s² / 4), low-pass filtered where `fsc` (shells,) ends."""
    grid = VolumeGrid.from_maps(volume)
    shells = np.arange(len(grid.shell_sizes))
    resolved = np.minimum(shells, len(fsc) - 1)
    gains = compute_fsc_weights(fsc)[resolved] * compute_cosine_edge(len(fsc) - shells, 3)
    exponents = -b_factor / 4 * (resolved / (grid.size * pixel_size)) ** 2
    gains *= np.exp(np.minimum(exponents, 30))  # a larger gain could overflow float32
    return grid.compute_inverse_fft(grid.compute_fft(volume) * grid.expand_shells(gains))
