"""Run pickled launches in the CUDA simulator, which NUMBA_ENABLE_CUDASIM must select."""

import pickle
import sys
from importlib import import_module
from pathlib import Path

from scipion_mlf.algorithms.backend.cuda_kernels import translate_kernel

if __name__ == "__main__":
    path = Path(sys.argv[1])
    launches = pickle.loads(path.read_bytes())
    for module, name, arguments in launches:
        translate_kernel(getattr(import_module(module), name).dispatcher)[2, 3](*arguments)
    path.write_bytes(pickle.dumps(launches))
