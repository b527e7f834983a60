"""The pose search near each particle's input pose, which needs no global grid."""

from __future__ import annotations

import numpy as np
from scipy.spatial.transform import Rotation

from ...backend.kernels import CHUNK_SIZE, Array
from ...imaging.poses import Poses
from ...imaging.projection import Projector
from .. import config as thresholds
from ..batch import Batch
from ..config import EMConfig
from ..state import Model, ParticleEstimates
from .candidates import PoseCandidates, create_candidates
from .importance_weights import compute_importance_weights
from .local import optimize_poses
from .relaxed_symmetry import RelaxedSymmetrySearch, get_mate_operators, get_relaxed_group


class InputPriorSearch(RelaxedSymmetrySearch):
    """Optimises poses under `EMConfig.pose_prior`, which replaces the prior on view directions.

    The prior on the rotation is a Gaussian around the input rotation, or an equal mixture around
    its mates if the symmetry is relaxed. A candidate's `rotation_offset` is its rotation vector
    from the nearest of these centres.
    """

    def _prepare_search(self, config: EMConfig, model: Model, random_key: int) -> None:
        assert config.pose_prior
        self._input_poses = config.pose_prior.poses
        self._max_angle = config.pose_prior.max_angle
        self._sigma = thresholds.LOCAL_PRIOR_SIGMA * self._max_angle
        self._point_group = get_relaxed_group(config)
        self._mate_operators = get_mate_operators(config)
        self._angular_step = 2 / self._pose_space.search_cycles
        self._coarse_coefficient_count = CHUNK_SIZE
        self._start_offsets = _create_lattice(self._max_angle, self._angular_step)
        # By class group: its fraction times the prior's peak density, relative to a uniform one.
        gaussian_volume = (2 * np.pi) ** 1.5 * self._sigma**3 * len(self._mate_operators)
        fractions = self._priors.group_indicator @ self._priors.class_fractions
        self._log_prior = np.log(fractions * self._pose_space.orientation_volume / gaussian_volume)

    def _propose_previous_poses(self, previous: ParticleEstimates) -> PoseCandidates:
        candidates = super()._propose_previous_poses(previous)
        candidates.log_prior[:] = self._log_prior[candidates.volume_index]
        return candidates

    def _search_globally(self, batch: Batch, previous: ParticleEstimates) -> PoseCandidates:
        """Search the prior's whole range, in every class group, from a lattice of rotations."""
        centers = self._find_nearest_centers(batch, previous.poses.rotations[:, None])
        group_count = len(self._log_prior)
        groups = np.tile(np.arange(group_count).repeat(len(self._start_offsets)), (len(batch), 1))
        steps = Rotation.from_rotvec(np.tile(self._start_offsets, (group_count, 1))).as_matrix()
        poses = Poses(centers @ steps, self._input_poses.origins[batch.particle_indices, None])
        candidates = create_candidates(groups, poses, self._log_prior[groups])
        for _ in range(thresholds.LOCAL_COARSE_STEP_COUNT):
            self._optimize_candidates(candidates, batch, self._group_projector, CHUNK_SIZE)
        return self._run_stages(candidates, batch)

    def _optimize_candidates(
        self, candidates: PoseCandidates, batch: Batch, projector: Projector, length: int
    ) -> None:
        origins = self._input_poses.origins[batch.particle_indices]
        shift_sigma = self._priors.shift_sigma
        # `optimize_poses` derives the prior's precision from the grid cell of equal volume.
        cell_edge = np.sqrt(2 * np.pi) * self._sigma
        diameter = self._diameter * self._particles.box_size
        self._update_offsets(candidates, batch)
        optimize_poses(
            candidates, batch, projector, length, origins, shift_sigma, cell_edge, diameter
        )
        self._clamp_rotations(candidates, self._update_offsets(candidates, batch))
        squared_angles = np.sum(candidates.rotation_offset**2, axis=2)
        candidates.log_mass[:] -= squared_angles / (2 * self._sigma**2)
        max_overlap_angle = 1.6 * max(self._angular_step, self._sigma)
        compute_importance_weights(candidates, self._pose_space.symmetry, max_overlap_angle)

    def _find_nearest_centers(self, batch: Batch, rotations: Array) -> Array:
        """Return the mate of the input rotation nearest to each of `rotations` (B, M, 3, 3)."""
        centers = self._point_group @ self._input_poses.rotations[batch.particle_indices, None]
        flat_centers = centers.reshape(len(batch), -1, 9).swapaxes(1, 2)
        traces = rotations.reshape(len(batch), -1, 9) @ flat_centers
        return centers[np.arange(len(batch))[:, None], traces.argmax(axis=2)]

    def _update_offsets(self, candidates: PoseCandidates, batch: Batch) -> Array:
        """Set `rotation_offset`, to zero in unused slots, and return the centres (B, M, 3, 3)."""
        centers = self._find_nearest_centers(batch, candidates.rotation)
        is_used = candidates.volume_index >= 0
        relative = centers[is_used].swapaxes(1, 2) @ candidates.rotation[is_used]
        candidates.rotation_offset[:] = 0
        candidates.rotation_offset[is_used] = _compute_rotation_vectors(relative)
        return centers

    def _clamp_rotations(self, candidates: PoseCandidates, centers: Array) -> None:
        """Move rotations back into the range, and lower their mass by the quadratic model."""
        angles = np.linalg.norm(candidates.rotation_offset, axis=2)
        is_outside = angles > self._max_angle
        if not is_outside.any():
            return
        offsets = candidates.rotation_offset[is_outside]
        clamped = offsets * (self._max_angle / angles[is_outside, None])
        factors = candidates.precision_cholesky[is_outside][:, :3]
        whitened = np.einsum("ni,nij->nj", offsets - clamped, factors)
        # The quadratic model includes the prior, which the caller evaluates at the clamped pose.
        prior_gain = (angles[is_outside] ** 2 - self._max_angle**2) / self._sigma**2
        candidates.log_mass[is_outside] -= (np.sum(whitened**2, axis=1) + prior_gain) / 2
        candidates.rotation_offset[is_outside] = clamped
        steps = Rotation.from_rotvec(clamped).as_matrix()
        candidates.rotation[is_outside] = centers[is_outside] @ steps


def _create_lattice(radius: float, step: float) -> Array:
    """Return the points (P, 3) of a cubic lattice within `radius` of its origin."""
    max_index = int(radius / step)
    points = step * (np.indices([2 * max_index + 1] * 3).reshape(3, -1).T - max_index)
    return points[np.linalg.norm(points, axis=1) <= radius]


def _compute_rotation_vectors(rotations: Array) -> Array:
    """Return axis times angle (N, 3) of `rotations` (N, 3, 3) by less than 180°."""
    # SciPy's Rotation.from_matrix would cost more than the Gauss-Newton step.
    sines = (rotations - rotations.swapaxes(1, 2))[:, [2, 0, 1], [1, 2, 0]] / 2
    cosines = (np.trace(rotations, axis1=1, axis2=2) - 1) / 2
    angles = np.arctan2(np.linalg.norm(sines, axis=1), cosines)
    return sines / np.sinc(angles / np.pi)[:, None]
