"""The data of the 3D map viewer in report.html, which `scripts/map_viewer.js` displays.

Maps are cropped to the particle, downsampled and stored as 8-bit grids. The browser computes
their isosurfaces and slices.
"""

from __future__ import annotations

import base64
from dataclasses import dataclass, replace
from typing import Any, Iterable, Sequence

import numpy as np
from scipy.ndimage import affine_transform

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.fourier import VolumeGrid, center_origin, uncenter_origin
from .thumbnails import find_peak_voxel

MAX_PAGE_VOXELS = 5_000_000  # 6.7 MB in base64, beside 5 MB of plotly.js
_MAX_GRID_SIZE = 144
_CROP_DIAMETERS = 1.15
_OVERLAY_SIZE_FRACTION = 0.75
_MIN_OVERLAY_SIZE = 32
_ENCLOSED_POWER_FRACTION = 0.85  # of the squared positive density, inside the initial contour
_MIN_LEVEL_SIGMA = 4  # of the noise
_MAD_PER_SIGMA = 0.6745
_OVERLAY_PEAK_FRACTION = 0.4  # the initial threshold of a signed overlay, if that is significant


@dataclass(frozen=True)
class Coloring:
    """The meaning of the overlays that colour the maps.

    Attributes
    ----------
    is_signed
        If true, values above a threshold are red and those below its negative are blue, and both
        are also drawn as surfaces, because lost density is not on the map's surface. Otherwise
        the values on the surface span a colour scale from blue to red.
    min_threshold
        The lowest initial threshold of a signed overlay, such as its level of significance.
    """

    label: str
    unit: str = ""
    is_signed: bool = True
    min_threshold: float = 0.0


DIFFERENCE = Coloring("Difference", "σ", min_threshold=4)
LOCAL_RESOLUTION = Coloring("Local resolution", "Å", is_signed=False)


@dataclass(frozen=True)
class DisplayMap:
    """A centred map (N, N, N), indexed (z, y, x), with an optional `overlay` of that shape.

    The file names are relative to the output directory, and are used by the ChimeraX script.
    `feature` is the point (x, y, z), in Å from the centre, through which the slices first pass.
    By default it is the peak of a signed overlay, or else where the maps differ most.
    """

    label: str
    volume: Array
    file_name: str = ""
    caption: str = ""
    overlay: Array | None = None
    overlay_file_name: str = ""
    feature: Sequence[float] | None = None


def create_map_viewer(
    maps: Iterable[DisplayMap],
    pixel_size: float,
    diameter: float | None = None,
    coloring: Coloring = DIFFERENCE,
    is_movie: bool = False,
    shares_level: bool = True,
    max_voxels: int = MAX_PAGE_VOXELS,
) -> dict[str, Any]:
    """Return the JSON data for the macro `render_map_viewer` and for `format_chimerax_script`.

    Parameters
    ----------
    maps
        At least one map, all on one grid. A generator need not hold them all at full size.
    pixel_size, diameter
        In Å. The maps are cropped around a particle of `diameter`, if it is given.
    is_movie
        Whether the maps are the frames of a movie, as opposed to alternatives.
    shares_level
        Whether the maps have one grey scale, so that the first map's contour level suits all.
    max_voxels
        The viewer's share of `MAX_PAGE_VOXELS`, if the page has several.
    """
    reduced, extent = [], 0.0
    for item in maps:
        box_size = len(item.volume)
        radius = np.ceil(_CROP_DIAMETERS * (diameter or np.inf) / pixel_size / 2)
        crop_size = int(min(box_size, 2 * radius))
        start = box_size // 2 - crop_size // 2
        region = (slice(start, start + crop_size),) * 3
        overlay = None if item.overlay is None else item.overlay[region]
        cropped = replace(item, volume=item.volume[region], overlay=overlay)
        reduced.append(_downsample_map(cropped, _MAX_GRID_SIZE, _MAX_GRID_SIZE))
        extent = crop_size * pixel_size
    overlay_count = sum(item.overlay is not None for item in reduced)
    grid_count = len(reduced) + overlay_count * _OVERLAY_SIZE_FRACTION**3
    size = 2 * int((max_voxels / grid_count) ** (1 / 3) / 2)
    overlay_size = max(2 * int(_OVERLAY_SIZE_FRACTION * size / 2), min(size, _MIN_OVERLAY_SIZE))
    reduced = [_downsample_map(item, size, overlay_size) for item in reduced]
    levels = [
        estimate_contour_level(item.volume) for item in reduced[: 1 if shares_level else None]
    ]
    # Maps of different grey scales differ everywhere, so their feature is the strongest density.
    varies = shares_level and len(reduced) > 1
    contrast = np.var([item.volume for item in reduced], axis=0) if varies else reduced[0].volume
    default_feature = _find_peak(contrast, extent)
    return {
        "extent": extent,
        "viewAxis": _choose_view_axis(contrast**2 if varies else contrast > levels[0]),
        "isMovie": is_movie,
        "coloring": {
            "label": coloring.label,
            "unit": coloring.unit,
            "isSigned": coloring.is_signed,
            "minThreshold": coloring.min_threshold,
        },
        "maps": [
            _encode_map(item, float(level), extent, coloring, default_feature)
            for item, level in zip(reduced, np.resize(levels, len(reduced)))
        ],
    }


def estimate_contour_level(volume: Array) -> float:
    """Return a level that encloses the particle, whatever the grey scale and the box size."""
    values = np.sort(volume[volume > 0]).astype(float)
    if not len(values):
        return 1.0
    power = np.cumsum(values**2)
    level = values[np.searchsorted(power, (1 - _ENCLOSED_POWER_FRACTION) * power[-1])]
    # In a sharpened map, much of the power is the solvent's noise.
    noise_level = _MIN_LEVEL_SIGMA * np.median(np.abs(volume - np.median(volume))) / _MAD_PER_SIGMA
    return float(max(level, min(noise_level, values[-1] / 2)))


def _choose_view_axis(weights: Array) -> int:
    """Return the axis (0 for x) along which `weights` (z, y, x) lie closest to the centre."""
    squared_offsets = (np.arange(len(weights)) - len(weights) // 2) ** 2
    profiles = (weights.sum(axis=axes) for axes in ((0, 1), (0, 2), (1, 2)))
    return int(np.argmin([profile @ squared_offsets for profile in profiles]))


def _downsample_map(item: DisplayMap, size: int, overlay_size: int) -> DisplayMap:
    """Return `item` with grids of at most these sizes, which cover the same region."""
    volume, overlay = item.volume, item.overlay
    if len(volume) > size:
        # Resampling preserves the sum, but contour levels must apply to the files too.
        scale = (size / len(volume)) ** 3
        volume = scale * center_origin(VolumeGrid(size, 3).resample_maps(uncenter_origin(volume)))
    if overlay is not None and len(overlay) > overlay_size:
        # Interpolation, because Fourier cropping would ring at the edge of a mask.
        step = len(overlay) / overlay_size
        offset = len(overlay) // 2 - step * (overlay_size // 2)
        overlay = affine_transform(
            overlay, np.full(3, step), offset, (overlay_size,) * 3, order=1, mode="nearest"
        )
    # The copies release the uncropped arrays.
    return replace(
        item, volume=volume.copy(), overlay=None if overlay is None else overlay.astype(np.float32)
    )


def _encode_map(
    item: DisplayMap, level: float, extent: float, coloring: Coloring, feature: list[float]
) -> dict[str, Any]:
    overlay = None
    if item.overlay is not None:
        overlay = {**_encode_grid(item.overlay), "file": item.overlay_file_name}
        if coloring.is_signed:
            magnitudes = np.abs(item.overlay)
            peak_threshold = _OVERLAY_PEAK_FRACTION * float(magnitudes.max())
            overlay["threshold"] = max(coloring.min_threshold, peak_threshold) or 1.0
            feature = _find_peak(magnitudes, extent)
        else:
            overlay["range"] = _get_surface_range(item.volume, item.overlay, level)
    return {
        **_encode_grid(item.volume),
        "label": item.label,
        "caption": item.caption,
        "file": item.file_name,
        "level": level,
        "feature": feature if item.feature is None else list(map(float, item.feature)),
        "overlay": overlay,
    }


def _encode_grid(values: Array) -> dict[str, Any]:
    low, high = float(values.min()), float(values.max())
    high = high if high > low else low + 1
    codes = np.rint((values - low) * (255 / (high - low))).astype(np.uint8)
    data = base64.b64encode(codes.tobytes()).decode()
    return {"size": len(values), "low": low, "high": high, "data": data}


def _find_peak(values: Array, extent: float) -> list[float]:
    """Return the position (x, y, z) of the largest absolute value, in Å from the centre."""
    size = len(values)
    voxel = np.array(find_peak_voxel(values))
    return list(((voxel[::-1] - size // 2) * extent / size).tolist())


def _get_surface_range(volume: Array, overlay: Array, level: float) -> list[float]:
    """Return the range of most of the overlay's values inside the contour."""
    voxels = np.argwhere(volume >= min(level, volume.max())) * len(overlay) // len(volume)
    low, high = np.quantile(overlay[tuple(voxels.T)], [0.02, 0.98]).tolist()
    return [low, max(high, low + 0.05 * abs(low) + 1e-6)]
