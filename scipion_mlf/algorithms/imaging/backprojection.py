"""Back-projection in Fourier space, and the weighted least-squares map that it determines."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from ..backend.arrays import HOST, Backend, get_backend, to_host
from ..backend.executor import Executor
from ..backend.kernels import CHUNK_SIZE, Array
from .fourier import FourierSampling, VolumeGrid, add_conjugates
from .interpolation import insert_slices

# Points whose shells differ by this much are over 2 √3 voxels apart, and so share no neighbour.
_DISJOINT_SHELL_GAP = 5
_MIN_INDEPENDENT_MAP_COUNT = 16  # with fewer maps, threads divide the shells instead of the maps


@dataclass(frozen=True)
class FourierAccumulator:
    """The numerator and denominator of least-squares maps. Indexing applies to both arrays.

    The sums run over image coefficients X with posterior weights w and noise variances σ².

    Attributes
    ----------
    numerator : (..., z, y, x // 2 + 1) complex
        Σ w · CTF · X / σ².
    weights : (..., z, y, x // 2 + 1)
        Σ w · CTF² / σ².
    """

    numerator: Array
    weights: Array

    def __getitem__(self, index: Any) -> FourierAccumulator:
        to_device = get_backend(self.weights).to_device
        parts = index if isinstance(index, tuple) else (index,)
        index = tuple(to_device(part) if isinstance(part, np.ndarray) else part for part in parts)
        return FourierAccumulator(self.numerator[index], self.weights[index])

    def __add__(self, other: FourierAccumulator) -> FourierAccumulator:
        return FourierAccumulator(self.numerator + other.numerator, self.weights + other.weights)

    def to_device(self, backend: Backend) -> FourierAccumulator:
        return FourierAccumulator(
            backend.to_device(self.numerator), backend.to_device(self.weights)
        )

    def to_host(self) -> FourierAccumulator:
        return FourierAccumulator(to_host(self.numerator), to_host(self.weights))

    def sum_groups(self, group_indicator: Array, axis: int = 0) -> FourierAccumulator:
        """Sum the M entries of `axis` within each row of the boolean `group_indicator` (K, M).

        The result may share memory with these sums.
        """

        def sum_members(values: Array) -> Array:
            entries = np.moveaxis(values, axis, 0)
            sums = [
                reduce(np.add, (entries[i] for i in np.flatnonzero(row).tolist()))
                for row in group_indicator
            ]
            return np.stack(sums, axis) if len(sums) > 1 else np.expand_dims(sums[0], axis)

        return FourierAccumulator(sum_members(self.numerator), sum_members(self.weights))

    def subtract_model(self, spectra: Array) -> FourierAccumulator:
        """Return the sums of the residuals after subtracting the maps `spectra` from the images."""
        return FourierAccumulator(self.numerator - self.weights * spectra, self.weights)

    def solve_spectra(self, fsc: Array | None = None) -> Array:
        """Return the maps' spectra: numerator / (weights + `compute_regularization`).

        With the half-set `fsc` (..., shells) of these sums, this is a Wiener filter. Without it,
        only coefficients with almost no weight are attenuated.
        """
        return self.numerator / (self.weights + compute_regularization(self.weights, fsc))


class Backprojector:
    """Accumulates image coefficients into the spectra of several maps.

    Threads insert disjoint maps or bands of shells, each in the order of submission, so the sums
    are bit-identical for any number of threads. Adjacent bands go to different copies of the sums.

    Parameters
    ----------
    map_count : int
        Number of maps.
    grid : VolumeGrid
        Grid of the padded maps. The sums are on its backend.
    sampling : FourierSampling
        Frequencies of the images' coefficients.
    symmetry_operators : (G, 3, 3)
        Each image is inserted once for each operator.
    executor : Executor
        Thread pool.
    padding : float
        Oversampling factor of `grid`, in Fourier voxels per shell.
    dtype : type
        Real type of the sums.
    """

    def __init__(
        self,
        map_count: int,
        grid: VolumeGrid,
        sampling: FourierSampling,
        symmetry_operators: Array,
        executor: Executor,
        padding: float = 1,
        dtype: type = np.float32,
    ) -> None:
        self._grid = grid
        self._points = sampling.to_backend(grid.backend).points
        self._executor = executor
        self._scaled_operators = symmetry_operators * np.float32(padding)
        self._bands = np.array([[0, sampling.coefficient_count, 0]])
        self._queues = [Executor().create_serial_queue()]  # a device has its own queue
        self._divides_maps = map_count >= _MIN_INDEPENDENT_MAP_COUNT
        if grid.backend == HOST:
            self._bands = _divide_into_bands(sampling, 1 if self._divides_maps else 2)
            task_count = min(executor.thread_count, 16 if self._divides_maps else len(self._bands))
            self._queues = [executor.create_serial_queue() for _ in range(task_count)]
        # The last axis holds the numerator's real and imaginary parts, the weight, and padding.
        shape = self._bands[:, 2].max() + 1, map_count, *grid.spectrum_shape, 4
        self._sums: Array = grid.backend.xp.zeros(shape, dtype)

    def add_slices(
        self, volume_indices: Array, rotations: Array, values: Array, weights: Array
    ) -> None:
        """Start inserting a batch of central slices. The caller must not modify them afterwards.

        Parameters
        ----------
        volume_indices : (N,) int
            Map that receives each slice.
        rotations : (N, 3, 3)
            Orientation of each slice.
        values, weights : (N, P)
            Terms of `FourierAccumulator.numerator` and `.weights`, for re-centered images.
        """
        sums = self._sums.reshape(*self._sums.shape[:2], -1), self._grid.spectrum_shape
        slices = self._scaled_operators @ rotations[:, None], self._points, values, weights
        count = len(self._queues)
        for index, queue in enumerate(self._queues):
            indices, bands = volume_indices, self._bands
            if self._divides_maps:
                indices = np.where(indices % count == index, indices, -1)
            else:
                bands = bands[index::count].copy()
            queue.submit_task(partial(insert_slices, *sums, indices, *slices, bands))

    def collect_sums(self) -> FourierAccumulator:
        """Wait for pending insertions, and return the sums (map_count, z, y, x // 2 + 1)."""
        for queue in self._queues:
            queue.wait_until_length(0)
        xp, dtype = self._grid.backend.xp, self._sums.dtype
        numerator = xp.zeros(self._sums.shape[1:-1], np.result_type(dtype, np.complex64))
        weights = xp.zeros(numerator.shape, dtype)

        def collect_rows(rows: slice) -> None:
            for copy in self._sums.reshape(len(self._sums), -1, 4):
                numerator.reshape(-1)[rows] += copy.view(numerator.dtype)[rows, 0]
                weights.reshape(-1)[rows] += copy[rows, 2]

        step = self._grid.backend.block_size // 4
        blocks = (np.s_[start : start + step] for start in range(0, weights.size, step))
        self._executor.map_to_list(collect_rows, blocks)
        add_conjugates(numerator)
        add_conjugates(weights)
        return FourierAccumulator(numerator, weights)


def _divide_into_bands(sampling: FourierSampling, copy_count: int) -> Array:
    """Return the rows (start, stop, copy) of bands, of which only adjacent ones share voxels."""
    shells, stop = sampling.host.shell_indices, sampling.coefficient_count
    starts = [0]
    for start in range(CHUNK_SIZE, stop, CHUNK_SIZE):
        if shells[start] - shells[max(starts[-1] - 1, 0)] >= _DISJOINT_SHELL_GAP:
            starts.append(start)
    return np.column_stack([starts, [*starts[1:], stop], np.arange(len(starts)) % copy_count])


def compute_regularization(weights: Array, fsc: Array | None = None) -> Array:
    """Return the inverse prior variance of each coefficient of `weights` (..., z, y, x // 2 + 1).

    It is the shell's mean weight divided by the SSNR of the full set, 2 FSC / (1 - FSC), where
    `fsc` is (..., shells). The SSNR is limited to 1000, which is also its value without `fsc`.
    """
    grid = VolumeGrid.from_maps(weights)
    inverse_ssnr = 0 if fsc is None else (1 - fsc) / (2 * np.maximum(fsc, 1e-4))
    return grid.expand_shells(grid.average_shells(weights) * np.maximum(inverse_ssnr, 1e-3) + 1e-20)
