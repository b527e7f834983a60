"""Ab initio reconstruction: online EM on small random batches, from several random starts.

Each map is its own class group. Maps are added for as long as each finds a distinct particle.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..backend.executor import Executor
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..em.config import INITIAL_OUTLIER_FRACTION, JUNK_QUALITY, EMConfig, RandomStreamId
from ..em.driver import Checkpoint, Method, MStepResult, ProgressListener, run_em, select_subset
from ..em.e_step import SufficientStatistics, evaluate_particles, run_e_step
from ..em.initialization import create_initial_model, initialize_from_random_subsets
from ..em.m_step import recenter_maps, update_noise, update_priors
from ..em.map_update.consensus_difference import update_maps
from ..em.pose_space import PoseSpace3D
from ..em.search.strategies import CoarseToFineSearch
from ..em.selection.class_tree import ClassTree
from ..em.state import EMState, Model, ParticleEstimates
from ..imaging.backprojection import FourierAccumulator
from ..imaging.contrast import detect_contrast_sign
from ..imaging.fourier import VolumeGrid
from ..imaging.simulation import GaussianPhantom
from ..imaging.superposition import find_symmetry_frame, transform_map

log = logging.getLogger(__name__)

_POOL_SIZE = 2400  # particles, from which the mini-batches are drawn
_MINI_BATCH_SIZE = 200  # particles, for one map; each further map adds half as many
_VALIDATION_SIZE = 400  # particles of the pool, on which trials are compared
_ITERATION_COUNT = 24
_CYCLES_RANGE = 5, 9  # per diameter; the resolution of the first and the last iteration
_RUNNING_SUM_DECAY = 0.5  # factor per iteration
_DRAW_COUNT = 12
_MIN_START_COUNT, _MAX_START_COUNT = 3, 5
_SAME_OPTIMUM_TOLERANCE = 0.05  # relative difference in log-likelihood between two starts
_MIN_NEW_MAP_GAIN = 0.2  # of its members' log-likelihood; another conformation gains far less
_MIN_CLASS_FRACTION = 0.05
_FIRST_RANDOM_KEY = 10**6  # above every iteration number of the classification
_MIN_SYMMETRY_CORRELATION = 0.7


def reconstruct_ab_initio(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    checkpoint: Checkpoint[list[EMState]],
) -> Model:
    """Return a model with the symmetry of `config`, and at most its class count.

    `checkpoint` receives the state of every trial after each iteration. A resumed run repeats only
    the validation of the completed trials, and gives the same result.
    """
    asymmetric = PoseSpace3D(config.pose_space.symmetry[:1], is_frame_unconstrained=True)
    runner = _TrialRunner(particles, replace(config, pose_space=asymmetric), executor, checkpoint)
    trials: list[_Trial] = []
    while len(trials) < _MIN_START_COUNT or (
        len(trials) < _MAX_START_COUNT and not _is_optimum_reproduced(trials)
    ):
        trials.append(runner.run_trial(runner.create_random_map()[None]))
        log.info(f"Ab initio start {len(trials)}: log-likelihood {trials[-1].score:.2f}.")
    best = max(trials, key=lambda trial: trial.score)
    while best.model.class_count < config.class_count and (extended := runner.add_map(best)):
        best = extended
        log.info(f"The images show at least {best.model.class_count} distinct particles.")
    volumes = best.model.maps.mean(axis=0)
    maps = np.stack(
        [executor.run_replicated(_impose_symmetry, config, volume) for volume in volumes]
    )
    model = create_initial_model(particles, config, maps, best.model.alignment_max_shell)
    model = model.replace_priors(shift_sigma=best.model.priors.shift_sigma)
    return replace(model, noise=best.model.noise)


@dataclass(frozen=True)
class _OnlineEM(Method):
    """EM on random mini-batches, with decaying sums, a positivity constraint and fixed scales."""

    pool_indices: Array
    contrast: float  # +1 if the particles are brighter than the solvent, else -1
    random_key_offset: int

    def select_particles(self, state: EMState, iteration: int) -> Array:
        rng = self.config.create_rng(self.random_key_offset + iteration, RandomStreamId.SUBSET)
        return np.sort(rng.permutation(self.pool_indices)[: state.subset_size])

    def prepare_iteration(self, state: EMState, particle_indices: Array, iteration: int) -> EMState:
        cycles = np.linspace(*_CYCLES_RANGE, _ITERATION_COUNT)[iteration - 1]
        max_shell = min(
            round(cycles / self.config.mask.diameter_box_fraction), self.config.max_allowed_shell
        )
        model = replace(state.model, alignment_max_shell=max_shell)
        if iteration == _ITERATION_COUNT // 3 + 1:  # earlier, good particles would be outliers
            model = model.replace_priors(outlier_fraction=INITIAL_OUTLIER_FRACTION)
        return replace(state, model=model, estimates=state.estimates.reset_convergence())

    def run_e_step(
        self, state: EMState, particle_indices: Array, iteration: int, progress: ProgressListener
    ) -> tuple[ParticleEstimates, SufficientStatistics]:
        inputs = self.particles, self.config, self.executor
        key = self.random_key_offset + iteration
        search = CoarseToFineSearch.from_iteration(key, _DRAW_COUNT)
        return run_e_step(*inputs, state.model, search, state.estimates, particle_indices, key)

    def run_m_step(
        self,
        state: EMState,
        statistics: SufficientStatistics,
        particle_indices: Array,
        iteration: int,
    ) -> MStepResult:
        config = self.config
        model = state.model
        sums = statistics.accumulators.to_host()
        # The earlier sums are discarded whenever the resolution outgrows their grid.
        if (earlier := state.running_sums) and earlier.numerator.shape == sums.numerator.shape:
            sums += FourierAccumulator(
                _RUNNING_SUM_DECAY * earlier.numerator, _RUNNING_SUM_DECAY * earlier.weights
            )
        evaluated = state.estimates[particle_indices]
        priors = update_priors(self.particles, config, model.priors, evaluated, statistics)
        # A direction prior that is fitted to a poor map would keep the map poor.
        priors = replace(priors, direction_density=model.priors.direction_density)
        maps, _ = update_maps(config, self.executor, priors, replace(statistics, accumulators=sums))
        maps = maps * (self.contrast * maps > 0)
        maps, offsets = recenter_maps(config.pose_space, priors, maps, self.particles.box_size)
        origins = state.estimates.poses.compute_recentered_origins(offsets[state.estimates.labels])
        noise = update_noise(config, model.noise, statistics)
        model = replace(model, maps=maps, priors=priors, noise=noise)
        return MStepResult(model, origins.astype(state.estimates.poses.origins.dtype), sums)

    def update_schedule(self, previous_model: Model, state: EMState) -> EMState:
        """Stop after the last iteration, or in the second half once a class is nearly empty."""
        fractions = state.estimates.posteriors[state.estimates.is_assigned].mean(axis=0)
        has_collapsed = fractions.min() < _MIN_CLASS_FRACTION / 2
        if len(state.history) > (_ITERATION_COUNT // 2 if has_collapsed else _ITERATION_COUNT - 1):
            return replace(state, converged=True, running_sums=None)
        return state


class _Trial(NamedTuple):
    """The result of one run of online EM, on the V validation particles."""

    model: Model
    labels: Array  # (V,), -1 for an outlier
    log_likelihoods: Array  # (V,)

    @property
    def score(self) -> float:
        return self.log_likelihoods.mean()


class _TrialRunner:
    """Runs a deterministic sequence of trials, and serves as the `Checkpoint` of the current one.

    Stored states have rows only for the pool, so their size is independent of the particle count.
    """

    def __init__(
        self,
        particles: ParticleSource,
        config: EMConfig,
        executor: Executor,
        checkpoint: Checkpoint[list[EMState]],
    ) -> None:
        self._inputs = particles, config, executor
        self._particles = particles
        self._config = config
        self._checkpoint = checkpoint
        self._stored_states = checkpoint.load_state() or []
        if self._stored_states:
            log.info(
                f"Resuming ab initio trial {len(self._stored_states)} after iteration "
                f"{len(self._stored_states[-1].history)}."
            )
        self._trial_index = 0
        self._last_random_key = _FIRST_RANDOM_KEY - 1
        self._pool_indices = select_subset(config, len(particles), _POOL_SIZE)
        self._validation_indices = select_subset(config, len(particles), _VALIDATION_SIZE)
        average = initialize_from_random_subsets(*self._inputs, self._validation_indices, 1)
        self._spherical_average = average.maps.mean(axis=0)[0]

    def create_random_map(self) -> Array:
        """Return the mean of the spherical average and random blobs, which break its symmetry."""
        self._last_random_key += 1
        rng = self._config.create_rng(self._last_random_key, RandomStreamId.SEEDS)
        diameter = self._config.mask.diameter_box_fraction
        average = self._spherical_average
        cluster = GaussianPhantom.create_random_cluster(rng, np.zeros(3), 0.36 * diameter, 12)
        blobs = GaussianPhantom(cluster.centers, 0.08 * diameter).render_volume(len(average))
        return (average + blobs * (np.sum(blobs * average) / np.sum(blobs**2))) / 2

    def run_trial(self, maps: Array) -> _Trial:
        """Run online EM from `maps` (K, z, y, x), and validate the result."""
        contrast = detect_contrast_sign(self._spherical_average)
        method = _OnlineEM(*self._inputs, self._pool_indices, contrast, self._last_random_key)
        initial_state = EMState(
            create_initial_model(self._particles, self._config, maps, 0),
            ParticleEstimates.from_particles(self._particles, len(maps)),
            _MINI_BATCH_SIZE * (1 + len(maps)) // 2,
            1,
            ClassTree.from_class_count(len(maps)),
        )
        state = run_em(method, lambda: initial_state, checkpoint=self)
        self._trial_index += 1
        self._last_random_key += len(state.history)
        return self._validate_model(state.model, state.estimates)

    def add_map(self, trial: _Trial) -> _Trial | None:
        """Return a trial with one more map, if every map is then needed by its own particles."""
        maps = trial.model.maps.mean(axis=0)
        new_map = VolumeGrid.from_maps(maps).resample_maps(self.create_random_map()[None])
        extended = self.run_trial(np.concatenate([maps, new_map]))
        if _has_junk_map(extended):
            # The established maps outcompeted the new one, even if they blend several particles.
            new_maps = [self.create_random_map() for _ in range(len(maps) + 1)]
            extended = self.run_trial(np.stack(new_maps))
            if extended.score < trial.score:
                return None
        model = extended.model
        priors = replace(trial.model.priors, outlier_fraction=model.priors.outlier_fraction)
        unassigned = ParticleEstimates.from_particles(self._particles, len(maps))
        for label in reversed(range(model.class_count)):
            is_member = extended.labels == label
            if is_member.mean() < _MIN_CLASS_FRACTION:
                return None
            reduced = replace(model, maps=np.delete(model.maps, label, axis=1), priors=priors)
            with_map = extended.log_likelihoods[is_member]
            without_map = self._validate_model(reduced, unassigned).log_likelihoods[is_member]
            reference = max(np.median(with_map), np.median(extended.log_likelihoods))
            if np.median(with_map - without_map) < _MIN_NEW_MAP_GAIN * reference:
                return None
        return extended

    def load_state(self) -> EMState | None:
        if self._trial_index == len(self._stored_states):
            return None
        state = self._stored_states[self._trial_index]
        estimates = ParticleEstimates.from_particles(self._particles, state.model.class_count)
        return replace(
            state,
            model=replace(state.model, scale=np.ones(len(self._particles), np.float32)),
            estimates=estimates.apply_updates([(self._pool_indices, state.estimates)]),
        )

    def save_state(self, value: EMState) -> None:
        model = replace(value.model, scale=value.model.scale[self._pool_indices])
        state = replace(value, model=model, estimates=value.estimates[self._pool_indices])
        self._stored_states[self._trial_index :] = [state]
        self._checkpoint.save_state(self._stored_states)

    def _validate_model(self, model: Model, estimates: ParticleEstimates) -> _Trial:
        indices = self._validation_indices
        estimates, log_likelihoods = evaluate_particles(
            *self._inputs, model, CoarseToFineSearch(0), estimates.reset_convergence(), indices, 0
        )
        labels = np.where(estimates.inlier_probability > 0.5, estimates.labels, -1)
        return _Trial(model, labels[indices], log_likelihoods[indices])


def _has_junk_map(trial: _Trial) -> bool:
    """Return whether the last map has many members, and they fit it as poorly as junk would."""
    is_member = trial.labels == trial.model.class_count - 1
    if is_member.mean() < _MIN_CLASS_FRACTION / 2:
        return False
    return bool(
        np.median(trial.log_likelihoods[is_member])
        < JUNK_QUALITY * np.median(trial.log_likelihoods)
    )


def _is_optimum_reproduced(trials: list[_Trial]) -> bool:
    second_best, best = sorted(trial.score for trial in trials)[-2:]
    return bool(best - second_best < _SAME_OPTIMUM_TOLERANCE * abs(best))


def _impose_symmetry(config: EMConfig, volume: Array) -> Array:
    """Rotate `volume` onto the axes of the point group, and average it over the group."""
    operators = config.pose_space.symmetry
    if len(operators) == 1:
        return volume
    grid = VolumeGrid.from_maps(volume)
    oversampled = grid.with_size(2 * grid.size).resample_maps(volume)  # for linear interpolation
    rotation, center, correlation = find_symmetry_frame(
        oversampled, operators, config.mask.diameter_box_fraction
    )
    log.info(f"The map's correlation with its symmetry-related copies is {correlation:.2f}.")
    if correlation < _MIN_SYMMETRY_CORRELATION:
        log.warning(
            "An ab initio map, reconstructed in C1, has a correlation of only "
            f"{correlation:.2f} with its symmetry-related copies. --symmetry may be wrong; try C1."
        )
    copies = [transform_map(oversampled, rotation @ operator, center) for operator in operators]
    return grid.resample_maps(np.mean(copies, axis=0))
