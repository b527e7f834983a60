"""The parts of a job on particles: its input, its compute resources and its output."""

from __future__ import annotations

import time
from contextlib import contextmanager
from pathlib import Path
from typing import Iterator

from ..algorithms.backend.executor import create_executor
from ..algorithms.data.common_grid import ImageGrid
from ..io.files import require_writable
from ..options import ImageOptions, MapOptions, ProjectionOptions, RefineOptions
from ..options.common import IterativeOptions
from ..ranks import get_world_communicator
from .gpu import use_gpu
from .job_input import JobInput, load_job_input
from .job_output import JobOutput, collect_warnings
from .job_resources import JobResources
from .resources import get_resource_limits


@contextmanager
def open_job(
    path: Path,
    options: ImageOptions,
    output_directory: Path,
    diameter: float | None,
    needs_poses: bool = False,
    grid: ImageGrid | None = None,
) -> Iterator[tuple[JobInput, JobResources, JobOutput]]:
    """Start the threads and load the input. Warnings are collected for the report meanwhile.

    Nothing is written until `JobOutput.lock_directory`. For `diameter`, `needs_poses` and `grid`,
    see `load_job_input`.
    """
    start_time = time.perf_counter()
    scratch = options.scratch if isinstance(options, IterativeOptions) else None
    with collect_warnings() as warnings:
        if scratch:
            require_writable(scratch, "--scratch")
        communicator = get_world_communicator()
        thread_count, gigabytes = get_resource_limits(options, communicator)
        gpu_indices = options.gpu if isinstance(options, (ProjectionOptions, RefineOptions)) else ()
        dimensions = 3 if isinstance(options, (MapOptions, RefineOptions)) else 2
        with create_executor(thread_count, communicator) as executor, use_gpu(
            executor, gpu_indices, dimensions
        ):
            data = load_job_input(path, options, executor, diameter, needs_poses, grid)
            resources = JobResources(
                executor, gigabytes, data.table.path, scratch or output_directory
            )
            yield (
                data,
                resources,
                JobOutput(output_directory, options, executor, warnings, start_time),
            )
