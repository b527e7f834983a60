"""Array backends: NumPy on the host, or a device with NumPy's interface.

Array code follows its input, so one source serves both. Fourier coefficients, maps and their sums
may be on a device. Poses, probabilities, shell curves and all that a checkpoint holds are always on
the host. The two kinds never meet in an expression without `to_device` or `to_host`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, Sequence

import numpy as np
import scipy.fft
from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Backend:
    """The host. A subclass describes a device, and calls `register_backend`."""

    # Elements of a temporary array: few enough for the L2 and L3 caches, or enough to fill a GPU.
    block_size: ClassVar[int] = 2**20

    @property
    def name(self) -> str:
        return "CPU"

    @property
    def xp(self) -> Any:
        """The module that creates arrays."""
        return np

    @property
    def fft(self) -> Any:
        """A module with the interface of `scipy.fft`, which preserves single precision."""
        return scipy.fft

    def to_device(self, values: Array, dtype: Any = None) -> Array:
        """Return `values` on this backend, without a copy if they are there already."""
        return self.xp.asarray(values, dtype)

    def get_free_bytes(self) -> int:
        """Return the free memory of a device."""
        raise NotImplementedError

    def launch_kernel(self, dispatcher: Any, arguments: Sequence[Any]) -> None:
        """Run the numba `dispatcher` of a portable kernel."""
        dispatcher(*arguments)

    def bind_thread(self) -> None:
        """Prepare the calling thread to use this backend."""


HOST = Backend()
_backends_by_array_type: dict[type, Backend] = {}


def register_backend(backend: Backend) -> None:
    """Make `backend` the owner of all arrays of its type. A process uses one device at a time."""
    _backends_by_array_type[backend.xp.ndarray] = backend


def get_backend(*values: object) -> Backend:
    """Return the device that holds any of `values`, or else `HOST`."""
    for value in values:
        if backend := _backends_by_array_type.get(type(value)):
            return backend
    return HOST


def to_host(values: Any) -> Array:
    """Return `values` as a NumPy array. For a device array, this waits for the device."""
    return values.get() if type(values) in _backends_by_array_type else values


def take_rows(values: Array, indices: Array) -> Array:
    """Return `values[indices]` for integer `indices` on the host."""
    return values[get_backend(values).to_device(indices)]
