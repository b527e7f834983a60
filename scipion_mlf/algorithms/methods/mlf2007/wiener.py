"""The adaptive Wiener filter of eq. 5, and the spectral signal-to-noise ratio (SSNR) behind it.

Arrays are (defocus groups, shells) unless their docstring says otherwise.
"""

from __future__ import annotations

import numpy as np

from ...backend.kernels import Array

_MAX_GAIN = 10


def compute_signal_power(
    power: Array, class_sizes: Array, dimensions: int, symmetry_order: int
) -> Array:
    """Return the classes' mean power (shells,), scaled so that noise gives one image's variance.

    `power` (K, shells) is that of plain averages, or of the projections of their maps. An average
    of n images retains 1 / n of the noise (Unser et al. 1987). A map retains 2r / n at shell r,
    since a 3D shell has 2r times the coefficients of a ring, divided by `symmetry_order`. This is
    the attenuation that Unser et al. (2005) determine by simulation.
    """
    shell_ratio = np.maximum(2 * np.arange(power.shape[1]), 1) ** (dimensions - 2)
    return np.mean(class_sizes[:, None] * power, axis=0) * symmetry_order / shell_ratio


def compute_ssnr(
    signal_power: Array, ctf: Array, variance: Array, group_sizes: Array, damping: float
) -> Array:
    """Return each group's part of `signal_power` (shells,) over its noise, less the noise's 1."""
    relative_power = ctf**2 / (group_sizes @ ctf**2 / group_sizes.sum() + 1e-20)
    unbiased_variance = variance * (group_sizes / np.maximum(group_sizes - 1, 1))[:, None]
    return np.maximum(damping * relative_power * signal_power / unbiased_variance - 1, 0)


def compute_wiener_filter(ssnr: Array, ctf: Array, group_sizes: Array) -> Array:
    """Return eq. 5, times the image count N that eq. 6 requires and the paper omits."""
    gain = group_sizes.sum() * ssnr * ctf / (1 + group_sizes @ (ssnr * ctf**2))
    return np.minimum(gain, _MAX_GAIN)


def find_last_signal_shell(ssnr: Array) -> int:
    """Return the highest shell at which any group's SSNR is positive."""
    return int(np.flatnonzero((ssnr > 0).any(axis=0)).max(initial=0))
