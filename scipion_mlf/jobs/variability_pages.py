"""The report.html of the variance and covariance jobs, from the files that they have written."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..io.motion import POSITIONS_FILE, list_trajectory_maps
from ..io.results import COORDINATES_FILE
from ..report.covariance_charts import create_component_charts, create_landscape_chart
from ..report.html import render_template
from ..report.map_viewer import MAX_PAGE_VOXELS, Coloring, create_map_viewer
from ..report.motion_summary import format_motion_summary
from ..report.next_steps import format_command
from ..report.summaries import Report, get_good_classes
from .pages import publish_maps, read_class_display_map, read_display_map

_MAX_EIGENVOLUME_COUNT = 4


def create_variance_page(directory: Path, report: Report) -> str:
    caption = "The consensus map. Red marks significant variance."
    item = read_display_map(directory, "Map", "map.mrc", "significance.mrc", caption)
    assert item.overlay is not None
    item = replace(item, overlay=np.maximum(item.overlay, 0))
    coloring = Coloring("Variance", "σ", min_threshold=report["level"])
    viewer = publish_maps(directory, report, [item], coloring=coloring)
    arguments = "--focus", directory.absolute() / "focus.mrc", "--out", "covariance"
    command = format_command("covariance", Path(report["input"]), *arguments)
    next_steps = [("Find what varies there.", command)] if report["peaks"] else []
    return render_template("variance", report, viewer=viewer, next_steps=next_steps)


def create_covariance_page(directory: Path, report: Report) -> str:
    motion = report["motion"]
    significant = [entry["number"] for entry in report["components"] if entry["significant"]]
    paths = list_trajectory_maps(directory) if motion else sorted(directory.glob("series_???.mrc"))
    frames = (
        read_display_map(directory, f"Map {n} of {len(paths)}", path.name)
        for n, path in enumerate(paths, 1)
    )
    movie = publish_maps(directory, report, frames, is_movie=True, max_voxels=MAX_PAGE_VOXELS // 2)

    def create_viewer(maps: Any, **settings: Any) -> dict[str, Any]:
        sizes = report["pixel_size"], report["diameter"]
        return create_map_viewer(maps, *sizes, max_voxels=MAX_PAGE_VOXELS // 4, **settings)

    eigenvolumes = (
        read_display_map(directory, f"Component {n}", "map.mrc", f"eigenvolume_{n:03d}.mrc")
        for n in significant[:_MAX_EIGENVOLUME_COUNT] or [1]
    )
    classes = get_good_classes(report)
    class_maps = (read_class_display_map(directory, entry) for entry in classes)
    labels = np.load(directory / "posteriors.npy").argmax(axis=1)
    return render_template(
        "covariance",
        report,
        significant_count=len(significant),
        motion_lines=motion and format_motion_summary(motion),
        landscape=motion and create_landscape_chart(motion, np.load(directory / POSITIONS_FILE)),
        movie=movie,
        charts=create_component_charts(report, np.load(directory / COORDINATES_FILE), labels),
        eigenvolume_viewer=create_viewer(eigenvolumes, coloring=Coloring("Eigenvolume")),
        class_viewer=classes and create_viewer(class_maps),
    )
