"""A test of whether two classes are discrete states or segments of a continuous motion."""

from __future__ import annotations

from itertools import permutations

import numpy as np
from scipy.optimize import minimize
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from scipy.special import ndtr

from ...backend.kernels import Array
from .. import config as thresholds
from .latent_mixture import LatentData


def compute_continuum_log_ratio(coordinates: Array, errors: Array) -> float:
    """Return the held-out log-likelihood ratio for a uniform component between two Gaussians.

    A curved trajectory projects to two modes as well, so only the density between them identifies
    a motion. Both models are fitted to each half of the particles, and scored on the other.
    The result is 0 if the uniform component has only a small fraction of the particles.

    Parameters
    ----------
    coordinates
        (N,) positions of the particles on the line from one class (0) to the other (1).
    errors
        (N,) their standard errors. The fit adds a common variance, which real images need.
    """
    coordinates = coordinates[: thresholds.CONTINUUM_SAMPLE_SIZE]
    errors = errors[: thresholds.CONTINUUM_SAMPLE_SIZE]
    if len(coordinates) < 20:
        return 0

    # scikit-learn's mixtures have neither per-particle errors nor a uniform component.
    def compute_loss(parameters: Array, half: slice) -> float:
        low, high, extra_sigma, high_fraction, uniform_fraction = parameters
        sigma = np.hypot(errors[half], extra_sigma)
        z = (coordinates[half] - [[low], [high]]) / sigma
        mode_fractions = [1 - high_fraction, high_fraction]
        modes = mode_fractions @ np.exp(-0.5 * z**2) / (np.sqrt(2 * np.pi) * sigma)
        uniform = (ndtr(z[0]) - ndtr(z[1])) / (high - low)
        density = (1 - uniform_fraction) * modes + uniform_fraction * uniform
        return -float(np.log(density + thresholds.CONTINUUM_OUTLIER_DENSITY).mean())

    bounds = [(-1, 0.4), (0.6, 2), (0, 1), (0, 1)]
    log_ratio = uniform_fraction = 0.0
    for training, validation in permutations((np.s_[::2], np.s_[1::2])):
        discrete, continuous = (
            minimize(
                compute_loss, [0, 1, 0.1, 0.5, limit / 2], (training,), bounds=[*bounds, (0, limit)]
            ).x
            for limit in (0, 1)
        )
        gain = compute_loss(discrete, validation) - compute_loss(continuous, validation)
        log_ratio += gain * len(coordinates[validation])
        uniform_fraction += continuous[-1] / 2
    return log_ratio if uniform_fraction > thresholds.MIN_CONTINUUM_FRACTION else 0


def compute_spanning_tree(data: LatentData, centers: Array) -> Array:
    """Return (K, K), upper triangular: the edge lengths of the tree in noise sigmas, else 0."""
    steps = centers - centers[:, None]
    squares = np.sum(steps @ data.grams.mean(axis=0, dtype=float) * steps, axis=2)
    return minimum_spanning_tree(np.triu(np.sqrt(np.maximum(squares, 1e-6)), 1)).toarray()


def find_continua(
    data: LatentData, centers: Array, labels: Array, is_distinct: Array | bool = True
) -> list[list[int]]:
    """Return the groups of classes that form a continuum, along their minimum spanning tree.

    A group is tested as a whole, because short segments overlap and give weak pairwise evidence.
    Every pair with a substantial uniform component is a link, and its evidence counts either way.

    Parameters
    ----------
    centers, labels
        (K, R) coordinates of the classes, and (N,) class of each particle of `data`.
    is_distinct
        (K, K), false for pairs that are not to be tested.
    """
    is_edge = compute_spanning_tree(data, centers) > 0
    log_ratios = np.zeros(is_edge.shape)
    for first, second in np.argwhere(is_edge & is_distinct):
        members, step = data[np.isin(labels, (first, second))], centers[second] - centers[first]
        precisions = members.grams @ step @ step + 1e-20
        coordinates = members.subtract_coordinates(centers[first]) @ step / precisions
        log_ratios[first, second] = compute_continuum_log_ratio(coordinates, precisions**-0.5)
    count, components = connected_components(log_ratios != 0, directed=False)
    groups = (np.flatnonzero(components == index).tolist() for index in range(count))
    return [
        group for group in groups if log_ratios[group].sum() > thresholds.MIN_CONTINUUM_LOG_RATIO
    ]
