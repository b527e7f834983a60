"""Random conical tilt (Radermacher et al. 1987): poses of tilted images from their tilt pairs."""

from __future__ import annotations

import numpy as np

from ..backend.executor import Executor
from ..backend.kernels import Array
from ..backend.random_streams import ParticleRandomStreams
from ..data.particles import ParticleSource
from ..em.batch import Batch
from ..em.config import EMConfig
from ..em.cross_validation import CrossValidatedEM
from ..em.driver import Method, ProgressListener, run_em
from ..em.e_step import SufficientStatistics, run_e_step
from ..em.initialization import initialize_from_estimates
from ..em.search.candidates import PoseCandidates, create_candidates
from ..em.search.strategies import BatchSearch
from ..em.selection.class_tree import ClassTree
from ..em.state import EMState, Model, ParticleEstimates
from ..imaging.fourier import VolumeGrid
from ..imaging.masks import compute_pixel_radii
from ..imaging.poses import Poses, convert_eulers_to_rotations
from ..imaging.projection import Projector

_ITERATION_COUNT = 5
_SHIFT_OVERSAMPLING = 3  # shifts per pixel of the band-limited images


def compute_tilted_rotations(untilted_rotations: Array, tilts: Array, axis_angles: Array) -> Array:
    """Return the rotations (N, 3, 3) of the tilted images.

    Parameters
    ----------
    untilted_rotations
        (N, 3, 3) in-plane alignments of the untilted images.
    tilts
        (N,) in degrees.
    axis_angles
        (N, 2) degrees from y towards x to the tilt axis, in the untilted and the tilted image.
    """
    eulers = np.column_stack([-axis_angles[:, 0], tilts, axis_angles[:, 1]])
    return untilted_rotations @ convert_eulers_to_rotations(eulers)


def center_tilted_images(
    particles: ParticleSource, config: EMConfig, executor: Executor, labels: Array, rotations: Array
) -> Poses:
    """Return poses with `rotations`, and the origins that best fit each class's held-out map."""
    indices = np.arange(len(particles))
    estimates = ParticleEstimates.from_particles(particles, config.class_count)
    estimates.posteriors[indices, labels] = 1
    estimates.poses.rotations[:] = rotations
    model = initialize_from_estimates(particles, config, executor, estimates, indices)
    tree = ClassTree.from_class_count(config.class_count)
    state = EMState(model, estimates, len(particles), 1, tree)
    method = _ShiftOnlyEM(particles, config, executor)
    return run_em(method, lambda: state, _ITERATION_COUNT).estimates.poses


class _ShiftOnlyEM(Method):
    """EM in which each particle keeps its class and its rotation."""

    run_m_step = CrossValidatedEM.run_m_step

    def run_e_step(
        self, state: EMState, particle_indices: Array, iteration: int, progress: ProgressListener
    ) -> tuple[ParticleEstimates, SufficientStatistics]:
        inputs = self.particles, self.config, self.executor
        return run_e_step(
            *inputs, state.model, _search_shifts, state.estimates, particle_indices, iteration
        )


def _search_shifts(
    particles: ParticleSource,
    config: EMConfig,
    model: Model,
    projector: Projector,
    streams: ParticleRandomStreams,
) -> BatchSearch:
    """Find each particle's MAP shift from an oversampled cross-correlation."""
    max_shell = model.alignment_max_shell
    size = _SHIFT_OVERSAMPLING * VolumeGrid.from_max_shell(max_shell, 2).size
    oversampled = particles.get_sampling(max_shell).with_size(size, max_shell)
    step = particles.box_size / size
    log_prior = -((compute_pixel_radii(size) * step / model.priors.shift_sigma) ** 2) / 2

    def search_batch(batch: Batch, previous: ParticleEstimates) -> PoseCandidates:
        expected_origins = particles.origins[batch.particle_indices]
        rotations = previous.poses.rotations
        slices = projector.extract_slices(previous.labels, rotations, batch.alignment_sampling)
        slices = slices * batch.alignment_sampling.compute_shift_phases(expected_origins)
        scores = size**2 * oversampled.compute_inverse_fft(
            batch.whitened * batch.transfer * slices.conj()
        )
        y, x = np.divmod((scores + log_prior).reshape(len(batch), -1).argmax(axis=1), size)
        origins = expected_origins - step * (np.column_stack([x, y]) - size // 2)
        return create_candidates(previous.labels, Poses(rotations, origins))[:, None]

    return search_batch
