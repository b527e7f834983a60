"""Maps of the residual variance in excess of the noise."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.ndimage import distance_transform_edt
from scipy.special import ndtri

from ...backend.kernels import Array
from ...em.config import BLOB_SIGMAS
from ...em.residual_analysis import WhitenedResidualBatch
from ...em.selection.residual_variance import BlobSites, compute_excess_z
from ...imaging.fourier import VolumeGrid, center_origin, compute_cosine_edge, interpolate_onto_grid
from ...imaging.masks import SoftMask
from .consensus import Consensus

SITE_SPACING = 0.9  # blob sigmas
_FALSE_POSITIVE_RATE = 0.01  # family-wise, over the whole map
_FOCUS_MARGIN = 2  # blob sigmas
_MAX_PEAK_COUNT = 10
_MIN_PEAK_DISTANCE = 5  # blob sigmas


@dataclass(frozen=True)
class VarianceMap:
    """The local variance of the density. Maps are centred, on the particles' grid.

    Attributes
    ----------
    variance
        (z, y, x) variance of the peak density of a Gaussian blob at each voxel.
    significance
        (z, y, x) z-scores of `variance`.
    z_threshold
        The z-score that noise exceeds anywhere in the map with a probability of 1 %.
    peaks
        The (x, y, z) of each significant maximum as a fraction of the box, and its z-score.
    """

    variance: Array
    significance: Array
    z_threshold: float
    peaks: list[tuple[Array, float]]

    def create_focus_mask(self, diameter: float) -> Array:
        """Return a centred soft mask around significant voxels; `diameter` is a box fraction."""
        sigma = BLOB_SIGMAS[0] * diameter
        distance = distance_transform_edt(self.significance <= self.z_threshold) / len(
            self.significance
        )
        return compute_cosine_edge(_FOCUS_MARGIN * sigma - distance, sigma)


def estimate_direct_variance(consensus: Consensus, expansion_group: Array) -> VarianceMap:
    """Estimate the variance in one pass, from matched-filter responses of the residuals to blobs.

    `expansion_group` (G, 3, 3) is the point group by which the particles were symmetry-expanded.
    """
    config, inliers = consensus.config, consensus.inlier_indices
    sites = BlobSites.from_config(config, BLOB_SIGMAS[:1], SITE_SPACING)

    def sum_moments(residuals: WhitenedResidualBatch) -> Array:
        responses, gain = sites.compute_responses(config, residuals)
        power, control = (responses**2).swapaxes(0, 1)
        return np.array([term.sum(axis=0) for term in (power, power**2, control, gain**2)], float)

    zeros = np.zeros((4, len(sites.sigmas)))
    sums = consensus.map_reduce(
        inliers, sum_moments, lambda results: sum((batch for _, batch in results), zeros)
    )
    mean_power, mean_squared_power, control, sensitivity = sums / len(inliers)
    null_power = control * sites.estimate_null_ratio(mean_power / (control + 1e-20))
    significance = compute_excess_z(
        mean_power, mean_squared_power, len(inliers), null_power, len(inliers)
    )
    sigma = float(sites.sigmas[0])
    # Symmetry copies are correlated near an axis; the sum approximates their redundancy.
    squared_distances = np.sum(
        (sites.coordinates @ expansion_group - sites.coordinates) ** 2, axis=2
    )
    significance /= np.sqrt(np.sum(1 / (1 + squared_distances / (2 * sigma**2)), axis=0))
    box_size = consensus.particles.box_size
    peak_density = (np.sqrt(2 * np.pi) * sigma * box_size) ** -3  # of a blob of unit mass
    variance = (mean_power - null_power) / sensitivity * peak_density**2
    return create_variance_map(
        box_size, config.mask, sites, SITE_SPACING * sigma, variance, significance
    )


def create_variance_map(
    box_size: int,
    mask: SoftMask,
    sites: BlobSites,
    step: float,
    variance: Array,
    significance: Array,
) -> VarianceMap:
    """Render values (S,) at `sites`, `step` box fractions apart, and find their peaks."""
    sigma = float(sites.sigmas[0])
    z_threshold = float(-ndtri(_FALSE_POSITIVE_RATE / len(variance)))
    render_values = partial(_render_map, VolumeGrid(box_size, 3), mask, sites.coordinates, step)
    peaks: list[tuple[Array, float]] = []
    remaining = significance.copy()
    while remaining.max() > z_threshold and len(peaks) < _MAX_PEAK_COUNT:
        peaks.append((sites.coordinates[remaining.argmax()].astype(float), float(remaining.max())))
        remaining[
            np.linalg.norm(sites.coordinates - peaks[-1][0], axis=1) < _MIN_PEAK_DISTANCE * sigma
        ] = 0
    return VarianceMap(render_values(variance), render_values(significance), z_threshold, peaks)


def _render_map(
    grid: VolumeGrid, mask: SoftMask, coordinates: Array, step: float, values: Array
) -> Array:
    voxel_indices = np.rint(coordinates / step).astype(int)
    half_width = np.abs(voxel_indices).max()
    cube = np.zeros((2 * half_width + 1,) * 3)
    cube[tuple(voxel_indices[:, ::-1].T + half_width)] = values
    return interpolate_onto_grid(cube, step, grid) * (center_origin(mask.render_mask(grid)) > 0.5)
