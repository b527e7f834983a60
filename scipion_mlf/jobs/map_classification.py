"""Classification of images or subtomograms into 3D maps."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Callable

from ..algorithms.em.config import EMConfig
from ..algorithms.em.pose_space import PoseSpace
from ..algorithms.em.search.relaxed_symmetry import impose_relaxed_symmetry
from ..algorithms.em.state import EMState
from ..algorithms.methods.handedness import restore_reference_hand
from ..algorithms.methods.symmetry_breaking import break_symmetry
from ..options import MapOptions
from .classification import run_classification
from .em_config import create_em_config
from .job_input import JobInput
from .job_output import JobOutput, Report
from .job_resources import JobResources
from .maps import write_class_maps
from .masks import create_focus_sphere, get_input_grid, read_mask
from .methods import choose_method, get_low_pass_shell, initialize_state
from .pages import create_classification_page

# Returns a run's first state, given the function that creates the default one.
Initializer = Callable[[Callable[[], EMState]], EMState]


def create_map_config(data: JobInput, options: MapOptions, pose_space: PoseSpace) -> EMConfig:
    """Return a configuration with the options' masks and, for --keep-poses, the input's poses."""
    grid = get_input_grid(data)
    class_count = options.get_class_count()
    config = create_em_config(data, pose_space, class_count, options.max_resolution, options.scale)
    mask = read_mask(data, options.mask, grid) or config.mask
    focus_mask = read_mask(data, options.focus, grid)
    if options.focus_sphere:
        focus_mask = create_focus_sphere(data, options.focus_sphere, pose_space.symmetry)
    fixed_poses = data.read_poses() if options.keep_poses else None
    return replace(config, mask=mask, focus_mask=focus_mask, fixed_poses=fixed_poses)


def classify_maps(
    data: JobInput,
    resources: JobResources,
    output: JobOutput,
    options: MapOptions,
    config: EMConfig,
    initialize: Initializer = lambda create_default: create_default(),
    writes_both_hands: bool = False,
) -> Report:
    """Run the classification, write its results and return the report."""
    particles = data.particles
    references = data.frame.read_references(options.reference, get_input_grid(data))
    method = choose_method(data, resources, options, config)
    is_relaxed = config.relaxed_symmetry is not None
    initial_method = method
    if is_relaxed:
        initial_method = replace(method, config=impose_relaxed_symmetry(method.config))
    low_pass_shell = get_low_pass_shell(data, options, initial_method.config.pose_space)

    def create_state() -> EMState:
        state = initialize(partial(initialize_state, initial_method, references, low_pass_shell))
        if not is_relaxed or len(references) > 1:  # several references define the asymmetry
            return state
        return break_symmetry(particles, method.config, method.executor, state, len(references) > 0)

    def restore_hand(state: EMState) -> EMState:
        # Volumes, input poses and a helical twist each determine the hand.
        has_poses = config.fixed_poses or config.pose_prior
        is_determined = particles.dimensions == 3 or has_poses or particles.filaments
        if is_determined or not len(references):
            return state
        rotation = data.symmetry_rotation
        # The mirror operation must preserve the axes of the imposed group, or else the relaxed one.
        group_config = config if len(config.pose_space.symmetry) > 1 else initial_method.config
        return restore_reference_hand(group_config, state, references, rotation, particles.box_size)

    max_iterations = options.get_max_iterations()
    with output.lock_directory(data.digests, max_iterations):
        result = run_classification(
            data, resources, output, method, create_state, max_iterations, restore_hand
        )
        write_class_maps(data, output, result, writes_both_hands)
        if not output.is_root:
            return {}
        report = result.write_results(data, output)
        page = create_classification_page(
            data, output.directory, report, result.state.estimates.poses
        )
        return output.write_report(report, page)
