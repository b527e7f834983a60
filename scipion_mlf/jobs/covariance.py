"""Eigenvolumes of particles with known poses, with coordinates, classes and any motion."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.analysis.variability.analysis import analyze_variability, estimate_motion_bytes
from ..algorithms.analysis.variability.consensus import Consensus
from ..algorithms.analysis.variability.covariance import Covariance, estimate_covariance_bytes
from ..algorithms.analysis.variability.dense import fit_dense_components
from ..algorithms.analysis.variability.low_rank import fit_low_rank_components
from ..algorithms.analysis.variability.states import classify_in_subspace
from ..algorithms.backend.kernels import Array
from ..algorithms.em.config import MAX_SEGMENT_COUNT, EMConfig
from ..algorithms.em.cross_validation import CrossValidatedEM
from ..algorithms.imaging.fourier import VolumeGrid, center_origin
from ..io.files import write_array
from ..io.results import COORDINATES_FILE
from ..io.table import format_column
from ..options import CovarianceOptions
from .classification import Classification
from .context import open_job
from .em_config import create_fixed_pose_config
from .job_input import JobInput
from .job_output import JobOutput, Report
from .job_resources import JobResources
from .maps import write_class_maps, write_eigenvolumes
from .masks import get_input_grid, read_mask
from .motion import format_position_columns, write_motion
from .variability_pages import create_covariance_page

log = logging.getLogger(__name__)

_DEFAULT_CYCLES_PER_DIAMETER = 16
_RESERVED_THREAD_COUNT = 4  # that components leave memory for; fixed, so threads change no result
_SERIES_LENGTH = 9
_SERIES_QUANTILES = (0.025, 0.975)  # of the particles' coordinates


def run(path: Path, options: CovarianceOptions, output_directory: Path) -> Report:
    with open_job(path, options, output_directory, options.diameter, needs_poses=True) as job:
        data, resources, output = job
        particles, executor = data.particles, resources.executor
        resolution = options.max_resolution or data.diameter_angstrom / _DEFAULT_CYCLES_PER_DIAMETER
        config = create_fixed_pose_config(data, options.get_imposed_symmetry(), resolution)
        config = replace(config, focus_mask=read_mask(data, options.focus, get_input_grid(data)))
        is_dense = options.method == "dense"
        count_range = _limit_components(data, resources, options, config)
        with output.lock_directory(data.digests):
            with resources.cache_spectra(data, config.max_allowed_shell):
                consensus = Consensus.from_particles(
                    particles, config, executor, until_converged=True
                )
                resolution = particles.box_size_angstrom / consensus.state.model.alignment_max_shell
                log.info(f"The consensus map is used to {resolution:.1f} Å.")
                fit_components = fit_dense_components if is_dense else fit_low_rank_components
                refines_poses = not (options.keep_poses or options.expand)
                consensus, covariance, coordinates, motion = analyze_variability(
                    consensus, fit_components, count_range, refines_poses
                )
                _log_significant_components(covariance, options, count_range[1], bool(motion))
                class_count = covariance.significant_count + 1
                if motion:
                    class_count = min(class_count, MAX_SEGMENT_COUNT)
                motion_section = motion and write_motion(data, output, motion, options.frames)
                state = classify_in_subspace(consensus, covariance, options.classes or class_count)
                result = Classification(
                    CrossValidatedEM(particles, consensus.config, executor), state
                )
            write_class_maps(data, output, result)
            if not output.is_root:
                return {}
            write_array(output_directory / COORDINATES_FILE, coordinates)
            ranges = np.quantile(coordinates[consensus.inlier_indices], _SERIES_QUANTILES, axis=0).T
            _write_maps(data, output, consensus, covariance, ranges, options.series)
            columns = data.table.get_column_removals("mlfCoordinate")
            for number, values in enumerate(coordinates.T, 1):
                columns[f"mlfCoordinate{number}"] = format_column(values, ".6g")
            columns.update(data.table.get_column_removals("mlfPosition"))
            columns.update(format_position_columns(motion) if motion else {})
            report = result.write_results(data, output, columns)
            report["components"] = _describe_components(covariance, ranges)
            report["motion"] = motion_section
            return output.write_report(report, create_covariance_page(output_directory, report))


def _limit_components(
    data: JobInput, resources: JobResources, options: CovarianceOptions, config: EMConfig
) -> tuple[int, int]:
    """Return the range of the number of components, with a maximum that fits in memory."""
    particles, is_dense = data.particles, options.method == "dense"
    min_count, requested_count = options.get_component_range(len(particles))

    def estimate_bytes(component_count: int, thread_count: int) -> float:
        class_count = options.classes or component_count + 1
        return estimate_motion_bytes(
            particles, config, component_count
        ) + estimate_covariance_bytes(
            particles, config, thread_count, component_count, class_count, is_dense
        )

    max_count, limit = requested_count, 1e9 * resources.memory_limit_gigabytes
    while max_count > min_count and estimate_bytes(max_count, _RESERVED_THREAD_COUNT) > limit:
        max_count -= 1
    max_count = resources.executor.broadcast_from_root(max_count)
    resources.require_memory(partial(estimate_bytes, max_count))
    if max_count < requested_count:
        log.info(f"The memory limit allows {max_count} components; see --memory.")
    return min_count, max_count


def _describe_components(covariance: Covariance, ranges: Array) -> list[dict[str, Any]]:
    components = zip(covariance.eigenvalues, covariance.noise_levels, ranges)
    return [
        {
            "number": number,
            "eigenvalue": float(eigenvalue),
            "noise_level": float(noise_level),
            "significant": bool(eigenvalue > noise_level),
            "range": bounds.tolist(),
        }
        for number, (eigenvalue, noise_level, bounds) in enumerate(components, 1)
    ]


def _log_significant_components(
    covariance: Covariance, options: CovarianceOptions, max_count: int, has_motion: bool
) -> None:
    count = len(covariance.eigenvalues)
    log.info(f"{covariance.significant_count} of {count} components exceed the noise level.")
    if not covariance.significant_count:
        log.warning("No component exceeds the noise level, so coordinates and classes are noise.")
    # The last harmonics of a motion add little, so its automatic count needs no warning.
    elif covariance.significant_count == max_count and (options.components or not has_motion):
        remedy = "raise --components" if options.components else "analyse each class separately"
        log.warning(f"Every component exceeds the noise level, so there may be more; {remedy}.")


def _write_maps(
    data: JobInput,
    output: JobOutput,
    consensus: Consensus,
    covariance: Covariance,
    ranges: Array,
    series_number: int,
) -> None:
    """Write the mean, the eigenvolumes, and a linear series over one component's range."""
    eigenvolumes = covariance.maps.mean(axis=0)
    mean = center_origin(consensus.get_mean_map(VolumeGrid(data.particles.box_size, 3)))
    output.write_maps(data, {"map": mean})
    write_eigenvolumes(data, output, eigenvolumes)
    index = min(series_number, len(eigenvolumes)) - 1
    direction = consensus.resample_for_output(eigenvolumes[index])
    coordinates = np.linspace(ranges[index, 0], ranges[index, 1], _SERIES_LENGTH)
    output.write_numbered_maps(data, "series", (mean + value * direction for value in coordinates))
