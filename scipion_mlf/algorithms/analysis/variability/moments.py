"""The least-squares covariance in a basis of maps (Katsevich et al. 2015; Andén et al. 2015).

A particle's overlaps g and Gram matrix G (see `em.ppca`) satisfy E[g gᵀ] = G C G + G, where C is
the covariance in that basis.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse.linalg import cg

from ...backend.kernels import Array


class CovarianceEquations:
    """The normal equations Σ G C G = Σ (g gᵀ - G) for a basis of R = `basis_size` maps."""

    def __init__(self, basis_size: int) -> None:
        self.right_hand_side = np.zeros((basis_size, basis_size))
        self.gram_products = np.zeros((basis_size**2, basis_size**2))

    def add_particles(self, overlaps: Array, grams: Array) -> None:
        """Add particles with `overlaps` (B, R) and `grams` (B, R, R)."""
        flat_grams = grams.reshape(len(grams), -1)
        self.right_hand_side += overlaps.T @ overlaps - grams.sum(axis=0)
        self.gram_products += flat_grams.T @ flat_grams

    def solve_covariance(self) -> Array:
        """Solve for C (R, R) by conjugate gradients."""
        solution = cg(self._get_normal_matrix(), self.right_hand_side.ravel(), atol=0)[0]
        return solution.reshape(self.right_hand_side.shape)

    def compute_standard_errors(self) -> Array:
        """Return the standard errors (R,) of the diagonal of C, for images of pure noise."""
        variances = np.diag(np.linalg.pinv(self._get_normal_matrix()))
        return np.sqrt(2 * np.diag(variances.reshape(self.right_hand_side.shape)))

    def _get_normal_matrix(self) -> Array:
        tensor = self.gram_products.reshape([len(self.right_hand_side)] * 4)
        return tensor.swapaxes(1, 2).reshape(self.gram_products.shape)


def estimate_mean_coordinates(overlaps: Array, grams: Array) -> Array:
    """Return (Σ G)⁻¹ Σ g, (R,): the part of the mean that the regularised consensus map omits."""
    gram_sum, overlap_sum = grams.sum(axis=0, dtype=float), overlaps.sum(axis=0, dtype=float)
    return np.linalg.lstsq(gram_sum, overlap_sum, 1e-9)[0].astype(np.float32)
