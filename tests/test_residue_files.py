"""fit-residues preserves its model, positions maps by their headers, and obeys --memory."""

import re
import subprocess
import sys
from pathlib import Path

import gemmi
import mrcfile
import numpy as np
import pytest

from scipion_mlf import InputError, fit_residues
from scipion_mlf.algorithms.model_fitting.protein import CA, Protein
from scipion_mlf.io.density import MapFile
from scipion_mlf.io.models import write_hits
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.tests.peptides import VOXEL_SIZE, read_map_origin, write_peptide

LIGAND = "A1B2C"
ANISOTROPIC_B = (0.3, 0.2, 0.1, 0.01, 0.02, 0.03)


@pytest.fixture
def peptide(tmp_path, rng, monkeypatch):
    """Write map.mrc and fitted.pdb into the working directory."""
    monkeypatch.chdir(tmp_path)
    return write_peptide(tmp_path, rng, "AKFL")


@pytest.fixture
def structure(peptide):
    """Two models of a crystal, with a truncated lysine that is linked to a ligand."""
    structure = gemmi.read_structure("fitted.pdb")
    structure.cell = gemmi.UnitCell(80, 90, 99, 90, 101, 90)
    structure.spacegroup_hm = "P 1 21 1"
    chain = structure[0][0]
    lysine = chain[1]
    del lysine[5:]
    lysine.seqid = gemmi.SeqId(1, "A")
    lysine[1].aniso = gemmi.SMat33f(*ANISOTROPIC_B)
    for atom in lysine:
        atom.occ = 0.5
    ligand, atom = gemmi.Residue(), lysine[0].clone()
    ligand.name = LIGAND
    ligand.seqid = gemmi.SeqId(901, " ")
    ligand.het_flag = "H"
    atom.pos, atom.name = gemmi.Position(1, 2, 3), "N1"
    ligand.add_atom(atom)
    chain.add_residue(ligand)
    link = gemmi.Connection()
    link.name, link.type = "covale1", gemmi.ConnectionType.Covale
    link.partner1 = gemmi.AtomAddress("A", gemmi.SeqId(1, "A"), "LYS", "CB")
    link.partner2 = gemmi.AtomAddress("A", ligand.seqid, LIGAND, "N1")
    structure.connections.append(link)
    structure.add_model(structure[0]).num = 2
    structure.setup_entities()
    structure.assign_serial_numbers(numbered_ter=True)
    return structure


def complete_model(model_path):
    fit_residues("map.mrc", "out", model=model_path)


@pytest.mark.parametrize("model_path", ["start.cif", "start.pdb"])
def test_both_output_formats_preserve_the_model(structure, model_path):
    structure.make_mmcif_document().write_file("start.cif")
    structure.shorten_ccd_codes()
    structure.write_pdb("start.pdb")
    complete_model(model_path)
    for output_path in "out/fitted.cif", "out/fitted.pdb":
        result = gemmi.read_structure(output_path)
        assert [model[0][-1].name for model in result] == [LIGAND, LIGAND]
        assert [len(model[0][1]) for model in result] == [9, 5]
        assert result.cell.parameters == structure.cell.parameters
        assert result.spacegroup_hm == "P 1 21 1"
        lysine, (link,) = result[0][0][1], result.connections
        assert str(lysine.seqid) == "1A"
        assert {atom.occ for atom in lysine} == {0.5}
        assert lysine[1].aniso.elements_pdb() == pytest.approx(ANISOTROPIC_B, abs=1e-4)
        assert result[0].find_cra(link.partner1).atom.name == "CB"
        assert result[0].find_cra(link.partner2).residue.name == LIGAND


def test_mmcif_categories_that_gemmi_does_not_parse_are_preserved(structure):
    document = structure.make_mmcif_document()
    categories = {
        "_entity.": {**document[0].get_mmcif_category("_entity."), "details": ["a b", "Å"]},
        "_em_3d_reconstruction.": {"resolution": ["2.1"]},
        "_chem_comp.": {"id": [LIGAND], "name": ["an inhibitor"]},
    }
    stale = {"_pdbx_unobs_or_zero_occ_atoms.": {"auth_atom_id": ["NZ"]}}
    for name, columns in {**categories, **stale}.items():
        document[0].set_mmcif_category(name, columns)
    document.write_file("start.cif")
    complete_model("start.cif")
    block = gemmi.cif.read("out/fitted.cif")[0]
    assert {name: block.get_mmcif_category(name) for name in categories} == categories
    assert not set(stale) & set(block.get_mmcif_category_names())


def test_conect_records_are_renumbered_and_latin_1_remarks_are_accepted(structure):
    chain = structure[0][0]
    structure.add_conect(chain[1][4].serial, chain[-1][0].serial, 1)
    structure.shorten_ccd_codes()
    text = structure.make_pdb_string(gemmi.PdbWriteOptions(conect_records=True))
    Path("start.pdb").write_text(f"REMARK   1 2.1 Å\n{text}", encoding="latin-1")
    complete_model("start.pdb")
    result = gemmi.read_structure("out/fitted.pdb")
    first, second = result[0][0][1][4].serial, result[0][0][-1][0].serial
    assert result.conect_map == {first: [second], second: [first]}


@pytest.mark.parametrize(
    ("chain_name", "number", "atom_name"),
    [("LONG", 901, "N1"), ("A", 3_000_000, "N1"), ("A", -1200, "N1"), ("A", 901, "N1234")],
)
def test_no_pdb_file_is_written_if_it_would_lose_a_name(structure, chain_name, number, atom_name):
    structure.rename_chain("A", chain_name)
    ligand = structure[0][0][-1]
    ligand.seqid, ligand[0].name = gemmi.SeqId(number, " "), atom_name
    structure.make_mmcif_document().write_file("start.cif")
    complete_model("start.cif")
    chain = gemmi.read_structure("out/fitted.cif")[0][0]
    assert (chain.name, chain[-1].seqid.num, chain[-1][0].name) == (chain_name, number, atom_name)
    assert not Path("out/fitted.pdb").exists()


@pytest.mark.parametrize("angles", [(90, 90, 90), (0, 0, 0), (80, 105, 120)])
@pytest.mark.parametrize("origin", [(0, 0, 0), (-7.3, 40.1, 3)])
@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 2, 0), (2, 1, 0)])
def test_peak_coordinates_follow_the_map_header(tmp_path, angles, origin, axes):
    """The map covers part of its cell, and has a different voxel size on each axis."""
    start, sampling, peak_index = np.array([[-5, 33, 2], [30, 40, 50], [4, 9, 6]])
    values, axes = np.zeros((12, 14, 16), np.float32), list(axes)
    values[tuple(peak_index)] = 1
    with mrcfile.new(tmp_path / "map.mrc", values.transpose(axes[::-1]).copy()) as file:
        header = file.header
        header.mapc, header.mapr, header.maps = np.add(axes, 1)
        header.nxstart, header.nystart, header.nzstart = start[axes]
        header.mx, header.my, header.mz = sampling
        header.cella = (60, 72, 110)
        header.cellb = angles
        header.origin = origin
    matrix = np.array(gemmi.UnitCell(60, 72, 110, *(angle or 90 for angle in angles)).orth.mat)
    expected = origin + matrix @ ((peak_index + start * (not any(origin))) / sampling)
    density = MapFile(tmp_path / "map.mrc").resample_region(expected[None], 3)
    index = np.unravel_index(density.values.argmax(), density.values.shape)
    np.testing.assert_allclose(
        density.origin + density.spacing * np.array(index), expected, 0, 1e-3
    )
    assert density.values.max() == pytest.approx(1, abs=1e-3)


def test_symmetry_operators_follow_the_origin_and_hits_keep_the_unit_cell(peptide):
    with mrcfile.open("map.mrc", "r+") as file:
        file.header.ispg = 3  # P2, whose axis along y passes through the origin
    map_file = MapFile(Path("map.mrc"))
    origin = read_map_origin("map.mrc")
    operators = map_file.find_symmetry_operators(origin[None])
    assert np.linalg.norm(operators @ [*origin, 1] - origin, axis=1).min() < 1e-3
    write_hits([peptide], Path(), map_file)
    result = gemmi.read_structure("fitted.cif")
    assert result.spacegroup_hm == "P 1 2 1"
    assert result.cell.parameters == pytest.approx(map_file.cell.parameters, abs=1e-3)


def test_invalid_input_is_rejected_before_the_output_directory_exists(peptide: Protein):
    """A cryo-EM map is not periodic, so there is no density one box length away."""
    offset = np.array([VOXEL_SIZE * mrcfile.read("map.mrc").shape[2], 0, 0])
    moved = gemmi.read_structure("fitted.pdb")
    moved[0].transform_pos_and_adp(gemmi.Transform(gemmi.Mat33(), gemmi.Vec3(*offset)))
    moved.write_pdb("moved.pdb")
    sphere = {"sequence": "K", "sphere": (*peptide.get_residue_coordinates(1)[CA] + offset, 2)}
    training = {"training_map": "map.mrc", "training_model": "moved.pdb"}
    Path("truncated.mrc").write_bytes(Path("map.mrc").read_bytes()[:5000])
    for map_name, options, message in [
        ("map.mrc", {"model": "moved.pdb"}, "does not lie in the density"),
        ("map.mrc", {"model": "fitted.pdb", **training}, "moved.pdb: does not lie in the density"),
        ("map.mrc", sphere, "has no density"),
        ("map.mrc", {**sphere, "search": "exhaustive"}, "has no density"),
        ("map.mrc", {"model": "fitted.pdb", "memory": 0.1}, "needs about"),
        ("map.mrc", {"model": "absent.pdb"}, "cannot be read"),
        ("truncated.mrc", {"model": "fitted.pdb"}, "cannot be read"),
    ]:
        with pytest.raises(InputError, match=message):
            fit_residues(map_name, "out", **options)
        assert not Path("out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/status")
def test_peak_memory_stays_within_the_estimate(peptide: Protein):
    values = mrcfile.read("map.mrc")
    padding = [(0, 340 - length) for length in values.shape]
    write_mrc(Path("large.mrc"), np.pad(values, padding), VOXEL_SIZE, read_map_origin("map.mrc"))
    script = """from scipion_mlf.cli import main
main()
print(open("/proc/self/status").read())"""
    sphere = " ".join(map(str, peptide.get_residue_coordinates(1)[CA]))
    arguments = f"fit-residues large.mrc --sequence K --sphere {sphere} 3 --out out --threads 16"

    def measure_run(limit):
        command = [sys.executable, "-c", script, *arguments.split(), "--memory", limit]
        output = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
        return output, int(re.search(r"VmHWM:\s+(\d+) kB", output)[1]) * 1024 / 1e9

    output, rejection_gigabytes = measure_run("0.3")
    assert rejection_gigabytes < 0.3
    required = re.search(r"needs about (\S+) GB", output)[1]
    output, peak_gigabytes = measure_run(required)
    assert "thread count to 1 " in output
    assert "Done in" in output
    assert 0.4 * float(required) < peak_gigabytes < float(required)
