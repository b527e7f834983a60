"""Random conical tilt: a map for each 2D class of untilted images, from their tilt pairs."""

from __future__ import annotations

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.em.pose_space import PoseSpace3D
from ..algorithms.imaging.fourier import center_origin
from ..algorithms.imaging.point_groups import get_symmetry_operators
from ..algorithms.methods.conical_tilt import center_tilted_images, compute_tilted_rotations
from ..algorithms.methods.memory_estimates import estimate_classification_bytes
from ..errors import InputError
from ..io.image_paths import translate_image_names
from ..io.particles import ParticleTable
from ..io.results import get_class_map_path
from ..io.star import write_star
from ..io.table import Table, format_column
from ..io.wedges import MISSING_SHAPE_LABEL, TILT_ANGLE_LABEL, TILT_AXIS_LABEL, TILT_RANGE_LABELS
from ..options import ConicalTiltOptions
from .context import open_job
from .em_config import create_em_config
from .job_input import JobInput
from .job_output import Report
from .pages import create_conical_tilt_page
from .reconstruct import create_reconstructor
from .resolution import describe_resolution

log = logging.getLogger(__name__)

_MIN_PAIR_COUNT = 8  # in a class
_CYCLES_PER_DIAMETER = 12  # for centring; the few images of a class leave gaps beyond it


def run(tilted: Path, options: ConicalTiltOptions, output_directory: Path) -> Report:
    with open_job(tilted, options, output_directory, options.diameter) as (data, resources, output):
        particles, executor = data.particles, resources.executor
        numbers, tilts, rotations = _read_tilt_pairs(data, options)
        class_numbers, labels, sizes = np.unique(numbers, return_inverse=True, return_counts=True)
        if sizes.max() < _MIN_PAIR_COUNT:
            raise InputError(
                f"{options.untilted}: no class has {_MIN_PAIR_COUNT} pairs; make fewer classes"
            )
        if skipped := ", ".join(map(str, class_numbers[sizes < _MIN_PAIR_COUNT])):
            log.warning(f"These classes have too few pairs for a map: {skipped}.")
        pose_space = PoseSpace3D(get_symmetry_operators("C1"), is_frame_unconstrained=True)
        resolution = data.diameter_angstrom / _CYCLES_PER_DIAMETER
        config = create_em_config(data, pose_space, len(class_numbers), resolution, scale="none")
        resources.require_memory(partial(estimate_classification_bytes, particles, config))
        cache = resources.cache_spectra(data, config.max_allowed_shell)
        with output.lock_directory(data.digests), cache:
            poses = center_tilted_images(particles, config, executor, labels, rotations)
            reconstruct = create_reconstructor(data, pose_space.symmetry, 3, executor)
            classes = []
            for number in class_numbers[sizes >= _MIN_PAIR_COUNT].tolist():
                members = np.flatnonzero(numbers == number)
                result = reconstruct(members, poses, config.max_allowed_shell)
                classes.append(
                    {
                        "number": number,
                        "particles": len(members),
                        "tilt": round(float(np.abs(tilts[members]).mean()), 2),
                        **describe_resolution(
                            particles.box_size_angstrom,
                            result.resolved_shell,
                            particles.max_shell,
                            config.max_allowed_shell,
                        ),
                    }
                )
                if output.is_root:
                    output.write_maps(data, {f"class_{number:03d}": center_origin(result.full_map)})
            if not output.is_root:
                return {}
            output.write_particles(data, poses, {"rlnClassNumber": format_column(numbers, "d")})
            _write_volume_table(output_directory / "volumes.star", classes, particles.pixel_size)
            report = output.create_report(data, classes=classes)
            return output.write_report(report, create_conical_tilt_page(output_directory, report))


def _read_tilt_pairs(data: JobInput, options: ConicalTiltOptions) -> tuple[Array, Array, Array]:
    """Return each tilted image's class number, tilt in degrees and rotation (N, 3, 3).

    A table's angles take precedence over the options'.
    """
    assert options.untilted
    untilted, tilted = ParticleTable(options.untilted), data.table
    if len(untilted) != len(tilted):
        raise InputError(
            f"{untilted.path} lists {len(untilted)} particles and {tilted.path} {len(tilted)}; "
            "give the two images of each pair in the same row"
        )
    if not options.tilt and TILT_ANGLE_LABEL not in tilted.columns:
        raise InputError(f"{tilted.path}: the column {TILT_ANGLE_LABEL} is missing; give --tilt")
    tilts = tilted.columns.parse_numbers(TILT_ANGLE_LABEL, options.tilt)
    is_valid = np.abs(np.abs(tilts) - 45) <= 35
    tilted.columns.validate_column(TILT_ANGLE_LABEL, is_valid, "a tilt from 10° to 80°")
    axis_angles = [
        table.columns.parse_numbers(TILT_AXIS_LABEL, default)
        for table, default in zip((untilted, tilted), options.tilt_axes)
    ]
    rotations = untilted.read_poses(data.particles.pixel_size).rotations
    is_in_plane = np.abs(rotations[:, 2, 2]) > 0.999
    untilted.columns.validate_column(
        "rlnAngleTilt", is_in_plane, "the result of a 2D classification"
    )
    numbers = untilted.columns.parse_numbers("rlnClassNumber").astype(int)
    return numbers, tilts, compute_tilted_rotations(rotations, tilts, np.column_stack(axis_angles))


def _write_volume_table(path: Path, classes: list[dict[str, Any]], pixel_size: float) -> None:
    """List the maps with their missing cones, as input for `classify-subtomograms`."""
    tilts = np.array([entry["tilt"] for entry in classes])
    names = [get_class_map_path(path.parent, entry["number"]).name for entry in classes]
    columns = {
        "rlnImageName": translate_image_names(names, path, path),
        "rlnImagePixelSize": format_column([pixel_size] * len(classes)),
        MISSING_SHAPE_LABEL: ["cone"] * len(classes),
        **dict(zip(TILT_RANGE_LABELS, map(format_column, (-tilts, tilts)))),
    }
    write_star(path, {"particles": Table(path, dict(columns))})
