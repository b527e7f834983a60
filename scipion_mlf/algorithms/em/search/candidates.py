"""Weighted (volume, pose) candidates that approximate each particle's posterior.

The posterior is that of Scheres et al. 2007, eq. 4. A pose has D + 3 parameters: small rotations
about the image's x, y and z axes in radians, then the D coordinates of the origin in pixels. D is
2 for images and 3 for subtomograms.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Iterable, TypeVar

import numpy as np

from ...backend.kernels import Array
from ...backend.random_streams import ExponentialVariates
from ...imaging.poses import Poses
from .priority_sampling import sample_by_priority


@dataclass(frozen=True, eq=False)
class PoseCandidates:
    """Pose candidates as one array per field, with common leading axes.

    The leading axes, written `...` below, are normally (B particles, M slots). Indexing, `reshape`,
    `ravel` and `take` act on them as for an ndarray, except that an index must not contain an
    Ellipsis. Fields are updated in place, which preserves their dtypes: float32 unless stated.

    Attributes
    ----------
    volume_index : (...) int32
        Index of the class or class group in the projector, or -1 in an unused slot.
    rotation : (..., 3, 3)
        Rotation from the image frame to the volume frame.
    origin : (..., D)
        Origin in pixels.
    rotation_offset : (..., 3)
        Rotation accumulated by the local search since the starting pose, in radians.
    log_prior : (...)
        Log prior density of the volume and the orientation.
    inclusion_probability : (...)
        Probability that the candidate was sampled and has survived resampling.
    precision_cholesky : (..., D + 3, D + 3)
        Lower Cholesky factor of the pose's posterior precision; zero before the local search.
    log_mass : (...)
        Log of the joint density integrated around the pose; zero before it has been scored.
    log_weight : (...)
        Log importance weight: `log_mass` corrected for the inclusion probability and for overlap
        with other candidates. It is -inf in an unused slot.
    """

    volume_index: Array
    rotation: Array
    origin: Array
    rotation_offset: Array
    log_prior: Array
    inclusion_probability: Array
    precision_cholesky: Array
    log_mass: Array
    log_weight: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The lengths of the leading axes."""
        return self.volume_index.shape

    @property
    def arrays(self) -> Iterable[Array]:
        """The fields, in the order of their declaration."""
        return vars(self).values()

    def __len__(self) -> int:
        return len(self.volume_index)

    def __getitem__(self, index: Any) -> PoseCandidates:
        return PoseCandidates(*(array[index] for array in self.arrays))

    def __setitem__(self, index: Any, source: PoseCandidates) -> None:
        for array, source_array in zip(self.arrays, source.arrays):
            array[index] = source_array

    def reshape(self, *shape: int) -> PoseCandidates:
        """Return the candidates with leading axes of `shape`, as views where possible."""
        ndim = len(self.shape)
        return PoseCandidates(*(array.reshape(shape + array.shape[ndim:]) for array in self.arrays))

    def ravel(self) -> PoseCandidates:
        """Return the candidates with one leading axis, as views where possible."""
        return self.reshape(-1)

    def take(self, flat_indices: Array) -> PoseCandidates:
        """Return copies of the candidates at `flat_indices` into the flattened leading axes."""
        return PoseCandidates(*(array.take(flat_indices, 0) for array in self.ravel().arrays))


SlotValues = TypeVar("SlotValues", PoseCandidates, Array)


def create_candidates(
    volume_indices: Array, poses: Poses, log_prior: Array | float = 0.0
) -> PoseCandidates:
    """Create unscored candidates, weighted by their prior, with inclusion probabilities of 1.

    `poses` and `log_prior` are broadcast to the shape of `volume_indices`, in which -1 marks an
    unused slot.
    """
    dimensions = poses.origins.shape[-1]

    def fill_field(values: Array | float, *item_shape: int) -> Array:
        return np.full(volume_indices.shape + item_shape, values, np.float32)

    return PoseCandidates(
        volume_index=volume_indices.astype(np.int32, order="C"),
        rotation=fill_field(poses.rotations, 3, 3),
        origin=fill_field(poses.origins, dimensions),
        rotation_offset=fill_field(0, 3),
        log_prior=fill_field(log_prior),
        inclusion_probability=fill_field(1),
        precision_cholesky=fill_field(0, dimensions + 3, dimensions + 3),
        log_mass=fill_field(0),
        log_weight=fill_field(np.where(volume_indices < 0, -np.inf, log_prior)),
    )


def concatenate_candidates(parts: Iterable[PoseCandidates], axis: int = 0) -> PoseCandidates:
    """Join `parts` along a leading axis: 0 for particles, 1 for slots."""
    fields = zip(*(part.arrays for part in parts))
    return PoseCandidates(*(np.concatenate(arrays, axis) for arrays in fields))


def copy_poses(candidates: PoseCandidates) -> Poses:
    """Return a copy of the candidates' rotations and origins."""
    return Poses(candidates.rotation.copy(), candidates.origin.copy())


def gather_slots(values: SlotValues, slots: Array) -> SlotValues:
    """Return `values[n, slots[n]]` for each particle n, with the shape (B, S) of `slots`."""
    # A flat take is several times faster than indexing with two arrays.
    return values.take(slots + np.arange(len(slots))[:, None] * values.shape[1])


def resample_candidates(
    candidates: PoseCandidates,
    max_count: int,
    prune_threshold: float,
    variates: ExponentialVariates,
) -> PoseCandidates:
    """Keep at most `max_count` of the (B, M) candidates per particle, by priority sampling.

    Candidates whose log-weight is more than `prune_threshold` below the particle's maximum are
    discarded first. Each retained weight is divided by its inclusion probability, so sums over
    the remaining candidates are unbiased. `variates` must hold at least M values per particle.
    """
    log_weights = candidates.log_weight
    is_eligible = log_weights > log_weights.max(axis=1, keepdims=True) - prune_threshold
    count = min(max_count, is_eligible.sum(axis=1).max(initial=1))
    log_weights = np.where(is_eligible, log_weights, -np.inf)
    slots, inclusion_probability = sample_by_priority(log_weights, count, variates)
    sample = gather_slots(candidates, slots)
    is_unused = ~gather_slots(is_eligible, slots)
    inclusion_probability[is_unused] = 1
    sample.inclusion_probability[:] *= inclusion_probability
    sample.log_weight[:] -= np.log(inclusion_probability)
    sample.log_weight[is_unused] = -np.inf
    sample.volume_index[is_unused] = -1
    return sample


def normalize_weights(candidates: PoseCandidates) -> tuple[Array, Array]:
    """Normalise the weights of each particle's candidates.

    Returns
    -------
    probabilities : (B, M) float32
        Posterior probability of each candidate.
    log_evidence : (B,) float32
        Log of the sum of each particle's weights.
    """
    max_log_weight = candidates.log_weight.max(axis=1, keepdims=True)
    weights = np.exp(candidates.log_weight - max_log_weight)
    total = weights.sum(axis=1, keepdims=True)
    return weights / total, (max_log_weight + np.log(total))[:, 0]
