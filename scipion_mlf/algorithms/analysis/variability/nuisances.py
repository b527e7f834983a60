"""The errors of pose, scale, B-factor and defocus as Gaussian latent variables.

Projecting them out, as `em.residual_analysis` does, also removes the part of a motion that
resembles a change of pose. Here their variances are estimated from the particles. Exact input poses
then cost no information and stay unchanged, and inaccurate ones are refined.

The joint `LatentData` has the R components first, and then the n nuisances of `em.nuisances`. The
last five are the pose offsets: the rotation vector in radians, and the origin in pixels.
"""

from __future__ import annotations

import numpy as np
from scipy.spatial.transform import Rotation

from ...backend.kernels import Array
from ...em.residual_analysis import WhitenedResidualBatch
from ...em.selection.latent_mixture import LatentData
from ...imaging.poses import Poses
from .moments import CovarianceEquations

NUISANCE_COUNT = 8
POSE_PARAMETER_COUNT = 5
_MIN_VARIANCE = 1e-3  # noise variances; keeps the precision finite
_MAX_VARIANCE = 100  # noise variances; a flat prior
_MIN_VARIANCE_Z = 2  # standard errors; a smaller excess is taken as 0


def get_derivatives(residuals: WhitenedResidualBatch) -> Array:
    """Return the real derivatives (B, n, 2 P) of the predictions, in the units of the offsets."""
    units = np.ones((NUISANCE_COUNT, 1), np.float32)
    units[-2:] = 2 * np.pi / residuals.batch.sampling.box_size
    return residuals.nuisances.vectors * units


def offset_poses(poses: Poses, offsets: Array) -> Poses:
    """Return `poses` changed by `offsets` (N, 5)."""
    steps = Rotation.from_rotvec(offsets[:, :3]).as_matrix().astype(np.float32)
    return Poses(poses.rotations @ steps, (poses.origins + offsets[:, 3:]).astype(np.float32))


def estimate_nuisance_precisions(joint: LatentData, rank: int) -> Array:
    """Return the inverse variances (n,) of the nuisances, by the method of moments.

    The `rank` components are projected out first, so the result needs no model of the motion.
    """
    count = joint.rank - rank
    reordered = joint.change_basis(np.roll(np.eye(joint.rank), count, axis=1))
    flat = np.diag(joint.grams.mean(axis=0))[:rank] / _MAX_VARIANCE + 1e-20
    data = marginalize_nuisances(reordered, flat)
    information = np.diag(data.grams.mean(axis=0, dtype=float)) + 1e-20
    data = data.change_basis(np.diag(information**-0.5))
    equations = CovarianceEquations(count)
    equations.add_particles(data.overlaps.astype(float), data.grams.astype(float))
    excess = np.diag(equations.solve_covariance())  # in noise variances
    is_significant = np.abs(excess) > _MIN_VARIANCE_Z * equations.compute_standard_errors()
    # A deficit d shows a parameter that was fitted to the same noise, with an error of d / (1 - d).
    variances = np.where(excess > 0, excess, -excess / np.maximum(1 + excess, 1e-6))
    variances = np.clip(variances * is_significant, _MIN_VARIANCE, _MAX_VARIANCE)
    return information / variances


def marginalize_nuisances(joint: LatentData, precisions: Array) -> LatentData:
    """Integrate out the last n variables, whose inverse variances are `precisions` (n,)."""
    rank = joint.rank - len(precisions)
    coupling = joint.grams[:, rank:, :rank]
    gains = np.linalg.solve(_add_precisions(joint, precisions), coupling)
    gains = gains.swapaxes(1, 2).astype(np.float32)
    overlaps = joint.overlaps[:, :rank] - (gains @ joint.overlaps[:, rank:, None])[..., 0]
    return LatentData(overlaps, joint.grams[:, :rank, :rank] - gains @ coupling)


def infer_nuisances(joint: LatentData, precisions: Array, coordinates: Array) -> Array:
    """Return the posterior means (N, n) of the nuisances, given the `coordinates` (N, R)."""
    padded = np.pad(coordinates, [(0, 0), (0, len(precisions))])
    remainders = joint.subtract_coordinates(padded)[:, -len(precisions) :, None]
    return np.linalg.solve(_add_precisions(joint, precisions), remainders)[..., 0]


def _add_precisions(joint: LatentData, precisions: Array) -> Array:
    return joint.grams[:, -len(precisions) :, -len(precisions) :] + np.diag(precisions)
