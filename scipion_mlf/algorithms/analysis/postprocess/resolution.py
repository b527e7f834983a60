"""The FSC of masked half maps, corrected for the mask by phase randomisation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...backend.kernels import Array
from ...imaging.fourier import VolumeGrid, get_max_shell
from ...imaging.fsc import (
    FSC_THRESHOLD,
    compute_fsc,
    compute_fsc_beyond_alignment_limit,
    find_significant_shells,
)

_RANDOMIZATION_FSC = 0.8  # phases are random from where the unmasked FSC falls below this
_TRANSITION_SHELL_COUNT = 2  # the mask spreads the last true phases over these
_MIN_CROSSING_SHELL = 3  # lower shells have too few coefficients to end a curve


@dataclass(frozen=True)
class FscCurves:
    """FSC curves (shells,) up to Nyquist.

    Attributes
    ----------
    randomized
        The masked FSC with random phases from `randomization_shell` on. There it measures the
        correlation that the mask alone causes.
    corrected
        (masked - randomized) / (1 - randomized), as in Chen et al. (2013), eq. 4.
    """

    unmasked: Array
    masked: Array
    randomized: Array
    corrected: Array
    randomization_shell: int


def compute_fsc_curves(
    half_maps: Array, mask: Array, shared_shell: int, rng: np.random.Generator
) -> FscCurves:
    """Return the curves of the origin-first `half_maps` (2, z, y, x) within `mask` (z, y, x).

    The halves are not independent up to `shared_shell`, so the mask must not spread those shells.
    """
    grid = VolumeGrid.from_maps(half_maps)
    shells = np.s_[: get_max_shell(grid.size) + 1]
    spectra = grid.compute_fft(half_maps)

    def compute_masked_fsc(values: Array) -> Array:
        return compute_fsc_beyond_alignment_limit(
            values, lambda part: grid.compute_inverse_fft(part) * mask, shared_shell
        )[shells]

    unmasked = compute_fsc(*half_maps)[shells]
    masked = compute_masked_fsc(spectra)
    first_shell = find_crossing_shell(unmasked, _RANDOMIZATION_FSC) + 1
    is_randomized = grid.shell_indices >= first_shell
    for spectrum in spectra:
        # The phases of a real map's spectrum have the Hermitian symmetry that the result needs.
        noise = grid.compute_fft(rng.standard_normal(grid.shape, np.float32))
        noise /= np.maximum(np.abs(noise), 1e-30)
        np.multiply(spectrum, noise, out=spectrum, where=is_randomized)
    randomized = compute_masked_fsc(spectra)
    corrected = (masked - randomized) / np.maximum(1 - randomized, 1e-3)
    start = first_shell + _TRANSITION_SHELL_COUNT
    corrected[:start] = masked[:start]
    return FscCurves(unmasked, masked, randomized, corrected.clip(-1, 1), first_shell)


def find_crossing_shell(fsc: Array, threshold: float = FSC_THRESHOLD) -> int:
    """Return the last shell before `fsc` (shells,) first falls below `threshold`."""
    is_below = (fsc < threshold) & (np.arange(len(fsc)) >= _MIN_CROSSING_SHELL)
    return int(np.append(is_below, True).argmax()) - 1


def find_validated_shell(fsc: Array, mask: Array, shared_shell: int, redundancy: float) -> int:
    """Return the shell at which `fsc` crosses 0.143, or at most `shared_shell` if that is chance.

    The crossing counts if the curve is significant in two consecutive independent shells before
    it. `redundancy` is the number of symmetry copies in the map.
    """
    shell = find_crossing_shell(fsc)
    diameter = float(np.cbrt(6 / np.pi * np.mean(mask**2)))  # of a sphere with the mask's volume
    is_significant = find_significant_shells(fsc, diameter, 3, redundancy)
    independent = is_significant[shared_shell + 1 : shell + 1]
    return shell if np.any(independent[:-1] & independent[1:]) else min(shell, shared_shell)
