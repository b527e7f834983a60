"""The primitives in which one kernel serves both the CPU and a GPU.

A portable kernel loops over independent work items, and the lanes of a team divide an item's
Fourier coefficients between them. A CPU thread is a team of one lane, which takes `CHUNK_SIZE`
coefficients at a time so that its loops vectorise. `cuda_kernels` has the GPU's definitions of
these names: a team is a block of threads, and `CHUNK_SIZE` is 1.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from .kernels import CHUNK_SIZE, Array, kernel

floor = np.floor  # math.floor returns an integer on the CPU, which prevents vectorisation


@kernel
def iterate_items(count: int) -> range:
    """Return this team's share of `count` work items."""
    return range(count)


@kernel
def iterate_lanes(count: int) -> range:
    """Return this lane's share of an item's `count` elements."""
    # The bound proves that 2 · index is not negative, without which LLVM would use gathers.
    return range(count & 0x3FFFFFFF)


@kernel
def iterate_chunks(start: int, stop: int) -> range:
    """Return the first indices of this lane's share of the chunks from `start` to `stop`."""
    return range(start, stop, CHUNK_SIZE)


@kernel
def add_atomically(values: Array, index: Any, increment: Any) -> None:
    """Add to an element that other lanes and teams of the same launch may add to."""
    values[index] += increment


@kernel
def compute_log(value: Any) -> Any:
    """Return the logarithm of a positive float32, without the call that prevents vectorisation."""
    bits = np.float32(value).view(np.int32)
    exponent = np.int32(np.int32(bits - np.int32(0x3F3504F3)) >> np.int32(23))  # of value / √½
    mantissa = np.int32(bits - np.int32(exponent << np.int32(23))).view(np.float32)
    ratio = (mantissa - np.float32(1)) / (mantissa + np.float32(1))
    square = ratio * ratio
    series = np.float32(2 / 3) + square * (np.float32(2 / 5) + square * np.float32(2 / 7))
    return np.float32(exponent) * np.float32(np.log(2)) + ratio * (np.float32(2) + square * series)


def make_scratch_dtype(*fields: tuple[Any, ...]) -> np.dtype:
    """Return the aligned record dtype for `local_array` with (name, dtype[, shape]) `fields`.

    An axis whose length is a multiple of `CHUNK_SIZE` counts chunks, and shrinks on a GPU.
    """
    return np.dtype((np.record, np.dtype(list(fields), align=True)))


def _type_local_array(typing_context: Any, count: Any, scratch_dtype: Any) -> Any:
    """Allocate one uninitialised record on the calling thread's stack, aligned to a cache line.

    Kernels call `local_array(1, scratch_dtype)[0]`, which is the signature of
    `numba.cuda.local.array`; `count` must be 1. The fields of a stack record have constant shapes
    and cannot alias the kernel's arguments, so loops over them vectorise without run-time checks.
    """
    record_type = scratch_dtype.dtype
    return_type = numba.types.UniTuple(record_type, 1)

    def generate_code(context: Any, builder: Any, *_: Any) -> Any:
        # cgutils.alloca_once stores zeros byte by byte, which takes ten seconds to compile.
        with builder.goto_entry_block():
            pointer = builder.alloca(context.get_data_type(record_type))
        pointer.align = 64
        return context.make_tuple(builder, return_type, [pointer])

    return return_type(count, scratch_dtype), generate_code


def _get_vector_pointer(context: Any, builder: Any, types: Any, values: Any, scalar: Any) -> Any:
    """Return a pointer to four `scalar`s at the (array, index) of these `types` and `values`."""
    data = context.make_array(types[0])(context, builder, values[0]).data
    address = builder.gep(data, [context.cast(builder, values[1], types[1], numba.intp)])
    return builder.bitcast(address, ir.VectorType(context.get_value_type(scalar), 4).as_pointer())


def _type_copy_complex_pair(
    typing_context: Any, source: Any, source_index: Any, target: Any, target_index: Any
) -> Any:
    """Copy two adjacent complex64 values between flat arrays, as one 16-byte vector.

    LLVM would turn scalar copies into gather instructions, which made slicing about three times
    slower on an Intel Xeon.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        source_pointer, target_pointer = (
            _get_vector_pointer(context, builder, signature.args[i:], arguments[i:], numba.float32)
            for i in (0, 2)
        )
        builder.store(builder.load(source_pointer, align=4), target_pointer, align=4)

    return numba.void(source, source_index, target, target_index), generate_code


def _type_add_to_voxel(typing_context: Any, sums: Any, index: Any, weight: Any, terms: Any) -> Any:
    """Add `weight` times three `terms` to flat `sums[index:]`, whose voxels hold four."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _get_vector_pointer(context, builder, signature.args, arguments, sums.dtype)
        vector = weights = ir.Constant(ir.VectorType(context.get_value_type(sums.dtype), 4), None)
        scalar = context.cast(builder, arguments[2], weight, sums.dtype)
        for lane in range(4):
            weights = builder.insert_element(weights, scalar, cgutils.int32_t(lane))
        for lane, value in enumerate(cgutils.unpack_tuple(builder, arguments[3])):
            term = context.cast(builder, value, terms[lane], sums.dtype)
            vector = builder.insert_element(vector, term, cgutils.int32_t(lane))
        total = builder.fadd(builder.load(pointer, align=4), builder.fmul(weights, vector))
        builder.store(total, pointer, align=4)

    return numba.void(sums, index, weight, terms), generate_code


local_array: Any = intrinsic(_type_local_array)
copy_complex_pair: Any = intrinsic(_type_copy_complex_pair)
add_to_voxel: Any = intrinsic(_type_add_to_voxel)
