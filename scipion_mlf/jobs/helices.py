"""The EM configuration of helical segments, and their output columns."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.data.filaments import Filaments
from ..algorithms.em.config import EMConfig
from ..algorithms.methods.helical.constraint import HelicalConstraint
from ..algorithms.methods.helical.pose_space import ANGULAR_SEARCH_RANGE, HelicalPoseSpace3D
from ..algorithms.methods.helical.segment_search import HelicalSegmentSearch, compute_polarities
from ..io.filaments import format_prior_columns
from .job_input import Columns, JobInput


def convert_helix(data: JobInput, helix: Sequence[float]) -> Array:
    """Return (twist, rise) with the rise as a fraction of the box instead of in Å."""
    return np.divide(helix, [1, data.particles.box_size_angstrom])


def create_helical_pose_space(
    data: JobInput,
    symmetry: str,
    rise: float,
    view_tilt: tuple[float, float] = (0, 180),
    is_frame_unconstrained: bool = True,
) -> HelicalPoseSpace3D:
    """`rise` is in Å. Unless `view_tilt` limits the tilts, they stay near the segments' priors."""
    filaments = data.particles.filaments
    assert filaments
    max_tilt = np.abs(filaments.tilt - 90).max() + ANGULAR_SEARCH_RANGE
    return HelicalPoseSpace3D(
        data.get_point_group(symmetry),
        (90 - max_tilt, 90 + max_tilt) if view_tilt == (0, 180) else view_tilt,
        is_frame_unconstrained=is_frame_unconstrained,
        width=data.diameter,
        max_axial_shift=rise / data.particles.pixel_size / 2,
        filaments=filaments,
    )


def format_polarity_columns(filaments: Filaments, rotations: Array, dimensions: int) -> Columns:
    """Return the prior columns, with the polarities of the segments' `rotations` (N, 3, 3)."""
    indices = np.arange(len(rotations))
    polarities = compute_polarities(filaments, indices, rotations[:, None], dimensions)
    return format_prior_columns(filaments, polarities[:, 0])


def configure_helical_search(data: JobInput, config: EMConfig, search_percent: float) -> EMConfig:
    """Return `config` with the search of segments, and with the constraint on their maps."""
    constraint = HelicalConstraint(data.diameter, search_percent / 100)
    return replace(config, search_class=HelicalSegmentSearch, map_constraint=constraint)
