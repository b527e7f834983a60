"""A run's identity: the job, options and input digests that run.json records."""

from __future__ import annotations

import hashlib
import json
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..options import Options
from .files import read_chunks, translate_read_errors, write_text
from .particle_formats import resolve_table_path
from .run_directory import CHECKPOINT_FILE

_FORMAT_VERSION = 2


def compute_run_identity(options: Options, **input_digests: str) -> dict[str, Any]:
    """Return the job's name, `input_digests` and the non-default options that affect the result.

    Files are identified by their content, so that a project can be moved.
    """
    identity: dict[str, Any] = {"job": options.job, **input_digests}
    for option in options.get_declarations():
        value = getattr(options, option.name)
        if option.affects_result and value != option.default:
            if option.name == "untilted":  # the job reads a run's table, not its checkpoint
                value = [compute_file_digest(resolve_table_path(Path(value)))]
            elif option.value_type is Path:
                value = [compute_file_digest(Path(name)) for name in option.format_tokens(value)]
            identity[option.name] = value
    return identity


def compute_file_digest(path: Path, extra_bytes: bytes = b"") -> str:
    """Return 16 hexadecimal digits of the SHA-256 of a file followed by `extra_bytes`.

    The file of a run directory is its checkpoint. A directory of volumes has no such file: the
    digest of the images identifies it.
    """
    sha256 = hashlib.sha256()
    file_path = path / CHECKPOINT_FILE if path.is_dir() else path
    if not path.is_dir() or file_path.exists():
        with translate_read_errors(file_path), file_path.open("rb") as file:
            for chunk in read_chunks(file):
                sha256.update(chunk)
    sha256.update(extra_bytes)
    return sha256.hexdigest()[:16]


def write_identity(path: Path, identity: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": _FORMAT_VERSION, **identity}, indent=1))


def verify_identity(path: Path, identity: dict[str, Any]) -> None:
    """Raise `InputError` unless the run.json at `path` records `identity`."""
    try:
        stored = dict(json.loads(path.read_text(encoding="utf-8")))
    except (ValueError, TypeError):
        stored = {}
    version = stored.pop("format", None)
    if not isinstance(version, int):
        raise InputError(f"{path}: not the record of a run; give another --out")
    if version > _FORMAT_VERSION:
        raise InputError(f"{path.parent}: a later release wrote this run; update scipion-mlf")
    expected = json.loads(json.dumps(identity))  # converts tuples to lists
    ignored_keys = {"images"} if version == 1 else set()  # format 1 has no digest of the pixels
    differing_keys = [
        key
        for key in {**expected, **stored}
        if key not in ignored_keys and stored.get(key) != expected.get(key)
    ]
    if differing_keys:
        raise InputError(
            f"{path.parent}: contains another run, which differs in {', '.join(differing_keys)}; "
            "give another --out"
        )
