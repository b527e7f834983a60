"""The contrast transfer function (CTF), in RELION's convention."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np

from ..backend.kernels import Array
from .aberrations import get_even_basis
from .fourier import FourierSampling

# This is added to CTF². RELION premultiplies in a larger box, which leaves noise at the CTF zeros.
_PREMULTIPLIED_NOISE_FLOOR = np.float32(0.03)


def compute_wavelength(kilovolts: Array | float) -> Array:
    """Return the relativistic wavelength of the electrons, in Å."""
    volts = 1e3 * np.asarray(kilovolts)
    return 12.2643247 / np.sqrt(volts * (1 + 0.978466e-6 * volts))


class TransferFunction(Protocol):
    """A transfer function for each particle. An exact 0 marks an unmeasured coefficient."""

    @property
    def defocus(self) -> Array:
        """The mean defocus (N,) in Å, for reports."""

    def evaluate_transfer(
        self, particle_indices: Array, sampling: FourierSampling, pixel_size: float
    ) -> Array:
        """Return the values (len(particle_indices), P) for images with `pixel_size` in Å."""


@dataclass(frozen=True)
class Ctf:
    """The CTFs of N particles: amplitude · exp(-B s² / 4) · sin χ, with s in 1/Å.

    Protein is white where the CTF is positive. Indexing selects particles.

    Attributes
    ----------
    phase_terms : (N, 5) float32
        Coefficients of s², s² cos 2θ, s² sin 2θ, s⁴ and 1 in the phase χ, in radians.
    b_factor : (N,) float32
        B in Å².
    amplitude : (N,) float32
        Scale factor.
    phase_flipped : (N,) bool
        Whether the image was multiplied by the sign of its CTF.
    defocus : (N,)
        Mean defocus in Å, for reports only.
    premultiplied : (N,) bool
        Whether the image was multiplied by its CTF.
    even_zernike : (N, terms) float32
        Coefficients of RELION's even Zernike polynomials, whose sum is subtracted from χ.
    """

    phase_terms: Array
    b_factor: Array
    amplitude: Array
    phase_flipped: Array
    defocus: Array
    premultiplied: Array
    even_zernike: Array

    @classmethod
    def from_optics(
        cls,
        defocus_u: Array,
        defocus_v: Array,
        defocus_angle: Array | float,
        kilovolts: Array | float,
        cs_mm: Array | float,
        amplitude_contrast: Array | float,
        phase_shift: Array | float = 0.0,
        b_factor: Array | float = 0.0,
        amplitude: Array | float = 1.0,
        phase_flipped: Array | bool = False,
        premultiplied: Array | bool = False,
        even_zernike: Array | None = None,
    ) -> Ctf:
        """Create CTFs with χ = π λ Δf(θ) s² - π Cs λ³ s⁴ / 2 + phase shift + asin(contrast).

        Parameters
        ----------
        defocus_u, defocus_v : (N,)
            Principal defoci in Å; underfocus is positive.
        defocus_angle : float or (N,)
            Direction of `defocus_u` in degrees, from +x towards +y.
        kilovolts, cs_mm : float or (N,)
            Acceleration voltage in kV, and spherical aberration in mm.
        amplitude_contrast : float or (N,)
            Fraction from 0 to 1.
        phase_shift : float or (N,)
            Phase-plate shift in degrees.
        b_factor, amplitude, phase_flipped, premultiplied : scalar or (N,)
            As the attributes.
        even_zernike : (N, terms), optional
            As the attribute.
        """
        wavelength = compute_wavelength(kilovolts)
        astigmatism = np.pi * wavelength * (defocus_u - defocus_v) / 2
        terms = np.broadcast_arrays(
            np.pi * wavelength * (defocus_u + defocus_v) / 2,
            astigmatism * np.cos(2 * np.radians(defocus_angle)),
            astigmatism * np.sin(2 * np.radians(defocus_angle)),
            -np.pi / 2 * 1e7 * cs_mm * wavelength**3,
            np.radians(phase_shift) + np.arcsin(amplitude_contrast),
        )
        count = len(defocus_u)
        return cls(
            np.stack(terms, axis=1).astype(np.float32),
            np.full(count, b_factor, np.float32),
            np.full(count, amplitude, np.float32),
            np.full(count, phase_flipped, bool),
            (defocus_u + defocus_v) / 2,
            np.full(count, premultiplied, bool),
            (np.zeros((count, 0)) if even_zernike is None else even_zernike).astype(np.float32),
        )

    @classmethod
    def create_identity(cls, count: int) -> Ctf:
        """Create `count` CTFs equal to 1: pure amplitude contrast, without any aberration."""
        return cls.from_optics(np.zeros(count), np.zeros(count), 0, 300, 0, 1)

    def reset_to_identity(self, is_corrected: Array) -> Ctf:
        """Return a copy whose CTF equals 1 for the particles where `is_corrected` (N,) is true."""
        identity = replace(
            Ctf.create_identity(len(is_corrected)), even_zernike=0 * self.even_zernike
        )
        fields = zip(vars(identity).values(), vars(self).values())
        return Ctf(*(np.where(is_corrected, new.T, old.T).T.copy() for new, old in fields))

    def __getitem__(self, particle_indices: Array) -> Ctf:
        return Ctf(*(values[particle_indices] for values in vars(self).values()))

    def evaluate_transfer(
        self, particle_indices: Array, sampling: FourierSampling, pixel_size: float
    ) -> Array:
        """Return the values (len(particle_indices), P) for images with `pixel_size` in Å.

        They are |CTF| for a phase-flipped image, and CTF² times `compute_equalization` for a
        premultiplied one.
        """
        values = self._evaluate_optics(particle_indices, sampling, pixel_size)
        if self.premultiplied[particle_indices].any():
            is_premultiplied = sampling.backend.to_device(
                self.premultiplied[particle_indices, None]
            )
            factors = self.compute_equalization(particle_indices, sampling, pixel_size)
            values = np.where(is_premultiplied, values**2 * factors, values)
        return values

    def compute_equalization(
        self, indices: Array, sampling: FourierSampling, pixel_size: float
    ) -> Array:
        """Return factors (len(indices), P): about 1 / |CTF| if premultiplied, and otherwise 1.

        They make the noise of a premultiplied image independent of the CTF again, as the noise
        model assumes.
        """
        values = self._evaluate_optics(indices, sampling, pixel_size)
        factors = 1 / np.sqrt(values**2 + _PREMULTIPLIED_NOISE_FLOOR)
        is_premultiplied = sampling.backend.to_device(self.premultiplied[indices, None])
        return np.where(is_premultiplied, factors, np.float32(1))

    def _evaluate_optics(
        self, indices: Array, sampling: FourierSampling, pixel_size: float
    ) -> Array:
        sx, sy = sampling.frequencies / np.float32(sampling.box_size * pixel_size)
        s2 = sx * sx + sy * sy
        basis = np.stack([s2, sx * sx - sy * sy, 2 * sx * sy, s2 * s2, np.ones_like(s2)])
        to_device = sampling.backend.to_device
        values = to_device(self.phase_terms[indices]) @ basis
        if term_count := self.even_zernike.shape[1]:
            even_basis = get_even_basis(sampling, pixel_size, term_count)
            values -= to_device(self.even_zernike[indices]) @ even_basis
        np.sin(values, out=values)
        if self.phase_flipped[indices].any():
            values = np.where(to_device(self.phase_flipped[indices, None]), np.abs(values), values)
        if np.any(self.amplitude[indices] != 1):
            values *= to_device(self.amplitude[indices, None])
        if self.b_factor[indices].any():
            values *= np.exp(to_device(self.b_factor[indices, None]) * (-s2 / 4))
        return values
