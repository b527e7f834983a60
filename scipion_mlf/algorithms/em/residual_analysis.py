"""Held-out residuals at fixed class and pose, with nuisance variation projected out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable, Iterator, Sequence

import numpy as np

from ..backend.executor import Executor, Result, Totals
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..imaging.ctf import Ctf
from ..imaging.fourier import FourierSampling
from ..imaging.projection import Projector
from .batch import Batch
from .batching import partition_by_fold
from .config import DEFOCUS_DIFFERENCE_STEP, EMConfig, RandomStreamId
from .e_step import create_projector, get_reconstruction_max_shell
from .nuisances import NuisanceBasis, linearize_predictions
from .pose_space import PoseSpace
from .state import EMState, Model, ParticleEstimates


@dataclass(frozen=True)
class WhitenedResidualBatch:
    """A batch at its MAP classes and poses, whitened so that the noise has unit power."""

    batch: Batch
    estimates: ParticleEstimates
    projector: Projector
    transfer: Array  # (B, P): scale · CTF / σ
    predicted: Array  # (B, P)
    residual: Array  # (B, P): the centred image less the prediction
    nuisances: NuisanceBasis

    @classmethod
    def from_batch(
        cls,
        particles: ParticleSource,
        pose_space: PoseSpace,
        batch: Batch,
        scale: Array,
        projector: Projector,
        estimates: ParticleEstimates,
    ) -> WhitenedResidualBatch:
        """Compute the residuals. `scale` and `estimates` have one row per particle of `batch`."""
        sampling = batch.sampling
        whitening = ((sampling.shell_indices > 0) & (batch.ctf != 0)) / np.sqrt(
            batch.noise_variance
        )
        scaled_whitening = whitening * scale[:, None].astype(np.float32)
        transfer = scaled_whitening * batch.ctf
        defocused = batch.ctf
        if isinstance(particles.ctf, Ctf):
            ctf = particles.ctf[batch.particle_indices]
            step = np.eye(5, dtype=np.float32)[0] * DEFOCUS_DIFFERENCE_STEP
            defocused = replace(ctf, phase_terms=ctf.phase_terms + step).evaluate_transfer(
                np.arange(len(batch)), sampling, particles.pixel_size
            )
        predicted, nuisances = linearize_predictions(
            projector,
            sampling,
            estimates.labels,
            estimates.poses.rotations,
            transfer,
            scaled_whitening * (defocused - batch.ctf),
            pose_space.free_parameter_mask[:3],
        )
        residual = (
            batch.spectra * sampling.compute_shift_phases(-estimates.poses.origins) * whitening
            - predicted
        )
        return cls(batch, estimates, projector, transfer, predicted, residual, nuisances)

    def stack_with_control(self, config: EMConfig) -> Array:
        """Return (B, 2, P): each residual and a phase-randomised copy, without nuisances."""
        rng = config.create_rng(int(self.batch.particle_indices[0]), RandomStreamId.CONTROL)
        phases = np.float32(2 * np.pi) * rng.random(self.residual.shape, np.float32)
        control = self.residual * (np.cos(phases) + 1j * np.sin(phases))
        return self.remove_nuisances(np.stack([self.residual, control], axis=1))

    def remove_nuisances(self, values: Array) -> Array:
        """Return `values` (B, M, P) less their ridge regression on the nuisance basis."""
        return self.nuisances.remove_from(values)


def get_residual_sampling(particles: ParticleSource, model: Model) -> FourierSampling:
    """Return the Fourier coefficients on which the residuals of `model` are computed."""
    max_shell = get_reconstruction_max_shell(model.alignment_max_shell, particles.box_size)
    return particles.get_sampling(max_shell)


def map_reduce_residuals(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    function: Callable[[WhitenedResidualBatch], Result],
    reduce: Callable[[Iterator[tuple[Array, Result]]], Totals],
) -> Totals:
    """Apply `function` to the held-out residuals of each batch, and reduce the results.

    `reduce` receives pairs of a batch's positions in the sorted `particle_indices` and its result,
    and returns totals as in `Executor.map_reduce`.
    """
    model = state.model
    sampling = get_residual_sampling(particles, model)

    def create_mapper(fold: int) -> Callable[[Array], tuple[Array, Result]]:
        projector = create_projector(config, executor, model.maps[fold], sampling.max_shell)

        def map_batch(indices: Array) -> tuple[Array, Result]:
            batch = Batch.from_particles(particles, config.total_power, model, indices, sampling)
            scale, estimates = model.scale[indices], state.estimates[indices]
            residuals = WhitenedResidualBatch.from_batch(
                particles, config.pose_space, batch, scale, projector, estimates
            )
            return np.searchsorted(particle_indices, indices), function(residuals)

        return map_batch

    batches = partition_by_fold(particles, state.estimates, particle_indices, particles.batch_size)
    return executor.map_reduce(create_mapper, batches, reduce)


def scatter_results(
    *outputs: Array,
) -> Callable[[Iterator[tuple[Array, Sequence[Array]]]], tuple[Array, ...]]:
    """Return a reducer that writes each batch's arrays to its rows of the zero-filled `outputs`."""

    def fill_outputs(results: Iterator[tuple[Array, Sequence[Array]]]) -> tuple[Array, ...]:
        for positions, arrays in results:
            for output, values in zip(outputs, arrays):
                output[positions] = values
        return outputs

    return fill_outputs
