"""Exclusive access to a run's output directory."""

from __future__ import annotations

import logging
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Iterator

from ..errors import AlreadyFinishedError, InputError
from .files import acquire_lock, require_writable
from .run_directory import RUN_RECORD_FILE, list_result_files
from .run_identity import verify_identity, write_identity
from .run_report import read_report

log = logging.getLogger(__name__)


@contextmanager
def lock_output_directory(
    output_directory: Path, identity: dict[str, Any], max_iterations: int = 0
) -> Iterator[None]:
    """Lock `output_directory` to start or resume the run that `identity` describes.

    If the block raises `InputError` before a new run has any result, its files are removed.

    Raises
    ------
    AlreadyFinishedError
        If that run is finished. One that has not converged is finished after `max_iterations`.
    InputError
        If the directory is locked or not writable, or contains another run's files.
    """
    record_path = output_directory / RUN_RECORD_FILE
    lock_path = output_directory / ".lock"
    is_new_run = not record_path.exists()
    is_new_directory = not output_directory.exists()
    if not is_new_run:
        verify_identity(record_path, identity)
        _raise_if_finished(output_directory, max_iterations)
    elif paths := list_result_files(output_directory):
        raise InputError(
            f"{output_directory}: {paths[0].name} there would be overwritten; give another --out"
        )
    require_writable(output_directory, "--out")
    with lock_path.open("w") as lock_file:
        message = f"{output_directory}: is locked by a run in progress; give another --out"
        acquire_lock(lock_file.fileno(), message)
        if is_new_run and record_path.exists():  # Another process wrote it before we had the lock.
            verify_identity(record_path, identity)
        write_identity(record_path, identity)
        try:
            yield
        except InputError:
            if is_new_run and not list_result_files(output_directory):
                record_path.unlink()
                lock_path.unlink()
                if is_new_directory:
                    with suppress(OSError):
                        output_directory.rmdir()
            raise


def _raise_if_finished(output_directory: Path, max_iterations: int) -> None:
    try:
        report = read_report(output_directory)
    except InputError:  # The report is written last, so the results may be incomplete.
        return
    can_continue = report.get("converged") is False and len(report["iterations"]) < max_iterations
    if not (report.get("unfinished") or can_continue):
        log.info(f"{output_directory} contains this run already; delete report.json to rewrite it.")
        raise AlreadyFinishedError(report)
