"""The pose search under symmetry relaxation: every pose is scored at all its symmetry mates."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...backend.kernels import Array
from ...imaging.point_groups import find_coset_representatives
from .. import config as thresholds
from ..batch import Batch
from ..config import EMConfig
from ..pose_space import PoseSpace3D
from ..state import Model
from .candidates import PoseCandidates, gather_slots, resample_candidates
from .hierarchical import HierarchicalPoseSearch

_MATE_STREAM_ID = 100  # above the identifiers of the search's stages


def get_relaxed_group(config: EMConfig) -> Array:
    """Return the rotations (G, 3, 3) of the relaxed point group, or else of the imposed one."""
    relaxed = config.relaxed_symmetry
    return config.pose_space.symmetry if relaxed is None else relaxed


def get_mate_operators(config: EMConfig) -> Array:
    """Return the rotations (M, 3, 3) that take a pose to its distinct mates, the identity first."""
    return find_coset_representatives(get_relaxed_group(config), config.pose_space.symmetry)


def impose_relaxed_symmetry(config: EMConfig) -> EMConfig:
    """Return the configuration whose maps have the relaxed point group."""
    assert isinstance(config.pose_space, PoseSpace3D)
    pose_space = replace(config.pose_space, symmetry=get_relaxed_group(config))
    return replace(config, pose_space=pose_space, relaxed_symmetry=None)


class RelaxedSymmetrySearch(HierarchicalPoseSearch):
    """Searches one asymmetric unit of `EMConfig.relaxed_symmetry`, then scores every mate.

    The mates of a pose have the same prior. Their likelihoods may differ only slightly, so a
    preference that was estimated from the best poses would amplify itself.
    """

    def _prepare_search(self, config: EMConfig, model: Model, random_key: int) -> None:
        self._mate_operators = get_mate_operators(config)
        directions = self._pose_space.view_directions
        nearest = (directions @ get_relaxed_group(config) @ directions.T).argmax(axis=2)
        density = model.priors.direction_density[:, nearest].mean(axis=1)
        model = model.replace_priors(direction_density=density)
        self._priors = model.priors
        super()._prepare_search(impose_relaxed_symmetry(config), model, random_key)

    def _add_symmetry_mates(self, candidates: PoseCandidates, batch: Batch) -> PoseCandidates:
        """Replace each candidate by its mates, which share its prior and inclusion probability."""
        batch_size, slot_count = candidates.shape
        mate_count = len(self._mate_operators)
        if mate_count == 1:
            return candidates
        slots = np.tile(np.arange(slot_count).repeat(mate_count), (batch_size, 1))
        mates = gather_slots(candidates, slots)
        mates.rotation[:] = np.tile(self._mate_operators, (slot_count, 1, 1)) @ mates.rotation
        # The asymmetric density has biased the pose of a candidate that was at the wrong mate.
        length = len(batch.alignment_sampling)
        self._optimize_candidates(mates, batch, self._group_projector, length)
        variates = self._streams(batch.particle_indices, mates.shape[1], _MATE_STREAM_ID)
        max_count = max(self._draw_count, 2 * mate_count)
        return resample_candidates(mates, max_count, thresholds.PRUNE_THRESHOLD, variates)
