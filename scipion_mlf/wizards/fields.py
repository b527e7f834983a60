"""The wizards and their form parameters. Numerical libraries are imported only on opening one."""

from __future__ import annotations

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

from pyworkflow.wizard import Wizard

from ..errors import InputError
from ..protocols import (
    ProtMlfAlign2D,
    ProtMlfAssign,
    ProtMlfCl2D,
    ProtMlfClassify2D,
    ProtMlfClassify3D,
    ProtMlfCluster,
    ProtMlfCovariance,
    ProtMlfOccupancy,
    ProtMlfReconstruct,
    ProtMlfSom,
    ProtMlfSpectra,
    ProtMlfStream2D,
    ProtMlfVariance,
)
from ..protocols.ab_initio import ProtMlfAbInitio
from ..protocols.form import replace_flags_with_labels
from .busy import show_busy_message

_CLASSIFICATIONS = (ProtMlfClassify2D, ProtMlfClassify3D)
_FIXED_POSE_JOBS = (ProtMlfReconstruct, ProtMlfVariance, ProtMlfCovariance, ProtMlfOccupancy)
_ALIGNMENT_JOBS = (ProtMlfAlign2D, ProtMlfCl2D, ProtMlfSpectra, ProtMlfStream2D)


class _PreviewWizard:
    _preview_function: ClassVar[str]  # the name of a function in `previews`

    def show(self, form: Any, *_: Any) -> None:
        try:
            # The imports take seconds too.
            with show_busy_message(form.root, "Analysing a sample of the input…"):
                from . import previews
                from .dialog import PreviewDialog
                from .inputs import WizardInputs

                with TemporaryDirectory(dir=form.protocol.getProject().getTmpPath()) as directory:
                    inputs = WizardInputs(form.protocol, Path(directory))
                    preview = getattr(previews, self._preview_function)(inputs)
        except InputError as error:
            form.showInfo(replace_flags_with_labels(str(error), form.protocol.getFormOptions()))
            return
        dialog = PreviewDialog(form.root, preview)
        if dialog.resultYes():
            for name, value in dialog.values.items():
                form.setVar(name, value)


class MlfDiameterWizard(_PreviewWizard, Wizard):
    _preview_function = "create_diameter_preview"
    _targets: ClassVar = [
        (protocol, ["diameter"])
        for protocol in (ProtMlfAbInitio, *_CLASSIFICATIONS, *_FIXED_POSE_JOBS, *_ALIGNMENT_JOBS)
    ]


class MlfLowPassWizard(_PreviewWizard, Wizard):
    _preview_function = "create_low_pass_preview"
    _targets: ClassVar = [(protocol, ["lowPass"]) for protocol in _CLASSIFICATIONS]


class MlfSymmetryWizard(_PreviewWizard, Wizard):
    _preview_function = "create_symmetry_preview"
    _targets: ClassVar = [
        (protocol, ["symmetry"]) for protocol in (ProtMlfClassify3D, *_FIXED_POSE_JOBS)
    ]


class MlfFocusWizard(_PreviewWizard, Wizard):
    _preview_function = "create_focus_sphere_preview"
    _targets: ClassVar = [
        (protocol, ["focusSphereX"]) for protocol in (ProtMlfClassify3D, ProtMlfOccupancy)
    ]


class MlfDefocusWizard(_PreviewWizard, Wizard):
    _preview_function = "create_defocus_groups_preview"
    _targets: ClassVar = [(protocol, ["defocusGroups"]) for protocol in _CLASSIFICATIONS]


class MlfEstimateWizard(_PreviewWizard, Wizard):
    _preview_function = "create_resource_preview"
    _targets: ClassVar = [(protocol, ["classes", "memory"]) for protocol in _CLASSIFICATIONS]


class MlfEigenimagesWizard(Wizard):
    _targets: ClassVar = [
        (protocol, ["eigenimages"]) for protocol in (ProtMlfCluster, ProtMlfSom, ProtMlfAssign)
    ]

    def show(self, form: Any, *_: Any) -> None:
        with show_busy_message(form.root, "Reading the eigenimages…"):
            from .eigenimages import EigenimagesDialog

        try:
            selected = form.protocol.getOptions().eigenimages
            dialog = EigenimagesDialog(form.root, form.protocol.getCoordinates(), selected)
        except InputError as error:
            form.showInfo(replace_flags_with_labels(str(error), form.protocol.getFormOptions()))
            return
        if dialog.resultYes():
            form.setVar("eigenimages", " ".join(map(str, dialog.selected_numbers)))
