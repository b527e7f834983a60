"""Reading of MRC, SPIDER, IMAGIC and EM files.

Each format's header is reduced to the offset and stride of its sections, so that one memory-mapped
reader serves all four.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable

import numpy as np
from mrcfile.dtypes import HEADER_DTYPE
from mrcfile.utils import data_dtype_from_header

from ..algorithms.backend.kernels import Array
from ..errors import InputError
from .files import translate_read_errors

_SPIDER_REAL_FORMS = (1, 3)  # an image and a volume


@dataclass(frozen=True)
class ImageFile:
    """The layout of an image file. No file stays open, since a data set may have thousands.

    Attributes
    ----------
    shape
        The number of sections, rows and columns.
    offset, gap
        The bytes before the first section, and between sections.
    axes
        The axis along each index of `shape`: 1 for x, 2 for y and 3 for z.
    voxel_size
        (x, y, z) in Å, or 0 if unknown.
    origin
        The position (x, y, z) of the first voxel in Å.
    is_orthogonal
        Whether all cell angles are 90°.
    """

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    gap: int = 0
    axes: tuple[int, int, int] = (3, 2, 1)
    voxel_size: tuple[float, ...] = (0.0, 0.0, 0.0)
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    is_orthogonal: bool = True

    @classmethod
    def from_path(cls, path: Path) -> ImageFile:
        """Parse and validate the header, in the format of the suffix or else as MRC."""
        format_name, parse_header = _get_format(path)
        with translate_read_errors(path):
            try:
                file = parse_header(path)
                if min(file.shape) < 1 or file.offset < 0 or file.dtype.kind == "c":
                    raise ValueError
            except (ValueError, KeyError, IndexError, OverflowError, TypeError):
                raise InputError(
                    f"{path}: not an image file in {format_name} format; convert it to MRC"
                ) from None
            file_size = file.path.stat().st_size
        if file_size < (
            expected_size := file.offset + file.shape[0] * file._section_stride - file.gap
        ):
            raise InputError(
                f"{path}: its header specifies {expected_size} bytes but it has {file_size}; "
                "it is truncated or compressed, so copy it again or decompress it"
            )
        return file

    @property
    def pixel_size(self) -> float:
        """The voxel size along x in Å, or 0 if unknown."""
        return self.voxel_size[0]

    @property
    def _section_stride(self) -> int:
        return self.shape[1] * self.shape[2] * self.dtype.itemsize + self.gap

    def read_sections(self, indices: Array | slice = np.s_[:]) -> Array:
        """Return a float32 copy of these sections, (n, rows, columns) in storage order."""
        strides = self._section_stride, self.shape[2] * self.dtype.itemsize, self.dtype.itemsize
        buffer = np.memmap(self.path, np.uint8, "r")
        all_sections: Array = np.ndarray(self.shape, self.dtype, buffer, self.offset, strides)
        return all_sections[indices].astype(np.float32, copy=isinstance(indices, slice))


def read_map(path: Path) -> tuple[Array, float]:
    """Return the values (z, y, x) and the voxel size in Å, which is 0 if unknown."""
    file = ImageFile.from_path(path)
    values = file.read_sections()
    if not np.isfinite(values).all():
        raise InputError(f"{path}: contains NaN or infinite values; give a map without them")
    if sorted(file.axes) == [1, 2, 3]:
        values = values.transpose([file.axes.index(axis) for axis in (3, 2, 1)])
    return values, file.pixel_size


def get_format_name(path: Path) -> str:
    return _get_format(path)[0]


def _get_format(path: Path) -> tuple[str, Callable[[Path], ImageFile]]:
    return _FORMATS.get(path.suffix.lower(), _FORMATS[".mrc"])


def read_mrc_header(path: Path) -> Any:
    """Return the header record, in the byte order that gives a plausible mode and width."""
    # Many programs write a wrong machine stamp or map ID, so neither is checked.
    # mrcfile would allocate the extended header, whose size is arbitrary if this is not MRC.
    header_bytes = np.fromfile(path, np.uint8, HEADER_DTYPE.itemsize).tobytes()
    little_endian, big_endian = (
        np.recarray((), HEADER_DTYPE.newbyteorder(order), header_bytes) for order in "<>"
    )
    return (
        little_endian
        if 0 <= little_endian.mode < 2**16 and 0 < little_endian.nx < 2**16
        else big_endian
    )


def get_start_indices(header: Any) -> list[int]:
    """Return the (x, y, z) indices of the first voxel. The header lists them in storage order."""
    axes = [int(header.mapc), int(header.mapr), int(header.maps)]
    starts = [int(header.nxstart), int(header.nystart), int(header.nzstart)]
    return [starts[axes.index(axis)] for axis in (1, 2, 3)] if sorted(axes) == [1, 2, 3] else starts


def _parse_mrc_header(path: Path) -> ImageFile:
    header = read_mrc_header(path)
    sampling = zip(header.cella.item(), (int(header.mx), int(header.my), int(header.mz)))
    voxel_size = tuple(round(length / count, 5) if count > 0 else 0.0 for length, count in sampling)
    # Cryo-EM programs use the origin field and crystallographic ones the start indices.
    origin = header.origin.item()
    if not (any(origin) and np.isfinite(origin).all()):
        origin = tuple(np.multiply(get_start_indices(header), voxel_size).tolist())
    return ImageFile(
        path,
        (int(header.nz), int(header.ny), int(header.nx)),
        data_dtype_from_header(header),
        1024 + int(header.nsymbt),
        axes=(int(header.maps), int(header.mapr), int(header.mapc)),
        voxel_size=voxel_size,
        origin=origin,
        is_orthogonal=not any(
            1 < angle < 179 and abs(angle - 90) > 0.1 for angle in header.cellb.item()
        ),
    )


def _parse_spider_header(path: Path) -> ImageFile:
    fields = np.fromfile(path, "<f4", 26)
    if fields[4] not in _SPIDER_REAL_FORMS:
        fields = fields.view(">f4")
    # NSLICE, NROW, IFORM, NSAM, LABBYT, ISTACK and MAXIM in SPIDER's documentation.
    depth, height, form, width, header_bytes, stack_flag, image_count = map(
        int, fields[[0, 1, 4, 11, 21, 23, 25]]
    )
    if form not in _SPIDER_REAL_FORMS or stack_flag < 0 or (stack_flag and depth > 1):
        raise ValueError
    if stack_flag:  # A stack has an overall header, and another before each image.
        shape = image_count, height, width
        return ImageFile(path, shape, fields.dtype, 2 * header_bytes, gap=header_bytes)
    return ImageFile(path, (depth, height, width), fields.dtype, header_bytes)


def _parse_imagic_header(path: Path) -> ImageFile:
    """Parse the .hed file, which describes the pixels in the .img file."""
    fields = np.fromfile(path.with_suffix(".hed"), "<i4", 15)
    byte_order = "<" if 0 < fields[12] < 2**16 else ">"
    last_index, height, width = map(int, fields.view(f"{byte_order}i4")[[1, 12, 13]])
    type_code = {b"REAL": "f4", b"INTG": "i2", b"PACK": "u1"}[fields[14].tobytes()]
    shape = last_index + 1, height, width
    return ImageFile(path.with_suffix(".img"), shape, np.dtype(byte_order + type_code), 0)


def _parse_em_header(path: Path) -> ImageFile:
    header = np.fromfile(path, np.uint8, 16)
    byte_order = ">" if header[0] in (0, 3, 5) else "<"  # the machine code
    type_code = {1: "i1", 2: "i2", 4: "i4", 5: "f4", 9: "f8"}[header[3]]
    shape = tuple(header.view(f"{byte_order}i4")[:0:-1].tolist())
    return ImageFile(path, shape, np.dtype(byte_order + type_code), 512)


_FORMATS = {
    **dict.fromkeys((".mrc", ".mrcs", ".map"), ("MRC", _parse_mrc_header)),
    **dict.fromkeys((".spi", ".stk", ".vol", ".xmp"), ("SPIDER", _parse_spider_header)),
    **dict.fromkeys((".hed", ".img"), ("IMAGIC", _parse_imagic_header)),
    ".em": ("EM", _parse_em_header),
}
IMAGE_SUFFIXES = tuple(_FORMATS)
