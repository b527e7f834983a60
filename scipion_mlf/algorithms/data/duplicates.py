"""Detection of picks that show the same particle, and therefore share their noise."""

from __future__ import annotations

import numpy as np
from scipy.spatial import KDTree

from ..backend.kernels import Array
from ..imaging.fourier import get_max_shell
from ..imaging.masks import compute_pixel_radii
from .particles import ParticleSource

_NEIGHBOR_COUNT = 2  # Further copies of a particle are connected transitively.
_MAX_SHELL = 24  # About 900 coefficients suffice to detect shared noise.
_MAX_SHIFT_BOX_FRACTION = 1 / 3  # Picks further apart are aligned to different particles.
# Images at the largest shift correlate by about 0.6; unrelated ones by 1 / sqrt(2 coefficients).
_MIN_PHASE_CORRELATION, _MIN_STANDARD_ERRORS = 0.3, 6
_PAIRS_PER_STEP = 64


def find_duplicate_pairs(particles: ParticleSource, indices: Array, positions: Array) -> Array:
    """Find the pairs of picks from one micrograph that share most of their pixels.

    Tables seldom state the unit of their coordinates, so distance only orders the candidates.
    Pairs are verified by phase correlation, nearest first, until a whole step finds no duplicate.

    Parameters
    ----------
    particles : ParticleDataset
        The data set.
    indices : (n,) int
        Particles to examine.
    positions : (n, d)
        Coordinates, in any unit, that are close for duplicates.

    Returns
    -------
    (M, 2) int
        Particle indices of the duplicate pairs.
    """
    # An extra coordinate places different micrographs beyond the search radius.
    separation = 2 * np.sqrt(positions.shape[1]) * np.ptp(positions) + 1
    points = np.column_stack([positions, separation * particles.micrograph_index[indices]])
    distances, neighbors = KDTree(points).query(
        points, _NEIGHBOR_COUNT + 1, distance_upper_bound=separation * 0.75
    )
    is_candidate = np.isfinite(distances) & (neighbors != np.arange(len(points))[:, None])
    pairs = np.column_stack([np.nonzero(is_candidate)[0], neighbors[is_candidate]])
    pairs, unique_indices = np.unique(np.sort(pairs, axis=1), axis=0, return_index=True)
    pairs = indices[pairs[np.argsort(distances[is_candidate][unique_indices], kind="stable")]]
    duplicates = [pairs[:0]]
    for start in range(0, len(pairs), _PAIRS_PER_STEP):
        candidates = pairs[start : start + _PAIRS_PER_STEP]
        batches = particles.split_batches(np.arange(len(candidates)))
        is_duplicate = np.concatenate(
            [_has_shared_noise(particles, candidates[batch]) for batch in batches]
        )
        if not is_duplicate.any():
            break
        duplicates.append(candidates[is_duplicate])
    return np.concatenate(duplicates)


def _has_shared_noise(particles: ParticleSource, pairs: Array) -> Array:
    """Return (M,): whether the phase correlation of each pair has a peak at a small shift."""
    max_shell = min(_MAX_SHELL // (particles.dimensions - 1), get_max_shell(particles.box_size))
    sampling = particles.get_sampling(max_shell)
    (first, ctf), (second, _) = (particles.load_spectra(indices, sampling) for indices in pairs.T)
    phases = np.exp(1j * (np.angle(first) - np.angle(second))).astype(np.complex64)
    is_measured = (ctf != 0) & (sampling.shell_indices > 0)
    # Twofold oversampling keeps the height of a peak that lies between pixels.
    oversampled = sampling.with_size(4 * max_shell + 4, max_shell)
    max_shift = _MAX_SHIFT_BOX_FRACTION * oversampled.box_size
    is_near = compute_pixel_radii(oversampled.box_size, sampling.dimensions) <= max_shift
    value_counts = 2 * np.maximum(is_measured.sum(axis=1), 1)
    correlations = oversampled.compute_inverse_fft(phases * is_measured)[:, is_near]
    peaks = correlations.max(axis=1) * is_near.size / value_counts
    return peaks > np.maximum(_MIN_PHASE_CORRELATION, _MIN_STANDARD_ERRORS / np.sqrt(value_counts))
