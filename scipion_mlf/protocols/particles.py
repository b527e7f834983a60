"""The base class of protocols whose form has a set of images and the options of one job."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from pwem.objects import Image, SetOfClasses, SetOfVolumes
from pyworkflow.object import Pointer
from pyworkflow.protocol import Form, params

from ..errors import InputError
from ..io.run_report import read_report
from ..options import ImageOptions, Option
from .base import MlfProtocol, Report
from .form import (
    add_tabs,
    get_field_value,
    is_pointer_option,
    replace_flags_with_labels,
)

# Scipion takes these from the input set, or has its own control for them.
_EXCLUDED_OPTIONS = (
    "threads",
    "gpu",
    "phase_flipped",
    "pixel_size",
    "from_class",
    "run",
    "tomograms",
)
# The method precedes the fields whose visibility depends on it.
_LEADING_OPTIONS = ("reference", "classes", "symmetry", "diameter", "method")


class ParticlesProtocol(MlfProtocol):
    """A protocol in three steps: convert the input, run the job, create the outputs."""

    _optionsClass: ClassVar[type[ImageOptions]]
    _requiresPoses: ClassVar = False
    _inputPointerClass = "SetOfParticles"
    _inputLabel = "Input particles"
    _inputHelp = "The CTF parameters, phase flipping and pixel size are read from the set."
    _importantPointers: ClassVar = ("reference",)
    _pointerClasses: ClassVar[dict[str, str]] = {}  # accepted Scipion types, by file option

    def _defineParams(self, form: Form) -> None:
        form.addSection(label="Input")
        form.addParam(
            "inputParticles",
            params.PointerParam,
            pointerClass=self._inputPointerClass,
            pointerCondition="hasAlignmentProj" if self._requiresPoses else None,
            important=True,
            label=self._inputLabel,
            help=self._inputHelp,
        )
        options = sorted(self.getFormOptions(), key=_get_field_sort_key)
        add_tabs(form, options, self._pointerClasses, self._importantPointers)
        form.addParallelSection(threads=4, mpi=1)

    def _insertAllSteps(self) -> None:
        # Continue skips a step whose arguments are unchanged, so each step is passed every value
        # that affects it, even if it does not read the argument.
        directory = str(self._getOutputDirectory(self.getImages().getSize()))
        max_iterations = self.getAttributeValue("iterations")
        min_probability = self.getAttributeValue("leastProbability")
        self._insertFunctionStep(self.convertInputStep, directory, needsGPU=False)
        self._insertFunctionStep(self.runJobStep, directory, max_iterations, needsGPU=False)
        self._insertFunctionStep(
            self.createOutputStep, directory, max_iterations, min_probability, needsGPU=False
        )

    def convertInputStep(self, output_directory: str) -> None:
        from ..sets.inputs import write_image, write_particles, write_volumes

        input_directory = self._prepareDirectories(output_directory)
        images = self.getImages()
        write_table = write_volumes if isinstance(images, SetOfVolumes) else write_particles
        job_input = self._getJobInput(input_directory)
        # A job input elsewhere is the directory of an earlier run, which needs no conversion.
        if job_input.parent == input_directory and not write_table(images, job_input):
            raise InputError("The input set has no enabled particle; choose another set.")
        for option in self.getFormOptions():
            for path, (image, pixel_size) in self.getOptionImages(option, input_directory).items():
                write_image(image, pixel_size, path)

    def runJobStep(self, output_directory: str, *_: object) -> None:
        input_directory = self._prepareDirectories(output_directory)
        job_input = self._getJobInput(input_directory)
        self._runJob(self.getOptions(input_directory), [job_input], Path(output_directory))

    def createOutputStep(self, output_directory: str, *_: object) -> None:
        self._createOutputs(Path(output_directory), read_report(Path(output_directory)))

    def _createOutputs(self, output_directory: Path, report: Report) -> None:
        """Convert the files of a finished job to Scipion objects, and publish them."""
        raise NotImplementedError

    def _validateOptions(self) -> list[str]:
        if self.inputParticles.get() is None:  # Scipion reports an empty required field itself.
            return []
        images = self.getImages()
        requires_poses = self._requiresPoses or any(
            map(self.getAttributeValue, ("keepPoses", "localSearch"))
        )
        if requires_poses and not (images.hasAlignmentProj() or images.hasAlignment3D()):
            return ["The particles have no projection alignment; classify or refine them in 3D."]
        try:
            options = self.getOptions()
            options.validate_for_dataset(
                images.getSize(), images.getXDim(), images.getSamplingRate()
            )
        except InputError as error:
            return [replace_flags_with_labels(str(error), self.getFormOptions())]
        return []

    def getImagesPointer(self) -> Pointer:
        return self.inputParticles

    def getImages(self) -> Any:
        """Return the set of particles or volumes that the job processes."""
        return self.getImagesPointer().get()

    def _getJobInput(self, input_directory: Path) -> Path:
        """Return the job's positional argument."""
        return input_directory / "particles.star"

    def getFormOptions(self) -> list[Option]:
        """Return the job's options for which a field is generated."""
        options = self._optionsClass.get_declarations()
        return [option for option in options if option.name not in _EXCLUDED_OPTIONS]

    def getOptions(self, input_directory: Path = Path(), **overrides: Any) -> Any:
        """Return the job's options. Its files are those that `convertInputStep` writes."""
        values = {"threads": max(self.numberOfThreads.get(), 1)}
        for option in self.getFormOptions():
            if not is_pointer_option(option):
                values[option.name] = get_field_value(self, option)
            elif paths := list(self.getOptionImages(option, input_directory)):
                values[option.name] = paths if option.arity == "many" else paths[0]
        return self._optionsClass(**{**values, **overrides})

    def getOptionImages(
        self, option: Option, input_directory: Path = Path()
    ) -> dict[Path, tuple[Image, float]]:
        """Return the enabled images of a pointer field and their pixel sizes in Å.

        The keys are the MRC files in `input_directory` to which the images are converted. A set of
        classes contributes its representatives. Other kinds of field have no images.
        """
        source = get_field_value(self, option) if is_pointer_option(option) else None
        if source is None:
            return {}
        items = [source] if isinstance(source, Image) else filter(Image.isEnabled, source)
        images = {}
        for number, item in enumerate(items, 1):
            image = (item if isinstance(item, Image) else item.getRepresentative()).clone()
            # Classes report their particles' sampling rate, and a representative's may differ.
            own_pixel_size = isinstance(source, SetOfClasses) and image.getSamplingRate()
            path = input_directory / f"{option.name}_{number:03d}.mrc"
            images[path] = image, own_pixel_size or source.getSamplingRate()
        return images

    def _getOutputDirectory(self, extra_identity: object) -> Path:
        """Return the directory for the input, the non-default options and `extra_identity`."""
        identity = [self.inputParticles.getUniqueId(), extra_identity]
        for option in self.getFormOptions():
            images = self.getOptionImages(option).values()
            locations = [(*image.getLocation(), pixel_size) for image, pixel_size in images]
            value = locations if is_pointer_option(option) else get_field_value(self, option)
            if option.affects_result and value not in (option.default, []):
                identity.append([option.name, value])
        return self._getHashedDirectory(identity)


def _get_field_sort_key(option: Option) -> tuple[int, bool, bool]:
    is_leading = option.name in _LEADING_OPTIONS and not option.methods
    rank = _LEADING_OPTIONS.index(option.name) if is_leading else len(_LEADING_OPTIONS)
    return rank, option.expert, bool(option.methods)
