"""Difference maps, in standard deviations of their noise."""

from __future__ import annotations

import numpy as np

from ..backend.kernels import Array
from .fourier import VolumeGrid, get_max_shell
from .masks import SoftMask

_CYCLES_PER_DIAMETER = 12  # Even a small class reaches this resolution.
_SHARED_DENSITY_FRACTION = 0.2  # of the maximum product of two maps


def filter_half_maps(half_maps: Array, soft_mask: SoftMask) -> Array:
    """Downsample and low-pass filter unregularized `half_maps` (2, z, y, x) for comparison.

    The filter depends only on the diameter of `soft_mask`, so it is the same for all classes.
    """
    cutoff = min(
        _CYCLES_PER_DIAMETER / soft_mask.diameter_box_fraction,
        get_max_shell(half_maps.shape[-1]) - 1,
    )
    grid = VolumeGrid.from_max_shell(int(cutoff) + 2, 3)
    return grid.apply_gaussian_blur(
        grid.apply_low_pass(grid.resample_maps(half_maps), cutoff), 0.15 / cutoff
    )


def _fit_relative_scale(first: Array, second: Array) -> float:
    """Return the factor on `second` that matches `first` where both have density.

    It is the median ratio, because a least-squares fit would be biased by a missing subunit.
    """
    first, second = first.mean(axis=0), second.mean(axis=0)
    products = first * second
    is_shared = products > _SHARED_DENSITY_FRACTION * products.max()
    return float(np.median(first[is_shared] / second[is_shared])) if is_shared.any() else 1.0


def compute_difference_z_scores(
    first: Array, second: Array, soft_mask: SoftMask, grid: VolumeGrid
) -> Array:
    """Return the masked z-scores (z, y, x) of `first` - `second` on `grid`.

    Both are pairs of half maps from `filter_half_maps`. The noise is estimated from the
    difference between the halves, inside the mask. `second` is first scaled to `first`.
    """
    differences = grid.resample_maps(first - _fit_relative_scale(first, second) * second)
    mask = soft_mask.render_mask(grid)
    noise = np.sqrt(np.average(((differences[0] - differences[1]) / 2) ** 2, weights=mask))
    return differences.mean(axis=0) * mask / (noise + 1e-30)
