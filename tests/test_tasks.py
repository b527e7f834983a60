"""Under a real srun or mpirun without mpi4py, each distinct command runs exactly once."""

import os
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_same_results

from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.ranks import Launch, run_once
from scipion_mlf.tests.peptides import write_peptide
from scipion_mlf.tests.slurm import PROGRAMS, run_slurm_cluster
from scipion_mlf.tests.synthetic import DIAMETER

SRUN = "srun --partition=main --overcommit -n 4"
MPIRUN = "mpirun --oversubscribe -np 4"
WITHOUT_MPI4PY = """import sys
sys.modules["mpi4py"] = None
from scipion_mlf.cli import main
sys.exit(main())"""
COMMAND = shlex.join([sys.executable, "-c", WITHOUT_MPI4PY])
RUN_MESSAGE = "runs this command alone"


@pytest.fixture(scope="module")
def start_slurm():
    if not all(map(shutil.which, (*PROGRAMS, "srun"))):
        pytest.skip(f"needs srun, {', '.join(PROGRAMS)}")
    with run_slurm_cluster():
        yield


@pytest.fixture
def run_script(start_slurm, tmp_path):
    """Return a function that runs a shell script under a launcher, beside in.mrc."""
    write_mrc(tmp_path / "in.mrc", np.arange(512).reshape(8, 8, 8), 1.0)

    def run_under(launcher, script, expected_status=0):
        (tmp_path / "script").write_text(f"#!/bin/sh -e\n{script}\n")
        (tmp_path / "script").chmod(0o700)
        arguments = [*launcher.split(), "./script"]
        result = subprocess.run(
            arguments, cwd=tmp_path, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == expected_status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run_under


@pytest.mark.parametrize("launcher", [SRUN, MPIRUN])
def test_identical_tasks_run_each_command_once_and_in_order(run_script, tmp_path, launcher):
    script = f"{COMMAND} convert in.mrc a.mrc\n{COMMAND} convert a.mrc b.mrc\ntest -s b.mrc"
    assert run_script(launcher, script).count(RUN_MESSAGE) == 2
    assert set(os.listdir(tmp_path)) == {"script", "in.mrc", "a.mrc", "b.mrc"}


def test_compare_and_fit_residues_run_once(run_script, finished_run, tmp_path, rng):
    write_peptide(tmp_path, rng, "AKF")
    script = f"""{COMMAND} compare {finished_run} {finished_run} --out compared
        {COMMAND} fit-residues map.mrc --model fitted.pdb --out fit --memory 2"""
    assert run_script(SRUN, script).count("Done in") == 2


def test_classification_runs_once(run_script, mixture, finished_run, tmp_path):
    options = f"--reference {mixture.reference} --classes 2 --diameter {DIAMETER} --out out"
    output = run_script(SRUN, f"{COMMAND} classify3d {mixture.star} {options}")
    assert output.count("Iteration 1:") == 1
    assert_same_results(tmp_path / "out", finished_run)


def test_every_distinct_task_runs_in_every_launch(run_script, tmp_path):
    for _ in range(2):
        run_script(SRUN, f"exec {COMMAND} convert in.mrc $SLURM_PROCID.mrc")
        for task_index in range(4):
            (tmp_path / f"{task_index}.mrc").unlink()


def test_command_that_only_a_later_task_has_runs(run_script, tmp_path):
    run_script(SRUN, f"[ $SLURM_PROCID != 2 ] || {COMMAND} convert in.mrc out.mrc")
    assert (tmp_path / "out.mrc").exists()


def test_command_in_a_batch_script_of_several_tasks_runs(run_script, tmp_path):
    output_names = "a.mrc", "b.mrc"
    script = f"""{COMMAND} convert in.mrc a.mrc
        {SRUN} {sys.executable} -m scipion_mlf convert in.mrc b.mrc"""  # with mpi4py, without PMI
    run_script("sbatch --wait --partition=main --ntasks=2", script)
    assert all((tmp_path / name).exists() for name in output_names)


def test_error_is_printed_once_and_fails_every_task(run_script):
    output = run_script(SRUN, f"{COMMAND} convert absent.mrc out.mrc\necho continued", 2)
    assert output.count("scipion-mlf: ") == 1
    assert "continued" not in output


def test_real_slurm_variables_set_the_defaults(run_script):
    call = "get_resource_limits(RunOptions(), Communicator())"
    code = f"from scipion_mlf.jobs.resources import *; print(*{call})"
    command = shlex.join([sys.executable, "-c", code])
    launcher = "sbatch --wait --partition=main --ntasks=2 --mem=1000 --output=/dev/null"
    run_script(launcher, f"{command} >limits\nsrun {command} >>limits")
    limits = np.loadtxt(run_script("env", "cat limits").splitlines())
    np.testing.assert_allclose(limits[:, 1] * 1e9 / 2**20, [1000, 500, 500])
    assert limits[1:, 0].tolist() == [1, 1]


def test_task_that_dies_while_running_fails_the_others(tmp_path):
    with pytest.raises(SystemExit):
        run_once(Launch(2, 0, 2, "launch"), "command", tmp_path, sys.exit)
    assert run_once(Launch(2, 1, 2, "launch"), "command", tmp_path, pytest.fail) == 1
