"""A binding site, its symmetry mates, and a decoy: the same mask where nothing should bind."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy import ndimage

from ...backend.kernels import Array
from ...imaging.fourier import VolumeGrid, center_origin
from ...imaging.masks import SoftMask
from ...imaging.poses import draw_random_rotations
from ...imaging.superposition import transform_map

_GRID = VolumeGrid(64, 3)
_SAME_SITE_OVERLAP = 0.7  # fraction of a mask inside its mate, above which both are one site
_DECOY_OVERLAP_TOLERANCE = 0.02  # fraction of a decoy that may overlap a site
_MAX_DECOY_OVERLAP = 0.15  # the same, once all shift ranges have been tried
_DECOY_CANDIDATE_COUNT = 300
_DECOY_SHIFT_RANGES = (0, 0.1, 0.3)  # diameters


@dataclass(frozen=True)
class Site:
    """A masked region. Coordinates and lengths are fractions of the box edge."""

    region: SoftMask
    points: Array  # (M, 3): the (x, y, z) of the voxels inside the mask

    @classmethod
    def from_mask(cls, region: SoftMask) -> Site:
        voxels = np.argwhere(center_origin(region.render_mask(_GRID)) > 0.5)[:, ::-1]
        return cls(region, (voxels - _GRID.size // 2) / np.float32(_GRID.size))

    @property
    def center(self) -> Array:
        return self.points.mean(axis=0)

    @property
    def radius(self) -> float:
        return float(np.linalg.norm(self.points - self.center, axis=1).max() + 1 / _GRID.size)

    def find_stabilizer(self, group: Array) -> Array:
        """Return the rotations of `group` (G, 3, 3) that map the site onto itself."""
        overlaps = _average_at_points(self._render_binary_mask(), self.points @ group)
        return group[overlaps > _SAME_SITE_OVERLAP]

    def covers_multiple_mates(self, group: Array) -> bool:
        """Return whether the mask has separate components that are symmetry mates."""
        labels, component_count = ndimage.label(self._render_binary_mask())
        first_label = labels[labels > 0][0]
        first_points = self.points[labels[labels > 0] == first_label]
        overlaps = _average_at_points((labels > 0) & (labels != first_label), first_points @ group)
        return component_count > 1 and overlaps.max() > _SAME_SITE_OVERLAP

    def find_mates(self, group: Array) -> Array:
        """Return one rotation (n, 3, 3) for each distinct symmetry mate.

        At the pose `mate @ rotation`, that mate takes the position of this site.
        """
        stabilizer_group = self.find_stabilizer(group)
        mates = group[:1]
        for rotation in group:
            if np.abs((stabilizer_group @ rotation)[:, None] - mates).max(axis=(2, 3)).min() > 1e-3:
                mates = np.concatenate([mates, rotation[None]])
        return mates

    def find_decoy(
        self, group: Array, consensus_map: Array, rng: np.random.Generator
    ) -> Site | None:
        """Return a control site of similar mean density that overlaps no mate, or None.

        It keeps the site's distance from the centre if possible, because the noise depends on it.
        """
        exclusion_mask = ndimage.binary_dilation(self._render_binary_mask())
        density = center_origin(_GRID.resample_maps(consensus_map))
        sample = rng.permutation(self.points)[:500]
        rotations = draw_random_rotations(rng, _DECOY_CANDIDATE_COUNT)
        diameter = self.region.diameter_box_fraction
        max_radius = max(np.linalg.norm(sample, axis=1).max(), diameter / 2) + 1e-6
        for shift_range in _DECOY_SHIFT_RANGES:
            shifts = rng.uniform(-shift_range, shift_range, (len(rotations), 1, 3)) * diameter
            candidates = sample @ rotations + shifts
            overlap = 1.0 * (np.linalg.norm(candidates, axis=2).max(axis=1) > max_radius)
            for mate in group:
                overlap += _average_at_points(exclusion_mask, candidates @ mate)
            for mate in self.find_mates(group)[1:]:
                decoy_mates = (candidates @ mate - shifts) @ rotations.swapaxes(1, 2)
                overlap += _average_at_points(exclusion_mask, decoy_mates)
            is_last = shift_range == _DECOY_SHIFT_RANGES[-1]
            if overlap.min() <= (_MAX_DECOY_OVERLAP if is_last else _DECOY_OVERLAP_TOLERANCE):
                site_density = _average_at_points(density, sample)
                mismatch = np.abs(_average_at_points(density, candidates) - site_density)
                mismatch[overlap > overlap.min() + _DECOY_OVERLAP_TOLERANCE] = np.inf
                rotation, shift = rotations[mismatch.argmin()], shifts[mismatch.argmin(), 0]
                assert self.region.custom_mask is not None
                mask = transform_map(self.region.custom_mask, rotation, -rotation @ shift)
                return Site.from_mask(replace(self.region, custom_mask=mask))
        return None

    def _render_binary_mask(self) -> Array:
        return center_origin(self.region.render_mask(_GRID)) > 0.5


def _average_at_points(volume: Array, points: Array) -> Array:
    """Return the mean of a centred `volume` over each set of `points` (..., M, 3)."""
    voxels = np.rint(points * len(volume)).astype(int) + len(volume) // 2
    x, y, z = np.moveaxis(voxels.clip(0, len(volume) - 1), -1, 0)
    return volume[z, y, x].mean(axis=-1)
