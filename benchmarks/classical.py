"""Benchmark the classical methods: python benchmarks/classical.py [EXPERIMENT ...]"""

import shutil
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
from harness import (
    compute_purity,
    print_header,
    print_row,
    run_command,
    run_experiments,
    run_yardstick,
)

from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import Table

ALIGNED_JOBS = [
    *(
        f"cluster aligned.star --classes 2 --method {method}"
        for method in ("ward", "divisive", "kmeans")
    ),
    *(f"som aligned.star --grid 7x7 --method {method}" for method in ("kerdensom", "kohonen")),
]


def run_classical_job(directory: Path, arguments: str) -> tuple[Path, dict]:
    output_directory = Path(mkdtemp(dir=directory))
    diameter = (directory / "diameter.txt").read_text()
    return output_directory, run_command(
        f"{arguments} --diameter {diameter} --threads 1 --out {output_directory}", directory
    )


def classify_rings(directory: Path) -> None:
    """Measure purity on the yardstick's `rings` case at an SNR of 0.25."""
    unaligned_jobs = (
        "cl2d particles.star --classes 2",
        "cluster particles.star --classes 2 --rounds 3",
    )
    print_header("seed", *ALIGNED_JOBS, *unaligned_jobs, "peaks of the two states' mean spectra")
    for seed in (1, 2):
        run_yardstick("cases.py", "rings", directory, "--snr", 0.25, "--seed", seed)
        states = np.load(directory / "truth/particles.npz")["labels"]
        runs = (
            run_classical_job(directory, arguments)[0]
            for arguments in (*ALIGNED_JOBS, *unaligned_jobs)
        )
        purities = [
            compute_purity(np.load(output_directory / "posteriors.npy").argmax(axis=1), states)
            for output_directory in runs
        ]
        spectra = np.load(
            run_classical_job(directory, "spectra particles.star")[0] / "coordinates.npy"
        )
        peaks = [int(spectra[states == state].mean(axis=0).argmax()) + 1 for state in (0, 1)]
        print_row(seed, *(f"{purity:.3f}" for purity in purities), peaks)


def classify_betagal(directory: Path) -> None:
    """Classify experimental particles into 32 classes; copy CL2D's report to ./cl2d.html."""
    run_yardstick("experimental.py", "betagal", directory)
    print_header("job", "view spread (degrees)", "CPU s")
    for name in ("cl2d", "classify2d"):
        output_directory, cost = run_classical_job(directory, f"{name} particles.star --classes 32")
        spread = run_yardstick("score.py", directory, output_directory / "particles.star")[
            "view_spread"
        ]
        print_row(name, f"{spread:.1f}", round(cost["cpu_seconds"]))
        if name == "cl2d":
            shutil.copy(output_directory / "report.html", "cl2d.html")


def time_large_dataset(directory: Path) -> None:
    """Time each job on 100,000 images of 64 pixels (ten copies of 10,000), on one thread."""
    run_yardstick("cases.py", "single", directory, "--count", 10_000)
    blocks = read_star(directory / "aligned.star")
    columns = {name: list(column) * 10 for name, column in blocks["particles"].columns.items()}
    for copy_index in range(10):
        shutil.copy(directory / "particles.mrcs", directory / f"{copy_index}.mrcs")
    columns["rlnImageName"] = [
        f"{index % 10_000 + 1}@{index // 10_000}.mrcs" for index in range(100_000)
    ]
    # Each copy gets random in-plane angles, so that no two feature vectors are equal.
    columns["rlnAnglePsi"] = list(map(str, np.random.default_rng(0).uniform(0, 360, 100_000)))
    write_star(directory / "aligned.star", {**blocks, "particles": Table(directory, columns)})
    print_header("job", "s", "CPU s", "MB")
    for arguments in (
        "msa aligned.star",
        *(job.replace("classes 2", "classes 50") for job in ALIGNED_JOBS),
    ):
        print_row(arguments, *map(round, run_classical_job(directory, arguments)[1].values()))


if __name__ == "__main__":
    run_experiments(classify_rings, classify_betagal, time_large_dataset)
