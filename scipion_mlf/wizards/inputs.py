"""The input sets of an open form, converted to the data that the jobs use."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.fourier import VolumeGrid, center_origin
from ..errors import InputError
from ..io.images import read_map
from ..io.references import MapFrame
from ..jobs import variance
from ..jobs.context import open_job
from ..jobs.job_input import JobInput
from ..options import ImageOptions, VarianceOptions
from ..protocols.particles import ParticlesProtocol
from ..sets.inputs import write_image, write_particles

_MAX_SAMPLE_SIZE = 2500
_MAX_GRID_SIZE = 96


class WizardInputs:
    """A form's references and a sample of its particles, small enough to load in seconds."""

    def __init__(self, protocol: ParticlesProtocol, temporary_directory: Path) -> None:
        self.protocol = protocol
        self.particle_set = protocol.inputParticles.get()
        if self.particle_set is None:
            raise InputError("Select input particles that already exist.")
        self._directory = temporary_directory
        self._star_path = temporary_directory / "particles.star"
        self._ignore_ctf = protocol.ignoreCtf.get()
        ids = sorted(self.particle_set.getIdSet())
        sample_ids = ", ".join(map(str, ids[:: -(-len(ids) // _MAX_SAMPLE_SIZE)]))
        write_particles(self.particle_set, self._star_path, f"id IN ({sample_ids})")

    @cached_property
    def data(self) -> JobInput:
        """The loaded sample, with the estimated particle diameter."""
        options = ImageOptions(ignore_ctf=self._ignore_ctf)
        with open_job(self._star_path, options, self._star_path.parent, None) as (data, _, _):
            return data

    @property
    def box_size_angstrom(self) -> float:
        return self.data.particles.box_size_angstrom

    @property
    def diameter(self) -> float:
        """The form's particle diameter in Å, or the estimate if the form has none."""
        return float(self.protocol.diameter.get() or self.data.diameter_angstrom)

    def read_references(self, dimensions: int) -> Array:
        """Return the centred references (R, z, y, x) in the particles' box; R may be 0."""
        images = {}
        for option in self.protocol.getFormOptions():
            if option.name == "reference":
                images = self.protocol.getOptionImages(option, self._directory)
        for path, (image, pixel_size) in images.items():
            write_image(image, pixel_size, path)
        grid = VolumeGrid(min(self.data.particles.box_size, _MAX_GRID_SIZE), dimensions)
        frame = MapFrame.from_inputs(self.data.frame.grid, dimensions, list(images), (0, 0, 0))
        references = frame.read_references(list(images), grid)
        return center_origin(references) if images else references

    def compute_consensus(self, symmetry: str = "C1") -> tuple[Array, Array | None, list[Any]]:
        """Reconstruct the sample and its variance, or read the reference if it has no poses.

        Returns
        -------
        volume : (N, N, N)
            The centred map.
        significance : (N, N, N) or None
            The significance of the variance, scaled so that the threshold is 1. None without poses.
        peaks
            The `peaks` of the variance job's report, highest first.
        """
        if not self.particle_set.hasAlignmentProj():
            if not len(references := self.read_references(3)):
                raise InputError("Select a reference, or particles with a projection alignment.")
            return np.array(references[0]), None, []
        options = VarianceOptions(
            symmetry=symmetry, diameter=self.diameter, ignore_ctf=self._ignore_ctf
        )
        output_directory = self._directory / "variance"
        report = variance.run(self._star_path, options, output_directory)
        volume, significance = (
            read_map(output_directory / name)[0] for name in ("map.mrc", "significance.mrc")
        )
        return volume, significance / report["level"], report["peaks"]
