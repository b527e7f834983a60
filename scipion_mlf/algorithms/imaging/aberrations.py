"""Higher-order aberrations and anisotropic magnification, as RELION defines them.

See Zivanov, Nakane and Scheres (2020). An image's coefficient at the frequency k belongs to the
specimen's frequency s = M k. Zernike polynomials take s in 1/Å, without normalisation. Even ones
change the CTF, and odd ones multiply the coefficient by exp(i φ(s)).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice
from typing import Callable

import numpy as np
import scipy.fft
from scipy.special import eval_jacobi

from ..backend.kernels import Array
from .fourier import FourierSampling, get_fft_coordinates, get_max_shell

BEAM_TILT_TERM_COUNT = 5  # odd polynomials, up to coma along x


def evaluate_zernike_basis(sx: Array, sy: Array, term_count: int, is_odd: bool) -> Array:
    """Return the first odd or even polynomials (term_count, ...), ordered by n and then by m."""
    radius, angle = np.hypot(sx, sy, dtype=float), np.arctan2(sy, sx)
    orders = ((n, m) for n in count(int(is_odd), 2) for m in range(-n, n + 1, 2))
    terms = []
    for n, m in islice(orders, term_count):
        degree = (n - abs(m)) // 2
        radial = radius ** abs(m) * eval_jacobi(degree, 0, abs(m), 2 * radius**2 - 1)
        terms.append(radial * (np.cos(m * angle) if m >= 0 else np.sin(-m * angle)))
    return np.array(terms, np.float32)


@lru_cache(maxsize=8)
def get_even_basis(sampling: FourierSampling, pixel_size: float, term_count: int) -> Array:
    """Return the even polynomials (term_count, P) of `sampling`, on its backend."""
    sx, sy = sampling.host.frequencies / (sampling.box_size * pixel_size)
    return sampling.backend.to_device(evaluate_zernike_basis(sx, sy, term_count, is_odd=False))


def convert_beam_tilt(milliradians: Array, cs_mm: Array, wavelength: Array) -> Array:
    """Return the odd coefficients (N, 5) of the phase -2π Cs λ² s² (s · tilt).

    `milliradians` (N, 2) are the tilts along x and y, and `wavelength` (N,) is in Å.
    """
    x, y = -2e4 * np.pi / 3 * cs_mm * wavelength**2 * milliradians.T
    # The coma polynomials include a shift, which the first two terms cancel.
    return np.column_stack([2 * y, 2 * x, 0 * x, y, x])


@dataclass(frozen=True)
class CorrectingReader:
    """Reads images, and removes their anisotropic magnification and odd aberrations.

    Every later step can then take the image as a projection times a real CTF.

    Attributes
    ----------
    read_uncorrected : callable
        Maps particle indices (n,) to a new float32 array of centered images (n, y, x).
    pixel_size : float
        In Å.
    magnification : (N, 2, 2), optional
        The matrices M, which act on (x, y).
    odd_coefficients : (N, terms) float32, optional
        Coefficients of the phase φ, in radians.
    """

    read_uncorrected: Callable[[Array], Array]
    pixel_size: float
    magnification: Array | None
    odd_coefficients: Array | None

    def __call__(self, particle_indices: Array) -> Array:
        images = self.read_uncorrected(particle_indices)
        for image, index in zip(images, particle_indices):
            if self.magnification is not None:
                image[:] = _transform_image(image, self.magnification[index].T)
            if self.odd_coefficients is not None:
                coefficients = tuple(self.odd_coefficients[index].tolist())
                phasors = _compute_phase_correction(len(image), self.pixel_size, coefficients)
                image[:] = scipy.fft.irfft2(scipy.fft.rfft2(image) * phasors, image.shape)
        return images


@lru_cache(maxsize=64)
def _compute_phase_correction(
    box_size: int, pixel_size: float, coefficients: tuple[float, ...]
) -> Array:
    """Return exp(-i φ) (y, x // 2 + 1), and 1 at Nyquist, where a phase would lose power."""
    basis = _get_odd_basis(box_size, pixel_size, len(coefficients))
    phases = np.tensordot(np.array(coefficients, np.float32), basis, 1)
    if box_size % 2 == 0:
        phases[box_size // 2] = phases[:, -1] = 0
    return np.cos(phases) - np.complex64(1j) * np.sin(phases)


@lru_cache(maxsize=2)
def _get_odd_basis(box_size: int, pixel_size: float, term_count: int) -> Array:
    axis = get_fft_coordinates(box_size) / (box_size * pixel_size)
    sx = np.abs(axis[: box_size // 2 + 1])
    return evaluate_zernike_basis(sx, axis[:, None], term_count, is_odd=True)


def _transform_image(image: Array, matrix: Array) -> Array:
    """Return the image (y, x) whose value at r is that of `image` at `matrix` r.

    It makes one pass along each axis (Catmull and Smith 1980), and each evaluates the rows'
    Fourier series, so no frequency is attenuated.
    """
    (a, b), (c, d) = matrix.tolist()
    return _resample_rows(_resample_rows(image, a - b * c / d, b / d).T, d, c).T


def _resample_rows(image: Array, scale: float, shear: float) -> Array:
    """Return the values of the centered, periodic `image` at (`scale` x + `shear` y, y)."""
    shifts, synthesis = _make_row_operators(len(image), scale, shear)
    spectra = scipy.fft.rfft(np.ascontiguousarray(image))[:, : shifts.shape[1]] * shifts
    return spectra.view(np.float32) @ synthesis


@lru_cache(maxsize=64)
def _make_row_operators(size: int, scale: float, shear: float) -> tuple[Array, Array]:
    """Return each row's phasors (size, F), and the real matrix (2 F, size) of the series."""
    frequencies = 2 * np.pi / size * np.arange(get_max_shell(size) + 1)
    positions = np.arange(size) - size // 2
    shifts = np.exp(1j * np.outer(shear * positions + size // 2, frequencies))
    angles = np.outer(frequencies, scale * positions)
    weights = np.where(frequencies, 2, 1)[:, None, None] / size
    synthesis = weights * np.stack([np.cos(angles), -np.sin(angles)], axis=1)
    return shifts.astype(np.complex64), synthesis.reshape(-1, size).astype(np.float32)
