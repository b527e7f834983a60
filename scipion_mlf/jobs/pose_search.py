"""The pose search that --local-search and --relax-symmetry select."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..algorithms.em.config import EMConfig
from ..algorithms.em.pose_space import InputPosePrior
from ..algorithms.em.search.input_prior import InputPriorSearch
from ..algorithms.em.search.relaxed_symmetry import RelaxedSymmetrySearch
from ..algorithms.imaging.point_groups import get_symmetry_operators, is_proper_subgroup
from ..errors import InputError
from .job_input import JobInput


def require_subgroup(symmetry: str, relaxed_symmetry: str) -> None:
    """Raise `InputError` unless the point group `relaxed_symmetry` extends `symmetry`."""
    if not is_proper_subgroup(*map(get_symmetry_operators, (symmetry, relaxed_symmetry))):
        raise InputError(
            f"--symmetry {symmetry} is not a proper subgroup of --relax-symmetry "
            f"{relaxed_symmetry} on RELION's axes; give C1, or a subgroup such as C2 of C4, "
            "C3 of D3 or C5 of I3"
        )


def configure_pose_search(
    data: JobInput, config: EMConfig, max_degrees: float | None, relaxed_symmetry: str
) -> EMConfig:
    """Return `config` with a search within `max_degrees` of the input poses, if that is given.

    Each pose is also scored at its mates under the point group `relaxed_symmetry`.
    """
    if relaxed_symmetry != "C1":
        group = data.get_point_group(relaxed_symmetry)
        config = replace(config, relaxed_symmetry=group, search_class=RelaxedSymmetrySearch)
    if max_degrees:
        prior = InputPosePrior(data.read_poses(), float(np.radians(max_degrees)))
        config = replace(config, pose_prior=prior, search_class=InputPriorSearch)
    return config
