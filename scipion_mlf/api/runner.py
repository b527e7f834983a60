"""Execution of a job, from the command line's or a Python call's arguments."""

from __future__ import annotations

import os
from importlib import import_module
from pathlib import Path
from typing import Any, Iterable, Sequence

from ..errors import AlreadyFinishedError, InputError
from ..options import JOBS, ConvertOptions, Options
from ..options.declaration import Content
from .data import InputValue
from .results import JobResult

_STAGING_DIRECTORY_NAME = "inputs"
_PATH_ONLY_CONTENTS = (Content.OTHER, Content.RUN)


def run_job(options: Options, input_paths: Sequence[Path], output_path: Path) -> dict[str, Any]:
    """Run the job of `options` on files, and return its report.

    The job's module is imported only here, so invalid options are rejected before NumPy loads.
    """
    job = import_module(f"..jobs.{options.job.replace('-', '_')}", __package__)
    try:
        return dict(job.run(*input_paths, options=options, output_directory=output_path))
    except AlreadyFinishedError as finished:
        return finished.report


def run_job_on_data(job_name: str, arguments: dict[str, Any], output_path: Path) -> dict[str, Any]:
    """Run a job whose `arguments`, keyed by parameter name, may include in-memory data."""
    options_class, keywords = JOBS[job_name], dict(arguments)
    inputs = []
    if declared := options_class.job_input:
        value = keywords.pop(declared.name)
        inputs = _list_values(declared.name, declared.content, value, declared.is_repeated)
    option_values = {
        option: _list_values(option.name, option.content, value, option.arity == "many")
        for option in options_class.get_declarations()
        if option.content not in _PATH_ONLY_CONTENTS
        and (value := keywords.get(option.name)) is not None
    }

    def create_options(paths: Iterable[Any]) -> Options:
        """Create the options with one of `paths` for each entry of `option_values`."""
        iterator = iter(paths)
        for option, values in option_values.items():
            option_paths = [next(iterator) for _ in values]
            keywords[option.name] = option_paths if option.arity == "many" else option_paths[0]
        return options_class(**keywords)

    values = [*inputs, *(item for items in option_values.values() for item in items)]
    # Placeholders for in-memory data let the options be validated before anything is written.
    paths = [Path(item.value if item.is_path else item.name) for item in values]
    options = create_options(paths[len(inputs) :])
    if all(item.is_path for item in values):
        return run_job(options, paths[: len(inputs)], output_path)

    from .staging import stage_inputs

    directory, is_temporary = output_path / _STAGING_DIRECTORY_NAME, False
    if isinstance(options, ConvertOptions):  # its output is a file, and only a table names images
        directory = output_path.with_name(f"{output_path.stem}_{_STAGING_DIRECTORY_NAME}")
        is_temporary = output_path.suffix.lower() in (".mrc", ".mrcs")
    with stage_inputs(values, options, directory, is_temporary) as paths:
        return run_job(create_options(paths[len(inputs) :]), paths[: len(inputs)], output_path)


def _list_values(name: str, content: Content, value: Any, is_repeated: bool) -> list[InputValue]:
    """Split a repeated argument into its items. Of arrays, only a stack of 3D maps is split."""
    is_array = hasattr(value, "__array__")
    is_collection = isinstance(value, Iterable) and not isinstance(value, (str, os.PathLike))
    if is_array:
        is_collection = _is_path_array(value) or (
            content is Content.MAP and getattr(value, "ndim", 0) == 4
        )
    if is_repeated and is_collection:
        items = [InputValue(f"{name}[{index}]", content, item) for index, item in enumerate(value)]
    else:
        items = [InputValue(name, content, value)]
    expects_map = content not in (Content.PARTICLES, Content.PARTICLES_OR_DENSITY)
    for item in items:
        if expects_map and isinstance(item.value, JobResult) and item.value.path.is_dir():
            raise InputError(
                f"{item.name} is a job's result; give one of its maps, such as result.maps[0]"
            )
    return items


def _is_path_array(array: Any) -> bool:
    return getattr(getattr(array, "dtype", None), "kind", "") in ("U", "O") and array.ndim == 1
