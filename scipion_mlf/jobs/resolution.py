"""The report entries that state a resolution, and what limits it."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io.run_report import read_report


def describe_resolution(
    box_size_angstrom: float,
    shell: int,
    max_shell: int,
    shared_shell: int,
    shared_cause: str = "alignment",
) -> dict[str, Any]:
    """Return `resolution` in Å, and `resolution_limit`, which is None if nothing limits it.

    The FSC ends at `shell` and the data at `max_shell`. Up to `shared_shell` the half sets are
    not independent, for the reason `shared_cause`, and interpolation spreads that by one shell.
    """
    limit = "nyquist" if shell >= max_shell else None
    if shell <= shared_shell + 1:
        shell, limit = min(shell, shared_shell), shared_cause
    return {"resolution": round(box_size_angstrom / max(shell, 1), 2), "resolution_limit": limit}


def read_source_report(path: Path) -> dict[str, Any]:
    """Return the report of the run whose directory contains the file `path`, or else {}."""
    with suppress(InputError):
        return read_report(path.parent)
    return {}


def get_shared_resolution(report: dict[str, Any]) -> float | None:
    """Return the resolution in Å up to which a run aligned both half sets against common data."""
    return report.get("shared_resolution") or report.get("scoring_limit")
