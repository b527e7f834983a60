"""Conversion steps that the cryoSPARC and Xmipp readers and writers share."""

from __future__ import annotations

from contextlib import suppress
from typing import Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..errors import InputError
from .image_paths import FileResolver, parse_image_names
from .labels import ANGLES, DEFAULT_MICROSCOPE, ORIGINS, PIXEL_ORIGINS, PIXEL_SIZE
from .optics import split_optics
from .table import Table, format_column, format_columns

# A writer stores these as its format's alignment and pixel size, and does not copy them.
GEOMETRY_LABELS = (*ANGLES, *ORIGINS, *PIXEL_ORIGINS, "rlnDetectorPixelSize", "rlnMagnification")


def build_blocks(table: Table, eulers: Array | None, origins: Array | None) -> dict[str, Table]:
    """Return RELION's optics and particles blocks, or one block if `table` has no pixel size.

    Parameters
    ----------
    table
        Has RELION's labels, with the optics columns in every row.
    eulers
        (N, 3) in degrees. None omits their columns.
    origins
        (N, 2) or (N, 3) in pixels. None omits their columns.
    """
    columns = dict(table.columns)
    if "rlnDefocusU" not in table:
        for label, value in DEFAULT_MICROSCOPE.items():
            columns.setdefault(label, [value] * len(table))
    columns.update(format_columns(ANGLES, eulers))
    if PIXEL_SIZE not in table or not len(table):
        return {"": Table(table.path, {**columns, **format_columns(PIXEL_ORIGINS, origins)})}
    if origins is not None:
        columns.update(format_columns(ORIGINS, origins * table.parse_numbers(PIXEL_SIZE)[:, None]))
    return split_optics(Table(table.path, {**columns, **_read_image_geometry(table)}))


def _read_image_geometry(table: Table) -> dict[str, Sequence[str]]:
    """Return the missing rlnImageSize and rlnImageDimensionality, which relion_refine requires.

    They come from the image headers. A table converts without its images, and then lacks them.
    """
    geometry: dict[str, Sequence[str]] = {}
    names = table.columns["rlnImageName"]
    if "@" in next(iter(names)):
        geometry["rlnImageDimensionality"] = ["2"] * len(table)
    if not {"rlnImageSize", "rlnImageDimensionality"} <= {*geometry, *table.columns}:
        with suppress(InputError):
            _, file_indices, file_names = parse_image_names(names)
            shapes = [file.shape for file in FileResolver(table.path).open_files(file_names)]
            geometry["rlnImageSize"] = format_column(np.array(shapes)[file_indices, 2], "d")
            dimensionality = "3" if shapes[0][0] > 1 else "2"
            geometry.setdefault("rlnImageDimensionality", [dimensionality] * len(table))
    return {label: column for label, column in geometry.items() if label not in table}
