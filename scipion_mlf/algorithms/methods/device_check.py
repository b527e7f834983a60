"""A comparison of a device with the CPU on simulated particles, which precedes every run on it."""

from __future__ import annotations

import time
from dataclasses import dataclass, replace
from typing import Iterator

import numpy as np

from ..backend.arrays import Backend
from ..backend.executor import Executor
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..data.partition import CV_FOLD_COUNT
from ..data.power_spectrum import estimate_total_power
from ..em.config import EMConfig
from ..em.e_step import SufficientStatistics, evaluate_particles, run_e_step
from ..em.initialization import create_initial_model
from ..em.map_update.consensus_difference import update_maps
from ..em.pose_space import PoseSpace, PoseSpace2D, PoseSpace3D
from ..em.search.strategies import CoarseToFineSearch, keep_assignments
from ..em.state import Model, ParticleEstimates
from ..imaging.ctf import Ctf
from ..imaging.masks import SoftMask
from ..imaging.poses import Poses
from ..imaging.simulation import GaussianPhantom, simulate_images
from .reconstruction import Reconstructor

_SAMPLE_SIZE = 64  # particles
_BOX_SIZE_ANGSTROM = 200
# Relative errors. Rounding gives about a hundredth of these, and a wrong index or sign over 0.1.
_SUM_TOLERANCE, _MAP_TOLERANCE = 1e-3, 1e-2


@dataclass(frozen=True)
class SimulatedProblem:
    """Particles in two states, with the true model and the true classes and poses."""

    particles: ParticleSource
    config: EMConfig
    model: Model
    truth: ParticleEstimates

    @classmethod
    def from_size(
        cls, pose_space: PoseSpace, box_size: int, particle_count: int
    ) -> SimulatedProblem:
        """Simulate a few images, and repeat them to give `particle_count`."""
        rng = np.random.default_rng(0)
        molecule = GaussianPhantom.create_random_molecule(rng)
        states = (
            molecule,
            molecule + GaussianPhantom.create_random_cluster(rng, molecule.centers[0], 0.05, 12),
        )
        sample = np.arange(_SAMPLE_SIZE)
        labels = sample // CV_FOLD_COUNT % 2
        origins = rng.normal(0, box_size / 32, (len(sample), 2)).astype(np.float32)
        poses = Poses(pose_space.draw_rotations(sample, rng), origins)
        unbound, bound = (state.compute_projection_spectra(poses, box_size) for state in states)
        spectra = np.where(labels[:, None], bound, unbound)
        defocus = rng.uniform(10_000, 30_000, len(sample))
        ctf = Ctf.from_optics(defocus, defocus + 500, 30, 300, 2.7, 0.1)
        pixel_size = _BOX_SIZE_ANGSTROM / box_size
        images = simulate_images(rng, spectra, ctf, box_size, pixel_size, snr=300 / box_size**2)
        rows = np.arange(particle_count) % len(sample)
        zeros, ones = np.zeros(particle_count, int), np.ones(particle_count, np.float32)
        particles = ParticleSource(
            box_size,
            pixel_size,
            lambda indices: images[rows[indices]].astype(np.float32),
            ctf[rows],
            optics_group=zeros,
            micrograph_index=zeros,
            cv_fold_index=rows % CV_FOLD_COUNT,
            origins=np.zeros((particle_count, 2), np.float32),
            normalization_factor=ones,
        )
        max_shell = 3 * box_size // 8
        config = EMConfig(
            estimate_total_power(particles), pose_space, SoftMask(0.8), 2, zeros, max_shell, 0
        )
        maps = np.array([state.render_volume(box_size) for state in states])
        if pose_space.dimensions == 2:
            maps = maps.sum(axis=1, keepdims=True)
        groups = np.array([0, int(not pose_space.shares_consensus_map)])
        model = create_initial_model(particles, config, maps, max_shell, groups)
        truth = ParticleEstimates.from_particles(particles, 2, poses[rows])
        truth.posteriors[np.arange(particle_count), labels[rows]] = 1
        return cls(particles, config, model.replace_priors(outlier_fraction=0.02), truth)


def compare_with_cpu(backend: Backend, dimensions: int) -> Iterator[tuple[str, float, float]]:
    """Yield the name, relative error and tolerance of each result that `backend` computes.

    Each step starts from the CPU's result of the previous one, so errors do not accumulate.
    """
    symmetry = PoseSpace2D.symmetry
    pose_space = PoseSpace2D() if dimensions == 2 else PoseSpace3D(symmetry)
    problem = SimulatedProblem.from_size(pose_space, 32, _SAMPLE_SIZE)
    particles, config, model = problem.particles, problem.config, problem.model
    executors = Executor(), Executor()
    executors[1].attach_device(backend)
    indices = np.arange(len(particles))

    # Rounding can change which poses a particle draws, so the worst few are not compared.
    unassigned = ParticleEstimates.from_particles(particles, 2)
    (expected, expected_scores), (actual, scores) = (
        evaluate_particles(
            particles, config, executor, model, CoarseToFineSearch(1), unassigned, indices, 1
        )
        for executor in executors
    )
    for name, reference, values in (
        ("log-likelihoods", expected_scores, scores),
        ("outlier scores", expected.inlier_log_ratio, actual.inlier_log_ratio),
    ):
        error = np.quantile(np.abs(values - reference), 0.9) / np.abs(reference).mean()
        yield name, float(error), _SUM_TOLERANCE

    def accumulate_statistics(executor: Executor) -> SufficientStatistics:
        inputs = particles, config, executor, model.replace_priors(outlier_fraction=0.0)
        statistics = run_e_step(*inputs, keep_assignments, problem.truth, indices, 1)[1]
        return replace(statistics, accumulators=statistics.accumulators.to_host())

    cpu, device = map(accumulate_statistics, executors)
    for name, reference, values in (
        ("back-projected images", cpu.accumulators.numerator, device.accumulators.numerator),
        ("back-projected weights", cpu.accumulators.weights, device.accumulators.weights),
        ("noise spectra", cpu.noise_moments[3:], device.noise_moments[3:]),
        ("intensity scales", cpu.scale_sums, device.scale_sums),
    ):
        yield name, _compute_relative_error(reference, values), _SUM_TOLERANCE
    maps = [update_maps(config, executor, model.priors, cpu)[0] for executor in executors]
    yield "class maps", _compute_relative_error(*maps), _MAP_TOLERANCE
    differences = (values[:, 1] - values[:, 0] for values in maps)
    yield "class differences", _compute_relative_error(*differences), _MAP_TOLERANCE
    outputs = (
        Reconstructor(
            particles, model.noise, model.scale, symmetry, config.mask, dimensions, executor
        )(indices, problem.truth.poses).full_map
        for executor in executors
    )
    yield "output maps", _compute_relative_error(*outputs), _MAP_TOLERANCE


def measure_throughput(executor: Executor, box_size: int, particle_count: int) -> float:
    """Return the particles per second of a 3D E-step with a global search, after a warm-up."""
    problem = SimulatedProblem.from_size(
        PoseSpace3D(PoseSpace2D.symmetry), box_size, particle_count
    )
    inputs = problem.particles, problem.config, executor, problem.model
    for _ in range(2):
        start_time = time.perf_counter()
        statistics = run_e_step(
            *inputs, CoarseToFineSearch(1), problem.truth, np.arange(particle_count), 1
        )[1]
        statistics.accumulators[0, 0].to_host()  # waits for the device
    return particle_count / (time.perf_counter() - start_time)


def _compute_relative_error(expected: Array, actual: Array) -> float:
    return float(np.linalg.norm((actual - expected).ravel()) / np.linalg.norm(expected.ravel()))
