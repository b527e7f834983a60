"""The residuals that small errors in pose, scale, B-factor and defocus leave in an image.

Each has a known shape. Real data sets have all of them, and a large set would otherwise support a
class for each.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..backend.kernels import CHUNK_SIZE, Array, kernel
from ..backend.lanes import local_array
from ..imaging.fourier import FourierSampling
from ..imaging.interpolation import INTERPOLATION_WORKSPACE, interpolate_chunk, locate_chunk
from ..imaging.projection import Projector
from ..imaging.vector3 import cross_product, dot_product, get_column

_RIDGE = 1e-3  # of each vector's squared length; some of the vectors are nearly parallel


class NuisanceBasis(NamedTuple):
    """The n derivatives of each of B predicted images.

    They are for the scale, the B-factor (times a constant), a step of the defocus, the rotation
    about each image axis in radians, and each coordinate of the origin in boxes / 2π.
    """

    vectors: Array  # (B, n, 2 P) float32, with interleaved real and imaginary parts
    inverse_grams: Array  # (B, n, n), regularised

    def remove_from(self, values: Array) -> Array:
        """Return `values` (B, M, P) less their ridge regression on the vectors."""
        real_values = np.ascontiguousarray(values).view(np.float32)
        coefficients = real_values @ self.vectors.swapaxes(1, 2) @ self.inverse_grams
        fit = coefficients @ self.vectors
        return np.subtract(real_values, fit, out=fit).view(np.complex64)


def linearize_predictions(
    projector: Projector,
    sampling: FourierSampling,
    labels: Array,
    rotations: Array,
    transfer: Array,
    transfer_change: Array,
    free_axis_mask: Array,
) -> tuple[Array, NuisanceBasis]:
    """Return the predictions (B, P), `transfer` times the slices, and their nuisance basis.

    Parameters
    ----------
    labels, rotations
        (B,) and (B, 3, 3): the map and orientation of each slice.
    transfer, transfer_change : (B, P) float32
        The whitened transfer function, and its change with the defocus.
    free_axis_mask : (3,)
        1 for each image axis about which the pose may rotate, else 0.
    """
    vectors = np.empty((len(labels), 6 + sampling.dimensions, 2 * len(sampling)), np.float32)
    _fill_derivatives(
        *projector.flat_spectra_and_shape,
        labels.astype(np.intp),
        rotations * np.float32(projector.padding),
        sampling.points,
        transfer,
        transfer_change,
        vectors,
    )
    vectors[:, 3 + np.flatnonzero(free_axis_mask == 0)] = 0
    grams = (vectors @ vectors.swapaxes(1, 2)).astype(float)
    diagonals = np.einsum("bnn->bn", grams)  # a view
    # The regression does not use a vector of zeros, so any positive entry serves for it.
    diagonals[:] = np.where(diagonals > 0, (1 + _RIDGE) * diagonals, 1)
    basis = NuisanceBasis(vectors, np.linalg.inv(grams).astype(np.float32))
    return vectors[:, 0].view(np.complex64), basis


@kernel
def _fill_derivatives(
    volumes: Array,
    volume_shape: tuple[int, ...],
    labels: Array,
    matrices: Array,
    frequencies: Array,
    transfers: Array,
    transfer_changes: Array,
    vectors: Array,
) -> None:
    """Fill `NuisanceBasis.vectors`. One interpolation gives both a slice and its gradient."""
    workspace = local_array(1, INTERPOLATION_WORKSPACE)[0]
    value, gradient = workspace.value, workspace.gradient
    depth, size, _ = volume_shape
    for n in range(len(labels)):
        matrix = matrices[n]
        x_axis, y_axis, z_axis = get_column(matrix, 0), get_column(matrix, 1), get_column(matrix, 2)
        for start in range(0, transfers.shape[1], CHUNK_SIZE):
            locate_chunk(workspace, frequencies, start, matrix, depth, size)
            interpolate_chunk(workspace, volumes[labels[n]], depth)
            kx, ky, kz = frequencies[0, start:], frequencies[1, start:], frequencies[2, start:]
            t, change = transfers[n, start:], transfer_changes[n, start:]
            scale, blur, defocus = (
                vectors[n, 0, 2 * start :],
                vectors[n, 1, 2 * start :],
                vectors[n, 2, 2 * start :],
            )
            for i in range(CHUNK_SIZE):
                squared_frequency = kx[i] * kx[i] + ky[i] * ky[i] + kz[i] * kz[i]
                for part in range(2):
                    scale[2 * i + part] = t[i] * value[part, i]
                    blur[2 * i + part] = t[i] * value[part, i] * squared_frequency
                    defocus[2 * i + part] = change[i] * value[part, i]
            about_x, about_y, about_z = (
                vectors[n, 3, 2 * start :],
                vectors[n, 4, 2 * start :],
                vectors[n, 5, 2 * start :],
            )
            for i in range(CHUNK_SIZE):
                for part in range(2):
                    row = 3 * part
                    slope = gradient[row, i], gradient[row + 1, i], gradient[row + 2, i]
                    x, y, z = cross_product(
                        (kx[i] * t[i], ky[i] * t[i], kz[i] * t[i]),
                        (
                            dot_product(slope, x_axis),
                            dot_product(slope, y_axis),
                            dot_product(slope, z_axis),
                        ),
                    )
                    about_x[2 * i + part], about_y[2 * i + part], about_z[2 * i + part] = x, y, z
            for axis in range(vectors.shape[1] - 6):
                k, shift = frequencies[axis, start:], vectors[n, 6 + axis, 2 * start :]
                for i in range(CHUNK_SIZE):
                    shift[2 * i] = -k[i] * t[i] * value[1, i]
                    shift[2 * i + 1] = k[i] * t[i] * value[0, i]
