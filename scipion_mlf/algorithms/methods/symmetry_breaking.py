"""The initial state of a run with relaxed symmetry.

A symmetric map is a fixed point of EM, because all mates of a pose are equally probable under it.
The consensus is therefore refined with the symmetry imposed, and each particle is then rotated so
that its response at the most variable site lies at the same mate of that site.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Iterator

import numpy as np

from ..backend.executor import Executor
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..em import config as thresholds
from ..em.config import EMConfig
from ..em.cross_validation import CrossValidatedEM, create_initial_state
from ..em.driver import run_em, select_subset
from ..em.map_update.rebuild import rebuild_maps
from ..em.pose_space import GENERIC_DIRECTION
from ..em.residual_analysis import WhitenedResidualBatch, map_reduce_residuals, scatter_results
from ..em.schedule import has_consensus_converged
from ..em.search.relaxed_symmetry import (
    get_mate_operators,
    get_relaxed_group,
    impose_relaxed_symmetry,
)
from ..em.selection.residual_variance import BlobSites
from ..em.state import EMState
from ..imaging.fourier import VolumeGrid
from ..imaging.fsc import find_resolved_shell, find_significant_shells

log = logging.getLogger(__name__)

_MIN_CONTROL_VARIANCE = 0.05  # of the mean over sites; the mates of a site on an axis coincide
_VARIANCE_TOLERANCE = 1e-3  # relative; equivalent sites differ only by rounding errors
_VALIDATION_SHELL_COUNT = 2  # significant shells that stay beyond the initial alignment limit


def break_symmetry(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    initial_state: EMState,
    has_reference: bool,
) -> EMState:
    """Return a state before iteration 1 whose map has the asymmetric density at one site.

    If `initial_state` `has_reference`, the density is seeded at the mate where that map has it,
    and otherwise where it is most often at the particles' poses. Of several ab initio classes,
    only the largest is seeded. Without a significant site nothing is seeded, because EM is slow to
    remove a seed that is only noise.
    """
    log.info("Refining with the relaxed symmetry imposed, to find the site that breaks it.")
    symmetric_config = replace(
        impose_relaxed_symmetry(config),
        class_count=initial_state.model.class_count,
        selects_class_count=False,
    )
    state = run_em(
        CrossValidatedEM(particles, symmetric_config, executor),
        lambda: initial_state,
        should_stop=lambda state: has_consensus_converged(symmetric_config, state),
    )
    subset = select_subset(config, len(particles), state.history[-1].particle_count)
    posteriors = state.estimates.posteriors[subset]
    inliers = subset[posteriors[:, posteriors.sum(axis=0).argmax()] > 0.5]
    inputs = particles, symmetric_config, executor, state, inliers
    orbit = executor.run_replicated(_find_variable_orbit, *inputs) if len(inliers) > 1 else None
    if orbit is None:
        log.warning(
            "No site differs significantly from its mates under --relax-symmetry, so no asymmetry "
            "was seeded. The particles may be symmetric, or the asymmetric density too weak; a "
            "--reference that shows it is more sensitive."
        )
        if has_reference:
            return initial_state
        return create_initial_state(particles, config, state.model)
    responses = _compute_orbit_responses(*inputs, orbit)
    if has_reference:
        volume = initial_state.model.maps[0, 0]
        initial_density = np.tensordot(orbit.render_blobs(VolumeGrid.from_maps(volume)), volume, 3)
    else:
        initial_density = responses.mean(axis=0)
    site_index, mate_indices = executor.broadcast_from_root(
        _assign_mates(config, orbit, responses, initial_density)
    )
    x, y, z = orbit.coordinates[site_index] * particles.box_size_angstrom
    log.info(f"The asymmetry is seeded at ({x:.0f}, {y:.0f}, {z:.0f}) Å from the box centre.")
    rotations = state.estimates.poses.rotations.copy()
    rotations[inliers] = get_mate_operators(config)[mate_indices] @ rotations[inliers]
    estimates = replace(state.estimates, poses=replace(state.estimates.poses, rotations=rotations))
    return _reconstruct_state(
        particles, config, executor, replace(state, estimates=estimates), subset
    )


def _find_variable_orbit(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
) -> BlobSites | None:
    """Return the G mates of the site at which they differ most within a particle, or None.

    Mate g is operator g of the point group times the first. None means that no site's variance
    significantly exceeds that of the phase-randomised control.
    """
    group = config.pose_space.symmetry
    sites = _select_unique_sites(config)
    orbits = np.einsum("gij,sj->sgi", group, sites.coordinates)
    mates = BlobSites(orbits.reshape(-1, 3), sites.sigmas.repeat(len(group)))

    def compute_moments(residuals: WhitenedResidualBatch) -> Array:
        responses = mates.compute_responses(config, residuals)[0]
        variances = responses.reshape(*responses.shape[:2], -1, len(group)).var(axis=3)
        return np.stack([variances.sum(axis=0), np.sum(variances**2, axis=0)])

    def sum_moments(results: Iterator[tuple[Array, Array]]) -> tuple[Array]:
        # Single-precision terms sum exactly in double precision, in any order.
        totals = np.zeros((2, 2, len(orbits)))
        for _, moments in results:
            totals += moments
        return (totals,)

    (totals,) = map_reduce_residuals(
        particles, config, executor, state, particle_indices, compute_moments, sum_moments
    )
    means, mean_squares = totals / len(particle_indices)
    variance, control_variance = means
    squared_error, control_squared_error = (mean_squares - means**2) / len(particle_indices)
    null_ratio = sites.estimate_null_ratio(variance / (control_variance + 1e-20))
    excess = variance - null_ratio * control_variance
    error = np.sqrt(np.maximum(squared_error + null_ratio**2 * control_squared_error, 0))
    is_significant = (excess > thresholds.MIN_ASYMMETRY_Z * error) & (
        control_variance > _MIN_CONTROL_VARIANCE * control_variance.mean()
    )
    if not is_significant.any():
        return None
    peak = np.where(is_significant, excess, 0).argmax()
    return BlobSites(orbits[peak], np.full(len(group), sites.sigmas[peak]))


def _select_unique_sites(config: EMConfig) -> BlobSites:
    """Return the sites in the mask, without those that have a preferred mate in the mask."""
    sites = BlobSites.from_config(config)
    mates = np.einsum("gij,sj->sgi", config.pose_space.symmetry, sites.coordinates)
    is_in_mask = (config.focus_mask or config.mask).contains_points(mates.reshape(-1, 3))
    heights = np.where(is_in_mask.reshape(mates.shape[:2]), mates @ GENERIC_DIRECTION, -np.inf)
    is_unique = heights[:, 0] >= heights.max(axis=1) - 1e-6
    return BlobSites(sites.coordinates[is_unique], sites.sigmas[is_unique])


def _compute_orbit_responses(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
    orbit: BlobSites,
) -> Array:
    """Return each particle's responses (N, G) at the sites of `orbit`, less their mean."""
    (responses,) = map_reduce_residuals(
        particles,
        config,
        executor,
        state,
        particle_indices,
        lambda residuals: (orbit.compute_responses(config, residuals)[0][:, 0],),
        scatter_results(np.zeros((len(particle_indices), len(orbit.sigmas)), np.float32)),
    )
    return responses - responses.mean(axis=1, keepdims=True)


def _assign_mates(
    config: EMConfig, orbit: BlobSites, responses: Array, initial_density: Array
) -> tuple[int, Array]:
    """Choose the site of `orbit` that receives the asymmetric density, and each particle's mate.

    Parameters
    ----------
    responses : (N, G)
        Responses at the sites of `orbit`, with a mean of zero for each particle.
    initial_density : (G,)
        Decides between sites that explain the responses equally well.

    Returns
    -------
    The index of the site, and indices (N,) into `get_mate_operators`.
    """
    group = get_relaxed_group(config)
    # At the pose m R, the site h s takes the position that the site mᵀ h s has at the pose R.
    operators = get_mate_operators(config).swapaxes(1, 2)[:, None] @ config.pose_space.symmetry
    source_indices = np.einsum("mhij,sjk,gik->smhg", operators, group, group, optimize=True)
    source_indices = source_indices.argmax(axis=3)
    # A ligand on a minority of the sites skews the responses upwards, and a vacancy downwards.
    sign = 1 if np.sum(responses**3, dtype=float) >= 0 or len(operators) == 2 else -1

    def score_mates(site_index: int) -> Array:
        return sign * responses[:, source_indices[site_index]].sum(axis=2)

    is_in_mask = (config.focus_mask or config.mask).contains_points(orbit.coordinates)
    variances = is_in_mask * [
        np.var(score_mates(index), dtype=float) for index in range(len(group))
    ]
    is_eligible = variances >= (1 - _VARIANCE_TOLERANCE) * variances.max()
    site_index = int(np.where(is_eligible, sign * initial_density, -np.inf).argmax())
    return site_index, score_mates(site_index).argmax(axis=1)


def _reconstruct_state(
    particles: ParticleSource,
    config: EMConfig,
    executor: Executor,
    state: EMState,
    particle_indices: Array,
) -> EMState:
    """Return a state before iteration 1, with the maps of `config` at the poses of `state`."""
    maps, fsc = rebuild_maps(
        particles, config, executor, state.model, state.estimates, particle_indices
    )
    # With fewer symmetry operators, the map may not support the symmetric map's resolution.
    is_significant = find_significant_shells(
        fsc, config.mask.diameter_box_fraction, 3, len(config.pose_space.symmetry)
    )
    supported_shell = find_resolved_shell(is_significant) - _VALIDATION_SHELL_COUNT
    max_shell = np.clip(
        supported_shell, state.history[0].alignment_max_shell, state.model.alignment_max_shell
    )
    model = replace(state.model, maps=maps, alignment_max_shell=int(max_shell))
    estimates = state.estimates.reset_convergence()
    return replace(create_initial_state(particles, config, model), estimates=estimates)
