"""The protocol that post-processes half maps, and the outputs that it shares with refinement."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from pwem.objects import FSC, SetOfFSCs, Volume, VolumeMask
from pyworkflow.protocol import Form, params

from ..errors import InputError
from ..io.run_report import read_report
from ..options import PostprocessOptions
from ..report.refinement_summary import format_refinement_summary
from ..report.summaries import format_resolution
from .base import MlfProtocol, Report, create_volume
from .form import add_field, get_field_settings, get_field_value, replace_flags_with_labels

POSTPROCESSING_OUTPUTS = {
    "outputSharpenedVolume": Volume,
    "outputMask": VolumeMask,
    "outputLocalResolution": Volume,
    "outputFSCs": SetOfFSCs,
}
_CURVE_LABELS = {
    "fsc": "corrected",
    "fsc_masked": "masked",
    "fsc_unmasked": "unmasked",
    "fsc_randomized": "phase-randomised",
}
_VALUE_OPTIONS = [PostprocessOptions.get_declaration(name) for name in ("b_factor", "pixel_size")]


def create_postprocessed_volumes(directory: Path, report: Report) -> dict[str, Volume]:
    """Return the volumes of `POSTPROCESSING_OUTPUTS` by name."""
    stems = {
        "outputSharpenedVolume": "map_sharpened",
        "outputMask": "mask",
        "outputLocalResolution": "local_resolution",
    }
    return {
        name: create_volume(
            directory / f"{stem}.mrc", report["pixel_size"], POSTPROCESSING_OUTPUTS[name]
        )
        for name, stem in stems.items()
    }


def fill_fsc_curves(curves: SetOfFSCs, report: Report) -> SetOfFSCs:
    """Append the FSCs of one map, or the corrected FSC of each refined class; return `curves`."""
    values_by_label = {
        f"class {entry['number']}": entry["fsc"] for entry in report.get("refined_classes", ())
    } or {label: report[key] for key, label in _CURVE_LABELS.items()}
    box_size_angstrom = report["box"] * report["pixel_size"]
    for label, values in values_by_label.items():
        curve = FSC(objLabel=label)
        curve.setData([shell / box_size_angstrom for shell in range(len(values))], values)
        curves.append(curve)
    return curves


def format_postprocessing_methods(report: Report) -> str:
    """Return the sentences of a methods section on the resolution and the sharpening."""
    entries = report.get("refined_classes", [report])
    text = (
        f"The resolution, {', '.join(map(format_resolution, entries))}, is that at which the FSC "
        "of the masked half maps falls to 0.143, after correction by phase randomisation."
    )
    if b_factors := [f"{entry['b_factor']:.0f}" for entry in entries if entry["b_factor"]]:
        text += f" Sharpening used a B-factor of {', '.join(b_factors)} Å²."
    return text


class ProtMlfPostprocess(MlfProtocol):
    """Mask and sharpen a map, and measure its global, local and directional resolution.

    The input needs the half maps of a gold-standard refinement, from any program.
    """

    _label = "post-processing"
    _manualPage = "refinement"
    _possibleOutputs: ClassVar = POSTPROCESSING_OUTPUTS

    def _defineParams(self, form: Form) -> None:
        form.addSection(label="Input")
        form.addParam(
            "inputVolume",
            params.PointerParam,
            pointerClass="Volume",
            important=True,
            label="Refined map",
            help="A map with its two unfiltered half maps.",
        )
        form.addParam(
            "mask",
            params.PointerParam,
            pointerClass="VolumeMask",
            allowsNull=True,
            **get_field_settings(PostprocessOptions.get_declaration("mask")),
        )
        for option in _VALUE_OPTIONS:
            add_field(form, option)
        form.addParallelSection(threads=4, mpi=0)

    def _insertAllSteps(self) -> None:
        input_ids = [pointer.getUniqueId() for _, pointer in self.iterInputAttributes()]
        values = [get_field_value(self, option) for option in _VALUE_OPTIONS]
        output_directory = str(
            self._getHashedDirectory([*input_ids, *self._getHalfMaps(), *values])
        )
        self._insertFunctionStep(self.postprocessStep, output_directory, needsGPU=False)

    def postprocessStep(self, output_directory: str) -> None:
        from ..sets.inputs import write_image

        input_directory = self._prepareDirectories(output_directory)
        source, options = self.inputVolume.get(), self.getOptions(input_directory)
        half_paths = [input_directory / f"half{number}.mrc" for number in (1, 2)]
        for name, path in zip(self._getHalfMaps(), half_paths):
            half_map = source.clone()
            half_map.setLocation(name)
            write_image(half_map, source.getSamplingRate(), path)
        if options.mask:
            write_image(self.mask.get(), self.mask.get().getSamplingRate(), options.mask)
        self._runJob(options, half_paths, Path(output_directory))
        report = read_report(Path(output_directory))
        volumes = create_postprocessed_volumes(Path(output_directory), report)
        for volume in volumes.values() if source.hasOrigin() else ():
            origin, scale = (
                source.getOrigin().clone(),
                report["pixel_size"] / source.getSamplingRate(),
            )
            origin.setShifts(*(scale * shift for shift in origin.getShifts()))
            volume.setOrigin(origin)
        self._publishOutputs(**volumes, outputFSCs=fill_fsc_curves(self._createSetOfFSCs(), report))

    def getOptions(self, input_directory: Path = Path()) -> PostprocessOptions:
        """Return the job's options. Its mask is the file that `postprocessStep` writes."""
        values = {option.name: get_field_value(self, option) for option in _VALUE_OPTIONS}
        mask_path = None if self.mask.get() is None else input_directory / "mask.mrc"
        thread_count = max(self.numberOfThreads.get(), 1)
        return PostprocessOptions(threads=thread_count, mask=mask_path, **values)

    def _getHalfMaps(self) -> list[Any]:
        return list(self.inputVolume.get().getHalfMaps(asList=True))

    def _validateOptions(self) -> list[str]:
        if self.inputVolume.get() is not None and len(self._getHalfMaps()) != 2:
            return ["The map has no half maps; choose the output of a refinement."]
        try:
            self.getOptions()
        except InputError as error:
            return [replace_flags_with_labels(str(error), _VALUE_OPTIONS)]
        return []

    def _formatSummary(self, report: Report) -> list[str]:
        return format_refinement_summary(report)

    def _formatMethods(self, report: Report) -> str:
        return (
            f"The half maps were post-processed with scipion-mlf {report['version']}. "
            f"{format_postprocessing_methods(report)}"
        )
