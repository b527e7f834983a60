"""Transfer functions of subtomograms: missing wedges (Scheres et al. 2009) and 3D CTFs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable

import numpy as np

from ..backend.kernels import Array
from ..imaging.fourier import FourierSampling, compute_power
from .particles import ParticleSource

WEDGE_SHAPES = ("wedge", "two-wedges", "cone", "none")
_EDGE_MARGIN = 0.5  # Fourier voxels; cropping a tomogram blurs the wedge's edge over one voxel
_SAMPLE_SIZE = 32  # subtomograms
_SECTOR_WIDTH = 2  # degrees
_MISSING_POWER_RATIO = 0.3  # of the power at low tilts; a sector below it was not measured


@dataclass(frozen=True)
class MissingWedges:
    """A transfer function that is 1 on the planes that a tilt series measured, and 0 elsewhere.

    Tilt θ about y measures the plane kz = kx tan θ. A missing cone has that limit at every azimuth.

    Attributes
    ----------
    shape_index : (N,) int
        Index in `WEDGE_SHAPES`.
    tilt_range : (N, 2)
        Minimum and maximum tilt, in degrees.
    tilt_axis_angle : (N,)
        Direction of the tilt axis, in degrees from y towards x.
    """

    shape_index: Array
    tilt_range: Array
    tilt_axis_angle: Array

    @property
    def defocus(self) -> Array:
        return np.zeros(len(self.shape_index))

    def evaluate_transfer(
        self, particle_indices: Array, sampling: FourierSampling, pixel_size: float
    ) -> Array:
        """Return the masks (len(particle_indices), P) of the measured coefficients."""
        columns = [
            values[particle_indices]
            for values in (self.shape_index, self.tilt_range, self.tilt_axis_angle)
        ]
        geometries, inverse = np.unique(np.column_stack(columns), axis=0, return_inverse=True)
        masks = [_compute_wedge_mask(sampling, *geometry) for geometry in geometries]
        return np.array(masks, np.float32)[inverse.ravel()]

    def _compute_tilt_profile(self, particles: ParticleSource) -> tuple[Array, Array]:
        """Return sector tilts in degrees, and their whitened power relative to that within ±20°."""
        sampling = particles.get_sampling()
        tilts = np.arange(-90, 90, _SECTOR_WIDTH) + _SECTOR_WIDTH / 2
        sums, counts = np.zeros((2, len(tilts)))
        for batch in particles.split_batches(particles.select_sample_indices(_SAMPLE_SIZE)):
            powers = compute_power(particles.compute_fft(batch, sampling))
            powers /= sampling.average_shells(powers)[:, sampling.shell_indices] + 1e-30
            for index, values in zip(batch, powers):
                is_cone = WEDGE_SHAPES[self.shape_index[index]] == "cone"
                distance, height = _get_tilt_coordinates(
                    sampling, self.tilt_axis_angle[index], is_cone
                )
                # Coefficients near the tilt axis have a poorly defined angle.
                is_used = np.hypot(distance, height) > sampling.max_shell / 3
                sectors = (np.degrees(np.arctan2(height, distance)[is_used]) + 90) // _SECTOR_WIDTH
                sectors = sectors.astype(int) % len(tilts)
                sums += np.bincount(sectors, values[is_used], len(tilts))
                counts += np.bincount(sectors, minlength=len(tilts))
        tilts, means = tilts[counts > 0], sums[counts > 0] / counts[counts > 0]
        return tilts, means / np.median(means[np.abs(tilts) < 20])

    def estimate_tilt_range(self, particles: ParticleSource) -> MissingWedges | None:
        """Return a copy with the tilt range that the power of `particles` shows.

        The result is None unless power is missing at both positive and negative tilts.
        """
        tilts, profile = self._compute_tilt_profile(particles)
        # Dual-axis data leave only part of a sector empty, so the threshold follows the minimum.
        is_missing = profile < (profile.min() + _MISSING_POWER_RATIO * (1 - profile.min()))
        negative, positive = tilts[is_missing & (tilts < 0)], tilts[is_missing & (tilts > 0)]
        if profile.min() > _MISSING_POWER_RATIO or not (negative.size and positive.size):
            return None
        tilt_range = negative.max() + _SECTOR_WIDTH, positive.min() - _SECTOR_WIDTH
        return replace(self, tilt_range=np.tile(tilt_range, (len(self.shape_index), 1)))

    def resolve_tilt_sign(self, particles: ParticleSource) -> MissingWedges:
        """Return these wedges or those with negated tilts, whichever contain more of the power.

        Programs differ in the sign convention of tilt angles.
        """
        if not self.tilt_range.sum(axis=1).any():
            return self
        sampling = particles.get_sampling()
        candidates = self, replace(self, tilt_range=-self.tilt_range[:, ::-1])
        totals = np.zeros(2)
        for batch in particles.split_batches(particles.select_sample_indices(_SAMPLE_SIZE)):
            powers = compute_power(particles.compute_fft(batch, sampling))
            totals += [
                np.vdot(powers, wedges.evaluate_transfer(batch, sampling, 0))
                for wedges in candidates
            ]
        return candidates[totals.argmax()]


@dataclass(frozen=True)
class CtfVolumes:
    """A 3D CTF for each subtomogram, read on demand.

    Attributes
    ----------
    read_ctf : callable
        Maps a particle index to its CTF (box_size, box_size, box_size // 2 + 1), in FFT layout.
    defocus : (N,)
        Mean defocus in Å, for reports only.
    """

    read_ctf: Callable[[int], Array]
    defocus: Array

    def evaluate_transfer(
        self, particle_indices: Array, sampling: FourierSampling, pixel_size: float
    ) -> Array:
        """Return the values (len(particle_indices), P)."""
        return np.array([self.read_ctf(i).take(sampling.flat_indices) for i in particle_indices])


def _get_tilt_coordinates(
    sampling: FourierSampling, axis_angle: float, is_cone: bool
) -> tuple[Array, Array]:
    """Return each coefficient's xy distance from the tilt axis, or z for a cone, and its kz.

    A coefficient on the negative side of the tilt axis is replaced by its Friedel mate.
    """
    kx, ky, kz = sampling.points
    if is_cone:
        return np.hypot(kx, ky), kz
    distance = kx * np.cos(np.radians(axis_angle)) - ky * np.sin(np.radians(axis_angle))
    return np.abs(distance), np.where(distance < 0, -kz, kz)


def _compute_wedge_mask(
    sampling: FourierSampling,
    shape_index: float,
    min_tilt: float,
    max_tilt: float,
    axis_angle: float,
) -> Array:
    shape = WEDGE_SHAPES[int(shape_index)]
    if shape == "cone":
        min_tilt, max_tilt = np.array([-1, 1]) * max(abs(min_tilt), abs(max_tilt))
    min_tilt, max_tilt = np.radians([min_tilt, max_tilt])
    is_measured = (sampling.shell_indices == 0) | (shape == "none")
    for angle in [axis_angle, axis_angle + 90] if shape == "two-wedges" else [axis_angle]:
        distance, height = _get_tilt_coordinates(sampling, angle, shape == "cone")
        above_min = height * np.cos(min_tilt) - distance * np.sin(min_tilt)
        below_max = distance * np.sin(max_tilt) - height * np.cos(max_tilt)
        is_measured |= np.minimum(above_min, below_max) > _EDGE_MARGIN - 1e-3
    return is_measured
