"""The number of classes in a subspace: greedy addition, then elimination."""

from __future__ import annotations

from functools import partial
from typing import Iterator, NamedTuple

import numpy as np
from scipy.sparse.csgraph import connected_components

from ...backend.kernels import Array
from .. import config as thresholds
from .continuum import compute_spanning_tree, find_continua
from .latent_mixture import LatentData, LatentMixture, solve_centers

_CANDIDATE_COUNT = 96  # particles whose coordinates are tried as a new centre
_REFINED_CANDIDATE_COUNT = 16
_CANDIDATE_FRACTION = 0.01  # of the particles
_MERGE_TRIAL_COUNT = 3


class CovarianceFit(NamedTuple):
    log_likelihood: float
    mixture: LatentMixture
    covariance: Array  # (R, R), common to all classes


def add_classes(
    data: LatentData,
    mixture: LatentMixture,
    max_count: int,
    min_gain: float,
    rng: np.random.Generator,
    max_failures: int = 1,
) -> LatentMixture:
    """Add classes one at a time while each raises the log-likelihood by `min_gain` nats."""
    log_likelihood = mixture.compute_log_likelihood(data)
    failure_count = 0
    while len(mixture) < max_count and failure_count < max_failures:
        proposals = _propose_class(data, mixture, rng), _propose_split(data, mixture, failure_count)
        fits = [proposal.fit_parameters(data) for proposal in proposals]
        values = [fit.compute_log_likelihood(data) for fit in fits]
        if max(values) > log_likelihood + min_gain:
            mixture, log_likelihood, failure_count = fits[np.argmax(values)], max(values), 0
        else:
            failure_count += 1
    return mixture


def eliminate_classes(
    data: LatentData,
    mixture: LatentMixture,
    min_count: int,
    max_loss: float,
    validation: LatentData | None = None,
) -> LatentMixture:
    """Merge pairs of classes while that lowers the log-likelihood by less than `max_loss` nats.

    The classes are fitted to `data`. The loss is that of `validation`, by default of `data`.
    """
    validation = data if validation is None else validation
    log_likelihood = mixture.compute_log_likelihood(validation)
    while len(mixture) > min_count:
        fits = [merged.fit_parameters(data) for merged in _propose_merges(mixture)]
        values = [fit.compute_log_likelihood(validation) for fit in fits]
        if max(values) < log_likelihood - max_loss:
            break
        mixture, log_likelihood = fits[np.argmax(values)], max(values)
    return mixture


def absorb_gaussian_variation(data: LatentData, mixture: LatentMixture) -> LatentMixture:
    """Merge the classes that only approximate a Gaussian variation common to all classes.

    Many points can imitate any distribution. Without this step, a small error of the noise model
    or a flexible domain would give more classes the more particles there are.
    """
    fit = fit_with_covariance(data, mixture, np.zeros((data.rank, data.rank)))
    while len(fit.mixture) > 1:
        total = fit.covariance + _compute_center_covariance(fit.mixture)
        best = max(
            (
                fit_with_covariance(data, merged, total - _compute_center_covariance(merged))
                for merged in _propose_merges(fit.mixture)
            ),
            key=lambda trial: trial.log_likelihood,
        )
        loss = fit.log_likelihood - best.log_likelihood
        # A wide distribution is more useful in segments, which the report marks as a continuum.
        is_wide = np.linalg.eigvalsh(best.covariance)[-1] > thresholds.MAX_CLASS_VARIANCE
        if loss > data.rank + thresholds.GAUSSIAN_MERGE_LOSS or (is_wide and len(best.mixture) < 2):
            break
        fit = best
    return mixture if len(fit.mixture) == len(mixture) else fit.mixture.fit_parameters(data)


def coarsen_continua(data: LatentData, mixture: LatentMixture) -> LatentMixture:
    """Replace each chain of overlapping classes by fewer segments, if those form a continuum.

    Points that are fitted to a motion lie so close together that nothing shows between them, and
    more particles would support ever more. Discrete states seldom form a smooth chain.
    """
    labels = mixture.evaluate_particles(data)[0].argmax(axis=0)
    centers, fractions = mixture.centers, mixture.fractions
    lengths = compute_spanning_tree(data, centers)
    is_link = (lengths > 0) & (lengths < thresholds.MAX_SEGMENT_DISTANCE)
    is_link |= is_link.T
    chain_count, chains = connected_components(is_link, directed=False)
    is_kept = np.ones(len(mixture), bool)
    for group in (np.flatnonzero(chains == index) for index in range(chain_count)):
        if len(group) < 4 or not all(
            _is_smooth_joint(mixture.centers[is_link[label]] - centers[label]) for label in group
        ):
            continue
        total = fractions[group].sum()
        members = data[np.isin(labels, group)]
        count = min(-(-len(group) // 2), thresholds.MAX_SEGMENT_COUNT)
        segments = LatentMixture(centers[group], fractions[group] / total)
        segments = eliminate_classes(members, segments, count, np.inf)
        segment_labels = segments.evaluate_particles(members)[0].argmax(axis=0)
        if list(map(len, find_continua(members, segments.centers, segment_labels))) != [count]:
            continue
        is_kept[group] = False
        is_kept = np.append(is_kept, [True] * len(segments))
        centers = np.vstack([centers, segments.centers])
        fractions = np.append(fractions, total * segments.fractions)
    return LatentMixture(centers[is_kept], fractions[is_kept])


def _is_smooth_joint(steps: Array) -> bool:
    """Return whether the `steps` (n, R) to a class's neighbours neither branch nor turn sharply."""
    if len(steps) != 2:
        return len(steps) < 2
    lengths = np.linalg.norm(steps, axis=1)
    return bool(-steps[0] @ steps[1] > thresholds.MIN_SEGMENT_COSINE * lengths.prod())


def fit_with_covariance(
    data: LatentData, mixture: LatentMixture, covariance: Array, step_count: int = 2
) -> CovarianceFit:
    """Alternate between the classes and a Fisher scoring step on their common `covariance`."""
    for is_last in [False] * step_count + [True]:
        marginal, offsets = data.marginalize_variation(covariance)
        mixture = mixture.fit_parameters(marginal)
        if not is_last:
            inverse = np.linalg.pinv(marginal.grams.mean(axis=0, dtype=float), 1e-6)
            excess = mixture.compute_excess_scatter(marginal).sum(axis=0) / len(data)
            variances, axes = np.linalg.eigh(covariance + inverse @ excess @ inverse)
            covariance = axes * np.maximum(variances, 0) @ axes.T
    log_likelihood = mixture.compute_log_likelihood(marginal) + offsets.sum(dtype=float)
    return CovarianceFit(log_likelihood, mixture, covariance)


def _compute_center_covariance(mixture: LatentMixture) -> Array:
    deviations: Array = mixture.centers - mixture.fractions @ mixture.centers
    return deviations.T * mixture.fractions @ deviations


def _propose_class(
    data: LatentData, mixture: LatentMixture, rng: np.random.Generator
) -> LatentMixture:
    """Add the best of several small classes, which start at particles that no class explains."""

    def compute_misfits(chunk: LatentData) -> Array:
        coordinates = chunk.overlaps  # approximately, since the mean G is I
        energy = np.sum((chunk.grams @ coordinates[..., None])[..., 0] * coordinates, axis=1)
        best_fits = np.sum(coordinates**2, axis=1) ** 2 / (2 * energy + 1e-20)
        return best_fits - mixture.evaluate_particles(chunk)[1]

    def sum_candidates(centers: Array, fractions: Array, chunk: LatentData) -> tuple[Array, ...]:
        log_odds = chunk.score_centers(centers) - mixture.evaluate_particles(chunk)[1]
        log_odds += np.log(fractions / (1 - fractions)).astype(np.float32)[:, None]
        # The bounds avoid overflow, and the subnormal numbers that slow a matrix product.
        odds = np.exp(np.clip(log_odds, -30, 30))
        softplus = np.log1p(odds) + np.maximum(log_odds - 30, 0)
        posteriors = odds / (1 + odds)
        return softplus.sum(axis=1), posteriors.sum(axis=1), *chunk.sum_weighted(posteriors)

    misfits = np.concatenate(data.map_chunks(compute_misfits))
    weights = np.maximum(misfits, 1e-3).astype(float) ** 2
    seeds = data[rng.choice(len(data), _CANDIDATE_COUNT, p=weights / weights.sum())]
    regularized = seeds.grams + 0.2 * np.eye(data.rank)
    centers = np.linalg.solve(regularized, seeds.overlaps[..., None])[..., 0]
    fractions = np.full(len(centers), _CANDIDATE_FRACTION)
    for step in range(5):  # EM on each candidate, with the existing classes fixed
        gains, sizes, *sums = data.sum_chunks(partial(sum_candidates, centers, fractions))
        gains += len(data) * np.log1p(-fractions)
        best = np.argsort(-gains)[: 1 if step == 4 else _REFINED_CANDIDATE_COUNT]
        centers = solve_centers(*sums)[best]
        fractions = np.clip(sizes[best] / len(data), 0.5 / len(data), 0.5)
    return mixture.add_class(centers[0], fractions[0])


def _propose_split(data: LatentData, mixture: LatentMixture, skipped_count: int) -> LatentMixture:
    """Split the class with the most significant excess variance, after `skipped_count` others."""
    sizes = len(data) * mixture.fractions + 1
    variances, axes = np.linalg.eigh(mixture.compute_excess_scatter(data) / sizes[:, None, None])
    label = np.argsort(-variances[:, -1] * np.sqrt(sizes))[skipped_count % len(mixture)]
    return mixture.split_class(label, np.sqrt(max(variances[label, -1], 0.05)) * axes[label, :, -1])


def _propose_merges(mixture: LatentMixture) -> Iterator[LatentMixture]:
    """Yield the merges that add the least variance within classes (Ward's criterion)."""
    first, second = np.triu_indices(len(mixture), 1)
    distances = np.sum((mixture.centers[first] - mixture.centers[second]) ** 2, axis=1)
    costs = distances / (1 / mixture.fractions[first] + 1 / mixture.fractions[second])
    for pair in np.argsort(costs)[:_MERGE_TRIAL_COUNT]:
        yield mixture.merge_classes(first[pair], second[pair])
