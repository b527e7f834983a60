"""A grid search of twist and rise on layer lines, which needs no azimuths of the segments.

A map with a wrong twist loses the layer lines that could correct it. But each image's power
spectrum shows their heights at any azimuth, and the parity of their Bessel orders.
"""

from __future__ import annotations

import numpy as np
from scipy import ndimage
from scipy.special import jv

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.filaments import project_helical_axes, rotate_coefficients
from ...data.particles import ParticleSource
from ...em.config import EMConfig
from ...imaging.fourier import VolumeGrid, compute_power
from ...imaging.helix import compute_layer_line_frequencies, list_layer_lines
from ...imaging.poses import Poses, create_in_plane_rotations

_RESOLUTION_FACTOR = 1.4  # relative to the resolution of the global pose search
_AXIAL_OVERSAMPLING = 3  # samples per shell
_LINE_SIGMA = 0.6  # shells
_LINE_SNR = 60  # of a layer line, per unit of its squared Bessel function
_MAX_GRID_STEPS = (50, 8)  # of twist and rise, in each direction
_MIN_CANDIDATE_Z = 4  # standard errors above the median score
_MIN_RELATIVE_SCORE = 0.6  # of the best score, for another peak to be a candidate
_MIN_SECOND_SYMMETRY_Z = 10  # standard errors, for power outside the class's own layer lines


class HelicalSymmetrySearch:
    """Matched filters for a grid of (twist, rise) within the relative `search_range` of `center`.

    The filters act on C cells: parity × radial frequency × axial frequency. The filament's `width`
    and the rise are fractions of the box edge, and scores are in standard errors.
    """

    def __init__(self, width: float, search_range: float, center: Array, config: EMConfig) -> None:
        pose_space = config.pose_space
        max_shell = int(
            _RESOLUTION_FACTOR * pose_space.search_cycles / config.mask.diameter_box_fraction
        )
        self._max_shell = max_shell = min(max_shell, config.max_allowed_shell)
        self._total_power = config.total_power
        self._width = width
        self._bessel_order_count = int(np.pi * width * max_shell)
        self._radial = np.arange(0.5, max_shell * width) / width
        self._axial = np.arange(_AXIAL_OVERSAMPLING, _AXIAL_OVERSAMPLING * max_shell)
        self._axial = self._axial / _AXIAL_OVERSAMPLING
        self._shells = np.rint(np.hypot(self._radial[:, None], self._axial)).astype(int)
        self._grid = self._create_grid(center, search_range)
        self._filters = self._create_filters(int(np.sum(pose_space.symmetry[:, 2, 2] > 0)))

    def measure_excess_power(
        self, particles: ParticleSource, executor: Executor, poses: Poses, particle_indices: Array
    ) -> Array:
        """Return (len(particle_indices), C): each segment's power over the noise's, less 1."""
        batches = executor.map_distributed(
            lambda indices: self._measure_batch(particles, poses[indices], indices),
            particles.split_batches(particle_indices),
        )
        powers = np.concatenate(batches)
        # Most cells of a shell lie on no layer line, so their median estimates the noise.
        shells = np.broadcast_to(self._shells, powers.shape[1:])
        noise = ndimage.median(powers.mean(axis=0), shells, np.arange(shells.max() + 1))
        excess = (powers / (np.array(noise)[shells] + 1e-30) - 1) * (shells < self._max_shell)
        return excess.reshape(len(particle_indices), -1)

    def find_candidates(self, excess_power: Array, max_count: int) -> list[Array]:
        """Return the best-scoring (twist, rise) pairs, or none if no layer line is significant."""
        norm = np.sqrt(np.sum(self._filters**2) / len(self._filters))
        scores = _compute_scores(self._filters, norm, excess_power)
        peaks = self._find_peaks(scores - np.median(scores), _MIN_CANDIDATE_Z)
        return list(self._grid.reshape(-1, 2)[peaks[:max_count]])

    def find_second_symmetry(
        self, excess_power: Array, filament_numbers: Array
    ) -> tuple[Array, Array] | None:
        """Find layer lines that the grid's centre lacks, and that only some filaments have.

        Returns their (twist, rise), and the rows of `excess_power` that belong to those filaments.
        """
        filters = self._filters
        central = filters[len(filters) // 2].reshape(2, -1, len(self._axial)).max(axis=0)
        widened = ndimage.maximum_filter1d(central, 2 * _AXIAL_OVERSAMPLING + 1)
        is_new = filters > 3 * np.tile(widened.ravel(), 2)
        # Few layer lines of a helix are strong, so the cells are weighted by their observed power.
        observed = np.clip(excess_power.mean(axis=0) - 3 / np.sqrt(len(excess_power)), 0, 1)
        new_filters = filters * (observed * is_new)
        norm = np.linalg.norm(new_filters, axis=1).max()
        scores = _compute_scores(new_filters, norm, excess_power)
        peaks = self._find_peaks(scores, _MIN_SECOND_SYMMETRY_Z)
        if not len(peaks):
            return None
        twists = self._grid[..., 0].ravel()
        peak = peaks[np.abs(twists[peaks] - twists.mean()).argmin()]  # the others are its aliases
        filament_indices = np.unique(filament_numbers, return_inverse=True)[1]
        score_sums = np.bincount(filament_indices, excess_power @ new_filters[peak])
        filament_scores = score_sums / np.bincount(filament_indices)
        is_selected = filament_scores > np.quantile(filament_scores, 0.9) / 3
        if is_selected.all():
            return None
        # The new lines hardly constrain the rise, so it is fitted with the shared lines included.
        positions = np.flatnonzero(is_selected[filament_indices])
        twist_index = peak // self._grid.shape[1]
        scores = (filters @ excess_power[positions].sum(axis=0)).reshape(self._grid.shape[:2])
        return self._grid[twist_index, scores[twist_index].argmax()], positions

    def _find_peaks(self, scores: Array, min_score: float) -> Array:
        """Return flat grid indices of the local maxima in twist, best first."""
        scores = scores.reshape(self._grid.shape[:2])
        profile = scores.max(axis=1)
        is_peak = profile == ndimage.maximum_filter1d(profile, 7)
        is_peak &= profile > max(min_score, _MIN_RELATIVE_SCORE * profile.max())
        twist_indices = np.flatnonzero(is_peak)[np.argsort(-profile[is_peak])]
        return twist_indices * scores.shape[1] + scores.argmax(axis=1)[twist_indices]

    def _measure_batch(
        self, particles: ParticleSource, poses: Poses, particle_indices: Array
    ) -> Array:
        """Return (B, 2, radial, axial): the power of the even and odd parts about the axis."""
        sampling = particles.get_sampling(self._max_shell)
        spectra, ctf, variance = particles.load_spectra_and_variance(
            particle_indices, sampling, self._total_power
        )
        whitened = spectra * np.sign(ctf) / np.sqrt(variance)
        centered = whitened * sampling.compute_shift_phases(-poses.origins)
        x, y = project_helical_axes(poses.rotations, 3).T
        horizontal = rotate_coefficients(
            centered, sampling, create_in_plane_rotations(np.degrees(np.arctan2(y, -x)))
        )
        size = VolumeGrid.from_max_shell(self._max_shell, 2).size
        images = sampling.with_size(size, self._max_shell).compute_inverse_fft(horizontal)
        axis = np.arange(size) / size - 0.5
        window = np.clip(5 * (0.45 - np.abs(axis)), 0, 1)
        # The equator is removed, because it would leak into the neighbouring layer lines.
        images -= np.average(images, 2, window)[..., None]
        lines = images @ (window[:, None] * np.exp(2j * np.pi * np.outer(axis, self._axial)))
        basis = np.exp(2j * np.pi * np.outer(self._radial, axis)) * (np.abs(axis) < self._width / 2)
        powers = [compute_power(part @ lines) for part in (basis.real, basis.imag)]
        return np.stack(powers, 1).astype("f4")

    def _create_grid(self, center: Array, search_range: float) -> Array:
        """Return (twists, rises, 2), in steps that move the lines by about a third of a shell."""
        steps = 360 * center[1] / self._bessel_order_count / 2, center[1] / self._max_shell / 3
        counts = np.ceil(search_range * np.abs(center) / steps).astype(int)
        axes = (
            value * (1 + search_range * np.arange(-count, count + 1) / max(count, 1))
            for value, count in zip(center, np.minimum(counts, _MAX_GRID_STEPS))
        )
        return np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)

    def _create_filters(self, cyclic_order: int) -> Array:
        """Return (twists · rises, C) Wiener-like filters, which saturate where lines overlap."""
        radii = np.linspace(0.2, 0.45, 12) * self._width
        arguments = 2 * np.pi * self._radial[:, None] * radii
        orders = np.arange(self._bessel_order_count)[:, None, None]
        bessel_power = np.mean(jv(orders, arguments) ** 2, axis=2)
        filters = []
        for parameters in self._grid.reshape(-1, 2):
            n, m = list_layer_lines(parameters, self._bessel_order_count, self._max_shell)
            is_allowed = (n % cyclic_order == 0) & ((n > 0) | (m > 0))
            line_heights = np.abs(compute_layer_line_frequencies(parameters, n, m))[is_allowed]
            n = n[is_allowed]
            lines = np.exp(-0.5 * ((self._axial - line_heights[:, None]) / _LINE_SIGMA) ** 2)
            by_parity = [bessel_power[n].T * (n % 2 == parity) @ lines for parity in (0, 1)]
            snr = _LINE_SNR * np.array(by_parity)
            filters.append(np.ravel(snr / (1 + snr) * (self._shells < self._max_shell)))
        return np.array(filters, np.float32)


def _compute_scores(filters: Array, norm: float, excess_power: Array) -> Array:
    """Score each filter with one `norm`. Separate norms would favour a helix with few lines."""
    standard_error = norm * np.sqrt(_AXIAL_OVERSAMPLING * len(excess_power)) + 1e-20
    return filters @ excess_power.sum(axis=0) / standard_error
