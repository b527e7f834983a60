"""Decorators for compiled kernels."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import Any, Callable

import numba
import numpy as np

from .arrays import Array, get_backend

__all__ = ["CHUNK_SIZE", "Array", "PortableKernel", "in_batches", "kernel", "ordered_kernel"]

# Fourier coefficients per inner loop of a kernel. A constant trip count lets LLVM vectorise the
# loop without a remainder, so coefficient arrays are padded to a multiple of this size.
CHUNK_SIZE = 128

# All LLVM fast-math flags except "nnan" and "ninf", because log-weights of -inf are compared.
_FAST_MATH_FLAGS = {"nsz", "arcp", "contract", "afn", "reassoc"}

# For a user without a home directory, numba would load its pickled cache from a directory named
# "~" in the working directory, where other users may be able to write.
if not os.path.isabs(os.path.expanduser("~")):
    os.environ.setdefault("XDG_CACHE_HOME", os.devnull)


def _compile_kernel(function: Callable[..., Any], **numba_options: Any) -> Any:
    """Compile `function` on first use, with a disk cache if numba finds a writable directory."""
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", **numba_options)
    # There is no fallback in a shared temporary directory, because loading the cache runs code.
    with suppress(RuntimeError, AttributeError):  # the latter with NUMBA_DISABLE_JIT
        dispatcher.enable_caching()
    return dispatcher


# The default decorator. Inlining is forced because a freshly compiled kernel and its cached copy
# would otherwise reassociate floating-point sums differently.
kernel = partial(_compile_kernel, fastmath=_FAST_MATH_FLAGS, forceinline=True)
# The decorator for inner loops that are slower when inlined. It allows fused multiply-adds but no
# reassociation, so fresh and cached copies give identical results.
ordered_kernel = partial(_compile_kernel, fastmath={"contract"})


class PortableKernel:
    """A decorator for a kernel that runs on the device which holds any of its arguments.

    The function is written with the primitives of `lanes`. A launch on a device copies the host
    arrays among the arguments, so outputs must be allocated on that device.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.dispatcher = kernel(function)

    def __call__(self, *arguments: Any) -> None:
        get_backend(*arguments).launch_kernel(self.dispatcher, arguments)


def in_batches(rows: Array, largest: int) -> list[Array]:
    """`rows` in runs of nearly equal length."""
    return np.array_split(rows, -(-len(rows) // largest)) if len(rows) else []
