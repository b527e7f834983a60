"""MLF as published, its strict generalised-EM variant, and white-noise ML2D and ML3D."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from ...backend.kernels import Array, in_batches
from ...em.config import MIN_NOISE_FRACTION
from ...em.driver import NO_PROGRESS, Method, MStepResult, ProgressListener
from ...em.state import EMState, Model, ParticleEstimates, Priors
from ...imaging.fourier import VolumeGrid, get_max_shell
from ...imaging.noise_model import NoiseModel
from .e_step import FixedGridEStep, GridStatistics
from .grid import PoseGrid, Templates
from .groups import DefocusGroups
from .map_update import ViewReconstructor
from .wiener import (
    compute_signal_power,
    compute_ssnr,
    compute_wiener_filter,
    find_last_signal_shell,
)

MIN_ALIGNMENT_SHELL = 2
_CONVERGENCE_TOLERANCE = 5e-5  # power of one iteration's change, relative to the map's
_WIDE_SEARCH_ITERATION_COUNT = 3  # until then, shifts are too uncertain for a local search
_EXTRA_SHELL_COUNT = 5  # reconstructed beyond the alignment limit, so that the limit can grow
_MIN_SHIFT_SIGMA = 0.25  # grid steps


@dataclass(frozen=True)
class FixedGridEM(Method):
    """Plain EM with one fold, a fixed pose grid and F defocus groups.

    Attributes
    ----------
    transfer
        (F, shells) transfer function that is assumed for each group's images.
    uses_art
        Whether maps are reconstructed by wlsART rather than by direct inversion.
    """

    groups: DefocusGroups
    grid: PoseGrid
    transfer: Array
    uses_art: bool
    is_exhaustive: ClassVar = False

    def adapt_initial_model(self, model: Model, signal_power: Array) -> Model:
        """Return `model` as this method needs it, given the `signal_power` of its maps."""
        return model

    def run_e_step(
        self, state: EMState, particle_indices: Array, iteration: int, progress: ProgressListener
    ) -> tuple[ParticleEstimates, GridStatistics]:
        filters = self._compute_filters(state.model)
        return self._create_e_step(state.model, iteration).evaluate_particles(
            self.executor, filters, state.estimates, particle_indices, progress
        )

    def run_m_step(
        self, state: EMState, statistics: GridStatistics, particle_indices: Array, iteration: int
    ) -> MStepResult:
        view_counts = statistics.counts.sum(axis=(2, 3))
        class_sizes = view_counts.sum(axis=1)
        shift_sigma = np.sqrt(statistics.squared_shift_sum / (2 * len(particle_indices)))
        priors = Priors(
            state.model.priors.class_group,
            class_sizes / class_sizes.sum(),
            view_counts / np.maximum(view_counts.mean(axis=1, keepdims=True), 1e-300),
            float(max(shift_sigma, _MIN_SHIFT_SIGMA * self.grid.shift_step)),
        )
        model = replace(self._update_model(state.model, statistics, iteration), priors=priors)
        return MStepResult(model, state.estimates.poses.origins)

    def update_schedule(self, previous_model: Model, state: EMState) -> EMState:
        maps = state.model.maps[0]
        previous_maps = VolumeGrid.from_maps(maps).resample_maps(previous_model.maps[0])
        is_populated = state.model.priors.class_fractions * state.subset_size >= 1
        change, power = (
            np.sum(values[is_populated] ** 2, axis=(1, 2, 3))
            for values in (maps - previous_maps, previous_maps)
        )
        return replace(state, converged=bool(np.all(change <= _CONVERGENCE_TOLERANCE * power)))

    def run_final_pass(self, state: EMState, progress: ProgressListener = NO_PROGRESS) -> EMState:
        no_filters = np.empty((0, *self.transfer.shape))
        estimates, _ = self._create_e_step(state.model, len(state.history) + 1).evaluate_particles(
            self.executor, no_filters, state.estimates, np.arange(len(self.particles)), progress
        )
        return replace(state, estimates=estimates)

    def reconstruct_maps(self, model: Model, statistics: GridStatistics) -> Array:
        """Fit maps (K, z, y, x) to the sums under the first filter, starting from `model`'s."""
        reconstructor = self._create_reconstructor(model)
        weights = statistics.counts.sum(axis=2) @ self._compute_weights(model)
        weights = weights[..., reconstructor.sampling.shell_indices]
        solve = reconstructor.solve_by_art if self.uses_art else reconstructor.solve_directly
        return solve(model.maps[0], statistics.image_sums[0], weights) * reconstructor.mask

    def _get_reconstruction_max_shell(self, model: Model) -> int:
        return model.alignment_max_shell

    def _compute_weights(self, model: Model) -> Array:
        """Return (F, shells): the weight in a map of one image of each group."""
        weights = self.transfer**2 / model.noise.additive_power
        weights[:, 0] = 0  # the likelihood excludes the DC term
        return weights

    def _compute_filters(self, model: Model) -> Array:
        return (self._compute_weights(model) / np.maximum(self.transfer, 1e-20))[None]

    def _update_model(self, model: Model, statistics: GridStatistics, iteration: int) -> Model:
        """Update everything but the priors."""
        maps = self.reconstruct_maps(model, statistics)
        return replace(model, maps=maps[None], noise=self._update_noise(model, statistics))

    def _update_noise(self, model: Model, statistics: GridStatistics) -> NoiseModel:
        power = model.noise.additive_power.copy()
        shell_count = statistics.residual_power.shape[1]
        power[:, :shell_count] = statistics.residual_power / self.groups.sizes[:, None]
        return replace(
            model.noise, additive_power=np.maximum(power, MIN_NOISE_FRACTION * self.groups.power)
        )

    def _create_e_step(self, model: Model, iteration: int) -> FixedGridEStep:
        return FixedGridEStep(
            self.particles,
            self.config,
            self.groups,
            self.transfer,
            self.grid,
            model,
            self._get_reconstruction_max_shell(model),
            self.is_exhaustive,
            wide_shift_search=iteration <= _WIDE_SEARCH_ITERATION_COUNT,
        )

    def _create_reconstructor(self, model: Model) -> ViewReconstructor:
        sampling = self.particles.get_sampling(self._get_reconstruction_max_shell(model))
        return ViewReconstructor(self.config, self.executor, self.grid, sampling)


@dataclass(frozen=True)
class WhiteNoiseEM(FixedGridEM):
    """One noise variance for all groups and shells. Its `transfer` should be 1."""

    def adapt_initial_model(self, model: Model, signal_power: Array) -> Model:
        return replace(model, noise=self._average_noise(model.noise))

    def _update_noise(self, model: Model, statistics: GridStatistics) -> NoiseModel:
        return self._average_noise(super()._update_noise(model, statistics))

    def _average_noise(self, noise: NoiseModel) -> NoiseModel:
        sampling = self.particles.get_sampling(self.config.max_allowed_shell)
        shell_sizes = np.diff(sampling.shell_starts)[1:]
        by_group = np.average(
            noise.additive_power[:, 1 : len(shell_sizes) + 1], axis=1, weights=shell_sizes
        )
        variance = np.average(by_group, weights=self.groups.sizes)
        return replace(noise, additive_power=np.full_like(noise.additive_power, variance))


@dataclass(frozen=True)
class WienerFilterEM(FixedGridEM):
    """MLF: references are Wiener-filtered averages (eqs. 5 and 6), used wherever SSNR > 0."""

    ssnr_damping: float = 1.0

    def adapt_initial_model(self, model: Model, signal_power: Array) -> Model:
        # Averages of unaligned images are mostly noise, so an SSNR below 2 may be chance.
        return self._update_alignment_limit(replace(model, signal_power=signal_power), min_ssnr=2)

    def _get_reconstruction_max_shell(self, model: Model) -> int:
        return min(
            model.alignment_max_shell + _EXTRA_SHELL_COUNT, get_max_shell(self.particles.box_size)
        )

    def _compute_weights(self, model: Model) -> Array:
        return np.ones(self.transfer.shape)

    def _compute_filters(self, model: Model) -> Array:
        """Return the Wiener filter, and the identity, whose plain averages give the next SSNR."""
        gain = compute_wiener_filter(self._compute_ssnr(model), self.transfer, self.groups.sizes)
        gain[:, model.alignment_max_shell + 1 :] = 0
        return np.array([gain, np.ones_like(gain)])

    def _update_model(self, model: Model, statistics: GridStatistics, iteration: int) -> Model:
        pose_space = self.config.pose_space
        reconstructor = self._create_reconstructor(model)
        sampling = reconstructor.sampling
        view_counts = statistics.counts.sum(axis=(2, 3))
        class_sizes = view_counts.sum(axis=1)
        weights = np.broadcast_to(view_counts[..., None], statistics.image_sums[1].shape)
        blank_maps = np.zeros((model.class_count, *reconstructor.volume_grid.shape), np.float32)
        unfiltered_maps = reconstructor.solve_directly(
            blank_maps, statistics.image_sums[1], weights
        )
        view_power = sampling.average_shells(
            np.abs(self.grid.project_maps(unfiltered_maps, sampling)) ** 2
        )
        power = np.sum(view_counts[..., None] * view_power, axis=1)
        power = power / np.maximum(class_sizes, 1e-300)[:, None]
        signal_power = np.zeros(self.transfer.shape[1])
        signal_power[: power.shape[1]] = compute_signal_power(
            power, class_sizes, pose_space.dimensions, len(pose_space.symmetry)
        )
        signal_power[sampling.max_shell] = 0  # the last shell is half filled, and so noisier
        model = super()._update_model(model, statistics, iteration)
        return self._update_alignment_limit(replace(model, signal_power=signal_power))

    def _compute_ssnr(self, model: Model) -> Array:
        assert model.signal_power is not None
        return compute_ssnr(
            model.signal_power,
            self.transfer,
            model.noise.additive_power,
            self.groups.sizes,
            self.ssnr_damping,
        )

    def _update_alignment_limit(self, model: Model, min_ssnr: float = 0) -> Model:
        max_shell = find_last_signal_shell(self._compute_ssnr(model) - min_ssnr)
        max_shell = int(np.clip(max_shell, MIN_ALIGNMENT_SHELL, self.config.max_allowed_shell))
        return replace(model, alignment_max_shell=max_shell)


@dataclass(frozen=True)
class GeneralizedEM(FixedGridEM):
    """The strict algorithm, in which no step lowers the likelihood of the pre-filtered images.

    Noise is estimated per group and shell, so filtering the images by W is equivalent to a
    `transfer` of 1 / W. The filter ends at `config.max_allowed_shell`.
    """

    is_exhaustive: ClassVar = True

    def update_schedule(self, previous_model: Model, state: EMState) -> EMState:
        if _is_noise_iteration(len(state.history)):  # unchanged maps do not indicate convergence
            return state
        return super().update_schedule(previous_model, state)

    def _update_model(self, model: Model, statistics: GridStatistics, iteration: int) -> Model:
        # Each of the two updates is guaranteed to gain only while the other's parameters are fixed.
        if _is_noise_iteration(iteration):
            return replace(model, noise=self._update_noise(model, statistics))
        maps = self._create_reconstructor(model).volume_grid.resample_maps(model.maps[0])
        direction = self.reconstruct_maps(model, statistics) - maps
        step_sizes = self._compute_step_sizes(model, statistics, maps, direction)
        return replace(model, maps=(maps + step_sizes * direction)[None])

    def _compute_step_sizes(
        self, model: Model, statistics: GridStatistics, maps: Array, direction: Array
    ) -> Array:
        """Run an exact line search for each map, because reconstruction is only approximate."""
        sampling = self._create_reconstructor(model).sampling
        references = [self.grid.project_maps(values, sampling) for values in (maps, direction)]
        overlap = (statistics.image_sums[0] * references[1].conj()).real @ sampling.multiplicity
        templates = [Templates(values, self.grid, sampling.max_shell) for values in references]
        counts = statistics.counts.reshape(len(templates[0]), -1)
        terms = []
        for indices in in_batches(np.arange(len(counts)), 1024):
            weights = (counts[indices] @ self._compute_weights(model))[:, sampling.shell_indices]
            current, step = (template.extract_slices(indices) for template in templates)
            terms.append(
                [np.sum(weights * (x * step.conj()).real, axis=1) for x in (current, step)]
            )
        cross_term, energy = np.hstack(terms).reshape(2, len(maps), -1).sum(axis=2)
        step_sizes = (overlap.sum(axis=1) - cross_term) / np.maximum(energy, 1e-300)
        return np.clip(step_sizes, 0, 2).astype(np.float32)[:, None, None, None]


def compute_prefilter_transfer(ctf: Array, snr: float | None) -> Array:
    """Return 1 / W for the inverse filter or, given an `snr`, for a fixed Wiener filter."""
    ctf = np.maximum(ctf, 1e-3)
    return ctf if snr is None else ctf + 1 / (snr * ctf)


def _is_noise_iteration(iteration: int) -> bool:
    """Return whether `iteration` is 2, 4, 8 and so on."""
    return iteration > 1 and iteration & (iteration - 1) == 0
