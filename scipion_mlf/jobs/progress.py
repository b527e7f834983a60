"""A progress bar over the whole run, and a line of text for each iteration."""

from __future__ import annotations

import logging
import sys

from tqdm import tqdm

from ..algorithms.em.driver import Forecast, ProgressListener
from ..algorithms.em.state import EMState

log = logging.getLogger(__name__)


class Progress(ProgressListener):
    """Sums the cost of the batches. The total is a forecast, as a run stops when it converges."""

    def __init__(self, rank_count: int, box_size_angstrom: float) -> None:
        self._box_size_angstrom = box_size_angstrom
        self._rank_count = rank_count  # each evaluates about as many particles as this one
        self._particle_cost = 0.0
        # A log file gets only the iteration lines, which include the remaining time.
        is_visible = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        self._bar = tqdm(
            total=1,
            bar_format="{percentage:3.0f}%|{bar}| {elapsed} elapsed, about {remaining} left",
            leave=False,
            smoothing=0,
            file=sys.stderr if is_visible else _NullStream(),
        )

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *error: object) -> None:
        self._bar.close()

    def on_start(self, forecast: Forecast) -> None:
        """Restart the clock, since the initial model's cost does not predict the time left."""
        self._particle_cost = forecast.particle_cost
        self._bar.reset(forecast.remaining_cost)

    def on_batch(self, particle_count: int) -> None:
        cost = particle_count * self._particle_cost * self._rank_count
        # The margin keeps the sum below the total, whatever the rounding.
        self._bar.update(max(min(cost, 0.999 * self._bar.total - self._bar.n), 0))

    def on_iteration(self, state: EMState, forecast: Forecast) -> None:
        bar = self._bar
        self._particle_cost, remaining_cost = forecast
        bar.total = bar.n + remaining_cost
        seconds = bar.format_dict["elapsed"] * remaining_cost / max(bar.n, 1e-9)
        last = state.history[-1]
        bar.clear()
        log.info(
            f"Iteration {len(state.history)}: {last.particle_count} particles to "
            f"{self._box_size_angstrom / last.alignment_max_shell:.1f} Å, log-likelihood "
            f"{last.log_likelihood:.2f}, K = {len(last.class_fractions)}, "
            f"{last.posterior_change:.1%} changed, mean class probability "
            f"{last.mean_max_posterior:.3f}; about {tqdm.format_interval(seconds)} left"
        )
        bar.refresh()


class _NullStream:
    def write(self, text: str) -> None:
        pass
