"""The protocol that estimates the occupancy of symmetry-related sites."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar

from pwem.objects import SetOfParticles, Volume

from ..options import OccupancyOptions
from ..report.summaries import format_occupancy_summary
from .base import Report, create_volume
from .particles import ParticlesProtocol


class ProtMlfOccupancy(ParticlesProtocol):
    """Estimate the occupancy of a ligand or subunit at a site and its symmetry-related sites.

    outputParticles stores the probability that each site is occupied as _mlfSite1 and so on, and
    their sum as _mlfSitesFilled. outputSubparticles has one sub-particle per site, with its
    probability as _mlfSiteFilled.
    """

    _label = "occupancy"
    _manualPage = "occupancy"
    _optionsClass = OccupancyOptions
    _requiresPoses = True
    _importantPointers: ClassVar = ("focus",)
    _pointerClasses: ClassVar = {"focus": "VolumeMask", "decoy": "VolumeMask"}
    _possibleOutputs: ClassVar = {
        "outputParticles": SetOfParticles,
        "outputSubparticles": SetOfParticles,
        "outputFilled": Volume,
        "outputEmpty": Volume,
    }

    def _createOutputs(self, output_directory: Path, report: Report) -> None:
        from ..sets.outputs import fill_copies

        outputs = {}
        if report["varies"]:
            for name in ("Filled", "Empty"):
                path = output_directory / f"{name.lower()}.mrc"
                outputs[f"output{name}"] = create_volume(path, report["pixel_size"])
        for name, report_key in ("Particles", "varies"), ("Subparticles", "window"):
            if report[report_key]:
                outputs[f"output{name}"] = particles = self._createSetOfParticles(name)
                fill_copies(particles, self.getImages(), output_directory / f"{name.lower()}.star")
        self._publishOutputs(**outputs)

    def _formatSummary(self, report: Report) -> list[str]:
        return format_occupancy_summary(report)

    def _formatMethods(self, report: Report) -> str:
        search = "after a local search" if report["options"]["local_search"] else "at fixed poses"
        return (
            f"The {len(report['sites'])} sites of each of {report['particles']} particles were "
            f"scored {search}, after signal subtraction, against a cross-validated difference map "
            "by maximum likelihood in Fourier space [Scheres2007] with "
            f"scipion-mlf {report['version']}. {format_occupancy_summary(report)[0]}"
        )
