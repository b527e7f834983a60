"""The EM method that a job's options select, and its initial state."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial

import numpy as np

from ..algorithms.backend.executor import Executor
from ..algorithms.backend.kernels import Array
from ..algorithms.data.particles import ParticleSource
from ..algorithms.em.config import INITIAL_INVERSE_TEMPERATURE, EMConfig
from ..algorithms.em.cross_validation import CrossValidatedEM, create_initial_state
from ..algorithms.em.driver import Method, select_subset
from ..algorithms.em.forecast import TYPICAL_CLASS_COUNTS
from ..algorithms.em.initialization import (
    initialize_from_fixed_poses,
    initialize_from_pose_prior,
    initialize_from_random_subsets,
    initialize_from_references,
)
from ..algorithms.em.pose_space import PoseSpace
from ..algorithms.em.schedule import get_initial_subset_size
from ..algorithms.em.state import EMState
from ..algorithms.methods.memory_estimates import (
    estimate_classification_bytes,
    estimate_fixed_grid_bytes,
)
from ..algorithms.methods.mlf2007.grid import PoseGrid
from ..algorithms.methods.mlf2007.groups import DefocusGroups, group_by_defocus
from ..algorithms.methods.mlf2007.initialization import (
    initialize_from_maps,
    initialize_from_unaligned_subsets,
)
from ..algorithms.methods.mlf2007.methods import (
    MIN_ALIGNMENT_SHELL,
    FixedGridEM,
    GeneralizedEM,
    WhiteNoiseEM,
    WienerFilterEM,
    compute_prefilter_transfer,
)
from ..errors import InputError
from ..options import Classify3dOptions, ClassifyOptions, ProjectionOptions
from .em_config import convert_resolution_to_shell
from .job_input import JobInput
from .job_resources import JobResources, MemoryEstimate

log = logging.getLogger(__name__)

_DEFAULT_LOW_PASS = 60  # Å
_HIGH_GROUP_ORDER = 12
_DEFAULT_SHIFT_RADIUS = 3  # pixels
_DEFAULT_ANGULAR_STEP = {2: 5, 3: 10}  # degrees, by dimensions
_MAX_SHIFT_COUNT = 2000
_MIN_DEFOCUS_GROUP_SIZE = 50


def choose_method(
    data: JobInput, resources: JobResources, options: ClassifyOptions, config: EMConfig
) -> Method:
    """Return the method, after checking that it fits in memory."""
    if options.method == "mlf":
        return CrossValidatedEM(
            data.particles, _fit_to_memory(data.particles, resources, config), resources.executor
        )
    assert isinstance(options, ProjectionOptions)
    method = _create_fixed_grid_method(data, resources.executor, options, config)
    if len(method.grid.shifts) > _MAX_SHIFT_COUNT:
        raise InputError(
            f"a shift range of {options.shift_range:g} Å needs over {_MAX_SHIFT_COUNT} shifts; "
            "give a smaller --shift-range"
        )
    resources.require_memory(lambda _: estimate_fixed_grid_bytes(method))
    return method


def _fit_to_memory(
    particles: ParticleSource, resources: JobResources, config: EMConfig
) -> EMConfig:
    """Keep memory first for a typical class count, then for threads, then for more classes."""

    def create_estimate(class_count: int) -> MemoryEstimate:
        return partial(
            estimate_classification_bytes, particles, replace(config, class_count=class_count)
        )

    class_count = config.class_count
    if config.selects_class_count:
        resources.limit_threads(create_estimate(TYPICAL_CLASS_COUNTS[config.pose_space.dimensions]))
        while class_count > 2 and not resources.fits_in_memory(create_estimate(class_count)):
            class_count -= 1
    resources.require_memory(create_estimate(class_count))
    return replace(config, class_count=class_count)


def get_default_low_pass(diameter: float, dimensions: int, group_order: int = 1) -> float:
    """Return the reference's low-pass cut-off in Å, for a `diameter` in Å.

    A highly symmetric map needs more detail: at a third of its size it is a featureless shell.
    """
    cycles = 10 if dimensions == 2 else 7 if group_order >= _HIGH_GROUP_ORDER else 3
    return min(_DEFAULT_LOW_PASS if dimensions == 3 else np.inf, diameter / cycles)


def get_low_pass_shell(data: JobInput, options: ClassifyOptions, pose_space: PoseSpace) -> float:
    group_order = len(pose_space.symmetry)
    default = get_default_low_pass(data.diameter_angstrom, pose_space.dimensions, group_order)
    return convert_resolution_to_shell(data.particles, options.low_pass or default)


def initialize_state(method: Method, references: Array, low_pass_shell: float) -> EMState:
    """Start from the low-pass filtered `references` (R, z, y, x), or from the images if R is 0."""
    particles, config = method.particles, method.config
    if not len(references):
        return _initialize_without_references(method)
    model, is_inverted = initialize_from_references(
        particles, config, method.executor, references, low_pass_shell
    )
    if is_inverted:
        log.warning(
            "The reference's contrast is opposite to the images'; the results follow the images."
        )
    if isinstance(method, FixedGridEM):
        return initialize_from_maps(method, model.maps[0])
    return create_initial_state(particles, config, model)


def _initialize_without_references(method: Method) -> EMState:
    if isinstance(method, FixedGridEM):
        return initialize_from_unaligned_subsets(method)
    particles, config = method.particles, method.config
    indices = select_subset(config, len(particles), get_initial_subset_size(config, len(particles)))
    inputs = particles, config, method.executor, indices
    if config.fixed_poses:
        return create_initial_state(particles, config, initialize_from_fixed_poses(*inputs))
    if config.pose_prior:
        return create_initial_state(particles, config, initialize_from_pose_prior(*inputs))
    if config.selects_class_count or config.pose_space.shares_consensus_map:
        return create_initial_state(particles, config, initialize_from_random_subsets(*inputs, 1))
    model = initialize_from_random_subsets(*inputs, config.class_count)
    return create_initial_state(particles, config, model, INITIAL_INVERSE_TEMPERATURE)


def _create_fixed_grid_method(
    data: JobInput, executor: Executor, options: ProjectionOptions, config: EMConfig
) -> FixedGridEM:
    particles = data.particles
    groups = _create_defocus_groups(data, options.defocus_groups)
    angular_step = options.angular_step or _DEFAULT_ANGULAR_STEP[config.pose_space.dimensions]
    radius = (
        options.shift_range / particles.pixel_size if options.shift_range else _DEFAULT_SHIFT_RADIUS
    )
    uses_art = isinstance(options, Classify3dOptions) and options.reconstruction == "wlsart"
    if options.method == "gem":
        if groups.first_zero_shell < MIN_ALIGNMENT_SHELL:
            raise InputError(
                f"{data.table.path}: a CTF's first zero is in shell {groups.first_zero_shell}, "
                "which leaves gem nothing to align; give another --method"
            )
        max_shell = min(config.max_allowed_shell, groups.first_zero_shell)
        config = replace(config, max_allowed_shell=max_shell)
        # GEM does not re-centre its shift grid, so the grid is wider, in steps that it can resolve.
        shift_step = max(particles.box_size / max_shell / 4, 1)
        radius *= 1 if options.shift_range else 2
        grid = PoseGrid.from_steps(config, angular_step, radius, shift_step)
        transfer = compute_prefilter_transfer(groups.ctf, options.prefilter_snr)
        return GeneralizedEM(particles, config, executor, groups, grid, transfer, uses_art)
    inputs = particles, config, executor, groups, PoseGrid.from_steps(config, angular_step, radius)
    if options.method == "white-noise":
        return WhiteNoiseEM(*inputs, np.ones_like(groups.ctf), uses_art)
    return WienerFilterEM(*inputs, groups.ctf, uses_art, options.ssnr_damping)


def _create_defocus_groups(data: JobInput, grouping: str | None) -> DefocusGroups:
    """`grouping` is a group count, a STAR label, or None to choose by the CTFs."""
    if grouping and not grouping.isdecimal():
        labels = np.array(data.table.columns.get_strings(grouping.lstrip("_")))
    else:
        labels = group_by_defocus(data.particles, int(grouping) if grouping else None)
    groups = DefocusGroups.from_labels(data.particles, labels)
    log.info(f"Defocus groups: {len(groups.sizes)}, of at least {groups.sizes.min()} images.")
    if grouping and groups.sizes.min() < _MIN_DEFOCUS_GROUP_SIZE:
        log.warning(
            f"A defocus group has fewer than {_MIN_DEFOCUS_GROUP_SIZE} images, so its noise "
            "spectrum is poorly estimated."
        )
    return groups
