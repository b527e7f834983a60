"""Fourier shell correlation (FSC), and the resolution that it supports."""

from __future__ import annotations

from typing import Callable

import numpy as np

from ..backend.kernels import Array
from .fourier import VolumeGrid

FSC_THRESHOLD = 0.143  # Rosenthal and Henderson (2003)


def compute_fsc(*half_maps: Array, weights: Array | None = None) -> Array:
    """Return the FSC, Re Σ A B* / sqrt(Σ |A|² Σ |B|²), in each shell.

    Parameters
    ----------
    *half_maps : (..., z, y, x)
        Two arrays of real maps.
    weights : (M,), optional
        Weights with which the three sums are pooled over M pairs of maps, to give one curve.

    Returns
    -------
    (..., shells), or (shells,) with `weights`
    """
    grid = VolumeGrid.from_maps(half_maps[0])
    a, b = map(grid.compute_fft, half_maps)
    products = [x.real * y.real + x.imag * y.imag for x, y in ((a, b), (a, a), (b, b))]
    means = map(grid.average_shells, products)
    ab, aa, bb = means if weights is None else (weights @ mean for mean in means)
    fsc = ab / np.maximum(np.sqrt(aa * bb), np.finfo(np.float32).tiny)
    fsc[..., 0] = fsc[..., 1]  # Shell 0 is one real number, so its correlation is always ±1.
    return fsc


def compute_fsc_beyond_alignment_limit(
    spectra: Array,
    compute_masked_maps: Callable[[Array], Array],
    alignment_max_shell: int,
    padding: float = 1,
    weights: Array | None = None,
) -> Array:
    """Return a masked FSC whose shells beyond the alignment limit are free of overfitting.

    Alignment correlates the noise of the halves up to `alignment_max_shell`, and masking would
    leak that correlation into higher shells. Those are therefore compared in high-pass filtered
    maps.

    Parameters
    ----------
    spectra : (2, ..., z, y, x // 2 + 1)
        Spectra of the half maps.
    compute_masked_maps : callable
        Converts such spectra to masked real maps.
    alignment_max_shell : int
        Highest shell used for alignment, or 0 for an ordinary masked FSC.
    padding : float
        Oversampling factor of `spectra`.
    weights : (M,), optional
        As in `compute_fsc`.
    """
    fsc = compute_fsc(*compute_masked_maps(spectra), weights=weights)
    if alignment_max_shell:
        high_pass = (
            VolumeGrid.from_maps(spectra).radial_frequency > (alignment_max_shell + 0.75) * padding
        )
        unbiased = compute_fsc(*compute_masked_maps(spectra * high_pass), weights=weights)
        fsc[alignment_max_shell + 1 :] = unbiased[alignment_max_shell + 1 :]
    return fsc


def smooth_curves(curves: Array) -> Array:
    """Convolve the last axis of `curves` with (1, 2, 1) / 4, repeating the end values."""
    padded = np.concatenate([curves[..., :1], curves, curves[..., -1:]], axis=-1)
    return (padded[..., :-2] + 2 * curves + padded[..., 2:]) / 4


def find_significant_shells(
    fsc: Array, diameter: float, dimensions: int, redundancy: float
) -> Array:
    """Return (shells,): whether `fsc` exceeds both 0.143 and three standard errors of pure noise.

    Parameters
    ----------
    fsc : (shells,)
        The curve.
    diameter : float
        Particle diameter in box units, which sets the number of independent values in a shell.
    dimensions : int
        2 for class averages, 3 for maps.
    redundancy : float
        Copies of each independent value: the symmetry order over the number of pooled maps.
    """
    radii = np.maximum(np.arange(len(fsc)), 1) * diameter  # cycles per diameter
    value_counts = (2 * np.pi * radii if dimensions == 2 else 4 * np.pi * radii**2) / redundancy
    return fsc > np.maximum(np.tanh(3 / np.sqrt(value_counts)), FSC_THRESHOLD)


def find_resolved_shell(is_significant: Array) -> int:
    """Return the last shell of the first run in `is_significant` (shells,), or 0.

    Shells 0 to 2 have too few coefficients to end the run. A gap of one or two shells, as at a
    zero that all CTFs share, is bridged if two consecutive significant shells follow it.
    """
    last_shell = 0
    for shell in np.flatnonzero(is_significant):
        has_neighbor = is_significant[shell - 1] or is_significant[shell + 1 : shell + 2].any()
        if shell == last_shell + 1 or (has_neighbor and shell <= max(last_shell, 2) + 3):
            last_shell = int(shell)
    return last_shell
