"""cryoSPARC particle datasets (.cs), converted to and from RELION's labels.

A column without a cryoSPARC field, or with values that the field cannot store, is stored as
text in the field `star/<label>`. On reading, such a field takes precedence.
"""

from __future__ import annotations

import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Iterable, Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..errors import InputError
from .conversion import GEOMETRY_LABELS, build_blocks
from .cryosparc_alignments import (
    CLASS_LABELS,
    decode_classes,
    decode_geometry,
    encode_alignments,
    encode_precedence,
)
from .cryosparc_dataset import CryosparcDataset, read_dataset, write_dataset
from .filaments import PSI_PRIOR, TILT_PRIOR, TUBE_LABEL
from .image_paths import FileResolver, parse_image_names, strip_format_tag
from .labels import (
    BEAM_TILT,
    CTF_FLAGS,
    MAGNIFICATION_MATRIX,
    OPTICS_GROUP,
    PHASE_FLIPPED,
    PICK_COORDINATES,
    PIXEL_SIZE,
)
from .table import (
    StringColumn,
    Table,
    format_column,
    format_columns,
    index_distinct,
    renumber_duplicates,
)

log = logging.getLogger(__name__)

UID_LABEL = "mlfCryosparcUid"
_TEXT_PREFIX = "star/"
# Present if the image names have no index, as those of volumes.
_WHOLE_FILE_FIELD = "mlf/whole_file"
_DEGREES_PER_RADIAN = 180 / np.pi
# Each float field's RELION label, and the factor that converts it to RELION's unit.
_SCALAR_FIELDS = {
    "blob/psize_A": (PIXEL_SIZE, 1.0),
    "ctf/accel_kv": ("rlnVoltage", 1.0),
    "ctf/cs_mm": ("rlnSphericalAberration", 1.0),
    "ctf/amp_contrast": ("rlnAmplitudeContrast", 1.0),
    "ctf/df1_A": ("rlnDefocusU", 1.0),
    "ctf/df2_A": ("rlnDefocusV", 1.0),
    "ctf/df_angle_rad": ("rlnDefocusAngle", _DEGREES_PER_RADIAN),
    "ctf/phase_shift_rad": ("rlnPhaseShift", _DEGREES_PER_RADIAN),
    "ctf/bfactor": ("rlnCtfBfactor", 1.0),
    "ctf/cross_corr_ctffind4": ("rlnCtfFigureOfMerit", 1.0),
    "ctf/ctf_fit_to_A": ("rlnCtfMaxResolution", 1.0),
    "location/micrograph_psize_A": ("rlnMicrographPixelSize", 1.0),
    "filament/position_A": ("rlnHelicalTrackLengthAngst", 1.0),
}
# Other names of the same quantities, in older files and in micrograph passthrough fields.
_FIELD_ALIASES = {
    "ctf/ac": "ctf/amp_contrast",
    "mscope_params/accel_kv": "ctf/accel_kv",
    "mscope_params/cs_mm": "ctf/cs_mm",
    "micrograph_blob/path": "location/micrograph_path",
    "micrograph_blob/psize_A": "location/micrograph_psize_A",
}
_UNSUPPORTED_FIELDS = ("ctf/shift_A", "ctf/trefoil_A", "ctf/tetra_A")
_COORDINATES = PICK_COORDINATES[:2]
_FRACTION_FIELDS = ("location/center_x_frac", "location/center_y_frac")
_MICROGRAPH_SHAPE = ("mlfMicrographHeight", "mlfMicrographWidth")
_MICROGRAPH = "rlnMicrographName"
_SCALE = "rlnCtfScalefactor"
_IDENTITY = np.eye(2).ravel()
_ANGSTROM_PER_MM = 1e7


def read_cryosparc(path: Path) -> dict[str, Table]:
    """Return the particles, with the fields of their passthrough files, as RELION blocks."""
    dataset = read_dataset(path)
    fields = dict(dataset.fields)
    if not len(fields["uid"]):
        return {"": Table(path, {"rlnImageName": []})}
    if "blob/path" not in fields or "blob/idx" not in fields:
        raise InputError(
            f"{path}: blob/path or blob/idx is missing, so it names no images; "
            "copy the job's passthrough file into its directory"
        )
    for alias, name in _FIELD_ALIASES.items():
        if alias in fields:
            fields.setdefault(name, fields[alias])
    for name in "blob/psize_A", "location/micrograph_psize_A":
        if name in fields and not fields[name].any():  # unset
            del fields[name]
    if ignored := [name for name in _UNSUPPORTED_FIELDS if np.any(fields.get(name, 0))]:
        log.warning(f"Higher-order aberrations are ignored: {', '.join(ignored)}.")
    columns = {
        **_decode_images(fields),
        **{
            label: format_column(fields[name].astype(float) * factor)
            for name, (label, factor) in _SCALAR_FIELDS.items()
            if name in fields
        },
        **_decode_ctf(fields),
        **_decode_locations(fields),
        **_decode_filaments(fields),
        **decode_classes(dataset),
        **{
            name[len(_TEXT_PREFIX) :]: StringColumn(map(os.fsdecode, values))
            for name, values in fields.items()
            if name.startswith(_TEXT_PREFIX)
        },
    }
    return build_blocks(Table(path, columns), *decode_geometry(dataset))


def write_cryosparc(path: Path, table: Table, source_indices: Array) -> None:
    """Write `table`, which has RELION's labels and per-row optics columns.

    `source_indices` (N,) are the indices of these rows in the file `table.path`. If that is a .cs
    file, its fields are copied, and only stack paths and pixel sizes are taken from `table`.
    """
    for label, description in CTF_FLAGS.items():
        if table.read_flags(label).any():
            consequence = "flipped" if label == PHASE_FLIPPED else "filtered by the CTF"
            raise InputError(
                f"{table.path}: its images are {description} ({label}), which a .cs file cannot "
                f"record, so they would be {consequence} twice; convert to .star or .xmd"
            )
    if table.path.suffix.lower() == ".cs":
        fields = _copy_fields(read_dataset(table.path), table, source_indices)
    else:
        fields = _encode_rows(table)
    write_dataset(path, fields)


def _decode_images(fields: dict[str, Array]) -> dict[str, Sequence[str]]:
    names = _decode_paths(fields["blob/path"])
    if _WHOLE_FILE_FIELD not in fields:
        indices = fields["blob/idx"].tolist()
        names = (f"{index + 1:06d}@{name}" for index, name in zip(indices, names))
    columns: dict[str, Sequence[str]] = {
        "rlnImageName": StringColumn(names),
        UID_LABEL: format_column(fields["uid"], "d"),
    }
    if "blob/shape" in fields:
        columns["rlnImageSize"] = format_column(fields["blob/shape"][:, 0], "d")
    return columns


def _decode_ctf(fields: dict[str, Array]) -> dict[str, Sequence[str]]:
    """Return the optics group, the CTF's scale, the beam tilt and the magnification matrix."""
    columns: dict[str, Sequence[str]] = {}
    if "ctf/exp_group_id" in fields:
        columns[OPTICS_GROUP] = format_column(fields["ctf/exp_group_id"].astype(int) + 1, "d")
    # A scale of 0 is unset. A sign of -1 is RELION's contrast, so +1 negates the CTF.
    scale = fields.get("ctf/scale", np.ones(len(fields["uid"])))
    scale = np.where(scale == 0, 1, scale) * np.where(fields.get("blob/sign", -1) > 0, -1, 1)
    if np.any(fields.get("ctf/scale", 0)) or np.any(scale != 1):
        columns[_SCALE] = format_column(scale)
    if np.any(fields.get("ctf/tilt_A", 0)) and "ctf/cs_mm" in fields:
        cs_angstrom = _ANGSTROM_PER_MM * fields["ctf/cs_mm"].astype(float)[:, None]
        sines = fields["ctf/tilt_A"] / np.where(cs_angstrom == 0, np.inf, cs_angstrom)
        milliradians = 1e3 * np.arcsin(sines.clip(-1, 1))
        columns.update(format_columns(BEAM_TILT, milliradians))
    if np.any(fields.get("ctf/anisomag", 0)):  # the matrix minus the identity
        matrices = fields["ctf/anisomag"].reshape(-1, 4) + _IDENTITY
        columns.update(format_columns(MAGNIFICATION_MATRIX, matrices))
    return columns


def _decode_locations(fields: dict[str, Array]) -> dict[str, Sequence[str]]:
    """Return micrograph names and coordinates in pixels. The y axis is inverted, as in pyem."""
    columns: dict[str, Sequence[str]] = {}
    if "location/micrograph_path" in fields:
        columns[_MICROGRAPH] = StringColumn(_decode_paths(fields["location/micrograph_path"]))
    shapes = fields.get("location/micrograph_shape")
    if shapes is not None and shapes.any() and all(name in fields for name in _FRACTION_FIELDS):
        x, y = (fields[name].astype(float) for name in _FRACTION_FIELDS)
        # Single-precision fractions resolve about 0.001 pixels.
        columns[_COORDINATES[0]] = format_column(x * shapes[:, 1], ".3f")
        columns[_COORDINATES[1]] = format_column((1 - y) * shapes[:, 0], ".3f")
        for label, sizes in zip(_MICROGRAPH_SHAPE, shapes.T):
            columns[label] = format_column(sizes.astype(int), "d")
    return columns


def _decode_filaments(fields: dict[str, Array]) -> dict[str, Sequence[str]]:
    columns: dict[str, Sequence[str]] = {}
    if (tube_ids := fields.get("filament/filament_uid")) is not None:
        if not 0 < tube_ids.min() <= tube_ids.max() < 2**31:  # RELION requires a positive int32
            tube_ids = index_distinct(tube_ids.tolist()) + 1
        columns[TUBE_LABEL] = format_column(tube_ids, "d")
    if (pose := fields.get("filament/filament_pose")) is not None:
        columns[PSI_PRIOR] = format_column(90 - np.degrees(pose, dtype=float))
        # RELION's values for a filament in the micrograph's plane, of unknown polarity.
        columns[TILT_PRIOR] = ["90"] * len(pose)
        columns["rlnAnglePsiFlipRatio"] = ["0.5"] * len(pose)
    return columns


def _decode_paths(paths: Array) -> Iterable[str]:
    """Decode paths, without the leading ">" of an exported dataset."""
    return (os.fsdecode(path).lstrip(">") for path in paths)


def _copy_fields(source: CryosparcDataset, table: Table, source_indices: Array) -> dict[str, Array]:
    """Return the source's fields, with the stack paths and pixel sizes that `table` changed."""
    all_fields = {**source.fields, **encode_precedence(source)}
    fields = {name: values[source_indices] for name, values in all_fields.items()}
    new_paths, _ = _encode_image_names(table)
    is_moved = new_paths != _encode_strings(_decode_paths(fields["blob/path"]))
    if is_moved.any():
        fields["blob/path"] = np.where(is_moved, new_paths, fields["blob/path"])
    new_sizes = table.parse_numbers(PIXEL_SIZE)
    old_sizes = fields.get("blob/psize_A", np.zeros(len(table), "f4"))
    is_resized = np.abs(new_sizes - old_sizes) > 1e-6  # the precision of the text
    if is_resized.any():
        fields["blob/psize_A"] = np.where(is_resized, new_sizes, old_sizes).astype("f4")
        ratios = np.divide(
            new_sizes, old_sizes, out=np.ones(len(table)), where=is_resized & (old_sizes > 0)
        )
        for name, values in fields.items():  # so that shifts stay the same in image pixels
            if name.startswith("alignments") and name.endswith("/psize_A"):
                fields[name] = (values.T * ratios).T.astype(values.dtype)
    return fields


def _encode_rows(table: Table) -> dict[str, Array]:
    """Return cryoSPARC's fields, and a text field for each column that they do not store."""
    fields: dict[str, Array] = {}
    # The encoders remove the labels that their fields store exactly.
    remaining_labels = set(table.columns) - set(GEOMETRY_LABELS)
    for encode in _encode_images, _encode_ctf, _encode_locations, _encode_filaments:
        fields.update(encode(table, remaining_labels))
    for name, (label, factor) in _SCALAR_FIELDS.items():
        if label in table:
            fields[name] = (table.parse_numbers(label) / factor).astype("f4")
            remaining_labels.remove(label)
    fields.update(encode_alignments(table))
    has_unassigned = table.parse_numbers("rlnClassNumber", 1).min() < 1
    remaining_labels -= set(CLASS_LABELS[1:] if has_unassigned else CLASS_LABELS)
    for label, column in table.columns.items():
        if label in remaining_labels:
            fields[_TEXT_PREFIX + label] = _encode_strings(column)
    return fields


def _encode_images(table: Table, remaining_labels: set[str]) -> dict[str, Array]:
    """Return the uid and blob fields. Rows from cryoSPARC keep the uid that identifies them."""
    uids = _parse_uids(table) if UID_LABEL in table else np.arange(1, len(table) + 1, dtype="u8")
    paths, indices = _encode_image_names(table)
    fields = {
        "uid": renumber_duplicates(uids),  # symmetry expansion repeats a uid
        "blob/path": paths,
        "blob/idx": indices,
        "blob/shape": np.stack([table.parse_numbers("rlnImageSize").astype("u4")] * 2, axis=1),
    }
    if not any("@" in name for name in table.columns["rlnImageName"]):
        fields[_WHOLE_FILE_FIELD] = np.ones(len(table), "u1")
    else:
        remaining_labels.discard("rlnImageDimensionality")
    if np.array_equal(fields["uid"], uids):
        remaining_labels.discard(UID_LABEL)
    remaining_labels -= {"rlnImageName", "rlnImageSize"}
    return fields


def _parse_uids(table: Table) -> Array:
    is_valid = [text.isdecimal() and int(text) < 2**64 for text in table.columns[UID_LABEL]]
    table.validate_column(
        UID_LABEL, np.array(is_valid), "an unsigned 64-bit integer, or remove the column"
    )
    return np.fromiter(map(int, table.columns[UID_LABEL]), "u8")


def _encode_image_names(table: Table) -> tuple[Array, Array]:
    """Return each row's stack path as bytes, without a format suffix, and its index from 0."""
    numbers, stack_indices, stack_names = parse_image_names(table.columns["rlnImageName"])
    table.validate_column("rlnImageName", numbers > 0, "NUMBER@FILE with a number from 1")
    paths = _encode_strings(map(strip_format_tag, stack_names))
    return paths[stack_indices], (numbers - 1).astype("u4")


def _encode_ctf(table: Table, remaining_labels: set[str]) -> dict[str, Array]:
    """Return the fields that `_decode_ctf` reads."""
    scale = table.parse_numbers(_SCALE, 1)
    groups = table.parse_numbers(OPTICS_GROUP, 1)
    fields = {
        "blob/sign": np.where(scale < 0, 1, -1).astype("f4"),
        "ctf/exp_group_id": (groups - 1).clip(0).astype("u4"),
        "ctf/scale": np.abs(scale).astype("f4"),
    }
    if "rlnDefocusU" in table:  # replaced if there is a column
        fields["ctf/phase_shift_rad"] = np.zeros(len(table), "f4")
    if scale.all():
        remaining_labels.discard(_SCALE)
    if groups.min() >= 1:
        remaining_labels.discard(OPTICS_GROUP)
    if (milliradians := table.stack_columns(BEAM_TILT)) is not None:
        cs_angstrom = _ANGSTROM_PER_MM * table.parse_numbers("rlnSphericalAberration", 0)[:, None]
        fields["ctf/tilt_A"] = (np.sin(milliradians / 1e3) * cs_angstrom).astype("f4")
        if cs_angstrom.all():
            remaining_labels -= set(BEAM_TILT)
    if table.has_any(MAGNIFICATION_MATRIX):
        matrices = np.column_stack(list(map(table.parse_numbers, MAGNIFICATION_MATRIX, _IDENTITY)))
        fields["ctf/anisomag"] = (matrices - _IDENTITY).astype("f4")
        remaining_labels -= set(MAGNIFICATION_MATRIX)
    return fields


def _encode_locations(table: Table, remaining_labels: set[str]) -> dict[str, Array]:
    """Return the location fields. Fractional coordinates need the micrographs' shapes."""
    fields = {}
    if _MICROGRAPH in table:
        fields["location/micrograph_path"] = _encode_strings(table.columns[_MICROGRAPH])
        remaining_labels.remove(_MICROGRAPH)
    if all(label in table for label in _COORDINATES):
        shapes = _get_micrograph_shapes(table)
        if shapes is not None and shapes.all():
            x, y = map(table.parse_numbers, _COORDINATES)
            fields["location/micrograph_shape"] = shapes.astype("u4")
            fields[_FRACTION_FIELDS[0]] = (x / shapes[:, 1]).astype("f4")
            fields[_FRACTION_FIELDS[1]] = (1 - y / shapes[:, 0]).astype("f4")
            remaining_labels -= {*_COORDINATES, *_MICROGRAPH_SHAPE}
    return fields


def _get_micrograph_shapes(table: Table) -> Array | None:
    """Return (N, 2) heights and widths from the table or the micrographs' headers, if known."""
    shapes = table.stack_columns(_MICROGRAPH_SHAPE)
    if shapes is None and _MICROGRAPH in table:
        names = table.columns[_MICROGRAPH]
        with suppress(InputError):
            files = FileResolver(table.path).open_files(dict.fromkeys(names))
            shapes = np.array([file.shape[1:] for file in files])[index_distinct(names)]
    return shapes


def _encode_filaments(table: Table, remaining_labels: set[str]) -> dict[str, Array]:
    """Return the filament fields. IDs are per micrograph in RELION, and global in cryoSPARC."""
    fields = {}
    if TUBE_LABEL in table:
        tube_ids = table.parse_numbers(TUBE_LABEL)
        micrographs = table.columns.get(_MICROGRAPH, [""] * len(table))
        uids = index_distinct(zip(micrographs, tube_ids.tolist())) + 1
        if tube_ids.min() > 0 and uids.max() == len(np.unique(tube_ids)):
            uids = tube_ids
            remaining_labels.remove(TUBE_LABEL)
        fields["filament/filament_uid"] = uids.astype("u8")
    if TUBE_LABEL in table and PSI_PRIOR in table:  # other particles may have priors too
        fields["filament/filament_pose"] = np.radians(90 - table.parse_numbers(PSI_PRIOR)).astype(
            "f4"
        )
        remaining_labels.remove(PSI_PRIOR)
    return fields


def _encode_strings(strings: Iterable[str]) -> Array:
    return np.array([text.encode("utf-8", "surrogateescape") for text in strings], "S")
