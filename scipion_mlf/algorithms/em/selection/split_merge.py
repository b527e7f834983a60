"""Selection of the classes: splits are tried, and those without held-out support are undone."""

from __future__ import annotations

import logging
from dataclasses import replace
from itertools import chain

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from .. import config as thresholds
from ..config import EMConfig, RandomStreamId
from ..state import EMState
from .class_edits import apply_splits, merge_classes, merge_pairs, ungroup_classes
from .pair_tests import (
    ClassPairTests,
    MergeTestResult,
    compute_class_quality,
    compute_realigned_gains,
)
from .split_proposals import propose_splits

log = logging.getLogger(__name__)


def sample_inliers(
    config: EMConfig,
    state: EMState,
    particle_indices: Array,
    max_count: int = thresholds.MERGE_TEST_SAMPLE_SIZE,
) -> Array:
    """Return a sorted random sample of `particle_indices`, without outliers unless all are."""
    inliers = particle_indices[state.estimates.inlier_probability[particle_indices] > 0.5]
    rng = config.create_rng(len(state.history), RandomStreamId.SAMPLE)
    return np.sort(rng.permutation(inliers if len(inliers) > 3 else particle_indices)[:max_count])


def distribute_new_classes(sizes: Array, class_count: int) -> Array:
    """Return how many of `class_count` new classes each of the parents with `sizes` receives."""
    counts = np.zeros(len(sizes), int)
    for _ in range(class_count):
        counts[np.argmax(sizes / (1 + counts))] += 1
    return counts


def split_to_class_count(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    iteration: int,
) -> EMState:
    """Split the largest classes until there are `config.class_count`."""
    class_count = state.model.class_count
    sample = sample_inliers(config, state, particle_indices, thresholds.SPLIT_SAMPLE_SIZE)
    sizes = np.bincount(state.estimates.labels[sample], minlength=class_count)
    counts = distribute_new_classes(sizes, config.class_count - class_count)
    split_counts = {parent: count for parent, count in enumerate(counts.tolist()) if count}
    proposals = list(propose_splits(particles, config, executor, state, sample, split_counts))
    state = apply_splits(particles, config, executor, state, sample, proposals, iteration)
    return ungroup_classes(config.pose_space, state)


def evaluate_splits(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    iteration: int,
) -> EMState:
    """Test the latest splits and make new ones. If there is none to make, disable splitting."""
    pose_space = config.pose_space
    inputs = particles, config, executor
    if state.model.priors.group_members.shape[1] > 1:
        if pose_space.is_frame_unconstrained:
            reduced = remove_duplicate_class(*inputs, state, particle_indices, iteration)
            if reduced is not state:
                return reduced
        state = _merge_unsupported_pairs(*inputs, state, particle_indices)
        state = ungroup_classes(pose_space, state)
    tree = state.tree
    labels = state.estimates.labels
    inliers = sample_inliers(config, state, particle_indices, len(particle_indices))
    sizes = np.bincount(labels[inliers], minlength=len(tree.paths))
    splittable = [
        label
        for label, path in enumerate(tree.paths)
        if path not in tree.rejected_splits and sizes[label] >= 2 * pose_space.min_class_size
    ]
    sample = sample_inliers(config, state, particle_indices, thresholds.SPLIT_SAMPLE_SIZE)
    max_split_count = config.class_count - len(tree.paths)
    proposals = []
    if splittable and max_split_count > 0:
        members = sample[np.isin(labels[sample], splittable)]
        split_counts = dict.fromkeys(np.unique(labels[members]).tolist(), 1)
        proposals = [
            proposal
            for proposal in propose_splits(*inputs, state, members, split_counts)
            if proposal.excess_z > thresholds.MIN_SPLIT_EXCESS_Z
            or not pose_space.shares_consensus_map
        ]
    proposals = sorted(proposals, key=lambda proposal: -proposal.excess_z)[:max_split_count]
    if not proposals:
        return replace(state, tree=replace(tree, splitting_enabled=False))
    if not pose_space.shares_consensus_map:
        target = thresholds.ANNEALED_INLIER_LOG_RATIO
        log_ratio = float(state.estimates.inlier_log_ratio[sample].mean())
        log_ratio = max(log_ratio, target / thresholds.INITIAL_INVERSE_TEMPERATURE)
        state = replace(state, inverse_temperature=max(target / log_ratio, 1))
    return apply_splits(*inputs, state, sample, proposals, iteration)


def remove_duplicate_class(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    iteration: int,
) -> EMState:
    """Remove the smallest class that duplicates another class in a different orientation.

    A sample of its members is realigned with and without the class, which is a duplicate if their
    median log-likelihood ratio is negative. A test at fixed poses cannot detect this case. Returns
    `state` itself if there is no duplicate.
    """
    sample = sample_inliers(config, state, particle_indices, thresholds.SPLIT_SAMPLE_SIZE)
    all_labels = np.arange(state.model.class_count)
    for label in np.argsort(state.model.priors.class_fractions)[:-1]:
        members = sample[state.estimates.labels[sample] == label]
        members = members[: thresholds.DUPLICATE_TEST_SAMPLE_SIZE]
        if not len(members):
            continue
        reduced = merge_classes(state, np.where(all_labels == label, -1, all_labels))
        # A wrong pose lowers a particle's fitted scale, which would count against its true pose.
        scale = state.model.scale
        min_scale = np.median(scale) * (state.estimates.labels == label)
        reduced = replace(reduced, model=replace(reduced.model, scale=np.maximum(scale, min_scale)))
        gains = compute_realigned_gains(particles, config, executor, state, reduced, members)
        if np.median(gains[members]) < 0:
            # That split tested no real state, so its parent may be split again.
            can_retry = iteration < thresholds.MAX_SPLIT_RETRY_ITERATION
            rejected = (state if can_retry else reduced).tree.rejected_splits
            tree = replace(reduced.tree, last_split_iteration=iteration, rejected_splits=rejected)
            return replace(reduced, tree=tree)
    return state


def _merge_unsupported_pairs(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
) -> EMState:
    """Merge the pairs that one map explains equally well, and stop splitting junk and continua."""
    inputs = particles, config, executor
    shares_consensus_map = config.pose_space.shares_consensus_map
    sample = sample_inliers(config, state, particle_indices)
    tests = ClassPairTests(*inputs, state, sample)
    pairs = tests.test_merges()
    unsupported = [pair for pair in pairs if not pair.is_significant]
    if not shares_consensus_map and _has_no_likelihood_gain(state):
        unsupported = pairs
    supported = [pair for pair in pairs if pair not in unsupported]
    unsupported = unsupported + _find_pose_biased_pairs(*inputs, state, sample, supported)
    if not shares_consensus_map:
        # A poor 2D class may be a blur of good views, which only a further split can show.
        return merge_pairs(state, unsupported)

    for pair in pairs:
        log.info(
            f"Classes {pair.first + 1} and {pair.second + 1}: held-out log-likelihood ratio "
            f"{pair.gain:.3f} ± {pair.standard_error:.3f} per particle"
            f"{', which is not significant' * (pair in unsupported)}."
        )
    junk = np.flatnonzero(compute_class_quality(state.estimates, sample) < thresholds.JUNK_QUALITY)
    # The density between only two classes may be a third state, so those are split once more.
    continua = (labels for labels in tests.find_continua(pairs) if len(labels) > 2)
    tree = state.tree
    rejected = [*tree.rejected_splits, *(tree.paths[label] for label in chain(junk, *continua))]
    state = merge_pairs(replace(state, tree=replace(tree, rejected_splits=rejected)), unsupported)
    if unsupported and state.model.class_count > 1:
        return _merge_unsupported_pairs(*inputs, state, particle_indices)
    return state


def _has_no_likelihood_gain(state: EMState) -> bool:
    """Return whether the latest splits left the log-likelihood essentially unchanged.

    The two classes of a 2D split drift out of a common frame, so the merge test, which averages
    their maps, would understate the likelihood of a single class.
    """
    groups = state.model.priors.class_group
    before = state.history[state.tree.last_split_iteration - 2]
    after = state.history[-1]
    split_fraction = np.sum(np.array(after.class_fractions)[np.bincount(groups)[groups] > 1])
    gain = after.log_likelihood - before.log_likelihood
    return bool(gain < thresholds.MIN_2D_SPLIT_GAIN * split_fraction)


def _find_pose_biased_pairs(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    pairs: list[MergeTestResult],
) -> list[MergeTestResult]:
    """Return the sibling `pairs` whose small gain at fixed poses vanishes after realignment."""
    labels = state.estimates.labels[particle_indices]
    members_by_pair = {}
    for pair in pairs:
        is_small = pair.gain < thresholds.MAX_POSE_BIAS_GAIN
        if is_small and state.tree.are_siblings(pair.first, pair.second):
            members = particle_indices[np.isin(labels, (pair.first, pair.second))]
            converged_count = state.estimates.pose_converged[members].sum()
            if converged_count < thresholds.MIN_CONVERGED_POSE_FRACTION * len(members):
                members_by_pair[pair] = members
    if not members_by_pair or config.fixed_poses:
        return []
    all_members = np.unique(np.concatenate(list(members_by_pair.values())))
    merged = merge_pairs(state, list(members_by_pair))
    gains = compute_realigned_gains(particles, config, executor, state, merged, all_members)
    retested = (
        MergeTestResult.from_gains(pair.first, pair.second, gains[members])
        for pair, members in members_by_pair.items()
    )
    return [pair for pair in retested if not pair.is_significant]
