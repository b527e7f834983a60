"""The viewers of reconstructions, variance and occupancy maps, report-only jobs and volumes."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from pwem.objects import Volume
from pyworkflow.viewer import Viewer

from ..protocols import (
    ProtMlfCompare,
    ProtMlfConicalTilt,
    ProtMlfOccupancy,
    ProtMlfReconstruct,
    ProtMlfVariance,
)
from ..report.summaries import Report
from .panels import Panel, PanelViewer, create_plot_panel, open_chimerax_script, open_in_chimerax


class MlfMapsViewer(PanelViewer):
    """The maps of a reconstruction or of a variance analysis."""

    _label = "map viewer"
    _targets: ClassVar = [ProtMlfReconstruct, ProtMlfVariance]

    def _get_panels(self) -> dict[str, Panel]:
        from ..io.images import read_map
        from ..report.figures import plot_half_map_fsc, plot_map_sections
        from ..report.variability import plot_variance_sections

        is_variance = isinstance(self.protocol, ProtMlfVariance)
        file_names = ["map.mrc", "variance.mrc", "significance.mrc"] if is_variance else ["map.mrc"]

        def plot_maps(output_directory: Path, report: Report) -> Any:
            maps = [read_map(output_directory / name)[0] for name in file_names]
            if is_variance:
                return plot_variance_sections(report, *maps)
            return plot_map_sections(maps[0], pixel_size=report["pixel_size"])

        def open_maps(output_directory: Path, _: Report) -> None:
            open_chimerax_script(output_directory, [output_directory / name for name in file_names])

        panels: dict[str, Panel] = {"Map slices": plot_maps}
        if not is_variance:
            panels["FSC"] = create_plot_panel(plot_half_map_fsc)
        return {**panels, "Maps in ChimeraX": open_maps}


class MlfReportViewer(PanelViewer):
    """The HTML report of a comparison or of a random conical tilt."""

    _label = "report viewer"
    _targets: ClassVar = [ProtMlfCompare, ProtMlfConicalTilt]


class MlfVolumeViewer(Viewer):
    """Slices of a volume written by this plugin. Scipion's own volume viewer requires Xmipp."""

    _name = "Slices"
    _targets: ClassVar = [Volume]

    @classmethod
    def can_handle_this_instance(cls, instance: Volume) -> bool:
        return "_ProtMlf" in (instance.getFileName() or "")

    def _visualize(self, volume: Volume, **_: Any) -> list[Any]:
        from ..io.images import read_map
        from ..report.figures import plot_map_sections
        from .windows import FigureWindow

        path = Path(volume.getFileName())
        FigureWindow(self.getTkRoot(), path.name, plot_map_sections(read_map(path)[0]))
        return []


class MlfOccupancyViewer(PanelViewer):
    """Ligand amplitudes, occupied sites per particle, and the occupied and empty maps."""

    _label = "occupancy viewer"
    _targets: ClassVar = [ProtMlfOccupancy]

    def _get_panels(self) -> dict[str, Panel]:
        from ..io.results import read_occupancy
        from ..report.occupancy import plot_occupancy_histograms, plot_site_sections

        def open_maps(output_directory: Path, report: Report) -> None:
            stems = read_occupancy(output_directory, report)
            open_in_chimerax([output_directory / f"{stem}.mrc" for stem in stems])

        return {
            "Ligand amplitudes and occupied sites": create_plot_panel(plot_occupancy_histograms),
            "Map slices": create_plot_panel(plot_site_sections, read_occupancy),
            "Maps in ChimeraX": open_maps,
        }
