"""The names of the files in a run's output directory."""

from __future__ import annotations

from pathlib import Path

CHECKPOINT_FILE = "checkpoint.npz"
AB_INITIO_CHECKPOINT = "checkpoint_ab_initio.npz"
PROGRESS_FILE = "progress.json"
RUN_RECORD_FILE = "run.json"
_RESULT_PATTERNS = (
    "particles.star",
    "volumes.star",
    "optimisation_set.star",
    "posteriors.npy",
    "class*.mrc*",
    "class_???.star",
    "map*.mrc",
    "mask.mrc",
    "local_resolution.mrc",
    "difference_*.mrc",
    "mirrored_*.mrc",
    "variance.mrc",
    "significance.mrc",
    "focus.mrc",
    "site.mrc",
    "decoy.mrc",
    "filled.mrc",
    "empty.mrc",
    "sites.npy",
    "subparticles.*",
    "eigenvolume_*.mrc",
    "trajectory_*.mrc",
    "mode_*.mrc",
    "positions.npy",
    "series_*.mrc",
    "resamples.mrc",
    "coordinates.npy",
    "eigenimages.mrcs",
    "cores.*",
    "fitted.*",
    "tree.npz",
    "report.*",
    CHECKPOINT_FILE,
    AB_INITIO_CHECKPOINT,
)


def list_result_files(output_directory: Path) -> list[Path]:
    """Return the existing files that a job could overwrite."""
    return [path for pattern in _RESULT_PATTERNS for path in output_directory.glob(pattern)]
