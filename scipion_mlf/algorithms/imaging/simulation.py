"""Synthetic maps and particle images."""

from __future__ import annotations

import numpy as np

from ..backend.kernels import Array
from .ctf import Ctf
from .fourier import VolumeGrid, get_fourier_sampling, get_max_shell
from .poses import Poses


class GaussianPhantom:
    """A sum of identical Gaussians of unit integral, whose projections have a closed form.

    Adding two phantoms joins their centers, and keeps the first one's `sigma`.

    Attributes
    ----------
    centers : (M, 3)
        Positions (x, y, z), in box units.
    sigma : float
        Standard deviation, in box units.
    """

    def __init__(self, centers: Array, sigma: float) -> None:
        self.centers = centers
        self.sigma = sigma

    @classmethod
    def create_random_cluster(
        cls, rng: np.random.Generator, center: Array, radius: float, count: int
    ) -> GaussianPhantom:
        """Draw `count` Gaussians uniformly within `radius` of `center` (3,), in box units."""
        directions = rng.standard_normal((count, 3))
        lengths = radius * np.cbrt(rng.random(count)) / np.linalg.norm(directions, axis=1)
        return cls(center + directions * lengths[:, None], sigma=0.02)

    @classmethod
    def create_random_molecule(cls, rng: np.random.Generator) -> GaussianPhantom:
        """Draw an asymmetric molecule of eight domains, with a radius of about 0.35 box units."""
        domain_centers = cls.create_random_cluster(rng, np.zeros(3), 0.26, 8).centers
        domain_centers -= domain_centers.mean(axis=0) / 2
        domains = [cls.create_random_cluster(rng, center, 0.09, 14) for center in domain_centers]
        return sum(domains[1:], domains[0])

    def __add__(self, other: GaussianPhantom) -> GaussianPhantom:
        return GaussianPhantom(np.concatenate([self.centers, other.centers]), self.sigma)

    def render_volume(self, box_size: int) -> Array:
        """Return the origin-first map (z, y, x), in which each Gaussian sums to 1."""
        axis = VolumeGrid(box_size, 3).coordinates[2].ravel()
        x, y, z = np.exp(-0.5 * ((axis - self.centers.T[..., None]) / self.sigma) ** 2)
        integral = (np.sqrt(2 * np.pi) * self.sigma * box_size) ** 3
        return (np.einsum("mz,my,mx->zyx", z, y, x, optimize=True) / integral).astype(np.float32)

    def compute_projection_spectra(self, poses: Poses, box_size: int) -> Array:
        """Return the exact Fourier coefficients (N, P) of the projections, up to Nyquist."""
        sampling = get_fourier_sampling(box_size, get_max_shell(box_size))
        positions = box_size * (self.centers @ poses.rotations[:, :, :2]) - poses.origins[:, None]
        zeros = np.zeros((len(positions), len(sampling)), np.complex64)
        total = sum(
            (sampling.compute_shift_phases(-position) for position in positions.swapaxes(0, 1)),
            zeros,
        )
        squared_frequencies = np.sum(sampling.frequencies**2, axis=0)
        return total * np.exp(np.float32(-2 * (np.pi * self.sigma) ** 2) * squared_frequencies)


def simulate_images(
    rng: np.random.Generator, spectra: Array, ctf: Ctf, box_size: int, pixel_size: float, snr: float
) -> Array:
    """Apply CTFs and add Gaussian noise, half of whose variance is modulated by the CTF.

    Parameters
    ----------
    rng : numpy.random.Generator
        Source of the noise.
    spectra : (N, P) complex
        Coefficients of the projections, up to Nyquist.
    ctf : Ctf
        One CTF for each projection.
    box_size : int
        Image edge in pixels.
    pixel_size : float
        Pixel size in Å.
    snr : float
        Variance of the signal over the variance of the noise, across the whole box.

    Returns
    -------
    (N, box_size, box_size)
        Centered images, on the intensity scale of `spectra`.
    """
    sampling = get_fourier_sampling(box_size, get_max_shell(box_size))
    transfer = ctf.evaluate_transfer(np.arange(len(spectra)), sampling, pixel_size)
    signal = sampling.compute_inverse_fft(spectra * transfer)
    ice_noise, shot_noise = rng.standard_normal((2, *signal.shape), np.float32)
    ice_noise = sampling.compute_inverse_fft(sampling.compute_fft(ice_noise) * transfer)
    noise = ice_noise / ice_noise.std() + shot_noise
    return signal + noise * np.float32(signal.std() / np.sqrt(2 * snr))
