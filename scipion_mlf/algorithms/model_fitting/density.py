"""Density on an orthogonal grid, and the per-atom match scores that are derived from it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import ndimage

from ..backend.kernels import Array, kernel

DEFAULT_SPACING = 0.5  # Å
TEMPLATE_COUNT = 12
_TEMPLATE_SIZE = 5  # voxels per edge
_BLUR_SIGMA = 0.3  # Å; widens the peaks for the search, and allows for high B-factors
_SATURATION_LEVEL = 0.3  # normalised density above which the match score grows logarithmically
_MATCH_SCALE = 6  # nats per atom and unit of the logarithm
_CONTRAST_WINDOW = 4  # Å
_MIN_LOCAL_PEAK = 0.6  # normalised density; limits the amplification of the solvent


@dataclass(frozen=True)
class Density:
    """A density map, or a map of match scores.

    Attributes
    ----------
    values
        float32, indexed as (x, y, z).
    origin
        (3,) coordinates of the first voxel in Å.
    spacing
        The voxel size in Å.
    """

    values: Array
    origin: Array
    spacing: float

    @property
    def kernel_grid(self) -> tuple[Array, Array, float]:
        """The `grid` argument of `interpolate_with_gradient`."""
        return self.values, self.origin, 1 / self.spacing

    def interpolate_at(self, points: Array) -> Array:
        """Return the trilinearly interpolated values (...) at `points` (..., 3) in Å."""
        flat_points = np.ascontiguousarray(points, float).reshape(-1, 3)
        return _interpolate_points(self.kernel_grid, flat_points).reshape(points.shape[:-1])

    def normalize_values(self, backbone: Array | None = None) -> Density:
        """Rescale so that the solvent (the median) is 0 and the median at `backbone` (A, 3) is 1.

        Without `backbone`, the 99th percentile becomes 1.
        """
        sample = self.values[::2, ::2, ::2]
        low = np.median(sample)
        high = (
            np.quantile(sample, 0.99)
            if backbone is None
            else np.median(self.interpolate_at(backbone))
        )
        return replace(self, values=(self.values - low) / np.float32(max(high - low, 1e-30)))

    def compute_match_scores(self, backbone: Array | None = None) -> Density:
        """Return the score in nats of an atom at each voxel; `backbone` sets the density scale.

        The score saturates, so that one strong peak cannot compensate for atoms outside density.
        """
        blurred = ndimage.gaussian_filter(self.values, _BLUR_SIGMA / self.spacing, truncate=2.5)
        ratio = replace(self, values=blurred).normalize_values(backbone).values
        ratio /= np.float32(_SATURATION_LEVEL)
        scores = _MATCH_SCALE * np.where(ratio > 0, np.log1p(np.abs(ratio)), ratio)
        return replace(self, values=scores)

    def equalize_local_contrast(self) -> Density:
        """Divide by the smoothed local maximum, so that a search does not miss weak regions."""
        normalized = self.normalize_values().values
        window = round(_CONTRAST_WINDOW / self.spacing)
        peaks = ndimage.uniform_filter(ndimage.maximum_filter(normalized, window), window)
        return replace(self, values=normalized / np.maximum(peaks, np.float32(_MIN_LOCAL_PEAK)))

    def learn_templates(self, coordinates: Array, seed: int) -> Array:
        """Return unit-norm k-means centres (12, 5, 5, 5) of the patches at `coordinates` (A, 3)."""
        from sklearn.cluster import KMeans  # slow to import

        shape = [_TEMPLATE_SIZE] * 3
        offsets = self.spacing * (np.indices(shape).reshape(3, -1).T - _TEMPLATE_SIZE // 2)
        patches = self.interpolate_at(coordinates[:, None] + offsets)
        patches /= np.linalg.norm(patches, axis=1, keepdims=True) + 1e-20
        centers = KMeans(TEMPLATE_COUNT, n_init=3, random_state=seed).fit(patches).cluster_centers_
        centers /= np.linalg.norm(centers, axis=1, keepdims=True)
        return centers.reshape(-1, *shape).astype(np.float32)

    def compute_template_similarity(self, templates: Array) -> Density:
        """Return the cubed cosine similarity between each voxel's patch and its best template."""
        best = np.zeros_like(self.values)
        for template in templates:
            np.maximum(best, ndimage.correlate(self.values, template), out=best)
        power = _TEMPLATE_SIZE**3 * ndimage.uniform_filter(self.values**2, _TEMPLATE_SIZE)
        # Adding the mean power keeps weak noise that resembles a template from scoring highly.
        return replace(self, values=(best / np.sqrt(np.abs(power) + power.mean())) ** 3)


@kernel
def interpolate_with_gradient(grid: Any, x: float, y: float, z: float) -> Any:
    """Return the trilinear value and its three derivatives per Å, clamping to the grid's edge."""
    values, origin, scale = grid
    i, u = _split_coordinate((x - origin[0]) * scale, values.shape[0])
    j, v = _split_coordinate((y - origin[1]) * scale, values.shape[1])
    k, w = _split_coordinate((z - origin[2]) * scale, values.shape[2])
    value = dx = dy = dz = 0.0
    for a in range(2):
        for b in range(2):
            low, high = values[i + a, j + b, k], values[i + a, j + b, k + 1]
            along_z = low + w * (high - low)
            x_weight, y_weight = u if a else 1 - u, v if b else 1 - v
            value += x_weight * y_weight * along_z
            dz += x_weight * y_weight * (high - low)
            dx += (2 * a - 1) * y_weight * along_z
            dy += (2 * b - 1) * x_weight * along_z
    return value, dx * scale, dy * scale, dz * scale


@kernel
def _split_coordinate(coordinate: float, length: int) -> Any:
    """Return the integer and fractional parts of a voxel coordinate, clamped to the axis."""
    coordinate = min(max(coordinate, 0.0), length - 1.001)
    return int(coordinate), coordinate - int(coordinate)


@kernel
def _interpolate_points(grid: Any, points: Array) -> Array:
    values = np.empty(len(points))
    for n in range(len(points)):
        values[n] = interpolate_with_gradient(grid, points[n, 0], points[n, 1], points[n, 2])[0]
    return values
