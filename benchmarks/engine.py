"""Profile the pose search: python benchmarks/engine.py [EXPERIMENT ...]"""

import pstats
import subprocess
import sys
import time
from pathlib import Path
from timeit import repeat

import numpy as np
from harness import print_header, print_row, run_experiments, run_yardstick
from threadpoolctl import threadpool_limits

from scipion_mlf.algorithms.em.search.template_matching import Templates, match_templates

STAGE_FUNCTIONS = {
    "global search": ["global_grid.py:_score_grid"],
    "local search": ["local.py:optimize_poses"],
    "residuals and their insertion": ["residuals.py:from_draws", "backprojection.py:add_slices"],
    "reading, CTF and noise": ["batch.py:from_particles"],
    "M-step": ["m_step.py:run_m_step"],
    "split proposals and tests": [
        "split_proposals.py:propose_splits",
        "diagnostics.py:add_class_tests",
    ],
    "HTML report": ["pages.py:create_classification_page"],
}


def measure_gflops(function, operation_count: float) -> float:
    return operation_count / min(repeat(function, timer=time.thread_time, repeat=9, number=1)) / 1e9


def measure_throughput(_: Path) -> None:
    """Compare the GFLOP/s of template matching with that of BLAS sgemm."""
    rng = np.random.default_rng(0)
    matrix = rng.random((1536, 1536), np.float32)
    with threadpool_limits(1):
        sgemm_gflops = measure_gflops(lambda: matrix @ matrix, 2 * len(matrix) ** 3)
    print_header("matrix shapes", "sgemm", "search", "ratio")
    for name, template_count, coefficient_count in ("3D", 2112, 128), ("2D, 20 classes", 320, 200):
        images, phases = (
            rng.random((n, 2 * coefficient_count), "f4").view("c8") for n in (128, 16)
        )
        templates = rng.random((2, coefficient_count, template_count), "f4")
        parameters = images, phases, np.zeros((128, 16), "f4"), Templates(templates), 2
        with threadpool_limits(1):  # thread_time would not count the other BLAS threads
            search_gflops = measure_gflops(
                lambda parameters=parameters: match_templates(*parameters),
                4 * 128 * 16 * template_count * coefficient_count,
            )
        print_row(
            name, round(sgemm_gflops), round(search_gflops), f"{search_gflops / sgemm_gflops:.0%}"
        )


def profile_stages(directory: Path) -> None:
    """Measure each stage's fraction of a complete command's time, with cProfile."""
    print_header("case", *STAGE_FUNCTIONS, "imports and other")
    for case, arguments in (
        (
            ["cases.py", "ribosome", "--count=2000"],
            "classify3d --reference reference.mrc --classes 2",
        ),
        (["experimental.py", "betagal"], "classify2d --classes 20"),
    ):
        run_yardstick(*case, directory)
        job, *options = f"{arguments} --threads 1 --out {case[1]}".split()
        argv = [sys.executable, "-m", "cProfile", "-o", "times", "-m", "scipion_mlf", job]
        subprocess.run(
            [*argv, "particles.star", *options], cwd=directory, stdout=subprocess.DEVNULL
        )
        stats = pstats.Stats(str(directory / "times"))
        cumulative_seconds = {
            f"{Path(key[0]).name}:{key[2]}": timing[3] for key, timing in stats.stats.items()
        }
        fractions = [
            sum(cumulative_seconds.get(name, 0) for name in names) / stats.total_tt
            for names in STAGE_FUNCTIONS.values()
        ]
        print_row(case[1], *(f"{fraction:.0%}" for fraction in (*fractions, 1 - sum(fractions))))


if __name__ == "__main__":
    run_experiments(measure_throughput, profile_stages)
