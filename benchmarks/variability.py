"""Benchmark variance and covariance: python benchmarks/variability.py [EXPERIMENT ...]

All jobs use the true poses. ASPIRE_PYTHON is the path of an interpreter that has ASPIRE.
"""

import json
import os
import subprocess
from pathlib import Path
from tempfile import mkdtemp

import mrcfile
import numpy as np
from harness import (
    compute_purity,
    print_header,
    print_row,
    run_command,
    run_experiments,
    run_yardstick,
)
from scipy import ndimage
from scipy.spatial.transform import Rotation
from simulate import Density, draw_views, read_chains, write_case

from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, uncenter_origin
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import read_star, write_star

SEEDS = range(3)
METHODS = ("direct", "bootstrap")


def run_fixed_pose_job(directory: Path, arguments: str) -> tuple[Path, dict, dict]:
    """Run a job on aligned.star; return its output directory, report and cost."""
    output_directory, (name, _, options) = Path(mkdtemp(dir=directory)), arguments.partition(" ")
    common_options = (
        f"--diameter {(directory / 'diameter.txt').read_text()} "
        f"--threads 1 --out {output_directory}"
    )
    cost = run_command(f"{name} aligned.star {options} {common_options}", directory)
    return output_directory, json.loads((output_directory / "report.json").read_text()), cost


def read_difference_maps(directory: Path) -> list[np.ndarray]:
    first, *others = map(mrcfile.read, sorted(directory.glob("truth/state_*.mrc")))
    return [other - first for other in others]


def compute_low_pass_correlation(first: np.ndarray, second: np.ndarray, max_shell: float) -> str:
    """Format the absolute correlation of two centered maps up to `max_shell`."""
    grid = VolumeGrid(min(len(first), len(second)), 3)
    maps = [
        grid.apply_low_pass(grid.resample_maps(uncenter_origin(volume)), max_shell).ravel()
        for volume in (first, second)
    ]
    return f"{abs(np.corrcoef(*maps)[0, 1]):.2f}"


def count_significant_components(report: dict) -> int:
    return sum(entry["significant"] for entry in report["components"])


def locate_variable_sites(directory: Path) -> None:
    """Measure the distance in voxels from the two highest peaks to the nearest true site."""
    print_header("seed", *METHODS)
    for seed in SEEDS:
        run_yardstick("cases.py", "minority", directory, "--seed", seed)
        truth = [
            np.array(ndimage.center_of_mass(difference))[::-1] - 32
            for difference in read_difference_maps(directory)
        ]
        cells = []
        for method in METHODS:
            report = run_fixed_pose_job(directory, f"variance --method {method}")[1]
            positions = [np.divide(peak["position"], 4) for peak in report["peaks"][:2]]
            cells.append(
                ", ".join(
                    f"{np.linalg.norm(truth - position, axis=1).min():.1f}"
                    for position in positions
                )
            )
        print_row(seed, *cells)


def count_false_positives(directory: Path) -> None:
    """Analyse one state. Uneven views keep all within 30° of z, and 5 % of the others."""
    print_header(
        "seed", "views", "particles", *(f"peaks, {method}" for method in METHODS), "components"
    )
    for seed, count in (0, 6000), (1, 6000), (2, 20_000), (3, 20_000):
        run_yardstick("cases.py", "single", directory, "--seed", seed, "--count", count)
        if is_uneven := count > 6000:
            blocks = read_star(directory / "aligned.star")
            is_retained = np.abs(blocks["particles"].parse_numbers("rlnAngleTilt") - 90) > 60
            is_retained[::20] = True
            blocks["particles"] = blocks["particles"][np.flatnonzero(is_retained)]
            write_star(directory / "aligned.star", blocks)
        peaks = [
            len(run_fixed_pose_job(directory, f"variance --method {method}")[1]["peaks"])
            for method in METHODS
        ]
        report = run_fixed_pose_job(directory, "covariance")[1]
        print_row(
            seed,
            "uneven" if is_uneven else "even",
            report["particles"],
            *peaks,
            count_significant_components(report),
        )


def recover_states(directory: Path) -> None:
    """Compare the first eigenvolume with the true difference at 25 Å, and score the classes."""
    print_header("case", "seed", "components", "correlation", "purity", "mean class probability")
    for script, case, seeds in ("cases.py", "ribosome", SEEDS), ("experimental.py", "spiked", [0]):
        for seed in seeds:
            run_yardstick(script, case, directory, "--seed", seed)
            output_directory, report, _ = run_fixed_pose_job(directory, "covariance")
            eigenvolume = mrcfile.read(output_directory / "eigenvolume_001.mrc")
            max_shell = 64 * report["pixel_size"] / 25
            classes = np.load(output_directory / "posteriors.npy").argmax(axis=1)
            purity = compute_purity(classes, np.load(directory / "truth/particles.npz")["labels"])
            scores = (
                compute_low_pass_correlation(
                    eigenvolume, read_difference_maps(directory)[0], max_shell
                ),
                f"{purity:.3f}",
            )
            print_row(
                case,
                seed,
                count_significant_components(report),
                *scores,
                f"{report['confidence']:.3f}",
            )


def recover_hinge_motion(directory: Path) -> None:
    """Recover a ±5° rotation of the small subunit of PDB 4V5D from 6,000 images at SNR 0.1."""
    rng, chains = np.random.default_rng(0), read_chains("70S_trna_4v5d.cif.gz")
    small_subunit, large_subunit = (
        np.concatenate([atoms for name, atoms in chains.items() if name[0] == prefix])
        for prefix in "AB"
    )
    center, angles = np.vstack([small_subunit, large_subunit]).mean(axis=0), np.linspace(-5, 5, 21)
    rotated_subunits = (
        Rotation.from_euler("z", angle, True).apply(small_subunit - center) for angle in angles
    )
    maps = [
        Density.from_atoms(np.vstack([subunit, large_subunit - center]), 64, 5.6)
        for subunit in rotated_subunits
    ]
    labels = rng.integers(len(angles), size=6000)
    poses = write_case(directory, rng, maps, labels, draw_views(rng, 6000), 64, 5.6, 290, 0.1)
    ParticleTable(directory / "particles.star").write_star(
        directory / "aligned.star", poses, 5.6, {}
    )
    output_directory, report, _ = run_fixed_pose_job(directory, "covariance")
    correlation = np.corrcoef(np.load(output_directory / "coordinates.npy")[:, 0], labels)[0, 1]
    print_header("components", "correlation of the first coordinate with the angle", "warnings")
    print_row(count_significant_components(report), f"{abs(correlation):.3f}", report["warnings"])


def time_jobs(directory: Path) -> None:
    """Time the jobs on 20,000 particles of 64 pixels, on one thread."""
    run_yardstick("cases.py", "ribosome", directory, "--count", 20_000)
    print_header("job", "s", "CPU s", "MB")
    for arguments in (*(f"variance --method {method}" for method in METHODS), "covariance"):
        print_row(arguments, *map(round, run_fixed_pose_job(directory, arguments)[2].values()))


def compare_aspire(directory: Path) -> None:
    """Compare first eigenvolumes of `minority` on ASPIRE's grid, on one thread each."""
    run_yardstick("cases.py", "minority", directory)
    output_directory, _, cost = run_fixed_pose_job(directory, "covariance")
    eigenvolume = mrcfile.read(output_directory / "eigenvolume_001.mrc")
    truth = read_difference_maps(directory)[0]
    print_header(
        "ASPIRE's box",
        "ASPIRE CPU s",
        "scipion-mlf CPU s at 64 px",
        "ASPIRE correlation",
        "scipion-mlf correlation",
    )
    for box_size in (8, 12):
        script = Path(__file__).resolve().with_name("aspire_covariance.py")
        arguments = [os.environ["ASPIRE_PYTHON"], script, "aligned.star", str(box_size)]
        single_thread = {**os.environ, "OMP_NUM_THREADS": "1"}
        seconds = subprocess.check_output(arguments, cwd=directory, env=single_thread).split()[-1]
        aspire_eigenvolume = np.load(directory / "aspire.npy")
        scores = (
            compute_low_pass_correlation(volume, truth, box_size / 2 - 1)
            for volume in (aspire_eigenvolume, eigenvolume)
        )
        print_row(box_size, round(float(seconds)), round(cost["cpu_seconds"]), *scores)


if __name__ == "__main__":
    run_experiments(
        locate_variable_sites,
        count_false_positives,
        recover_states,
        recover_hinge_motion,
        time_jobs,
        compare_aspire,
    )
