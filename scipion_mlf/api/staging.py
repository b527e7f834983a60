"""Staging: in-memory inputs are written to files, which the job then reads like any others.

A staged file is named by a digest of its content. A repeated call therefore finds its files and
has the same run identity, and different data never replaces a file that a run refers to.
"""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Callable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from ..algorithms.data.common_grid import ImageGrid
from ..errors import InputError
from ..io.dataset import open_images
from ..io.files import acquire_lock, require_writable
from ..io.image_paths import format_image_names
from ..io.mrc import create_stack, write_mrc
from ..io.particle_formats import resolve_table_path
from ..io.particles import ParticleTable
from ..io.stacks import ImageStacks
from ..io.star import write_star
from ..io.table import StringColumn, Table
from ..options import Options
from ..options.declaration import Content
from .data import InputValue, ParticleDataset, VoxelMap
from .validation import (
    Array,
    iterate_chunks,
    validate_images,
    validate_map,
    validate_origin,
    validate_pixel_size,
)

_TABLE_NAME = "particles.star"
_STACK_NAME = "particles.mrcs"
_MAP_DIMENSIONS = {Content.AVERAGES: (2, 3), Content.MASK: (2, 3)}  # any other map is 3D


class _StagedFile(NamedTuple):
    """A map's file or a data set's directory, and the function that writes it to a given path."""

    path: Path
    write: Callable[[Path], object]


@contextmanager
def stage_inputs(
    inputs: Sequence[InputValue], options: Options, directory: Path, is_temporary: bool
) -> Iterator[list[Path]]:
    """Write the in-memory `inputs` to `directory`, and yield a path for each of `inputs`.

    The first input is the job's positional argument. Every input is validated before any is
    written. The files that this call created are removed if the job rejects its input, or if
    `is_temporary`.
    """
    directory = directory.absolute()
    files = {
        index: _plan_file(item, inputs[0], options, directory)
        for index, item in enumerate(inputs)
        if not item.is_path
    }
    new_directories = [path for path in (directory, *directory.parents) if not path.exists()]
    if not all(file.path.exists() for file in files.values()):
        require_writable(directory, "output path")
    with _lock_directory(directory), ExitStack() as rollback:
        for path in reversed(new_directories):
            rollback.callback(_remove_if_empty, path)
        for file in files.values():
            if not file.path.exists():
                rollback.callback(_remove_path, file.path)
                file.write(file.path)
        paths = [
            Path(item.value) if item.is_path else _get_job_path(files[index].path)
            for index, item in enumerate(inputs)
        ]
        try:
            yield paths
        except InputError as error:
            message = str(error)
            for index, file in files.items():
                pattern = re.escape(str(file.path)) + r"(/[\w.]+)?"
                message = re.sub(pattern, inputs[index].name, message)
            raise InputError(message) from None
        except BaseException:  # an interrupted run resumes from these files
            rollback.pop_all()
            raise
        if not is_temporary:
            rollback.pop_all()


def write_dataset(dataset: ParticleDataset, directory: Path) -> Path:
    """Write `dataset` to a new or empty `directory` atomically, and return its table's path."""
    if directory.exists() and not (directory.is_dir() and not any(directory.iterdir())):
        raise InputError(f"{directory}: exists and is not an empty directory; give a new one")
    target = directory.resolve()
    require_writable(target.parent, "directory")
    with TemporaryDirectory(prefix=".partial_", dir=target.parent) as temporary:
        # A subdirectory has the user's default permissions, unlike the temporary directory.
        partial_directory = Path(temporary, target.name)
        partial_directory.mkdir()
        table_path = partial_directory / _TABLE_NAME
        particles = {
            "rlnImageName": _write_images(dataset, partial_directory),
            **_format_columns(dataset.particle_columns),
        }
        optics = Table(table_path, _format_columns(dataset.optics_columns))
        write_star(table_path, {"optics": optics, "particles": Table(table_path, particles)})
        partial_directory.rename(target)
    return directory / _TABLE_NAME


def _write_images(dataset: ParticleDataset, directory: Path) -> Sequence[str]:
    """Write one stack, or one file per volume, and return the rlnImageName column."""
    images = dataset.images
    if images.ndim == 4:
        names = [f"volume_{number:06d}.mrc" for number in range(1, len(images) + 1)]
        for name, volume in zip(names, images):
            write_mrc(directory / name, volume, dataset.pixel_size)
        return names
    path = directory / _STACK_NAME
    with create_stack(path, len(images), images.shape[1], dataset.pixel_size) as stack:
        stack[:] = images
    return format_image_names(_STACK_NAME, len(images))


def _format_columns(columns: Mapping[str, Array]) -> dict[str, Sequence[str]]:
    """`str` gives the shortest text that preserves a float."""
    return {label: StringColumn(map(str, values.tolist())) for label, values in columns.items()}


def _plan_file(
    item: InputValue, particles: InputValue, options: Options, directory: Path
) -> _StagedFile:
    is_map = item.content is not Content.PARTICLES and not (
        item.content is Content.PARTICLES_OR_DENSITY and isinstance(item.value, ParticleDataset)
    )
    if is_map:
        return _plan_map(item, particles, options, directory)
    dataset = _convert_to_dataset(item, options)
    columns = [*dataset.optics_columns.items(), *dataset.particle_columns.items()]
    metadata = ((label, values.tolist()) for label, values in columns)
    path = directory / f"particles_{_compute_digest(dataset.images, metadata)}"
    return _StagedFile(path, partial(write_dataset, dataset))


def _convert_to_dataset(item: InputValue, options: Options) -> ParticleDataset:
    if isinstance(item.value, ParticleDataset):
        return item.value
    _require_array(item, "a path, a job's result or a ParticleDataset")
    images = validate_images(item.value, item.name)
    if not (pixel_size := getattr(options, "pixel_size", None)):
        raise InputError(
            f"{item.name} is an array of shape {images.shape} without a pixel size; give "
            "ParticleDataset.from_arrays(images, pixel_size)"
        )
    return ParticleDataset.from_arrays(images, pixel_size)


def _plan_map(
    item: InputValue, particles: InputValue, options: Options, directory: Path
) -> _StagedFile:
    dimensions = _MAP_DIMENSIONS.get(item.content, (3,))
    if isinstance(item.value, VoxelMap):
        values = validate_map(item.value.values, item.name, dimensions)
        voxel_size = validate_pixel_size(item.value.voxel_size, f"{item.name}.voxel_size")
        origin = validate_origin(item.value.origin, f"{item.name}.origin")
    else:
        _require_array(item, "a path, an array or a VoxelMap")
        values = validate_map(item.value, item.name, dimensions)
        voxel_size = _infer_voxel_size(item, values.shape, particles, options)
        origin = (0.0, 0.0, 0.0)
    digest = _compute_digest(values, [voxel_size, origin])
    suffix = ".mrcs" if item.content is Content.AVERAGES else ".mrc"
    path = directory / f"{item.name.partition('[')[0]}_{digest}{suffix}"
    sections = values.reshape(-1, *values.shape[-2:])
    return _StagedFile(path, lambda target: write_mrc(target, sections, voxel_size, origin))


def _infer_voxel_size(
    item: InputValue, shape: tuple[int, ...], particles: InputValue, options: Options
) -> float:
    """Return the particles' pixel size. In another box, an array could be binned or cropped."""
    if item.content in (Content.DENSITY, Content.PARTICLES_OR_DENSITY):
        raise InputError(
            f"{item.name} is an array of shape {shape} without a voxel size; give "
            "VoxelMap(values, voxel_size)"
        )
    grid = _read_particle_grid(particles, options)
    spatial_shape = shape[-2:] if item.content is Content.AVERAGES else shape
    if set(spatial_shape) != {grid.box_size}:
        raise InputError(
            f"{item.name} has shape {shape}, but the particles' box is {grid.box_size} pixels; "
            "give an array in that box, or VoxelMap(values, voxel_size)"
        )
    return grid.pixel_size


def _read_particle_grid(particles: InputValue, options: Any) -> ImageGrid:
    """Return the grid on which the job will process `particles`."""
    if isinstance(dataset := particles.value, ParticleDataset):
        return ImageGrid(dataset.images.shape[1], options.pixel_size or dataset.pixel_size)
    if not particles.is_path:
        return ImageGrid(np.shape(particles.value)[1], options.pixel_size)
    path = resolve_table_path(Path(particles.value), options.requires_volumes)
    table = ParticleTable(path, options.pixel_size, options.from_class)
    images = open_images(table, ImageStacks(table.columns, options.accepts_volumes))
    return ImageGrid(images.box_size, images.pixel_size)


def _require_array(item: InputValue, expected: str) -> None:
    if not hasattr(item.value, "__array__"):
        raise InputError(f"{item.name} has the type {type(item.value).__name__}; give {expected}")


def _compute_digest(values: Array, metadata: Iterable[object]) -> str:
    digest = hashlib.sha256(repr(values.shape).encode())
    for entry in metadata:
        digest.update(ascii(entry).encode())
    for chunk in iterate_chunks(values):
        digest.update(chunk.data)
    return digest.hexdigest()[:16]


def _get_job_path(staged_path: Path) -> Path:
    return staged_path / _TABLE_NAME if staged_path.is_dir() else staged_path


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other calls, whose rollback could remove a file that this one uses."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        message = f"{directory}: another run is using this directory; give another output path"
        acquire_lock(descriptor, message)
        yield
    finally:
        os.close(descriptor)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
