"""Pairing of the rows of different tables that name the same image."""

from __future__ import annotations

import zlib
from typing import Hashable, Sequence

import numpy as np

from ..errors import InputError
from .image_paths import FileResolver, split_image_name, strip_format_tag
from .images import ImageFile
from .table import Table

# Å. CTF refinement moves a defocus by less; those of unrelated particles differ by more.
_MAX_MEDIAN_DEFOCUS_CHANGE = 1000

ImageKey = Hashable


def compute_image_keys(tables: Sequence[Table]) -> list[list[ImageKey]]:
    """Return a key for each row of each table. Rows with equal keys name the same image.

    A stack is identified by its content, so copies match and other files of the same name do not.
    A stack that one of the tables cannot locate is identified by its name in all of them.
    """
    locations = [list(map(split_image_name, table.get_strings("rlnImageName"))) for table in tables]
    paths = []
    for table, images in zip(tables, locations):
        resolver = FileResolver(table.path)
        paths.append({name: resolver.find_optional(name) for name in {name for _, name in images}})
    missing = {strip_format_tag(name) for files in paths for name in files if not files[name]}
    existing = {path for files in paths for path in files.values() if path}
    signatures = {path: _compute_stack_signature(ImageFile.from_path(path)) for path in existing}
    keys: list[list[ImageKey]] = []
    for files, images in zip(paths, locations):
        stack_keys: dict[str, Hashable] = {name: strip_format_tag(name) for name in files}
        for name, path in files.items():
            if path and stack_keys[name] not in missing:
                stack_keys[name] = signatures[path]
        keys.append([(number, stack_keys[name]) for number, name in images])
    for table, table_keys in zip(tables[1:], keys[1:]):
        _require_same_particles(tables[0], keys[0], table, table_keys)
    return keys


def _compute_stack_signature(file: ImageFile) -> Hashable:
    """Return the shape and a checksum of the first, middle and last section."""
    section_count = file.shape[0]
    return file.shape, zlib.crc32(
        file.read_sections(np.array([0, section_count // 2, section_count - 1])).tobytes()
    )


def _require_same_particles(
    first: Table, first_keys: list[ImageKey], second: Table, second_keys: list[ImageKey]
) -> None:
    """Reject paired rows whose metadata differ, as they do if a stack is missing or replaced."""
    second_index = {key: index for index, key in enumerate(second_keys)}
    pairs = [
        (index, second_index[key]) for index, key in enumerate(first_keys) if key in second_index
    ]
    if not pairs:
        return
    first_indices, second_indices = np.transpose(pairs)
    for label, tolerance in ("rlnImageSize", 0), ("rlnDefocusU", _MAX_MEDIAN_DEFOCUS_CHANGE):
        if label in first and label in second:
            changes = (
                first.parse_numbers(label)[first_indices]
                - second.parse_numbers(label)[second_indices]
            )
            if (change := np.median(np.abs(changes))) > tolerance:
                raise InputError(
                    f"{second.path}: its image names match those of {first.path}, but {label} "
                    f"differs by a median of {change:g}, so the particles are not the same; "
                    "give tables of one data set"
                )
