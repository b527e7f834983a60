"""A batch of particle images in Fourier space, whitened for the likelihood."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..backend.arrays import take_rows, to_host
from ..backend.kernels import Array, PortableKernel
from ..backend.lanes import add_atomically, compute_log, iterate_items, iterate_lanes
from ..data.particles import ParticleSource
from ..imaging.fourier import FourierSampling
from ..imaging.noise_model import NoiseModel
from .state import Model


@dataclass(frozen=True)
class Batch:
    """B particles. A map slice A scores -Σ |whitened - transfer · A|² (Scheres et al. 2007, eq. 3).

    Attributes
    ----------
    sampling
        The P Fourier coefficients of `spectra`, `ctf` and `noise_variance`, each (B, P).
    alignment_sampling
        The prefix of `sampling` that enters the likelihood, of length Q.
    whitened
        (B, Q) X / σ, and 0 at excluded coefficients.
    transfer
        (B, Q) scale · CTF / σ, and 0 at excluded coefficients.
    score_offset
        (B,) the term that converts a score to a log-likelihood ratio against pure noise.
    """

    particle_indices: Array
    sampling: FourierSampling
    spectra: Array
    ctf: Array
    noise_variance: Array
    alignment_sampling: FourierSampling
    whitened: Array
    transfer: Array
    score_offset: Array

    @classmethod
    def from_particles(
        cls,
        particles: ParticleSource,
        total_power: NoiseModel,
        model: Model,
        particle_indices: Array,
        sampling: FourierSampling,
        inverse_temperature: float = 1,
    ) -> Batch:
        """Read and whiten particles, with the likelihood raised to `inverse_temperature`."""
        spectra, ctf = particles.load_spectra(particle_indices, sampling)
        groups, rows = np.unique(particles.optics_group[particle_indices], return_inverse=True)
        alignment_sampling = sampling.with_size(sampling.box_size, model.alignment_max_shell)
        xp, shape = sampling.backend.xp, (len(spectra), len(alignment_sampling))
        variance = xp.empty(ctf.shape, np.float32)
        whitened, transfer = xp.empty(shape, np.complex64), xp.empty(shape, np.float32)
        offsets = xp.zeros(len(spectra), np.float32)
        _whiten_spectra(
            spectra.view(np.float32),
            ctf,
            rows,
            model.noise.expand_shells(groups, sampling),
            total_power.expand_shells(groups, alignment_sampling),
            model.scale[particle_indices],
            np.float32(inverse_temperature),
            alignment_sampling.coefficient_count,
            variance,
            whitened.view(np.float32),
            transfer,
            offsets,
        )
        return cls(
            particle_indices,
            sampling,
            spectra,
            ctf,
            variance,
            alignment_sampling,
            whitened,
            transfer,
            to_host(offsets),
        )

    def __getitem__(self, batch_indices: Array) -> Batch:
        """Return the particles at the sorted, distinct `batch_indices`."""
        if len(batch_indices) == len(self):
            return self
        arrays = {k: v for k, v in vars(self).items() if not isinstance(v, FourierSampling)}
        rows: dict[str, Any] = {k: take_rows(values, batch_indices) for k, values in arrays.items()}
        return replace(self, **rows)

    def __len__(self) -> int:
        return len(self.particle_indices)


@PortableKernel
def _whiten_spectra(
    spectra: Array,
    ctfs: Array,
    groups: Array,
    noise: Array,
    total_power: Array,
    scale: Array,
    inverse_temperature: Any,
    alignment_count: int,
    variances: Array,
    whitened: Array,
    transfers: Array,
    offsets: Array,
) -> None:
    """Fill the last four arguments, which are fields of `Batch`. Complex arrays are float views."""
    for n in iterate_items(len(groups)):
        image, ctf, variance = spectra[n], ctfs[n], variances[n]
        additive, modulated = noise[0, groups[n]], noise[1, groups[n]]
        for p in iterate_lanes(len(ctf)):
            variance[p] = additive[p] + modulated[p] * ctf[p] * ctf[p]
        additive, modulated = total_power[0, groups[n]], total_power[1, groups[n]]
        output, transfer = whitened[n], transfers[n]
        offset, intensity = np.float32(0), scale[n]
        for p in iterate_lanes(len(transfer)):
            # The DC term is excluded, because normalisation and ice thickness determine it.
            is_included = np.float32((p > 0) & (p < alignment_count) & (ctf[p] != 0))
            real, imaginary = image[2 * p], image[2 * p + 1]
            whitening = is_included * math.sqrt(inverse_temperature / variance[p])
            output[2 * p], output[2 * p + 1] = real * whitening, imaginary * whitening
            transfer[p] = ctf[p] * whitening * intensity
            total = additive[p] + modulated[p] * ctf[p] * ctf[p]
            power = real * real + imaginary * imaginary
            offset += is_included * (power / total + compute_log(total / variance[p]))
        add_atomically(offsets, n, offset)
