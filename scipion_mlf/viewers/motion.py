"""The panels of a continuous motion, for every viewer whose job can find one."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, Sequence

from pwem.protocols import ProtUserSubSet

from ..errors import InputError
from ..io.motion import POSITIONS_FILE, find_motion_directory, list_trajectory_maps
from ..io.run_report import read_report
from ..protocols.base import MlfProtocol
from ..report.summaries import Report
from .panels import Panel, PanelViewer, open_in_chimerax


def create_motion_panels(viewer: PanelViewer) -> dict[str, Panel]:
    """Return the panels by label, or none if the viewer's run has found no motion."""
    output_directory = viewer.protocol.getResultsDirectory() if viewer.protocol else None
    directory = find_motion_directory(output_directory) if output_directory else None
    if directory is None:
        return {}
    return {
        "Landscape and region selection": partial(_show_landscape, viewer, directory),
        "Trajectory slices": lambda *_: _plot_trajectory(directory),
        "Trajectory in ChimeraX": lambda *_: open_in_chimerax(list_trajectory_maps(directory)),
    }


def _plot_trajectory(directory: Path) -> Any:
    from ..io.images import read_map
    from ..report.variability import plot_trajectory_sections

    return plot_trajectory_sections([read_map(path)[0] for path in list_trajectory_maps(directory)])


def _show_landscape(
    viewer: PanelViewer, directory: Path, output_directory: Path, _: Report
) -> None:
    import numpy as np

    from ..io.particles import COPY_LABEL, ParticleTable
    from ..report.covariance_charts import create_landscape_chart
    from ..report.figures import draw_charts
    from ..sets.inputs import ID
    from .landscape_window import LandscapeWindow

    report, columns = read_report(directory), ParticleTable(directory / "particles.star").columns
    if COPY_LABEL in columns and directory != output_directory:
        raise InputError("Run 3D covariance with symmetry expansion to select a region of copies.")
    ids = np.arange(len(columns)) + 1 if COPY_LABEL in columns else columns.parse_numbers(ID)
    good_numbers = [entry["number"] for entry in report["classes"] if not entry["junk"]]
    is_good = np.isin(columns.parse_numbers("rlnClassNumber"), good_numbers)
    ids, positions = ids[is_good].astype(int), np.load(directory / POSITIONS_FILE)[is_good]

    def create_subset(is_selected: Any) -> str:
        label = f"{is_selected.sum()} particles of a region"
        selected_ids = ids[is_selected].tolist()
        return launch_subset(viewer, output_directory, "outputGoodParticles", selected_ids, label)

    figure = draw_charts([create_landscape_chart(report["motion"], positions)])
    figure.set_size_inches(8, 6)
    title = viewer._format_title("Landscape")
    LandscapeWindow(viewer.getTkRoot(), title, figure, positions, create_subset)


def launch_subset(
    viewer: PanelViewer, output_directory: Path, output_name: str, ids: Sequence[int], label: str
) -> str:
    """Launch Scipion's subset protocol on the items `ids` of an output; return a status message.

    The subset of a set of classes is the set of their particles.
    """
    project = viewer.getProject()
    source: MlfProtocol = project.getProtocol(viewer.protocol.getObjId())
    if not source.isFinished() or source.getResultsDirectory() != output_directory:
        return "The outputs are not ready; open this window again."
    with NamedTemporaryFile("w", suffix=".txt", dir=project.getLogPath(), delete=False) as file:
        file.write("".join(f"{item_id} " for item_id in ids))
    subset = project.newProtocol(
        ProtUserSubSet,
        objLabel=label,
        sqliteFile=f"{Path(project.getLogPath(), Path(file.name).name)},",
        outputClassName=source.outputClasses.getImages().getClassName(),
    )
    subset.inputObject.set(source)
    subset.inputObject.setExtended(output_name)
    subset._useQueue.set(False)
    project.launchProtocol(subset)
    return f"Started as run {subset.getObjId()}."
