"""Restoration of the reference's hand to classes that converged to its mirror image.

Images do not determine the hand, and a low-pass filter may remove it from the reference: an
icosahedral map is centrosymmetric up to spherical harmonic 14.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from itertools import product

import numpy as np

from ..backend.kernels import Array
from ..em.config import EMConfig
from ..em.state import EMState
from ..imaging.contrast import detect_contrast_sign
from ..imaging.fourier import VolumeGrid, center_origin, compute_power
from ..imaging.masks import SoftMask
from ..imaging.point_groups import get_symmetry_operators
from ..imaging.poses import Poses, create_in_plane_rotations
from ..imaging.superposition import compute_centroid, interpolate_map, superpose_maps, transform_map

log = logging.getLogger(__name__)

_MAX_CYCLES_PER_DIAMETER = 14
_WHITENING_FLOOR = 1e-3  # of the power at 1.5 cycles per diameter
_POINT_COUNT = 3000
_MIN_CORRELATION = 0.5  # a mirrored class that matches less is another object
_MIN_IMPROVEMENT = 0.03  # in correlation; about twice the sampling error of the points
_SAME_HAND_CORRELATION = 0.8  # no asymmetric map resembles its mirror image this much


def restore_reference_hand(
    config: EMConfig, state: EMState, references: Array, symmetry_rotation: Array, box_size: int
) -> EMState:
    """Mirror each class, with its poses, that then matches one of `references` (R, z, y, x) better.

    `symmetry_rotation` (3, 3) has the point group's main axis as its last column. Returns `state`
    itself if no class changes.
    """
    diameter = config.mask.diameter_box_fraction
    group = config.pose_space.symmetry
    max_shell = min(
        state.model.alignment_max_shell,
        int(_MAX_CYCLES_PER_DIAMETER / diameter),
        max(_find_band_limit(reference, diameter) for reference in references),
    )
    # The run's maps follow the contrast of the images, whatever that of the references.
    sign = detect_contrast_sign(state.model.maps[0])
    targets = [
        _whiten_map(config.mask, sign * detect_contrast_sign(reference) * reference, max_shell)
        for reference in references
    ]
    normalizer = _sample_normalizer(group, symmetry_rotation)
    priors = state.model.priors
    # Without symmetry the comparison may need a global search, so a group's largest class decides.
    units = priors.class_group if len(group) == 1 else np.arange(len(priors.class_group))
    for unit in np.unique(units):
        labels = np.flatnonzero(units == unit)
        class_maps = state.model.maps[:, labels].mean(axis=0)
        volumes = [_whiten_map(config.mask, class_map, max_shell) for class_map in class_maps]
        volume = volumes[priors.class_fractions[labels].argmax()]
        if len(group) == 1:
            if any(_is_superposed(*pair, diameter) for pair in product(volumes, targets)):
                continue
            unmirrored = [superpose_maps(volume, target, diameter) for target in targets]
            inverted = transform_map(volume, -np.eye(3))
            matches = (superpose_maps(inverted, target, diameter) for target in targets)
            mirrored = [(score, -rotation, -center) for score, rotation, center in matches]
        else:
            unmirrored = [_match_maps(volume, target, normalizer, diameter) for target in targets]
            mirrored = [_match_maps(volume, target, -normalizer, diameter) for target in targets]
        score, operator, center = max(mirrored, key=lambda match: match[0])
        if score > max(max(match[0] for match in unmirrored) + _MIN_IMPROVEMENT, _MIN_CORRELATION):
            for label in labels:
                log.info(f"Class {label + 1} converged to the opposite hand, and is mirrored.")
                state = _mirror_class(state, label, operator, center, box_size)
    return state


def _is_superposed(volume: Array, target: Array, diameter: float) -> bool:
    """Return whether two maps match without rotation, either unshifted or centroid on centroid.

    A ligand can displace the centroid of a whitened map by several voxels, so both are tested.
    """
    unshifted = np.corrcoef(volume.ravel(), target.ravel())[0, 1]
    shifted = _match_maps(volume, target, np.eye(3)[None], diameter)[0]
    return bool(max(unshifted, shifted) > _SAME_HAND_CORRELATION)


def _find_band_limit(volume: Array, diameter: float) -> int:
    """Return the highest shell that a map has above the whitening floor."""
    grid = VolumeGrid.from_maps(volume)
    shell_power = grid.average_shells(compute_power(grid.compute_fft(volume)))
    return int(np.flatnonzero(shell_power >= _compute_whitening_floor(shell_power, diameter))[-1])


def _compute_whitening_floor(shell_power: Array, diameter: float) -> float:
    return float(_WHITENING_FLOOR * shell_power[min(round(1.5 / diameter), len(shell_power) - 1)])


def _whiten_map(mask: SoftMask, volume: Array, max_shell: int) -> Array:
    """Return the masked map with equal power in each shell, oversampled twofold."""
    grid = VolumeGrid.from_max_shell(max_shell, 3)
    spectrum = grid.compute_fft(grid.resample_maps(volume) * mask.render_mask(grid))
    shell_power = grid.average_shells(compute_power(spectrum))
    floor = _compute_whitening_floor(shell_power[: max_shell + 1], mask.diameter_box_fraction)
    gains = (np.arange(len(shell_power)) <= max_shell) / np.sqrt(shell_power + floor + 1e-30)
    return grid.with_size(2 * grid.size).resample_maps(
        grid.compute_inverse_fft(spectrum * grid.expand_shells(gains))
    )


def _sample_normalizer(group: Array, symmetry_rotation: Array) -> Array:
    """Return rotations (M, 3, 3) that map the point group onto itself. For C1, the identity."""
    if len(group) == 1:
        return group
    step_count = 4 * len(group) * -(-36 // len(group))
    rotations = (
        create_in_plane_rotations(np.arange(step_count) * 360 / step_count)
        @ get_symmetry_operators("D1")[:, None]
    )
    rotations = symmetry_rotation @ rotations.reshape(-1, 3, 3) @ symmetry_rotation.T
    conjugates = rotations[:, None] @ group @ rotations[:, None].swapaxes(2, 3)
    traces = np.einsum("mgij,hij->mgh", conjugates, group, optimize=True)
    return rotations[traces.max(axis=2).min(axis=1) > 2.9999]


def _match_maps(
    volume: Array, target: Array, operators: Array, diameter: float
) -> tuple[float, Array, Array]:
    """Return the best correlation over `operators`, with its operator and centre."""
    points = np.random.default_rng(0).uniform(-0.5, 0.5, (2 * _POINT_COUNT, 3))
    points = diameter * points[np.linalg.norm(points, axis=1) < 0.5]
    source_center, target_center = compute_centroid(volume), compute_centroid(target)
    values = interpolate_map(
        center_origin(volume), points @ operators.swapaxes(1, 2) + source_center
    )
    target_values = interpolate_map(center_origin(target), points + target_center)
    scores = np.corrcoef(target_values, values)[0, 1:]
    best = operators[scores.argmax()]
    return float(scores.max()), best, source_center - best @ target_center


def _mirror_class(
    state: EMState, label: int, operator: Array, center: Array, box_size: int
) -> EMState:
    """Resample a class at `operator` · p + `center`, with determinant -1, and update its poses."""
    model = state.model
    poses = state.estimates.poses
    maps = model.maps.copy()
    grid = VolumeGrid.from_maps(maps)
    for fold_maps in maps:
        oversampled = grid.with_size(2 * grid.size).resample_maps(fold_maps[label])
        fold_maps[label] = grid.resample_maps(transform_map(oversampled, operator, center))
    is_member = state.estimates.labels == label
    # Reversing the view direction preserves the projection, and makes the rotation proper.
    rotations = (operator.T @ poses.rotations * [1, 1, -1]).astype(np.float32)
    origins = poses.compute_recentered_origins(
        (is_member[:, None] * center * box_size).astype("f4")
    )
    poses = Poses(np.where(is_member[:, None, None], rotations, poses.rotations), origins)
    priors = replace(model.priors, direction_density=np.ones_like(model.priors.direction_density))
    return replace(
        state,
        model=replace(model, maps=maps, priors=priors),
        estimates=replace(state.estimates, poses=poses),
    )
