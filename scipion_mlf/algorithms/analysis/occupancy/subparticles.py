"""Extraction of a sub-particle box at each site of each particle."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...imaging.ctf import Ctf
from ...imaging.poses import Poses
from ...imaging.projection import Projector


@dataclass(frozen=True)
class SubparticleExtractor:
    """A function from particle indices to the sub-particle images of their n sites.

    Attributes
    ----------
    scale
        (N,) signal scale of each particle.
    poses
        (N, n) poses of the symmetry copies.
    site_center
        (3,) position of the site in the map, in pixels.
    box_size
        The edge of a sub-particle image, in pixels.
    subtracted_map
        The density to subtract before extraction, if any.
    """

    particles: ParticleSource
    scale: Array
    poses: Poses
    site_center: Array
    box_size: int
    subtracted_map: Projector | None

    def compute_site_positions(self, indices: Array | slice = slice(None)) -> Array:
        """Return (N, n, 3) pixels: x and y from the image centre, and z along the beam."""
        positions = self.site_center @ self.poses.rotations[indices]
        positions[..., :2] -= self.poses.origins[indices]
        return positions

    @property
    def recentered_poses(self) -> Poses:
        """The (N n,) poses about the site; the origins hold the sub-pixel remainders."""
        xy = self.compute_site_positions()[..., :2].reshape(-1, 2)
        return Poses(self.poses.rotations.reshape(-1, 3, 3), np.rint(xy) - xy)

    def __call__(self, indices: Array) -> Array:
        """Return images (B n, box_size, box_size), zero outside the particle's image."""
        particles = self.particles
        poses = self.poses[indices]
        box_size = self.particles.box_size
        images = particles.read_images(indices)[:, None]
        if self.subtracted_map:
            sampling, rotations = particles.get_sampling(), poses.rotations.reshape(-1, 3, 3)
            transfer = particles.evaluate_transfer(indices, sampling) * self.scale[indices, None]
            assert isinstance(particles.ctf, Ctf)
            transfer /= particles.ctf.compute_equalization(indices, sampling, particles.pixel_size)
            slices = self.subtracted_map.extract_slices(
                np.zeros(len(rotations)), rotations, sampling
            )
            slices *= sampling.compute_shift_phases(poses.origins.reshape(-1, 2))
            slices *= transfer.repeat(poses.origins.shape[1], 0)
            images = images - sampling.compute_inverse_fft(slices).reshape(
                len(indices), -1, box_size, box_size
            )
        corners = (
            np.rint(self.compute_site_positions(indices)[..., :2]).astype(int)
            + box_size // 2
            - self.box_size // 2
        )
        x, y = np.moveaxis(corners[..., None] + np.arange(self.box_size), 2, 0)
        x, y = x[:, :, None], y[..., None]
        image_indices = np.indices(images.shape[:2])[..., None, None]
        boxes = images[image_indices[0], image_indices[1], y % box_size, x % box_size]
        boxes *= (x >= 0) & (x < box_size) & (y >= 0) & (y < box_size)
        return boxes.reshape(-1, self.box_size, self.box_size)
