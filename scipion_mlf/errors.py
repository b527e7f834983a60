"""Exceptions that end a job early."""

from __future__ import annotations

from typing import Any

ERROR_PREFIX = "scipion-mlf: "  # starts the line on stderr in which the command reports a failure


class InputError(ValueError):
    """Invalid input. The message is one line: the file or argument, the cause and the remedy."""


class AlreadyFinishedError(Exception):
    """The output directory contains the same run, finished. The caller returns its `report`."""

    def __init__(self, report: dict[str, Any]) -> None:
        super().__init__(report)
        self.report = report
