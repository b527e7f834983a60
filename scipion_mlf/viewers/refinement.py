"""The viewers of refinements, post-processings and selections."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from ..protocols import ProtMlfPostprocess, ProtMlfRefine, ProtMlfSelect
from ..report.summaries import Report, format_resolution
from .panels import Panel, PanelViewer, create_chart_panel, open_chimerax_script, require_finished
from .particles import MlfParticlesViewer


class MlfRefinementViewer(PanelViewer):
    """The sharpened maps, their FSC curves and local resolution, and the alignment's progress."""

    _label = "refinement viewer"
    _targets: ClassVar = [ProtMlfRefine, ProtMlfPostprocess]

    def _get_panels(self) -> dict[str, Panel]:
        from ..io.images import read_map
        from ..report.figures import draw_charts, plot_section_rows
        from ..report.local_resolution import plot_local_resolution
        from ..report.refinement import create_alignment_charts, create_resolution_charts
        from ..report.thumbnails import render_sections

        def plot_maps(output_directory: Path, report: Report) -> Any:
            directories = _list_map_directories(output_directory, report)
            volumes = (read_map(path / "map_sharpened.mrc")[0] for path in directories.values())
            return plot_section_rows(list(directories), list(map(render_sections, volumes)))

        def plot_resolution_maps(output_directory: Path, report: Report) -> Any:
            maps = {
                caption: [
                    read_map(path / f"{stem}.mrc")[0] for stem in ("local_resolution", "mask")
                ]
                for caption, path in _list_map_directories(output_directory, report).items()
            }
            return plot_local_resolution(maps, report["pixel_size"])

        def plot_curves(_: Path, report: Report) -> Any:
            require_finished(report)
            return draw_charts(create_resolution_charts(report))

        def open_maps(output_directory: Path, report: Report) -> None:
            require_finished(report)
            open_chimerax_script(output_directory)

        panels: dict[str, Panel] = {
            "Sharpened map slices": plot_maps,
            "FSC": plot_curves,
            "Local resolution": plot_resolution_maps,
        }
        if isinstance(self.protocol, ProtMlfRefine):
            panels["Alignment"] = create_chart_panel(create_alignment_charts)
        return {**panels, "Maps in ChimeraX": open_maps}


class MlfSelectionViewer(MlfParticlesViewer):
    """The images and defocus of the selected particles."""

    _targets: ClassVar = [ProtMlfSelect]


def _list_map_directories(output_directory: Path, report: Report) -> dict[str, Path]:
    """Return the directory of each map by its caption."""
    require_finished(report)
    return {
        f"Class {entry['number']}\n{_format_caption(entry)}": output_directory / entry["directory"]
        for entry in report.get("refined_classes", ())
    } or {_format_caption(report): output_directory}


def _format_caption(entry: Report) -> str:
    return format_resolution(entry).replace(" (", "\n(")
