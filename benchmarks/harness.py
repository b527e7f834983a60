"""Run and measure scipion-mlf, RELION and the yardstick's scripts, and print result tables."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, Callable, NamedTuple

import numpy as np

from scipion_mlf.io.star import read_star

RELION_TIMEOUT_FACTOR = float(os.environ.get("RELION_TIMEOUT_FACTOR", 21))
SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"

# A child inherits its parent's peak memory, so a small intermediate process starts the command.
_MEASURE_SCRIPT = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)"""


class Run(NamedTuple):
    """A finished classification; `classes` (N,) holds each particle's zero-based class index."""

    directory: Path
    report: dict[str, Any]
    classes: np.ndarray
    cost: dict[str, float]


def get_shared_path(relative_path: str) -> Path:
    """Return a path below `SHARED_DIRECTORY`, or exit with a message if it does not exist."""
    path = SHARED_DIRECTORY / relative_path
    if not path.exists():
        sys.exit(f"This benchmark needs {path}, which is absent; headline.py runs without it.")
    return path


def measure_process(argv: list[str], directory: Path) -> dict[str, float]:
    """Run `argv` in `directory`; return its wall `seconds`, `cpu_seconds` and peak `megabytes`."""
    start_time = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _MEASURE_SCRIPT, *argv], cwd=directory)
    seconds = time.perf_counter() - start_time
    cpu_seconds, kilobytes = map(float, output.split())
    return {"seconds": seconds, "cpu_seconds": cpu_seconds, "megabytes": kilobytes / 1024}


def run_command(arguments: str, directory: Path, rank_count: int = 1) -> dict[str, float]:
    """Run `scipion-mlf arguments` in `directory`, and return its cost."""
    launcher = ["mpirun", "--bind-to", "none", "-np", str(rank_count)] if rank_count > 1 else []
    argv = [*launcher, sys.executable, "-m", "scipion_mlf", *arguments.split()]
    return measure_process(argv, directory)


def run_job(directory: Path, arguments: str, thread_count: int = 1, rank_count: int = 1) -> Run:
    """Run a job that assigns classes, in a new output directory so that nothing is reused."""
    output_directory = Path(mkdtemp(dir=directory))
    arguments += f" --threads {thread_count} --out {output_directory}"
    cost = run_command(arguments, directory, rank_count)
    report = json.loads((output_directory / "report.json").read_text())
    classes = np.load(output_directory / "posteriors.npy").argmax(axis=1)
    return Run(output_directory, report, classes, cost)


def run_classification(
    directory: Path,
    options: str,
    star: str | Path = "particles.star",
    thread_count: int = 1,
    rank_count: int = 1,
) -> Run:
    """Classify the case in `directory`: in 3D if `options` has --reference, otherwise in 2D."""
    job = "classify3d" if "--reference" in options else "classify2d"
    diameter = (directory / "diameter.txt").read_text()
    arguments = f"{job} {star} {options} --diameter {diameter}"
    return run_job(directory, arguments, thread_count, rank_count)


def measure_relion(
    directory: Path,
    options: str,
    star: str = "particles.star",
    cpu_timeout: float = 1e6,
    program: str = os.environ.get("RELION", "relion_refine"),
    thread_count: int = 1,
) -> dict[str, float]:
    """Run `program` into `directory`/relion for at most `cpu_timeout` seconds; return its cost."""
    shutil.rmtree(directory / "relion", ignore_errors=True)
    (directory / "relion").mkdir()
    options += (
        " --ctf --flatten_solvent --zero_mask --norm --scale --pool 30 --preread_images "
        f"--dont_combine_weights_via_disc --j {thread_count} --random_seed 1 --i {star} "
        "--o relion/run"
    )
    # Exit status 137 is the SIGKILL at the CPU limit.
    script = f"ulimit -t {cpu_timeout:.0f}; {program} {options} || [ $? = 137 ]"
    return measure_process(["bash", "-c", script], directory)


def run_relion(
    directory: Path, options: str, star: str = "particles.star", cpu_timeout: float = 1e6
) -> tuple[float, dict[int, np.ndarray]]:
    """Return RELION's CPU seconds, and each iteration's class numbers in image name order."""

    def read_classes(path: Path) -> np.ndarray:
        table = read_star(path)["particles"]
        keys = [table.get_strings(name) for name in ("mlfCopy", "rlnImageName") if name in table]
        return table.parse_numbers("rlnClassNumber", 0)[np.lexsort(keys)]

    cpu_seconds = measure_relion(directory, options, star, cpu_timeout)["cpu_seconds"]
    paths = sorted(directory.glob("relion/run_it*_data.star"))
    return cpu_seconds, {int(path.name[6:9]): read_classes(path) for path in paths}


def print_relion_comparison(directory: Path, run: Run, labels: np.ndarray, options: str) -> None:
    """Compare `run` with RELION, which gets `RELION_TIMEOUT_FACTOR` times its CPU time."""
    options += (
        " --ref reference.mrc --iter 25 --K 2 --firstiter_cc "
        "--tau2_fudge 4 --oversampling 1 --healpix_order 2 --offset_step 2 --pad 2"
    )
    print_header("program", "iterations", "CPU s", "purity")
    seconds = round(run.cost["cpu_seconds"])
    purity = compute_purity(run.classes, labels)
    print_row("scipion-mlf", len(run.report["iterations"]), seconds, f"{purity:.3f}")
    cpu_timeout = RELION_TIMEOUT_FACTOR * seconds
    relion_seconds, classes = run_relion(directory, options, cpu_timeout=cpu_timeout)
    purity = compute_purity(classes[max(classes)], labels)
    print_row("RELION", max(classes), round(relion_seconds), f"{purity:.3f}")


def score_run(directory: Path, run: Run) -> dict[str, Any]:
    """Return the yardstick's scores of `run` against the ground truth in `directory`."""
    maps = run.directory.glob("class_???.mrc")
    return dict(run_yardstick("score.py", directory, run.directory / "particles.star", *maps))


def compute_purity(classes: np.ndarray, states: np.ndarray) -> float:
    """Return the fraction of particles that are in their class's most frequent state."""
    counts = [np.unique(states[classes == label], return_counts=True)[1] for label in set(classes)]
    return sum(map(max, counts)) / len(classes)


def compute_f1(first: np.ndarray, second: np.ndarray) -> float:
    """Return the F1 score (Dice coefficient) of two Boolean masks."""
    return 2 * np.sum(first & second) / max(first.sum() + second.sum(), 1)


def run_yardstick(script: str, *arguments: object, options: str = "") -> Any:
    """Run a yardstick script with YARDSTICK_PYTHON, and return its parsed JSON output.

    `options` is appended to every scipion-mlf command that the script runs.
    """
    python = os.environ.get("YARDSTICK_PYTHON", sys.executable)
    argv = [python, "-B", str(get_shared_path("yardstick") / script), *map(str, arguments)]
    with TemporaryDirectory() as directory:
        wrapper = Path(directory, "scipion-mlf")
        wrapper.write_text(f'#!/bin/sh\nexec "{sys.executable}" -m scipion_mlf "$@" {options}\n')
        wrapper.chmod(0o700)
        path = f"{directory}{os.pathsep}{os.environ['PATH']}"
        output = subprocess.check_output(argv, text=True, env={**os.environ, "PATH": path})
    return json.loads(output) if output.strip() else None


def create_scipion_home(directory: Path) -> None:
    """Configure `directory` as SCIPION_HOME. Call this before importing Scipion."""
    (directory / "config").mkdir()
    shutil.copy(Path(__file__).parents[1] / "docs/hosts.conf", directory / "config")
    os.environ.update(SCIPION_HOME=str(directory), SCIPION_USER_DATA=str(directory))
    os.environ.update(SCIPION_DOMAIN="pwem", SCIPION_NOTIFY="False")


def run_experiments(*experiments: Callable[[Path], None]) -> None:
    """Run the experiments named on the command line, or all, each in a temporary directory."""
    by_name = {experiment.__name__: experiment for experiment in experiments}
    for name in set(sys.argv[1:]) - set(by_name):
        sys.exit(f"Unknown experiment {name}; choose from {', '.join(by_name)}.")
    for name in sys.argv[1:] or by_name:
        with TemporaryDirectory() as directory:
            print(f"\n{name}: {by_name[name].__doc__ or ''}")
            by_name[name](Path(directory))


def print_row(*cells: object) -> None:
    """Print one row of a Markdown table."""
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles))
