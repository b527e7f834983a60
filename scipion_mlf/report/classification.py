"""report.html of the 2D and 3D classifications."""

from __future__ import annotations

import shlex
from pathlib import Path
from typing import Any, Mapping

from ..algorithms.backend.kernels import Array
from . import statistics
from .charts import Chart
from .html import render_template
from .members import Members
from .next_steps import list_classification_steps
from .summaries import Report, format_classification_findings, get_good_classes, has_motion_analysis
from .thumbnails import create_gallery_tiles


def render_classification_page(
    report: Report,
    directory: Path,
    class_images: Array,
    members: Mapping[int, Members],
    viewer: dict[str, Any] | None = None,
) -> str:
    """Render the page of the run in `directory`.

    `class_images` (K, N, N) are the averages, or projections of the maps. `members` are by class
    number, and `viewer` has the maps of a 3D classification.
    """
    return render_template(
        "classes",
        report,
        summary=" ".join(format_classification_findings(report)),
        next_steps=list_classification_steps(report, directory),
        has_motion_analysis=has_motion_analysis(report),
        viewer=viewer,
        tiles=create_gallery_tiles(report["classes"], class_images),
        members=members,
        quoted_directory=shlex.quote(str(directory.absolute())),
        chart_groups=_create_chart_groups(report),
    )


def _create_chart_groups(report: Report) -> dict[str, list[Chart]]:
    """Create those of `statistics.CLASSIFICATION_CHARTS` that apply to a run, by title."""
    classes = report["classes"]
    is_nested = any("/" in (entry["path"] or "") for entry in classes)
    has_parents = report["lineage"] and len(get_good_classes(report)) > 1
    has_hierarchy = (is_nested and not report["options"]["classes"]) or has_parents
    groups = {
        title: create_charts(report)
        for title, create_charts in statistics.CLASSIFICATION_CHARTS.items()
        if has_hierarchy or create_charts is not statistics.create_hierarchy_charts
    }
    return {title: charts for title, charts in groups.items() if charts}
