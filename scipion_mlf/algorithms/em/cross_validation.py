"""The default method: EM in which each particle is scored against maps of the other folds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..backend.kernels import Array
from ..data.particles import ParticleSource
from . import config as thresholds
from . import schedule
from .config import EMConfig
from .driver import NO_PROGRESS, Forecast, Method, MStepResult, ProgressListener
from .e_step import SufficientStatistics, evaluate_particles, run_e_step
from .forecast import forecast_run
from .m_step import refit_class_fractions, run_m_step
from .realignment import realign_outliers
from .search.strategies import CoarseToFineSearch, choose_search
from .selection import split_merge
from .selection.class_edits import remove_empty_classes
from .selection.class_tree import ClassTree
from .selection.state_search import revise_states
from .state import EMState, Model, ParticleEstimates


def create_initial_state(
    particles: ParticleSource, config: EMConfig, model: Model, inverse_temperature: float = 1
) -> EMState:
    """Return the state before iteration 1. An `inverse_temperature` above 1 decays by itself."""
    return EMState(
        model,
        ParticleEstimates.from_particles(particles, model.class_count, config.fixed_poses),
        schedule.get_pilot_subset_size(config, len(particles), model.class_count),
        inverse_temperature,
        ClassTree.from_class_count(model.class_count),
    )


@dataclass(frozen=True)
class CrossValidatedEM(Method):
    """EM with four folds, a coarse-to-fine search, growing subsets and split-merge steps.

    Attributes
    ----------
    class_pseudocounts
        Dirichlet prior on the class fractions of the final pass, in particles; scalar or (K,).
    """

    class_pseudocounts: Array | float = 1.0

    def prepare_iteration(self, state: EMState, particle_indices: Array, iteration: int) -> EMState:
        """Split or merge classes if that is due, and enable the outlier model when it is safe."""
        config = self.config
        inputs = self.particles, config, self.executor
        if schedule.is_realignment_due(state):
            state = replace(state, estimates=realign_outliers(*inputs, state, particle_indices))
        if config.selects_class_count or schedule.is_search_pending(config, state):
            if state.tree.splitting_enabled and schedule.is_split_evaluation_due(config, state):
                revise = revise_states if config.searches_subspace else split_merge.evaluate_splits
                state = revise(*inputs, state, particle_indices, iteration)
        elif (
            iteration in thresholds.RESEEDING_ITERATIONS
            and state.model.class_count == config.class_count
        ):
            state = remove_empty_classes(state, particle_indices)
            state = self._fill_class_count(state, particle_indices, iteration)
        elif schedule.is_duplicate_test_due(config, state, iteration):
            state = split_merge.remove_duplicate_class(*inputs, state, particle_indices, iteration)
        elif schedule.has_consensus_converged(config, state):
            state = self._fill_class_count(state, particle_indices, iteration)
        return schedule.enable_outlier_model(config, state)

    def _fill_class_count(self, state: EMState, particle_indices: Array, iteration: int) -> EMState:
        """Add classes up to `config.class_count`, if that count is fixed."""
        config = self.config
        if config.selects_class_count or state.model.class_count == config.class_count:
            return state
        fill = revise_states if config.searches_subspace else split_merge.split_to_class_count
        return fill(self.particles, config, self.executor, state, particle_indices, iteration)

    def run_e_step(
        self, state: EMState, particle_indices: Array, iteration: int, progress: ProgressListener
    ) -> tuple[ParticleEstimates, SufficientStatistics]:
        config = self.config
        is_realigned = schedule.select_realigned_particles(config, state, iteration)
        is_annealed = state.inverse_temperature > 1
        draw_count = thresholds.ANNEALED_DRAW_COUNT if is_annealed else thresholds.DRAW_COUNT
        search = CoarseToFineSearch.from_iteration(iteration, draw_count)
        search = replace(search, prunes_classes=schedule.can_prune_classes(config, state))
        return run_e_step(
            self.particles,
            schedule.scale_global_search(config, state),
            self.executor,
            state.model,
            choose_search(config, search),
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
        inputs = self.particles, self.config, self.executor
        return run_m_step(*inputs, state.model, statistics, state.estimates, particle_indices)

    def update_schedule(self, previous_model: Model, state: EMState) -> EMState:
        config = self.config
        max_shell = min(
            state.model.alignment_max_shell, schedule.get_max_alignment_shell(config, state)
        )
        model = replace(
            state.model, alignment_max_shell=max(max_shell, previous_model.alignment_max_shell)
        )
        state = schedule.advance_annealing(replace(state, model=model))
        if state.subset_size < (
            size := schedule.get_initial_subset_size(config, len(self.particles))
        ):
            return (
                replace(state, subset_size=size)
                if schedule.has_pilot_ended(config, state)
                else state
            )
        if config.selects_class_count:
            needs_splits = state.tree.splitting_enabled
        else:
            needs_splits = state.model.class_count < config.class_count
            needs_splits |= schedule.is_search_pending(config, state)
        if needs_splits:
            return state
        is_complete = state.subset_size == len(self.particles)
        # The next search refits all classes, so they need not converge on a searched subset.
        is_searched = config.searches_subspace and not state.tree.splitting_enabled
        must_converge = is_complete or not is_searched
        if must_converge and (
            not schedule.is_stationary(config, state)
            or schedule.is_reseeding_pending(config, state)
        ):
            return state
        if is_complete:
            return replace(state, converged=True)
        # A larger subset may support splits that the smaller one rejected.
        tree = state.tree
        if tree.last_split_iteration or config.selects_class_count:
            tree = ClassTree(tree.paths, last_split_iteration=len(state.history))
        subset_size = schedule.get_next_subset_size(state.subset_size, len(self.particles))
        return replace(state, tree=tree, subset_size=subset_size)

    def run_final_pass(self, state: EMState, progress: ProgressListener = NO_PROGRESS) -> EMState:
        """Evaluate all particles with a wider search, and refit the class fractions to them."""
        config = self.config
        inputs = self.particles, config, self.executor
        iteration = len(state.history) + 1
        subset = self.select_particles(state, iteration)
        state = self._fill_class_count(state, subset, iteration)
        prunes_classes = schedule.can_prune_classes(config, state, is_final=True)
        search = CoarseToFineSearch(iteration, thresholds.FINAL_DRAW_COUNT, True, prunes_classes)
        is_reliable = schedule.is_pose_convergence_reliable(config, state)
        evaluate_poses = partial(
            evaluate_particles,
            self.particles,
            schedule.scale_global_search(config, state),
            self.executor,
            state.model,
            choose_search(config, search),
            random_key=iteration,
        )
        all_indices = np.arange(len(self.particles))
        evaluated, _ = evaluate_poses(
            state.estimates.reset_convergence(not is_reliable), all_indices, progress=progress
        )
        estimates = evaluated
        for factor in 1, thresholds.FINE_SEARCH_FACTOR:
            state = replace(state, estimates=estimates)
            estimates = realign_outliers(*inputs, state, all_indices, factor)
        realigned = np.flatnonzero(estimates.inlier_log_ratio != evaluated.inlier_log_ratio)
        if len(realigned) and state.model.alignment_max_shell > schedule.get_coarse_max_shell(
            config
        ):
            estimates, _ = evaluate_poses(estimates, realigned)
        posteriors = refit_class_fractions(
            estimates.posteriors, state.model.priors.class_fractions, self.class_pseudocounts
        )
        return replace(state, estimates=replace(estimates, posteriors=posteriors))

    def forecast_work(self, state: EMState, max_iterations: int) -> Forecast:
        return forecast_run(self.particles, self.config, state, max_iterations)
