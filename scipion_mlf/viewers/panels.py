"""The base class of the protocol viewers, and the panels that they share."""

from __future__ import annotations

import webbrowser
from functools import partial
from pathlib import Path
from shutil import which
from subprocess import Popen
from typing import Any, Callable, Sequence

from pyworkflow.protocol import Form, params
from pyworkflow.viewer import ProtocolViewer

from ..errors import InputError
from ..protocols.base import MlfProtocol
from ..report.summaries import Report

# A panel takes a run's output directory and report. It returns a matplotlib figure to display, or
# None if it opens its own window. An InputError is displayed as a message.
Panel = Callable[[Path, Report], Any]


class FormViewer(ProtocolViewer):
    """A form with one button per action. An action behaves as a `Panel` without arguments."""

    protocol: MlfProtocol

    def _get_actions(self) -> dict[str, Callable[[], Any]]:
        """Return the actions by label."""
        raise NotImplementedError

    def _defineParams(self, form: Form) -> None:
        form.addSection(label="Results")
        for name, label in self._get_labels().items():
            form.addParam(name, params.LabelParam, label=label)

    def _getVisualizeDict(self) -> dict[str, Callable[[str], None]]:
        labels = self._get_labels()
        return {name: partial(self._run_action, label) for name, label in labels.items()}

    def _get_labels(self) -> dict[str, str]:
        """Return the actions' labels by form parameter name."""
        return {f"panel{index}": label for index, label in enumerate(self._get_actions())}

    def _run_action(self, label: str, _: str) -> None:
        from .windows import FigureWindow

        try:
            if figure := self._get_actions()[label]():
                FigureWindow(self.getTkRoot(), self._format_title(label), figure)
        except InputError as error:
            self.showInfo(str(error))

    def _format_title(self, label: str) -> str:
        return f"{label}: {self.protocol.getRunName()}"


class PanelViewer(FormViewer):
    """The panels of a job with a report. Each click rereads the results of a running job."""

    def _get_panels(self) -> dict[str, Panel]:
        """Return the panels that precede the HTML report, by label."""
        return {}

    def _get_actions(self) -> dict[str, Callable[[], Any]]:
        panels = {**self._get_panels(), "HTML report": _open_html_report}
        return {label: partial(self._call_panel, panel) for label, panel in panels.items()}

    def _call_panel(self, panel: Panel) -> Any:
        output_directory, report = self.protocol.getResultsDirectory(), self.protocol.getReport()
        if output_directory is None or report is None:
            raise InputError("There are no results yet.")
        return panel(output_directory, report)


def create_plot_panel(plot: Callable[..., Any], read_results: Panel | None = None) -> Panel:
    """Create a panel that shows `plot(report)`, or `plot(report, results)` if given a reader."""
    if read_results is None:
        return lambda _, report: plot(report)
    return lambda directory, report: plot(report, read_results(directory, report))


def create_chart_panel(create_charts: Callable[[Report], Any]) -> Panel:
    """Create a panel that draws `create_charts(report)`, a list of `Chart`."""
    from ..report.figures import draw_charts

    return lambda _, report: draw_charts(create_charts(report))


def require_finished(report: Report) -> None:
    """Raise InputError if the report is that of a run in progress."""
    if report.get("unfinished"):
        raise InputError("This result is available when the run has finished.")


def _open_html_report(output_directory: Path, report: Report) -> None:
    """Open report.html in the web browser."""
    require_finished(report)
    webbrowser.open((output_directory / "report.html").absolute().as_uri())


def open_chimerax_script(output_directory: Path, fallback_paths: Sequence[Path] = ()) -> None:
    """Run a job's ChimeraX script, or open `fallback_paths` if the run is too old to have one."""
    from ..report.chimerax import CHIMERAX_SCRIPT

    script_path = output_directory / CHIMERAX_SCRIPT
    open_in_chimerax([script_path] if script_path.exists() else fallback_paths)


def open_in_chimerax(paths: Sequence[Path]) -> None:
    """Start ChimeraX on maps or models, without waiting for it."""
    from pwem.viewers import Chimera

    program = which(Chimera.getProgram()) or which("chimerax") or which("ChimeraX")
    if not program:
        raise InputError("ChimeraX was not found. Install scipion-em-chimera, or add it to PATH.")
    Popen([program, *(path.absolute() for path in paths)], env=Chimera.getEnviron())
