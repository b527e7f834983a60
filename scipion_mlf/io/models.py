"""Reading and writing of atomic models in the PDB and mmCIF formats."""

from __future__ import annotations

import gzip
import re
from itertools import zip_longest
from math import dist
from pathlib import Path
from typing import Any, Iterator, Sequence

import gemmi
import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.model_fitting.protein import Protein, get_atom_names
from ..algorithms.model_fitting.residue_library import SIDE_CHAINS
from ..algorithms.model_fitting.torsion_search import ClashAtoms, get_atom_types
from ..errors import InputError
from .density import MapFile, report_read_errors
from .files import write_text

_MIN_CA_DISTANCE, _MAX_CA_DISTANCE = 2.3, 4.7  # Å in bonded residues, allowing for coordinate error
_MAX_PDB_ATOMS = 99_999
_PDB_TOLERANCE = 0.011  # the format rounds B-factors to two decimals
_HIT_B_FACTOR = 20.0  # Å²
# These mmCIF categories describe the input's coordinates, and are false after rebuilding.
_STALE_CATEGORIES = ("_pdbx_unobs_or_zero_occ_atoms.", "_pdbx_validate_")


class ModelFile:
    """A PDB or mmCIF file, of which only the first model's standard residues are modified.

    Attributes
    ----------
    protein
        Those residues, in their first conformer. `write` saves changes to the incomplete ones.
    is_incomplete
        (R,) the residues to rebuild, as determined when the file was read.
    atom_count
        The number of atoms in all models.
    """

    def __init__(self, path: Path) -> None:
        self._document = gemmi.cif.Document()  # remains empty for a PDB file
        open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
        with report_read_errors(path, "a PDB or mmCIF file"), open_file(path, "rb") as file:
            # gemmi cannot return header text that is not UTF-8.
            structure = self._structure = gemmi.read_structure_string(
                file.read().decode("utf-8", "replace"),
                format=gemmi.CoorFormat.Detect,
                save_doc=self._document,
            )
        if len(self._document):
            # setup_entities would also merge entities, to which other categories refer by id.
            structure.add_entity_types()
            structure.assign_subchains()
            structure.ensure_entities()
        else:
            structure.name = re.sub(r"[^!-~]", "_", path.name.partition(".")[0]) or "model"
            structure.setup_entities()
            structure.assign_label_seq_id()
        self.atom_count = sum(model.count_atom_sites() for model in structure)
        self._residues, hetero_atoms = [], []
        for chain in structure[0] if len(structure) else ():
            for residue in chain.first_conformer():
                if residue.name in SIDE_CHAINS and residue.find_atom("CA", "*"):
                    self._residues.append((chain.name, residue))
                elif not residue.is_water():
                    hetero_atoms += [atom for atom in residue if not atom.is_hydrogen()]
        if not self._residues:
            raise InputError(f"{path}: has no amino acid with a C-alpha; give a protein model")
        coordinates = [
            atom.pos.tolist() if (atom := residue.find_atom(name, "*")) else [np.nan] * 3
            for _, residue in self._residues
            for name in get_atom_names(residue.name)
        ]
        names = [residue.name for _, residue in self._residues]
        self.protein = Protein(
            names,
            np.array(coordinates),
            self._find_peptide_bonds(),
            _create_clash_atoms(hetero_atoms),
        )
        self.is_incomplete = self.protein.find_incomplete_residues()

    @property
    def residue_ids(self) -> list[tuple[str, str]]:
        """Each residue's chain name, and its number with any insertion code."""
        return [(chain_name, str(residue.seqid)) for chain_name, residue in self._residues]

    def write(self, output_directory: Path) -> None:
        """Write fitted.cif and fitted.pdb, with each rebuilt residue in one conformation."""
        rebuilt_altlocs = {}
        for index in np.flatnonzero(self.is_incomplete):
            chain_name, residue = self._residues[index]
            _replace_atoms(residue, self.protein.get_residue_coordinates(index))
            rebuilt_altlocs[chain_name, str(residue.seqid), residue.name] = residue[0].altloc
        links_changed = False
        for connection in self._structure.connections:
            for partner in connection.partner1, connection.partner2:
                key = partner.chain_name, str(partner.res_id.seqid), partner.res_id.name
                if rebuilt_altlocs.get(key, partner.altloc) != partner.altloc:
                    partner.altloc, links_changed = rebuilt_altlocs[key], True
        _renumber_atoms(self._structure)
        if len(self._document):
            self._update_document(links_changed)
        else:
            self._document = self._structure.make_mmcif_document()
        _write_structure(self._structure, self._document, output_directory)

    def _update_document(self, links_changed: bool) -> None:
        """Replace the atoms in the input mmCIF document, which keeps what gemmi does not parse."""
        block = self._document[0]
        categories = block.get_mmcif_category_names()
        groups = gemmi.MmcifOutputGroups(False, atoms=True, group_pdb=True, atom_type=True)
        groups.conn = links_changed
        groups.auth_all = bool(block.find_values("_atom_site.auth_atom_id"))
        groups.entity = groups.struct_asym = "_entity." not in categories
        if self.is_incomplete.any():
            for category in categories:
                if category.startswith(_STALE_CATEGORIES):
                    block.find_mmcif_category(category).erase()
        self._structure.update_mmcif_block(block, groups)

    def _find_peptide_bonds(self) -> Array:
        """Return a mask (R,) of the residues that are bonded to the next, by C-alpha distance."""
        ca = [residue.find_atom("CA", "*").pos.tolist() for _, residue in self._residues]
        distances = np.linalg.norm(np.diff(ca, axis=0), axis=1)
        chain_names = np.array(self.residue_ids)[:, 0]
        is_in_range = (distances > _MIN_CA_DISTANCE) & (distances < _MAX_CA_DISTANCE)
        return np.append(is_in_range & (chain_names[1:] == chain_names[:-1]), False)


def write_hits(
    hits: Sequence[Protein], output_directory: Path, map_file: MapFile | None = None
) -> None:
    """Write one model per hit, with the cell and space group of `map_file` if it is a crystal."""
    structure = gemmi.Structure()
    structure.name = "hits"
    if map_file and map_file.is_periodic:
        structure.cell, structure.spacegroup_hm = map_file.cell, map_file.space_group.xhm()
    for rank, protein in enumerate(hits, 1):
        chain, model = gemmi.Chain("A"), gemmi.Model(rank)
        for index, name in enumerate(protein.residue_names):
            residue = gemmi.Residue()
            residue.name, residue.seqid, residue.het_flag = name, gemmi.SeqId(index + 1, " "), "A"
            for atom_name, position in zip(
                get_atom_names(name), protein.get_residue_coordinates(index)
            ):
                atom = _create_atom(atom_name, _HIT_B_FACTOR)
                atom.pos = gemmi.Position(*position)
                residue.add_atom(atom)
            chain.add_residue(residue)
        model.add_chain(chain)
        structure.add_model(model)
    structure.setup_entities()
    structure.assign_serial_numbers()
    _write_structure(structure, structure.make_mmcif_document(), output_directory)


def _create_clash_atoms(atoms: Sequence[gemmi.Atom]) -> ClashAtoms:
    """Weight `atoms` by occupancy. A metal is a weakly repelling oxygen, to permit coordination."""
    return ClashAtoms(
        np.reshape([atom.pos.tolist() for atom in atoms], (-1, 3)),
        get_atom_types(["O" if atom.element.is_metal else atom.element.name for atom in atoms]),
        np.array([0.2 if atom.element.is_metal else atom.occ for atom in atoms]),
    )


def _create_atom(name: str, b_factor: float) -> gemmi.Atom:
    atom = gemmi.Atom()
    atom.name, atom.element, atom.occ, atom.b_iso = name, gemmi.Element(name[0]), 1, b_factor
    return atom


def _replace_atoms(residue: gemmi.Residue, positions: Array) -> None:
    """Give `residue` one conformation at `positions` (A, 3), in the order of `get_atom_names`.

    Input atoms keep their isotropic and anisotropic B-factors, charge and serial number.
    """
    input_atoms = {atom.name: atom.clone() for atom in list(residue)[::-1]}  # the first conformer
    ca_atoms = [atom for atom in residue if atom.name == "CA"]
    occupancy = min(sum(atom.occ for atom in ca_atoms), 1) or 1
    # A residue that is wholly one conformer is the alternative to another residue or ligand.
    altloc = ca_atoms[0].altloc if len(ca_atoms) == 1 else "\0"
    atoms = []
    for name, position in zip(get_atom_names(residue.name), positions):
        atoms.append(input_atoms.get(name) or _create_atom(name, ca_atoms[0].b_iso))
        atoms[-1].pos = gemmi.Position(*position)
    if "OXT" in input_atoms:
        atoms.append(input_atoms["OXT"])
    del residue[:]
    for atom in atoms:
        atom.occ, atom.altloc = occupancy, altloc
        residue.add_atom(atom)


def _renumber_atoms(structure: gemmi.Structure) -> None:
    """Assign consecutive serial numbers, and update the CONECT records that refer to them."""
    old_serials = [site.atom.serial for site in structure[0].all()]
    bonds = structure.conect_map
    structure.assign_serial_numbers(numbered_ter=True)
    new_serials = dict(zip(old_serials, (site.atom.serial for site in structure[0].all())))
    structure.clear_conect()
    pairs = (tuple(sorted((first, second))) for first in bonds for second in bonds[first])
    for first, second in dict.fromkeys(pairs):
        if first in new_serials and second in new_serials:
            order = max(bonds.get(first, []).count(second), 1)
            structure.add_conect(new_serials[first], new_serials[second], order)


def _write_structure(
    structure: gemmi.Structure, document: gemmi.cif.Document, output_directory: Path
) -> None:
    """Write `document` as fitted.cif, and `structure` as fitted.pdb if that format preserves it."""
    write_text(output_directory / "fitted.cif", document.as_string())
    if pdb_text := _format_pdb(structure):
        write_text(output_directory / "fitted.pdb", pdb_text)


def _format_pdb(structure: gemmi.Structure) -> str | None:
    """Return `structure` in the PDB format, or None if its atoms would not read back unchanged."""
    if structure[0].count_atom_sites() > _MAX_PDB_ATOMS:
        return None
    shortened = structure.clone()
    shortened.shorten_ccd_codes()  # HETNAM records map the aliases back to five-letter codes
    try:
        text = shortened.make_pdb_string(
            gemmi.PdbWriteOptions(conect_records=True, preserve_serial=True)
        )
        parsed = gemmi.read_pdb_string(text)
    except (RuntimeError, ValueError):  # for example a chain name of three characters
        return None
    parsed.merge_chain_parts()
    pairs = zip_longest(_list_atoms(structure), _list_atoms(parsed), fillvalue=((), ()))
    is_preserved = all(
        identity == parsed_identity and dist(values, parsed_values) < _PDB_TOLERANCE
        for (identity, values), (parsed_identity, parsed_values) in pairs
    )
    return text if is_preserved else None


def _list_atoms(structure: gemmi.Structure) -> Iterator[tuple[tuple[Any, ...], tuple[float, ...]]]:
    """Yield each atom's identifiers, and its position and B-factor."""
    for index, model in enumerate(structure):
        for site in model.all():
            residue, atom = site.residue, site.atom
            identity = index, site.chain.name, residue.name, str(residue.seqid), atom.name
            yield identity, (*atom.pos.tolist(), atom.b_iso)
