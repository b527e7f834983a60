"""The missing wedge or 3D CTF of each subtomogram, from its table, the options or its spectrum."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import lru_cache

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.data.particles import ParticleSource
from ..algorithms.data.wedges import WEDGE_SHAPES, CtfVolumes, MissingWedges
from ..algorithms.imaging.ctf import TransferFunction
from ..algorithms.imaging.fourier import uncenter_origin
from ..errors import InputError
from ..options import SubtomogramOptions
from .image_paths import FileResolver
from .images import read_map
from .labels import PHASE_FLIPPED
from .table import Table

log = logging.getLogger(__name__)

MISSING_SHAPE_LABEL = "mlfMissing"
TILT_RANGE_LABELS = ("mlfTiltMin", "mlfTiltMax")
TILT_AXIS_LABEL = "mlfTiltAxis"
TILT_ANGLE_LABEL = "rlnMicrographTiltAngle"
_DEFAULT_TILT_RANGE = (-60, 60)  # degrees
_MIN_TILT_SPAN = 20  # degrees


def read_transfer(
    table: Table, options: SubtomogramOptions, particles: ParticleSource
) -> TransferFunction:
    """Return each volume's 3D CTF or missing wedge.

    Columns take precedence over options, since they may differ between rows. If neither gives
    the tilt range, it is estimated from the volumes' power spectra.
    """
    if "rlnCtfImage" in table and not options.ignore_ctf:
        return open_ctf_volumes(table, particles.box_size)
    shapes = np.array(
        table.get_strings(MISSING_SHAPE_LABEL)
        if MISSING_SHAPE_LABEL in table
        else [options.missing] * len(table)
    )
    table.validate_column(
        MISSING_SHAPE_LABEL, np.isin(shapes, WEDGE_SHAPES), " or ".join(WEDGE_SHAPES)
    )
    default_range = options.tilt_range or _DEFAULT_TILT_RANGE
    tilts = np.column_stack(list(map(table.parse_numbers, TILT_RANGE_LABELS, default_range)))
    wedges = MissingWedges(
        np.array(list(map(WEDGE_SHAPES.index, shapes))),
        tilts,
        table.parse_numbers(TILT_AXIS_LABEL, options.tilt_axis),
    )
    if options.tilt_range or table.has_any(TILT_RANGE_LABELS) or set(shapes) == {"none"}:
        is_invalid = (np.diff(tilts)[:, 0] < _MIN_TILT_SPAN) | (np.abs(tilts) > 90).any(axis=1)
        if is_invalid.any():
            index = is_invalid.argmax()
            raise InputError(
                f"{table.path}: row {index + 1} has tilts from {tilts[index, 0]:g} to "
                f"{tilts[index, 1]:g}; give a range of {_MIN_TILT_SPAN}° or more within ±90°"
            )
        return wedges.resolve_tilt_sign(particles)
    perpendicular = replace(wedges, tilt_axis_angle=wedges.tilt_axis_angle + 90)
    if estimate := wedges.estimate_tilt_range(particles):
        log.info("The estimated tilt range is {:g}° to {:g}°.".format(*estimate.tilt_range[0]))
    elif estimate := perpendicular.estimate_tilt_range(particles):
        log.info("The estimated tilt axis is perpendicular to the specified one.")
    else:
        log.warning("No missing wedge was detected, so ±60° is assumed; give --tilt-range.")
    return estimate or wedges


def open_ctf_volumes(table: Table, box_size: int) -> CtfVolumes:
    """Validate the files in rlnCtfImage, which are then read on demand."""
    is_phase_flipped = table.read_flags(PHASE_FLIPPED)
    names = table.get_strings("rlnCtfImage")
    distinct_names = dict.fromkeys(names)
    files = dict(zip(distinct_names, FileResolver(table.path).open_files(distinct_names)))
    half_width = box_size // 2 + 1
    valid_shapes = [(box_size,) * 3, *((n * box_size, box_size, half_width) for n in (1, 2))]
    is_valid = np.array([files[name].shape in valid_shapes for name in names])
    table.validate_column("rlnCtfImage", is_valid, f"a 3D CTF in the volumes' box of {box_size}")

    @lru_cache(maxsize=2)  # The volumes of a tomogram often share one file.
    def read_half_volume(name: str) -> Array:
        """Return the rfftn layout. RELION writes either that or a centred cube.

        A pseudo-subtomogram's file continues with a second volume, of the number of tilts.
        """
        values = read_map(files[name].path)[0][:box_size]
        return uncenter_origin(values)[..., :half_width] if values.shape[2] == box_size else values

    def read_ctf_volume(row_index: int) -> Array:
        values = read_half_volume(names[row_index])
        return np.abs(values) if is_phase_flipped[row_index] else values

    return CtfVolumes(read_ctf_volume, np.zeros(len(table)))
