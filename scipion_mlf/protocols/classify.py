"""The protocols for maximum-likelihood classification in 2D and 3D, and their base classes."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from pwem.constants import ALIGN_2D, ALIGN_3D, ALIGN_PROJ
from pwem.objects import (
    FSC,
    SetOfAverages,
    SetOfClasses,
    SetOfClasses2D,
    SetOfClasses3D,
    SetOfFSCs,
    SetOfParticles,
    SetOfVolumes,
    Volume,
)
from pyworkflow.object import Boolean, Float, Pointer
from pyworkflow.protocol import LEVEL_ADVANCED, Form, params

from ..errors import InputError
from ..options import Classify2dOptions, Classify3dOptions
from ..options.declaration import Tab
from ..report.summaries import NO_GOOD_CLASS_MESSAGE, format_class_summary, get_good_classes
from .base import RELION_OUTPUT, Report, create_volume
from .gpu import GpuProtocol
from .motion import create_trajectory_output
from .particles import ParticlesProtocol

_MAX_SUMMARY_CLASS_COUNT = 10
_METHOD_DESCRIPTIONS = {
    "mlf": "Each particle was scored against cross-validated references that excluded it",
    "mlf-2007": "The published algorithm was used, with defocus groups and its Wiener filter",
    "gem": "The strict GEM algorithm was used, on pre-filtered images",
    "white-noise": "The white-noise model was used, on phase-flipped images",
}
_SELECTION_OUTPUTS = {
    "outputGoodParticles": SetOfParticles,
    "outputSureParticles": SetOfParticles,
    "outputBestParticles": SetOfParticles,
    "outputFSCs": SetOfFSCs,
}


class MlfClassesProtocol(ParticlesProtocol):
    """Converts the results of a classification job to classes, a summary and a methods text."""

    _alignmentType: ClassVar = ALIGN_PROJ

    def _createRepresentatives(self, classes: SetOfClasses, report: Report) -> dict[str, Any]:
        """Return the outputs with the averages or maps of the good classes, by name."""
        raise NotImplementedError

    def _createClasses(self, output_directory: Path, report: Report) -> SetOfClasses:
        from ..sets.outputs import fill_classes

        def update_class(class_item: Any) -> None:
            number = class_item.getObjId()
            entry = report["classes"][number - 1]
            class_item._mlfShare = Float(entry["share"])
            class_item._mlfResolution = Float(entry["resolution"])
            class_item._mlfQuality = Float(entry.get("quality"))
            class_item._mlfJunk = Boolean(entry["junk"])
            class_item.setAlignment(self._alignmentType)
            if "twist" in entry:
                class_item._mlfTwist = Float(entry["twist"])
                class_item._mlfRise = Float(entry["rise"])
            representative = class_item.getRepresentative()
            representative.setSamplingRate(report["pixel_size"])
            if self._alignmentType == ALIGN_2D:
                representative.setLocation(number, str(output_directory / "classes.mrcs"))
            else:
                representative.setLocation(str(output_directory / f"class_{number:03d}.mrc"))
                self._overlayReference(representative)

        classes = self._createEmptyClasses()
        dimensions = 3 if self._alignmentType == ALIGN_3D else 2
        fill_classes(classes, output_directory / "particles.star", update_class, dimensions)
        return classes

    def _overlayReference(self, volume: Volume) -> Volume:
        """Return `volume`, with the origin that superposes it on the first reference, if any."""
        from ..sets.origins import overlay_reference

        for option in self.getFormOptions():
            if option.name == "reference" and (references := self.getOptionImages(option)):
                overlay_reference(volume, *next(iter(references.values())))
        return volume

    def _createEmptyClasses(self) -> SetOfClasses:
        is_2d = self._alignmentType == ALIGN_2D
        create_set = self._createSetOfClasses2D if is_2d else self._createSetOfClasses3D
        if self.getAttributeValue("expand"):
            return create_set(Pointer(self, extended="outputCopies"))
        return create_set(self.inputParticles)

    def _formatSummary(self, report: Report) -> list[str]:
        entries = sorted(get_good_classes(report), key=lambda entry: -entry["share"])
        junk_fraction = sum(entry["share"] for entry in report["classes"] if entry["junk"])
        prefix = "So far, " if report.get("unfinished") else ""
        noun = "class" if len(entries) == 1 else "classes"
        return [
            f"{prefix}{report['particles']} particles in {len(entries)} good {noun}, with "
            f"{junk_fraction:.1%} junk, after {len(report['iterations'])} iterations; "
            f"mean class probability {report['confidence']:.2f}.",
            *(
                format_class_summary(entry)
                + (" (best)" if entry["number"] == report.get("best") else "")
                for entry in entries[:_MAX_SUMMARY_CLASS_COUNT]
            ),
        ]

    def _formatMethods(self, report: Report) -> str:
        options = report["options"]
        operation = "classified" if options.get("keep_poses") else "aligned and classified"
        dimensions = 2 if self._alignmentType == ALIGN_2D else 3
        settings = f"a particle diameter of {report['diameter']:g} Å"
        if (symmetry := options.get("symmetry", "C1")) != "C1":
            settings += f" and {symmetry} symmetry{' expansion' if options.get('expand') else ''}"
        if (relaxed_symmetry := options.get("relax_symmetry", "C1")) != "C1":
            settings += f", with {relaxed_symmetry} symmetry relaxation"
        if max_degrees := options.get("local_search"):
            settings += f", within {max_degrees:g}° of the input orientations"
        if options.get("helix") or options.get("helical"):
            settings += ", as helical segments"
        return (
            f"{report['particles']} particles were {operation} into "
            f"{len(get_good_classes(report))} "
            f"{dimensions}D classes by maximum likelihood in Fourier space [Scheres2007] with "
            f"scipion-mlf {report['version']}, using {settings}. "
            f"{_METHOD_DESCRIPTIONS[options.get('method', 'mlf')]}, for "
            f"{len(report['iterations'])} iterations with a resolution limit of "
            f"{report['scoring_limit']:.1f} Å."
        )


class MlfSelectionProtocol(MlfClassesProtocol):
    """Publishes the classes of one job, with particle subsets selected by class and probability."""

    def _defineParams(self, form: Form) -> None:
        super()._defineParams(form)
        form.getSection("Input").addParam(
            "leastProbability",
            params.FloatParam,
            default=0.9,
            validators=[params.Range(0, 1)],
            expertLevel=LEVEL_ADVANCED,
            label="Minimum class probability",
            help="outputSureParticles contains the particles of good classes whose class "
            "probability is at least this value.",
        )

    def _createOutputs(self, output_directory: Path, report: Report) -> None:
        from ..sets.outputs import fill_copies, fill_members

        outputs = {}
        if report["options"].get("expand"):
            outputs["outputCopies"] = copies = self._createSetOfParticles("Copies")
            fill_copies(copies, self.getImages(), output_directory / "particles.star")
            self._defineOutputs(**outputs)
        outputs["outputClasses"] = classes = self._createClasses(output_directory, report)
        if report["best"] is None:
            self._publishOutputs(**outputs)
            raise InputError(NO_GOOD_CLASS_MESSAGE)
        outputs.update(self._createRepresentatives(classes, report))
        good_numbers = [entry["number"] for entry in get_good_classes(report)]
        for suffix, class_numbers, min_probability in (
            ("Good", good_numbers, 0),
            ("Sure", good_numbers, self.leastProbability.get()),
            ("Best", [report["best"]], 0),
        ):
            subset = self._createEmptySubset(suffix)
            fill_members(subset, classes, class_numbers, min_probability)
            if subset.getSize():
                outputs[f"output{suffix}Particles"] = subset
        self._publishOutputs(**outputs, outputFSCs=self._createFscCurves(report))

    def _createEmptySubset(self, suffix: str) -> Any:
        return self._createSetOfParticles(suffix)

    def _createFscCurves(self, report: Report) -> SetOfFSCs:
        curves = self._createSetOfFSCs()
        box_size_angstrom = report["box"] * report["pixel_size"]
        for entry in get_good_classes(report):
            label = f"class {entry['number']}, aligned to {report['scoring_limit']:.1f} Å"
            curve = FSC(objLabel=label, objId=entry["number"])
            frequencies = [shell / box_size_angstrom for shell in range(len(entry["fsc"]))]
            curve.setData(frequencies, entry["fsc"])
            curves.append(curve)
        return curves


class HelicalInputProtocol(ParticlesProtocol):
    """Adds a field for the STAR file with the helical columns, which Scipion's import drops."""

    def _defineParams(self, form: Form) -> None:
        super()._defineParams(form)
        form.getSection(Tab.HELIX.value).addParam(
            "helicalTable",
            params.FileParam,
            allowsNull=True,
            expertLevel=LEVEL_ADVANCED,
            label="STAR file of helical segments",
            help="Provides the filament and the angular priors of each particle. It is not needed "
            "for particles that this plugin imported.",
        )

    def convertInputStep(self, output_directory: str) -> None:
        from ..sets.geometry import add_helical_columns

        super().convertInputStep(output_directory)
        if helical_path := self.helicalTable.get():
            table_path = self._getJobInput(self._prepareDirectories(output_directory))
            add_helical_columns(table_path, Path(helical_path))

    def _getOutputDirectory(self, extra_identity: object) -> Path:
        if helical_path := self.helicalTable.get():
            extra_identity = [extra_identity, helical_path]
        return super()._getOutputDirectory(extra_identity)


class MlfAveragesProtocol(MlfClassesProtocol):
    """A classification whose classes are represented by 2D averages."""

    _optionsClass = Classify2dOptions
    _alignmentType = ALIGN_2D

    def _createRepresentatives(self, classes: SetOfClasses, report: Report) -> dict[str, Any]:
        averages = self._createSetOfAverages()
        return {"outputAverages": fill_representatives(averages, classes, report)}


class ProtMlfClassify2D(
    GpuProtocol, HelicalInputProtocol, MlfSelectionProtocol, MlfAveragesProtocol
):
    """Align and classify particles in 2D by maximum likelihood in Fourier space.

    The run determines the number of classes, flags junk classes and stops at convergence. Each
    particle's posterior probability for its class is stored as _mlfClassProbability.
    """

    _label = "2D classification"
    _manualPage = "usage"
    _pointerClasses: ClassVar = {"reference": "SetOfAverages, SetOfClasses2D"}
    _possibleOutputs: ClassVar = {
        "outputClasses": SetOfClasses2D,
        "outputAverages": SetOfAverages,
        RELION_OUTPUT: SetOfParticles,
        **_SELECTION_OUTPUTS,
    }


class MlfStatesProtocol(MlfSelectionProtocol):
    """A classification whose classes are represented by 3D maps."""

    _possibleOutputs: ClassVar = {
        "outputClasses": SetOfClasses3D,
        "outputVolumes": SetOfVolumes,
        "outputBestVolume": Volume,
        **_SELECTION_OUTPUTS,
    }

    def _createRepresentatives(self, classes: SetOfClasses, report: Report) -> dict[str, Any]:
        volumes, volume_class = self._createVolumeContainer()
        best_path = Path(classes[report["best"]].getRepresentative().getFileName())
        best_volume = create_volume(best_path, report["pixel_size"], volume_class)
        outputs = {
            "outputVolumes": fill_representatives(volumes, classes, report),
            "outputBestVolume": self._overlayReference(best_volume),
        }
        output_directory = Path(self.resultsFolder.get())
        if "outputMirrored" in self._possibleOutputs and any(output_directory.glob("mirrored_*")):
            outputs["outputMirrored"] = self._collectVolumes(
                output_directory, "mirrored", report["pixel_size"], "Mirrored"
            )
        return outputs

    def _createVolumeContainer(self) -> tuple[SetOfVolumes, type[Volume]]:
        """Return an empty set for the class maps, and the type of its items."""
        return self._createSetOfVolumes(), Volume


class ProtMlfClassify3D(GpuProtocol, HelicalInputProtocol, MlfStatesProtocol):
    """Align and classify particles in 3D by maximum likelihood in Fourier space.

    The run determines the number of classes, flags junk classes and stops at convergence. Each
    particle's posterior probability for its class is stored as _mlfClassProbability. Without a
    reference the run starts ab initio, and outputMirrored has the maps of opposite handedness.
    """

    _label = "3D classification"
    _manualPage = "states"
    _optionsClass = Classify3dOptions
    _pointerClasses: ClassVar = {
        "reference": "Volume, SetOfVolumes",
        "mask": "VolumeMask",
        "focus": "VolumeMask",
    }
    _possibleOutputs: ClassVar = {
        **MlfStatesProtocol._possibleOutputs,
        "outputMirrored": SetOfVolumes,
        "outputTrajectory": SetOfVolumes,
    }

    def _createRepresentatives(self, classes: SetOfClasses, report: Report) -> dict[str, Any]:
        trajectory = create_trajectory_output(self, Path(self.resultsFolder.get()))
        return {**super()._createRepresentatives(classes, report), **trajectory}


def fill_representatives(images: Any, classes: SetOfClasses, report: Report) -> Any:
    """Append the average or map of each good class to the set `images`, and return that set."""
    images.setSamplingRate(report["pixel_size"])
    for entry in get_good_classes(report):
        image = classes[entry["number"]].getRepresentative().clone()
        image.setObjId(entry["number"])
        images.append(image)
    return images
