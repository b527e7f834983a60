"""A self-organising map of images, volumes, spectra or coordinates."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..algorithms.analysis.classical import som
from ..options import SomOptions
from .classical_context import open_classical_job
from .job_output import Report


def run(path: Path, options: SomOptions, output_directory: Path) -> Report:
    with open_classical_job(path, options, output_directory) as job, job.lock_directory():
        features = job.compute_features(options)
        shape = options.get_grid_shape()
        fit_nodes = som.fit_kohonen_map if options.method == "kohonen" else som.fit_kerdensom
        nodes = fit_nodes(features, shape, np.random.default_rng(options.seed))
        job.write_coordinates(features)
        return job.write_results(som.find_nearest_nodes(features, nodes), len(nodes), grid=shape)
