"""The base class of all protocols: job execution, output registration and the summary."""

from __future__ import annotations

import hashlib
import inspect
import json
import shlex
import sys
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any, Dict, Sequence

from pwem.objects import SetOfParticles, SetOfVolumes, Volume
from pwem.protocols import EMProtocol
from pyworkflow.constants import BETA
from pyworkflow.object import String

from ..errors import ERROR_PREFIX, InputError
from ..io.run_report import read_report
from ..options import Options
from .form import replace_flags_with_labels
from .scheduling import abort_dependent_runs

Report = Dict[str, Any]  # the content of report.json

RELION_OUTPUT = "outputRelionParticles"
_MANUAL_DIRECTORY = Path(__file__).parents[1] / "manual"  # a link to docs/, copied into wheels


class MlfProtocol(EMProtocol):
    """A protocol that runs a job as a subprocess and registers its files as outputs.

    Projects store the parameter, output and step names, and the attribute `resultsFolder`, so
    these must not be renamed.
    """

    _devStatus = BETA
    _manualPage = "scipion"  # the stem of a file in docs/

    @classmethod
    def getHelpText(cls) -> str:
        links = (
            f"[[{_MANUAL_DIRECTORY / page}.md][{page}.md]]"
            for page in dict.fromkeys((cls._manualPage, "scipion", "options", "tutorial"))
        )
        return f"{inspect.cleandoc(super().getHelpText())}\n\nManual: {', '.join(links)}"

    def getRunName(self) -> str:
        # The Methods tab puts the name between underscores, so one in the name breaks its markup.
        return str(super().getRunName()).replace("scipion_mlf", "scipion-mlf")

    def getResultsDirectory(self) -> Path | None:
        """Return the output directory of the last job started, even if the form has changed."""
        path = self.getAttributeValue("resultsFolder")
        return Path(path) if path else None

    def getReport(self) -> Report | None:
        """Return the job's report, which is partial while it runs, or None if there is none."""
        output_directory = self.getResultsDirectory()
        try:
            return read_report(output_directory) if output_directory else None
        except InputError:
            return None

    def _formatSummary(self, report: Report) -> list[str]:
        """Return the protocol-specific lines of the summary."""
        raise NotImplementedError

    def _formatMethods(self, report: Report) -> str:
        """Return the text for the methods section of a paper."""
        raise NotImplementedError

    def _getHashedDirectory(self, identity: list[Any]) -> Path:
        """Return the output directory for `identity`, the JSON values of the inputs and options.

        With one directory per identity, Continue resumes an unchanged job, restarts a changed one,
        and never overwrites maps that other protocols use. A change to the hash or to a caller's
        `identity` would restart the jobs of existing projects.
        """
        digest = hashlib.sha256(json.dumps(identity).encode()).hexdigest()
        return Path(self._getExtraPath(f"run_{digest[:8]}"))

    def _prepareDirectories(self, output_directory: str) -> Path:
        """Store `output_directory`; create and return its subdirectory for converted inputs."""
        self.resultsFolder = String(output_directory)
        self._store()
        input_directory = Path(output_directory, "input")
        input_directory.mkdir(parents=True, exist_ok=True)
        return input_directory

    def _runJob(
        self, options: Options, input_paths: Sequence[Path], output_directory: Path
    ) -> None:
        """Run the command of `options`. If it prints an error, raise that as an InputError."""
        argv = ["-m", "scipion_mlf", options.job, *map(str, input_paths)]
        argv += ["--out", str(output_directory), *options.to_argv()]
        stderr_path = Path(self.getStderrLog())
        stderr_offset = stderr_path.stat().st_size
        try:
            self.runJob(shlex.quote(sys.executable), shlex.join(argv))
        except CalledProcessError:
            # Scipion displays the exception's text, so it must be the job's error message.
            stderr = stderr_path.read_bytes()[stderr_offset:].decode(errors="replace")
            if ERROR_PREFIX not in stderr:
                raise
            message = stderr.rpartition(ERROR_PREFIX)[2].splitlines()[0]
            raise InputError(
                replace_flags_with_labels(message, options.get_declarations())
            ) from None

    def _collectVolumes(
        self, directory: Path, file_prefix: str, pixel_size: float, set_suffix: str = ""
    ) -> SetOfVolumes:
        """Return a set of the maps `<file_prefix>_001.mrc`, ... in `directory`."""
        volumes = self._createSetOfVolumes(set_suffix)
        volumes.setSamplingRate(pixel_size)
        for path in sorted(directory.glob(f"{file_prefix}_???.mrc")):
            volumes.append(create_volume(path, pixel_size))
        return volumes

    def _createRelionOutput(self, outputs: dict[str, Any]) -> dict[str, SetOfParticles]:
        """Return a copy of the main particle output for RELION's plugin, if it is aligned in 2D."""
        from ..sets.outputs import fill_for_relion

        has_good = "outputGoodParticles" in self._possibleOutputs
        source = outputs.get("outputGoodParticles" if has_good else "outputParticles")
        if not isinstance(source, SetOfParticles) or not source.hasAlignment2D():
            return {}
        source.write()
        particles = self._createSetOfParticles("Relion")
        fill_for_relion(particles, source)
        return {RELION_OUTPUT: particles}

    def _publishOutputs(self, **outputs: Any) -> None:
        """Replace all outputs by `outputs`, and abort scheduled runs that need a missing one."""
        outputs.update(self._createRelionOutput(outputs))
        for name, output in list(self.iterOutputAttributes()):
            if name not in outputs:
                self.deleteOutput(output)
        self._defineOutputs(**outputs)
        for _, pointer in self.iterInputAttributes():
            for output in outputs.values() if pointer.get() is not None else ():
                self._defineSourceRelation(pointer, output)
        if missing_names := set(self._possibleOutputs) - set(outputs):
            abort_dependent_runs(self, missing_names)

    def _validate(self) -> list[str]:
        # Scipion would otherwise start a scheduled run before its optional inputs exist.
        if any(pointer.get() is None for _, pointer in self.iterInputAttributes()):
            return ["An input does not exist yet; schedule this run, or wait for its source run."]
        return self._validateOptions()

    def _validateOptions(self) -> list[str]:
        """Return the errors in the form's values. Every input that is selected exists."""
        return []

    def _summary(self) -> list[str]:
        report, output_directory = self.getReport(), self.getResultsDirectory()
        if report is None or output_directory is None:
            return ["No results yet."]
        lines = self._formatSummary(report) + [f"*Warning:* {text}" for text in report["warnings"]]
        link = f"Report: [[{(output_directory / 'report.html').absolute()}][report.html]]"
        return lines if report.get("unfinished") else [*lines, link]

    def _methods(self) -> list[str]:
        report = self.getReport()
        return [] if report is None or report.get("unfinished") else [self._formatMethods(report)]

    def _citations(self) -> list[str]:
        return ["Scheres2007"]


def create_volume(path: Path, pixel_size: float, volume_class: type[Volume] = Volume) -> Volume:
    volume = volume_class(location=str(path))
    volume.setSamplingRate(pixel_size)
    return volume
