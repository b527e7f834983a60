"""Search strategies, which give the posterior over class and pose (Scheres et al. 2007, eq. 4)."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

import numpy as np

from ...backend.arrays import to_host
from ...backend.random_streams import ParticleRandomStreams
from ...data.particles import ParticleSource
from ...imaging.fourier import compute_power
from ...imaging.poses import Poses
from ...imaging.projection import Projector
from ..batch import Batch
from ..config import DRAW_COUNT, WIDE_SEARCH_PERIOD, EMConfig
from ..state import Model, ParticleEstimates
from .candidates import PoseCandidates, concatenate_candidates, create_candidates
from .hierarchical import HierarchicalPoseSearch
from .relaxed_symmetry import get_mate_operators

# Maps a batch and its previous estimates to pose candidates (B, M). It must be thread-safe.
BatchSearch = Callable[[Batch, ParticleEstimates], PoseCandidates]
# Called once per fold, with a projector of that fold's class maps.
SearchStrategy = Callable[
    [ParticleSource, EMConfig, Model, Projector, ParticleRandomStreams], BatchSearch
]


def choose_search(config: EMConfig, alignment_search: SearchStrategy) -> SearchStrategy:
    """Return `alignment_search`, unless `config` fixes the poses."""
    return score_fixed_poses if config.fixed_poses else alignment_search


def keep_assignments(
    particles: ParticleSource,
    config: EMConfig,
    model: Model,
    projector: Projector,
    streams: ParticleRandomStreams,
) -> BatchSearch:
    """Keep each particle's pose and most probable class."""
    return lambda batch, previous: create_candidates(previous.labels, previous.poses)[:, None]


def score_fixed_poses(
    particles: ParticleSource,
    config: EMConfig,
    model: Model,
    projector: Projector,
    streams: ParticleRandomStreams,
) -> BatchSearch:
    """Score every class at each particle's previous pose, and at its mates if those differ."""
    mate_operators = get_mate_operators(config)

    def score_batch(batch: Batch, previous: ParticleEstimates) -> PoseCandidates:
        poses = previous.poses
        if len(mate_operators) == 1:
            return score_poses(batch, poses)
        mates = (Poses(operator @ poses.rotations, poses.origins) for operator in mate_operators)
        return concatenate_candidates((score_poses(batch, mate) for mate in mates), axis=1)

    def score_poses(batch: Batch, poses: Poses) -> PoseCandidates:
        centered = batch.whitened * batch.alignment_sampling.compute_shift_phases(-poses.origins)
        labels = np.tile(np.arange(len(projector.spectra)), (len(batch), 1))
        slices = (
            projector.extract_slices(column, poses.rotations, batch.alignment_sampling)
            for column in labels.T
        )
        errors = [
            to_host(compute_power(centered - batch.transfer * values).sum(axis=1))
            for values in slices
        ]
        log_joint = np.log(model.priors.class_fractions / len(mate_operators)) - np.transpose(
            errors
        )
        candidates = create_candidates(labels, poses[:, None], log_joint)
        candidates.log_mass[:] = candidates.log_weight
        return candidates

    return score_batch


@dataclass(frozen=True)
class CoarseToFineSearch:
    """Draw poses from a low-resolution global grid, then optimise them at rising resolution.

    The cost is bounded for a flat posterior, and falls as the posterior narrows.
    """

    random_key: int  # selects the random rotation of the grid
    draw_count: int = DRAW_COUNT
    wide_shift_search: bool = False  # for all particles; unassigned ones always get it
    prunes_classes: bool = False  # whether converged particles skip their improbable classes

    @classmethod
    def from_iteration(cls, iteration: int, draw_count: int) -> CoarseToFineSearch:
        return cls(iteration, draw_count, iteration % WIDE_SEARCH_PERIOD == WIDE_SEARCH_PERIOD - 1)

    def __call__(
        self,
        particles: ParticleSource,
        config: EMConfig,
        model: Model,
        projector: Projector,
        streams: ParticleRandomStreams,
    ) -> BatchSearch:
        search_class = config.search_class or HierarchicalPoseSearch
        settings = self.random_key, self.draw_count, self.wide_shift_search, self.prunes_classes
        return search_class(particles, config, model, projector, streams, *settings)
