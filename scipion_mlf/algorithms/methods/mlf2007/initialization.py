"""Unbiased initial states, in which each class starts from a random subset of the images."""

from __future__ import annotations

import numpy as np

from ...backend.kernels import Array
from ...em.config import RandomStreamId
from ...em.driver import NO_PROGRESS
from ...em.selection.class_tree import ClassTree
from ...em.state import EMState, Model, ParticleEstimates, Priors
from ...imaging.fourier import VolumeGrid, get_fourier_sampling, get_max_shell, uncenter_origin
from ...imaging.noise_model import NoiseModel
from .map_update import ViewReconstructor
from .methods import FixedGridEM
from .wiener import compute_signal_power

_INITIAL_SHIFT_SIGMA = 3.0  # pixels


def initialize_from_unaligned_subsets(method: FixedGridEM) -> EMState:
    """Start from 2D averages of random subsets of the unrotated images."""
    particles = method.particles
    max_shell = method.config.max_allowed_shell
    sampling = get_fourier_sampling(particles.box_size, max_shell)

    def sum_batch(indices: Array) -> Array:
        phases = sampling.compute_shift_phases(-particles.origins[indices])
        return np.sum(particles.load_phase_flipped_spectra(indices, sampling) * phases, axis=0)

    averages = [
        sum(map(sum_batch, particles.split_batches(subset))) / len(subset)
        for subset in _partition_randomly(method)
    ]
    images = get_fourier_sampling(
        VolumeGrid.from_max_shell(max_shell, 2).size, max_shell
    ).compute_inverse_fft(np.array(averages))
    return _create_state(method, uncenter_origin(images[:, None]))


def initialize_from_maps(method: FixedGridEM, references: Array) -> EMState:
    """Start from CTF-corrected `references` (R, z, y, x) on the images' intensity scale.

    With fewer references than classes, each class is one iteration of a subset against a reference.
    """
    observed_maps = _filter_maps(references, _average_groups(method, method.groups.ctf))
    if len(references) == method.config.class_count:
        return _create_state(method, observed_maps)
    states = [_create_state(method, volume[None]) for volume in observed_maps]
    grid = VolumeGrid.from_max_shell(
        method.config.max_allowed_shell, method.config.pose_space.dimensions
    )
    maps = []
    for label, subset in enumerate(_partition_randomly(method)):
        state = states[label % len(states)]
        _, statistics = method.run_e_step(state, subset, 1, NO_PROGRESS)
        maps.append(grid.resample_maps(method.reconstruct_maps(state.model, statistics)))
    mean_transfer = _average_groups(method, method.transfer)
    return _create_state(method, _filter_maps(np.concatenate(maps), mean_transfer))


def _create_state(method: FixedGridEM, observed_maps: Array) -> EMState:
    """Start from maps (K, z, y, x) that include the mean CTF, as plain image averages do."""
    particles = method.particles
    pose_space = method.config.pose_space
    max_shell = method.config.max_allowed_shell
    class_count = len(observed_maps)
    sampling = get_fourier_sampling(particles.box_size, max_shell)
    reconstructor = ViewReconstructor(method.config, method.executor, method.grid, sampling)
    observed_maps = reconstructor.volume_grid.resample_maps(observed_maps)
    power = sampling.average_shells(np.abs(method.grid.project_maps(observed_maps, sampling)) ** 2)
    class_sizes = np.full(class_count, len(particles) / class_count)
    signal_power = compute_signal_power(
        power.mean(axis=1), class_sizes, pose_space.dimensions, len(pose_space.symmetry)
    )
    correction = 1 / np.maximum(_average_groups(method, method.transfer), 0.1)
    maps = _filter_maps(observed_maps, correction) * reconstructor.mask
    priors = Priors(
        np.arange(class_count),
        np.full(class_count, 1 / class_count),
        np.ones((class_count, len(method.grid.views))),
        _INITIAL_SHIFT_SIGMA,
    )
    noise = NoiseModel(method.groups.power, np.zeros_like(method.groups.power))
    model = method.adapt_initial_model(
        Model(maps[None], max_shell, noise, np.ones(len(particles), np.float32), priors),
        np.pad(signal_power, (0, get_max_shell(particles.box_size) - max_shell)),
    )
    estimates = ParticleEstimates.from_particles(particles, class_count)
    return EMState(model, estimates, len(particles), 1, ClassTree.from_class_count(class_count))


def _partition_randomly(method: FixedGridEM) -> list[Array]:
    order = method.config.create_rng(0, RandomStreamId.SEEDS).permutation(len(method.particles))
    return [np.sort(subset) for subset in np.array_split(order, method.config.class_count)]


def _average_groups(method: FixedGridEM, values: Array) -> Array:
    return np.average(values, axis=0, weights=method.groups.sizes)


def _filter_maps(maps: Array, shell_gains: Array) -> Array:
    grid = VolumeGrid.from_maps(maps)
    gains = np.interp(np.arange(len(grid.shell_sizes)), np.arange(len(shell_gains)), shell_gains)
    return grid.compute_inverse_fft(grid.compute_fft(maps) * grid.expand_shells(gains))
