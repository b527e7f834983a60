"""Poses, and rotation matrices from image coordinates (x, y, view direction) to map coordinates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..backend.kernels import Array


@dataclass(frozen=True)
class Poses:
    """The poses of N particles: map point p appears in an image at (Rᵀ p)[:2] - origin.

    Indexing selects particles.

    Attributes
    ----------
    rotations : (N, 3, 3) float32
        The matrices R.
    origins : (N, 2) float32, or (N, 3) for subtomograms
        Shifts (x, y[, z]) that re-center the particles, in pixels.
    """

    rotations: Array
    origins: Array

    def __getitem__(self, index: Any) -> Poses:
        return Poses(self.rotations[index], self.origins[index])

    def compute_recentered_origins(self, map_offsets: Array) -> Array:
        """Return the origins for maps that are shifted by -`map_offsets` (N, 3), in pixels."""
        image_offsets = np.einsum("ni,nij->nj", map_offsets, self.rotations)
        return self.origins - image_offsets[:, : self.origins.shape[1]]


def convert_eulers_to_rotations(eulers: Array) -> Array:
    """Return the float32 rotations (..., 3, 3) R = Rz(rot) Ry(tilt) Rz(psi).

    `eulers` (..., 3) are RELION's (rot, tilt, psi) in degrees. In 2D, tilt = 180° is a mirror.
    """
    # SciPy's Rotation.from_euler is 2.5 to 5 times slower for batches of 128 or more.
    rot, tilt, psi = np.moveaxis(np.radians(eulers), -1, 0)
    rotations = _make_rotations(rot, 2) @ _make_rotations(tilt, 1) @ _make_rotations(psi, 2)
    return rotations.astype(np.float32)


def convert_rotations_to_eulers(rotations: Array) -> Array:
    """Return RELION's (rot, tilt, psi) (..., 3), in degrees, of `rotations` (..., 3, 3).

    A view along ±z has rot = 0, as in RELION's 2D classes.
    """
    # SciPy's Rotation.as_euler is over 15 times slower for batches, and in 1.10 warns at the poles.
    m = np.moveaxis(rotations.astype(float), (-2, -1), (0, 1))
    sin_tilt = np.hypot(m[0, 2], m[1, 2])
    is_polar = sin_tilt < 1e-5
    rot = np.where(is_polar, 0, np.arctan2(m[1, 2], m[0, 2]))
    psi = np.where(is_polar, np.arctan2(m[1, 0], m[1, 1]), np.arctan2(m[2, 1], -m[2, 0]))
    tilt = np.arctan2(np.where(is_polar, 0, sin_tilt), m[2, 2])
    return np.degrees(np.stack([rot, tilt, psi], axis=-1))


def draw_random_rotations(rng: np.random.Generator, count: int) -> Array:
    """Draw rotations (count, 3, 3) from the uniform distribution on SO(3)."""
    rot, psi = rng.uniform(-180, 180, (2, count))
    tilt = np.degrees(np.arccos(rng.uniform(-1, 1, count)))
    return convert_eulers_to_rotations(np.stack([rot, tilt, psi], axis=1))


def create_uniform_views(count: int) -> Array:
    """Return rotations (count, 3, 3) with psi = 0 and view directions on a Fibonacci sphere."""
    index = np.arange(count)
    tilt = np.degrees(np.arccos(1 - (2 * index + 1) / count))
    return convert_eulers_to_rotations(
        np.stack([index * 180 * (3 - np.sqrt(5)), tilt, 0 * tilt], axis=1)
    )


def create_in_plane_rotations(psi: Array | float) -> Array:
    """Return the rotations (..., 3, 3) about z by `psi` (...) in degrees."""
    return _make_rotations(np.radians(psi), 2).astype(np.float32)


def compute_rotation_cosines(first: Array, second: Array, symmetry_operators: Array) -> Array:
    """Return the cosine (...) of the angular distance between rotations (..., 3, 3).

    The distance is the smallest over the `symmetry_operators` (G, 3, 3) applied to `second`.
    """
    equivalent_rotations = symmetry_operators @ second[..., None, :, :]
    return (np.einsum("...ij,...gij->...g", first, equivalent_rotations).max(axis=-1) - 1) / 2


def _make_rotations(radians: Array, axis: int) -> Array:
    """Return right-handed rotations (..., 3, 3) about x, y or z, for `axis` 0, 1 or 2."""
    i, j = (axis + 1) % 3, (axis + 2) % 3
    matrices = np.tile(np.eye(3), (*np.shape(radians), 1, 1))
    matrices[..., i, i] = matrices[..., j, j] = np.cos(radians)
    matrices[..., j, i] = np.sin(radians)
    matrices[..., i, j] = -np.sin(radians)
    return matrices
