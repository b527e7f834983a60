"""The extended nearest neighbour classifier (Tang and He 2015)."""

from __future__ import annotations

import numpy as np
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors

from ...backend.executor import Executor
from ...backend.kernels import Array, in_batches


def classify_by_extended_neighbors(
    examples: Array, labels: Array, queries: Array, neighbor_count: int, executor: Executor
) -> Array:
    """Label each of `queries` (Q, d) so that adding it maximises the total class coherence.

    A class's coherence is the fraction of its members' nearest neighbours inside it. A query
    adds its own neighbours, and displaces the last neighbour of each example that it is closer to.
    `examples` is (N, d), and `labels` (N,) is zero-based.
    """
    distances, neighbors = NearestNeighbors(n_neighbors=neighbor_count).fit(examples).kneighbors()
    one_hot = np.eye(labels.max() + 1)[labels]
    is_same_class = labels[neighbors] == labels[:, None]
    sizes = one_hot.sum(axis=0)
    coherence = is_same_class.sum(axis=1) @ one_hot / (sizes * neighbor_count)

    def classify_batch(batch: Array) -> Array:
        query_distances = cdist(batch, examples)
        nearest = np.argpartition(query_distances, neighbor_count - 1, axis=1)[:, :neighbor_count]
        neighbor_votes = one_hot[nearest].sum(axis=1)
        query, example = np.nonzero(query_distances < distances[:, -1])
        # The displaced neighbours of another class, and those of the same class.
        displaced = np.zeros((2, *neighbor_votes.shape))
        np.add.at(displaced, (is_same_class[example, -1].astype(int), query, labels[example]), 1)
        coherence_change = (displaced[0] + neighbor_votes - neighbor_count * coherence) / (
            (sizes + 1) * neighbor_count
        )
        return np.argmax(coherence_change + displaced[1] / (sizes * neighbor_count), axis=1)

    return np.concatenate(
        [np.zeros(0, int), *executor.map_distributed(classify_batch, in_batches(queries, 512))]
    )
