"""Reconstruction of a map and its half maps from particles at their input poses."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..algorithms.backend.executor import Executor
from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.fourier import center_origin
from ..algorithms.imaging.masks import SoftMask
from ..algorithms.methods.memory_estimates import estimate_art_bytes, estimate_reconstruction_bytes
from ..algorithms.methods.reconstruction import Reconstructor
from ..options import ReconstructOptions
from .context import open_job
from .diagnostics import check_contrast
from .job_input import JobInput
from .job_output import Report
from .pages import create_reconstruction_page
from .resolution import describe_resolution, get_shared_resolution, read_source_report


def run(path: Path, options: ReconstructOptions, output_directory: Path) -> Report:
    with open_job(path, options, output_directory, options.diameter, needs_poses=True) as job:
        data, resources, output = job
        particles = data.particles
        symmetry = data.get_point_group(options.symmetry)
        uses_art = options.reconstruction == "wlsart"
        art_bytes = estimate_art_bytes(particles, len(symmetry)) if uses_art else 0

        def estimate_bytes(thread_count: int) -> float:
            fourier_bytes = estimate_reconstruction_bytes(particles, 3, thread_count)
            return fourier_bytes + min(thread_count, 2) * art_bytes  # one for each half set

        resources.require_memory(estimate_bytes)
        reconstructor = create_reconstructor(data, symmetry, 3, resources.executor)
        with output.lock_directory(data.digests):
            reconstruct = reconstructor.reconstruct_by_art if uses_art else reconstructor
            result = reconstruct(np.arange(len(particles)), data.read_poses())
            if not output.is_root:
                return {}
            check_contrast(result.full_map)
            volume = center_origin(result.full_map)
            first, second = center_origin(result.half_maps)
            output.write_maps(data, {"map": volume, "map_half1": first, "map_half2": second})
            report = output.create_report(
                data,
                **_describe_independence(data, result.resolved_shell),
                given_halves=data.table.read_half_sets() is not None,
                fsc=result.fsc.round(4).tolist(),
            )
            return output.write_report(report, create_reconstruction_page(output_directory, report))


def _describe_independence(data: JobInput, resolved_shell: int) -> Report:
    """Return the resolution's entries, by what is known of the alignment behind the poses.

    Another program's half sets are taken to be independent. Without any, the particles were
    aligned together to an unknown resolution.
    """
    particles = data.particles
    box_size_angstrom = particles.box_size_angstrom
    if shared_resolution := get_shared_resolution(read_source_report(data.table.path)):
        shared_shell = round(box_size_angstrom / shared_resolution)
    elif data.table.read_half_sets() is None:
        shared_shell = particles.max_shell
    else:
        shared_shell = 0
    entries = describe_resolution(
        box_size_angstrom, resolved_shell, particles.max_shell, shared_shell
    )
    if shared_shell:
        entries["shared_resolution"] = round(box_size_angstrom / shared_shell, 2)
    return entries


def create_reconstructor(
    data: JobInput, symmetry: Array, dimensions: int, executor: Executor
) -> Reconstructor:
    """Return the reconstructor of a job that fits neither a noise model nor intensity scales."""
    scale, mask = np.ones(len(data.particles), np.float32), SoftMask(data.diameter)
    return Reconstructor(
        data.particles, data.total_power, scale, symmetry, mask, dimensions, executor
    )
