"""The viewers of the jobs that assign classes."""

from __future__ import annotations

from functools import lru_cache, partial
from pathlib import Path
from typing import Any, ClassVar

from ..errors import InputError
from ..protocols import (
    ProtMlfClassify2D,
    ProtMlfClassify3D,
    ProtMlfCovariance,
    ProtMlfStream2D,
    ProtMlfSubtomograms,
)
from ..protocols.ab_initio import ProtMlfAbInitio
from ..protocols.classical import MlfClassicalProtocol
from ..protocols.classify import MlfStatesProtocol
from ..report.summaries import Report, get_good_classes
from .motion import create_motion_panels, launch_subset
from .panels import (
    Panel,
    PanelViewer,
    create_chart_panel,
    create_plot_panel,
    open_chimerax_script,
    open_in_chimerax,
    require_finished,
)


class MlfClassesViewer(PanelViewer):
    """Class galleries, maps and statistics of a finished or running classification."""

    _label = "classification viewer"
    _targets: ClassVar = [
        ProtMlfClassify2D,
        ProtMlfStream2D,
        ProtMlfClassify3D,
        ProtMlfAbInitio,
        ProtMlfSubtomograms,
    ]

    def _get_panels(self) -> dict[str, Panel]:
        from ..report import statistics, thumbnails

        panels: dict[str, Panel] = {
            f"Classes by {sort_by}": partial(self._show_gallery, sort_by)
            for sort_by in thumbnails.GALLERY_SORT_KEYS
        }
        is_3d = isinstance(self.protocol, MlfStatesProtocol)
        if is_3d:
            panels["Map slices"] = _plot_class_maps
            panels["Difference maps"] = _plot_class_differences
            panels["Maps in ChimeraX"] = _open_class_maps
            panels.update(create_motion_panels(self))
        for label, create_charts in statistics.CLASSIFICATION_CHARTS.items():
            if is_3d or create_charts is not statistics.create_view_charts:
                panels[label] = create_chart_panel(create_charts)
        return panels

    def _show_gallery(self, sort_by: str, output_directory: Path, report: Report) -> None:
        from ..io.results import read_class_maps
        from ..report.thumbnails import create_gallery_tiles
        from .galleries import GalleryWindow, ParticleWindow
        from .pages import RunMembers

        maps = read_class_maps(output_directory, report)
        # The particle table is read once, when members are first shown.
        read_members = lru_cache(partial(RunMembers, output_directory, len(maps[0]) == 1))

        def show_members(number: int) -> None:
            try:
                title = self._format_title(f"Class {number} (row: probability)")
                ParticleWindow(self.getTkRoot(), title, read_members().create_pages(number))
            except InputError as error:
                self.showInfo(str(error))

        is_finished = not report.get("unfinished")
        GalleryWindow(
            self.getTkRoot(),
            self._format_title(f"Classes by {sort_by}"),
            create_gallery_tiles(report["classes"], [item.mean(axis=0) for item in maps], sort_by),
            partial(self._create_subset, output_directory) if is_finished else None,
            show_members if is_finished else None,
        )

    def _create_subset(self, output_directory: Path, class_numbers: list[int]) -> str:
        """Launch Scipion's subset protocol on the given classes; return a status message."""
        if not class_numbers:
            return "Select at least one class."
        label = f"particles of {len(class_numbers)} class{'es' * (len(class_numbers) > 1)}"
        return launch_subset(self, output_directory, "outputClasses", class_numbers, label)


def _plot_class_maps(output_directory: Path, report: Report) -> Any:
    """Read the class maps and show their sections, through the voxel at which they differ most."""
    import numpy as np

    from ..io.results import read_class_maps
    from ..report import figures, thumbnails

    volumes = read_class_maps(output_directory, report)
    good_volumes = [volumes[entry["number"] - 1] for entry in get_good_classes(report)]
    voxel = thumbnails.find_peak_voxel(np.var(good_volumes, axis=0)) if good_volumes[1:] else None
    return figures.plot_class_sections(
        report, [thumbnails.compute_sections(volume, voxel) for volume in volumes]
    )


def _plot_class_differences(output_directory: Path, report: Report) -> Any:
    """Read the difference maps and show their sections."""
    from ..io.results import read_difference_maps
    from ..report import figures

    require_finished(report)
    if not any("difference_from" in entry for entry in report["classes"]):
        raise InputError("A difference map requires at least two good classes.")
    return figures.plot_difference_maps(report, read_difference_maps(output_directory, report))


def _open_class_maps(output_directory: Path, report: Report) -> None:
    from ..io.results import get_class_map_path

    require_finished(report)
    numbers = [entry["number"] for entry in get_good_classes(report)]
    paths = [get_class_map_path(output_directory, number) for number in numbers]
    open_chimerax_script(output_directory, paths)


class MlfToolViewer(MlfClassesViewer):
    """Class averages, eigenimages, spectra, coordinates or dendrogram, depending on the job."""

    _label = "viewer"
    _targets: ClassVar = [MlfClassicalProtocol]

    def _get_panels(self) -> dict[str, Panel]:
        from ..io.results import read_classical_results
        from ..report.classical import TileGrid, select_figures
        from ..report.figures import draw_charts, plot_tiles

        def plot_figure(create_figure: Any, output_directory: Path, report: Report) -> Any:
            figure = create_figure(report, read_classical_results(output_directory, report))
            return plot_tiles(*figure) if isinstance(figure, TileGrid) else draw_charts(figure)

        report = self.protocol.getReport() if self.protocol else None
        figures = select_figures(report) if report else {}
        panels: dict[str, Panel] = {
            title: partial(plot_figure, create_figure) for title, create_figure in figures.items()
        }
        if "Class averages" in figures:
            panels["Select classes"] = partial(self._show_gallery, "size")
        return panels


class MlfCovarianceViewer(MlfClassesViewer):
    """Eigenvolumes, latent coordinates, the volume series and the classes."""

    _label = "covariance viewer"
    _targets: ClassVar = [ProtMlfCovariance]

    def _get_panels(self) -> dict[str, Panel]:
        from ..io.results import read_variability
        from ..report import variability

        plots = {
            "Eigenvalues and latent coordinates": variability.plot_eigenvalues_and_coordinates,
            "Eigenvolume slices": variability.plot_eigenvolume_sections,
            "Volume series": variability.plot_volume_series,
        }
        return {
            **{label: create_plot_panel(plot, read_variability) for label, plot in plots.items()},
            "Volume series in ChimeraX": _open_volume_series,
            **create_motion_panels(self),
            "Classes by size": partial(self._show_gallery, "size"),
            "Map slices": _plot_class_maps,
            "Difference maps": _plot_class_differences,
        }


def _open_volume_series(output_directory: Path, _: Report) -> None:
    open_in_chimerax(sorted(output_directory.glob("series_*.mrc")))
