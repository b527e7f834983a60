"""DiMaio's pictorial structures: the minimum-cost configuration of a residue on a full 6D grid.

Each atom is a part, and its pose is three Euler angles and a position. A part's z axis lies along
the bond from its parent, so the last angle is the rotation about that bond. The deformation cost of
a connection is a weighted 1-norm, so one generalised distance transform gives a child's best cost
for every pose of its parent (Felzenszwalb and Huttenlocher).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Sequence

import numpy as np

from ..backend.kernels import Array
from ..imaging.poses import convert_eulers_to_rotations, convert_rotations_to_eulers
from .atom_tree import get_side_chain_tree, normalize_vectors
from .density import Density
from .protein import CA, OXYGEN, C, build_ideal_residue

_IS_PERIODIC = (True, False, True, False, False, False)  # by pose axis
_STEP_COST = 12.0  # nats per grid step on every axis, except rotation about a rotatable bond


@dataclass(frozen=True)
class Part:
    """An atom of a pictorial structure, and its connection to its parent.

    Attributes
    ----------
    parent_index
        The index of an earlier part, or -1 for the root.
    offset, rotation
        The ideal position (3,) in Å and orientation (3, 3), in the parent's frame.
    weights
        (6,) the deformation cost per grid step on each pose axis.
    """

    parent_index: int
    offset: Array
    rotation: Array
    weights: Array


@dataclass(frozen=True)
class PoseGrid:
    """The discretisation of poses: a grid of Euler angles times a cube of positions.

    Attributes
    ----------
    center
        (3,) the centre of every part's cube in Å.
    root_half_width
        The half-width of the root's cube in steps. A child's cube is larger by its bond length.
    spacing
        The step of the positions in Å.
    angle_counts
        The number of samples of each Euler angle.
    """

    center: Array
    root_half_width: int
    spacing: float = 0.6
    angle_counts: tuple[int, int, int] = (10, 6, 10)

    @property
    def rotations(self) -> Array:
        """(O, 3, 3) the O orientations, with the second angle at the centres of its bins."""
        eulers = np.indices(self.angle_counts).reshape(3, -1).T + np.array([0, 0.5, 0])
        return convert_eulers_to_rotations(eulers * [360, 180, 360] / self.angle_counts)

    def get_positions(self, half_width: int) -> Array:
        """Return the coordinates (W, W, W, 3) of a cube of W = 2 × `half_width` + 1 steps."""
        steps = np.moveaxis(np.indices([2 * half_width + 1] * 3), 0, -1) - half_width
        return self.center + self.spacing * steps

    def compute_ideal_poses(self, part: Part) -> tuple[Array, Array]:
        """Return `part`'s angle indices (O, 3) and offset (O, 3) in steps, by parent rotation."""
        degrees = convert_rotations_to_eulers(self.rotations @ part.rotation)
        eulers = degrees * self.angle_counts / [360, 180, 360]
        angles = np.rint(eulers - [0, 0.5, 0]).astype(int)
        angles[:, 1] = np.clip(angles[:, 1], 0, self.angle_counts[1] - 1)
        offsets = np.rint(self.rotations @ part.offset / self.spacing).astype(int)
        return angles % self.angle_counts, offsets

    def compute_half_widths(self, parts: Sequence[Part]) -> list[int]:
        """Return the half-width in steps of each part's cube."""
        half_widths = [self.root_half_width]
        for part in parts[1:]:
            max_offset = int(np.abs(self.compute_ideal_poses(part)[1]).max())
            half_widths.append(half_widths[part.parent_index] + max_offset)
        return half_widths


def create_residue_parts(residue_name: str) -> tuple[list[Part], list[int]]:
    """Return a residue's parts, rooted at CA, and each part's atom index within the residue."""
    tree = get_side_chain_tree(residue_name)
    ideal = build_ideal_residue(residue_name)
    side_chain_parents = tree.reference_atoms[:, 0] + (tree.reference_atoms[:, 0] >= OXYGEN)
    parents = [CA, -1, CA, C, *side_chain_parents]
    rotatable_atoms = {C, *side_chain_parents[tree.rotatable_atoms]}
    atom_indices = [CA, *(atom for atom in range(len(ideal)) if atom != CA)]
    frames, parts = {}, []
    for atom in atom_indices:
        parent = parents[atom]
        bond = ideal[atom] - ideal[parent] if parent >= 0 else np.array([0.0, 0, 1])
        x, z = normalize_vectors(np.cross(bond, [0.3, 0.5, 0.8])), normalize_vectors(bond)
        frames[atom] = np.column_stack([x, np.cross(z, x), z])
        to_parent = frames.get(parent, np.eye(3)).T
        weights = np.full(6, _STEP_COST, np.float32)
        weights[2] = 0 if atom in rotatable_atoms else _STEP_COST
        parent_index = atom_indices.index(parent) if parent >= 0 else -1
        parts.append(Part(parent_index, to_parent @ bond, to_parent @ frames[atom], weights))
    return parts, atom_indices


def estimate_search_bytes(parts: Sequence[Part], grid: PoseGrid) -> float:
    """Return the peak memory of `find_best_configuration`: an array per part, and four more."""
    widths = 2 * np.array(grid.compute_half_widths(parts)) + 1
    sizes = 4 * np.prod(grid.angle_counts) * widths**3
    return float(sizes.sum() + 4 * sizes.max())


def find_best_configuration(
    parts: Sequence[Part], grid: PoseGrid, match_scores: Density, radius: float = np.inf
) -> tuple[Array, float]:
    """Minimise the deformation costs minus the match scores by dynamic programming.

    Returns
    -------
    coordinates
        (P, 3) of the parts, with the root within `radius` Å of the grid's centre.
    cost
        The minimum.
    """
    half_widths = grid.compute_half_widths(parts)
    costs = []
    for half_width in half_widths:
        scores = match_scores.interpolate_at(grid.get_positions(half_width))
        costs.append(np.tile(-scores.astype(np.float32), (*grid.angle_counts, 1, 1, 1)))
    distances = np.linalg.norm(grid.get_positions(grid.root_half_width) - grid.center, axis=-1)
    costs[0][..., distances > radius] = np.inf

    def get_ideal_indices(index: int) -> tuple[Array, Array]:
        """Return the ideal poses of a part, with offsets from its parent's cube to its own."""
        angles, offsets = grid.compute_ideal_poses(parts[index])
        return angles, offsets + half_widths[index] - half_widths[parts[index].parent_index]

    # From the leaves to the root, add each subtree's best cost to every pose of its parent.
    for index, part in list(enumerate(parts))[:0:-1]:
        subtree_costs = compute_distance_transform(costs[index], part.weights)
        width = 2 * half_widths[part.parent_index] + 1
        parent_cubes = costs[part.parent_index].reshape(-1, width, width, width)
        for cube, angles, (x, y, z) in zip(parent_cubes, *get_ideal_indices(index)):
            cube += subtree_costs[tuple(angles)][x : x + width, y : y + width, z : z + width]
    # From the root to the leaves, choose each part's best pose given its parent's.
    poses = [np.unravel_index(costs[0].argmin(), costs[0].shape)]
    for index, part in enumerate(parts[1:], 1):
        angles, offsets = get_ideal_indices(index)
        orientation = np.ravel_multi_index(poses[part.parent_index][:3], grid.angle_counts)
        ideal_pose = *angles[orientation], *(offsets[orientation] + poses[part.parent_index][3:])
        total = costs[index] + _compute_deformation(costs[index].shape, ideal_pose, part.weights)
        poses.append(np.unravel_index(total.argmin(), total.shape))
    steps = np.array(poses)[:, 3:] - np.array(half_widths)[:, None]
    return grid.center + grid.spacing * steps, float(costs[0].min())


def compute_distance_transform(costs: Array, weights: Array) -> Array:
    """Return D(p) = min over q of `costs`(q) + Σ `weights` × |p − q|, for 6D poses p and q."""
    result = costs.copy()
    for axis, (weight, is_periodic) in enumerate(zip(weights, _IS_PERIODIC)):
        slices = np.moveaxis(result, axis, 0)
        length = len(slices)
        # On a periodic axis, each pass wraps around for another half period.
        forward = np.arange(length + is_periodic * length // 2) % length
        for indices in forward, length - 1 - forward:
            for previous, current in zip(indices, indices[1:]):
                np.minimum(slices[current], slices[previous] + weight, out=slices[current])
    return result


def _compute_deformation(shape: Sequence[int], ideal_pose: Sequence[int], weights: Array) -> Array:
    """Return the weighted 1-norm from `ideal_pose` to every pose of a grid of `shape`."""
    terms = []
    for length, index, weight, is_periodic in zip(shape, ideal_pose, weights, _IS_PERIODIC):
        steps = np.abs(np.arange(length, dtype=np.float32) - int(index))
        terms.append(weight * (np.minimum(steps, length - steps) if is_periodic else steps))
    return np.asarray(sum(np.ix_(*terms)))
