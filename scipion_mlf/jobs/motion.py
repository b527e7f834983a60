"""The files and the report section of a continuous motion."""

from __future__ import annotations

import logging
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from ..algorithms.analysis.variability.embedding import get_node_positions
from ..algorithms.analysis.variability.motion import Motion
from ..algorithms.analysis.variability.trajectory import KernelRegression
from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.fourier import center_origin
from ..io.files import write_array
from ..io.motion import POSITIONS_FILE
from ..io.table import format_column
from ..report.motion_summary import format_motion_summary
from .job_input import Columns, JobInput
from .job_output import JobOutput

log = logging.getLogger(__name__)


def write_motion(
    data: JobInput, output: JobOutput, motion: Motion, frame_count: int
) -> dict[str, Any]:
    """Write the positions and the maps along the path and at the modes. Collective.

    Returns the report's `motion`, or an empty dictionary on other ranks than the root.
    """
    landscape = motion.landscape
    frame_nodes = output.executor.run_replicated(landscape.choose_frame_nodes, frame_count)
    nodes = np.array([*frame_nodes, *(mode.node for mode in landscape.modes)])
    particle_nodes = motion.embedding.drawn_nodes
    regression = KernelRegression(motion.consensus, landscape.manifold, particle_nodes, nodes)
    if not output.is_root:
        return {}
    names = [f"trajectory_{index + 1:03d}" for index in range(frame_count)]
    names += [f"mode_{index + 1:03d}" for index in range(len(landscape.modes))]
    for name, (full_map, half_maps) in zip(names, regression.generate_maps()):
        maps = zip((name, f"{name}_half1", f"{name}_half2"), (full_map, *half_maps))
        output.write_maps(data, {stem: center_origin(volume) for stem, volume in maps})
    write_array(output.directory / POSITIONS_FILE, motion.embedding.positions)
    section = _describe_motion(data, motion, frame_nodes, regression)
    for line in format_motion_summary(section):
        log.info(line)
    return section


def format_position_columns(motion: Motion) -> Columns:
    arrays = {
        "mlfPosition": motion.embedding.positions,
        "mlfPositionError": motion.embedding.errors,
    }
    return {
        f"{prefix}{number}": format_column(values, ".5f")
        for prefix, array in arrays.items()
        for number, values in enumerate(array.T, 1)
    }


def _describe_motion(
    data: JobInput, motion: Motion, frame_nodes: Array, regression: KernelRegression
) -> dict[str, Any]:
    landscape, inliers = motion.landscape, motion.consensus.inlier_indices
    manifold, grid = landscape.manifold, landscape.manifold.grid
    positions = get_node_positions(manifold).astype(float).round(4)
    path = landscape.find_path()
    length = manifold.compute_node_sizes().sum() ** (1 / grid.dimensions)
    before, after = data.read_poses()[inliers], motion.consensus.state.estimates.poses[inliers]
    angles = Rotation.from_matrix(before.rotations.swapaxes(1, 2) @ after.rotations).magnitude()
    shifts = np.linalg.norm(after.origins - before.origins, axis=1) * data.particles.pixel_size
    density = landscape.density / landscape.density.max()
    return {
        "shape": "surface"
        if grid.dimensions > 1
        else f"{'closed' if grid.is_closed else 'open'} curve",
        "position_error": np.median(motion.embedding.errors[inliers], 0)
        .astype(float)
        .round(5)
        .tolist(),
        "density": density.reshape(grid.shape).round(4).tolist(),
        "modes": [
            {
                "number": number,
                "position": positions[node].tolist(),
                "population": round(population, 4),
                "population_error": round(error, 4),
            }
            for number, (node, population, error) in enumerate(landscape.modes, 1)
        ],
        "path": positions[path].tolist(),
        "frames": positions[frame_nodes].tolist(),
        "kernel_widths": (regression.widths / length).round(4).tolist(),
        "kernel_fractions": regression.width_fractions.astype(float).round(3).tolist(),
        "rotation_change": round(float(np.degrees(np.median(angles))), 2),
        "shift_change": round(float(np.median(shifts)), 2),
    }
