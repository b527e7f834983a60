"""The command runs from a read-only install, and in locales that are not UTF-8."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import scipion_mlf
from scipion_mlf.options import JOBS
from scipion_mlf.tests.peptides import write_peptide

PACKAGE_DIRECTORY = Path(scipion_mlf.__file__).parent
CACHE_VARIABLES = ("NUMBA_CACHE_DIR", "MPLCONFIGDIR", "XDG_CACHE_HOME", "XDG_CONFIG_HOME")


def run_command(arguments, directory, environment, expected_status=0):
    result = subprocess.run(arguments, cwd=directory, env=environment, capture_output=True)
    output = (result.stdout + result.stderr).decode("latin-1")
    assert result.returncode == expected_status, output
    assert "Traceback" not in output
    return output


def test_blas_kernels_follow_the_instruction_set(tmp_path):
    cpu_info = Path("/proc/cpuinfo")
    flags = cpu_info.read_text().split() if cpu_info.exists() else []
    if "avx2" not in flags:
        pytest.skip("needs an x86 processor with AVX2")
    code = (
        "from scipion_mlf.cli import main; main(['convert', 'absent.star', 'out.star']);"
        "import numpy, threadpoolctl; print(threadpoolctl.threadpool_info()[0]['architecture'])"
    )
    output = run_command([sys.executable, "-c", code], tmp_path, os.environ)
    assert ("SkylakeX" if "avx512vl" in flags else "Haswell") in output


@pytest.mark.parametrize("has_home", [True, False])
def test_read_only_install_runs_without_a_writable_home(tmp_path, rng, has_home):
    if subprocess.getstatusoutput(f"unshare -rm mount -t tmpfs none {tmp_path}")[0]:
        pytest.skip("needs a private mount namespace")
    install, temporary = tmp_path / "install", tmp_path / "temporary"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(PACKAGE_DIRECTORY, install / "scipion_mlf", ignore=ignore)
    temporary.mkdir()
    write_peptide(tmp_path, rng, "AKF")
    environment = {name: os.environ[name] for name in os.environ if name not in CACHE_VARIABLES}
    # expanduser leaves "~" as it is for a user who has neither HOME nor a passwd entry.
    home = str(install) if has_home else "~"
    environment.update(HOME=home, PYTHONPATH=str(install), TMPDIR=str(temporary))
    script = f"""mount --bind -o ro {install} {install} &&
        {sys.executable} -m scipion_mlf fit-residues map.mrc --model fitted.pdb --out out"""
    run_command(["unshare", "-rm", "sh", "-c", script], tmp_path, environment)
    assert (tmp_path / "out/report.html").exists()
    assert not list(tmp_path.rglob("*.nbi"))  # numba's cache
    assert not list(temporary.iterdir())


@pytest.fixture(scope="module", params=["C", "en_US.ISO-8859-1"])
def locale_environment(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("locales")
    command = f"localedef -i en_US -f ISO-8859-1 {directory}/{request.param}"
    if request.param != "C" and subprocess.getstatusoutput(command)[0]:
        pytest.skip("needs localedef and the locale sources")
    environment = {**os.environ, "LC_ALL": request.param, "LOCPATH": str(directory)}
    return {**environment, "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}


def test_every_help_text_prints(locale_environment, tmp_path):
    script = """import contextlib, sys
from scipion_mlf.cli import main
assert sys.stdout.encoding != "utf-8"
for job in sys.argv[1:]:
    with contextlib.suppress(SystemExit):
        main([job, "--help"])"""
    output = run_command([sys.executable, "-c", script, *JOBS], tmp_path, locale_environment)
    assert output.count("usage:") == len(JOBS)


@pytest.mark.parametrize("name", ["Å-β".encode(), b"\xc5"])
def test_non_ascii_paths_are_read_written_and_reported(locale_environment, tmp_path, rng, name):
    directory = tmp_path / os.fsdecode(name)
    directory.mkdir()
    write_peptide(directory, rng, "AKF")
    command = [sys.executable, "-m", "scipion_mlf", "fit-residues", directory / "map.mrc"]
    command += ["--out", directory / "out"]
    sphere = ["--sequence", "K", "--sphere", "900", "0", "0", "2"]
    assert run_command([*command, *sphere], tmp_path, locale_environment, 2).count("\n") == 1
    model = ["--model", directory / "fitted.cif"]
    assert "Done in" in run_command([*command, *model], tmp_path, locale_environment)


def test_classification_logs_and_draws_progress_on_a_terminal(
    locale_environment, mixture, tmp_path
):
    script = "import pty, sys; sys.exit(bool(pty.spawn(sys.argv[1:])))"
    command = [sys.executable, "-m", "scipion_mlf", "classify3d", mixture.star, "--out", "Å"]
    command += ["--reference", mixture.reference, "--classes", "1", "--iterations", "1"]
    output = run_command([sys.executable, "-c", script, *command], tmp_path, locale_environment)
    assert "Iteration 1:" in output
