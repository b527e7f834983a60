"""STAR files in the dialects of RELION and Xmipp.

gemmi parses the values. This module passes them to it one page of lines at a time, which bounds
the memory, and checks that each line is one row, which CIF does not require.
"""

from __future__ import annotations

import re
from itertools import chain
from pathlib import Path
from typing import Sequence

from gemmi import cif

from ..errors import InputError
from .files import open_input, open_output
from .table import PAGE_ROW_COUNT, StringColumn, Table, iterate_pages

# CIF reserves "_" and "$" and is ASCII only, whereas RELION accepts any unquoted file name.
_ESCAPES = {"\\": r"\\", "_": r"\x5f", "$": r"\x24"}
_LINE_MARKER = r"\n"  # cannot occur in escaped text
_BLOCK_HEADER = re.compile(r"data_(\S*)\s*(?:\s#.*)?", re.DOTALL)
_NEEDS_QUOTES = re.compile(r"""\s|^['"#_]|^$|^data_|^loop_$""")
_SPECIAL_CHARACTER = re.compile(r"""[\s'"#_]""")


def read_star(path: Path) -> dict[str, Table]:
    """Return the table of each block by name. Label-value pairs form a table of one row."""
    parsers: dict[str, _BlockParser] = {}
    parser = None
    with open_input(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
        for line_number, line in enumerate(map(str.strip, file), 1):
            if line.startswith("data_") and (header := _BLOCK_HEADER.fullmatch(line)):
                if header[1] in parsers:
                    raise InputError(
                        f"{path}: data_{header[1]} appears twice; join the files with RELION"
                    )
                parser = parsers[header[1]] = _BlockParser(path)
            elif parser and line and line[0] != "#":
                parser.add_line(line_number, line)
    if not parsers:
        raise InputError(f"{path}: no data_ block found; give a RELION STAR file")
    return {name: parser.build_table() for name, parser in parsers.items()}


class _BlockParser:
    """Builds the table of one block from its non-empty lines."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._columns: dict[str, StringColumn] = {}
        self._is_loop = False
        self._pending_rows: dict[int, str] = {}  # by line number; empty only before the first row

    def add_line(self, line_number: int, line: str) -> None:
        if len(self._pending_rows) == PAGE_ROW_COUNT:
            self._flush_rows()
        elif not self._pending_rows and self._parse_header(line_number, line):
            return
        self._pending_rows[line_number] = line

    def build_table(self) -> Table:
        if self._pending_rows:
            self._flush_rows()
        return Table(self._path, dict(self._columns))

    def _parse_header(self, line_number: int, line: str) -> bool:
        """Parse `loop_`, a label or a label-value pair. Return false for any other line."""
        first, *values = self._parse_line(line_number, line)
        if first == "loop_" and not values and not self._columns:
            self._is_loop = True
        elif line.startswith("_"):
            if first[1:] in self._columns:
                raise InputError(f"{self._path}: the column {first} appears twice; remove one")
            self._columns[first[1:]] = StringColumn(() if self._is_loop else [" ".join(values)])
        else:
            return False
        return True

    def _parse_line(self, line_number: int, line: str) -> list[str]:
        if tokens := _tokenize_lines([line]):
            return _decode_tokens(tokens[1:]).split("\0")
        raise InputError(
            f"{self._path}: line {line_number} has an unclosed quote or a control character, so "
            "the file may be truncated; correct that line"
        )

    def _flush_rows(self) -> None:
        tokens = _tokenize_lines(list(self._pending_rows.values()))
        column_count = len(self._columns) if self._is_loop else 0
        stride = column_count + 1
        expected_markers = [_LINE_MARKER] * len(self._pending_rows)
        if len(tokens) % stride or tokens[::stride] != expected_markers:
            for line_number, line in self._pending_rows.items():
                if (value_count := len(self._parse_line(line_number, line))) != column_count:
                    raise InputError(
                        f"{self._path}: line {line_number} has {value_count} values for "
                        f"{column_count} columns; the file is truncated, or a value with a space "
                        "needs quotes"
                    )
        for offset, column in enumerate(self._columns.values(), 1):
            column.append_page(_decode_tokens(tokens[offset::stride]))
        self._pending_rows = {}


def _tokenize_lines(lines: Sequence[str]) -> list[str]:
    """Return `_LINE_MARKER` and the escaped tokens of each line, or [] after a syntax error."""
    text = "\n".join(["", *lines])
    if "\0" in text:
        return []
    for character, escape in _ESCAPES.items():
        text = text.replace(character, escape)
    text = text.encode("ascii", "backslashreplace").decode().replace("\n", f"\n{_LINE_MARKER} ")
    try:
        return cif.read_string(f"data_page loop_ _token{text}\n")[0][0].loop.values
    except ValueError:
        return []


def _decode_tokens(tokens: list[str]) -> str:
    """Return the values of `tokens`, without quotes and escapes, separated by NUL."""
    text = "\0".join(tokens)
    if "'" in text or '"' in text:
        # `as_string` would also replace CIF's null values, "." and "?", by empty strings.
        text = "\0".join(cif.as_string(token) if token[0] in "'\"" else token for token in tokens)
    return text.encode().decode("unicode_escape") if "\\" in text else text


def write_star(path: Path, blocks: dict[str, Table], preamble: str = "") -> None:
    """Write `preamble` and then each block: "general" as label-value pairs, the others as loops."""
    # RELION reads a file without this line as version 3.0, which has no optics table.
    version = "# version 30001\n\n" if "optics" in blocks else ""
    with open_output(path, "w", encoding="utf-8", errors="surrogateescape") as file:
        file.write(preamble)
        for name, table in blocks.items():
            file.write(f"\n{version}data_{name}\n\n")
            columns = {
                label: chain.from_iterable(map(_quote_page, iterate_pages(column)))
                for label, column in table.columns.items()
            }
            if name == "general":
                file.writelines(f"_{label} {next(values)}\n" for label, values in columns.items())
            elif columns:
                file.write("loop_\n")
                file.writelines(f"_{label} #{number}\n" for number, label in enumerate(columns, 1))
                file.writelines(" ".join(row) + "\n" for row in zip(*columns.values()))
        file.write("\n")


def _quote_page(values: list[str]) -> list[str]:
    # One search of the whole page excludes most columns from the test of each value.
    if all(values) and not _SPECIAL_CHARACTER.search("".join(values)):
        return values
    return list(map(_quote_value, values))


def _quote_value(value: str) -> str:
    # `cif.quote` would quote every file name with an underscore, and rejects non-UTF-8 bytes.
    if not _NEEDS_QUOTES.search(value):
        return value
    return f"'{value}'" if '"' in value else f'"{value}"'
