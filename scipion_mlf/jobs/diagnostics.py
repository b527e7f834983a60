"""Tests of a classification's result, as entries of its report and as warnings."""

from __future__ import annotations

import logging
from functools import reduce
from typing import Any, Dict, List

import numpy as np

from ..algorithms.analysis.partition_metrics import compute_omega_squared
from ..algorithms.backend.executor import Executor
from ..algorithms.backend.kernels import Array
from ..algorithms.data.particles import ParticleSource
from ..algorithms.em.config import (
    JUNK_QUALITY,
    MIN_SPLIT_EXCESS_Z,
    VARIANCE_TEST_SAMPLE_SIZE,
    EMConfig,
)
from ..algorithms.em.pose_space import PoseSpace
from ..algorithms.em.schedule import get_coarse_max_shell
from ..algorithms.em.selection.pair_tests import (
    ClassPairTests,
    MergeTestResult,
    compute_class_quality,
)
from ..algorithms.em.selection.residual_variance import ResidualVarianceAnalysis, reduce_resolution
from ..algorithms.em.selection.split_merge import sample_inliers
from ..algorithms.em.state import EMState
from ..algorithms.imaging.contrast import compute_skewness
from ..algorithms.imaging.poses import create_uniform_views

log = logging.getLogger(__name__)

ClassEntries = List[Dict[str, Any]]  # the report's "classes"

_MAX_CONFOUNDED_FRACTION = 0.15  # of the variance of class membership
_DARK_SKEWNESS = -1  # beyond what noise reaches
_DEFOCUS_BIN_COUNT = 8
_VIEW_BIN_COUNT = 48


def add_class_tests(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    entries: ClassEntries,
) -> ClassPairTests:
    """Add each class's quality, its fraction's error, and its test against the most similar one."""
    particle_indices = sample_inliers(config, state, np.arange(len(particles)))
    tested_state = state
    if config.searches_subspace:  # finer shells cost four times as much, and add little evidence
        tested_state = state.limit_resolution(get_coarse_max_shell(config))
    pair_tests = ClassPairTests(particles, config, executor, tested_state, particle_indices)
    for entry, quality in zip(entries, compute_class_quality(state.estimates, particle_indices)):
        entry.update(quality=round(float(quality), 3), junk=bool(quality < JUNK_QUALITY))
    group_sizes = state.model.priors.group_indicator @ state.estimates.posteriors.sum(axis=0)
    scales = np.sqrt(group_sizes[state.model.priors.class_group]) / len(particles)
    for entry, error in zip(entries, scales * pair_tests.estimate_fraction_errors()):
        entry["share_error"] = max(entry["share_error"], round(float(error), 5))
    # A class without particles has no quality, but it may hold part of a state's probability.
    sizes = np.array([e["share"] * (not e["junk"] or not e["particles"]) for e in entries])
    merges, remaining = pair_tests.merge_same_states(sizes)

    def describe_test(label: int, other: int, pair: MergeTestResult) -> None:
        gain, error = round(pair.gain, 4), round(pair.standard_error, 4)
        entries[label].update(nearest=other + 1, gain=gain, gain_error=error)

    targets = np.arange(len(entries))
    for pair in [*merges, *sorted(remaining, key=lambda pair: -pair.gain)]:
        describe_test(pair.first, pair.second, pair)
        describe_test(pair.second, pair.first, pair)
    for pair in merges:
        targets[targets == pair.first] = pair.second
    for label, entry in enumerate(entries):
        if others := [
            n + 1 for n in np.flatnonzero(targets == targets[label]).tolist() if n != label
        ]:
            entry["same_as"] = others

    pairs = [pair for pair in pair_tests.test_merges() if sizes[pair.first] and sizes[pair.second]]
    for group in pair_tests.find_continua(pairs):
        log.warning(
            f"Classes {_format_labels(group)} are segments of a continuum, not discrete states: "
            "their particles are distributed continuously between the maps."
        )
        for label in group:
            entries[label]["continuum"] = [other + 1 for other in group]
    return pair_tests


def find_representative_labels(entries: ClassEntries) -> Array:
    """Return for each class the label of the largest class that is the same state."""
    groups = ([entry["number"], *entry.get("same_as", ())] for entry in entries)
    return np.array([max(sorted(g), key=lambda n: entries[n - 1]["share"]) - 1 for g in groups])


def warn_of_same_states(entries: ClassEntries, is_merged: bool) -> None:
    representatives = find_representative_labels(entries)
    for label in np.flatnonzero(np.bincount(representatives) > 1):
        consequence = (
            f"Class {label + 1} has all their particles."
            if is_merged
            else "Their probabilities are divided between them."
        )
        log.warning(
            f"Classes {_format_labels(np.flatnonzero(representatives == label).tolist())} are the "
            f"same state: one map explains their held-out particles equally well. {consequence}"
        )


def detect_unresolved_variance(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    entries: ClassEntries,
) -> None:
    """Add the z-score of the strongest variation that remains within each good class."""
    sample = sample_inliers(config, state, np.arange(len(particles)), VARIANCE_TEST_SAMPLE_SIZE)
    coarse_state = reduce_resolution(config, state)
    analysis = ResidualVarianceAnalysis(particles, config, executor, coarse_state, sample)
    labels = state.estimates.labels[sample]
    heterogeneous = []
    for label, entry in enumerate(entries):
        members = np.flatnonzero(labels == label)
        if not entry["junk"] and len(members) >= config.pose_space.min_class_size:
            excess_z, _ = next(analysis.find_patterns(members, 1))
            entry.update(variance_z=round(excess_z, 1), unresolved=excess_z > MIN_SPLIT_EXCESS_Z)
            heterogeneous += [label] * entry["unresolved"]
    if heterogeneous:
        log.warning(
            f"The particles of class {_format_labels(heterogeneous)} still differ from each other, "
            "so a class probability is not that of one conformation, and allows for this variation."
            " Run covariance on the class, with --from-class, to see how."
        )


def detect_confounders(
    particles: ParticleSource, pose_space: PoseSpace, state: EMState, entries: ClassEntries
) -> None:
    """Mark the classes whose membership depends on defocus, view or micrograph."""
    estimates = state.estimates
    is_used = np.array([not entry["junk"] for entry in entries])[estimates.labels]
    is_used &= estimates.inlier_probability > 0.5
    if particles.filaments:  # a filament's segments are dependent, so the first represents them
        first_indices = np.unique(particles.filaments.filament_index, return_index=True)[1]
        is_used &= np.isin(np.arange(len(is_used)), first_indices)
    if not is_used.any():
        return
    defocus = particles.ctf.defocus
    edges = np.quantile(defocus, np.arange(1, _DEFOCUS_BIN_COUNT) / _DEFOCUS_BIN_COUNT)
    factors = {"defocus": np.searchsorted(edges, defocus), "micrograph": particles.micrograph_index}
    if pose_space.dimensions == 3:
        directions = estimates.poses.rotations[:, :, 2]
        bin_centers = create_uniform_views(_VIEW_BIN_COUNT)[:, :, 2].T
        # A direction, its opposite and their symmetry equivalents are one view.
        bins = (
            np.abs(directions @ operator @ bin_centers).argmax(axis=1)
            for operator in pose_space.symmetry
        )
        factors["view"] = reduce(np.minimum, bins)
    explained = {
        name: compute_omega_squared(levels[is_used], estimates.labels[is_used], len(entries))
        for name, levels in factors.items()
    }
    # A micrograph has one defocus, so it explains whatever defocus does.
    explained["micrograph"] = explained["micrograph"] - np.maximum(explained["defocus"], 0)
    for name, fractions in explained.items():
        if labels := np.flatnonzero(fractions > _MAX_CONFOUNDED_FRACTION).tolist():
            log.warning(
                f"The {name} explains up to {fractions.max():.0%} of the membership of class "
                f"{_format_labels(labels)}, which may therefore not be a structural state."
            )
        for label in labels:
            entries[label].setdefault("follows", []).append(name)


def check_contrast(maps: Array) -> None:
    if compute_skewness(maps) < _DARK_SKEWNESS:
        log.warning(
            "The particles are darker than their solvent, and so are the results. RELION and "
            "cryoSPARC expect bright particles: invert the contrast when extracting."
        )


def check_final_state(config: EMConfig, state: EMState, entries: ClassEntries) -> None:
    """Warn of empty classes, reference bias, and limits that ended the run."""
    if empty := [
        label
        for label, entry in enumerate(entries)
        if not entry["particles"] and "same_as" not in entry
    ]:
        log.warning(
            f"These classes have no particles, and their maps are blank: {_format_labels(empty)}."
        )
    initial_shell = state.history[0].alignment_max_shell
    is_stalled = initial_shell == state.model.alignment_max_shell < config.max_allowed_shell
    if is_stalled and not any(entry["resolution_confirmed"] for entry in entries):
        log.warning(
            "No class has a significant FSC beyond the alignment limit, so the maps may show only "
            "reference bias. Check the particles, --diameter and --reference."
        )
    if config.selects_class_count and len(state.tree.paths) == config.class_count:
        log.warning(
            f"The run stopped at {config.class_count} classes, its limit, and there may be more "
            "states. Classify each class again, with --from-class."
        )
    if not state.converged:
        log.warning(
            f"The run stopped at iteration {len(state.history)} before converging; raise "
            "--iterations to continue it."
        )


def find_best_class(entries: ClassEntries) -> int | None:
    """Return the number of the good class with the highest resolution; of equals, the largest."""
    good = [entry for entry in entries if entry["particles"] and not entry["junk"]]
    best = min(good, key=lambda entry: (entry["resolution"], -entry["share"]), default=None)
    return best["number"] if best else None


def _format_labels(labels: list[int]) -> str:
    return ", ".join(str(label + 1) for label in labels)
