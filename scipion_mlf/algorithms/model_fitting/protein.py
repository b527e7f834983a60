"""A protein model as flat per-atom arrays."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ..backend.kernels import Array
from .atom_tree import ROOT_ATOM_NAMES, get_peptide_tree, get_side_chain_tree
from .torsion_search import NO_CLASH_ATOMS, ClashAtoms, get_atom_types

N, CA, C, OXYGEN, CB = range(5)  # atom indices within a residue


def get_atom_names(residue_name: str) -> tuple[str, ...]:
    """Return a residue's non-hydrogen atom names: N, CA, C, O, then the side chain."""
    return (*ROOT_ATOM_NAMES, "O", *get_side_chain_tree(residue_name).atom_names)


def build_ideal_residue(residue_name: str) -> Array:
    """Return the coordinates (A, 3) of the most frequent rotamer, ordered as `get_atom_names`."""
    oxygen = get_peptide_tree(True).build_coordinates()[4]
    return np.insert(get_side_chain_tree(residue_name).build_coordinates(), OXYGEN, oxygen, axis=0)


@dataclass
class Protein:
    """R standard residues, with an entry for each of their A non-hydrogen atoms.

    Attributes
    ----------
    residue_names
        (R,) three-letter codes.
    coordinates
        (A, 3) in Å, ordered by residue and then as `get_atom_names`. Missing atoms are NaN.
    is_bonded_to_next
        (R,) False at the end of each chain or fragment.
    hetero_atoms
        Ligands and nonstandard residues, which count only in clashes.
    symmetry_operators
        (M, 3, 4) rotations and translations in Å that generate neighbouring copies in a crystal.
    """

    residue_names: list[str]
    coordinates: Array
    is_bonded_to_next: Array
    hetero_atoms: ClashAtoms = NO_CLASH_ATOMS
    symmetry_operators: Array = field(default_factory=lambda: np.empty((0, 3, 4)))

    @cached_property
    def residue_offsets(self) -> Array:
        """(R + 1,) the index of each residue's first atom, followed by the atom count."""
        return np.cumsum([0, *(len(get_atom_names(name)) for name in self.residue_names)])

    @cached_property
    def residue_indices(self) -> Array:
        """(A,) the residue of each atom."""
        return np.repeat(np.arange(len(self.residue_names)), np.diff(self.residue_offsets))

    @cached_property
    def index_in_residue(self) -> Array:
        """(A,) each atom's index within its residue, comparable with N, CA, C, OXYGEN and CB."""
        return np.arange(len(self.residue_indices)) - self.residue_offsets[self.residue_indices]

    @cached_property
    def atom_types(self) -> Array:
        """(A,) indices into `MIN_CONTACT_DISTANCES`."""
        names = [name for residue in self.residue_names for name in get_atom_names(residue)]
        return get_atom_types(names)

    @property
    def has_coordinates(self) -> Array:
        """(A,) False for missing atoms."""
        return ~np.isnan(self.coordinates[:, 0])

    def find_incomplete_residues(self) -> Array:
        """Return a mask (R,) of the residues with missing atoms, and the glycines bonded to them.

        A glycine in a backbone-only model has all its atoms, but needs the same refinement.
        """
        is_incomplete = np.bincount(self.residue_indices, ~self.has_coordinates) > 0
        is_adjacent = np.roll(is_incomplete, -1) & self.is_bonded_to_next
        is_adjacent |= np.roll(is_incomplete & self.is_bonded_to_next, 1)
        return is_incomplete | (is_adjacent & (np.array(self.residue_names) == "GLY"))

    def get_residue_coordinates(self, index: int) -> Array:
        """Return a writable view of the coordinates of residue `index`."""
        return self.coordinates[self.residue_offsets[index] : self.residue_offsets[index + 1]]
