"""Weighted residuals of a batch at poses drawn from its posterior, ready for back-projection."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..backend.arrays import to_host
from ..backend.kernels import Array, PortableKernel
from ..backend.lanes import add_atomically, iterate_items, iterate_lanes
from ..imaging.fourier import compute_phasor
from ..imaging.poses import Poses
from ..imaging.projection import Projector
from .batch import Batch
from .state import Model


@dataclass(frozen=True)
class Residuals:
    """D posterior draws, with centred image X, t = scale · CTF, slice A and probability w."""

    labels: Array  # (D,)
    rotations: Array  # (D, 3, 3)
    values: Array  # (D, P): w · t · (X - t A) / σ²
    weights: Array  # (D, P): w · t² / σ²
    noise_moments: Array  # `NoiseModel.compute_moments` of Σ w |X - t A|² + (1 - Σ w) σ²
    scale_sums: Array  # (B, 2): Σ w Re(X* t A) / σ² and Σ w |t A|² / σ², over the alignment shells

    @classmethod
    def from_draws(
        cls,
        batch: Batch,
        model: Model,
        optics_groups: Array,
        projector: Projector,
        batch_indices: Array,
        labels: Array,
        poses: Poses,
        probabilities: Array,
    ) -> Residuals:
        """Compute the residuals. `batch_indices` (D,) are sorted rows of `batch`."""
        values = projector.extract_slices(labels, poses.rotations, batch.sampling)
        xp = batch.sampling.backend.xp
        weights = xp.empty(values.shape, np.float32)
        power = xp.empty(batch.ctf.shape, np.float32)
        scale_sums = xp.zeros((len(batch), 2), np.float32)
        shifts = np.zeros((len(labels), 3), np.float32)
        shifts[:, : batch.sampling.dimensions] = -poses.origins / batch.sampling.box_size
        _subtract_slices(
            batch.spectra.view(np.float32),
            batch.ctf,
            batch.noise_variance,
            model.scale[batch.particle_indices],
            batch.sampling.points,
            batch.sampling.multiplicity,
            batch.alignment_sampling.coefficient_count,
            np.searchsorted(batch_indices, np.arange(len(batch) + 1)),
            probabilities.astype(np.float32),
            shifts,
            values.view(np.float32),
            weights,
            power,
            scale_sums,
        )
        labels = labels.astype(np.intp)
        moments = model.noise.compute_moments(optics_groups, batch.ctf, power, batch.sampling)
        return cls(labels, poses.rotations, values, weights, moments, to_host(scale_sums))


@PortableKernel
def _subtract_slices(
    spectra: Array,
    ctfs: Array,
    variances: Array,
    scale: Array,
    frequencies: Array,
    multiplicity: Array,
    alignment_count: int,
    draw_starts: Array,
    probabilities: Array,
    shifts: Array,
    values: Array,
    weights: Array,
    powers: Array,
    scale_sums: Array,
) -> None:
    """Overwrite the slices in `values` with residuals, and fill the last three arguments.

    Complex arrays are float views. `shifts` (D, 3) centre the images, and are in box units.
    """
    kx, ky, kz = frequencies[0], frequencies[1], frequencies[2]
    for n in iterate_items(len(spectra)):
        image, ctf, variance, power, intensity = (
            spectra[n],
            ctfs[n],
            variances[n],
            powers[n],
            scale[n],
        )
        overlap, energy, outlier_probability = np.float32(0), np.float32(0), np.float32(1)
        for d in range(draw_starts[n], draw_starts[n + 1]):
            outlier_probability -= probabilities[d]
        for p in iterate_lanes(len(ctf)):
            # An outlier carries no information on the noise, so it adds the current estimate.
            power[p] = outlier_probability * variance[p]
        for d in range(draw_starts[n], draw_starts[n + 1]):
            probability, value, weight_row = probabilities[d], values[d], weights[d]
            x, y, z = shifts[d, 0], shifts[d, 1], shifts[d, 2]
            for p in iterate_lanes(len(ctf)):
                cosine, sine = compute_phasor(kx[p] * x + ky[p] * y + kz[p] * z)
                real = image[2 * p] * cosine - image[2 * p + 1] * sine
                imaginary = image[2 * p] * sine + image[2 * p + 1] * cosine
                transfer = intensity * ctf[p]
                predicted = transfer * value[2 * p], transfer * value[2 * p + 1]
                residual = real - predicted[0], imaginary - predicted[1]
                weight = probability * multiplicity[p] / variance[p]
                value[2 * p] = weight * transfer * residual[0]
                value[2 * p + 1] = weight * transfer * residual[1]
                weight_row[p] = weight * transfer * transfer
                power[p] += probability * (residual[0] * residual[0] + residual[1] * residual[1])
                weight *= np.float32((p > 0) & (p < alignment_count))
                overlap += weight * (real * predicted[0] + imaginary * predicted[1])
                energy += weight * (predicted[0] * predicted[0] + predicted[1] * predicted[1])
        add_atomically(scale_sums, (n, 0), overlap)
        add_atomically(scale_sums, (n, 1), energy)
