"""The .cs container: a NumPy record array whose fields are named `group/field`."""

from __future__ import annotations

import re
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Mapping

import numpy as np

from ..algorithms.backend.kernels import Array
from ..errors import InputError
from .files import open_output, translate_read_errors

# NumPy's default of 10,000 bytes is exceeded by a classification with about ten classes.
_MAX_HEADER_BYTES = 2**24
_JOB_ID = re.compile(r"(?:^|_)(J\d+)_")


@dataclass(frozen=True)
class CryosparcDataset:
    """A file's fields, joined with those of its passthrough files."""

    fields: dict[str, Array]  # each (N, ...), read-only
    own_groups: frozenset[str]  # the field groups that the job wrote, such as "alignments3D"


def get_group(field_name: str) -> str:
    return field_name.partition("/")[0]


def read_records(path: Path) -> Array:
    """Return the (N,) records, memory-mapped."""
    with translate_read_errors(path), path.open("rb") as file:
        if file.read(6).endswith(b"CSDAT"):
            raise InputError(
                f"{path}: is in cryoSPARC's compressed stream format (CSDAT); rewrite it in "
                "NumPy format with cryosparc-tools: Dataset.load(path).save(new_path)"
            )
    with translate_read_errors(path), suppress(ValueError, EOFError):
        options: dict[str, Any] = {"max_header_size": _MAX_HEADER_BYTES}  # not in NumPy's stubs
        records = np.lib.format.open_memmap(path, "r", **options)
        if records.ndim == 1 and "uid" in (records.dtype.names or ()):
            return np.asarray(records)
    raise InputError(f"{path}: not a complete .cs file in NumPy format; export it again")


def read_dataset(path: Path) -> CryosparcDataset:
    """Read `path`, and the fields that it lacks from the passthrough files in its directory."""
    records = read_records(path)
    fields = {name: records[name] for name in records.dtype.names or ()}
    own_groups = frozenset(map(get_group, fields))
    passthroughs = _match_passthroughs(path, records["uid"])
    for name in dict.fromkeys(name for source in passthroughs for name in source.field_names):
        if name not in fields and (values := _join_field(path, name, passthroughs)) is not None:
            fields[name] = values
    return CryosparcDataset(fields, own_groups)


def write_dataset(path: Path, fields: Mapping[str, Array]) -> None:
    dtype = [(name, values.dtype, values.shape[1:]) for name, values in fields.items()]
    records = np.empty(len(fields["uid"]), dtype)
    for name, values in fields.items():
        records[name] = values
    with open_output(path, "wb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Stored array in format")  # for headers over 64 KiB
        np.save(file, records)


@dataclass(frozen=True)
class _Passthrough:
    path: Path
    records: Array  # (M,)
    has_row: Array  # (N,), whether it lists each particle of the main file
    record_indices: Array  # (has_row.sum(),), the records of those particles

    @property
    def field_names(self) -> tuple[str, ...]:
        return self.records.dtype.names or ()

    @property
    def has_same_particles(self) -> bool:
        return len(self.records) == len(self.has_row) == len(self.record_indices)


def _match_passthroughs(path: Path, uids: Array) -> list[_Passthrough]:
    """Return the passthrough files that list any of `uids`.

    Particles keep their uid from job to job, so the files of other jobs are ignored if there
    are any with the job ID in the name of `path`.
    """
    paths = sorted(set(path.parent.glob("*passthrough*particles*.cs")) - {path})
    job_id = _JOB_ID.findall(path.name)[:1]
    same_job_paths = [other for other in paths if _JOB_ID.findall(other.name)[:1] == job_id]
    passthroughs = []
    for candidate in same_job_paths or paths:
        records = read_records(candidate)
        if not len(records):
            continue
        order = np.argsort(records["uid"])
        sorted_uids = records["uid"][order]
        positions = np.searchsorted(sorted_uids, uids).clip(max=len(order) - 1)
        has_row = sorted_uids[positions] == uids
        if has_row.any():
            passthroughs.append(
                _Passthrough(candidate, records, has_row, order[positions[has_row]])
            )
    return passthroughs


def _join_field(path: Path, name: str, passthroughs: list[_Passthrough]) -> Array | None:
    """Return the field for every particle of `path`, or None if some particles lack it.

    A file with exactly these particles is preferred. Otherwise several contribute, as the
    per-class files of a classification do.
    """
    sources = [source for source in passthroughs if name in source.field_names]
    sources = [source for source in sources if source.has_same_particles] or sources
    first_values = sources[0].records[name]
    dtype = np.result_type(*(source.records[name] for source in sources))
    values = np.zeros((len(sources[0].has_row), *first_values.shape[1:]), dtype)
    is_filled = np.zeros(len(values), bool)
    for source in sources:
        new_values = source.records[name][source.record_indices]
        if new_values.shape[1:] != values.shape[1:] or (
            values[source.has_row & is_filled].tobytes()
            != new_values[is_filled[source.has_row]].astype(dtype).tobytes()
        ):
            raise InputError(
                f"{path}: the passthrough file {source.path.name} contradicts another in {name}; "
                "keep only the passthrough files of this job in its directory"
            )
        values[source.has_row] = new_values
        is_filled |= source.has_row
    if is_filled.all():
        return values
    if get_group(name) in ("blob", "ctf"):
        raise InputError(
            f"{path}: no passthrough file gives {name} for {np.sum(~is_filled)} of {len(values)} "
            "particles; copy all passthrough files of the job into its directory"
        )
    return None
