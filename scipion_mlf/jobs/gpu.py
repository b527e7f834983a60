"""The choice of a process's GPU, and its verification against the CPU."""

from __future__ import annotations

import logging
import socket
from contextlib import contextmanager
from typing import Iterator, Sequence

from ..algorithms.backend import cuda
from ..algorithms.backend.arrays import Backend
from ..algorithms.backend.executor import Executor, create_executor
from ..algorithms.methods.device_check import compare_with_cpu, measure_throughput
from ..errors import InputError
from ..options import RunOptions
from ..ranks import Communicator, read_launch
from .resources import get_resource_limits

log = logging.getLogger(__name__)

_BENCHMARK_BOX_SIZE, _BENCHMARK_PARTICLE_COUNT = 128, 16_384


@contextmanager
def use_gpu(executor: Executor, gpu_indices: Sequence[int], dimensions: int) -> Iterator[None]:
    """Verify and attach this process's GPU, if there are any `gpu_indices`. Collective."""
    if not gpu_indices:
        yield
        return
    ranks = executor.communicator
    hosts = ranks.gather_all([socket.gethostname()])
    position = hosts[: ranks.rank].count(hosts[ranks.rank])
    if ranks.rank_count == 1:
        position = read_launch().task_index
    index = gpu_indices[position % len(gpu_indices)]
    if len(gpu_indices) > read_launch().task_count:
        log.info("Each process uses one GPU; start one MPI rank for each to use them all.")
    with cuda.open_gpu(index) as backend:
        verify_device(backend, dimensions)
        log.info(f"GPU {index}, {backend.name}, agrees with the CPU on a test problem.")
        executor.attach_device(backend)
        yield


def verify_device(backend: Backend, dimensions: int) -> float:
    """Return the largest relative error of `backend`, or raise `InputError` if one is excessive."""
    errors = []
    for name, error, tolerance in compare_with_cpu(backend, dimensions):
        if not error <= tolerance:
            raise InputError(
                f"{backend.name} computes {name} that differ from the CPU's by {error:.2g}, above "
                f"the tolerance of {tolerance:g}; omit --gpu, or check the CUDA installation"
            )
        errors.append(error)
    return max(errors)


def check_gpus(gpu_indices: Sequence[int]) -> None:
    """Verify each GPU in 2D and 3D, and log its speed."""
    thread_count, _ = get_resource_limits(RunOptions(), Communicator())
    for index in gpu_indices:
        with create_executor(thread_count, Communicator()) as executor, cuda.open_gpu(
            index
        ) as backend:
            error = max(verify_device(backend, dimensions) for dimensions in (2, 3))
            log.info(f"GPU {index}, {backend.name}, agrees with the CPU within {error:.1g}.")
            executor.attach_device(backend)
            rate = measure_throughput(executor, _BENCHMARK_BOX_SIZE, _BENCHMARK_PARTICLE_COUNT)
            log.info(f"It searches {rate:,.0f} particles of {_BENCHMARK_BOX_SIZE} px per second.")
