"""The pose search of helical segments: near their priors, and with a polarity per filament."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.special import log_expit, logsumexp

from ...backend.arrays import to_host
from ...backend.kernels import Array
from ...data.filaments import Filaments, project_helical_axes, rotate_coefficients
from ...em.batch import Batch
from ...em.search.candidates import PoseCandidates, concatenate_candidates
from ...em.search.hierarchical import HierarchicalPoseSearch
from ...em.state import ParticleEstimates
from ...imaging.poses import Poses, create_in_plane_rotations
from .pose_space import ANGULAR_PRIOR_SIGMA

_MAX_SEGMENT_LOG_ODDS = 4  # nats that one segment contributes to its filament's polarity
_MAX_FILAMENT_LOG_ODDS = 50  # nats that all other segments contribute to one segment's
_POLARITY_FLIP = np.array([[-1], [-1], [1]], np.float32)


def compute_polarities(
    filaments: Filaments, particle_indices: Array, rotations: Array, dimensions: int
) -> Array:
    """Return +1 for each of `rotations` (B, M, 3, 3) whose axis follows the psi prior, else -1."""
    axes = _compute_relative_axes(filaments, particle_indices, rotations, dimensions)
    return np.where(axes.real > 0, 1, -1)


class HelicalSegmentSearch(HierarchicalPoseSearch):
    """Searches both polarities of each segment. Segments of one filament share a batch."""

    global_search_count = 2

    def __call__(self, batch: Batch, previous: ParticleEstimates) -> PoseCandidates:
        indices = batch.particle_indices
        filaments = self._particles.filaments
        dimensions = self._pose_space.dimensions
        assert filaments
        # Every segment is searched again, so that its filament's polarity can still change.
        candidates = super().__call__(batch, previous.reset_convergence())
        axes = _compute_relative_axes(filaments, indices, candidates.rotation, dimensions)
        polarities = np.where(axes.real > 0, 1, -1)
        log_prior = _compute_angular_log_prior(np.angle(axes * polarities, deg=True))
        if dimensions == 3:
            cosines = np.clip(polarities * candidates.rotation[..., 2, 2], -1, 1)
            tilts = np.degrees(np.arccos(cosines))
            log_prior += _compute_angular_log_prior(tilts - filaments.tilt[indices, None])
        if self._pose_space.symmetry[:, 2, 2].min() > 0:  # a dihedral filament has no polarity
            log_weights = candidates.log_weight + log_prior
            log_odds = _compute_polarity_log_odds(
                filaments.filament_index[indices], log_weights, polarities
            )
            log_prior += log_expit(polarities * log_odds[:, None])
        candidates.log_weight[:] += log_prior
        candidates.log_mass[:] += log_prior
        if self._priors.constraint_parameters is not None:
            self._wrap_axial_shifts(candidates, indices, self._priors.constraint_parameters)
        return candidates

    def _search_globally(self, batch: Batch, previous: ParticleEstimates) -> PoseCandidates:
        """Rotate each segment to lie along x, so that one grid serves all of them."""
        particles = self._particles
        assert particles.filaments
        expected_origins = particles.origins[batch.particle_indices]
        max_shell = int(self._pose_space.search_cycles / self._diameter) + 2
        sampling = particles.get_sampling(min(max_shell, batch.alignment_sampling.max_shell))
        frames = particles.filaments.get_frame_rotations(batch.particle_indices)
        phase_flipped = to_host((batch.whitened * np.sign(batch.transfer))[:, : len(sampling)])
        horizontal = batch.sampling.backend.to_device(
            rotate_coefficients(phase_flipped, sampling, frames)
        )
        results = []
        for whitened, frame in (horizontal, frames), (horizontal.conj(), frames * _POLARITY_FLIP):
            frame_2d = frame[:, :2, :2]
            origins, centers = np.einsum(
                "nij,knj->kni", frame_2d, [previous.poses.origins, expected_origins]
            )
            candidates = self._draw_from_grids(
                replace(batch, whitened=whitened, transfer=np.abs(batch.transfer)),
                replace(previous, poses=Poses(previous.poses.rotations, origins)),
                centers,
            )
            candidates.rotation[:] = candidates.rotation @ frame[:, None]
            candidates.origin[:] = candidates.origin @ frame_2d
            results.append(self._run_stages(candidates, batch))
        return concatenate_candidates(results, axis=1)

    def _wrap_axial_shifts(
        self, candidates: PoseCandidates, particle_indices: Array, parameters: Array
    ) -> None:
        """Replace each pose, in place, by its symmetry equivalent within half a rise."""
        twist, rise = np.moveaxis(parameters[candidates.volume_index], -1, 0)
        step = candidates.rotation[..., 2, :2] * (self._particles.box_size * rise[..., None])
        offset = candidates.origin - self._particles.origins[particle_indices, None]
        step_counts = np.rint(np.sum(offset * step, axis=2) / (np.sum(step**2, axis=2) + 1e-20))
        candidates.origin[:] -= step_counts[..., None] * step
        candidates.rotation[:] = (
            create_in_plane_rotations(-step_counts * twist) @ candidates.rotation
        )


def _compute_relative_axes(
    filaments: Filaments, particle_indices: Array, rotations: Array, dimensions: int
) -> Array:
    """Return each projected helical axis as a complex number, whose phase is 0 at the psi prior."""
    x, y = np.moveaxis(project_helical_axes(rotations, dimensions), -1, 0)
    return -(x + 1j * y) * np.exp(1j * np.radians(filaments.psi[particle_indices, None]))


def _compute_angular_log_prior(degrees: Array) -> Array:
    log_normalizer = np.log(np.sqrt(2 * np.pi) * np.radians(ANGULAR_PRIOR_SIGMA))
    return -((degrees / ANGULAR_PRIOR_SIGMA) ** 2) / 2 - log_normalizer


def _compute_polarity_log_odds(
    filament_numbers: Array, log_weights: Array, polarities: Array
) -> Array:
    """Return (B,): the log-odds of polarity +1, from the other segments of the same filament."""
    forward, backward = (
        logsumexp(np.where(polarities == sign, log_weights, -1e30), axis=1) for sign in (1, -1)
    )
    log_odds = np.clip(forward - backward, -_MAX_SEGMENT_LOG_ODDS, _MAX_SEGMENT_LOG_ODDS)
    filament_indices = np.unique(filament_numbers, return_inverse=True)[1]
    totals = np.bincount(filament_indices, log_odds)[filament_indices]
    return np.clip(totals - log_odds, -_MAX_FILAMENT_LOG_ODDS, _MAX_FILAMENT_LOG_ODDS)
