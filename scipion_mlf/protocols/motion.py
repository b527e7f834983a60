"""The outputs of a continuous motion."""

from __future__ import annotations

from pathlib import Path

from pwem.objects import SetOfVolumes
from pyworkflow.object import Float

from ..io.motion import find_motion_directory, list_trajectory_maps
from ..io.run_report import read_report
from .base import MlfProtocol, create_volume


def create_trajectory_output(protocol: MlfProtocol, run_directory: Path) -> dict[str, SetOfVolumes]:
    """Return `outputTrajectory`, with half maps and positions, if the run found a motion."""
    directory = find_motion_directory(run_directory)
    if directory is None:
        return {}
    report = read_report(directory)
    volumes = protocol._createSetOfVolumes("Trajectory")
    volumes.setSamplingRate(report["pixel_size"])
    for path, position in zip(list_trajectory_maps(directory), report["motion"]["frames"]):
        volume = create_volume(path, report["pixel_size"])
        volume.setHalfMaps([str(path.with_name(f"{path.stem}_half{n}.mrc")) for n in (1, 2)])
        for number, value in enumerate(position, 1):
            setattr(volume, f"_mlfPosition{number}", Float(value))
        volumes.append(volume)
    return {"outputTrajectory": volumes}
