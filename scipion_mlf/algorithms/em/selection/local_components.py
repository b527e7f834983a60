"""Initial components of a subspace, from the statistics of the residuals in local windows.

A faint or rare difference is below the noise at any single site, and a whole map has too many
unknowns for it. A window of about 50 sites lies between the two. In each window, the covariance
reveals a difference that many particles have, and the fourth moments one that few have (Cardoso
1989).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...imaging.fourier import VolumeGrid
from .. import config as thresholds
from ..config import EMConfig
from ..residual_analysis import WhitenedResidualBatch, map_reduce_residuals
from ..state import EMState
from .residual_variance import BlobSites

_PILOT_SIZE = 128  # particles; all windows are pooled, so these give thousands of samples
_MIN_MODE_VARIANCE = 0.1  # of a site's; weaker modes are mostly interpolation error
_CONTROL_PSEUDOCOUNT = 2000  # particles; the weight of the pooled covariance in a window's own


class _Patterns(NamedTuple):
    """The strongest pattern of each of W windows."""

    strengths: Array  # (W,)
    vectors: Array  # (W, modes)


def propose_components(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    count: int,
    grid: VolumeGrid,
) -> Array:
    """Return up to `count` symmetric maps (R, z, y, x) along which the residuals may vary."""
    diameter = config.mask.diameter_box_fraction
    sigma = thresholds.BLOB_SIGMAS[0] * diameter
    windows = _create_windows(config)
    coordinates = windows.reshape(-1, 3)
    sites = BlobSites(coordinates, np.full(len(coordinates), sigma))
    inputs = particles, config, executor, state

    def compute_responses(residuals: WhitenedResidualBatch) -> Array:
        """Return (2, W, B, sites): the responses to the residuals and to their controls."""
        responses = sites.compute_responses(config, residuals)[0]
        return responses.reshape(-1, 2, *windows.shape[:2]).transpose(1, 2, 0, 3)

    pilot = particle_indices[:: -(-len(particle_indices) // _PILOT_SIZE)]
    controls = map_reduce_residuals(
        *inputs, pilot, compute_responses, lambda results: [batch[1] for _, batch in results]
    )
    whitening = executor.run_replicated(_fit_whitening, np.concatenate(controls, axis=1))
    mode_count = whitening.shape[1]

    def sum_moments(residuals: WhitenedResidualBatch) -> Array:
        modes = compute_responses(residuals) @ whitening
        energy = np.einsum("cwbm,cwbm->cwb", modes, modes)[..., None] / mode_count
        return np.array([modes.swapaxes(2, 3) @ values for values in (modes, modes * energy)])

    zeros = np.zeros((2, 2, len(windows), mode_count, mode_count))
    sums = map_reduce_residuals(
        *inputs, particle_indices, sum_moments, lambda results: sum((b for _, b in results), zeros)
    )
    selected = executor.run_replicated(_select_patterns, config, windows.mean(axis=1), sums, count)
    symmetry, sigmas = config.pose_space.symmetry, np.full(windows.shape[1], sigma)
    maps = [
        sum(
            np.tensordot(
                (whitening @ vector).astype(np.float32),
                BlobSites(windows[window] @ operator.T, sigmas).render_blobs(grid),
                1,
            )
            for operator in symmetry
        )
        for window, vector in selected
    ]
    return np.array(maps, np.float32) * (config.focus_mask or config.mask).render_mask(grid)


def _create_windows(config: EMConfig) -> Array:
    """Return the sites (W, sites, 3) of equal, overlapping balls that cover the mask."""

    def fill_ball(radius: float, spacing: float) -> Array:
        axis = np.arange(-int(radius / spacing), int(radius / spacing) + 1) * spacing
        points = np.stack(np.meshgrid(axis, axis, axis), axis=-1).reshape(-1, 3)
        return points[np.linalg.norm(points, axis=1) <= radius] * config.mask.diameter_box_fraction

    site_spacing = thresholds.SITE_SPACING * thresholds.BLOB_SIGMAS[0]
    offsets = fill_ball(thresholds.WINDOW_RADIUS, site_spacing)
    windows = fill_ball(0.47, thresholds.WINDOW_SPACING)[:, None] + offsets
    is_inside = (config.focus_mask or config.mask).contains_points(
        windows.reshape(-1, 3).clip(-0.49, 0.49)
    )
    coverage = is_inside.reshape(len(windows), -1).mean(axis=1)
    return windows[coverage >= coverage.max() / 3].astype(np.float32)


def _fit_whitening(responses: Array) -> Array:
    """Return the matrix (sites, modes) that decorrelates `responses` (W, B, sites)."""
    samples = responses.reshape(-1, responses.shape[-1]).astype(float)
    variances, axes = np.linalg.eigh(samples.T @ samples / len(samples))
    is_kept = variances >= _MIN_MODE_VARIANCE * variances.mean()
    return (axes[:, is_kept] / np.sqrt(variances[is_kept] + 1e-20)).astype(np.float32)


def _select_patterns(
    config: EMConfig, centers: Array, sums: Array, count: int
) -> list[tuple[int, Array]]:
    """Return up to `count` pairs of a window and a pattern; a third are for rare states."""
    (scatter, control_scatter), (weighted, control_weighted) = sums
    prior = _CONTROL_PSEUDOCOUNT * np.eye(scatter.shape[1])
    roots = _compute_inverse_roots(control_scatter + prior)
    common = _find_patterns(roots @ scatter @ roots, roots)
    # A mode is visible only from some views, which gives all windows the same fourth moments.
    null_moments = np.mean(roots @ control_weighted @ roots, axis=0)
    roots = _compute_inverse_roots(scatter + prior)
    rare = _find_patterns(roots @ weighted @ roots - null_moments, roots)
    selected: list[tuple[int, Array]] = []
    is_available = np.ones(len(centers), bool)
    min_distance = 1.5 * thresholds.WINDOW_SPACING * config.mask.diameter_box_fraction
    while len(selected) < count and is_available.any():
        patterns = rare if len(selected) % 3 == 1 else common
        window = int(np.where(is_available, patterns.strengths, -np.inf).argmax())
        selected.append((window, patterns.vectors[window]))
        mates = config.pose_space.symmetry @ centers[window]
        is_available &= np.linalg.norm(centers - mates[:, None], axis=2).min(axis=0) > min_distance
    return selected


def _compute_inverse_roots(matrices: Array) -> Array:
    values, vectors = np.linalg.eigh(matrices)
    return vectors / np.sqrt(values[:, None]) @ vectors.swapaxes(1, 2)


def _find_patterns(matrices: Array, roots: Array) -> _Patterns:
    """Return the leading eigenvectors of `matrices` (W, M, M), which `roots` have whitened.

    A strength is the excess over the window's mean eigenvalue, which neighbouring particles raise.
    """
    values, vectors = np.linalg.eigh(matrices)
    leading = (roots @ vectors[..., -1:])[..., 0]
    leading /= np.linalg.norm(leading, axis=1, keepdims=True)
    return _Patterns(values[:, -1] - values.mean(axis=1), leading)
