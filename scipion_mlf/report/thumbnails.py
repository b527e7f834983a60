"""Conversion of maps and class averages to uint8 images for display.

The six *sections* of a map are its slices normal to z, y and x, then its projections along them.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from .summaries import ReportEntry, format_class_status

SECTION_TITLES = [f"{kind} {axis}" for kind in ("Slice", "Projection along") for axis in "zyx"]
GALLERY_SORT_KEYS = {"size": "share", "quality": "quality"}  # label: key in a class's entry
_RED = (255, 40, 30)
_BLUE = (40, 130, 255)


class GalleryTile(NamedTuple):
    """A class's report entry, uint8 image (N, N) and caption."""

    entry: ReportEntry
    pixels: Array
    caption: str


def compute_sections(
    volume: Array, voxel: Any = None, project: Callable[..., Array] = np.mean
) -> Array:
    """Compute three orthogonal slices and three projections of a map.

    Parameters
    ----------
    volume : (N, N, N)
        Centred map, indexed (z, y, x).
    voxel
        Index (z, y, x) through which the slices pass; by default the centre.
    project
        Reduction along an axis, such as `np.mean` or `np.max`.

    Returns
    -------
    (6, N, N), in the order of `SECTION_TITLES`.
    """
    voxel = voxel or [len(volume) // 2] * 3
    slices = [volume.take(voxel[axis], axis) for axis in range(3)]
    return np.array([*slices, *(project(volume, axis) for axis in range(3))])


def find_peak_voxel(volume: Array) -> tuple[int, ...]:
    """Return the index (z, y, x) of the largest absolute value."""
    return tuple(map(int, np.unravel_index(np.abs(volume).argmax(), volume.shape)))


def render_sections(volume: Array, voxel: Any = None) -> Array:
    """Return the sections of one map as uint8 (6, N, N)."""
    return quantize_sections(compute_sections(volume, voxel))


def quantize_sections(images: Array) -> Array:
    """Convert sections (..., 6, N, N) to uint8, with one scale for slices, one for projections."""
    return np.concatenate([quantize_images(part) for part in np.split(images, 2, -3)], axis=-3)


def render_overlay(volume: Array, overlay: Array, threshold: float, voxel: Any = None) -> Array:
    """Colour the sections of a map by a second, signed map.

    Parameters
    ----------
    volume, overlay : (N, N, N)
        Centred maps. `overlay` is projected by its extreme values, not by its mean.
    threshold
        Pixels are red where `overlay` is above `threshold`, and blue where it is below
        `-threshold`.
    voxel
        Index (z, y, x) through which the slices pass; by default the centre.

    Returns
    -------
    RGB uint8 (6, N, N, 3).
    """
    rgb = np.repeat(render_sections(volume, voxel)[..., None] * 0.8, 3, axis=-1)
    positive, negative = (compute_sections(sign * overlay, voxel, np.max) for sign in (1, -1))
    for values, opposite, color in (positive, negative, _RED), (negative, positive, _BLUE):
        is_colored = values > np.maximum(opposite, threshold)
        opacity = is_colored * np.clip(values / (3 * threshold), 0, 0.9)
        rgb += opacity[..., None] * (np.array(color) - rgb)
    return rgb.astype(np.uint8)


def quantize_images(images: Array, reference: Array | None = None) -> Array:
    """Convert images to uint8 on one scale, which preserves their relative contrast.

    The scale spans the values of `reference`, or by default those of `images`.
    """
    low, high = np.percentile(images if reference is None else reference, [0.05, 99.95])
    return np.clip(255 * (images - low) / max(high - low, 1e-30), 0, 255).astype(np.uint8)


def quantize_signed_image(image: Array) -> Array:
    """Convert an image to uint8, with zero at mid-grey."""
    return (127.5 * (1 + image / (np.abs(image).max() + 1e-30))).astype(np.uint8)


def create_gallery_tiles(
    classes: Sequence[ReportEntry], images: Any, sort_by: str = "size"
) -> list[GalleryTile]:
    """Create a tile for each of the class `images` (K, N, N).

    Tiles are in descending order of `sort_by`, a key of `GALLERY_SORT_KEYS`, with junk last.
    """
    classes = classes[: len(images)]  # An unfinished run has no image of its outlier class.
    images = np.asarray(images)
    good_indices = [entry["number"] - 1 for entry in classes if not entry["junk"]]
    pixels = quantize_images(images, images[good_indices] if good_indices else None)
    key = GALLERY_SORT_KEYS[sort_by]
    return [
        GalleryTile(entry, pixels[entry["number"] - 1], _format_tile_caption(entry))
        for entry in sorted(classes, key=lambda e: (e["junk"], -e.get(key, 0), -e["share"]))
    ]


def _format_tile_caption(entry: ReportEntry) -> str:
    size = f"{entry['particles']} particle{'s' * (entry['particles'] != 1)}"
    quality = f"quality {entry['quality']:.2f}" if "quality" in entry else ""
    lines = f"{entry['number']}: {size}", format_class_status(entry), quality
    return "\n".join(filter(None, lines))
