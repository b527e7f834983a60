"""Denoising of the differences between classes and their consensus map.

A difference is a local regression on the consensus, plus a filtered remainder. The weight of each
term is calibrated on the two half sets, and then applied to each fold's training particles. Every
task handles one class, so no temporary array grows with the number of classes.
"""

from __future__ import annotations

from functools import partial
from itertools import product
from typing import Any, Callable, NamedTuple

import numpy as np

from ...backend.arrays import get_backend, to_host
from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.partition import CV_FOLD_COUNT, HALF_SET_FOLDS, TRAINING_FOLDS
from ...imaging.backprojection import FourierAccumulator, compute_regularization
from ...imaging.fourier import VolumeGrid
from ...imaging.fsc import compute_fsc, smooth_curves
from .. import config as thresholds
from ..config import EMConfig
from .local_regression import LocalDeformationModel
from .shared_basis import sum_classes

# Pools of folds: each fold's training set, then the two half sets.
_POOLS = np.vstack([TRAINING_FOLDS, HALF_SET_FOLDS])
_HALVES = CV_FOLD_COUNT, CV_FOLD_COUNT + 1


class _HalfSetFit(NamedTuple):
    rigid_motion: Array  # the spectrum to subtract from the class, or a zero
    spectra: list[Array]  # the regression's fit to each half set
    overlap: float  # of each fit with the other half set's data
    energy: float  # of the fits, under the other half set's weights


class _RemainderFilter(NamedTuple):
    rigid_motion: Array
    regularization: Array  # (z, y, x // 2 + 1)
    noise_power: float


def estimate_held_out_differences(
    config: EMConfig,
    executor: Executor,
    accumulators: FourierAccumulator,
    consensus_maps: Array,
    max_shell: int,
    subtracts_mean: bool = False,
    maps: Array | None = None,
) -> Array:
    """Return difference maps (folds, K, z, y, x), each fold's from the other folds' particles.

    The work is done on the executor's device, and the result is on the host.

    Parameters
    ----------
    accumulators
        (folds, K, ...), filled up to `max_shell`.
    consensus_maps
        (folds, z, y, x).
    subtracts_mean
        Whether to remove the unregularised map of all K classes first.
    maps
        If given, the differences are added to these in place, and they are returned.
    """
    executor = executor.device.limit_tasks(consensus_maps[0].size)
    accumulators = accumulators.to_device(executor.backend)
    consensus_maps = executor.backend.to_device(consensus_maps)
    estimator = _DifferenceEstimator(
        config, executor, accumulators, consensus_maps, max_shell, subtracts_mean
    )
    labels = range(accumulators.numerator.shape[1])
    fits = executor.map_to_list(estimator.fit_half_sets, labels)
    # The local fit shrinks its fields. The other half set gives the factor that undoes this, which
    # is 0 for a fit to noise.
    ratio = sum(fit.overlap for fit in fits) / max(sum(fit.energy for fit in fits), 1e-30)
    amplitude = np.float32(np.clip(ratio, 0, 2))
    filters = executor.map_to_list(
        lambda label: estimator.calibrate_filter(label, fits[label], amplitude), labels
    )
    shape = CV_FOLD_COUNT, len(labels), *consensus_maps.shape[1:]
    result = np.zeros(shape, np.float32) if maps is None else maps

    def estimate_folds(folds: list[int]) -> None:
        regressions = dict(zip(folds, executor.map_to_list(estimator.create_regression, folds)))

        def estimate_map(task: tuple[int, int]) -> Array:
            fold, label = task
            return estimator.estimate_difference(
                fold, label, regressions[fold], amplitude, filters[label]
            )

        tasks = list(product(folds, labels))
        for task, volume in zip(tasks, executor.map_distributed(estimate_map, tasks)):
            result[task] += volume

    # Large regressors are built for one fold at a time, to bound the memory.
    step = CV_FOLD_COUNT if result[0, 0].size <= 2**22 else 1
    for folds in np.arange(CV_FOLD_COUNT).reshape(-1, step).tolist():
        estimate_folds(folds)
    return result


class _DifferenceEstimator:
    """The tasks of `estimate_held_out_differences`, which describes the parameters."""

    def __init__(
        self,
        config: EMConfig,
        executor: Executor,
        accumulators: FourierAccumulator,
        consensus_maps: Array,
        max_shell: int,
        subtracts_mean: bool,
    ) -> None:
        self._grid = grid = VolumeGrid.from_maps(consensus_maps)
        self._accumulators = accumulators
        self._consensus_maps = consensus_maps
        self._max_shell = max_shell
        self._diameter = config.mask.diameter_box_fraction
        self._envelope = grid.compute_interpolation_envelope(1)
        self._window = (config.focus_mask or config.mask).render_mask(grid) / self._envelope
        shell_weights = grid.average_shells(accumulators.weights).sum(axis=(0, 1))
        shell_weights[max_shell + 1 :] = 0
        self._whitening = grid.expand_shells(np.sqrt(shell_weights / shell_weights.max()))
        mean_map = consensus_maps.mean(axis=0) * self._envelope
        sigma = thresholds.REGRESSION_WINDOW_SIGMA * self._diameter
        # If each class has its own poses, the images do not hold the classes in one frame.
        is_frame_shared = config.fixed_poses or config.focus_mask
        tasks: list[Callable[[], Any]] = [
            lambda: LocalDeformationModel(mean_map, self._whitening, sigma),
            lambda: None if is_frame_shared else _compute_rigid_modes(mean_map),
        ]
        if subtracts_mean:
            total = sum_classes(accumulators)
            tasks += [partial(_solve_pool, total, pool) for pool in _POOLS]
        self._regression, self._rigid_modes, *self._pool_means = executor.map_to_list(
            lambda task: task(), tasks
        )

    def create_regression(self, fold: int) -> LocalDeformationModel:
        return self._regression.with_volume(self._consensus_maps[fold] * self._envelope)

    def fit_half_sets(self, label: int) -> _HalfSetFit:
        halves = [self._pool_folds(pool, label) for pool in _HALVES]
        motion = self._grid.backend.xp.zeros(1, np.float32)
        if self._rigid_modes is not None:
            motion = _fit_rigid_motion(halves[0] + halves[1], self._rigid_modes)
            halves = [half.subtract_model(motion) for half in halves]
        fits = [
            self._grid.compute_fft(self._regression.fit_difference(half.solve_spectra()))
            for half in halves
        ]
        pairs = list(zip(fits[::-1], halves))
        overlap = sum(float(np.vdot(fit, half.numerator).real) for fit, half in pairs)
        energy = sum(float(np.vdot(fit, fit * half.weights).real) for fit, half in pairs)
        return _HalfSetFit(motion, fits, overlap, energy)

    def calibrate_filter(
        self, label: int, fit: _HalfSetFit, amplitude: np.float32
    ) -> _RemainderFilter:
        grid, window = self._grid, self._window
        halves = [
            self._pool_folds(pool, label).subtract_model(fit.rigid_motion + amplitude * spectrum)
            for pool, spectrum in zip(_HALVES, fit.spectra)
        ]
        fsc = compute_fsc(
            *(grid.compute_inverse_fft(half.solve_spectra()) * window for half in halves)
        )
        fsc = np.maximum(smooth_curves(fsc), thresholds.MIN_DIFFERENCE_FSC)
        fsc[self._max_shell + 1 :] = 0
        regularization = thresholds.DIFFERENCE_REGULARIZATION * compute_regularization(
            halves[0].weights + halves[1].weights, fsc
        )
        training_fraction = (CV_FOLD_COUNT - 1) / CV_FOLD_COUNT
        first, second = (
            half.numerator / (half.weights + regularization / (2 * training_fraction))
            for half in halves
        )
        # Half the difference of the half maps has the noise power of the full map.
        noise = grid.compute_inverse_fft((first - second) / 2)[window >= window.max() / 4]
        noise_power = thresholds.LOCAL_NOISE_FACTOR * float(np.mean(noise**2)) / training_fraction
        fit.spectra.clear()
        return _RemainderFilter(fit.rigid_motion, regularization, noise_power)

    def estimate_difference(
        self,
        fold: int,
        label: int,
        regression: LocalDeformationModel,
        amplitude: np.float32,
        remainder_filter: _RemainderFilter,
    ) -> Array:
        """Return the map (z, y, x), on the host, against which `fold` is scored."""
        grid = self._grid
        rigid_motion, regularization, noise_power = remainder_filter
        sums = self._pool_folds(fold, label).subtract_model(rigid_motion)
        fitted = amplitude * regression.fit_difference(sums.solve_spectra())
        sums = sums.subtract_model(grid.compute_fft(fitted))
        remainder = grid.compute_inverse_fft(sums.numerator / (sums.weights + regularization))
        local_power = grid.apply_gaussian_blur(
            remainder**2, thresholds.LOCAL_POWER_SIGMA * self._diameter
        )
        gain = 1 - noise_power / np.maximum(local_power, noise_power + 1e-30)
        gain = np.maximum(gain, thresholds.MIN_LOCAL_FILTER_GAIN)
        return to_host((fitted + gain * remainder) * self._window)

    def _pool_folds(self, pool: int, label: int) -> FourierAccumulator:
        sums = self._accumulators[:, label].sum_groups(_POOLS[pool, None])[0]
        return sums.subtract_model(self._pool_means[pool]) if self._pool_means else sums


def _solve_pool(sums: FourierAccumulator, pool: Array) -> Array:
    return sums.sum_groups(pool[None])[0, 0].solve_spectra()


def _compute_rigid_modes(volume: Array) -> Array:
    """Return the flattened spectra (6, V) of the linearised translations and rotations."""
    grid = VolumeGrid.from_maps(volume)
    translations = grid.compute_gradient_spectra(grid.compute_fft(volume))
    gradient = grid.compute_inverse_fft(translations)
    axes = grid.coordinates
    rotations = [axes[i - 1] * gradient[i - 2] - axes[i - 2] * gradient[i - 1] for i in range(3)]
    return np.concatenate([translations, grid.compute_fft(np.stack(rotations))]).reshape(6, -1)


def _fit_rigid_motion(sums: FourierAccumulator, modes: Array) -> Array:
    """Return the spectrum of the combination of `modes` that best fits one class's `sums`."""
    real_modes = modes.view(np.float32)
    normal_matrix = (modes * sums.weights.ravel()).view(np.float32) @ real_modes.T
    overlaps = real_modes @ sums.numerator.ravel().view(np.float32)
    coefficients = np.linalg.lstsq(to_host(normal_matrix), to_host(overlaps), 1e-5)[0]
    fit = get_backend(modes).to_device(coefficients) @ real_modes
    return fit.view(np.complex64).reshape(sums.numerator.shape)
