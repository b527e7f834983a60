"""The protocol that computes initial maps without a reference."""

from __future__ import annotations

from dataclasses import replace
from typing import ClassVar

from pwem.objects import SetOfVolumes

from ..options import Classify3dOptions, Option
from .classify import MlfStatesProtocol
from .gpu import GpuProtocol

# The other options need a reference, input poses or helical symmetry.
_FORM_OPTIONS = (
    *("classes", "symmetry", "diameter", "ignore_ctf", "max_resolution", "iterations"),
    *("seed", "memory", "scratch"),
)


class ProtMlfAbInitio(GpuProtocol, MlfStatesProtocol):
    """Compute initial maps from the particles alone, and classify the particles among them.

    Projections do not determine the handedness, so outputMirrored has the mirror image of each map.
    """

    _label = "3D initial model"
    _optionsClass = Classify3dOptions
    _manualPage = "ab_initio"
    _possibleOutputs: ClassVar = {
        **MlfStatesProtocol._possibleOutputs,
        "outputMirrored": SetOfVolumes,
    }

    def getFormOptions(self) -> list[Option]:
        options = super().getFormOptions()
        return [replace(option, methods=()) for option in options if option.name in _FORM_OPTIONS]
