"""Reading of MRC and CCP4 maps (any cell, axis order, origin and space group) and MTZ files."""

from __future__ import annotations

import zlib
from contextlib import contextmanager
from functools import cached_property
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Iterator, Sequence

import gemmi
import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.model_fitting.density import DEFAULT_SPACING, Density
from ..errors import InputError

_MAX_REGION_VOXELS = 50e6
_MAX_SPACING = 1.0  # Å
_BORDER = 2.0  # Å of background around a map that is not periodic
_SAMPLE_RATE = 3  # grid points per resolution element, for MTZ coefficients
_DEFAULT_COLUMNS = (("FWT", "PHWT"), ("2FOFCWT", "PH2FOFCWT"), ("2FOFCWT_fill", "PH2FOFCWT_fill"))
_UNIT_CUBE = np.array(list(product((0, 1), repeat=3)))
# The index of the first of each field's three words in the MRC header, counted from 1.
_SIZE, _START, _SAMPLING, _LENGTHS, _ANGLES, _ORIGIN = 1, 5, 8, 11, 14, 50
_SPACE_GROUP_WORD = 23


@contextmanager
def report_read_errors(path: Path, expected_format: str) -> Iterator[None]:
    """Convert the errors of gemmi's readers and of gzip to InputError."""
    try:
        yield
    except (RuntimeError, ValueError, OSError, EOFError, zlib.error) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: cannot be read ({cause}); give {expected_format}") from None


@contextmanager
def _open_map(path: Path) -> Iterator[str]:
    """Yield a temporary symbolic link to `path`, since gemmi accepts only UTF-8 file names."""
    with TemporaryDirectory() as directory, report_read_errors(path, "an MRC, CCP4 or MTZ file"):
        link = Path(directory, "map.gz" if path.suffix.lower() == ".gz" else "map")
        link.symlink_to(path.resolve(strict=True))
        yield str(link)


class MapFile:
    """A map's geometry. Its voxels are read on first use, so that memory can be checked first.

    Parameters
    ----------
    columns
        The amplitude and phase labels of an MTZ file; by default, those of a 2mFo-DFc map.

    Attributes
    ----------
    is_periodic
        True for a crystal: MTZ coefficients, a space group above P1, or an oblique cell. Any other
        map ends at the faces of its box.
    cell, space_group
        The unit cell, which for a map that is not periodic is its box, and the space group.
    corners
        (2, 3) in Å: the bounding box of the map, or of a crystal's asymmetric unit.
    grid_bytes, peak_read_bytes
        The memory that the voxels occupy, and the maximum while they are read.
    """

    def __init__(self, path: Path, columns: Sequence[str] = ()) -> None:
        self.path = path
        self._shift = np.zeros(3)  # the position of the cell's origin in Å
        self._mtz: gemmi.Mtz | None = None
        if path.name.lower().endswith((".mtz", ".mtz.gz")):
            box = self._read_coefficients(columns)
        else:
            box = self._read_header()
        self._to_cartesian = np.array(self.cell.orth.mat)
        if self.space_group.number > 1:
            extent = gemmi.find_asu_brick(self.space_group).get_extent()
            box = np.array([extent.minimum.tolist(), extent.maximum.tolist()])
        vertices = (box[0] + _UNIT_CUBE * (box[1] - box[0])) @ self._to_cartesian.T + self._shift
        self.corners = np.array([vertices.min(axis=0), vertices.max(axis=0)])

    def _read_coefficients(self, columns: Sequence[str]) -> Array:
        """Set the geometry from an MTZ file; return its fractional bounds (2, 3)."""
        with _open_map(self.path) as name:
            mtz = self._mtz = gemmi.read_mtz_file(name)
            shape = mtz.get_size_for_hkl(sample_rate=_SAMPLE_RATE)
        labels = mtz.column_labels()
        candidates = [columns] if columns else _DEFAULT_COLUMNS
        pairs = [pair for pair in candidates if set(pair) <= set(labels)]
        if not pairs:
            raise InputError(
                f"{self.path}: has the columns {' '.join(labels)}; name two with --columns"
            )
        self._amplitude_label, self._phase_label = pairs[0]
        self.cell = mtz.get_cell(mtz.column_with_label(self._amplitude_label).dataset_id)
        self.space_group = mtz.spacegroup or gemmi.SpaceGroup("P 1")
        self.is_periodic = True
        self.grid_bytes = 4 * float(np.prod(shape)) + mtz.array.nbytes
        self.peak_read_bytes = 2.5 * self.grid_bytes
        return np.array([np.zeros(3), np.ones(3)])

    def _read_header(self) -> Array:
        """Set the geometry from an MRC or CCP4 header; return the fractional bounds (2, 3)."""
        with _open_map(self.path) as name:
            header = gemmi.read_ccp4_header(name)
            axis_order = header.axis_positions()
        size, start, sampling = (
            np.array([header.header_i32(word + axis) for axis in range(3)])
            for word in (_SIZE, _START, _SAMPLING)
        )
        lengths, angles, origin = (
            np.array([header.header_float(word + axis) for axis in range(3)])
            for word in (_LENGTHS, _ANGLES, _ORIGIN)
        )
        if not np.all(np.array([size, sampling, lengths]) > 0):
            raise InputError(
                f"{self.path}: its header has no voxel size (cell {lengths.tolist()} Å, sampling "
                f"{sampling.tolist()}); give a map with a positive cell and sampling"
            )
        # Only `size` and `start` are stored in the order of columns, rows and sections.
        size, start = size[axis_order], start[axis_order]
        angles = np.where(angles > 0, angles, 90)  # some cryo-EM programs leave them at 0
        group_number = header.header_i32(_SPACE_GROUP_WORD)
        self.space_group = gemmi.find_spacegroup_by_number(group_number) or gemmi.SpaceGroup("P 1")
        self.is_periodic = self.space_group.number > 1 or not np.allclose(angles, 90)
        self.cell = gemmi.UnitCell(*lengths, *angles)
        start_position = np.array(self.cell.orth.mat) @ (start / sampling)
        # Cryo-EM programs position a map by its origin, and then ignore its start indices.
        if not (origin.any() and np.isfinite(origin).all()):
            origin = start_position
        if self.is_periodic:
            self._shift = origin - start_position
        else:  # the box becomes the cell, so that gemmi neither pads nor folds it
            self.cell = gemmi.UnitCell(*(lengths * size / sampling), *angles)
            self._shift, start, sampling = origin, np.zeros(3, int), size
        self._start, self._sampling = start[np.argsort(axis_order)], sampling
        self.grid_bytes = 4 * float(np.prod(sampling))
        # gemmi reorders into a second grid, unless the file holds exactly one cell in xyz order.
        is_reordered = axis_order != [0, 1, 2] or bool(start.any() or np.any(size != sampling))
        self.peak_read_bytes = 1.25 * self.grid_bytes + is_reordered * 4 * float(np.prod(size))
        return np.array([start, start + size - 1]) / sampling

    @cached_property
    def _grid_and_background(self) -> tuple[gemmi.FloatGrid, float]:
        """The unit cell's grid, and the median value, which replaces missing voxels."""
        with _open_map(self.path) as name:
            if self._mtz:
                grid = self._mtz.transform_f_phi_to_map(
                    self._amplitude_label, self._phase_label, sample_rate=_SAMPLE_RATE
                )
            else:
                file = gemmi.read_ccp4_map(name)
                for axis in range(3):
                    file.set_header_i32(_START + axis, int(self._start[axis]))
                    file.set_header_i32(_SAMPLING + axis, int(self._sampling[axis]))
                file.setup(np.nan)
                grid = file.grid
                grid.set_unit_cell(self.cell)
        sample = grid.array[::2, ::2, ::2]
        sample = sample[np.isfinite(sample)]
        background = float(np.median(sample, overwrite_input=True)) if sample.size else 0.0
        has_contrast = False
        for section in grid.array.T:  # one at a time, to keep the masks small
            section[~np.isfinite(section)] = background
            has_contrast |= bool(np.any(section != background))
        if not has_contrast:
            raise InputError(f"{self.path}: all voxels are equal or NaN; give a map with density")
        return grid, background

    def plan_region(self, points: Array, margin: float) -> tuple[Array, Array, float]:
        """Return the origin (3,) in Å, shape (3,) and spacing in Å of `resample_region`'s map."""
        low, high = points.min(axis=0) - margin, points.max(axis=0) + margin
        if not self.is_periodic:
            low, high = np.clip([low, high], self.corners[0] - _BORDER, self.corners[1] + _BORDER)
        spacing = max(DEFAULT_SPACING, float(np.prod(high - low) / _MAX_REGION_VOXELS) ** (1 / 3))
        if spacing > _MAX_SPACING:
            raise InputError(
                f"{self.path}: a region of {np.prod(high - low):.2g} Å³ is too large; give a "
                "smaller --model or --sphere"
            )
        # Trilinear interpolation needs two voxels on each axis.
        return low, np.maximum(np.ceil((high - low) / spacing).astype(int) + 1, 2), spacing

    def resample_region(self, points: Array, margin: float) -> Density:
        """Interpolate the bounding box of `points` (N, 3) plus `margin` Å onto a cubic grid."""
        origin, shape, spacing = self.plan_region(points, margin)
        grid, background = self._grid_and_background
        values = np.zeros(shape, np.float32)
        index_to_position = gemmi.Transform(
            gemmi.Mat33((np.eye(3) * spacing).tolist()), gemmi.Vec3(*origin - self._shift)
        )
        grid.interpolate_values(values, index_to_position, order=3)
        for axis in () if self.is_periodic else range(3):  # gemmi wraps every map periodically
            positions = origin[axis] + spacing * np.arange(shape[axis])
            low, high = self.corners[:, axis]
            is_outside = (positions < low - 1e-3) | (positions > high + 1e-3)
            np.moveaxis(values, axis, 0)[is_outside] = background
        return Density(values, origin, spacing)

    def find_symmetry_operators(self, points: Array) -> Array:
        """Return the crystal's operators that may move a copy of `points` (N, 3) next to them.

        Returns
        -------
        (M, 3, 4) Cartesian rotations and translations in Å, without the identity. M is 0 for a map
        that is not periodic.
        """
        to_fractional = np.linalg.inv(self._to_cartesian)
        center = points.mean(axis=0) - self._shift
        max_distance = np.ptp(points, axis=0).max() + 10
        operators = []
        for operation in self.space_group.operations() if self.is_periodic else ():
            seitz = np.array(operation.float_seitz())
            rotation = self._to_cartesian @ seitz[:3, :3] @ to_fractional
            nearest_cell = np.rint(to_fractional @ (center - rotation @ center) - seitz[:3, 3])
            for cell_offset in product((-1, 0, 1), repeat=3):
                translation = self._to_cartesian @ (seitz[:3, 3] + nearest_cell + cell_offset)
                distance = np.linalg.norm(rotation @ center + translation - center)
                is_identity = not translation.any() and np.allclose(rotation, np.eye(3))
                if distance < max_distance and not is_identity:
                    translation = translation + self._shift - rotation @ self._shift
                    operators.append(np.column_stack([rotation, translation]))
        return np.reshape(operators, (-1, 3, 4))
