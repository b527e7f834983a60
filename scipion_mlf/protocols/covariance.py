"""The protocol for 3D covariance analysis and continuous motion."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar

from pwem.objects import SetOfClasses, SetOfVolumes
from pyworkflow.object import Boolean, Float

from ..options import CovarianceOptions
from ..report.motion_summary import format_motion_summary
from ..report.summaries import format_class_summary, get_good_classes
from .base import Report, create_volume
from .classify import MlfStatesProtocol
from .motion import create_trajectory_output

_MAX_SUMMARY_COMPONENT_COUNT = 6
_METHOD_DESCRIPTIONS = {
    "low-rank": "by probabilistic PCA with cross-validation",
    "dense": "by least squares in a basis of blobs, solved by conjugate gradients",
}


class ProtMlfCovariance(MlfStatesProtocol):
    """Estimate the principal components of structural variability from aligned particles.

    Each particle's coordinates along the eigenvolumes are stored as _mlfCoordinate1 and so on, and
    are clustered into classes. outputVolumes can initialise a 3D classification, and outputSeries
    follows one eigenvolume. If the particles form a continuous motion, outputTrajectory has maps
    along it, _mlfPosition1 is each particle's position, and the viewer can select a region.
    """

    _label = "3D covariance"
    _manualPage = "variability"
    _optionsClass = CovarianceOptions
    _requiresPoses = True
    _pointerClasses: ClassVar = {"focus": "VolumeMask"}
    _possibleOutputs: ClassVar = {
        **MlfStatesProtocol._possibleOutputs,
        "outputEigenvolumes": SetOfVolumes,
        "outputSeries": SetOfVolumes,
        "outputTrajectory": SetOfVolumes,
    }

    def _createRepresentatives(self, classes: SetOfClasses, report: Report) -> dict[str, Any]:
        output_directory = Path(self.resultsFolder.get())
        pixel_size = report["pixel_size"]
        eigenvolumes = self._createSetOfVolumes("Eigenvolumes")
        eigenvolumes.setSamplingRate(pixel_size)
        for entry in report["components"]:
            path = output_directory / f"eigenvolume_{entry['number']:03d}.mrc"
            volume = create_volume(path, pixel_size)
            volume._mlfEigenvalue = Float(entry["eigenvalue"])
            volume._mlfSignificant = Boolean(entry["significant"])
            eigenvolumes.append(volume)
        series = self._collectVolumes(output_directory, "series", pixel_size, "Series")
        outputs = super()._createRepresentatives(classes, report)
        outputs.update(create_trajectory_output(self, output_directory))
        return {**outputs, "outputEigenvolumes": eigenvolumes, "outputSeries": series}

    def _formatSummary(self, report: Report) -> list[str]:
        return [
            *(format_motion_summary(report["motion"]) if report.get("motion") else ()),
            *(
                f"Component {entry['number']}: {entry['eigenvalue'] / entry['noise_level']:.1f} "
                "times the level of noise"
                for entry in report["components"][:_MAX_SUMMARY_COMPONENT_COUNT]
                if entry["significant"]
            ),
            *map(format_class_summary, get_good_classes(report)),
        ]

    def _formatMethods(self, report: Report) -> str:
        significant_count = sum(entry["significant"] for entry in report["components"])
        motion_text = ""
        if motion := report.get("motion"):
            motion_text = (
                f" The conformations were fitted by a smooth {motion['shape']}, their density was "
                "deconvolved from the particles' errors, and maps along it were reconstructed by "
                "kernel regression with cross-validated widths."
            )
        return (
            f"The 3D covariance of {report['particles']} particles was estimated "
            f"{_METHOD_DESCRIPTIONS[report['options']['method']]}, with CTF and noise weighting "
            f"[Scheres2007], using scipion-mlf {report['version']}. Of {len(report['components'])} "
            f"eigenvalues, {significant_count} exceeded the noise level in held-out particles."
            f"{motion_text}"
        )
