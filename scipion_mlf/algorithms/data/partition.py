"""Partition of a data set into half sets and cross-validation folds, by independent unit."""

from __future__ import annotations

from typing import Iterable

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from ..backend.kernels import Array

CV_FOLD_COUNT = 4  # Folds 0 and 1 form half set 0; folds 2 and 3 form half set 1.
_FOLDS = np.arange(CV_FOLD_COUNT)
HALF_SET_FOLDS = np.arange(2)[:, None] == _FOLDS // (CV_FOLD_COUNT // 2)  # (2, folds) indicator
TRAINING_FOLDS = _FOLDS[:, None] != _FOLDS  # (folds, folds): those that give each fold's maps


def get_half_sets(cv_fold_indices: Array) -> Array:
    """Return the half set, 0 or 1, that contains each of `cv_fold_indices`."""
    return cv_fold_indices // (CV_FOLD_COUNT // 2)


def assign_cv_folds(unit_labels: Array, half_sets: Array | None, rng: np.random.Generator) -> Array:
    """Assign each particle to a random cross-validation fold.

    Parameters
    ----------
    unit_labels : (N,)
        Particles with equal labels are statistically dependent, and share a fold.
    half_sets : (N,) int or None
        Existing half sets, 0 or 1. A unit stays in the half set of its first particle.
    rng : numpy.random.Generator
        Source of the permutation of the units.

    Returns
    -------
    (N,) int
        Fold indices below `CV_FOLD_COUNT`.
    """
    _, first_indices, unit_indices = np.unique(unit_labels, return_index=True, return_inverse=True)
    unit_folds = rng.permutation(len(first_indices)) % CV_FOLD_COUNT
    if half_sets is not None:
        unit_folds = unit_folds % 2 + 2 * half_sets[first_indices]
    return unit_folds[unit_indices]


def merge_groups(labels: Array, other_labels: Iterable[Array], pairs: Array) -> Array:
    """Return labels (N,) of the groups that any of the labelings, or any of `pairs` (M, 2), join.

    Each group gets the smallest of its `labels`, so they are unchanged if nothing is merged.
    """
    edges = [pairs]
    for labeling in (labels, *other_labels):
        _, first_indices, inverse = np.unique(labeling, return_index=True, return_inverse=True)
        edges.append(np.column_stack([np.arange(len(labels)), first_indices[inverse]]))
    sources, targets = np.concatenate(edges).T
    graph = coo_matrix((np.ones(len(sources), bool), (sources, targets)), [len(labels)] * 2)
    group_count, groups = connected_components(graph, directed=False)
    min_labels = np.full(group_count, labels.max())
    np.minimum.at(min_labels, groups, labels)
    return min_labels[groups]
