"""Rigid-body alignment of a map to another map, or to the axes of a point group.

Maps are origin-first (z, y, x) unless stated. Points are (x, y, z), and lengths are in box units.
"""

from __future__ import annotations

from typing import Callable

import numpy as np
from scipy import ndimage
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation

from ..backend.kernels import Array
from .fourier import VolumeGrid, center_origin, uncenter_origin
from .poses import draw_random_rotations

# The global search scores many rotations at few points; the best are refined at many points.
_GLOBAL_ROTATION_COUNT, _GLOBAL_POINT_COUNT = 6000, 120
_LOCAL_ROTATION_COUNT, _LOCAL_POINT_COUNT = 6, 1200
_BLUR_SIGMA = 0.04  # diameters; widens the optimum enough for the global search


def transform_map(volume: Array, rotation: Array, center: Array | float = 0.0) -> Array:
    """Return the map p ↦ volume(`rotation` · p + `center`), by cubic spline interpolation."""
    matrix = rotation[::-1, ::-1]  # in (z, y, x) order
    origin = np.full(3, len(volume) // 2)
    offset = origin - matrix @ origin + np.flip(np.broadcast_to(center, 3)) * len(volume)
    return uncenter_origin(ndimage.affine_transform(center_origin(volume), matrix, offset))


def find_symmetry_frame(
    volume: Array, operators: Array, diameter: float
) -> tuple[Array, Array, float]:
    """Find the transform that puts the symmetry axes of `volume` on those of `operators` (G, 3, 3).

    Returns
    -------
    rotation : (3, 3)
    center : (3,)
        The arguments of `transform_map`.
    correlation : float
        Mean correlation between the symmetry mates of the transformed map.
    """

    def correlate_mates(values: Array, points: Array) -> Array:
        values = values - values.mean(axis=-1, keepdims=True)
        symmetric_power = np.mean(values.mean(axis=-2) ** 2, axis=-1)
        symmetric_fraction = symmetric_power / (np.mean(values**2, axis=(-2, -1)) + 1e-30)
        return (symmetric_fraction * len(operators) - 1) / (len(operators) - 1)

    return _search_transform(volume, diameter, operators, correlate_mates)


def compute_centroid(volume: Array) -> Array:
    """Return the centroid (3,) of the power in voxels above 20 % of the peak magnitude."""
    mass = np.maximum(volume**2 - 0.04 * np.max(volume**2), 0)
    moments = [np.sum(mass * axis) for axis in VolumeGrid.from_maps(volume).coordinates[::-1]]
    return np.array(moments) / (mass.sum() + 1e-30)


def superpose_maps(volume: Array, target: Array, diameter: float) -> tuple[float, Array, Array]:
    """Find the transform of `volume` that maximizes its correlation with `target`.

    Returns
    -------
    correlation : float
        Within a sphere of `diameter`.
    rotation : (3, 3)
    center : (3,)
        The arguments of `transform_map`.
    """
    identity = np.eye(3)
    volume_center, target_center = compute_centroid(volume), compute_centroid(target)
    volume = transform_map(volume, identity, volume_center)
    target = center_origin(transform_map(target, identity, target_center))

    def correlate_values(values: Array, points: Array) -> Array:
        samples = values[..., 0, :], interpolate_map(target, points)
        a, b = (sample - sample.mean(axis=-1, keepdims=True) for sample in samples)
        return a @ b / (np.linalg.norm(a, axis=-1) * np.linalg.norm(b) + 1e-30)

    rotation, center, score = _search_transform(volume, diameter, identity[None], correlate_values)
    return score, rotation, volume_center + center - rotation @ target_center


def interpolate_map(centered_volume: Array, points: Array) -> Array:
    """Interpolate a centered map linearly at `points` (..., 3)."""
    size = len(centered_volume)
    coordinates = np.moveaxis(points, -1, 0)[::-1] * size + size // 2
    return ndimage.map_coordinates(centered_volume, coordinates, order=1)


def _search_transform(
    volume: Array, diameter: float, operators: Array, similarity: Callable[[Array, Array], Array]
) -> tuple[Array, Array, float]:
    """Return the rotation and center that maximize `similarity`, and its maximum.

    `similarity` takes the transformed map's values (..., G, M) at the symmetry mates of M points,
    and the points (M, 3).
    """
    rng = np.random.default_rng(0)
    all_points = rng.uniform(-0.5, 0.5, (2 * _LOCAL_POINT_COUNT, 3))
    all_points = diameter * all_points[np.linalg.norm(all_points, axis=1) < 0.5]
    local_points = all_points[: max(_LOCAL_POINT_COUNT * 4 // max(len(operators), 4), 100)]
    sharp, blurred = map(
        center_origin,
        (volume, VolumeGrid.from_maps(volume).apply_gaussian_blur(volume, _BLUR_SIGMA * diameter)),
    )

    def compute_score(
        density: Array, points: Array, rotations: Array, center: Array | float = 0.0
    ) -> Array:
        mates = (points @ operators) @ rotations.swapaxes(-1, -2)[..., None, :, :] + center
        return similarity(interpolate_map(density, mates), points)

    def refine_transform(initial_rotation: Array) -> tuple[Array, Array, float]:
        def decode_step(step: Array) -> tuple[Array, Array]:
            rotation = initial_rotation @ Rotation.from_rotvec(step[:3]).as_matrix()
            return rotation, step[3:] * diameter / 2

        def compute_loss(step: Array, density: Array) -> Array:
            return -compute_score(density, local_points, *decode_step(step))

        step = np.zeros(6)
        options = {"eps": 1e-3, "ftol": 1e-5}
        for density in blurred, sharp:
            result = minimize(compute_loss, step, (density,), method="L-BFGS-B", options=options)
            step = result.x
        return (*decode_step(step), -float(result.fun))

    rotations = draw_random_rotations(
        rng, _GLOBAL_ROTATION_COUNT * 2 // max(len(operators), 2) + 500
    )
    scores = compute_score(blurred, all_points[:_GLOBAL_POINT_COUNT], rotations)
    candidates = rotations[np.argsort(-scores)[:_LOCAL_ROTATION_COUNT]]
    return max(map(refine_transform, candidates), key=lambda transform: transform[2])
