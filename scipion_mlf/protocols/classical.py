"""The protocols for the classical methods: alignment, MSA, clustering, CL2D, SOM and spectra."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from pwem.constants import ALIGN_2D
from pwem.objects import (
    SetOfAverages,
    SetOfClasses,
    SetOfClasses2D,
    SetOfImages,
    SetOfParticles,
)
from pyworkflow.object import Float, Pointer
from pyworkflow.protocol import Form, params

from .. import options
from ..objects import MlfCoordinates
from ..report.summaries import format_classical_summary
from .base import RELION_OUTPUT, Report
from .classify import fill_representatives
from .particles import ParticlesProtocol

_CLASS_OUTPUTS = {"outputClasses": SetOfClasses, "outputAverages": SetOfImages}
_ALIGNMENT_OUTPUTS = {
    "outputClasses": SetOfClasses2D,
    "outputAverages": SetOfAverages,
    "outputParticles": SetOfParticles,
    RELION_OUTPUT: SetOfParticles,
}


class MlfClassicalProtocol(ParticlesProtocol):
    """The base class of the classical methods, whose jobs write the same kinds of result."""

    _pointerClasses: ClassVar = {
        "reference": "SetOfAverages, SetOfClasses2D",
        "mask": "Mask, VolumeMask",
    }
    _manualPage = "classical"
    _methodsTemplate: ClassVar[str]  # a format string whose fields are option names

    def _createOutputs(self, output_directory: Path, report: Report) -> None:
        outputs = self._createClassOutputs(output_directory, report)
        if "outputParticles" in self._possibleOutputs:
            aligned, assign_results = self._createAlignedSet(output_directory)
            aligned.copyItems(self.getImages(), assign_results)
            outputs["outputParticles"] = aligned
        self._publishOutputs(**outputs, **self._createExtraOutputs(output_directory, report))

    def _createAlignedSet(self, output_directory: Path, suffix: str = "") -> tuple[Any, Any]:
        """Return an empty set of 2D-aligned images, and the `ResultAssigner` for its items."""
        from ..sets.outputs import ResultAssigner

        images, aligned = self.getImages(), self._createSetOfParticles(suffix)
        aligned.copyInfo(images)
        aligned.setAlignment2D()
        return aligned, ResultAssigner(
            output_directory / "particles.star", images.getSamplingRate()
        )

    def _createExtraOutputs(self, output_directory: Path, report: Report) -> dict[str, Any]:
        """Return the outputs that are specific to one protocol, by name."""
        return {}

    def _createClassOutputs(self, output_directory: Path, report: Report) -> dict[str, Any]:
        from ..sets.outputs import fill_classes

        if "classes" not in report:
            return {}
        is_2d = report["dimensions"] == 2
        is_realigned = "outputParticles" in self._possibleOutputs or report["options"].get("rounds")
        alignment = ALIGN_2D if is_realigned else self.getImages().getAlignment()

        def update_class(class_item: Any) -> None:
            number = class_item.getObjId()
            class_item._mlfShare = Float(report["classes"][number - 1]["share"])
            representative = class_item.getRepresentative()
            representative.setSamplingRate(report["pixel_size"])
            if is_2d:
                class_item.setAlignment(alignment)
                representative.setLocation(number, str(output_directory / "classes.mrcs"))
            else:
                representative.setLocation(str(output_directory / f"class_{number:03d}.mrc"))

        pointer = self.getImagesPointer()
        classes = self._createSetOfClasses2D(pointer) if is_2d else self._createSetOfClassesVol()
        classes.setImages(pointer)
        fill_classes(classes, output_directory / "particles.star", update_class)
        averages = self._createSetOfAverages() if is_2d else self._createSetOfVolumes()
        fill_representatives(averages, classes, report)
        return {"outputClasses": classes, "outputAverages": averages}

    def _createCoordinatesOutput(
        self, output_directory: Path, kind: str, coordinate_count: int
    ) -> dict[str, Any]:
        coordinates = MlfCoordinates()
        coordinates.setSource(output_directory, kind, coordinate_count, self.getImagesPointer())
        return {"outputCoordinates": coordinates}

    def _formatSummary(self, report: Report) -> list[str]:
        return [format_classical_summary(report)]

    def _formatMethods(self, report: Report) -> str:
        description = self._methodsTemplate.format(**report["options"])
        summary = format_classical_summary(report)
        return f"{description}, with scipion-mlf {report['version']}. {summary}"


class MlfFeatureProtocol(MlfClassicalProtocol):
    """A method whose features are the coordinates from an earlier run, or from its own MSA."""

    _inputPointerClass = "SetOfParticles, SetOfVolumes, MlfCoordinates"
    _inputLabel = "Images or coordinates"
    _possibleOutputs: ClassVar = _CLASS_OUTPUTS

    def getCoordinates(self) -> MlfCoordinates | None:
        source = self.inputParticles.get()
        return source if isinstance(source, MlfCoordinates) else None

    def getImagesPointer(self) -> Pointer:
        coordinates = self.getCoordinates()
        return coordinates.getImagesPointer() if coordinates else self.inputParticles

    def _getJobInput(self, input_directory: Path) -> Path:
        coordinates = self.getCoordinates()
        return coordinates.getDirectory() if coordinates else super()._getJobInput(input_directory)

    def _getOutputDirectory(self, extra_identity: object) -> Path:
        return super()._getOutputDirectory([extra_identity, str(self._getJobInput(Path()))])


class ProtMlfAlign2D(MlfClassicalProtocol):
    """Centre images, or align them by cross-correlation to references or to their own average."""

    _label = "2D alignment"
    _optionsClass = options.Align2dOptions
    _possibleOutputs = _ALIGNMENT_OUTPUTS
    _methodsTemplate = "Images were aligned by cross-correlation (method: {method})"


class ProtMlfCl2D(MlfClassicalProtocol):
    """Align and classify images by CL2D, a divisive hierarchical clustering.

    outputCoreParticles excludes the outliers of each class.
    """

    _label = "CL2D"
    _optionsClass = options.Cl2dOptions
    _possibleOutputs: ClassVar = {**_ALIGNMENT_OUTPUTS, "outputCoreParticles": SetOfParticles}
    _methodsTemplate = "Images were classified by CL2D, with correntropy and robust assignment"

    def _createExtraOutputs(self, output_directory: Path, report: Report) -> dict[str, Any]:
        cores, assign_results = self._createAlignedSet(output_directory, "Cores")
        for particle in self.getImages():
            assign_results(particle)
            if particle.getClassId() and particle._mlfCore.get():
                cores.append(particle)
        return {"outputCoreParticles": cores}


class ProtMlfSpectra(MlfClassicalProtocol):
    """Compute the rotational power spectra of end views, and classify them by symmetry order.

    outputCoordinates contains the spectra, as input for a self-organising map or a clustering.
    """

    _label = "rotational spectra"
    _optionsClass = options.SpectraOptions
    _possibleOutputs: ClassVar = {**_ALIGNMENT_OUTPUTS, "outputCoordinates": MlfCoordinates}
    _methodsTemplate = "Rotational power spectra were computed up to order {highest_order}"

    def _createExtraOutputs(self, output_directory: Path, report: Report) -> dict[str, Any]:
        return self._createCoordinatesOutput(
            output_directory, "Spectral", report["options"]["highest_order"]
        )


class ProtMlfMsa(MlfClassicalProtocol):
    """Compute the eigenimages of aligned images or volumes, and the coordinates of each image.

    outputCoordinates is the input for a clustering, a self-organising map or an assignment, whose
    wizard selects the eigenimages to use.
    """

    _label = "MSA"
    _optionsClass = options.MsaOptions
    _inputPointerClass = "SetOfParticles, SetOfVolumes"
    _inputLabel = "Aligned images or volumes"
    _possibleOutputs: ClassVar = {"outputCoordinates": MlfCoordinates}
    _methodsTemplate = "A multivariate statistical analysis was performed with the {metric} metric"

    def _createExtraOutputs(self, output_directory: Path, report: Report) -> dict[str, Any]:
        return self._createCoordinatesOutput(output_directory, "MSA", len(report["shares"]))


class ProtMlfCluster(MlfFeatureProtocol):
    """Cluster aligned images, volumes or coordinates by Ward's, divisive or k-means clustering.

    To cut Ward's dendrogram at another level, change the number of classes and continue.
    """

    _label = "clustering"
    _optionsClass = options.ClusterOptions
    _methodsTemplate = "The coordinates were clustered (method: {method})"


class ProtMlfSom(MlfFeatureProtocol):
    """Arrange images, volumes, spectra or coordinates by similarity on a grid of nodes."""

    _label = "self-organising map"
    _optionsClass = options.SomOptions
    _methodsTemplate = "A self-organising map of {grid} nodes was trained (method: {method})"


class ProtMlfAssign(MlfFeatureProtocol):
    """Assign the unlabelled images to classes of examples that you have selected."""

    _label = "assign to picked classes"
    _optionsClass = options.AssignOptions
    _methodsTemplate = "Images were labelled by Extended Nearest Neighbour (k = {neighbours})"

    def getFormOptions(self) -> list[options.Option]:
        return [option for option in super().getFormOptions() if option.name != "examples"]

    def _defineParams(self, form: Form) -> None:
        super()._defineParams(form)
        form.getSection("Input").addParam(
            "examples",
            params.PointerParam,
            pointerClass="SetOfClasses2D, SetOfClasses3D",
            important=True,
            label="Examples",
            help="Classes with some of the input images, from any classification or subset.",
        )

    def getOptions(self, input_directory: Path = Path(), **overrides: Any) -> Any:
        examples_path = input_directory / "examples.star"
        return super().getOptions(input_directory, examples=examples_path, **overrides)

    def convertInputStep(self, output_directory: str) -> None:
        from ..sets.inputs import write_examples

        super().convertInputStep(output_directory)
        input_directory = Path(output_directory, "input")
        paths = self._getJobInput(input_directory), input_directory / "examples.star"
        write_examples(self.examples.get(), self.getImages(), *paths)

    def _getOutputDirectory(self, extra_identity: object) -> Path:
        classes = self.examples.get()
        sizes = [[item.getObjId(), item.getSize()] for item in classes if item.isEnabled()]
        return super()._getOutputDirectory([extra_identity, self.examples.getUniqueId(), sizes])
