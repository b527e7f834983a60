"""Atomic writes, and the conversion of file system errors to one-line messages."""

from __future__ import annotations

import fcntl
import gzip
import os
import zlib
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, Iterator

from ..errors import InputError

_CHUNK_BYTES = 2**24


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block raises no exception."""
    temporary_path = path.with_name(f".partial_{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb") as file:
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:  # NumPy's error for a full disk does not name the file.
        raise OSError(f"{path} could not be written ({error.strerror or error})") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def open_output(path: Path, mode: str, **text_options: Any) -> Iterator[IO[Any]]:
    """Open a file for writing, which replaces `path` if the block raises no exception."""
    with replace_atomically(path) as temporary, temporary.open(mode, **text_options) as file:
        yield file


def write_text(path: Path, text: str) -> None:
    """Write `text` atomically as UTF-8."""
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="surrogateescape")


def write_array(path: Path, values: Any) -> None:
    """Write `values` atomically in .npy format."""
    import numpy as np  # Scipion imports this module to show forms, which must not load NumPy.

    with replace_atomically(path) as temporary_path:
        np.save(temporary_path, values)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert an `OSError` in the block to an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}; check the path") from None


@contextmanager
def open_input(path: Path, mode: str, **text_options: Any) -> Iterator[IO[Any]]:
    """Open a table for reading, through gzip if its name ends in .gz."""
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with translate_read_errors(path), open_file(path, mode, **text_options) as file:
        try:
            yield file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{path}: cannot be decompressed ({error}); copy it again") from None


def read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    """Iterate over the content of a file that may be larger than the memory."""
    return iter(lambda: file.read(_CHUNK_BYTES), b"")


def require_writable(directory: Path, flag: str) -> None:
    """Create `directory`, the value of the option `flag`, and check that it is writable."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=directory).close()
    except OSError as error:
        raise InputError(f"{directory}: {error.strerror}; give another {flag}") from None


def acquire_lock(descriptor: int, error_message: str) -> None:
    """Lock `descriptor` until it is closed. Raise `InputError` if it is locked already."""
    with suppress(OSError):  # Some cluster file systems do not support locks.
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(error_message) from None
