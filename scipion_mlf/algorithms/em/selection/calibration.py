"""Class probabilities that allow for variation within the classes."""

from __future__ import annotations

from dataclasses import replace
from typing import Iterable

import numpy as np

from ...backend.kernels import Array
from .class_count import fit_with_covariance
from .latent_mixture import LatentData, LatentMixture

_MIN_INVERSE_TEMPERATURE = 0.1  # keeps the labels meaningful


def find_difference_directions(data: LatentData) -> Array:
    """Return a basis (K, R) of the differences of the K maps of `data`, whose mean G is I."""
    centering = np.eye(data.rank) - 1 / data.rank
    variances, axes = np.linalg.eigh(centering @ data.grams.mean(axis=0) @ centering)
    is_spanned = variances > 1e-4 * abs(variances[-1])
    return axes[:, is_spanned] / np.sqrt(variances[is_spanned])


def estimate_inverse_temperature(groups: Iterable[tuple[LatentData, Array]]) -> float:
    """Return the exponent, at most 1, on the class likelihoods that allows for their variance.

    Each of `groups` is data in the basis of its K class maps, and their fractions (K,). The classes
    are refitted with a common Gaussian variation in the span of their differences. The result is
    the slope of their log-likelihoods with that variation on those without it.
    """
    products = squares = 0.0
    for data, fractions in groups:
        if not len(data) or not (directions := find_difference_directions(data)).size:
            continue
        reduced = replace(data, overlaps=data.subtract_coordinates(fractions)).change_basis(
            directions
        )
        centers = (np.eye(data.rank) - fractions) @ data.grams.mean(axis=0) @ directions
        fit = fit_with_covariance(
            reduced, LatentMixture(centers, fractions), np.zeros([reduced.rank] * 2), 10
        )
        marginal = reduced.marginalize_variation(fit.covariance)[0]
        without, with_variation = (
            scores - scores.mean(axis=0)
            for scores in (
                reduced.score_centers(centers),
                marginal.score_centers(fit.mixture.centers),
            )
        )
        products += float(np.sum(without * with_variation, dtype=float))
        squares += float(np.sum(without**2, dtype=float))
    return float(np.clip(products / squares, _MIN_INVERSE_TEMPERATURE, 1)) if squares else 1.0
