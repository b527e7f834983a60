"""Ward's agglomerative clustering, divisive clustering and k-means of points (N, d)."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from sklearn.cluster import BisectingKMeans, KMeans

from ...backend.kernels import Array, kernel

MAX_LEAF_COUNT = 10_000  # Ward's run time is quadratic in the leaf count
_PRECLUSTER_COUNT = 3000
_MAX_SWEEPS = 100


class Dendrogram(NamedTuple):
    linkage: Array  # (leaves - 1, 4), in SciPy's format; sizes count leaves
    leaf: Array  # (N,): each point's leaf index

    def cut_tree(self, class_count: int) -> Array:
        """Return labels (N,) of `class_count` classes, or of one per leaf if those are fewer."""
        leaf_count = len(self.linkage) + 1
        clusters = DisjointSet(range(2 * leaf_count))
        for node, pair in enumerate(
            self.linkage[: max(leaf_count - class_count, 0), :2].astype(int), leaf_count
        ):
            for child in pair.tolist():
                clusters.merge(node, child)
        return np.unique([clusters[index] for index in range(leaf_count)], return_inverse=True)[1][
            self.leaf
        ]


def build_ward_dendrogram(points: Array, seed: int) -> Dendrogram:
    """Build Ward's dendrogram. In a large set, the leaves are k-means clusters.

    SciPy's `linkage` cannot weight leaves by their sizes, and needs memory quadratic in N.
    """
    leaf = np.arange(len(points))
    if len(points) > MAX_LEAF_COUNT:
        preclustering = KMeans(
            _PRECLUSTER_COUNT, init="random", n_init=1, max_iter=4, random_state=seed
        )
        leaf = np.unique(preclustering.fit_predict(points), return_inverse=True)[1]
    merges = _find_ward_merges(*_compute_centroids(points, leaf))
    # The merges are unsorted, and identify each cluster by the index of one of its leaves.
    node_indices, sizes = np.arange(len(merges) + 1), np.ones(len(merges) + 1)
    linkage = np.empty((len(merges), 4))
    for step, (kept, removed, cost) in enumerate(merges[np.argsort(merges[:, 2], kind="stable")]):
        kept, removed = int(kept), int(removed)
        sizes[kept] += sizes[removed]
        linkage[step] = *sorted(node_indices[[kept, removed]]), np.sqrt(2 * cost), sizes[kept]
        node_indices[kept] = len(node_indices) + step
    return Dendrogram(linkage, leaf)


def refine_partition(points: Array, labels: Array) -> Array:
    """Move single points between classes while that lowers the within-class variance."""
    labels = labels.copy()
    _transfer_points(np.ascontiguousarray(points), labels, *_compute_centroids(points, labels))
    return labels


def cluster_by_bisection(points: Array, class_count: int, seed: int) -> Array:
    """Return labels (N,) from repeatedly bisecting the class with the largest sum of squares."""
    return np.array(
        BisectingKMeans(class_count, n_init=3, random_state=seed).fit_predict(points), int
    )


def cluster_by_kmeans(points: Array, class_count: int, seed: int) -> Array:
    """Return labels (N,) from the best of three k-means runs."""
    return np.array(
        KMeans(class_count, n_init=3, max_iter=100, random_state=seed).fit_predict(points), int
    )


def relabel_by_size(labels: Array) -> Array:
    """Renumber `labels` in order of decreasing class size."""
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]


def _compute_centroids(points: Array, labels: Array) -> tuple[Array, Array]:
    masses = np.bincount(labels).astype(float)
    sums = np.stack([np.bincount(labels, column) for column in points.T], axis=1)
    return sums / masses[:, None], masses


@kernel
def _compute_squared_distance(first: Array, second: Array) -> float:
    total = 0.0
    for axis in range(len(first)):
        total += (first[axis] - second[axis]) ** 2
    return total


@kernel
def _find_ward_merges(centroids: Array, masses: Array) -> Array:
    """Return merges (kept, removed, cost), by the nearest-neighbour chain algorithm."""
    leaf_count = len(masses)
    merges = np.empty((leaf_count - 1, 3))
    chain = np.zeros(leaf_count + 1, np.intp)
    heights = np.zeros(leaf_count)
    length = 0
    for step in range(leaf_count - 1):
        if length == 0:
            chain[0], length = np.argmax(masses), 1
        while True:
            last, nearest, min_cost = chain[length - 1], -1, np.inf
            previous = chain[length - 2] if length > 1 else -1
            for other in range(leaf_count):
                if masses[other] and other != last:
                    reduced_mass = masses[last] * masses[other] / (masses[last] + masses[other])
                    cost = reduced_mass * _compute_squared_distance(
                        centroids[last], centroids[other]
                    )
                    if cost < min_cost or (cost == min_cost and other == previous):
                        nearest, min_cost = other, cost
            if nearest == previous:
                break
            chain[length], length = nearest, length + 1
        length -= 2
        total = masses[last] + masses[nearest]
        centroids[nearest] += (centroids[last] - centroids[nearest]) * (masses[last] / total)
        masses[nearest], masses[last] = total, 0
        heights[nearest] = max(
            min_cost, heights[nearest], heights[last]
        )  # monotonic despite rounding
        merges[step, 0], merges[step, 1], merges[step, 2] = nearest, last, heights[nearest]
    return merges


@kernel
def _transfer_points(points: Array, labels: Array, centroids: Array, masses: Array) -> None:
    for _ in range(_MAX_SWEEPS):
        moved = False
        for index, point in enumerate(points):
            current = best = labels[index]
            if masses[current] < 2:
                continue
            min_cost = (
                masses[current]
                / (masses[current] - 1)
                * _compute_squared_distance(point, centroids[current])
            )
            for other in range(len(masses)):
                cost = (
                    masses[other]
                    / (masses[other] + 1)
                    * _compute_squared_distance(point, centroids[other])
                )
                if cost < min_cost and other != current:
                    best, min_cost = other, cost
            if best != current:
                for label, sign in ((current, -1), (best, 1)):
                    masses[label] += sign
                    centroids[label] += sign * (point - centroids[label]) / masses[label]
                labels[index], moved = best, True
        if not moved:
            return
