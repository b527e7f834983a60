"""The checkpoint files of a classification, which all ranks read and only the root writes."""

from __future__ import annotations

import json
import logging
from dataclasses import dataclass

from ..algorithms.em.config import EMConfig
from ..algorithms.em.state import EMState
from ..io.checkpoint import load_state, load_trial_states, save_state, save_trial_states
from ..io.files import write_text
from ..io.run_directory import AB_INITIO_CHECKPOINT, CHECKPOINT_FILE, PROGRESS_FILE
from .job_input import JobInput
from .job_output import JobOutput
from .state_summary import summarize_state

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClassificationCheckpoint:
    """checkpoint.npz, with the preliminary report in progress.json."""

    data: JobInput
    output: JobOutput
    config: EMConfig

    def load_state(self) -> EMState | None:
        path = self.output.directory / CHECKPOINT_FILE
        if not self.output.executor.broadcast_from_root(path.exists()):
            return None
        state = load_state(path, self.data.intensity_exponent)
        log.info(f"Resuming after iteration {len(state.history)}.")
        return state

    def save_state(self, value: EMState) -> None:
        if self.output.is_root:
            directory = self.output.directory
            save_state(directory / CHECKPOINT_FILE, value, self.data.intensity_exponent)
            # Until now, the ab initio checkpoint was the only record of that stage's result.
            (directory / AB_INITIO_CHECKPOINT).unlink(missing_ok=True)
            summary = summarize_state(self.data.particles, self.config.pose_space, value)
            report = self.output.create_report(self.data, **summary, unfinished=True)
            write_text(directory / PROGRESS_FILE, json.dumps(report))


@dataclass(frozen=True)
class AbInitioCheckpoint:
    """The states of the ab initio trials."""

    output: JobOutput
    intensity_exponent: int

    def load_state(self) -> list[EMState] | None:
        path = self.output.directory / AB_INITIO_CHECKPOINT
        if not self.output.executor.broadcast_from_root(path.exists()):
            return None
        return load_trial_states(path, self.intensity_exponent)

    def save_state(self, value: list[EMState]) -> None:
        if self.output.is_root:
            path = self.output.directory / AB_INITIO_CHECKPOINT
            save_trial_states(path, value, self.intensity_exponent)
