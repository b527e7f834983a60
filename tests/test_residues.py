"""Fitting of amino acids into synthetic maps, and into experimental maps if they are available."""

from collections import defaultdict
from dataclasses import replace
from itertools import product

import gemmi
import mrcfile
import numpy as np
import pytest

from scipion_mlf import InputError, fit_residues
from scipion_mlf.algorithms.imaging.poses import draw_random_rotations
from scipion_mlf.algorithms.model_fitting import pictorial
from scipion_mlf.algorithms.model_fitting.atom_tree import compute_torsion, get_side_chain_tree
from scipion_mlf.algorithms.model_fitting.density import Density
from scipion_mlf.algorithms.model_fitting.protein import CA, OXYGEN, Protein
from scipion_mlf.algorithms.model_fitting.residue_library import SIDE_CHAINS
from scipion_mlf.io.density import MapFile
from scipion_mlf.io.models import ModelFile
from scipion_mlf.tests.peptides import (
    VOXEL_SIZE,
    compute_residue_errors,
    write_peptide,
    write_stripped_model,
)

BACKBONE_ATOM_NAMES = ("N", "CA", "C", "O")


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("peptide")


@pytest.fixture(scope="module")
def truth(data_directory):
    """A peptide of all 20 residue types, written to `data_directory` with its map."""
    return write_peptide(data_directory, np.random.default_rng(0))


def test_dynamic_programming_equals_brute_force_search(rng):
    grid = pictorial.PoseGrid(np.zeros(3), 0, 1.0, (3, 2, 2))
    match_scores = Density(rng.random((9, 9, 9), np.float32) * 9, np.full(3, -4.0), 1.0)
    parts = [
        pictorial.Part(parent, 0.7 * rotation[0], rotation, rng.uniform(0.2, 2, 6).astype("f4"))
        for parent, rotation in zip((-1, 0, 1, 0), draw_random_rotations(rng, 4))
    ]
    poses = []
    for half_width in grid.compute_half_widths(parts):
        axes = *map(range, grid.angle_counts), *[range(-half_width, half_width + 1)] * 3
        poses.append(np.array(list(product(*axes))))
    match_costs = [-match_scores.interpolate_at(part_poses[:, 3:]) for part_poses in poses]

    def compute_pair_costs(child):
        """Return the deformation plus match cost of `child`, by parent pose and child pose."""
        angles, offsets = grid.compute_ideal_poses(parts[child])
        parent_poses = poses[parts[child].parent_index]
        orientations = np.ravel_multi_index(parent_poses[:, :3].T, grid.angle_counts)
        ideal_poses = np.hstack([angles[orientations], parent_poses[:, 3:] + offsets[orientations]])
        steps = np.abs(ideal_poses[:, None] - poses[child])
        steps[..., [0, 2]] = np.minimum(steps[..., [0, 2]], [3, 2] - steps[..., [0, 2]])
        return steps @ parts[child].weights + match_costs[child]

    costs = (match_costs[0][:, None] + compute_pair_costs(1))[:, :, None] + compute_pair_costs(2)
    expected = min((costs + column[:, None, None]).min() for column in compute_pair_costs(3).T)
    _, cost = pictorial.find_best_configuration(parts, grid, match_scores)
    assert cost == pytest.approx(expected, abs=1e-4)


def test_ideal_geometry_agrees_with_a_refined_protein(shared_data):
    """Side chains are built at their deposited torsions, which isolates angles and chirality."""
    protein = ModelFile(shared_data / "xray/5a3h/5a3h.pdb.gz").protein
    deviations = defaultdict(list)
    for index, name in enumerate(protein.residue_names):
        tree = get_side_chain_tree(name)
        expected = np.delete(protein.get_residue_coordinates(index), OXYGEN, axis=0)
        references = expected[tree.reference_atoms[tree.rotatable_atoms].T[::-1]]
        torsions = compute_torsion(*references, expected[3 + tree.rotatable_atoms])
        actual = replace(tree, start_torsions=torsions[None]).build_coordinates(expected[:3])
        deviations[name].append(np.linalg.norm(actual - expected, axis=1).mean())
    assert len(deviations) >= 19
    assert max(map(np.nanmedian, deviations.values())) < 0.25


@pytest.mark.parametrize("atom_names", [BACKBONE_ATOM_NAMES, ("CA",)])
def test_all_twenty_residues_are_rebuilt_with_ideal_bond_lengths(
    data_directory, truth: Protein, tmp_path, rng, atom_names
):
    write_stripped_model(data_directory / "fitted.pdb", tmp_path / "start.pdb", atom_names, rng)
    fit_residues(data_directory / "map.mrc", tmp_path / "run", model=tmp_path / "start.pdb")
    assert set(truth.residue_names) == set(SIDE_CHAINS)
    for name in "fitted.pdb", "fitted.cif":
        fitted = ModelFile(tmp_path / "run" / name).protein
        assert compute_residue_errors(fitted, truth).max() < 0.6
    actual, expected = (
        np.linalg.norm(coordinates[:, None] - coordinates, axis=2)
        for coordinates in (fitted.coordinates, truth.coordinates)
    )
    assert np.abs(actual - expected)[expected < 1.85].max() < 0.08


def test_side_chain_without_density_is_flagged_and_complete_residues_do_not_move(tmp_path, rng):
    truth = write_peptide(tmp_path, rng, "AWKFL", invisible=2)
    structure = gemmi.read_structure(str(tmp_path / "fitted.pdb"))
    del structure[0][0][2][6:]
    structure.write_pdb(str(tmp_path / "start.pdb"))
    report = fit_residues(tmp_path / "map.mrc", tmp_path / "run", model=tmp_path / "start.pdb")
    assert [entry["supported"] for entry in report["residues"]] == [True, True, False, True, True]
    fitted = ModelFile(tmp_path / "run/fitted.cif").protein
    is_complete = truth.residue_indices != 2
    np.testing.assert_allclose(
        fitted.coordinates[is_complete], truth.coordinates[is_complete], atol=1e-3
    )


@pytest.mark.parametrize("use_templates", [False, True])
def test_beam_search_finds_a_tripeptide(data_directory, truth: Protein, tmp_path, use_templates):
    index = truth.residue_names.index("TRP")
    map_path = data_directory / "map.mrc"
    options = {
        "sequence": gemmi.one_letter_code(truth.residue_names[index - 1 : index + 2]),
        "sphere": (*truth.get_residue_coordinates(index)[CA] + 1, 4),
    }
    if use_templates:
        options.update(training_map=map_path, training_model=data_directory / "fitted.pdb")
    fit_residues(map_path, tmp_path / "run", **options)
    hit = ModelFile(tmp_path / "run/fitted.pdb").protein
    assert compute_residue_errors(hit, truth, index - 1).max() < 0.6


def test_exhaustive_search_finds_an_isolated_residue(tmp_path, rng):
    truth = write_peptide(tmp_path, rng, "T")
    options = {
        "sequence": "T",
        "sphere": (*truth.coordinates[CA] + 0.5, 1.5),
        "search": "exhaustive",
    }
    fit_residues(tmp_path / "map.mrc", tmp_path / "run", **options)
    hit = ModelFile(tmp_path / "run/fitted.pdb").protein
    assert (
        np.linalg.norm(hit.coordinates[:, None] - truth.coordinates, axis=2).min(axis=1).mean()
        < 0.6
    )


def test_permuted_axes_with_start_indices_equal_an_origin(data_directory, truth: Protein, tmp_path):
    paths = data_directory / "map.mrc", tmp_path / "map.ccp4"
    with mrcfile.open(paths[0]) as original, mrcfile.new(paths[1]) as permuted:
        permuted.set_data(original.data.transpose(2, 0, 1).copy())
        x, y, z = np.divide(original.header.origin.tolist(), VOXEL_SIZE).round()
        header = permuted.header
        header.mapc, header.mapr, header.maps = 2, 3, 1
        header.nxstart, header.nystart, header.nzstart = y, z, x
        header.mx, header.my, header.mz = original.data.shape[::-1]
        header.cella = original.header.cella
    expected, actual = (
        MapFile(path).resample_region(truth.coordinates, 2).interpolate_at(truth.coordinates)
        for path in paths
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    assert expected.min() > 0.6


@pytest.mark.usefixtures("truth")
def test_model_outside_the_density_is_rejected(data_directory, tmp_path):
    structure = gemmi.read_structure(str(data_directory / "fitted.pdb"))
    structure[0].transform_pos_and_adp(gemmi.Transform(gemmi.Mat33(), gemmi.Vec3(9, -9, 9)))
    structure.write_pdb(str(tmp_path / "moved.pdb"))
    with pytest.raises(InputError, match="does not lie in the density"):
        fit_residues(data_directory / "map.mrc", tmp_path / "run", model=tmp_path / "moved.pdb")


def test_side_chains_are_rebuilt_from_experimental_map_coefficients(shared_data, tmp_path, rng):
    model_path = shared_data / "xray/5a3h/5a3h.pdb.gz"
    write_stripped_model(model_path, tmp_path / "start.pdb", BACKBONE_ATOM_NAMES, rng)
    fit_residues(shared_data / "xray/5a3h/5a3h.mtz", tmp_path / "run", model=tmp_path / "start.pdb")
    fitted = ModelFile(tmp_path / "run/fitted.pdb").protein
    assert np.mean(compute_residue_errors(fitted, ModelFile(model_path).protein) < 0.6) > 0.93
