"""The division of a pass into batches. It does not depend on the number of threads or ranks."""

from __future__ import annotations

import numpy as np

from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..data.partition import CV_FOLD_COUNT
from ..imaging.fourier import FourierSampling
from .state import ParticleEstimates

_MIN_BATCH_COUNT = 96  # per pass, if the batches can stay efficient; it keeps many threads busy
_BATCH_SIZE_RANGE = (96, 384)  # images; the interpreter's share is small from the lower bound on
_MAX_DEVICE_BATCH_SIZE = 1024  # images; the host's share of a larger batch would stall the device
_VIEW_BAND_WIDTH = 0.08  # radians of tilt


def choose_batch_size(sampling: FourierSampling, particle_count: int) -> int:
    """Return the batch size of an E-step over `particle_count` particles."""
    max_size = sampling.backend.block_size // len(sampling)
    if sampling.dimensions == 3:
        return int(np.clip(max_size, 1, 16))
    size = int(np.clip(particle_count // _MIN_BATCH_COUNT, *_BATCH_SIZE_RANGE))
    if sampling is not sampling.host:
        size = _MAX_DEVICE_BATCH_SIZE
    return max(min(size, max_size), 8)


def partition_by_fold(
    particles: ParticleSource, estimates: ParticleEstimates, particle_indices: Array, max_size: int
) -> list[list[Array]]:
    """Return the batches of `particle_indices` in each cross-validation fold.

    Successive particles have similar view directions, so their slices share cached voxels.
    """
    if not particles.filaments:
        x, y, z = estimates.poses.rotations[particle_indices, :, 2].T
        sign = np.where(z < 0, -1, 1)  # opposite views have the same central slice
        bands = np.arccos(np.minimum(sign * z, 1)) // _VIEW_BAND_WIDTH
        particle_indices = particle_indices[
            np.lexsort((np.arctan2(sign * y, sign * x + 1e-9), bands))
        ]
    folds = particles.cv_fold_index[particle_indices]
    return [
        particles.split_search_batches(particle_indices[folds == fold], max_size)
        for fold in range(CV_FOLD_COUNT)
    ]
