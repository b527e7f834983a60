"""Post-processing of two half maps, as a job of its own and as the end of a refinement."""

from __future__ import annotations

import logging
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.analysis.postprocess.auto_mask import create_auto_mask
from ..algorithms.analysis.postprocess.pipeline import (
    HalfMaps,
    Postprocessing,
    postprocess_half_maps,
)
from ..algorithms.backend.executor import create_executor
from ..algorithms.backend.kernels import Array
from ..algorithms.data.common_grid import ImageGrid
from ..algorithms.imaging.fourier import center_origin, uncenter_origin
from ..algorithms.methods.memory_estimates import estimate_postprocessing_bytes
from ..errors import InputError
from ..io.images import ImageFile, read_map
from ..io.mrc import write_mrc
from ..io.references import MapFrame
from ..io.run_identity import compute_file_digest, compute_run_identity
from ..io.run_lock import lock_output_directory
from ..io.run_report import create_report_header, write_report
from ..options import PostprocessOptions
from ..ranks import Communicator
from .job_output import Report, collect_warnings
from .refinement_pages import create_refinement_page
from .resolution import describe_resolution, get_shared_resolution, read_source_report
from .resources import get_resource_limits

log = logging.getLogger(__name__)

_MIN_BOX_SIZE = 16  # voxels
_MIN_AREA_RATIO = 0.5  # of the conical FSCs; isotropic maps exceed 0.65
_MAX_RANDOMIZED_FSC = 0.3  # at the resolution; above it, the correction is unreliable
_MAX_NYQUIST_FSC = 0.95  # unmasked; noise keeps that of independent halves far lower
_LOCAL_QUANTILES = (0.05, 0.5, 0.95)


def run(*paths: Path, options: PostprocessOptions, output_directory: Path) -> Report:
    start_time = time.perf_counter()
    with collect_warnings() as warnings:
        halves, origin = _read_half_maps(paths, options.pixel_size)
        grid, mask = halves.grid, None
        if options.mask:
            frame = MapFrame.from_inputs(ImageGrid(grid.size, halves.pixel_size), 3, (), origin)
            mask = frame.read_mask(options.mask, grid)
        if options.pixel_size:
            origin = [value * options.pixel_size / halves.pixel_size for value in origin]
            halves = replace(halves, pixel_size=options.pixel_size)
        thread_count, gigabytes = get_resource_limits(options, Communicator())
        if (required := estimate_postprocessing_bytes(grid.size, thread_count) / 1e9) > gigabytes:
            raise InputError(
                f"{paths[0]}: this job needs about {required:.1f} GB, not {gigabytes:g}; give a "
                "larger --memory, or fewer --threads"
            )
        digests = {f"half{n}": compute_file_digest(path) for n, path in enumerate(paths, 1)}
        identity = compute_run_identity(options, **digests)
        with lock_output_directory(output_directory, identity), create_executor(
            thread_count, Communicator()
        ) as executor:
            if mask is None:
                bounds = grid.create_sphere_mask(0.44, 0.06)
                mask = create_auto_mask(halves.values, halves.pixel_size, bounds)
            result = postprocess_half_maps(halves, mask, options.b_factor, options.seed, executor)
            if not result.resolved_shell:
                raise InputError(
                    f"{paths[1]}: has no significant FSC with {paths[0]}; give the two half maps "
                    "of one refinement"
                )
            for name, values in get_output_maps(result).items():
                write_mrc(output_directory / f"{name}.mrc", values, halves.pixel_size, origin)
            entries = summarize_postprocessing(halves, result, "alignment")
            report = {
                **create_report_header(options, paths[0], start_time),
                "box": grid.size,
                "pixel_size": halves.pixel_size,
                "map_origin": origin,
                "warnings": warnings,
                **entries,
            }
            write_report(output_directory, report, create_refinement_page(output_directory, report))
            return report


def _read_half_maps(
    paths: tuple[Path, ...], default_pixel_size: float | None
) -> tuple[HalfMaps, list[float]]:
    """Return the maps with their headers' pixel size, and the first one's origin in Å."""
    if len(paths) != 2:
        raise InputError(f"the number of half maps is {len(paths)}; give exactly 2")
    (first, first_size), (second, second_size) = map(read_map, paths)
    for path, values in zip(paths, (first, second)):
        if len(set(values.shape)) > 1 or len(values) < _MIN_BOX_SIZE:
            raise InputError(
                f"{path}: its shape is {values.shape[::-1]}; give a cubic half map of at least "
                f"{_MIN_BOX_SIZE} voxels"
            )
        if values.min() == values.max():
            raise InputError(f"{path}: is blank; give a half map with density")
    if not (pixel_size := first_size or default_pixel_size):
        raise InputError(f"{paths[0]}: its header has no pixel size; give --pixel-size")
    grid = ImageGrid(len(first), pixel_size)
    if not ImageGrid(len(second), second_size or pixel_size).matches_grid(grid):
        raise InputError(
            f"{paths[1]}: has {len(second)} voxels of {second_size:g} Å, but {paths[0]} has "
            f"{len(first)} of {pixel_size:g} Å; give the two half maps of one refinement"
        )
    if np.array_equal(first, second):
        raise InputError(f"{paths[1]}: has the same values as {paths[0]}; give the other half map")
    shared_resolution = get_shared_resolution(read_source_report(paths[0]))
    halves = HalfMaps(
        uncenter_origin(np.stack([first, second]).astype(np.float32)),
        pixel_size,
        round(grid.box_size_angstrom / shared_resolution) if shared_resolution else 0,
    )
    return halves, list(map(float, ImageFile.from_path(paths[0]).origin))


def get_output_maps(result: Postprocessing) -> dict[str, Array]:
    """Return the centred maps by file stem."""
    return {
        "map_sharpened": center_origin(result.sharpened_map),
        "mask": center_origin(result.mask),
        "local_resolution": center_origin(result.local_resolution),
    }


def summarize_postprocessing(
    halves: HalfMaps, result: Postprocessing, shared_cause: str, is_helical: bool = False
) -> dict[str, Any]:
    """Return the report's entries, and warn of anything that makes the resolution unreliable.

    `shared_cause` is the `resolution_limit` of a map that is resolved only where its halves are
    not independent. The FSC of a helix is anisotropic by nature, so that causes no warning.
    """
    box_size_angstrom, curves = halves.box_size_angstrom, result.curves
    resolution = describe_resolution(
        box_size_angstrom,
        result.resolved_shell,
        halves.max_shell,
        halves.shared_shell,
        shared_cause,
    )
    directional = result.directional
    worst, best = directional.areas.argmin(), directional.areas.argmax()
    directional_resolutions = box_size_angstrom / directional.resolved_shells
    is_inside = result.mask >= result.mask.max() / 2
    entries = {
        **resolution,
        "b_factor": None if result.b_factor is None else round(result.b_factor, 1),
        "fsc": _round_curve(curves.corrected),
        "fsc_unmasked": _round_curve(curves.unmasked),
        "fsc_masked": _round_curve(curves.masked),
        "fsc_randomized": _round_curve(curves.randomized),
        "randomized_from": round(box_size_angstrom / curves.randomization_shell, 2),
        "local_resolution": _round_curve(
            np.quantile(result.local_resolution[is_inside], _LOCAL_QUANTILES), 2
        ),
        "directional": {
            "area_ratio": round(directional.area_ratio, 3),
            "best_resolution": round(float(directional_resolutions[best]), 2),
            "worst_resolution": round(float(directional_resolutions[worst]), 2),
            "worst_direction": _round_curve(directional.directions[worst], 2),
            "best_fsc": _round_curve(directional.curves[best]),
            "worst_fsc": _round_curve(directional.curves[worst]),
        },
    }
    if halves.shared_shell:
        entries["shared_resolution"] = round(box_size_angstrom / halves.shared_shell, 2)
    _warn_of_unreliable_resolution(entries, result, is_helical)
    return entries


def _warn_of_unreliable_resolution(
    entries: dict[str, Any], result: Postprocessing, is_helical: bool
) -> None:
    curves, shell, limit = result.curves, result.resolved_shell, entries["resolution_limit"]
    if limit == "alignment":
        log.warning(
            f"These half sets were aligned together up to {entries['shared_resolution']:.1f} Å, "
            "and their FSC is not significant beyond. Run refine for a gold-standard resolution."
        )
    elif limit == "reference":
        log.warning(
            f"The FSC is not significant beyond {entries['shared_resolution']:.1f} Å, up to which "
            "the half sets share their reference, so the map may show only that reference. Check "
            "the particles, --diameter and --reference."
        )
    elif curves.unmasked[-3:].min() > _MAX_NYQUIST_FSC:
        log.warning(
            f"The unmasked FSC is still {curves.unmasked[-1]:.2f} at Nyquist. Unless the images "
            "were binned heavily, the half maps are not independent."
        )
    if limit not in (None, "nyquist"):
        return
    if shell > curves.randomization_shell + 1 and curves.randomized[shell] > _MAX_RANDOMIZED_FSC:
        log.warning(
            f"The mask alone gives an FSC of {curves.randomized[shell]:.2f} at the resolution, "
            "which makes the correction unreliable. Give a softer or wider --mask."
        )
    directional = entries["directional"]
    if directional["area_ratio"] < _MIN_AREA_RATIO and not is_helical:
        x, y, z = directional["worst_direction"]
        log.warning(
            f"The resolution is anisotropic, probably from preferred orientation: "
            f"{directional['worst_resolution']:.1f} Å along ({x:g}, {y:g}, {z:g}), and "
            f"{directional['best_resolution']:.1f} Å in the best direction (conical FSC area ratio "
            f"{directional['area_ratio']:.2f}). Collect tilted data, or pick the rare views."
        )


def _round_curve(values: Array, decimals: int = 4) -> list[float]:
    return list(values.astype(float).round(decimals).tolist())
