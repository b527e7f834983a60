"""Xmipp metadata (.xmd) and selection files (.sel), converted to and from RELION's labels."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..errors import InputError
from .alignments import get_in_plane_angles, read_euler_angles, read_pixel_origins
from .conversion import GEOMETRY_LABELS, build_blocks
from .files import translate_read_errors
from .image_paths import FileResolver
from .labels import PICK_COORDINATES
from .star import read_star, write_star
from .table import Table, format_column, format_columns

# Xmipp's label and RELION's, for columns with the same unit. Other columns keep their label,
# because Xmipp's library passes unknown labels through.
_CTF_LABELS = {
    "ctfVoltage": "rlnVoltage",
    "ctfSphericalAberration": "rlnSphericalAberration",
    "ctfQ0": "rlnAmplitudeContrast",
    "ctfDefocusU": "rlnDefocusU",
    "ctfDefocusV": "rlnDefocusV",
    "ctfDefocusAngle": "rlnDefocusAngle",
    "ctfVPPphaseshift": "rlnPhaseShift",  # degrees in files; Xmipp's programs convert to radians
    "ctfCritMaxFreq": "rlnCtfMaxResolution",
    "ctfCritFitting": "rlnCtfFigureOfMerit",
}
_COORDINATE_LABELS = dict(zip(("xcoor", "ycoor", "zcoor"), PICK_COORDINATES))
_LABELS = {
    "image": "rlnImageName",
    "micrograph": "rlnMicrographName",
    "samplingRate": "rlnImagePixelSize",
    "pMax": "rlnMaxValueProbDistribution",
    "logLikelihood": "rlnLogLikeliContribution",
    **_CTF_LABELS,
    **_COORDINATE_LABELS,
}
# Xmipp's library renames these columns when it rewrites a file.
_RELION_ALIASES = {"rlnBfactor": "rlnCtfBfactor"}
_ANGLES = ("angleRot", "angleTilt", "anglePsi")
_SHIFTS = ("shiftX", "shiftY", "shiftZ")
_CONSUMED_LABELS = (*_ANGLES, *_SHIFTS, "flip", "enabled")
_SELECTION_LINE = re.compile(r"(.+?)(?:\s+([-+]?\d+))?")


def read_xmipp(path: Path) -> dict[str, Table]:
    """Return the enabled rows as RELION blocks."""
    table = _read_selection(path) if path.suffix.lower() == ".sel" else _read_image_block(path)
    is_enabled = table.parse_numbers("enabled", 1) > 0
    if not is_enabled.all():
        table = table[np.flatnonzero(is_enabled)]
    columns = {**_read_ctf_files(table), **table.columns}
    if "ctfDefocusU" in columns:  # Xmipp's defaults: no astigmatism
        columns.setdefault("ctfDefocusV", columns["ctfDefocusU"])
        columns.setdefault("ctfDefocusAngle", ["0"] * len(table))
    # In projection matching, ref is the index of a projection and ref3d is the class.
    labels = {
        **_LABELS,
        **_RELION_ALIASES,
        "ref3d" if "ref3d" in table else "ref": "rlnClassNumber",
    }
    for group in tuple(_COORDINATE_LABELS), ("samplingRate",):
        values = table.stack_columns(group)
        if values is not None and not values.any():  # Xmipp fills unset columns with 0
            columns = {label: column for label, column in columns.items() if label not in group}
    renamed = {
        labels.get(label, label): column
        for label, column in columns.items()
        if label not in _CONSUMED_LABELS
    }
    return build_blocks(Table(path, renamed), *_decode_alignments(table))


def write_xmipp(path: Path, table: Table) -> None:
    """Write every column of `table`, which has RELION's labels and per-row optics columns."""
    labels = {relion_label: label for label, relion_label in _LABELS.items()}
    labels["rlnClassNumber"] = "ref3d" if "ref" in table else "ref"
    columns = {
        labels.get(label, label): column
        for label, column in table.columns.items()
        if label not in GEOMETRY_LABELS + _CONSUMED_LABELS
    }
    columns.update(_encode_alignments(read_euler_angles(table), read_pixel_origins(table)))
    write_star(path, {"noname": Table(path, columns)}, "# XMIPP_STAR_1 *\n#")


def _decode_alignments(table: Table) -> tuple[Array | None, Array | None]:
    """Return RELION's Euler angles (N, 3) in degrees and origins (N, 2 or 3) in pixels.

    If every rot and tilt is 0, the alignment is 2D: it rotates the image, mirrors it and then
    shifts it. Otherwise it is a projection, which differs from RELION's only by `flip`.
    """
    eulers = table.stack_columns(_ANGLES)
    shifts = table.stack_columns(_SHIFTS if "shiftZ" in table else _SHIFTS[:2])
    is_mirrored = table.parse_numbers("flip", 0) > 0
    if eulers is None:
        if not is_mirrored.any():
            return None, shifts
        eulers = np.zeros((len(table), 3))
    if shifts is not None:
        shifts[is_mirrored, 0] *= -1
    if eulers[:, :2].any():
        eulers[is_mirrored] = _wrap_angles(eulers[is_mirrored] * [1, -1, -1] + 180)
        return eulers, shifts
    if shifts is not None:
        shifts = _rotate_shifts(shifts, eulers[:, 2])
    eulers[:, 1] = 180 * is_mirrored
    eulers[:, 2] = _wrap_angles(-eulers[:, 2])
    return eulers, shifts


def _encode_alignments(eulers: Array | None, origins: Array | None) -> dict[str, Sequence[str]]:
    """Return Xmipp's alignment columns. This is the inverse of `_decode_alignments`."""
    columns: dict[str, Sequence[str]] = {}
    if eulers is not None and (in_plane := get_in_plane_angles(eulers)):
        psi, is_mirrored = in_plane
        columns["anglePsi"] = format_column(_wrap_angles(-psi))
        columns["flip"] = format_column(is_mirrored.astype(int), "d")
        if origins is not None:
            origins = _rotate_shifts(origins, psi)
            origins[is_mirrored, 0] *= -1
    else:
        columns.update(format_columns(_ANGLES, eulers))
    return {**columns, **format_columns(_SHIFTS, origins)}


def _wrap_angles(degrees: Array) -> Array:
    """Return the equivalent angles in (-180, 180]."""
    return 180 - (180 - degrees) % 360


def _rotate_shifts(shifts: Array, degrees: Array) -> Array:
    """Rotate (N, 2 or 3) shifts about z, from +x towards +y."""
    rotated = (shifts[:, 0] + 1j * shifts[:, 1]) * np.exp(1j * np.radians(degrees))
    return np.column_stack([rotated.real, rotated.imag, shifts[:, 2:]])


def _read_image_block(path: Path) -> Table:
    """Return the only block with an image column. A file of classes has several."""
    blocks = [table for table in read_star(path).values() if "image" in table]
    if len(blocks) != 1:
        raise InputError(
            f"{path}: {len(blocks)} blocks have the column image; give a file with one"
        )
    return blocks[0]


def _read_selection(path: Path) -> Table:
    """Read lines of an image name and an optional flag: 1 for enabled, -1 for disabled.

    Since Xmipp 3, a .sel file has the syntax of an .xmd file.
    """
    with translate_read_errors(path):
        text = path.read_text(encoding="utf-8-sig", errors="surrogateescape")
    if re.search(r"^[ \t]*_image\b", text, re.MULTILINE):
        return _read_image_block(path)
    names, flags = [], []
    for line in map(str.strip, text.splitlines()):
        if not line.startswith(("#", ";")) and (match := _SELECTION_LINE.fullmatch(line)):
            names.append(match[1])
            flags.append(match[2] or "1")
    return Table(path, {"image": names, "enabled": flags})


def _read_ctf_files(table: Table) -> dict[str, Sequence[str]]:
    """Return the CTF columns from the .ctfparam files that the rows name, if they have no CTF."""
    model_label = next((label for label in ("ctfModel", "CTFModel") if label in table), None)
    if model_label is None or "ctfDefocusU" in table:
        return {}
    names = table.get_strings(model_label)
    models = {name: _read_ctf_file(name, table.path) for name in set(names)}
    return {
        label: [models[name].get(label, "0") for name in names]
        for label in _CTF_LABELS
        if any(label in model for model in models.values())
    }


def _read_ctf_file(name: str, table_path: Path) -> dict[str, str]:
    """Return the CTF parameters by their current labels. Xmipp 3.0 has CTF_Defocus_U, etc."""
    path = FileResolver(table_path).find_required(name.rpartition("@")[2])
    table = next(iter(read_star(path).values()))
    labels = {label.lower(): label for label in _CTF_LABELS}
    model = {
        labels[key]: column[0]
        for label, column in table.columns.items()
        if len(column) and (key := label.replace("_", "").lower()) in labels
    }
    if "ctfDefocusU" not in model:
        raise InputError(f"{path}: ctfDefocusU is missing; give a .ctfparam file of Xmipp 3")
    return {"ctfDefocusV": model["ctfDefocusU"], "ctfDefocusAngle": "0", "ctfQ0": "0", **model}
