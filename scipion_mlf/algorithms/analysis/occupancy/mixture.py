"""The occupancy p, from the distribution of the sites' amplitudes.

An amplitude is a (z - p) plus noise, where z is 1 at an occupied site and otherwise 0. Even if the
two modes merge, the excess variance a² p (1 - p) and the skewness determine a and p. Each
amplitude has its own noise variance, which scikit-learn's Gaussian mixtures cannot express.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import chdtri, expit

from ...backend.kernels import Array
from .ligand import SiteStatistics, invert_grams

_Z_THRESHOLD = 3.5
_MODEL_ERROR = 0.01  # relative error of the noise variance
_PAIR_ERROR = 0.004  # error of the noise correlation between two sites
_VIEW_VARIATION_PRIOR = 0.1, 0.1  # mean and σ of an amplitude's relative variation with the view
_OUTLIER_SIGMA_RATIO = 2.5  # noise σ of outliers, relative to that of inliers
_Z_BIN_WIDTH = 0.05
_NOISE_BIN_COUNT = 16
_LOGIT_GRID = np.linspace(-5.5, 5.5, 45)  # logits of the occupancy
_INTERVAL_LOG_RATIO = chdtri(1, 0.05) / 2  # nats, for 95 %


class ExcessVariance(NamedTuple):
    """The amplitudes' excess variance relative to the noise variance, and its standard error."""

    value: float
    error: float


@dataclass(frozen=True)
class SiteAmplitudes:
    """Least-squares ligand amplitudes G⁻¹ g of the inliers, relative to their mean.

    Attributes
    ----------
    values, covariances
        (inliers, n) amplitudes, and (inliers, n, n) their noise covariances G⁻¹.
    centered_statistics
        g and G of all particles, with the mean amplitude subtracted.
    """

    values: Array
    covariances: Array
    centered_statistics: SiteStatistics

    @classmethod
    def from_statistics(
        cls, scores: SiteStatistics, cv_fold_index: Array, inliers: Array
    ) -> SiteAmplitudes:
        """Subtract each fold's mean amplitude, since each has its own consensus map, and solve."""
        overlaps, grams = scores.overlaps.astype(float), scores.grams
        overlap_sums, gram_sums = (
            np.bincount(cv_fold_index[inliers], terms[inliers], cv_fold_index.max() + 1)
            for terms in (overlaps.sum(axis=1), grams.sum(axis=(1, 2)))
        )
        overlaps -= (overlap_sums / (gram_sums + 1e-30))[cv_fold_index, None] * grams.sum(axis=2)
        covariances = invert_grams(grams[inliers])
        values = (covariances @ overlaps[inliers, :, None])[..., 0]
        return cls(values, covariances, SiteStatistics(overlaps, grams))

    @property
    def variances(self) -> Array:
        return np.diagonal(self.covariances, axis1=1, axis2=2)

    @property
    def z_scores(self) -> Array:
        return self.values / np.sqrt(self.variances)

    @property
    def excess_variance(self) -> ExcessVariance:
        squares = np.mean(self.z_scores**2, axis=1)
        return ExcessVariance(
            float(squares.mean() - 1), float(squares.std() / np.sqrt(len(squares)))
        )

    def estimate_correlation(self, fit: OccupancyFit) -> tuple[float, float]:
        """Return the correlation of occupancy between two sites, and its standard error."""
        signal = fit.signal_sigma**2
        off_diagonal = 1 - np.eye(self.values.shape[1])
        weights = 1 / (signal + fit.noise_factor * self.variances)
        pairs = weights[:, :, None] * weights[:, None] * off_diagonal
        products = (
            self.values[:, :, None] * self.values[:, None] - fit.noise_factor * self.covariances
        )
        observed, maximum = np.sum(pairs * products, axis=(1, 2)), signal * pairs.sum(axis=(1, 2))
        value = observed.sum() / (maximum.sum() + 1e-30)
        error = np.linalg.norm(observed - value * maximum) / (maximum.sum() + 1e-30)
        return float(value), float(np.hypot(error, _PAIR_ERROR / np.mean(signal / self.variances)))


def has_significant_variance(site: ExcessVariance, decoy: ExcessVariance | None = None) -> bool:
    """Return whether the excess variance of `site` is significant, calibrated by `decoy`."""
    noise_factor, error = _get_noise_prior(decoy)
    return bool(site.value > noise_factor - 1 + _Z_THRESHOLD * np.hypot(site.error, error))


def _get_noise_prior(decoy: ExcessVariance | None) -> tuple[float, float]:
    """Return the mean and σ of the noise factor; a decoy's excess can be local or global."""
    if decoy is None:
        return 1, 2 * _MODEL_ERROR
    shrunk_excess = np.sign(decoy.value) * max(abs(decoy.value) - decoy.error, 0)
    systematic_error = min(abs(shrunk_excess) / 3, 0.1)
    sigma = np.linalg.norm([_MODEL_ERROR, decoy.error, systematic_error])
    return 1 + min(shrunk_excess, 0.3), float(sigma)


class OccupancyFit(NamedTuple):
    """The parameters of the two-state mixture."""

    occupancy: float
    signal_sigma: float  # a √(p (1 - p))
    noise_factor: float  # factor on the amplitudes' noise variances
    view_variation: float  # relative σ of the amplitude over views
    outlier_logit: float  # logit of the outlier fraction

    @property
    def amplitude(self) -> float:
        return float(self.signal_sigma / np.sqrt(self.occupancy * (1 - self.occupancy)))

    def compute_densities(self, z_scores: Array, sigma: Array) -> Array:
        """Return the joint densities (2, ...) of `z_scores` with an empty and an occupied site."""
        occupancy, outlier_fraction = self.occupancy, expit(self.outlier_logit)
        noise_components = (1 - outlier_fraction, 1), (outlier_fraction, _OUTLIER_SIGMA_RATIO**2)
        joint = []
        inlier_variance = self.noise_factor / (1 + outlier_fraction * (_OUTLIER_SIGMA_RATIO**2 - 1))
        for weight, offset in (1 - occupancy, -occupancy), (occupancy, 1 - occupancy):
            mean = self.amplitude * offset / sigma
            squares = (z_scores - mean) ** 2
            view_variance = (self.view_variation * mean) ** 2
            density = 0
            for fraction, factor in noise_components:
                variance = inlier_variance * factor + view_variance
                normalizer = np.sqrt(2 * np.pi * variance)
                density += fraction * np.exp(-squares / (2 * variance)) / normalizer
            joint.append(weight * density)
        return np.array(joint)


class ProfileLikelihood:
    """The profile likelihood of the occupancy; `fit` is its maximum."""

    def __init__(self, amplitudes: SiteAmplitudes, decoy: ExcessVariance | None) -> None:
        self._amplitudes = amplitudes
        self._prior = _get_noise_prior(decoy)
        z_scores, sigma = amplitudes.z_scores.ravel(), np.sqrt(amplitudes.variances).ravel()
        edges = np.quantile(sigma, np.arange(1, _NOISE_BIN_COUNT) / _NOISE_BIN_COUNT)
        keys = np.rint(z_scores / _Z_BIN_WIDTH) * _NOISE_BIN_COUNT + np.searchsorted(edges, sigma)
        _, bin_indices, self._counts = np.unique(keys, return_inverse=True, return_counts=True)
        self._z_scores, precision = (
            np.bincount(bin_indices, values) / self._counts for values in (z_scores, 1 / sigma)
        )
        self._sigma = 1 / precision
        signal = max(amplitudes.excess_variance.value + 1 - self._prior[0], 1e-3) / np.mean(
            sigma**-2
        )
        self._initial_fit = OccupancyFit(
            0.5, float(np.sqrt(signal)), self._prior[0], _VIEW_VARIATION_PRIOR[0], -5
        )
        self._fits = {logit: self._fit_at_logit(logit) for logit in _LOGIT_GRID.tolist()}
        for step in np.diff(_LOGIT_GRID[:2]) / [4, 16, 64]:  # refine the grid around the maximum
            best_logit = min(self._fits, key=lambda logit: self._fits[logit][0])
            for offset in (-2, -1, 1, 2):
                logit = best_logit + offset * step
                self._fits[logit] = self._fit_at_logit(logit)
        self.fit = min(self._fits.values())[1]

    def compute_interval(self, correlation: float) -> tuple[float, float]:
        """Return the 95 % interval, widened for a positive `correlation` between sites.

        The amplitudes are centred on the sample's mean, so the likelihood is for the fraction in
        the sample. The binomial error of that fraction is added in quadrature.
        """
        logits = np.array(sorted(self._fits))
        losses = np.array([self._fits[logit][0] for logit in logits])
        design_effect = 1 + (self._amplitudes.values.shape[1] - 1) * np.clip(correlation, 0, 1)
        deviance_root = np.sqrt((losses - losses.min()) / (_INTERVAL_LOG_RATIO * design_effect))
        fine_logits = np.linspace(logits[0], logits[-1], 20_001)
        accepted = fine_logits[np.interp(fine_logits, logits, deviance_root) <= 1]
        best, occupancy = logits[losses.argmin()], self.fit.occupancy
        information = self._amplitudes.values.size * occupancy * (1 - occupancy) / design_effect
        widths = np.hypot(accepted[[0, -1]] - best, np.sqrt(2 * _INTERVAL_LOG_RATIO / information))
        is_bounded = np.abs(accepted[[0, -1]]) < logits[-1]
        bounds = np.where(is_bounded, expit(best + widths * [-1, 1]), [0, 1])
        return float(bounds[0]), float(bounds[1])

    @property
    def two_state_log_ratio(self) -> float:
        """The log-likelihood ratio of two states to one Gaussian distribution of amplitudes."""
        z_scores, sigma = self._z_scores, self._sigma

        def compute_gaussian_loss(parameters: Array) -> float:
            fit = OccupancyFit(
                0.5, 0, parameters[1] + (parameters[0] / sigma) ** 2, 0, parameters[2]
            )
            return self._compute_loss(
                fit.compute_densities(z_scores, sigma), parameters[1], _VIEW_VARIATION_PRIOR[0]
            )

        start = self.fit.signal_sigma, self.fit.noise_factor, -5
        best = minimize(compute_gaussian_loss, start, bounds=[(0, None), (0.3, 5), (-9, -1)])
        return float(best.fun - min(self._fits.values())[0])

    def _fit_at_logit(self, logit: float) -> tuple[float, OccupancyFit]:
        occupancy = float(expit(logit))
        scale = np.array([self._initial_fit.signal_sigma, 1, 1, 10])

        def compute_scaled_loss(parameters: Array) -> float:
            fit = OccupancyFit(occupancy, *parameters * scale)
            return self._compute_loss(
                fit.compute_densities(self._z_scores, self._sigma),
                fit.noise_factor,
                fit.view_variation,
            )

        bounds = [(0.01, 3), (0.3, 5), (0, 1), (-0.9, -0.1)]
        best = minimize(compute_scaled_loss, self._initial_fit[1:] / scale, bounds=bounds)
        return float(best.fun), OccupancyFit(occupancy, *(best.x * scale).tolist())

    def _compute_loss(self, densities: Array, noise: float, view_variation: float) -> float:
        priors = (noise, *self._prior), (view_variation, *_VIEW_VARIATION_PRIOR)
        penalty = sum(((value - mean) / sigma) ** 2 for value, mean, sigma in priors)
        return float(penalty / 2 - self._counts @ np.log(densities.sum(axis=0) + 1e-12))
