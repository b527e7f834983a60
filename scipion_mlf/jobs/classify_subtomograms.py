"""Alignment and classification of volumes with a missing wedge or cone."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from ..algorithms.em.pose_space import SubtomogramPoseSpace
from ..io.labels import VISIBLE_TILTS
from ..io.tilt_series import (
    find_particles_file,
    find_tomograms_file,
    is_optimisation_set,
    write_optimisation_set,
)
from ..options import SubtomogramOptions
from .context import open_job
from .job_output import Report
from .map_classification import classify_maps, create_map_config


def run(volumes: Path, options: SubtomogramOptions, output_directory: Path) -> Report:
    if is_optimisation_set(volumes):
        options = replace(options, tomograms=options.tomograms or volumes)
        volumes = find_particles_file(volumes)
    with open_job(volumes, options, output_directory, options.diameter, options.keep_poses) as job:
        data, _, output = job
        pose_space = SubtomogramPoseSpace(
            data.get_point_group(options.symmetry),
            is_frame_unconstrained=not (options.reference or options.keep_poses),
        )
        report = classify_maps(*job, options, create_map_config(data, options, pose_space))
        if output.is_root and VISIBLE_TILTS in data.table.columns:
            tomograms_file = find_tomograms_file(data.table.path, options.tomograms)
            write_optimisation_set(output.directory / "particles.star", tomograms_file)
        return report
