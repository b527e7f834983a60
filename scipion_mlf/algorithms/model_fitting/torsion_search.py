"""Local optimisation of an atom tree's torsions and root against density, priors and clashes."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

import numpy as np

from ..backend.kernels import Array, kernel
from ..imaging.vector3 import cross_product, dot_product, get_row, subtract_vectors
from .atom_tree import AtomTree, convert_to_cartesian
from .density import Density, interpolate_with_gradient

# Clash distances in Å between the atom types: carbon; nitrogen or oxygen; sulphur. The last entry
# permits disulphide bonds.
MIN_CONTACT_DISTANCES = np.array([[3.5, 3.1, 3.4], [3.1, 2.5, 3.0], [3.4, 3.0, 1.9]])
CLASH_STIFFNESS = 8.0  # nats per squared overlap in Å²
_STEP_LEVEL_COUNT = 3  # each level of the pattern search halves the step


class ClashAtoms(NamedTuple):
    """M fixed atoms that repel the atoms being fitted.

    Attributes
    ----------
    coordinates
        (M, 3) in Å.
    atom_types
        (M,) indices into `MIN_CONTACT_DISTANCES`.
    weights
        (M,) factors on `CLASH_STIFFNESS`, such as occupancies.
    """

    coordinates: Array
    atom_types: Array
    weights: Array


NO_CLASH_ATOMS = ClashAtoms(np.empty((0, 3)), np.empty(0, int), np.empty(0))


def get_atom_types(names: Sequence[str]) -> Array:
    """Return each atom name's index into `MIN_CONTACT_DISTANCES`, by its first letter."""
    return np.array([{"N": 1, "O": 1, "S": 2}.get(name.lstrip("+-")[0], 0) for name in names], int)


def get_density_weights(atom_types: Array) -> Array:
    """Return the factors on the match score: 2 for sulphur, which has twice the electrons."""
    return np.where(atom_types == 2, 2.0, 1.0)


def fit_conformers(
    tree: AtomTree,
    root: Array,
    match_scores: Density,
    clash_atoms: ClashAtoms = NO_CLASH_ATOMS,
    max_count: int | None = None,
    root_sigmas: tuple[float, float] = (0.07, 0.15),
) -> tuple[Array, Array]:
    """Optimise the start conformers of `tree`, and return them in order of increasing cost.

    Parameters
    ----------
    root
        (3, 3) initial coordinates of N, CA and C.
    max_count
        If set, only this many conformers with the lowest initial costs are optimised.
    root_sigmas
        The σ of the priors on the root's rotation in radians and on its translation in Å.

    Returns
    -------
    coordinates
        (S, 3 + A, 3), including the root.
    costs
        (S,) the prior and clash costs minus the match scores.
    """
    atom_types = get_atom_types(tree.atom_names)
    min_distances = MIN_CONTACT_DISTANCES[atom_types][:, clash_atoms.atom_types]
    min_distances[[name == "CB" for name in tree.atom_names]] = 0  # the backbone determines CB
    geometry = tree.reference_atoms, tree.internal_coordinates.copy(), tree.rotatable_atoms
    stiffness = CLASH_STIFFNESS * clash_atoms.weights
    clashes = np.ascontiguousarray(clash_atoms.coordinates.T), stiffness, min_distances
    density = match_scores.kernel_grid, get_density_weights(atom_types)
    terms = np.ascontiguousarray(root, float), geometry, clashes, density

    def optimize_starts(indices: Array, level_count: int) -> tuple[Array, Array]:
        padding = [(0, 0), (6, 0)]  # for the root's rotation and translation
        starts = np.pad(tree.start_torsions[indices], padding)
        means = np.pad(tree.prior_means[indices], padding)
        sigmas = np.pad(tree.prior_sigmas[indices], padding)
        sigmas[:, :6] = np.repeat(root_sigmas, 3)
        coordinates = np.empty((len(indices), 3 + len(atom_types), 3))
        costs = _run_pattern_search(terms, starts, means, sigmas, level_count, coordinates)
        return coordinates, tree.prior_costs[indices] + costs

    indices = np.arange(len(tree.prior_costs))
    if max_count and max_count < len(indices):
        indices = np.argsort(optimize_starts(indices, 0)[1])[:max_count]
    coordinates, costs = optimize_starts(indices, _STEP_LEVEL_COUNT)
    return coordinates[np.argsort(costs)], np.sort(costs)


@kernel
def _run_pattern_search(
    terms: Any, starts: Array, means: Array, sigmas: Array, level_count: int, coordinates: Array
) -> Array:
    """Minimise the cost from each of `starts` (S, 6 + T); fill `coordinates` and return the costs.

    The parameters are the root's rotation vector, its translation, and the torsions.
    """
    costs = np.empty(len(starts))
    for s in range(len(starts)):
        parameters = starts[s]
        prior = means[s], sigmas[s]
        best_cost = _compute_cost(terms, parameters, prior, coordinates[s])
        for level in range(level_count):
            for _ in range(4):
                previous_cost = best_cost
                for k in range(len(parameters) - 1, -1, -1):
                    best_value = parameters[k]
                    for sign in (1.0, -1.0):
                        parameters[k] = best_value + sign * 0.5**level * min(sigmas[s, k], 0.35)
                        cost = _compute_cost(terms, parameters, prior, coordinates[s])
                        if cost < best_cost:
                            best_cost, best_value = cost, parameters[k]
                            break
                    parameters[k] = best_value
                if best_cost > previous_cost - 0.05:
                    break
        costs[s] = _compute_cost(terms, parameters, prior, coordinates[s])
    return costs


@kernel
def _compute_cost(terms: Any, parameters: Array, prior: Any, coordinates: Array) -> float:
    """Build the conformer of `parameters` into `coordinates`, and return its cost."""
    root, (references, internal, rotatable), (fixed, stiffness, min_distances), density = terms
    grid, weights = density
    rotation = parameters[0], parameters[1], parameters[2]
    factor = 1 / (1 + dot_product(rotation, rotation) / 4)
    for k in range(3):  # The Cayley transform rotates about CA without trigonometric functions.
        first = cross_product(rotation, subtract_vectors(get_row(root, k), get_row(root, 1)))
        second = cross_product(rotation, first)
        for i in range(3):
            coordinates[k, i] = root[k, i] + factor * (first[i] + second[i] / 2) + parameters[3 + i]
    for k in range(len(rotatable)):
        internal[rotatable[k], 2] = parameters[6 + k]
    convert_to_cartesian(coordinates, references, internal)
    cost = 0.0
    for k in range(len(parameters)):
        cost += ((parameters[k] - prior[0][k]) / prior[1][k]) ** 2 / 2
    for k in range(len(coordinates)):
        x, y, z = get_row(coordinates, k)
        cost -= interpolate_with_gradient(grid, x, y, z)[0] * (weights[k - 3] if k >= 3 else 1.0)
        for m in range(len(stiffness) if k >= 3 else 0):
            squared = (fixed[0, m] - x) ** 2 + (fixed[1, m] - y) ** 2 + (fixed[2, m] - z) ** 2
            cost += stiffness[m] * max(min_distances[k - 3, m] - np.sqrt(squared), 0.0) ** 2
    return cost
