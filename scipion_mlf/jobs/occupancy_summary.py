"""The occupancy estimate from a site's ligand amplitudes, as entries of the report."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from ..algorithms.analysis.occupancy.counts import (
    compute_binomial_distribution,
    sample_occupancy_posterior,
)
from ..algorithms.analysis.occupancy.mixture import (
    ProfileLikelihood,
    SiteAmplitudes,
    has_significant_variance,
)
from ..algorithms.analysis.variability.consensus import Consensus
from ..algorithms.backend.kernels import Array
from ..algorithms.em.config import RandomStreamId

log = logging.getLogger(__name__)

_BIN_COUNT = 60
_MIN_TWO_STATE_LOG_RATIO = -3  # below it, a continuum fits the amplitudes better
_MIN_CORRELATION = 0.03  # the accuracy of the model of overlapping sites
_MAX_CURVE_SAMPLE_SIZE = 2000


def summarize_occupancy(
    consensus: Consensus, site: SiteAmplitudes, decoy: SiteAmplitudes | None = None
) -> tuple[dict[str, Any], Array | None]:
    """Return the report's entries and, if the site varies, occupancy probabilities (N, n).

    The `decoy` is a control site where nothing should bind.
    """
    control = decoy.excess_variance if decoy else None
    histogram_range = max(np.quantile(np.abs(site.z_scores), 0.9995), 4)
    edges = np.linspace(-histogram_range, histogram_range, _BIN_COUNT + 1)

    def summarize_amplitudes(amplitudes: SiteAmplitudes, varies: bool) -> dict[str, Any]:
        counts = np.histogram(amplitudes.z_scores, edges)[0].tolist()
        excess, error = amplitudes.excess_variance
        return {"varies": varies, "excess": excess, "excess_error": error, "readings": counts}

    entries: dict[str, Any] = {
        "occupancy": None,
        "interval": None,
        **summarize_amplitudes(site, has_significant_variance(site.excess_variance, control)),
        "reading_range": float(histogram_range),
        "outliers": len(consensus.particles) - len(consensus.inlier_indices),
        "decoy": None,
    }
    if decoy is None:
        log.warning("The site and its mates leave no room for a decoy; give one with --decoy.")
    else:
        entries["decoy"] = summarize_amplitudes(
            decoy, has_significant_variance(decoy.excess_variance)
        )
        if entries["decoy"]["varies"]:
            log.warning(
                "The decoy varies too, so the particles differ in more than this site. The result "
                "is corrected for that; if the decoy lies on another site, give one with --decoy."
            )
    if not entries["varies"]:
        log.info(
            "The site has no excess variance: it is always empty, always occupied, or too weak."
        )
        return entries, None

    profile = ProfileLikelihood(site, control)
    fit, site_count = profile.fit, site.values.shape[1]
    rng = consensus.config.create_rng(0, RandomStreamId.SEARCH)
    correlation, error = site.estimate_correlation(fit)
    posterior = sample_occupancy_posterior(
        site.centered_statistics, fit, consensus.inlier_indices, rng
    )
    lower, upper = profile.compute_interval(correlation)
    log.info(f"Occupancy {fit.occupancy:.1%}, from {lower:.1%} to {upper:.1%}.")
    if profile.two_state_log_ratio < _MIN_TWO_STATE_LOG_RATIO:
        log.warning(
            "The site varies continuously, not between two states, so the occupancy is unreliable. "
            "If the site moves, try --local-search or the job covariance."
        )
    binding = "independent"
    if abs(correlation) > max(3 * error, _MIN_CORRELATION):
        binding = "cooperative" if correlation > 0 else "anti-cooperative"
    sigmas = np.sqrt(site.variances.ravel()[:: -(-site.variances.size // _MAX_CURVE_SAMPLE_SIZE)])
    densities = fit.compute_densities((edges[1:, None] + edges[:-1, None]) / 2, sigmas).mean(axis=2)
    entries.update(
        occupancy=fit.occupancy,
        interval=[lower, upper],
        separation=fit.amplitude * float(np.median(1 / sigmas) / np.sqrt(fit.noise_factor)),
        fitted=(densities * (edges[1] - edges[0]) * site.values.size).round(1).tolist(),
        histogram=posterior.histogram.round(5).tolist(),
        binomial=compute_binomial_distribution(site_count, fit.occupancy).round(5).tolist(),
        correlation=correlation,
        correlation_error=error,
        binding=binding if site_count > 1 else None,
    )
    return entries, posterior.probabilities
