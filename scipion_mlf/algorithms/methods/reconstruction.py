"""Reconstruction of a map or a 2D average from particles with known poses."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Sequence

import numpy as np

from ..backend.arrays import to_host
from ..backend.executor import Executor
from ..backend.kernels import Array, in_batches
from ..data.particles import ParticleSource
from ..data.partition import get_half_sets
from ..imaging.art import BlobGrid, solve_wls_art
from ..imaging.backprojection import Backprojector, FourierAccumulator
from ..imaging.fourier import MAP_AXES, FourierSampling, VolumeGrid, crop_or_pad_axis, get_max_shell
from ..imaging.fsc import (
    compute_fsc,
    compute_fsc_beyond_alignment_limit,
    find_resolved_shell,
    find_significant_shells,
    smooth_curves,
)
from ..imaging.helix import count_averaged_subunits, get_helical_symmetrizer
from ..imaging.masks import SoftMask
from ..imaging.noise_model import NoiseModel
from ..imaging.poses import Poses

_MAX_PADDED_SIZE = 320  # voxels


@dataclass(frozen=True)
class Reconstruction:
    """Unmasked origin-first maps on the particles' grid, and their resolution.

    Attributes
    ----------
    full_map : (z, y, x)
        Regularized map from both half sets.
    half_maps : (2, z, y, x)
        Unregularized maps of the half sets.
    fsc : (shells,)
        FSC of the masked half maps.
    resolved_shell : int
        Highest shell that the FSC supports.
    """

    full_map: Array
    half_maps: Array
    fsc: Array
    resolved_shell: int


@dataclass(frozen=True)
class Reconstructor:
    """Reconstructs maps from subsets of a data set. Every MPI rank must make the same calls.

    Attributes
    ----------
    particles : ParticleDataset
        The N particles.
    noise : NoiseModel
        Noise variances, whose inverses weight the coefficients.
    intensity_scale : (N,)
        Scale of each particle's signal.
    symmetry_operators : (G, 3, 3)
        Point group to impose.
    soft_mask : SoftMask
        Mask for the FSC.
    dimensions : int
        2 for class averages, 3 for maps.
    executor : Executor
        Threads and ranks.
    """

    particles: ParticleSource
    noise: NoiseModel
    intensity_scale: Array
    symmetry_operators: Array
    soft_mask: SoftMask
    dimensions: int
    executor: Executor

    def __call__(
        self,
        particle_indices: Array,
        poses: Poses,
        alignment_max_shell: int = 0,
        helix: Array | None = None,
        copy_weights: Array | None = None,
    ) -> Reconstruction:
        """Reconstruct by direct Fourier inversion, with a Wiener filter on the full map.

        Parameters
        ----------
        particle_indices : (n,) int
            Particles to include.
        poses : Poses
            Poses of all N particles; or (N, C) poses, to insert each image C times.
        alignment_max_shell : int
            Highest shell that was used to find the poses, or 0 if unknown.
        helix : (2,), optional
            Twist in degrees and rise in box units, to impose on all maps.
        copy_weights : (N, C), optional
            Weight of each of the C insertions; 1 by default.
        """
        half_sets = get_half_sets(self.particles.cv_fold_index[particle_indices])
        batches = [self._split_batches(particle_indices[half_sets == half]) for half in (0, 1)]
        first, second = self.executor.reduce_partitions(
            lambda halves: tuple(
                self._accumulate_batches(own, poses, copy_weights) for own in halves
            ),
            batches,
        )
        half_spectra = np.stack(
            self.executor.device.map_to_list(FourierAccumulator.solve_spectra, [first, second])
        )
        padded_grid = VolumeGrid.from_maps(half_spectra)
        grid = padded_grid.with_size(self.particles.box_size)
        padding = padded_grid.size / grid.size
        mask = self.soft_mask.render_mask(grid)
        half_maps = self._invert_spectra(half_spectra, helix)

        def compute_masked_maps(spectra: Array) -> Array:
            maps = half_maps if spectra is half_spectra else self._invert_spectra(spectra, helix)
            return maps * mask

        fsc = compute_fsc_beyond_alignment_limit(
            half_spectra, compute_masked_maps, alignment_max_shell, padding
        )
        redundancy = len(self.symmetry_operators) * count_averaged_subunits(
            None if helix is None else helix[None]
        )
        fsc, resolved_shell = self._evaluate_fsc(
            fsc, redundancy * self.particles.symmetry_copy_count
        )
        # The lower bound keeps the outline of a class that has too few particles for an FSC.
        min_fsc = 1 / (1 + (np.arange(len(fsc)) * self.soft_mask.diameter_box_fraction / 3) ** 2)
        filter_fsc = np.maximum.reduce([fsc, smooth_curves(fsc), min_fsc])
        shells = np.arange(len(padded_grid.shell_sizes)) / padding
        spectrum = (first + second).solve_spectra(
            np.interp(shells, np.arange(len(fsc)), filter_fsc)
        )
        full_map = self._invert_spectrum(spectrum, helix)
        return Reconstruction(to_host(full_map), to_host(half_maps), fsc, resolved_shell)

    def reconstruct_by_art(self, particle_indices: Array, poses: Poses) -> Reconstruction:
        """Reconstruct a 3D map by wlsART, which is regularized only by early stopping.

        `poses` has a row for each of the N particles.
        """
        grid = VolumeGrid(self.particles.box_size, 3)
        blobs = BlobGrid(grid, self.soft_mask.outer_diameter / 2, get_max_shell(grid.size))

        def reconstruct_half(indices: Array) -> Array:
            if not len(indices):
                return np.zeros(grid.shape, np.float32)
            batches = self.particles.split_batches(indices)
            terms = [
                self._weight_batch(self.particles.get_sampling(), poses, None, batch)[1:]
                for batch in batches
            ]
            rotations = self.symmetry_operators @ poses.rotations[indices, None]
            data, weights = map(np.concatenate, zip(*terms))
            return blobs.render_volume(solve_wls_art(blobs, rotations, data, weights))

        half_sets = get_half_sets(self.particles.cv_fold_index[particle_indices])
        subsets = [particle_indices[half_sets == half] for half in (0, 1)]
        half_maps = np.array(self.executor.map_distributed(reconstruct_half, subsets))
        fsc = compute_fsc(*half_maps * self.soft_mask.render_mask(grid))
        fsc, resolved_shell = self._evaluate_fsc(fsc, len(self.symmetry_operators))
        full_map = np.average(half_maps, axis=0, weights=np.bincount(half_sets, minlength=2))
        return Reconstruction(full_map, half_maps, fsc, resolved_shell)

    def _split_batches(self, particle_indices: Array) -> list[Array]:
        length = len(self.particles.get_sampling())
        return in_batches(
            particle_indices,
            int(np.clip(self.executor.device.backend.block_size // 2 // length, 1, 256)),
        )

    def _evaluate_fsc(self, fsc: Array, redundancy: float) -> tuple[Array, int]:
        """Return `fsc` up to Nyquist, and the highest shell that it supports."""
        fsc = fsc[: get_max_shell(self.particles.box_size) + 1]
        fsc[self.particles.max_shell + 1 :] = 0  # A stop band holds only leakage from the mask.
        is_significant = find_significant_shells(
            fsc, self.soft_mask.diameter_box_fraction, self.dimensions, redundancy
        )
        return fsc, find_resolved_shell(is_significant)

    def _weight_batch(
        self, sampling: FourierSampling, poses: Poses, copy_weights: Array | None, batch: Array
    ) -> tuple[Array, Array, Array]:
        """Return each insertion's rotation, re-centered X · CTF / σ², and weights CTF² / σ²."""
        to_device = sampling.backend.to_device
        spectra, ctf, variance = self.particles.load_spectra_and_variance(
            batch, sampling, self.noise
        )
        transfer = ctf * to_device(self.intensity_scale[batch, None])
        factors = transfer * sampling.multiplicity / variance
        rotations, origins = poses.rotations[batch].reshape(-1, 3, 3), poses.origins[batch]
        values, weights = spectra * factors, transfer * factors
        if origins.ndim > 2:
            uniform = np.ones(origins.shape[:2], np.float32)
            batch_weights = to_device(uniform if copy_weights is None else copy_weights[batch])
            values, weights = (
                (term[:, None] * batch_weights[..., None]).reshape(len(rotations), -1)
                for term in (values, weights)
            )
        values *= sampling.compute_shift_phases(-origins.reshape(len(rotations), -1))
        return rotations, values, weights

    def _accumulate_batches(
        self, batches: Sequence[Array], poses: Poses, copy_weights: Array | None
    ) -> FourierAccumulator:
        sampling = self.particles.get_sampling().to_backend(self.executor.device.backend)
        size = get_padded_size(self.particles.box_size, self.dimensions)
        # Two extra voxels on each axis receive the interpolation weights beyond the last shell.
        grid = VolumeGrid(size + 2, self.dimensions, sampling.backend)
        backprojector = Backprojector(
            1,
            grid,
            sampling,
            self.symmetry_operators,
            self.executor.device,
            size / self.particles.box_size,
        )
        weight_batch = partial(self._weight_batch, sampling, poses, copy_weights)
        for rotations, values, weights in self.executor.device.map(weight_batch, batches):
            volume_indices = np.zeros(len(rotations), np.intp)
            backprojector.add_slices(volume_indices, rotations, values, weights)
        sums: FourierAccumulator = backprojector.collect_sums()[0, ..., : size // 2 + 1]
        for axis in MAP_AXES[-self.dimensions : -1]:
            sums = FourierAccumulator(
                crop_or_pad_axis(sums.numerator, size, axis),
                crop_or_pad_axis(sums.weights, size, axis),
            )
        return sums

    def _invert_spectrum(self, spectrum: Array, helix: Array | None) -> Array:
        """Return the map of a padded `spectrum`, cropped to the box and gridding-corrected."""
        padded_grid = VolumeGrid.from_maps(spectrum)
        grid = padded_grid.with_size(self.particles.box_size)
        # Cropping one axis at a time avoids transforming rows that would be discarded.
        for axis in MAP_AXES[-self.dimensions : -1]:
            spectrum = crop_or_pad_axis(grid.backend.fft.ifft(spectrum, axis=axis), grid.size, axis)
        volume = crop_or_pad_axis(grid.backend.fft.irfft(spectrum, padded_grid.size), grid.size, -1)
        volume = volume / grid.compute_interpolation_envelope(padded_grid.size / grid.size)
        if helix is None:
            return volume
        symmetrizer = get_helical_symmetrizer(VolumeGrid(grid.size, 3), 0.5)
        return grid.backend.to_device(symmetrizer.impose_symmetry(to_host(volume), helix))

    def _invert_spectra(self, spectra: Array, helix: Array | None) -> Array:
        invert = partial(self._invert_spectrum, helix=helix)
        maps = self.executor.reduce_partitions(
            lambda own: self.executor.device.map_to_list(invert, own[0]), [list(spectra)]
        )
        return np.stack(maps)


def get_padded_size(box_size: int, dimensions: int) -> int:
    """Return the edge, in voxels, of the grid into which images are back-projected.

    It is twice `box_size`, but 3D padding stops at 320 voxels to bound the memory. Large boxes
    already have a margin around the particle.
    """
    if dimensions == 2:
        return 2 * box_size
    return max(min(2 * box_size, _MAX_PADDED_SIZE), box_size)
