"""The variance between maps from resampled particles (Penczek et al. 2006, 2011).

The particles are partitioned into groups, stratified by viewing direction. A resample is half of
the groups, selected by a row of a Hadamard matrix. One back-projection of each image into G groups
therefore gives G - 1 independent resamples with the same distribution of views.
"""

from __future__ import annotations

from typing import Iterator

import numpy as np
import scipy.linalg

from ...backend.kernels import Array
from ...em.config import BLOB_SIGMAS, EMConfig, RandomStreamId
from ...em.residual_analysis import WhitenedResidualBatch
from ...em.selection.residual_variance import BlobSites
from ...imaging.backprojection import Backprojector, FourierAccumulator
from ...imaging.fourier import VolumeGrid, compute_power, get_fourier_sampling
from ...imaging.poses import create_uniform_views
from .consensus import Consensus
from .variance_map import SITE_SPACING, VarianceMap, create_variance_map

_MAX_GROUP_COUNT = 128
_MIN_GROUP_SIZE = 4  # particles
_CONE_COUNT = 200  # about 14° apart; opposite directions share a cone
# Relative to a shell's mean weight. Without the ridge, the noise of the few images in rare views
# would dominate the variance and produce false peaks.
_RIDGE = 0.5
_CONTROL_BLUR = 3  # blob sigmas; the noise variance is spatially smooth
_CONTROL_ERROR = 1.15  # variance inflation due to the blurred control's own sampling error
_MAX_NULL_BIAS = 0.5  # standard errors; a higher median is widespread variance


class Bootstrap:
    """At least `min_resample_count` resampled maps, stored only if `keep_resamples` is set.

    Attributes
    ----------
    grid
        The coarse grid of the maps.
    resample_count
        The number of resamples B.
    """

    def __init__(self, consensus: Consensus, min_resample_count: int, keep_resamples: bool) -> None:
        """Reconstruct the resamples, and accumulate their mean squared differences."""
        self._consensus = consensus
        self._inliers = consensus.inlier_indices
        config = consensus.config
        self._sigma = BLOB_SIGMAS[0] * config.mask.diameter_box_fraction
        max_shell = min(round(0.5 / self._sigma), consensus.sampling.max_shell)
        self._sampling = get_fourier_sampling(self._consensus.particles.box_size, max_shell)
        self.grid = VolumeGrid.from_max_shell(
            max(max_shell, round(0.5 / SITE_SPACING / self._sigma) - 1), 3
        )
        max_group_count = np.clip(len(self._inliers) // _MIN_GROUP_SIZE, 2, _MAX_GROUP_COUNT)
        self._group_count = 2 ** int(np.log2(max_group_count))
        partition_count = -(-min_resample_count // (self._group_count - 1))
        self.resample_count = partition_count * (self._group_count - 1)
        self._mean_squares = np.zeros((2, *self.grid.shape))
        self._difference_maps: list[Array] = []
        for random_key in range(partition_count):
            for pair in self._generate_resamples(random_key):
                self._mean_squares += pair**2 / self.resample_count
                self._difference_maps += [pair[0].copy()] * keep_resamples

    def estimate_variance(self) -> VarianceMap:
        """Test the variance of the resamples against that of phase-randomised residuals."""
        config, grid, particle_count = self._consensus.config, self.grid, len(self._inliers)
        sites = BlobSites.from_config(config, BLOB_SIGMAS[:1], 1 / (grid.size * self._sigma))
        voxels = tuple(np.rint(sites.coordinates[:, ::-1].T * grid.size).astype(int))
        power = self._mean_squares[0][voxels]
        blurred = grid.apply_gaussian_blur(self._mean_squares[1], _CONTROL_BLUR * self._sigma)
        control = blurred[voxels] + 1e-30
        null_power = control * sites.estimate_null_ratio(power / control)
        # The cube root of a mean square is nearly Gaussian (Wilson and Hilferty 1931). Rare views
        # raise its variance above the theoretical value, which the control measures.
        control_variance = np.var(np.cbrt(self._mean_squares[1][voxels] / control))
        min_variance = 2 / 9 * (1 / self.resample_count + 1 / particle_count)
        root_variance = _CONTROL_ERROR * max(control_variance, min_variance)
        significance = (np.cbrt(power / null_power) - 1 + root_variance) / np.sqrt(root_variance)
        # The null ratio is a running minimum, which uneven views bias low. Most sites are null, so
        # their median measures that bias.
        significance -= np.clip(np.median(significance), 0, _MAX_NULL_BIAS)
        # The low-pass filter lowers a blob's peak density by a factor of √8.
        box_size = self._consensus.particles.box_size
        variance = 8 * particle_count * (power - null_power) * (grid.size / box_size) ** 6
        return create_variance_map(
            box_size, config.mask, sites, 1 / grid.size, variance, significance
        )

    def compute_resampled_maps(self) -> Array:
        """Return the stored resamples (B, z, y, x), low-pass filtered."""
        mean = self.grid.apply_gaussian_blur(self._consensus.get_mean_map(self.grid), self._sigma)
        return np.array(self._difference_maps) + mean

    def compute_eigenvolumes(self, component_count: int) -> Array:
        """Return the leading principal components (R, z, y, x) of the stored resamples."""
        mask = self._consensus.config.mask.render_mask(self.grid)
        grid = self.grid
        masked = np.array(self._difference_maps) * mask
        spectra = grid.compute_fft(masked)
        # Without whitening, the leading components would be noise in the lowest shells.
        spectra /= grid.expand_shells(
            np.sqrt(grid.average_shells(compute_power(spectra).mean(axis=0))) + 1e-20
        )
        vectors = np.ascontiguousarray(
            spectra[:, grid.radial_frequency < self._sampling.max_shell]
        ).view(np.float32)
        leading = np.linalg.eigh(vectors @ vectors.T)[1][:, : -component_count - 1 : -1]
        return np.tensordot(leading.T, masked, 1)

    def _generate_resamples(self, random_key: int) -> Iterator[Array]:
        """Yield (2, z, y, x): a resample's difference from the full map, and its control."""
        grid, executor = self.grid, self._consensus.executor
        sums = self._accumulate_groups(random_key)
        total = FourierAccumulator(sums.numerator.sum(axis=0), sums.weights.sum(axis=0))
        sums = sums.subtract_model(total.solve_spectra())
        selections = (scipy.linalg.hadamard(self._group_count)[1:] > 0).astype(np.float32)
        numerators, weights = (
            np.tensordot(selections, array.view(np.float32), 1).view(array.dtype)
            for array in (sums.numerator, sums.weights)
        )
        damping = np.exp(np.float32(-2 * (np.pi * self._sigma) ** 2) * grid.radial_frequency**2)
        assumed_fsc = np.full(1, 1 / (1 + 2 * _RIDGE))
        envelope = grid.compute_interpolation_envelope(1)

        def reconstruct_half(half: FourierAccumulator) -> Array:
            spectra = half.solve_spectra(assumed_fsc) * damping * (1 + _RIDGE)
            return grid.compute_inverse_fft(spectra) / envelope

        return executor.map(reconstruct_half, map(FourierAccumulator, numerators, weights))

    def _accumulate_groups(self, random_key: int) -> FourierAccumulator:
        """Back-project (groups, 2, ...): the residuals and their phase-randomised controls."""
        consensus, sampling, config = self._consensus, self._sampling, self._consensus.config
        rotations = consensus.state.estimates.poses.rotations[self._inliers]
        rng = config.create_rng(random_key, RandomStreamId.SAMPLE)
        group_indices = _assign_groups(rotations, self._group_count, rng)

        def backproject_batches(
            results: Iterator[tuple[Array, tuple[Array, Array]]],
        ) -> FourierAccumulator:
            sums = Backprojector(
                2 * self._group_count,
                self.grid,
                sampling,
                config.pose_space.symmetry,
                consensus.executor,
            )
            for positions, (values, weights) in results:
                volume_indices = (2 * group_indices[positions, None] + np.arange(2)).ravel()
                repeated = rotations[positions].repeat(2, 0)
                sums.add_slices(volume_indices, repeated, values, weights)
            return sums.collect_sums()

        totals = consensus.map_reduce(self._inliers, self._weight_residuals, backproject_batches)

        shape = self._group_count, 2, *self.grid.spectrum_shape
        return FourierAccumulator(totals.numerator.reshape(shape), totals.weights.reshape(shape))

    def _weight_residuals(self, residuals: WhitenedResidualBatch) -> tuple[Array, Array]:
        coefficient_count = len(self._sampling)
        with_control = residuals.stack_with_control(self._consensus.config)[..., :coefficient_count]
        transfer = residuals.transfer[:, None, :coefficient_count]
        weight = transfer * self._sampling.multiplicity
        values = (with_control * weight).reshape(-1, coefficient_count)
        return values, (transfer * weight)[:, 0].repeat(2, 0)


def estimate_bootstrap_bytes(config: EMConfig, kept_count: int) -> float:
    """Estimate the memory of the groups' accumulators and of `kept_count` stored resamples."""
    size = 1 / (SITE_SPACING * BLOB_SIGMAS[0] * config.mask.diameter_box_fraction) + 4
    return size**3 * (50 * _MAX_GROUP_COUNT + 16 * kept_count)


def _assign_groups(rotations: Array, group_count: int, rng: np.random.Generator) -> Array:
    """Return group indices (N,) that divide each cone of viewing directions evenly."""
    axes = create_uniform_views(_CONE_COUNT)[: _CONE_COUNT // 2, :, 2].T
    batches = np.array_split(rotations[:, :, 2], -(-len(rotations) // 4096))
    cone_indices = np.concatenate([np.abs(batch @ axes).argmax(axis=1) for batch in batches])
    order = np.lexsort((rng.random(len(cone_indices)), rng.permutation(_CONE_COUNT)[cone_indices]))
    return np.argsort(order) % group_count
