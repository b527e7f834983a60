"""Gold-standard refinement and post-processing of one map, or of each class of a run."""

from __future__ import annotations

import logging
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from ..algorithms.analysis.postprocess.auto_mask import create_auto_mask
from ..algorithms.analysis.postprocess.pipeline import HalfMaps, postprocess_half_maps
from ..algorithms.backend.executor import Executor
from ..algorithms.backend.kernels import Array
from ..algorithms.data.partition import get_half_sets
from ..algorithms.em.config import EMConfig
from ..algorithms.em.driver import run_em
from ..algorithms.em.pose_space import PoseSpace, PoseSpace3D
from ..algorithms.em.state import EMState
from ..algorithms.imaging.fourier import VolumeGrid, center_origin
from ..algorithms.imaging.helix import count_averaged_subunits
from ..algorithms.methods.handedness import restore_reference_hand
from ..algorithms.methods.helical.initialization import initialize_helical_symmetry
from ..algorithms.methods.memory_estimates import estimate_refinement_bytes
from ..algorithms.methods.reconstruction import Reconstruction, Reconstructor
from ..algorithms.methods.refinement.initialization import initialize_from_poses
from ..algorithms.methods.refinement.method import GoldStandardEM
from ..errors import AlreadyFinishedError
from ..io.particle_formats import resolve_table_path
from ..io.run_identity import compute_file_digest
from ..io.run_report import create_report_header, read_report
from ..io.table import format_column
from ..options import RefineOptions
from ..ranks import get_world_communicator
from ..report.summaries import format_resolution
from .checkpoints import ClassificationCheckpoint
from .context import open_job
from .diagnostics import check_contrast
from .em_config import convert_resolution_to_shell, create_em_config
from .helices import (
    configure_helical_search,
    convert_helix,
    create_helical_pose_space,
    format_polarity_columns,
)
from .job_input import JobInput
from .job_output import JobOutput, Report, collect_warnings
from .masks import get_input_grid, read_mask
from .methods import get_low_pass_shell, initialize_state
from .pose_search import configure_pose_search
from .postprocess import get_output_maps, summarize_postprocessing
from .progress import Progress
from .refine_plan import plan_refinements
from .refinement_pages import create_refinement_page
from .state_summary import summarize_state

log = logging.getLogger(__name__)

_POSE_MAP_CYCLES = 7  # per diameter; about the resolution of the global search
_MAX_OUTLIER_FRACTION = 0.2  # more suggest junk, a second species or a wrong diameter
_CLASS_KEYS = ("particles", "resolution", "resolution_limit", "b_factor", "fsc", "local_resolution")


def run(particles: Path, options: RefineOptions, output_directory: Path) -> Report:
    start_time, path = time.perf_counter(), resolve_table_path(particles)
    with collect_warnings() as warnings:
        plans = plan_refinements(path, options)
    if len(plans) == 1:
        return _refine_map(path, plans[0], output_directory, warnings)
    options = replace(options, symmetry=plans[0].symmetry)
    executor = Executor(1, get_world_communicator())
    output = JobOutput(output_directory, options, executor, warnings, start_time)
    directories = [output_directory / f"class_{plan.from_class[0]:03d}" for plan in plans]
    digests = {"particles": compute_file_digest(path)}
    with output.lock_directory(digests, options.get_max_iterations()):
        for index, (plan, directory) in enumerate(zip(plans, directories), 1):
            log.info(f"Refining class {plan.from_class[0]} ({index} of {len(plans)}).")
            with suppress(AlreadyFinishedError):
                _refine_map(path, plan, directory, [])
        return _write_class_index(path, output, directories) if output.is_root else {}


def _write_class_index(path: Path, output: JobOutput, directories: list[Path]) -> Report:
    """Write the report that lists the refinements in `directories`."""
    reports = list(map(read_report, directories))
    entries, warnings = [], list(output.warnings)
    for directory, report in zip(directories, reports):
        number = report["options"]["from_class"][0]
        values = {key: report[key] for key in _CLASS_KEYS}
        entries.append({"number": number, "directory": directory.name, **values})
        warnings += [f"Class {number}: {text}" for text in report["warnings"]]
    best = min(reports, key=lambda report: report["resolution"])
    unconverged = [report for report in reports if not report["converged"]]
    report = {
        **create_report_header(output.options, path, output.start_time),
        **{key: best[key] for key in ("box", "pixel_size", "diameter")},
        **{key: best[key] for key in ("resolution", "resolution_limit")},
        "particles": sum(entry["particles"] for entry in entries),
        "converged": not unconverged,
        "iterations": (unconverged or [best])[0]["iterations"],
        "refined_classes": entries,
        "warnings": warnings,
    }
    return output.write_report(report, create_refinement_page(output.directory, report))


def _refine_map(
    path: Path, options: RefineOptions, output_directory: Path, warnings: list[str]
) -> Report:
    """Refine the particles that `options` select. `warnings` precede this run's own."""
    uses_poses = bool(options.local_search or not (options.reference or options.helix))
    with open_job(path, options, output_directory, options.diameter, uses_poses) as job:
        data, resources, output = job
        output.warnings[:0] = warnings
        particles, executor = data.particles, resources.executor
        config = _create_config(data, options)
        resources.require_memory(partial(estimate_refinement_bytes, particles, config))
        references = data.frame.read_references(options.reference, get_input_grid(data))
        method = GoldStandardEM(particles, config, executor, options.regularization == "adaptive")
        create_state = partial(_create_initial_state, data, options, method, references)
        max_iterations = options.get_max_iterations()
        checkpoint = ClassificationCheckpoint(data, output, config)
        progress = Progress(executor.rank_count, particles.box_size_angstrom)
        with output.lock_directory(data.digests, max_iterations):
            with resources.cache_spectra(data, config.max_allowed_shell):
                with progress:
                    state = run_em(
                        method,
                        create_state,
                        max_iterations,
                        checkpoint=checkpoint,
                        progress=progress,
                    )
                    if len(references) and not (uses_poses or options.helix):
                        frame = references, data.symmetry_rotation, particles.box_size
                        state = executor.run_replicated(
                            restore_reference_hand, config, state, *frame
                        )
                    state = method.run_final_pass(state, progress)
                result = _reconstruct_inliers(method, state)
            if not output.is_root:
                return {}
            return _write_results(data, output, options, method, state, result)


def _create_config(data: JobInput, options: RefineOptions) -> EMConfig:
    pose_space: PoseSpace = PoseSpace3D(data.get_point_group(options.symmetry))
    if options.helix:
        pose_space = create_helical_pose_space(data, options.symmetry, options.helix[1])
    max_resolution = options.max_resolution or 2 * data.particles.pixel_size
    config = create_em_config(data, pose_space, 1, max_resolution, options.scale)
    config = replace(
        config, mask=read_mask(data, options.mask, get_input_grid(data)) or config.mask
    )
    if options.helix:
        return configure_helical_search(data, config, options.helix_search)
    return configure_pose_search(data, config, options.local_search, "C1")


def _create_initial_state(
    data: JobInput, options: RefineOptions, method: GoldStandardEM, references: Array
) -> EMState:
    """Start from `references` (0 or 1, z, y, x), or else from the table's poses if it has any."""
    inputs = method.particles, method.config, method.executor
    if not len(references) and data.has_poses():
        shell = _POSE_MAP_CYCLES / data.diameter
        if options.low_pass:
            shell = convert_resolution_to_shell(data.particles, options.low_pass)
        helix = convert_helix(data, options.helix) if options.helix else None
        return initialize_from_poses(method, data.read_poses(), int(shell), helix)
    low_pass_shell = get_low_pass_shell(data, options, method.config.pose_space)
    state = initialize_state(method, references, low_pass_shell)
    if options.helix:
        state = initialize_helical_symmetry(*inputs, state, convert_helix(data, options.helix))
    return replace(state, subset_size=method.initial_subset_size)


def _reconstruct_inliers(method: GoldStandardEM, state: EMState) -> Reconstruction:
    config, model = method.config, state.model
    reconstruct = Reconstructor(
        method.particles,
        model.noise,
        model.scale,
        config.pose_space.symmetry,
        config.mask,
        3,
        method.executor,
    )
    helices = model.priors.constraint_parameters
    return reconstruct(
        np.flatnonzero(state.estimates.inlier_probability > 0.5),
        state.estimates.poses,
        method.get_shared_shell(state),
        None if helices is None else helices[0],
    )


def _write_results(
    data: JobInput,
    output: JobOutput,
    options: RefineOptions,
    method: GoldStandardEM,
    state: EMState,
    reconstruction: Reconstruction,
) -> Report:
    """Post-process the half maps, and write all files. Only the root rank calls this."""
    particles, config, estimates = data.particles, method.config, state.estimates
    helices = state.model.priors.constraint_parameters
    halves = HalfMaps(
        reconstruction.half_maps,
        particles.pixel_size,
        method.get_shared_shell(state),
        len(config.pose_space.symmetry) * count_averaged_subunits(helices),
        particles.max_shell,
    )
    grid = VolumeGrid(particles.box_size, 3)
    if options.mask:
        mask = data.frame.read_mask(options.mask, grid)
    else:
        mask = create_auto_mask(halves.values, particles.pixel_size, config.mask.render_mask(grid))
    result = postprocess_half_maps(halves, mask, options.b_factor, options.seed, method.executor)
    first, second = center_origin(halves.values)
    volume = center_origin(reconstruction.full_map)
    output.write_maps(data, {"map": volume, "map_half1": first, "map_half2": second})
    output.write_maps(data, get_output_maps(result))
    columns = {
        "rlnRandomSubset": format_column(get_half_sets(particles.cv_fold_index) + 1, "d"),
        "mlfInlierProbability": format_column(estimates.inlier_probability),
    }
    if filaments := particles.filaments:
        columns.update(format_polarity_columns(filaments, estimates.poses.rotations, 3))
    output.write_particles(data, estimates.poses, columns)

    summary = summarize_state(particles, config.pose_space, state)
    entry = summary["classes"][0]
    entries = {
        **{key: summary[key] for key in ("converged", "scoring_limit", "noise", "iterations")},
        **{key: entry[key] for key in ("views", "twist", "rise") if key in entry},
        "outliers": len(particles) - entry["particles"],
        **summarize_postprocessing(halves, result, "reference", helices is not None),
    }
    _warn_of_run_defects(entries, len(particles), volume)
    report = output.create_report(data, **entries)
    log.info(f"Gold-standard resolution: {format_resolution(report)}.")
    return output.write_report(report, create_refinement_page(output.directory, report))


def _warn_of_run_defects(entries: Report, particle_count: int, volume: Array) -> None:
    check_contrast(volume)
    if (fraction := entries["outliers"] / particle_count) > _MAX_OUTLIER_FRACTION:
        log.warning(
            f"{fraction:.0%} of the particles do not match the map, and were left out of it. "
            "Classify them, and check --diameter."
        )
    if not entries["converged"]:
        log.warning(
            f"The run stopped at iteration {len(entries['iterations'])} before converging; raise "
            "--iterations to continue it."
        )
