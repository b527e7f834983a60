"""Portable kernels compiled for CUDA, where a team of `lanes` is one block of threads."""

from __future__ import annotations

import math
from contextlib import suppress
from functools import lru_cache
from types import FunctionType
from typing import Any

import numba.cuda
import numpy as np
from numba.extending import is_jitted

from . import lanes
from .kernels import CHUNK_SIZE, Array

# numba-cuda 0.30 registers this alias when it first compiles, and NumPy 2.5 has removed it.
vars(np).setdefault("row_stack", np.vstack)

cuda: Any = numba.cuda
_compile_device_function = cuda.jit(device=True, fastmath=True)


@_compile_device_function
def _iterate_items(count: int) -> range:
    return range(cuda.blockIdx.x, count, cuda.gridDim.x)


@_compile_device_function
def _iterate_lanes(count: int) -> range:
    return range(cuda.threadIdx.x, count, cuda.blockDim.x)


@_compile_device_function
def _iterate_chunks(start: int, stop: int) -> range:
    return range(start + cuda.threadIdx.x, stop, cuda.blockDim.x)


@_compile_device_function
def _add_atomically(values: Array, index: Any, increment: Any) -> None:
    cuda.atomic.add(values, index, increment)


@_compile_device_function
def _add_to_voxel(sums: Array, index: int, weight: Any, terms: Any) -> None:
    for term in range(3):
        cuda.atomic.add(sums, index + term, weight * terms[term])


@_compile_device_function
def _copy_complex_pair(source: Array, source_index: int, target: Array, target_index: int) -> None:
    target[target_index] = source[source_index]
    target[target_index + 1] = source[source_index + 1]


@cuda.jit(device=True, inline="always")
def _allocate_local_array(count: int, scratch_dtype: np.dtype) -> Any:
    return cuda.local.array(count, scratch_dtype)


_PRIMITIVES = {
    "CHUNK_SIZE": 1,
    "add_atomically": _add_atomically,
    "add_to_voxel": _add_to_voxel,
    "compute_log": math.log,
    "copy_complex_pair": _copy_complex_pair,
    "floor": math.floor,
    "iterate_chunks": _iterate_chunks,
    "iterate_items": _iterate_items,
    "iterate_lanes": _iterate_lanes,
    "local_array": _allocate_local_array,
}


@lru_cache(maxsize=None)
def translate_kernel(dispatcher: Any) -> Any:
    """Return the CUDA kernel that has the code of the CPU kernel `dispatcher`."""
    kernel = cuda.jit(rebind_function(dispatcher), fastmath=True)
    with suppress(RuntimeError, AttributeError):  # no writable directory; or the simulator
        kernel.enable_caching()
    return kernel


def rebind_function(dispatcher: Any) -> FunctionType:
    """Return the function of `dispatcher`, with its global names bound to their CUDA versions."""
    source = dispatcher.py_func
    names = set(source.__code__.co_names) & set(source.__globals__)
    replacements = {name: _translate_global(name, source.__globals__[name]) for name in names}
    function = FunctionType(source.__code__, {**source.__globals__, **replacements})
    function.__qualname__ += "_cuda"  # names its file in the cache
    return function


@lru_cache(maxsize=None)
def _translate_device_function(dispatcher: Any) -> Any:
    return _compile_device_function(rebind_function(dispatcher))


def _translate_global(name: str, value: Any) -> Any:
    if name in _PRIMITIVES and value is getattr(lanes, name):
        return _PRIMITIVES[name]
    if isinstance(value, np.dtype):
        fields = ((field, value[field].base, value[field].shape) for field in value.names or ())
        return lanes.make_scratch_dtype(
            *(
                (field, base, tuple(n if n % CHUNK_SIZE else n // CHUNK_SIZE for n in shape))
                for field, base, shape in fields
            )
        )
    return _translate_device_function(value) if is_jitted(value) else value
