"""The regular grid of nodes that parameterises a curve or a surface."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np
import scipy.linalg
import scipy.sparse

from ...backend.kernels import Array

_MAX_TERM_COUNT = 100


@dataclass(frozen=True)
class NodeGrid:
    """K nodes in C order. `shape` has one axis for a curve, which may be closed, or two."""

    shape: tuple[int, ...]
    is_closed: bool = False

    def __len__(self) -> int:
        return int(np.prod(self.shape))

    @property
    def dimensions(self) -> int:
        return len(self.shape)

    @property
    def indices(self) -> Array:
        """(K, dimensions): each node's index along each axis."""
        return np.indices(self.shape).reshape(self.dimensions, -1).T

    def get_basis(self, term_count: int) -> tuple[Array, Array]:
        """Return the J smoothest functions (K, J), of mean square 1, and their bending energies.

        J is at most `term_count`. The first function is constant. On a closed curve they are the
        Fourier series, and otherwise the free vibrations of a beam or a plate.
        """
        functions, energies = _compute_bending_modes(self)
        return functions[:, :term_count], energies[:term_count]

    def get_edges(self) -> Array:
        """Return the pairs (E, 2) of adjacent nodes, including diagonal neighbours."""
        pairs = []
        for step in product((-1, 0, 1), repeat=self.dimensions):
            if step > (0,) * self.dimensions:
                targets = self.indices + step
                is_inside = np.all((targets >= 0) & (targets < self.shape), axis=1)
                nodes = np.ravel_multi_index(tuple(targets.T), self.shape, mode="wrap")
                pairs.append(np.column_stack([np.arange(len(self)), nodes]))
                pairs[-1] = pairs[-1][is_inside | self.is_closed]
        return np.concatenate(pairs)

    def create_graph(self, edge_costs: Array) -> scipy.sparse.csr_matrix:
        """Return the sparse matrix (K, K) with `edge_costs` (E,) at `get_edges`."""
        entries = np.maximum(edge_costs, 1e-12), tuple(self.get_edges().T)
        return scipy.sparse.csr_matrix(entries, (len(self), len(self)))

    def compute_tangents(self, values: Array) -> Array:
        """Return the derivatives (K, dimensions, R) of `values` (K, R) by node index."""
        if self.is_closed:
            return (np.roll(values, -1, 0) - np.roll(values, 1, 0))[:, None] / 2
        table = values.reshape(*self.shape, -1)
        slopes = [np.gradient(table, axis=axis) for axis in range(self.dimensions)]
        return np.stack(slopes, axis=-2).reshape(len(self), self.dimensions, -1)


@lru_cache(maxsize=8)
def _compute_bending_modes(grid: NodeGrid) -> tuple[Array, Array]:
    nodes = np.eye(len(grid)).reshape(*grid.shape, -1)
    if grid.is_closed:
        differences = [np.roll(nodes, 1, 0) - 2 * nodes + np.roll(nodes, -1, 0)]
    else:
        axes = product(range(grid.dimensions), repeat=2)
        differences = [np.diff(np.diff(nodes, axis=a), axis=b) for a, b in axes]
    operator = scipy.sparse.csr_matrix(np.vstack([d.reshape(-1, len(grid)) for d in differences]))
    # The linear functions are given explicitly, because their eigenvalue 0 is degenerate.
    linear = np.column_stack([np.ones(len(grid)), grid.indices])
    linear = np.linalg.qr(linear[:, : 1 if grid.is_closed else None])[0]
    bounds = linear.shape[1], min(_MAX_TERM_COUNT, len(grid)) - 1
    energies, modes = scipy.linalg.eigh((operator.T @ operator).toarray(), subset_by_index=bounds)
    return np.hstack([linear, modes]) * np.sqrt(len(grid)), np.pad(energies, (bounds[0], 0))
