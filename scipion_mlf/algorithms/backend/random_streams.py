"""Random variates keyed by particle, so that results do not depend on batches, threads or ranks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .kernels import Array

_OFFSET_COUNT = 2**16  # distinct positions at which a particle's variates can start in a stream


class ExponentialVariates(NamedTuple):
    """Standard exponential variates for a batch of B particles.

    Attributes
    ----------
    stream : (L,) float32
        Variates that all particles share.
    offsets : (B,) int
        Particle n reads `stream[offsets[n]:]`.
    """

    stream: Array
    offsets: Array


class ParticleRandomStreams:
    """Shared streams of random variates, which each particle reads from its own fixed offset.

    Parameters
    ----------
    rng
        Source of the streams' seed and of the offsets.
    particle_count
        Number of particles in the data set.
    """

    def __init__(self, rng: np.random.Generator, particle_count: int) -> None:
        self._seed = int(rng.integers(2**62))
        self._offsets = rng.integers(_OFFSET_COUNT, size=particle_count)
        self._streams: dict[tuple[int, int], Array] = {}

    def __call__(self, particle_indices: Array, count: int, stream_id: int) -> ExponentialVariates:
        """Return at least `count` exponential variates per particle from stream `stream_id`.

        Streams with different identifiers are independent. A repeated call gives the same values.
        """
        capacity = 2 ** count.bit_length()
        key = stream_id, capacity
        if key not in self._streams:
            rng = np.random.default_rng([self._seed, stream_id])
            self._streams[key] = rng.standard_exponential(_OFFSET_COUNT + capacity, np.float32)
        return ExponentialVariates(self._streams[key], self._offsets[particle_indices])

    def sample_normal(
        self, particle_indices: Array, slots: Array, count: int, stream_id: int
    ) -> Array:
        """Return standard normal variates, by the Box-Muller transform.

        Parameters
        ----------
        particle_indices, slots : (D,) int
            Each (particle, slot) pair reads its own segment of the stream.
        count
            Number of variates per pair.
        stream_id
            Identifier of the stream.

        Returns
        -------
        (D, count) float64
        """
        slot_count = int(slots.max(initial=0)) + 1
        stream, offsets = self(particle_indices, 2 * count * slot_count, stream_id)
        indices = (offsets + 2 * count * slots)[:, None] + np.arange(count)
        radius = np.sqrt(2 * stream[indices], dtype=float)
        uniform = np.exp(-stream[indices + count])
        return radius * np.cos(2 * np.pi * uniform)
