"""Reading of any supported particle file as the blocks of a RELION STAR file."""

from __future__ import annotations

from pathlib import Path

from ..errors import InputError
from .conversion import build_blocks
from .cryosparc import read_cryosparc
from .cryosparc_dataset import read_records
from .files import open_input, read_chunks
from .image_paths import decode_path, format_image_names
from .images import IMAGE_SUFFIXES, ImageFile
from .run_directory import PROGRESS_FILE, RUN_RECORD_FILE
from .star import read_star
from .table import Table
from .xmipp import read_xmipp

MAX_PARTICLE_COUNT = 20_000_000
_MAX_HEADER_LINES = 10_000


def resolve_table_path(path: Path, prefer_volumes: bool = False) -> Path:
    """Return the particle table of a run's directory, and any other `path` unchanged."""
    for name in ["volumes.star"] * prefer_volumes + ["particles.star"]:
        if (path / name).is_file() and not (path / PROGRESS_FILE).exists():
            return path / name
    if (path / RUN_RECORD_FILE).exists():
        raise InputError(
            f"{path}: this run is unfinished or writes no particles.star; finish it, or give a "
            "particle table"
        )
    return path


def is_table(path: Path) -> bool:
    """Return whether `path` is a directory or a particle table, which may be compressed."""
    return path.is_dir() or not {".star", ".xmd", ".sel", ".cs"}.isdisjoint(
        map(str.lower, path.suffixes[-2:])
    )


def read_blocks(path: Path) -> dict[str, Table]:
    """Read `path` in the format of its suffix, or as STAR if that is unknown.

    A stack gives one row for each image, and a directory one row for each image file.
    """
    if path.is_dir():
        names = sorted(
            decode_path(child)
            for child in path.absolute().iterdir()
            if child.suffix.lower() in IMAGE_SUFFIXES
        )
        return {"": Table(path, {"rlnImageName": names})}
    suffix = path.suffix.lower()
    if _estimate_row_count(path, suffix) > MAX_PARTICLE_COUNT + _MAX_HEADER_LINES:
        raise InputError(f"{path}: lists over {MAX_PARTICLE_COUNT:,} particles; divide the set")
    if suffix in IMAGE_SUFFIXES:
        image_names = format_image_names(path.name, ImageFile.from_path(path).shape[0])
        return build_blocks(Table(path, {"rlnImageName": image_names}), None, None)
    if suffix == ".cs":
        return read_cryosparc(path)
    if path.name.lower().endswith((".xmd", ".xmd.gz", ".sel")):
        return read_xmipp(path)
    return read_star(path)


def _estimate_row_count(path: Path, suffix: str) -> int:
    """Return the number of images, records or lines without parsing them."""
    if suffix in IMAGE_SUFFIXES:
        return ImageFile.from_path(path).shape[0]
    if suffix == ".cs":
        return len(read_records(path))
    with open_input(path, "rb") as file:
        return sum(chunk.count(b"\n") for chunk in read_chunks(file))
