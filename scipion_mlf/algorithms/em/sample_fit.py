"""Alignment of a small sample from scratch, to compare hypotheses about a model."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..backend.executor import Executor
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from . import config as thresholds
from .config import EMConfig
from .e_step import EvaluationPass
from .search.strategies import CoarseToFineSearch, choose_search
from .state import Model, ParticleEstimates


class SampleFit(NamedTuple):
    log_likelihood: Array  # (M,) under the classes, without the outlier model
    inlier_log_ratio: Array  # (M,) that, less the outlier model's
    scale: float  # the least-squares factor on the maps


def evaluate_sample(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    model: Model,
    random_key: int = 0,
) -> SampleFit:
    """Align a sample to the first fold's maps, on every rank. `random_key` rotates the grid."""
    evaluate_batch = EvaluationPass(
        particles,
        config,
        executor,
        model.replace_priors(outlier_fraction=0.0),
        choose_search(config, CoarseToFineSearch(random_key)),
        ParticleEstimates.from_particles(particles, model.class_count, config.fixed_poses),
        random_key=0,
        computes_residuals=True,
    ).create_evaluator(0)
    batches = particles.split_batches(
        particles.select_sample_indices(thresholds.SCALE_FIT_SAMPLE_SIZE)
    )
    results = executor.map_to_list(evaluate_batch, batches)
    overlap, energy = np.vstack(
        [result.residuals.scale_sums for result in results if result.residuals]
    ).sum(axis=0)
    return SampleFit(
        np.concatenate([result.log_likelihood for result in results]),
        np.concatenate([result.estimates.inlier_log_ratio for result in results]),
        float(overlap / (energy + 1e-30)),
    )
