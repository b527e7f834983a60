"""The report.html of jobs whose maps are read back from the output directory, one at a time.

Each function runs on the root rank, after the job has written its maps and tables.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterable

import numpy as np

from ..algorithms.imaging.poses import Poses
from ..io.files import write_text
from ..io.images import read_map
from ..io.results import get_class_map_path, read_class_maps
from ..report.chimerax import CHIMERAX_SCRIPT, format_chimerax_script
from ..report.classification import render_classification_page
from ..report.map_viewer import DisplayMap, create_map_viewer
from ..report.members import sample_members
from ..report.page import render_conical_tilt_page, render_reconstruction_page
from ..report.summaries import (
    Report,
    ReportEntry,
    format_class_details,
    format_resolution,
    get_good_classes,
)
from .job_input import JobInput

_MAX_MEMBERS_PER_CLASS = 24
_MAX_MEMBERS_PER_PAGE = 800  # about 1 MB


def publish_maps(
    directory: Path, report: Report, maps: Iterable[DisplayMap], **settings: Any
) -> dict[str, Any]:
    """Write the ChimeraX script of `maps`, and return their `create_map_viewer` with `settings`."""
    options = report["options"]
    diameter = None if options.get("helix") else report.get("diameter")
    viewer = create_map_viewer(maps, report["pixel_size"], diameter, **settings)
    write_text(directory / CHIMERAX_SCRIPT, format_chimerax_script(viewer))
    return viewer


def read_display_map(
    directory: Path, label: str, file_name: str, overlay_file_name: str = "", caption: str = ""
) -> DisplayMap:
    """Read a map and its optional overlay, whose file names are relative to `directory`."""
    overlay = read_map(directory / overlay_file_name)[0] if overlay_file_name else None
    volume = read_map(directory / file_name)[0]
    return DisplayMap(label, volume, file_name, caption, overlay, overlay_file_name)


def read_class_display_map(directory: Path, entry: ReportEntry) -> DisplayMap:
    """Read the map of a class, with its difference map if it has one."""
    number, caption, overlay_name = entry["number"], format_class_details(entry), ""
    if baseline_number := entry.get("difference_from"):
        overlay_name = get_class_map_path(directory, number, "difference").name
        caption += f". Red is gained and blue is lost, relative to class {baseline_number}."
    file_name = get_class_map_path(directory, number).name
    return read_display_map(directory, f"Class {number}", file_name, overlay_name, caption)


def create_classification_page(
    data: JobInput, directory: Path, report: Report, poses: Poses
) -> str:
    """Return the page of a 2D or 3D classification, whose particles have the final `poses`."""
    is_2d, viewer = report["job"] == "classify2d", None
    if not is_2d and (good_classes := get_good_classes(report)):
        good_classes.sort(key=lambda entry: -entry["share"])
        maps = (read_class_display_map(directory, entry) for entry in good_classes)
        viewer = publish_maps(directory, report, maps)
    images = np.array([volume.mean(axis=0) for volume in read_class_maps(directory, report)])
    member_count = min(_MAX_MEMBERS_PER_CLASS, -(-_MAX_MEMBERS_PER_PAGE // len(images)))
    posteriors = np.load(directory / "posteriors.npy")
    members = sample_members(data.particles, poses, posteriors, member_count, rotates=is_2d)
    return render_classification_page(report, directory, images, members, viewer)


def create_conical_tilt_page(directory: Path, report: Report) -> str:
    maps = (
        read_display_map(
            directory,
            f"Class {entry['number']}",
            get_class_map_path(directory, entry["number"]).name,
            caption="{particles} pairs tilted by {tilt:.0f}°, ".format(**entry)
            + format_resolution(entry),
        )
        for entry in report["classes"]
    )
    return render_conical_tilt_page(report, directory, publish_maps(directory, report, maps))


def create_reconstruction_page(directory: Path, report: Report) -> str:
    viewer = publish_maps(directory, report, [read_display_map(directory, "Map", "map.mrc")])
    return render_reconstruction_page(report, directory, viewer)
