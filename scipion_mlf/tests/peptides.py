"""A synthetic peptide with its map, and helpers to compare fitted models with it."""

from dataclasses import replace

import gemmi
import mrcfile
import numpy as np

from scipion_mlf.algorithms.model_fitting.atom_tree import (
    IDEAL_ROOT,
    get_peptide_tree,
    get_side_chain_tree,
)
from scipion_mlf.algorithms.model_fitting.protein import CB, OXYGEN, Protein
from scipion_mlf.io.models import write_hits
from scipion_mlf.io.mrc import write_mrc

VOXEL_SIZE = 0.7  # Å


def write_peptide(directory, rng, sequence="GPACDEFHIKLMNQRSTVWYA", invisible=None) -> Protein:
    """Write a β-strand in its most frequent rotamers as fitted.pdb and map.mrc, and return it.

    The map omits the atoms beyond CB of the residue whose index is `invisible`.
    """
    names = gemmi.expand_one_letter_sequence(sequence, gemmi.ResidueKind.AA)
    root = IDEAL_ROOT + np.array([20, -30, 10])
    residues = []
    for name, next_name in zip(names, [*names[1:], "ALA"]):
        psi_phi = np.radians([[140, -65 if next_name == "PRO" else -115]])
        peptide = replace(get_peptide_tree(True), start_torsions=psi_phi).build_coordinates(root)
        residue = get_side_chain_tree(name).build_coordinates(root)
        residues.append(np.insert(residue, OXYGEN, peptide[4], axis=0))
        root = peptide[[3, 5, 6]]
    truth = Protein(names, np.vstack(residues), np.arange(len(names)) < len(names) - 1)
    visible = truth.coordinates[
        (truth.residue_indices != invisible) | (truth.index_in_residue <= CB)
    ]
    origin = VOXEL_SIZE * np.floor(truth.coordinates.min(axis=0) / VOXEL_SIZE - 12)
    axes = [
        np.arange(low, high + 8, VOXEL_SIZE)
        for low, high in zip(origin, truth.coordinates.max(axis=0))
    ]
    x, y, z = (np.exp(-((axes[i] - visible[:, i, None]) ** 2) / 0.8) for i in range(3))
    values = np.einsum("mz,my,mx->zyx", z, y, x, optimize=True)
    write_mrc(directory / "map.mrc", values + rng.normal(0, 0.05, values.shape), VOXEL_SIZE, origin)
    write_hits([truth], directory)
    return truth


def read_map_origin(path):
    """Return the origin (3,) of an MRC file in Å."""
    with mrcfile.open(path) as file:
        return np.array(file.header.origin.item(), float)


def write_stripped_model(model_path, output_path, atom_names, rng):
    """Write a copy of a model with only `atom_names`, displaced by 0.3 Å RMS."""
    structure = gemmi.read_structure(str(model_path))
    structure.remove_alternative_conformations()
    for residue in (residue for chain in structure[0] for residue in chain):
        for index in reversed(range(len(residue))):
            residue[index].pos += gemmi.Position(*rng.normal(0, 0.17, 3))
            if residue[index].name not in atom_names:
                del residue[index]
    structure.write_pdb(str(output_path))


def compute_residue_errors(fitted: Protein, truth: Protein, offset=0):
    """Return each residue's mean distance in Å from its true atoms to the nearest fitted atoms.

    Residue 0 of `fitted` corresponds to residue `offset` of `truth`.
    """
    pairs = (
        (fitted.get_residue_coordinates(i), truth.get_residue_coordinates(offset + i))
        for i in range(len(fitted.residue_names))
    )
    return np.array([np.nanmean(np.linalg.norm(a[:, None] - b, axis=2).min(0)) for a, b in pairs])
