"""Maps at points of a manifold, by kernel regression on the particles themselves.

Each particle's residual from the consensus map is back-projected once, into a bin on the manifold.
A map weights the bins by a Gaussian of their distance from its point. The Gaussian's width is
chosen for each frequency band and voxel, by how well each half set predicts the other's narrowest
estimate. A rigid core thus uses all particles, and a moving domain only the nearest ones.
"""

from __future__ import annotations

from functools import reduce
from typing import Iterator, NamedTuple, Sequence

import numpy as np

from ...backend.kernels import Array
from ...data.partition import get_half_sets
from ...imaging.backprojection import Backprojector, FourierAccumulator, compute_regularization
from ...imaging.fourier import VolumeGrid, compute_cosine_edge
from ...imaging.projection import Projector
from ...methods.reconstruction import Reconstruction, Reconstructor
from .consensus import Consensus
from .embedding import choose_bin_centers
from .manifold import Manifold

BIN_COUNT = 60
MAX_SHELL = 59  # bounds the memory of the bins; finer detail is that of the consensus map
_WIDTH_COUNT = 6  # in addition to the infinite width of the consensus map
_NARROWEST_WIDTH = 0.6  # bin spacings
_WIDEST_WIDTH = 0.25  # of the largest distance on the manifold, or on a closed curve of half
_BAND_WIDTH = 4  # cycles per diameter
_WINDOW_SIGMA = 0.05  # diameters; the region over which prediction errors are averaged
_MAX_VALIDATION_POINTS = 12  # at which the errors are measured
_RIDGE = 0.1  # of a shell's mean weight; damps the voxels that a narrow kernel's views miss


class LocalMap(NamedTuple):
    """Origin-first maps on the particles' grid."""

    full_map: Array  # (z, y, x), with the consensus map's Wiener filter
    half_maps: Array  # (2, z, y, x), from disjoint particles


class KernelRegression:
    """The regression at `nodes` of `manifold`, given each particle's node. Collective.

    Attributes
    ----------
    widths
        (W,) standard deviations of the kernels, in the manifold's unit of length.
    width_fractions
        (W + 1,) how much each width contributes inside the mask. The last is the consensus map.
    """

    def __init__(
        self, consensus: Consensus, manifold: Manifold, particle_nodes: Array, nodes: Array
    ) -> None:
        particles, config, state = consensus.particles, consensus.config, consensus.state
        self._executor = consensus.executor
        self._mask = config.focus_mask or config.mask
        reconstruct = Reconstructor(
            particles,
            state.model.noise,
            state.model.scale,
            config.pose_space.symmetry,
            config.mask,
            3,
            consensus.executor,
        )
        self._mean = reconstruct(consensus.inlier_indices, state.estimates.poses)
        max_shell = min(max(self._mean.resolved_shell, consensus.sampling.max_shell), MAX_SHELL)
        self._grid = grid = VolumeGrid.from_max_shell(max_shell, 3)
        bin_nodes = choose_bin_centers(manifold, np.unique(nodes), BIN_COUNT)
        bin_distances = manifold.distances[bin_nodes]
        self._distances = bin_distances[:, nodes].T
        spacing = np.median(np.sort(bin_distances[:, bin_nodes], axis=1)[:, 1])
        widest = max(_WIDEST_WIDTH * self._distances.max(), 2 * spacing)
        self.widths = np.geomspace(_NARROWEST_WIDTH * spacing, widest, _WIDTH_COUNT)
        bins = bin_distances.argmin(axis=0)[particle_nodes]
        self._halves = [
            _accumulate_bins(consensus, self._mean, bins, len(bin_nodes), half, max_shell)
            for half in (0, 1)
        ]
        diameter = config.mask.diameter_box_fraction
        self._bands = _create_bands(grid, max_shell, _BAND_WIDTH / diameter)
        self._choices = self._select_widths(_WINDOW_SIGMA * diameter)
        mask = self._mask.render_mask(grid)
        self.width_fractions = np.tensordot(self._choices.mean(axis=0), mask / mask.sum(), 3)
        self._window = mask / grid.compute_interpolation_envelope(1)

    def generate_maps(self) -> Iterator[LocalMap]:
        """Yield the maps at `nodes`, on this rank's threads."""
        output_grid = VolumeGrid.from_maps(self._mean.full_map)

        def compute_maps(index: int) -> LocalMap:
            spectra = self._estimate_spectra(index)
            differences = sum(
                np.sum(self._grid.compute_inverse_fft(spectra * band) * choices[:-1], axis=1)
                for band, choices in zip(self._bands, self._choices)
            )
            differences = output_grid.resample_maps(differences * self._window)
            full_map = self._mean.full_map + differences.mean(axis=0)
            return LocalMap(full_map, self._mean.half_maps + differences)

        executor = self._executor.limit_tasks(self._mean.full_map.size + 4 * self._window.size)
        return executor.map(compute_maps, range(len(self._distances)))

    def _estimate_spectra(self, index: int) -> Array:
        """Return each half set's difference from its consensus, (2, W, ...), at one of `nodes`."""
        kernels = np.exp(-0.5 * (self._distances[index] / self.widths[:, None]) ** 2)
        kernels = np.where(kernels > 1e-6, kernels, 0).astype(np.float32)
        spectra = []
        for sums in self._halves:
            numerator = np.tensordot(kernels, sums.numerator.view(np.float32), 1)
            weights = np.tensordot(kernels, sums.weights, 1)
            ridge = compute_regularization(weights, np.full(1, 1 / (1 + 2 * _RIDGE)))
            spectra.append(numerator.view(np.complex64) * (1 + _RIDGE) / (weights + ridge))
        return np.stack(spectra)

    def _select_widths(self, window_sigma: float) -> Array:
        """Return the weights (bands, W + 1, z, y, x) of the widths, which sum to 1."""
        grid, count = self._grid, len(self._distances)

        def measure_errors(index: int) -> Array:
            """Return each width's squared error, less that of the consensus map."""
            spectra, errors = self._estimate_spectra(index), []
            for band in self._bands:
                maps = grid.compute_inverse_fft(spectra * band)
                errors.append(np.sum(maps * (maps - 2 * maps[::-1, :1]), axis=0))
            return np.stack(errors)

        indices = range(0, count, -(-count // _MAX_VALIDATION_POINTS))
        executor = self._executor.limit_tasks(8 * grid.size**3)
        total = reduce(np.add, executor.map(measure_errors, indices))
        errors = grid.apply_gaussian_blur(total, window_sigma)
        best = np.pad(errors, [(0, 0), (0, 1), (0, 0), (0, 0), (0, 0)]).argmin(axis=1)
        choices = best[:, None] == np.arange(_WIDTH_COUNT + 1)[:, None, None, None]
        return grid.apply_gaussian_blur(choices.astype(np.float32), window_sigma / 2)


def _create_bands(grid: VolumeGrid, max_shell: int, width: float) -> Array:
    """Return overlapping filters (bands, ...) of `width` shells, whose sum is a low-pass filter."""
    edges = np.linspace(0, max_shell, max(round(max_shell / width), 1) + 1)[1:]
    low_passes = [compute_cosine_edge(edge - grid.radial_frequency, width) for edge in edges[:-1]]
    last = compute_cosine_edge(max_shell - grid.radial_frequency, 1)
    return np.diff(np.stack([0 * last, *low_passes, last]), axis=0)


def _accumulate_bins(
    consensus: Consensus,
    mean: Reconstruction,
    bins: Array,
    bin_count: int,
    half: int,
    max_shell: int,
) -> FourierAccumulator:
    """Back-project the residuals of one half set into its `bins` (N,), less their mean."""
    particles, config, executor = consensus.particles, consensus.config, consensus.executor
    model, poses = consensus.state.model, consensus.state.estimates.poses
    sampling, grid = particles.get_sampling(max_shell), VolumeGrid.from_max_shell(max_shell, 3)
    # Without padding, the consensus map's own interpolation errors would differ between bins.
    volume = grid.resample_maps(mean.full_map[None])
    projector = Projector.from_maps(volume, config.mask.padding)

    def weight_batch(batch: Array) -> tuple[Array, ...]:
        spectra, ctf, variance = particles.load_spectra_and_variance(batch, sampling, model.noise)
        transfer, rotations = ctf * model.scale[batch, None], poses.rotations[batch]
        slices = projector.extract_slices(np.zeros(len(batch), int), rotations, sampling)
        residuals = (
            spectra * sampling.compute_shift_phases(-poses.origins[batch]) - transfer * slices
        )
        factors = transfer * (sampling.shell_indices > 0) / variance
        return bins[batch], rotations, residuals * factors, transfer * factors

    def backproject_batches(partitions: list[Sequence[Array]]) -> FourierAccumulator:
        symmetry = config.pose_space.symmetry
        backprojector = Backprojector(bin_count, grid, sampling, symmetry, executor)
        for slices in executor.map(weight_batch, partitions[0]):
            backprojector.add_slices(*slices)
        return backprojector.collect_sums()

    indices = consensus.inlier_indices
    indices = indices[get_half_sets(particles.cv_fold_index[indices]) == half]
    batches = particles.split_batches(indices[np.argsort(bins[indices], kind="stable")])
    sums = executor.reduce_partitions(backproject_batches, [batches])
    total = FourierAccumulator(sums.numerator.sum(axis=0), sums.weights.sum(axis=0))
    return sums.subtract_model(total.solve_spectra())
