"""Writing of simulated particles as a stack and its STAR file."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.poses import Poses
from ..algorithms.imaging.simulation import GaussianPhantom, simulate_images
from .image_paths import format_image_names
from .mrc import write_mrc
from .particles import ParticleTable
from .star import write_star
from .table import Table, format_column

_PARTICLES_PER_MICROGRAPH = 50


def write_simulated_particles(
    path: Path,
    rng: np.random.Generator,
    states: Sequence[GaussianPhantom],
    labels: Array,
    poses: Poses,
    box_size: int,
    pixel_size: float,
    snr: float,
    **extra_columns: Sequence[str],
) -> None:
    """Write the STAR file `path`, without the true labels and poses, and a stack beside it.

    Each micrograph has a random astigmatic CTF.

    Parameters
    ----------
    labels
        (N,) indices into `states`.
    pixel_size
        In Å.
    **extra_columns
        Added to the table. Those that are CTF parameters are also applied to the images.
    """
    stack_path = path.with_suffix(".mrcs")
    particle_count = len(labels)
    micrograph_indices = np.arange(particle_count) // _PARTICLES_PER_MICROGRAPH
    ctf_parameters = rng.uniform([8e3, 0, 0], [25e3, 1e3, 180], (particle_count, 3))
    defocus, half_astigmatism, defocus_angle = ctf_parameters[micrograph_indices].T
    optics_values = {
        "rlnOpticsGroup": 1,
        "rlnOpticsGroupName": "simulated",
        "rlnVoltage": 300,
        "rlnSphericalAberration": 2.7,
        "rlnAmplitudeContrast": 0.1,
        "rlnImagePixelSize": pixel_size,
        "rlnImageSize": box_size,
        "rlnImageDimensionality": 2,
    }
    columns = {
        "rlnImageName": format_image_names(stack_path.name, particle_count),
        "rlnMicrographName": [f"micrograph_{index:04d}.mrc" for index in micrograph_indices],
        "rlnOpticsGroup": ["1"] * particle_count,
        "rlnDefocusU": format_column(defocus + half_astigmatism),
        "rlnDefocusV": format_column(defocus - half_astigmatism),
        "rlnDefocusAngle": format_column(defocus_angle),
        **extra_columns,
    }
    optics = Table(path, {label: [str(value)] for label, value in optics_values.items()})
    write_star(path, {"optics": optics, "particles": Table(path, columns)})

    projections = [
        state.compute_projection_spectra(poses[labels == label], box_size)
        for label, state in enumerate(states)
    ]
    spectra = np.concatenate(projections)[np.argsort(np.argsort(labels, kind="stable"))]
    ctf = ParticleTable(path).read_ctf()
    write_mrc(stack_path, simulate_images(rng, spectra, ctf, box_size, pixel_size, snr), pixel_size)
