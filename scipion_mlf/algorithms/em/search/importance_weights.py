"""Multiple-importance-sampling weights of pose candidates whose Gaussians may overlap."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...backend.kernels import Array, kernel, ordered_kernel
from .candidates import PoseCandidates

# Squared Mahalanobis distances between two candidates of the same volume.
_MERGE_DISTANCE = 1.0  # below it, they have converged to the same mode
_OVERLAP_DISTANCE = 16.0  # above it, their overlap is neglected


def compute_importance_weights(
    candidates: PoseCandidates,
    symmetry_operators: Array,
    max_angle: float,
) -> None:
    """Set `log_weight` from `log_mass`, so that each region of the posterior is counted once.

    Candidates on the same mode are merged, which frees the slot of the one with less mass. The
    mass of each remaining candidate i is divided by its coverage Σⱼ πⱼ exp(-dᵢⱼ² / 2), where π is
    the inclusion probability and d the Mahalanobis distance. Neighbours thus share their mass, and
    an isolated candidate also represents those that were not sampled.

    Parameters
    ----------
    candidates : (B, M)
        Candidates after `optimize_poses`, updated in place.
    symmetry_operators : (G, 3, 3)
        Rotations of the point group. The nearest equivalent pose determines a distance.
    max_angle
        Angle in radians above which two rotations are taken not to overlap.
    """
    _compute_weights(
        candidates.volume_index,
        candidates.rotation.reshape(*candidates.shape, 9),
        candidates.origin,
        candidates.precision_cholesky,
        candidates.inclusion_probability,
        candidates.log_mass,
        candidates.log_weight,
        symmetry_operators,
        1 + 2 * math.cos(max_angle),
        np.empty((len(candidates), len(symmetry_operators), 9), symmetry_operators.dtype),
    )


@kernel
def _compute_weights(
    volume_index: Array,
    rotation: Array,
    origin: Array,
    cholesky: Array,
    inclusion: Array,
    log_mass: Array,
    log_weight: Array,
    operators: Array,
    min_trace: float,
    scratch: Array,
) -> None:
    """Process each particle independently, with its own row of `scratch` (B, G, 9).

    Rotation matrices are flattened by rows, so that their entries have constant offsets. The pair
    loop creates no array views, because their reference counting would dominate its run time.
    """
    for n in range(len(volume_index)):
        volumes, rotations, equivalents = volume_index[n], rotation[n], scratch[n]
        origins, factors = origin[n], cholesky[n]
        coverage = log_weight[n]  # The output holds the coverage until the last loop.
        for a in range(len(volumes)):
            coverage[a] = inclusion[n, a]
        for b in range(1, len(volumes)):
            if volumes[b] < 0:
                continue
            _apply_symmetry(operators, _load_matrix(rotations, b), equivalents)
            for a in range(b):
                if volumes[b] < 0 or volumes[b] != volumes[a]:
                    continue
                distance = _OVERLAP_DISTANCE
                for g in range(len(operators)):
                    left, right = _load_matrix(rotations, a), _load_matrix(equivalents, g)
                    if _compute_relative_trace(left, right) > min_trace:
                        distance = min(
                            distance, _compute_distance(left, right, origins, factors, a, b)
                        )
                if distance < _MERGE_DISTANCE:
                    survivor, duplicate = (a, b) if log_mass[n, a] > log_mass[n, b] else (b, a)
                    increment = min(inclusion[n, duplicate], 1 - inclusion[n, survivor])
                    inclusion[n, survivor] += increment
                    coverage[survivor] += increment
                    volumes[duplicate] = -1
                elif distance < _OVERLAP_DISTANCE:
                    overlap = math.exp(-distance / 2)
                    coverage[a] += inclusion[n, b] * overlap
                    coverage[b] += inclusion[n, a] * overlap
        for a in range(len(volumes)):
            log_weight[n, a] = (
                log_mass[n, a] - math.log(coverage[a]) if volumes[a] >= 0 else -np.inf
            )


@kernel
def _load_matrix(matrices: Array, n: int) -> Any:
    """Return the flattened 3 × 3 matrix `matrices[n]` as a tuple of rows."""
    return (
        (matrices[n, 0], matrices[n, 1], matrices[n, 2]),
        (matrices[n, 3], matrices[n, 4], matrices[n, 5]),
        (matrices[n, 6], matrices[n, 7], matrices[n, 8]),
    )


@kernel
def _apply_symmetry(operators: Array, rotation: Any, equivalents: Array) -> None:
    """Set `equivalents` (G, 9) to `operators @ rotation`."""
    for g in range(len(operators)):
        for i in range(3):
            for j in range(3):
                total = np.float32(0)
                for k in range(3):
                    total += operators[g, i, k] * rotation[k][j]
                equivalents[g, 3 * i + j] = total


@kernel
def _compute_relative_trace(left: Any, right: Any) -> Any:
    """Return the trace of `left.T @ right`: 1 + 2 cos θ, for the angle θ between the rotations."""
    total = np.float32(0)
    for i in range(3):
        for k in range(3):
            total += left[k][i] * right[k][i]
    return total


@ordered_kernel
def _compute_relative_angle(left: Any, right: Any, i: int, j: int) -> Any:
    """Return entry (i, j) of the antisymmetric part of `left.T @ right`: a small angle in radians.

    The two sums nearly cancel, so their order is fixed to keep the rounding reproducible.
    """
    total = np.float32(0)
    for k in range(2, -1, -1):
        total -= left[k][j] * right[k][i]
    for k in range(3):
        total += left[k][i] * right[k][j]
    return np.float32(0.5) * total


@kernel
def _compute_distance(
    left: Any, right: Any, origins: Array, cholesky: Array, a: int, b: int
) -> float:
    """Return the squared Mahalanobis distance of slots a and b, averaged over their precisions.

    `left` is the rotation of slot a, and `right` is a symmetry equivalent of that of slot b.
    """
    difference = (
        _compute_relative_angle(left, right, 2, 1),
        _compute_relative_angle(left, right, 0, 2),
        _compute_relative_angle(left, right, 1, 0),
        origins[b, 0] - origins[a, 0],
        origins[b, 1] - origins[a, 1],
        origins[b, -1] - origins[a, -1],  # used only for subtomograms
    )
    parameter_count = 6 if origins.shape[1] == 3 else 5  # Constant bounds let the loops unroll.
    distance = 0.0
    for j in range(parameter_count):
        whitened_a = whitened_b = 0.0
        for i in range(j, parameter_count):
            whitened_a += cholesky[a, i, j] * difference[i]
            whitened_b += cholesky[b, i, j] * difference[i]
        distance += (whitened_a * whitened_a + whitened_b * whitened_b) / 2
    return distance
