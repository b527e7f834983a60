"""A disk cache of the images' Fourier coefficients, cropped to the shells in use."""

from __future__ import annotations

import logging
import mmap
import os
import shutil
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Iterator

import numpy as np

from ..algorithms.backend.arrays import HOST, Backend
from ..algorithms.backend.kernels import Array
from ..algorithms.data.device_cache import DeviceSpectrumCache
from ..algorithms.data.particles import ParticleSource
from ..algorithms.imaging.fourier import FourierSampling

log = logging.getLogger(__name__)

_MAX_FREE_SPACE_FRACTION = 0.5
_COEFFICIENT_BYTES = 8  # complex64


class SpectrumCache:
    """A sparse file with one record for each particle, which is written when it is first read.

    The file is unlinked, so it is deleted even if the process is killed. The cache does not
    affect any result.
    """

    def __init__(self, particles: ParticleSource) -> None:
        self._transform_images = particles.compute_fft
        self._get_sampling = particles.get_sampling
        self._is_stored = np.zeros(len(particles), bool)
        self._file: IO[bytes] | None = None
        self._device_cache: DeviceSpectrumCache | None = None

    @contextmanager
    def open_in_directory(
        self, directory: Path, max_shell: int, backend: Backend = HOST
    ) -> Iterator[None]:
        """Cache shells up to `max_shell` in `directory`, and on a device `backend`."""
        self._max_shell = max_shell
        self._record_bytes = _COEFFICIENT_BYTES * self._get_sampling(max_shell).coefficient_count
        self._is_stored[:] = False
        max_bytes = int(_MAX_FREE_SPACE_FRACTION * shutil.disk_usage(directory).free)
        self._capacity = max_bytes // self._record_bytes
        if self._capacity < len(self._is_stored):
            log.info(f"{directory} has space to cache {self._capacity} particles; see --scratch.")
        self._file = TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        if backend != HOST:
            sampling = self._get_sampling(max_shell).to_backend(backend)
            self._device_cache = DeviceSpectrumCache(
                len(self._is_stored), sampling, self._transform_images, self
            )
        try:
            yield
        finally:
            self._file = self._device_cache = None

    def __call__(self, particle_indices: Array, sampling: FourierSampling) -> Array:
        """Return the coefficients (B, len(sampling)). Thread-safe for disjoint indices."""
        if sampling.backend != HOST:
            return (self._device_cache or self._transform_images)(particle_indices, sampling)
        file = self._file
        max_index = particle_indices.max()
        if file is None or sampling.max_shell > self._max_shell or max_index >= self._capacity:
            return self._transform_images(particle_indices, sampling)
        missing = particle_indices[~self._is_stored[particle_indices]]
        if len(missing) and not self._store_records(file, missing):
            self._file = None  # The file is deleted once no thread refers to it.
            return self._transform_images(particle_indices, sampling)
        # A persistent memory map would add the whole file to this process's resident memory.
        buffer = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        strides = self._record_bytes, _COEFFICIENT_BYTES
        shape = max_index + 1, sampling.coefficient_count
        records: Array = np.ndarray(shape, np.complex64, buffer, 0, strides)
        values = np.empty((len(particle_indices), len(sampling)), np.complex64)
        values[:, : sampling.coefficient_count] = records[particle_indices]
        values[:, sampling.coefficient_count :] = values[:, :1]  # padding
        return values

    def _store_records(self, file: IO[bytes], particle_indices: Array) -> bool:
        """Compute and write these records. Return false if the disk or the quota is full."""
        sampling = self._get_sampling(self._max_shell)
        records = self._transform_images(particle_indices, sampling)[
            :, : sampling.coefficient_count
        ]
        for index, record in zip(particle_indices.tolist(), records):
            try:
                if os.pwrite(file.fileno(), record, self._record_bytes * index) < record.nbytes:
                    return False
            except OSError:
                return False
        self._is_stored[particle_indices] = True
        return True
