"""Build side chains on a backbone with Coot: python coot_side_chains.py MAP MODEL OUTPUT

Each residue gets its best-fitting rotamer, and each chain is then refined in real space.
Requires coot-headless-api.
"""

import sys

import coot_headless_api

map_path, model_path, output_path = sys.argv[1:]
coot = coot_headless_api.molecules_container_t(False)
coot.set_make_backups(False)
coot.set_refinement_is_verbose(False)
model_id = coot.read_pdb(model_path)
if map_path.endswith(".mtz"):
    labels = ("2FOFCWT", "PH2FOFCWT") if "omit" in map_path else ("FWT", "PHWT")
    map_id = coot.read_mtz(map_path, *labels, "", False, False)
else:
    map_id = coot.read_ccp4_map(map_path, False)
coot.set_imol_refinement_map(map_id)
with open(model_path) as file:
    ca_records = [line for line in file if line.startswith("ATOM") and line[12:16] == " CA "]
for record in ca_records:
    residue_name, chain_name, residue_number = record[17:20], record[21], int(record[22:26])
    if residue_name != "GLY":
        coot.mutate(model_id, f"//{chain_name}/{residue_number}", residue_name)
        coot.auto_fit_rotamer(model_id, chain_name, residue_number, "", "", map_id)
for chain_name in sorted({record[21] for record in ca_records}):
    coot.refine_residues_using_atom_cid(model_id, f"//{chain_name}", "CHAIN", 1000)
coot.write_coordinates(model_id, output_path)
