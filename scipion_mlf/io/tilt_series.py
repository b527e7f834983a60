"""RELION's tomograms.star and optimisation sets: the geometry, CTF and dose of each tilt."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from ..algorithms.backend.kernels import Array
from ..errors import InputError
from .image_paths import FileResolver, translate_image_names
from .labels import DEFOCUS_LABELS
from .star import read_star, write_star
from .table import Table

OPTIMISATION_SET_FILE = "optimisation_set.star"
TOMOGRAM_LABEL = "rlnTomoName"
_PARTICLES_FILE_LABEL, _TOMOGRAMS_FILE_LABEL = "rlnTomoParticlesFile", "rlnTomoTomogramsFile"
_SERIES_FILE_LABEL = "rlnTomoTiltSeriesStarFile"
_MATRIX_LABELS = ("rlnTomoProjX", "rlnTomoProjY", "rlnTomoProjZ")


class TiltSeries(NamedTuple):
    """The T images of one tomogram."""

    parameters: Table  # its row of the table of all tomograms
    projections: Array  # (T, 3, 3), from the tomogram's frame to each image's
    defoci: Array  # (T, 3): U and V in Å at the tomogram's centre, and the angle in degrees
    phase_shifts: Array  # (T,) in degrees
    amplitudes: Array  # (T,)
    doses: Array  # (T,) in electrons per Å², before each image
    defocus_slope: float  # change of the defocus with the height along the beam
    b_factor_per_dose: float  # in Å⁴ per electron; if positive, it replaces the dose weights


def is_optimisation_set(path: Path) -> bool:
    return path.name.endswith(OPTIMISATION_SET_FILE)


def find_particles_file(optimisation_set: Path) -> Path:
    return _find_named_file(optimisation_set, _PARTICLES_FILE_LABEL)


def find_tomograms_file(table_path: Path, given_path: Path | None) -> Path:
    """Return the file at `given_path`, or else the one that the table's optimisation set names.

    `given_path` may itself be an optimisation set.
    """
    if given_path:
        is_set = is_optimisation_set(given_path)
        return _find_named_file(given_path, _TOMOGRAMS_FILE_LABEL) if is_set else given_path
    sets = sorted(table_path.parent.glob(f"*{OPTIMISATION_SET_FILE}"))
    paths = {_find_named_file(path, _TOMOGRAMS_FILE_LABEL).resolve() for path in sets}
    if len(paths) != 1:
        cause = "name different ones" if paths else "are absent"
        raise InputError(
            f"{table_path}: its tilt stacks need a tomograms.star, and the optimisation sets in "
            f"its directory {cause}; give --tomograms"
        )
    return paths.pop()


def write_optimisation_set(particles_file: Path, tomograms_file: Path) -> None:
    """Write the set with which RELION and later jobs read `particles_file`, in its directory."""
    path = particles_file.with_name(OPTIMISATION_SET_FILE)
    absolute_names = [str(file.absolute()) for file in (particles_file, tomograms_file)]
    names = translate_image_names(absolute_names, path, path)
    columns = {_PARTICLES_FILE_LABEL: names[:1], _TOMOGRAMS_FILE_LABEL: names[1:]}
    write_star(path, {"": Table(path, dict(columns))})


def read_tilt_series(path: Path, names: list[str]) -> list[TiltSeries]:
    """Return the series with these `names`. RELION 5 has a file for each, and RELION 4 a block."""
    blocks = read_star(path)
    if "global" not in blocks:
        raise InputError(f"{path}: has no block data_global; give RELION's tomograms.star")
    row_indices = {name: i for i, name in enumerate(blocks["global"].get_strings(TOMOGRAM_LABEL))}
    series = []
    for name in names:
        if name not in row_indices:
            raise InputError(f"{path}: lacks the tomogram {name}; give the particles' --tomograms")
        parameters = blocks["global"][np.array([row_indices[name]])]
        source, source_blocks = path, blocks
        if _SERIES_FILE_LABEL in parameters:
            source = FileResolver(path).find_required(parameters.get_strings(_SERIES_FILE_LABEL)[0])
            source_blocks = read_star(source)
        if name not in source_blocks:
            raise InputError(f"{source}: has no block data_{name}; give its tilt series")
        series.append(_parse_series(parameters, source_blocks[name]))
    return series


def parse_vectors(table: Table, label: str) -> list[Array]:
    """Return a column whose values are lists, such as [1,0,1]."""

    def parse_vector(text: str) -> Array:
        try:
            return np.array(json.loads(text), float, ndmin=1)
        except (ValueError, TypeError):
            return np.array([np.nan])

    vectors = list(map(parse_vector, table.get_strings(label)))
    is_valid = np.array([vector.ndim == 1 and np.isfinite(vector).all() for vector in vectors])
    table.validate_column(label, is_valid, "a list of numbers in square brackets")
    return vectors


def _parse_series(parameters: Table, tilts: Table) -> TiltSeries:
    if _MATRIX_LABELS[0] in tilts:
        rows = [parse_vectors(tilts, label) for label in _MATRIX_LABELS]
        for label, vectors in zip(_MATRIX_LABELS, rows):
            tilts.validate_column(label, np.array(list(map(len, vectors))) == 4, "four numbers")
        projections = np.stack(rows, axis=1)[..., :3]
    else:
        x = tilts.parse_numbers("rlnTomoXTilt", 0)
        angles = np.column_stack([x, tilts.parse_columns(("rlnTomoYTilt", "rlnTomoZRot"))])
        projections = Rotation.from_euler("xyz", angles, degrees=True).as_matrix()
    hand = parameters.parse_numbers("rlnTomoHand")
    return TiltSeries(
        parameters,
        projections,
        tilts.parse_columns(DEFOCUS_LABELS),
        tilts.parse_numbers("rlnPhaseShift", 0),
        tilts.parse_numbers("rlnCtfScalefactor", 1),
        tilts.parse_numbers("rlnMicrographPreExposure"),
        (hand * parameters.parse_numbers("rlnTomoDefocusSlope", 1)).item(),
        parameters.parse_numbers("rlnCtfBfactorPerElectronDose", 0).item(),
    )


def _find_named_file(optimisation_set: Path, label: str) -> Path:
    table = next(iter(read_star(optimisation_set).values()))
    return FileResolver(optimisation_set).find_required(table.get_strings(label)[0])
