"""A mixture of classes in a subspace of maps, and its maximum-likelihood fit.

A particle reduces to its overlaps g and Gram matrix G with R basis maps (see `em.ppca`), and a
class is a point c, with the log-likelihood cᵀg - cᵀG c / 2. Each particle has its own G, because a
view can hide a component. The Gaussian mixtures of scikit-learn cannot express that.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Callable

import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax

from ...backend.executor import Executor, Result
from ...backend.kernels import Array

_CENTER_PRECISION = 1e-2  # of one particle; defines the centre of an empty class
_CHUNK_SIZE = 4096  # particles; their Gram matrices stay in the cache for several operations


@dataclass(frozen=True)
class LatentData:
    """The overlaps (N, R) and Gram matrices (N, R, R) of N particles, in single precision.

    The threads of an `executor` share the work, which does not change any result.
    """

    overlaps: Array
    grams: Array
    executor: Executor | None = None

    def __len__(self) -> int:
        return len(self.overlaps)

    def __getitem__(self, index: Any) -> LatentData:
        return LatentData(self.overlaps[index], self.grams[index], self.executor)

    @property
    def rank(self) -> int:
        return self.overlaps.shape[1]

    def map_chunks(self, function: Callable[[LatentData], Result]) -> list[Result]:
        """Apply `function` to successive chunks of the particles, which have no executor."""
        data = replace(self, executor=None)
        chunks = [
            data[start : start + _CHUNK_SIZE] for start in range(0, len(self) or 1, _CHUNK_SIZE)
        ]
        if self.executor is None or len(chunks) == 1:
            return list(map(function, chunks))
        return self.executor.map_to_list(function, chunks)

    def sum_chunks(self, function: Callable[[LatentData], tuple[Any, ...]]) -> list[Array]:
        """Return the sums, in double precision, of the terms that `function` gives for a chunk."""
        return [np.sum(terms, axis=0, dtype=float) for terms in zip(*self.map_chunks(function))]

    def change_basis(self, matrix: Array) -> LatentData:
        """Return the data in the basis W · `matrix`, for a `matrix` (R, R')."""
        matrix = matrix.astype(np.float32)
        grams = np.concatenate(self.map_chunks(lambda chunk: matrix.T @ chunk.grams @ matrix))
        return LatentData(self.overlaps @ matrix, grams, self.executor)

    def compute_whitening(self) -> Array:
        """Return the upper triangular change of basis (R, R) after which the mean G is I."""
        mean = self.grams.mean(axis=0, dtype=float)
        ridge = np.diag(1e-3 * np.diag(mean) + 1e-30)
        return np.linalg.inv(np.linalg.cholesky(mean + ridge)).T

    def subtract_coordinates(self, coordinates: Array) -> Array:
        """Return the overlaps (N, R) that remain after `coordinates` (N, R) or (R,)."""
        return self.overlaps - (self.grams @ coordinates.astype(np.float32)[..., None])[..., 0]

    def score_centers(self, centers: Array) -> Array:
        """Return the log-likelihoods (K, N) of `centers` (K, R), relative to the origin's."""
        centers = centers.astype(np.float32)
        products = (centers[:, :, None] * centers[:, None]).reshape(len(centers), -1)
        return centers @ self.overlaps.T - products / 2 @ self.grams.reshape(-1, self.rank**2).T

    def sum_weighted(self, weights: Array) -> tuple[Array, Array]:
        """Return Σ w g, (K, R), and Σ w G, (K, R, R), for `weights` (K, N)."""
        weights = weights.astype(np.float32, copy=False)
        return weights @ self.overlaps, np.tensordot(weights, self.grams, 1)

    def solve_centers(self, weights: Array) -> Array:
        """Return the most likely centres (K, R) of the particles with `weights` (K, N)."""
        return solve_centers(*self.sum_weighted(weights))

    def marginalize_variation(self, covariance: Array) -> tuple[LatentData, Array]:
        """Integrate out a Gaussian displacement with `covariance` Σ (R, R) from every class.

        Returns (I + G Σ)⁻¹ g and (I + G Σ)⁻¹ G, for which classes are points again, and the part
        (N,) of the log-likelihood that does not depend on the class.
        """
        if not covariance.any():
            return self, np.zeros(len(self), np.float32)
        covariance = covariance.astype(np.float32)

        def marginalize_chunk(chunk: LatentData) -> tuple[Array, Array, Array]:
            factors = np.eye(self.rank, dtype=np.float32) + chunk.grams @ covariance
            inverses = np.linalg.inv(factors)
            overlaps = (inverses @ chunk.overlaps[..., None])[..., 0]
            energy = np.sum(chunk.overlaps @ covariance * overlaps, axis=1)
            return overlaps, inverses @ chunk.grams, (energy - np.linalg.slogdet(factors)[1]) / 2

        overlaps, grams, offsets = map(np.concatenate, zip(*self.map_chunks(marginalize_chunk)))
        return LatentData(overlaps, grams, self.executor), offsets


def solve_centers(overlap_sums: Array, gram_sums: Array) -> Array:
    """Return the most likely centres (K, R), given Σ w g, (K, R), and Σ w G, (K, R, R)."""
    matrices = gram_sums + _CENTER_PRECISION * np.eye(gram_sums.shape[-1])
    return np.linalg.solve(matrices, overlap_sums[..., None])[..., 0]


@dataclass(frozen=True)
class LatentMixture:
    """K classes with `centers` (K, R) and `fractions` (K,). The mean G of the data is about I."""

    centers: Array
    fractions: Array

    def __len__(self) -> int:
        return len(self.fractions)

    @classmethod
    def from_posteriors(cls, data: LatentData, posteriors: Array) -> LatentMixture:
        """Return the M-step for `posteriors` (K, N), which may come from another basis."""
        sizes = posteriors.sum(axis=1, dtype=float) + 1
        return cls(data.solve_centers(posteriors), sizes / sizes.sum())

    def evaluate_particles(self, data: LatentData) -> tuple[Array, Array]:
        """Return the posteriors (K, N), and the log-likelihoods (N,) relative to the origin's."""
        posteriors, log_likelihoods = zip(*data.map_chunks(self._evaluate_chunk))
        return np.hstack(posteriors), np.concatenate(log_likelihoods)

    def _evaluate_chunk(self, data: LatentData) -> tuple[Array, Array]:
        scores = data.score_centers(self.centers)
        scores += np.log(self.fractions).astype(np.float32)[:, None]
        maxima = scores.max(axis=0)
        # The lower bound avoids subnormal numbers, with which matrix products are very slow.
        weights = np.exp(np.maximum(scores - maxima, -40))
        totals = weights.sum(axis=0)
        return weights / totals, maxima + np.log(totals)

    def _sum_statistics(self, data: LatentData) -> tuple[Any, ...]:
        """Return the log-likelihood, and Σ γ (K,), Σ γ g and Σ γ G for the posteriors γ."""
        posteriors, log_likelihoods = self._evaluate_chunk(data)
        sizes = posteriors.sum(axis=1)
        return log_likelihoods.sum(dtype=float), sizes, *data.sum_weighted(posteriors)

    def compute_log_likelihood(self, data: LatentData) -> float:
        return float(self.evaluate_particles(data)[1].sum(dtype=float))

    def fit_parameters(self, data: LatentData, iteration_count: int = 20) -> LatentMixture:
        """Maximise the likelihood from this start, with a pseudo-count of 1 for each class.

        L-BFGS is used because EM needs hundreds of iterations if the classes overlap.
        """
        scales = np.sqrt(len(data) * self.fractions + 1)[:, None]

        def decode_parameters(parameters: Array) -> LatentMixture:
            table = parameters.reshape(len(self), -1) / scales
            return LatentMixture(table[:, 1:], np.maximum(softmax(table[:, 0]), 1e-12))

        def compute_loss(parameters: Array) -> tuple[float, Array]:
            mixture = decode_parameters(parameters)
            centers, fractions = mixture.centers, mixture.fractions
            log_likelihood, sizes, overlap_sums, gram_sums = data.sum_chunks(
                mixture._sum_statistics
            )
            log_prior = np.log(fractions).sum() - _CENTER_PRECISION * np.sum(centers**2) / 2
            sizes += 1
            slopes = overlap_sums - (gram_sums @ centers[..., None])[..., 0]
            gradient = np.column_stack(
                [sizes - sizes.sum() * fractions, slopes - _CENTER_PRECISION * centers]
            )
            return -float(log_likelihood) - log_prior, -(gradient / scales).ravel()

        start = (np.column_stack([np.log(self.fractions), self.centers]) * scales).ravel()
        options = {"maxfun": iteration_count, "maxls": 5, "ftol": 0, "gtol": 0.02}
        result = minimize(compute_loss, start, jac=True, method="L-BFGS-B", options=options)
        return decode_parameters(result.x)

    def add_class(self, center: Array, fraction: float) -> LatentMixture:
        fractions = np.append((1 - fraction) * self.fractions, fraction)
        return LatentMixture(np.vstack([self.centers, center]), fractions)

    def split_class(self, label: int, step: Array) -> LatentMixture:
        """Replace a class by two equal ones, at ± `step` (R,) from its centre."""
        is_parent = np.arange(len(self)) == label
        fractions = self.fractions / (1 + is_parent)
        centers = np.vstack([self.centers - np.outer(is_parent, step), self.centers[label] + step])
        return LatentMixture(centers, np.append(fractions, fractions[label]))

    def merge_classes(self, first: int, second: int) -> LatentMixture:
        """Replace two classes by one at their mean, which comes last."""
        pair = [first, second]
        weights = self.fractions[pair]
        centers = np.vstack([np.delete(self.centers, pair, 0), weights @ self.centers[pair]])
        centers[-1] /= weights.sum()
        return LatentMixture(centers, np.append(np.delete(self.fractions, pair), weights.sum()))

    def sort_by_size(self) -> LatentMixture:
        order = np.argsort(-self.fractions, kind="stable")
        return replace(self, centers=self.centers[order], fractions=self.fractions[order])

    def estimate_fraction_errors(self, data: LatentData, directions: Array) -> Array:
        """Return the standard errors (K,) of the fractions, if the centres are uncertain too.

        The centres may move along `directions` (R, R'), in which the mean G is I. The Fisher
        information is the sum of the outer products of the particles' gradients.
        """
        posteriors = self.evaluate_particles(data)[0]
        fractions = self.fractions[:, None]
        gradients = np.vstack(
            [posteriors - fractions.astype(np.float32)]
            + [
                weights * (data.subtract_coordinates(center) @ directions.astype(np.float32)).T
                for weights, center in zip(posteriors, self.centers)
            ]
        )
        # The unit precision is that of the pseudo-counts, and of a centre that one particle fixes.
        information = gradients @ gradients.T + np.eye(len(gradients))
        logit_covariance = np.linalg.inv(information)[: len(self), : len(self)]
        jacobian = np.diag(self.fractions) - fractions * fractions.T
        return np.sqrt(np.maximum(np.diag(jacobian @ logit_covariance @ jacobian), 0))

    def compute_excess_scatter(self, data: LatentData) -> Array:
        """Return Σ γ (e eᵀ - G), (K, R, R), for the residual overlaps e = g - G c of each class.

        Its expectation is 0 for a class without variation, and it is twice the gradient of the
        log-likelihood with respect to that class's covariance.
        """

        def sum_chunk(chunk: LatentData) -> tuple[Array]:
            posteriors = self._evaluate_chunk(chunk)[0]
            scatter = -chunk.sum_weighted(posteriors)[1]
            for label, (weights, center) in enumerate(zip(posteriors, self.centers)):
                is_member = weights > 1e-4
                residuals = chunk[is_member].subtract_coordinates(center)
                scatter[label] += residuals.T * weights[is_member] @ residuals
            return (scatter,)

        return data.sum_chunks(sum_chunk)[0]
