"""The protocol that simulates the demo data set."""

from __future__ import annotations

from typing import ClassVar

from pwem.objects import SetOfParticles, Volume
from pyworkflow.protocol import Form

from ..options import DemoOptions
from .base import MlfProtocol, create_volume
from .form import add_field


class ProtMlfSimulate(MlfProtocol):
    """Simulate 2,000 particles: 60 % of a complex, 30 % of it with a ligand, and 10 % noise."""

    _label = "simulate demo data"
    _possibleOutputs: ClassVar = {"outputParticles": SetOfParticles, "outputVolume": Volume}

    def _defineParams(self, form: Form) -> None:
        form.addSection(label="Input")
        add_field(form, DemoOptions.get_declaration("seed"))

    def _insertAllSteps(self) -> None:
        self._insertFunctionStep(self.simulateStep, self.seed.get(), needsGPU=False)

    def simulateStep(self, seed: int) -> None:
        from ..io.particles import ParticleTable
        from ..jobs.demo import simulate_dataset
        from ..sets.outputs import fill_particles

        output_directory = self._getHashedDirectory([seed])
        particles = self._createSetOfParticles()
        simulate_dataset(output_directory, DemoOptions(seed=seed).seed)
        fill_particles(particles, ParticleTable(output_directory / "particles.star"))
        reference = create_volume(output_directory / "reference.mrc", particles.getSamplingRate())
        self._publishOutputs(outputParticles=particles, outputVolume=reference)

    def _summary(self) -> list[str]:
        return [str(self.__doc__)]
