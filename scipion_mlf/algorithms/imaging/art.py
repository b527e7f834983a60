"""Weighted least-squares ART on Kaiser-Bessel blobs: wlsART of Scheres et al. (2007).

Noisy projections make the system A c = b inconsistent, so that plain ART does not converge. With
a residual image r for each view, A c + r = b and Aᵀ r = 0 are consistent, and c is the
least-squares solution. Each iteration relaxes the first equation view by view, then the second.
"""

from __future__ import annotations

import numpy as np
from scipy.special import hyp0f1

from ..backend.kernels import Array, kernel
from .fourier import FourierSampling, VolumeGrid, get_fourier_sampling

_BLOB_RADIUS = 2.0  # voxels
_BLOB_ORDER = 2
_BLOB_TAPER = 10.4  # α
_BCC_CELL_SIZE = 1.41  # voxels
_VIEW_RELAXATION = 0.2  # λ
_RESIDUAL_RELAXATION = 0.5  # κ


class BlobGrid:
    """A basis of B Kaiser-Bessel blobs on a body-centered cubic (BCC) grid.

    Parameters
    ----------
    grid : VolumeGrid
        Three-dimensional grid of the output map.
    radius : float
        Radius of the sphere that the blobs fill, in box units.
    max_shell : int
        Highest shell of the projections.

    Attributes
    ----------
    centers : (B, 3) float32
        Blob positions (x, y, z), in box units.
    blob_spectrum : (P,) float32
        Fourier transform of one blob; 1 at the origin and 0 in the padding.
    squared_norm_bound : float
        Upper bound of the squared operator norm of `project_centers`.
    """

    def __init__(self, grid: VolumeGrid, radius: float, max_shell: int) -> None:
        self._grid = grid
        step = _BCC_CELL_SIZE / grid.size
        corners = step * np.arange(-int(radius / step) - 1, int(radius / step) + 1)
        self._axes = np.array([corners, corners + step / 2])  # of the two cubic sublattices
        points = np.array([np.meshgrid(*[axis] * 3, indexing="ij")[::-1] for axis in self._axes])
        self._is_inside = np.linalg.norm(points, axis=1) <= radius
        self.centers = np.moveaxis(points, 1, -1)[self._is_inside].astype(np.float32)
        # Centers are splatted onto a twofold oversampled image, whose transform is then corrected
        # for the bilinear kernel.
        self._sampling: FourierSampling = get_fourier_sampling(2 * grid.size, max_shell)
        frequencies = self._sampling.frequencies
        self._correction = np.prod(np.sinc(frequencies / self._sampling.box_size), axis=0) ** -2
        is_valid = self._sampling.multiplicity > 0
        self.blob_spectrum = self._compute_blob_spectrum(np.hypot(*frequencies)) * is_valid
        self.squared_norm_bound = 2 * radius / step**3

    def project_centers(self, coefficients: Array, rotation: Array) -> Array:
        """Return the projection's transform (P,) of point masses `coefficients` (B,) at `centers`.

        Multiply it by `blob_spectrum` for the projection of the blobs.
        """
        image = np.zeros((1, self._sampling.box_size, self._sampling.box_size), np.float32)
        _splat_points(self.centers, rotation, coefficients, image[0], False)
        return self._sampling.compute_fft(image)[0] * self._correction

    def add_backprojection(self, values: Array, rotation: Array, coefficients: Array) -> None:
        """Add the adjoint of `project_centers`, applied to `values` (P,), to `coefficients`."""
        values = values * self._correction * np.float32(self._sampling.box_size**2 / 2)
        values[0] *= 2  # The origin has no Friedel mate.
        image = self._sampling.compute_inverse_fft(values[None])[0]
        _splat_points(self.centers, rotation, coefficients, image, True)

    def render_volume(self, coefficients: Array) -> Array:
        """Return the origin-first map (z, y, x) of the blobs with `coefficients` (B,)."""
        grid = self._grid
        sublattices = np.zeros(self._is_inside.shape)
        sublattices[self._is_inside] = coefficients
        spectrum = 0
        for sublattice, axis in zip(sublattices, self._axes):
            z, y, x = (np.exp(-2j * np.pi * np.outer(k, axis)) for k in grid.frequencies)
            spectrum += np.einsum("abc,za,yb,xc->zyx", sublattice, z, y, x, optimize=True)
        envelope = self._compute_blob_spectrum(grid.radial_frequency) * (
            grid.shell_indices <= self._sampling.max_shell
        )
        return grid.compute_inverse_fft(spectrum * envelope).astype(np.float32)

    def _compute_blob_spectrum(self, frequencies: Array) -> Array:
        """Return a blob's transform at `frequencies` in cycles per box, normalized to 1 at 0."""
        angle = 2 * np.pi * _BLOB_RADIUS * frequencies / self._grid.size
        values = hyp0f1(_BLOB_ORDER + 2.5, (_BLOB_TAPER**2 - angle**2) / 4)
        return (values / hyp0f1(_BLOB_ORDER + 2.5, _BLOB_TAPER**2 / 4)).astype(np.float32)


def solve_wls_art(
    blobs: BlobGrid, rotations: Array, data: Array, weights: Array, iteration_count: int = 10
) -> Array:
    """Return the blob coefficients (B,) that minimize Σ weights · |data / weights - projection|².

    Parameters
    ----------
    blobs : BlobGrid
        Basis of the map.
    rotations : (V, G, 3, 3)
        The G symmetry-equivalent rotations of each of V views.
    data : (V, P) complex
        Weighted Fourier coefficients of each view.
    weights : (V, P)
        Their weights.
    iteration_count : int
        Number of passes through the views.
    """
    sqrt_weights = np.sqrt(weights, dtype=np.float32)
    targets = (data / np.maximum(sqrt_weights, 1e-20)).astype(np.complex64)
    filters = sqrt_weights * blobs.blob_spectrum
    views = [view for view in np.ndindex(*rotations.shape[:2]) if filters[view[0]].any()]
    coefficients = np.zeros(len(blobs.centers), np.float32)
    if not views:
        return coefficients
    # With this scale, a typical correction is divided equally between the map and the residual.
    scale = np.float32(blobs.squared_norm_bound * np.mean(filters**2)) ** np.float32(-0.5)
    filters, targets = filters * scale, targets * scale
    # Consecutive views often have similar directions, which slows the convergence of ART.
    views = [views[index] for index in np.random.default_rng(0).permutation(len(views))]
    operators = [(filters[view], rotations[view, mate]) for view, mate in views]
    residuals = np.zeros((len(views), data.shape[1]), np.complex64)
    for iteration in range(iteration_count):
        if iteration:
            _relax_residuals(blobs, operators, residuals)
        for (view, _), (transfer, rotation), residual in zip(views, operators, residuals):
            misfit = (
                targets[view] - transfer * blobs.project_centers(coefficients, rotation) - residual
            )
            squared_norm = np.float32(blobs.squared_norm_bound) * transfer**2 + 1
            step = _VIEW_RELAXATION * misfit / squared_norm
            residual += step
            blobs.add_backprojection(transfer * step, rotation, coefficients)
    return coefficients


def _relax_residuals(
    blobs: BlobGrid, operators: list[tuple[Array, Array]], residuals: Array
) -> None:
    """Take one relaxed step towards Aᵀ r = 0 in place. `operators` are (filter, rotation)."""
    gradient = np.zeros(len(blobs.centers), np.float32)
    for (transfer, rotation), residual in zip(operators, residuals):
        blobs.add_backprojection(transfer * residual, rotation, gradient)
    direction = np.array(
        [transfer * blobs.project_centers(gradient, rotation) for transfer, rotation in operators]
    )
    step = np.sum(gradient**2, dtype=float) / (np.sum(np.abs(direction) ** 2, dtype=float) + 1e-300)
    residuals -= np.float32(_RESIDUAL_RELAXATION * step) * direction


@kernel
def _splat_points(
    points: Array, rotation: Array, values: Array, image: Array, adjoint: bool
) -> None:
    """Add `values` to `image` bilinearly at the projected `points`, or the reverse if `adjoint`."""
    size = len(image)
    one = np.float32(1)
    r = rotation * np.float32(size)
    center, upper_bound = np.float32(size // 2), np.float32(size - 1.001)
    for i in range(len(points)):
        a, b, c = points[i, 0], points[i, 1], points[i, 2]
        x = min(max(a * r[0, 0] + b * r[1, 0] + c * r[2, 0] + center, np.float32(0)), upper_bound)
        y = min(max(a * r[0, 1] + b * r[1, 1] + c * r[2, 1] + center, np.float32(0)), upper_bound)
        column, first_row = np.uint32(x), np.uint32(y)
        x, y = x - np.float32(column), y - np.float32(first_row)
        for row, weight in ((first_row, one - y), (np.uint32(first_row + 1), y)):
            if adjoint:
                values[i] += weight * ((one - x) * image[row, column] + x * image[row, column + 1])
            else:
                image[row, column] += weight * (one - x) * values[i]
                image[row, column + 1] += weight * x * values[i]
