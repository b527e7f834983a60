"""Excess variance of the residuals, by site and by covariance pattern.

Each residual is correlated with a Gaussian blob at the projection of every site. Its control is
the same residual with random phases, which has the same spectrum and CTF but no structure.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Iterator

import numpy as np
import scipy.linalg

from ...backend.executor import Executor
from ...backend.kernels import Array, kernel
from ...data.particles import ParticleSource
from ...imaging.fourier import VolumeGrid
from ..config import (
    BLOB_SIGMAS,
    MAX_COVARIANCE_MODES,
    PARTICLES_PER_MODE,
    SITE_SPACING,
    SUBSPACE_CYCLES,
    EMConfig,
)
from ..residual_analysis import WhitenedResidualBatch, map_reduce_residuals
from ..state import EMState

_SAMPLES_PER_SIGMA = {2: 3, 3: 1.3}  # in the filtered images or volumes, by dimensions
_RADIAL_BIN_COUNT = 8


@dataclass(frozen=True)
class BlobSites:
    """S Gaussian blobs that serve as matched filters. Lengths are fractions of the box edge."""

    coordinates: Array  # (S, 3): x, y, z
    sigmas: Array  # (S,), ascending

    @classmethod
    def from_config(
        cls,
        config: EMConfig,
        relative_sigmas: tuple[float, ...] = BLOB_SIGMAS,
        spacing: float = SITE_SPACING,
    ) -> BlobSites:
        """Fill the mask with one grid per sigma (in diameters), with a `spacing` in sigmas."""
        mask = config.focus_mask or config.mask
        coordinates, sigmas = [], []
        for sigma in relative_sigmas:
            max_index = int(0.5 / (spacing * sigma))
            axis = (
                np.arange(-max_index, max_index + 1) * spacing * sigma * mask.diameter_box_fraction
            )
            z_axis = axis if config.pose_space.dimensions == 3 else [0]
            points = np.stack(np.meshgrid(axis, axis, z_axis), axis=-1).reshape(-1, 3)
            coordinates.append(points[mask.contains_points(points)])
            sigmas.append(np.full(len(coordinates[-1]), sigma * mask.diameter_box_fraction))
        return cls(np.concatenate(coordinates).astype(np.float32), np.concatenate(sigmas))

    def render_blobs(self, grid: VolumeGrid) -> Array:
        """Return origin-first maps (S, z, y, x) of the blobs, each with a peak of 1."""
        offsets = (grid.coordinates[2].ravel() - self.coordinates.T[..., None]) / self.sigmas[
            :, None
        ]
        # The lower bound avoids subnormal numbers, with which arithmetic is very slow.
        x, y, z = np.exp(-np.minimum(offsets**2 / 2, 20)).astype(np.float32)
        return z[:, :, None, None] * y[:, None, :, None] * x[:, None, None]

    def compute_responses(
        self, config: EMConfig, residuals: WhitenedResidualBatch
    ) -> tuple[Array, Array]:
        """Return the responses (B, 2, S) to residuals and controls, and (B, S) to a unit blob."""
        spectra = residuals.stack_with_control(config)
        responses, sensitivities = zip(
            *(self._apply_filter(residuals, spectra, sigma) for sigma in np.unique(self.sigmas))
        )
        if len(responses) == 1:  # saves two copies
            return responses[0], sensitivities[0]
        return np.concatenate(responses, axis=2), np.hstack(sensitivities)

    def estimate_null_ratio(self, ratio: Array) -> Array:
        """Return the residual-to-control variance `ratio` (S,) expected without heterogeneity.

        Neighbouring particles raise it towards the edge, whereas a rise towards the centre is
        structural. The estimate is therefore a radial profile that never falls with the radius.
        """
        radius = np.linalg.norm(self.coordinates, axis=1)
        bins = np.ceil(_RADIAL_BIN_COUNT * radius / (radius.max() + 1e-9)).clip(2, None)
        expected = np.empty(len(ratio), np.float32)
        for sigma in np.unique(self.sigmas):
            minimum = np.inf
            for radial_bin in np.unique(bins[self.sigmas == sigma])[::-1]:
                is_in_bin = (self.sigmas == sigma) & (bins == radial_bin)
                expected[is_in_bin] = minimum = min(minimum, np.median(ratio[is_in_bin]))
        return np.maximum(expected, 1e-3)

    def _apply_filter(
        self, residuals: WhitenedResidualBatch, spectra: Array, sigma: float
    ) -> tuple[Array, Array]:
        """Filter `spectra` (B, 2, P) with one blob size, and sample them at its projected sites."""
        sampling = residuals.batch.sampling
        dimensions = sampling.dimensions
        max_shell = min(sampling.max_shell, round(0.5 / sigma))
        half_size = max(round(_SAMPLES_PER_SIGMA[dimensions] / sigma / 2), max_shell + 1)
        size = VolumeGrid.from_max_shell(half_size - 1, dimensions).size
        sampling = sampling.with_size(size, max_shell)
        squared_frequency = np.sum(sampling.frequencies**2, axis=0)
        blob = np.exp(np.float32(-2 * (np.pi * sigma) ** 2) * squared_frequency)
        template = residuals.transfer[:, : len(sampling)] * (blob * (sampling.shell_indices > 0))
        norm = np.sqrt(2 * np.sum(template**2, axis=1, keepdims=True)) + 1e-20
        pixel_count = size**dimensions
        filtered = spectra[..., : len(sampling)] * (template * (pixel_count / norm))[:, None]
        images = sampling.compute_inverse_fft(filtered.reshape(-1, len(sampling))).reshape(
            len(spectra), 2, -1
        )
        rotations = residuals.estimates.poses.rotations
        axes = np.float32(size) * rotations[:, :, :dimensions].swapaxes(1, 2)
        coordinates = np.ascontiguousarray(self.coordinates[self.sigmas == sigma].T, np.float32)
        responses = np.empty((len(spectra), 2, coordinates.shape[1]), np.float32)
        _sample_sites(images, np.ascontiguousarray(axes), coordinates, size, responses)
        return responses, np.broadcast_to(norm, responses[:, 0].shape)


@kernel
def _sample_sites(images: Array, axes: Array, sites: Array, size: int, responses: Array) -> None:
    """Set `responses` (B, 2, S) to the pixels of `images` (B, 2, flat) nearest `axes @ sites`."""
    indices = np.empty(sites.shape[1], np.uint32)
    x, y, z = sites[0], sites[1], sites[2]
    center, last = np.float32(size // 2 + 0.5), np.float32(size - 1)
    for n in range(len(images)):
        indices[:] = 0
        for axis in range(axes.shape[1]):
            a, b, c, stride = axes[n, axis, 0], axes[n, axis, 1], axes[n, axis, 2], size**axis
            for s in range(len(x)):
                position = a * x[s] + b * y[s] + c * z[s] + center
                indices[s] += np.int32(min(max(position, np.float32(0)), last)) * np.int32(stride)
        for copy in range(2):
            image, row = images[n, copy], responses[n, copy]
            for s in range(len(x)):
                row[s] = image[indices[s]]


def compute_excess_z(
    second_moment: Array, fourth_moment: Array, count: int, null_variance: Array, control_count: int
) -> Array:
    """Return the z-score of a mean square against a variance estimated from Gaussian controls."""
    sample_variance = np.maximum(fourth_moment - second_moment**2, 2 * null_variance**2) / count
    variance = sample_variance + 2 * null_variance**2 / control_count
    return (second_moment - null_variance) / np.sqrt(variance + 1e-30)


def reduce_resolution(config: EMConfig, state: EMState) -> EMState:
    """Return `state` limited to the resolution at which differences between states are sought."""
    max_cycles = SUBSPACE_CYCLES * (2 if config.focus_mask else 1)
    return state.limit_resolution(int(max_cycles / config.mask.diameter_box_fraction))


class ResidualVarianceAnalysis:
    """The blob responses of a sample of particles, from which splits are proposed."""

    def __init__(
        self,
        particles: ParticleSource,
        config: EMConfig,
        executor: Executor,
        state: EMState,
        particle_indices: Array,
    ) -> None:
        self._symmetry = config.pose_space.symmetry
        self._sites = sites = BlobSites.from_config(config)
        self._widest_sites = np.s_[np.searchsorted(sites.sigmas, sites.sigmas[-1]) :]

        def collect_responses(
            results: Iterator[tuple[Array, tuple[Array, Array]]],
        ) -> tuple[Array, Array, Array]:
            responses = np.zeros((len(particle_indices), len(sites.sigmas)), np.float32)
            controls = np.zeros(responses[:, self._widest_sites].shape, np.float32)
            control_squares = np.zeros(len(sites.sigmas))
            for positions, (values, _) in results:
                responses[positions] = values[:, 0]
                controls[positions] = values[:, 1, self._widest_sites]
                control_squares += _sum_squares(values[:, 1])
            return responses, controls, control_squares

        compute_responses = partial(sites.compute_responses, config)
        self._responses, controls, control_squares = map_reduce_residuals(
            particles,
            config,
            executor,
            state,
            particle_indices,
            compute_responses,
            collect_responses,
        )
        self._control_variance = control_squares / len(particle_indices) + 1e-20
        # The modes are the leading principal components of half the controls, at unit variance.
        training = controls[::2]
        site_count = controls.shape[1]
        count = min(MAX_COVARIANCE_MODES, site_count, max(len(training) // PARTICLES_PER_MODE, 1))
        eigenvalues, modes = scipy.linalg.eigh(
            training.T @ training / len(training),
            subset_by_index=(site_count - count, site_count - 1),
        )
        modes /= np.sqrt(np.maximum(eigenvalues, 1e-4 * eigenvalues[-1]) + 1e-20)
        self._modes = modes[:, ::-1].copy()
        self._validation_controls = controls[1::2] @ self._modes

    def find_patterns(self, members: Array, count: int) -> Iterator[tuple[float, Array]]:
        """Yield the `count` strongest patterns of variation among `members` of the sample.

        Each is the z-score of its excess variance, and the scores (len(members),) along it.
        """
        sites = self._sites
        responses = self._standardize_responses(members)
        for remaining_count in range(count, 0, -1):
            site_z = self._test_sites(responses)
            excess_z, scores = self._test_covariance(responses)
            peak = site_z.argmax()
            if site_z[peak] > excess_z:
                # Classes are symmetric, so the responses at symmetry-equivalent sites are summed.
                equivalents = self._symmetry @ sites.coordinates[peak]
                distances = np.linalg.norm(sites.coordinates - equivalents[:, None], axis=2)
                nearest = (distances + (sites.sigmas != sites.sigmas[peak])).argmin(axis=1)
                excess_z = float(site_z[peak])
                scores = responses[:, np.unique(nearest)].sum(axis=1)
            yield excess_z, scores
            if remaining_count > 1:
                for vector in (scores, responses[:, peak].copy()):
                    responses -= np.outer(vector, vector @ responses / (vector @ vector + 1e-20))

    def _standardize_responses(self, members: Array) -> Array:
        """Return centred responses (len(members), S), with unit variance under the null."""
        responses = self._responses[members]
        responses -= responses.mean(axis=0)
        ratio = _sum_squares(responses) / len(responses) / self._control_variance
        null_variance = self._control_variance * self._sites.estimate_null_ratio(ratio)
        responses /= np.asarray(np.sqrt(null_variance), np.float32)
        return responses

    def _test_sites(self, responses: Array) -> Array:
        """Return the z-score (S,) of each site's excess variance."""
        squares = responses**2
        moments = squares.mean(axis=0), _sum_squares(squares) / len(squares)
        return compute_excess_z(*moments, len(squares), np.ones(1), len(self._responses))

    def _test_covariance(self, responses: Array) -> tuple[float, Array]:
        """Return the z-score of the leading principal component, and the scores along it.

        This detects a distributed change at which no single site is significant. The component
        of each half of the particles is tested on the other half.
        """
        mode_count = max(len(responses) // (2 * PARTICLES_PER_MODE), 1)
        sigmas = np.asarray(np.sqrt(self._control_variance[self._widest_sites]), np.float32)
        amplitudes = (responses[:, self._widest_sites] * sigmas) @ self._modes[:, :mode_count]
        controls = self._validation_controls[:, :mode_count]

        def fit_component(training: Array) -> Array:
            component = np.linalg.eigh(training.T @ training)[1][:, -1]
            return component / (np.sqrt(np.mean((controls @ component) ** 2)) + 1e-20)

        held_out = np.concatenate(
            [amplitudes[half::2] @ fit_component(amplitudes[1 - half :: 2]) for half in (0, 1)]
        )
        moments = np.mean(held_out**2), np.mean(held_out**4)
        excess_z = compute_excess_z(*moments, len(held_out), np.ones(1), len(controls))
        return float(excess_z[0]), amplitudes @ fit_component(amplitudes)


def _sum_squares(values: Array) -> Array:
    return np.einsum("ns,ns->s", values, values)
