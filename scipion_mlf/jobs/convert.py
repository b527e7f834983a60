"""Particles, or a map, in another format."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.data.partition import assign_cv_folds
from ..errors import InputError
from ..io.cryosparc import write_cryosparc
from ..io.dataset import find_independent_units, open_images
from ..io.image_paths import translate_image_names
from ..io.images import ImageFile
from ..io.mrc import convert_map, create_stack
from ..io.particle_formats import is_table
from ..io.particles import ParticleTable
from ..io.stacks import ImageStacks
from ..io.table import Table, format_column
from ..io.xmipp import write_xmipp
from ..options import ConvertOptions

log = logging.getLogger(__name__)


def run(path: Path, options: ConvertOptions, output_directory: Path) -> dict[str, Any]:
    """`output_directory` is the file to write."""
    out, kind = output_directory, output_directory.suffix.lower()
    if kind not in (".star", ".xmd", ".cs", ".mrcs", ".mrc"):
        raise InputError(f"{out}: give a name that ends in .star, .xmd, .cs, .mrcs or .mrc")
    if out.exists():
        raise InputError(f"{out}: would be overwritten; give another name")
    if kind == ".mrc":
        if is_table(path):
            raise InputError(
                f"{path}: is a particle table, not a map; give a name that ends in .mrcs for its "
                "images, or use reconstruct for its map"
            )
        ImageFile.from_path(path)
        out.parent.mkdir(parents=True, exist_ok=True)
        return {"job": options.job, "pixel_size": convert_map(path, out, options.pixel_size)}
    table = ParticleTable(path, options.pixel_size, options.from_class)
    pixel_size = write_particle_file(table, out)
    return {"job": options.job, "particles": len(table), "pixel_size": pixel_size}


def write_particle_file(table: ParticleTable, out: Path) -> float:
    """Write the images or the table, by the suffix of `out`, and return their pixel size in Å."""
    out.parent.mkdir(parents=True, exist_ok=True)
    write = _write_images if out.suffix.lower() == ".mrcs" else _write_table
    pixel_size = write(table, out)
    log.info(f"{len(table)} particles of {pixel_size:g} Å a pixel are in {out}.")
    return pixel_size


def _write_images(table: ParticleTable, out: Path) -> float:
    particles = open_images(table, ImageStacks(table.columns))
    with create_stack(out, len(table), particles.box_size, particles.pixel_size) as images:
        for indices in particles.split_batches():
            images[indices] = particles.read_raw_images(indices)
    return particles.pixel_size


def _write_table(table: ParticleTable, out: Path) -> float:
    """The images need not be at hand, if the table has all that the other format requires."""
    derived: dict[str, Sequence[str]] = {}
    stacks = None
    with suppress(InputError):
        stacks = ImageStacks(table.columns, volumes=True)
        table.fill_pixel_sizes(stacks)
        derived["rlnImageSize"] = format_column(stacks.box_sizes, "d")
    pixel_size, suffix = table.get_min_pixel_size(), out.suffix.lower()
    if suffix == ".star":
        table.write_star(out, None, pixel_size, {}, is_result=False)
        return pixel_size
    columns = {**derived, **table.columns.columns}
    columns["rlnImagePixelSize"] = format_column(table.get_pixel_sizes())
    columns["rlnImageName"] = translate_image_names(
        table.columns.get_strings("rlnImageName"), table.path, out
    )
    if suffix == ".xmd":
        write_xmipp(out, Table(table.path, columns))
        return pixel_size
    if table.read_half_sets() is None:
        columns["rlnRandomSubset"] = format_column(_draw_halves(table, stacks) + 1, "d")
    write_cryosparc(out, Table(table.path, columns), table.source_indices)
    return pixel_size


def _draw_halves(table: ParticleTable, stacks: ImageStacks | None) -> Array:
    """Return (N,), 0 or 1. Without the images, only rows with one name are kept together."""
    if stacks:
        units = find_independent_units(table, stacks, open_images(table, stacks))
    else:
        units = np.unique(table.columns.get_strings("rlnImageName"), return_inverse=True)[1]
    return assign_cv_folds(units, None, np.random.default_rng(0)) % 2
