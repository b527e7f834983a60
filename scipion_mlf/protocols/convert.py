"""The protocol that imports particles from other programs' files."""

from __future__ import annotations

import time
from glob import glob
from pathlib import Path
from typing import ClassVar
from uuid import uuid4

from pwem.objects import SetOfParticles
from pyworkflow.object import Set
from pyworkflow.protocol import LEVEL_ADVANCED, Form, params

from ..errors import InputError
from ..options import ConvertOptions
from .base import RELION_OUTPUT, MlfProtocol
from .form import add_field, get_field_value, replace_flags_with_labels
from .streaming import POLL_INTERVAL_SECONDS, open_particle_set

_SENTINEL_NAME = "finished"
_PIXEL_SIZE_OPTION = ConvertOptions.get_declaration("pixel_size")


class ProtMlfConvert(MlfProtocol):
    """Import particles from RELION, Xmipp, cryoSPARC or an image stack, with no other plugin.

    The CTF parameters, optics groups, coordinates, micrograph names, alignments, classes and half
    sets are imported. The image files are not copied.
    """

    _label = "import particles"
    _manualPage = "formats"
    _possibleOutputs: ClassVar = {"outputParticles": SetOfParticles, RELION_OUTPUT: SetOfParticles}

    @classmethod
    def worksInStreaming(cls) -> bool:
        return True

    def _defineParams(self, form: Form) -> None:
        form.addSection(label="Input")
        form.addParam(
            "inputFile",
            params.FileParam,
            important=True,
            label="Particle file",
            help="A STAR, .xmd, .sel or .cs file, or an image stack. With a * in the path, all "
            "matching files are imported, including those that appear later.",
        )
        add_field(form, _PIXEL_SIZE_OPTION)
        form.addParam(
            "patience",
            params.FloatParam,
            default=60,
            validators=[params.GE(0)],
            expertLevel=LEVEL_ADVANCED,
            label="Timeout for new files (min)",
            help="With a * in the path, the import ends when the newest file reaches this age, or "
            f"when a file named {_SENTINEL_NAME} exists in the last directory before the *.",
        )

    def _insertAllSteps(self) -> None:
        # The random argument stops Continue from skipping the step, so it reads a changed file.
        self._insertFunctionStep(self.importStep, uuid4().hex, needsGPU=False)

    def importStep(self, _: str) -> None:
        if "*" in self.inputFile.get():
            self._watchFiles(self.inputFile.get())
            return
        particles = self._createSetOfParticles()
        self._importFile(particles, Path(self.inputFile.get()))
        self._publishOutputs(outputParticles=particles)

    def _watchFiles(self, pattern: str) -> None:
        """Import the files that match the glob `pattern` until the timeout or the sentinel file."""
        set_path = Path(self._getPath("arrived.sqlite"))
        # The underscore gives the prefix a last component even if it ends in a separator.
        sentinel_path = Path(f"{pattern.partition('*')[0]}_").with_name(_SENTINEL_NAME)
        imported_states: dict[str, tuple[float, int]] = {}
        previous_states: dict[str, tuple[float, int]] = {}
        start_time = time.time()
        while True:
            has_sentinel = sentinel_path.exists()
            names = [name for name in sorted(glob(pattern)) if name != str(sentinel_path)]
            states = {name: _get_file_state(name) for name in names}
            for name, state in states.items():
                # A file that is unchanged since the previous poll is no longer being written.
                if state == previous_states.get(name) != imported_states.get(name):
                    particles = open_particle_set(set_path)
                    particles.enableAppend()
                    self._importFile(particles, Path(name))
                    self._updateOutputSet("outputParticles", particles, Set.STREAM_OPEN)
                    imported_states[name] = state
            last_change_time = max((mtime for mtime, _ in states.values()), default=start_time)
            has_timed_out = time.time() - last_change_time > 60 * self.patience.get()
            if (has_sentinel or has_timed_out) and states.items() <= imported_states.items():
                break
            previous_states = states
            time.sleep(POLL_INTERVAL_SECONDS)
            self._store()
        if not imported_states:
            raise InputError(f"{pattern}: no matching file has appeared; correct the pattern")
        self._updateOutputSet("outputParticles", open_particle_set(set_path), Set.STREAM_CLOSED)
        outputs = {"outputParticles": open_particle_set(set_path)}
        self._defineOutputs(**self._createRelionOutput(outputs))

    def _importFile(self, particles: SetOfParticles, path: Path) -> None:
        from ..io.particles import ParticleTable
        from ..sets.outputs import fill_particles

        try:
            options = ConvertOptions(pixel_size=get_field_value(self, _PIXEL_SIZE_OPTION))
            fill_particles(particles, ParticleTable(path, options.pixel_size))
        except InputError as error:
            raise InputError(replace_flags_with_labels(str(error), [_PIXEL_SIZE_OPTION])) from None

    def _validate(self) -> list[str]:
        path = self.inputFile.get() or ""
        return [] if "*" in path or Path(path).is_file() else ["Select an existing particle file."]

    def _summary(self) -> list[str]:
        return [f"Imported from {self.inputFile.get()}"]


def _get_file_state(path: str) -> tuple[float, int]:
    """Return the modification time and the size."""
    status = Path(path).stat()
    return status.st_mtime, status.st_size
