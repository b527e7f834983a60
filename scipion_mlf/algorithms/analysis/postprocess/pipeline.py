"""All steps of the post-processing of two half maps."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...imaging.fourier import VolumeGrid, get_max_shell
from .directional import DirectionalFsc, compute_directional_fsc
from .local_resolution import compute_local_resolution
from .resolution import FscCurves, compute_fsc_curves, find_crossing_shell, find_validated_shell
from .sharpening import estimate_b_factor, sharpen_map

_AREA_FSC = 0.5  # where the global FSC is lower, that of a cone is mostly noise


@dataclass(frozen=True)
class HalfMaps:
    """Two unfiltered, origin-first maps `values` (2, z, y, x), and what is known of their origin.

    Attributes
    ----------
    pixel_size
        In Å.
    shared_shell
        The highest shell in which the halves were aligned against common data, or 0.
    redundancy
        The number of symmetry copies that were averaged.
    band_limit_shell
        The highest shell in which the images had data, if they were filtered.
    """

    values: Array
    pixel_size: float
    shared_shell: int = 0
    redundancy: float = 1
    band_limit_shell: int | None = None

    @property
    def grid(self) -> VolumeGrid:
        return VolumeGrid.from_maps(self.values)

    @property
    def max_shell(self) -> int:
        return self.band_limit_shell or get_max_shell(self.grid.size)

    @property
    def box_size_angstrom(self) -> float:
        return self.grid.size * self.pixel_size


@dataclass(frozen=True)
class Postprocessing:
    """Origin-first maps (z, y, x), of which `local_resolution` is in Å, and their statistics.

    `b_factor` is in Å², and None if the resolution is too low to estimate it.
    """

    mask: Array
    sharpened_map: Array
    local_resolution: Array
    curves: FscCurves
    resolved_shell: int
    b_factor: float | None
    directional: DirectionalFsc


def postprocess_half_maps(
    halves: HalfMaps, mask: Array, b_factor: float | None, seed: int, executor: Executor
) -> Postprocessing:
    """Measure the resolution within `mask` (z, y, x), and sharpen the mean of the halves.

    A `b_factor` of None is estimated. `seed` selects the random phases.
    """
    values, max_shell = halves.values, halves.max_shell
    curves = compute_fsc_curves(values, mask, halves.shared_shell, np.random.default_rng(seed))
    shell = find_validated_shell(
        curves.corrected[: max_shell + 1], mask, halves.shared_shell, halves.redundancy
    )
    fsc, mean_map = curves.corrected[: shell + 1], values.mean(axis=0)
    if b_factor is None:
        b_factor = estimate_b_factor(mean_map * mask, fsc, halves.pixel_size)
    return Postprocessing(
        mask,
        sharpen_map(mean_map, fsc, halves.pixel_size, b_factor or 0),
        halves.box_size_angstrom / compute_local_resolution(values, shell, max_shell, executor),
        curves,
        shell,
        b_factor,
        compute_directional_fsc(values * mask, find_crossing_shell(fsc, _AREA_FSC), max_shell),
    )
