"""Classes as points in the space of the eigenvolumes."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...em.config import RandomStreamId
from ...em.map_update.shared_basis import combine_basis
from ...em.selection.class_count import add_classes
from ...em.selection.class_tree import ClassTree
from ...em.selection.latent_mixture import LatentData, LatentMixture
from ...em.state import EMState
from ...imaging.fourier import VolumeGrid
from .consensus import Consensus
from .covariance import Covariance


def classify_in_subspace(consensus: Consensus, covariance: Covariance, class_count: int) -> EMState:
    """Return the consensus state divided into `class_count` classes, the largest first."""
    state = consensus.state
    rng = consensus.config.create_rng(0, RandomStreamId.SUBSET)
    whitening = covariance.compute_whitening()
    data = LatentData(covariance.overlaps, covariance.grams).change_basis(whitening)
    inliers = data[consensus.inlier_indices]

    def fit_classes() -> LatentMixture:
        mixture = LatentMixture.from_posteriors(inliers, np.ones((1, len(inliers))))
        return add_classes(inliers, mixture, class_count, -np.inf, rng).sort_by_size()

    mixture = consensus.executor.run_replicated(fit_classes)
    posteriors = mixture.evaluate_particles(data)[0].T.copy()
    posteriors *= state.estimates.inlier_probability[:, None]
    difference_maps = combine_basis(covariance.maps, whitening @ mixture.centers.T)
    model = replace(
        state.model,
        maps=VolumeGrid.from_maps(difference_maps).resample_maps(state.model.maps)
        + difference_maps,
        priors=replace(
            state.model.priors,
            class_group=np.zeros(class_count, int),
            class_fractions=mixture.fractions,
        ),
    )
    estimates = replace(state.estimates, posteriors=posteriors.astype(np.float32))
    return replace(
        state,
        model=model,
        estimates=estimates,
        tree=ClassTree.from_class_count(class_count),
        converged=True,
    )
