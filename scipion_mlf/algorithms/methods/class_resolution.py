"""The resolution of 2D classes whose FSC ends within the shells that were used for alignment.

There the FSC is optimistic, and tends to end at the limit whatever the class. So the members are
classified and aligned again from fewer shells, which leaves the others free to measure it.
"""

from __future__ import annotations

from typing import Iterator, Sequence

import numpy as np

from ..backend.kernels import Array
from ..em.driver import Method
from ..em.e_step import evaluate_particles
from ..em.search.strategies import CoarseToFineSearch
from ..em.state import EMState
from .reconstruction import Reconstruction, Reconstructor

_LIMIT_FRACTIONS = (0.65, 0.4)  # of the run's limit; a lower one would itself blur the averages
_MIN_ALIGNMENT_SHELL = 3


def validate_classes(
    method: Method,
    state: EMState,
    reconstruct: Reconstructor,
    labels: Array,
    pending_labels: Sequence[int],
) -> Iterator[tuple[int, int, Reconstruction]]:
    """Yield (label, alignment shell, reconstruction) for each class resolved beyond that shell.

    `labels` (N,) are the particles' classes, of which `pending_labels` are tested. Collective.
    """
    pending, executor = list(pending_labels), method.executor
    for fraction in _LIMIT_FRACTIONS:
        max_shell = int(fraction * state.model.alignment_max_shell)
        if not pending or max_shell < _MIN_ALIGNMENT_SHELL:
            return
        indices, key = np.flatnonzero(np.isin(labels, pending)), len(state.history) + 2
        estimates, _ = evaluate_particles(
            method.particles,
            method.config,
            executor,
            state.limit_resolution(max_shell).model.replace_priors(outlier_fraction=0),
            CoarseToFineSearch(key),
            state.estimates.reset_convergence(),
            indices,
            key,
        )
        new_labels = estimates.labels[indices]
        for label in tuple(pending):
            result = reconstruct(indices[new_labels == label], estimates.poses, max_shell)
            if executor.broadcast_from_root(result.resolved_shell > max_shell + 1):
                pending.remove(label)
                yield label, max_shell, result
