"""The consensus model at fixed poses: one map, the noise, the scales and the outliers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable, Iterator

import numpy as np

from ...backend.executor import Executor, Result, Totals
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...em.config import EMConfig
from ...em.cross_validation import CrossValidatedEM, create_initial_state
from ...em.driver import run_em, select_subset
from ...em.initialization import initialize_from_fixed_poses
from ...em.residual_analysis import (
    WhitenedResidualBatch,
    get_residual_sampling,
    map_reduce_residuals,
)
from ...em.schedule import get_initial_subset_size
from ...em.state import EMState
from ...imaging.fourier import FourierSampling, VolumeGrid, center_origin
from ...imaging.poses import Poses

_MIN_ITERATIONS = 4


@dataclass(frozen=True)
class Consensus:
    """A fitted one-class model, with the inputs that computing its residuals requires."""

    particles: ParticleSource
    config: EMConfig
    executor: Executor
    state: EMState

    @classmethod
    def from_particles(
        cls,
        particles: ParticleSource,
        config: EMConfig,
        executor: Executor,
        until_converged: bool = False,
    ) -> Consensus:
        """Run a few EM iterations, or optionally until the resolution stops improving."""
        assert config.fixed_poses
        inputs = particles, config, executor
        method = CrossValidatedEM(*inputs)
        subset = select_subset(
            config, len(particles), get_initial_subset_size(config, len(particles))
        )
        initial = create_initial_state(
            particles, config, initialize_from_fixed_poses(*inputs, subset)
        )

        def should_stop(state: EMState) -> bool:
            return len(state.history) >= _MIN_ITERATIONS and not (
                until_converged
                and state.model.alignment_max_shell > state.history[-1].alignment_max_shell
            )

        state = run_em(method, lambda: initial, should_stop=should_stop)
        return cls(*inputs, method.run_final_pass(state))

    @property
    def inlier_indices(self) -> Array:
        """The indices of the inliers, or of all particles if there are fewer than 4 inliers."""
        is_inlier = self.state.estimates.inlier_probability > 0.5
        return np.flatnonzero(is_inlier | (is_inlier.sum() < 4))

    @property
    def sampling(self) -> FourierSampling:
        """The Fourier coefficients of the residuals."""
        return get_residual_sampling(self.particles, self.state.model)

    def with_poses(self, poses: Poses) -> Consensus:
        estimates = replace(self.state.estimates, poses=poses)
        config = replace(self.config, fixed_poses=poses)
        return replace(self, config=config, state=replace(self.state, estimates=estimates))

    def get_mean_map(self, grid: VolumeGrid) -> Array:
        """Return the mean of the folds' consensus maps on `grid`."""
        return grid.resample_maps(self.state.model.maps[:, 0].mean(axis=0))

    def resample_for_output(self, volume: Array) -> Array:
        """Return `volume` centred and resampled to the particles' box size."""
        return center_origin(VolumeGrid(self.particles.box_size, 3).resample_maps(volume))

    def map_reduce(
        self,
        particle_indices: Array,
        function: Callable[[WhitenedResidualBatch], Result],
        reduce: Callable[[Iterator[tuple[Array, Result]]], Totals],
    ) -> Totals:
        """Call `map_reduce_residuals` on this model."""
        inputs = self.particles, self.config, self.executor
        return map_reduce_residuals(*inputs, self.state, particle_indices, function, reduce)
