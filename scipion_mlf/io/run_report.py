"""A run's report.json, and the progress.json that precedes it."""

from __future__ import annotations

import json
import logging
import time
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..options import Options
from ..version import __version__
from .files import write_text
from .run_directory import PROGRESS_FILE

log = logging.getLogger(__name__)

_REQUIRED_KEY_TYPES = {"job": str, "input": str, "options": dict, "warnings": list}


def create_report_header(options: Options, input_path: Path, start_time: float) -> dict[str, Any]:
    """Return the keys that every job reports. `start_time` is from `time.perf_counter`."""
    return {
        "job": options.job,
        "version": __version__,
        "input": str(input_path.absolute()),
        "options": options.to_json(),
        "seconds": round(time.perf_counter() - start_time, 1),
        "warnings": [],
    }


def write_report(output_directory: Path, report: dict[str, Any], html: str) -> None:
    """Write report.html and report.json, which marks the run as finished."""
    write_text(output_directory / "report.html", html)
    write_text(output_directory / "report.json", json.dumps(report, indent=1, allow_nan=False))
    (output_directory / PROGRESS_FILE).unlink(missing_ok=True)
    log.info(f"Done in {report['seconds']:g} s: see {output_directory / 'report.html'}")


def read_report(output_directory: Path) -> dict[str, Any]:
    """Return a run's report, or its partial report if the run is unfinished."""
    for path in output_directory / PROGRESS_FILE, output_directory / "report.json":
        try:
            report = dict(json.loads(path.read_text(encoding="utf-8")))
        except (FileNotFoundError, NotADirectoryError):
            continue
        except (ValueError, TypeError, OSError):
            report = {}
        if all(isinstance(report.get(key), type_) for key, type_ in _REQUIRED_KEY_TYPES.items()):
            return report
        raise InputError(
            f"{path}: is truncated, or not a report of scipion-mlf; give a run's "
            "directory, or repeat that run's command to write it again"
        )
    raise InputError(
        f"{output_directory}: contains no results; give the output directory of a finished run"
    )
