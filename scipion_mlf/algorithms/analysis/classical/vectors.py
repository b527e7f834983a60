"""Aligned images or volumes as feature vectors: low-pass filtered values inside a mask."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...imaging.fourier import (
    VolumeGrid,
    center_origin,
    compute_cosine_edge,
    get_fourier_sampling,
    uncenter_origin,
)
from ...imaging.masks import SoftMask
from ...imaging.poses import Poses, convert_rotations_to_eulers, create_in_plane_rotations
from ...imaging.projection import Projector


@dataclass(frozen=True)
class FeatureMask:
    """The voxels of a coarse grid that lie inside a mask."""

    grid: VolumeGrid
    max_shell: int
    is_inside: Array  # (z, y, x), bool, with the origin at index 0

    @classmethod
    def from_mask(cls, region: SoftMask, max_shell: int, dimension_count: int) -> FeatureMask:
        grid = VolumeGrid.from_max_shell(max_shell, dimension_count)
        mask = region.render_mask(grid)
        return cls(grid, max_shell, mask >= mask.max() / 2)

    def extract_vectors(self, particles: ParticleSource, poses: Poses, executor: Executor) -> Array:
        """Return feature vectors (N, d). Images are phase-flipped and aligned by 2D `poses`."""
        sampling = get_fourier_sampling(particles.box_size, self.max_shell)

        def read_batch(indices: Array) -> Array:
            if particles.dimensions == 3:
                volumes = self.grid.resample_maps(
                    uncenter_origin(particles.read_raw_images(indices))
                )
                return self.grid.apply_low_pass(volumes, self.max_shell)[:, self.is_inside]
            spectra = particles.load_phase_flipped_spectra(
                indices, sampling
            ) * sampling.compute_shift_phases(-poses.origins[indices])
            return self.rotate_images(spectra, poses.rotations[indices])[:, self.is_inside]

        return np.concatenate(executor.map_distributed(read_batch, particles.split_batches()))

    def rotate_images(self, spectra: Array, rotations: Array) -> Array:
        """Return images (B, 1, y, x) from centred `spectra` (B, P), with `rotations` undone."""
        sampling = get_fourier_sampling(self.grid.size, self.max_shell)
        taper = compute_cosine_edge(self.max_shell - sampling.shell_indices, 2)
        images = uncenter_origin(
            sampling.compute_inverse_fft(spectra[:, : len(sampling)] * taper)[:, None]
        )
        image_indices = np.arange(len(images))
        slices = Projector.from_maps(images).extract_slices(
            image_indices, rotations.swapaxes(1, 2), sampling
        )
        return uncenter_origin(sampling.compute_inverse_fft(slices)[:, None])

    def render_maps(self, vectors: Array, box_size: int) -> Array:
        """Return `vectors` (R, d) as centred maps (R, z, y, x) with an edge of `box_size`."""
        maps = np.zeros((len(vectors), *self.grid.shape), np.float32)
        maps[:, self.is_inside] = vectors
        return center_origin(self.grid.with_size(box_size).resample_maps(maps))


def reduce_to_in_plane_poses(poses: Poses) -> Poses:
    """Return 2D poses unchanged, and 3D poses reduced to their rotation about the beam."""
    if np.abs(poses.rotations[:, 2, 2]).min() > 1 - 1e-6:
        return poses
    return Poses(
        create_in_plane_rotations(convert_rotations_to_eulers(poses.rotations)[:, 2]), poses.origins
    )
