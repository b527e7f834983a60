"""A job's validated particles, with the diameter, map frame and symmetry axes that suit them."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from ..algorithms.backend.executor import Executor
from ..algorithms.backend.kernels import Array
from ..algorithms.data.common_grid import ImageGrid
from ..algorithms.data.diameter import measure_diameter
from ..algorithms.data.particles import ParticleSource
from ..algorithms.imaging.masks import SoftMask, create_tube_mask
from ..algorithms.imaging.noise_model import NoiseModel
from ..algorithms.imaging.point_groups import get_symmetry_operators, rotate_group
from ..algorithms.imaging.poses import Poses
from ..errors import InputError
from ..io.cache import SpectrumCache
from ..io.dataset import LoadedInput, load_dataset
from ..io.labels import ANGLES
from ..io.particle_formats import resolve_table_path
from ..io.particles import ParticleTable
from ..io.references import MapFrame
from ..io.run_report import read_report
from ..options import ImageOptions
from ..options.common import SymmetryOptions
from .symmetry import find_symmetry_rotation

log = logging.getLogger(__name__)

Columns = Mapping[str, Sequence[str]]  # of a STAR table, by label


@dataclass(frozen=True)
class JobInput:
    """The loaded input of a job on particles.

    Attributes
    ----------
    total_power : NoiseModel
        Power spectrum of the images, signal included.
    diameter : float
        Particle diameter or filament width, as a fraction of the box.
    symmetry_rotation : (3, 3)
        Rotation from RELION's symmetry axes to the input's.
    seed : int
        Seed of the cross-validation folds, and of all later random draws.
    digests : dict
        Digests of the table and of the images, for the run's identity.
    intensity_exponent : int
        The images were multiplied by 2 ** -intensity_exponent.
    """

    table: ParticleTable
    particles: ParticleSource
    cache: SpectrumCache
    total_power: NoiseModel
    diameter: float
    frame: MapFrame
    symmetry_rotation: Array
    seed: int
    digests: dict[str, str]
    intensity_exponent: int

    @property
    def diameter_angstrom(self) -> float:
        return self.diameter * self.particles.box_size_angstrom

    def get_point_group(self, name: str) -> Array:
        """Return the operators (G, 3, 3) of the group `name`, on the input's axes."""
        return rotate_group(get_symmetry_operators(name), self.symmetry_rotation)

    def has_poses(self) -> bool:
        """Return whether the table has 3D alignments."""
        return bool(np.any(self.table.columns.parse_numbers(ANGLES[1], 0) % 180))

    def read_poses(self) -> Poses:
        return self.table.read_poses(self.particles.pixel_size, self.particles.dimensions)

    def create_solvent_mask(self, dimensions: int) -> SoftMask:
        if self.particles.filaments:
            return create_tube_mask(self.diameter, dimensions)
        return SoftMask(self.diameter)


def load_job_input(
    path: Path,
    options: ImageOptions,
    executor: Executor,
    diameter: float | None,
    needs_poses: bool = False,
    grid: ImageGrid | None = None,
) -> JobInput:
    """Read and validate the particles at `path`. Collective.

    Parameters
    ----------
    diameter : float or None
        In Å. None estimates it from the images.
    needs_poses : bool
        Whether the job uses the table's 3D poses.
    grid : ImageGrid, optional
        The grid to which the images are resampled.
    """
    path = resolve_table_path(path, options.requires_volumes)
    table = ParticleTable(path, options.pixel_size, options.from_class, options.phase_flipped)
    if needs_poses:
        _require_poses(table, options)
    dataset = load_dataset(table, options, executor, grid)
    table, particles = dataset.table, dataset.particles
    expansion = get_symmetry_operators(options.get_expansion_symmetry())
    try:
        row_count = len(particles) * len(expansion)
        options.validate_for_dataset(row_count, particles.box_size, particles.pixel_size)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    _log_dataset(particles)
    diameter = executor.broadcast_from_root(_resolve_diameter(particles, options, diameter))
    frame = _create_map_frame(dataset, options, needs_poses)
    rotation, frame = find_symmetry_rotation(
        options, dataset, frame, diameter, needs_poses, executor
    )
    if len(expansion) > 1:
        table = table.expand_symmetry(rotate_group(expansion, rotation))
        particles = particles.repeat_particles(len(expansion))
    cache = SpectrumCache(particles)
    return JobInput(
        table,
        replace(particles, cache=cache),
        cache,
        dataset.total_power,
        diameter,
        frame,
        rotation,
        options.seed,
        {"particles": dataset.table_digest, "images": dataset.content_digest},
        dataset.intensity_exponent,
    )


def _require_poses(table: ParticleTable, options: ImageOptions) -> None:
    if missing := [label for label in ANGLES if label not in table.columns]:
        raise InputError(
            f"{table.path}: the column {missing[0]} is missing, so the table has no 3D poses; "
            "give the result of a 3D classification or refinement"
        )
    _, tilts, _ = map(table.columns.parse_numbers, ANGLES)
    # Volumes may lie in the map's frame already, and `predict` may get a single image.
    if not (options.requires_volumes or np.any(tilts % 180) or len(table) == 1):
        raise InputError(
            f"{table.path}: rlnAngleTilt is 0 or 180 in every row, so these are 2D alignments; "
            "give the result of a 3D classification or refinement"
        )


def _log_dataset(particles: ParticleSource) -> None:
    log.info(
        f"{len(particles)} particles of {particles.box_size} px at {particles.pixel_size:g} Å/px."
    )
    if particles.max_shell < particles.get_sampling().max_shell:
        band_limit = particles.box_size_angstrom / particles.max_shell
        log.info(f"The images have no data beyond {band_limit:.1f} Å.")


def _create_map_frame(dataset: LoadedInput, options: ImageOptions, uses_poses: bool) -> MapFrame:
    particles, origin = dataset.particles, [0.0] * 3
    if particles.dimensions == 3 and not options.requires_volumes:
        origin = dataset.volume_origin.tolist()
    elif uses_poses:  # poses from an earlier run lie in the coordinates of that run's maps
        with suppress(InputError):
            origin = read_report(dataset.table.path.parent).get("map_origin", origin)
    dimensions = 3 if isinstance(options, SymmetryOptions) else particles.dimensions
    grid = ImageGrid(particles.box_size, particles.pixel_size)
    return MapFrame.from_inputs(grid, dimensions, getattr(options, "reference", ()), origin)


def _resolve_diameter(
    particles: ParticleSource, options: ImageOptions, diameter_angstrom: float | None
) -> float:
    """Return the diameter as a fraction of the box."""
    if diameter_angstrom is not None:
        return diameter_angstrom / particles.box_size_angstrom
    if particles.dimensions == 3 and not options.requires_volumes:
        return 1.0
    diameter = measure_diameter(particles)
    log.info(f"The estimated particle diameter is {diameter * particles.box_size_angstrom:.0f} Å.")
    return diameter
