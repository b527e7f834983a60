"""The images' Fourier coefficients in the memory of a device."""

from __future__ import annotations

from typing import Callable

import numpy as np

from ..backend.kernels import Array
from ..imaging.fourier import FourierSampling

SpectrumLoader = Callable[[Array, FourierSampling], Array]

_MAX_FREE_MEMORY_FRACTION = 0.4  # the maps and the batches need the rest


class DeviceSpectrumCache:
    """Keeps the coefficients of `sampling` on its device, for as many particles as fit.

    Those particles are transformed on the device by `transform_images`. The others are copied from
    `load_on_host` in every pass, while the device works on the batches of other threads.
    """

    def __init__(
        self,
        particle_count: int,
        sampling: FourierSampling,
        transform_images: SpectrumLoader,
        load_on_host: SpectrumLoader,
    ) -> None:
        backend = sampling.backend
        capacity = int(_MAX_FREE_MEMORY_FRACTION * backend.get_free_bytes()) // (8 * len(sampling))
        self._sampling = sampling
        self._transform_images = transform_images
        self._load_on_host = load_on_host
        self._spectra = backend.xp.empty(
            (min(capacity, particle_count), len(sampling)), np.complex64
        )
        self._is_stored = np.zeros(len(self._spectra), bool)

    def __call__(self, particle_indices: Array, sampling: FourierSampling) -> Array:
        """Return the coefficients (B, len(sampling)). Thread-safe for disjoint indices."""
        to_device = sampling.backend.to_device
        if sampling.max_shell > self._sampling.max_shell:
            return self._transform_images(particle_indices, sampling)
        is_cached = particle_indices < len(self._spectra)
        cached = particle_indices[is_cached]
        if len(missing := cached[~self._is_stored[cached]]):
            self._spectra[to_device(missing)] = self._transform_images(missing, self._sampling)
            self._is_stored[missing] = True
        values = self._spectra[:, : len(sampling)][to_device(cached)]
        if not is_cached.all():
            streamed = to_device(self._load_on_host(particle_indices[~is_cached], sampling.host))
            positions = np.argsort(np.argsort(~is_cached, kind="stable"))
            values = np.concatenate([values, streamed])[to_device(positions)]
        values[:, sampling.coefficient_count :] = values[:, :1]  # padding
        return values
