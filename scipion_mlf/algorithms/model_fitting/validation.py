"""Validation of a complete protein model: Q-scores, clashes and rotamer outliers."""

from __future__ import annotations

from functools import lru_cache

import numpy as np
from scipy import sparse
from scipy.spatial import KDTree

from ..backend.kernels import Array, in_batches
from ..imaging.poses import create_uniform_views
from .atom_tree import compute_torsion, get_side_chain_tree
from .density import Density
from .protein import OXYGEN, C, N, Protein, build_ideal_residue
from .torsion_search import MIN_CONTACT_DISTANCES

_Q_SIGMA = 0.6  # Å
_Q_RADII = np.linspace(0, 2, 21)  # Å
_Q_DIRECTION_COUNT = 32
_Q_NEIGHBOR_COUNT = 12
_Q_BATCH_SIZE = 256  # atoms
MIN_CLASH_OVERLAP = 0.4  # Å
_MAX_BOND_LENGTH = 1.95  # Å, in an ideal residue
_MAX_DISULFIDE_LENGTH = 2.5  # Å
_SULFUR_TYPE = 2
# A side chain is an outlier if its torsions are further from every rotamer than this many standard
# deviations, root mean square. The value approximates MolProbity's contour at 0.3 %.
_MAX_ROTAMER_DISTANCE = 2.4
_SYMMETRIC_RESIDUES = ("ASP", "GLU", "PHE", "TYR")  # whose last torsion has a period of 180°


def compute_q_scores(coordinates: Array, density: Density) -> Array:
    """Return the Q-score (A,) of each atom at `coordinates` (A, 3), after Pintilie et al. 2020.

    It is the correlation between the density and a Gaussian, over points within 2 Å that are
    closer to the atom than to any other. Every radius that has such points has equal weight.
    """
    directions = create_uniform_views(_Q_DIRECTION_COUNT)[:, :, 2].astype(float)
    offsets = np.multiply.outer(_Q_RADII, directions)
    gaussian = np.exp(-0.5 * (_Q_RADII / _Q_SIGMA) ** 2)[:, None]
    tree = KDTree(coordinates)
    neighbor_ranks = list(range(2, min(_Q_NEIGHBOR_COUNT + 1, len(coordinates)) + 1))
    scores = []
    for indices in in_batches(np.arange(len(coordinates)), _Q_BATCH_SIZE):
        atoms = coordinates[indices]
        distances, neighbors = tree.query(atoms, neighbor_ranks)
        # A point at radius r along u is closer to the neighbour at v if 2 r u·v > |v|².
        projections = (coordinates[neighbors] - atoms[:, None]) @ directions.T
        inverse_radii = (2 * projections / (distances[..., None] ** 2 + 1e-12)).max(axis=1)
        is_own = _Q_RADII[:, None] * inverse_radii[:, None] < 1
        weights = is_own / np.maximum(is_own.sum(axis=2, keepdims=True), 1)
        weights /= weights.sum(axis=(1, 2), keepdims=True)
        values, reference = (
            terms - np.sum(weights * terms, axis=(1, 2), keepdims=True)
            for terms in (density.interpolate_at(atoms[:, None, None] + offsets), gaussian)
        )
        covariance, value_variance, reference_variance = (
            np.sum(weights * products, axis=(1, 2))
            for products in (values * reference, values**2, reference**2)
        )
        scores.append(covariance / np.sqrt(value_variance * reference_variance + 1e-30))
    return np.concatenate(scores)


def find_clashes(protein: Protein) -> tuple[Array, Array]:
    """Return the atom pairs (P, 2) that clash and their overlaps (P,) in Å, the largest first.

    Atoms more than three bonds apart clash if they are `MIN_CLASH_OVERLAP` closer than their
    `MIN_CONTACT_DISTANCES`. The model has no hydrogens, so this is not MolProbity's clashscore.
    """
    coordinates, types = protein.coordinates, protein.atom_types
    max_distance = MIN_CONTACT_DISTANCES.max() - MIN_CLASH_OVERLAP
    pairs = KDTree(coordinates).query_pairs(max_distance, output_type="ndarray")
    first, second = pairs.T
    distances = np.linalg.norm(coordinates[first] - coordinates[second], axis=1)
    is_disulfide = (types[pairs] == _SULFUR_TYPE).all(axis=1) & (distances < _MAX_DISULFIDE_LENGTH)
    offsets = protein.residue_offsets
    bonds = np.concatenate(
        [
            *(offset + _list_bonds(name) for offset, name in zip(offsets, protein.residue_names)),
            np.column_stack([offsets[:-1] + C, offsets[1:] + N])[protein.is_bonded_to_next],
            pairs[is_disulfide],
        ]
    )
    graph = sparse.csr_matrix((np.ones(len(bonds)), bonds.T), (len(coordinates),) * 2)
    graph = graph + graph.T + sparse.identity(len(coordinates))
    is_bonded = np.asarray((graph @ graph @ graph)[first, second]).ravel() > 0
    overlaps = MIN_CONTACT_DISTANCES[types[first], types[second]] - distances
    indices = np.flatnonzero(~is_bonded & (overlaps >= MIN_CLASH_OVERLAP))
    indices = indices[np.argsort(-overlaps[indices])]
    return pairs[indices], overlaps[indices]


@lru_cache
def _list_bonds(residue_name: str) -> Array:
    """Return the pairs (B, 2) of bonded atoms within a residue."""
    return KDTree(build_ideal_residue(residue_name)).query_pairs(
        _MAX_BOND_LENGTH, output_type="ndarray"
    )


def compute_chi_torsions(residue_name: str, coordinates: Array) -> Array:
    """Return the torsions (T,) in radians of a residue's atoms (A, 3), ordered as in `Protein`."""
    tree = get_side_chain_tree(residue_name)
    atoms = np.delete(coordinates, OXYGEN, axis=0)
    third, second, first = tree.reference_atoms[tree.rotatable_atoms].T
    return compute_torsion(
        atoms[first], atoms[second], atoms[third], atoms[3 + tree.rotatable_atoms]
    )


def compute_rotamer_distance(residue_name: str, coordinates: Array) -> float:
    """Return the RMS deviation of the torsions from the nearest rotamer, in standard deviations."""
    tree = get_side_chain_tree(residue_name)
    periods = np.full(len(tree.rotatable_atoms), 2 * np.pi)
    periods[-1:] /= 1 + (residue_name in _SYMMETRIC_RESIDUES)
    errors = compute_chi_torsions(residue_name, coordinates) - tree.prior_means
    errors = (errors + periods / 2) % periods - periods / 2
    distances = np.linalg.norm(errors / tree.prior_sigmas, axis=1)
    return float(distances.min() / np.sqrt(max(len(periods), 1)))


def find_rotamer_outliers(protein: Protein) -> Array:
    """Return a mask (R,) of the side chains that are far from every rotamer of the library."""
    distances = [
        compute_rotamer_distance(name, protein.get_residue_coordinates(index))
        for index, name in enumerate(protein.residue_names)
    ]
    return np.greater(distances, _MAX_ROTAMER_DISTANCE)
