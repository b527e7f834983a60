"""The protocol that selects classified particles."""

from __future__ import annotations

from typing import ClassVar

from pwem.objects import SetOfParticles
from pyworkflow.protocol import Form, params

from ..errors import InputError
from ..options import SelectOptions
from .base import RELION_OUTPUT, MlfProtocol
from .form import add_field, get_field_value, replace_flags_with_labels

_FORM_OPTIONS = [
    SelectOptions.get_declaration(name)
    for name in ("from_class", "min_probability", "exclude_junk")
]


class ProtMlfSelect(MlfProtocol):
    """Select the particles of some classes, or those with a high class probability.

    The particles keep the alignment and the class that the classification gave them.
    """

    _label = "select particles"
    _manualPage = "usage"
    _possibleOutputs: ClassVar = {"outputParticles": SetOfParticles, RELION_OUTPUT: SetOfParticles}

    def _defineParams(self, form: Form) -> None:
        form.addSection(label="Input")
        form.addParam(
            "inputClasses",
            params.PointerParam,
            pointerClass="SetOfClasses2D, SetOfClasses3D",
            important=True,
            label="Classification",
            help="Disabled classes and particles are never selected.",
        )
        for option in _FORM_OPTIONS:
            add_field(form, option)

    def _insertAllSteps(self) -> None:
        # Continue repeats a step only if its arguments have changed.
        identity = self.inputClasses.getUniqueId(), self.getOptions().to_argv()
        self._insertFunctionStep(self.selectStep, *identity, needsGPU=False)

    def selectStep(self, *_: object) -> None:
        from ..sets.outputs import PROBABILITY

        classes, options = self.inputClasses.get(), self.getOptions()
        particles = self._createSetOfParticles()
        particles.copyInfo(classes.getImages())
        for class_item in classes:
            is_listed = not options.from_class or class_item.getObjId() in options.from_class
            is_excluded = options.exclude_junk and class_item.getAttributeValue("_mlfJunk")
            if is_excluded or not (is_listed and class_item.isEnabled()):
                continue
            particles.setAlignment(class_item.getAlignment())
            for particle in class_item:
                probability = particle.getAttributeValue(PROBABILITY, 0)
                if particle.isEnabled() and probability >= options.min_probability:
                    particles.append(particle)
        if not particles.getSize():
            raise InputError(
                "No particle is selected; choose other classes or a lower probability."
            )
        self._publishOutputs(outputParticles=particles)

    def getOptions(self) -> SelectOptions:
        return SelectOptions(**{item.name: get_field_value(self, item) for item in _FORM_OPTIONS})

    def _validateOptions(self) -> list[str]:
        from ..sets.outputs import PROBABILITY

        try:
            options = self.getOptions()
        except InputError as error:
            return [replace_flags_with_labels(str(error), _FORM_OPTIONS)]
        if (classes := self.inputClasses.get()) is None:
            return []
        if options.from_class and not set(options.from_class) & classes.getIdSet():
            return ["The classification has none of the input classes."]
        first_class = classes.getFirstItem()
        if options.min_probability and not first_class.getFirstItem().hasAttribute(PROBABILITY):
            return ["These classes have no probabilities; set the minimum to 0."]
        if options.exclude_junk and not first_class.hasAttribute("_mlfJunk"):
            return ["These classes are not marked as junk or good; list the input classes instead."]
        return []

    def _summary(self) -> list[str]:
        if not self.hasAttribute("outputParticles"):
            return ["No results yet."]
        return [f"{self.outputParticles.getSize()} particles are selected."]
