"""report.html of the prediction, reconstruction, conical tilt and comparison jobs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from .charts import create_fsc_chart
from .html import render_template
from .next_steps import format_command, list_reconstruction_steps
from .statistics import create_class_charts
from .summaries import Report


def render_prediction_page(report: Report) -> str:
    """Render the page of a prediction."""
    return render_template("predict", report, charts=create_class_charts(report))


def render_reconstruction_page(report: Report, directory: Path, viewer: dict[str, Any]) -> str:
    """Render the page of the reconstruction in `directory`, whose map is in `viewer`."""
    return render_template(
        "reconstruct",
        report,
        next_steps=list_reconstruction_steps(directory),
        viewer=viewer,
        fsc_chart=create_fsc_chart({"": report["fsc"]}, report["box"], report["pixel_size"]),
    )


def render_conical_tilt_page(report: Report, directory: Path, viewer: dict[str, Any]) -> str:
    """Render the page of the random conical tilt in `directory`, whose maps are in `viewer`."""
    command = format_command("classify-subtomograms", directory / "volumes.star", "--out", "merged")
    next_steps = [("Align and merge the maps, which fills their missing cones.", command)]
    return render_template("conical_tilt", report, next_steps=next_steps, viewer=viewer)


def render_comparison_page(report: Report) -> str:
    """Render the consensus classes and the contingency table of each pair of runs."""
    return render_template("compare", report)
