"""Trilinear extraction of central slices from Fourier volumes, and its adjoint, insertion.

A volume is a half spectrum of shape (depth, size, size // 2 + 1) with axes (z, y, x) and the zero
frequency first; a 2D class average has a depth of 1. Kernels take volumes flattened, with that
shape as a separate tuple. They process `CHUNK_SIZE` points at a time in a per-thread workspace,
so that every loop vectorises except the one that accesses the volume.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backend.kernels import CHUNK_SIZE, Array, PortableKernel, kernel
from ..backend.lanes import (
    add_to_voxel,
    copy_complex_pair,
    floor,
    iterate_chunks,
    iterate_items,
    local_array,
    make_scratch_dtype,
)
from .vector3 import dot_product, get_row

# Python literals would promote float32 arithmetic to float64.
ZERO, ONE = np.float32(0), np.float32(1)

# The x axis is contiguous, so a point's eight neighbours are two adjacent voxels in four rows.
INTERPOLATION_WORKSPACE = make_scratch_dtype(
    ("fraction", np.float32, (3, CHUNK_SIZE)),  # x, y and z from the lowest neighbour, in voxels
    ("sign", np.float32, (CHUNK_SIZE,)),  # -1 if x < 0, where the Friedel mate is used; otherwise 1
    ("row_offsets", np.uint32, (4, CHUNK_SIZE)),  # flat index of the first neighbour in each row
    ("corners", np.complex64, (4, 2 * CHUNK_SIZE)),  # the two neighbours' values in each row
    ("value", np.float32, (2, CHUNK_SIZE)),  # real and imaginary part
    ("gradient", np.float32, (6, CHUNK_SIZE)),  # of each part along x, y and z, per voxel
)


@kernel
def locate_chunk(
    workspace: Any, frequencies: Array, start: int, matrix: Array, depth: int, size: int
) -> None:
    """Find the neighbouring voxels of `matrix @ frequencies[:, start : start + CHUNK_SIZE]`.

    Parameters
    ----------
    workspace : INTERPOLATION_WORKSPACE
        Receives `fraction`, `sign` and `row_offsets`.
    frequencies : (3, P) float32
        Spatial frequencies (x, y, z) in the image frame, in cycles per box.
    start
        Index of the chunk's first frequency.
    matrix : (3, 3) float32
        Rotation from the image frame to the volume frame, times the volume's padding factor.
    depth, size
        Lengths of the volume's z and y axes.
    """
    kx, ky, kz = frequencies[0, start:], frequencies[1, start:], frequencies[2, start:]
    x_row, y_row, z_row = get_row(matrix, 0), get_row(matrix, 1), get_row(matrix, 2)
    if depth == 1:  # Rounding errors in a mirroring rotation would move points off the plane.
        z_row = ZERO, ZERO, ZERO
    z_period, y_period = np.float32(depth), np.float32(size)
    y_stride = np.int32(size // 2 + 1)
    z_stride = np.int32(size * y_stride)
    fraction, row_offsets = workspace.fraction, workspace.row_offsets
    for i in range(CHUNK_SIZE):
        frequency = kx[i], ky[i], kz[i]
        x = dot_product(frequency, x_row)
        sign = -ONE if x < 0 else ONE
        x, y, z = (
            sign * x,
            sign * dot_product(frequency, y_row),
            sign * dot_product(frequency, z_row),
        )
        x0, y0, z0 = floor(x), floor(y), floor(z)
        workspace.sign[i] = sign
        fraction[0, i], fraction[1, i], fraction[2, i] = x - x0, y - y0, z - z0
        y0_offset = np.int32(np.int32(x0) + _wrap_index(y0, y_period) * y_stride)
        y1_offset = np.int32(np.int32(x0) + _wrap_index(y0 + ONE, y_period) * y_stride)
        z0_offset = np.int32(_wrap_index(z0, z_period) * z_stride)
        z1_offset = np.int32(_wrap_index(z0 + ONE, z_period) * z_stride)
        row_offsets[0, i], row_offsets[1, i] = z0_offset + y0_offset, z0_offset + y1_offset
        row_offsets[2, i], row_offsets[3, i] = z1_offset + y0_offset, z1_offset + y1_offset


@kernel
def _wrap_index(coordinate: Any, period: Any) -> Any:
    """Return `coordinate` modulo `period`, for a coordinate in [-period, 2 period)."""
    coordinate = coordinate + period if coordinate < 0 else coordinate
    return np.int32(coordinate if coordinate < period else coordinate - period)


@kernel
def interpolate_chunk(workspace: Any, volume: Array, depth: int) -> None:
    """Set `workspace.value` and `workspace.gradient` at the points from `locate_chunk`.

    `volume` is one flattened complex64 half spectrum. If `depth` is 1, the z gradient is invalid.
    """
    corners, fraction, gradient = workspace.corners, workspace.fraction, workspace.gradient
    for first_row in range(0, 4, 2):
        lower, upper = corners[first_row], corners[first_row + 1]
        if first_row > 0 and depth == 1:
            for i in range(2 * CHUNK_SIZE):
                lower[i] = upper[i] = 0
        else:
            for i in range(CHUNK_SIZE):
                copy_complex_pair(volume, workspace.row_offsets[first_row, i], lower, 2 * i)
                copy_complex_pair(volume, workspace.row_offsets[first_row + 1, i], upper, 2 * i)
    for i in range(CHUNK_SIZE):
        j = 2 * i
        c0, c1, c2, c3 = corners[0, j], corners[0, j + 1], corners[1, j], corners[1, j + 1]
        c4, c5, c6, c7 = corners[2, j], corners[2, j + 1], corners[3, j], corners[3, j + 1]
        position = fraction[0, i], fraction[1, i], fraction[2, i]
        sign = workspace.sign[i]
        real = c0.real, c1.real, c2.real, c3.real, c4.real, c5.real, c6.real, c7.real
        value, dx, dy, dz = _evaluate_trilinear(position, real)
        workspace.value[0, i] = value
        gradient[0, i], gradient[1, i], gradient[2, i] = sign * dx, sign * dy, sign * dz
        imaginary = c0.imag, c1.imag, c2.imag, c3.imag, c4.imag, c5.imag, c6.imag, c7.imag
        value, dx, dy, dz = _evaluate_trilinear(position, imaginary)
        workspace.value[1, i] = sign * value
        gradient[3, i], gradient[4, i], gradient[5, i] = dx, dy, dz


@kernel
def _evaluate_trilinear(position: Any, corners: Any) -> Any:
    """Return the value and the x, y and z derivatives in a unit cube; x is fastest in `corners`."""
    x, y, z = position
    c0, c1, c2, c3, c4, c5, c6, c7 = corners
    dx0, dx1, dx2, dx3 = c1 - c0, c3 - c2, c5 - c4, c7 - c6
    v0, v1, v2, v3 = c0 + x * dx0, c2 + x * dx1, c4 + x * dx2, c6 + x * dx3
    lower, upper = v0 + y * (v1 - v0), v2 + y * (v3 - v2)
    dx_lower, dx_upper = dx0 + y * (dx1 - dx0), dx2 + y * (dx3 - dx2)
    dy = v1 - v0 + z * (v3 - v2 - v1 + v0)
    return lower + z * (upper - lower), dx_lower + z * (dx_upper - dx_lower), dy, upper - lower


@PortableKernel
def extract_slices(
    volumes: Array,
    volume_shape: tuple[int, ...],
    volume_indices: Array,
    matrices: Array,
    frequencies: Array,
    slices: Array,
) -> None:
    """Interpolate volume `volume_indices[n]` at `matrices[n] @ frequencies` into `slices[n]`.

    Parameters
    ----------
    volumes : (K, V) complex64
        Flattened half spectra, each of `volume_shape`.
    volume_indices : (N,) int
    matrices : (N, 3, 3) float32
        Rotations from the image frame to the volume frame, times the padding factor.
    frequencies : (3, at least P) float32
        Spatial frequencies in cycles per box.
    slices : (N, 2 P) float32
        Output, with interleaved real and imaginary parts. P is a multiple of `CHUNK_SIZE`.
    """
    workspace = local_array(1, INTERPOLATION_WORKSPACE)[0]
    depth, size, _ = volume_shape
    for n in iterate_items(len(slices)):
        for start in iterate_chunks(0, slices.shape[1] // 2):
            locate_chunk(workspace, frequencies, start, matrices[n], depth, size)
            interpolate_chunk(workspace, volumes[volume_indices[n]], depth)
            chunk = slices[n, 2 * start :]
            for i in range(CHUNK_SIZE):
                chunk[2 * i], chunk[2 * i + 1] = workspace.value[0, i], workspace.value[1, i]


@PortableKernel
def insert_slices(
    accumulators: Array,
    volume_shape: tuple[int, ...],
    volume_indices: Array,
    matrices: Array,
    frequencies: Array,
    values: Array,
    weights: Array,
    bands: Array,
) -> None:
    """Add slices and their weights to Fourier accumulators: the adjoint of `extract_slices`.

    Parameters
    ----------
    accumulators : (copies, K, 4 V) float32
        Flattened volumes of `volume_shape`, updated in place. Each of the V voxels holds a real
        part, an imaginary part, a weight and one value of padding.
    volume_indices : (N,) int
        A slice with the index -1 is skipped.
    matrices : (N, G, 3, 3) float32
        The G symmetry-equivalent rotations at which each slice is inserted.
    frequencies : (3, P) float32
        Spatial frequencies in cycles per box. P is a multiple of `CHUNK_SIZE`.
    values : (N, P) complex64
    weights : (N, P) float32
    bands : (n, 3) int
        The start and stop of each range of coefficients to insert, and the copy that receives it.
        A band of all slices is inserted before the next, so that its voxels stay in the cache.
    """
    workspace = local_array(1, INTERPOLATION_WORKSPACE)[0]
    depth, size, _ = volume_shape
    for item in iterate_items(len(bands) * len(values)):
        band, n = item // len(values), item % len(values)
        if volume_indices[n] < 0:
            continue
        sums, stop = accumulators[bands[band, 2], volume_indices[n]], bands[band, 1]
        for operator in range(matrices.shape[1]):
            for start in iterate_chunks(bands[band, 0], stop):
                locate_chunk(workspace, frequencies, start, matrices[n, operator], depth, size)
                chunk = values[n, start:], weights[n, start:]
                _scatter_chunk(workspace, sums, chunk, min(stop - start, CHUNK_SIZE), depth)


@kernel
def _scatter_chunk(workspace: Any, sums: Array, chunk: Any, count: int, depth: int) -> None:
    """Add the first `count` of a chunk's (values, weights) to the voxels from `locate_chunk`."""
    values, weights = chunk
    for i in range(count):
        x, y, z = workspace.fraction[0, i], workspace.fraction[1, i], workspace.fraction[2, i]
        real, imaginary, weight = values[i].real, values[i].imag * workspace.sign[i], weights[i]
        left = (ONE - x) * real, (ONE - x) * imaginary, (ONE - x) * weight
        right = x * real, x * imaginary, x * weight
        for row in range(4):
            if row < 2 or depth > 1:
                index = 4 * np.intp(workspace.row_offsets[row, i])
                row_weight = (y if row & 1 else ONE - y) * (z if row & 2 else ONE - z)
                add_to_voxel(sums, index, row_weight, left)
                add_to_voxel(sums, index + 4, row_weight, right)
