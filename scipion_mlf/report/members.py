"""Display images of the particles of a class."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.ndimage import affine_transform

from ..algorithms.backend.kernels import Array
from ..algorithms.data.particles import ParticleSource
from ..algorithms.imaging.fourier import get_max_shell
from ..algorithms.imaging.poses import Poses

_IMAGE_SIZE_PIXELS = 64
_LOW_PASS_SIGMA_SHELLS = 7  # A single particle shows little beyond about 1/10 of its box.
_GREY_RANGE_SIGMA = 3


class Members(NamedTuple):
    """Particle `indices` (n,), their class `probabilities` (n,) and uint8 `images` (n, S, S)."""

    indices: Array
    probabilities: Array
    images: Array


def rank_members(posteriors: Array) -> list[Array]:
    """Return the indices of each class's particles, the most probable first."""
    labels = posteriors.argmax(axis=1)
    order = np.lexsort((-posteriors.max(axis=1), labels))
    return np.split(order, np.cumsum(np.bincount(labels, minlength=posteriors.shape[1]))[:-1])


def sample_members(
    particles: ParticleSource, poses: Poses, posteriors: Array, max_count: int, rotates: bool
) -> dict[int, Members]:
    """Return up to `max_count` particles of each class that has any, by class number.

    They are evenly spaced in the order of probability, because the best would flatter the class.
    """
    samples = {}
    for number, ranked in enumerate(rank_members(posteriors), 1):
        if count := min(max_count, len(ranked)):
            indices = ranked[np.linspace(0, len(ranked) - 1, count).astype(int)]
            images = render_members(particles, poses, indices, rotates)
            samples[number] = Members(indices, posteriors[indices, number - 1], images)
    return samples


def render_members(particles: ParticleSource, poses: Poses, indices: Array, rotates: bool) -> Array:
    """Return phase-flipped, low-pass filtered and centred images as uint8 (n, S, S).

    With `rotates`, they are also aligned to their 2D class. Subtomograms are projected along z.
    """
    size = min(particles.box_size, _IMAGE_SIZE_PIXELS)
    sampling = particles.get_sampling(min(particles.max_shell, get_max_shell(size)))
    source = replace(particles, cache=None)
    spectra = np.concatenate(
        [
            source.load_phase_flipped_spectra(batch, sampling)
            for batch in source.split_batches(indices)
        ]
    )
    spectra *= np.exp(-0.5 * (sampling.shell_indices / _LOW_PASS_SIGMA_SHELLS) ** 2)
    spectra *= sampling.compute_shift_phases(-poses.origins[indices])
    images = sampling.with_size(size, sampling.max_shell).compute_inverse_fft(spectra)
    if particles.dimensions == 3:
        images = images.mean(axis=1)
    if rotates:
        center = np.full(2, size // 2)
        # Class point p is at Rᵀp in the centred image; array indices are (y, x).
        matrices = poses.rotations[indices][:, 1::-1, 1::-1].transpose(0, 2, 1)
        for image, matrix in zip(images, matrices):
            image[:] = affine_transform(image, matrix, center - matrix @ center, order=1)
    images -= images.mean(axis=(1, 2), keepdims=True)
    scale = _GREY_RANGE_SIGMA * images.std(axis=(1, 2), keepdims=True) + 1e-30
    return (127.5 * (1 + np.clip(images / scale, -1, 1))).astype(np.uint8)
