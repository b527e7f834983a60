"""Completion of a protein model from its backbone or its C-alpha coordinates."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree

from ..backend.executor import Executor
from ..backend.kernels import Array
from .atom_tree import get_side_chain_tree
from .backbone import complete_backbone
from .density import Density
from .protein import CA, CB, OXYGEN, Protein
from .restraints import refine_coordinates
from .torsion_search import ClashAtoms, fit_conformers

_SAME_CONFORMER_MEAN_SQUARE = 0.5  # Å²; a smaller mean squared deviation is the same conformer
_CLASH_MARGIN = 3.6  # Å beyond a side chain's length within which atoms may clash with it


def rebuild_residues(protein: Protein, match_scores: Density, executor: Executor) -> Array:
    """Rebuild and refine the incomplete residues of `protein` in place.

    Returns
    -------
    (R,) the confidence in each rebuilt side chain's conformer, from 0 to 1; 1 for other residues.
    """
    is_incomplete = protein.find_incomplete_residues()
    confidence = np.ones(len(is_incomplete))
    if not is_incomplete.any():
        return confidence
    is_movable = is_incomplete[protein.residue_indices]
    protein.coordinates[is_movable & (protein.index_in_residue >= CB)] = np.nan
    reference = protein.coordinates.copy()
    complete_backbone(protein, match_scores)
    indices = np.flatnonzero(is_incomplete & (np.array(protein.residue_names) != "GLY"))
    for index in indices:
        tree = get_side_chain_tree(protein.residue_names[index])
        protein.get_residue_coordinates(index)[CB] = tree.build_coordinates(
            protein.get_residue_coordinates(index)[:OXYGEN]
        )[3]
    refine_coordinates(protein, match_scores, is_movable, reference)
    # In the first pass the rebuilt side chains do not repel each other, so it runs in parallel.
    neighbors = _NeighborList(protein, confidence)
    fits = executor.map_to_list(
        lambda index: _fit_side_chain(neighbors, index, match_scores), indices
    )
    for index, fit in zip(indices, fits):
        protein.get_residue_coordinates(index)[CB:], confidence[index] = fit
    refine_coordinates(protein, match_scores, is_movable, reference)
    # Of two side chains in the same density, the less confident one is refitted first.
    neighbors = _NeighborList(protein, confidence)
    for index in sorted(indices, key=lambda index: confidence[index]):
        protein.get_residue_coordinates(index)[CB:], confidence[index] = _fit_side_chain(
            neighbors, index, match_scores
        )
    refine_coordinates(protein, match_scores, is_movable, reference)
    return confidence


def measure_side_chain_density(protein: Protein, density: Density) -> tuple[Array, Array]:
    """Return the mean (R,) and minimum (R,) at the side-chain atoms, or at a glycine's backbone."""
    values = density.interpolate_at(protein.coordinates)
    residue_indices = protein.residue_indices
    is_scored = (protein.index_in_residue >= CB) | (np.array(protein.residue_names) == "GLY")[
        residue_indices
    ]
    sums = np.bincount(residue_indices, values * is_scored)
    minima = np.minimum.reduceat(np.where(is_scored, values, np.inf), protein.residue_offsets[:-1])
    return sums / np.bincount(residue_indices, is_scored), minima


class _NeighborList:
    """A spatial index of the atoms with which a side chain may clash.

    Queries use the current coordinates and confidence of `protein`'s own atoms. Hetero atoms and
    symmetry mates are fixed at construction.
    """

    def __init__(self, protein: Protein, confidence: Array) -> None:
        self.protein, self._confidence = protein, confidence
        self._ca = protein.coordinates[protein.index_in_residue == CA]
        self._ca_tree = KDTree(self._ca)
        groups = [protein.hetero_atoms]
        own = self._select_atoms(np.flatnonzero(protein.has_coordinates))
        for operator in protein.symmetry_operators:
            mate = own.coordinates @ operator[:, :3].T + operator[:, 3]
            is_near = np.isfinite(self._ca_tree.query(mate, distance_upper_bound=10)[0])
            groups.append(ClashAtoms(mate[is_near], own.atom_types[is_near], own.weights[is_near]))
        self._fixed = ClashAtoms(*map(np.concatenate, zip(*groups)))
        self._fixed_tree = KDTree(self._fixed.coordinates)

    def find_clash_atoms(self, index: int, radius: float) -> ClashAtoms:
        """Return the atoms within `radius` Å of residue `index`'s CA; of its own, only O."""
        ca = self._ca[index]
        offsets = self.protein.residue_offsets
        # No atom is more than about 7 Å from its own C-alpha.
        neighbors = [n for n in self._ca_tree.query_ball_point(ca, radius + 7) if n != index]
        ranges = (np.arange(offsets[n], offsets[n + 1]) for n in neighbors)
        atom_indices = np.concatenate([[offsets[index] + OXYGEN], *ranges])
        is_near = np.linalg.norm(self.protein.coordinates[atom_indices] - ca, axis=1) < radius
        fixed_indices = np.array(self._fixed_tree.query_ball_point(ca, radius), int)
        fields = zip(self._select_atoms(atom_indices[is_near]), self._fixed)
        return ClashAtoms(*(np.concatenate([own, fixed[fixed_indices]]) for own, fixed in fields))

    def _select_atoms(self, indices: Array) -> ClashAtoms:
        """Return the protein's atoms at `indices`, weighting those beyond CB by confidence."""
        confidence = self._confidence[self.protein.residue_indices[indices]]
        weights = np.where(self.protein.index_in_residue[indices] > CB, confidence, 1)
        return ClashAtoms(
            self.protein.coordinates[indices], self.protein.atom_types[indices], weights
        )


def _fit_side_chain(
    neighbors: _NeighborList, index: int, match_scores: Density
) -> tuple[Array, float]:
    """Return residue `index`'s best side chain, and the tempered posterior mass close to it."""
    name = neighbors.protein.residue_names[index]
    tree = get_side_chain_tree(name)
    # Proline's ring is bonded to the backbone, which would otherwise count as a clash.
    radius = 0 if name == "PRO" else min(1.25 * len(tree.atom_names), 6.5) + _CLASH_MARGIN
    clash_atoms = neighbors.find_clash_atoms(index, radius)
    root = neighbors.protein.get_residue_coordinates(index)[:OXYGEN]
    conformers, costs = fit_conformers(tree, root, match_scores, clash_atoms)
    # Distances are to the nearest atom of the best conformer, so a flipped ring is equivalent.
    distances = np.linalg.norm(conformers[:, 3:, None] - conformers[0, 3:], axis=3).min(axis=2)
    is_same = np.mean(distances**2, axis=1) < _SAME_CONFORMER_MEAN_SQUARE
    weights = np.exp((costs[0] - costs) / 2)
    return conformers[0, 3:], float(weights @ is_same / weights.sum())
