"""The output directory of a running job: its lock, its maps and its report."""

from __future__ import annotations

import logging
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Dict, Iterable, Iterator, Mapping

from ..algorithms.backend.executor import Executor
from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.poses import Poses
from ..errors import AlreadyFinishedError
from ..io.mrc import write_mrc
from ..io.run_identity import compute_run_identity
from ..io.run_lock import lock_output_directory
from ..io.run_report import create_report_header, write_report
from ..io.table import Table
from ..options import ImageOptions
from .job_input import Columns, JobInput

Report = Dict[str, Any]


class _WarningCollector(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(record.getMessage())


@contextmanager
def collect_warnings() -> Iterator[list[str]]:
    """Yield a list that receives every warning that the package logs."""
    collector = _WarningCollector()
    logger = logging.getLogger(__name__.partition(".")[0])
    logger.addHandler(collector)
    try:
        yield collector.messages
    finally:
        logger.removeHandler(collector)


@dataclass(frozen=True)
class JobOutput:
    """Only the root rank writes. `start_time` is a reading of `time.perf_counter`."""

    directory: Path
    options: ImageOptions
    executor: Executor
    warnings: list[str]
    start_time: float

    @property
    def is_root(self) -> bool:
        return self.executor.is_root

    @contextmanager
    def lock_directory(self, digests: dict[str, str], max_iterations: int = 0) -> Iterator[None]:
        """Apply `lock_output_directory` to the run with these input `digests`. Collective."""
        identity = compute_run_identity(self.options, **digests)
        with ExitStack() as stack:
            finished_report = None
            try:
                if self.is_root:
                    stack.enter_context(
                        lock_output_directory(self.directory, identity, max_iterations)
                    )
            except AlreadyFinishedError as finished:
                finished_report = finished.report
            # The other ranks wait here for the directory.
            if finished_report := self.executor.broadcast_from_root(finished_report):
                raise AlreadyFinishedError(finished_report)
            yield

    def write_maps(self, data: JobInput, maps: Mapping[str, Array]) -> None:
        """Write each centred map as NAME.mrc, with a header that overlays the input's maps."""
        for name, values in maps.items():
            path = self.directory / f"{name}.mrc"
            write_mrc(path, values, data.particles.pixel_size, data.frame.output_origin)

    def write_numbered_maps(self, data: JobInput, prefix: str, maps: Iterable[Array]) -> None:
        for number, values in enumerate(maps, 1):
            self.write_maps(data, {f"{prefix}_{number:03d}": values})

    def write_particles(
        self, data: JobInput, poses: Poses | None, columns: Columns
    ) -> dict[str, Table]:
        """Write the input table with any new `poses` and `columns`, and return its blocks."""
        path = self.directory / "particles.star"
        return data.table.write_star(path, poses, data.particles.pixel_size, columns)

    def create_report(self, data: JobInput, **entries: Any) -> Report:
        particles = data.particles
        return {
            **create_report_header(self.options, data.table.path, self.start_time),
            "particles": len(particles),
            "box": particles.box_size,
            "pixel_size": particles.pixel_size,
            "diameter": round(data.diameter_angstrom, 1),
            "map_origin": data.frame.output_origin.round(3).tolist(),
            "symmetry_rotation": data.symmetry_rotation.astype(float).round(7).tolist(),
            "band_limit": round(particles.box_size_angstrom / particles.max_shell, 3),
            "warnings": list(self.warnings),
            **entries,
        }

    def write_report(self, report: Report, page: str) -> Report:
        """Write report.json and report.html, which marks the run as finished; return `report`."""
        write_report(self.directory, report, page)
        return report
