"""Everything that release 1353bf2 offered to scripts still works. Additions are allowed.

released/runs.tar.xz holds 120 simulated particles of two states and two runs that the release made
of them with `RUN_OPTIONS`: `stopped` was interrupted after three iterations, `finished` was not.
"""

import json
import signal

import numpy as np
import pytest
from released_interface import (
    CASES,
    RELEASED_DIRECTORY,
    describe_commands,
    describe_functions,
    describe_outputs,
    run_case,
    write_inputs,
)

import scipion_mlf
from scipion_mlf.tests.snapshots import extract_archive, find_regressions

SNAPSHOT = json.loads((RELEASED_DIRECTORY / "interface.json").read_text(encoding="utf-8"))
SNAPSHOT["commands"]["covariance"]["--components"]["default"] = None  # changed from 4 to auto
RUN_OPTIONS = {"reference": "reference.mrc", "classes": 2, "diameter": 160}


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    write_inputs(directory := tmp_path_factory.mktemp("released"))
    handler = signal.getsignal(signal.SIGTERM)
    yield directory
    signal.signal(signal.SIGTERM, handler)  # The command's entry point replaces it.


@pytest.fixture
def stored_runs(tmp_path, monkeypatch):
    extract_archive(RELEASED_DIRECTORY / "runs.tar.xz", tmp_path)
    monkeypatch.chdir(tmp_path)


def compute_agreement_with_release(run_name):
    """Return the fraction of particles that are in the same class as in the run `finished`."""
    actual, expected = (np.load(f"{name}/posteriors.npy") for name in (run_name, "finished"))
    return np.mean(actual.argmax(axis=1) == expected.argmax(axis=1))


def test_comparison_reports_removals_and_changes_but_not_additions():
    expected = {"flag": {"choices": ["a", "b"], "default": 1}, "key names": "x y"}
    extended = {"flag": {"choices": ["a", "b", "c"], "default": 1}, "key names": "w x y", "new": 0}
    assert find_regressions(expected, extended) == []
    assert find_regressions(expected, {"flag": {"choices": ["b", "a"]}, "key names": "x"}) == [
        "/flag/default is missing",
        "/flag/choices is ['b', 'a'], expected ['a', 'b']",
        "/key names lacks y",
    ]


def test_commands_keep_their_flags_defaults_and_choices():
    assert find_regressions(SNAPSHOT["commands"], describe_commands()) == []


def test_python_functions_keep_their_positional_parameters():
    assert find_regressions(SNAPSHOT["functions"], describe_functions()) == []


@pytest.mark.parametrize("case", CASES)
def test_job_keeps_its_files_keys_and_columns(case, input_directory, monkeypatch):
    monkeypatch.chdir(input_directory)
    assert find_regressions(SNAPSHOT["outputs"][case], describe_outputs(run_case(case))) == []


def test_3d_run_stopped_by_the_release_resumes(stored_runs):
    with np.load("stopped/checkpoint.npz") as checkpoint:
        history = json.loads(str(checkpoint["scalars"]))["history"]
    report = scipion_mlf.classify3d("particles.star", "stopped", **RUN_OPTIONS)
    assert report["converged"]
    assert len(report["iterations"]) > len(history) == 3
    for actual, expected in zip(report["iterations"], history):
        assert actual["log_likelihood"] == expected["log_likelihood"]
    assert compute_agreement_with_release("stopped") > 0.95


def test_predict_accepts_a_run_finished_by_the_release(stored_runs):
    scipion_mlf.predict("particles.star", "predicted", run="finished")
    assert compute_agreement_with_release("predicted") > 0.95
