"""The E-step: a map-reduce pass from particle batches to estimates and sufficient statistics."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from itertools import groupby
from typing import Callable, Iterator

import numpy as np
from scipy.special import expit

from ..backend.executor import Executor, Totals
from ..backend.kernels import Array
from ..backend.random_streams import ParticleRandomStreams
from ..data.particles import ParticleSource
from ..data.partition import CV_FOLD_COUNT
from ..imaging.backprojection import Backprojector, FourierAccumulator
from ..imaging.fourier import FourierSampling, VolumeGrid, get_max_shell
from ..imaging.poses import compute_rotation_cosines
from ..imaging.projection import Projector
from . import config as thresholds
from .batch import Batch
from .batching import choose_batch_size, partition_by_fold
from .config import EMConfig, RandomStreamId
from .driver import NO_PROGRESS, ProgressListener
from .outliers import OutlierModel
from .pose_space import PoseSpace
from .residuals import Residuals
from .search.candidates import (
    PoseCandidates,
    copy_poses,
    gather_slots,
    normalize_weights,
    resample_candidates,
)
from .search.local import sample_poses
from .search.strategies import BatchSearch, SearchStrategy
from .state import Model, ParticleEstimates, Priors

MIN_VALIDATION_SHELL_COUNT = 4


@dataclass(frozen=True)
class BatchResult:
    """The E-step's result for one batch."""

    particle_indices: Array
    estimates: ParticleEstimates
    log_likelihood: Array  # (B,)
    squared_shift_sum: float  # Σ E|origin - expected origin|², in pixels²
    residuals: Residuals | None


@dataclass(frozen=True)
class SufficientStatistics:
    """The sums over particles that the M-step needs."""

    accumulators: FourierAccumulator  # (folds, K, ...)
    alignment_max_shell: int
    reconstruction_max_shell: int
    noise_moments: Array  # (5, optics groups, shells)
    scale_sums: Array  # (N, 2), as in `Residuals`
    squared_shift_sum: float
    log_likelihood: float


def get_reconstruction_max_shell(alignment_max_shell: int, box_size: int) -> int:
    """Return the highest Fourier shell to back-project.

    It exceeds `alignment_max_shell` by 25 % (at least 4 shells), up to the last complete shell.
    The extra shells do not affect alignment, so their FSC validates the resolution.
    """
    return min(
        alignment_max_shell + max(MIN_VALIDATION_SHELL_COUNT, alignment_max_shell // 4),
        get_max_shell(box_size),
    )


def create_projector(
    config: EMConfig, executor: Executor, maps: Array, max_shell: int
) -> Projector:
    """Return a projector of `maps` (K, z, y, x) up to `max_shell`, on the executor's backend."""
    grid = VolumeGrid.from_max_shell(max_shell, config.pose_space.dimensions, executor.backend)
    return Projector.from_maps(grid.resample_maps(maps), config.mask.padding, executor)


@dataclass(frozen=True)
class EvaluationPass:
    """The evaluation of particles against the maps of their folds, on the executor's backend.

    Attributes
    ----------
    estimates
        The previous estimates of all particles.
    random_key
        Selects the random draws, which do not depend on batches, threads or ranks.
    computes_residuals
        Whether the results are to be back-projected. Such a pass is repeated, so it keeps the
        inlier log-ratio of a converged particle if that is decisive.
    """

    particles: ParticleSource
    config: EMConfig
    executor: Executor
    model: Model
    search: SearchStrategy
    estimates: ParticleEstimates
    random_key: int
    computes_residuals: bool
    inverse_temperature: float = 1

    @cached_property
    def sampling(self) -> FourierSampling:
        """The Fourier coefficients that the pass reads."""
        max_shell = (
            self._map_max_shell if self.computes_residuals else self.model.alignment_max_shell
        )
        return self.particles.get_sampling(max_shell).to_backend(self.executor.backend)

    @property
    def _map_max_shell(self) -> int:
        """Shells far beyond the highest allowed limit could not raise it."""
        max_shell = self.model.alignment_max_shell
        useful_shell = max(max_shell, self.config.max_allowed_shell) + MIN_VALIDATION_SHELL_COUNT
        return min(get_reconstruction_max_shell(max_shell, self.particles.box_size), useful_shell)

    @cached_property
    def _streams(self) -> ParticleRandomStreams:
        rng = self.config.create_rng(self.random_key, RandomStreamId.SEARCH)
        return ParticleRandomStreams(rng, len(self.particles))

    def map_reduce(
        self, particle_indices: Array, reduce: Callable[[Iterator[BatchResult]], Totals]
    ) -> Totals:
        """Evaluate `particle_indices`, fold by fold, and reduce as in `Executor.map_reduce`."""
        size = choose_batch_size(self.sampling, len(particle_indices))
        batches = partition_by_fold(self.particles, self.estimates, particle_indices, size)
        return self.executor.map_reduce(self.create_evaluator, batches, reduce)

    def create_evaluator(self, fold: int) -> Callable[[Array], BatchResult]:
        """Return a thread-safe function that evaluates particle indices against `fold`'s maps."""
        particles, config, model = self.particles, self.config, self.model
        projector = create_projector(config, self.executor, model.maps[fold], self._map_max_shell)
        search_batch = self.search(particles, config, model, projector, self._streams)
        return partial(self._evaluate_batch, projector, search_batch, self._outlier_model)

    @cached_property
    def _outlier_model(self) -> OutlierModel:
        """It has only the maps' radial profiles, so one fold's serves all."""
        return OutlierModel(
            self.sampling.backend.to_device(self.model.maps[0]),
            self.model.priors,
            self.config.mask.diameter_box_fraction,
            self.sampling.with_size(self.sampling.box_size, self.model.alignment_max_shell),
            self.config.pose_space.covers_all_views,
        )

    def _evaluate_batch(
        self,
        projector: Projector,
        search_batch: BatchSearch,
        outlier_model: OutlierModel,
        indices: Array,
    ) -> BatchResult:
        particles, priors = self.particles, self.model.priors
        batch = Batch.from_particles(
            particles,
            self.config.total_power,
            self.model,
            indices,
            self.sampling,
            self.inverse_temperature,
        )
        previous = self.estimates[indices]
        candidates = search_batch(batch, previous)
        probabilities, log_evidence = normalize_weights(candidates)
        inlier_probability = np.where(previous.is_assigned, previous.inlier_probability, 1)
        inlier_log_ratio = previous.inlier_log_ratio.copy()
        is_decisive = previous.pose_converged & (
            inlier_log_ratio > thresholds.DECISIVE_INLIER_LOG_RATIO
        )
        tested = np.flatnonzero(~(is_decisive & self.computes_residuals))
        if candidates.log_mass.any() and len(tested):  # fixed assignments have no likelihood
            outlier_scores = outlier_model.compute_log_likelihood(batch[tested])
            inlier_log_ratio[tested] = log_evidence[tested] - outlier_scores
        if fraction := priors.outlier_fraction:
            log_odds = inlier_log_ratio + np.log((1 - fraction) / fraction)
            inlier_probability = np.maximum(expit(log_odds), thresholds.MIN_INLIER_PROBABILITY)
            log_evidence = log_evidence + np.log(1 - fraction) + np.logaddexp(0, -log_odds)
        probabilities *= inlier_probability[:, None]
        updated = _summarize_candidates(
            self.config.pose_space, priors, candidates, probabilities, inlier_log_ratio, previous
        )
        offsets = candidates.origin - particles.origins[indices, None]
        # The trailing diagonal of the precision's Cholesky factor bounds the origin's variance.
        precision = np.diagonal(candidates.precision_cholesky, axis1=2, axis2=3)[..., 3:] ** 2
        squares = np.sum(offsets**2 + 1 / np.maximum(precision, priors.shift_sigma**-2), axis=2)
        residuals = None
        if self.computes_residuals:
            residuals = self._sample_residuals(projector, batch, candidates, inlier_probability)
        log_likelihood = log_evidence / self.inverse_temperature + batch.score_offset
        return BatchResult(
            indices, updated, log_likelihood, float(np.sum(probabilities * squares)), residuals
        )

    def _sample_residuals(
        self,
        projector: Projector,
        batch: Batch,
        candidates: PoseCandidates,
        inlier_probability: Array,
    ) -> Residuals:
        indices = batch.particle_indices
        draws = resample_candidates(
            candidates,
            thresholds.BACKPROJECTED_DRAW_COUNT,
            thresholds.BACKPROJECTION_PRUNE_THRESHOLD,
            self._streams(indices, candidates.shape[1], 1),
        )
        is_used = draws.volume_index >= 0
        weights = (normalize_weights(draws)[0] * inlier_probability[:, None])[is_used]
        draws = draws[is_used]
        batch_indices, slots = np.nonzero(is_used)
        # A MAP pose partly fits the noise, so each pose is drawn from its Laplace approximation.
        is_free = self.config.pose_space.free_parameter_mask
        normal = self._streams.sample_normal(indices[batch_indices], slots, len(is_free), 2)
        sample_poses(draws, normal * is_free)
        groups = self.particles.optics_group[indices]
        return Residuals.from_draws(
            batch,
            self.model,
            groups,
            projector,
            batch_indices,
            draws.volume_index,
            copy_poses(draws),
            weights,
        )


def run_e_step(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    model: Model,
    search: SearchStrategy,
    estimates: ParticleEstimates,
    particle_indices: Array,
    random_key: int,
    inverse_temperature: float = 1,
    progress: ProgressListener = NO_PROGRESS,
) -> tuple[ParticleEstimates, SufficientStatistics]:
    """Return `estimates` updated at `particle_indices`, and the statistics of those particles.

    Each particle is evaluated against the maps of its fold, which exclude it. The accumulators are
    on the executor's device. `EvaluationPass` describes the parameters.
    """
    executor = executor.device
    evaluation = EvaluationPass(
        particles, config, executor, model, search, estimates, random_key, True, inverse_temperature
    )
    sampling = evaluation.sampling
    grid = VolumeGrid.from_max_shell(
        sampling.max_shell, config.pose_space.dimensions, sampling.backend
    )
    shape = (CV_FOLD_COUNT, model.class_count, *grid.spectrum_shape)
    xp = grid.backend.xp
    accumulators = FourierAccumulator(xp.zeros(shape, np.complex64), xp.zeros(shape, np.float32))
    envelope = grid.compute_interpolation_envelope(1)

    def store_sums(fold: int, sums: FourierAccumulator, labels: slice) -> None:
        # Residuals were back-projected, and the map is added back. Interpolation errors thus
        # affect only the update, and the accumulators need no eightfold padding.
        spectra = grid.compute_fft(grid.resample_maps(model.maps[fold, labels]) * envelope)
        accumulators.numerator[fold, labels] = (
            sums.numerator[labels] + sums.weights[labels] * spectra
        )
        accumulators.weights[fold, labels] = sums.weights[labels]

    def get_fold(result: BatchResult) -> int:
        return particles.cv_fold_index[result.particle_indices[0]]

    def accumulate_results(
        results: Iterator[BatchResult],
    ) -> tuple[list[tuple[Array, ParticleEstimates]], FourierAccumulator, Array, Array, Array]:
        noise_moments = np.zeros((5, len(model.noise.additive_power), sampling.max_shell + 1))
        scale_sums = np.zeros((len(particles), 2))
        scalar_sums = np.zeros(2)
        updates = []
        for fold, fold_results in groupby(results, get_fold):
            symmetry = config.pose_space.symmetry
            backprojector = Backprojector(model.class_count, grid, sampling, symmetry, executor)
            for result in fold_results:
                residuals = result.residuals
                assert residuals
                backprojector.add_slices(
                    residuals.labels, residuals.rotations, residuals.values, residuals.weights
                )
                updates.append((result.particle_indices, result.estimates))
                noise_moments += residuals.noise_moments
                scale_sums[result.particle_indices] = residuals.scale_sums
                # Single-precision terms sum exactly in double precision, in any order.
                scalars = [result.squared_shift_sum, result.log_likelihood.sum()]
                scalar_sums += np.array(scalars, np.float32)
                progress.on_batch(len(result.particle_indices))
            blocks = grid.divide_maps(model.class_count)
            store_fold = partial(store_sums, fold, backprojector.collect_sums())
            del backprojector
            executor.limit_tasks(envelope.size).map_to_list(store_fold, blocks)
            del store_fold  # frees the sums before the next fold allocates its own
        return updates, accumulators, noise_moments, scale_sums, scalar_sums

    updates, _, noise_moments, scale_sums, scalar_sums = evaluation.map_reduce(
        particle_indices, accumulate_results
    )
    shells = model.alignment_max_shell, sampling.max_shell
    return estimates.apply_updates(updates), SufficientStatistics(
        accumulators, *shells, noise_moments, scale_sums, *scalar_sums.tolist()
    )


def evaluate_particles(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    model: Model,
    search: SearchStrategy,
    estimates: ParticleEstimates,
    particle_indices: Array,
    random_key: int,
    progress: ProgressListener = NO_PROGRESS,
) -> tuple[ParticleEstimates, Array]:
    """Run an E-step without back-projection.

    Returns the updated estimates, and log-likelihoods (N,) that are 0 outside `particle_indices`.
    """

    def collect_results(
        results: Iterator[BatchResult],
    ) -> tuple[list[tuple[Array, ParticleEstimates]], Array]:
        updates = []
        log_likelihoods = np.zeros(len(particles))
        for result in results:
            updates.append((result.particle_indices, result.estimates))
            log_likelihoods[result.particle_indices] = result.log_likelihood
            progress.on_batch(len(result.particle_indices))
        return updates, log_likelihoods

    evaluation = EvaluationPass(
        particles, config, executor.device, model, search, estimates, random_key, False
    )
    updates, log_likelihoods = evaluation.map_reduce(particle_indices, collect_results)
    return estimates.apply_updates(updates), log_likelihoods


def _summarize_candidates(
    pose_space: PoseSpace,
    priors: Priors,
    candidates: PoseCandidates,
    probabilities: Array,
    inlier_log_ratio: Array,
    previous: ParticleEstimates,
) -> ParticleEstimates:
    """Reduce candidates (B, M) to class posteriors, MAP poses and convergence flags."""
    groups = priors.class_group
    batch_size, class_count = len(candidates), len(groups)
    candidate_labels = np.maximum(candidates.volume_index, 0)
    bins = (np.arange(batch_size)[:, None] * class_count + candidate_labels).ravel()
    posteriors = np.bincount(bins, probabilities.ravel(), batch_size * class_count)
    posteriors = np.minimum(posteriors.reshape(batch_size, class_count), 1).astype(np.float32)
    labels = posteriors.argmax(axis=1)
    log_masses = np.where(candidates.volume_index == labels[:, None], candidates.log_mass, -np.inf)
    best = gather_slots(candidates, log_masses.argmax(axis=1)[:, None])
    poses = copy_poses(best[:, 0])

    symmetry = pose_space.symmetry
    min_cosine = np.cos(2 / pose_space.search_cycles)  # one step of the global grid
    is_near_best = (
        compute_rotation_cosines(candidates.rotation, best.rotation, symmetry) > min_cosine
    )
    is_near_best &= groups[candidate_labels] == groups[labels, None]
    is_peaked = np.sum(probabilities * is_near_best, 1) > thresholds.POSE_CONVERGENCE_PROBABILITY
    is_unchanged = (
        compute_rotation_cosines(poses.rotations, previous.poses.rotations, symmetry) > min_cosine
    )
    is_unchanged &= previous.is_assigned & (groups[labels] == groups[previous.labels])
    if pose_space.shares_consensus_map:  # one search suffices if it rules out the outlier model
        is_unchanged |= ~previous.is_assigned & (
            inlier_log_ratio > thresholds.DECISIVE_INLIER_LOG_RATIO
        )
    return ParticleEstimates(posteriors, poses, is_unchanged & is_peaked, inlier_log_ratio)
