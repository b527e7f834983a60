"""Determination of the helical symmetry from an approximate twist and rise."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...em.config import EMConfig
from ...em.cross_validation import CrossValidatedEM
from ...em.driver import run_em, select_subset
from ...em.state import EMState, Model
from .constraint import HelicalConstraint
from .symmetry_search import HelicalSymmetrySearch

log = logging.getLogger(__name__)

_SUBSET_SIZE = 600  # segments
_AXIS_ITERATION_COUNT = 2  # to find each segment's axis
_TRIAL_ITERATION_COUNT = 8  # per candidate symmetry
_MAX_CANDIDATE_COUNT = 3
_INVERSE_TEMPERATURE = 3  # without annealing, layer lines emerge slowly from a smooth tube


class _FixedSubsetEM(CrossValidatedEM):
    def update_schedule(self, previous_model: Model, state: EMState) -> EMState:
        updated = super().update_schedule(previous_model, state)
        return replace(updated, subset_size=state.subset_size)


def initialize_helical_symmetry(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    approximate: Array,
) -> EMState:
    """Return `state` with the best symmetry near the `approximate` (twist, rise).

    Layer lines may have several indexings, so the candidates are compared by held-out likelihood.
    """
    constraint = config.map_constraint
    assert isinstance(constraint, HelicalConstraint)
    class_count = state.model.class_count
    trial_config = replace(config, class_count=class_count, selects_class_count=False)
    method = _FixedSubsetEM(particles, trial_config, executor)
    search_shell = round(config.pose_space.search_cycles / config.mask.diameter_box_fraction)
    max_shell = max(state.model.alignment_max_shell, min(search_shell, config.max_allowed_shell))
    model = replace(state.model, alignment_max_shell=max_shell)
    subset = select_subset(config, len(particles), _SUBSET_SIZE)

    def run_trial(initial: EMState, parameters: Array, iteration_count: int) -> EMState:
        initial = replace(
            initial,
            model=model.replace_priors(constraint_parameters=np.tile(parameters, (class_count, 1))),
            history=[],
            inverse_temperature=_INVERSE_TEMPERATURE,
            subset_size=len(subset),
        )
        return run_em(method, lambda: initial, iteration_count, should_stop=lambda state: False)

    aligned = run_trial(state, approximate, _AXIS_ITERATION_COUNT)
    search = HelicalSymmetrySearch(constraint.width, constraint.search_range, approximate, config)
    power = search.measure_excess_power(particles, executor, aligned.estimates.poses, subset)
    candidates = executor.run_replicated(search.find_candidates, power, _MAX_CANDIDATE_COUNT)
    if len(candidates) < 2:
        best = run_trial(aligned, candidates[0] if candidates else approximate, 0)
    else:
        trials = [run_trial(aligned, candidate, _TRIAL_ITERATION_COUNT) for candidate in candidates]
        for trial in trials:
            assert trial.model.priors.constraint_parameters is not None
            twist, rise = trial.model.priors.constraint_parameters[0]
            log.info(
                f"Twist {twist:.2f}°, rise {rise * particles.box_size_angstrom:.3f} Å: "
                "log-likelihood "
                f"{trial.history[-1].log_likelihood:.2f}."
            )
        best = max(trials, key=lambda trial: trial.history[-1].log_likelihood)
    return replace(
        state,
        model=best.model,
        estimates=best.estimates,
        inverse_temperature=best.inverse_temperature,
    )
