"""Operations that add, merge, remove or regroup the classes of a state."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ..config import EMConfig
from ..map_update.rebuild import rebuild_maps
from ..pose_space import PoseSpace
from ..state import EMState
from .pair_tests import MergeTestResult
from .split_proposals import SplitProposal


def apply_splits(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    proposals: list[SplitProposal],
    iteration: int,
) -> EMState:
    """Add a class to its parent's group for each proposal, with maps from `particle_indices`."""
    model = state.model
    parents = [proposal.parent for proposal in proposals]
    sources = [*range(model.class_count), *parents]
    priors = model.priors.select_classes(sources)
    labels = state.estimates.labels
    for label, proposal in enumerate(proposals, model.class_count):
        labels[proposal.particle_indices] = label
        if priors.constraint_parameters is not None and proposal.constraint_parameters is not None:
            priors.constraint_parameters[label] = proposal.constraint_parameters
    one_hot = np.eye(len(sources), dtype=np.float32)[labels]
    posteriors = one_hot * state.estimates.inlier_probability[:, None]
    estimates = replace(state.estimates, posteriors=posteriors)
    priors = replace(priors, class_fractions=posteriors[particle_indices].sum(0) + 1)
    priors = replace(priors, class_fractions=priors.within_group_fractions.mean(axis=0))
    model = replace(model, maps=model.maps[:, sources], priors=priors)
    maps, _ = rebuild_maps(particles, config, executor, model, estimates, particle_indices)
    return replace(
        state,
        model=replace(model, maps=maps),
        estimates=estimates,
        tree=state.tree.split_classes(parents, iteration),
        converged=False,
    )


def merge_classes(state: EMState, targets: Array) -> EMState:
    """Merge class k into the retained class `targets[k]`, or remove it if that is -1."""
    model = state.model
    retained = np.unique(targets[targets >= 0])
    if len(retained) == len(targets):
        return state
    indicator = (targets == retained[:, None]).astype(np.float32)
    fractions = indicator @ model.priors.class_fractions
    weights = (indicator * model.priors.class_fractions / fractions[:, None]).astype(np.float32)
    groups, class_group = np.unique(model.priors.class_group[retained], return_inverse=True)
    priors = replace(
        model.priors.select_classes(retained),
        class_group=class_group,
        class_fractions=fractions / fractions.sum(),
        direction_density=model.priors.direction_density[groups],
    )
    estimates = state.estimates.reset_convergence(targets[state.estimates.labels] < 0)
    return replace(
        state,
        model=replace(model, maps=np.einsum("jk,fk...->fj...", weights, model.maps), priors=priors),
        estimates=replace(estimates, posteriors=estimates.posteriors @ indicator.T),
        tree=state.tree.merge_classes(targets.tolist()),
    )


def merge_pairs(state: EMState, pairs: list[MergeTestResult]) -> EMState:
    """Merge `pairs` by ascending gain. A merge changes a class, so each takes part only once."""
    targets = np.arange(state.model.class_count)
    fractions = state.model.priors.class_fractions
    merged: set[int] = set()
    for pair in sorted(pairs, key=lambda pair: pair.gain):
        smaller, larger = sorted((pair.first, pair.second), key=lambda label: fractions[label])
        if merged.isdisjoint((smaller, larger)):
            targets[smaller] = larger
            merged.update((smaller, larger))
    return merge_classes(state, targets)


def remove_empty_classes(state: EMState, particle_indices: Array) -> EMState:
    """Remove each class that has none of `particle_indices`."""
    labels = state.estimates.labels[particle_indices]
    sizes = np.bincount(labels, minlength=state.model.class_count)
    return merge_classes(state, np.where(sizes > 0, np.arange(len(sizes)), -1))


def ungroup_classes(pose_space: PoseSpace, state: EMState) -> EMState:
    """Give each class its own group, unless the classes of `pose_space` share a consensus map."""
    if pose_space.shares_consensus_map:
        return state
    priors = state.model.priors
    count = state.model.class_count
    model = state.model.replace_priors(
        class_group=np.arange(count),
        class_fractions=np.full(count, 1 / count),
        direction_density=priors.direction_density[priors.class_group],
    )
    return replace(state, model=model)
