"""The masks that a job's options define, restricted to the particle diameter."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.fourier import VolumeGrid
from ..algorithms.imaging.masks import SoftMask, create_sphere_union_mask
from ..errors import InputError
from .job_input import JobInput

_MAX_GRID_SIZE = 160


def get_input_grid(data: JobInput) -> VolumeGrid:
    """Return the grid for references and masks, which need no high resolution."""
    return VolumeGrid(min(data.particles.box_size, _MAX_GRID_SIZE), 3)


def read_mask(data: JobInput, path: Path | None, grid: VolumeGrid) -> SoftMask | None:
    return restrict_mask(data, data.frame.read_mask(path, grid), path) if path else None


def restrict_mask(data: JobInput, values: Array, path: Path) -> SoftMask:
    """Multiply the mask `values` (z, y, x), which were read from `path`, by the solvent mask."""
    mask = replace(data.create_solvent_mask(3), custom_mask=values)
    if mask.render_mask(VolumeGrid.from_maps(values)).max() < 0.5:
        raise InputError(
            f"{path}: the mask lies outside the particle's diameter of "
            f"{data.diameter_angstrom:.0f} Å; centre it, or give a larger --diameter"
        )
    return mask


def create_focus_sphere(data: JobInput, sphere: Sequence[float], symmetry: Array) -> SoftMask:
    """Return the mask of a `sphere` (x, y, z, radius in Å) and its copies under `symmetry`."""
    grid = get_input_grid(data)
    *center, radius = np.divide(sphere, data.particles.box_size_angstrom)
    mask = SoftMask(data.diameter, create_sphere_union_mask(symmetry @ center, radius, grid))
    if mask.render_mask(grid).max() < 0.5:
        raise InputError(
            "the focus sphere lies outside the particle; give --focus-sphere in Å from the "
            "box's centre, with a larger radius"
        )
    return mask
