"""A fixed grid of poses, and the projections of the maps on it.

A reference is a map projected along one view, and a template is a reference rotated in its plane.
Both are indexed by class first, then by view.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...em.config import EMConfig, RandomStreamId
from ...em.pose_space import PoseSpace2D
from ...imaging.backprojection import Backprojector
from ...imaging.fourier import (
    FourierSampling,
    VolumeGrid,
    center_origin,
    crop_or_pad_axis,
    get_fourier_sampling,
    uncenter_origin,
)
from ...imaging.poses import create_in_plane_rotations
from ...imaging.projection import Projector

_FIRST_PSI = 1.75  # degrees; a template that needed no interpolation would be favoured


@dataclass(frozen=True)
class PoseGrid:
    views: Array  # (D, 3, 3)
    in_plane_rotations: Array  # (T, 3, 3)
    shifts: Array  # (S, 2) in pixels, by ascending length
    shift_step: float

    @classmethod
    def from_steps(
        cls, config: EMConfig, angular_step: float, max_shift: float, shift_step: float = 1
    ) -> PoseGrid:
        """Create a grid with `angular_step` in degrees, and a disk of shifts in pixels."""
        rng = config.create_rng(0, RandomStreamId.GRID)
        views = config.pose_space.sample_views(np.radians(angular_step), rng)
        angle_count = round(360 / angular_step)
        rotations = create_in_plane_rotations(
            _FIRST_PSI + np.arange(angle_count) * 360 / angle_count
        )
        limit = int(max_shift / shift_step + 1e-6)
        shifts = shift_step * np.mgrid[-limit : limit + 1, -limit : limit + 1].reshape(2, -1).T
        shifts = shifts[np.argsort(np.hypot(*shifts.T), kind="stable")]
        shifts = shifts[np.hypot(*shifts.T) <= max_shift + 1e-6].astype(np.float32)
        return cls(views, rotations, shifts, shift_step)

    def list_references(self, class_count: int) -> tuple[Array, Array]:
        """Return the class (K · D,) and the rotation (K · D, 3, 3) of every reference."""
        labels = np.repeat(np.arange(class_count), len(self.views))
        return labels, np.tile(self.views, (class_count, 1, 1))

    def project_maps(self, maps: Array, sampling: FourierSampling) -> Array:
        """Return the references (K, D, P) of `maps` (K, z, y, x)."""
        slices = Projector.from_maps(maps).extract_slices(
            *self.list_references(len(maps)), sampling
        )
        return slices.reshape(len(maps), len(self.views), -1) * (sampling.multiplicity > 0)


class Templates:
    """`references` (K, D, P) at every in-plane rotation of a grid."""

    def __init__(self, references: Array, grid: PoseGrid, max_shell: int) -> None:
        self._image_grid = VolumeGrid.from_max_shell(max_shell, 2)
        self._rotations = grid.in_plane_rotations
        self._sampling = get_fourier_sampling(self._image_grid.size, max_shell)
        images = self._sampling.compute_inverse_fft(references.reshape(-1, references.shape[-1]))
        self._projector = Projector.from_maps(uncenter_origin(images[:, None]))
        self.shape = (*references.shape[:2], len(self._rotations))

    def __len__(self) -> int:
        return len(self._projector.spectra) * len(self._rotations)

    def unravel_indices(self, template_indices: Array) -> tuple[Array, Array]:
        """Return each template's reference index and in-plane rotation."""
        reference_indices, angle_indices = np.divmod(template_indices, len(self._rotations))
        return reference_indices, self._rotations[angle_indices]

    def extract_slices(self, template_indices: Array, length: int = 0) -> Array:
        return self._projector.extract_slices(
            *self.unravel_indices(template_indices), self._sampling, length
        )

    def create_backprojector(self, executor: Executor, dtype: type) -> Backprojector:
        """Return a back-projector with one accumulator per reference."""
        volumes = self._projector.spectra
        padding = self._projector.padding
        return Backprojector(
            len(volumes),
            VolumeGrid.from_maps(volumes),
            self._sampling,
            PoseSpace2D.symmetry,
            executor,
            padding,
            dtype,
        )

    def extract_reference_sums(self, backprojector: Backprojector) -> Array:
        """Return its sums (K, D, P), by the exact adjoint of the references' padded transform."""
        size = self._image_grid.size
        padding = self._projector.padding
        spectra = backprojector.collect_sums().numerator
        padded = VolumeGrid.from_maps(spectra).compute_inverse_fft(spectra)
        images = crop_or_pad_axis(crop_or_pad_axis(padded, size, -1), size, -2)
        images *= padding**2 / self._image_grid.compute_interpolation_envelope(padding)
        return self._sampling.compute_fft(center_origin(images)[:, 0]).reshape(*self.shape[:2], -1)
