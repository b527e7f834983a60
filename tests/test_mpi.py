"""Under mpirun every job matches a single process, and a failure on one rank aborts all ranks."""

import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import mrcfile
import numpy as np
import pytest
from helpers import assert_same_results, read_posteriors, write_posed_variant
from hypothesis import given
from hypothesis import strategies as st

from scipion_mlf.cli import main
from scipion_mlf.ranks import Communicator
from scipion_mlf.tests.synthetic import (
    DIAMETER,
    simulate_occupancy,
    simulate_segments,
    simulate_subtomograms,
)

needs_mpi = pytest.mark.skipif(
    not (shutil.which("ompi_info") and find_spec("mpi4py")), reason="needs Open MPI and mpi4py"
)
RUN_COMMANDS_SCRIPT = """import sys; from scipion_mlf.cli import main
sys.exit(any(main(command.split()) for command in sys.argv[1:]))"""


def start_mpirun(rank_count, *commands):
    argv = [
        "mpirun",
        "--oversubscribe",
        "-np",
        str(rank_count),
        sys.executable,
        "-c",
        RUN_COMMANDS_SCRIPT,
    ]
    return subprocess.Popen(
        [*argv, *commands], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def wait_for_output(process):
    try:
        return process.communicate(timeout=600)[0]
    finally:
        process.terminate()


@pytest.fixture
def command(mixture):
    options = f"--reference {mixture.reference} --classes 2 --diameter {DIAMETER}"
    return f"classify3d {mixture.star} {options} --threads 1"


@given(st.integers(1, 20), st.lists(st.integers(0, 30), min_size=1, max_size=4))
def test_local_slices_cover_every_item_once_and_in_order(rank_count, sizes):
    groups = [
        [(group_index, item) for item in range(size)] for group_index, size in enumerate(sizes)
    ]
    concatenated = [
        item
        for rank in range(rank_count)
        for group_index, items in enumerate(groups)
        for item in Communicator(rank, rank_count).get_local_slice(items, group_index, len(groups))
    ]
    assert concatenated == [item for items in groups for item in items]


@needs_mpi
def test_two_ranks_resume_a_run_to_a_bitwise_identical_result(
    classify_mixture, finished_run, command, tmp_path
):
    classify_mixture(tmp_path, iterations=2)
    output = wait_for_output(start_mpirun(2, f"{command} --out {tmp_path}"))
    assert output.count("Iteration 3:") == 1, output
    assert_same_results(tmp_path, finished_run)


@needs_mpi
def test_every_job_on_three_ranks_matches_a_single_process(mixture, finished_run, tmp_path, rng):
    """Three ranks split the four folds unevenly, which changes the rounding of sums."""
    star_path = write_posed_variant(mixture, tmp_path)
    diameter = f"--diameter {DIAMETER}"
    reference = f"--reference {mixture.reference} {diameter}"
    volumes = simulate_subtomograms(tmp_path / "volumes", rng, mixture.states, 24)
    helix = simulate_segments(tmp_path / "helix", rng, [65], 12, 5).star
    sites = simulate_occupancy(tmp_path / "sites", rng, rng.random((200, 4)) < 0.4, size=10)
    jobs = {
        "volumes": f"classify-subtomograms {volumes.star} {reference} --classes 2 --iterations 5",
        "helix": f"classify3d {helix} --helix 65 6 --helix-search 1 --classes 1 --iterations 1",
        "auto": f"classify3d {star_path} {reference}",
        "2d": f"classify2d {star_path} {diameter} --classes 3 --iterations 2",
        "2007": f"classify2d {star_path} {diameter} --classes 3 --iterations 2 --method mlf-2007",
        "predict": f"predict {star_path} --run {finished_run}",
        "map": f"reconstruct {star_path} {diameter}",
        "variance": f"variance {star_path} {diameter}",
        "bootstrap": f"variance {star_path} {diameter} --method bootstrap --resamples 50",
        "covariance": f"covariance {star_path} {diameter} --components 1",
        "occupancy": f"occupancy {sites.posed} {diameter} --focus {sites.mask} --symmetry D2",
        "cl2d": f"cl2d {star_path} {diameter} --classes 2 --iterations 1",
        "som": f"som {star_path} {diameter} --grid 2x2",
        "compare": f"compare {finished_run} {finished_run}",
    }
    stochastic_jobs = "auto", "occupancy"  # rounding changes their later random draws
    template = "{} --threads 1 --out {}"
    process = start_mpirun(
        3, *(template.format(job, tmp_path / "3" / name) for name, job in jobs.items())
    )
    output = wait_for_output(process)
    assert process.returncode == 0, output
    for name, job in jobs.items():
        serial, parallel = tmp_path / "1" / name, tmp_path / "3" / name
        assert main(template.format(job, serial).split()) == 0
        assert {path.name for path in serial.iterdir()} == {
            path.name for path in parallel.iterdir()
        }
        if (serial / "posteriors.npy").exists():
            labels = [read_posteriors(directory).argmax(axis=1) for directory in (serial, parallel)]
            assert np.mean(labels[0] == labels[1]) >= 0.99, name
        for path in serial.glob("*.mrc*"):
            expected = mrcfile.read(path)
            actual = mrcfile.read(parallel / path.name)
            tolerance = (0.2 if name in stochastic_jobs else 0.02) * expected.std()
            if path.match("class*_half?.*"):
                # Unfiltered maps magnify one changed assignment, so their noise sets the scale.
                # Losing one rank's particles would give 0.5 of the difference between the halves.
                halves = (path.with_name(f"{path.stem[:-1]}{half}{path.suffix}") for half in (1, 2))
                first, second = map(mrcfile.read, halves)
                tolerance = 0.35 * np.std(first - second)
            assert np.std(expected - actual) <= tolerance, path


@needs_mpi
def test_error_on_the_root_rank_is_printed_once(finished_run, command, tmp_path):
    output_directory = shutil.copytree(finished_run, tmp_path / "out")
    process = start_mpirun(2, f"{command} --seed 1 --out {output_directory}")
    assert wait_for_output(process).count("contains another run, which differs in seed") == 1
    assert process.returncode == 2


@needs_mpi
def test_failure_of_one_rank_aborts_all_ranks_with_its_message(command, tmp_path):
    process = start_mpirun(2, f"{command} --out {tmp_path}")
    while process.poll() is None and not (tmp_path / "checkpoint.npz").exists():
        time.sleep(0.01)
    children = subprocess.check_output(["pgrep", "-P", str(process.pid)], text=True).split()
    environments = {int(pid): Path(f"/proc/{pid}/environ").read_bytes() for pid in children}
    (second_rank_pid,) = (pid for pid, text in environments.items() if b"WORLD_RANK=1" in text)
    os.kill(second_rank_pid, signal.SIGTERM)
    assert "scipion-mlf: stopped; the same command resumes the run (rank 1, on" in wait_for_output(
        process
    )
    assert process.returncode == 143
    assert not (tmp_path / "report.json").exists()
