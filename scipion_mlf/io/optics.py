"""RELION's optics groups: joining them to the particles, splitting them off, and their columns."""

from __future__ import annotations

import logging

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.aberrations import BEAM_TILT_TERM_COUNT, convert_beam_tilt
from ..algorithms.imaging.ctf import Ctf, compute_wavelength
from ..errors import InputError
from .labels import (
    BEAM_TILT,
    CTF_CORRECTED,
    CTF_FLAGS,
    DEFOCUS_LABELS,
    MAGNIFICATION_MATRIX,
    OPTICS_GROUP,
    PHASE_FLIPPED,
    PIXEL_SIZE,
    PREMULTIPLIED,
)
from .table import Table, format_column, index_distinct, renumber_duplicates

log = logging.getLogger(__name__)

_ODD_ZERNIKE, _EVEN_ZERNIKE = "rlnOddZernike", "rlnEvenZernike"
# The images are corrected for these as they are read, so images that a job writes lack them.
IMAGE_CORRECTION_LABELS = (_ODD_ZERNIKE, *BEAM_TILT, *MAGNIFICATION_MATRIX)
_MAX_MAGNIFICATION_ERROR = 0.25  # per element; real microscopes stay below 0.05
_MAX_ZERNIKE_TERM_COUNT = 64
# The minimum, the maximum and the expected unit, in the argument order of the CTF's constructor.
_MICROSCOPE_RANGES = {
    "rlnVoltage": (10, 3000, "kilovolts"),
    "rlnSphericalAberration": (-1, 20, "millimetres"),
    "rlnAmplitudeContrast": (0, 1, "a fraction from 0 to 1"),
}
# RELION reads these only from the optics table, so rows that differ in one need separate groups.
_GROUP_KEY_LABELS = (
    OPTICS_GROUP,
    "rlnOpticsGroupName",
    PIXEL_SIZE,
    "rlnImageSize",
    "rlnImageDimensionality",
    *_MICROSCOPE_RANGES,
    *CTF_FLAGS,
)
# These may vary per particle, and must not then create one optics group per particle.
_OPTIONAL_OPTICS_LABELS = (
    "rlnMicrographPixelSize",
    "rlnMicrographOriginalPixelSize",
    "rlnMtfFileName",
    "rlnTomoTiltSeriesPixelSize",
    "rlnTomoSubtomogramBinning",
    _ODD_ZERNIKE,
    _EVEN_ZERNIKE,
    *BEAM_TILT,
    *MAGNIFICATION_MATRIX,
)


def join_optics(table: Table, optics: Table | None) -> tuple[Table, Array]:
    """Return `table` with the `optics` columns in every row, and (N,) group indices from 0."""
    if not optics:
        return table, np.unique(table.parse_numbers(OPTICS_GROUP, 1), return_inverse=True)[1]
    group_numbers = optics.parse_numbers(OPTICS_GROUP, 1 if len(optics) == 1 else None)
    index_by_number = {number: index for index, number in enumerate(group_numbers)}
    is_unique = [index_by_number[number] == index for index, number in enumerate(group_numbers)]
    optics.validate_column(OPTICS_GROUP, np.array(is_unique), "each optics group a unique number")
    numbers = table.parse_numbers(OPTICS_GROUP, group_numbers[0] if len(optics) == 1 else None)
    table.validate_column(
        OPTICS_GROUP, np.isin(numbers, group_numbers), "a group of the optics table"
    )
    optics_indices = np.array([index_by_number[number] for number in numbers])
    # Optics rows that differ only in their number are one group.
    parameters = [column for label, column in optics.columns.items() if label != OPTICS_GROUP]
    distinct_indices = index_distinct(zip(*parameters) if parameters else group_numbers)
    group_indices = np.unique(distinct_indices[optics_indices], return_inverse=True)[1]
    return Table(table.path, {**optics[optics_indices].columns, **table.columns}), group_indices


def split_optics(table: Table) -> dict[str, Table]:
    """Return the blocks "optics" and "particles". Groups keep their numbers if possible."""
    columns = dict(table.columns)
    optics = {label: columns.pop(label) for label in _GROUP_KEY_LABELS if label in columns}
    group_indices = index_distinct(zip(*optics.values()))
    first_indices = np.unique(group_indices, return_index=True)[1]
    for label in _OPTIONAL_OPTICS_LABELS:
        if label in columns:
            value_indices = index_distinct(columns[label])
            if np.array_equal(value_indices, value_indices[first_indices][group_indices]):
                optics[label] = columns.pop(label)
    groups = Table(table.path, optics)[first_indices]
    numbers = renumber_duplicates(groups.parse_numbers(OPTICS_GROUP, 1).astype(int))
    groups.columns = {
        "rlnOpticsGroupName": [f"opticsGroup{number}" for number in numbers],
        **groups.columns,
        OPTICS_GROUP: format_column(numbers, "d"),
    }
    columns[OPTICS_GROUP] = format_column(numbers[group_indices], "d")
    return {"optics": groups[np.argsort(numbers)], "particles": Table(table.path, columns)}


def has_pixel_size(table: Table) -> bool:
    return PIXEL_SIZE in table or ("rlnDetectorPixelSize" in table and "rlnMagnification" in table)


def read_pixel_sizes(table: Table) -> Array:
    """Return each row's pixel size (N,) in Å."""
    if not has_pixel_size(table):
        raise InputError(f"{table.path}: {PIXEL_SIZE} is missing; give --pixel-size")
    label = PIXEL_SIZE if PIXEL_SIZE in table else "rlnDetectorPixelSize"
    pixel_sizes = table.parse_numbers(label)
    if label != PIXEL_SIZE:  # RELION 3.0, in micrometres
        magnification = table.parse_numbers("rlnMagnification")
        table.validate_column("rlnMagnification", magnification > 0, "a positive number")
        pixel_sizes = 1e4 * pixel_sizes / magnification
    table.validate_column(label, pixel_sizes > 0, "a positive number")
    return pixel_sizes


def read_microscope_parameters(table: Table) -> list[Array]:
    """Return each row's voltage in kV, spherical aberration in mm and amplitude contrast."""
    parameters = []
    for label, (minimum, maximum, expected) in _MICROSCOPE_RANGES.items():
        parameters.append(values := table.parse_numbers(label))
        table.validate_column(label, (minimum <= values) & (values <= maximum), expected)
    return parameters


def read_ctf(table: Table) -> Ctf:
    """Return each row's CTF, which is 1 if there is no defocus or the image is CTF-corrected."""
    if not table.has_any(DEFOCUS_LABELS):
        log.warning(f"{table.path} has no rlnDefocusU, so no CTF is applied.")
        return Ctf.create_identity(len(table))
    is_corrected = table.read_flags(CTF_CORRECTED)
    defocus_u, defocus_v, defocus_angle = map(table.parse_numbers, DEFOCUS_LABELS)
    if 0 < np.abs(defocus_u).max() < 20:
        raise InputError(f"{table.path}: rlnDefocusU seems to be in micrometres; give it in Å")
    voltage, spherical_aberration, amplitude_contrast = read_microscope_parameters(table)
    ctf = Ctf.from_optics(
        defocus_u,
        defocus_v,
        defocus_angle,
        voltage,
        spherical_aberration,
        amplitude_contrast,
        table.parse_numbers("rlnPhaseShift", 0),
        table.parse_numbers("rlnCtfBfactor", 0),
        table.parse_numbers("rlnCtfScalefactor", 1),
        table.read_flags(PHASE_FLIPPED),
        table.read_flags(PREMULTIPLIED),
        _read_zernike_coefficients(table, _EVEN_ZERNIKE),
    )
    return ctf.reset_to_identity(is_corrected)


def read_magnification(table: Table) -> Array | None:
    """Return the magnification matrices (N, 2, 2), or None if all are the identity."""
    if not table.has_any(MAGNIFICATION_MATRIX):
        return None
    elements = []
    for label, default in zip(MAGNIFICATION_MATRIX, (1, 0, 0, 1)):
        elements.append(values := table.parse_numbers(label, default))
        expected = f"a value within {_MAX_MAGNIFICATION_ERROR} of {default}"
        table.validate_column(label, np.abs(values - default) <= _MAX_MAGNIFICATION_ERROR, expected)
    matrices = np.column_stack(elements).reshape(-1, 2, 2)
    return matrices if np.any(matrices != np.eye(2)) else None


def read_odd_aberrations(table: Table) -> Array | None:
    """Return the odd Zernike coefficients (N, terms), with the beam tilt, or None if all are 0."""
    coefficients = _read_zernike_coefficients(table, _ODD_ZERNIKE, BEAM_TILT_TERM_COUNT)
    if (tilts := table.stack_columns(BEAM_TILT)) is not None and tilts.any():
        wavelength = compute_wavelength(table.parse_numbers("rlnVoltage"))
        cs_mm = table.parse_numbers("rlnSphericalAberration")
        coefficients[:, :BEAM_TILT_TERM_COUNT] += convert_beam_tilt(tilts, cs_mm, wavelength)
    return coefficients if coefficients.any() else None


def _read_zernike_coefficients(table: Table, label: str, min_count: int = 0) -> Array:
    """Parse a column such as [0.1,-2] into float32 (N, terms), padded with zeros."""
    if label not in table:
        return np.zeros((len(table), min_count), np.float32)
    texts = table.get_strings(label)
    distinct = list(dict.fromkeys(texts))
    rows = np.zeros((len(distinct), _MAX_ZERNIKE_TERM_COUNT), np.float32)
    for row, text in zip(rows, distinct):
        items = text.strip("[]").replace(",", " ").split()
        try:
            row[: len(items)] = list(map(float, items))
        except ValueError:
            row[:] = np.nan
    index_by_text = {text: index for index, text in enumerate(distinct)}
    indices = np.array([index_by_text[text] for text in texts])
    expected = f"a list of at most {_MAX_ZERNIKE_TERM_COUNT} numbers, such as [0.1,-2]"
    table.validate_column(label, np.isfinite(rows).all(axis=1)[indices], expected)
    return rows[indices, : np.max(np.flatnonzero(rows.any(axis=0)) + 1, initial=min_count)]
