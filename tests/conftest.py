"""Fixtures that the core tests share."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

import scipion_mlf
from scipion_mlf.tests.synthetic import DIAMETER, create_two_states, simulate_dataset

settings.register_profile("seeded", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("seeded")

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def mixture(tmp_path_factory):
    """A data set of 600 particles, about half of which have a ligand."""
    rng = np.random.default_rng(1)
    return simulate_dataset(tmp_path_factory.mktemp("mixture"), rng, create_two_states(rng))


@pytest.fixture(scope="session")
def classify_mixture(mixture):
    """Return a function that runs classify3d, by default on `mixture` with two classes."""

    def run_classification(output_directory, star_path=mixture.star, **options):
        defaults = {"reference": mixture.reference, "classes": 2, "diameter": DIAMETER}
        return scipion_mlf.classify3d(star_path, output_directory, **{**defaults, **options})

    return run_classification


@pytest.fixture(scope="session")
def finished_run(classify_mixture, tmp_path_factory):
    """The output directory of the default classification of `mixture`. Tests only read it."""
    directory = tmp_path_factory.mktemp("finished_run")
    classify_mixture(directory)
    return directory


@pytest.fixture
def shared_data():
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("needs the public data in ../shared")
    return SHARED_DIRECTORY / "data"


@pytest.fixture
def run_relion():
    """Return a function that runs a RELION command in a directory and returns its output."""
    if not shutil.which("relion_reconstruct"):
        pytest.skip("needs RELION's programs")

    def run_program(command, directory):
        process = subprocess.run(command.split(), cwd=directory, capture_output=True, text=True)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_program
