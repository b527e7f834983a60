"""RELION's helical columns."""

from __future__ import annotations

import logging
from typing import Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.data.filaments import Filaments
from ..errors import InputError
from .table import Table, format_column

log = logging.getLogger(__name__)

TUBE_LABEL = "rlnHelicalTubeID"
TILT_PRIOR = "rlnAngleTiltPrior"
PSI_PRIOR = "rlnAnglePsiPrior"
HELICAL_LABELS = (TUBE_LABEL, TILT_PRIOR, PSI_PRIOR)


def read_filament_indices(table: Table, micrograph_indices: Array) -> Array:
    """Return (N,) from 0. Tube IDs are unique only within a micrograph."""
    keys = np.column_stack([micrograph_indices, table.parse_numbers(TUBE_LABEL)])
    return np.unique(keys, axis=0, return_inverse=True)[1].ravel()


def read_filaments(table: Table, micrograph_indices: Array) -> Filaments:
    """Return each segment's filament index and its tilt and psi priors in degrees."""
    psi_label = PSI_PRIOR if PSI_PRIOR in table else "rlnAnglePsi"
    if psi_label not in table:
        raise InputError(
            f"{table.path}: the column {PSI_PRIOR} is missing, so the filaments' directions are "
            "unknown; give segments that were extracted as helical"
        )
    if TUBE_LABEL in table:
        filament_indices = read_filament_indices(table, micrograph_indices)
    else:
        log.warning(
            f"{table.path} has no {TUBE_LABEL}, so the polarity is estimated for each segment."
        )
        filament_indices = np.arange(len(table))
    tilt = table.parse_numbers(TILT_PRIOR, 90)
    table.validate_column(TILT_PRIOR, np.abs(tilt - 90) <= 45, "a tilt from 45° to 135°")
    return Filaments(filament_indices, tilt, table.parse_numbers(psi_label))


def format_prior_columns(filaments: Filaments, polarity: Array) -> dict[str, Sequence[str]]:
    """Return the angular priors for a later local search, flipped where `polarity` (N,) is -1."""
    psi = (filaments.psi + 90 * (1 - polarity) + 180) % 360 - 180
    return {
        TILT_PRIOR: format_column(90 + polarity * (filaments.tilt - 90)),
        PSI_PRIOR: format_column(psi),
        "mlfPolarity": format_column(polarity, "d"),
    }
