"""Diagnosis of a result with an excess of outliers."""

from __future__ import annotations

import logging
from dataclasses import replace
from itertools import chain
from typing import Iterator, Tuple

import numpy as np

from ..algorithms.backend.executor import Executor
from ..algorithms.data.diameter import has_central_signal
from ..algorithms.data.particles import ParticleSource
from ..algorithms.em.config import EMConfig
from ..algorithms.em.sample_fit import evaluate_sample
from ..algorithms.em.state import EMState, Model
from ..algorithms.imaging.ctf import Ctf
from ..algorithms.imaging.fourier import (
    VolumeGrid,
    center_origin,
    interpolate_onto_grid,
    uncenter_origin,
)

log = logging.getLogger(__name__)

_MAX_OUTLIER_FRACTION = 0.8
_MIN_RESCUED_FRACTION = 0.6  # of a sample become inliers under the hypothesis that is named
_MAX_OUTLIER_EXCESS = 0.1  # over a trained run's fraction, before other magnifications are tested
_MIN_IMPROVED_FRACTION = 0.8  # of a sample's inliers fit the magnification that is named better
_MAGNIFICATIONS = (0.5, 0.67, 0.8, 0.9, 1.11, 1.25, 1.5, 2)

_Hypothesis = Tuple[str, ParticleSource, EMConfig, Model]  # a cause, and the inputs that correct it


def check_outlier_fraction(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    expected_fraction: float = 1.0,
) -> None:
    """Warn with the likeliest cause if there are too many outliers.

    `expected_fraction` is the outlier fraction of the run that trained the model, if that run had
    other particles.
    """
    labels = state.estimates.posteriors_with_outliers.argmax(axis=1)
    fraction = float(np.mean(labels == len(state.tree.paths)))
    has_few_inliers = fraction > _MAX_OUTLIER_FRACTION
    if not has_few_inliers and fraction <= expected_fraction + _MAX_OUTLIER_EXCESS:
        return
    if cause := _find_cause(particles, config, executor, state.model, has_few_inliers):
        log.warning(f"{fraction:.0%} of the particles are outliers, because {cause}.")


def _find_cause(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    model: Model,
    has_few_inliers: bool,
) -> str | None:
    """Realign a sample under each hypothesis, and name the one that gains most over a baseline.

    If `has_few_inliers`, the baseline is the outlier model. Otherwise it is the inliers' fit to
    `model`, because maps of the wrong size still fit most images better than the outlier model.
    """
    if has_few_inliers and not has_central_signal(particles):
        return (
            "the images have no more power at their centre than at their edge: they are empty, "
            "off centre, or too faint. Check the picks, the box and the image numbers"
        )
    baseline = None
    if not has_few_inliers:
        initial_fit = evaluate_sample(particles, config, executor, model)
        is_inlier = initial_fit.inlier_log_ratio > 0
        if not is_inlier.any():
            return None
        # Otherwise a magnification could win merely by correcting the intensity scale.
        model = replace(model, maps=model.maps * np.float32(initial_fit.scale))
        baseline = evaluate_sample(particles, config, executor, model).log_likelihood
    hypotheses = chain(
        _list_metadata_errors(particles, config, model) if has_few_inliers else (),
        _list_magnifications(particles, config, model),
    )
    gains = {}
    for cause, other_particles, other_config, other_model in hypotheses:
        fit = evaluate_sample(other_particles, other_config, executor, other_model)
        gains[cause] = (
            fit.inlier_log_ratio if baseline is None else (fit.log_likelihood - baseline)[is_inlier]
        )
    cause = max(gains, key=lambda cause: np.median(gains[cause]))
    min_fraction = _MIN_RESCUED_FRACTION if has_few_inliers else _MIN_IMPROVED_FRACTION
    if np.mean(gains[cause] > 0) > min_fraction:
        return cause
    if not has_few_inliers:
        return None
    diameter = config.mask.diameter_box_fraction * particles.box_size_angstrom
    return (
        "the images hold objects that the classes do not explain at another contrast, CTF or "
        "magnification either. They show another specimen, or the reference, the symmetry or the "
        f"diameter ({diameter:.0f} Å) is wrong"
    )


def _list_metadata_errors(
    particles: ParticleSource, config: EMConfig, model: Model
) -> Iterator[_Hypothesis]:
    if config.fixed_poses or config.pose_prior:
        search_class = None if config.pose_prior else config.search_class
        unconstrained = replace(
            config, fixed_poses=None, pose_prior=None, search_class=search_class
        )
        cause = "the given poses do not fit the images; align them again"
        yield cause, particles, unconstrained, model
    yield "their contrast is inverted", particles, config, replace(model, maps=-model.maps)
    if isinstance(ctf := particles.ctf, Ctf):
        cause = "they are phase-flipped; give --phase-flipped"
        if ctf.phase_flipped.any():
            cause = "they are not phase-flipped, though the input says so"
        flipped = replace(ctf, phase_flipped=~ctf.phase_flipped)
        yield cause, replace(particles, ctf=flipped), config, model
        cause = "the table's CTF is not theirs; correct it, or give --ignore-ctf"
        yield cause, replace(particles, ctf=Ctf.create_identity(len(particles))), config, model


def _list_magnifications(
    particles: ParticleSource, config: EMConfig, model: Model
) -> Iterator[_Hypothesis]:
    """Yield the model at each of `_MAGNIFICATIONS`, with the power of its projections unchanged."""
    grid = VolumeGrid.from_maps(model.maps)
    for factor in _MAGNIFICATIONS:
        maps = [
            uncenter_origin(interpolate_onto_grid(volume, factor / grid.size, grid))
            for volume in center_origin(model.maps[0])
        ]
        intensity_scale = np.float32(factor ** (1 - grid.dimensions))
        cause = (
            f"they are about {factor:g} times the size of the classes; check the pixel size "
            f"({particles.pixel_size:g} Å)"
        )
        yield cause, particles, config, replace(model, maps=np.array([maps]) * intensity_scale)
