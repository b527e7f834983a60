"""The protocols for subtomogram classification and random conical tilt reconstruction."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from pwem.constants import ALIGN_3D
from pwem.objects import SetOfClasses, SetOfClassesVol, SetOfFSCs, SetOfVolumes, Volume
from pyworkflow.object import Float, Integer
from pyworkflow.protocol import Form, params

from ..options import ConicalTiltOptions, Option, SubtomogramOptions
from .base import Report, create_volume
from .classify import MlfStatesProtocol, ProtMlfClassify3D
from .particles import ParticlesProtocol


class _VolumeTypes(NamedTuple):
    """The Scipion types of the outputs of a subtomogram classification."""

    subset: Any = SetOfVolumes
    classes: Any = SetOfClassesVol
    averages: Any = SetOfVolumes
    average: Any = Volume


def _get_volume_types(volumes: Any = None) -> _VolumeTypes:
    """Return the types of scipion-em-tomo if it is installed, unless `volumes` is a pwem set."""
    if not find_spec("tomo"):
        return _VolumeTypes()
    from tomo import objects

    if volumes is not None and not isinstance(volumes, objects.SetOfSubTomogramsBase):
        return _VolumeTypes()
    return _VolumeTypes(
        objects.SetOfSubTomograms,
        objects.SetOfClassesSubTomograms,
        objects.SetOfAverageSubTomograms,
        objects.AverageSubTomogram,
    )


_DEFAULT_TYPES = _get_volume_types()


class ProtMlfSubtomograms(MlfStatesProtocol):
    """Align and classify subtomograms or random conical tilt maps by maximum likelihood.

    The missing wedge or cone of each volume is excluded from the likelihood. No reference is
    needed, and the run determines the number of classes.
    """

    _label = "subtomogram classification"
    _manualPage = "tomography"
    _optionsClass = SubtomogramOptions
    _alignmentType = ALIGN_3D
    _inputPointerClass = "SetOfVolumes"
    _inputLabel = "Input volumes"
    _inputHelp = "The pixel size is read from the set, as is the tilt range unless you enter one."
    _pointerClasses: ClassVar = ProtMlfClassify3D._pointerClasses
    _possibleOutputs: ClassVar = {
        "outputClasses": _DEFAULT_TYPES.classes,
        "outputVolumes": _DEFAULT_TYPES.averages,
        "outputBestVolume": _DEFAULT_TYPES.average,
        **{f"output{name}Particles": _DEFAULT_TYPES.subset for name in ("Good", "Sure", "Best")},
        "outputFSCs": SetOfFSCs,
    }

    def convertInputStep(self, output_directory: str) -> None:
        from ..sets.geometry import add_volume_columns

        super().convertInputStep(output_directory)
        table_path = self._getJobInput(self._prepareDirectories(output_directory))
        include_tilts = not self.getOptions().tilt_range
        add_volume_columns(table_path, self.getImages(), include_tilts)

    def _createEmptyClasses(self) -> SetOfClasses:
        classes = _get_volume_types(self.getImages()).classes.create(self._getPath())
        classes.setImages(self.inputParticles)
        if hasattr(classes, "setCoordinates3D"):
            classes.setCoordinates3D(self.getImages().getCoordinates3D(asPointer=True))
        return classes

    def _createEmptySubset(self, suffix: str) -> Any:
        return _get_volume_types(self.getImages()).subset.create(self._getPath(), suffix=suffix)

    def _createVolumeContainer(self) -> tuple[SetOfVolumes, type[Volume]]:
        types = _get_volume_types(self.getImages())
        return types.averages.create(self._getPath()), types.average


class ProtMlfConicalTilt(ParticlesProtocol):
    """Reconstruct a map for each 2D class of untilted particles, from the tilted particles.

    The subtomogram classification can align and merge these maps, allowing for their missing cone.
    """

    _label = "random conical tilt"
    _manualPage = "tomography"
    _optionsClass = ConicalTiltOptions
    _inputPointerClass = "ParticlesTiltPair"
    _inputLabel = "Tilt pairs"
    _inputHelp = "The tilt angles and axes are read from the pairs' coordinates."
    _possibleOutputs: ClassVar = {"outputVolumes": SetOfVolumes}

    def _defineParams(self, form: Form) -> None:
        super()._defineParams(form)
        form.getSection("Input").addParam(
            "inputClasses",
            params.PointerParam,
            pointerClass="SetOfClasses2D",
            important=True,
            label="Untilted classes",
            help="No map is reconstructed for disabled classes or junk classes.",
        )

    def getImages(self) -> Any:
        return self.inputParticles.get().getTilted()

    def getFormOptions(self) -> list[Option]:
        excluded = "untilted", "tilt", "tilt_axes"  # These are read from the input sets.
        return [option for option in super().getFormOptions() if option.name not in excluded]

    def getOptions(self, input_directory: Path = Path(), **overrides: Any) -> Any:
        untilted_path = input_directory / "untilted.star"
        return super().getOptions(input_directory, untilted=untilted_path, **overrides)

    def convertInputStep(self, output_directory: str) -> None:
        from ..sets.geometry import write_tilt_pairs

        super().convertInputStep(output_directory)
        input_directory = self._prepareDirectories(output_directory)
        paths = self._getJobInput(input_directory), self.getOptions(input_directory).untilted
        write_tilt_pairs(*paths, self.inputParticles.get(), self.inputClasses.get())

    def _getOutputDirectory(self, extra_identity: object) -> Path:
        return super()._getOutputDirectory([extra_identity, self.inputClasses.getUniqueId()])

    def _createOutputs(self, output_directory: Path, report: Report) -> None:
        volumes = self._createSetOfVolumes()
        volumes.setSamplingRate(report["pixel_size"])
        for entry in report["classes"]:
            path = output_directory / f"class_{entry['number']:03d}.mrc"
            volume = create_volume(path, report["pixel_size"])
            volume.setObjId(entry["number"])
            volume._mlfConeTilt = Float(entry["tilt"])
            volume._mlfPairs = Integer(entry["particles"])
            volumes.append(volume)
        self._publishOutputs(outputVolumes=volumes)

    def _formatSummary(self, report: Report) -> list[str]:
        return [f"{len(report['classes'])} maps from {report['particles']} tilt pairs."]

    def _formatMethods(self, report: Report) -> str:
        return (
            f"{len(report['classes'])} maps were reconstructed from {report['particles']} tilt "
            f"pairs by random conical tilt, with scipion-mlf {report['version']}."
        )
