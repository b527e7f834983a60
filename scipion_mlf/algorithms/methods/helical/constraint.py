"""Helical symmetry as a map constraint, with parameters (twist in degrees, rise in box edges)."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...em.config import EMConfig
from ...imaging import helix
from ...imaging.backprojection import FourierAccumulator
from ...imaging.fourier import VolumeGrid
from ...imaging.poses import Poses
from .symmetry_search import HelicalSymmetrySearch

_RADIUS_PER_WIDTH = 0.65  # includes the soft edge of the mask


@dataclass(frozen=True)
class HelicalConstraint:
    """The `MapConstraint` of a filament."""

    width: float  # as a fraction of the box edge
    search_range: float  # relative range of twist and rise; 0 keeps them fixed

    def constrain_maps(self, maps: Array, parameters: Array) -> Array:
        return self._get_cylinder(VolumeGrid.from_maps(maps)).impose_symmetry(maps, parameters)

    def count_copies(self, parameters: Array) -> float:
        return helix.count_averaged_subunits(parameters)

    def refine_parameters(
        self, executor: Executor, halves: FourierAccumulator, max_shell: int, parameters: Array
    ) -> Array:
        if not self.search_range:
            return parameters
        grid = VolumeGrid.from_maps(halves.numerator)
        # Whitening weights each shell by its precision.
        whitening = grid.expand_shells(
            np.sqrt(grid.average_shells(halves.weights.sum(axis=(0, 1))))
        )
        spectra = halves.solve_spectra() * (whitening * (grid.shell_indices <= max_shell))

        def refine_class(label: int) -> Array:
            half_maps = grid.compute_inverse_fft(spectra[:, label])
            return self._get_cylinder(grid).refine_symmetry(half_maps, parameters[label])

        return np.array(executor.map_distributed(refine_class, range(len(parameters))))

    def propose_split(
        self,
        particles: ParticleSource,
        config: EMConfig,
        executor: Executor,
        poses: Poses,
        particle_indices: Array,
        parameters: Array,
    ) -> tuple[Array, Array] | None:
        search = HelicalSymmetrySearch(self.width, self.search_range, parameters, config)
        power = search.measure_excess_power(particles, executor, poses, particle_indices)
        assert particles.filaments
        return search.find_second_symmetry(
            power, particles.filaments.filament_index[particle_indices]
        )

    def _get_cylinder(self, grid: VolumeGrid) -> helix.HelicalSymmetrizer:
        return helix.get_helical_symmetrizer(grid, _RADIUS_PER_WIDTH * self.width)
