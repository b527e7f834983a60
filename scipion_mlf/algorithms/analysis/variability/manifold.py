"""A smooth curve or surface in a subspace of maps, and its maximum-likelihood fit.

It is a mixture of closely spaced classes, the nodes, whose centres are a smooth function on a grid:
a generative topographic mapping with free weights, in which each particle has its own Gram matrix.
The data are whitened, so lengths are in standard errors of one particle's coordinate.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.linalg
from scipy.interpolate import interp1d
from scipy.sparse.csgraph import dijkstra
from scipy.spatial.distance import cdist

from ...backend.kernels import Array
from ...em.selection.latent_mixture import LatentData, LatentMixture
from .node_grid import NodeGrid

NODE_SPACING = 0.6  # standard errors; a sum over such nodes equals the integral
_CURVE_NODE_RANGE = (48, 480)
_NODE_COUNT_STEP = 16  # so that successive fits reuse the basis of their grid
_TAIL_FRACTION = 0.002  # of the particles, at each end of an open curve; they may be outliers
_END_MARGIN = 0.04  # of the length, by which an open curve extends beyond those tails
_BENDING_PENALTY = 0.003  # of the particles, on the last term; it straightens empty regions
_PSEUDOCOUNT = 2  # particles, shared by all nodes


def get_max_term_count(particle_count: int) -> int:
    """Return the largest J for which J terms in J components have an error of 1/2 noise sigma.

    With more, the curve would follow the noise of its own particles, which then form false modes.
    The count is odd, to keep the sine and the cosine of each harmonic together.
    """
    return int(np.sqrt(particle_count) / 2) | 1


@dataclass(frozen=True)
class Manifold:
    """Nodes with `centers` (K, R) and `weights` (K,), from `term_count` functions of `grid`."""

    grid: NodeGrid
    centers: Array
    weights: Array
    term_count: int

    @property
    def mixture(self) -> LatentMixture:
        return LatentMixture(self.centers, self.weights)

    @cached_property
    def edge_lengths(self) -> Array:
        """(E,): the lengths of `NodeGrid.get_edges`."""
        first, second = self.centers[self.grid.get_edges().T]
        return np.linalg.norm(second - first, axis=1)

    @cached_property
    def distances(self) -> Array:
        """(K, K): the geodesic distances between the nodes."""
        return dijkstra(self.grid.create_graph(self.edge_lengths), directed=False)

    def compute_node_sizes(self) -> Array:
        """Return the length or area (K,) that each node represents."""
        tangents = self.grid.compute_tangents(self.centers)
        return np.sqrt(np.maximum(np.linalg.det(tangents @ tangents.swapaxes(1, 2)), 1e-12))

    def compute_covariance(self) -> Array:
        """Return the covariance (R, R) of the centres under their weights."""
        offsets: Array = self.centers - self.weights @ self.centers
        return offsets.T * self.weights @ offsets

    def compute_detour_fraction(self, max_chord: float, min_ratio: float) -> float:
        """Return the weight of the nodes from which the manifold makes a detour to a nearby node.

        That node is within `max_chord`, but `min_ratio` times as far along the manifold.
        """
        chords = cdist(self.centers, self.centers)
        is_detour = (chords < max_chord) & (self.distances > min_ratio * chords + NODE_SPACING)
        return float(self.weights @ is_detour.any(axis=1))

    def solve_centers(self, data: LatentData, posteriors: Array) -> Manifold:
        """Return the M-step for `posteriors` (K, N), which may come from another basis."""
        functions, energies = self.grid.get_basis(self.term_count)
        count, rank = len(energies), data.rank
        overlap_sums, gram_sums = data.sum_weighted(posteriors)
        products = (functions[:, :, None] * functions[:, None]).reshape(len(functions), -1)
        blocks = (products.T @ gram_sums.reshape(len(functions), -1)).reshape(
            count, count, rank, rank
        )
        matrix = blocks.swapaxes(1, 2).reshape(count * rank, -1)
        penalties = _BENDING_PENALTY * len(data) * energies / (energies[-1] or 1) + 0.01
        matrix[np.diag_indices_from(matrix)] += penalties.repeat(rank)
        factor = scipy.linalg.cho_factor(matrix, overwrite_a=True, check_finite=False)
        coefficients = scipy.linalg.cho_solve(factor, (functions.T @ overlap_sums).ravel())
        sizes = posteriors.sum(axis=1, dtype=float) + _PSEUDOCOUNT / len(functions)
        centers = functions @ coefficients.reshape(count, rank)
        return replace(self, centers=centers, weights=sizes / sizes.sum())

    def fit_parameters(self, data: LatentData, iteration_count: int) -> Manifold:
        """Run EM. A curve is resampled at equal steps before and after."""
        manifold = self.resample_curve()
        for _ in range(iteration_count):
            manifold = manifold.solve_centers(data, manifold.mixture.evaluate_particles(data)[0])
        return manifold.resample_curve()

    def resample_curve(self) -> Manifold:
        """Return the same distribution on nodes at equal arc lengths. A surface is unchanged."""
        if self.grid.dimensions > 1:
            return self
        is_closed = self.grid.is_closed
        arc = np.append(0, np.cumsum(self.edge_lengths + 1e-9))
        nodes = np.arange(len(arc)) % len(self.grid)
        masses = np.append(0, np.cumsum(self.weights[nodes[:-1]] + self.weights[nodes[1:]]))
        masses /= masses[-1]
        start, stop = 0, arc[-1]
        if not is_closed:
            start, stop = np.interp([_TAIL_FRACTION, 1 - _TAIL_FRACTION], masses, arc)
            start, stop = np.array([start, stop]) + _END_MARGIN * (stop - start) * np.array([-1, 1])
        count = _NODE_COUNT_STEP * np.ceil((stop - start) / NODE_SPACING / _NODE_COUNT_STEP)
        count = int(np.clip(count, *_CURVE_NODE_RANGE))
        bounds = np.linspace(start, stop, count + 1)
        locate_centers = interp1d(arc, self.centers[nodes], axis=0, fill_value="extrapolate")
        # The lower bound lets EM move particles into the margins.
        weights = np.maximum(np.diff(np.interp(bounds, arc, masses)), 0.01 / count)
        centers = locate_centers((bounds[:-1] + bounds[1:]) / 2)
        grid = NodeGrid((count,), is_closed)
        return Manifold(grid, centers, weights / weights.sum(), self.term_count)
