"""Local regression of a difference map on the consensus map and its gradient.

Where a domain moves, the difference is the gradient times a smooth displacement field. Where a
subunit is partly occupied, it is the map times a smooth occupancy field. These four fields have
far fewer unknowns than the difference has voxels, and the map supplies the high frequencies.
"""

from __future__ import annotations

from copy import copy

import numpy as np

from ...backend.arrays import to_host
from ...backend.kernels import Array
from ...imaging.fourier import VolumeGrid
from ..config import REGRESSION_RIDGE


class LocalDeformationModel:
    """Windowed least squares on `volume` (z, y, x) and its three derivatives.

    The Fourier filter `whitening` makes the noise of a difference white. `window_sigma` is a
    fraction of the box edge.
    """

    def __init__(self, volume: Array, whitening: Array, window_sigma: float) -> None:
        self._grid = grid = VolumeGrid.from_maps(volume)
        self._whitening = whitening
        self._window_sigma = window_sigma
        # Each voxel costs a small linear system, and smooth fields need few voxels.
        self._field_grid = grid.with_size(min(2 * round(0.6 / window_sigma), grid.size))
        spectrum = grid.compute_fft(volume)
        self._regressors = self._compute_regressors(spectrum)
        self._whitened_regressors = whitened = self._compute_regressors(spectrum * whitening)
        rows, columns = np.triu_indices(len(whitened))
        pair_index = np.zeros((len(whitened), len(whitened)), int)
        pair_index[rows, columns] = pair_index[columns, rows] = np.arange(len(rows))
        products = (whitened[i] * whitened[j] for i, j in zip(rows.tolist(), columns.tolist()))
        normal_matrix = np.stack([to_host(self._average_locally(p)) for p in products])[pair_index]
        normal_matrix = np.moveaxis(normal_matrix, (0, 1), (-2, -1)).astype(float)
        power = np.diagonal(normal_matrix, axis1=-2, axis2=-1).reshape(-1, len(whitened))
        typical_power = np.sum(power**2, axis=0) / (power.sum(axis=0) + 1e-30)
        inverse = np.linalg.inv(normal_matrix + np.diag(REGRESSION_RIDGE * typical_power + 1e-20))
        self._inverse = grid.backend.to_device(
            np.moveaxis(inverse, (-2, -1), (0, 1)).astype(np.float32, "C")
        )

    def with_volume(self, volume: Array) -> LocalDeformationModel:
        """Return the model of a nearly equal `volume`, which keeps the weights of the fit."""
        model = copy(self)
        model._regressors = self._compute_regressors(self._grid.compute_fft(volume))
        return model

    def _compute_regressors(self, spectrum: Array) -> list[Array]:
        grid = self._grid
        gradient = grid.compute_gradient_spectra(spectrum / np.float32(grid.size))
        return [grid.compute_inverse_fft(values) for values in (spectrum, *gradient)]

    def fit_difference(self, spectrum: Array) -> Array:
        """Return the fit (z, y, x) to a difference map's `spectrum`."""
        grid = self._grid
        whitened = grid.compute_inverse_fft(spectrum * self._whitening)
        overlaps = np.stack(
            [self._average_locally(values * whitened) for values in self._whitened_regressors]
        )
        # Resampling preserves sums, but the fields must keep their values.
        fields = (
            np.sum(self._inverse * overlaps, axis=1)
            * (grid.size / self._field_grid.size) ** grid.dimensions
        )
        fit = grid.resample_maps(fields[0]) * self._regressors[0]
        for index in range(1, len(fields)):
            fit += grid.resample_maps(fields[index]) * self._regressors[index]
        return fit

    def _average_locally(self, values: Array) -> Array:
        return self._field_grid.apply_gaussian_blur(
            self._field_grid.resample_maps(values), self._window_sigma
        )
