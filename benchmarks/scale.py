"""Benchmark scaling and resumption: python benchmarks/scale.py [EXPERIMENT ...]"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import (
    compute_purity,
    print_header,
    print_row,
    run_classification,
    run_experiments,
    run_yardstick,
)
from simulate import Density, draw_views, read_chains, write_case

from scipion_mlf.io.checkpoint import load_state
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import Table

BOX_SIZE_ANGSTROM, DIAMETER = 384.0, 290
JOB_OPTIONS = "--reference reference.mrc --classes 3"
STACK_SIZE = 2000  # images in a stack


def simulate_ribosomes(directory: Path, count: int, box_size: int, snr: float) -> np.ndarray:
    """Write three states of PDB 4V5D, two of which omit one chain; return the labels."""
    rng, chains = np.random.default_rng(0), read_chains("70S_trna_4v5d.cif.gz")
    chains = {name: atoms for name, atoms in chains.items() if name[0] in "AB"}  # one of two copies
    center = np.concatenate(list(chains.values())).mean(axis=0)
    states = [
        Density.from_atoms(
            np.concatenate([atoms for name, atoms in chains.items() if name != omitted_chain])
            - center,
            box_size,
            BOX_SIZE_ANGSTROM / box_size,
        )
        for omitted_chain in ("", "AB", "BB")
    ]
    labels, chunks = rng.choice(3, count, p=[0.5, 0.3, 0.2]), []
    for start in range(0, count, STACK_SIZE):
        subset, case_directory = labels[start : start + STACK_SIZE], directory / str(start)
        case_directory.mkdir()
        write_case(
            case_directory,
            rng,
            states,
            subset,
            draw_views(rng, len(subset)),
            box_size,
            BOX_SIZE_ANGSTROM / box_size,
            DIAMETER,
            snr,
        )
        blocks = read_star(case_directory / "particles.star")
        chunks.append(chunk := blocks["particles"].columns)
        chunk["rlnImageName"] = [name.replace("@", f"@{start}/") for name in chunk["rlnImageName"]]
        chunk["rlnMicrographName"] = [f"{start}/{name}" for name in chunk["rlnMicrographName"]]
        for name in ("reference.mrc", "diameter.txt"):
            (case_directory / name).replace(directory / name)
    columns = {name: [value for chunk in chunks for value in chunk[name]] for name in chunks[0]}
    write_star(directory / "particles.star", {**blocks, "particles": Table(directory, columns)})
    return labels


def measure_subset(directory: Path, labels: np.ndarray, arguments: str = "") -> None:
    """Classify the first `len(labels)` particles, and print a table row."""
    blocks = read_star(directory / "particles.star")
    subset = blocks["particles"][np.arange(len(labels))]
    write_star(directory / "subset.star", {**blocks, "particles": subset})
    run = run_classification(directory, f"{JOB_OPTIONS} --memory 4 {arguments}", "subset.star")
    history, cost, report = run.report["iterations"], run.cost, run.report
    evaluation_count = sum(record["particles"] for record in history) + len(labels)
    print_row(
        len(labels),
        report["box"],
        round(BOX_SIZE_ANGSTROM / report["scoring_limit"]),
        len(history),
        evaluation_count,
        round(cost["seconds"]),
        round(cost["cpu_seconds"]),
        round(cost["megabytes"]),
        f"{compute_purity(run.classes, labels):.3f}",
    )


COLUMNS = "particles", "box", "max shell", "iterations", "evaluations", "s", "CPU s", "MB", "purity"


def scale_particle_count(directory: Path) -> None:
    """Classify 10,000 and 100,000 particles of 128 pixels, aligned up to Nyquist."""
    labels = simulate_ribosomes(directory, 100_000, 128, 0.1)
    print_header(*COLUMNS)
    for count in (10_000, 100_000):
        measure_subset(directory, labels[:count], "--max-resolution 6")


def scale_box_size(directory: Path) -> None:
    """Classify 10,000 particles of 256 pixels, aligned up to shell 64."""
    labels = simulate_ribosomes(directory, 10_000, 256, 0.03)
    print_header(*COLUMNS)
    measure_subset(directory, labels, "--max-resolution 6")


def scale_core_count(directory: Path) -> None:
    """Time threads and MPI ranks on the yardstick's `large` case. Needs an idle machine."""
    run_yardstick("cases.py", "large", directory)
    print_header("ranks", "threads", "s", "speed-up", "labels that agree")
    baseline = None
    for rank_count, thread_count in (1, 1), (1, 2), (2, 1):
        run = run_classification(
            directory,
            "--reference reference.mrc --classes 2",
            thread_count=thread_count,
            rank_count=rank_count,
        )
        baseline = baseline or run
        seconds, agreement = run.cost["seconds"], np.mean(run.classes == baseline.classes)
        print_row(
            rank_count,
            thread_count,
            round(seconds),
            f"{baseline.cost['seconds'] / seconds:.2f}",
            f"{agreement:.1%}",
        )


def resume_killed_runs(directory: Path) -> None:
    """Send SIGKILL at 20 random times, resume, and compare with an uninterrupted run."""
    run_yardstick("cases.py", "ribosome", directory, "--count", 2000)
    uninterrupted_run = run_classification(directory, "--reference reference.mrc")
    rng = np.random.default_rng(0)
    diameter, output_directory = (directory / "diameter.txt").read_text(), directory / "killed"
    arguments = (
        "classify3d particles.star --reference reference.mrc "
        f"--diameter {diameter} --out {output_directory}"
    )
    command = [sys.executable, "-m", "scipion_mlf", *arguments.split(), "--threads", "1"]
    result_paths = [
        *uninterrupted_run.directory.glob("class*"),
        uninterrupted_run.directory / "posteriors.npy",
    ]
    print_header("saved iterations at each kill", "identical files", "extra files")
    remaining_kills, saved_iterations = 20, []
    while remaining_kills or saved_iterations:
        timeout = (
            rng.uniform(0.05, 0.4) * uninterrupted_run.cost["seconds"] if remaining_kills else None
        )
        try:  # on a timeout, this sends SIGKILL
            subprocess.run(
                command, cwd=directory, stdout=subprocess.DEVNULL, check=True, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            remaining_kills -= 1
            saved_iterations.append(count_saved_iterations(output_directory))
            continue
        identical_count = sum(
            path.read_bytes() == (output_directory / path.name).read_bytes()
            for path in result_paths
        )
        print_row(
            saved_iterations,
            f"{identical_count} of {len(result_paths)}",
            set(os.listdir(output_directory)) - set(os.listdir(uninterrupted_run.directory)),
        )
        shutil.rmtree(output_directory)
        saved_iterations = []


def count_saved_iterations(output_directory: Path) -> int:
    checkpoint = output_directory / "checkpoint.npz"
    return len(load_state(checkpoint).history) if checkpoint.exists() else 0


if __name__ == "__main__":
    run_experiments(scale_particle_count, scale_box_size, scale_core_count, resume_killed_runs)
