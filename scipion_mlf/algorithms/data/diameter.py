"""Estimation of the particle diameter from unaligned images."""

from __future__ import annotations

import numpy as np

from ..backend.kernels import Array
from ..imaging.fourier import get_max_shell
from ..imaging.fsc import smooth_curves
from ..imaging.masks import compute_pixel_radii
from .filaments import rotate_coefficients
from .particles import ParticleSource

_SAMPLE_SIZE = {2: 1000, 3: 100}  # particles, by dimensions
_MAX_SHELL = {2: 12, 3: 7}  # by dimensions; enough to resolve the outline
_BOX_SIZE = 48  # pixels across the low-pass filtered images
_FILAMENT_COLUMNS = np.s_[18:31]  # the central quarter of a filament that lies along x
# The body and the faint periphery end at these fractions of the peak's excess power.
_EDGE_FRACTION, _TAIL_FRACTION = 0.1, 0.02
_EDGE_FACTOR = 1.3  # The ends of an elongated particle add little to a rotational average.
_MIN_DIAMETER, _MAX_DIAMETER = 0.3, 0.9  # box units


def measure_diameter(particles: ParticleSource) -> float:
    """Return the diameter, in box units, at which the image power falls to the background's.

    For filaments it is the width. The estimate is biased upwards, because a mask that is too
    tight removes signal. Without significant central signal it is the upper limit, 0.9.
    """
    return _find_signal_diameter(particles) or _MAX_DIAMETER


def has_central_signal(particles: ParticleSource) -> bool:
    """Return whether the center of the box has significantly more power than the background."""
    return _find_signal_diameter(particles) is not None


def _find_signal_diameter(particles: ParticleSource) -> float | None:
    max_shell = min(_MAX_SHELL[particles.dimensions], get_max_shell(particles.box_size))
    indices = particles.select_sample_indices(_SAMPLE_SIZE[particles.dimensions])
    profile = _compute_power_profile(particles, indices, max_shell)
    peak = int(profile[: _BOX_SIZE // 3].argmax())
    excess = profile[peak:] / profile[peak:].min() - 1
    standard_error = 1 / np.sqrt(len(indices) * max_shell ** (particles.dimensions - 2))
    if excess[0] < 6 * standard_error:
        return None
    edge = peak + np.argmax(excess < _EDGE_FRACTION * excess[0])
    # The edge of a dense core would exclude faint peripheral domains.
    tail = peak + np.argmax(excess < max(_TAIL_FRACTION * excess[0], 4 * standard_error))
    radius = edge + 1.5 if particles.filaments else max(_EDGE_FACTOR * edge, tail + 1)
    return float(np.clip(2 * radius / _BOX_SIZE, _MIN_DIAMETER, _MAX_DIAMETER))


def _compute_power_profile(particles: ParticleSource, indices: Array, max_shell: int) -> Array:
    """Return the low-pass filtered images' power by distance from the center or filament axis."""
    dimensions = particles.dimensions
    sampling = particles.get_sampling(max_shell)
    taper = np.cos(np.pi / 2 * sampling.shell_indices / (max_shell + 1)).astype(np.float32)
    power = np.zeros([_BOX_SIZE] * dimensions)
    for batch in particles.split_batches(indices):
        spectra, ctf = particles.load_spectra(batch, sampling)
        spectra *= np.sign(ctf) * taper
        if particles.filaments:
            spectra = rotate_coefficients(
                spectra, sampling, particles.filaments.get_frame_rotations(batch)
            )
        power += np.sum(
            sampling.with_size(_BOX_SIZE, max_shell).compute_inverse_fft(spectra) ** 2, axis=0
        )
    radii = np.rint(compute_pixel_radii(_BOX_SIZE, dimensions)).astype(int)
    if particles.filaments:
        power, radii = power[:, _FILAMENT_COLUMNS].mean(axis=1), radii[:, _BOX_SIZE // 2]
    # Rotating the segments has masked their rim.
    max_radius = round(_BOX_SIZE * (0.42 if particles.filaments else 0.5))
    profile = np.bincount(radii.ravel(), power.ravel()) / np.bincount(radii.ravel())
    return smooth_curves(profile)[: max_radius + 1]
