"""The choice between discrete states, an open curve, a closed curve and a surface.

Every model is fitted to training particles, and compared on validation particles.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Iterator

import numpy as np
from scipy.spatial.distance import cdist

from ...backend.kernels import Array
from ...em.config import MIN_CLASS_GAIN
from ...em.selection.class_count import add_classes
from ...em.selection.continuum import find_continua
from ...em.selection.latent_mixture import LatentData, LatentMixture
from .landscape import Landscape
from .manifold import NODE_SPACING, Manifold, get_max_term_count
from .node_grid import NodeGrid

_MAX_TERM_COUNT = 49  # 24 harmonics of a closed curve
_TERM_GROWTH = 1.4  # factor per trial
_ITERATIONS_PER_TRIAL = 4
_MIN_TRIAL_Z = 1.5  # standard errors, by which more terms must gain
_MAX_FAILURE_COUNT = 2  # successive trials; symmetry can make one set of new terms useless
_LANDMARK_COUNT = 24  # classes through which the first curve is drawn
_LANDMARK_ITERATIONS = 12
_SURFACE_NODE_RANGE = (12, 32)  # per axis
_MIN_SURFACE_VARIANCE = 0.15  # noise variances across the curve; less gains under _MIN_GAIN
_MIN_SURFACE_RATIO = 0.03  # of the total variance; errors of pose and model can leave as much
# A detour is a chord in standard errors, and the ratio of the distance along the curve to it.
_FOLD = (4, 3)  # strands that particles cannot resolve; a circle's ratio is at most π / 2
_BEND = (6, 1.25)  # a radius of curvature under 3, or a crossing
_MAX_BENT_FRACTION = 0.05  # of the particles; with more, the curve may be wrongly connected
_MAX_FOLDED_FRACTION = 0.25  # of the particles; more indicate a curve that imitates a surface
_MAX_GAP_FRACTION = 0.05  # of a closed curve's length; a curve with a longer gap is open
_GAP_DENSITY = 0.1  # of the mean density
_MAX_STATE_COUNT = 16  # of the discrete model
_MIN_GAIN_Z = 3  # standard errors
_MIN_GAIN = 0.015  # nats per particle; what a 25 % error in one coordinate's variance gains


def is_significant_gain(
    log_likelihoods: Array, baseline: Array, min_z: float = _MIN_GAIN_Z, min_gain: float = _MIN_GAIN
) -> bool:
    """Return whether the particles' `log_likelihoods` (N,) exceed `baseline` (N,) on average."""
    gains = log_likelihoods - baseline
    return bool(gains.mean() > max(min_z * gains.std() / np.sqrt(len(gains)), min_gain))


def select_smoothness(manifold: Manifold, training: LatentData, validation: LatentData) -> Manifold:
    """Refit `manifold` with ever more terms, and return the best on `validation`."""
    best, best_values, failure_count = None, np.zeros(0), 0
    max_count = min(get_max_term_count(len(training)), _MAX_TERM_COUNT)
    while failure_count < _MAX_FAILURE_COUNT:
        manifold = manifold.fit_parameters(training, _ITERATIONS_PER_TRIAL)
        values = manifold.mixture.evaluate_particles(validation)[1]
        failure_count += 1
        if best is None or (
            is_significant_gain(values, best_values, _MIN_TRIAL_Z, 0) and not _is_folded(manifold)
        ):
            best, best_values, failure_count = manifold, values, 0
        if manifold.term_count >= max_count:
            break
        term_count = int(np.ceil(_TERM_GROWTH * manifold.term_count)) | 1
        manifold = replace(manifold, term_count=min(term_count, max_count))
    assert best is not None
    return best


def find_manifold(
    training: LatentData,
    validation: LatentData,
    covariance: Array,
    rng: np.random.Generator,
    is_subspace_complete: bool = True,
) -> Manifold | None:
    """Return the simplest manifold that no other one beats significantly on `validation`.

    The data are whitened, and `covariance` (R, R) is that of their true coordinates. A long curve
    can cross itself in too few components, so an incomplete subspace gives a clear curve or None.
    """
    variances, axes = np.linalg.eigh(covariance)
    axes = (axes * np.sqrt(np.maximum(variances, 1e-3))).T[::-1]

    def fit_candidate(manifold: Manifold) -> tuple[Manifold, Array]:
        manifold = select_smoothness(manifold, training, validation)
        return manifold, manifold.mixture.evaluate_particles(validation)[1]

    best, best_values = fit_candidate(_create_flat_manifold(axes[:1]))
    if training.rank == 1:
        return best
    for start in _propose_curves(training, axes.T @ axes, rng):
        curve, values = fit_candidate(start)
        if _is_folded(curve) or (curve.grid.is_closed and _has_gap(curve)):
            continue
        # An open curve can imitate a closed one, so the closed curve wins a tie.
        if curve.grid.is_closed:
            is_better = not is_significant_gain(best_values, values)
        else:
            is_better = is_significant_gain(values, best_values)
        if is_better:
            best, best_values = curve, values
    # A surface can gain only if the curve leaves variance, or winds through an area.
    excess = np.linalg.eigvalsh(best.mixture.compute_excess_scatter(training).sum(axis=0))[-1]
    max_excess = max(_MIN_SURFACE_VARIANCE, _MIN_SURFACE_RATIO * np.trace(covariance))
    is_winding = best.compute_detour_fraction(*_BEND) > _MAX_BENT_FRACTION
    if excess < max_excess * len(training) and not is_winding:
        return best
    if not is_subspace_complete:
        return None
    # The second component may only be the curvature of the first motion.
    for second in range(1, min(training.rank, 3)):
        surface, values = fit_candidate(_create_flat_manifold(axes[[0, second]]))
        if is_significant_gain(values, best_values):
            best, best_values = surface, values
    return best


def is_continuous(
    manifold: Manifold, training: LatentData, validation: LatentData, rng: np.random.Generator
) -> bool:
    """Test `manifold` against one state at each of its modes, and against freely chosen states."""
    values = manifold.mixture.evaluate_particles(validation)[1]
    modes = Landscape.from_particles(manifold, training).modes
    states = LatentMixture.from_posteriors(training, np.ones((1, len(training))))
    if len(modes) > 1:
        nodes, populations, _ = map(np.array, zip(*modes))
        states = LatentMixture(manifold.centers[nodes], populations).fit_parameters(training)
    # Two states that overlap have a single mode.
    states = add_classes(training, states, 2, -np.inf, rng)
    if not is_significant_gain(values, states.evaluate_particles(validation)[1]):
        return False
    min_gain = training.rank + MIN_CLASS_GAIN
    states = add_classes(training, states, _MAX_STATE_COUNT, min_gain, rng)
    if is_significant_gain(values, states.evaluate_particles(validation)[1]):
        return True
    labels = states.evaluate_particles(training)[0].argmax(axis=0)
    continua = find_continua(training, states.centers, labels)
    return bool(continua) or not is_significant_gain(
        states.evaluate_particles(validation)[1], values
    )


def _is_folded(manifold: Manifold) -> bool:
    return manifold.compute_detour_fraction(*_FOLD) > _MAX_FOLDED_FRACTION


def _has_gap(curve: Manifold) -> bool:
    """Return whether a stretch of the closed `curve` has almost no particles."""
    width = int(np.ceil(_MAX_GAP_FRACTION * len(curve.grid)))
    densities = np.convolve(np.tile(curve.weights, 2), np.ones(width) / width, "valid")
    return bool(densities.min() * len(curve.grid) < _GAP_DENSITY)


def _create_flat_manifold(axes: Array) -> Manifold:
    """Return a line or plane with a broad distribution; `axes` (1 or 2, R) are its sigmas."""
    sizes = np.clip(6 * np.linalg.norm(axes, axis=1) / NODE_SPACING, *_SURFACE_NODE_RANGE)
    grid = NodeGrid(tuple(sizes.astype(int).tolist()))
    points = 6 * (grid.indices / (np.array(grid.shape) - 1) - 0.5)
    weights = np.exp(-np.sum(points**2, axis=1) / 2)
    return Manifold(grid, points @ axes, weights / weights.sum(), 3 * len(axes))


def _propose_curves(
    data: LatentData, covariance: Array, rng: np.random.Generator
) -> Iterator[Manifold]:
    """Yield the shortest open and the shortest closed path through a mixture of many classes."""
    points = data.marginalize_variation(covariance)[0].overlaps @ covariance
    chosen = [rng.integers(len(points))]
    while len(chosen) < _LANDMARK_COUNT:  # k-means++ seeding
        squares = cdist(points, points[chosen], "sqeuclidean").min(axis=1) + 1e-12
        chosen.append(rng.choice(len(points), p=squares / squares.sum()))
    mixture = LatentMixture(points[chosen], np.full(len(chosen), 1 / len(chosen)))
    for _ in range(_LANDMARK_ITERATIONS):
        mixture = LatentMixture.from_posteriors(data, mixture.evaluate_particles(data)[0])
    is_kept = mixture.fractions > 0.1 / len(mixture)  # a smaller class has only outliers
    centers, fractions = mixture.centers[is_kept], mixture.fractions[is_kept]
    if len(centers) < 3:
        return
    for is_closed in False, True:
        # A tour through an extra point, at no distance from any other, is an open path.
        tour = _find_short_tour(np.pad(cdist(centers, centers), (0, int(not is_closed))))
        order = np.roll(tour, -tour.argmax() - 1)[: len(centers)]
        yield Manifold(NodeGrid((len(order),), is_closed), centers[order], fractions[order], 7)


def _find_short_tour(distances: Array) -> Array:
    """Return a cyclic order (K,) by the 2-opt heuristic, from each nearest-neighbour tour."""
    tours = []
    for start in range(len(distances)):
        visited = [start]
        while len(visited) < len(distances):
            visited.append(next(i for i in distances[visited[-1]].argsort() if i not in visited))
        tour = np.array(visited)
        while True:
            successors = np.roll(tour, -1)
            lengths = distances[tour, successors]
            replacements = distances[np.ix_(tour, tour)] + distances[np.ix_(successors, successors)]
            changes = np.triu(replacements - lengths - lengths[:, None], 1)
            first, last = np.unravel_index(changes.argmin(), changes.shape)
            if changes[first, last] > -1e-9:
                break
            tour[first + 1 : last + 1] = tour[last:first:-1].copy()
        tours.append((lengths.sum(), tour))
    return min(tours, key=lambda entry: entry[0])[1]
