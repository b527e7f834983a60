"""The protocol for the 3D variance map at fixed poses."""

from __future__ import annotations

from pathlib import Path
from typing import ClassVar

from pwem.objects import SetOfVolumes, Volume, VolumeMask

from ..options import VarianceOptions
from .base import Report, create_volume
from .particles import ParticlesProtocol


class ProtMlfVariance(ParticlesProtocol):
    """Estimate the 3D variance map of aligned particles, and its significance above the noise.

    outputFocus is a mask around the significant regions, for a focused classification.
    """

    _label = "3D variance"
    _manualPage = "variability"
    _optionsClass = VarianceOptions
    _requiresPoses = True
    _possibleOutputs: ClassVar = {
        "outputVariance": Volume,
        "outputSignificance": Volume,
        "outputFocus": VolumeMask,
        "outputEigenvolumes": SetOfVolumes,
    }

    def _createOutputs(self, output_directory: Path, report: Report) -> None:
        pixel_size = report["pixel_size"]
        outputs = {
            "outputVariance": create_volume(output_directory / "variance.mrc", pixel_size),
            "outputSignificance": create_volume(output_directory / "significance.mrc", pixel_size),
        }
        if report["peaks"]:
            outputs["outputFocus"] = create_volume(
                output_directory / "focus.mrc", pixel_size, VolumeMask
            )
        if report["options"].get("keep_resamples"):
            outputs["outputEigenvolumes"] = self._collectVolumes(
                output_directory, "eigenvolume", pixel_size
            )
        self._publishOutputs(**outputs)

    def _formatSummary(self, report: Report) -> list[str]:
        return [
            "Peak at ({:.0f}, {:.0f}, {:.0f}) Å: ".format(*peak["position"])
            + f"{peak['significance']:.1f} standard errors"
            for peak in report["peaks"]
        ] or ["No region has significant variance, so there is no focus mask."]

    def _formatMethods(self, report: Report) -> str:
        resample_count = report.get("resamples")
        source = f"{resample_count} view-balanced half-set maps" if resample_count else "residuals"
        return (
            f"The 3D variance of {report['particles']} particles was estimated from {source}, "
            "with CTF and noise weighting [Scheres2007], using scipion-mlf "
            f"{report['version']}. The significance threshold was {report['level']:.1f} standard "
            "errors above the variance of the phase-randomised residuals."
        )
