"""select writes exactly the rows that its criteria describe."""

import json

import numpy as np
import pytest
from helpers import read_columns, read_posteriors

import scipion_mlf
from scipion_mlf.cli import main
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.stacks import ImageStacks


def read_row_indices(path):
    return ImageStacks(ParticleTable(path).columns).section_indices


@pytest.mark.parametrize("suffix", [".star", ".cs"])
def test_class_and_probability_select_rows(suffix, finished_run, tmp_path):
    path = tmp_path / f"subset{suffix}"
    argv = [
        "select",
        str(finished_run),
        str(path),
        "--from-class",
        "2",
        "--min-probability",
        "0.99999",
    ]
    assert main(argv) == 0
    posteriors = read_posteriors(finished_run)
    expected = np.flatnonzero(posteriors[:, 1].astype(float).round(6) >= 0.99999)
    assert 0 < len(expected) < np.sum(posteriors.argmax(axis=1) == 1)
    np.testing.assert_array_equal(read_row_indices(path), expected)


def test_junk_is_taken_from_the_report(finished_run, tmp_path):
    scipion_mlf.select(finished_run, tmp_path / "particles.star")
    assert read_columns(tmp_path / "particles.star").keys() == read_columns(finished_run).keys()
    with pytest.raises(scipion_mlf.InputError, match=r"no report\.json beside it marks junk"):
        scipion_mlf.select(tmp_path, tmp_path / "good.star", exclude_junk=True)
    report = json.loads((finished_run / "report.json").read_text())
    report["classes"][0]["junk"] = True
    (tmp_path / "report.json").write_text(json.dumps(report))
    result = scipion_mlf.select(tmp_path, tmp_path / "good.star", exclude_junk=True)
    expected = np.flatnonzero(read_posteriors(finished_run).argmax(axis=1) == 1)
    np.testing.assert_array_equal(read_row_indices(result.path), expected)
    with pytest.raises(scipion_mlf.InputError, match=r"none of the .* particles is selected"):
        scipion_mlf.select(tmp_path, tmp_path / "none.star", from_class=1, exclude_junk=True)
    with pytest.raises(scipion_mlf.InputError, match="would be overwritten"):
        scipion_mlf.select(tmp_path, tmp_path / "good.star")


def test_probability_needs_a_classification(mixture, tmp_path):
    with pytest.raises(scipion_mlf.InputError, match="has no mlfClassProbability"):
        scipion_mlf.select(mixture.star, tmp_path / "subset.star", min_probability=0.5)
