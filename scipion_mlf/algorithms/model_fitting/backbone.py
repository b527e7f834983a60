"""Backbone reconstruction from C-alpha coordinates, as a chain-shaped pictorial structure.

Each part is a planar peptide unit whose state is its rotation about the line between its two
C-alphas. Each residue adds a deformation cost between two consecutive units. The Viterbi algorithm
finds the states of minimum total cost.
"""

from __future__ import annotations

import numpy as np

from ..backend.kernels import Array
from ..imaging.poses import create_uniform_views
from .atom_tree import compute_ramachandran_cost, compute_torsion, normalize_vectors
from .density import Density
from .protein import CA, OXYGEN, C, N, Protein

_ROTATION_COUNT = 30
_TERMINAL_DIRECTION_COUNT = 40
_MAX_CIS_DISTANCE = 3.3  # Å between C-alphas
# C, O and the next N: the fraction of the vector to the next C-alpha, and the offset from it in Å.
_TRANS_PLANE = np.array([[0.376, 0.53], [0.425, 1.745], [0.628, -0.385]])
_CIS_PLANE = np.array([[0.265, 1.31], [0.05, 2.37], [0.735, 1.25]])
_TAU_MEAN, _TAU_SIGMA = np.radians([111, 8])  # N-CA-C; σ allows for errors in the C-alphas


def complete_backbone(protein: Protein, match_scores: Density) -> None:
    """Fill in the coordinates of every missing N, C and O of `protein`."""
    chain_starts = np.flatnonzero(~protein.is_bonded_to_next)[:-1] + 1
    for indices in np.split(np.arange(len(protein.residue_names)), chain_starts):
        backbone = np.array(
            [protein.get_residue_coordinates(index)[: OXYGEN + 1] for index in indices]
        )
        if np.isnan(backbone).any():
            names = [protein.residue_names[index] for index in indices]
            peptides = _fit_peptide_units(backbone, names, match_scores)
            for index, previous, following in zip(indices, peptides, peptides[1:]):
                atoms = protein.get_residue_coordinates(index)
                atoms[[N, C, OXYGEN]] = previous[2], following[0], following[1]


def _fit_peptide_units(backbone: Array, names: list[str], match_scores: Density) -> list[Array]:
    """Return (C, O, N) of the R + 1 units around `backbone` (R, 4, 3), keeping its known atoms."""
    ca = backbone[:, CA]
    # A terminal unit has only one known C-alpha, so the direction to the other is sampled too.
    offsets = 3.8 * create_uniform_views(_TERMINAL_DIRECTION_COUNT)[:, :, 2]
    unit_states = [
        np.concatenate([_sample_peptide_unit(ca[0] + offset, ca[0], 8) for offset in offsets]),
        *map(_sample_peptide_unit, ca, ca[1:]),
        np.concatenate([_sample_peptide_unit(ca[-1], ca[-1] + offset, 8) for offset in offsets]),
    ]
    padded = np.pad(backbone, [(1, 1), (0, 0), (0, 0)], constant_values=np.nan)
    match_costs = []
    for index, states in enumerate(unit_states):
        known = np.array([*padded[index, [C, OXYGEN]], padded[index + 1, N]])
        states[:] = np.where(np.isnan(known), states, known)
        is_in_chain = [index > 0, index > 0, index < len(backbone)]
        match_costs.append(-match_scores.interpolate_at(states) @ is_in_chain)
    path_costs, backpointers = match_costs[0], []
    for index, name in enumerate(names):
        previous, following = unit_states[index : index + 2]
        costs = _compute_residue_cost(previous, ca[index], following, name, match_scores)
        costs += path_costs[:, None]
        backpointers.append(costs.argmin(axis=0))
        path_costs = costs.min(axis=0) + match_costs[index + 1]
    path = [path_costs.argmin()]
    for pointers in reversed(backpointers):
        path.append(pointers[path[-1]])
    return [states[index] for states, index in zip(unit_states, reversed(path))]


def _sample_peptide_unit(start: Array, end: Array, count: int = _ROTATION_COUNT) -> Array:
    """Return (C, O, N) between two C-alphas at `count` rotations, as (count, 3, 3)."""
    plane = _CIS_PLANE if np.linalg.norm(end - start) < _MAX_CIS_DISTANCE else _TRANS_PLANE
    axis = normalize_vectors(end - start)
    normal = normalize_vectors(np.cross(axis, np.eye(3)[np.abs(axis).argmin()]))
    angles = 2 * np.pi * np.arange(count)[:, None, None] / count
    radial = np.cos(angles) * normal + np.sin(angles) * np.cross(axis, normal)
    return start + plane[:, :1] * (end - start) + plane[:, 1:] * radial


def _compute_residue_cost(
    previous: Array, ca: Array, following: Array, residue_name: str, match_scores: Density
) -> Array:
    """Return the cost (P, F) of τ, φ, ψ and CB for states (P, 3, 3) and (F, 3, 3) of two units."""
    n, c = previous[:, None, 2], following[None, :, 0]
    to_n, to_c = normalize_vectors(n - ca), normalize_vectors(c - ca)
    tau = np.arccos(np.clip(np.sum(to_n * to_c, axis=2), -1, 1))
    phi = compute_torsion(previous[:, None, 0], n, ca, c)
    psi = compute_torsion(n, ca, c, following[None, :, 2])
    cost = ((tau - _TAU_MEAN) / _TAU_SIGMA) ** 2 / 2
    cost += compute_ramachandran_cost(phi, psi, residue_name)
    cb = ca + 1.22 * normalize_vectors(np.cross(to_n, to_c)) - 0.93 * normalize_vectors(to_n + to_c)
    return cost - match_scores.interpolate_at(cb) * (residue_name != "GLY")
