"""Defocus groups: phase-flipped images that share one isotropic CTF and one noise spectrum."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...imaging.ctf import Ctf
from ...imaging.fourier import FourierSampling

_COMPARISON_RESOLUTION = 15.0  # Å, at which the CTF phases of a group are compared
_MAX_PHASE_RANGE = 0.5  # radians at that resolution
_MIN_GROUP_SIZE = 50
_SAMPLE_SIZE = 500  # images, for a group's mean CTF and initial noise spectrum


@dataclass(frozen=True)
class DefocusGroups:
    labels: Array  # (N,), from 0 to F - 1
    ctf: Array  # (F, shells): the mean of |CTF|
    power: Array  # (F, shells): the variance of the unaligned images
    first_zero_shell: int  # the last shell before any group's CTF changes sign

    @classmethod
    def from_labels(cls, particles: ParticleSource, labels: Array) -> DefocusGroups:
        """Create one group for each distinct value in `labels` (N,)."""
        labels = np.unique(labels, return_inverse=True)[1]
        profiles = []
        for group in range(labels.max() + 1):
            members = np.flatnonzero(labels == group)
            sample = members[:: -(-len(members) // _SAMPLE_SIZE)]
            profiles.append(_compute_profiles(particles, sample, particles.get_sampling()))
        magnitude, signed_ctf, power = np.swapaxes(profiles, 0, 1).astype(np.float32)
        has_crossed = np.append((signed_ctf[:, 1:] * signed_ctf[:, 1:2] <= 0).any(axis=0), True)
        power = np.maximum(power, 1e-7 * power.max())
        return cls(labels, magnitude, power, int(has_crossed.argmax()))

    @property
    def sizes(self) -> Array:
        return np.bincount(self.labels)


def _compute_profiles(
    particles: ParticleSource, particle_indices: Array, sampling: FourierSampling
) -> Array:
    """Return the shell means (3, shells) of |CTF|, of the signed CTF and of the image variance."""
    assert isinstance(particles.ctf, Ctf)
    all_false = np.zeros(len(particles), bool)
    signed_ctf = replace(particles.ctf, phase_flipped=all_false, premultiplied=all_false)
    sums = np.zeros((4, len(sampling)), complex)
    for batch in particles.split_batches(particle_indices):
        ctf = signed_ctf.evaluate_transfer(batch, sampling, particles.pixel_size)
        images = particles.load_phase_flipped_spectra(batch, sampling)
        magnitude = np.abs(particles.evaluate_transfer(batch, sampling))
        sums += [term.sum(axis=0) for term in (magnitude, ctf, np.abs(images) ** 2, images)]
    means = sums / len(particle_indices)
    means[2] -= np.abs(means[3]) ** 2 * (len(particle_indices) > 1)
    return sampling.average_shells(means[:3].real)


def group_by_defocus(particles: ParticleSource, group_count: int | None = None) -> Array:
    """Return labels (N,) of `group_count` equal groups, or else of groups with similar CTFs."""
    assert isinstance(particles.ctf, Ctf)
    squared_frequency = max(_COMPARISON_RESOLUTION, 2 * particles.pixel_size) ** -2
    phases = particles.ctf.phase_terms @ np.array(
        [squared_frequency, 0, 0, squared_frequency**2, 1]
    )
    order = np.lexsort((phases, particles.optics_group))
    labels = np.empty(len(particles), int)
    if group_count:
        labels[order] = np.arange(len(order)) * group_count // len(order)
        return labels
    label = 0
    for remaining in np.split(order, np.flatnonzero(np.diff(particles.optics_group[order])) + 1):
        while len(remaining):
            max_phase = phases[remaining[0]] + _MAX_PHASE_RANGE
            size = max(int(np.searchsorted(phases[remaining], max_phase)), _MIN_GROUP_SIZE)
            if len(remaining) - size < _MIN_GROUP_SIZE:
                size = len(remaining)
            labels[remaining[:size]] = label
            remaining = remaining[size:]
            label += 1
    return labels
