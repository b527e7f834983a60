"""Create a temporary Scipion home, which must exist before pyworkflow is first imported."""

import atexit
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

SCIPION_HOME = Path(tempfile.mkdtemp(prefix="scipion_mlf_"))
atexit.register(shutil.rmtree, SCIPION_HOME, ignore_errors=True)
(SCIPION_HOME / "config").mkdir()
shutil.copy(Path(__file__).parent / "docs/hosts.conf", SCIPION_HOME / "config")
os.environ.update(
    SCIPION_HOME=str(SCIPION_HOME),
    SCIPION_USER_DATA=str(SCIPION_HOME / "user"),
    SCIPION_DOMAIN="pwem",
    SCIPION_NOTIFY="False",
    SCIPION_TEST_NOSYNC="True",
    OMPI_ALLOW_RUN_AS_ROOT="1",
    OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1",
    OMPI_MCA_mpi_yield_when_idle="1",  # busy waiting would starve concurrent tests
    # Scipion starts each run with the python3 that it finds on PATH.
    PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
)


class _SkippedScipionModule(pytest.Module):
    def collect(self):
        pytest.skip("needs Scipion, which runs on Python 3.8 to 3.12")


def pytest_pycollect_makemodule(module_path, parent):
    if module_path.parent == Path(__file__).parent / "scipion_mlf/tests" and not find_spec("pwem"):
        return _SkippedScipionModule.from_parent(parent, path=module_path)
    return None
