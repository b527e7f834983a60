"""MLF3D: alignment of particles and their classification into 3D states."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Callable, Sequence

from ..algorithms.em.cross_validation import create_initial_state
from ..algorithms.em.pose_space import PoseSpace3D
from ..algorithms.em.search.relaxed_symmetry import impose_relaxed_symmetry
from ..algorithms.em.state import EMState
from ..algorithms.methods.helical.initialization import initialize_helical_symmetry
from ..errors import AlreadyFinishedError, InputError
from ..io.motion import MOTION_DIRECTORY
from ..options import Classify3dOptions, CovarianceOptions
from ..ranks import get_world_communicator
from ..report.summaries import ReportEntry
from .checkpoints import AbInitioCheckpoint
from .context import open_job
from .helices import configure_helical_search, convert_helix, create_helical_pose_space
from .job_input import JobInput
from .job_output import JobOutput, Report
from .job_resources import JobResources
from .map_classification import classify_maps, create_map_config
from .pose_search import configure_pose_search, require_subgroup

log = logging.getLogger(__name__)

_MAX_GAIN_RATIO = 2  # to the largest gain between segments; a class that differs more is a state


def run(particles: Path, options: Classify3dOptions, output_directory: Path) -> Report:
    try:
        report = _classify_particles(particles, options, output_directory)
    except AlreadyFinishedError as finished:  # the analysis of its motion may be unfinished
        report = finished.report
    if not (options.skip_motion or options.helix):
        _analyze_continuum(report, options, output_directory)
    return report


def select_moving_classes(entries: Sequence[ReportEntry], shares_frame: bool) -> list[int]:
    """Return the numbers of the classes in a continuum, and of those that continue it.

    The test can miss a link of one motion, so all continua count if the classes share a frame.
    Otherwise they may be different complexes, and only the most populated one counts.
    """
    groups = [entry["continuum"] for entry in entries if "continuum" in entry]
    groups.sort(key=lambda group: -sum(entries[number - 1]["share"] for number in group))
    numbers = {number for group in groups[: None if shares_frame else 1] for number in group}
    max_gain = _MAX_GAIN_RATIO * max((entries[n - 1].get("gain", 0) for n in numbers), default=0)
    while neighbors := {
        entry["number"]
        for entry in entries
        if entry.get("nearest") in numbers and entry["gain"] <= max_gain and not entry["junk"]
    }.difference(numbers):
        numbers |= neighbors
    return sorted(numbers)


def _analyze_continuum(report: Report, options: Classify3dOptions, output_directory: Path) -> None:
    """Run `covariance` on the particles of a continuum, if there is one. Collective."""
    shares_frame = options.uses_input_poses() or len(options.reference) == 1
    class_numbers = select_moving_classes(report.get("classes", ()), shares_frame)  # on the root
    handover = class_numbers, report.get("diameter", 0)
    class_numbers, diameter = get_world_communicator().broadcast_from_root(handover)
    if not class_numbers:
        return
    from . import covariance  # other runs do not pay for its import

    directory = output_directory / MOTION_DIRECTORY
    log.info(f"Analysing the motion of classes {', '.join(map(str, class_numbers))}.")
    covariance_options = CovarianceOptions.from_classification(options, class_numbers, diameter)
    try:
        covariance.run(output_directory, covariance_options, directory)
    except AlreadyFinishedError:
        pass
    except InputError as error:
        log.warning(f"The classification is complete, but its motion was not analysed: {error}")


def _classify_particles(
    particles: Path, options: Classify3dOptions, output_directory: Path
) -> Report:
    if options.relax_symmetry != "C1":
        require_subgroup(options.symmetry, options.relax_symmetry)
    needs_poses = options.uses_input_poses()
    with open_job(particles, options, output_directory, options.diameter, needs_poses) as job:
        data, resources, output = job
        if options.helix:
            return _classify_helices(*job, options)
        symmetry = data.get_point_group(options.get_imposed_symmetry())
        config = create_map_config(data, options, PoseSpace3D(symmetry, options.view_tilt))
        config = configure_pose_search(data, config, options.local_search, options.relax_symmetry)
        inputs = data.particles, config, resources.executor
        if options.seeding == "views":
            from ..algorithms.analysis.classical import views  # scikit-learn is slow to import

            return classify_maps(
                *job, options, config, lambda _: views.initialize_from_view_clusters(*inputs)
            )
        if not options.is_ab_initio():
            return classify_maps(*job, options, config)
        from ..algorithms.methods.ab_initio import reconstruct_ab_initio  # slow to import

        log.warning(
            "Projection images do not determine the hand of an ab initio map, so both hands are "
            "written. Choose by a known structure, or by α-helices once they are resolved."
        )

        def initialize_ab_initio(_: object) -> EMState:
            model = reconstruct_ab_initio(
                data.particles,
                replace(impose_relaxed_symmetry(config), search_class=None),
                resources.executor,
                AbInitioCheckpoint(output, data.intensity_exponent),
            )
            return create_initial_state(data.particles, config, model)

        return classify_maps(*job, options, config, initialize_ab_initio, writes_both_hands=True)


def _classify_helices(
    data: JobInput, resources: JobResources, output: JobOutput, options: Classify3dOptions
) -> Report:
    particles = data.particles
    assert options.helix
    helix = convert_helix(data, options.helix)
    pose_space = create_helical_pose_space(
        data, options.symmetry, options.helix[1], options.view_tilt, not options.keep_poses
    )
    config = create_map_config(data, options, pose_space)
    config = configure_helical_search(data, config, options.helix_search)

    def initialize_helices(create_default: Callable[[], EMState]) -> EMState:
        executor = resources.executor
        return initialize_helical_symmetry(particles, config, executor, create_default(), helix)

    return classify_maps(data, resources, output, options, config, initialize_helices)
