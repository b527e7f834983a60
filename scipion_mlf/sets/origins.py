"""Positions of volumes: Scipion's origin and the MRC header's, both of the first voxel, in Å."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from pwem.objects import Image, Transform

from ..algorithms.backend.kernels import Array
from ..io.image_paths import strip_format_tag
from ..io.images import ImageFile

MRC_SUFFIXES = (".mrc", ".mrcs", ".map", ":mrc", ":mrcs")

_TOLERANCE_ANGSTROM = 0.01


def get_map_origin(volume: Image, pixel_size: float) -> Array:
    """Return the origin (x, y, z) for a job's input header; zeros mean a centred map.

    Scipion's import gives every volume a centred origin whatever its header says, so only another
    value overrides the header.
    """
    origin = _get_scipion_origin(volume, pixel_size)
    is_default = np.allclose(
        origin, _get_centered_origin(volume, pixel_size), 0, _TOLERANCE_ANGSTROM
    )
    return _read_header_origin(volume, pixel_size) if is_default else origin


def overlay_reference(volume: Image, reference: Image, reference_pixel_size: float) -> None:
    """Set the Scipion origin of a job's output `volume` so that it superposes on `reference`."""
    pixel_size = volume.getSamplingRate()
    job_origin = get_map_origin(reference, reference_pixel_size)
    # The jobs centre a cubic map whose origin is zero, and place any other by its header.
    if job_origin.any() or len(set(reference.getDim())) > 1:
        offset = _read_header_origin(volume, pixel_size) - job_origin
    else:
        offset = _get_centered_origin(volume, pixel_size)
        offset -= _get_centered_origin(reference, reference_pixel_size)
    origin = Transform()
    origin.setShifts(*(_get_scipion_origin(reference, reference_pixel_size) + offset))
    volume.setOrigin(origin)


def _get_scipion_origin(volume: Image, pixel_size: float) -> Array:
    if not volume.hasOrigin():
        return _get_centered_origin(volume, pixel_size)
    return np.array(volume.getOrigin().getShifts(), float)


def _get_centered_origin(volume: Image, pixel_size: float) -> Array:
    return np.array(volume.getDim()) * -pixel_size / 2


def _read_header_origin(volume: Image, pixel_size: float) -> Array:
    """Return the header's position, rescaled from its voxel size to `pixel_size`."""
    if not volume.getFileName().endswith(MRC_SUFFIXES):
        return np.zeros(3)
    file = ImageFile.from_path(Path(strip_format_tag(volume.getFileName())))
    return np.array(file.origin) * (pixel_size / file.pixel_size if file.pixel_size > 0 else 1)
