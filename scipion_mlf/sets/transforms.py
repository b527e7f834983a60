"""Scipion's alignment matrices, which map a particle's coordinates to its class's, in pixels."""

from __future__ import annotations

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.poses import Poses

# This plugin rounds the matrices that it stores, which distinguishes them from other plugins'.
MATRIX_DECIMALS = 6


def convert_poses_to_matrices(poses: Poses) -> Array:
    """Return the matrices [R | R·origin], of shape (N, 4, 4)."""
    matrices = np.tile(np.eye(4), (len(poses.origins), 1, 1))
    matrices[:, :3, :3] = poses.rotations
    axes = poses.rotations[:, :, : poses.origins.shape[1]]
    matrices[:, :3, 3] = np.einsum("nij,nj->ni", axes, poses.origins)
    return matrices


def convert_matrices_to_poses(matrices: Array, dimensions: int = 2) -> Poses:
    """Return the poses of `matrices` (N, 4, 4), with origins (N, `dimensions`) in pixels."""
    rotations = matrices[:, :3, :3].copy()
    # An in-plane mirror becomes a proper rotation with a tilt of 180°, whatever its third column.
    rotations[:, :, 2] = np.cross(rotations[:, :, 0], rotations[:, :, 1])
    return Poses(
        rotations, np.einsum("nij,ni->nj", rotations[:, :, :dimensions], matrices[:, :3, 3])
    )
