"""Helical symmetry about z: V(r, φ, z) = V(r, φ + twist, z + rise). Positive twist is right-handed.

The angular harmonic n of such a map is nonzero only on the layer lines
Z = (m - n · twist / 360°) / rise, for integer m. A `helix` argument is the array (twist, rise),
in degrees and box units, so that Z is in cycles per box.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np
import scipy.fft
from scipy import sparse
from scipy.optimize import minimize

from ..backend.kernels import Array
from .fourier import VolumeGrid, get_fft_coordinates

_WINDOW_FWHM = 0.35  # box units; the map is reliable only in this central part of the axis
_LANCZOS_RADIUS = 3  # samples
_POLAR_OVERSAMPLING = 1.3
_LAYER_LINE_PRIOR_WIDTH = 0.5  # cycles per box; lines that hold only noise move less than this


def list_layer_lines(helix: Array, order_count: int, max_frequency: float) -> tuple[Array, Array]:
    """Return the indices n and m of the lines with n < `order_count` and |Z| ≤ `max_frequency`."""
    twist, rise = helix
    max_offset = int(max_frequency * rise) + 1
    n, m = np.mgrid[:order_count, -max_offset : max_offset + 1].reshape(2, -1)
    m += np.rint(n * twist / 360).astype(int)
    is_in_range = np.abs(compute_layer_line_frequencies(helix, n, m)) <= max_frequency
    return n[is_in_range], m[is_in_range]


def compute_layer_line_frequencies(helix: Array, n: Array | int, m: Array) -> Array:
    """Return the axial frequencies Z of the layer lines (n, m), in cycles per box."""
    return (m - n * helix[0] / 360) / helix[1]


def count_averaged_subunits(helices: Array | None) -> float:
    """Return the mean number of subunits that `helices` (K, 2) average, or 1 for None."""
    return 1 if helices is None else float(np.maximum(_WINDOW_FWHM / helices[:, 1], 1).mean())


class HelicalSymmetrizer:
    """Imposes and refines helical symmetry, by expanding maps in angular harmonics about z.

    `get_helical_symmetrizer` caches instances.

    Parameters
    ----------
    grid : VolumeGrid
        Grid of the origin-first maps.
    radius : float
        Outer radius of the expansion, in box units. Symmetrized maps are zero beyond it.
    """

    def __init__(self, grid: VolumeGrid, radius: float) -> None:
        self._size = size = grid.size
        self._z = grid.coordinates[0].ravel().astype(float)
        self._window = np.cos(np.pi / 2 * np.minimum(np.abs(self._z) / _WINDOW_FWHM, 1)) ** 2
        max_radius = min(radius, 0.5) * size  # voxels
        self._order_count = int(np.pi * max_radius) + 1
        min_angle_count = int(2 * _POLAR_OVERSAMPLING * self._order_count)
        self._angle_count = angle_count = scipy.fft.next_fast_len(min_angle_count, real=True)
        steps = np.arange(-_LANCZOS_RADIUS, _POLAR_OVERSAMPLING * max_radius + _LANCZOS_RADIUS + 1)
        self._radii = steps / _POLAR_OVERSAMPLING
        # Positions in a z section are complex numbers x + i y.
        points = self._radii[:, None] * np.exp(2j * np.pi * np.arange(angle_count) / angle_count)
        self._to_polar = _make_lanczos_matrix(points.imag, points.real, (size, size))
        voxels = get_fft_coordinates(size) + 1j * get_fft_coordinates(size)[:, None]
        rows = _POLAR_OVERSAMPLING * np.abs(voxels) + _LANCZOS_RADIUS
        columns = np.angle(voxels) * angle_count / 2 / np.pi
        disk = sparse.diags(np.asarray(np.abs(voxels) <= max_radius, np.float32).ravel())
        self._to_cartesian = disk @ _make_lanczos_matrix(rows, columns, points.shape)

    def impose_symmetry(self, maps: Array, helix: Array) -> Array:
        """Return the helical maps that best fit the central part of `maps` (..., z, y, x).

        Each harmonic is fitted with its layer lines by least squares, weighted along z by a Hann
        window.
        """
        harmonics = self._compute_harmonics(maps)
        weights = np.sqrt(self._window)
        n, m = list_layer_lines(helix, self._order_count, self._size / 2 - 1)
        for order, values in enumerate(harmonics):
            basis = np.exp(
                2j
                * np.pi
                * np.outer(self._z, compute_layer_line_frequencies(helix, order, m[n == order]))
            )
            fit = (
                np.linalg.pinv(basis * weights[:, None], 0.05) * weights if basis.size else basis.T
            )
            values[:] = values @ fit.T.astype(np.complex64) @ basis.T.astype(np.complex64)
        by_radius = harmonics.reshape(self._order_count, len(self._radii), -1).swapaxes(0, 1)
        polar = scipy.fft.irfft(by_radius, self._angle_count, axis=1)
        sections = np.asarray(self._to_cartesian @ polar.reshape(-1, polar.shape[-1]))
        return sections.T.reshape(maps.shape)

    def refine_symmetry(self, half_maps: Array, helix: Array) -> Array:
        """Return the (twist, rise) near `helix` with the most signal on its layer lines.

        The signal is the cross-power of `half_maps` (2, z, y, x). Maximizing it minimizes the
        variance among symmetry-equivalent voxels (He and Scheres 2017).
        """
        harmonics = self._compute_harmonics(half_maps)
        harmonics = harmonics.reshape(self._order_count, len(self._radii), 2, -1)
        weights = np.sqrt(np.maximum(self._radii, 0))[:, None, None] * self._window
        spectra = scipy.fft.fft(np.fft.fftshift(harmonics * weights, -1), 2 * self._size)
        first, second = np.moveaxis(spectra, 2, 0)
        # From the axial correlation of a harmonic, its power follows at any frequency Z.
        signal, noise = (
            scipy.fft.ifft(np.sum(a * b.conj(), axis=1).real)
            for a, b in ((first, second), ((first - second) / 2,) * 2)
        )
        lags = get_fft_coordinates(2 * self._size) / self._size
        n, m = list_layer_lines(helix, self._order_count, self._size / 2 - 2)
        initial = compute_layer_line_frequencies(helix, n, m)

        def compute_line_power(correlations: Array, frequencies: Array) -> Array:
            phases = np.exp(-2j * np.pi * np.outer(frequencies, lags))
            return np.sum(correlations[n] * phases, axis=1).real

        # A unit step in either parameter moves the lines by about one cycle per box.
        units = np.array([360 * helix[1] / max(n.std(), 1), helix[1] / max(initial.std(), 1)])
        noise_scale = (
            np.linalg.norm(compute_line_power(noise, initial)) / _LAYER_LINE_PRIOR_WIDTH**2
        )

        def compute_loss(step: Array) -> float:
            frequencies = compute_layer_line_frequencies(helix + step * units, n, m)
            score = compute_line_power(signal, frequencies).sum() / (noise_scale + 1e-30)
            return float(np.mean((frequencies - initial) ** 2) - score)

        options = {"initial_simplex": 0.1 * np.eye(3, 2, -1), "xatol": 1e-3, "fatol": np.inf}
        result = minimize(
            compute_loss, [0, 0], method="Nelder-Mead", bounds=[(-1, 1)] * 2, options=options
        )
        return np.asarray(helix + result.x * units)

    def _compute_harmonics(self, maps: Array) -> Array:
        """Return the angular harmonics (orders, radii · maps, z) of `maps` (..., z, y, x)."""
        polar = self._to_polar @ maps.reshape(-1, self._size**2).T.astype(np.float32, "C")
        harmonics = scipy.fft.rfft(polar.reshape(len(self._radii), self._angle_count, -1), axis=1)
        harmonics = harmonics[:, : self._order_count].swapaxes(0, 1)
        return harmonics.reshape(self._order_count, -1, self._size)


get_helical_symmetrizer = lru_cache(maxsize=2)(HelicalSymmetrizer)


def _make_lanczos_matrix(rows: Array, columns: Array, shape: tuple[int, ...]) -> sparse.csr_matrix:
    """Return the matrix that interpolates a flattened periodic grid at (`rows`, `columns`)."""
    taps, weights = [], []
    for coordinates, length in zip((rows.reshape(-1, 1), columns.reshape(-1, 1)), shape):
        neighbors = np.floor(coordinates) + np.arange(1 - _LANCZOS_RADIUS, 1 + _LANCZOS_RADIUS)
        distances = neighbors - coordinates
        kernel = np.sinc(distances) * np.sinc(distances / _LANCZOS_RADIUS)
        taps.append(neighbors.astype(np.int32) % length)
        weights.append(np.asarray(kernel / kernel.sum(axis=1, keepdims=True), np.float32))
    values = (weights[0][:, :, None] * weights[1][:, None]).ravel()
    indices = (taps[0][:, :, None] * shape[1] + taps[1][:, None]).ravel()
    row_starts = np.arange(rows.size + 1) * (2 * _LANCZOS_RADIUS) ** 2
    return sparse.csr_matrix((values, indices, row_starts), (rows.size, shape[0] * shape[1]))
