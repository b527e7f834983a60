"""Exhaustive low-resolution search over a grid of orientations and shifts."""

from __future__ import annotations

import numpy as np

from ...backend.arrays import take_rows, to_host
from ...backend.kernels import CHUNK_SIZE, Array
from ...backend.random_streams import ExponentialVariates
from ...imaging.fourier import FourierSampling
from ...imaging.poses import Poses, create_in_plane_rotations
from ...imaging.projection import Projector
from ..pose_space import PoseSpace
from ..state import Priors
from .candidates import PoseCandidates, create_candidates, gather_slots
from .priority_sampling import sample_by_priority
from .template_matching import Templates, compress_templates, match_templates

_SHIFTS_PER_WAVELENGTH = 2.3  # sampling rate of the shift grid at the search's resolution
_CLOSE_PACKED_BASIS = np.linalg.cholesky(0.5 + np.eye(3) / 2)  # unit vectors at 60° to each other
# The grid's discretisation error is proportional to the score, so a particle's scores are scaled
# down to this maximum, in nats, before sampling. Otherwise a strong signal could miss its mode.
_MAX_SAMPLING_SCORE = 25


class GlobalGridSearch:
    """Templates of every class group on a randomly offset orientation grid, and a grid of shifts.

    With Z = whitened · transfer, the log-likelihood of a template A (Scheres et al. 2007, eq. 3) is
    2 Re⟨Z · shift, A⟩ - ⟨transfer², |A|²⟩ plus a constant, so both terms are matrix products.
    `len()` is the number T of templates.

    Parameters
    ----------
    projector
        One volume per class group.
    sampling
        The images' Fourier coefficients, of which the search uses a low-frequency prefix.
    priors
        Priors on the class groups, the viewing directions and the shifts.
    pose_space
        The allowed orientations and shifts.
    diameter
        Particle diameter in pixels.
    cycles_per_diameter
        Resolution of the search, as the diameter divided by the shortest wavelength.
    max_shift
        Radius of the shift grid, in diameters.
    rng
        Source of the orientation grid's offsets.
    typical_transfer
        (P,) magnitude of the whitened transfer function. If given, the templates are compressed.

    Attributes
    ----------
    angular_step : float
        Grid spacing in radians. One step moves the particle's edge by one wavelength.
    coefficient_count : int
        Number of Fourier coefficients that are scored; a multiple of 4.
    """

    def __init__(
        self,
        projector: Projector,
        sampling: FourierSampling,
        priors: Priors,
        pose_space: PoseSpace,
        diameter: float,
        cycles_per_diameter: float,
        max_shift: float,
        rng: np.random.Generator,
        typical_transfer: Array | None = None,
    ) -> None:
        self.angular_step = 2 / cycles_per_diameter
        # A template rotated by 180° is its conjugate, so only half of a full psi range is stored.
        self._variant_count = 2 if pose_space.psi_range == 180 else 1
        psi_span = 2 * pose_space.psi_range / self._variant_count
        psi_count = round(np.radians(psi_span) / self.angular_step)
        views = pose_space.sample_views(self.angular_step, rng)
        psi_steps = np.arange(psi_count) + rng.random((len(views), 1))
        psi = psi_steps * psi_span / psi_count - pose_space.psi_range
        orientations = (views[:, None] @ create_in_plane_rotations(psi)).reshape(-1, 3, 3)

        groups = np.arange(len(projector.spectra))
        rotations = np.tile(orientations, (len(groups), 1, 1))
        group_indices = groups.repeat(len(orientations))
        variants = rotations, rotations * np.array([-1, -1, 1], np.float32)
        self._rotations = np.concatenate(variants[: self._variant_count])
        self._group_indices = np.tile(group_indices, self._variant_count)
        view_log_prior = priors.compute_log_density(groups[:, None], views, pose_space)
        self._log_prior = np.tile(view_log_prior.repeat(psi_count), self._variant_count)

        # The number of coefficients within a shell is the size of a half disc or a half ball.
        shell = cycles_per_diameter * sampling.box_size / diameter
        count = np.pi * shell**2 * (1 / 2 if sampling.dimensions == 2 else 2 / 3 * shell)
        self.coefficient_count = min(4 * round(count / 4), 4 * -(-sampling.coefficient_count // 4))
        max_shell = sampling.host.shell_indices[: self.coefficient_count].max()
        self._sampling = sampling = sampling.with_size(sampling.box_size, int(max_shell))
        shift_step = diameter / cycles_per_diameter / _SHIFTS_PER_WAVELENGTH
        self._shifts = _make_shift_grid(
            max_shift * diameter, shift_step, sampling.dimensions, pose_space.max_axial_shift
        )
        self._phases = sampling.compute_shift_phases(-self._shifts)[
            :, : self.coefficient_count
        ].copy()
        self._shift_sigma = priors.shift_sigma

        padded_count = CHUNK_SIZE * -(-self.coefficient_count // CHUNK_SIZE)
        slices = projector.extract_slices(group_indices, rotations, sampling, padded_count)
        slices = slices[:, : self.coefficient_count]
        parts = (2 * np.stack([slices.real.T, slices.imag.T])).copy(order="C")
        self._templates = Templates(parts)
        if typical_transfer is not None:
            self._templates = compress_templates(parts, typical_transfer[: self.coefficient_count])
        self._template_powers = np.sum(self._templates.expand_parts() ** 2, axis=0) / 4

    def __len__(self) -> int:
        return len(self._group_indices)

    def sample_candidates(
        self,
        whitened: Array,
        transfer: Array,
        centers: Array,
        prior_origins: Array,
        count: int,
        variates: ExponentialVariates,
    ) -> PoseCandidates:
        """Sample templates from the tempered posterior on the grid, each at its best shift.

        Parameters
        ----------
        whitened, transfer : (B, P)
            The batch's whitened Fourier coefficients and transfer functions.
        centers : (B, D)
            Centre of each particle's shift grid, in pixels.
        prior_origins : (B, D)
            Mean of the Gaussian prior on the origin, in pixels.
        count
            Number of candidates per particle.
        variates
            At least T values per particle.

        Returns
        -------
        (B, min(count, T)) candidates, whose volume indices are class groups.
        """
        scores, shift_indices, origins = self._score_grid(
            whitened, transfer, centers, prior_origins
        )
        scores /= np.maximum(scores.max(axis=1, keepdims=True) / _MAX_SAMPLING_SCORE, 1)
        template_indices, inclusion_probability = sample_by_priority(scores, count, variates)
        candidates = self._create_candidates(template_indices, shift_indices, origins)
        candidates.inclusion_probability[:] = inclusion_probability
        return candidates

    def find_best_per_group(
        self, whitened: Array, transfer: Array, centers: Array, prior_origins: Array, count: int
    ) -> PoseCandidates:
        """Return the best candidate of each of a particle's `count` best class groups, best first.

        The arrays are those of `sample_candidates`.
        """
        scores, shift_indices, origins = self._score_grid(
            whitened, transfer, centers, prior_origins
        )
        group_count = self._group_indices[-1] + 1
        group_templates = np.argsort(self._group_indices, kind="stable").reshape(group_count, -1)
        group_scores = scores.take(group_templates, axis=1)
        groups = np.argsort(-group_scores.max(axis=2), axis=1)[:, :count]
        template_indices = group_templates[
            groups, gather_slots(group_scores.argmax(axis=2), groups)
        ]
        return self._create_candidates(template_indices, shift_indices, origins)

    def _score_grid(
        self, whitened: Array, transfer: Array, centers: Array, prior_origins: Array
    ) -> tuple[Array, Array, Array]:
        """Return log-posteriors (B, T), best shift indices (B, T) and grid origins (B, S, D)."""
        prefix = np.s_[:, : self.coefficient_count]
        images = (
            whitened[prefix]
            * transfer[prefix]
            * self._sampling.compute_shift_phases(-centers)[prefix]
        )
        origins = centers[:, None] + self._shifts
        squared_offsets = np.sum((origins - prior_origins[:, None]) ** 2, axis=2)
        shift_log_prior = (squared_offsets / (-2 * self._shift_sigma**2)).astype(np.float32)
        scores, shift_indices = match_templates(
            images, self._phases, shift_log_prior, self._templates, self._variant_count
        )
        scores -= (transfer[prefix] ** 2 @ self._template_powers)[:, None]
        scores = to_host(scores).reshape(len(images), -1)
        scores += self._log_prior
        return scores, shift_indices.reshape(scores.shape), origins

    def _create_candidates(
        self, template_indices: Array, shift_indices: Array, origins: Array
    ) -> PoseCandidates:
        flat_indices = template_indices + len(self) * np.arange(len(origins))[:, None]
        best_shifts = to_host(take_rows(shift_indices.ravel(), flat_indices))[..., None]
        poses = Poses(
            self._rotations[template_indices], np.take_along_axis(origins, best_shifts, 1)
        )
        log_prior = self._log_prior[template_indices]
        return create_candidates(self._group_indices[template_indices], poses, log_prior)


def _make_shift_grid(radius: float, step: float, dimensions: int, max_axial_shift: float) -> Array:
    """Return close-packed shifts (S, dimensions) that cover a disc or ball, shortest first.

    Lengths are in pixels. Shifts along x are limited to about `max_axial_shift`, and S is rounded
    up to a multiple of 4.
    """
    max_index = int(2 * radius / step) + 4
    indices = np.indices([2 * max_index + 1] * dimensions).reshape(dimensions, -1).T - max_index
    shifts = step * indices @ _CLOSE_PACKED_BASIS[:dimensions, :dimensions]
    shifts = shifts[np.abs(shifts[:, 0] - step / 8) < max_axial_shift + step / 2]
    lengths = np.linalg.norm(shifts, axis=1).round(6)
    count = 4 * -(-np.sum(lengths <= radius) // 4)
    return shifts[np.argsort(lengths, kind="stable")[:count]].astype(np.float32)
