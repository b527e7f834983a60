"""Held-out likelihood tests of class pairs, and the quality score of a class."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Iterator

import numpy as np
from scipy.special import logsumexp

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from .. import config as thresholds
from ..config import EMConfig
from ..e_step import evaluate_particles
from ..residual_analysis import WhitenedResidualBatch, map_reduce_residuals, scatter_results
from ..search.strategies import CoarseToFineSearch
from ..state import EMState, ParticleEstimates
from .calibration import estimate_inverse_temperature, find_difference_directions
from .continuum import find_continua
from .latent_mixture import LatentData, LatentMixture


@dataclass(frozen=True)
class MergeTestResult:
    """The log-likelihood ratio of two classes against their merger."""

    first: int
    second: int
    gain: float  # nats per particle of their class group
    standard_error: float  # of sampling, or if larger the systematic error of cross-validation

    @classmethod
    def from_gains(
        cls,
        first: int,
        second: int,
        gains: Array,
        affected_fraction: float = 1,
        max_null_gain: float = thresholds.NULL_GAIN_TOTAL,
    ) -> MergeTestResult:
        """Summarise the `gains` of a group's particles, of which the merge affects a fraction.

        `max_null_gain` bounds what splitting a single state gains in all, in nats.
        """
        gains = gains if len(gains) else np.zeros(1)
        null_gain = min(
            thresholds.NULL_GAIN_PER_PARTICLE * affected_fraction,
            max_null_gain / len(gains),
        )
        null_gain = max(null_gain, thresholds.MIN_SPLIT_GAIN * affected_fraction)
        error = max(gains.std() / np.sqrt(len(gains)), null_gain / thresholds.MERGE_TEST_Z)
        return cls(first, second, float(gains.mean()), float(error))

    @property
    def is_significant(self) -> bool:
        return self.gain > thresholds.MERGE_TEST_Z * self.standard_error


class ClassPairTests:
    """Tests on a sample of particles at fixed poses, against the held-out maps of their group.

    The combination Σ c · maps with Σ c = 1 has the log-likelihood 2 c · overlaps - c · gram · c.
    """

    def __init__(
        self,
        particles: ParticleSource,
        config: EMConfig,
        executor: Executor,
        state: EMState,
        particle_indices: Array,
    ) -> None:
        self._priors = state.model.priors
        self._shares_basis = config.searches_subspace
        self._labels = state.estimates.labels[particle_indices]
        max_group_size = self._priors.group_members.shape[1]
        self._overlaps = np.zeros((len(particle_indices), max_group_size), np.float32)
        self._grams = np.zeros((*self._overlaps.shape, max_group_size), np.float32)
        if max_group_size > 1:
            reduce = scatter_results(self._overlaps, self._grams)
            map_reduce_residuals(
                particles, config, executor, state, particle_indices, self._project_batch, reduce
            )

    @cached_property
    def _group_results(self) -> list[list[MergeTestResult]]:
        return [self._test_group(*group) for group in self._iterate_groups()]

    def test_merges(self) -> list[MergeTestResult]:
        """Test every pair of classes that share a group."""
        return [pair for pairs in self._group_results for pair in pairs]

    def merge_same_states(
        self, sizes: Array
    ) -> tuple[list[MergeTestResult], list[MergeTestResult]]:
        """Merge the least significant pair until all are significant, except classes of size 0.

        Returns the merges, each of `first` into `second`, which has the greater of `sizes` (K,),
        and the tests between the remaining classes.
        """
        merges, remaining = [], []
        for (labels, data, fractions), pairs in zip(self._iterate_groups(), self._group_results):
            while True:
                pairs = [pair for pair in pairs if sizes[pair.first] and sizes[pair.second]]
                weakest = min(pairs, key=lambda pair: pair.gain / pair.standard_error, default=None)
                if weakest is None or weakest.is_significant:
                    break
                first, second = sorted((weakest.second, weakest.first), key=sizes.__getitem__)
                merges.append(replace(weakest, first=first, second=second))
                targets = np.where(labels == first, second, labels)
                labels = labels[labels != first]
                weights = (targets[:, None] == labels) * fractions[:, None]
                fractions = weights.sum(axis=0)
                data = data.change_basis(weights / fractions)
                pairs = self._test_group(labels, data, fractions)
            remaining += pairs
        return merges, remaining

    def _iterate_groups(self) -> Iterator[tuple[Array, LatentData, Array]]:
        """Yield the labels, data and fractions of each group of several classes."""
        priors = self._priors
        for group, labels in enumerate(map(np.flatnonzero, priors.group_indicator)):
            if (count := len(labels)) > 1:
                is_member = priors.class_group[self._labels] == group
                data = LatentData(
                    2 * self._overlaps[is_member, :count],
                    2 * self._grams[is_member, :count, :count],
                )
                yield labels, data, priors.within_group_fractions[group, labels].astype(float)

    def _test_group(
        self, labels: Array, data: LatentData, fractions: Array
    ) -> list[MergeTestResult]:
        """Test every pair of `labels`, whose maps are the basis of `data`."""
        overlaps, grams = data.overlaps, data.grams
        log_joint = overlaps - np.diagonal(grams, axis1=1, axis2=2) / 2 + np.log(fractions)
        log_likelihood = logsumexp(log_joint, axis=1)
        posteriors = np.exp(log_joint - log_likelihood[:, None])
        max_null_gain: float = thresholds.NULL_GAIN_TOTAL
        if (
            self._shares_basis
            and len(labels) >= thresholds.MIN_SHARED_BASIS_CLASS_COUNT
            and len(data)
        ):
            rank = find_difference_directions(data).shape[1]
            # The other classes determine the basis, so a class adds only its coordinates.
            if 2 * rank <= len(labels):
                max_null_gain = 2 * (rank + thresholds.MIN_CLASS_GAIN)
        results = []
        for a, b in combinations(range(len(labels)), 2):
            pair_fraction = fractions[a] + fractions[b]
            u, v = fractions[[a, b]] / pair_fraction
            energy = u * u * grams[:, a, a] + 2 * u * v * grams[:, a, b] + v * v * grams[:, b, b]
            score = u * overlaps[:, a] + v * overlaps[:, b] - energy / 2
            is_other = ~np.isin(np.arange(len(labels)), (a, b))
            gains = -np.logaddexp(
                np.log(posteriors @ is_other + 1e-300),
                score + np.log(pair_fraction) - log_likelihood,
            )
            # Without a shared basis, a small class has as many free parameters as a large one.
            affected = float(pair_fraction * (4 * u * v if self._shares_basis else 1))
            results.append(
                MergeTestResult.from_gains(
                    int(labels[a]), int(labels[b]), gains, affected, max_null_gain
                )
            )
        return results

    def estimate_fraction_errors(self) -> Array:
        """Return (K,): the standard errors of the fractions within each group, times √particles.

        They include the uncertainty of the class maps along their differences, which is what
        trades off against the fractions if single particles cannot be assigned.
        """
        errors = np.zeros(len(self._priors.class_group))
        for labels, data, fractions in self._iterate_groups():
            if len(data):
                directions = find_difference_directions(data)
                mixture = LatentMixture(np.eye(len(labels)), fractions)
                errors[labels] = (
                    mixture.estimate_fraction_errors(data, directions) * len(data) ** 0.5
                )
        return errors

    def estimate_inverse_temperature(self) -> float:
        """Return the exponent on the likelihoods that allows for the variation within classes."""
        return estimate_inverse_temperature(group[1:] for group in self._iterate_groups())

    def find_continua(self, pairs: list[MergeTestResult]) -> list[list[int]]:
        """Return groups of classes that form a continuum, linked by the significant `pairs`."""
        is_distinct = np.zeros([len(self._priors.class_group)] * 2, bool)
        for pair in pairs:
            is_distinct[pair.first, pair.second] = pair.is_significant
        continua = []
        for labels, data, _ in self._iterate_groups():
            is_linked = is_distinct[np.ix_(labels, labels)]
            if len(used := np.flatnonzero(is_linked.any(axis=0) | is_linked.any(axis=1))):
                particle_labels = self._labels[np.isin(self._labels, labels)]
                positions = np.full(len(is_distinct), -1)
                positions[labels[used]] = range(len(used))
                centers, is_linked = np.eye(len(labels))[used], is_linked[np.ix_(used, used)]
                groups = find_continua(data, centers, positions[particle_labels], is_linked)
                continua += [labels[used][group].tolist() for group in groups]
        return continua

    def _project_batch(self, residuals: WhitenedResidualBatch) -> tuple[Array, Array]:
        """Return the overlaps (B, M) and Gram matrices (B, M, M) of the group's differences."""
        estimates = residuals.estimates
        members = self._priors.group_members[self._priors.class_group[estimates.labels]]
        slices = [
            residuals.projector.extract_slices(
                labels, estimates.poses.rotations, residuals.batch.sampling
            )
            for labels in np.maximum(members.T, 0)
        ]
        predictions = np.stack(slices, axis=1) * residuals.transfer[:, None]
        differences = residuals.remove_nuisances(predictions - residuals.predicted[:, None])
        differences = differences.view(np.float32)
        overlaps = differences @ residuals.residual.view(np.float32)[..., None]
        return overlaps[..., 0], differences @ differences.swapaxes(1, 2)


def compute_realigned_gains(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    merged: EMState,
    particle_indices: Array,
) -> Array:
    """Return log-likelihood ratios (N,) of `state` to `merged`, with a pose search under each.

    An uncertain pose partly fits the noise of its class's map, so a test at fixed poses is biased
    towards that class. The ratios are 0 outside `particle_indices`.
    """
    random_key = len(state.history)
    search = CoarseToFineSearch(random_key)
    separate_log_likelihoods, merged_log_likelihoods = (
        evaluate_particles(
            particles, config, executor, s.model, search, s.estimates, particle_indices, random_key
        )[1]
        for s in (state, merged)
    )
    return separate_log_likelihoods - merged_log_likelihoods


def compute_class_quality(estimates: ParticleEstimates, particle_indices: Array) -> Array:
    """Return (K,) in [0, 1]: each class's mean inlier log-ratio, relative to a good class's."""
    labels = estimates.labels[particle_indices]
    class_count = estimates.posteriors.shape[1]
    sizes = np.maximum(np.bincount(labels, minlength=class_count), 1)
    means = np.bincount(labels, estimates.inlier_log_ratio[particle_indices], class_count) / sizes
    reference = np.quantile(means[labels], thresholds.QUALITY_REFERENCE_QUANTILE)
    return np.clip(means / max(reference, thresholds.MIN_QUALITY_REFERENCE), 0, 1)
