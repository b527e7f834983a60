"""The likelihood of an image that belongs to no class: an empty pick or a contaminant."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..backend.arrays import to_host
from ..backend.kernels import Array, PortableKernel
from ..backend.lanes import add_atomically, compute_log, iterate_items, iterate_lanes
from ..imaging.fourier import FourierSampling, VolumeGrid, compute_power
from ..imaging.interpolation import ONE
from ..imaging.masks import compute_pixel_radii
from .batch import Batch
from .config import OUTLIER_AMPLITUDES, RADIAL_MEAN_CYCLES, SMOOTH_OUTLIER_CYCLES
from .state import Priors

_NEGLIGIBLE_ENVELOPE = 1e-5


class OutlierModel:
    """A mixture of pure noise, and of noise plus a particle-sized random object.

    Each object is a Gaussian process with the rotational mean and the remaining power of the maps'
    projections, at one of several amplitudes, with or without a low-pass envelope.

    Parameters
    ----------
    maps
        (K, z, y, x).
    diameter
        As a fraction of the box edge.
    is_confined
        Whether objects lie within the diameter rather than fill the box. That detects more
        contaminants, but in clean images it also captures any view that no class shows.
    """

    def __init__(
        self,
        maps: Array,
        priors: Priors,
        diameter: float,
        sampling: FourierSampling,
        is_confined: bool,
    ) -> None:
        grid = VolumeGrid.from_maps(maps)
        shells = sampling.host.shell_indices
        spectra = grid.compute_fft(maps)
        mean = priors.class_fractions @ grid.average_shells(spectra.real)
        total_power = priors.class_fractions @ grid.average_shells(compute_power(spectra))
        mean = mean[shells] * np.exp(
            -2 * (np.pi * priors.shift_sigma * shells / sampling.box_size) ** 2
        )
        shapes = np.ones(len(shells)), np.exp(-((shells * diameter / SMOOTH_OUTLIER_CYCLES) ** 2))
        envelopes = np.array([factor * shape for factor in OUTLIER_AMPLITUDES for shape in shapes])
        self._disk = _DiskMask(sampling, diameter)
        mean_max_shell = min(sampling.max_shell, round(RADIAL_MEAN_CYCLES / diameter))
        self._mean_disk = _DiskMask(sampling.with_size(sampling.box_size, mean_max_shell), diameter)
        self._lengths = np.sum(
            envelopes[:, : sampling.coefficient_count] > _NEGLIGIBLE_ENVELOPE, axis=1
        )
        self._area = self._disk.area if is_confined else 1.0
        variances = envelopes**2 * np.maximum(total_power[shells] - mean**2, 0) / self._area
        self._means = sampling.backend.to_device(envelopes * mean, np.float32)
        self._variances = sampling.backend.to_device(variances, np.float32)

    def compute_log_likelihood(self, batch: Batch) -> Array:
        """Return (B,), on the scale of the pose search's scores.

        With the disk mask M and the Wiener gain W, the precision is 1 - M W M. Its log-determinant
        is approximated by the disk's area fraction times that of 1 - W, which is a lower bound.
        """
        masked = self._disk.apply_mask(batch.whitened) if self._area < 1 else batch.whitened
        xp = batch.sampling.backend.xp
        scores = xp.zeros((len(self._means) + 1, len(batch)), np.float32)  # row 0 is pure noise
        objects = self._means, self._variances, self._lengths, np.float32(self._area)
        images = batch.whitened.view(np.float32)
        _score_objects(images, masked.view(np.float32), batch.transfer, *objects, scores[1:])
        if self._area < 1:
            scores[1:] += self._compute_mean_correction(masked, batch.transfer)
        scores = to_host(scores - np.sum(images * images, axis=1))
        return np.logaddexp.reduce(scores) - np.float32(np.log(len(scores)))

    def _compute_mean_correction(self, masked_images: Array, transfer: Array) -> Array:
        """Return (objects, B): the change in score when M also acts on the whitened mean m.

        `_score_objects` uses M x - m for M (x - m). Whitening spreads m beyond the disk, and
        without this term the object would gain that part, which is large in clean CTF-free images.
        """
        disk = self._mean_disk
        count = disk.sampling.coefficient_count
        transfer = transfer[:, : len(disk.sampling)]
        shape_count = len(self._means) // len(OUTLIER_AMPLITUDES)
        means = self._means[:shape_count, None, : len(disk.sampling)]
        means = means * transfer / np.float32(OUTLIER_AMPLITUDES[0])
        masked_means = np.stack([disk.apply_mask(mean) for mean in means])
        means, masked_means = (
            np.concatenate([factor * values[..., :count] for factor in OUTLIER_AMPLITUDES])
            for values in (means, masked_means)
        )
        snr = transfer[:, :count] ** 2 * self._variances[:, None, :count]
        images = masked_images[:, :count]
        change = compute_power(images - masked_means) - compute_power(images - means)
        return np.sum(snr / (1 + snr) * change, axis=2)


class _DiskMask:
    """Real-space multiplication by a disk, on the smallest grid that holds `sampling`."""

    def __init__(self, sampling: FourierSampling, diameter: float) -> None:
        self.sampling = sampling.with_size(
            VolumeGrid.from_max_shell(sampling.max_shell, 2).size, sampling.max_shell
        )
        radius = compute_pixel_radii(self.sampling.box_size, sampling.dimensions)
        mask = radius <= diameter * self.sampling.box_size / 2
        self._mask = sampling.backend.to_device(mask, np.float32)
        self.area = float(mask.mean())

    def apply_mask(self, coefficients: Array) -> Array:
        return self.sampling.compute_fft(
            self.sampling.compute_inverse_fft(coefficients) * self._mask
        )


@PortableKernel
def _score_objects(
    whitened: Array,
    masked: Array,
    transfers: Array,
    means: Array,
    variances: Array,
    lengths: Array,
    area: Any,
    scores: Array,
) -> None:
    """Add to `scores` (objects, B) each object's log-likelihood ratio against pure noise.

    The images are float views. Object k has only its first `lengths[k]` coefficients.
    """
    for item in iterate_items(len(whitened) * len(means)):
        n, k = item // len(means), item % len(means)
        image, masked_image, transfer = whitened[n], masked[n], transfers[n]
        object_mean, object_variance = means[k], variances[k]
        score = np.float32(0)
        for p in iterate_lanes(lengths[k]):
            snr = transfer[p] * transfer[p] * object_variance[p]
            mean = transfer[p] * object_mean[p]
            real, imaginary = masked_image[2 * p] - mean, masked_image[2 * p + 1]
            score += snr / (ONE + snr) * (real * real + imaginary * imaginary)
            score += mean * (image[2 * p] + image[2 * p] - mean) - area * compute_log(ONE + snr)
        add_atomically(scores, (k, n), score)
