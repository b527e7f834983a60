"""The files of a continuous motion in a run's output directory."""

from __future__ import annotations

from pathlib import Path

MOTION_DIRECTORY = "motion"  # in which classify3d analyses a continuum
POSITIONS_FILE = "positions.npy"


def find_motion_directory(output_directory: Path) -> Path | None:
    """Return the directory with the finished motion analysis of a run, if there is one."""
    for directory in output_directory, output_directory / MOTION_DIRECTORY:
        if (directory / POSITIONS_FILE).exists() and (directory / "report.json").exists():
            return directory
    return None


def list_trajectory_maps(directory: Path) -> list[Path]:
    return sorted(directory.glob("trajectory_???.mrc"))
