"""The default pose search: draws from a global grid, optimised and resampled in stages."""

from __future__ import annotations

import numpy as np

from ...backend.arrays import get_backend, take_rows
from ...backend.kernels import CHUNK_SIZE, Array
from ...backend.random_streams import ExponentialVariates, ParticleRandomStreams
from ...data.particles import ParticleSource
from ...imaging.fourier import FourierSampling
from ...imaging.projection import Projector
from .. import config as thresholds
from ..batch import Batch
from ..config import EMConfig, RandomStreamId
from ..state import Model, ParticleEstimates
from .candidates import PoseCandidates, create_candidates, gather_slots, resample_candidates
from .global_grid import GlobalGridSearch
from .importance_weights import compute_importance_weights
from .local import optimize_poses

_MAX_LAST_STAGE_COUNT = 16  # candidates; more do not improve the estimate of a flat posterior
_TRANSFER_SAMPLE_SIZE = 32  # particles; their defoci average out the zeros of the CTF


def create_grid_searches(
    particles: ParticleSource, config: EMConfig, model: Model, projector: Projector, random_key: int
) -> tuple[GlobalGridSearch, GlobalGridSearch]:
    """Return the global search near the previous shift, and the coarser wide-shift search.

    `projector` holds one map per class group.
    """
    cycles = config.pose_space.search_cycles
    wide_cycles = thresholds.WIDE_SEARCH_RESOLUTION_FRACTION * cycles
    rng = config.create_rng(random_key, RandomStreamId.GRID)
    sampling = particles.get_sampling(model.alignment_max_shell).to_backend(
        get_backend(projector.spectra)
    )
    diameter = config.mask.diameter_box_fraction * particles.box_size
    common = projector, sampling, model.priors, config.pose_space, diameter
    transfer = None
    if particles.dimensions == 2:  # a volume has too many coefficients for an eigendecomposition
        transfer = _estimate_typical_transfer(particles, model, sampling.host)
    radius = thresholds.SHIFT_SEARCH_RADIUS / cycles
    return (
        GlobalGridSearch(*common, cycles, radius, rng, transfer),
        GlobalGridSearch(*common, wide_cycles, thresholds.WIDE_SEARCH_RADIUS, rng, transfer),
    )


def _estimate_typical_transfer(
    particles: ParticleSource, model: Model, sampling: FourierSampling
) -> Array:
    """Return (P,): the root mean square of CTF / σ, and 0 where the likelihood excludes it."""
    indices = particles.select_sample_indices(_TRANSFER_SAMPLE_SIZE)
    ctf = particles.evaluate_transfer(indices, sampling)
    variance = model.noise.compute_variance(particles.optics_group[indices], ctf, sampling)
    return np.sqrt(np.mean(ctf**2 / variance, axis=0)) * (sampling.shell_indices > 0)


def _prune_classes(candidates: PoseCandidates, previous: ParticleEstimates) -> None:
    """Free the slots of classes that were improbable, unless the particle is being realigned."""
    posteriors = np.take_along_axis(previous.posteriors, candidates.volume_index, 1)
    minimum = thresholds.MIN_CLASS_POSTERIOR * previous.posteriors.max(axis=1, keepdims=True)
    candidates.volume_index[(posteriors < minimum) & previous.pose_converged[:, None]] = -1


class HierarchicalPoseSearch:
    """Searches poses against each group's mean map, then scores the best ones in every class.

    `projector` holds one fold's class maps. `CoarseToFineSearch` describes the last four
    parameters.
    """

    global_search_count = 1  # per particle; a subclass's searches divide `draw_count` among them

    def __init__(
        self,
        particles: ParticleSource,
        config: EMConfig,
        model: Model,
        projector: Projector,
        streams: ParticleRandomStreams,
        random_key: int,
        draw_count: int,
        wide_shift_search: bool,
        prunes_classes: bool,
    ) -> None:
        self._particles = particles
        self._pose_space = config.pose_space
        self._diameter = config.mask.diameter_box_fraction  # as a fraction of the box edge
        self._priors = model.priors
        self._streams = streams
        self._draw_count = draw_count // self.global_search_count
        self._wide_shift_search = wide_shift_search
        self._prunes_classes = prunes_classes
        self._class_projector = self._group_projector = projector
        fractions = model.priors.within_group_fractions
        if len(fractions) < len(projector.spectra):
            weights = get_backend(projector.spectra).to_device(fractions)
            means = np.tensordot(weights, projector.spectra.view(np.float32), 1)
            self._group_projector = Projector(means.view(np.complex64), projector.padding)
        self._group_members = model.priors.group_members
        self._log_class_fractions = np.log(fractions.sum(axis=0))
        self._prepare_search(config, model, random_key)

    def _prepare_search(self, config: EMConfig, model: Model, random_key: int) -> None:
        self._grid, self._wide_grid = create_grid_searches(
            self._particles, config, model, self._group_projector, random_key
        )
        self._angular_step = self._grid.angular_step
        self._coarse_coefficient_count = self._grid.coefficient_count

    def __call__(self, batch: Batch, previous: ParticleEstimates) -> PoseCandidates:
        """Return weighted candidates (B, M) that represent the posterior over class and pose."""
        candidates = self._propose_previous_poses(previous)
        unconverged = np.flatnonzero(~previous.pose_converged)
        if len(unconverged):
            searched = self._search_globally(batch[unconverged], previous[unconverged])
            candidates = gather_slots(
                candidates, np.zeros((len(batch), searched.shape[1] + 1), int)
            )
            candidates.volume_index[:, :-1] = -1
            candidates[unconverged, :-1] = searched
        candidates = self._add_symmetry_mates(candidates, batch)
        candidates = self._expand_to_classes(candidates)
        if self._prunes_classes:
            _prune_classes(candidates, previous)
        self._optimize_candidates(
            candidates, batch, self._class_projector, len(batch.alignment_sampling)
        )
        # This normalisation makes the total weight comparable with the outlier likelihood.
        fixed_count = np.sum(self._pose_space.free_parameter_mask == 0)
        volume = self._pose_space.orientation_volume * self._angular_step**fixed_count
        candidates.log_weight[:] += np.log((2 * np.pi) ** 1.5 / volume)
        return candidates

    def _add_symmetry_mates(self, candidates: PoseCandidates, batch: Batch) -> PoseCandidates:
        """Return `candidates`; under an imposed symmetry, their mates are the same poses."""
        return candidates

    def _search_globally(self, batch: Batch, previous: ParticleEstimates) -> PoseCandidates:
        expected_origins = self._particles.origins[batch.particle_indices]
        return self._run_stages(self._draw_from_grids(batch, previous, expected_origins), batch)

    def _run_stages(self, candidates: PoseCandidates, batch: Batch) -> PoseCandidates:
        """Optimise and resample, each stage with twice the coefficients and half the candidates."""
        chunk_count = len(batch.alignment_sampling) // CHUNK_SIZE
        # With one class per group, the caller's full-resolution step serves as the last stage.
        remaining_factor = 2 if self._group_projector is self._class_projector else 1
        stage_chunk_counts = [max(self._coarse_coefficient_count // CHUNK_SIZE, 1)]
        while stage_chunk_counts[-1] * remaining_factor < chunk_count:
            stage_chunk_counts.append(min(2 * stage_chunk_counts[-1], chunk_count))
        for stage, stage_chunk_count in enumerate(stage_chunk_counts):
            length = CHUNK_SIZE * min(stage_chunk_count, chunk_count)
            self._optimize_candidates(candidates, batch, self._group_projector, length)
            variates = self._streams(batch.particle_indices, candidates.shape[1], 3 + stage)
            max_count = max(
                self._draw_count // 2 ** (stage + 1),
                min(self._draw_count // 4, _MAX_LAST_STAGE_COUNT),
            )
            candidates = resample_candidates(
                candidates, max_count, thresholds.PRUNE_THRESHOLD, variates
            )
        return candidates

    def _draw_from_grids(
        self, batch: Batch, previous: ParticleEstimates, expected_origins: Array
    ) -> PoseCandidates:
        """Draw from the global grid, with the wide-shift search's best pose in the last column."""
        centers = previous.poses.origins.copy()
        count = min(self._draw_count, len(self._grid))
        candidates = create_candidates(
            np.full((len(batch), count + 1), -1), previous.poses[:, None]
        )
        is_new = ~previous.is_assigned
        wide_indices = np.flatnonzero(is_new | self._wide_shift_search)
        if len(wide_indices):
            # With all variates zero, the draw is the maximum.
            zeros = ExponentialVariates(
                np.zeros(len(self._wide_grid), np.float32), 0 * wide_indices
            )
            prefix = np.s_[:, : self._wide_grid.coefficient_count]
            whitened, transfer = (
                take_rows(values[prefix], wide_indices)
                for values in (batch.whitened, batch.transfer)
            )
            origins = expected_origins[wide_indices]
            candidates[wide_indices, -1:] = self._wide_grid.sample_candidates(
                whitened, transfer, origins, origins, 1, zeros
            )
            candidates.inclusion_probability[:, -1] = 1
            centers[is_new] = candidates.origin[is_new, -1]
        variates = self._streams(batch.particle_indices, len(self._grid), 0)
        candidates[:, :-1] = self._grid.sample_candidates(
            batch.whitened, batch.transfer, centers, expected_origins, count, variates
        )
        return candidates

    def _propose_previous_poses(self, previous: ParticleEstimates) -> PoseCandidates:
        """Return (B, 1): the previous poses, which the grid may miss."""
        groups = self._priors.class_group[previous.labels]
        log_prior = self._priors.compute_log_density(
            groups, previous.poses.rotations, self._pose_space
        )
        groups = np.where(previous.is_assigned, groups, -1)
        return create_candidates(groups, previous.poses, log_prior)[:, None]

    def _expand_to_classes(self, candidates: PoseCandidates) -> PoseCandidates:
        """Replace each candidate of a group by one for every class of that group."""
        groups = candidates.volume_index
        labels = np.where(groups[..., None] < 0, -1, self._group_members[groups])
        labels = labels.reshape(len(groups), -1)
        columns = np.repeat(np.arange(candidates.shape[1]), self._group_members.shape[1])
        candidates = gather_slots(candidates, np.broadcast_to(columns, labels.shape))
        candidates.volume_index[:] = labels
        candidates.log_prior[:] += self._log_class_fractions[labels]
        return candidates

    def _optimize_candidates(
        self, candidates: PoseCandidates, batch: Batch, projector: Projector, length: int
    ) -> None:
        """Take one Gauss-Newton step on `length` coefficients, and reweight; in place."""
        origins = self._particles.origins[batch.particle_indices]
        shift_sigma = self._priors.shift_sigma
        step = self._grid.angular_step
        diameter = self._diameter * self._particles.box_size
        optimize_poses(candidates, batch, projector, length, origins, shift_sigma, step, diameter)
        candidates.rotation[:] = self._pose_space.constrain_rotations(candidates.rotation)
        symmetry = self._pose_space.symmetry
        compute_importance_weights(candidates, symmetry, 1.6 * step)
