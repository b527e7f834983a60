"""Class differences that share a basis: Δₖ = Σⱼ aₖⱼ Wⱼ, with fewer components than classes.

Each component is then estimated from the particles of all classes, and a small class needs only its
few loadings a. A basis is (folds, R, z, y, x), and each fold's maps exclude its own particles.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ...backend.arrays import get_backend, to_host
from ...backend.executor import Executor
from ...backend.kernels import Array
from ...imaging.backprojection import FourierAccumulator
from ...imaging.fourier import VolumeGrid

_MIN_RELATIVE_VARIANCE = 1e-7  # of a direction among the class maps; less is rounding error
_RIDGE = 1e-4  # of all particles; keeps a nearly empty class from fitting its noise


def combine_basis(basis: Array, matrix: Array) -> Array:
    """Return W · `matrix`, (folds, R', ...), for a `basis` W and a real `matrix` (R, R')."""
    weights = get_backend(basis).to_device(matrix.T, np.result_type(basis.dtype, np.float32))
    vectors = weights @ basis.reshape(*basis.shape[:2], -1)
    return vectors.reshape(len(basis), matrix.shape[1], *basis.shape[2:])


def find_class_basis(maps: Array) -> Array:
    """Return the principal components of class `maps` (folds, K, z, y, x), largest first."""
    return combine_basis(maps, _find_principal_axes(maps))


def _find_principal_axes(maps: Array) -> Array:
    """Return the weights (K, R) of the class maps in their principal components."""
    vectors = maps.mean(axis=0).reshape(maps.shape[1], -1)
    vectors -= vectors.mean(axis=0)
    blocks = (block.astype(float) for block in np.array_split(vectors, 16, axis=1))
    variances, axes = np.linalg.eigh(sum(block @ block.T for block in blocks))
    rank = min(np.sum(variances > _MIN_RELATIVE_VARIANCE * variances[-1]), len(axes) - 1)
    axes = axes[:, ::-1][:, :rank]
    return axes - axes.mean(axis=0)


def remove_shrinkage(executor: Executor, class_sums: FourierAccumulator, maps: Array) -> None:
    """Move each of the class `maps` (folds, K, z, y, x), in place, to its best fit in their span.

    Regularisation draws the classes towards their consensus, and so biases the probabilities and
    the fractions. The fit is to `class_sums` (folds, K, ...), of which each fold's maps are free.
    """
    axes = _find_principal_axes(maps)
    if not axes.size:
        return

    def sum_fold(fold: int) -> tuple[Array, Array]:
        spectra = _transform_maps(class_sums, maps[fold])
        basis = combine_basis(spectra[None], axes)[0]
        return _sum_normal_equations(class_sums[fold].subtract_model(spectra), basis)

    overlaps, grams = map(sum, zip(*executor.map_distributed(sum_fold, range(len(maps)))))
    steps = axes @ _solve_centers(overlaps, grams).T

    def update_fold(fold_maps: Array) -> None:
        fold_maps += combine_basis(fold_maps[None], steps)[0]

    executor.map_to_list(update_fold, maps)


def sum_classes(class_sums: FourierAccumulator) -> FourierAccumulator:
    """Return the totals (folds, 1, ...) of `class_sums` (folds, K, ...)."""
    return class_sums.sum_groups(np.ones((1, class_sums.weights.shape[1]), bool), 1)


def subtract_consensus(class_sums: FourierAccumulator) -> FourierAccumulator:
    """Return `class_sums` (folds, K, ...) less each fold's unregularised map of all K classes."""
    return class_sums.subtract_model(sum_classes(class_sums).solve_spectra())


def pool_onto_basis(
    differences: FourierAccumulator, basis: Array
) -> tuple[Array, FourierAccumulator]:
    """Take one step of alternating least squares from the previous `basis`.

    `differences` are accumulators (folds, K, ...) less their consensus. Returns loadings (K, R),
    which are uncorrelated over the particles, and the accumulators (folds, R, ...) of the basis.
    """
    spectra = _transform_maps(differences, basis)
    sums = (_sum_normal_equations(differences[fold], spectra[fold]) for fold in range(len(basis)))
    overlaps, grams = map(sum, zip(*sums))
    centers, total = _solve_centers(overlaps, grams), np.sum(grams, axis=0)
    metric = np.linalg.cholesky(total + _RIDGE * np.diag(np.diag(total) + 1e-30))
    sizes = to_host(differences.weights.sum(axis=(0, 2, 3, 4), dtype=float))
    fractions = np.maximum(sizes / sizes.sum(), 1e-9)[:, None]
    centers -= np.sum(fractions * centers, axis=0)
    axes = np.linalg.svd(np.sqrt(fractions) * centers @ metric, full_matrices=False)[0]
    loadings = axes / np.sqrt(fractions)

    # Classes with different views couple the components, which a Jacobi step corrects.
    components = combine_basis(spectra.mean(axis=0)[None], centers.T @ (fractions * loadings))
    residuals = differences.subtract_model(combine_basis(components, loadings.T))
    pooled = FourierAccumulator(
        combine_basis(residuals.numerator, loadings), combine_basis(residuals.weights, loadings**2)
    )
    return loadings, pooled.subtract_model(-components)


def _transform_maps(sums: FourierAccumulator, maps: Array) -> Array:
    """Return the spectra that `maps` (..., z, y, x) predict on the grid and backend of `sums`."""
    grid = VolumeGrid.from_maps(sums.weights)
    return grid.compute_fft(grid.resample_maps(maps) * grid.compute_interpolation_envelope(1))


def _sum_normal_equations(sums: FourierAccumulator, spectra: Array) -> tuple[Array, Array]:
    """Return the overlaps (K, R) and Gram matrices (K, R, R) of K `sums` with R `spectra`."""
    vectors = spectra.reshape(len(spectra), -1)
    real_vectors = vectors.view(np.float32)
    overlaps = sums.numerator.reshape(len(sums.weights), -1).view(np.float32) @ real_vectors.T
    grams = [
        (vectors * weights.ravel()).view(np.float32) @ real_vectors.T for weights in sums.weights
    ]
    return to_host(overlaps).astype(float), to_host(np.stack(grams)).astype(float)


def _solve_centers(overlaps: Any, grams: Any) -> Array:
    ridge = _RIDGE * np.diag(np.diag(grams.sum(axis=0)) + 1e-30)
    return np.linalg.solve(grams + ridge, overlaps[..., None])[..., 0]
