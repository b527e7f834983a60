"""The power spectrum of a data set, and the filter detection and normalization based on it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..backend.arrays import HOST
from ..backend.executor import Executor
from ..backend.kernels import Array, in_batches, kernel
from ..imaging.fourier import compute_power
from ..imaging.noise_model import NoiseModel
from .particles import ParticleSource

_SAMPLE_SIZE = {2: 1000, 3: 100}  # particles per optics group, by dimensions
# These power ratios mark a filter's stop band. Ice, detectors and the CTF vary more slowly.
_EDGE_RATIO = 0.02  # across the edge of a sharp or high-pass filter
_OCTAVE_RATIO = 1e-3  # over one octave of a smooth low-pass filter
_MIN_LOW_PASS_SHELL = 6  # Below this shell, the power of an unfiltered image falls as fast.


@kernel
def compute_deviations(images: Array) -> Array:
    """Return the standard deviations (N,) of `images` (N, pixels), without a float64 copy."""
    deviations = np.empty(len(images))
    for n in range(len(images)):
        image, total, squares = images[n], 0.0, 0.0
        for p in range(len(image)):
            total += np.float64(image[p]) - image[0]  # exactly 0 for a blank image
        mean = image[0] + total / len(image)
        for p in range(len(image)):
            squares += (image[p] - mean) ** 2
        deviations[n] = np.sqrt(squares / len(image))
    return deviations


def estimate_total_power(particles: ParticleSource) -> NoiseModel:
    """Fit the noise model to a sample's total power, signal included, as an initial estimate."""
    sampling = particles.get_sampling()
    shape = (particles.optics_group.max() + 1, sampling.max_shell + 1)
    noise = NoiseModel(np.ones(shape, np.float32), np.zeros(shape, np.float32))
    groups = (np.flatnonzero(particles.optics_group == group) for group in range(shape[0]))
    sample_size = _SAMPLE_SIZE[particles.dimensions]
    sample = np.concatenate([indices[:: -(-len(indices) // sample_size)] for indices in groups])
    for _ in range(2):  # The first fit provides the regression weights of the second.
        moments = np.zeros((5, *shape))
        for batch in particles.split_batches(sample):
            spectra, ctf = particles.load_spectra(batch, sampling)
            power = compute_power(spectra)
            moments += noise.compute_moments(particles.optics_group[batch], ctf, power, sampling)
        # A stop band contains only rounding errors, which must not be weighted as data.
        noise = noise.fit_moments(moments, 1e-7 * (moments[3] / (moments[0] + 1e-30))[:, 1:].max())
    return noise


def detect_passbands(particles: ParticleSource) -> tuple[ParticleSource, NoiseModel]:
    """Detect the shells that a filter has removed from the images of each optics group.

    A masked map cannot be exactly zero in those shells, so their vanishing noise variance would
    make every image an outlier.

    Returns
    -------
    particles : ParticleDataset
        With `passbands` set, if any group has a stop band.
    noise : NoiseModel
        The result of `estimate_total_power`.
    """
    noise = estimate_total_power(particles)
    power = noise.additive_power + noise.ctf_modulated_power / 2
    power[:, 0] = power[:, 1]  # The background mean was subtracted.
    shells = np.arange(power.shape[1])
    max_above = np.maximum.accumulate(power[:, ::-1], axis=1)[:, ::-1]
    max_below = np.maximum.accumulate(power, axis=1)
    above_low_pass = max_above < np.maximum(
        _OCTAVE_RATIO * power[:, shells // 2], _EDGE_RATIO * max_above[:, (shells - 2).clip(0)]
    )
    below_high_pass = max_below < _EDGE_RATIO * max_below[:, (2 * shells + 2).clip(0, shells[-1])]
    above_low_pass[:, :_MIN_LOW_PASS_SHELL] = False
    stop_bands = np.logical_or.accumulate(above_low_pass, axis=1)
    stop_bands |= np.logical_or.accumulate(below_high_pass[:, ::-1], axis=1)[:, ::-1]
    if not stop_bands.any():
        return particles, noise
    return replace(particles, passbands=~stop_bands), noise


def normalize_images(
    particles: ParticleSource, noise: NoiseModel, executor: Executor
) -> ParticleSource:
    """Scale each image so that its mean power, whitened by `noise`, equals the set's median."""
    sampling = particles.get_sampling()
    batch_size = max(HOST.block_size // 4 // len(sampling), 1)

    def compute_whitened_power(batch: Array) -> Array:
        spectra, ctf, variance = particles.load_spectra_and_variance(batch, sampling, noise)
        is_measured = (sampling.shell_indices > 0) & (ctf != 0)
        ratio = compute_power(spectra) / variance * is_measured
        return ratio.sum(axis=1) / np.count_nonzero(is_measured, axis=1)

    power = np.concatenate(
        executor.map_distributed(
            compute_whitened_power, in_batches(np.arange(len(particles)), batch_size)
        )
    )
    factors = particles.normalization_factor * np.sqrt(np.median(power) / power)
    return replace(particles, normalization_factor=factors.astype(np.float32))
