"""Self-organising maps of points (N, d): Kohonen's, and KerDenSOM (Pascual-Montano et al. 2001)."""

from __future__ import annotations

import numpy as np
from scipy.sparse.csgraph import laplacian
from scipy.special import softmax

from ...backend.kernels import Array, in_batches, kernel

_SAMPLE_SIZE = 20_000  # points
_REGULARIZATION_SCHEDULE = np.geomspace(1, 0.05, 10)  # times the points per node
_ITERATIONS_PER_STAGE = 15
_VARIANCE_TOLERANCE = 1e-4  # relative change
_STEPS_PER_NODE = 2000


def fit_kohonen_map(points: Array, grid_shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Return the nodes (columns · rows, d), in row-major order, of an online Kohonen map."""
    nodes = _initialize_nodes(points, grid_shape)
    step_count = _STEPS_PER_NODE * grid_shape[0] * grid_shape[1]
    learning_rates = np.geomspace(0.1, 0.003, step_count)
    radii = np.geomspace(max(grid_shape) / 2, 0.4, step_count)
    order = rng.integers(len(points), size=step_count)
    _update_nodes(
        np.ascontiguousarray(points),
        order,
        learning_rates,
        radii,
        _compute_squared_grid_distances(grid_shape),
        nodes,
    )
    return nodes


def fit_kerdensom(points: Array, grid_shape: tuple[int, int], rng: np.random.Generator) -> Array:
    """Return the nodes (columns · rows, d) as means of Gaussians with a grid smoothness prior."""
    points = points[rng.permutation(len(points))[:_SAMPLE_SIZE]].astype(float)
    nodes = _initialize_nodes(points, grid_shape)
    sum_of_squares = np.sum(points**2)
    grid_laplacian = laplacian((_compute_squared_grid_distances(grid_shape) == 1).astype(float)) / 4
    variance = np.mean((points - nodes[find_nearest_nodes(points, nodes)]) ** 2) + 1e-30
    for regularization in _REGULARIZATION_SCHEDULE * len(points) / len(nodes):
        for _ in range(_ITERATIONS_PER_STAGE):
            posteriors = softmax(_compute_similarities(points, nodes) / variance, axis=1)
            normal_matrix = np.diag(posteriors.sum(axis=0)) + regularization * grid_laplacian
            sums = posteriors.T @ points
            nodes = np.linalg.solve(normal_matrix, sums)
            # At the solution, this equals the squared error plus the smoothness penalty.
            loss = sum_of_squares - np.sum(nodes * sums)
            previous_variance, variance = variance, max(loss, 1e-9 * sum_of_squares) / points.size
            if abs(variance / previous_variance - 1) < _VARIANCE_TOLERANCE:
                break
    return nodes


def find_nearest_nodes(points: Array, nodes: Array) -> Array:
    """Return the index (N,) of the node that is nearest to each point."""
    batches = in_batches(points, 4096)
    return np.concatenate([_compute_similarities(batch, nodes).argmax(axis=1) for batch in batches])


def _compute_similarities(points: Array, nodes: Array) -> Array:
    """Return -|point - node|² / 2, (N, nodes), up to a constant for each point."""
    return points @ nodes.T - np.sum(nodes**2, axis=1) / 2


def _get_grid_coordinates(grid_shape: tuple[int, int]) -> Array:
    """Return the column and row (nodes, 2) of each node."""
    return np.indices(grid_shape[::-1]).reshape(2, -1)[::-1].T.astype(float)


def _compute_squared_grid_distances(grid_shape: tuple[int, int]) -> Array:
    return np.sum(
        (_get_grid_coordinates(grid_shape)[:, None] - _get_grid_coordinates(grid_shape)) ** 2,
        axis=2,
    )


def _initialize_nodes(points: Array, grid_shape: tuple[int, int]) -> Array:
    """Spread the grid over the first two principal axes, its longer side along the first."""
    sample = points[:: -(-len(points) // _SAMPLE_SIZE)]
    eigenvalues, axes = np.linalg.eigh(np.atleast_2d(np.cov(sample.T)))
    scaled_axes = (axes * np.sqrt(np.abs(eigenvalues))).T[::-1][:2]
    coordinates = (
        (_get_grid_coordinates(grid_shape) - _get_grid_coordinates(grid_shape).mean(axis=0))
        * 3
        / grid_shape
    )
    return (
        sample.mean(axis=0)
        + coordinates[:, np.argsort(grid_shape)[::-1][: len(scaled_axes)]] @ scaled_axes
    )


@kernel
def _update_nodes(
    points: Array,
    order: Array,
    learning_rates: Array,
    radii: Array,
    squared_grid_distances: Array,
    nodes: Array,
) -> None:
    for step, point_index in enumerate(order):
        point, winner, min_distance = points[point_index], 0, np.inf
        for node_index, node in enumerate(nodes):
            squared_distance = 0.0
            for axis in range(len(point)):
                squared_distance += (point[axis] - node[axis]) ** 2
            if squared_distance < min_distance:
                winner, min_distance = node_index, squared_distance
        for node_index, node in enumerate(nodes):
            step_size = learning_rates[step] * np.exp(
                -squared_grid_distances[winner, node_index] / (2 * radii[step] ** 2)
            )
            for axis in range(len(point)):
                node[axis] += step_size * (point[axis] - node[axis])
