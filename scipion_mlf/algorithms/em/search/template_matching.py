"""Scores of images against many templates, each at its best shift, by matrix products."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...backend.arrays import get_backend, to_host
from ...backend.kernels import Array, PortableKernel
from ...backend.lanes import iterate_items, iterate_lanes

_LOWEST_SCORE = -1e38  # finite, because CUDA's fast mathematics may assume so

_MAX_DISCARDED_VARIANCE = 0.03  # of the templates; the grid's spacing loses far more
_MIN_TEMPLATES_PER_COEFFICIENT = 2  # fewer do not repay the eigendecomposition
_MAX_RELATIVE_COST = 0.8  # of compressed templates; a smaller saving is lost to the extra call


class Templates(NamedTuple):
    """The real and imaginary parts (2, P, T) of T templates, as `basis @ coordinates`."""

    coordinates: Array  # (2, R, T) float32
    basis: Array | None = None  # (2, P, R) float32; None is the identity

    def expand_parts(self) -> Array:
        return self.coordinates if self.basis is None else self.basis @ self.coordinates


def compress_templates(parts: Array, weights: Array) -> Templates:
    """Return the templates `parts` (2, P, T) in their leading principal components, if cheaper.

    The projections of a compact particle span far fewer than P dimensions. `weights` (P,) are the
    typical whitened transfer function, under which the error of the scores is then least.
    """
    to_device = get_backend(parts).to_device
    _, coefficient_count, template_count = parts.shape
    if template_count < _MIN_TEMPLATES_PER_COEFFICIENT * coefficient_count:
        return Templates(parts)
    weights = weights.astype(float) + 1e-3 * weights.max()
    weighted = parts * to_device(weights[:, None], np.float32)
    grams = to_host(weighted @ weighted.swapaxes(1, 2)).astype(float)
    energies, axes = np.linalg.eigh(grams)
    discarded = np.cumsum(energies.sum(axis=0))
    # The leading component is close to the mean template, which tells no poses apart.
    rank = int(np.sum(discarded > _MAX_DISCARDED_VARIANCE * discarded[-2]))
    cost = rank * (coefficient_count + template_count) / (coefficient_count * template_count)
    if not 0 < cost < _MAX_RELATIVE_COST:
        return Templates(parts)
    axes = axes[..., -rank:]
    coordinates = to_device(axes.swapaxes(1, 2).copy(), np.float32) @ weighted
    return Templates(coordinates, to_device(axes / weights[:, None], np.float32))


def match_templates(
    images: Array, phases: Array, log_priors: Array, templates: Templates, variant_count: int
) -> tuple[Array, Array]:
    """Maximise Re⟨image · phases[s], template⟩ + log_priors[:, s] over the shifts s.

    Parameters
    ----------
    images : (B, P) complex64
        Fourier coefficients.
    phases : (S, P) complex64
        Phase factors of the shifts.
    log_priors : (B, S) float32
        Log prior of each shift.
    templates
        The T templates.
    variant_count
        1, or 2 to score each template's complex conjugate too. That is the template rotated by
        180° in the plane, and it needs no further products.

    Returns
    -------
    scores : (B, variant_count, T) float32
    shift_indices : (B, variant_count, T) int32
    """
    backend = get_backend(images)
    xp, shift_count, template_count = backend.xp, len(phases), templates.coordinates.shape[2]
    scores = xp.full((len(images), variant_count, template_count), _LOWEST_SCORE, np.float32)
    shift_indices = xp.zeros(scores.shape, np.int32)
    step = min(max(backend.block_size // (shift_count * template_count), 8), len(images))
    shifted = xp.empty((2, step * shift_count, images.shape[1]), np.float32)
    products = xp.empty((2, step * shift_count, template_count), np.float32)
    for start in range(0, len(images), step):
        block = np.s_[start : start + step]
        rows = np.s_[: len(images[block]) * shift_count]
        _shift_images(images[block].view(np.float32), phases.view(np.float32), shifted)
        for part in range(2):
            values = shifted[part, rows]
            if templates.basis is not None:
                values = values @ templates.basis[part]
            xp.matmul(values, templates.coordinates[part], out=products[part, rows])
        _update_maxima(products, log_priors[block], scores[block], shift_indices[block])
    return scores, shift_indices


@PortableKernel
def _shift_images(images: Array, phases: Array, shifted: Array) -> None:
    """Set `shifted` (2, at least B · S, P) to the real and imaginary parts of all products."""
    for row in iterate_items(len(images) * len(phases)):
        image, phase = images[row // len(phases)], phases[row % len(phases)]
        real, imaginary = shifted[0, row], shifted[1, row]
        for p in iterate_lanes(len(real)):
            real[p] = image[2 * p] * phase[2 * p] - image[2 * p + 1] * phase[2 * p + 1]
            imaginary[p] = image[2 * p] * phase[2 * p + 1] + image[2 * p + 1] * phase[2 * p]


@PortableKernel
def _update_maxima(products: Array, log_priors: Array, scores: Array, shift_indices: Array) -> None:
    """Reduce `products` (2, at least B · S, T) over the shifts; variant 1 is the conjugate."""
    shift_count = log_priors.shape[1]
    for n in iterate_items(len(scores)):
        for s in range(shift_count):
            real, imaginary = products[0, n * shift_count + s], products[1, n * shift_count + s]
            log_prior, shift_index = log_priors[n, s], np.int32(s)
            for variant in range(scores.shape[1]):
                sign = np.float32(1 - 2 * variant)
                best_scores, best_shifts = scores[n, variant], shift_indices[n, variant]
                for t in iterate_lanes(len(real)):
                    score = real[t] + sign * imaginary[t] + log_prior
                    best_shifts[t] = shift_index if score > best_scores[t] else best_shifts[t]
                    best_scores[t] = max(score, best_scores[t])
