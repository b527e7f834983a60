"""The schedule of cross-validated EM: subset sizes, when to change classes, and convergence."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..backend.kernels import Array
from . import config as thresholds
from .config import EMConfig, RandomStreamId
from .pose_space import PoseSpace3D
from .state import EMState, IterationRecord


def get_initial_subset_size(config: EMConfig, particle_count: int) -> int:
    class_count = 0 if config.selects_class_count else config.class_count
    size = max(thresholds.INITIAL_SUBSET_SIZE, thresholds.MIN_SUBSET_SIZE_PER_CLASS * class_count)
    return _round_up_subset_size(size, particle_count)


def get_pilot_subset_size(config: EMConfig, particle_count: int, class_count: int) -> int:
    """Return the size of the first iterations, which is smaller if they only align one 3D map."""
    size = get_initial_subset_size(config, particle_count)
    is_consensus = config.searches_subspace and class_count == 1 and not config.fixed_poses
    is_reduced = (
        is_consensus and config.relaxed_symmetry is None and size > 2 * thresholds.PILOT_SUBSET_SIZE
    )
    return thresholds.PILOT_SUBSET_SIZE if is_reduced else size


def has_pilot_ended(config: EMConfig, state: EMState) -> bool:
    """Return whether the resolution has stalled, or has reached that of the state search."""
    max_shell = state.model.alignment_max_shell
    has_stalled = max_shell <= state.history[-1].alignment_max_shell + 1 and len(state.history) > 1
    return has_stalled or max_shell >= thresholds.PILOT_RESOLUTION_FRACTION * get_coarse_max_shell(
        config
    )


def get_coarse_max_shell(config: EMConfig) -> int:
    """Return the alignment limit that applies until the states are known."""
    cycles = thresholds.COARSE_CYCLES * (2 if config.focus_mask else 1)
    return min(int(cycles / config.mask.diameter_box_fraction), config.max_allowed_shell)


def get_max_alignment_shell(config: EMConfig, state: EMState) -> int:
    """Return the current bound on the alignment limit."""
    if config.selects_class_count:
        is_searching = state.tree.splitting_enabled
    else:
        is_searching = state.model.class_count < config.class_count
    is_subset = state.subset_size < len(state.model.scale)
    is_coarse = config.searches_subspace and config.class_count > 1 and (is_searching or is_subset)
    return get_coarse_max_shell(config) if is_coarse else config.max_allowed_shell


def scale_global_search(config: EMConfig, state: EMState, min_factor: float = 1) -> EMConfig:
    """Return `config` with a finer global search of images, as far as the 3D maps are sharp."""
    pose_space = config.pose_space
    if not isinstance(pose_space, PoseSpace3D) or config.search_class:
        return config
    cycles = state.model.alignment_max_shell * config.mask.diameter_box_fraction
    factor = cycles / (thresholds.ALIGNMENT_TO_SEARCH_RATIO * pose_space.search_cycles)
    factor = max(min(factor, thresholds.MAX_SEARCH_FACTOR), min_factor)
    return replace(config, pose_space=replace(pose_space, search_resolution_factor=factor))


def select_realigned_particles(config: EMConfig, state: EMState, iteration: int) -> Array:
    """Return (N,): whether a particle gets a global search even if its pose has converged."""
    log_ratios = state.estimates.inlier_log_ratio
    if not is_pose_convergence_reliable(config, state):
        return np.ones(len(log_ratios), bool)
    fractions: Array | float = thresholds.REALIGNED_FRACTION
    if config.pose_space.shares_consensus_map and state.estimates.pose_converged.any():
        typical = np.median(log_ratios[state.estimates.pose_converged])
        is_decisive = log_ratios > max(
            thresholds.DOUBTFUL_FIT_RATIO * typical, thresholds.DECISIVE_INLIER_LOG_RATIO
        )
        fractions = np.where(is_decisive, thresholds.DECISIVE_REALIGNED_FRACTION, fractions)
    variates = config.create_rng(iteration, RandomStreamId.REVISIT).random(len(log_ratios))
    return variates >= 1 - fractions


def can_prune_classes(config: EMConfig, state: EMState, is_final: bool = False) -> bool:
    """Return whether improbable classes may be skipped. With few, they must be stable."""
    if not config.searches_subspace or not state.history:
        return False
    is_stable = state.history[-1].posterior_change < thresholds.MAX_STABLE_POSTERIOR_CHANGE
    is_stable &= len(state.history[-1].class_fractions) == state.model.class_count
    return state.model.class_count >= thresholds.MIN_PRUNED_CLASS_COUNT or (
        is_stable and not is_final
    )


def get_next_subset_size(subset_size: int, particle_count: int) -> int:
    """Skip a subset that would hold more than a third of the particles."""
    next_size = thresholds.SUBSET_GROWTH_FACTOR * subset_size
    return next_size if 3 * next_size <= particle_count else particle_count


def is_realignment_due(state: EMState) -> bool:
    """Return whether outliers are many, and classes are new or changing or some just recovered."""
    records = state.history[-3:]
    if (
        len(records) < 3
        or state.model.priors.outlier_fraction < thresholds.MIN_REALIGNED_OUTLIER_FRACTION
    ):
        return False
    first, previous, last = records
    has_new_classes = len(last.class_fractions) > len(first.class_fractions)
    outliers, previous_outliers = (1 - sum(record.class_fractions) for record in (last, previous))
    is_recovering = outliers < (1 - thresholds.MIN_RECOVERY_RATE) * previous_outliers
    is_changing = last.posterior_change > thresholds.MAX_STABLE_POSTERIOR_CHANGE
    return state.model.class_count > 1 and (has_new_classes or is_changing or is_recovering)


def is_search_pending(config: EMConfig, state: EMState) -> bool:
    """Return whether classes that came from a search await another, on a larger subset."""
    tree = state.tree
    return config.searches_subspace and tree.splitting_enabled and tree.last_split_iteration > 0


def is_split_evaluation_due(config: EMConfig, state: EMState) -> bool:
    if not state.tree.last_split_iteration:
        return has_consensus_converged(config, state)
    records = state.history[state.tree.last_split_iteration - 1 :]
    unannealed_count = sum(record.inverse_temperature == 1 for record in records)
    if config.searches_subspace and records:
        max_shell = min(state.model.alignment_max_shell, get_coarse_max_shell(config))
        is_sharpening = max_shell > records[-1].alignment_max_shell + 1
        return unannealed_count >= thresholds.SEARCH_INTERVAL and not is_sharpening
    return unannealed_count >= thresholds.SPLIT_TRIAL_ITERATIONS[config.pose_space.dimensions]


def is_duplicate_test_due(config: EMConfig, state: EMState, iteration: int) -> bool:
    """With a fixed class count no split is evaluated, so test once after each round of splits."""
    test_iteration = state.tree.last_split_iteration + thresholds.SPLIT_TRIAL_ITERATIONS[3] - 1
    return (
        config.pose_space.is_frame_unconstrained
        and not config.selects_class_count
        and state.model.class_count > 1
        and iteration == test_iteration < thresholds.RESEEDING_ITERATIONS[-1]
    )


def is_reseeding_pending(config: EMConfig, state: EMState) -> bool:
    """Return whether a class is empty. Clean data could converge before it is reseeded."""
    estimates = state.estimates
    populated_count = len(np.unique(estimates.labels[estimates.is_assigned]))
    return (
        not config.selects_class_count
        and populated_count < config.class_count
        and len(state.history) < thresholds.RESEEDING_ITERATIONS[0]
    )


def enable_outlier_model(config: EMConfig, state: EMState) -> EMState:
    """Return `state` with the outlier model, once that can tell junk from particles."""
    if state.model.priors.outlier_fraction or not can_detect_outliers(config, state):
        return state
    model = state.model.replace_priors(outlier_fraction=thresholds.INITIAL_OUTLIER_FRACTION)
    return replace(state, model=model)


def advance_annealing(state: EMState) -> EMState:
    """Return `state` with the next iteration's exponent on the likelihood."""
    exponent = max(thresholds.ANNEALING_DECAY * state.inverse_temperature, 1)
    return replace(state, inverse_temperature=exponent)


def can_detect_outliers(config: EMConfig, state: EMState) -> bool:
    """Return false while rough maps or missing 2D views would make good particles outliers."""
    is_splitting = config.selects_class_count and state.tree.splitting_enabled
    has_all_views = config.pose_space.shares_consensus_map or not is_splitting
    return has_all_views and len(state.history) >= 2 and state.inverse_temperature == 1


def is_pose_convergence_reliable(config: EMConfig, state: EMState) -> bool:
    """Return false during annealing, and below the resolution of the global search."""
    cycles = state.model.alignment_max_shell * config.mask.diameter_box_fraction
    return cycles >= config.pose_space.search_cycles and state.inverse_temperature == 1


def has_consensus_converged(config: EMConfig, state: EMState) -> bool:
    """Return whether the poses are accurate enough that their errors will not look like states."""
    if len(state.history) < thresholds.MIN_ITERATIONS:
        return False
    previous, last = state.history[-2:]
    min_size = get_initial_subset_size(config, len(state.model.scale))
    relative_gain = (last.log_likelihood - previous.log_likelihood) / max(last.log_likelihood, 1)
    if previous.particle_count < min_size:
        return False
    is_aligned = config.searches_subspace and _is_aligned(last, get_coarse_max_shell(config))
    if is_aligned and relative_gain < thresholds.ALIGNED_CONSENSUS_GAIN_TOLERANCE:
        return True
    has_slowed = (
        relative_gain < thresholds.CONSENSUS_GAIN_TOLERANCE
        and state.model.alignment_max_shell <= last.alignment_max_shell + 1
    )
    return has_slowed or len(state.history) >= thresholds.MAX_CONSENSUS_ITERATIONS


def is_stationary(config: EMConfig, state: EMState) -> bool:
    """Return whether the changes on the current subset are down to the search's sampling noise."""
    last = state.history[-1]
    comparable = [
        record
        for record in state.history[max(state.tree.last_split_iteration - 1, 0) :]
        if (record.particle_count, record.inverse_temperature, len(record.class_fractions))
        == (last.particle_count, 1, len(last.class_fractions))
    ]
    # With certain poses at the last shell, further iterations could only move particles between
    # classes, and the final pass is one more. A rising change shows that a view is switching class.
    if len(comparable) > 2 and config.searches_subspace:
        previous = comparable[-2]
        max_change = thresholds.ALIGNED_CHANGE_TOLERANCE * min(1, 10 * min(last.class_fractions))
        max_gain = thresholds.ALIGNED_GAIN_TOLERANCE * abs(last.log_likelihood)
        is_stable = (
            last.posterior_change
            < min(max_change, max(previous.posterior_change, thresholds.POSTERIOR_CHANGE_TOLERANCE))
            and last.log_likelihood - previous.log_likelihood < max_gain
        )
        if is_stable and _is_aligned(previous, config.max_allowed_shell):
            return True
    if len(comparable) < thresholds.MIN_ITERATIONS:
        return False
    if state.model.alignment_max_shell > comparable[-2].alignment_max_shell:
        return False
    changes = np.array([record.posterior_change for record in comparable[1:]])
    is_stable = changes[-1] < thresholds.POSTERIOR_CHANGE_TOLERANCE or (
        len(changes) > 3
        and changes[-2:].mean() > thresholds.POSTERIOR_CHANGE_PLATEAU * changes[-4:-2].mean()
    )
    gain = last.log_likelihood - comparable[-3].log_likelihood
    tolerance = thresholds.CONVERGENCE_GAIN_TOLERANCE * max(last.log_likelihood, 10)
    return bool(is_stable and gain < tolerance)


def _is_aligned(record: IterationRecord, max_shell: int) -> bool:
    """Return whether nearly all poses have converged, with a limit of at least `max_shell`."""
    has_converged = record.converged_pose_fraction >= thresholds.MIN_CONVERGED_POSE_FRACTION
    return has_converged and record.alignment_max_shell >= max_shell


def _round_up_subset_size(subset_size: int, particle_count: int) -> int:
    """Use all particles if the subset would hold more than half of them."""
    return subset_size if 2 * subset_size <= particle_count else particle_count
