"""The posterior of eq. 4 over selected templates and a disk of shifts, and its weighted sums."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...backend.kernels import Array, kernel


class GridPosterior(NamedTuple):
    """The posterior weights w of B images over U templates in K classes, and S shifts."""

    image_sums: Array  # (U, P): Σ w · shifted image
    counts: Array  # (U,): Σ w
    class_probabilities: Array  # (B, K)
    shift_probabilities: Array  # (B, S)
    best_indices: Array  # (B, K, 2): the most probable template and shift of each class
    log_evidence: Array  # (B,)


def compute_posterior(
    images: Array,
    phases: Array,
    shift_log_prior: Array,
    is_selected: Array,
    templates: Array,
    offsets: Array,
    labels: Array,
    class_count: int,
    prune_threshold: float,
    dtype: type,
) -> GridPosterior:
    """Compute the posterior of `images` (B, P) over the templates at which `is_selected` (B, U).

    The log joint density of image n, template u and shift s is
    Re⟨images[n] · phases[s], templates[u]⟩ + offsets[u] + shift_log_prior[n, s]. Terms more than
    `prune_threshold` below an image's maximum are dropped. `labels` (U,) are the templates'
    classes, and `dtype` is the real type of the sums.
    """
    image_count = len(images)
    shift_count = len(phases)
    padded_count = -(-shift_count // 4) * 4
    result = GridPosterior(
        np.zeros((len(templates), images.shape[1]), np.result_type(dtype, np.complex64)),
        np.zeros(len(templates)),
        np.zeros((image_count, class_count)),
        np.zeros((image_count, shift_count)),
        np.zeros((image_count, class_count, 2), int),
        np.empty(image_count),
    )
    starts = np.append(0, np.cumsum(is_selected.sum(axis=1)))
    _accumulate_posterior(
        images,
        phases,
        np.pad(shift_log_prior, ((0, 0), (0, padded_count - shift_count)), constant_values=-np.inf),
        starts,
        np.flatnonzero(is_selected) % len(templates),
        templates.view(np.float32),
        offsets,
        labels,
        prune_threshold,
        np.zeros((padded_count, images.shape[1]), np.complex64),
        np.empty((np.diff(starts).max() + 3, padded_count), dtype),
        np.empty(class_count),
        result._replace(image_sums=result.image_sums.view(dtype)),
    )
    return result


@kernel
def _accumulate_posterior(
    images: Array,
    phases: Array,
    shift_log_prior: Array,
    starts: Array,
    selected_indices: Array,
    templates: Array,
    offsets: Array,
    labels: Array,
    prune_threshold: float,
    shifted: Array,
    weights: Array,
    class_maxima: Array,
    result: Any,
) -> None:
    """Fill `result`. `shifted`, `weights` and `class_maxima` are scratch space."""
    for n in range(len(images)):
        for s in range(len(phases)):
            for p in range(images.shape[1]):
                shifted[s, p] = images[n, p] * phases[s, p]
        indices = selected_indices[starts[n] : starts[n + 1]]
        real_images = shifted.view(np.float32)
        _multiply_selected(templates, indices, real_images, weights)
        class_maxima[:] = -np.inf
        for m, u in enumerate(indices):
            for s in range(len(shifted)):
                weights[m, s] += offsets[u] + shift_log_prior[n, s]
                if weights[m, s] > class_maxima[labels[u]]:
                    class_maxima[labels[u]] = weights[m, s]
                    result.best_indices[n, labels[u], 0], result.best_indices[n, labels[u], 1] = (
                        u,
                        s,
                    )
        maximum = class_maxima.max()
        total = 0.0
        for m in range(len(indices)):
            for s in range(len(shifted)):
                weights[m, s] = (
                    np.exp(weights[m, s] - maximum)
                    if weights[m, s] > maximum - prune_threshold
                    else 0
                )
                total += weights[m, s]
        result.log_evidence[n] = maximum + np.log(total)
        for m, u in enumerate(indices):
            for s in range(len(phases)):
                if weights[m, s] > 0:
                    weights[m, s] /= total
                    result.counts[u] += weights[m, s]
                    result.class_probabilities[n, labels[u]] += weights[m, s]
                    result.shift_probabilities[n, s] += weights[m, s]
            _add_weighted_images(weights[m], real_images, result.image_sums[u])


@kernel
def _multiply_selected(templates: Array, indices: Array, images: Array, products: Array) -> None:
    """Set products[m, s] = templates[indices[m]] · images[s], in blocks of 4 × 2."""
    last = len(indices) - 1
    for m in range(0, len(indices), 4):
        a, b = templates[indices[m]], templates[indices[min(m + 1, last)]]
        c, d = templates[indices[min(m + 2, last)]], templates[indices[min(m + 3, last)]]
        for s in range(0, len(images), 2):
            x, y = images[s], images[s + 1]
            ax = bx = cx = dx = ay = by = cy = dy = np.float32(0)
            for p in range(len(a)):
                ax, bx, cx, dx = (
                    ax + a[p] * x[p],
                    bx + b[p] * x[p],
                    cx + c[p] * x[p],
                    dx + d[p] * x[p],
                )
                ay, by, cy, dy = (
                    ay + a[p] * y[p],
                    by + b[p] * y[p],
                    cy + c[p] * y[p],
                    dy + d[p] * y[p],
                )
            for row, pair in enumerate(((ax, ay), (bx, by), (cx, cy), (dx, dy))):
                products[m + row, s], products[m + row, s + 1] = pair


@kernel
def _add_weighted_images(weights: Array, images: Array, total: Array) -> None:
    """Add weights @ images to `total`, skipping blocks of four zero weights."""
    for s in range(0, len(weights), 4):
        a, b, c, d = weights[s], weights[s + 1], weights[s + 2], weights[s + 3]
        if a + b + c + d > 0:
            w, x, y, z = images[s], images[s + 1], images[s + 2], images[s + 3]
            for p in range(len(total)):
                total[p] += a * w[p] + b * x[p] + c * y[p] + d * z[p]
