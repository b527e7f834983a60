"""Resolution of the file names in a table, and their translation into another table."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Iterable, Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..errors import InputError
from .images import ImageFile, get_format_name
from .run_report import read_report
from .table import StringColumn

# RELION, Xmipp and Scipion read a file in the format that follows the colon.
_FORMAT_TAGS = (":mrc", ":mrcs")
_MAX_IMAGE_NUMBER = np.iinfo(int).max


def split_image_name(name: str) -> tuple[int, str]:
    """Return the 1-based image number of `NUMBER@FILE` (0 if it is not a number) and the file."""
    number, separator, file_name = name.partition("@")
    if not separator:
        return 1, name
    return int(number) if number.isdecimal() else 0, file_name


def parse_image_names(names: Sequence[str]) -> tuple[Array, Array, list[str]]:
    """Return the 1-based image numbers (N,), file indices (N,) and the distinct file names."""
    numbers, file_indices = np.empty((2, len(names)), int)
    index_by_name: dict[str, int] = {}
    for row_index, (number, file_name) in enumerate(map(split_image_name, names)):
        numbers[row_index] = min(number, _MAX_IMAGE_NUMBER)
        file_indices[row_index] = index_by_name.setdefault(file_name, len(index_by_name))
    return numbers, file_indices, list(index_by_name)


def format_image_names(stack_path: Path | str, image_count: int) -> Sequence[str]:
    """Return `NUMBER@FILE` for each image of a stack."""
    file_name = decode_path(stack_path)
    return StringColumn(f"{number:06d}@{file_name}" for number in range(1, image_count + 1))


def strip_format_tag(file_name: str) -> str:
    return file_name.rpartition(":")[0] if file_name.endswith(_FORMAT_TAGS) else file_name


def decode_path(path: Path | str) -> str:
    """Return `path` as it is stored in a table, which is UTF-8 in any locale."""
    return os.fsencode(path).decode("utf-8", "surrogateescape")


class FileResolver:
    """Finds the files that the table at `table_path` names.

    The search order is the table's directory and its ancestors, nearest first; the same for the
    input of the run that wrote the table; and last the working directory, where an unrelated
    file of the same name is most likely.
    """

    def __init__(self, table_path: Path) -> None:
        self.table_path = table_path

    @cached_property
    def directories(self) -> list[Path]:
        """The search path without the working directory."""
        tables = [self.table_path]
        for table in tables:  # the list grows along the chain of runs
            with suppress(InputError):
                if (source := Path(read_report(table.parent)["input"])) not in tables:
                    tables.append(source)
        return list(dict.fromkeys(path for table in tables for path in _list_ancestors(table)))

    def find_optional(self, file_name: str) -> Path | None:
        return _search_directories(file_name, [*self.directories, Path.cwd()])

    def find_required(self, file_name: str) -> Path:
        if path := self.find_optional(file_name):
            return path
        raise InputError(
            f"{self.table_path}: the file {file_name} is missing; run from the project's "
            "directory, or correct its name"
        )

    def open_files(self, file_names: Iterable[str]) -> list[ImageFile]:
        return [ImageFile.from_path(self.find_required(name)) for name in file_names]


def translate_image_names(
    names: Sequence[str], source: Path, destination: Path, is_result: bool = False
) -> list[str]:
    """Rewrite the `names` of the table `source` for the table `destination`.

    Each new name gives the same file to `FileResolver` and to RELION, which searches only the
    working directory. It is the first of these that does: the original, the path below the
    working directory, and the absolute path. If `is_result`, a report beside `destination` will
    record `source` as the run's input.
    """
    resolver = FileResolver(source)
    directories = [*_list_ancestors(destination), *(resolver.directories if is_result else ())]
    search_paths = directories, [Path.cwd()]

    def translate_path(file_name: str) -> str:
        path = resolver.find_optional(file_name)
        if path is None:
            return file_name
        relative = decode_path(os.path.relpath(path))
        for candidate in [file_name] if relative.startswith("..") else [file_name, relative]:
            matches = (_search_directories(candidate, search_path) for search_path in search_paths)
            if all(match and match.samefile(path) for match in matches):
                return candidate
        return decode_path(path)

    parts = [name.partition("@") if "@" in name else ("", "", name) for name in names]
    translated = {}
    for separator, file_name in {part[1:] for part in parts}:
        new_name = translate_path(file_name)
        path = Path(strip_format_tag(new_name))
        # RELION rejects an MRC stack whose suffix is not .mrcs, as cryoSPARC's are.
        if separator and path.suffix != ".mrcs" and get_format_name(path) == "MRC":
            new_name = f"{strip_format_tag(new_name)}:mrcs"
        translated[separator, file_name] = separator + new_name
    return [part[0] + translated[part[1:]] for part in parts]


def _list_ancestors(table: Path) -> list[Path]:
    # `abspath` removes "..", which would make the working directory an ancestor.
    return [*Path(os.path.abspath(table)).parents, *table.resolve().parents]


def _search_directories(file_name: str, directories: Iterable[Path]) -> Path | None:
    # Tables are UTF-8 whatever the locale, and the file system has the same bytes.
    name = os.fsdecode(strip_format_tag(file_name).encode("utf-8", "surrogateescape"))
    paths = (directory / name for directory in directories)
    return next(filter(os.path.isfile, paths), None)
