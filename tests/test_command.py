"""The command line, the HTML report, and the documentation of both."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from scipion_mlf.cli import build_parser, main
from scipion_mlf.io.run_report import read_report
from scipion_mlf.jobs import demo
from scipion_mlf.options import JOBS, Classify3dOptions
from scipion_mlf.options.reference import format_options_page

REPOSITORY_ROOT = Path(__file__).parents[1]


def test_tutorial_commands_give_the_documented_results(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tutorial = (REPOSITORY_ROOT / "docs/demo.md").read_text(encoding="utf-8")
    for command in re.findall(r"^scipion-mlf (.*)", tutorial, re.M):
        assert main(command.split()) == 0
    true_labels = demo.simulate_dataset(tmp_path / "ground_truth", 0)
    report = read_report(Path("demo"))
    assert [entry["junk"] for entry in report["classes"]] == [False, False, True]
    assert not report["warnings"]
    for run_name in ("demo", "predicted"):
        accuracy = np.mean(np.load(f"{run_name}/posteriors.npy").argmax(axis=1) == true_labels)
        assert accuracy > 0.95
        assert report["confidence"] == pytest.approx(accuracy, abs=0.03)
    assert len(read_report(Path("variance"))["peaks"]) == 1
    assert read_report(Path("compared"))["pairs"][0]["agreement"] > 0.98


def test_command_starts_without_importing_scipion_or_numpy():
    code = "import sys, scipion_mlf.cli as cli; cli.build_parser(); print(*sys.modules)"
    module_names = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"pwem", "pyworkflow", "numpy"} & set(module_names)


@pytest.mark.parametrize("job_name", JOBS)
def test_help_lists_every_flag(job_name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([job_name, "--help"])
    help_text = capsys.readouterr().out
    assert all(option.flag in help_text for option in JOBS[job_name].get_declarations())


def test_options_round_trip_through_the_command_line():
    options = Classify3dOptions(
        reference=["a b.mrc", "c.mrc"], symmetry=" d2", view_tilt=(50, 130), ignore_ctf=True
    )
    argv = ["classify3d", "particles.star", "--out", "output", *options.to_argv()]
    parsed = vars(build_parser().parse_args(argv))
    del parsed["job"], parsed["out"], parsed["inputs"]
    assert Classify3dOptions(**parsed) == options
    assert options.symmetry == "D2"


def test_options_page_matches_the_declarations():
    page = (REPOSITORY_ROOT / "docs/options.md").read_text(encoding="utf-8")
    assert page == format_options_page()


def test_every_documented_command_parses():
    paths = [REPOSITORY_ROOT / "README.rst", *REPOSITORY_ROOT.glob("docs/*.md")]
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    commands = re.findall(r"scipion-mlf ((?:demo|compare|\w+ \S+\.star).*)", text)
    assert len(commands) >= 4
    for command in commands:
        build_parser().parse_args(command.partition("`")[0].split())
