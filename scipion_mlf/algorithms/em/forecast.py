"""A cost model of the schedule of cross-validated EM, for the time that a run has left.

Costs are CPU seconds on a 2 GHz Xeon. A run converts them with its own measured rate.
"""

from __future__ import annotations

from typing import Iterator, NamedTuple

import numpy as np

from ..data.particles import ParticleSource
from . import config as thresholds
from . import schedule
from .config import EMConfig
from .driver import Forecast
from .e_step import get_reconstruction_max_shell
from .state import EMState

TYPICAL_CLASS_COUNTS = {2: 40, 3: 3}  # that automatic selection finds, by dimensions
_TYPICAL_2D_ITERATIONS = 30  # on the first subset
_SEARCH_COSTS = {2: 1e-5, 3: 7e-4}  # per global search of a particle in one class group
_STAGE_COST = 5e-4  # per global search, for the optimisation of its candidates
_COEFFICIENT_COST = 4e-7  # per particle and aligned coefficient
_VOXEL_COST = 2.5e-6  # per class and iteration
_PIXEL_COST = 8e-8  # per particle, to read it and to reconstruct the output maps
_OUTPUT_VOXEL_COST = 3e-6  # per class, to reconstruct its output map
_OUTPUT_PASSES = 1.7  # the final pass and the tests of the classes, in iterations
_STATE_SEARCH_COST = 4e-3  # per particle
_SEARCH_INTERVAL = 2  # iterations on a subset before its state search
_MIN_SEARCHED_FRACTION = 0.15


class Iteration(NamedTuple):
    """What determines the cost of an iteration."""

    particle_count: int
    max_shell: int
    class_count: int
    searched_fraction: float  # of the particles, which get a global search
    has_state_search: bool = False


def estimate_iteration_cost(config: EMConfig, box_size: int, iteration: Iteration) -> float:
    particle_count, max_shell, class_count, searched_fraction, has_state_search = iteration
    dimensions = config.pose_space.dimensions
    group_count = 1 if config.pose_space.shares_consensus_map else class_count
    search = 0 if config.fixed_poses else _STAGE_COST + _SEARCH_COSTS[dimensions] * group_count
    if dimensions == 3:  # the grid and the stages both get finer with the maps
        cycles = max_shell * config.mask.diameter_box_fraction
        search *= np.clip(
            cycles / (thresholds.ALIGNMENT_TO_SEARCH_RATIO * config.pose_space.search_cycles), 1, 2
        )
    # Doubtful particles are also refined at several poses.
    scoring = _COEFFICIENT_COST * np.pi / 2 * max_shell**2 * (1 + searched_fraction)
    voxel_count = (2 * get_reconstruction_max_shell(max_shell, box_size)) ** dimensions
    return (
        particle_count
        * (searched_fraction * search + scoring + has_state_search * _STATE_SEARCH_COST)
        + class_count * voxel_count * _VOXEL_COST
    )


def estimate_output_cost(config: EMConfig, box_size: int, last: Iteration) -> float:
    """Return the cost of the final pass and of all that follows it."""
    return (
        _OUTPUT_PASSES
        * estimate_iteration_cost(config, box_size, last._replace(has_state_search=False))
        + _OUTPUT_VOXEL_COST * last.class_count * box_size**config.pose_space.dimensions
        + _PIXEL_COST * last.particle_count * box_size**2
    )


def forecast_run(
    particles: ParticleSource, config: EMConfig, state: EMState, max_iterations: int
) -> Forecast:
    """Return the forecast after `state`. A rising resolution is assumed to reach its limit."""
    history, model = state.history, state.model
    searched_fraction = 1 - history[-1].converged_pose_fraction if history else 1
    if history and state.subset_size > history[-1].particle_count:
        searched_fraction = max(
            searched_fraction, 1 - history[-1].particle_count / state.subset_size
        )
    has_all_classes = model.class_count == config.class_count and not config.selects_class_count
    is_search_pending = (
        schedule.is_search_pending(config, state)
        if has_all_classes
        else state.tree.splitting_enabled
    )
    current = Iteration(
        state.subset_size,
        model.alignment_max_shell,
        model.class_count,
        max(searched_fraction, _MIN_SEARCHED_FRACTION),
        is_search_pending,
    )
    recent_shell = history[-2:][0].alignment_max_shell if history else 0
    is_held = current.max_shell == schedule.get_coarse_max_shell(config)
    is_rising = (
        current.max_shell > recent_shell + 1 or state.subset_size < len(particles) or is_held
    )
    final_shell = config.max_allowed_shell if is_rising else current.max_shell
    since_split = history[max(state.tree.last_split_iteration - 1, 0) :]
    completed_count = sum(record.particle_count == state.subset_size for record in since_split)
    if config.searches_subspace and is_search_pending:
        is_due = schedule.is_split_evaluation_due(config, state)
        completed_count = _SEARCH_INTERVAL if is_due else min(completed_count, _SEARCH_INTERVAL - 1)
    iterations = (
        []
        if state.converged
        else list(
            predict_iterations(config, len(particles), current, final_shell, completed_count)
        )[: max(max_iterations - len(history), 0)]
    )
    costs = [estimate_iteration_cost(config, particles.box_size, item) for item in iterations]
    last = (iterations or [current])[-1]._replace(particle_count=len(particles))
    output_cost = estimate_output_cost(config, particles.box_size, last)
    particle_cost = (
        costs[0] / iterations[0].particle_count if costs else output_cost / len(particles)
    )
    return Forecast(particle_cost, sum(costs) + output_cost)


def predict_iterations(
    config: EMConfig,
    particle_count: int,
    current: Iteration,
    final_shell: int,
    completed_count: int = 0,
) -> Iterator[Iteration]:
    """Yield the likely iterations from `current`, whose subset has had `completed_count` so far.

    `current.has_state_search` tells whether the search of that subset is still to come.
    """
    initial_size = schedule.get_initial_subset_size(config, particle_count)
    coarse_shell = min(schedule.get_coarse_max_shell(config), final_shell)
    class_count = config.class_count
    if config.selects_class_count:
        class_count = max(TYPICAL_CLASS_COUNTS[config.pose_space.dimensions], current.class_count)
    searches_states = config.searches_subspace and config.class_count > 1
    is_search_pending = searches_states and current.has_state_search
    current = current._replace(has_state_search=False)
    while True:
        size = current.particle_count
        min_count, max_shell = thresholds.MIN_ITERATIONS, final_shell
        if size < initial_size:
            min_count, max_shell = 2, int(thresholds.PILOT_RESOLUTION_FRACTION * coarse_shell)
        elif is_search_pending:
            min_count = _SEARCH_INTERVAL
            max_shell = coarse_shell if completed_count < min_count else 0
        elif not config.searches_subspace and size == initial_size:
            min_count, current = _TYPICAL_2D_ITERATIONS, current._replace(class_count=class_count)
        # A stage that has outlasted its typical length tends to go on for a further quarter.
        count = max(min_count - completed_count, completed_count // 4, 1 - is_search_pending)
        while count > 0 or current.max_shell < max_shell:
            yield current
            count -= 1
            if current.max_shell < max_shell == final_shell:
                count = max(count, 2)
            current = _advance_iteration(config, current, max_shell)
        completed_count = 0
        if size < initial_size:
            next_size = initial_size
        else:
            next_size = schedule.get_next_subset_size(size, particle_count)
            if is_search_pending:
                current = current._replace(class_count=class_count)
                yield current._replace(has_state_search=True)
                completed_count = int(size == particle_count)
            elif size == particle_count:
                return
            is_search_pending = searches_states and size < particle_count
        new_fraction = 1 - size / next_size
        searched_fraction = max(current.searched_fraction, new_fraction)
        current = current._replace(particle_count=next_size, searched_fraction=searched_fraction)


def _advance_iteration(config: EMConfig, iteration: Iteration, shell_limit: int) -> Iteration:
    """Return the next iteration: sharper, and with fewer searches once 3D poses can converge."""
    max_shell, fraction = iteration.max_shell, iteration.searched_fraction
    cycles = max_shell * config.mask.diameter_box_fraction
    if config.searches_subspace and cycles > config.pose_space.search_cycles:
        fraction = max(fraction / 2, _MIN_SEARCHED_FRACTION)
    max_shell = max(min(max_shell + max(max_shell // 4, 3), shell_limit), max_shell)
    return iteration._replace(max_shell=max_shell, searched_fraction=fraction)
