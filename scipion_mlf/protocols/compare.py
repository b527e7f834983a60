"""The protocol that compares classifications."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from pwem.objects import SetOfClasses, SetOfClasses2D
from pyworkflow.protocol import Form, params

from ..io.run_report import read_report
from ..options import CompareOptions
from .base import MlfProtocol, Report


class ProtMlfCompare(MlfProtocol):
    """Measure the agreement between classifications of the same particles, from any program.

    A consensus class contains particles that share a class in every input. Its alignments and its
    average or map are taken from the first input.
    """

    _label = "compare classifications"
    _possibleOutputs: ClassVar = {"outputClasses": SetOfClasses}

    def _defineParams(self, form: Form) -> None:
        form.addSection(label="Input")
        form.addParam(
            "inputClasses",
            params.MultiPointerParam,
            pointerClass="SetOfClasses2D, SetOfClasses3D",
            important=True,
            label="Classifications",
            help="Two or more classifications of the same or of overlapping sets of particles.",
        )

    def _insertAllSteps(self) -> None:
        identity = [
            [pointer.getUniqueId(), [class_item.getSize() for class_item in pointer.get()]]
            for pointer in self.inputClasses
        ]
        output_directory = str(self._getHashedDirectory(identity))
        self._insertFunctionStep(self.compareStep, output_directory, needsGPU=False)

    def compareStep(self, output_directory: str) -> None:
        from ..sets.inputs import write_classes
        from ..sets.outputs import fill_classes

        input_directory = self._prepareDirectories(output_directory)
        table_paths = []
        for number, pointer in enumerate(self.inputClasses, 1):
            table_paths.append(input_directory / f"run_{number}.star")
            write_classes(pointer.get(), table_paths[-1])
        self._runJob(CompareOptions(), table_paths, Path(output_directory))
        entries = read_report(Path(output_directory))["classes"]
        first_input = self.inputClasses[0].get()

        def update_class(class_item: Any) -> None:
            source_numbers = entries[class_item.getObjId() - 1]["sources"]
            source = (
                first_input[source_numbers[0]] if source_numbers else first_input.getFirstItem()
            )
            class_item.setRepresentative(source.getRepresentative().clone())
            class_item.setAlignment(source.getAlignment())
            # Particles on which the inputs disagree are kept in a disabled class.
            class_item.setEnabled(bool(source_numbers))

        is_2d = isinstance(first_input, SetOfClasses2D)
        create_set = self._createSetOfClasses2D if is_2d else self._createSetOfClasses3D
        classes = create_set(first_input.getImagesPointer())
        fill_classes(classes, Path(output_directory, "particles.star"), update_class)
        self._publishOutputs(outputClasses=classes)

    def _validate(self) -> list[str]:
        return ["Select at least two classifications."] if len(self.inputClasses) < 2 else []

    def _formatSummary(self, report: Report) -> list[str]:
        fractions = [entry["share"] for entry in report["classes"] if not entry["disputed"]]
        return [
            f"{len(fractions)} consensus classes contain {sum(fractions):.1%} of the "
            f"{report['particles']} particles that are in every input.",
            *(
                "Inputs {} and {}".format(*pair["runs"]) + f" agree on {pair['agreement']:.1%}."
                for pair in report["pairs"]
            ),
        ]

    def _formatMethods(self, report: Report) -> str:
        return (
            f"{len(report['runs'])} classifications were compared with scipion-mlf "
            f"{report['version']}. {self._formatSummary(report)[0]}"
        )
