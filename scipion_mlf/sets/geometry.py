"""The STAR columns for filaments, missing wedges and tilt pairs, from Scipion's sets."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Mapping, Sequence

import numpy as np
from pwem.constants import ALIGN_3D
from pwem.objects import Image, SetOfClasses, SetOfVolumes

from ..errors import InputError
from ..io.alignments import format_pose_columns
from ..io.filaments import HELICAL_LABELS
from ..io.image_matching import compute_image_keys
from ..io.image_paths import split_image_name
from ..io.particles import ParticleTable
from ..io.star import write_star
from ..io.table import Table, format_column
from ..io.wedges import MISSING_SHAPE_LABEL, TILT_ANGLE_LABEL, TILT_AXIS_LABEL, TILT_RANGE_LABELS
from .attributes import read_attributes, read_member_attributes
from .identity import IDENTITY, match_particles
from .inputs import ID, write_classes
from .transforms import convert_matrices_to_poses


def add_helical_columns(path: Path, source_path: Path) -> None:
    """Add to the table at `path` the helical columns of the same images in `source_path`."""
    table = ParticleTable(path)
    source_columns = ParticleTable(source_path).columns
    keys, source_keys = compute_image_keys([table.columns, source_columns])
    index_by_key = {key: index for index, key in enumerate(source_keys)}
    for key, image_name in zip(keys, table.columns.get_strings("rlnImageName")):
        if key not in index_by_key:
            number, file_name = split_image_name(image_name)
            raise InputError(
                f"{source_path}: has no row for image {number} of {file_name}; give the STAR file "
                "from which these particles were imported"
            )
    matched = source_columns[np.array([index_by_key[key] for key in keys])]
    _rewrite_table(
        table, {label: matched.columns[label] for label in HELICAL_LABELS if label in matched}
    )


def add_volume_columns(path: Path, volumes: SetOfVolumes, include_tilts: bool) -> None:
    """Add to the table at `path` the alignments of the enabled `volumes`.

    With `include_tilts`, also add each missing-wedge column for which all volumes have a value.
    """
    matrices, wedges = [], []
    for volume in filter(Image.isEnabled, volumes):
        wedges.append(_get_wedge_values(volume))
        if volumes.getAlignment() == ALIGN_3D:
            matrices.append(np.array(volume.getTransform().getMatrix()))
    columns: dict[str, Sequence[str]] = {}
    if matrices:
        poses = convert_matrices_to_poses(np.array(matrices), 3)
        columns.update(format_pose_columns(poses, volumes.getSamplingRate()))
    for label in (MISSING_SHAPE_LABEL, *TILT_RANGE_LABELS) if include_tilts else ():
        if all(wedge.get(label) is not None for wedge in wedges):
            columns[label] = [str(wedge[label]) for wedge in wedges]
    _rewrite_table(ParticleTable(path), columns)


def write_tilt_pairs(
    tilted_path: Path, untilted_path: Path, pairs: Any, classes: SetOfClasses
) -> None:
    """Write two tables with one row per tilt pair whose untilted particle is in a good class.

    Parameters
    ----------
    tilted_path
        The table of all tilted particles, which is rewritten.
    untilted_path
        The table to create, with the classes and alignments of the untilted particles.
    pairs
        A `ParticlesTiltPair`. Both particles of a pair have the same id, and their angles have the
        id of the untilted micrograph.
    classes
        2D classes of the untilted particles.
    """
    write_classes(classes, untilted_path)
    untilted = ParticleTable(untilted_path)
    tilted = ParticleTable(tilted_path)
    junk_numbers = [item.getObjId() for item in classes if item.getAttributeValue("_mlfJunk")]
    is_junk = np.isin(untilted.columns.parse_numbers("rlnClassNumber"), junk_numbers)
    # The classes may come from another set, in which the same particles have other ids.
    untilted_particles = read_attributes(pairs.getUntilted(), IDENTITY)
    matches = match_particles(read_member_attributes(classes, IDENTITY), untilted_particles)
    good_indices = np.flatnonzero(~is_junk & (matches >= 0))
    good_ids = np.array(untilted_particles["id"])[matches[good_indices]]
    pair_ids, untilted_indices, tilted_indices = np.intersect1d(
        good_ids, tilted.columns.parse_numbers(ID), return_indices=True
    )
    if not len(pair_ids):
        raise InputError(
            "No untilted particle is in a good class; choose classes of these tilt pairs."
        )
    angles = {item.getObjId(): item.getAngles() for item in pairs.getCoordsPair().getAngles()}
    micrograph_ids = {item.getObjId(): item.getMicId() for item in pairs.getUntilted()}
    pair_angles = (angles[micrograph_ids[int(pair_id)]] for pair_id in pair_ids)
    untilted_axes, tilted_axes, tilts = map(format_column, zip(*pair_angles))
    _rewrite_table(untilted, {TILT_AXIS_LABEL: untilted_axes}, good_indices[untilted_indices])
    _rewrite_table(tilted, {TILT_AXIS_LABEL: tilted_axes, TILT_ANGLE_LABEL: tilts}, tilted_indices)


def _get_wedge_values(volume: Any) -> dict[str, Any]:
    """Return the type of missing data and the tilt range in degrees, by column, where known."""
    if tilt := volume.getAttributeValue("_mlfConeTilt"):
        return {MISSING_SHAPE_LABEL: "cone", **dict(zip(TILT_RANGE_LABELS, (-tilt, tilt)))}
    if acquisition := volume.getAcquisition():
        tilt_range = map(acquisition.getAttributeValue, ("_angleMin", "_angleMax"))
        return dict(zip(TILT_RANGE_LABELS, tilt_range))
    return {}


def _rewrite_table(
    table: ParticleTable, extra_columns: Mapping[str, Sequence[str]], row_indices: Any = None
) -> None:
    """Overwrite the table's file with its rows `row_indices` (default: all) and extra columns."""
    block = table.blocks[table.block_name]
    columns = {**(block if row_indices is None else block[row_indices]).columns, **extra_columns}
    write_star(table.path, {**table.blocks, table.block_name: Table(table.path, columns)})
