"""Rotational power spectra, and classes by order of symmetry."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..algorithms.analysis.classical.harmonics import compute_rotational_spectra
from ..io.table import format_column
from ..options import SpectraOptions
from .classical_context import open_classical_job
from .job_output import Report


def run(path: Path, options: SpectraOptions, output_directory: Path) -> Report:
    with open_classical_job(path, options, output_directory) as job, job.lock_directory():
        particles, aligner = job.data.particles, job.aligner
        origins = particles.origins
        if not origins.any():  # an offset would leak each order into its neighbours
            origins = aligner.center_images().origins
        spectra = compute_rotational_spectra(
            particles, aligner.config, aligner.executor, origins, options.highest_order
        )
        job.write_coordinates(spectra.percentages)
        orders = sorted(set(spectra.orders.tolist()), key=lambda order: (not order, order))
        labels = np.argmax(spectra.orders[:, None] == orders, axis=1)
        columns = {"mlfSymmetryOrder": format_column(spectra.orders, "d")}
        return job.write_results(
            labels, len(orders), spectra.poses, columns, orders=orders, coordinates="spectra"
        )
