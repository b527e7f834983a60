"""The commands that a report recommends, each as (purpose, shell command or "")."""

from __future__ import annotations

import shlex
from itertools import groupby
from pathlib import Path
from typing import Iterable

from .summaries import Report, get_good_classes, has_motion_analysis


def format_command(job: str, directory: Path, *arguments: object) -> str:
    """Return the shell command that runs `job` on the run in `directory`."""
    return shlex.join(["scipion-mlf", job, str(directory.absolute()), *map(str, arguments)])


def list_classification_steps(report: Report, directory: Path) -> list[tuple[str, str]]:
    """Return what to run after the 2D or 3D classification in `directory`."""
    good_classes = get_good_classes(report)
    if not good_classes:
        return [("Check the contrast, the pixel size and --diameter, and classify again.", "")]
    steps = []
    if not report["converged"] and report["options"].get("method", "mlf") == "mlf":
        steps.append(("To continue this run, repeat its command with more --iterations.", ""))
    selection = ["--from-class", *_format_ranges(entry["number"] for entry in good_classes)]
    options = report["options"]
    if report["job"] == "classify2d" and not options.get("helical"):
        arguments = *selection, "--diameter", f"{report['diameter']:g}", "--out", "states"
        purpose = "Find the 3D states of the good classes. Add --reference and --symmetry if known."
        steps.append((purpose, format_command("classify3d", directory, *arguments)))
    if report["job"] == "classify3d" and not options.get("expand"):
        purpose = "Refine each good class to a sharpened map with a gold-standard resolution."
        steps.append((purpose, format_command("refine", directory, "--out", "refined")))
        unresolved = [entry["number"] for entry in good_classes if entry.get("unresolved")]
        if unresolved and not (options.get("helix") or has_motion_analysis(report)):
            arguments = "--from-class", *_format_ranges(unresolved), "--out", "motion"
            command = format_command("covariance", directory, *arguments)
            steps.append(("Analyse the motion that remains within classes.", command))
    if len(good_classes) < len(report["classes"]):
        command = format_command("select", directory, "good.star", *selection)
        steps.append(("Write the particles of the good classes for another program.", command))
    return steps


def list_reconstruction_steps(directory: Path) -> list[tuple[str, str]]:
    half_maps = (str(directory.absolute() / f"map_half{half}.mrc") for half in (1, 2))
    command = shlex.join(["scipion-mlf", "postprocess", *half_maps, "--out", "sharpened"])
    return [("Mask and sharpen the map, and estimate its local resolution.", command)]


def _format_ranges(numbers: Iterable[int]) -> list[str]:
    """Return ["1-3", "5"] for 1, 2, 3 and 5."""
    runs = (
        [number for _, number in run]
        for _, run in groupby(enumerate(sorted(numbers)), lambda item: item[1] - item[0])
    )
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
