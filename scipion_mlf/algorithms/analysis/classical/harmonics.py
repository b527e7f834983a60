"""Rotational power spectra (Crowther and Amos 1971), and classes by the dominant harmonic."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import chdtri, jv

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...em.config import EMConfig
from ...imaging.fourier import FourierSampling, compute_power, get_fourier_sampling
from ...imaging.poses import Poses, create_in_plane_rotations

_RADIUS_RANGE = (0.15, 1.0)  # fractions of the particle radius
_FALSE_POSITIVE_RATE = 0.01  # per image, over all orders
_MIN_CLASS_FRACTION = 0.02  # of the images, for an order to be a class


class RotationalSpectra(NamedTuple):
    """The rotational power spectra of N images."""

    percentages: Array  # (N, orders): power in each order, starting at 1
    orders: Array  # (N,): each image's dominant order, or 0 if none is significant
    poses: Poses  # in-plane alignment among the images of each order


def compute_rotational_spectra(
    particles: ParticleSource, config: EMConfig, executor: Executor, origins: Array, max_order: int
) -> RotationalSpectra:
    """Analyse phase-flipped, whitened images about their `origins` (N, 2), in pixels."""
    sampling = get_fourier_sampling(particles.box_size, config.max_allowed_shell)
    operator = _create_harmonic_operator(config, sampling, max_order)

    def compute_harmonics(indices: Array) -> Array:
        spectra, ctf, variance = particles.load_spectra_and_variance(
            indices, sampling, config.total_power
        )
        centered = spectra * sampling.compute_shift_phases(-origins[indices])
        whitened = centered * (np.sign(ctf) / np.sqrt(variance))
        parts = whitened.view(np.float32) @ operator.reshape(len(operator), -1).view(np.float32)
        return parts.view(np.complex64).reshape(len(indices), max_order, -1)

    coefficients = np.concatenate(
        executor.map_distributed(compute_harmonics, particles.split_batches())
    )
    powers = compute_power(coefficients).sum(axis=2)
    # Each order's noise power is approximated by a chi-square of equal mean and variance.
    noise_covariance = np.einsum("pnr,pns->nrs", operator, operator.conj()) / 2
    noise_power = np.einsum("nrr->n", noise_covariance).real + 1e-30
    degrees_of_freedom = (
        2 * noise_power**2 / (compute_power(noise_covariance).sum(axis=(1, 2)) + 1e-60) + 1e-6
    )
    critical_values = chdtri(degrees_of_freedom, _FALSE_POSITIVE_RATE / max_order)
    is_significant = powers > noise_power * critical_values / degrees_of_freedom
    is_significant[:, 0] = False  # order 1 indicates a centring error, not a symmetry
    strongest = np.argmax(is_significant * (powers - noise_power), axis=1) + 1
    orders = np.where(is_significant.any(axis=1), strongest, 0)
    orders[np.bincount(orders)[orders] < _MIN_CLASS_FRACTION * len(orders)] = 0
    angles = np.zeros(len(orders))
    for order in np.unique(orders[orders > 0]):
        members = coefficients[orders == order, order - 1]
        profile = np.linalg.eigh(members.conj().T @ members)[1][:, -1]
        angles[orders == order] = np.degrees(np.angle(members @ profile)) / order
    percentages = 100 * powers / powers.sum(axis=1, keepdims=True)
    return RotationalSpectra(percentages, orders, Poses(create_in_plane_rotations(angles), origins))


def _create_harmonic_operator(config: EMConfig, sampling: FourierSampling, max_order: int) -> Array:
    """Return (2 P, orders, radii), from real and imaginary Fourier parts to √r · g_n(r).

    A wave of frequency k at the angle θ adds iⁿ J_n(2π k r) exp(-i n θ) to g_n(r). With its Friedel
    mate at θ + π, even orders keep only its real part and odd orders its imaginary part.
    """
    inner, outer = np.multiply(_RADIUS_RANGE, config.mask.diameter_box_fraction / 2)
    radii = np.linspace(inner, outer, int(2 * config.max_allowed_shell * (outer - inner)) + 2)
    (kx, ky), orders = sampling.frequencies[..., None, None], np.arange(1, max_order + 1)[:, None]
    waves = jv(orders, 2 * np.pi * np.hypot(kx, ky) * radii) * np.exp(
        -1j * orders * np.arctan2(ky, kx)
    )
    parts = np.stack([waves * (orders % 2 == 0), waves * (orders % 2 == 1)], axis=1)
    return np.ascontiguousarray(
        parts.reshape(-1, max_order, len(radii)) * np.sqrt(radii), np.complex64
    )
