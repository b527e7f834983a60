"""Statistics of a partition of particles into classes, and comparisons of partitions."""

from __future__ import annotations

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.sparse import coo_matrix

from ..backend.kernels import Array


def estimate_fraction_errors(posteriors: Array) -> Array:
    """Return standard errors (K,) of the class fractions, from `posteriors` (N, K)."""
    fractions = posteriors.mean(axis=0, dtype=float)
    return (
        fractions * (1 - fractions) / np.sqrt(np.sum((posteriors - fractions) ** 2, axis=0) + 1e-12)
    )


def compute_omega_squared(groups: Array, labels: Array, class_count: int) -> Array:
    """Return ω² (K,), the variance of each class indicator that `groups` (N,) explain."""
    table = compute_contingency_table(groups, labels, class_count)
    table = table[table.any(axis=1)]
    group_sizes, class_sizes = table.sum(axis=1, keepdims=True), table.sum(axis=0)
    total_squares = class_sizes * (1 - class_sizes / len(labels))
    within_squares = np.sum(table * (1 - table / group_sizes), axis=0)
    mean_square = within_squares / max(len(labels) - len(table), 1)
    omega_squared = (total_squares - within_squares - (len(table) - 1) * mean_square) / (
        total_squares + mean_square + 1e-12
    )
    return omega_squared * (2 * len(table) < len(labels))  # singletons would fit any labels


def compute_contingency_table(
    row_labels: Array, column_labels: Array, min_column_count: int = 0
) -> Array:
    """Count the particles with each pair of zero-based labels; unused labels keep their rows."""
    shape = row_labels.max() + 1, max(column_labels.max() + 1, min_column_count)
    return coo_matrix((np.ones(len(row_labels), int), (row_labels, column_labels)), shape).toarray()


def compute_matched_accuracy(table: Array) -> float:
    """Return the fraction of particles on the diagonal after optimal matching of classes."""
    return float(table[linear_sum_assignment(table, maximize=True)].sum() / table.sum())


def compute_adjusted_rand_index(table: Array) -> float:
    """Return the adjusted Rand index of a contingency `table`: 1 if identical, 0 by chance."""
    from sklearn.metrics import adjusted_rand_score  # slow to import; most jobs do not need it

    labels = np.indices(table.shape).reshape(2, -1).repeat(table.ravel(), axis=1)
    return float(adjusted_rand_score(*labels))


def find_consensus_classes(labels: Array) -> tuple[Array, Array]:
    """Find groups of particles that share a class in every run of `labels` (R, N).

    Returns
    -------
    source_classes
        (K, R) class of each group in each run. A group is a majority of one of these classes.
    consensus_labels
        (N,) group of each particle, largest first, or K for a particle in no group.
    """
    tuples, tuple_indices, sizes = np.unique(
        labels.T, axis=0, return_inverse=True, return_counts=True
    )
    min_class_sizes = np.min(
        [np.bincount(run)[tuples[:, run_index]] for run_index, run in enumerate(labels)], axis=0
    )
    kept = np.flatnonzero(2 * sizes > min_class_sizes)
    kept = kept[np.argsort(-sizes[kept], kind="stable")]
    new_labels = np.full(len(tuples), len(kept))
    new_labels[kept] = np.arange(len(kept))
    return tuples[kept], new_labels[tuple_indices.ravel()]
