"""The positions of particles on a manifold."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...em.selection.latent_mixture import LatentData
from .manifold import Manifold

_BLOCK_SIZE = 2048  # particles; bounds the memory of their posteriors


@dataclass(frozen=True)
class Embedding:
    """Summaries of each particle's posterior over the nodes.

    Attributes
    ----------
    coordinates
        (N, R) posterior means in the subspace.
    positions, errors
        (N, dimensions) posterior means and standard deviations of `get_node_positions`.
    best_nodes, drawn_nodes
        (N,) the most probable node, and a node drawn from the posterior.
    """

    coordinates: Array
    positions: Array
    errors: Array
    best_nodes: Array
    drawn_nodes: Array

    @classmethod
    def from_particles(
        cls, manifold: Manifold, data: LatentData, executor: Executor, rng: np.random.Generator
    ) -> Embedding:
        """Evaluate all particles of `data`. Collective."""
        node_positions, variates = get_node_positions(manifold), rng.random(len(data))

        def summarize_block(rows: slice) -> tuple[Array, ...]:
            posteriors = manifold.mixture.evaluate_particles(data[rows])[0].T
            best = posteriors.argmax(axis=1)
            offsets = node_positions - node_positions[best, None]
            if manifold.grid.is_closed:
                offsets = (offsets + 0.5) % 1 - 0.5
            mean, square = (np.einsum("nk,nkd->nd", posteriors, offsets**p) for p in (1, 2))
            positions = node_positions[best] + mean
            drawn = np.sum(np.cumsum(posteriors[:, :-1], axis=1) < variates[rows, None], axis=1)
            return (
                posteriors @ manifold.centers.astype(np.float32),
                positions % 1 if manifold.grid.is_closed else positions,
                np.sqrt(np.maximum(square - mean**2, 0)),
                best,
                drawn,
            )

        rows = [np.s_[start : start + _BLOCK_SIZE] for start in range(0, len(data), _BLOCK_SIZE)]
        blocks = executor.map_distributed(summarize_block, rows)
        return cls(*map(np.concatenate, zip(*blocks)))


def get_node_positions(manifold: Manifold) -> Array:
    """Return (K, dimensions) in (0, 1). On a curve, this is the fraction of its length."""
    return ((manifold.grid.indices + 0.5) / manifold.grid.shape).astype(np.float32)


def choose_bin_centers(manifold: Manifold, first_nodes: Array, count: int) -> Array:
    """Return up to `count` nodes: `first_nodes`, then each time the occupied node farthest away."""
    is_occupied = manifold.weights > 0.05 / len(manifold.weights)
    nodes = list(first_nodes)
    distances = manifold.distances[nodes].min(axis=0) * is_occupied
    while len(nodes) < count and distances.max() > 0:
        nodes.append(distances.argmax())
        distances = np.minimum(distances, manifold.distances[nodes[-1]])
    return np.array(nodes)
