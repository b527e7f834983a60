"""The axes on which a job's input has the requested point group."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from ..algorithms.analysis.symmetry_detection import MIN_SYMMETRY_SCORE, SymmetryAxes, SymmetryTest
from ..algorithms.backend.executor import Executor
from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.fourier import VolumeGrid
from ..errors import InputError
from ..io.dataset import LoadedInput
from ..io.references import MapFrame
from ..options import ImageOptions

log = logging.getLogger(__name__)

_MAX_GRID_SIZE = 64
# Pixels. Poses cannot be symmetrised about axes that miss the box centre by more.
_MAX_AXIS_OFFSET = 1.5
_REFERENCE_HINT = "; a symmetrised --reference imposes the symmetry"


def find_symmetry_rotation(
    options: ImageOptions,
    dataset: LoadedInput,
    frame: MapFrame,
    diameter: float,
    uses_poses: bool,
    executor: Executor,
) -> tuple[Array, MapFrame]:
    """Return the rotation (3, 3) from RELION's axes to the input's, and the frame for its maps.

    The evidence is the poses if the job `uses_poses`, and otherwise the references, which the
    returned frame centres on their axes. `diameter` is in boxes.
    """
    # A relaxed point group contains the imposed one, so its axes serve for both.
    is_relaxed = getattr(options, "relax_symmetry", "C1") != "C1"
    name = getattr(options, "relax_symmetry" if is_relaxed else "symmetry", "C1")
    flag = "--relax-symmetry" if is_relaxed else "--symmetry"
    paths = list(getattr(options, "reference", ()))
    particles, table = dataset.particles, dataset.table
    if name == "C1" or options.has_filaments() or not (uses_poses or paths):
        return np.eye(3), frame
    if uses_poses:
        poses = table.read_poses(particles.pixel_size, particles.dimensions)
        test = SymmetryTest.from_particles(
            particles, dataset.total_power, poses, diameter, executor
        )
        axes = executor.broadcast_from_root(test.find_axes(name))
        _require_symmetry(axes, name, flag, f"{table.path}: the map from its poses")
        if (offset := np.linalg.norm(axes.center) * particles.box_size) > _MAX_AXIS_OFFSET:
            raise InputError(
                f"{table.path}: the {name} axes of its poses miss the box centre by "
                f"{offset * particles.pixel_size:.0f} Å; "
                "refine the poses with that symmetry, or give C1"
            )
    else:
        references = frame.read_references(
            paths, VolumeGrid(min(particles.box_size, _MAX_GRID_SIZE), 3)
        )
        first, *others = (SymmetryTest.from_map(volume, diameter) for volume in references)
        axes = executor.broadcast_from_root(first.find_axes(name))
        _require_symmetry(axes, name, flag, f"{paths[0]}: this map", _REFERENCE_HINT)
        for path, test in zip(paths[1:], others):
            other_axes = test.evaluate_axes(name, axes.rotation, axes.center)
            _require_symmetry(
                other_axes,
                name,
                flag,
                f"{path}: on the axes of {paths[0]}, this map",
                _REFERENCE_HINT,
            )
        frame = replace(frame, shift=axes.center * particles.box_size_angstrom)
    if not np.allclose(axes.rotation, np.eye(3)):
        z_axis, x_axis = (axes.rotation[:, column].round(2) + 0.0 for column in (2, 0))
        log.info(
            f"The input has {name} with RELION's z axis along {z_axis} and x along {x_axis}. "
            "The results keep those axes."
        )
    return axes.rotation, frame


def _require_symmetry(
    axes: SymmetryAxes, name: str, flag: str, subject: str, hint: str = ""
) -> None:
    if axes.is_absent:
        raise InputError(
            f"{subject} lacks {name} symmetry (its score is {axes.score:.2f}, below "
            f"{MIN_SYMMETRY_SCORE}); correct {flag}, or give C1{hint}"
        )
