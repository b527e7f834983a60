"""Reading of a finished run's output files as arrays."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from ..errors import InputError
from ..io.files import translate_read_errors
from ..io.images import read_map
from ..io.labels import ANGLES
from ..io.particles import ParticleTable
from ..io.run_report import read_report
from .validation import Array


def read_finished_report(directory: Path) -> dict[str, Any]:
    report = read_report(directory)
    if report.get("unfinished"):
        raise InputError(f"{directory}: the run is unfinished; wait for it, or resume it")
    return report


def read_array(path: Path) -> Array:
    """Return a NumPy file's array, a map (z, y, x) or an image stack (K, y, x)."""
    if path.suffix != ".npy":
        return read_map(path)[0]
    with translate_read_errors(path):
        return np.load(path)


def read_arrays(paths: Sequence[Path]) -> Array:
    return np.stack([read_array(path) for path in paths])


def read_column(table_path: Path, label: str) -> Array:
    """Return a column (N,) as integers or floats if all its values are, and else as strings."""
    strings = np.array(ParticleTable(table_path).columns.get_strings(label))
    for dtype in (int, float):
        try:
            return strings.astype(dtype)
        except (ValueError, OverflowError):
            continue
    return strings


def read_poses(table_path: Path, dimensions: int) -> tuple[Array, Array]:
    """Return Euler angles (N, 3) in degrees and shifts (N, `dimensions`) in Å."""
    table = ParticleTable(table_path)
    if not table.columns.has_any(ANGLES):
        raise InputError(f"{table_path}: contains no poses; run the job on aligned particles")
    return table.columns.parse_columns(ANGLES, 0), table.read_origins(1, dimensions)


def compute_rotation_matrices(euler_angles: Array) -> Array:
    return Rotation.from_euler("ZYZ", euler_angles, degrees=True).as_matrix()
