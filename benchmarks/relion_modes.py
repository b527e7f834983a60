"""Compare with RELION's fastest modes: python benchmarks/relion_modes.py [EXPERIMENT ...]

RELION is the path of a version 5 relion_refine that accepts --cpu. It is stopped at 11 times the
CPU time of scipion-mlf, or at RELION_TIMEOUT_SECONDS.
"""

import os
from pathlib import Path

import numpy as np
from harness import (
    compute_purity,
    print_header,
    print_row,
    run_classification,
    run_experiments,
    run_relion,
    run_yardstick,
    score_run,
)

from scipion_mlf.io.star import read_star, write_star

RELION_TIMEOUT_SECONDS = float(os.environ.get("RELION_TIMEOUT_SECONDS", 450))
SEARCH_OPTIONS = "--cpu --oversampling 1 --offset_range 5 --offset_step 2 --pad 2"
OPTIONS_2D = f"{SEARCH_OPTIONS} --tau2_fudge 2 --psi_step 12 --center_classes"
OPTIONS_3D = (
    f"{SEARCH_OPTIONS} --tau2_fudge 4 --healpix_order 2 --ref reference.mrc --firstiter_cc "
    "--ini_high 60"
)
VDAM_OPTIONS = (
    f"{OPTIONS_2D} --grad --class_inactivity_threshold 0.1 --grad_write_iter 10 --iter 200"
)


def compare_classification(
    directory: Path, class_count: int, arguments: str, score_name: str, subset_size: int = 0
) -> None:
    """Run both programs; RELION gets only the first `subset_size` particles, if nonzero."""
    run = run_classification(
        directory,
        f"--classes {class_count}" + " --reference reference.mrc" * ("--ref" in arguments),
    )
    seconds, blocks = run.cost["cpu_seconds"], read_star(directory / "particles.star")
    particle_count = subset_size or len(run.classes)
    print_header("program", "particles", "iterations", "CPU s", score_name)
    iteration_count = len(run.report["iterations"])
    print_row(
        "scipion-mlf",
        len(run.classes),
        iteration_count,
        round(seconds),
        score_run(directory, run)[score_name],
    )
    write_star(
        directory / "subset.star",
        {**blocks, "particles": blocks["particles"][np.arange(particle_count)]},
    )
    size_options = (
        f"--K {class_count} --particle_diameter {(directory / 'diameter.txt').read_text()}"
    )
    seconds, classes_by_iteration = run_relion(
        directory,
        f"{arguments} {size_options}",
        "subset.star",
        min(11 * seconds, RELION_TIMEOUT_SECONDS),
    )
    last_table_path = directory / f"relion/run_it{max(classes_by_iteration):03d}_data.star"
    relion_score = (
        ""
        if subset_size or not max(classes_by_iteration)
        else run_yardstick("score.py", directory, last_table_path)[score_name]
    )
    print_row("RELION", particle_count, max(classes_by_iteration), round(seconds), relion_score)


def compare_vdam(directory: Path) -> None:
    """Classify the experimental particles into 20 2D classes, against VDAM."""
    run_yardstick("experimental.py", "betagal", directory)
    compare_classification(directory, 20, VDAM_OPTIONS, "view_spread")


def compare_100_classes(directory: Path) -> None:
    """Classify 6,000 images of `single` into 100 2D classes, against VDAM."""
    run_yardstick("cases.py", "single", directory)
    compare_classification(directory, 100, VDAM_OPTIONS, "view_spread")


def compare_fast_subsets(directory: Path) -> None:
    """Classify 6,000 images of `ribosome` into two classes, against --fast_subsets."""
    run_yardstick("cases.py", "ribosome", directory)
    compare_classification(directory, 2, f"{OPTIONS_3D} --iter 25 --fast_subsets", "purity")


def compare_8_classes(directory: Path) -> None:
    """Classify 2,000 images of `ribosome` into eight classes."""
    run_yardstick("cases.py", "ribosome", directory, "--count", 2000)
    compare_classification(directory, 8, f"{OPTIONS_3D} --iter 25", "purity")


def compare_large_box(directory: Path) -> None:
    """Classify 10,000 images of 128 pixels into two classes."""
    run_yardstick("cases.py", "large", directory)
    compare_classification(directory, 2, f"{OPTIONS_3D} --iter 25", "purity", subset_size=300)


def compare_fixed_poses(directory: Path) -> None:
    """Classify 2,000 `ribosome` images at true poses; RELION's time to a purity is prorated."""
    run_yardstick("cases.py", "ribosome", directory, "--count", 2000)
    labels, best_purity = np.load(directory / "truth/particles.npz")["labels"], 0.0
    print_header("program", "CPU s", "purity", "CPU s to within 0.005 of RELION's best")
    for tau2_fudge in 4, 20, 100:
        arguments = (
            f"--skip_align --tau2_fudge {tau2_fudge} "
            "--ref reference.mrc --ini_high 60 --iter 25 --K 2"
        )
        size_options = f"--particle_diameter {(directory / 'diameter.txt').read_text()}"
        seconds, classes_by_iteration = run_relion(
            directory, f"{arguments} {size_options}", "aligned.star"
        )
        purities = np.array(
            [compute_purity(classes, labels) for classes in classes_by_iteration.values()]
        )
        best_purity = max(best_purity, purities[-1])
        seconds_to_purity = seconds / 25 * np.argmax(purities >= purities[-1] - 0.005)
        print_row(
            f"RELION, T = {tau2_fudge}",
            round(seconds),
            f"{purities[-1]:.3f}",
            round(seconds_to_purity) if best_purity == purities[-1] else "",
        )
    arguments = "--reference reference.mrc --keep-poses --classes 2"
    full_run = run_classification(directory, arguments, "aligned.star")
    iteration_limits = range(1, 20)
    truncated_runs = (
        run_classification(directory, f"{arguments} --iterations {max_iterations}", "aligned.star")
        for max_iterations in iteration_limits
    )
    sufficient_run = next(
        (
            run
            for run in truncated_runs
            if compute_purity(run.classes, labels) >= best_purity - 0.005
        ),
        None,
    )
    seconds_to_purity = round(sufficient_run.cost["cpu_seconds"]) if sufficient_run else "never"
    print_row(
        "scipion-mlf",
        round(full_run.cost["cpu_seconds"]),
        f"{compute_purity(full_run.classes, labels):.3f}",
        seconds_to_purity,
    )


if __name__ == "__main__":
    run_experiments(
        compare_vdam,
        compare_100_classes,
        compare_fast_subsets,
        compare_8_classes,
        compare_large_box,
        compare_fixed_poses,
    )
