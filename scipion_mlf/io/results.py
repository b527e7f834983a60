"""Reading of the maps and arrays in a run's output directory, for reports and viewers."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterator

import numpy as np

from ..algorithms.analysis.classical.results import ClassicalResults
from ..algorithms.analysis.variability.covariance import CovarianceResults
from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.fourier import VolumeGrid, center_origin
from .checkpoint import load_state
from .images import ImageFile, read_map
from .run_directory import CHECKPOINT_FILE

COORDINATES_FILE = "coordinates.npy"
TREE_FILE = "tree.npz"


def get_class_map_path(directory: Path, number: int, prefix: str = "class") -> Path:
    return directory / f"{prefix}_{number:03d}.mrc"


def _read_numbered_map(directory: Path, number: int, prefix: str = "class") -> Array:
    return read_map(get_class_map_path(directory, number, prefix))[0]


def read_class_maps(directory: Path, report: dict[str, Any]) -> list[Array]:
    """Return each class's centred map (z, y, x), from the checkpoint if the run is unfinished."""
    if report.get("unfinished"):
        maps = load_state(directory / CHECKPOINT_FILE).model.maps.mean(axis=0)
        grid = VolumeGrid(
            min(report["box"], 2 * maps.shape[-1]), VolumeGrid.from_maps(maps).dimensions
        )
        return [center_origin(grid.resample_maps(class_map)) for class_map in maps]
    if (directory / "classes.mrcs").exists():
        return list(ImageFile.from_path(directory / "classes.mrcs").read_sections()[:, np.newaxis])
    return [_read_numbered_map(directory, entry["number"]) for entry in report["classes"]]


def read_difference_maps(
    directory: Path, report: dict[str, Any]
) -> Iterator[tuple[int, Array, Array]]:
    """Yield a class's number, the map subtracted from it and their difference in units of σ."""
    for entry in report["classes"]:
        if baseline_number := entry.get("difference_from"):
            difference = _read_numbered_map(directory, entry["number"], "difference")
            yield entry["number"], _read_numbered_map(directory, baseline_number), difference


def read_variability(directory: Path, report: dict[str, Any]) -> CovarianceResults:
    """Return the results of a covariance run."""
    return CovarianceResults(
        read_map(directory / "map.mrc")[0],
        [
            _read_numbered_map(directory, component["number"], "eigenvolume")
            for component in report["components"]
        ],
        np.load(directory / COORDINATES_FILE),
        np.load(directory / "posteriors.npy").argmax(axis=1),
    )


def read_occupancy(directory: Path, report: dict[str, Any]) -> dict[str, Array]:
    """Return the maps of an occupancy run by file stem."""
    stems = ["map", "site"]
    if report["decoy"]:
        stems.append("decoy")
    if report["varies"]:
        stems += ["filled", "empty"]
    return {stem: read_map(directory / f"{stem}.mrc")[0] for stem in stems}


def read_classical_results(directory: Path, report: dict[str, Any]) -> ClassicalResults:
    """Return the results of an MSA, clustering or alignment run. Absent files give empty arrays."""

    def read_images(stack_name: str, volume_prefix: str) -> Array:
        """Return the images of a stack, or else the central section of each volume."""
        if (directory / stack_name).exists():
            return ImageFile.from_path(directory / stack_name).read_sections()
        paths = sorted(directory.glob(f"{volume_prefix}_???.mrc"))
        return np.array([read_map(path)[0][report["box"] // 2] for path in paths])

    def load_optional(name: str) -> Any:
        return np.load(directory / name) if (directory / name).exists() else np.empty((0, 1))

    return ClassicalResults(
        read_images("classes.mrcs", "class"),
        read_images("eigenimages.mrcs", "eigenvolume"),
        load_optional(COORDINATES_FILE),
        load_optional("posteriors.npy").argmax(axis=1),
        dict(load_optional(TREE_FILE)).get("linkage", np.empty((0, 4))),
    )
