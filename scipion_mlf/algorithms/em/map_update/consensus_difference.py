"""The map update: each class is a consensus map plus a difference, both cross-validated.

Each fold's maps are reconstructed from the other folds. A particle that is scored against an
in-sample map matches its own noise there, so EM would freeze with overconfident posteriors.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Callable

import numpy as np

from ...backend.arrays import to_host
from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.partition import HALF_SET_FOLDS, TRAINING_FOLDS
from ...imaging.backprojection import FourierAccumulator
from ...imaging.fourier import VolumeGrid
from ...imaging.fsc import compute_fsc_beyond_alignment_limit
from ..config import MIN_SHARED_BASIS_CLASS_COUNT, EMConfig
from ..e_step import SufficientStatistics
from ..state import Priors
from .differences import estimate_held_out_differences
from .shared_basis import (
    combine_basis,
    find_class_basis,
    pool_onto_basis,
    remove_shrinkage,
    subtract_consensus,
)


def update_maps(
    config: EMConfig,
    executor: Executor,
    priors: Priors,
    statistics: SufficientStatistics,
    previous_maps: Array | None = None,
) -> tuple[Array, Array]:
    """Return the scoring maps (folds, K, z, y, x), and the FSC (shells,) of the consensus maps.

    The consensus and the differences are each regularised by their own FSC, so that the features
    which classes share are estimated from all their particles. This replaces the Wiener filter of
    Scheres et al. (2007), eq. 5. If the `previous_maps` of a group with many classes span fewer
    dimensions than they could, so do its new maps.
    """
    executor = executor.device.limit_tasks(statistics.accumulators.weights[0, 0].size * 2)
    max_shell = statistics.reconstruction_max_shell
    accumulators = statistics.accumulators.to_device(executor.backend)
    grid = VolumeGrid.from_maps(accumulators.numerator)
    envelope = grid.compute_interpolation_envelope(1)
    mask = config.mask.render_mask(grid)
    parameters = priors.constraint_parameters
    if parameters is not None:  # classes with different symmetries have no consensus map
        count = len(parameters)
        priors = replace(
            priors, class_group=np.arange(count), direction_density=np.ones((count, 1))
        )

    def to_masked_maps(spectra: Array) -> Array:
        maps = grid.compute_inverse_fft(spectra) / envelope
        if config.map_constraint and parameters is not None:
            maps = to_host(maps)
            for class_maps, class_parameters in zip(np.moveaxis(maps, -4, 0), parameters):
                class_maps[:] = config.map_constraint.constrain_maps(class_maps, class_parameters)
        return grid.backend.to_device(maps) * mask

    consensus_maps, fsc = _solve_consensus(
        executor,
        accumulators.sum_groups(priors.group_indicator, axis=1),
        to_masked_maps,
        statistics,
    )
    maps = consensus_maps.take(priors.class_group, axis=1)
    span_maps = previous_maps if config.searches_subspace else None
    for group, labels in enumerate(map(np.flatnonzero, priors.group_indicator)):
        if len(labels) == 1:
            continue
        members = np.s_[:, :] if len(labels) == len(priors.class_group) else np.s_[:, labels]
        class_sums = accumulators[members]  # a slice avoids copies
        estimate = partial(estimate_held_out_differences, config, executor)
        common = consensus_maps[:, group], max_shell
        rank = 0
        if span_maps is not None and len(labels) >= MIN_SHARED_BASIS_CLASS_COUNT:
            basis = find_class_basis(span_maps[members])
            rank = basis.shape[1]
        group_maps = maps[members]
        if 0 < rank < len(labels) - 1:
            loadings, basis_sums = pool_onto_basis(subtract_consensus(class_sums), basis)
            group_maps += combine_basis(estimate(basis_sums, *common), loadings.T)
        else:
            estimate(class_sums, *common, subtracts_mean=True, maps=group_maps)
        if span_maps is not None:
            remove_shrinkage(executor, class_sums, group_maps)
        maps[members] = group_maps
    return maps, fsc[: max_shell + 1]


def _solve_consensus(
    executor: Executor,
    group_sums: FourierAccumulator,
    to_masked_maps: Callable[[Array], Array],
    statistics: SufficientStatistics,
) -> tuple[Array, Array]:
    """Return the consensus maps (folds, G, z, y, x) on the host, and their FSC."""
    # All groups share one FSC. With its own, a large group would be sharper and absorb the others.
    group_weights = to_host(group_sums.weights.sum(axis=(2, 3, 4))).sum(axis=0)
    fsc = compute_fsc_beyond_alignment_limit(
        pool_halves(group_sums).solve_spectra(),
        to_masked_maps,
        statistics.alignment_max_shell,
        weights=group_weights / group_weights.sum(),
    )
    fsc[statistics.reconstruction_max_shell + 1 :] = 0

    def solve_fold(folds: Array) -> Array:
        return to_host(to_masked_maps(group_sums.sum_groups(folds[None])[0].solve_spectra(fsc)))

    return np.stack(executor.map_distributed(solve_fold, list(TRAINING_FOLDS))), fsc


def pool_halves(accumulators: FourierAccumulator) -> FourierAccumulator:
    """Sum accumulators (folds, ...) into the two half sets (2, ...)."""
    return accumulators.sum_groups(HALF_SET_FOLDS)
