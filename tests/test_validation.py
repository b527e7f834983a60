"""Q-scores, clashes and rotamer outliers agree with direct references and find planted errors."""

import gemmi
import numpy as np
import pytest
from scipy.spatial.transform import Rotation

import scipion_mlf
from scipion_mlf.algorithms.model_fitting import validation
from scipion_mlf.algorithms.model_fitting.protein import CA, CB, Protein, get_atom_names
from scipion_mlf.io.density import MapFile
from scipion_mlf.io.models import ModelFile
from scipion_mlf.tests.peptides import write_peptide


def compute_reference_q_score(atoms, index, density, rng):
    """Follow the published algorithm: the same number of random points at each radius."""
    values, gaussian = [], []
    for radius in np.arange(21) / 10:
        directions = rng.standard_normal((2000, 3))
        points = atoms[index] + radius * directions / np.linalg.norm(directions, axis=1)[:, None]
        points = points[np.linalg.norm(points[:, None] - atoms, axis=2).argmin(axis=1) == index]
        values.extend(density.interpolate_at(points[:40]))
        gaussian.extend([np.exp(-0.5 * (radius / 0.6) ** 2)] * len(points[:40]))
    return np.corrcoef(values, gaussian)[0, 1]


def rotate_side_chain(protein, index, degrees):
    atoms = protein.get_residue_coordinates(index)
    axis = (atoms[CB] - atoms[CA]) / np.linalg.norm(atoms[CB] - atoms[CA])
    rotation = Rotation.from_rotvec(np.radians(degrees) * axis)
    atoms[CB:] = atoms[CB] + rotation.apply(atoms[CB:] - atoms[CB])


def test_q_scores_match_the_published_algorithm(tmp_path, rng):
    atoms = write_peptide(tmp_path, rng, "AWKF").coordinates
    density = MapFile(tmp_path / "map.mrc").resample_region(atoms, 5)
    atoms[::3] += rng.normal(0, 0.5, atoms[::3].shape)  # for a wide range of scores
    expected = [
        compute_reference_q_score(atoms, index, density, rng) for index in range(len(atoms))
    ]
    errors = validation.compute_q_scores(atoms, density) - expected
    assert np.ptp(expected) > 0.4
    assert abs(errors.mean()) < 0.02
    assert errors.std() < 0.05


def test_only_an_eclipsed_side_chain_is_a_rotamer_outlier(tmp_path, rng):
    protein = write_peptide(tmp_path, rng)
    assert not validation.find_rotamer_outliers(protein).any()
    phenylalanine, valine = map(protein.residue_names.index, ("PHE", "VAL"))
    ring, names = protein.get_residue_coordinates(phenylalanine), get_atom_names("PHE")
    flipped_indices = [names.index(name) for name in ("CD1", "CD2", "CE1", "CE2")]
    ring[flipped_indices] = ring[flipped_indices][[1, 0, 3, 2]]  # the same conformation
    rotate_side_chain(protein, valine, 60)
    assert np.flatnonzero(validation.find_rotamer_outliers(protein)).tolist() == [valine]


def test_clashes_exclude_bonded_atoms(tmp_path, rng):
    peptide = write_peptide(tmp_path, rng, "GAPAA")
    atoms = peptide.coordinates
    glycine = peptide.get_residue_coordinates(0)
    # A separate glycine, on the outside of the last CB and 2.5 Å from it.
    direction = atoms[-1] - peptide.get_residue_coordinates(4)[CA]
    position = atoms[-1] + 2.5 * direction / np.linalg.norm(direction)
    coordinates = np.vstack([atoms, glycine - glycine[CA] + position])
    protein = Protein([*peptide.residue_names, "GLY"], coordinates, np.arange(6) < 4)
    pairs, overlaps = validation.find_clashes(protein)
    added_overlaps = dict(zip(map(tuple, pairs.tolist()), overlaps))
    assert added_overlaps[len(atoms) - 1, len(atoms) + CA] == pytest.approx(1.0)
    residue_pairs = protein.residue_indices[pairs]
    assert (residue_pairs[:, 0] != residue_pairs[:, 1]).all()
    assert (
        np.linalg.norm(np.diff(coordinates[pairs[pairs[:, 1] < len(atoms)]], axis=1), axis=2).min(
            initial=9
        )
        > 2
    )


def test_refined_protein_validates_and_its_torsions_match_gemmi(shared_data):
    protein = ModelFile(shared_data / "xray/5a3h/5a3h.pdb.gz").protein
    is_outlier = validation.find_rotamer_outliers(protein)
    assert is_outlier[[0, 139, 164]].all()  # MolProbity's outliers; it calls 11 more "allowed"
    assert is_outlier.sum() <= 3 + 11 // 2
    assert len(validation.find_clashes(protein)[0]) < 0.003 * len(protein.coordinates)
    lysine = protein.get_residue_coordinates(protein.residue_names.index("LYS"))
    chain = [gemmi.Position(*lysine[index]) for index in (0, 1, 4, 5, 6, 7, 8)]
    expected = [gemmi.calculate_dihedral(*chain[start : start + 4]) for start in range(4)]
    np.testing.assert_allclose(validation.compute_chi_torsions("LYS", lysine), expected, atol=1e-6)


def test_report_names_a_misplaced_side_chain(tmp_path, rng):
    protein = write_peptide(tmp_path, rng, "AVAFA")
    rotate_side_chain(protein, 3, 65)
    structure = gemmi.read_structure(str(tmp_path / "fitted.pdb"))
    for name, position in zip(get_atom_names("PHE"), protein.get_residue_coordinates(3)):
        structure[0][0][3][name][0].pos = gemmi.Position(*position)
    structure.write_pdb(str(tmp_path / "wrong.pdb"))
    report = scipion_mlf.fit_residues(
        tmp_path / "map.mrc", tmp_path / "out", model=tmp_path / "wrong.pdb", threads=1
    )
    residues = report["residues"]
    assert [entry["rotamer_outlier"] for entry in residues] == [False, False, False, True, False]
    scores = [entry["q_score"] for entry in residues]
    assert scores[3] + 0.15 < min(np.delete(scores, 3))
    assert scores[3] < report["q_score"] < max(scores)
    assert "<td>PHE A4" in (tmp_path / "out/report.html").read_text(encoding="utf-8")
