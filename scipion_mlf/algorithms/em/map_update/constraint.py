"""The interface through which a method imposes a parametric symmetry on the maps."""

from __future__ import annotations

from typing import Protocol

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...imaging.backprojection import FourierAccumulator
from ...imaging.poses import Poses
from ..config import EMConfig


class MapConstraint(Protocol):
    """A symmetry with n parameters per class, which `Priors.constraint_parameters` holds."""

    def constrain_maps(self, maps: Array, parameters: Array) -> Array:
        """Return one class's `maps` (..., z, y, x), symmetrised with its `parameters` (n,)."""

    def count_copies(self, parameters: Array) -> float:
        """Return the number of copies that symmetrisation with `parameters` (K, n) averages."""

    def refine_parameters(
        self, executor: Executor, halves: FourierAccumulator, max_shell: int, parameters: Array
    ) -> Array:
        """Return `parameters` (K, n), refitted to the half-set accumulators (2, K, ...)."""

    def propose_split(
        self,
        particles: ParticleSource,
        config: EMConfig,
        executor: Executor,
        poses: Poses,
        particle_indices: Array,
        parameters: Array,
    ) -> tuple[Array, Array] | None:
        """Find members of a class that have other `parameters` (n,), if there are any.

        Returns those parameters, and the members' positions in `particle_indices`.
        """
