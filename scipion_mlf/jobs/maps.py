"""The class maps, difference maps and eigenvolumes that jobs write."""

from __future__ import annotations

from collections import deque

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.difference import compute_difference_z_scores, filter_half_maps
from ..algorithms.imaging.fourier import VolumeGrid, center_origin
from .classification import Classification
from .job_input import JobInput
from .job_output import JobOutput


def write_class_maps(
    data: JobInput, output: JobOutput, result: Classification, writes_both_hands: bool = False
) -> None:
    """Write each class's map and half maps, and each good class's difference from the largest.

    Collective.
    """
    if not output.is_root:
        deque(result.reconstruct_classes(), 0)  # every rank contributes its particles
        return
    # Before it was resumed, this run may have had more classes.
    for pattern in ("class_???", "class_???_half?", "difference_???", "mirrored_???"):
        for stale_path in output.directory.glob(f"{pattern}.mrc"):
            stale_path.unlink()
    mask = result.method.config.mask
    half_maps = {}
    for entry, reconstruction in zip(result.classes, result.reconstruct_classes()):
        number, volume = entry["number"], center_origin(reconstruction.full_map)
        output.write_maps(data, {f"class_{number:03d}": volume})
        if entry["particles"] and not entry["junk"]:
            for half, values in enumerate(center_origin(reconstruction.half_maps), 1):
                output.write_maps(data, {f"class_{number:03d}_half{half}": values})
            half_maps[number] = filter_half_maps(reconstruction.half_maps, mask)
            if writes_both_hands:  # inversion through the centre preserves all symmetry axes
                inverted = np.roll(np.flip(reconstruction.full_map), 1, (0, 1, 2))
                output.write_maps(data, {f"mirrored_{number:03d}": center_origin(inverted)})
    largest = max(half_maps, key=lambda number: result.classes[number - 1]["share"], default=0)
    class_group = result.state.model.priors.class_group
    grid = VolumeGrid(data.particles.box_size, 3)
    for number in sorted(set(half_maps) - {largest}):
        if writes_both_hands and class_group[number - 1] != class_group[largest - 1]:
            continue  # ab initio groups have unrelated coordinate frames
        z_scores = compute_difference_z_scores(half_maps[number], half_maps[largest], mask, grid)
        output.write_maps(data, {f"difference_{number:03d}": center_origin(z_scores)})
        result.classes[number - 1]["difference_from"] = largest


def write_eigenvolumes(data: JobInput, output: JobOutput, volumes: Array) -> None:
    """Write `volumes` (R, z, y, x) on the particles' grid, each with unit norm."""
    grid = VolumeGrid(data.particles.box_size, 3)
    resampled = (center_origin(grid.resample_maps(volume)) for volume in volumes)
    normalized = (volume / (np.linalg.norm(volume) + 1e-30) for volume in resampled)
    output.write_numbered_maps(data, "eigenvolume", normalized)
