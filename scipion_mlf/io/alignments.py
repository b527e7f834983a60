"""RELION's alignment columns: Euler angles in degrees, and origins in Å or in pixels."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.poses import Poses, convert_rotations_to_eulers
from ..errors import InputError
from .labels import ANGLES, ORIGINS, PIXEL_ORIGINS
from .optics import read_pixel_sizes
from .table import Table, format_columns


def read_euler_angles(table: Table) -> Array | None:
    """Return (N, 3) rot, tilt and psi in degrees, 0 where absent, or None if all are absent."""
    return table.stack_columns(ANGLES)


def read_pixel_origins(table: Table) -> Array | None:
    """Return the origins in each row's own pixels: (N, 3) with a Z column, (N, 2), or None."""
    labels = ORIGINS if table.has_any(ORIGINS) else PIXEL_ORIGINS
    origins = table.stack_columns(labels if labels[2] in table else labels[:2])
    return origins / read_pixel_sizes(table)[:, None] if labels is ORIGINS else origins


def read_origins(table: Table, pixel_size: float, dimensions: int) -> Array:
    """Return float32 origins (N, dimensions) in pixels of `pixel_size` Å; 0 if there are none."""
    if (origins := table.stack_columns(ORIGINS[:dimensions], None)) is not None:
        return (origins * (1 / pixel_size)).astype(np.float32)
    if (origins := table.stack_columns(PIXEL_ORIGINS[:dimensions], None)) is not None:
        return (origins * compute_pixel_ratios(table, pixel_size)).astype(np.float32)
    return np.zeros((len(table), dimensions), np.float32)


def compute_pixel_ratios(table: Table, pixel_size: float) -> Array:
    """Return (N, 1): each row's pixel size divided by `pixel_size`, or 1 if it is unknown."""
    try:
        return read_pixel_sizes(table)[:, None] / pixel_size
    except InputError:
        return np.ones((len(table), 1))


def format_pose_columns(poses: Poses, pixel_size: float) -> dict[str, Sequence[str]]:
    """Return the angles and the origins in Å of `poses`, whose pixels are `pixel_size` Å."""
    values = np.hstack([convert_rotations_to_eulers(poses.rotations), pixel_size * poses.origins])
    return format_columns(ANGLES + ORIGINS, values)


def get_in_plane_angles(eulers: Array) -> tuple[Array, Array] | None:
    """Return psi in degrees for a rot of 0, and the mirror flags, or None if any view is tilted."""
    rot, tilt, psi = eulers.T
    if np.any(tilt % 180):
        return None
    is_mirrored = tilt % 360 != 0
    return psi + np.where(is_mirrored, -rot, rot), is_mirrored
