"""Runs are deterministic, resumable, and confined to their own output directory."""

import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import assert_same_results, read_dataset_images, read_posteriors, write_variant

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.io.run_lock import lock_output_directory
from scipion_mlf.tests.synthetic import (
    DIAMETER,
    create_two_states,
    simulate_dataset,
    symmetrize_phantom,
)


def test_result_is_independent_of_the_thread_count(classify_mixture, finished_run, tmp_path):
    classify_mixture(tmp_path, threads=1)
    assert_same_results(tmp_path, finished_run)


def test_different_seed_changes_the_result(classify_mixture, finished_run, tmp_path):
    classify_mixture(tmp_path, seed=1)
    assert not np.array_equal(read_posteriors(tmp_path), read_posteriors(finished_run))


def test_run_with_an_iteration_limit_resumes_to_the_same_result(
    classify_mixture, finished_run, tmp_path
):
    for max_iterations in (1, 7):
        assert (
            len(classify_mixture(tmp_path, iterations=max_iterations)["iterations"])
            == max_iterations
        )
        assert read_posteriors(tmp_path).shape == (600, 2)
    classify_mixture(tmp_path)
    assert_same_results(tmp_path, finished_run)


def test_symmetric_run_resumes_to_the_same_result(classify_mixture, tmp_path, rng):
    dataset = simulate_dataset(
        tmp_path / "input", rng, [symmetrize_phantom(create_two_states(rng)[0], "D2")], 200
    )
    options = {"reference": dataset.reference, "symmetry": "D2", "classes": 1}
    for directory, iteration_limits in ("uninterrupted", [4]), ("resumed", [2, 4]):
        for max_iterations in iteration_limits:
            classify_mixture(
                tmp_path / directory, dataset.star, iterations=max_iterations, **options
            )
    assert_same_results(tmp_path / "uninterrupted", tmp_path / "resumed")


def test_2d_run_resumes_to_the_same_result(mixture, tmp_path):
    for directory, iteration_limits in ("uninterrupted", [10]), ("resumed", [2, 10]):
        for max_iterations in iteration_limits:
            scipion_mlf.classify2d(
                mixture.star, tmp_path / directory, classes=4, iterations=max_iterations
            )
    assert_same_results(tmp_path / "uninterrupted", tmp_path / "resumed")


@pytest.mark.parametrize(
    ("signal_number", "expected_status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 143)]
)
def test_killed_command_resumes_to_the_same_result(
    mixture, finished_run, tmp_path, signal_number, expected_status
):
    options = f"--reference {mixture.reference} --classes 2 --diameter {DIAMETER} --out {tmp_path}"
    command = [sys.executable, "-m", "scipion_mlf", "classify3d", mixture.star, *options.split()]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "checkpoint.npz").exists():
            time.sleep(0.01)
        process.send_signal(signal_number)
    assert process.returncode == expected_status
    assert "Resuming" in subprocess.check_output(command, text=True)
    assert_same_results(tmp_path, finished_run)


def test_different_run_is_rejected_and_the_output_directory_is_unchanged(
    classify_mixture, mixture, finished_run, tmp_path
):
    output_directory = Path(shutil.copytree(finished_run, tmp_path / "out"))
    other_images = write_variant(mixture, tmp_path / "other", read_dataset_images(mixture)[::-1])
    assert other_images.read_bytes() == mixture.star.read_bytes()
    inverted_images = write_variant(mixture, tmp_path / "inverted", -read_dataset_images(mixture))
    for changes, cause in (
        ({"classes": 3}, "classes"),
        ({"star_path": other_images}, "particles"),
        ({"star_path": inverted_images}, "images"),
    ):
        with pytest.raises(InputError, match=f"another run, which differs in {cause}"):
            classify_mixture(output_directory, **changes)
    assert_same_results(output_directory, finished_run)


def test_moved_project_has_the_same_run_identity(classify_mixture, mixture, finished_run, tmp_path):
    output_directory = Path(shutil.copytree(finished_run, tmp_path / "out"))
    classify_mixture(
        output_directory,
        write_variant(mixture, tmp_path),
        reference=shutil.copy(mixture.reference, tmp_path),
    )
    assert_same_results(output_directory, finished_run)


@pytest.mark.parametrize("job", ["classify2d", "reconstruct", "msa", "compare"])
def test_repeating_a_finished_job_writes_nothing(finished_run, tmp_path, job):
    def get_file_states():
        return {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path in tmp_path.iterdir()}

    inputs = [finished_run] * 2 if job == "compare" else finished_run
    options = {"classes": 2, "iterations": 2} if job == "classify2d" else {}
    report = getattr(scipion_mlf, job)(inputs, tmp_path, **options)
    before = get_file_states()
    assert getattr(scipion_mlf, job)(inputs, tmp_path, **options) == json.loads(json.dumps(report))
    assert get_file_states() == before


def test_rejection_after_locking_leaves_no_directory(tmp_path):
    with pytest.raises(InputError, match="late"), lock_output_directory(
        tmp_path / "out", {"job": "first"}
    ):
        raise InputError("late")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("text", ['{"job": "classify3d", "inp', "[1, 2]", '{"tests": 3}', "\xff"])
def test_foreign_or_truncated_report_is_reported_or_ignored(mixture, finished_run, tmp_path, text):
    run_directory = Path(shutil.copytree(finished_run, tmp_path / "run"))
    (run_directory / "report.json").write_text(text, encoding="latin-1")
    with pytest.raises(InputError, match=r"report\.json: is truncated"):
        scipion_mlf.predict(mixture.star, tmp_path / "out", run=run_directory)
    assert (
        scipion_mlf.convert(run_directory / "particles.star", tmp_path / "a.mrcs")["particles"]
        == 600
    )


def test_input_is_never_overwritten(classify_mixture, mixture, tmp_path):
    with pytest.raises(InputError, match=r"particles\.star there would be overwritten"):
        classify_mixture(tmp_path, write_variant(mixture, tmp_path))


def test_locked_output_directory_is_rejected(classify_mixture, finished_run, tmp_path):
    # The identity is verified before the lock, so the lock must belong to the same run.
    identity = json.loads((finished_run / "run.json").read_text())
    del identity["format"]
    with lock_output_directory(tmp_path, identity), pytest.raises(InputError, match="in progress"):
        classify_mixture(tmp_path)


def test_damaged_checkpoint_is_reported(classify_mixture, finished_run, tmp_path):
    output_directory = Path(shutil.copytree(finished_run, tmp_path / "out"))
    (output_directory / "report.json").unlink()
    (output_directory / "checkpoint.npz").write_bytes(
        (finished_run / "checkpoint.npz").read_bytes()[:5000]
    )
    with pytest.raises(InputError, match=r"checkpoint\.npz: is damaged"):
        classify_mixture(output_directory)


def test_format_1_run_resumes(tmp_path):
    """`format_1` contains 100 simulated images of two shapes, and a run of two iterations."""
    stored = Path(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "stored"))
    stored_scalars = np.load(stored / "run/checkpoint.npz")["scalars"]
    report = scipion_mlf.classify2d(stored / "particles.star", stored / "run", classes=2)
    assert (
        report["iterations"][1]["log_likelihood"]
        == json.loads(str(stored_scalars))["history"][1]["log_likelihood"]
    )
    agreement = np.mean(read_posteriors(stored / "run").argmax(axis=1) == np.arange(100) % 2)
    assert max(agreement, 1 - agreement) > 0.95
    assert json.loads((stored / "run/run.json").read_text())["format"] == 2
