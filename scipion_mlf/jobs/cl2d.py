"""CL2D: divisive classification by correntropy, with class cores."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..algorithms.analysis.classical import cl2d
from ..algorithms.analysis.classical.clustering import relabel_by_size
from ..io.table import format_column
from ..options import Cl2dOptions
from .classical_context import open_classical_job
from .job_output import Report


def run(path: Path, options: Cl2dOptions, output_directory: Path) -> Report:
    with open_classical_job(path, options, output_directory) as job, job.lock_directory():
        with job.cache_spectra():
            labels, poses = cl2d.classify_images(job.aligner, options.classes, options.iterations)
            labels = relabel_by_size(labels)
            is_core = cl2d.find_class_cores(job.extract_vectors(poses), labels)
            is_core = job.resources.executor.broadcast_from_root(is_core)
        cores = job.compute_class_averages(np.where(is_core, labels, -1), poses, options.classes)
        if job.output.is_root:
            job.write_images(cores, "cores.mrcs", "core")
        columns = {"mlfCore": format_column(is_core.astype(int), "d")}
        return job.write_results(
            labels, options.classes, poses, columns, in_cores=int(is_core.sum())
        )
