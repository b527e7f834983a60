"""Multivariate statistical analysis: principal components under one of three metrics."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.linalg

from ...backend.kernels import Array


class MsaResult(NamedTuple):
    """The R leading principal components of N vectors of length d."""

    coordinates: Array  # (N, R)
    eigenimages: Array  # (R, d), of unit length, each with its largest value positive
    explained_variance_ratio: Array  # (R,), fractions of the total variance


def compute_msa(vectors: Array, metric: str, component_count: int) -> MsaResult:
    """Return the leading principal components of `vectors` (N, d), which are overwritten.

    `metric` ("euclidean", "chi-square" or "modulation") defines row weights r and column weights c.
    A row x becomes x / r with mass r, and distances divide each squared pixel difference by c. The
    chi-square metric gives correspondence analysis.
    """
    row_weights, column_weights = _compute_weights(vectors, metric)
    vectors /= row_weights[:, None]
    vectors -= row_weights @ vectors / row_weights.sum()
    vectors *= np.sqrt(row_weights)[:, None]
    vectors /= np.sqrt(column_weights)
    is_wide = len(vectors) < vectors.shape[1]
    component_count = min(component_count, len(vectors) - 1, vectors.shape[1])
    gram = (vectors @ vectors.T if is_wide else vectors.T @ vectors).astype(float)
    eigenvalues, axes = scipy.linalg.eigh(
        gram, subset_by_index=(len(gram) - component_count, len(gram) - 1)
    )
    axes = axes[:, ::-1].astype(np.float32)
    axes = _normalize_rows(axes.T @ vectors if is_wide else axes.T)
    axes *= np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], 1))
    coordinates = vectors @ axes.T / np.sqrt(row_weights)[:, None]
    return MsaResult(
        coordinates,
        _normalize_rows(axes * np.sqrt(column_weights)),
        eigenvalues[::-1] / np.trace(gram),
    )


def _compute_weights(vectors: Array, metric: str) -> tuple[Array, Array]:
    """Return row and column weights of mean 1. Chi-square first shifts the minimum to 0."""
    if metric == "chi-square":
        vectors -= vectors.min()
        weights = [vectors.sum(axis=axis, dtype=float) for axis in (1, 0)]
    elif metric == "modulation":
        weights = [np.sqrt(np.einsum(f"nd,nd->{kept}", vectors, vectors)) for kept in "nd"]
    else:
        weights = [np.ones(length) for length in vectors.shape]
    row_weights, column_weights = (
        np.maximum(weight / weight.mean(), 1e-6).astype(np.float32) for weight in weights
    )
    return row_weights, column_weights


def _normalize_rows(vectors: Array) -> Array:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-30)
