"""cryoSPARC's alignment groups: poses, shifts, classes and half sets."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Sequence

import numpy as np
from scipy.spatial.transform import Rotation

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.poses import convert_eulers_to_rotations, convert_rotations_to_eulers
from .alignments import get_in_plane_angles, read_euler_angles, read_pixel_origins
from .cryosparc_dataset import CryosparcDataset, get_group
from .labels import PIXEL_SIZE
from .table import Table, format_column

CLASS_LABELS = ("rlnClassNumber", "mlfClassProbability", "rlnRandomSubset")
_MULTI, _3D, _2D = "alignments3D_multi", "alignments3D", "alignments2D"
# In order of precedence. A pattern with a number matches one group per class.
_GROUP_PATTERNS = (_MULTI, r"alignments_class3D_(\d+)", r"alignments_class_(\d+)", _3D, _2D)
# Fields that scipion-mlf adds: the Z shift in image pixels, and a merged file's own groups.
_SHIFT_Z, _OWN_GROUPS = "mlf/shift_z", "mlf/own_groups"


@dataclass(frozen=True)
class _Alignment:
    """One job's alignments, reduced to each particle's most probable class."""

    fields: dict[str, Array]
    groups: tuple[str, ...]
    best_indices: Array | None = None  # (N,) into `groups` or the class axis, if multi-class
    class_ids: Array | None = None  # (K,) from 0, if multi-class

    def get_values(self, name: str) -> Array | None:
        """Return a field as (N, ...), or None if it is absent."""
        if name == "class" and self.class_ids is not None:
            return self.class_ids[self.best_indices]
        if not all(f"{group}/{name}" in self.fields for group in self.groups):
            return None
        values, *other_class_values = (self.fields[f"{group}/{name}"] for group in self.groups)
        if self.groups == (_MULTI,) and values.ndim > (2 if name in ("pose", "shift") else 1):
            # A class axis of length 1 has a value that all classes share.
            return values[np.arange(len(values)), self.best_indices if values.shape[1] > 1 else 0]
        if other_class_values:
            values = values.copy()
            for index, class_values in enumerate(other_class_values, 1):
                values[self.best_indices == index] = class_values[self.best_indices == index]
        return values

    def has_nonzero(self, name: str) -> bool:
        values = self.get_values(name)
        return values is not None and bool(values.any())

    def has_geometry(self) -> bool:
        """Return whether it has poses or shifts. cryoSPARC fills unused fields with 0."""
        if self.groups == (_3D,):
            return self.get_values("pose") is not None or self.has_nonzero("shift")
        return self.has_nonzero("pose") or self.has_nonzero("shift")


def decode_geometry(dataset: CryosparcDataset) -> tuple[Array | None, Array | None]:
    """Return RELION's Euler angles (N, 3) in degrees and origins (N, 2 or 3) in image pixels."""
    alignment = next(filter(_Alignment.has_geometry, _list_alignments(dataset)), None)
    eulers = origins = None
    if alignment:
        pose, shift = alignment.get_values("pose"), alignment.get_values("shift")
        if pose is not None and pose.shape[1:] == (3,):
            eulers = convert_rotations_to_eulers(
                Rotation.from_rotvec(pose.astype(float)).as_matrix()
            )
        elif pose is not None and pose.any():
            eulers = np.zeros((len(pose), 3))
            eulers[:, 2] = np.degrees(pose.ravel(), dtype=float)
        if shift is not None:
            origins = shift * _get_shift_scale(alignment)[:, None]
    if (shift_z := dataset.fields.get(_SHIFT_Z)) is not None:
        shift_xy = np.zeros((len(shift_z), 2)) if origins is None else origins
        origins = np.column_stack([shift_xy, shift_z])
    return eulers, origins


def decode_classes(dataset: CryosparcDataset) -> dict[str, Sequence[str]]:
    """Return the columns of `CLASS_LABELS` that the dataset has."""
    alignments = _list_alignments(dataset)
    columns: dict[str, Sequence[str]] = {}
    for alignment in alignments:
        if (classes := alignment.get_values("class")) is not None:
            columns["rlnClassNumber"] = format_column(classes.astype(int) + 1, "d")
            if (posteriors := alignment.get_values("class_posterior")) is not None:
                columns["mlfClassProbability"] = format_column(posteriors)
            break
    for alignment in alignments:
        split = alignment.get_values("split")
        # Jobs that do not refine half maps leave every split at 0.
        if split is not None and np.array_equal(np.unique(split), [0, 1]):
            columns["rlnRandomSubset"] = format_column(split.ravel().astype(int) + 1, "d")
            break
    return columns


def encode_alignments(table: Table) -> dict[str, Array]:
    """Return an alignments3D group, or alignments2D if no view is tilted or mirrored.

    Rows without angles get alignments2D with a pose of 0. It stores their classes and half sets,
    and a 3D job cannot mistake it for an orientation.
    """
    eulers, origins = read_euler_angles(table), read_pixel_origins(table)
    eulers = np.zeros((len(table), 3)) if eulers is None else eulers
    origins = np.zeros((len(table), 2)) if origins is None else origins
    in_plane = get_in_plane_angles(eulers)
    if in_plane and not in_plane[1].any():
        group, pose = _2D, np.radians(in_plane[0])
    else:
        group, pose = _3D, Rotation.from_matrix(convert_eulers_to_rotations(eulers)).as_rotvec()
    subsets = table.parse_numbers("rlnRandomSubset")
    table.validate_column("rlnRandomSubset", np.isin(subsets, (1, 2)), "1 or 2")
    fields = {
        f"{group}/split": (subsets - 1).astype("u4"),
        f"{group}/shift": origins[:, :2].astype("f4"),
        f"{group}/pose": pose.astype("f4"),
        f"{group}/psize_A": table.parse_numbers(PIXEL_SIZE).astype("f4"),
        f"{group}/class": (table.parse_numbers("rlnClassNumber", 1) - 1).clip(0).astype("u4"),
        f"{group}/class_posterior": table.parse_numbers("mlfClassProbability", 1).astype("f4"),
    }
    if origins.shape[1] == 3:
        fields[_SHIFT_Z] = origins[:, 2].astype("f4")
    return fields


def encode_precedence(dataset: CryosparcDataset) -> dict[str, Array]:
    """Return a field that names the job's own alignment groups, if a merged file needs it.

    Without it, a passthrough alignment could take precedence once both are in one file.
    """
    merged = CryosparcDataset(dataset.fields, frozenset(map(get_group, dataset.fields)))
    expected = [alignment.groups for alignment in _list_alignments(dataset)]
    if expected == [alignment.groups for alignment in _list_alignments(merged)]:
        return {}
    own_groups = sorted(dataset.own_groups.intersection(sum(expected, ())))
    return {_OWN_GROUPS: np.full(len(dataset.fields["uid"]), " ".join(own_groups).encode())}


def _list_alignments(dataset: CryosparcDataset) -> list[_Alignment]:
    """Return the alignments in order of precedence: the job's own, then the passthrough ones."""
    fields, own_groups = dataset.fields, dataset.own_groups
    if _OWN_GROUPS in fields and get_group(_OWN_GROUPS) in own_groups:
        own_groups = frozenset(fields[_OWN_GROUPS][0].decode().split())
    all_groups = frozenset(map(get_group, fields))
    alignments = []
    for groups in own_groups, all_groups - own_groups:
        for pattern in _GROUP_PATTERNS:
            matches = [match for group in groups if (match := re.fullmatch(pattern, group))]
            if pattern in (_3D, _2D):
                alignments += [_Alignment(fields, (pattern,))] * len(matches)
            elif matches and all(f"{match[0]}/class_posterior" in fields for match in matches):
                alignments.append(_select_best_class(fields, matches))
    return alignments


def _select_best_class(fields: dict[str, Array], matches: list[re.Match[str]]) -> _Alignment:
    """Find each particle's MAP class. `matches` name alignments3D_multi, or a group per class."""
    if matches[0][0] == _MULTI:
        groups: tuple[str, ...] = (_MULTI,)
        posteriors = fields[f"{_MULTI}/class_posterior"].reshape(len(fields["uid"]), -1)
        class_ids = np.arange(posteriors.shape[1])
    else:
        matches = sorted(matches, key=lambda match: int(match[1]))
        groups = tuple(match[0] for match in matches)
        posteriors = np.column_stack([fields[f"{group}/class_posterior"] for group in groups])
        class_ids = np.array([int(match[1]) for match in matches])
    return _Alignment(fields, groups, np.nan_to_num(posteriors).argmax(axis=1), class_ids)


def _get_shift_scale(alignment: _Alignment) -> Array:
    """Return (N,) image pixels per pixel of the job, which may have used resampled images."""
    scale = np.ones(len(alignment.fields["uid"]))
    job_size, image_size = alignment.get_values("psize_A"), alignment.fields.get("blob/psize_A")
    if job_size is not None and image_size is not None:
        is_known = (job_size > 0) & (image_size > 0)
        np.divide(job_size, image_size, out=scale, where=is_known, dtype=float)
    return scale
