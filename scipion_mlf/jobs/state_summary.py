"""The part of a classification's report that is cheap enough to compute in every iteration."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..algorithms.analysis.partition_metrics import estimate_fraction_errors
from ..algorithms.backend.kernels import Array
from ..algorithms.data.particles import ParticleSource
from ..algorithms.em.pose_space import PoseSpace
from ..algorithms.em.state import EMState, ParticleEstimates
from ..io.state_schema import encode_iteration, encode_noise
from .em_config import convert_shell_to_resolution

_POSTERIOR_BIN_COUNT = 25
_VIEW_BIN_COUNTS = (12, 24)  # equal areas: the cosine of the tilt, and the azimuth


def get_output_posteriors(estimates: ParticleEstimates) -> Array:
    """Return rows that sum to 1: (N, K + 1) if any particle is an outlier, otherwise (N, K)."""
    posteriors = estimates.posteriors_with_outliers
    if np.any(posteriors.argmax(axis=1) == estimates.posteriors.shape[1]):
        return posteriors
    return estimates.posteriors / estimates.posteriors.sum(axis=1, keepdims=True)


def summarize_state(
    particles: ParticleSource, pose_space: PoseSpace, state: EMState
) -> dict[str, Any]:
    """Return report entries that describe the particles assigned so far."""
    model, paths = state.model, state.tree.paths
    indices = np.flatnonzero(state.estimates.is_assigned)
    estimates = state.estimates[indices]
    defocus = particles.ctf.defocus[indices]
    posteriors = get_output_posteriors(estimates)
    labels, max_posteriors = posteriors.argmax(axis=1), posteriors.max(axis=1)
    errors = estimate_fraction_errors(posteriors)
    classes = []
    for label, column in enumerate(posteriors.T):
        is_member = labels == label
        is_outlier_class = label == len(paths)
        entry: dict[str, Any] = {
            "number": label + 1,
            "share": float(column.mean(dtype=float)),
            "share_error": round(float(errors[label]), 5),
            "particles": int(is_member.sum()),
            "confidence": float(column[is_member].mean()) if is_member.any() else 0.0,
            "outliers": is_outlier_class,
            "junk": is_outlier_class,
            "path": None if is_outlier_class else paths[label].rstrip("/"),
        }
        if is_member.any():
            entry["defocus"] = np.quantile(defocus[is_member], [0.25, 0.5, 0.75]).round().tolist()
        if pose_space.dimensions == 3 and not is_outlier_class:
            entry["views"] = _count_views(
                pose_space.symmetry, estimates.poses.rotations[is_member, :, 2]
            )
        if model.priors.constraint_parameters is not None and not is_outlier_class:
            twist, rise = model.priors.constraint_parameters[label].tolist()
            entry.update(twist=round(twist, 4), rise=round(rise * particles.box_size_angstrom, 4))
        classes.append(entry)
    histogram, _ = np.histogram(max_posteriors.clip(0, 1), _POSTERIOR_BIN_COUNT, (0, 1))
    return {
        "converged": state.converged,
        "scoring_limit": convert_shell_to_resolution(particles, model.alignment_max_shell),
        "confidence": float(max_posteriors.mean(dtype=float)),
        "certainty": histogram.tolist(),
        "shared_fsc": [] if model.fsc is None else model.fsc.round(4).tolist(),
        "noise": encode_noise(model.noise),
        "classes": classes,
        "iterations": [
            {
                **encode_iteration(record),
                "limit": convert_shell_to_resolution(particles, record.alignment_max_shell),
            }
            for record in state.history
        ],
    }


def _count_views(symmetry: Array, directions: Array) -> list[list[float]]:
    """Return the histogram of view `directions` (N, 3), averaged over the `symmetry` operators."""
    bounds = [(-1, 1), (-np.pi, np.pi)]
    counts = sum(
        np.histogram2d(z.clip(-1, 1), np.arctan2(y, x, dtype=float), _VIEW_BIN_COUNTS, bounds)[0]
        for x, y, z in (operator @ directions.T for operator in symmetry)
    )
    return np.round(counts / len(symmetry), 1).tolist()
