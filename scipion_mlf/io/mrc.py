"""Writing MRC files."""

from __future__ import annotations

import os
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Iterable, Iterator

import mrcfile
import numpy as np

from ..algorithms.backend.kernels import Array
from .files import replace_atomically
from .images import get_format_name, get_start_indices, read_map, read_mrc_header

# The default label has a timestamp, which would make the files of equal maps differ.
_LABEL = "scipion-mlf"


@contextmanager
def _create_mrc(path: Path, values: Array, pixel_size: float) -> Iterator[Any]:
    if not np.isfinite(values).all():
        raise FloatingPointError(f"{path} would contain values that are not finite")
    with replace_atomically(path) as temporary_path, mrcfile.new(
        temporary_path, overwrite=True
    ) as file:
        file.set_data(values.astype(np.float32))
        if path.suffix == ".mrcs":
            file.set_image_stack()
        file.voxel_size = pixel_size
        file.header.label[0] = _LABEL
        yield file


def write_mrc(
    path: Path, values: Array, pixel_size: float, origin: Iterable[float] = (0, 0, 0)
) -> None:
    """Write a float32 map, or a stack if the suffix is .mrcs.

    `pixel_size` and `origin`, the position (x, y, z) of the first voxel, are in Å.
    """
    with _create_mrc(path, values, pixel_size) as file:
        file.header.origin = tuple(origin)


def convert_map(source: Path, path: Path, pixel_size: float | None) -> float:
    """Write the map `source` as MRC in (z, y, x) order, and return its voxel size in Å.

    An MRC source keeps its position, cell and space group. A new `pixel_size` scales the cell and
    the origin together.
    """
    values, old_size = read_map(source)
    pixel_size = pixel_size or old_size
    with _create_mrc(path, values, pixel_size) as file:
        if get_format_name(source) == "MRC":
            old_header, header = read_mrc_header(source), file.header
            scale = pixel_size / old_size if old_size > 0 else 1
            header.nxstart, header.nystart, header.nzstart = get_start_indices(old_header)
            header.origin = tuple(scale * value for value in old_header.origin.item())
            sampling = old_header.mx, old_header.my, old_header.mz
            if old_size > 0 and min(sampling) > 0 and source.suffix != ".mrcs":
                header.mx, header.my, header.mz = sampling
                header.cella = tuple(scale * length for length in old_header.cella.item())
                header.cellb = old_header.cellb.item()
                header.ispg = max(int(old_header.ispg), 1)
    return pixel_size


@contextmanager
def create_stack(path: Path, image_count: int, box_size: int, pixel_size: float) -> Iterator[Array]:
    """Yield a writable, memory-mapped stack (image_count, box_size, box_size) of float32."""
    shape = (image_count, box_size, box_size)
    with replace_atomically(path) as temporary_path, mrcfile.new_mmap(
        temporary_path, shape, 2, overwrite=True
    ) as file:
        # Writing to a sparse memory-mapped file on a full disk raises SIGBUS.
        with temporary_path.open("r+b") as raw_file:
            os.posix_fallocate(raw_file.fileno(), 0, temporary_path.stat().st_size)
        file.set_image_stack()
        file.voxel_size = pixel_size
        file.header.label[0] = _LABEL
        yield file.data.reshape(shape)
