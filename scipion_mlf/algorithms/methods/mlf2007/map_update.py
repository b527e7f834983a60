"""Reconstruction of maps from the weighted image sums of each view."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...em.config import EMConfig
from ...em.pose_space import PoseSpace2D
from ...imaging.art import BlobGrid, solve_wls_art
from ...imaging.backprojection import Backprojector
from ...imaging.fourier import FourierSampling, VolumeGrid
from .grid import PoseGrid

_INVERSION_PASS_COUNT = 3  # each pass back-projects the residual of the previous one
_MASK_DIAMETER = 0.9  # box edges; the mask's soft edge then ends at the box's


@dataclass(frozen=True)
class ViewReconstructor:
    """Minimises Σ weights · |data / weights - projection|², for `data` and `weights` (K, D, P)."""

    config: EMConfig
    executor: Executor
    grid: PoseGrid
    sampling: FourierSampling

    @property
    def volume_grid(self) -> VolumeGrid:
        return VolumeGrid.from_max_shell(self.sampling.max_shell, self.config.pose_space.dimensions)

    @property
    def mask(self) -> Array:
        """The sphere inscribed in the box, since the published methods use no particle diameter."""
        return replace(self.config.mask, diameter_box_fraction=_MASK_DIAMETER).render_mask(
            self.volume_grid
        )

    def solve_directly(self, initial_maps: Array, data: Array, weights: Array) -> Array:
        """Return maps (K, z, y, x) by iterated direct Fourier inversion."""
        volume_grid = self.volume_grid
        maps = volume_grid.resample_maps(initial_maps)
        labels, rotations = self._expanded_grid.list_references(len(maps))
        for _ in range(_INVERSION_PASS_COUNT):
            residuals, residual_weights = (
                (values * self.sampling.multiplicity).reshape(-1, len(self.sampling))
                for values in self._compute_residuals(maps, data, weights)
            )
            sums = Backprojector(
                len(maps), volume_grid, self.sampling, PoseSpace2D.symmetry, self.executor
            )
            sums.add_slices(labels, rotations, residuals, residual_weights)
            maps = maps + volume_grid.compute_inverse_fft(sums.collect_sums().solve_spectra())
        # No data correct the leakage beyond the last shell, so it would accumulate.
        return volume_grid.apply_low_pass(maps, self.sampling.max_shell + 0.5)

    def solve_by_art(self, initial_maps: Array, data: Array, weights: Array) -> Array:
        """Return maps (K, z, y, x) by wlsART."""
        blobs = BlobGrid(self.volume_grid, 0.5, self.sampling.max_shell)
        maps = self.volume_grid.resample_maps(initial_maps)
        updates = self.executor.map_to_list(
            lambda sums: blobs.render_volume(
                solve_wls_art(blobs, self._expanded_grid.views[:, None], *sums)
            ),
            zip(*self._compute_residuals(maps, data, weights)),
        )
        return maps + updates

    @property
    def _expanded_grid(self) -> PoseGrid:
        """The symmetry-expanded grid. With one view of each orbit, a map would lose symmetry."""
        views = self.config.pose_space.symmetry @ self.grid.views[:, None]
        return replace(self.grid, views=views.reshape(-1, 3, 3))

    def _compute_residuals(self, maps: Array, data: Array, weights: Array) -> tuple[Array, Array]:
        symmetry_order = len(self.config.pose_space.symmetry)
        weights = np.repeat(weights.astype(np.float32), symmetry_order, axis=1)
        data = np.repeat(data.astype(np.complex64), symmetry_order, axis=1)
        residuals: Array = data - weights * self._expanded_grid.project_maps(maps, self.sampling)
        return residuals * (weights > 0), weights
