"""The density of conformations on a manifold, deconvolved from each particle's own error.

The logarithm of the density is a smooth function that maximises the particles' marginal
likelihood, with a bending penalty that is chosen by cross-validation.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.sparse.csgraph import connected_components, dijkstra
from scipy.special import softmax

from ...backend.kernels import Array
from ...em.selection.latent_mixture import LatentData
from .manifold import Manifold, get_max_term_count

_TERM_COUNTS = {1: 41, 2: 100}  # by dimensions
_PENALTIES = 10.0 ** np.arange(4, -5, -1)  # nats, for the smoothest curved term at an RMS of 1
_MIN_PENALTY_GAIN = 1  # nats, for a weaker penalty to be preferred
_RIDGE = 0.01  # nats; bounds the slope of the logarithm in an empty region
# Arc length is only roughly proportional to an angle, and errors of the poses add ripples, so the
# density of a uniform motion varies by tens of percent.
_MIN_PROMINENCE = 2  # ratio of a mode's density to that of its saddle: a barrier of 0.7 kT
_MIN_PROMINENCE_Z = 3.5  # standard errors
_MIN_POPULATION = 0.01  # of the particles; fewer may be outliers
_BASELINE_QUANTILE = 0.15  # of the particles' densities, which an only mode must exceed
_PATH_TAIL_FRACTION = 0.025  # of the particles, beyond each end of an open path


class Mode(NamedTuple):
    node: int
    population: float  # of its basin
    population_error: float


@dataclass(frozen=True)
class Landscape:
    """The deconvolved distribution.

    Attributes
    ----------
    manifold
        Has the deconvolved weights.
    density
        (K,) probability per unit length or area.
    modes
        The significant maxima, the most populated first. A uniform density has none.
    """

    manifold: Manifold
    density: Array
    modes: list[Mode]

    @classmethod
    def from_particles(cls, manifold: Manifold, data: LatentData) -> Landscape:
        """Estimate the density on the nodes of `manifold`, from `data` in a random order."""
        sizes = manifold.compute_node_sizes()
        likelihoods = replace(manifold, weights=sizes).mixture.evaluate_particles(data)[0]
        # Finer ripples come from the errors of the maps, which attract particles to some positions.
        dimensions = manifold.grid.dimensions
        term_count = min(dimensions * get_max_term_count(len(data)), _TERM_COUNTS[dimensions])
        functions, energies = manifold.grid.get_basis(term_count)
        model = _DensityModel(functions[:, 1:], energies[1:] / energies[energies > 0][0], sizes)
        penalty, start = model.select_penalty(likelihoods)
        coefficients = model.fit_coefficients(likelihoods, penalty, start)
        weights = np.maximum(model.compute_weights(coefficients), 1e-12)
        manifold = replace(manifold, weights=weights)
        covariance = model.compute_covariance(likelihoods, penalty, coefficients)
        density = weights / sizes
        return cls(manifold, density, _find_modes(manifold, density, model.functions, covariance))

    def find_path(self) -> Array:
        """Return the nodes, in order, of the path of highest density. It may be closed."""
        manifold, grid = self.manifold, self.manifold.grid
        nodes = np.arange(len(grid))
        if grid.is_closed:
            return nodes
        if grid.dimensions == 1:
            first, last = _find_tails(nodes, manifold.weights)
            return nodes[first : max(last, first + 1) + 1]
        if len(self.modes) > 1:
            nodes = np.array([mode.node for mode in self.modes])
            separations = manifold.distances[np.ix_(nodes, nodes)]
            first, last = nodes[list(np.unravel_index(separations.argmax(), separations.shape))]
        else:  # the densest node in each tail of the principal axis
            values = manifold.centers @ np.linalg.eigh(manifold.compute_covariance())[1][:, -1]
            low, high = values[_find_tails(values, manifold.weights)]
            first, last = (
                np.argmax(self.density * tail) for tail in (values <= low, values > high)
            )
        costs = manifold.edge_lengths / self.density[grid.get_edges()].mean(axis=1)
        _, predecessors = dijkstra(grid.create_graph(costs), False, last, return_predecessors=True)
        path = [first]
        while path[-1] != last:
            path.append(predecessors[path[-1]])
        return np.array(path)

    def choose_frame_nodes(self, frame_count: int) -> Array:
        """Return nodes at about equal distances along `find_path`."""
        path = self.find_path()
        if self.manifold.grid.is_closed:
            return path[np.arange(frame_count) * len(path) // frame_count]
        arc = np.append(0, np.cumsum(self.manifold.distances[path[:-1], path[1:]]))
        return path[np.abs(arc - np.linspace(0, arc[-1], frame_count)[:, None]).argmin(axis=1)]


def _find_tails(values: Array, weights: Array) -> Array:
    """Return the nodes (2,) at which the lower and the upper tail of `values` (K,) begin."""
    order = np.argsort(values)
    quantiles = [_PATH_TAIL_FRACTION, 1 - _PATH_TAIL_FRACTION]
    return order[np.minimum(np.searchsorted(np.cumsum(weights[order]), quantiles), len(order) - 2)]


@dataclass(frozen=True)
class _DensityModel:
    """The density exp(`functions` · coefficients), on K nodes of `sizes` (K,).

    `likelihoods` (K, N) are the particles' posteriors under a uniform density.
    """

    functions: Array  # (K, J)
    energies: Array  # (J,)
    sizes: Array

    def compute_weights(self, coefficients: Array) -> Array:
        return softmax(self.functions @ coefficients + np.log(self.sizes))

    def evaluate_particles(self, likelihoods: Array, coefficients: Array) -> tuple[Array, Array]:
        """Return the density (K,), and the marginal likelihoods (N,) up to a constant each."""
        density = (self.compute_weights(coefficients) / self.sizes + 1e-12).astype(np.float32)
        return density, density @ likelihoods

    def fit_coefficients(self, likelihoods: Array, penalty: float, start: Array) -> Array:
        count, precisions = likelihoods.shape[1], penalty * self.energies + _RIDGE
        scales = np.sqrt(count / 4 + precisions)

        def compute_loss(parameters: Array) -> tuple[float, Array]:
            coefficients = parameters / scales
            density, marginals = self.evaluate_particles(likelihoods, coefficients)
            excess = density * (likelihoods @ (1 / marginals) - count * self.sizes)
            loss = precisions @ coefficients**2 / 2 - np.log(marginals).sum(dtype=float)
            return loss, (precisions * coefficients - excess @ self.functions) / scales

        options = {"maxfun": 60, "maxls": 5, "ftol": 0, "gtol": 0.005}
        result = minimize(
            compute_loss, start * scales, jac=True, method="L-BFGS-B", options=options
        )
        return result.x / scales

    def select_penalty(self, likelihoods: Array) -> tuple[float, Array]:
        """Return the best penalty in two-fold cross-validation, and approximate coefficients."""
        halves = [np.ascontiguousarray(likelihoods[:, start::2]) for start in (0, 1)]
        fits = [np.zeros(len(self.energies))] * 2
        best_value, best = -np.inf, (0.0, fits[0])
        for penalty in _PENALTIES:
            fits = [self.fit_coefficients(half, penalty, fit) for half, fit in zip(halves, fits)]
            value = sum(
                np.log(self.evaluate_particles(half, fit)[1]).sum(dtype=float)
                for half, fit in zip(halves[::-1], fits)
            )
            if value > best_value + _MIN_PENALTY_GAIN:
                best_value, best = value, (penalty, np.mean(fits, axis=0))
        return best

    def compute_covariance(self, likelihoods: Array, penalty: float, coefficients: Array) -> Array:
        """Return the covariance (J, J) of `coefficients`, from the particles' gradients."""
        density, marginals = self.evaluate_particles(likelihoods, coefficients)
        gradients = (self.functions.T * density).astype(np.float32) @ likelihoods / marginals
        gradients = gradients - (density * self.sizes @ self.functions)[:, None]
        return np.linalg.inv(gradients @ gradients.T + np.diag(penalty * self.energies + _RIDGE))


def _find_modes(
    manifold: Manifold, density: Array, functions: Array, covariance: Array
) -> list[Mode]:
    """Divide the nodes into basins by a watershed that merges insignificant maxima."""
    weights, graph = manifold.weights, manifold.grid.create_graph(manifold.edge_lengths)
    neighbors = (graph + graph.T).tolil().rows

    def is_prominent(peak: int, saddle: int) -> bool:
        log_ratio, step = (
            np.log(density[peak] / density[saddle]),
            np.subtract(*functions[[peak, saddle]]),
        )
        error = np.sqrt(step @ covariance @ step)
        return log_ratio > max(np.log(_MIN_PROMINENCE), _MIN_PROMINENCE_Z * error)

    def is_separate(peak: int, saddle: int) -> bool:
        # In a nearly empty saddle the error of the logarithm is large, but the gap is certain.
        is_gap = density[saddle] < 0.1 * density[peak]
        is_populated = weights[peaks == peak].sum() > _MIN_POPULATION
        return is_populated and (is_gap or is_prominent(peak, saddle))

    order = np.argsort(-density, kind="stable")
    peaks = np.full(len(density), -1)  # the maximum of each node's basin
    for node in order:
        visited = [other for other in neighbors[node] if peaks[other] >= 0]
        adjacent = sorted(set(peaks[visited]), key=lambda peak: -density[peak])
        for peak in adjacent[1:]:
            if not is_separate(peak, node):
                peaks[peaks == peak] = adjacent[0]
        peaks[node] = peaks[max(visited, key=lambda other: density[other])] if visited else node
    baseline = order[np.searchsorted(np.cumsum(weights[order]), 1 - _BASELINE_QUANTILE)]
    # An only mode must stand alone at half its height; otherwise it is one of several ripples.
    is_high = density > density.max() / _MIN_PROMINENCE
    is_alone = connected_components(graph[is_high][:, is_high], directed=False)[0] == 1
    if len(set(peaks)) == 1 and not (is_alone and is_prominent(order[0], baseline)):
        return []
    modes = []
    for peak in np.unique(peaks):
        population = weights[peaks == peak].sum()
        gradient = weights * ((peaks == peak) - population) @ functions
        error = np.sqrt(gradient @ covariance @ gradient)
        modes.append(Mode(int(peak), float(population), float(error)))
    return sorted(modes, key=lambda mode: -mode.population)
