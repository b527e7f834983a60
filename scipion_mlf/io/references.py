"""Input references and masks, positioned by their headers and resampled to the particles' box."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.data.common_grid import ImageGrid
from ..algorithms.imaging.fourier import VolumeGrid, interpolate_onto_grid, uncenter_origin
from ..errors import InputError
from .images import ImageFile, read_map

log = logging.getLogger(__name__)

# Box fractions between the box centre and a centroid, for a coordinate system to be plausible.
_MAX_REFERENCE_OFFSET, _MAX_MASK_OFFSET = 0.1, 0.45
_MAX_RELATIVE_OFFSET = 0.25  # of a further reference, in the coordinates of the first


@dataclass(frozen=True)
class _InputMap:
    path: Path
    values: Array  # (z, y, x)
    voxel_size: Array  # (x, y, z), Å
    origin: Array  # (x, y, z), Å: the position of the first voxel

    @property
    def size_angstrom(self) -> Array:
        return self.voxel_size * self.values.shape[::-1]

    @property
    def center(self) -> Array:
        """The position (x, y, z) of the central voxel."""
        return self.origin + self.voxel_size * (np.array(self.values.shape[::-1]) // 2)

    @property
    def has_position(self) -> bool:
        """Whether the origin is meaningful. Re-boxing about the centre gives a cube at 0."""
        return bool(self.origin.any()) or len(set(self.values.shape) - {1}) > 1

    def compute_centroid(self) -> Array:
        """Return the centroid (x, y, z) of the magnitudes above 20 % of the maximum."""
        weights = np.abs(self.values)
        weights = np.maximum(weights - 0.2 * weights.max(), 0)
        profiles = (weights.sum(axis=axes, dtype=float) for axes in ((0, 1), (0, 2), (1, 2)))
        indices = [np.average(np.arange(len(profile)), weights=profile) for profile in profiles]
        return self.origin + self.voxel_size * indices


@dataclass(frozen=True)
class MapFrame:
    """Where the particles' box lies in the coordinates of the user's map headers.

    Headers put a box's corner at zero (RELION, cryoSPARC), its centre at zero (Scipion, EMAN), or
    the box anywhere (a map computed from a model). A reference determines which. All positions
    are (x, y, z) in Å.
    """

    grid: ImageGrid
    dimensions: int
    center: Array | None = None  # of the particles' box, if a reference or an earlier run gives it
    is_explicit: bool = False  # whether that came from a header with a position
    reference: _InputMap | None = None
    shift: Array = field(default_factory=lambda: np.zeros(3))  # subtracted from every position

    @classmethod
    def from_inputs(
        cls, grid: ImageGrid, dimensions: int, references: Sequence[Path], origin: Sequence[float]
    ) -> MapFrame:
        """Locate the box by the first of `references`, or else by an earlier run's map `origin`."""
        frame = cls(grid, dimensions)
        if any(origin):
            frame = replace(frame, center=origin + frame._corner_center, is_explicit=True)
        if not references or dimensions == 2:
            return frame
        reference = frame._read_reference(references[0])
        center = frame._locate_reference(reference, _MAX_REFERENCE_OFFSET)
        if frame.is_explicit and not reference.has_position:
            return frame
        is_explicit = reference.has_position
        return replace(frame, center=center, is_explicit=is_explicit, reference=reference)

    @property
    def output_origin(self) -> Array:
        """The header origin at which a map in the particles' box overlays the reference."""
        if self.center is None or not self.is_explicit:
            return np.zeros(3)
        return self.center + self.shift - self._corner_center

    def read_references(self, paths: Sequence[Path], volume_grid: VolumeGrid) -> Array:
        """Return (R, z, y, x) on `volume_grid`: each file's map in 3D, or its images in 2D."""
        references = []
        for path in paths:
            is_cached = self.reference and self.reference.path == path
            source = self.reference if self.reference and is_cached else self._read_reference(path)
            if self.dimensions == 2:
                for image in source.values[:, None]:
                    layer = replace(source, values=image)
                    references.append(self._resample_map(layer, layer.center, volume_grid))
            else:
                center = self._locate_reference(source, _MAX_RELATIVE_OFFSET)
                references.append(self._resample_map(source, center, volume_grid))
        return np.array(references)

    def read_mask(self, path: Path, volume_grid: VolumeGrid) -> Array:
        """Return (z, y, x) on `volume_grid`, from 0 to 1."""
        mask = self._read_map(path)
        if self.dimensions == 2 and len(mask.values) > 1:
            raise InputError(
                f"{path}: contains {len(mask.values)} sections, but the input is 2D images; "
                "give a 2D mask"
            )
        if mask.values.min() < -0.1 or not 0.5 < mask.values.max() < 1.1:
            raise InputError(
                f"{path}: its values range from {mask.values.min():g} to {mask.values.max():g}; "
                "give a mask from 0 to 1"
            )
        return np.clip(self._resample_map(mask, self._locate_mask(mask), volume_grid), 0, 1)

    @property
    def _corner_center(self) -> Array:
        """The centre of the particles' box if its first voxel is at zero."""
        return np.full(3, self.grid.box_size // 2 * self.grid.pixel_size)

    def _measure_offset(self, first: Array, second: Array) -> float:
        """Return the distance between two positions, as a fraction of the box."""
        distance = np.linalg.norm((first - second)[: self.dimensions])
        return float(distance / self.grid.box_size_angstrom)

    def _locate_reference(self, reference: _InputMap, max_offset: float) -> Array:
        """Return the centre of the particles' box in the coordinates of `reference`."""
        if self.reference is reference and self.center is not None:
            return self.center
        if reference.has_position:
            centroid = reference.compute_centroid()
            for center in (self.center, self._corner_center, np.zeros(3)):
                if center is not None and self._measure_offset(centroid, center) < max_offset:
                    return center
        return reference.center

    def _locate_mask(self, mask: _InputMap) -> Array:
        """Return the centre of the particles' box in the coordinates of `mask`."""
        if self.reference and self.center is not None and not mask.origin.any():
            # A program that ignores the origin has made this mask from a cropped reference.
            is_cropped = not self._covers_box(self.reference)
            if is_cropped and np.allclose(mask.size_angstrom, self.reference.size_angstrom):
                return self.center - self.reference.origin
        if not mask.has_position:
            return mask.center
        centroid = mask.compute_centroid()

        def is_near(center: Array) -> bool:
            return self._measure_offset(centroid, center) < _MAX_MASK_OFFSET

        if self.center is not None and is_near(self.center):
            return self.center
        plausible = list(filter(is_near, (self._corner_center, np.zeros(3))))
        if len(plausible) == 1:
            return plausible[0]
        if self._covers_box(mask) or not mask.origin.any():
            return mask.center
        position = ", ".join(f"{value:g}" for value in mask.origin)
        cause = (
            "fits a box with its corner or its centre at 0" if plausible else "is outside the box"
        )
        raise InputError(
            f"{mask.path}: its header's origin ({position}) Å {cause}; give the map that it was "
            "drawn on as --reference, or resample it onto that map's grid"
        )

    def _covers_box(self, source: _InputMap) -> bool:
        sizes = source.size_angstrom[: self.dimensions]
        return bool(np.allclose(sizes, self.grid.box_size_angstrom, atol=self.grid.pixel_size))

    def _resample_map(self, source: _InputMap, center: Array, volume_grid: VolumeGrid) -> Array:
        size = self.grid.box_size_angstrom
        offset = (source.center - center - self.shift) / size
        return uncenter_origin(
            interpolate_onto_grid(source.values, source.voxel_size / size, volume_grid, offset)
        )

    def _read_reference(self, path: Path) -> _InputMap:
        """Read a map or images, each normalised to a solvent of 0 and a peak magnitude of 1."""
        reference = self._read_map(path)
        layers = []
        for values in reference.values[:, None] if self.dimensions == 2 else [reference.values]:
            if values.min() == values.max():
                raise InputError(f"{path}: a reference is blank; give one with density")
            values = values.astype(float) - np.median(_get_boundary_values(values))
            layers.append(values / np.abs(values).max())
        return replace(reference, values=np.concatenate(layers))

    def _read_map(self, path: Path) -> _InputMap:
        file = ImageFile.from_path(path)
        values, pixel_size = read_map(path)
        grid = self.grid
        if self.dimensions == 3 and (len(values) == 1 or path.suffix == ".mrcs"):
            raise InputError(f"{path}: contains 2D images; give a 3D map")
        if not file.is_orthogonal:
            raise InputError(f"{path}: its cell angles are not 90°; resample it on a cubic grid")
        width = values.shape[-1]
        origin = np.array(file.origin)
        voxel_size = np.array([size if size > 0 else pixel_size for size in file.voxel_size])
        # Many programs write 0 or 1 where they do not know the pixel size. A cropped map is small
        # for another reason, and has a position.
        is_implausible = width < 0.6 * grid.box_size_angstrom and (
            abs(width - grid.box_size) <= 1 or not origin.any() or grid.pixel_size > 2
        )
        if pixel_size <= 0 or (pixel_size == 1 and is_implausible):
            if abs(width - grid.box_size) > 1:
                raise InputError(
                    f"{path}: its header gives a pixel size of {pixel_size:g} Å, which is "
                    "implausible, and its box is not the particles'; correct the header"
                )
            log.warning(
                f"{path} has no valid pixel size; the particles' {grid.pixel_size:g} Å is used."
            )
            voxel_size = np.full(3, grid.pixel_size)
            origin = origin * pixel_size * grid.pixel_size
        elif not ImageGrid(width, pixel_size).matches_grid(grid):
            log.info(
                f"{path} is resampled from {width} pixels of {pixel_size:g} Å to the images' box."
            )
        return _InputMap(path, values, voxel_size, origin * (np.arange(3) < self.dimensions))


def _get_boundary_values(values: Array) -> Array:
    axes = [axis for axis, length in enumerate(values.shape) if length > 1]
    return np.concatenate([values.take([0, -1], axis).ravel() for axis in axes])
