"""The sums D and W of `premultiplied_volumes`, from a particle's tilt images.

Each tilt supplies the 3D frequencies within half a voxel of its plane. There are as many of those
as the image has coefficients, so their noise stays independent. Linear interpolation would spread
each coefficient over eight voxels, and the likelihood would count it about three times.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..backend.kernels import Array
from ..imaging.ctf import Ctf
from ..imaging.fourier import FourierSampling, get_fourier_sampling, get_max_shell

_PADDING = 3  # the nearest coefficient is then much closer within the plane than across it


class _Samples(NamedTuple):
    """The M pairs of a tilt and a 3D frequency near its plane."""

    plane: FourierSampling  # of the padded images
    plane_indices: tuple[Array, Array]  # of the tilt, and of the coefficient in `plane`
    volume_indices: Array
    is_conjugate: Array


@dataclass(frozen=True)
class TiltImages:
    """The geometry and the CTFs of one particle's T tilt images.

    Attributes
    ----------
    projections : (T, 3, 3)
        Rotations from the subtomogram's frame to each image's, in which the beam runs along z.
    doses : (T,)
        Exposure before each image in electrons per Å², for the weights of Grant and Grigorieff
        (2015).
    pixel_size
        In Å.
    is_premultiplied
        Whether the images were multiplied by their dose-weighted CTFs.
    """

    projections: Array
    ctf: Ctf
    doses: Array
    pixel_size: float
    is_premultiplied: bool

    def sum_weights(self, sampling: FourierSampling) -> Array:
        """Return W (P,)."""
        samples = self._locate_samples(sampling)
        weights = self._evaluate_transfer(samples.plane)[samples.plane_indices] ** 2
        return np.bincount(samples.volume_indices, weights, len(sampling))

    def sum_images(self, images: Array, sampling: FourierSampling) -> Array:
        """Return D (P,) for the centred `images` (T, y, x)."""
        samples = self._locate_samples(sampling)
        size, padded_size = sampling.box_size, samples.plane.box_size
        before = padded_size // 2 - size // 2
        margins = [(0, 0)] + [(before, padded_size - size - before)] * 2
        centered = images - images.mean(axis=(1, 2), keepdims=True)
        spectra = samples.plane.compute_fft(np.pad(centered, margins))
        if not self.is_premultiplied:
            spectra *= self._evaluate_transfer(samples.plane)
        values = spectra[samples.plane_indices]
        real, imaginary = (
            np.bincount(samples.volume_indices, part, len(sampling))
            for part in (values.real, np.where(samples.is_conjugate, -values.imag, values.imag))
        )
        return real + 1j * imaginary

    def _evaluate_transfer(self, plane: FourierSampling) -> Array:
        """Return the dose-weighted CTFs (T, len(plane))."""
        frequency = np.hypot(*plane.frequencies) / np.float32(plane.box_size * self.pixel_size)
        critical_dose = 0.245 * np.maximum(frequency, 1e-6) ** -1.665 + 2.81
        values = self.ctf.evaluate_transfer(np.arange(len(self.doses)), plane, self.pixel_size)
        return values * np.exp(self.doses[:, None].astype(np.float32) / (-2 * critical_dose))

    def _locate_samples(self, sampling: FourierSampling) -> _Samples:
        size = _PADDING * sampling.box_size
        max_shell = min(_PADDING * (sampling.max_shell + 1), get_max_shell(size))
        plane = get_fourier_sampling(size, max_shell)
        points = sampling.points[:, : sampling.coefficient_count]
        projections = self.projections.astype(np.float32)
        tilts, volume_indices = np.nonzero(np.abs(projections[:, 2] @ points) < 0.5)
        frequencies = np.einsum("mij,jm->im", projections[tilts, :2], points[:, volume_indices])
        kx, ky = np.rint(_PADDING * frequencies).astype(int)
        is_conjugate = (kx < 0) | ((kx == 0) & (ky < 0))
        kx, ky = np.where(is_conjugate, -1, 1) * [kx, ky]
        positions = np.full((size, size // 2 + 2), -1)
        x, y = plane.frequencies[:, : plane.coefficient_count].astype(int)
        positions[y, x] = np.arange(plane.coefficient_count)
        plane_indices = positions[ky, kx]
        is_inside = plane_indices >= 0
        return _Samples(
            plane,
            (tilts[is_inside], plane_indices[is_inside]),
            volume_indices[is_inside],
            is_conjugate[is_inside],
        )
