"""Real-space refinement of atomic coordinates under geometry restraints."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
from scipy import sparse
from scipy.optimize import minimize
from scipy.spatial import KDTree

from ..backend.kernels import Array, kernel
from ..imaging.vector3 import cross_product, dot_product, get_row, subtract_vectors
from .atom_tree import compute_torsion, get_side_chain_tree
from .density import Density, interpolate_with_gradient
from .protein import CA, OXYGEN, C, N, Protein, build_ideal_residue
from .torsion_search import CLASH_STIFFNESS, MIN_CONTACT_DISTANCES, get_density_weights

_BOND_SIGMA, _ANGLE_SIGMA = 0.02, 0.04  # Å; an angle is restrained by its 1-3 distance
_RIGID_SIGMA, _OMEGA_SIGMA, _CHI_SIGMA = np.radians([3, 6, 15])
_POSITION_SIGMA = 0.35  # Å
_MAX_BOND_LENGTH = 1.9  # Å
_DENSITY_WEIGHT = 2  # of the match scores relative to the restraints
_MAX_ITERATIONS = 80
# Distances across a peptide bond: an atom of one residue, an atom of the next, and the target in Å.
_PEPTIDE_DISTANCES = ((C, N, 1.33), (CA, N, 2.43), (OXYGEN, N, 2.25), (C, CA, 2.44))
_PROLINE_CD_DISTANCE = (C, 6, 2.5)


def refine_coordinates(
    protein: Protein, match_scores: Density, is_movable: Array, reference: Array
) -> None:
    """Minimise the restraint costs minus the match scores by L-BFGS, updating `protein` in place.

    Parameters
    ----------
    is_movable
        (A,) the atoms to refine. Missing atoms are ignored.
    reference
        (A, 3) targets of the position restraints in Å; NaN for atoms without one.
    """
    is_present = protein.has_coordinates
    is_movable = is_movable & is_present
    coordinates = np.nan_to_num(protein.coordinates)
    pairs, lengths, length_sigmas, quartets, angles, angle_sigmas = _collect_restraints(protein)
    # A χ torsion is restrained to its initial value, and ω to the nearer of cis and trans.
    initial_angles = compute_torsion(*coordinates[quartets.T])
    angles = np.where(angle_sigmas == _OMEGA_SIGMA, np.pi * np.rint(initial_angles / np.pi), angles)
    angles = np.where(angle_sigmas == _CHI_SIGMA, initial_angles, angles)
    is_active = is_present[quartets].all(axis=1)
    torsions = quartets[is_active], angles[is_active], angle_sigmas[is_active] ** -2
    contacts = _find_nonbonded_pairs(protein, pairs[length_sigmas == _BOND_SIGMA])
    min_distances = MIN_CONTACT_DISTANCES[tuple(protein.atom_types[contacts.T])]
    is_active = is_present[pairs].all(axis=1)
    distances = (
        np.vstack([pairs[is_active], contacts]),
        np.r_[lengths[is_active], min_distances],
        np.r_[length_sigmas[is_active] ** -2, np.full(len(contacts), 2 * CLASH_STIFFNESS)],
        int(is_active.sum()),
    )
    has_reference = ~np.isnan(reference)
    weights = _DENSITY_WEIGHT * get_density_weights(protein.atom_types) * is_movable

    def compute_cost_and_gradient(parameters: Array) -> tuple[float, Array]:
        coordinates[is_movable] = parameters.reshape(-1, 3)
        offsets = np.where(has_reference, coordinates - reference, 0)
        gradient = offsets / _POSITION_SIGMA**2
        cost = np.sum(offsets**2) / (2 * _POSITION_SIGMA**2)
        cost += _add_distance_terms(coordinates, *distances, gradient)
        cost += _add_torsion_terms(coordinates, *torsions, gradient)
        cost += _add_density_terms(coordinates, match_scores.kernel_grid, weights, gradient)
        return cost, gradient[is_movable].ravel()

    start = coordinates[is_movable].ravel()
    limits = {"maxiter": _MAX_ITERATIONS, "maxcor": 5}
    result = minimize(compute_cost_and_gradient, start, jac=True, method="L-BFGS-B", options=limits)
    protein.coordinates[is_movable] = result.x.reshape(-1, 3)


@lru_cache
def _get_residue_restraints(residue_name: str) -> tuple[Array, ...]:
    """Return the arrays of `_collect_restraints` for one residue, with its own atom indices."""
    tree = get_side_chain_tree(residue_name)
    ideal = build_ideal_residue(residue_name)
    distances = np.linalg.norm(ideal[:, None] - ideal, axis=2)
    is_bonded = (distances < _MAX_BOND_LENGTH) & (distances > 0)
    pairs = np.argwhere(np.triu(is_bonded | (is_bonded @ is_bonded), 1))
    atom_indices = np.arange(len(tree.atom_names))
    quartets = np.column_stack([tree.reference_atoms[:, ::-1], 3 + atom_indices])
    return (
        pairs,
        distances[tuple(pairs.T)],
        np.where(is_bonded[tuple(pairs.T)], _BOND_SIGMA, _ANGLE_SIGMA),
        quartets + (quartets >= OXYGEN),  # The tree's indices omit the carbonyl oxygen.
        tree.internal_coordinates[:, 2],
        np.where(np.isin(atom_indices, tree.rotatable_atoms), _CHI_SIGMA, _RIGID_SIGMA),
    )


def _collect_restraints(protein: Protein) -> list[Array]:
    """Return the distance and torsion restraints of `protein`.

    The six arrays are atom pairs (P, 2) with their target distances and σ in Å, then atom quartets
    (Q, 4) with their target torsions and σ in radians.
    """
    groups = []
    for index, name in enumerate(protein.residue_names):
        start, end = protein.residue_offsets[index : index + 2]
        pairs, lengths, length_sigmas, quartets, *torsion_targets = _get_residue_restraints(name)
        groups.append((pairs + start, lengths, length_sigmas, quartets + start, *torsion_targets))
        if protein.is_bonded_to_next[index]:
            precedes_proline = protein.residue_names[index + 1] == "PRO"
            table = np.array([*_PEPTIDE_DISTANCES, *[_PROLINE_CD_DISTANCE] * precedes_proline])
            omega = [start + CA, start + C, end + N, end + CA]
            carbonyl_plane = [end + N, start + CA, start + C, start + OXYGEN]
            groups.append(
                (
                    table[:, :2].astype(int) + np.array([start, end]),
                    table[:, 2],
                    np.where(table[:, 2] < _MAX_BOND_LENGTH, _BOND_SIGMA, _ANGLE_SIGMA),
                    np.array([omega, carbonyl_plane]),
                    np.full(2, np.pi),
                    np.array([_OMEGA_SIGMA, _RIGID_SIGMA]),
                )
            )
    return [np.concatenate(column) for column in zip(*groups)]


def _find_nonbonded_pairs(protein: Protein, bonds: Array) -> Array:
    """Return the atom pairs (P, 2) within 4.2 Å that are more than three `bonds` (B, 2) apart."""
    atom_count = len(protein.coordinates)
    adjacency = sparse.csr_matrix((np.ones(len(bonds)), tuple(bonds.T)), (atom_count, atom_count))
    adjacency = adjacency + adjacency.T + sparse.identity(atom_count)
    rows, columns = (adjacency @ adjacency @ adjacency).nonzero()
    indices = np.flatnonzero(protein.has_coordinates)
    pairs = indices[KDTree(protein.coordinates[indices]).query_pairs(4.2, output_type="ndarray")]
    return pairs[~np.isin(pairs @ [atom_count, 1], rows.astype(int) * atom_count + columns)]


@kernel
def _add_distance_terms(
    xyz: Array, pairs: Array, targets: Array, stiffness: Array, bonded_count: int, gradient: Array
) -> float:
    """Return the harmonic cost and add to `gradient`; pairs after `bonded_count` only repel."""
    cost = 0.0
    for n in range(len(pairs)):
        vector = subtract_vectors(get_row(xyz, pairs[n, 0]), get_row(xyz, pairs[n, 1]))
        distance = np.sqrt(dot_product(vector, vector)) + 1e-9
        error = min(distance - targets[n], 0.0) if n >= bonded_count else distance - targets[n]
        cost += stiffness[n] * error * error / 2
        _add_scaled_vector(gradient, pairs[n, 0], vector, stiffness[n] * error / distance)
        _add_scaled_vector(gradient, pairs[n, 1], vector, -stiffness[n] * error / distance)
    return cost


@kernel
def _add_torsion_terms(
    xyz: Array, quartets: Array, targets: Array, stiffness: Array, gradient: Array
) -> float:
    """Return the sum of stiffness × (1 − cos error), and add its derivatives to `gradient`."""
    cost = 0.0
    for n in range(len(quartets)):
        a, b, c, d = quartets[n, 0], quartets[n, 1], quartets[n, 2], quartets[n, 3]
        ab = subtract_vectors(get_row(xyz, b), get_row(xyz, a))
        bc = subtract_vectors(get_row(xyz, c), get_row(xyz, b))
        cd = subtract_vectors(get_row(xyz, d), get_row(xyz, c))
        length = np.sqrt(dot_product(bc, bc)) + 1e-9
        p, q = cross_product(ab, bc), cross_product(bc, cd)  # the normals of the two planes
        error = np.arctan2(length * dot_product(ab, q), dot_product(p, q)) - targets[n]
        cost += stiffness[n] * (1 - np.cos(error))
        slope = stiffness[n] * np.sin(error) * length
        p_scale, q_scale = -slope / (dot_product(p, p) + 1e-9), slope / (dot_product(q, q) + 1e-9)
        s, t = dot_product(ab, bc) / length**2, dot_product(cd, bc) / length**2
        for atom, u, v in ((a, 1.0, 0.0), (b, -1 - s, t), (c, s, -1 - t), (d, 0.0, 1.0)):
            _add_scaled_vector(gradient, atom, p, p_scale * u)
            _add_scaled_vector(gradient, atom, q, q_scale * v)
    return cost


@kernel
def _add_density_terms(xyz: Array, grid: Any, weights: Array, gradient: Array) -> float:
    """Return the negative weighted sum of match scores, and add its derivatives to `gradient`."""
    cost = 0.0
    for n in range(len(xyz)):
        score, dx, dy, dz = interpolate_with_gradient(grid, xyz[n, 0], xyz[n, 1], xyz[n, 2])
        cost -= weights[n] * score
        _add_scaled_vector(gradient, n, (dx, dy, dz), -weights[n])
    return cost


@kernel
def _add_scaled_vector(gradient: Array, atom_index: int, vector: Any, scale: float) -> None:
    for i in range(3):
        gradient[atom_index, i] += scale * vector[i]
