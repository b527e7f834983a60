"""MLF2D: alignment of particles and their classification into 2D averages."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..algorithms.em.config import EMConfig
from ..algorithms.em.pose_space import PoseSpace2D
from ..algorithms.imaging.fourier import VolumeGrid, center_origin
from ..algorithms.methods.helical.pose_space import HelicalPoseSpace2D
from ..algorithms.methods.helical.segment_search import HelicalSegmentSearch
from ..errors import InputError
from ..io.mrc import write_mrc
from ..options import Classify2dOptions
from .classification import run_classification
from .context import open_job
from .em_config import create_em_config
from .job_input import JobInput
from .job_output import Report
from .methods import choose_method, get_low_pass_shell, initialize_state
from .pages import create_classification_page


def run(particles: Path, options: Classify2dOptions, output_directory: Path) -> Report:
    with open_job(particles, options, output_directory, options.diameter) as job:
        data, resources, output = job
        grid = VolumeGrid(data.particles.box_size, 2)
        references = data.frame.read_references(options.reference, grid)
        class_count = options.classes or len(references) or options.get_class_count()
        if options.reference and class_count != len(references):
            raise InputError(
                f"{options.reference[0]}: {len(references)} references cannot start {class_count} "
                "classes; leave --classes out"
            )
        config = _create_config(data, options, class_count)
        method = choose_method(data, resources, options, config)
        low_pass_shell = get_low_pass_shell(data, options, config.pose_space)
        create_state = partial(initialize_state, method, references, low_pass_shell)
        max_iterations = options.get_max_iterations()
        with output.lock_directory(data.digests, max_iterations):
            result = run_classification(*job, method, create_state, max_iterations)
            reconstructions = list(result.reconstruct_classes())
            result.validate_resolutions()
            if not output.is_root:
                return {}
            stacks = {
                "classes": [item.full_map for item in reconstructions],
                "classes_half1": [item.half_maps[0] for item in reconstructions],
                "classes_half2": [item.half_maps[1] for item in reconstructions],
            }
            for name, maps in stacks.items():
                averages = center_origin(np.array(maps))[:, 0]
                write_mrc(output_directory / f"{name}.mrcs", averages, data.particles.pixel_size)
            report = result.write_results(data, output)
            poses = result.state.estimates.poses
            page = create_classification_page(data, output_directory, report, poses)
            return output.write_report(report, page)


def _create_config(data: JobInput, options: Classify2dOptions, class_count: int | None) -> EMConfig:
    pose_space = PoseSpace2D(options.mirrors)
    if options.helical:
        pose_space = HelicalPoseSpace2D(options.mirrors, data.particles.filaments, data.diameter)
    config = create_em_config(data, pose_space, class_count, options.max_resolution, options.scale)
    return replace(config, search_class=HelicalSegmentSearch) if options.helical else config
