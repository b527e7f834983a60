"""Alignment by cross-correlation, with a hard assignment of class and pose.

It uses the EM's pose search, so the correlation is weighted for the CTF and the noise.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Callable

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...data.partition import CV_FOLD_COUNT
from ...em.batch import Batch
from ...em.config import EMConfig, RandomStreamId
from ...em.e_step import create_projector, run_e_step
from ...em.initialization import create_initial_model
from ...em.m_step import recenter_maps
from ...em.search.candidates import (
    PoseCandidates,
    SlotValues,
    concatenate_candidates,
    copy_poses,
    gather_slots,
)
from ...em.search.global_grid import GlobalGridSearch
from ...em.search.hierarchical import create_grid_searches
from ...em.search.local import optimize_poses
from ...em.search.strategies import keep_assignments
from ...em.state import Model, ParticleEstimates
from ...imaging.fourier import VolumeGrid
from ...imaging.poses import Poses, create_in_plane_rotations

_ASSUMED_FSC = 0.95  # regularises an average where its CTFs are weak
_CENTERING_ITERATIONS = 3
_CONVERGENCE_TOLERANCE = 0.005  # fraction of labels changed, and relative change of the score

ScoreFunction = Callable[[Batch, Array], Array]  # of a batch and its slices (B, M, P)


def compute_correlation_score(batch: Batch, slices: Array) -> Array:
    """Return 2 Re⟨X, A⟩ - |A|², (B, M), which does not favour averages of high contrast."""
    return np.sum((slices * (2 * batch.whitened[:, None] - slices).conj()).real, axis=2)


@dataclass(frozen=True)
class Aligner:
    """Multi-reference alignment of 2D images."""

    particles: ParticleSource
    config: EMConfig
    executor: Executor

    def create_random_alignment(self) -> tuple[Array, Poses]:
        """Return the labels of a single class, and random in-plane rotations."""
        particles, rng = self.particles, self.config.create_rng(0, RandomStreamId.SEEDS)
        rotations = create_in_plane_rotations(rng.uniform(0, 360, len(particles)))
        return np.zeros(len(particles), int), Poses(rotations, particles.origins.copy())

    def create_model(self, averages: Array) -> Model:
        """Return a model with `averages` (K, 1, y, x), which are on the images' grey scale."""
        return create_initial_model(
            self.particles, self.config, averages, self.config.max_allowed_shell
        )

    def compute_averages(self, labels: Array, poses: Poses, class_count: int) -> Model:
        """Return a model of centred class averages, and shift the origins of `poses` in place."""
        config = self.config
        grid = VolumeGrid.from_max_shell(config.max_allowed_shell, 2)
        model = self.create_model(np.zeros((class_count, *grid.shape)))
        estimates = ParticleEstimates.from_particles(self.particles, 1)
        estimates = replace(
            estimates, posteriors=np.eye(class_count, dtype=np.float32)[labels], poses=poses
        )
        inputs = self.particles, self.config, self.executor
        _, statistics = run_e_step(
            *inputs, model, keep_assignments, estimates, np.arange(len(labels)), 0
        )
        sums = statistics.accumulators
        grid = VolumeGrid.from_maps(sums.numerator)
        pooled = sums.sum_groups(np.ones((1, CV_FOLD_COUNT), bool))
        window = config.mask.render_mask(grid) / grid.compute_interpolation_envelope(1)
        maps = grid.compute_inverse_fft(pooled.solve_spectra(np.full(1, _ASSUMED_FSC))) * window
        maps, shifts = recenter_maps(config.pose_space, model.priors, maps, self.particles.box_size)
        poses.origins[:] = poses.compute_recentered_origins(shifts[labels])
        return self.create_model(maps[0])

    def search_poses(
        self,
        model: Model,
        poses: Poses,
        iteration: int,
        candidate_count: int = 1,
        score_function: ScoreFunction = compute_correlation_score,
    ) -> tuple[PoseCandidates, Array]:
        """Return each image's best candidates (N, M) in several classes, and their scores.

        Shifts are searched near those of `poses`, and over a wide range in every third iteration.
        """
        particles, config = self.particles, self.config
        projector = create_projector(
            config, self.executor, model.maps[0], model.alignment_max_shell + 2
        )
        sampling = particles.get_sampling(model.alignment_max_shell)
        local_search, wide_search = create_grid_searches(
            particles, config, model, projector, iteration
        )

        def search_batch(indices: Array) -> tuple[PoseCandidates, Array]:
            batch = Batch.from_particles(particles, config.total_power, model, indices, sampling)
            prior_origins = particles.origins[indices]

            def search_grid(search: GlobalGridSearch, centers: Array, count: int) -> PoseCandidates:
                return search.find_best_per_group(
                    batch.whitened, batch.transfer, centers, prior_origins, count
                )

            candidates = search_grid(local_search, poses.origins[indices], candidate_count)
            if iteration % 3 == 0:
                wide_origins = search_grid(wide_search, prior_origins, 1).origin[:, 0]
                wide_candidates = search_grid(local_search, wide_origins, candidate_count)
                candidates = concatenate_candidates([candidates, wide_candidates], axis=1)
            for _ in range(2):
                optimize_poses(
                    candidates,
                    batch,
                    projector,
                    len(sampling),
                    prior_origins,
                    model.priors.shift_sigma,
                    local_search.angular_step,
                    config.mask.diameter_box_fraction * particles.box_size,
                )
            candidates.rotation[:] = config.pose_space.constrain_rotations(candidates.rotation)
            flat_poses = copy_poses(candidates.ravel())
            slices = projector.extract_slices(
                candidates.volume_index.ravel(), flat_poses.rotations, sampling
            )
            slices = (slices * sampling.compute_shift_phases(flat_poses.origins)).reshape(
                *candidates.shape, -1
            )
            return candidates, score_function(batch, slices * batch.transfer[:, None])

        candidates, scores = zip(
            *self.executor.map_distributed(search_batch, self.particles.split_batches())
        )
        return concatenate_candidates(candidates), np.concatenate(scores)

    def align_images(
        self, model: Model, poses: Poses, iteration: int
    ) -> tuple[Array, Poses, float]:
        """Run one alignment pass; return the labels, the poses and the mean score."""
        candidates, scores = self.search_poses(model, poses, iteration, 2)
        best = select_best_candidates(candidates, scores)
        return best.volume_index.astype(int), copy_poses(best), float(scores.max(axis=1).mean())

    def iterate_alignment(
        self, model: Model, poses: Poses, max_iterations: int
    ) -> tuple[Array, Poses]:
        """Alternate alignment and averaging, starting from `model`; return labels and poses."""
        labels, score = np.zeros(len(poses.origins), int), 0.0
        for iteration in range(max_iterations):
            previous_labels, previous_score = labels, score
            labels, poses, score = self.align_images(model, poses, iteration)
            model = self.compute_averages(labels, poses, model.maps.shape[1])
            is_score_stable = abs(score - previous_score) < _CONVERGENCE_TOLERANCE * abs(score)
            if is_score_stable and np.mean(labels != previous_labels) < _CONVERGENCE_TOLERANCE:
                break
        return labels, poses

    def align_reference_free(self, max_iterations: int) -> tuple[Array, Poses]:
        """Align all images to their own average."""
        labels, poses = self.create_random_alignment()
        return self.iterate_alignment(
            self.compute_averages(labels, poses, 1), poses, max_iterations
        )

    def center_images(self) -> Poses:
        """Return unrotated poses whose shifts best match the rotational average of all images."""
        labels, poses = self.create_random_alignment()
        for _ in range(_CENTERING_ITERATIONS):
            model = self.compute_averages(labels, poses, 1)
            poses.origins[:] = self.align_images(model, poses, 0)[1].origins
        return Poses(create_in_plane_rotations(np.zeros(len(labels))), poses.origins)


def select_best_candidates(candidates: SlotValues, scores: Array) -> SlotValues:
    """Return each row's candidate with the highest of `scores` (N, M)."""
    return gather_slots(candidates, scores.argmax(axis=1)[:, None])[:, 0]
