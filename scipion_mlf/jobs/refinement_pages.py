"""The report.html of a refinement or a post-processing, with its maps read back from disk."""

from __future__ import annotations

from pathlib import Path

from ..report.map_viewer import LOCAL_RESOLUTION
from ..report.refinement import render_refinement_page
from ..report.summaries import Report, format_resolution
from .pages import publish_maps, read_display_map


def create_refinement_page(directory: Path, report: Report) -> str:
    """Return the page of one map, or the overview of several refined classes."""
    overlay = "local_resolution.mrc"
    if entries := report.get("refined_classes"):
        files = [
            (
                f"Class {entry['number']}",
                f"{entry['directory']}/map_sharpened.mrc",
                f"{entry['directory']}/{overlay}",
                f"{entry['particles']} particles, {format_resolution(entry)}",
            )
            for entry in entries
        ]
    else:
        files = [("Sharpened", "map_sharpened.mrc", overlay, format_resolution(report))]
        if report["job"] == "refine":
            files.append(("Unsharpened", "map.mrc", overlay, format_resolution(report)))
        files.append(("Mask", "mask.mrc", "", "The resolution is measured within this mask."))
    maps = (read_display_map(directory, *arguments) for arguments in files)
    viewer = publish_maps(directory, report, maps, coloring=LOCAL_RESOLUTION, shares_level=False)
    return render_refinement_page(report, viewer)
