"""Fourier grids: the coefficient list of an image, and the voxel grid of a map.

Frequencies are in cycles per box. Forward transforms are unnormalized sums, with phases relative
to the box center.
"""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import scipy.fft

from ..backend.arrays import HOST, Backend, get_backend, to_host
from ..backend.kernels import CHUNK_SIZE, Array, PortableKernel, kernel
from ..backend.lanes import add_atomically, floor, iterate_items, iterate_lanes

MAP_AXES = (-3, -2, -1)  # z, y, x


def get_max_shell(box_size: int) -> int:
    """Return the highest complete shell below the Nyquist frequency."""
    return (box_size - 1) // 2


def compute_power(values: Array) -> Array:
    """Return |values|². This is several times faster than squaring `abs`."""
    return values.real**2 + values.imag**2


def get_fft_coordinates(size: int) -> Array:
    """Return the integer coordinates 0, 1, ..., -2, -1 of an origin-first axis."""
    return np.fft.ifftshift(np.arange(size) - size // 2)


class FourierSampling:
    """The non-redundant Fourier coefficients of a real image or volume, sorted by shell.

    A lower resolution limit is therefore a prefix of the list. Its length P is padded to a
    multiple of `CHUNK` with copies of the origin. `get_fourier_sampling` caches instances.

    Attributes
    ----------
    box_size : int
        Image edge in pixels.
    max_shell : int
        Highest shell in the list.
    dimensions : int
        2 for images, 3 for volumes.
    coefficient_count : int
        Length without the padding.
    shell_indices : (P,) int
        Shell of each coefficient.
    shell_starts : (max_shell + 2,) int
        Index at which each shell starts, followed by `coefficient_count`.
    points : (3, P) float32
        Frequencies (kx, ky, kz) in cycles per box; kz is 0 for images.
    frequencies : (dimensions, P) float32
        The leading rows of `points`.
    multiplicity : (P,) float32
        Number of conjugate pairs that a coefficient represents: 1, but 0.5 at the origin and 0 in
        the padding.
    flat_indices : (P,) int
        Index of each coefficient in the flattened output of `rfftn`.
    backend : Backend
        Where the arrays of length P are, and the coefficients that the methods return.
    host : FourierSampling
        The same sampling on the host.
    """

    def __init__(self, box_size: int, max_shell: int, dimensions: int = 2) -> None:
        self.backend = HOST
        self.host = self
        self.box_size = box_size
        self.max_shell = max_shell
        self.dimensions = dimensions
        max_kz = max_shell * (dimensions == 3)
        grid = np.mgrid[-max_kz : max_kz + 1, -max_shell : max_shell + 1, : max_shell + 1]
        kz, ky, kx = grid.astype(np.int32).reshape(3, -1)
        shells = np.rint(_compute_norm(kz, ky, kx)).astype(int)
        # The plane kx = 0 contains both members of each conjugate pair, and one is dropped.
        is_kept = (shells <= max_shell) & ((kx > 0) | (ky * box_size + kz >= 0))
        order = np.lexsort((np.arctan2(ky, kx), kz, shells))
        order = order[is_kept[order]]
        self.coefficient_count = len(order)
        self.shell_starts = np.searchsorted(shells[order], np.arange(max_shell + 2))
        padding = (0, -len(order) % CHUNK_SIZE)
        kx, ky, kz, self.shell_indices = (
            np.pad(values[order], padding) for values in (kx, ky, kz, shells)
        )
        self.points = np.stack([kx, ky, kz]).astype(np.float32)
        self.frequencies = self.points[:dimensions]
        self.multiplicity = np.pad(np.where(shells[order], 1, 0.5), padding).astype(np.float32)
        self.flat_indices = (kz % box_size * box_size + ky % box_size) * (box_size // 2 + 1) + kx

    def __len__(self) -> int:
        return len(self.shell_indices)

    def with_size(self, box_size: int, max_shell: int) -> FourierSampling:
        """Return the sampling with the same dimensions for another box size and shell limit."""
        return get_fourier_sampling(box_size, max_shell, self.dimensions).to_backend(self.backend)

    def to_backend(self, backend: Backend) -> FourierSampling:
        """Return the same sampling on `backend`."""
        return self.host if backend == HOST else _copy_sampling(self.host, backend)

    @cached_property
    def _centering_phases(self) -> Array:
        return self.compute_shift_phases(np.full((1, self.dimensions), self.box_size // 2))[0]

    @property
    def _column_count(self) -> int:
        """The columns of `rfftn` that hold coefficients. The others need no transform."""
        return min(self.max_shell, self.box_size // 2) + 1

    @cached_property
    def _cropped_indices(self) -> Array:
        rows, columns = np.divmod(self.host.flat_indices, self.box_size // 2 + 1)
        return self.backend.to_device(rows * self._column_count + columns)

    def compute_shift_phases(self, origins: Array) -> Array:
        """Return the factors exp(2πi k · origin / box_size), which shift images by -`origins`.

        Parameters
        ----------
        origins : (N, dimensions)
            Offsets (x, y[, z]) in pixels.

        Returns
        -------
        (N, P) complex64
        """
        offsets = np.zeros((len(origins), 3), np.float32)
        offsets[:, : self.dimensions] = origins / self.box_size
        factors = self.backend.xp.empty((len(origins), 2 * len(self)), np.float32)
        _fill_shift_phases(offsets, self.points, factors)
        return factors.view(np.complex64)

    def compute_fft(self, images: Array) -> Array:
        """Return the coefficients (N, P) of centered float32 images or volumes."""
        fft = self.backend.fft
        spectra = fft.rfft(self.backend.to_device(images))[..., : self._column_count]
        spectra = fft.fftn(spectra, axes=MAP_AXES[-self.dimensions : -1])
        coefficients = spectra.reshape(len(images), -1).take(self._cropped_indices, axis=1)
        coefficients *= self._centering_phases
        return coefficients

    def compute_inverse_fft(self, coefficients: Array) -> Array:
        """Return the centered images or volumes with `coefficients` (N, P) and zeros elsewhere."""
        grid = VolumeGrid(self.box_size, self.dimensions, self.backend)
        count = len(coefficients)
        shape = count, *grid.shape[:2], self._column_count
        spectra = self.backend.xp.zeros(shape, np.complex64)
        values = coefficients * (self._centering_phases.conj() * self.multiplicity)
        spectra.reshape(count, -1)[:, self._cropped_indices[: self.coefficient_count]] = values[
            :, : self.coefficient_count
        ]
        add_conjugates(spectra)
        spectra = self.backend.fft.ifftn(spectra, axes=MAP_AXES[-self.dimensions : -1])
        images = self.backend.fft.irfft(spectra, self.box_size)
        return images.reshape(count, *grid.shape[-self.dimensions :])

    def sum_shells(self, values: Array) -> Array:
        """Return the sums (..., max_shell + 1) of `values` (..., P) over each shell."""
        return np.add.reduceat(
            values[..., : self.coefficient_count], self.shell_starts[:-1], axis=-1
        )

    def average_shells(self, values: Array) -> Array:
        """Return the means (..., max_shell + 1) of `values` (..., P) over each shell."""
        return self.sum_shells(values) / np.diff(self.shell_starts)


get_fourier_sampling = lru_cache(maxsize=32)(FourierSampling)


@lru_cache(maxsize=32)
def _copy_sampling(sampling: FourierSampling, backend: Backend) -> FourierSampling:
    result = copy(sampling)
    result.backend = backend
    for name, values in vars(sampling).items():
        if isinstance(values, np.ndarray) and name != "shell_starts":
            setattr(result, name, backend.to_device(values))
    return result


def add_conjugates(spectra: Array) -> None:
    """Make the plane kx = 0 of `spectra` (M, z, y, x // 2 + 1) Hermitian, in place.

    Each coefficient in that plane receives the conjugate of its Friedel mate.
    """
    spectra[..., 0] += np.roll(spectra[:, ::-1, ::-1, 0], 1, axis=(1, 2)).conj()


@PortableKernel
def _fill_shift_phases(offsets: Array, points: Array, factors: Array) -> None:
    """Fill `factors` (N, 2 P) with interleaved cosines and sines of 2π offsets · points."""
    kx, ky, kz = points[0], points[1], points[2]
    for n in iterate_items(len(offsets)):
        x, y, z = offsets[n, 0], offsets[n, 1], offsets[n, 2]
        row = factors[n]
        for p in iterate_lanes(len(kx)):
            row[2 * p], row[2 * p + 1] = compute_phasor(kx[p] * x + ky[p] * y + kz[p] * z)


@kernel
def compute_phasor(phase_cycles: Any) -> Any:
    """Return the cosine and sine of 2π `phase_cycles`, with an error below 1e-5.

    It sums the Taylor series of the half angle, because calls to libm prevent vectorization.
    """
    one = np.float32(1)
    half_angle = np.float32(np.pi) * (phase_cycles - floor(phase_cycles + np.float32(0.5)))
    square = half_angle * half_angle
    cosine = sine = one
    for order in range(10, 0, -2):
        cosine = one - cosine * square * np.float32(1 / (order * (order - 1)))
        sine = one - sine * square * np.float32(1 / (order * (order + 1)))
    sine *= half_angle
    return cosine * cosine - sine * sine, np.float32(2) * sine * cosine


@dataclass(frozen=True)
class VolumeGrid:
    """The voxel grid of a map that spans the box, and the grid of its real FFT.

    Maps are origin-first arrays (..., z, y, x); `center_origin` and `uncenter_origin` convert
    the layout. Their spectra are (..., z, y, x // 2 + 1). Resampling preserves the Fourier
    coefficients, so voxel values scale with the voxel volume.

    Attributes
    ----------
    size : int
        Voxels along the box edge.
    dimensions : int
        3, or 2 for class averages, which are maps with a z axis of length 1.
    backend : Backend
        Where the grid's arrays and maps are. Shell curves are on the host.
    """

    size: int
    dimensions: int
    backend: Backend = HOST

    @classmethod
    def from_max_shell(cls, max_shell: int, dimensions: int, backend: Backend = HOST) -> VolumeGrid:
        """Return the smallest grid with a fast FFT that can be interpolated up to `max_shell`."""
        return _intern_grid(
            cls(2 * scipy.fft.next_fast_len(max_shell + 1, True), dimensions, backend)
        )

    @classmethod
    def from_maps(cls, maps: Array) -> VolumeGrid:
        """Return the grid of `maps`, which may be real maps or their spectra."""
        return _intern_grid(cls(maps.shape[-2], 2 if maps.shape[-3] == 1 else 3, get_backend(maps)))

    def with_size(self, size: int) -> VolumeGrid:
        """Return the grid with the same dimensions and `size` voxels along the edge."""
        return _intern_grid(VolumeGrid(size, self.dimensions, self.backend))

    @property
    def shape(self) -> tuple[int, int, int]:
        return (self.size if self.dimensions == 3 else 1, self.size, self.size)

    @property
    def spectrum_shape(self) -> tuple[int, int, int]:
        return (self.shape[0], self.size, self.size // 2 + 1)

    @cached_property
    def coordinates(self) -> tuple[Array, ...]:
        """Broadcastable voxel coordinates (z, y, x), in box units."""
        axes = (get_fft_coordinates(length).astype(np.float32) for length in self.shape)
        return tuple(map(self.backend.to_device, np.ix_(*(axis / self.size for axis in axes))))

    @cached_property
    def frequencies(self) -> tuple[Array, ...]:
        """Broadcastable frequencies (kz, ky, kx) of a spectrum, in cycles per box."""
        z, y, x = (axis * self.size for axis in self.coordinates)
        return z, y, np.abs(x[..., : self.size // 2 + 1])

    @cached_property
    def radial_frequency(self) -> Array:
        """|k| of each coefficient of a spectrum, in cycles per box."""
        return _compute_norm(*self.frequencies)

    @cached_property
    def shell_indices(self) -> Array:
        """The shell of each coefficient of a spectrum."""
        return np.rint(self.radial_frequency).astype(np.intp)

    @cached_property
    def shell_sizes(self) -> Array:
        """The number of coefficients in each shell, including the shells beyond Nyquist."""
        return np.bincount(to_host(self.shell_indices).ravel())

    def divide_maps(self, map_count: int) -> list[slice]:
        """Divide `map_count` maps into blocks that each make an efficient task."""
        step = max(self.backend.block_size // 8 // self.size**self.dimensions, 1)
        return [np.s_[start : start + step] for start in range(0, map_count, step)]

    def average_shells(self, values: Array) -> Array:
        """Return the means (..., shells) of real `values` (..., z, y, x // 2 + 1) by shell."""
        shell_indices = self.shell_indices.reshape(-1, self.shell_indices.shape[-1])
        spectra = values.reshape(-1, *shell_indices.shape)
        sums = self.backend.xp.zeros((len(spectra), len(self.shell_sizes)))
        _accumulate_shells(spectra, shell_indices, sums)
        return (to_host(sums) / self.shell_sizes).reshape(*values.shape[:-3], -1)

    def expand_shells(self, shell_values: Array) -> Array:
        """Expand `shell_values` (..., shells) to float32 (..., z, y, x // 2 + 1)."""
        return self.backend.to_device(shell_values, np.float32).take(self.shell_indices, axis=-1)

    def compute_fft(self, maps: Array) -> Array:
        """Return the spectra (..., z, y, x // 2 + 1) of `maps` (..., z, y, x)."""
        return self.backend.fft.rfftn(maps, axes=MAP_AXES[-self.dimensions :])

    def compute_inverse_fft(self, spectra: Array) -> Array:
        """Return the maps (..., z, y, x) of `spectra` (..., z, y, x // 2 + 1)."""
        lengths = (self.size,) * self.dimensions
        return self.backend.fft.irfftn(spectra, lengths, axes=MAP_AXES[-self.dimensions :])

    def compute_gradient_spectra(self, spectrum: Array) -> Array:
        """Return i k · `spectrum` (3, ...): the spectra of ∂/∂z, ∂/∂y and ∂/∂x, divided by 2π."""
        return np.stack([spectrum * (np.complex64(1j) * axis) for axis in self.frequencies])

    def apply_gaussian_blur(self, maps: Array, sigma: float) -> Array:
        """Convolve `maps` with a Gaussian whose standard deviation `sigma` is in box units."""
        z, y, x = (np.exp(np.float32(-2 * (np.pi * sigma) ** 2) * k**2) for k in self.frequencies)
        return self.compute_inverse_fft(self.compute_fft(maps) * (z * y * x))

    def apply_low_pass(self, maps: Array, cutoff_shell: float) -> Array:
        """Filter `maps` with a raised cosine that falls from 1 to 0 over `cutoff_shell` ± 1."""
        return self.compute_inverse_fft(
            self.compute_fft(maps) * compute_cosine_edge(cutoff_shell - self.radial_frequency, 2)
        )

    def resample_maps(self, maps: Array) -> Array:
        """Resample `maps` from another grid of the same box, by Fourier cropping or padding."""
        maps = self.backend.to_device(maps)
        source_size = VolumeGrid.from_maps(maps).size
        if source_size == self.size:
            return maps
        # Matrix products are several times faster than two FFTs if either grid is coarse.
        matrix = _make_resampling_matrix(source_size, self.size)
        matrix = self.backend.to_device(matrix, np.result_type(maps.dtype, np.float32))
        shape = (*maps.shape[: -self.dimensions], *self.shape[-self.dimensions :])
        for trailing_axis_count in range(self.dimensions - 1, 0, -1):
            maps = matrix @ maps.reshape(-1, source_size, source_size**trailing_axis_count)
        return (maps.reshape(-1, source_size) @ matrix.T).reshape(shape)

    def compute_interpolation_envelope(self, padding: float) -> Array:
        """Return the sinc² (z, y, x) by which linear Fourier interpolation attenuates a map.

        `padding` is the oversampling factor of the interpolated spectrum.
        """
        z, y, x = (np.sinc(axis / padding) ** 2 for axis in self.coordinates)
        # Without the lower bound, the gridding correction would amplify noise in the corners.
        return np.maximum(z * y * x, np.float32(np.sinc(0.5 / padding) ** 2))

    def create_sphere_mask(self, radius: float, edge_width: float) -> Array:
        """Return a mask that falls from 1 at `radius` to 0 over `edge_width`, in box units."""
        return compute_cosine_edge(
            radius + edge_width / 2 - _compute_norm(*self.coordinates), edge_width
        )


@PortableKernel
def _accumulate_shells(values: Array, shell_indices: Array, sums: Array) -> None:
    """Add `values` (M, rows, x) to `sums` (M, shells) at `shell_indices` (rows, x)."""
    row_count = len(shell_indices)
    for index in iterate_items(len(values) * row_count):
        map_index, row = index // row_count, index % row_count
        for x in iterate_lanes(shell_indices.shape[1]):
            add_atomically(sums, (map_index, shell_indices[row, x]), values[map_index, row, x])


def _compute_norm(z: Array, y: Array, x: Array) -> Array:
    return np.sqrt(z * z + y * y + x * x)


@lru_cache(maxsize=8)
def _intern_grid(grid: VolumeGrid) -> VolumeGrid:
    """Return one instance for equal grids, so that cached properties are computed once."""
    return grid


@lru_cache(maxsize=16)
def _make_resampling_matrix(source_size: int, target_size: int) -> Array:
    """Return the matrix (target_size, source_size) that keeps the frequencies of both axes."""
    max_frequency = get_max_shell(min(source_size, target_size))
    spectra = scipy.fft.rfft(np.eye(source_size), axis=0)[: max_frequency + 1]
    return scipy.fft.irfft(spectra, target_size, axis=0)


def compute_cosine_edge(distance: Array, width: float) -> Array:
    """Return a raised cosine that rises from 0 to 1 as `distance` crosses ± `width` / 2."""
    return (0.5 + 0.5 * np.sin(np.pi * np.clip(distance / width, -0.5, 0.5))).astype(np.float32)


def crop_or_pad_axis(values: Array, size: int, axis: int) -> Array:
    """Crop or zero-pad an origin-first `axis` of `values` to `size`, keeping the origin."""
    shape = list(values.shape)
    common_size = min(shape[axis], size)
    shape[axis] = size
    result = get_backend(values).xp.zeros(shape, values.dtype)
    source, target = np.moveaxis(values, axis, 0), np.moveaxis(result, axis, 0)
    nonnegative_count, negative_count = (common_size + 1) // 2, common_size // 2
    target[:nonnegative_count] = source[:nonnegative_count]
    target[size - negative_count :] = source[len(source) - negative_count :]
    return result


def center_origin(maps: Array) -> Array:
    """Convert origin-first `maps` (..., z, y, x) to the centered layout."""
    return np.fft.fftshift(maps, axes=MAP_AXES)


def uncenter_origin(maps: Array) -> Array:
    """Convert centered `maps` (..., z, y, x) to the origin-first layout."""
    return np.fft.ifftshift(maps, axes=MAP_AXES)


def interpolate_onto_grid(
    values: Array, spacing: Array | float, grid: VolumeGrid, offset: Array | float = 0.0
) -> Array:
    """Interpolate a map with any shape and voxel spacing onto `grid`.

    The sinc interpolation is limited to the lower of the two Nyquist frequencies on each axis,
    and preserves voxel values.

    Parameters
    ----------
    values : (z, y, x)
        Centered map.
    spacing : float or (3,)
        Its voxel spacing (x, y, z), in box units of `grid`.
    grid : VolumeGrid
        Target grid.
    offset : float or (3,)
        Position (x, y, z) of its central voxel on `grid`, in box units.

    Returns
    -------
    (z, y, x) float32
        Centered map.
    """
    spacings, offsets = (np.broadcast_to(vector, 3)[::-1] for vector in (spacing, offset))
    target = (np.arange(grid.size) - grid.size // 2) / grid.size
    for axis in MAP_AXES[-grid.dimensions :]:
        step, length = spacings[axis], values.shape[axis]
        bandwidth = min(1 / step, grid.size)
        source = offsets[axis] + step * (np.arange(length) - length // 2)
        weights = np.sinc(bandwidth * (target[:, None] - source)) * bandwidth * step
        values = np.moveaxis(np.tensordot(weights, values, (1, axis)), 0, axis)
    return values.astype(np.float32)
