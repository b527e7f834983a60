"""The model of colored noise, part of which is modulated by the CTF."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..backend.arrays import to_host
from ..backend.kernels import Array, PortableKernel
from ..backend.lanes import add_atomically, iterate_items, iterate_lanes
from .fourier import FourierSampling

_MIN_ADDITIVE_FRACTION = 0.02  # of the power; bounds the weight of a coefficient at a CTF zero


@dataclass(frozen=True)
class NoiseModel:
    """Noise spectra by optics group: σ² = E|noise|² = additive_power + ctf_modulated_power · CTF².

    This replaces the spectra of defocus groups in Scheres et al. (2007), equation 3.

    Attributes
    ----------
    additive_power : (optics groups, shells)
        Power that is independent of the CTF, such as shot noise. It need not be white.
    ctf_modulated_power : (optics groups, shells)
        Power of the ice and other structural noise, before the CTF.
    """

    additive_power: Array
    ctf_modulated_power: Array

    def compute_variance(
        self, optics_groups: Array, ctf: Array, sampling: FourierSampling
    ) -> Array:
        """Return σ² (N, P) for particles with `optics_groups` (N,) and `ctf` values (N, P)."""
        groups, rows = np.unique(optics_groups, return_inverse=True)
        powers = self.expand_shells(groups, sampling)
        # A single group's spectra are broadcast.
        additive, modulated = powers[:, sampling.backend.to_device(rows)] if rows.any() else powers
        return additive + modulated * ctf**2

    def expand_shells(self, optics_groups: Array, sampling: FourierSampling) -> Array:
        """Return (2, G, P) float32: the additive and modulated power of `optics_groups` (G,)."""
        powers = np.stack(
            [self.additive_power[optics_groups], self.ctf_modulated_power[optics_groups]]
        )
        return sampling.backend.to_device(powers, np.float32).take(sampling.shell_indices, axis=2)

    def compute_moments(
        self, optics_groups: Array, ctf: Array, power: Array, sampling: FourierSampling
    ) -> Array:
        """Return the sufficient statistics for regressing residual `power` (N, P) on c = CTF².

        The standard deviation of a power equals its mean, so the weights w are proportional to
        1 / σ⁴ under this model. They are 0 for unmeasured coefficients.

        Returns
        -------
        (5, optics groups, sampling.max_shell + 1)
            Σ w, Σ w c, Σ w c², Σ w power and Σ w c power.
        """
        groups, rows = np.unique(optics_groups, return_inverse=True)
        sums = sampling.backend.xp.zeros((5, len(groups), len(sampling)), np.float32)
        _sum_moments(self.expand_shells(groups, sampling), rows, ctf, power, sums)
        moments = np.zeros((5, len(self.additive_power), sampling.max_shell + 1))
        moments[:, groups] = sampling.sum_shells(to_host(sums))
        return moments

    def fit_moments(self, moments: Array, min_power: Array | float = 0.0) -> NoiseModel:
        """Return the model fitted to sums of `compute_moments`, with additive_power ≥ `min_power`.

        Shells and optics groups without data keep their values.
        """
        has_data = moments[0] > 0
        _, c, cc, power, c_power = moments / np.where(has_data, moments[0], 1)
        # Where all CTFs are equal the slope is undetermined, and the ridge term shrinks it to zero.
        slope = (c_power - c * power) / (cc - c * c + 1e-3 * cc + 1e-20)
        slope = np.clip(slope, 0, (1 - _MIN_ADDITIVE_FRACTION) * power / np.maximum(c, 1e-10))
        additive, modulated = self.additive_power.copy(), self.ctf_modulated_power.copy()
        shells = np.s_[:, : moments.shape[-1]]
        np.copyto(additive[shells], power - slope * c, where=has_data)
        np.copyto(modulated[shells], slope, where=has_data)
        return NoiseModel(np.maximum(additive, min_power).astype(np.float32), modulated)


@PortableKernel
def _sum_moments(spectra: Array, groups: Array, ctfs: Array, powers: Array, sums: Array) -> None:
    """Add the terms of `compute_moments` to `sums` (5, G, P), for noise `spectra` (2, G, P)."""
    for n in iterate_items(len(groups)):
        group = groups[n]
        additive, modulated, ctf, power = spectra[0, group], spectra[1, group], ctfs[n], powers[n]
        s0, s1, s2, s3, s4 = (
            sums[0, group],
            sums[1, group],
            sums[2, group],
            sums[3, group],
            sums[4, group],
        )
        for p in iterate_lanes(len(ctf)):
            c = ctf[p] * ctf[p]
            ratio = additive[p] / (additive[p] + modulated[p] * c)
            weight = ratio * ratio if ctf[p] != 0 else np.float32(0)
            add_atomically(s0, p, weight)
            add_atomically(s1, p, weight * c)
            add_atomically(s2, p, weight * c * c)
            add_atomically(s3, p, weight * power[p])
            add_atomically(s4, p, weight * c * power[p])
