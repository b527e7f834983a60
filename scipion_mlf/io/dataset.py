"""Loading of a table's images as a `ParticleDataset`: grids, validation and independent subsets."""

from __future__ import annotations

import hashlib
import logging
import zlib
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from ..algorithms.backend.executor import Executor
from ..algorithms.backend.kernels import Array
from ..algorithms.data.common_grid import ImageGrid, ResamplingReader, choose_common_grid
from ..algorithms.data.duplicates import find_duplicate_pairs
from ..algorithms.data.particles import ParticleSource
from ..algorithms.data.partition import CV_FOLD_COUNT, assign_cv_folds, get_half_sets, merge_groups
from ..algorithms.data.power_spectrum import compute_deviations, detect_passbands, normalize_images
from ..algorithms.imaging.aberrations import CorrectingReader
from ..algorithms.imaging.ctf import Ctf
from ..algorithms.imaging.noise_model import NoiseModel
from ..algorithms.imaging.point_groups import get_symmetry_operators
from ..errors import InputError
from ..options import ImageOptions, SubtomogramOptions
from .filaments import TUBE_LABEL, read_filament_indices, read_filaments
from .image_paths import FileResolver
from .labels import PICK_COORDINATES, VISIBLE_TILTS
from .optics import read_odd_aberrations
from .particles import ParticleTable
from .relion_subtomograms import is_weighted_by_ctf, open_weighted_volumes
from .run_identity import compute_file_digest
from .stacks import MAX_BOX_SIZE, ImageStacks
from .wedges import read_transfer

log = logging.getLogger(__name__)

_COORDINATE_LABELS = (
    PICK_COORDINATES,
    tuple(f"rlnCenteredCoordinate{axis}Angst" for axis in "XYZ"),
)
# Standard deviations within 2 ** ±this keep every sum of a run inside the range of float32.
_MAX_INTENSITY_EXPONENT = 13


@dataclass(frozen=True)
class LoadedInput:
    """A table with its validated and normalised images."""

    table: ParticleTable  # with the half sets that `particles` uses, if the input has any
    particles: ParticleSource
    total_power: NoiseModel
    table_digest: str  # of the table's file and each image's relative standard deviation
    content_digest: str  # of the pixels, and of the metadata that other files may supply
    intensity_exponent: int  # the images were multiplied by 2 ** -this
    volume_origin: Array  # (3,) in Å: the first voxel of the first file, if it is a volume


def open_images(
    table: ParticleTable, stacks: ImageStacks, grid: ImageGrid | None = None
) -> ParticleSource:
    """Return the table's images on one grid, without reading them. CTFs and folds are not set.

    The `grid` is `choose_common_grid` of the rows' own grids unless it is given.
    """
    columns = table.columns
    box_sizes = stacks.box_sizes
    is_matching = columns.parse_numbers("rlnImageSize", 0) == box_sizes
    if "rlnImageSize" in columns and not is_matching.all():
        file = stacks.files[stacks.file_indices[is_matching.argmin()]]
        expected = f"the size of the images, which is {file.shape[2]} in {file.path}"
        columns.validate_column("rlnImageSize", is_matching, expected)
    table.fill_pixel_sizes(stacks)
    pixel_sizes = table.get_pixel_sizes()
    _, first_indices, grid_indices = np.unique(
        box_sizes + 1j * pixel_sizes, return_index=True, return_inverse=True
    )
    grids = [ImageGrid(int(box_sizes[index]), float(pixel_sizes[index])) for index in first_indices]
    if len(set(box_sizes)) > 1 and len(set(pixel_sizes)) == 1 and "rlnImageSize" not in columns:
        raise InputError(
            f"{table.path}: its images are {box_sizes.min()} to {box_sizes.max()} pixels wide, and "
            "it does not specify whether their pixel sizes differ; give each set an optics group"
        )
    common_grid = choose_common_grid([grids[grid_indices[0]], *grids])
    if common_grid.box_size > MAX_BOX_SIZE:
        raise InputError(
            f"{table.path}: its pixel sizes range from {pixel_sizes.min():g} to "
            f"{pixel_sizes.max():g} Å, which needs a box of {common_grid.box_size}; correct them"
        )
    if grid is None or grid.matches_grid(common_grid):
        grid = common_grid
    elif grid.box_size_angstrom > common_grid.box_size_angstrom + grid.pixel_size:
        raise InputError(
            f"{table.path}: its images are {common_grid.box_size} pixels of "
            f"{common_grid.pixel_size:g} Å; extract them in a box of at least "
            f"{grid.box_size_angstrom:g} Å"
        )
    is_resampled = np.array([not stored.matches_grid(grid) for stored in grids])
    if is_resampled.any():
        log.info(
            f"{is_resampled[grid_indices].sum()} images are resampled to {grid.box_size} pixels "
            f"of {grid.pixel_size:g} Å."
        )
    # Resampling changes the noise spectrum, so each stored grid needs optics groups of its own.
    optics_keys = table.optics_group_indices * (len(grids) + 1) + (
        (grid_indices + 1) * is_resampled[grid_indices]
    )
    return ParticleSource(
        box_size=grid.box_size,
        pixel_size=grid.pixel_size,
        read_raw_images=ResamplingReader(
            stacks.read_images, grids, grid_indices, grid, stacks.dimensions
        ),
        ctf=Ctf.create_identity(len(table)),
        optics_group=np.unique(optics_keys, return_inverse=True)[1],
        micrograph_index=table.read_micrograph_indices(stacks),
        cv_fold_index=np.zeros(len(table), int),
        origins=table.read_origins(grid.pixel_size),
        normalization_factor=np.ones(len(table), np.float32),
        dimensions=stacks.dimensions,
    )


def load_dataset(
    table: ParticleTable, options: ImageOptions, executor: Executor, grid: ImageGrid | None = None
) -> LoadedInput:
    """Validate every image, normalise the intensities and assign the cross-validation folds."""
    columns = table.columns
    has_tilt_stacks = VISIBLE_TILTS in columns
    if has_tilt_stacks and not options.requires_volumes:
        raise InputError(f"{table.path}: lists 2D tilt stacks; use classify-subtomograms")
    stacks = ImageStacks(columns, options.accepts_volumes, has_tilt_stacks)
    if options.requires_volumes and stacks.dimensions != 3:
        raise InputError(f"{table.path}: its first row names an image; give cubic volumes")
    file_dimensions = 2 if has_tilt_stacks else stacks.dimensions
    columns.validate_column(
        "rlnImageDimensionality",
        columns.parse_numbers("rlnImageDimensionality", file_dimensions) == file_dimensions,
        f"{file_dimensions}, as the files are; classify-subtomograms takes volumes",
    )
    table.has_corrected_images = stacks.dimensions == 2
    particles = open_images(table, stacks, grid)
    if options.requires_volumes:
        particles = replace(particles, origins=table.read_origins(particles.pixel_size, 3))
    elif stacks.dimensions == 2 and not options.ignore_ctf:
        particles = replace(particles, ctf=table.read_ctf())
    if isinstance(options, SubtomogramOptions) and is_weighted_by_ctf(columns):
        if options.ignore_ctf:
            raise InputError(f"{table.path}: its particles need their CTFs; omit --ignore-ctf")
        particles = open_weighted_volumes(columns, stacks, particles, options.tomograms)
    if options.has_filaments():
        particles = replace(
            particles, filaments=read_filaments(columns, particles.micrograph_index)
        )

    deviations, checksums = _measure_images(table, particles, executor)
    with np.errstate(over="ignore"):
        relative_gains = (np.median(deviations) / deviations).astype(np.float32).astype("<f2")
    particles, exponent = _normalize_intensities(particles, deviations)
    if table.has_corrected_images:
        particles = _correct_images(table, particles, options.ignore_ctf)
    if isinstance(options, SubtomogramOptions) and not is_weighted_by_ctf(columns):
        particles = replace(particles, ctf=read_transfer(columns, options, particles))
    total_power = NoiseModel(np.ones((1, 1)), np.zeros((1, 1)))
    if particles.dimensions == 2 or options.requires_volumes:
        particles, total_power = detect_passbands(particles)
        particles = normalize_images(particles, total_power, executor)

    # A 32-bit checksum alone would collide in a large set.
    units = find_independent_units(table, stacks, particles, [deviations + 1j * checksums])
    input_half_sets = table.read_half_sets()
    folds = executor.broadcast_from_root(
        assign_cv_folds(units, input_half_sets, np.random.default_rng(options.seed))
    )
    half_sets = get_half_sets(folds)
    if input_half_sets is not None and (moved_count := np.sum(half_sets != input_half_sets)):
        log.info(f"{moved_count} particles were moved to the half set of correlated picks.")
        table = table.with_half_sets(half_sets)
    copy_count = len(get_symmetry_operators(options.get_expansion_symmetry()))
    return LoadedInput(
        table,
        replace(particles, cv_fold_index=folds),
        total_power,
        compute_file_digest(table.path, relative_gains.repeat(copy_count).tobytes()),
        _compute_content_digest(table, checksums),
        exponent,
        np.array(stacks.files[0].origin) * (stacks.dimensions == 3),
    )


def find_independent_units(
    table: ParticleTable,
    stacks: ImageStacks,
    particles: ParticleSource,
    copy_labels: Sequence[Array] = (),
) -> Array:
    """Return labels (N,) that are equal for particles that share noise.

    Those are copies of an image (also by `copy_labels`), images derived from one original,
    overlapping picks, and segments of one filament. A unit must lie in one half set and one fold.
    """
    columns = table.columns
    labelings = [stacks.image_ids, *copy_labels]
    if "rlnImageOriginalName" in columns:
        originals = np.unique(columns.get_strings("rlnImageOriginalName"), return_inverse=True)[1]
        # Merged sets may repeat a name, and then only the micrograph distinguishes the images.
        labelings.append(originals + 1j * particles.micrograph_index)
    pairs = np.empty((0, 2), int)
    filament_indices = None
    if TUBE_LABEL in columns:
        filament_indices = read_filament_indices(columns, particles.micrograph_index)
    elif particles.filaments:
        filament_indices = particles.micrograph_index
    if filament_indices is not None and filament_indices.max() + 1 >= CV_FOLD_COUNT:
        labelings.insert(0, filament_indices)
    elif filament_indices is not None and particles.filaments:
        raise InputError(
            f"{table.path}: contains segments of {filament_indices.max() + 1} filaments, too few "
            f"for cross-validation; give at least {CV_FOLD_COUNT}, with their {TUBE_LABEL}"
        )
    else:
        # Rows that repeat an image would be each other's nearest neighbours.
        distinct_indices = np.unique(stacks.image_ids, return_index=True)[1]
        if (positions := _read_positions(table)) is not None:
            pairs = find_duplicate_pairs(particles, distinct_indices, positions[distinct_indices])
    return merge_groups(labelings[0], labelings[1:], pairs)


def _correct_images(
    table: ParticleTable, particles: ParticleSource, ignores_ctf: bool
) -> ParticleSource:
    """Return `particles`, read without the table's magnification errors and odd aberrations."""
    magnification = table.read_magnification()
    coefficients = None if ignores_ctf else read_odd_aberrations(table.columns)
    corrections = {
        "anisotropic magnification": magnification,
        "beam tilt and odd aberrations": coefficients,
    }
    if not (names := [name for name, values in corrections.items() if values is not None]):
        return particles
    log.info(f"The images are corrected for {', '.join(names)}.")
    reader = CorrectingReader(
        particles.read_raw_images, particles.pixel_size, magnification, coefficients
    )
    return replace(particles, read_raw_images=reader)


def _read_positions(table: ParticleTable) -> Array | None:
    """Return vectors (N, d) that are close for two picks of one particle, if the table has any."""
    for labels in _COORDINATE_LABELS:
        if labels[0] in table.columns:
            coordinates = table.columns.parse_columns(labels, 0)
            if np.ptp(coordinates, axis=0).any():
                return coordinates
    return table.read_poses(1).rotations.reshape(-1, 9) if table.has_poses else None


def _measure_images(
    table: ParticleTable, particles: ParticleSource, executor: Executor
) -> tuple[Array, Array]:
    """Return each image's standard deviation and CRC-32. Reject blank and non-finite images."""

    def measure_batch(indices: Array) -> Array:
        with np.errstate(all="ignore"):
            images = np.ascontiguousarray(particles.read_raw_images(indices)).reshape(
                len(indices), -1
            )
            return np.array([compute_deviations(images), list(map(zlib.crc32, images))])

    deviations, checksums = np.hstack(
        executor.map_distributed(measure_batch, particles.split_batches())
    )
    for is_invalid, cause in (
        (~np.isfinite(deviations), "contains NaN or infinite values"),
        (deviations == 0, "is blank"),
    ):
        if is_invalid.any():
            row_index = int(is_invalid.argmax())
            name = table.columns.get_strings("rlnImageName")[row_index]
            other_count = int(is_invalid.sum()) - 1
            suffix = (
                f", like {other_count} more; remove those rows"
                if other_count
                else "; remove that row"
            )
            raise InputError(f"{table.path}: image {name} (row {row_index + 1}) {cause}{suffix}")
    return deviations, checksums


def _normalize_intensities(
    particles: ParticleSource, deviations: Array
) -> tuple[ParticleSource, int]:
    """Give all images the median of `deviations`, or a value near 1 if that is extreme.

    Also returns the base-2 exponent by which the median was reduced.
    """
    median = np.median(deviations)
    exponents, common_exponent = (
        (np.frexp(values)[1] * (np.abs(np.log2(values)) > _MAX_INTENSITY_EXPONENT))
        for values in (deviations, median)
    )
    gains = np.ldexp(median, -common_exponent) / np.ldexp(deviations, -exponents)
    read_stored = particles.read_raw_images

    def read_rescaled(indices: Array) -> Array:
        return np.ldexp(read_stored(indices).T, -exponents[indices]).T

    read = read_rescaled if exponents.any() else read_stored
    scaled = replace(particles, read_raw_images=read, normalization_factor=gains.astype(np.float32))
    return scaled, int(common_exponent)


def _compute_content_digest(table: ParticleTable, checksums: Array) -> str:
    """Hash the data outside the table's own file: pixels, passthrough fields and CTF files."""
    columns = table.columns
    sha256 = hashlib.sha256(checksums.astype("<u4").tobytes())
    for label in ("rlnDefocusU", "rlnAngleRot", "rlnAnglePsi"):
        sha256.update(np.rint(columns.parse_numbers(label, 0)).astype("<i4").tobytes())
    resolver = FileResolver(table.path)
    for name in dict.fromkeys(columns.columns.get("rlnCtfImage", ())):
        if path := resolver.find_optional(name):
            sha256.update(compute_file_digest(path).encode())
    return sha256.hexdigest()[:16]
