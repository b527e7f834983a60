"""A device backend in host memory, whose arrays refuse what CuPy's refuse and count transfers."""

from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import scipy.fft

from scipion_mlf.algorithms.backend.arrays import Backend

traffic = Counter()  # launches, synchronisations, and bytes in each direction
used_functions = set()  # names, for comparison with CuPy's
launched_kernels = {}  # the arguments of each dispatcher's smallest launch, by their types


def unwrap_storage(value):
    """Return the storage of device arrays, and reject host arrays."""
    if isinstance(value, np.ndarray):
        raise TypeError("a host array was mixed with a device array")
    if isinstance(value, (list, tuple)):
        return type(value)(map(unwrap_storage, value))
    return value.storage if isinstance(value, DeviceArray) else value


def wrap_storage(value):
    if isinstance(value, (list, tuple)):
        return type(value)(map(wrap_storage, value))
    return DeviceArray(np.asarray(value)) if isinstance(value, (np.ndarray, np.generic)) else value


def create_device_function(function, prefix=""):
    def call_function(*arguments, **keywords):
        used_functions.add(prefix + function.__name__)
        traffic["array operations"] += 1
        keywords = {name: unwrap_storage(value) for name, value in keywords.items()}
        return wrap_storage(function(*unwrap_storage(arguments), **keywords))

    return call_function


class DeviceArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, storage):
        self.storage = storage

    def __array__(self, *arguments, **keywords):
        raise TypeError("a device array was converted implicitly")

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        if method != "__call__" or set(keywords) - {"out", "dtype"}:
            return NotImplemented
        return create_device_function(ufunc)(*inputs, **keywords)

    def __array_function__(self, function, types, arguments, keywords):
        prefix = "linalg." if "linalg" in function.__module__ else ""
        return create_device_function(function, prefix)(*arguments, **keywords)

    def __getattr__(self, name):
        if name.startswith("_") or name == "storage":
            raise AttributeError(name)
        value = getattr(self.storage, name)
        return create_device_function(value, "ndarray.") if callable(value) else wrap_storage(value)

    def __getitem__(self, index):
        return wrap_storage(self.storage[unwrap_storage(index)])

    def __setitem__(self, index, value):
        self.storage[unwrap_storage(index)] = unwrap_storage(value)

    def __len__(self):
        return len(self.storage)

    def __iter__(self):
        return map(wrap_storage, self.storage)

    def __float__(self):
        return float(self.get())

    def __bool__(self):
        return bool(self.get())

    def get(self):
        traffic.update({"synchronisations": 1, "bytes to host": self.storage.nbytes})
        return self.storage.copy()


def copy_to_device(values, dtype=None):
    if isinstance(values, DeviceArray):
        return DeviceArray(np.asarray(values.storage, dtype))
    storage = np.array(values, dtype)
    traffic["bytes to device"] += storage.nbytes
    return DeviceArray(storage)


_ARRAY_MODULE = SimpleNamespace(
    ndarray=DeviceArray,
    asarray=copy_to_device,
    **{name: create_device_function(getattr(np, name)) for name in ("full", "matmul", "zeros")},
    empty=lambda shape, dtype: DeviceArray(np.full(shape, np.nan, dtype)),
)
_FFT_MODULE = SimpleNamespace(
    **{
        name: create_device_function(getattr(scipy.fft, name), "fft.")
        for name in ("fft", "fftn", "ifftn", "ifft", "irfft", "irfftn", "rfft", "rfftn")
    }
)


def count_values(arguments):
    return sum(map(np.size, arguments))


@dataclass(frozen=True)
class StrictBackend(Backend):
    free_bytes: int = 2**30
    block_size = 2**25
    name = "Strict device"
    xp = _ARRAY_MODULE
    fft = _FFT_MODULE

    def get_free_bytes(self):
        return self.free_bytes

    def launch_kernel(self, dispatcher, arguments):
        """Run the CPU's kernel. Host arrays are copied, so writes to them are lost as on a GPU."""
        traffic["launches"] += 1
        arguments = unwrap_storage(
            [copy_to_device(a) if isinstance(a, np.ndarray) else a for a in arguments]
        )
        key = dispatcher, tuple(map(dispatcher.typeof_pyval, arguments))
        if key not in launched_kernels or count_values(arguments) < count_values(
            launched_kernels[key]
        ):
            launched_kernels[key] = [
                a.copy() if isinstance(a, np.ndarray) else a for a in arguments
            ]
        dispatcher(*arguments)
