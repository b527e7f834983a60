"""A subset of classified particles, by class, probability and junk flag."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.backend.kernels import Array
from ..errors import InputError
from ..io.particles import ParticleTable
from ..options import SelectOptions
from .convert import write_particle_file
from .resolution import read_source_report

_CLASS_PROBABILITY, _INLIER_PROBABILITY = "mlfClassProbability", "mlfInlierProbability"


def run(path: Path, options: SelectOptions, output_directory: Path) -> dict[str, Any]:
    """`output_directory` is the file to write."""
    out = output_directory
    if out.suffix.lower() not in (".star", ".xmd", ".cs", ".mrcs"):
        raise InputError(f"{out}: give a name that ends in .star, .xmd, .cs or .mrcs")
    if out.exists():
        raise InputError(f"{out}: would be overwritten; give another name")
    table = ParticleTable(path, options.pixel_size, options.from_class)
    is_selected = ~_find_junk(table) if options.exclude_junk else np.ones(len(table), bool)
    if options.min_probability:
        if _CLASS_PROBABILITY not in table.columns:
            raise InputError(
                f"{table.path}: has no {_CLASS_PROBABILITY}; give the result of a maximum-"
                "likelihood classification, or omit --min-probability"
            )
        is_selected &= table.columns.parse_numbers(_CLASS_PROBABILITY) >= options.min_probability
    if not is_selected.any():
        raise InputError(
            f"{table.path}: none of the {len(table)} particles is selected; give other classes "
            "with --from-class, or a lower --min-probability"
        )
    table = table.select_rows(np.flatnonzero(is_selected))
    return {
        "job": options.job,
        "particles": len(table),
        "pixel_size": write_particle_file(table, out),
    }


def _find_junk(table: ParticleTable) -> Array:
    """Return (N,): whether a row is in a junk class of its run, or an outlier of a refinement."""
    entries = read_source_report(table.path).get("classes", ())
    if entries and "rlnClassNumber" in table.columns:
        numbers = [entry["number"] for entry in entries if entry.get("junk")]
        return np.isin(table.columns.parse_numbers("rlnClassNumber"), numbers)
    if _INLIER_PROBABILITY in table.columns:
        return table.columns.parse_numbers(_INLIER_PROBABILITY) <= 0.5
    raise InputError(
        f"{table.path}: no report.json beside it marks junk; give a run's directory, or omit "
        "--exclude-junk"
    )
