"""Centring of images, or their alignment by cross-correlation."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..algorithms.em.initialization import initialize_from_references
from ..algorithms.imaging.fourier import VolumeGrid
from ..options import Align2dOptions
from .classical_context import open_classical_job
from .job_output import Report


def run(path: Path, options: Align2dOptions, output_directory: Path) -> Report:
    with open_classical_job(path, options, output_directory) as job:
        aligner, config, particles = job.aligner, job.aligner.config, job.data.particles
        grid = VolumeGrid(particles.box_size, 2)
        references = job.data.frame.read_references(options.reference, grid)
        with job.lock_directory(), job.cache_spectra():
            if options.method == "centre":
                return job.write_results(np.zeros(len(particles), int), 1, aligner.center_images())
            labels, poses = aligner.create_random_alignment()
            if len(references):
                scaled, _ = initialize_from_references(
                    particles, config, aligner.executor, references, config.max_allowed_shell
                )
                model = aligner.create_model(scaled.maps[0])
            else:
                model = aligner.compute_averages(labels, poses, 1)
            labels, poses = aligner.iterate_alignment(model, poses, options.iterations)
            return job.write_results(labels, model.maps.shape[1], poses)
