"""In-memory tables. Values are stored as text, so unused columns are written back unchanged."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import chain, count, islice
from pathlib import Path
from typing import Any, Hashable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..errors import InputError

PAGE_ROW_COUNT = 4096


def iterate_pages(values: Iterable[str]) -> Iterator[list[str]]:
    """Yield consecutive lists of at most `PAGE_ROW_COUNT` values."""
    iterator = iter(values)
    while page := list(islice(iterator, PAGE_ROW_COUNT)):
        yield page


class StringColumn(Sequence[str]):
    """A column of strings, stored in NUL-separated pages in a sixth of the memory of a list."""

    def __init__(self, values: Iterable[str] = ()) -> None:
        self._pages = list(map("\0".join, iterate_pages(values)))

    def append_page(self, page: str) -> None:
        """Append NUL-separated values. Every earlier page must have `PAGE_ROW_COUNT` values."""
        self._pages.append(page)

    def __len__(self) -> int:
        if not self._pages:
            return 0
        return PAGE_ROW_COUNT * (len(self._pages) - 1) + self._pages[-1].count("\0") + 1

    def __iter__(self) -> Iterator[str]:
        return chain.from_iterable(page.split("\0") for page in self._pages)

    def __getitem__(self, index: Any) -> Any:
        """Unpack the whole column. For repeated access, convert it to a list once."""
        return list(self)[index]


@dataclass
class Table:
    """Columns of equal length.

    Attributes
    ----------
    path
        The source file. Error messages name it, and relative file names are resolved against it.
    columns
        The values of each label. Labels have no leading underscore.
    """

    path: Path
    columns: dict[str, Sequence[str]]

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __contains__(self, label: str) -> bool:
        return label in self.columns

    def __getitem__(self, row_indices: Array) -> Table:
        indices = np.asarray(row_indices).tolist()
        columns: dict[str, Sequence[str]] = {
            label: StringColumn(map(list(column).__getitem__, indices))
            for label, column in self.columns.items()
        }
        return Table(self.path, columns)

    def with_columns(self, columns: Mapping[str, Sequence[str]]) -> Table:
        """Return a copy in which `columns` are added or replaced."""
        return Table(self.path, {**self.columns, **columns})

    def split_rows(self, row_counts: Iterable[int]) -> Iterator[Table]:
        """Yield tables of consecutive rows, one for each of `row_counts`."""
        iterators = {label: iter(column) for label, column in self.columns.items()}
        for row_count in row_counts:
            yield Table(
                self.path,
                {label: list(islice(values, row_count)) for label, values in iterators.items()},
            )

    def get_strings(self, label: str) -> list[str]:
        """Return a required column as a list."""
        if label not in self:
            raise InputError(f"{self.path}: the column {label} is missing; add it")
        return list(self.columns[label])

    def parse_numbers(self, label: str, default: float | None = None) -> Array:
        """Return a column as finite floats (N,). It is required unless there is a `default`."""
        if label not in self and default is not None:
            return np.full(len(self), default)
        values = np.array([_parse_float(text) for text in self.get_strings(label)])
        self.validate_column(label, np.isfinite(values), "a number")
        return values

    def read_flags(self, label: str) -> Array:
        """Return a boolean column (N,), which is false if the table lacks it."""
        return self.parse_numbers(label, 0) != 0

    def parse_columns(self, labels: Sequence[str], default: float | None = None) -> Array:
        """Return (N, len(labels)) floats. See `parse_numbers`."""
        return np.column_stack([self.parse_numbers(label, default) for label in labels])

    def has_any(self, labels: Iterable[str]) -> bool:
        return any(label in self for label in labels)

    def stack_columns(self, labels: Sequence[str], default: float | None = 0.0) -> Array | None:
        """Return (N, len(labels)) floats, or None if all are absent. See `parse_numbers`."""
        return self.parse_columns(labels, default) if self.has_any(labels) else None

    def validate_column(self, label: str, is_valid: Array, expected: str) -> None:
        """Raise `InputError` for the first row where `is_valid` (N,) is false.

        `expected` describes a valid value of the column `label`, such as "a positive number".
        """
        if not is_valid.all():
            index = int(is_valid.argmin())
            value = self.columns[label][index]
            raise InputError(
                f"{self.path}: {label} is {value!r} in row {index + 1}; give {expected}"
            )


def _parse_float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return np.nan


def format_column(values: Array | Sequence[float], format_spec: str = ".6f") -> Sequence[str]:
    """Format (N,) numbers page by page, without creating a list of N strings."""
    column = StringColumn()
    for start in range(0, len(values), PAGE_ROW_COUNT):
        page = np.asarray(values[start : start + PAGE_ROW_COUNT])
        if page.tobytes() == page[:1].tobytes() * len(page):  # constant, as optics columns are
            strings = [format(page[0], format_spec)] * len(page)
        else:
            strings = [format(value, format_spec) for value in page.tolist()]
        column.append_page("\0".join(strings))
    return column


def format_columns(labels: Sequence[str], values: Array | None) -> dict[str, Sequence[str]]:
    """Format (N, C) `values` as the columns of the first C `labels`. None gives no columns."""
    return {} if values is None else dict(zip(labels, map(format_column, values.T)))


def index_distinct(values: Iterable[Hashable]) -> Array:
    """Return for each value the index of its distinct value, in order of first appearance."""
    indices: dict[Hashable, int] = {}
    return np.fromiter((indices.setdefault(value, len(indices)) for value in values), int)


def renumber_duplicates(identifiers: Array) -> Array:
    """Replace each repetition of an identifier by the smallest unused positive integer."""
    is_duplicate = np.ones(len(identifiers), bool)
    is_duplicate[np.unique(identifiers, return_index=True)[1]] = False
    if not is_duplicate.any():
        return identifiers
    used = set(identifiers.tolist())
    unused = (number for number in count(1) if number not in used)
    result = identifiers.copy()
    result[is_duplicate] = np.fromiter(unused, identifiers.dtype, int(is_duplicate.sum()))
    return result
