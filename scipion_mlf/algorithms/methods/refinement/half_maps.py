"""The scoring maps of a refinement, in which the half sets share only their lowest shells.

Each half set has two folds. A fold is scored against the map of the other fold of its half, so
no particle meets its own noise, and no noise passes between the halves.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backend.arrays import to_host
from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.partition import HALF_SET_FOLDS, TRAINING_FOLDS
from ...em.config import EMConfig
from ...em.e_step import SufficientStatistics
from ...em.state import Priors
from ...imaging.backprojection import FourierAccumulator, compute_regularization
from ...imaging.fourier import VolumeGrid
from ...imaging.fsc import compute_fsc_beyond_alignment_limit, smooth_curves
from ...imaging.local_correlation import (
    compute_local_correlation,
    interpolate_field,
    iterate_bands,
    resize_spectra,
)
from .registration import register_maps

_BAND_RATIO = 1.3  # between the centres of the local filter's bands
_WINDOW_WAVELENGTHS = 1.0  # sigma of its window, which then holds about 200 independent values
_MAX_COEFFICIENT_GAIN = 2  # bounds the well-measured coefficients of a sparsely measured shell
_MIN_FILTER_FSC = 0.02  # keeps the shells defined in which the FSC is noise


@dataclass(frozen=True)
class HalfSetMapUpdate:
    """A replacement of `update_maps` for one class.

    Attributes
    ----------
    join_shell
        The highest shell that the halves may share, which keeps their maps in one frame.
    is_adaptive
        Whether the regularisation depends on the position in the map, or only on the shell.
    """

    join_shell: int
    is_adaptive: bool

    def __call__(
        self,
        config: EMConfig,
        executor: Executor,
        priors: Priors,
        statistics: SufficientStatistics,
        previous_maps: Array | None = None,
    ) -> tuple[Array, Array]:
        """Return the scoring maps (folds, 1, z, y, x) on the host, and the halves' FSC."""
        sums = statistics.accumulators.to_device(executor.device.backend)[:, 0]
        grid = VolumeGrid.from_maps(sums.numerator)
        executor = executor.device.limit_tasks(2 * grid.size**3)
        max_shell = statistics.reconstruction_max_shell
        mask = config.mask.render_mask(grid) / grid.compute_interpolation_envelope(1)

        def impose_constraint(spectra: Array) -> Array:
            if not config.map_constraint or priors.constraint_parameters is None:
                return spectra
            envelope = grid.compute_interpolation_envelope(1)
            maps = config.map_constraint.constrain_maps(
                to_host(grid.compute_inverse_fft(spectra) / envelope),
                priors.constraint_parameters[0],
            )
            return grid.compute_fft(grid.backend.to_device(maps, np.float32) * envelope)

        def compute_masked_maps(spectra: Array) -> Array:
            return grid.compute_inverse_fft(spectra) * mask

        join_shell = min(self.join_shell, statistics.alignment_max_shell)
        fsc = compute_fsc_beyond_alignment_limit(
            impose_constraint(sums.sum_groups(HALF_SET_FOLDS).solve_spectra()),
            compute_masked_maps,
            join_shell,
        )
        fsc[max_shell + 1 :] = 0
        # A fold has half the SSNR of a half set.
        fold_fsc = np.clip(np.maximum(fsc, smooth_curves(fsc)), _MIN_FILTER_FSC, 0.999)
        fold_fsc /= 2 - fold_fsc
        joined_grid = grid.with_size(min(2 * join_shell + 2, grid.size))
        is_joined = grid.shell_indices <= join_shell
        low_sums = FourierAccumulator(
            resize_spectra(sums.numerator, joined_grid), resize_spectra(sums.weights, joined_grid)
        ).sum_groups(TRAINING_FOLDS)
        low_spectra = low_sums.solve_spectra(fsc[: len(joined_grid.shell_sizes)])

        def solve_half(folds: slice) -> Array:
            spectra = impose_constraint(_solve_unbiased_spectra(sums[folds], fold_fsc, max_shell))
            if self.is_adaptive:
                spectra = filter_locally(spectra, max_shell)
            else:
                spectra *= grid.expand_shells(fold_fsc)
            shared = impose_constraint(resize_spectra(low_spectra[folds], grid))
            return to_host(compute_masked_maps(np.where(is_joined, shared, spectra[::-1])))

        maps = np.concatenate(executor.map_distributed(solve_half, [np.s_[:2], np.s_[2:]]))
        maps = register_maps(maps, statistics.alignment_max_shell, executor)
        return maps[:, None], fsc[: max_shell + 1]


def _solve_unbiased_spectra(sums: FourierAccumulator, fsc: Array, max_shell: int) -> Array:
    """Return Wiener-filtered spectra, divided by the filter's mean in each shell.

    They have the signal's amplitude, but poorly measured coefficients do not dominate their noise.
    `fsc` (shells,) is that between two such sums. Shells beyond `max_shell` are zero: their few
    weights come from interpolation, and would amplify the previous map in every iteration.
    """
    grid = VolumeGrid.from_maps(sums.weights)
    # `compute_regularization` expects the FSC between the halves of the sums.
    denominator = sums.weights + compute_regularization(sums.weights, fsc / (2 - fsc))
    mean_gains = grid.average_shells(sums.weights / denominator)
    denominator *= grid.expand_shells(np.maximum(mean_gains, fsc / 4))
    denominator = np.maximum(denominator, sums.weights / _MAX_COEFFICIENT_GAIN)
    return sums.numerator * (grid.shell_indices <= max_shell) / denominator


def filter_locally(spectra: Array, max_shell: int) -> Array:
    """Regularise the `spectra` (2, ...) of a half set's folds by cross-validation between them.

    In each frequency band and around each point, both are multiplied by the gain with which one
    best predicts the other. Disordered regions and the solvent thus lose their fine detail, and
    rigid ones keep it. This serves the purpose of Punjani, Zhang and Fleet (2020), with a Wiener
    gain in place of their low-pass cut-off.
    """
    grid = VolumeGrid.from_maps(spectra)
    filtered = grid.backend.xp.zeros(spectra.shape, np.complex64)
    for band in iterate_bands(max_shell, _BAND_RATIO):
        maps = band.extract_maps(spectra)
        band_grid = VolumeGrid.from_maps(maps)
        window_sigma = _WINDOW_WAVELENGTHS / max(band.center, 2)
        gains = np.clip(compute_local_correlation(maps[0], maps[1], window_sigma), 0, 1)
        filtered += resize_spectra(
            band_grid.compute_fft(maps * interpolate_field(gains, band_grid)), grid
        )
    return filtered
