"""Generator of functions.pyi: python -m scipion_mlf.api.stub"""

from __future__ import annotations

import inspect
import json
import textwrap
from pathlib import Path
from typing import Any, Callable

from ..options import JOBS
from . import functions

STUB_PATH = Path(__file__).with_name("functions.pyi")

_HEADER = """# Generated from the options by `python -m scipion_mlf.api.stub`. Do not edit.

from typing import Iterable, Literal, Sequence

from .data import MapLike, ParticleDataset, ParticlesLike, PathLike, VoxelMap
from .results import (
{result_imports})
"""


def format_stub() -> str:
    job_functions = [getattr(functions, job_name.replace("-", "_")) for job_name in JOBS]
    result_names = sorted({function.__annotations__["return"] for function in job_functions})
    header = _HEADER.format(result_imports="".join(f"    {name},\n" for name in result_names))
    return "\n".join([header, *map(_format_function, job_functions)])


def _format_function(function: Callable[..., Any]) -> str:
    signature = inspect.signature(function)
    lines = []
    for parameter in signature.parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and "*," not in lines:
            lines.append("*,")
        default = parameter.default
        literal = json.dumps(default) if isinstance(default, str) else repr(default)
        assignment = "" if default is parameter.empty else f" = {literal}"
        lines.append(f"{parameter.name}: {parameter.annotation}{assignment},")
    parameters = textwrap.indent("\n".join(lines), " " * 4)
    docstring = textwrap.indent(f'"""{function.__doc__}\n"""', " " * 4)
    return (
        f"def {function.__name__}(\n{parameters}\n) -> {signature.return_annotation}:\n"
        f"{docstring}\n"
    )


if __name__ == "__main__":
    STUB_PATH.write_text(format_stub(), encoding="utf-8")
