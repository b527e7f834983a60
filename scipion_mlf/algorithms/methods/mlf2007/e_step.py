"""The E-step on a fixed grid, from batches of one defocus group to a sum per reference."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Iterator

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import CHUNK_SIZE, Array, in_batches, kernel
from ...data.particles import ParticleSource
from ...em.config import EMConfig
from ...em.driver import ProgressListener
from ...em.state import Model, ParticleEstimates
from ...imaging.fourier import VolumeGrid, compute_power, get_fourier_sampling
from ...imaging.poses import Poses
from .grid import PoseGrid, Templates
from .groups import DefocusGroups
from .posterior import GridPosterior, compute_posterior

_SCREENING_THRESHOLD = -np.log(1e-12)  # nats below an image's best template
_PRUNE_THRESHOLD = -np.log(1e-4)
_EXHAUSTIVE_PRUNE_THRESHOLD = -np.log(1e-16)
_MAX_SCREENED_TEMPLATES = {2: 144, 3: 36}  # per image, by dimensions
_MAX_BATCH_COEFFICIENTS = 2**21  # in the templates of one batch of the reduced search


@dataclass(frozen=True)
class GridStatistics:
    """Sums over images with posterior weights w, for D views, T in-plane angles and F groups."""

    image_sums: Array  # (filters, K, D, P): Σ w · filter · aligned image
    counts: Array  # (K, D, T, F): Σ w
    residual_power: Array  # (F, shells): Σ w |X - C A|², as shell means
    squared_shift_sum: float
    log_likelihood: float


@dataclass(frozen=True)
class _BatchResult:
    particle_indices: Array
    estimates: ParticleEstimates
    template_indices: Array  # (U,): the templates with non-zero weight
    image_sums: Array  # (U, P)
    counts: Array  # (U,)
    residual_power: Array
    squared_shift_sum: float
    log_likelihood: float


class FixedGridEStep:
    """The templates of one model up to `max_shell`, under each defocus group's `transfer`.

    If `is_exhaustive`, every template is scored at every shift around the expected origin. The
    reduced search first screens all templates at low resolution, at the image's previous shift or,
    with `wide_shift_search`, at every second shift; only the best are then scored at all shifts.
    """

    def __init__(
        self,
        particles: ParticleSource,
        config: EMConfig,
        groups: DefocusGroups,
        transfer: Array,
        grid: PoseGrid,
        model: Model,
        max_shell: int,
        is_exhaustive: bool,
        wide_shift_search: bool,
    ) -> None:
        self._particles = particles
        self._groups = groups
        self._grid = grid
        self._model = model
        self._is_exhaustive = is_exhaustive
        self._dtype = np.float64 if is_exhaustive else np.float32
        self._sampling = sampling = get_fourier_sampling(particles.box_size, max_shell)
        maps = VolumeGrid.from_max_shell(max_shell, config.pose_space.dimensions).resample_maps(
            model.maps[0]
        )
        self._templates = templates = Templates(grid.project_maps(maps, sampling), grid, max_shell)
        self._alignment_length = len(
            get_fourier_sampling(sampling.box_size, model.alignment_max_shell)
        )
        self._is_included = (sampling.shell_indices > 0) & (
            sampling.shell_indices <= model.alignment_max_shell
        )
        self._transfer = transfer[:, sampling.shell_indices].astype(np.float32)
        self._precision = self._is_included / model.noise.additive_power[:, sampling.shell_indices]
        self._max_screened = _MAX_SCREENED_TEMPLATES[config.pose_space.dimensions]
        self._phases = sampling.compute_shift_phases(-grid.shifts)
        priors = model.priors
        with np.errstate(divide="ignore"):  # an empty reference stays empty
            view_log_prior = np.log(priors.class_fractions[:, None] * priors.direction_density)
        log_prior = np.repeat(view_log_prior, len(grid.in_plane_rotations))
        self._log_prior = log_prior - np.log(np.prod(templates.shape[1:]))
        if not is_exhaustive:
            screening_shell = config.pose_space.search_cycles / config.mask.diameter_box_fraction
            chunk_count = max(round(np.pi * screening_shell**2 / 2 / CHUNK_SIZE), 1)
            self._screening_length = length = min(CHUNK_SIZE * chunk_count, self._alignment_length)
            slices = templates.extract_slices(np.arange(len(templates)), length)
            self._screening_templates = slices.view(np.float32).T
            weights = (self._transfer**2 * self._precision)[:, :length]
            self._offsets = (self._log_prior - weights @ compute_power(slices).T).astype(np.float32)
            is_even = (np.rint(grid.shifts / grid.shift_step) % 2 == 0).all(axis=1)
            self._screening_shifts = np.flatnonzero(is_even)[: None if wide_shift_search else 1]

    def evaluate_particles(
        self,
        executor: Executor,
        filters: Array,
        estimates: ParticleEstimates,
        particle_indices: Array,
        progress: ProgressListener,
    ) -> tuple[ParticleEstimates, GridStatistics]:
        """Return updated estimates, and the images summed under `filters` (n, F, shells)."""
        sampling = self._sampling
        templates = self._templates
        group_count = len(self._transfer)

        def accumulate_results(
            results: Iterator[_BatchResult],
        ) -> tuple[list[tuple[Array, ParticleEstimates]], Array, Array, Array, Array]:
            backprojectors = [
                templates.create_backprojector(executor, self._dtype) for _ in filters
            ]
            counts = np.zeros((len(templates), group_count))
            residual_power = np.zeros((group_count, sampling.max_shell + 1))
            scalar_sums = np.zeros(2)
            updates = []
            for result in results:
                group = self._groups.labels[result.particle_indices[0]]
                references, rotations = templates.unravel_indices(result.template_indices)
                zeros = np.zeros(result.image_sums.shape, self._dtype)
                gains = filters[:, group, sampling.shell_indices] * sampling.multiplicity
                for backprojector, gain in zip(backprojectors, gains):
                    values = result.image_sums * gain.astype(self._dtype)
                    backprojector.add_slices(references, rotations, values, zeros)
                updates.append((result.particle_indices, result.estimates))
                counts[result.template_indices, group] += result.counts
                residual_power[group] += result.residual_power
                scalar_sums += result.squared_shift_sum, result.log_likelihood
                progress.on_batch(len(result.particle_indices))
            image_sums = np.array(list(map(templates.extract_reference_sums, backprojectors)))
            counts = counts.reshape(*templates.shape, group_count)
            return updates, image_sums, counts, residual_power, scalar_sums

        max_template_count = _MAX_BATCH_COEFFICIENTS // len(sampling)
        batch_size = 2 * self._particles.batch_size
        if len(templates) > max_template_count and not self._is_exhaustive:
            batch_size = max(max_template_count // self._max_screened, 4)
        labels = self._groups.labels[particle_indices]
        batches = [
            batch
            for group in range(group_count)
            for batch in in_batches(particle_indices[labels == group], batch_size)
        ]

        def evaluate_batch(indices: Array) -> _BatchResult:
            return self._evaluate_batch(indices, estimates.poses.origins[indices])

        updates, image_sums, counts, residual_power, scalar_sums = executor.map_reduce(
            lambda _: evaluate_batch, [batches], accumulate_results
        )
        statistics = GridStatistics(image_sums, counts, residual_power, *scalar_sums.tolist())
        return estimates.apply_updates(updates), statistics

    def _evaluate_batch(self, particle_indices: Array, previous_origins: Array) -> _BatchResult:
        sampling = self._sampling
        grid = self._grid
        group = self._groups.labels[particle_indices[0]]
        transfer, precision = self._transfer[group], self._precision[group]
        expected_origins = self._particles.origins[particle_indices]
        centers = expected_origins if self._is_exhaustive else previous_origins
        images = self._particles.load_phase_flipped_spectra(
            particle_indices, sampling
        ) * sampling.compute_shift_phases(-centers)
        if self._is_exhaustive:
            is_selected = np.tile(np.isfinite(self._log_prior), (len(images), 1))
        else:
            is_selected = self._screen_templates(images * (2 * transfer * precision), group)
        template_indices = np.flatnonzero(is_selected.any(axis=0))
        slices = self._templates.extract_slices(template_indices) * transfer
        slice_power = compute_power(slices)
        shifts = (centers - expected_origins)[:, None] + grid.shifts
        squared_shifts = np.sum(shifts**2, axis=2, dtype=float)
        variance = self._model.priors.shift_sigma**2
        posterior = compute_posterior(
            images,
            self._phases,
            np.log(grid.shift_step**2 / (2 * np.pi * variance)) - squared_shifts / (2 * variance),
            is_selected[:, template_indices],
            slices[:, : self._alignment_length] * (2 * precision[: self._alignment_length]),
            self._log_prior[template_indices] - slice_power @ precision.astype(self._dtype),
            np.unravel_index(template_indices, self._templates.shape)[0],
            self._templates.shape[0],
            _EXHAUSTIVE_PRUNE_THRESHOLD if self._is_exhaustive else _PRUNE_THRESHOLD,
            self._dtype,
        )
        is_used = posterior.counts > 0
        image_sums, counts = posterior.image_sums[is_used], posterior.counts[is_used]
        image_power = np.sum(compute_power(images), axis=0, dtype=float)
        cross_power = np.sum(image_sums * slices[is_used].conj(), 0).real
        residual_power = image_power - 2 * cross_power + counts @ slice_power[is_used]
        # The likelihood is a ratio against the group's initial noise, so excluded shells cancel.
        noise = self._model.noise.additive_power[group, sampling.shell_indices].astype(float)
        initial = self._groups.power[group, sampling.shell_indices].astype(float)
        offsets = image_power * (1 / initial - 1 / noise) + len(images) * np.log(initial / noise)
        return _BatchResult(
            particle_indices,
            self._summarize_posterior(posterior, template_indices, centers),
            template_indices[is_used],
            image_sums,
            counts,
            sampling.average_shells(residual_power),
            float(np.sum(posterior.shift_probabilities * squared_shifts)),
            float(posterior.log_evidence.sum() + offsets @ self._is_included),
        )

    def _screen_templates(self, weighted_images: Array, group: int) -> Array:
        """Return a mask (B, templates) of each image's best templates and each class's best."""
        prefix = np.s_[..., : self._screening_length]
        scores_by_shift = (
            (weighted_images[prefix] * phases[prefix]).view(np.float32) @ self._screening_templates
            for phases in self._phases[self._screening_shifts]
        )
        scores = reduce(np.maximum, scores_by_shift) + self._offsets[group]
        is_selected = scores > _find_score_cutoffs(scores, self._max_screened)[:, None]
        shape = (len(scores), self._templates.shape[0], -1)
        best_in_class = scores.reshape(shape).argmax(axis=2)[..., None]
        np.put_along_axis(is_selected.reshape(shape), best_in_class, True, axis=2)
        return is_selected

    def _summarize_posterior(
        self, posterior: GridPosterior, template_indices: Array, centers: Array
    ) -> ParticleEstimates:
        grid = self._grid
        posteriors = np.minimum(posterior.class_probabilities, 1).astype(np.float32)
        count = len(posteriors)
        template, shift = posterior.best_indices[np.arange(count), posteriors.argmax(axis=1)].T
        _, view, angle = np.unravel_index(template_indices[template], self._templates.shape)
        poses = Poses(
            grid.views[view] @ grid.in_plane_rotations[angle], centers + grid.shifts[shift]
        )
        return ParticleEstimates(posteriors, poses, np.zeros(count, bool), np.zeros(count))


@kernel
def _find_score_cutoffs(scores: Array, max_count: int) -> Array:
    """Bisect for each row's cutoff, which about `max_count` or fewer of its scores exceed."""
    cutoffs = np.empty(len(scores), np.float32)
    for n, row in enumerate(scores):
        high = row[np.argmax(row)]
        low = cutoff = np.float32(high - _SCREENING_THRESHOLD)
        for _ in range(10):
            count = 0
            for v in range(len(row)):
                count += row[v] > cutoff
            if count <= max_count and (cutoff == low or count > 0.8 * max_count):
                break
            low, high = (cutoff, high) if count > max_count else (low, cutoff)
            cutoff = np.float32((low + high) / 2)
        cutoffs[n] = cutoff
    return cutoffs
