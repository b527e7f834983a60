"""Gold-standard refinement as a method of the EM driver (Scheres and Chen 2012)."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...backend.kernels import Array
from ...em import config as thresholds
from ...em import schedule
from ...em.driver import NO_PROGRESS, Forecast, Method, MStepResult, ProgressListener
from ...em.e_step import SufficientStatistics, evaluate_particles, run_e_step
from ...em.forecast import Iteration, estimate_iteration_cost, estimate_output_cost
from ...em.m_step import run_m_step
from ...em.realignment import realign_outliers
from ...em.search.strategies import CoarseToFineSearch
from ...em.state import EMState, IterationRecord, Model, ParticleEstimates
from .half_maps import HalfSetMapUpdate

JOIN_RESOLUTION = 40  # Å; RELION's default, below which the halves cannot drift apart
_INITIAL_SUBSET_SIZE = 2000  # particles; enough while the resolution rises quickly
_MIN_FULL_ITERATIONS = 3  # on all particles; new ones need two steps to reach their optimum
_UNCERTAIN_POSE_ITERATIONS = 4  # without progress; apoferritin idles for up to three
_GAIN_TOLERANCE = 0.005  # relative, per iteration; it changes the resolution by far less
_SHELL_TOLERANCE = 0.03  # relative; the last significant shell fluctuates by this much


@dataclass(frozen=True)
class GoldStandardEM(Method):
    """EM for one class, whose half sets are aligned against independent maps.

    Attributes
    ----------
    is_adaptive
        Whether the regularisation adapts to the local signal.
    """

    is_adaptive: bool = True

    @property
    def _join_shell(self) -> int:
        return int(self.particles.box_size_angstrom / JOIN_RESOLUTION)

    @property
    def initial_subset_size(self) -> int:
        count = len(self.particles)
        return _INITIAL_SUBSET_SIZE if count > 2 * _INITIAL_SUBSET_SIZE else count

    def get_shared_shell(self, state: EMState) -> int:
        """Return the highest shell in which the halves were aligned against common data."""
        joined_shell = min(self._join_shell, state.model.alignment_max_shell)
        return max(state.history[0].alignment_max_shell, joined_shell)

    def prepare_iteration(self, state: EMState, particle_indices: Array, iteration: int) -> EMState:
        return schedule.enable_outlier_model(self.config, state)

    def run_e_step(
        self, state: EMState, particle_indices: Array, iteration: int, progress: ProgressListener
    ) -> tuple[ParticleEstimates, SufficientStatistics]:
        is_realigned = schedule.select_realigned_particles(self.config, state, iteration)
        return run_e_step(
            self.particles,
            schedule.scale_global_search(self.config, state),
            self.executor,
            state.model,
            CoarseToFineSearch.from_iteration(iteration, thresholds.DRAW_COUNT),
            state.estimates.reset_convergence(is_realigned),
            particle_indices,
            iteration,
            state.inverse_temperature,
            progress,
        )

    def run_m_step(
        self,
        state: EMState,
        statistics: SufficientStatistics,
        particle_indices: Array,
        iteration: int,
    ) -> MStepResult:
        inputs = self.particles, self.config, self.executor, state.model, statistics
        update_maps = HalfSetMapUpdate(self._join_shell, self.is_adaptive)
        return run_m_step(*inputs, state.estimates, particle_indices, update_maps)

    def update_schedule(self, previous_model: Model, state: EMState) -> EMState:
        """Enlarge the subset when the resolution stalls, and stop when the likelihood does too."""
        state = schedule.advance_annealing(state)
        records = [
            record
            for record in state.history
            if (record.particle_count, record.inverse_temperature) == (state.subset_size, 1)
        ]
        if len(records) < 2 or _has_risen(records[-1].alignment_max_shell, state.model):
            return state
        if state.subset_size < len(self.particles):
            size = schedule.get_next_subset_size(state.subset_size, len(self.particles))
            return replace(state, subset_size=size)
        return replace(state, converged=_is_stationary(records, state.model))

    def run_final_pass(self, state: EMState, progress: ProgressListener = NO_PROGRESS) -> EMState:
        """Search harder for the outliers, and align all particles against the final maps."""
        particles, config, executor = self.particles, self.config, self.executor
        iteration, indices = len(state.history) + 1, np.arange(len(particles))
        estimates = realign_outliers(
            particles, config, executor, state, indices, thresholds.FINE_SEARCH_FACTOR
        )
        estimates, _ = evaluate_particles(
            particles,
            schedule.scale_global_search(config, state),
            executor,
            state.model,
            CoarseToFineSearch(iteration, thresholds.FINAL_DRAW_COUNT, True),
            estimates,
            indices,
            iteration,
            progress,
        )
        return replace(state, estimates=estimates)

    def forecast_work(self, state: EMState, max_iterations: int) -> Forecast:
        """Assume that a rising resolution reaches its bound, in steps of a fifth."""
        config, history = self.config, state.history
        count, shell = len(self.particles), state.model.alignment_max_shell
        searched_fraction = 1 - history[-1].converged_pose_fraction if history else 1
        iterations = [Iteration(state.subset_size, shell, 1, searched_fraction)]
        is_subset = state.subset_size < count
        if is_subset or not history or _has_risen(history[-1].alignment_max_shell, state.model):
            while shell < config.max_allowed_shell:
                shell = min(shell + max(shell // 5, 3), config.max_allowed_shell)
                iterations.append(Iteration(state.subset_size, shell, 1, searched_fraction))
        last = Iteration(count, shell, 1, searched_fraction)
        iterations += [last] * (_MIN_FULL_ITERATIONS if is_subset else 1)
        remaining_count = 0 if state.converged else max(max_iterations - len(history), 0)
        box_size = self.particles.box_size
        costs = [estimate_iteration_cost(config, box_size, item) for item in iterations]
        output_cost = estimate_output_cost(config, box_size, last)
        particle_cost = costs[0] / state.subset_size if remaining_count else output_cost / count
        return Forecast(particle_cost, sum(costs[:remaining_count]) + output_cost)


def _is_stationary(records: list[IterationRecord], model: Model) -> bool:
    """Return whether neither the limit nor the likelihood has risen over the last `records`.

    While most poses are uncertain, EM can idle for several iterations before it finds the detail
    that fixes them, so it is given longer.
    """
    last = records[-1]
    min_fraction = thresholds.MIN_CONVERGED_POSE_FRACTION * sum(last.class_fractions)
    span = 1 if last.converged_pose_fraction >= min_fraction else _UNCERTAIN_POSE_ITERATIONS
    if len(records) < max(span + 1, _MIN_FULL_ITERATIONS):
        return False
    first = records[-1 - span]
    gain = (last.log_likelihood - first.log_likelihood) / max(last.log_likelihood, 10)
    return gain < _GAIN_TOLERANCE * span and not _has_risen(first.alignment_max_shell, model)


def _has_risen(previous_shell: int, model: Model) -> bool:
    return model.alignment_max_shell > previous_shell * (1 + _SHELL_TOLERANCE)
