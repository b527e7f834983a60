"""The posterior occupancy of each site, and the distribution of occupied sites per particle."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import comb, expit

from ...backend.kernels import Array
from .ligand import SiteStatistics
from .mixture import OccupancyFit

_SWEEP_COUNT = 200
_BURN_IN_SWEEPS = 80


class OccupancyPosterior(NamedTuple):
    """The probability that each site is occupied, and the fractions with 0 to n occupied sites."""

    probabilities: Array  # (N, n)
    histogram: Array  # (n + 1,), summing to 1


def compute_binomial_distribution(site_count: int, occupancy: float) -> Array:
    """Return the distribution (n + 1,) of occupied sites under independent binding."""
    counts = np.arange(site_count + 1)
    return comb(site_count, counts) * occupancy**counts * (1 - occupancy) ** (site_count - counts)


def sample_occupancy_posterior(
    scores: SiteStatistics, fit: OccupancyFit, inliers: Array, rng: np.random.Generator
) -> OccupancyPosterior:
    """Gibbs-sample the sites' states, while stochastic EM fits the histogram to `inliers`.

    Counting the most probable states instead would broaden the histogram with noise. `scores` must
    be centred, as in `SiteAmplitudes.centered_statistics`.
    """
    particle_count, site_count = scores.overlaps.shape
    occupancy = fit.occupancy
    coupling = (
        np.float32(fit.amplitude**2 / fit.noise_factor) * np.moveaxis(scores.grams, 0, 2).copy()
    )
    fields = fit.amplitude / fit.noise_factor * scores.overlaps.T + occupancy * coupling.sum(axis=1)
    site_indices = np.arange(site_count)
    fields -= coupling[site_indices, site_indices] / 2
    coupling[site_indices, site_indices] = 0
    is_occupied = np.asarray(rng.random((site_count, particle_count)) < occupancy, np.float32)
    histogram = binomial = compute_binomial_distribution(site_count, occupancy)
    arrangement_counts = comb(site_count, np.arange(site_count + 1))
    probabilities, histogram_sum = np.zeros((site_count, particle_count)), np.zeros(site_count + 1)
    for sweep in range(_SWEEP_COUNT):
        prior_log_odds = np.diff(np.log((histogram + 1e-30) / arrangement_counts))
        occupied_counts = is_occupied.sum(axis=0).astype(int)
        for site in site_indices:
            occupied_counts -= is_occupied[site].astype(int)
            interaction = np.einsum("sn,sn->n", coupling[site], is_occupied)
            conditional = expit(fields[site] - interaction + prior_log_odds[occupied_counts])
            is_occupied[site] = rng.random(particle_count) < conditional
            occupied_counts += is_occupied[site].astype(int)
            probabilities[site] += conditional * (sweep >= _BURN_IN_SWEEPS)
        # A binomial pseudo-count of one particle keeps every probability above zero.
        histogram = np.bincount(occupied_counts[inliers], minlength=site_count + 1) + binomial
        histogram = histogram / histogram.sum()
        histogram_sum += histogram * (sweep >= _BURN_IN_SWEEPS)
    return OccupancyPosterior(
        probabilities.T.astype(np.float32) / (_SWEEP_COUNT - _BURN_IN_SWEEPS),
        histogram_sum / histogram_sum.sum(),
    )
