"""The protocol for 2D classification in streaming."""

from __future__ import annotations

from pathlib import Path
from shutil import rmtree
from typing import Any, ClassVar

from pwem.objects import SetOfAverages, SetOfClasses2D, SetOfParticles
from pyworkflow.object import String
from pyworkflow.protocol import LEVEL_ADVANCED, Form, params

from ..errors import InputError
from ..io.run_report import read_report
from ..options import Option
from ..report.summaries import NO_GOOD_CLASS_MESSAGE
from .base import RELION_OUTPUT
from .classify import MlfAveragesProtocol
from .gpu import GpuProtocol
from .streaming import StreamingProtocol

# Ratio of successive particle counts. All classifications together cost three times the last one.
_GROWTH_FACTOR = 1.5
# Classes from at least this many particles are not recomputed until the input closes.
_SUFFICIENT_PARTICLE_COUNT = 100_000
_FORM_OPTIONS = ("classes", "diameter", "mirrors", "max_resolution", "ignore_ctf", "seed", "memory")


class ProtMlfStream2D(GpuProtocol, StreamingProtocol, MlfAveragesProtocol):
    """Classify particles in 2D as they arrive, and output the good particles immediately.

    The classes are recomputed whenever the number of particles has grown by 50 %, and when the
    input closes. In between, each new batch is assigned to the latest classes.
    """

    _label = "streaming 2D classification"
    _possibleOutputs: ClassVar = {
        "outputGoodParticles": SetOfParticles,
        "outputParticles": SetOfParticles,
        RELION_OUTPUT: SetOfParticles,
        "outputClasses": SetOfClasses2D,
        "outputAverages": SetOfAverages,
    }

    def _defineParams(self, form: Form) -> None:
        super()._defineParams(form)
        form.getSection("Input").addParam(
            "firstBatch",
            params.IntParam,
            default=1000,
            validators=[params.GE(200)],
            expertLevel=LEVEL_ADVANCED,
            label="Initial batch size",
            help="The first classification starts when this many particles have arrived, or when "
            "the input closes.",
        )

    def getFormOptions(self) -> list[Option]:
        return [option for option in super().getFormOptions() if option.name in _FORM_OPTIONS]

    def getResultsDirectory(self) -> Path | None:
        """Return the output directory of the last finished classification."""
        path = self.getAttributeValue("classesFolder")
        return Path(path) if path else None

    def _getStreamDirectory(self) -> Path:
        return self._getOutputDirectory("stream")

    def _getOutputAlignment(self) -> str:
        return str(self._alignmentType)

    def _processParticles(
        self, directory: Path, particles: SetOfParticles, new_ids: list[int], particle_count: int
    ) -> None:
        model_directory = self.getResultsDirectory()
        classified_count = 0
        # Classes in another directory were computed before the form was changed.
        if model_directory and model_directory.parent == directory:
            classified_count = read_report(model_directory)["particles"]
        threshold = max(_GROWTH_FACTOR * classified_count, self.firstBatch.get())
        is_due = particle_count >= threshold and classified_count < _SUFFICIENT_PARTICLE_COUNT
        if is_due or (particles.isStreamClosed() and particle_count > classified_count):
            self._classifyAllParticles(directory, particles)
        elif new_ids and model_directory and classified_count:
            self._predictBatch(directory, particles, new_ids, model_directory)

    def _classifyAllParticles(self, directory: Path, particles: SetOfParticles) -> None:
        """Recompute the classes. A particle that was junk before may now be output as good."""
        from ..sets.inputs import write_particles

        table_path = directory / "input/particles.star"
        particle_count = write_particles(particles, table_path)
        job_directory = directory / f"classes_{particle_count}"
        for other_directory in set(directory.glob("classes_*")) - {job_directory}:
            if not (other_directory / "report.json").exists():  # The job was interrupted.
                rmtree(other_directory)
        self._runJob(self.getOptions(), [table_path], job_directory)
        self._appendResults(directory, particles, job_directory)
        report = read_report(job_directory)
        classes = self._createClasses(job_directory, report)
        self._defineOutputs(outputClasses=classes, **self._createRepresentatives(classes, report))
        self.classesFolder = String(str(job_directory))
        self._store()

    def _finishStream(self, outputs: dict[str, Any]) -> None:
        if outputs:
            outputs.update(outputClasses=self.outputClasses, outputAverages=self.outputAverages)
        self._publishOutputs(**outputs)
        if "outputGoodParticles" not in outputs:
            raise InputError(NO_GOOD_CLASS_MESSAGE)

    def _validateOptions(self) -> list[str]:
        # The checks use the particle count, which is not final while the input is open.
        is_open = self.getImages() is not None and self.getImages().isStreamOpen()
        return [] if is_open else super()._validateOptions()

    def _summary(self) -> list[str]:
        return [self._formatProgress(), *super()._summary()]
