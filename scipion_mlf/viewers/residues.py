"""The viewer of fitted residues."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from pyworkflow.protocol import Form, params

from ..errors import InputError
from ..protocols import ProtMlfFitResidues
from ..report.summaries import Report, ReportEntry, format_residue_caption
from .panels import Panel, PanelViewer, create_chart_panel, open_in_chimerax

_DEFAULT_RESIDUE_COUNT = 6


class MlfResiduesViewer(PanelViewer):
    """The score of each residue, and selected residues drawn in their density."""

    _label = "residue viewer"
    _targets: ClassVar = [ProtMlfFitResidues]

    def _defineParams(self, form: Form) -> None:
        super()._defineParams(form)
        form.addParam(
            "residues",
            params.StringParam,
            default="",
            label="Residues to display",
            help="Chain and residue number, as in A12 B7. By default, the lowest-scoring residues.",
        )

    def _get_panels(self) -> dict[str, Panel]:
        from ..report.residues import create_score_charts

        return {
            "Scores": create_chart_panel(create_score_charts),
            "Fit in density": self._plot_fits,
            "Map and model in ChimeraX": _open_map_and_model,
        }

    def _plot_fits(self, output_directory: Path, report: Report) -> Any:
        from ..algorithms.model_fitting.protein import CB
        from ..io.density import MapFile
        from ..io.models import ModelFile
        from ..report.residues import plot_fits_in_density

        protein = ModelFile(output_directory / "fitted.cif").protein
        selections = [("Best hit", protein.coordinates)]
        if entries := report.get("residues"):
            indices = self._select_residues(entries)
            selections = [
                (format_residue_caption(entries[index]), protein.get_residue_coordinates(index))
                for index in indices
            ]
        density = MapFile(output_directory / "input/map.mrc").resample_region(
            protein.coordinates, 5
        )
        density = density.normalize_values(protein.coordinates[protein.index_in_residue < CB])
        return plot_fits_in_density([(caption, atoms, density) for caption, atoms in selections])

    def _select_residues(self, entries: list[ReportEntry]) -> list[int]:
        """Return the indices of the residues named in the form, or of the lowest-scoring ones."""
        indices = {"{chain}{number}".format(**entry): index for index, entry in enumerate(entries)}
        by_score = sorted(indices, key=lambda name: entries[indices[name]]["score"])
        requested = (self.residues.get() or "").replace(",", " ").split()
        if missing := [name for name in requested if name not in indices]:
            raise InputError(f"The model has no residue {missing[0]}.")
        names = dict.fromkeys(requested or by_score[:_DEFAULT_RESIDUE_COUNT])
        return [indices[name] for name in names]


def _open_map_and_model(output_directory: Path, _: Report) -> None:
    open_in_chimerax([output_directory / "input/map.mrc", output_directory / "fitted.cif"])
