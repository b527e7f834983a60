"""A job function's signature and docstring, derived from its option declarations."""

from __future__ import annotations

import json
import textwrap
from inspect import Parameter, Signature
from pathlib import Path

from ..options import DemoOptions, Option, Options
from ..options.declaration import Content

_DOCSTRING_WIDTH = 96  # so that the indented docstring of the stub fits in 100 columns
_ON_PARTICLE_GRID = "on the particles' grid, or a VoxelMap with its own voxel size and origin."
# By content: the annotation, and the sentence that documents the objects it accepts.
_CONTENT_TYPES = {
    Content.OTHER: ("PathLike", ""),
    Content.RUN: ("PathLike", "May be a job's result."),
    Content.PARTICLES: ("ParticlesLike", "May be a ParticleDataset or a job's result."),
    Content.MAP: ("MapLike", f"May be a 3D array {_ON_PARTICLE_GRID}"),
    Content.AVERAGES: ("MapLike", f"May be a 2D array or a stack {_ON_PARTICLE_GRID}"),
    Content.MASK: ("MapLike", f"May be a 2D or 3D array {_ON_PARTICLE_GRID}"),
    Content.DENSITY: ("PathLike | VoxelMap", "May be a VoxelMap."),
    Content.PARTICLES_OR_DENSITY: (
        "PathLike | ParticleDataset | VoxelMap",
        "May be a ParticleDataset, a VoxelMap or a job's result.",
    ),
}


def create_signature(options_class: type[Options], result_class: type) -> Signature:
    """Annotations are strings, as they are under `from __future__ import annotations`."""
    parameters = [parameter for parameter, _ in _describe_parameters(options_class)]
    return Signature(parameters, return_annotation=result_class.__name__)


def format_docstring(options_class: type[Options], result_class: type) -> str:
    lines = [str(options_class.__doc__), "", "Parameters", "----------"]
    for parameter, description in _describe_parameters(options_class):
        lines += [f"{parameter.name} : {parameter.annotation}", _wrap_description(description)]
    lines += ["", "Returns", "-------", result_class.__name__]
    lines += [_wrap_description("The report as a dictionary, with the outputs as attributes.")]
    lines += ["", "Raises", "------", "InputError"]
    lines += [_wrap_description("If an input or an option is invalid.")]
    return "\n".join(lines)


def _wrap_description(text: str) -> str:
    return textwrap.fill(text, _DOCSTRING_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 4)


def _describe_parameters(options_class: type[Options]) -> list[tuple[Parameter, str]]:
    """Return each parameter with its description: the input, `out`, and then the options."""
    parameters = []
    if job_input := options_class.job_input:
        annotation, note = _CONTENT_TYPES[job_input.content]
        if job_input.is_repeated:
            annotation, note = f"Iterable[{annotation}]", note.replace("May", "Each may")
        parameter = Parameter(
            job_input.name, Parameter.POSITIONAL_OR_KEYWORD, annotation=annotation
        )
        parameters.append((parameter, f"{job_input.help} {note}"))
    output = Parameter("out", Parameter.POSITIONAL_OR_KEYWORD, annotation="PathLike")
    if options_class is DemoOptions:
        output = output.replace(default=DemoOptions.default_output)
    parameters.append((output, options_class.output_help))
    for option in options_class.get_declarations():
        parameter = Parameter(
            option.name,
            Parameter.KEYWORD_ONLY,
            default=option.default,
            annotation=_format_annotation(option),
        )
        parameters.append((parameter, _describe_option(option)))
    return parameters


def _format_annotation(option: Option) -> str:
    annotation = option.value_type.__name__
    if option.value_type is Path:
        annotation = _CONTENT_TYPES[option.content][0]
    elif option.choices:
        annotation = f"Literal[{', '.join(map(json.dumps, option.choices))}]"
    if option.component_names:
        annotation = f"Sequence[{annotation}]"
    elif option.arity == "many":
        annotation += f" | Iterable[{annotation}]" + (" | str" if option.value_type is int else "")
    if option.none_alias:
        annotation += f' | Literal["{option.none_alias}"]'
    return annotation + (" | None" if option.default is None else "")


def _describe_option(option: Option) -> str:
    details = (
        [f"as ({', '.join(option.component_names).lower()})"] if option.component_names else []
    )
    if option.limits:
        details.append(f"{option.limits_description} {option.unit}".strip())
    summary = ", ".join([option.label, *details])
    return f"{summary}. {option.description} {_CONTENT_TYPES[option.content][1]}".strip()
