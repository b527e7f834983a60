"""The base class of protocols whose option `gpu` is set by the GPU control in the form's header."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pyworkflow.protocol import GPU_LIST, USE_GPU, Form, params

from ..errors import InputError
from .form import replace_flags_with_labels
from .particles import ParticlesProtocol


class GpuProtocol(ParticlesProtocol):
    """Adds Scipion's GPU control, which is off by default and does not affect the directory."""

    def _defineParams(self, form: Form) -> None:
        super()._defineParams(form)
        form.addHidden(USE_GPU, params.BooleanParam, default=False)
        form.addHidden(
            GPU_LIST,
            params.StringParam,
            default="0",
            help=f"{self._optionsClass.get_declaration('gpu').help}\nA queue assigns the GPUs "
            "itself, so only the number of distinct IDs is used there.",
        )

    def getGpuList(self) -> list[int]:
        """Return the job's GPU IDs, whose number Scipion requests from a queue as GPU_COUNT.

        Scipion's own method ignores `useGpu`, and is called before validation, so it must not fail.
        """
        try:
            return self._parseGpuIds()
        except InputError:
            return []

    def getOptions(self, input_directory: Path = Path(), **overrides: Any) -> Any:
        return super().getOptions(input_directory, **{"gpu": self._parseGpuIds(), **overrides})

    def _parseGpuIds(self) -> list[int]:
        """Return the IDs as the job sees them, or raise `InputError` if the control is invalid."""
        if not self.usesGpu():
            return []
        option = self._optionsClass.get_declaration("gpu")
        if self.hasAttribute("method") and not option.applies_to(self.getEnumText("method")):
            raise InputError(
                f"The method {self.getEnumText('method')} does not run on a GPU; set {option.flag} "
                f"to No, or --method to {' or '.join(option.methods)}"
            )
        gpu_ids = option.parse_value(self.gpuList.get())
        if not gpu_ids:
            raise InputError(f"{option.flag} is empty; give an ID such as 0, or set it to No")
        # A queue numbers the GPUs that it allocates from 0, through CUDA_VISIBLE_DEVICES.
        return list(range(len(set(gpu_ids))) if self.useQueue() else gpu_ids)

    def _validate(self) -> list[str]:
        try:
            self._parseGpuIds()
        except InputError as error:
            return [replace_flags_with_labels(str(error), self._optionsClass.get_declarations())]
        return super()._validate()
