"""Beam search for a residue or a short peptide in a region of a map.

The search starts at the sequence's largest residue, the anchor, and adds one peptide unit or side
chain per step. Only the best partial models are retained, so memory does not depend on the size of
the six-dimensional pose space.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Iterator, NamedTuple, Sequence

import numpy as np
from scipy.spatial import KDTree

from ..backend.executor import Executor
from ..backend.kernels import Array, in_batches
from ..imaging.poses import create_in_plane_rotations, create_uniform_views
from .atom_tree import get_peptide_tree, get_side_chain_tree
from .density import Density
from .protein import CA, CB, OXYGEN, Protein
from .restraints import refine_coordinates
from .torsion_search import NO_CLASH_ATOMS, ClashAtoms, fit_conformers, get_atom_types

_SITE_SPACING = 0.7  # Å
_SITE_THRESHOLD = 0.6  # fraction of the 99th percentile of the match scores
_ROTATIONS = (
    create_uniform_views(64)[:, None] @ create_in_plane_rotations(np.arange(0, 360, 24))
).reshape(-1, 3, 3)
_POSES_PER_SITE = 5
_MAX_SEED_COUNT = 30_000
_SITES_PER_BATCH, _SITES_PER_CHUNK = 256, 32_768
# The σ of a root's rotation in radians and translation in Å. Seeds come from a coarse grid.
_SEED_ROOT_SIGMAS, _ROOT_SIGMAS = (0.3, 0.4), (0.15, 0.25)
_DUPLICATE_RMSD = 0.5  # Å between partial models
_MIN_BEAM_WIDTH, _MAX_BEAM_WIDTH = 30, 1000
_MIN_REFINED_COUNT = 15
_MAX_MODELS_PER_SEED = 3  # prevents the variants of a few seeds from filling the beam
_MASK_RADIUS = 2.2  # Å around a hit's atoms, within which it is correlated with the map
_MIN_HIT_SEPARATION = 2.0  # Å, as the mean distance between corresponding C-alphas


class Hit(NamedTuple):
    """A refined model of the sequence, and its correlation with the map."""

    correlation: float
    protein: Protein


@dataclass(frozen=True)
class _PartialModel:
    """An entry of the beam.

    Attributes
    ----------
    seed_index
        Identifies the initial anchor pose from which it descends.
    residues
        The coordinates built so far (N, CA, C, O, side chain) by sequence index. The indices -1 and
        len(sequence) are the flanking residues.
    """

    seed_index: int
    cost: float
    residues: dict[int, Array]

    def extend_with(self, residues: dict[int, Array], total_cost: float) -> _PartialModel:
        return _PartialModel(self.seed_index, total_cost, {**self.residues, **residues})


def search_sequence(
    sequence: Sequence[str],
    match_scores: Density,
    density: Density,
    sites: Array,
    executor: Executor,
) -> list[Hit]:
    """Return the distinct hits, in order of decreasing correlation with `density`.

    Parameters
    ----------
    sequence
        Three-letter residue names.
    sites
        (S, 3) candidate coordinates in Å of the anchor's C-alpha.
    """
    anchor = int(np.argmax([len(get_side_chain_tree(name).atom_names) for name in sequence]))
    beam = _create_seeds(match_scores, sites, anchor, sequence[anchor], executor)
    width = int(np.clip(len(beam) // 15, _MIN_BEAM_WIDTH, _MAX_BEAM_WIDTH))
    # The anchor's peptide units come first, as they distinguish backbone from side-chain density.
    steps = [partial(_add_peptide_unit, match_scores, anchor, forward) for forward in (True, False)]
    steps.append(partial(_add_side_chain, match_scores, sequence[anchor], anchor))
    for index in (*range(anchor + 1, len(sequence)), *range(anchor - 1, -1, -1)):
        steps.append(partial(_add_side_chain, match_scores, sequence[index], index))
        steps.append(partial(_add_peptide_unit, match_scores, index, index > anchor))
    for step_index, step in enumerate(steps):
        extended = [model for models in executor.map_to_list(step, beam) for model in models]
        beam = _prune_beam(extended, max(6 * width // (3 + step_index), _MIN_BEAM_WIDTH))

    def finalize_model(model: _PartialModel) -> Hit:
        indices = np.arange(len(sequence))
        coordinates = np.vstack([model.residues[index] for index in indices])
        flanking_atoms = np.vstack([model.residues[-1], model.residues[len(sequence)]])
        protein = Protein(list(sequence), coordinates, indices < indices[-1])
        return refine_hit(protein, match_scores, density, flanking_atoms)

    hits = executor.map_to_list(finalize_model, beam[: _MIN_REFINED_COUNT + width // 8])
    return list(_remove_duplicate_hits(sorted(hits, key=lambda hit: -hit.correlation)))


def find_dense_sites(
    match_scores: Density, corners: Array, sphere: Sequence[float] | None, max_count: int
) -> Array:
    """Return the grid points (S, 3) with a high match score, stopping once S > `max_count`.

    They lie between `corners` (2, 3), and in `sphere` (x, y, z, radius) if it is given, all in Å.
    """
    axes = [np.arange(low, high + 1e-6, _SITE_SPACING) for low, high in corners.T]
    # Points outside the grid are excluded, because interpolation would repeat its edge values.
    upper_bounds = match_scores.origin + match_scores.spacing * np.array(match_scores.values.shape)
    bounds = zip(axes, match_scores.origin, upper_bounds)
    x, y, z = (axis[(low <= axis) & (axis <= high)] for axis, low, high in bounds)
    threshold = _SITE_THRESHOLD * np.quantile(match_scores.values[::2, ::2, ::2], 0.99)
    points = np.stack(np.meshgrid(0, y, z), axis=-1).reshape(-1, 3)
    sites = np.empty((0, 3))
    for section_x in x:
        points[:, 0] = section_x
        is_site = match_scores.interpolate_at(points) > threshold
        if sphere:
            is_site &= np.linalg.norm(points - sphere[:3], axis=1) <= sphere[3] + 0.4
        sites = np.vstack([sites, points[is_site]])
        if len(sites) > max_count:
            break
    return sites


def refine_hit(
    protein: Protein,
    match_scores: Density,
    density: Density,
    flanking_atoms: Array = NO_CLASH_ATOMS.coordinates,
) -> Hit:
    """Refine `protein` in place, and correlate a map of Gaussian atoms with `density` around it.

    The best of three atom widths is used. Unexplained density lowers the correlation, which
    penalises a side chain in the density of a larger one. `flanking_atoms` (F, 3) are included in
    the calculated map, to explain the continuation of the backbone.
    """
    no_reference = np.full(protein.coordinates.shape, np.nan)
    refine_coordinates(protein, match_scores, protein.has_coordinates, no_reference)
    offsets = np.mgrid[-3:4, -3:4, -3:4].reshape(3, -1).T
    offsets = offsets[np.linalg.norm(offsets, axis=1) * _SITE_SPACING < _MASK_RADIUS]
    voxels = np.rint(protein.coordinates / _SITE_SPACING)[:, None] + offsets
    points = _SITE_SPACING * np.unique(voxels.reshape(-1, 3), axis=0)
    squared = np.sum(
        (points[:, None] - np.vstack([protein.coordinates, flanking_atoms])) ** 2, axis=2
    )
    calculated = [np.exp(squared / (-2 * sigma**2)).sum(axis=1) for sigma in (0.55, 0.75, 1.0)]
    correlations = np.nan_to_num(np.corrcoef(density.interpolate_at(points), calculated)[0, 1:])
    return Hit(float(correlations.max()), protein)


def _create_seeds(
    match_scores: Density, sites: Array, anchor: int, residue_name: str, executor: Executor
) -> list[_PartialModel]:
    """Return the best distinct poses of the anchor's N, CA and C, scored together with its CB."""
    tree = get_side_chain_tree("GLY" if residue_name == "GLY" else "ALA")
    rotated = tree.build_coordinates() @ _ROTATIONS.swapaxes(1, 2)

    def score_sites(batch: Array) -> tuple[Array, Array]:
        scores = match_scores.interpolate_at(batch[:, None, None] + rotated).sum(axis=2)
        best_indices = np.argpartition(-scores, _POSES_PER_SITE, axis=1)[:, :_POSES_PER_SITE]
        roots = batch[:, None, None] + rotated[best_indices, :OXYGEN]
        return roots.reshape(-1, 3, 3), np.take_along_axis(scores, best_indices, 1).ravel()

    # Only the best poses are retained, so memory does not grow with the number of sites.
    roots, scores = np.empty((0, 3, 3)), np.empty(0)
    for chunk in in_batches(sites, _SITES_PER_CHUNK):
        results = [
            (roots, scores),
            *executor.map_to_list(score_sites, in_batches(chunk, _SITES_PER_BATCH)),
        ]
        roots, scores = map(np.concatenate, zip(*results))
        best_indices = np.argsort(-scores, kind="stable")[:_MAX_SEED_COUNT]
        roots, scores = roots[best_indices], scores[best_indices]
    fit = partial(fit_conformers, tree, match_scores=match_scores, root_sigmas=_SEED_ROOT_SIGMAS)
    seeds = [
        _PartialModel(seed_index, costs[0], {anchor: conformers[0, :OXYGEN]})
        for seed_index, (conformers, costs) in enumerate(executor.map_to_list(fit, roots))
    ]
    return _prune_beam(seeds, len(seeds))


def _add_peptide_unit(
    match_scores: Density, index: int, forward: bool, model: _PartialModel
) -> list[_PartialModel]:
    """Extend `model` from residue `index` to the next or previous one, in the three best ways."""
    root = model.residues[index][:OXYGEN]
    clash_atoms = _get_clash_atoms(model, index)
    tree = get_peptide_tree(forward)
    conformers, costs = fit_conformers(tree, root, match_scores, clash_atoms, 8, _ROOT_SIGMAS)
    # The cost of `model` already includes the match scores of the root.
    costs += match_scores.interpolate_at(conformers[:, :OXYGEN]).sum(axis=1)
    extended = []
    for atoms, cost in zip(conformers, costs):
        if forward:  # The rows after the root are +N, O, +CA, +C and +CB.
            current = np.vstack([root, atoms[4], model.residues[index][CB:]])
            residues = {index: current, index + 1: atoms[[3, 5, 6]]}
        else:  # They are -C, -CA, -O, -N and -CB.
            residues = {index - 1: atoms[[6, 4, 3, 5]]}
        extended.append(model.extend_with(residues, model.cost + cost))
    return _prune_beam(extended, 3)


def _add_side_chain(
    match_scores: Density, residue_name: str, index: int, model: _PartialModel
) -> list[_PartialModel]:
    """Extend `model` with each of the three best side chains of residue `index`."""
    root = model.residues[index][:OXYGEN]
    clash_atoms = NO_CLASH_ATOMS if residue_name == "PRO" else _get_clash_atoms(model, index)
    tree = get_side_chain_tree(residue_name)
    conformers, costs = fit_conformers(tree, root, match_scores, clash_atoms, 10, _ROOT_SIGMAS)
    oxygen = np.vstack([model.residues[index], np.full(3, np.nan)])[OXYGEN]  # NaN if not yet built
    # The root has moved and is scored in `costs`, so its previous scores are cancelled.
    costs = model.cost + costs + match_scores.interpolate_at(root).sum()
    return [
        model.extend_with({index: np.insert(atoms, OXYGEN, oxygen, axis=0)}, cost)
        for atoms, cost in zip(conformers[:3], costs)
    ]


def _get_clash_atoms(model: _PartialModel, index: int) -> ClashAtoms:
    """Return the atoms of `model` except the root of residue `index`.

    All are typed as oxygen, whose short contact distances suit atoms that are few bonds apart.
    """
    atoms = np.vstack([atoms[OXYGEN * (key == index) :] for key, atoms in model.residues.items()])
    atoms = atoms[~np.isnan(atoms[:, 0])]
    return ClashAtoms(atoms, get_atom_types("O" * len(atoms)), np.full(len(atoms), 2.0))


def _prune_beam(beam: list[_PartialModel], width: int) -> list[_PartialModel]:
    """Return up to `width` models of lowest cost, suppressing near-duplicates of better ones."""
    beam = sorted(beam, key=lambda model: model.cost)[: 6 * width]
    states = np.nan_to_num([np.vstack(list(model.residues.values())).ravel() for model in beam])
    tree = KDTree(states)
    radius = _DUPLICATE_RMSD * np.sqrt(min(states.shape[1] / 3, 6))
    is_distinct = np.ones(len(beam), bool)
    retained: list[_PartialModel] = []
    seed_counts: Counter[int] = Counter()
    for index, model in enumerate(beam):
        if is_distinct[index] and seed_counts[model.seed_index] < _MAX_MODELS_PER_SEED:
            seed_counts[model.seed_index] += 1
            is_distinct[tree.query_ball_point(states[index], radius)] = False
            retained.append(model)
            if len(retained) == width:
                break
    return retained


def _remove_duplicate_hits(hits: list[Hit]) -> Iterator[Hit]:
    """Yield each hit whose C-alphas are separated from those of all hits yielded before it."""
    traces: list[Array] = []
    for hit in hits:
        ca = hit.protein.coordinates[hit.protein.index_in_residue == CA]
        if all(np.linalg.norm(ca - other, axis=1).mean() > _MIN_HIT_SEPARATION for other in traces):
            traces.append(ca)
            yield hit
