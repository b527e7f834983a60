"""The expected duration of a classification, before it starts."""

from __future__ import annotations

from ..em.config import EMConfig
from ..em.forecast import (
    Iteration,
    estimate_iteration_cost,
    estimate_output_cost,
    predict_iterations,
)
from ..em.schedule import get_pilot_subset_size

_RELATIVE_CORE_SPEED = 2  # of a current server core, to that of the cost model
_SPEEDUP_EXPONENT = 0.85  # on the core count
_INITIAL_SHELL = 6


def estimate_runtime_seconds(
    config: EMConfig, particle_count: int, box_size: int, core_count: int
) -> float:
    """Return the wall time of a classification that reaches the highest allowed resolution."""
    first = Iteration(get_pilot_subset_size(config, particle_count, 1), _INITIAL_SHELL, 1, 1, True)
    iterations = list(predict_iterations(config, particle_count, first, config.max_allowed_shell))
    cost = sum(estimate_iteration_cost(config, box_size, iteration) for iteration in iterations)
    cost += estimate_output_cost(config, box_size, iterations[-1])
    return float(cost / _RELATIVE_CORE_SPEED / core_count**_SPEEDUP_EXPONENT)
