"""The protocol that assigns new particles to the classes of a finished run, in streaming."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from pwem.objects import SetOfClasses, SetOfParticles
from pyworkflow.object import Boolean, Pointer
from pyworkflow.protocol import Form, params

from ..options import PredictOptions
from .base import RELION_OUTPUT
from .streaming import StreamingProtocol


class ProtMlfPredict(StreamingProtocol):
    """Assign particles to the classes of a finished 2D or 3D classification, as they arrive.

    The class averages or maps are not updated. The particles must have the box size and pixel size
    of that classification.
    """

    _label = "predict classes"
    _optionsClass = PredictOptions
    _possibleOutputs: ClassVar = {
        "outputParticles": SetOfParticles,
        "outputGoodParticles": SetOfParticles,
        "outputClasses": SetOfClasses,
        RELION_OUTPUT: SetOfParticles,
    }

    def _defineParams(self, form: Form) -> None:
        super()._defineParams(form)
        form.getSection("Input").addParam(
            "inputClasses",
            params.PointerParam,
            pointerClass="SetOfClasses2D, SetOfClasses3D",
            important=True,
            label="Classes",
            help="The output of a 2D or 3D classification of this plugin.",
        )

    def getOptions(self, input_directory: Path = Path(), **overrides: Any) -> Any:
        return super().getOptions(input_directory, run=self._getModelDirectory(), **overrides)

    def _getModelDirectory(self) -> Path:
        """Return the output directory of the job that computed the input classes."""
        return Path(self.inputClasses.get().getFirstItem().getRepresentative().getFileName()).parent

    def _getStreamDirectory(self) -> Path:
        return self._getOutputDirectory(str(self._getModelDirectory()))

    def _getOutputAlignment(self) -> str:
        return str(self.inputClasses.get().getFirstItem().getAlignment())

    def _processParticles(
        self, directory: Path, particles: SetOfParticles, new_ids: list[int], particle_count: int
    ) -> None:
        if new_ids:
            self._predictBatch(directory, particles, new_ids, self._getModelDirectory())

    def _finishStream(self, outputs: dict[str, Any]) -> None:
        input_classes = self.inputClasses.get()

        def update_class(class_item: Any) -> None:
            # The outlier class is absent from the input if that run had no outliers.
            number = class_item.getObjId()
            is_in_input = number in input_classes
            source = input_classes[number] if is_in_input else input_classes.getFirstItem()
            class_item.setRepresentative(source.getRepresentative().clone())
            class_item._mlfJunk = Boolean(not is_in_input or source._mlfJunk.get())

        if outputs:
            is_2d = input_classes.getClassName() == "SetOfClasses2D"
            create_set = self._createSetOfClasses2D if is_2d else self._createSetOfClasses3D
            classes = create_set(Pointer(self, extended="outputParticles"))
            classes.classifyItems(updateClassCallback=update_class, doClone=False)
            outputs["outputClasses"] = classes
        self._publishOutputs(**outputs)

    def _validate(self) -> list[str]:
        classes = self.inputClasses.get()
        if classes is None:
            return []
        if not classes.getFirstItem().hasAttribute("_mlfJunk"):
            return ["The classes must come from a 2D or 3D classification of this plugin."]
        return super()._validate()

    def _summary(self) -> list[str]:
        return [self._formatProgress()]

    def _methods(self) -> list[str]:
        return [
            "Particles were assigned to the classes of an earlier run, with fixed "
            "references, by maximum likelihood in Fourier space [Scheres2007] with scipion-mlf."
        ]
