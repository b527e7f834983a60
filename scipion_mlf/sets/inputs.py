"""Conversion of Scipion's objects to the input files of the jobs."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import numpy as np
from pwem.constants import ALIGN_2D, ALIGN_PROJ
from pwem.emlib.image import ImageHandler
from pwem.objects import (
    Image,
    SetOfClasses,
    SetOfClasses2D,
    SetOfImages,
    SetOfParticles,
    SetOfVolumes,
    Volume,
)

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.poses import Poses
from ..errors import InputError
from ..io.alignments import format_pose_columns
from ..io.filaments import HELICAL_LABELS
from ..io.images import IMAGE_SUFFIXES, ImageFile, read_map
from ..io.labels import DEFOCUS_LABELS
from ..io.mrc import create_stack, write_mrc
from ..io.particles import ParticleTable
from ..io.star import write_star
from ..io.table import Table
from ..options.declaration import get_particle_table_path
from .attributes import (
    DEFOCUS,
    LOCATION,
    MATRIX,
    MICROGRAPH_NAME,
    POSITION,
    Attributes,
    read_attributes,
    read_member_attributes,
)
from .conventions import ALIGNMENT, SAMPLE_SIZE, parse_matrices, read_poses_2d
from .identity import IDENTITY, match_particles
from .optics import NUMBER, OPTICS_ATTRIBUTES, create_optics_table, get_set_groups
from .origins import MRC_SUFFIXES, get_map_origin
from .transforms import convert_matrices_to_poses

# Columns that a particle stores as attributes with a leading underscore, as in RELION's plugin.
PRESERVED_LABELS = (
    "rlnRandomSubset",
    "rlnCtfBfactor",
    "rlnCtfScalefactor",
    "rlnCoordinateZ",
    *HELICAL_LABELS,
)
ID = "mlfScipionId"
COORDINATE_LABELS = "rlnCoordinateX", "rlnCoordinateY"
# Scipion rounds coordinates to integers, so the fractional values are stored separately.
EXACT_POSITION = "_coordinate._mlfExactX", "_coordinate._mlfExactY"
# In order of preference. A particle without coordinates has no Coordinate to hold the name.
MICROGRAPH = MICROGRAPH_NAME, "_rlnMicrographName", "_micId", "_coordinate._micId"

_PHASE_SHIFT = "_ctfModel._phaseShift"
_PARTICLE_ATTRIBUTES = (
    *("id", *ALIGNMENT, *OPTICS_ATTRIBUTES, *MICROGRAPH, *POSITION, *EXACT_POSITION),
    *(*DEFOCUS, _PHASE_SHIFT, *(f"_{label}" for label in PRESERVED_LABELS)),
)
_NEGLIGIBLE_Z_SHIFT_PIXELS = 1e-3


def write_particles(particles: SetOfParticles, path: Path, where: str = "1") -> int:
    """Write the enabled particles as a STAR file, and return their count.

    `where` is an SQL condition on `id`. Images in a format that the jobs do not read are copied
    to a stack beside `path`.
    """
    attributes = read_attributes(particles, _PARTICLE_ATTRIBUTES, where)
    if not attributes["id"]:
        return 0
    groups, group_numbers = get_set_groups(particles, attributes)
    values = {
        ID: attributes["id"],
        "rlnImageName": _get_readable_names(particles, attributes, path.with_suffix(".mrcs")),
        "rlnMicrographName": [
            next((name for name in names if name), None)
            for names in zip(*(attributes[name] for name in MICROGRAPH))
        ],
        NUMBER: group_numbers,
        "rlnClassNumber": attributes["_classId"],
        **_get_coordinate_columns(attributes),
        **_get_ctf_columns(attributes),
        **{label: attributes[f"_{label}"] for label in PRESERVED_LABELS},
    }
    columns: dict[str, Sequence[str]] = {
        label: list(map(str, column)) for label, column in values.items() if None not in column
    }
    if particles.getAlignment() in (ALIGN_2D, ALIGN_PROJ):
        poses = _read_set_poses(particles, attributes, is_batch=where != "1")
        columns.update(_get_pose_columns(poses, particles.getSamplingRate()))
    write_star(
        path, {"optics": create_optics_table(groups, path), "particles": Table(path, columns)}
    )
    return len(attributes["id"])


def write_volumes(volumes: SetOfVolumes, path: Path) -> int:
    """Write the enabled volumes as a STAR file, and return their count.

    A volume that is not an MRC file of its own is copied to one beside `path`.
    """
    rows = []
    pixel_size = volumes.getSamplingRate()
    for volume in filter(Image.isEnabled, volumes):
        index, name = volume.getLocation()
        if index > 1 or not name.endswith((".mrc", ".map", ":mrc")):
            name = path.with_name(f"volume_{volume.getObjId()}.mrc")
            write_image(volume, pixel_size, name)
        rows.append((str(volume.getObjId()), str(name), str(pixel_size)))
    labels = ID, "rlnImageName", "rlnImagePixelSize"
    write_star(path, {"particles": Table(path, dict(zip(labels, zip(*rows))))})
    return len(rows)


def write_examples(classes: SetOfClasses, images: SetOfImages, job_input: Path, path: Path) -> None:
    """Write the name and class of each of `images` that is an enabled member of `classes`.

    `job_input` is the table of `images`, or the directory of a run on them.
    """
    members = read_member_attributes(classes, IDENTITY)
    inputs = read_attributes(images, IDENTITY)
    class_by_id = {
        str(image_id): str(members["_classId"][row])
        for image_id, row in zip(inputs["id"], match_particles(inputs, members))
        if row >= 0
    }
    table = ParticleTable(get_particle_table_path(job_input)).columns
    rows = [
        (name, class_by_id[image_id])
        for image_id, name in zip(table.get_strings(ID), table.get_strings("rlnImageName"))
        if image_id in class_by_id
    ]
    if not rows:
        raise InputError(
            "The examples contain none of the input's images; choose classes of these images."
        )
    write_star(path, {"": Table(path, dict(zip(("rlnImageName", "rlnClassNumber"), zip(*rows))))})


def write_classes(classes: SetOfClasses, path: Path) -> None:
    """Write the id, image name, class and alignment of each enabled member of `classes`."""
    members = read_member_attributes(classes, ALIGNMENT)
    if not members["id"]:
        raise InputError("The classes contain no enabled particle; choose other classes.")
    columns: dict[str, Sequence[str]] = {
        ID: list(map(str, members["id"])),
        "rlnImageName": _format_names(members["_index"], members["_filename"]),
        "rlnClassNumber": list(map(str, members["_classId"])),
    }
    # Not every plugin records the alignment type in its classes.
    is_2d = isinstance(classes, SetOfClasses2D) and not classes.getFirstItem().hasAlignmentProj()
    columns.update(_get_pose_columns(_read_poses(members, is_2d), classes.getSamplingRate()))
    write_star(path, {"particles": Table(path, columns)})


def apply_classes(classes: SetOfClasses, path: Path) -> None:
    """Restrict the table at `path` to the enabled members of the 3D `classes`, with their poses.

    `write_particles` has written it from the images of `classes`, which lack those results.
    """
    members = read_member_attributes(classes, ALIGNMENT)
    table = ParticleTable(path)
    row_by_id = {int(text): row for row, text in enumerate(table.columns.get_strings(ID))}
    indices = [index for index, item_id in enumerate(members["id"]) if item_id in row_by_id]
    if not indices:
        raise InputError("The classes contain no enabled particle; choose other classes.")
    members = {name: [values[index] for index in indices] for name, values in members.items()}
    columns = {
        "rlnClassNumber": list(map(str, members["_classId"])),
        **_get_pose_columns(_read_poses(members, False), classes.getSamplingRate()),
    }
    rows = np.array([row_by_id[item_id] for item_id in members["id"]])
    table.select_rows(rows).write_star(path, None, 0, columns, is_result=False)


def _read_poses(attributes: Attributes, is_2d: bool) -> Poses:
    if is_2d:
        return read_poses_2d(attributes, read_image)
    return convert_matrices_to_poses(parse_matrices(attributes[MATRIX]), 3)


def _read_set_poses(particles: SetOfParticles, attributes: Attributes, is_batch: bool) -> Poses:
    row_count = len(attributes["id"])
    if is_batch and particles.hasAlignment2D() and row_count < SAMPLE_SIZE:
        # A batch of a stream may be too small to show its convention.
        ids = sorted(particles.getIdSet() - set(attributes["id"]))[:SAMPLE_SIZE]
        others = read_attributes(particles, ALIGNMENT, f"id IN ({', '.join(map(str, ids))})")
        attributes = {name: attributes[name] + others[name] for name in others}
    return _read_poses(attributes, particles.hasAlignment2D())[:row_count]


def _get_pose_columns(poses: Poses, pixel_size: float) -> dict[str, Sequence[str]]:
    """Return the angles and origins, with a Z origin only if some particle has one."""
    has_z_shift = np.abs(poses.origins[:, 2]).max() > _NEGLIGIBLE_Z_SHIFT_PIXELS
    origins = poses.origins if has_z_shift else poses.origins[:, :2]
    return format_pose_columns(Poses(poses.rotations, origins), pixel_size)


def _get_readable_names(
    particles: SetOfParticles, attributes: Attributes, stack_path: Path
) -> list[str]:
    """Return the image names, after copying images in unsupported formats to `stack_path`."""
    indices, file_names = (list(attributes[name]) for name in LOCATION)
    suffixes = *MRC_SUFFIXES, *IMAGE_SUFFIXES
    row_indices = [row for row, name in enumerate(file_names) if not name.endswith(suffixes)]
    if row_indices:
        sizes = particles.getXDim(), particles.getSamplingRate()
        with create_stack(stack_path, len(row_indices), *sizes) as stack:
            for stack_index, row in enumerate(row_indices):
                stack[stack_index] = read_image((indices[row], file_names[row]))
                indices[row], file_names[row] = stack_index + 1, str(stack_path)
    return _format_names(indices, file_names)


def _format_names(indices: Sequence[int], file_names: Sequence[str]) -> list[str]:
    return [f"{max(index, 1)}@{name}" for index, name in zip(indices, file_names)]


def _get_coordinate_columns(attributes: Attributes) -> dict[str, list[Any]]:
    """Return the fractional coordinates, unless another protocol has changed the rounded ones."""
    return {
        label: [
            exact if exact is not None and round(exact) == rounded else rounded
            for rounded, exact in zip(attributes[rounded_name], attributes[exact_name])
        ]
        for label, rounded_name, exact_name in zip(COORDINATE_LABELS, POSITION, EXACT_POSITION)
    }


def _get_ctf_columns(attributes: Attributes) -> dict[str, list[Any]]:
    if all(defocus is None for defocus in attributes[DEFOCUS[0]]):
        return {}
    # A missing value becomes the text "None", so the job reports it instead of losing the column.
    columns = {
        label: list(map(str, attributes[name])) for label, name in zip(DEFOCUS_LABELS, DEFOCUS)
    }
    return {**columns, "rlnPhaseShift": [shift or 0 for shift in attributes[_PHASE_SHIFT]]}


def write_image(image: Image, pixel_size: float, path: Path) -> None:
    """Write a volume with its position, or an average, as MRC with `pixel_size` Å per pixel.

    Scipion's sampling rate replaces the source header's, which is often wrong.
    """
    values = read_image(image.getLocation())
    values = values.reshape(-1, *values.shape[-2:])
    origin = get_map_origin(image, pixel_size).tolist() if len(values) > 1 else (0, 0, 0)
    write_mrc(path, values, pixel_size, origin)


def write_map_with_origin(volume: Volume, path: Path) -> None:
    """Write a volume as MRC with Scipion's origin, which positions it relative to atomic models."""
    origin = volume.getOrigin(force=True).getShifts()
    write_mrc(path, read_image(volume.getLocation()), volume.getSamplingRate(), origin)


def read_image(location: tuple[int, str]) -> Array:
    """Return the image or volume at a Scipion `location`: a 1-based index and a file name."""
    index, name = location
    if name.endswith(MRC_SUFFIXES):
        path = Path(ImageHandler.removeFileType(name))
        if path.suffix == ".mrcs" or name.endswith(":mrcs"):
            return ImageFile.from_path(path).read_sections(np.array([max(index, 1) - 1]))
        if index <= 1:
            return read_map(path)[0]
    return np.array(ImageHandler().read(location).getData())
