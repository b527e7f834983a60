"""Detection of the contrast sign: whether a particle is brighter or darker than the solvent."""

from __future__ import annotations

import numpy as np

from ..backend.kernels import Array


def compute_skewness(maps: Array) -> float:
    """Return the skewness E[v³] / E[v²]^1.5 of all voxels, about a solvent level of zero.

    It is positive for a bright particle, whose negative halo is weaker than its density.
    """
    values = np.asarray(maps, float)
    squares = values * values
    return float(np.mean(squares * values) / (np.mean(squares) ** 1.5 + 1e-300))


def detect_contrast_sign(maps: Array) -> int:
    """Return 1 if the dominant feature of `maps` is bright, and -1 if it is dark."""
    return 1 if compute_skewness(maps) >= 0 else -1
