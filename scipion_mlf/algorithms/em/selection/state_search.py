"""The search for 3D states: a subspace of each class group, then a mixture of classes in it."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import linear_sum_assignment

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...imaging.fourier import VolumeGrid
from .. import config as thresholds
from ..config import EMConfig, RandomStreamId
from ..map_update.shared_basis import combine_basis
from ..state import EMState
from .class_count import absorb_gaussian_variation, add_classes, coarsen_continua, eliminate_classes
from .class_tree import ClassTree
from .latent_mixture import LatentData, LatentMixture
from .residual_variance import reduce_resolution
from .split_merge import distribute_new_classes, remove_duplicate_class, sample_inliers
from .subspace import GroupSubspace

log = logging.getLogger(__name__)


class _GroupClasses(NamedTuple):
    maps: Array  # (folds, K, z, y, x)
    posteriors: Array  # (N, K) for all N particles; a row sums to the group's probability
    fractions: Array  # (K,), which sum to 1


def revise_states(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    iteration: int,
) -> EMState:
    """Search for states, and disable further searches of this subset if the count has settled.

    New states improve the poses and leave the seeds to fainter ones. Without a reference, fewer
    states show that classes held misaligned particles, and others may still. A search of a subset
    is not repeated, because that of the next subset follows.
    """
    inputs = particles, config, executor
    tests_duplicates = config.selects_class_count and config.pose_space.is_frame_unconstrained
    if tests_duplicates:
        reduced = remove_duplicate_class(*inputs, state, particle_indices, iteration)
        if reduced is not state:
            return reduced
    revised = search_states(*inputs, state, particle_indices, iteration)
    can_grow = state.model.class_count < revised.model.class_count < config.class_count
    has_shrunk = 1 < revised.model.class_count < state.model.class_count
    can_shrink = (
        has_shrunk and tests_duplicates and iteration < thresholds.MAX_SPLIT_RETRY_ITERATION
    )
    is_repeated = (can_grow or can_shrink) and len(particle_indices) == len(particles)
    return replace(revised, tree=replace(revised.tree, splitting_enabled=is_repeated))


def search_states(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    iteration: int,
) -> EMState:
    """Return the state with the classes that `particle_indices` support at their current poses.

    If the class count is fixed, the result has that count. Returns `state` itself if the search
    confirms its classes.
    """
    model = state.model
    priors = model.priors
    inliers = sample_inliers(config, state, particle_indices, len(particle_indices))
    groups = priors.class_group[state.estimates.labels[inliers]]
    sizes = np.bincount(groups, minlength=len(priors.group_indicator))
    spare_count = config.class_count - model.class_count
    new_counts = distribute_new_classes(sizes, spare_count)
    coarse_state = reduce_resolution(config, state)
    results = []
    for group, labels in enumerate(map(np.flatnonzero, priors.group_indicator)):
        classes = _GroupClasses(
            model.maps[:, labels],
            state.estimates.posteriors[:, labels],
            priors.within_group_fractions[group, labels],
        )
        max_count = len(labels) + new_counts[group]
        min_size = 2 * config.pose_space.min_class_size if config.selects_class_count else 1
        if max_count > 1 and sizes[group] >= min_size:
            subspace = GroupSubspace(particles, config, executor, coarse_state, labels)
            rng = config.create_rng(iteration, RandomStreamId.SEEDS)
            search = _GroupSearch(subspace, inliers[groups == group], max_count, rng)
            classes = search.find_classes(classes)
        results.append(classes)

    class_counts = [len(classes.fractions) for classes in results]
    posteriors = np.hstack([classes.posteriors for classes in results])
    overlaps = posteriors[inliers].T @ state.estimates.posteriors[inliers]
    is_matched = sorted(overlaps.argmax(axis=1)) == list(range(model.class_count))
    if is_matched and class_counts == priors.group_indicator.sum(axis=1).tolist():
        return state
    # Existing classes keep their order, which is that of the references, and new ones follow.
    ranks = model.class_count + np.arange(len(overlaps))
    matched, previous_labels = linear_sum_assignment(overlaps, maximize=True)
    ranks[matched] = previous_labels
    order = executor.broadcast_from_root(np.argsort(ranks))
    maps = np.concatenate([classes.maps for classes in results], axis=1)
    fractions = np.concatenate([classes.fractions for classes in results]) / len(results)
    model = replace(model, maps=maps.take(order, axis=1)).replace_priors(
        class_group=np.arange(len(results)).repeat(class_counts)[order],
        class_fractions=fractions[order],
    )
    paths = ClassTree.from_group_sizes(class_counts).paths
    tree = ClassTree([paths[label] for label in order], last_split_iteration=iteration)
    estimates = replace(state.estimates, posteriors=posteriors.take(order, axis=1))
    return replace(state, model=model, estimates=estimates, tree=tree)


class _GroupSearch:
    """Finds up to `max_count` classes among the sorted `members`, or exactly that many if fixed.

    The folds alone would overstate a component's evidence, because a fold's noise returns to it
    through the scores of the other folds. The validation particles never contribute to the basis.
    """

    def __init__(
        self, subspace: GroupSubspace, members: Array, max_count: int, rng: np.random.Generator
    ) -> None:
        particles, config = subspace.particles, subspace.config
        self._subspace = subspace
        self._members = members
        self._max_count = max_count
        self._rng = rng
        self._is_count_fixed = not config.selects_class_count
        self._folds = particles.cv_fold_index[members]
        variates = config.create_rng(0, RandomStreamId.CONTROL).random(len(particles))
        variates = variates[members // particles.symmetry_copy_count]
        self._is_training = variates >= min(thresholds.VALIDATION_FRACTION, variates.max())

    def find_classes(self, previous: _GroupClasses) -> _GroupClasses:
        """Search from the `previous` classes of the group."""
        subspace = self._subspace
        group_probability = previous.posteriors.sum(axis=1, keepdims=True)
        posteriors = (previous.posteriors[self._members] / group_probability[self._members]).T
        basis, data, posteriors = self._learn_basis(posteriors)
        differences, posteriors, fractions = subspace.executor.run_replicated(
            self._select_classes, basis, data, posteriors
        )
        all_posteriors = np.tile(fractions.astype(np.float32), (len(group_probability), 1))
        all_posteriors[self._members] = posteriors.T
        mean_maps = subspace.mean_maps[:, None]
        maps = mean_maps + VolumeGrid.from_maps(mean_maps).resample_maps(differences)
        return _GroupClasses(maps, all_posteriors * group_probability, fractions)

    def _learn_basis(self, posteriors: Array) -> tuple[Array, LatentData, Array]:
        """Alternate between basis and mixture; return the basis, its data and posteriors."""
        subspace = self._subspace
        training = self._members[self._is_training]
        seed_count = thresholds.SEED_COMPONENT_COUNT
        if self._is_count_fixed:
            seed_count = min(self._max_count - len(posteriors) + 2, 2 * seed_count)
        seeds = subspace.create_seed_basis(training, seed_count)
        basis = np.concatenate([subspace.create_class_basis(), seeds], axis=1)
        gains: list[float] = []
        while True:
            data = subspace.project_particles(basis, self._members)
            whitening, data, mixture, gain = subspace.executor.run_replicated(
                self._fit_mixture, data, posteriors
            )
            data = replace(data, executor=subspace.executor)
            basis = combine_basis(basis, whitening)
            posteriors = mixture.evaluate_particles(data)[0]
            gains.append(gain)
            log.debug(f"{data.rank} components, {len(mixture)} classes: {gain:.1f} nats held out.")
            if len(gains) == thresholds.SUBSPACE_ITERATIONS[0]:
                selection = subspace.executor.run_replicated(
                    self._select_components, data, posteriors, thresholds.TRIAL_COMPONENT_GAIN
                )
                basis, data = combine_basis(basis, selection), data.change_basis(selection)
                mixture = replace(mixture, centers=mixture.centers @ selection)
            if not data.rank or self._has_converged(gains):
                return basis, data, posteriors
            basis = subspace.update_basis(basis, training, data[self._is_training], mixture)

    def _has_converged(self, gains: list[float]) -> bool:
        """Return whether the validation log-likelihoods `gains` have stopped rising."""
        min_count, max_count = thresholds.SUBSPACE_ITERATIONS
        if len(gains) < min_count:
            return False
        tolerance = thresholds.SUBSPACE_GAIN_TOLERANCE * (5 if self._is_count_fixed else 1)
        min_improvement = max(tolerance * gains[-1], 1)
        return len(gains) == max_count or gains[-1] < max(gains[:-1]) + min_improvement

    def _fit_mixture(
        self, data: LatentData, posteriors: Array
    ) -> tuple[Array, LatentData, LatentMixture, float]:
        """Refit the classes of `posteriors` (K, N) in a new basis, and add any plausible class.

        Returns the whitening of the basis, the whitened data, the mixture, and its log-likelihood
        ratio to a single class on the validation particles.
        """
        whitening = data.compute_whitening()
        data = self._center_folds(data.change_basis(whitening), np.zeros((len(data), data.rank)))
        is_training = self._is_training
        mixture = LatentMixture.from_posteriors(data[is_training], posteriors[:, is_training])
        mixture = mixture.fit_parameters(data[is_training])
        data = self._center_folds(data, mixture.evaluate_particles(data)[0].T @ mixture.centers)
        training = data[is_training]
        min_gain = data.rank + thresholds.TRIAL_CLASS_GAIN
        mixture = eliminate_classes(training, mixture.fit_parameters(training), 1, min_gain)
        mixture = add_classes(training, mixture, self._max_count + 2, min_gain, self._rng)
        gain = self._validate_mixture(data, mixture)
        return whitening, replace(data, executor=None), mixture, gain  # for other ranks

    def _center_folds(self, data: LatentData, coordinates: Array) -> LatentData:
        """Remove each fold's mean deviation from `coordinates` (N, R): its mean map's error."""
        deviations = replace(data, overlaps=data.subtract_coordinates(coordinates))
        offsets = deviations.solve_centers(np.arange(self._folds.max() + 1)[:, None] == self._folds)
        return replace(data, overlaps=data.subtract_coordinates(offsets[self._folds]))

    def _validate_mixture(self, data: LatentData, mixture: LatentMixture) -> float:
        return float(mixture.evaluate_particles(data)[1][~self._is_training].sum(dtype=float))

    def _select_classes(
        self, basis: Array, data: LatentData, posteriors: Array
    ) -> tuple[Array, Array, Array]:
        """Return the classes' differences from the mean map, posteriors (K, N) and fractions."""
        model_error = thresholds.MODEL_ERROR_GAIN * np.sum(~self._is_training)
        leakage = thresholds.CONSENSUS_LEAKAGE / len(data)
        min_gain = thresholds.MIN_COMPONENT_GAIN + model_error + leakage
        selection = self._select_components(data, posteriors, min_gain)
        if not selection.size:
            blank = np.zeros((len(basis), 1, *basis.shape[2:]), np.float32)
            return blank, np.ones((1, len(data)), np.float32), np.ones(1)
        data = data.change_basis(selection)
        mixture = self._select_mixture(data, LatentMixture.from_posteriors(data, posteriors))
        log.info(f"State search: {len(mixture)} classes in {data.rank} components.")
        centers: Array = mixture.centers - mixture.fractions @ mixture.centers
        differences = combine_basis(basis, selection @ centers.T)
        return differences, mixture.evaluate_particles(data)[0], mixture.fractions

    def _select_mixture(self, data: LatentData, mixture: LatentMixture) -> LatentMixture:
        """Return the classes that the data support, or the given number of them, largest first."""
        min_gain = data.rank + thresholds.MIN_CLASS_GAIN
        mixture = eliminate_classes(data, mixture.fit_parameters(data), 1, min_gain)
        mixture = add_classes(data, mixture, self._max_count + 2, min_gain, self._rng, 3)

        # Junk that passes for an inlier is scattered widely, and forms tiny classes of its own.
        min_size = self._subspace.config.pose_space.min_class_size * thresholds.TINY_CLASS_FACTOR
        if self._is_count_fixed:
            min_size = min(min_size, len(data) / (10 * self._max_count))
        posteriors = mixture.evaluate_particles(data)[0]
        sizes = posteriors.sum(axis=1)
        is_large = sizes >= min(min_size, sizes.max())
        is_used = is_large[posteriors.argmax(axis=0)]
        training = data[is_used & self._is_training]
        validation = data[is_used & ~self._is_training]
        data = data[is_used]
        mixture = LatentMixture.from_posteriors(data, posteriors[is_large][:, is_used])
        if self._is_count_fixed:
            mixture = mixture.fit_parameters(data)
            mixture = add_classes(data, mixture, self._max_count, -np.inf, self._rng)
        else:
            max_loss = thresholds.MIN_VALIDATED_CLASS_GAIN
            mixture = eliminate_classes(
                training, mixture.fit_parameters(training), 1, max_loss, validation
            )
            mixture = eliminate_classes(data, mixture.fit_parameters(data), 1, min_gain)
            mixture = coarsen_continua(data, absorb_gaussian_variation(data, mixture))
        return eliminate_classes(data, mixture, self._max_count, np.inf).sort_by_size()

    def _select_components(self, data: LatentData, posteriors: Array, min_gain: float) -> Array:
        """Return the columns (R, R') of the identity whose components pass validation.

        Each is removed in turn, weakest first, and is restored if the validation particles lose
        `min_gain` nats.
        """
        is_training = self._is_training

        def validate_components(is_kept: Array) -> float:
            if not is_kept.any():
                return 0
            reduced = data.change_basis(np.eye(data.rank)[:, is_kept])
            training = reduced[is_training]
            mixture = LatentMixture.from_posteriors(training, posteriors[:, is_training])
            return self._validate_mixture(reduced, mixture.fit_parameters(training))

        is_kept = np.ones(data.rank, bool)
        gain = validate_components(is_kept)
        for index in reversed(range(data.rank)):
            remaining = is_kept & (np.arange(data.rank) != index)
            remaining_gain = validate_components(remaining)
            log.debug(f"Component {index + 1}: {gain - remaining_gain:.1f} nats held out.")
            if gain - remaining_gain < min_gain and (remaining.any() or not self._is_count_fixed):
                is_kept, gain = remaining, remaining_gain
        return np.eye(data.rank)[:, is_kept]
