"""Proposals for new classes, from the particles whose residuals deviate most in one pattern.

Random subsets differ only by noise, from which a rare state does not grow. A state instead shows
in the residuals of its own particles, at one site or in one distributed pattern.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ..config import SPLIT_FRACTION_RANGE, EMConfig
from ..state import EMState
from .residual_variance import ResidualVarianceAnalysis


class SplitProposal(NamedTuple):
    """The particles that leave the class `parent` to form a new one."""

    parent: int
    particle_indices: Array
    excess_z: float = 0  # z-score of the variance that the split explains
    constraint_parameters: Array | None = None  # by default, the parent's


def propose_splits(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    split_counts: dict[int, int],
) -> Iterator[SplitProposal]:
    """Yield `split_counts[k]` disjoint proposals among the `particle_indices` of each class k."""
    analysis = ResidualVarianceAnalysis(particles, config, executor, state, particle_indices)
    labels = state.estimates.labels[particle_indices]
    poses = state.estimates.poses
    parameters = state.model.priors.constraint_parameters
    for parent, count in split_counts.items():
        members = np.flatnonzero(labels == parent)
        if config.map_constraint and parameters is not None and len(members):
            alternative = config.map_constraint.propose_split(
                particles, config, executor, poses, particle_indices[members], parameters[parent]
            )
            if alternative:
                new_parameters, positions = alternative
                new_indices = particle_indices[members[positions]]
                yield SplitProposal(parent, new_indices, np.inf, new_parameters)
                members = np.delete(members, positions)
                count -= 1
        for excess_z, subset in _select_subsets(analysis, members, count) if count else ():
            yield SplitProposal(parent, particle_indices[subset], excess_z)


def _select_subsets(
    analysis: ResidualVarianceAnalysis, members: Array, count: int
) -> Iterator[tuple[float, Array]]:
    """Yield `count` disjoint subsets of `members`, each after the z-score of its pattern."""
    is_available = np.ones(len(members), bool)
    patterns = analysis.find_patterns(members, count)
    for remaining_count, (excess_z, scores) in zip(range(count, 0, -1), patterns):
        fraction, sign = _fit_minor_component(scores[is_available])
        max_size = is_available.sum() // (remaining_count + 1) * remaining_count
        size = min(round(fraction * is_available.sum()), max_size)
        selected = np.flatnonzero(is_available)[np.argsort(-sign * scores[is_available])[:size]]
        yield excess_z, members[selected]
        is_available[selected] = False


def _fit_minor_component(scores: Array) -> tuple[float, int]:
    """Fit two Gaussians of equal variance; return the weight and side (±1) of the smaller."""
    # Every default classification runs this, and scikit-learn's GaussianMixture would add a second
    # of import time to each.
    if len(scores) < 2:
        return SPLIT_FRACTION_RANGE[1], 1
    scores = (scores - scores.mean()) / (scores.std() + 1e-20)
    sign = 1 if np.mean(scores**3) > 0 else -1
    posterior = (sign * scores > 0.5).astype(float)
    for _ in range(100):
        fraction = float(np.clip(posterior.mean(), 0.01, 0.99))
        minor_mean = np.average(scores, weights=posterior + 1e-9)
        major_mean = np.average(scores, weights=1 - posterior + 1e-9)
        variance = max(1 - fraction * minor_mean**2 - (1 - fraction) * major_mean**2, 1e-3)
        log_ratio = (minor_mean - major_mean) * (scores - (minor_mean + major_mean) / 2) / variance
        posterior = (1 + np.tanh((np.log(fraction / (1 - fraction)) + log_ratio) / 2)) / 2
    return float(np.clip(fraction, *SPLIT_FRACTION_RANGE)), sign
