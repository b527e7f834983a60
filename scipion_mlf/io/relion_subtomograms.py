"""The pseudo-subtomograms and the 2D tilt stacks of RELION 4 and 5, and of Warp."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.data.particles import ParticleSource
from ..algorithms.data.premultiplied_volumes import PremultipliedVolumes
from ..algorithms.data.tilt_images import TiltImages
from ..algorithms.imaging.ctf import Ctf
from ..algorithms.imaging.fourier import FourierSampling, VolumeGrid, center_origin
from ..algorithms.imaging.poses import convert_eulers_to_rotations
from ..errors import InputError
from .alignments import read_origins
from .labels import PREMULTIPLIED, VISIBLE_TILTS
from .optics import read_microscope_parameters, read_pixel_sizes
from .stacks import ImageStacks
from .table import Table
from .tilt_series import (
    TOMOGRAM_LABEL,
    TiltSeries,
    find_tomograms_file,
    parse_vectors,
    read_tilt_series,
)
from .wedges import open_ctf_volumes

_FRAME_LABELS = tuple(f"rlnTomoSubtomogram{angle}" for angle in ("Rot", "Tilt", "Psi"))


def is_weighted_by_ctf(table: Table) -> bool:
    """Return whether the subtomograms of `table` need `open_weighted_volumes`."""
    return VISIBLE_TILTS in table or bool(table.read_flags(PREMULTIPLIED).any())


def open_weighted_volumes(
    table: Table, stacks: ImageStacks, particles: ParticleSource, tomograms: Path | None
) -> ParticleSource:
    """Return `particles` with the images and transfer function of `PremultipliedVolumes`."""
    is_resampled = (stacks.box_sizes != particles.box_size) | ~np.isclose(
        read_pixel_sizes(table), particles.pixel_size, 1e-3
    )
    expected = "particles of one box and pixel size, extracted together"
    table.validate_column("rlnImageName", ~is_resampled, expected)
    if VISIBLE_TILTS in table:
        volumes = _open_tilt_stacks(table, stacks, particles, tomograms)
    else:
        volumes = _open_pseudo_subtomograms(table, stacks, particles)
    return replace(particles, read_raw_images=volumes.read_volumes, ctf=volumes)


def _open_pseudo_subtomograms(
    table: Table, stacks: ImageStacks, particles: ParticleSource
) -> PremultipliedVolumes:
    expected = "either premultiplied volumes alone or none"
    table.validate_column(PREMULTIPLIED, table.read_flags(PREMULTIPLIED), expected)
    read_stored_weights = open_ctf_volumes(table, particles.box_size).read_ctf
    # RELION inserts the tilts by linear interpolation. That attenuates the edge of the box, so the
    # noise at its centre would be over twice what the likelihood assumes.
    grid = VolumeGrid(particles.box_size, 3)
    envelope = grid.compute_interpolation_envelope(1)
    centered_envelope = center_origin(envelope)

    def read_sums(index: int, sampling: FourierSampling) -> Array:
        return sampling.compute_fft(stacks.read_images(np.array([index])) / centered_envelope)[0]

    def read_weights(index: int, sampling: FourierSampling) -> Array:
        weights = grid.compute_fft(grid.compute_inverse_fft(read_stored_weights(index)) / envelope)
        return weights.take(sampling.flat_indices).real

    return PremultipliedVolumes(
        read_sums,
        read_weights,
        particles.get_sampling(),
        np.zeros(len(table)),
    )


def _open_tilt_stacks(
    table: Table, stacks: ImageStacks, particles: ParticleSource, tomograms: Path | None
) -> PremultipliedVolumes:
    names, series_indices = np.unique(table.get_strings(TOMOGRAM_LABEL), return_inverse=True)
    all_series = read_tilt_series(find_tomograms_file(table.path, tomograms), names.tolist())
    row_series = [all_series[index] for index in series_indices]
    visibility = [vector > 0 for vector in parse_vectors(table, VISIBLE_TILTS)]
    is_complete = [len(flags) == len(series.doses) for flags, series in zip(visibility, row_series)]
    table.validate_column(VISIBLE_TILTS, np.array(is_complete), "a 0 or 1 for each of its tilts")
    files = [stacks.files[index] for index in stacks.file_indices]
    is_matching = [flags.sum() == file.shape[0] for flags, file in zip(visibility, files)]
    table.validate_column(VISIBLE_TILTS, np.array(is_matching), "a 1 for each image of its stack")
    # RELION's matrix, from the subtomogram's frame to the tomogram's, is the transpose of ours.
    frames = convert_eulers_to_rotations(table.parse_columns(_FRAME_LABELS, 0)).swapaxes(1, 2)
    offsets = (frames @ read_origins(table, 1, 3)[..., None])[..., 0]
    positions = _read_positions(table, all_series, series_indices) - offsets
    microscopes = np.column_stack(read_microscope_parameters(table))
    is_premultiplied = table.read_flags(PREMULTIPLIED)

    def describe_tilts(index: int) -> TiltImages:
        series, is_visible = row_series[index], visibility[index]
        projections, doses = series.projections[is_visible], series.doses[is_visible]
        u, v, angle = series.defoci[is_visible].T
        change = series.defocus_slope * (projections[:, 2] @ positions[index])
        b_factors = max(series.b_factor_per_dose, 0) * doses
        shifts, amplitudes = series.phase_shifts[is_visible], series.amplitudes[is_visible]
        kilovolts, cs_mm, contrast = microscopes[index]
        ctf = Ctf.from_optics(
            u + change, v + change, angle, kilovolts, cs_mm, contrast, shifts, b_factors, amplitudes
        )
        doses = doses * (series.b_factor_per_dose <= 0)
        projections = projections @ frames[index]
        return TiltImages(projections, ctf, doses, particles.pixel_size, is_premultiplied[index])

    def read_sums(index: int, sampling: FourierSampling) -> Array:
        images = files[index].read_sections(np.arange(files[index].shape[0]))
        return describe_tilts(index).sum_images(images, sampling)

    return PremultipliedVolumes(
        read_sums,
        lambda index, sampling: describe_tilts(index).sum_weights(sampling),
        particles.get_sampling(),
        np.array([series.defoci[:, :2].mean() for series in all_series])[series_indices],
    )


def _read_positions(table: Table, all_series: list[TiltSeries], series_indices: Array) -> Array:
    """Return (N, 3): each particle's position in Å from the centre of its tomogram."""
    centered_labels = [f"rlnCenteredCoordinate{axis}Angst" for axis in "XYZ"]
    if table.has_any(centered_labels):
        return table.parse_columns(centered_labels)
    if "rlnCoordinateZ" not in table:
        raise InputError(f"{table.path}: the column {centered_labels[0]} is missing; add it")
    size_labels = [f"rlnTomoSize{axis}" for axis in "XYZ"]
    sizes = np.vstack([series.parameters.parse_columns(size_labels) for series in all_series])
    pixels = table.parse_columns([f"rlnCoordinate{axis}" for axis in "XYZ"])
    pixel_sizes = table.parse_numbers("rlnTomoTiltSeriesPixelSize")[:, None]
    return (pixels - sizes[series_indices] / 2) * pixel_sizes
