"""The protocol for 3D reconstruction at fixed poses."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar

from pwem.objects import Volume

from ..options import ReconstructOptions
from ..report.summaries import format_resolution
from .base import Report, create_volume
from .particles import ParticlesProtocol

_METHOD_DESCRIPTIONS = {
    "fourier": "direct Fourier inversion",
    "wlsart": "weighted least-squares ART on blobs",
}


class ProtMlfReconstruct(ParticlesProtocol):
    """Reconstruct a CTF-corrected map from particles with a projection alignment."""

    _label = "reconstruct"
    _optionsClass = ReconstructOptions
    _requiresPoses = True
    _possibleOutputs: ClassVar = {"outputVolume": Volume}

    def _createOutputs(self, output_directory: Path, report: Report) -> None:
        volume = create_volume(output_directory / "map.mrc", report["pixel_size"])
        # Other protocols assume independent half maps, which a split after alignment cannot give.
        if report["given_halves"]:
            volume.setHalfMaps(
                [str(output_directory / f"map_half{number}.mrc") for number in (1, 2)]
            )
        self._publishOutputs(outputVolume=volume)

    def _formatSummary(self, report: Report) -> list[str]:
        halves = "the input half sets" if report["given_halves"] else "random halves (optimistic)"
        return [
            f"{report['particles']} particles; FSC resolution from {halves}: "
            f"{format_resolution(report)}."
        ]

    def _formatMethods(self, report: Report) -> str:
        options = report["options"]
        method = _METHOD_DESCRIPTIONS[options["reconstruction"]]
        return (
            f"A map with {options['symmetry']} symmetry was reconstructed from "
            f"{report['particles']} particles by {method}, "
            f"with CTF and noise weighting [Scheres2007], using scipion-mlf {report['version']}."
        )
