"""The base class of protocols that classify an open input set into open output sets."""

from __future__ import annotations

import time
from contextlib import closing
from pathlib import Path
from shutil import rmtree
from typing import Any
from uuid import uuid4

from pwem.objects import SetOfParticles
from pyworkflow.object import Set

from ..io.run_report import read_report
from ..options import PredictOptions
from ..report.summaries import get_good_classes
from .particles import ParticlesProtocol

POLL_INTERVAL_SECONDS = 5
_MAX_BATCH_SIZE = 20_000
# The set of all particles records which ones are processed, so it is written last.
_OUTPUT_SUFFIXES = "GoodParticles", "Particles"


def open_particle_set(path: Path) -> SetOfParticles:
    """Open or create the set in the SQLite file `path`, with its current properties."""
    particles = SetOfParticles(filename=str(path))
    if particles.getSize():
        particles.loadAllProperties()
    return particles


class StreamingProtocol(ParticlesProtocol):
    """A protocol with one step, which polls its input until that is closed and processed."""

    @classmethod
    def worksInStreaming(cls) -> bool:
        return True

    def _getStreamDirectory(self) -> Path:
        """Return the output directory, which must not depend on the size of the input."""
        raise NotImplementedError

    def _getOutputAlignment(self) -> str:
        raise NotImplementedError

    def _processParticles(
        self, directory: Path, particles: SetOfParticles, new_ids: list[int], particle_count: int
    ) -> None:
        """Process some or all of `new_ids`; the next poll passes the remainder again.

        `particle_count` is the number of enabled `particles`, including those already processed.
        """
        raise NotImplementedError

    def _finishStream(self, outputs: dict[str, Any]) -> None:
        """Publish the closed particle sets `outputs`, together with any other outputs."""
        raise NotImplementedError

    def _insertAllSteps(self) -> None:
        # The random argument stops Continue from skipping the step, so it finds new particles.
        directory = str(self._getStreamDirectory())
        self._insertFunctionStep(self.streamStep, directory, uuid4().hex, needsGPU=False)

    def streamStep(self, output_directory: str, _: str) -> None:
        directory = self._prepareDirectories(output_directory).parent
        while True:
            with closing(open_particle_set(Path(self.getImages().getFileName()))) as particles:
                is_closed = particles.isStreamClosed()
                ids = particles.getUniqueValues("id", "enabled = 1") if particles.getSize() else []
                new_ids = sorted(set(ids) - _read_ids(directory / "Particles.sqlite"))
                self._processParticles(directory, particles, new_ids, len(ids))
            if is_closed and not new_ids:
                break
            time.sleep(0 if is_closed else POLL_INTERVAL_SECONDS)
            self._store()  # Scipion misses an update made during its read, until the next update.
        outputs = {}
        for suffix in _OUTPUT_SUFFIXES:
            if (output := open_particle_set(directory / f"{suffix}.sqlite")).getSize():
                self._updateOutputSet(f"output{suffix}", output, Set.STREAM_CLOSED)
                outputs[f"output{suffix}"] = getattr(self, f"output{suffix}")
        self._finishStream(outputs)

    def _predictBatch(
        self, directory: Path, particles: SetOfParticles, new_ids: list[int], model_directory: Path
    ) -> None:
        """Assign the first batch of `new_ids` to the classes of the run in `model_directory`."""
        from ..sets.inputs import write_particles

        batch_directory = directory / "batch"
        table_path = directory / "input/particles.star"
        where = f"id IN ({', '.join(map(str, new_ids[:_MAX_BATCH_SIZE]))})"
        rmtree(batch_directory, ignore_errors=True)
        write_particles(particles, table_path, where)
        form_options = self.getOptions()
        names = (
            option.name for option in PredictOptions.get_declarations() if option.name != "run"
        )
        values = {name: getattr(form_options, name) for name in names}
        self._runJob(PredictOptions(run=model_directory, **values), [table_path], batch_directory)
        self._appendResults(directory, particles, batch_directory, where)

    def _appendResults(
        self, directory: Path, particles: SetOfParticles, job_directory: Path, where: str = "1"
    ) -> None:
        """Append to the outputs the particles that match the SQL condition `where`.

        They get their classes and poses from the job in `job_directory`. Particles that an output
        already contains are left unchanged.
        """
        from ..sets.outputs import ResultAssigner

        assign_results = ResultAssigner(
            job_directory / "particles.star", particles.getSamplingRate()
        )
        report = read_report(job_directory)
        for suffix, entries in zip(_OUTPUT_SUFFIXES, (get_good_classes(report), report["classes"])):
            class_numbers = {entry["number"] for entry in entries}
            stored_ids = _read_ids(directory / f"{suffix}.sqlite")
            output = open_particle_set(directory / f"{suffix}.sqlite")
            output.copyInfo(particles)
            output.setAlignment(self._getOutputAlignment())
            output.enableAppend()
            for particle in particles.iterItems(where=where):
                assign_results(particle)
                if particle.getObjId() not in stored_ids and particle.getClassId() in class_numbers:
                    output.append(particle)
            if output.getSize():
                self._updateOutputSet(f"output{suffix}", output, Set.STREAM_OPEN)

    def _formatProgress(self) -> str:
        total_count = len(getattr(self, "outputParticles", ()))
        good_count = len(getattr(self, "outputGoodParticles", ()))
        return f"{total_count} particles are classified, {good_count} of them into good classes."


def _read_ids(path: Path) -> set[int]:
    with closing(open_particle_set(path)) as particles:
        return set(particles.getIdSet()) if particles.getSize() else set()
