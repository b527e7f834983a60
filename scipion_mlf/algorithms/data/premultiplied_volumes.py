"""Subtomograms that are given as CTF-weighted sums over their tilt images (Zivanov et al. 2022).

With the tilt images X and their CTFs C, the likelihood depends on the data only through D = Σ C X
and W = Σ C² at each 3D frequency. D / √W has noise of constant variance and the transfer function
√W, so it is an ordinary subtomogram with a 3D CTF.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable

import numpy as np

from ..backend.kernels import Array
from ..imaging.fourier import FourierSampling

_MIN_RELATIVE_WEIGHT = 0.1  # of the shell's mean; below it, interpolation errors exceed the noise


@dataclass(frozen=True)
class PremultipliedVolumes:
    """The images and the transfer function of N such subtomograms.

    Attributes
    ----------
    read_sums, read_weights : callable
        Map a particle index and a sampling to D and to W, both (P,).
    sampling
        All Fourier coefficients of the volumes.
    defocus : (N,)
        Mean defocus in Å, for reports only.
    """

    read_sums: Callable[[int, FourierSampling], Array]
    read_weights: Callable[[int, FourierSampling], Array]
    sampling: FourierSampling
    defocus: Array

    def evaluate_transfer(
        self, particle_indices: Array, sampling: FourierSampling, pixel_size: float
    ) -> Array:
        """Return √W, (len(particle_indices), P), and 0 where W is negligible."""
        weights = np.array([self.read_weights(i, sampling) for i in particle_indices], np.float32)
        limits = _MIN_RELATIVE_WEIGHT * sampling.average_shells(weights)[:, sampling.shell_indices]
        return np.sqrt(np.where(weights > limits, weights, 0))

    def read_volumes(self, particle_indices: Array) -> Array:
        """Return the centred volumes (n, z, y, x) of D / √W."""
        transfer = self.evaluate_transfer(particle_indices, self.sampling, 0)
        sums = np.array([self.read_sums(i, self.sampling) for i in particle_indices], np.complex64)
        return self.sampling.compute_inverse_fft(sums / np.where(transfer > 0, transfer, np.inf))
