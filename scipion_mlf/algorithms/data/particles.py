"""A particle data set: metadata in memory, and pixels read on demand."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Callable

import numpy as np

from ..backend.kernels import Array, in_batches
from ..imaging.ctf import Ctf, TransferFunction
from ..imaging.fourier import FourierSampling, get_fourier_sampling, get_max_shell
from ..imaging.masks import compute_pixel_radii
from ..imaging.noise_model import NoiseModel
from .filaments import Filaments

_PIXELS_PER_BATCH = 2**22
_BATCH_SIZE_RANGE = {2: (8, 128), 3: (1, 16)}  # particles, by dimensions


@dataclass(frozen=True)
class ParticleSource:
    """N particle images or subtomograms on one grid.

    Methods that take `particle_indices` (n,) return arrays with one row for each index.

    Attributes
    ----------
    box_size : int
        Image edge in pixels.
    pixel_size : float
        Pixel size in Å.
    read_raw_images : callable
        Maps particle indices to a new float32 array of centered images (n, box_size, box_size),
        or of volumes.
    ctf : TransferFunction
        The CTFs or missing wedges.
    optics_group, micrograph_index : (N,) int
        Zero-based indices.
    cv_fold_index : (N,) int
        Cross-validation fold, below `CV_FOLD_COUNT`. It also determines the half set.
    origins : (N, dimensions)
        Prior means of the origins (x, y[, z]), in pixels.
    normalization_factor : (N,) float32
        Factors that give all images the same noise level.
    cache : callable, optional
        A faster equivalent of `compute_fft`.
    dimensions : int
        2 for images, 3 for subtomograms.
    filaments : Filaments, optional
        Present if the particles are treated as helical segments.
    symmetry_copy_count : int
        Number of consecutive particles that share one image after symmetry expansion.
    passbands : (optics groups, shells) bool, optional
        False in the shells that a filter has removed.
    """

    box_size: int
    pixel_size: float
    read_raw_images: Callable[[Array], Array]
    ctf: TransferFunction
    optics_group: Array
    micrograph_index: Array
    cv_fold_index: Array
    origins: Array
    normalization_factor: Array
    cache: Callable[[Array, FourierSampling], Array] | None = None
    dimensions: int = 2
    filaments: Filaments | None = None
    symmetry_copy_count: int = 1
    passbands: Array | None = None

    def __len__(self) -> int:
        return len(self.cv_fold_index)

    @property
    def box_size_angstrom(self) -> float:
        """The box edge in Å. Shell s has a resolution of `box_size_angstrom` / s."""
        return self.box_size * self.pixel_size

    @property
    def batch_size(self) -> int:
        """The largest number of particles that are processed together."""
        image_count = _PIXELS_PER_BATCH // self.box_size**self.dimensions
        return int(np.clip(image_count, *_BATCH_SIZE_RANGE[self.dimensions]))

    @property
    def max_shell(self) -> int:
        """The highest shell in which any image has data."""
        if self.passbands is None:
            return get_max_shell(self.box_size)
        return int(np.flatnonzero(self.passbands.any(axis=0))[-1])

    def repeat_particles(self, copy_count: int) -> ParticleSource:
        """Return the data set with `copy_count` consecutive copies of each particle."""
        assert isinstance(self.ctf, Ctf)
        source_indices = np.arange(len(self)).repeat(copy_count)
        return replace(
            self,
            read_raw_images=lambda indices: self.read_raw_images(source_indices[indices]),
            ctf=self.ctf[source_indices],
            optics_group=self.optics_group[source_indices],
            micrograph_index=self.micrograph_index[source_indices],
            cv_fold_index=self.cv_fold_index[source_indices],
            origins=self.origins[source_indices],
            normalization_factor=self.normalization_factor[source_indices],
            symmetry_copy_count=copy_count,
        )

    def get_sampling(self, max_shell: int | None = None) -> FourierSampling:
        """Return the images' Fourier sampling up to `max_shell`, by default up to Nyquist."""
        max_shell = get_max_shell(self.box_size) if max_shell is None else max_shell
        return get_fourier_sampling(self.box_size, max_shell, self.dimensions)

    def split_batches(self, particle_indices: Array | None = None) -> list[Array]:
        """Split `particle_indices`, by default all, into batches of at most `batch_size`."""
        indices = np.arange(len(self)) if particle_indices is None else particle_indices
        return in_batches(indices, self.batch_size)

    def split_search_batches(self, particle_indices: Array, max_size: int) -> list[Array]:
        """Split into batches that keep filaments whole, whose segments share one polarity."""
        if self.filaments:
            return self.filaments.split_batches(particle_indices, max_size)
        return in_batches(particle_indices, max_size)

    def select_sample_indices(self, max_count: int) -> Array:
        """Return up to `max_count` evenly spaced particle indices."""
        return np.linspace(0, len(self) - 1, min(max_count, len(self))).astype(int)

    def read_images(self, particle_indices: Array) -> Array:
        """Return normalized images, with a mean of zero outside the inscribed circle."""
        images = self.read_raw_images(particle_indices)
        corners = _find_corner_pixels(self.box_size, self.dimensions)
        # A BLAS product is avoided, because its rounding would depend on the rest of the batch.
        background = images.reshape(len(images), -1).take(corners, axis=1).mean(axis=1)
        np.subtract(images.T, background, out=images.T)
        np.multiply(images.T, self.normalization_factor[particle_indices], out=images.T)
        return images

    def compute_fft(self, particle_indices: Array, sampling: FourierSampling) -> Array:
        """Return the coefficients (n, P) of the normalized images, bypassing `cache`."""
        coefficients = sampling.backend.xp.empty(
            (len(particle_indices), len(sampling)), np.complex64
        )
        step = max(sampling.backend.block_size // 2 // self.box_size**self.dimensions, 1)
        for start in range(0, len(particle_indices), step):
            images = self.read_images(particle_indices[start : start + step])
            coefficients[start : start + step] = sampling.compute_fft(images)
        if isinstance(self.ctf, Ctf) and self.ctf.premultiplied[particle_indices].any():
            coefficients *= self.ctf.compute_equalization(
                particle_indices, sampling, self.pixel_size
            )
        return self._apply_passbands(coefficients, particle_indices, sampling)

    def evaluate_transfer(self, particle_indices: Array, sampling: FourierSampling) -> Array:
        """Return the factors (n, P) from a map's central slice to the signal in `compute_fft`."""
        values = self.ctf.evaluate_transfer(particle_indices, sampling, self.pixel_size)
        return self._apply_passbands(values, particle_indices, sampling)

    def _apply_passbands(self, values: Array, indices: Array, sampling: FourierSampling) -> Array:
        if self.passbands is None:
            return values
        passbands = sampling.backend.to_device(self.passbands[self.optics_group[indices]])
        return values * passbands.take(sampling.shell_indices, axis=1)

    def load_spectra(
        self, particle_indices: Array, sampling: FourierSampling
    ) -> tuple[Array, Array]:
        """Return the coefficients (n, P), from `cache` if any, and their CTF values (n, P)."""
        coefficients = (self.cache or self.compute_fft)(particle_indices, sampling)
        return coefficients, self.evaluate_transfer(particle_indices, sampling)

    def load_spectra_and_variance(
        self, particle_indices: Array, sampling: FourierSampling, noise: NoiseModel
    ) -> tuple[Array, Array, Array]:
        """Return the results of `load_spectra`, and the variance (n, P) under `noise`."""
        spectra, ctf = self.load_spectra(particle_indices, sampling)
        optics_groups = self.optics_group[particle_indices]
        return spectra, ctf, noise.compute_variance(optics_groups, ctf, sampling)

    def load_phase_flipped_spectra(
        self, particle_indices: Array, sampling: FourierSampling
    ) -> Array:
        """Return the coefficients (n, P), phase-flipped by each particle's astigmatic CTF."""
        spectra, ctf = self.load_spectra(particle_indices, sampling)
        return np.where(ctf < 0, -spectra, spectra)


@lru_cache(maxsize=4)
def _find_corner_pixels(box_size: int, dimensions: int) -> Array:
    return np.flatnonzero(compute_pixel_radii(box_size, dimensions) > box_size / 2)
