"""The sources of a `ParticleWindow`: the members of a run's class, and a Scipion set."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Iterator, Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.data.particles import ParticleSource
from ..algorithms.imaging.poses import Poses
from ..io.dataset import open_images
from ..io.particles import ParticleTable
from ..io.stacks import ImageStacks
from ..report.members import rank_members, render_members
from ..sets.inputs import write_particles
from .galleries import ParticlePages


class RunMembers:
    """The particles of a finished run. `rotates` aligns them to their 2D class."""

    def __init__(self, output_directory: Path, rotates: bool) -> None:
        self._table = ParticleTable(output_directory / "particles.star")
        self._posteriors = np.load(output_directory / "posteriors.npy")
        self._rotates = rotates

    def create_pages(self, class_number: int) -> ParticlePages:
        """Return a class's particles, the most probable first."""
        ranked = rank_members(self._posteriors)[class_number - 1]

        def read_page(page: slice) -> tuple[Array, list[str]]:
            indices = ranked[page]
            images = _render_table(self._table.select_rows(indices), self._rotates)
            probabilities = self._posteriors[indices, class_number - 1]
            return images, [f"{row}: {p:.2f}" for row, p in zip(indices + 1, probabilities)]

        return ParticlePages(len(ranked), read_page)


def create_set_pages(particle_set: Any) -> ParticlePages:
    """Return the enabled particles of a Scipion set, captioned with their IDs."""
    ids = list_enabled_ids(particle_set)

    def read_page(page: slice) -> tuple[Array, list[str]]:
        with open_set_table(particle_set, ids[page]) as table:
            return _render_table(table, rotates=False), list(map(str, ids[page]))

    return ParticlePages(len(ids), read_page)


def list_enabled_ids(particle_set: Any) -> list[int]:
    return sorted(particle_set.getUniqueValues("id", "enabled = 1"))


@contextmanager
def open_set_table(particle_set: Any, ids: Sequence[int]) -> Iterator[ParticleTable]:
    """Yield the table of some particles of a Scipion set, which may refer to temporary images."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "particles.star")
        write_particles(particle_set, path, f"id IN ({', '.join(map(str, ids))})")
        yield ParticleTable(path)


def _render_table(table: ParticleTable, rotates: bool) -> Array:
    particles: ParticleSource = open_images(table, ImageStacks(table.columns, True))
    pixel_size, dimensions = particles.pixel_size, particles.dimensions
    if dimensions == 2:
        particles = replace(particles, ctf=table.read_ctf())
    poses = Poses(np.empty((0, 3, 3)), table.read_origins(pixel_size, dimensions))
    if rotates and dimensions == 2 and table.has_poses:
        poses = table.read_poses(pixel_size)
    return render_members(particles, poses, np.arange(len(table)), len(poses.rotations) > 0)
