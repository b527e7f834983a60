"""Compare fit-residues' rotamer outliers with MolProbity's, and score deposited models.

    python benchmarks/validation.py GRID_DIRECTORY MODEL [MODEL ...]

GRID_DIRECTORY is Top8000_rotamer_pct_contour_grids of github.com/rlabduke/reference_data.
MolProbity's outliers are the side chains below 0.3 % in these grids.
"""

import sys
from functools import lru_cache
from pathlib import Path

import numpy as np
from scipy.ndimage import map_coordinates

from scipion_mlf.algorithms.model_fitting import validation
from scipion_mlf.algorithms.model_fitting.protein import Protein
from scipion_mlf.io.models import ModelFile

OUTLIER_FRACTION, FAVORED_FRACTION = 0.003, 0.02


@lru_cache
def read_grid(directory, residue_name):
    """Return a residue's grid of percentiles, and the bin width of each axis in degrees."""
    stem = "phetyr" if residue_name in ("PHE", "TYR") else residue_name.lower()
    lines = Path(directory, f"rota8000-{stem}.data").read_text().splitlines()
    axes = np.array([line.split()[2:5] for line in lines if line.startswith("#   x")], float)
    rows, widths = np.loadtxt(lines), (axes[:, 1] - axes[:, 0]) / axes[:, 2]
    grid = np.zeros(axes[:, 2].astype(int))
    grid[tuple((rows[:, :-1] // widths).astype(int).T % np.array(grid.shape)[:, None])] = rows[
        :, -1
    ]
    return grid, widths


def compute_percentile(directory, residue_name, coordinates):
    grid, widths = read_grid(directory, residue_name)
    torsions = np.degrees(validation.compute_chi_torsions(residue_name, coordinates))[: grid.ndim]
    return map_coordinates(grid, (torsions / widths - 0.5)[:, None], order=1, mode="grid-wrap")[0]


def read_complete_residues(path):
    protein = ModelFile(Path(path)).protein
    indices = np.flatnonzero(np.bincount(protein.residue_indices, ~protein.has_coordinates) == 0)
    return Protein(
        [protein.residue_names[index] for index in indices],
        np.concatenate([protein.get_residue_coordinates(index) for index in indices]),
        protein.is_bonded_to_next[indices] & (np.diff(indices, append=-1) == 1),
    )


def main(grid_directory, *model_paths):
    percentiles, is_flagged = [], []
    for path in model_paths:
        protein = read_complete_residues(path)
        outliers = validation.find_rotamer_outliers(protein)
        clash_count = len(validation.find_clashes(protein)[0])
        print(f"{path}: {len(outliers)} residues, {outliers.sum()} outliers, {clash_count} clashes")
        for index, name in enumerate(protein.residue_names):
            if name not in ("GLY", "ALA"):
                coordinates = protein.get_residue_coordinates(index)
                percentiles.append(compute_percentile(grid_directory, name, coordinates))
                is_flagged.append(outliers[index])
    categories = np.digitize(percentiles, [OUTLIER_FRACTION, FAVORED_FRACTION])
    for category, label in enumerate(("outliers", "allowed", "favoured")):
        flags = np.array(is_flagged)[categories == category]
        print(f"MolProbity's {label}: {flags.sum()} of {len(flags)} are flagged")


if __name__ == "__main__":
    main(*sys.argv[1:])
