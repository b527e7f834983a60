"""Benchmark the analysis of continuous motion: python benchmarks/motion.py [EXPERIMENT ...]

All jobs start from the true poses.
"""

from pathlib import Path
from tempfile import mkdtemp

import mrcfile
import numpy as np
from harness import print_header, print_row, run_experiments, run_yardstick
from variability import run_fixed_pose_job

from scipion_mlf.algorithms.imaging.fsc import compute_fsc
from scipion_mlf.algorithms.imaging.masks import compute_pixel_radii


def read_maps(paths) -> np.ndarray:
    return np.array([mrcfile.read(path) for path in paths])


def score_maps(directory: Path, maps: np.ndarray) -> tuple[float, float, float]:
    """Compare each map with the true state that it matches best, inside the particle's sphere.

    Returns the mean correlation, the same after each series' mean is subtracted, and the mean FSC.
    """
    paths = sorted(directory.glob("truth/state_*.mrc"))
    with mrcfile.open(paths[0]) as mrc:
        radius = float((directory / "diameter.txt").read_text()) / mrc.voxel_size.x / 2
    mask = np.clip((radius + 3 - compute_pixel_radii(maps.shape[-1], 3)) / 3, 0, 1)
    states, maps = read_maps(paths) * mask, maps * mask

    def correlate_maps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.corrcoef(first[:, mask > 0], second[:, mask > 0])[: len(first), len(first) :]

    changes = correlate_maps(maps - maps.mean(axis=0), states - states.mean(axis=0))
    correlations = correlate_maps(maps, states)
    fsc = compute_fsc(maps, states[correlations.argmax(axis=1)])[:, 1 : maps.shape[-1] // 2]
    scores = correlations.max(axis=1), changes.max(axis=1), fsc
    return tuple(round(float(values.mean()), 3) for values in scores)


def score_coordinates(directory: Path, path: Path) -> float:
    return run_yardstick("score_realistic.py", directory, path)["neighbour_error"]


def _print_motion_scores(directory: Path, *cases: str) -> None:
    titles = "case", "shape", "components", "modes", "neighbour error", "trajectory", "series"
    print_header(*titles, "CPU s", "MB")
    for case in cases:
        name, *arguments = case.split()
        case_directory = Path(mkdtemp(dir=directory))
        run_yardstick("realistic.py", name, case_directory, *arguments)
        output_directory, report, cost = run_fixed_pose_job(case_directory, "covariance")
        print_row(
            case,
            report["motion"]["shape"],
            len(report["components"]),
            len(report["motion"]["modes"]),
            score_coordinates(case_directory, output_directory / "coordinates.npy"),
            *(
                score_maps(case_directory, read_maps(output_directory.glob(f"{prefix}_???.mrc")))
                for prefix in ("trajectory", "series")
            ),
            round(cost["cpu_seconds"]),
            round(cost["megabytes"]),
        )


def follow_motions(directory: Path) -> None:
    """Score uniform motions. Maps have the three scores of `score_maps`."""
    _print_motion_scores(
        directory,
        "igg --box 64 --count 12000",
        "igg --box 32 --count 3000 --seed 2",
        "hinge --count 6000 --seed 1",
    )


def follow_full_size_motion(directory: Path) -> None:
    """Score 100,000 particles of 128 pixels."""
    _print_motion_scores(directory, "igg")


if __name__ == "__main__":
    run_experiments(follow_motions, follow_full_size_motion)
