"""CL2D (Sorzano et al. 2010): divisive alignment by correntropy, with a robust assignment."""

from __future__ import annotations

import logging
from functools import partial

import numpy as np

from ...backend.kernels import Array
from ...em.batch import Batch
from ...em.search.candidates import copy_poses
from ...imaging.fourier import VolumeGrid, compute_power, get_fourier_sampling
from ...imaging.masks import compute_pixel_radii
from ...imaging.poses import Poses
from .alignment import Aligner, select_best_candidates
from .msa import compute_msa

log = logging.getLogger(__name__)

_CANDIDATE_CLASS_COUNT = 5  # per image
_LABEL_CHANGE_TOLERANCE = 0.005  # fraction of the images
_MIN_CLASS_SIZE_RATIOS = (0.2, 0.25)  # relative to the mean and to the largest class size
_CORE_RADIUS = 3  # standard deviations


def classify_images(aligner: Aligner, class_count: int, max_iterations: int) -> tuple[Array, Poses]:
    """Return labels (N,) and poses. Each level doubles the class count, and then iterates."""
    labels, poses = aligner.align_reference_free(max_iterations)
    score_function = partial(compute_correntropy, aligner.config.mask.diameter_box_fraction)
    model = aligner.compute_averages(labels, poses, 1)
    own_scores = aligner.search_poses(model, poses, 1, 1, score_function)[1][:, 0]
    level_class_count = 1
    while level_class_count < class_count:
        first_new_label = level_class_count
        level_class_count = min(2 * level_class_count, class_count)
        for new_label in range(first_new_label, level_class_count):
            _split_largest_class(labels, own_scores, new_label)
        for iteration in range(1, max_iterations + 1):
            _replace_small_classes(labels, own_scores, level_class_count)
            model = aligner.compute_averages(labels, poses, level_class_count)
            candidates, scores = aligner.search_poses(
                model, poses, iteration, _CANDIDATE_CLASS_COUNT, score_function
            )
            # Noise and neighbouring particles offset all scores of an image equally.
            relative = scores - scores.mean(axis=1, keepdims=True)
            merits = compute_robust_merits(candidates.volume_index, relative, labels)
            best = select_best_candidates(candidates, merits)
            own_scores = select_best_candidates(scores, merits)
            previous_labels = labels
            labels, poses = best.volume_index.astype(int), copy_poses(best)
            if np.mean(labels != previous_labels) < _LABEL_CHANGE_TOLERANCE:
                break
        log.info(f"Level with {level_class_count} classes finished after {iteration} iterations.")
    return labels, poses


def compute_correntropy(diameter: float, batch: Batch, slices: Array) -> Array:
    """Return (B, M) means of exp(-(x - a)² / 2σ²) in the mask; σ² is twice the image variance."""
    max_shell = batch.alignment_sampling.max_shell
    sampling = get_fourier_sampling(VolumeGrid.from_max_shell(max_shell, 2).size, max_shell)
    spectra = (batch.whitened[:, None] - slices).reshape(-1, len(sampling))
    is_inside = compute_pixel_radii(sampling.box_size) <= diameter * sampling.box_size / 2
    residuals = sampling.compute_inverse_fft(spectra)[:, is_inside]
    variance = 2 * compute_power(batch.whitened).sum(axis=1).mean() / sampling.box_size**4
    return np.exp(residuals**2 / np.float32(-4 * variance)).mean(axis=1).reshape(slices.shape[:2])


def compute_robust_merits(candidate_labels: Array, scores: Array, labels: Array) -> Array:
    """Return (N, M) P(a member scores lower) · P(a non-member scores lower) per candidate.

    Raw `scores` (N, M) would favour large classes, whose averages are less noisy. `labels` (N,)
    are the current classes.
    """
    merits, is_member = np.ones(scores.shape), candidate_labels == labels[:, None]
    for label in np.unique(candidate_labels):
        is_candidate = candidate_labels == label
        for is_compared in is_member, ~is_member:
            sorted_scores = np.sort(scores[is_candidate & is_compared])
            ranks = np.searchsorted(sorted_scores, scores[is_candidate])
            merits[is_candidate] *= (ranks + 1) / (len(sorted_scores) + 2)
    return merits + 1e-6 * scores


def find_class_cores(vectors: Array, labels: Array) -> Array:
    """Flag aligned images (N, d) within 3 σ in their class's first two principal components."""
    is_core = np.ones(len(labels), bool)
    for label in np.flatnonzero(np.bincount(labels) > 3):
        coordinates = compute_msa(vectors[labels == label], "euclidean", 2).coordinates
        is_core[labels == label] = (
            np.linalg.norm(coordinates / (coordinates.std(axis=0) + 1e-30), axis=1) <= _CORE_RADIUS
        )
    return is_core


def _split_largest_class(labels: Array, own_scores: Array, new_label: int) -> None:
    """Move the worse-scoring half of the largest class to `new_label`, in place."""
    members = np.flatnonzero(labels == np.bincount(labels).argmax())
    labels[members[np.argsort(own_scores[members])[: len(members) // 2]]] = new_label


def _replace_small_classes(labels: Array, own_scores: Array, class_count: int) -> None:
    """Give each nearly empty class half of the largest class, in place."""
    sizes = np.bincount(labels, minlength=class_count)
    mean_ratio, max_ratio = _MIN_CLASS_SIZE_RATIOS
    for label in np.flatnonzero(sizes < min(mean_ratio * sizes.mean(), max_ratio * sizes.max())):
        _split_largest_class(labels, own_scores, int(label))
