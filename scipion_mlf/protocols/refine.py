"""The protocol for gold-standard refinement."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, ClassVar

from pwem.objects import SetOfClasses, SetOfParticles, SetOfVolumes, Volume

from ..io.files import write_text
from ..options import RefineOptions
from ..options.refine import MIN_REFINED_PARTICLE_COUNT
from ..report.refinement_summary import format_refinement_summary
from .base import MlfProtocol, Report, create_volume
from .classify import HelicalInputProtocol
from .gpu import GpuProtocol
from .postprocess import (
    POSTPROCESSING_OUTPUTS,
    create_postprocessed_volumes,
    fill_fsc_curves,
    format_postprocessing_methods,
)


class ProtMlfRefine(GpuProtocol, HelicalInputProtocol):
    """Refine a map with independent half sets, then mask and sharpen it.

    Given 3D classes, it refines each one that is enabled and not junk. outputVolumes and
    outputSharpenedVolumes then have all maps, and the other volumes are those of the class with the
    best resolution. Without a reference, the run starts from the particles' alignment.
    """

    _label = "3D refinement"
    _manualPage = "refinement"
    _optionsClass = RefineOptions
    _inputPointerClass = "SetOfParticles, SetOfClasses3D"
    _inputLabel = "Input particles or classes"
    _pointerClasses: ClassVar = {"reference": "Volume, SetOfVolumes", "mask": "VolumeMask"}
    _possibleOutputs: ClassVar = {
        "outputVolume": Volume,
        "outputParticles": SetOfParticles,
        "outputVolumes": SetOfVolumes,
        "outputSharpenedVolumes": SetOfVolumes,
        **POSTPROCESSING_OUTPUTS,
    }

    def getImages(self) -> Any:
        source = self.inputParticles.get()
        return source.getImages() if isinstance(source, SetOfClasses) else source

    def getOptions(self, input_directory: Path = Path(), **overrides: Any) -> Any:
        overrides = {"from_class": self._getClassNumbers(), **overrides}
        return super().getOptions(input_directory, **overrides)

    def _getClassNumbers(self) -> list[int]:
        """Return the input's classes that are to be refined; a set of particles has none."""
        source = self.inputParticles.get()
        return [
            item.getObjId()
            for item in (source if isinstance(source, SetOfClasses) else ())
            if item.isEnabled()
            and not item.getAttributeValue("_mlfJunk")
            and item.getSize() >= MIN_REFINED_PARTICLE_COUNT
        ]

    def _getOutputDirectory(self, extra_identity: object) -> Path:
        return super()._getOutputDirectory([extra_identity, self._getClassNumbers()])

    def convertInputStep(self, output_directory: str) -> None:
        from ..sets.inputs import apply_classes

        super().convertInputStep(output_directory)
        input_directory = self._prepareDirectories(output_directory)
        producer = self.inputParticles.getObjValue()
        report = producer.getReport() if isinstance(producer, MlfProtocol) else None
        if isinstance(classes := self.inputParticles.get(), SetOfClasses):
            apply_classes(classes, self._getJobInput(input_directory))
        elif report:  # a set of particles gives one map, whatever their classes
            report.pop("classes", None)
        # A set does not record its symmetry, so the job inherits it from this report.
        if report and not report.get("unfinished"):
            write_text(input_directory / "report.json", json.dumps(report))

    def _createOutputs(self, output_directory: Path, report: Report) -> None:
        from ..sets.outputs import fill_refined

        entries = report.get("refined_classes") or [
            {**report, "number": (report["options"]["from_class"] or [1])[0], "directory": ""}
        ]
        volumes, sharpened_volumes = map(self._createSetOfVolumes, ("", "Sharpened"))
        maps_by_number = {}
        for entry in entries:
            maps = self._createMaps(output_directory / entry["directory"], report)
            maps_by_number[entry["number"]] = maps
            for target, name in (
                (volumes, "outputVolume"),
                (sharpened_volumes, "outputSharpenedVolume"),
            ):
                item = maps[name].clone()
                item.setObjId(entry["number"])
                target.setSamplingRate(report["pixel_size"])
                target.append(item)
        particles = self._createSetOfParticles()
        paths = [output_directory / entry["directory"] / "particles.star" for entry in entries]
        fill_refined(particles, self.getImages(), paths)
        self._publishOutputs(
            **maps_by_number[min(entries, key=lambda entry: entry["resolution"])["number"]],
            outputParticles=particles,
            outputVolumes=volumes,
            outputSharpenedVolumes=sharpened_volumes,
            outputFSCs=fill_fsc_curves(self._createSetOfFSCs(), report),
        )

    def _createMaps(self, directory: Path, report: Report) -> dict[str, Volume]:
        """Return the volumes of one refinement by output name, superposed on any reference."""
        from ..sets.origins import overlay_reference

        volume = create_volume(directory / "map.mrc", report["pixel_size"])
        volume.setHalfMaps([str(directory / f"map_half{number}.mrc") for number in (1, 2)])
        maps = {"outputVolume": volume, **create_postprocessed_volumes(directory, report)}
        if references := self.getOptionImages(RefineOptions.get_declaration("reference")):
            for item in maps.values():
                overlay_reference(item, *next(iter(references.values())))
        return maps

    def _validateOptions(self) -> list[str]:
        source = self.inputParticles.get()
        if isinstance(source, SetOfClasses) and not self._getClassNumbers():
            return ["The input has no enabled class with enough particles that is not junk."]
        has_start = self.reference.get() is not None or self.helixTwist.get() is not None
        if isinstance(source, SetOfParticles) and not (has_start or source.hasAlignmentProj()):
            return ["The particles have no projection alignment; choose a reference map."]
        return super()._validateOptions()

    def _formatSummary(self, report: Report) -> list[str]:
        if report.get("unfinished"):
            return [
                f"After {len(report['iterations'])} iterations, the half sets support an "
                f"alignment to {report['scoring_limit']:.1f} Å."
            ]
        return format_refinement_summary(report)

    def _formatMethods(self, report: Report) -> str:
        options = report["options"]
        symmetry = options["symmetry"] + (" and helical" if options["helix"] else "")
        return (
            f"{report['particles']} particles were refined with {symmetry} symmetry by maximum "
            f"likelihood in Fourier space [Scheres2007] with scipion-mlf {report['version']}, in "
            f"independent half sets and with {options['regularization']} regularisation. "
            f"{format_postprocessing_methods(report)}"
        )
