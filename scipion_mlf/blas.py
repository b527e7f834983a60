"""The choice of OpenBLAS's kernels, which has to precede the import of NumPy."""

import os
from contextlib import suppress
from pathlib import Path

# By OpenBLAS's name, fastest first: the processor flags that its kernels need.
_REQUIRED_FLAGS = {
    "SkylakeX": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    "Haswell": {"avx2", "fma"},
}


def select_blas_kernels() -> None:
    """Choose by instruction set, unless OPENBLAS_CORETYPE is set.

    OpenBLAS chooses by processor model. The release in the NumPy that Scipion pins takes newer
    models, such as Zen 5, for generic ones, which makes the global search four times slower.
    """
    with suppress(OSError):
        flags = set(Path("/proc/cpuinfo").read_text().split())
        for name, required in _REQUIRED_FLAGS.items():
            if required <= flags:
                os.environ.setdefault("OPENBLAS_CORETYPE", name)
