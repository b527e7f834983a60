"""In-memory inputs of the jobs, and the types that the jobs' arguments accept."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping, NamedTuple, Protocol, Sequence, Union

from ..options.declaration import Content

if TYPE_CHECKING:
    from .validation import Array, ArrayLike


class SupportsArray(Protocol):
    """A NumPy array, or any object that `numpy.asarray` converts through `__array__`."""

    def __array__(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class VoxelMap:
    """A map, a mask or a stack of 2D averages, with its own voxel size and origin.

    A job resamples it to the particles' grid, as it does an MRC file with the same header.

    Attributes
    ----------
    values
        (z, y, x) for a map, (K, y, x) for 2D averages, or (y, x) for one image.
    voxel_size
        In Å.
    origin
        The (x, y, z) position of the first voxel, in Å. A cube whose origin is zero is centred
        on the particles' box.
    """

    values: SupportsArray
    voxel_size: float
    origin: Sequence[float] = (0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False, repr=False)
class ParticleDataset:
    """Particle images or subtomograms in memory, with their metadata. Use `from_arrays`.

    Attributes
    ----------
    images
        (N, n, n) or (N, n, n, n).
    pixel_size
        In Å.
    optics_columns, particle_columns
        The columns of the STAR file's two tables, keyed by RELION label.
    """

    images: Array
    pixel_size: float
    optics_columns: Mapping[str, Array]
    particle_columns: Mapping[str, Array]

    @classmethod
    def from_arrays(
        cls,
        images: ArrayLike,
        pixel_size: float,
        *,
        defocus: ArrayLike | None = None,
        defocus_angle: ArrayLike | None = None,
        phase_shift: ArrayLike | None = None,
        voltage: ArrayLike | None = None,
        spherical_aberration: ArrayLike | None = None,
        amplitude_contrast: ArrayLike | None = None,
        phase_flipped: bool = False,
        optics_groups: ArrayLike | None = None,
        euler_angles: ArrayLike | None = None,
        shifts: ArrayLike | None = None,
        micrograph_names: ArrayLike | None = None,
        half_sets: ArrayLike | None = None,
        labels: ArrayLike | None = None,
        columns: Mapping[str, ArrayLike] | None = None,
    ) -> ParticleDataset:
        """Validate N images and their metadata. All conventions are RELION's.

        A scalar may be passed for any argument of shape (N,), and applies to every particle.

        Parameters
        ----------
        images
            (N, n, n) images or (N, n, n, n) subtomograms, of any real dtype. The array is not
            copied, so a memory map may be larger than the memory.
        pixel_size
            In Å.
        defocus
            (N,), or (N, 2) for U and V, in Å with underfocus positive. Without it, the images
            have no CTF.
        defocus_angle, phase_shift
            (N,) in degrees, by default 0.
        voltage, spherical_aberration, amplitude_contrast
            (N,) in kV, in mm and as a fraction. They are required with `defocus`.
        phase_flipped
            Whether the images are phase-flipped.
        optics_groups
            (N,) names or numbers. Each group has its own noise spectrum. Particles that differ in
            `voltage`, `spherical_aberration` or `amplitude_contrast` never share a group.
        euler_angles
            (N, 3): rot, tilt and psi in degrees.
        shifts
            (N, 2), or (N, 3) for subtomograms: the x, y and z offsets that centre each particle,
            in Å.
        micrograph_names
            (N,) names or numbers. By default, all images are from one micrograph.
        half_sets
            (N,), each 0 or 1. By default, the job assigns them.
        labels
            (N,) class indices from 0. Label k is class number k + 1.
        columns
            Further STAR columns, such as ``{"rlnHelicalTubeID": tube_ids}``, each (N,).

        Raises
        ------
        InputError
            If an argument has an invalid shape, dtype or value.
        """
        from . import validation

        images = validation.validate_images(images, "images")
        pixel_size = validation.validate_pixel_size(pixel_size, "pixel_size")
        tables = validation.TableBuilder(images)
        tables.add_ctf(defocus, defocus_angle, phase_shift)
        tables.add_optics(
            pixel_size,
            phase_flipped,
            optics_groups,
            voltage=voltage,
            spherical_aberration=spherical_aberration,
            amplitude_contrast=amplitude_contrast,
        )
        tables.add_poses(euler_angles, shifts)
        tables.add_groupings(micrograph_names, half_sets, labels)
        tables.add_extra_columns(columns or {})
        return cls(images, pixel_size, tables.optics_columns, tables.particle_columns)

    def __len__(self) -> int:
        return len(self.images)

    def __repr__(self) -> str:
        return f"<ParticleDataset of shape {self.images.shape}, {self.pixel_size:g} Å per pixel>"

    def write(self, directory: PathLike) -> Path:
        """Write the images and particles.star to a new or empty `directory`.

        A job writes its own copy of an in-memory data set. Several runs share one copy if they
        are passed the path that this method returns.

        Returns
        -------
        Path
            The STAR file.
        """
        from .staging import write_dataset

        return write_dataset(self, Path(directory))


class InputValue(NamedTuple):
    """A path or an in-memory object that was passed for the argument `name`."""

    name: str
    content: Content
    value: Any

    @property
    def is_path(self) -> bool:
        return isinstance(self.value, (str, os.PathLike))


PathLike = Union[str, os.PathLike]  # a job's result is a path too
ParticlesLike = Union[PathLike, ParticleDataset, SupportsArray]
MapLike = Union[PathLike, VoxelMap, SupportsArray]
