"""The EM driver: iteration, checkpoints, progress and stopping for every iterative method."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Callable, NamedTuple, Protocol, TypeVar

import numpy as np

from ..backend.executor import Executor
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..imaging.backprojection import FourierAccumulator
from .config import EMConfig, RandomStreamId
from .state import EMState, IterationRecord, Model, ParticleEstimates

Stored = TypeVar("Stored")


class Checkpoint(Protocol[Stored]):
    """Persistent storage of one value. All ranks call both methods."""

    def load_state(self) -> Stored | None: ...

    def save_state(self, value: Stored) -> None: ...


class Forecast(NamedTuple):
    """The expected work of a run, in any unit that stays the same during it."""

    particle_cost: float  # of each particle in the next pass
    remaining_cost: float  # including the final pass


class ProgressListener:
    """Receives the progress of a run. This base class ignores it."""

    def on_start(self, forecast: Forecast) -> None:
        """Receive the forecast before the first iteration."""

    def on_batch(self, particle_count: int) -> None:
        """Receive the size of a batch that this rank has evaluated."""

    def on_iteration(self, state: EMState, forecast: Forecast) -> None:
        """Receive the state after an iteration, and the new forecast."""


NO_PROGRESS = ProgressListener()


class MStepResult(NamedTuple):
    model: Model
    origins: Array  # (N, dimensions) in pixels; they follow maps that were recentred
    running_sums: FourierAccumulator | None = None


@dataclass(frozen=True)
class Method(ABC):
    """The steps of one iterative method. No step modifies its arguments.

    The number of the current iteration, which keys its random draws, is one more than the length
    of `state.history`.
    """

    particles: ParticleSource
    config: EMConfig
    executor: Executor

    def select_particles(self, state: EMState, iteration: int) -> Array:
        """Return the sorted indices of the particles that this iteration evaluates."""
        return select_subset(self.config, len(self.particles), state.subset_size)

    def prepare_iteration(self, state: EMState, particle_indices: Array, iteration: int) -> EMState:
        """Return the state for the E-step, for example with classes split or merged."""
        return state

    @abstractmethod
    def run_e_step(
        self, state: EMState, particle_indices: Array, iteration: int, progress: ProgressListener
    ) -> tuple[ParticleEstimates, Any]:
        """Return the updated estimates, and sufficient statistics that have a `log_likelihood`."""

    @abstractmethod
    def run_m_step(
        self, state: EMState, statistics: Any, particle_indices: Array, iteration: int
    ) -> MStepResult:
        """Return the parameters that maximise the expected log-likelihood."""

    def update_schedule(self, previous_model: Model, state: EMState) -> EMState:
        """Return the state with the next subset size and temperature, and the convergence flag."""
        return state

    def run_final_pass(self, state: EMState, progress: ProgressListener = NO_PROGRESS) -> EMState:
        """Return the state with every particle's estimates under the final model."""
        return state

    def forecast_work(self, state: EMState, max_iterations: int) -> Forecast:
        """Return the expected work after `state`; by default, in particle evaluations."""
        iteration_count = 0 if state.converged else max(max_iterations - len(state.history), 0)
        return Forecast(1, state.subset_size * (iteration_count + 1))


def select_subset(config: EMConfig, particle_count: int, subset_size: int) -> Array:
    """Return sorted random particle indices. A larger subset contains every smaller one."""
    order = config.create_rng(0, RandomStreamId.SUBSET).permutation(particle_count)
    return np.sort(order[:subset_size])


def run_em(
    method: Method,
    create_initial_state: Callable[[], EMState],
    max_iterations: int = sys.maxsize,
    should_stop: Callable[[EMState], bool] = lambda state: state.converged,
    checkpoint: Checkpoint[EMState] | None = None,
    progress: ProgressListener = NO_PROGRESS,
) -> EMState:
    """Iterate `method` until `should_stop` or `max_iterations`, and return the last state.

    The run resumes from `checkpoint` if that holds a state, in which case `create_initial_state`
    is not called, and it saves the state after each iteration.
    """
    state = (checkpoint.load_state() if checkpoint else None) or create_initial_state()
    progress.on_start(method.forecast_work(state, max_iterations))
    while not should_stop(state) and len(state.history) < max_iterations:
        state = _run_iteration(method, state, progress)
        if checkpoint:
            checkpoint.save_state(state)
        progress.on_iteration(state, method.forecast_work(state, max_iterations))
    return state


def _run_iteration(method: Method, state: EMState, progress: ProgressListener) -> EMState:
    iteration = len(state.history) + 1
    particle_indices = method.select_particles(state, iteration)
    state = method.prepare_iteration(state, particle_indices, iteration)
    estimates, statistics = method.run_e_step(state, particle_indices, iteration, progress)
    evaluated = estimates[particle_indices]
    increase = np.maximum(evaluated.posteriors - state.estimates.posteriors[particle_indices], 0)
    record = IterationRecord(
        particle_count=len(particle_indices),
        alignment_max_shell=state.model.alignment_max_shell,
        inverse_temperature=state.inverse_temperature,
        log_likelihood=statistics.log_likelihood / len(particle_indices),
        posterior_change=float(increase.sum(axis=1).mean()),
        converged_pose_fraction=float(evaluated.pose_converged.mean()),
        mean_max_posterior=float(evaluated.posteriors_with_outliers.max(axis=1).mean()),
        class_fractions=evaluated.posteriors.mean(axis=0, dtype=float).tolist(),
    )
    state = replace(state, estimates=estimates)
    result = method.executor.run_replicated(
        method.run_m_step, state, statistics, particle_indices, iteration
    )
    updated = replace(
        state,
        model=result.model,
        estimates=replace(estimates, poses=replace(estimates.poses, origins=result.origins)),
        history=[*state.history, record],
        running_sums=result.running_sums,
    )
    return method.update_schedule(state.model, updated)
