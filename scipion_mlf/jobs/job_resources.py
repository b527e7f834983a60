"""The threads, memory and scratch disk of a running job."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Callable, ContextManager

from ..algorithms.backend.executor import Executor
from ..algorithms.em.e_step import get_reconstruction_max_shell
from ..errors import InputError
from .job_input import JobInput

log = logging.getLogger(__name__)

MemoryEstimate = Callable[[int], float]  # from a thread count to bytes


@dataclass(frozen=True)
class JobResources:
    executor: Executor
    memory_limit_gigabytes: float  # of this process
    input_path: Path  # for error messages
    scratch_directory: Path

    def cache_spectra(self, data: JobInput, alignment_max_shell: int) -> ContextManager[None]:
        """Cache the images' Fourier coefficients on disk, for a job that makes several passes."""
        max_shell = get_reconstruction_max_shell(alignment_max_shell, data.particles.box_size)
        return data.cache.open_in_directory(
            self.scratch_directory, max_shell, self.executor.device.backend
        )

    def fits_in_memory(self, estimate_bytes: MemoryEstimate) -> bool:
        return estimate_bytes(self.executor.thread_count) / 1e9 <= self.memory_limit_gigabytes

    def limit_threads(self, estimate_bytes: MemoryEstimate) -> None:
        """Reduce the thread count until the job fits in memory. This changes no result."""
        executor = self.executor
        requested_count = executor.thread_count
        while executor.thread_count > 1 and not self.fits_in_memory(estimate_bytes):
            executor.set_thread_count(executor.thread_count - 1)
        if executor.thread_count < requested_count:
            log.info(
                f"The memory limit of {self.memory_limit_gigabytes:g} GB allows "
                f"{executor.thread_count} of the {requested_count} threads."
            )

    def require_memory(self, estimate_bytes: MemoryEstimate) -> None:
        """Apply `limit_threads`, and reject a job that does not fit on one thread."""
        self.limit_threads(estimate_bytes)
        if not self.fits_in_memory(estimate_bytes):
            raise InputError(
                f"{self.input_path}: this job needs about {estimate_bytes(1) / 1e9:.1f} GB, "
                f"not {self.memory_limit_gigabytes:g}; give a larger --memory, fewer classes, "
                "a coarser --max-resolution or a smaller box"
            )
