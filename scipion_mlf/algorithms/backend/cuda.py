"""The backend for a CUDA GPU: CuPy's arrays, and kernels that numba compiles."""

from __future__ import annotations

from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar, Iterator, Sequence

import numpy as np

from ...errors import InputError
from .arrays import Backend, register_backend

_BLOCK_COUNT = 8192  # about twice as many as a large GPU runs at once
_THREADS_PER_BLOCK = 32  # one warp; a work item may have only 128 coefficients
_FFT_PLAN_COUNT = 64  # per thread; an iteration uses more shapes than CuPy's default of 16


@dataclass(frozen=True)
class CudaBackend(Backend):
    """The GPU with this `index` among those that CUDA_VISIBLE_DEVICES leaves.

    CuPy and numba both use the default stream, so their work is ordered without synchronisation.
    """

    index: int
    block_size: ClassVar[int] = 2**25

    @property
    def xp(self) -> Any:
        return import_module("cupy")

    @property
    def fft(self) -> Any:
        return import_module("cupyx.scipy.fft")

    @property
    def name(self) -> str:
        return str(self.xp.cuda.runtime.getDeviceProperties(self.index)["name"].decode())

    def get_free_bytes(self) -> int:
        pooled_bytes = self.xp.get_default_memory_pool().free_bytes()
        return int(self.xp.cuda.Device(self.index).mem_info[0] + pooled_bytes)

    def launch_kernel(self, dispatcher: Any, arguments: Sequence[Any]) -> None:
        from .cuda_kernels import cuda, translate_kernel

        xp = self.xp
        converted = [
            cuda.as_cuda_array(
                xp.asarray(argument, order="C") if isinstance(argument, np.ndarray) else argument,
                sync=False,
            )
            if isinstance(argument, (np.ndarray, xp.ndarray))
            else argument
            for argument in arguments
        ]
        translate_kernel(dispatcher)[_BLOCK_COUNT, _THREADS_PER_BLOCK](*converted)

    def bind_thread(self) -> None:
        """Both libraries keep the current device by thread, as CuPy does its FFT plans."""
        self.xp.cuda.Device(self.index).use()
        import_module("numba.cuda").select_device(self.index)
        plan_cache = self.xp.fft.config.get_plan_cache()
        plan_cache.set_size(_FFT_PLAN_COUNT)


@contextmanager
def open_gpu(index: int) -> Iterator[Backend]:
    """Yield GPU `index`, or raise `InputError` with the reason if it is unusable."""
    try:
        cupy = import_module("cupy")
        import_module("numba_cuda")
        count = cupy.cuda.runtime.getDeviceCount()
    except ModuleNotFoundError as error:
        raise InputError(
            f"--gpu needs {error.name}, which is not installed; install scipion-mlf with its "
            "extra cuda12 or cuda13, or omit --gpu"
        ) from None
    except (ImportError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"no CUDA GPU is usable ({cause}); omit --gpu") from None
    if index >= count:
        raise InputError(f"there is no GPU {index}; give a --gpu from 0 to {count - 1}")
    backend = CudaBackend(index)
    register_backend(backend)
    backend.bind_thread()
    try:
        yield backend
    except cupy.cuda.memory.OutOfMemoryError:
        raise InputError(
            f"GPU {index} ran out of memory; the same command resumes the run, with a larger GPU "
            "or without --gpu"
        ) from None
    finally:
        cupy.fft.config.clear_plan_cache()
        cupy.get_default_memory_pool().free_all_blocks()
