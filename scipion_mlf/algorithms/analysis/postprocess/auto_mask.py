"""A soft mask around the density that two half maps share."""

from __future__ import annotations

import numpy as np
from scipy import ndimage

from ...backend.kernels import Array
from ...imaging.contrast import detect_contrast_sign
from ...imaging.fourier import VolumeGrid, center_origin, compute_cosine_edge, uncenter_origin
from ...imaging.local_correlation import interpolate_field

_LOW_PASS = 15  # Å; the mask must not follow detail whose resolution it is to measure
_MAX_GRID_SIZE = 128  # voxels
_PEAK_QUANTILE = 0.999
_THRESHOLD_FRACTION = 0.15  # of the peak; it includes partly occupied domains
_THRESHOLD_SIGMAS = 3  # of the noise
_MIN_COMPONENT_FRACTION = 0.02  # of the largest connected component's volume
# The extension of the thresholded density and the width of the soft edge, in Å and least voxels.
_EXTENSION = 3, 1
_EDGE_WIDTH = 10, 5


def create_auto_mask(half_maps: Array, pixel_size: float, bounds: Array) -> Array:
    """Return the mask (z, y, x) of the origin-first `half_maps` (2, z, y, x).

    It lies within the soft mask `bounds` (z, y, x), and equals it if no density exceeds the noise.
    """
    grid = VolumeGrid.from_maps(half_maps)
    coarse_grid = grid.with_size(min(grid.size, _MAX_GRID_SIZE))
    box_size_angstrom = grid.size * pixel_size
    cutoff = min(box_size_angstrom / _LOW_PASS, coarse_grid.size / 3)
    first, second = coarse_grid.apply_gaussian_blur(
        coarse_grid.apply_low_pass(coarse_grid.resample_maps(half_maps), cutoff), 0.2 / cutoff
    )
    is_allowed = interpolate_field(bounds, coarse_grid) > 0.5
    density = (first + second) / 2
    density -= np.median(density[coarse_grid.create_sphere_mask(0.5, 0.01) > 0.5])
    density *= detect_contrast_sign(density * is_allowed)
    threshold = max(
        _THRESHOLD_FRACTION * np.quantile(density[is_allowed], _PEAK_QUANTILE),
        _THRESHOLD_SIGMAS * np.std((first - second)[is_allowed]) / 2,
    )
    labels, component_count = ndimage.label(center_origin((density > threshold) & is_allowed))
    if not component_count:
        return bounds
    sizes = np.bincount(labels.ravel())
    sizes[0] = 0
    is_solvent = (sizes < _MIN_COMPONENT_FRACTION * sizes.max())[labels]
    distances = ndimage.distance_transform_edt(is_solvent, box_size_angstrom / coarse_grid.size)
    extension, edge_width = (
        max(length, voxels * pixel_size) for length, voxels in (_EXTENSION, _EDGE_WIDTH)
    )
    distances = interpolate_field(uncenter_origin(distances).astype(np.float32), grid)
    return bounds * compute_cosine_edge(extension + edge_width / 2 - distances, edge_width)
