"""Scoring maps from given classes and poses, without a search."""

from __future__ import annotations

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ..config import EMConfig
from ..e_step import run_e_step
from ..search.strategies import keep_assignments
from ..state import Model, ParticleEstimates
from .consensus_difference import update_maps


def rebuild_maps(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    model: Model,
    estimates: ParticleEstimates,
    particle_indices: Array,
) -> tuple[Array, Array]:
    """Return the results of `update_maps` at the labels and poses of `estimates`."""
    # Without the outlier model, the E-step keeps the current inlier probabilities.
    model = model.replace_priors(outlier_fraction=0)
    _, statistics = run_e_step(
        particles, config, executor, model, keep_assignments, estimates, particle_indices, 0
    )
    return update_maps(config, executor, model.priors, statistics)
