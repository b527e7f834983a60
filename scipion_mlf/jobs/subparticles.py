"""Sub-particles that are re-centred on a site, as a stack and its table."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..algorithms.analysis.occupancy.sites import Site
from ..algorithms.analysis.occupancy.subparticles import SubparticleExtractor
from ..algorithms.analysis.variability.consensus import Consensus
from ..algorithms.backend.kernels import Array
from ..algorithms.data.common_grid import ImageGrid
from ..algorithms.imaging.fourier import VolumeGrid
from ..algorithms.imaging.poses import Poses
from ..algorithms.imaging.projection import Projector
from ..io.mrc import create_stack
from ..io.particles import ParticleTable
from ..io.table import format_column
from ..options import OccupancyOptions

_DEFAULT_SIZE_IN_SITE_RADII = 4
_MIN_BOX_SIZE = 16  # pixels


def write_subparticles(
    table: ParticleTable,
    options: OccupancyOptions,
    consensus: Consensus,
    site: Site,
    poses: Poses,
    mean_map: Array,
    probabilities: Array | None,
    output_directory: Path,
) -> int | None:
    """Write a sub-particle for each of `poses` (N, n), and return their box size, if any."""
    if options.subparticles == "none":
        return None
    particles, mask = consensus.particles, consensus.config.mask
    box_size, pixel_size = particles.box_size, particles.pixel_size
    copy_count = poses.origins.shape[1]
    requested_size = _DEFAULT_SIZE_IN_SITE_RADII * site.radius * box_size
    if options.window:
        requested_size = options.window / pixel_size
    size = min(max(2 * round(requested_size / 2), _MIN_BOX_SIZE), box_size)
    background = None
    if options.subparticles == "subtracted":
        grid = VolumeGrid.from_maps(mean_map)
        outside_site = mean_map * (mask.render_mask(grid) - site.region.render_mask(grid))
        grid = VolumeGrid.from_max_shell(particles.get_sampling().max_shell, 3)
        background = Projector.from_maps(grid.resample_maps(outside_site[None]), mask.padding)
    scale = consensus.state.model.scale
    extractor = SubparticleExtractor(
        particles, scale, poses, site.center * box_size, size, background
    )
    stack_path = output_directory / "subparticles.mrcs"
    batches = particles.split_batches()
    # RELION expects noise with a standard deviation of about 1.
    deviation = particles.read_images(particles.select_sample_indices(100)).std()
    with create_stack(stack_path, len(particles) * copy_count, size, pixel_size) as stack:
        for indices, images in zip(batches, consensus.executor.map(extractor, batches)):
            stack[indices[0] * copy_count : (indices[-1] + 1) * copy_count] = images / deviation

    table = table.repeat_rows(copy_count).with_images(stack_path, ImageGrid(size, pixel_size))
    depths = extractor.compute_site_positions()[..., 2].ravel() * pixel_size
    columns = {
        label: format_column(table.columns.parse_numbers(label) + depths)
        for label in ("rlnDefocusU", "rlnDefocusV")
        if label in table.columns
    }
    if probabilities is not None:
        occupancy = probabilities.ravel()
        columns["mlfSiteFilled"] = format_column(occupancy)
        columns["rlnClassNumber"] = format_column(np.where(occupancy > 0.5, 1, 2), "d")
        columns["mlfClassProbability"] = format_column(np.maximum(occupancy, 1 - occupancy))
    table_path = stack_path.with_suffix(".star")
    table.write_star(table_path, extractor.recentered_poses, pixel_size, columns)
    return size
