"""Benchmark a real-size job on cores and on a GPU: python benchmarks/real_size.py [EXPERIMENT ...]

SIZE overrides the size of the case, for example with "--box 128 --count 20000".
"""

from __future__ import annotations

import os
import time
from pathlib import Path
from timeit import repeat

import numpy as np
from harness import print_header, print_row, run_classification, run_experiments, run_yardstick

import scipion_mlf
from scipion_mlf.algorithms.backend.arrays import to_host
from scipion_mlf.algorithms.backend.cuda import open_gpu
from scipion_mlf.algorithms.em.search.template_matching import Templates, match_templates
from scipion_mlf.algorithms.imaging.fourier import get_fourier_sampling
from scipion_mlf.algorithms.imaging.poses import draw_random_rotations
from scipion_mlf.algorithms.imaging.projection import Projector

CORE_COUNT = os.cpu_count() or 1
OPTIONS = "--reference reference.mrc --classes 4"


def write_case(directory: Path) -> None:
    size = os.environ.get("SIZE", "").split()
    run_yardstick(
        "realistic.py", "fullsize", directory, "--seed=2", f"--threads={CORE_COUNT}", *size
    )


def classify_on_each_target(directory: Path, targets: list[tuple[str, int]]) -> None:
    """Classify the case with each pair of further options and a thread count."""
    write_case(directory)
    print_header("options", "threads", "seconds", "CPU s", "peak MB", "accuracy", "ceiling")
    for options, thread_count in targets:
        run = run_classification(directory, f"{OPTIONS} {options}", thread_count=thread_count)
        scores = run_yardstick("score_realistic.py", directory, run.directory / "particles.star")
        accuracies = (f"{scores[name]:.3f}" for name in ("accuracy", "ceiling"))
        print_row(options, thread_count, *map(round, run.cost.values()), *accuracies)


def classify_on_cores(directory: Path) -> None:
    """Classify on 16, 4 and 1 of the machine's cores."""
    classify_on_each_target(directory, [("", count) for count in (16, 4, 1) if count <= CORE_COUNT])


def classify_on_gpu(directory: Path) -> None:
    """Classify on GPU 0 twice, since the first run compiles, and then on all cores."""
    classify_on_each_target(
        directory, [(options, CORE_COUNT) for options in ("--gpu 0", "--gpu 0", "")]
    )


def measure_serial_fraction(directory: Path) -> None:
    """Measure the main thread's share of the CPU time with 16 threads, on any number of cores."""
    write_case(directory)
    diameter = float((directory / "diameter.txt").read_text())
    start_times = np.array([time.thread_time(), time.process_time()])
    options = {"reference": directory / "reference.mrc", "classes": 4, "diameter": diameter}
    scipion_mlf.classify3d(directory / "particles.star", directory / "out", threads=16, **options)
    main_seconds, total_seconds = [time.thread_time(), time.process_time()] - start_times
    fraction = main_seconds / total_seconds
    print_header("CPU s", "main thread", "bound on the speed-up of 16 cores", "of 64")
    bounds = (f"{1 / (fraction + (1 - fraction) / count):.1f}" for count in (16, 64))
    print_row(round(total_seconds), f"{fraction:.1%}", *bounds)


def measure_device_rates(_: Path) -> None:
    """Compare the global search with a GPU's matrix rate, and slicing with its bandwidth."""
    rng = np.random.default_rng(0)
    with open_gpu(0) as backend:

        def create_array(*shape: int) -> np.ndarray:
            return backend.to_device(rng.random(shape, np.float32))

        def measure_rate(function, amount: float) -> float:
            """Copying one value to the host waits for the device."""
            return amount / min(repeat(lambda: to_host(function().ravel()[:1]), repeat=7, number=1))

        matrix, templates = create_array(8192, 8192), create_array(2, 156, 2124)
        images, phases = (create_array(count, 312).view(np.complex64) for count in (1024, 20))
        log_priors = np.zeros((1024, 20), np.float32)
        projector = Projector.from_maps(create_array(1, 128, 128, 128))
        rotations, sampling = (
            draw_random_rotations(rng, 4096),
            get_fourier_sampling(128, 63).to_backend(backend),
        )
        print_header("work", "rate", "peak", "ratio")
        for name, rate, peak in (
            (
                "global search, GFLOP/s",
                measure_rate(
                    lambda: match_templates(images, phases, log_priors, Templates(templates), 2)[0],
                    1024 * 20 * 2 * templates.size,
                ),
                measure_rate(lambda: matrix @ matrix, 2 * len(matrix) ** 3),
            ),
            (
                "slicing, GB/s",  # eight coefficients are read for each one that is written
                measure_rate(
                    lambda: projector.extract_slices(np.zeros(4096), rotations, sampling),
                    4096 * len(sampling) * 72,
                ),
                measure_rate(matrix.copy, 2 * matrix.nbytes),
            ),
        ):
            print_row(name, round(rate / 1e9), round(peak / 1e9), f"{rate / peak:.0%}")


if __name__ == "__main__":
    run_experiments(
        classify_on_cores, measure_serial_fraction, classify_on_gpu, measure_device_rates
    )
