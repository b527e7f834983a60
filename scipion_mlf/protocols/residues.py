"""The protocol that fits amino acid residues into a map."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar

from pwem.objects import AtomStruct, Volume
from pyworkflow.protocol import Form, params

from ..errors import InputError
from ..options import FitResiduesOptions
from ..report.summaries import format_residue_fit_summary
from .base import MlfProtocol, Report
from .form import (
    add_tabs,
    get_field_value,
    replace_flags_with_labels,
)

_FORM_OPTIONS = [
    option
    for option in FitResiduesOptions.get_declarations()
    if option.name not in ("threads", "memory", "columns")
]


class ProtMlfFitResidues(MlfProtocol):
    """Build a model's missing side chains or residues into a map, and score each residue.

    With a sequence instead of a model, search the map for that residue or peptide.
    """

    _label = "fit residues"
    _manualPage = "residues"
    _possibleOutputs: ClassVar = {"outputModel": AtomStruct}

    def _defineParams(self, form: Form) -> None:
        form.addSection(label="Input")
        form.addParam(
            "inputVolume",
            params.PointerParam,
            pointerClass="Volume",
            important=True,
            label="Map",
            help="The voxel size and origin are read from Scipion, not from the file's header.",
        )
        add_tabs(
            form,
            _FORM_OPTIONS,
            {"model": "AtomStruct", "training_model": "AtomStruct", "training_map": "Volume"},
        )
        form.addParallelSection(threads=4, mpi=0)

    def _insertAllSteps(self) -> None:
        input_ids = [pointer.getUniqueId() for _, pointer in self.iterInputAttributes()]
        value_options = (option for option in _FORM_OPTIONS if option.value_type is not Path)
        values = [get_field_value(self, option) for option in value_options]
        output_directory = str(self._getHashedDirectory(input_ids + values))
        self._insertFunctionStep(self.fitStep, output_directory, needsGPU=False)

    def fitStep(self, output_directory: str) -> None:
        from ..sets.inputs import write_map_with_origin

        input_directory = self._prepareDirectories(output_directory)
        options = self.getOptions(input_directory)
        write_map_with_origin(self.inputVolume.get(), input_directory / "map.mrc")
        if options.training_map:
            write_map_with_origin(self.trainingMap.get(), options.training_map)
        self._runJob(options, [input_directory / "map.mrc"], Path(output_directory))
        model = AtomStruct(filename=str(Path(output_directory, "fitted.cif")))
        model.setVolume(self.inputVolume.get().clone())
        self._publishOutputs(outputModel=model)

    def getOptions(self, input_directory: Path = Path()) -> FitResiduesOptions:
        """Return the job's options. Its training map is the file that `fitStep` writes."""
        values = {option.name: get_field_value(self, option) for option in _FORM_OPTIONS}
        for name, value in values.items():
            if isinstance(value, Volume):
                values[name] = input_directory / "training.mrc"
            elif isinstance(value, AtomStruct):
                values[name] = value.getFileName()
        return FitResiduesOptions(threads=max(self.numberOfThreads.get(), 1), **values)

    def _validateOptions(self) -> list[str]:
        try:
            self.getOptions()
        except InputError as error:
            return [replace_flags_with_labels(str(error), _FORM_OPTIONS)]
        return []

    def _formatSummary(self, report: Report) -> list[str]:
        return [format_residue_fit_summary(report)]

    def _formatMethods(self, report: Report) -> str:
        return (
            "Residues were fitted into the map as tree-structured models with rotamer priors "
            "[Hintze2016], and refined with geometry restraints, using "
            f"scipion-mlf {report['version']}."
            + " The fit was assessed by Q-scores [Pintilie2020]."
            * ("q_score" in report)
        )

    def _citations(self) -> list[str]:
        return ["Hintze2016", "Pintilie2020"]
