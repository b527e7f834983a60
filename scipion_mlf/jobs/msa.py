"""Multivariate statistical analysis: eigenimages, and the coordinates of each image or volume."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..options import MsaOptions
from .classical_context import open_classical_job
from .job_output import Report


def run(path: Path, options: MsaOptions, output_directory: Path) -> Report:
    with open_classical_job(path, options, output_directory) as job, job.lock_directory():
        result = job.run_msa(options)
        if not job.output.is_root:
            return {}
        images = job.feature_mask.render_maps(result.eigenimages, job.data.particles.box_size)
        job.write_images(images, "eigenimages.mrcs", "eigenvolume")
        job.write_coordinates(result.coordinates)
        job.output.write_particles(job.data, None, {})
        return job.write_report(shares=np.round(result.explained_variance_ratio, 6).tolist())
