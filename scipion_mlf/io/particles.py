"""`ParticleTable`: the input metadata of a job, and its output with the results added."""

from __future__ import annotations

import logging
from copy import copy
from pathlib import Path
from typing import Mapping, Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.data.common_grid import PIXEL_SIZE_TOLERANCE, ImageGrid
from ..algorithms.imaging.ctf import Ctf
from ..algorithms.imaging.poses import (
    Poses,
    convert_eulers_to_rotations,
    convert_rotations_to_eulers,
)
from ..errors import InputError
from .alignments import compute_pixel_ratios, format_pose_columns, read_origins
from .image_paths import format_image_names, translate_image_names
from .labels import ANGLES, ORIGINS, PHASE_FLIPPED, PIXEL_ORIGINS, PIXEL_SIZE
from .optics import (
    IMAGE_CORRECTION_LABELS,
    has_pixel_size,
    join_optics,
    read_ctf,
    read_magnification,
    read_pixel_sizes,
)
from .particle_formats import read_blocks, resolve_table_path
from .stacks import ImageStacks
from .star import write_star
from .table import Table, format_column, format_columns

log = logging.getLogger(__name__)

COPY_LABEL = "mlfCopy"
_FILE_LABELS = ("rlnImageName", "rlnCtfImage")
# These describe an earlier assignment, so they are removed when a new one is written.
_ASSIGNMENT_STATISTICS = (
    "mlfClassProbability",
    "rlnMaxValueProbDistribution",
    "rlnLogLikeliContribution",
    "rlnNrOfSignificantSamples",
)


class ParticleTable:
    """A particle file of any supported format, represented as a RELION STAR file.

    Parameters
    ----------
    path
        A particle file, a stack, a directory of images or a run's output directory.
    pixel_size
        Replaces the file's pixel size, in Å. Written tables have the new value.
    classes
        If not empty, only the rows with one of these class numbers are kept.
    phase_flipped
        Marks all images as phase-flipped, also in written tables.

    Attributes
    ----------
    blocks
        The table of each STAR block.
    block_name
        The key of the particle rows in `blocks`.
    columns
        The particle rows, joined with the columns of their optics groups.
    optics_group_indices
        (N,) from 0.
    source_indices
        (N,) the index of each row in the file.
    has_corrected_images
        Whether the job removes the images' anisotropic magnification. Origins are then read and
        given in the corrected images, while the file keeps those of the stored ones.
    """

    def __init__(
        self,
        path: Path,
        pixel_size: float | None = None,
        classes: Sequence[int] = (),
        phase_flipped: bool = False,
    ) -> None:
        self.path = path = resolve_table_path(path)
        self.blocks = read_blocks(path)
        self.has_corrected_images = False
        block_names = [name for name, table in self.blocks.items() if "rlnImageName" in table]
        if not block_names:
            raise InputError(f"{path}: the column rlnImageName is missing; give a particle table")
        self.block_name = "particles" if "particles" in block_names else block_names[0]
        if not len(self._particle_block):
            raise InputError(f"{path}: lists no particles; give a table with rows")
        self.source_indices = np.arange(len(self._particle_block))
        if classes:
            is_selected = match_classes(self._particle_block, classes, "--from-class")
            self.source_indices = np.flatnonzero(is_selected)
            self.blocks[self.block_name] = self._particle_block[self.source_indices]
        self._join_optics()
        if pixel_size:
            self._correct_pixel_size(pixel_size)
        if phase_flipped:
            self._set_optics_value(PHASE_FLIPPED, "1")

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def has_poses(self) -> bool:
        return all(label in self.columns for label in ANGLES)

    def get_pixel_sizes(self) -> Array:
        """Return each row's pixel size (N,) in Å."""
        return read_pixel_sizes(self.columns)

    def get_min_pixel_size(self) -> float:
        """Return the smallest pixel size in Å."""
        return float(self.get_pixel_sizes().min())

    def read_ctf(self) -> Ctf:
        return read_ctf(self.columns)

    def read_poses(self, pixel_size: float, dimensions: int = 2) -> Poses:
        """Return the poses, with origins (N, dimensions) in pixels of `pixel_size` Å."""
        eulers = self.columns.parse_columns(ANGLES)
        return Poses(convert_eulers_to_rotations(eulers), self.read_origins(pixel_size, dimensions))

    def read_origins(self, pixel_size: float, dimensions: int = 2) -> Array:
        """Return (N, dimensions) in pixels of `pixel_size` Å, or zeros if there are none."""
        origins = read_origins(self.columns, pixel_size, dimensions)
        if (matrices := self.read_magnification()) is None:
            return origins
        return np.linalg.solve(matrices.swapaxes(1, 2), origins[..., None])[..., 0].astype(
            np.float32
        )

    def read_magnification(self) -> Array | None:
        """Return the matrices (N, 2, 2) for which the job corrects the images, if there are any."""
        return read_magnification(self.columns) if self.has_corrected_images else None

    def read_micrograph_indices(self, stacks: ImageStacks) -> Array:
        """Return (N,) from 0. If no column names the micrographs, each stack counts as one."""
        for label in "rlnMicrographName", "rlnTomoName", "rlnGroupNumber":
            if label in self.columns:
                return np.unique(self.columns.get_strings(label), return_inverse=True)[1]
        return stacks.file_indices

    def read_half_sets(self) -> Array | None:
        """Return (N,), each 0 or 1, or None unless rlnRandomSubset defines two half sets."""
        subsets = self.columns.parse_numbers("rlnRandomSubset", 0)
        return subsets.astype(int) - 1 if set(subsets) == {1, 2} else None

    def select_rows(self, row_indices: Array) -> ParticleTable:
        """Return a table of these rows, which may repeat."""
        table = self._with_block(self._particle_block[row_indices])
        table.source_indices = self.source_indices[row_indices]
        return table

    def repeat_rows(self, copy_count: int) -> ParticleTable:
        """Return `copy_count` consecutive copies of each row, numbered from 1 in mlfCopy."""
        table = self.select_rows(np.arange(len(self)).repeat(copy_count))
        table._set_particle_columns(
            {COPY_LABEL: format_column(np.arange(len(table)) % copy_count + 1, "d")}
        )
        return table

    def expand_symmetry(self, symmetry_operators: Array) -> ParticleTable:
        """Return a copy of each row for each of the rotations `symmetry_operators` (S, 3, 3)."""
        rotations = symmetry_operators @ self.read_poses(1).rotations[:, None]
        table = self.repeat_rows(len(symmetry_operators))
        table._set_particle_columns(
            format_columns(ANGLES, convert_rotations_to_eulers(rotations.reshape(-1, 3, 3)))
        )
        return table

    def with_images(self, stack_path: Path, grid: ImageGrid) -> ParticleTable:
        """Return a table whose row i names image i of a new stack, sampled on `grid`.

        The previous image names are kept in rlnImageOriginalName. The new images are corrected
        for magnification and odd aberrations, so those columns are removed.
        """
        table = self._with_columns(
            {
                "rlnImageOriginalName": self._particle_block.columns["rlnImageName"],
                "rlnImageName": format_image_names(stack_path.absolute(), len(self)),
            }
        )
        for name, block in table.blocks.items():
            kept = {k: v for k, v in block.columns.items() if k not in IMAGE_CORRECTION_LABELS}
            table.blocks[name] = Table(block.path, kept)
        table._join_optics()
        if "rlnImageSize" in table.columns:
            table._set_optics_value("rlnImageSize", str(grid.box_size))
        table._set_pixel_size(grid.pixel_size)
        return table

    def with_half_sets(self, half_sets: Array) -> ParticleTable:
        """Return a table with `half_sets` (N,), each 0 or 1, in rlnRandomSubset."""
        return self._with_columns({"rlnRandomSubset": format_column(half_sets + 1, "d")})

    def fill_pixel_sizes(self, stacks: ImageStacks) -> None:
        """If the table has no pixel size, take each row's from the header of its stack."""
        pixel_sizes = stacks.header_pixel_sizes
        if has_pixel_size(self.columns) or pixel_sizes.min() <= 0:
            return
        log.warning(f"{self.path} has no pixel size; the stack's {pixel_sizes[0]:g} Å is used.")
        self._set_pixel_size(pixel_sizes[0])
        if np.ptp(pixel_sizes):
            label = PIXEL_SIZE if self.blocks.get("optics") else "rlnDetectorPixelSize"
            self._set_particle_columns({label: format_column(pixel_sizes)})

    def get_column_removals(self, prefix: str) -> dict[str, Sequence[str]]:
        """Return the `new_columns` that make `write_star` omit labels that start with `prefix`."""
        return {label: [] for label in self.columns.columns if label.startswith(prefix)}

    def write_star(
        self,
        path: Path,
        poses: Poses | None,
        pixel_size: float,
        new_columns: Mapping[str, Sequence[str]],
        is_result: bool = True,
    ) -> dict[str, Table]:
        """Write every block, row and column as a STAR file, and return the written blocks.

        Parameters
        ----------
        poses
            Replace the table's poses unless None. Their origins are in pixels of `pixel_size` Å.
        new_columns
            Added or replaced. An empty column removes its label.
        is_result
            Whether a report beside `path` will name this table's file as the run's input.
        """
        columns = dict(self._particle_block.columns)
        for label in set(_FILE_LABELS) & set(columns):
            columns[label] = translate_image_names(columns[label], self.path, path, is_result)
        if poses or "rlnClassNumber" in new_columns:
            for label in _ASSIGNMENT_STATISTICS:
                columns.pop(label, None)
        if poses:
            if (matrices := self.read_magnification()) is not None:
                poses = Poses(poses.rotations, np.einsum("nij,ni->nj", matrices, poses.origins))
            columns.update(format_pose_columns(poses, pixel_size))
            # RELION reads pixels from a file without an optics table, and Å from one with it.
            if "optics" not in self.blocks or PIXEL_ORIGINS[0] in columns:
                origins = poses.origins / compute_pixel_ratios(self.columns, pixel_size)
                columns.update(format_columns(PIXEL_ORIGINS, origins))
        columns.update(new_columns)
        columns = {label: column for label, column in columns.items() if len(column)}
        blocks = {**self.blocks, self.block_name: Table(path, columns)}
        write_star(path, blocks)
        return blocks

    @property
    def _particle_block(self) -> Table:
        return self.blocks[self.block_name]

    def _join_optics(self) -> None:
        optics = self.blocks.get("optics")
        self.columns, self.optics_group_indices = join_optics(self._particle_block, optics)

    def _with_block(self, particle_block: Table) -> ParticleTable:
        table = copy(self)
        table.blocks = {**self.blocks, self.block_name: particle_block}
        table._join_optics()
        return table

    def _with_columns(self, columns: Mapping[str, Sequence[str]]) -> ParticleTable:
        return self._with_block(self._particle_block.with_columns(columns))

    def _set_particle_columns(self, columns: Mapping[str, Sequence[str]]) -> None:
        self.blocks[self.block_name] = self._particle_block.with_columns(columns)
        self.columns = self.columns.with_columns(columns)

    def _set_optics_value(self, label: str, value: str) -> None:
        """Set a constant column in the blocks that have it, or else where RELION expects it."""
        names = [name for name in ("optics", self.block_name) if label in self.blocks.get(name, ())]
        for name in names or ["optics" if self.blocks.get("optics") else self.block_name]:
            block = self.blocks[name]
            self.blocks[name] = block.with_columns({label: [value] * len(block)})
        self.columns = self.columns.with_columns({label: [value] * len(self)})

    def _set_pixel_size(self, pixel_size: float) -> None:
        if self.blocks.get("optics") or PIXEL_SIZE in self.columns:
            self._set_optics_value(PIXEL_SIZE, f"{pixel_size:.6f}")
        if not self.blocks.get("optics"):  # RELION 3.0
            self._set_optics_value("rlnDetectorPixelSize", f"{pixel_size:.6f}")
            self._set_optics_value("rlnMagnification", "10000")

    def _correct_pixel_size(self, pixel_size: float) -> None:
        """Set the pixel size and rescale the origins in Å, which were measured in pixels."""
        try:
            old_sizes = self.get_pixel_sizes()
        except InputError:  # Without a valid old size, the origins are left unchanged.
            old_sizes = np.array([pixel_size])
        if np.ptp(old_sizes) > PIXEL_SIZE_TOLERANCE * old_sizes.min():
            raise InputError(
                f"{self.path}: its pixel sizes range from {old_sizes.min():g} to "
                f"{old_sizes.max():g} Å, which one --pixel-size cannot replace; correct them in "
                "the optics table"
            )
        origins = {
            label: format_column(self.columns.parse_numbers(label) * (pixel_size / old_sizes))
            for label in ORIGINS
            if label in self.columns
        }
        self._set_particle_columns(origins)
        self._set_pixel_size(pixel_size)


def match_classes(table: Table, classes: Sequence[int], flag: str) -> Array:
    """Return (N,): whether each row is in one of `classes`, the value of the option `flag`.

    An empty class is accepted between two that are listed, since a range may include it.
    """
    numbers = table.parse_numbers("rlnClassNumber")
    for number in sorted(set(classes) - set(numbers)):
        if not {number - 1, number + 1} <= set(classes):
            raise InputError(f"{table.path}: no particle is in class {number}; correct {flag}")
    return np.isin(numbers, classes)
