"""Initial models: from references, from a trained model, or from assignments of the particles."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ..backend.executor import Executor
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..data.partition import CV_FOLD_COUNT
from ..imaging.fourier import VolumeGrid
from ..imaging.noise_model import NoiseModel
from ..imaging.projection import Projector
from . import config as thresholds
from .config import EMConfig, RandomStreamId
from .e_step import run_e_step
from .m_step import update_noise
from .map_update.rebuild import rebuild_maps
from .sample_fit import evaluate_sample
from .search.strategies import CoarseToFineSearch, choose_search
from .state import Model, ParticleEstimates, Priors


def create_initial_model(
    particles: ParticleSource,
    config: EMConfig,
    maps: Array,
    alignment_max_shell: int,
    class_group: Array | None = None,
) -> Model:
    """Return a model of `maps` (K, z, y, x) with flat priors; by default, one group per class."""
    if class_group is None:
        class_group = np.arange(len(maps))
    group_sizes = np.bincount(class_group)
    priors = Priors(
        class_group,
        1 / (len(group_sizes) * group_sizes[class_group]),
        np.ones((len(group_sizes), len(config.pose_space.view_directions))),
        thresholds.INITIAL_SHIFT_SIGMA * (config.mask.diameter_box_fraction * particles.box_size),
    )
    fold_maps = np.stack([maps.astype(np.float32)] * CV_FOLD_COUNT)
    scale = np.ones(len(particles), np.float32)
    return Model(fold_maps, alignment_max_shell, config.total_power, scale, priors)


def initialize_from_random_subsets(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    particle_indices: Array,
    class_count: int,
) -> Model:
    """Return unbiased classes: equal random subsets of the particles, in random orientations."""
    rng = config.create_rng(0, RandomStreamId.SEEDS)
    estimates = ParticleEstimates.from_particles(particles, class_count)
    labels = np.arange(len(particle_indices)) % class_count
    estimates.posteriors[rng.permutation(particle_indices), labels] = 1
    rotations = config.pose_space.draw_rotations(particle_indices, rng)
    estimates.poses.rotations[particle_indices] = rotations
    return initialize_from_estimates(particles, config, executor, estimates, particle_indices)


def initialize_from_fixed_poses(
    particles: ParticleSource, config: EMConfig, executor: Executor, particle_indices: Array
) -> Model:
    """Return one class, reconstructed from the particles at `config.fixed_poses`."""
    estimates = ParticleEstimates.from_particles(particles, 1, config.fixed_poses)
    estimates.posteriors[:] = 1
    return initialize_from_estimates(particles, config, executor, estimates, particle_indices)


def initialize_from_pose_prior(
    particles: ParticleSource, config: EMConfig, executor: Executor, particle_indices: Array
) -> Model:
    """Return one class, reconstructed from the particles at the centres of `config.pose_prior`."""
    assert config.pose_prior
    config = replace(config, fixed_poses=config.pose_prior.poses)
    return initialize_from_fixed_poses(particles, config, executor, particle_indices)


def initialize_from_estimates(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    estimates: ParticleEstimates,
    particle_indices: Array,
) -> Model:
    """Return low-resolution classes, reconstructed at the labels and poses of `estimates`."""
    cycles = thresholds.INITIAL_RESOLUTION_FRACTION * config.pose_space.search_cycles
    max_shell = min(round(cycles / config.mask.diameter_box_fraction), config.max_allowed_shell)
    grid = VolumeGrid.from_max_shell(max_shell, config.pose_space.dimensions)
    blank_maps = np.zeros((estimates.posteriors.shape[1], *grid.shape))
    model = create_initial_model(particles, config, blank_maps, max_shell)
    maps, _ = rebuild_maps(particles, config, executor, model, estimates, particle_indices)
    return replace(model, maps=maps)


def initialize_from_references(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    references: Array,
    low_pass_shell: float,
) -> tuple[Model, bool]:
    """Low-pass filter `references` (R, z, y, x), and fit them to the images' intensity scale.

    Returns the model, and whether the references' contrast had to be inverted.
    """
    max_shell = min(int(low_pass_shell), config.max_allowed_shell)
    grid = VolumeGrid.from_max_shell(int(low_pass_shell) + 4, config.pose_space.dimensions)
    maps = grid.apply_low_pass(
        grid.resample_maps(references), low_pass_shell
    ) * config.mask.render_mask(grid)
    maps = np.array(
        [volume * _estimate_scale(particles, config, volume, max_shell) for volume in maps]
    )
    class_group = _group_similar_maps(maps) if grid.dimensions == 3 else None
    model = create_initial_model(particles, config, maps, max_shell, class_group)
    (log_likelihood, scale), (inverted_log_likelihood, inverted_scale) = (
        _fit_intensity_scale(particles, config, executor, model, sign) for sign in (1, -1)
    )
    is_inverted = _is_significant_gain(inverted_log_likelihood - log_likelihood)
    return replace(model, maps=model.maps * (inverted_scale if is_inverted else scale)), is_inverted


def adapt_trained_model(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    trained: Model,
    trained_max_shell: int,
) -> tuple[Model, bool]:
    """Fit the intensity scale and noise of a model that was trained on other particles.

    Those particles had data up to `trained_max_shell`. Returns the model, and whether its contrast
    had to be inverted.
    """
    ratio = _compute_noise_ratio(particles, config.total_power, trained, trained_max_shell)
    zeros = 0 * config.total_power.additive_power  # one row per optics group of the new particles
    noise = NoiseModel(
        zeros + ratio * trained.noise.additive_power.mean(axis=0),
        zeros + ratio * trained.noise.ctf_modulated_power.mean(axis=0),
    )
    maps = np.stack([trained.maps.mean(axis=0) * np.sqrt(ratio)] * CV_FOLD_COUNT)
    scale = np.ones(len(particles), np.float32)
    model = Model(maps, trained.alignment_max_shell, noise, scale, trained.priors)
    fit, inverted_fit = (
        evaluate_sample(particles, config, executor, replace(model, maps=sign * maps))
        for sign in (1, -1)
    )
    if is_inverted := _is_significant_gain(inverted_fit.log_likelihood - fit.log_likelihood):
        model = replace(model, maps=-maps)
    if len(particles) < thresholds.MIN_NOISE_FIT_PARTICLES:
        return model, is_inverted
    estimates = ParticleEstimates.from_particles(particles, model.class_count, config.fixed_poses)
    search = choose_search(config, CoarseToFineSearch(0))
    sample = particles.select_sample_indices(5 * thresholds.MIN_NOISE_FIT_PARTICLES)
    _, statistics = run_e_step(particles, config, executor, model, search, estimates, sample, 0)
    overlap, energy = statistics.scale_sums.sum(axis=0)
    scale = scale * np.float32(np.clip(overlap / energy, *thresholds.SCALE_STEP_RANGE))
    return replace(model, scale=scale, noise=update_noise(config, noise, statistics)), is_inverted


def _compute_noise_ratio(
    particles: ParticleSource, total_power: NoiseModel, trained: Model, trained_max_shell: int
) -> np.float32:
    """Return the ratio of new to trained power in the outer shells, where noise dominates."""
    max_shell = min(particles.max_shell, trained_max_shell)
    outer_shells = np.s_[min(trained.alignment_max_shell + 1, max_shell - 1) : max_shell + 1]
    sampling = particles.get_sampling()
    ctf = particles.evaluate_transfer(
        particles.select_sample_indices(thresholds.SCALE_FIT_SAMPLE_SIZE), sampling
    )
    squared_ctf = sampling.average_shells(ctf**2).mean(axis=0)
    new_power, trained_power = (
        np.mean(noise.additive_power + noise.ctf_modulated_power * squared_ctf, axis=0)
        for noise in (total_power, trained.noise)
    )
    return np.float32(np.mean(new_power[outer_shells] / trained_power[outer_shells]))


def _group_similar_maps(maps: Array) -> Array:
    """Return group indices (K,). Each map joins the group of the first map that it resembles."""
    correlations = np.atleast_2d(np.corrcoef(maps.reshape(len(maps), -1)))
    first_similar = (correlations > thresholds.SAME_GROUP_CORRELATION).argmax(axis=1)
    return np.unique(first_similar, return_inverse=True)[1]


def _estimate_scale(
    particles: ParticleSource, config: EMConfig, volume: Array, max_shell: int
) -> float:
    """Return the factor at which the projections of `volume` have a third of the images' power."""
    sampling = particles.get_sampling(max_shell)
    sample = particles.select_sample_indices(thresholds.SCALE_FIT_SAMPLE_SIZE)
    ctf = particles.evaluate_transfer(sample, sampling)
    variance = config.total_power.compute_variance(particles.optics_group[sample], ctf, sampling)
    views = config.pose_space.sample_views(0.3, config.create_rng(0, RandomStreamId.GRID))
    rotations = np.resize(views, (len(sample), 3, 3))
    slices = Projector.from_maps(volume[None]).extract_slices(0 * sample, rotations, sampling)
    relative_power = np.abs(slices.astype(complex) * ctf) ** 2 / variance
    return float(3 * relative_power[:, 1 : sampling.coefficient_count].mean()) ** -0.5


def _fit_intensity_scale(
    particles: ParticleSource, config: EMConfig, executor: Executor, model: Model, scale: float
) -> tuple[Array, float]:
    """Run three EM steps on `scale` alone; return a sample's log-likelihoods and the scale."""
    config = replace(config, fixed_poses=None)
    for random_key in range(3):
        scaled = replace(model, maps=model.maps * np.float32(scale))
        fit = evaluate_sample(particles, config, executor, scaled, random_key)
        scale *= float(np.clip(fit.scale, *thresholds.SCALE_STEP_RANGE))
    return fit.log_likelihood, scale


def _is_significant_gain(gains: Array) -> bool:
    """Return whether per-particle log-likelihood `gains` have a significantly positive mean."""
    min_gain = thresholds.CONTRAST_INVERSION_Z * gains.std() / np.sqrt(len(gains))
    return bool(len(gains) > 2 and gains.mean() > min_gain)
