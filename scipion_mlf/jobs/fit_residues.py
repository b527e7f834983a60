"""Build a model's missing atoms into a map, or search a map for a residue or a peptide."""

from __future__ import annotations

import logging
import time
from math import ceil
from pathlib import Path
from typing import Any, Dict, List, NamedTuple, Tuple

import gemmi
import numpy as np

from ..algorithms.backend.executor import Executor, create_executor
from ..algorithms.backend.kernels import Array
from ..algorithms.model_fitting import pictorial
from ..algorithms.model_fitting.beam_search import (
    Hit,
    find_dense_sites,
    refine_hit,
    search_sequence,
)
from ..algorithms.model_fitting.building import measure_side_chain_density, rebuild_residues
from ..algorithms.model_fitting.density import TEMPLATE_COUNT, Density
from ..algorithms.model_fitting.protein import CA, CB, Protein, get_atom_names
from ..algorithms.model_fitting.validation import (
    compute_q_scores,
    find_clashes,
    find_rotamer_outliers,
)
from ..errors import InputError
from ..io.density import MapFile
from ..io.models import ModelFile, write_hits
from ..io.run_identity import compute_file_digest, compute_run_identity
from ..io.run_lock import lock_output_directory
from ..io.run_report import create_report_header, write_report
from ..options import FitResiduesOptions
from ..ranks import Communicator
from ..report.residues import render_residue_fit_page
from ..report.summaries import format_residue_caption
from .resources import get_resource_limits

log = logging.getLogger(__name__)

_TRAINING_MARGIN = 3  # Å
_REGION_MARGIN = 9  # Å: the longest side chain, and the density around its end
_RESIDUE_LENGTH = 3.8  # Å between consecutive C-alphas
# A supported side chain's mean and minimum density, relative to that of the backbone.
_MIN_MEAN_DENSITY, _MIN_ATOM_DENSITY = 0.35, 0.15
_MIN_MODEL_CONTRAST = 0.5  # standard deviations of the map, at the model's atoms
_PANEL_COUNT = 6  # of residues or hits drawn in the report
_MAX_SITE_COUNT = 500_000

# Upper bounds on the measured resident memory, in bytes.
_LIBRARY_BYTES = 0.36e9  # including the compilation of the kernels
_BYTES_PER_REGION_VOXEL = 28
_BYTES_PER_FILE_ATOM = 2500
_BYTES_PER_PROTEIN_ATOM = 2500
_BYTES_PER_TRAINING_ATOM = 7000
_TRAINING_LIBRARY_BYTES = 0.06e9
_SEARCH_BYTES = 0.1e9
_BYTES_PER_SEARCH_THREAD, _BYTES_PER_BUILD_THREAD = 0.045e9, 0.003e9

# The job's keys of report.json, and the caption, coordinates and density of each figure panel.
_Summary = Tuple[Dict[str, Any], List[Tuple[str, Array, Density]]]


class _Inputs(NamedTuple):
    """The input files. The maps' voxels have not been read yet."""

    map_file: MapFile
    model: ModelFile | None
    training: tuple[MapFile, Array] | None  # the training map, and its model's atoms (A, 3)


class _Target(NamedTuple):
    """The validated density into which residues are fitted."""

    density: Density  # normalised if the job is a search
    match_scores: Density
    sites: Array  # (S, 3) start positions of a search in Å


def run(path: Path, options: FitResiduesOptions, output_directory: Path) -> dict[str, Any]:
    """Run `fit-residues` on the map at `path`; write the outputs and return the report."""
    start_time = time.perf_counter()
    inputs = _read_inputs(MapFile(path, options.get_column_labels()), options)
    thread_count = _choose_thread_count(inputs, options)
    target = _prepare_target(inputs, options)
    identity = compute_run_identity(options, map=compute_file_digest(path))
    with create_executor(thread_count, Communicator()) as executor, lock_output_directory(
        output_directory, identity
    ):
        if inputs.model:
            results, panels = _complete_model(inputs.model, target, executor)
            inputs.model.write(output_directory)
        else:
            hits = _search_target(target, options, executor)
            write_hits([hit.protein for hit in hits], output_directory, inputs.map_file)
            results, panels = _summarize_hits(hits, target.density)
        report = {**create_report_header(options, path, start_time), **results}
        write_report(output_directory, report, render_residue_fit_page(report, panels))
    return report


def _read_inputs(map_file: MapFile, options: FitResiduesOptions) -> _Inputs:
    model = ModelFile(options.model) if options.model else None
    training = None
    if options.training_map and options.training_model:
        protein = ModelFile(options.training_model).protein
        atoms = protein.coordinates[protein.has_coordinates]
        if len(atoms) < TEMPLATE_COUNT:
            raise InputError(
                f"{options.training_model}: has {len(atoms)} protein atoms; give a "
                f"--training-model with at least {TEMPLATE_COUNT}"
            )
        training = MapFile(options.training_map, options.get_column_labels()), atoms
    return _Inputs(map_file, model, training)


def _get_region(inputs: _Inputs, options: FitResiduesOptions) -> tuple[Array, float]:
    """Return the backbone or the search box's corners (N, 3), and the margin around them in Å."""
    if inputs.model:
        protein = inputs.model.protein
        return protein.coordinates[
            protein.has_coordinates & (protein.index_in_residue < CB)
        ], _REGION_MARGIN
    corners = inputs.map_file.corners
    if options.sphere:
        corners = np.array(options.sphere[:3]) + np.array([[-1], [1]]) * options.sphere[3]
    return corners, _REGION_MARGIN + _RESIDUE_LENGTH * len(_get_sequence(options))


def _get_sequence(options: FitResiduesOptions) -> list[str]:
    return gemmi.expand_one_letter_sequence(options.sequence or "", gemmi.ResidueKind.AA)


def _get_pose_grid(options: FitResiduesOptions) -> pictorial.PoseGrid:
    assert options.sphere
    *center, radius = options.sphere
    return pictorial.PoseGrid(np.array(center), int(radius / pictorial.PoseGrid.spacing))


def _estimate_bytes(inputs: _Inputs, options: FitResiduesOptions) -> tuple[float, float]:
    """Return the peak memory without the threads, and the memory per thread."""

    def estimate_map_bytes(file: MapFile, points: Array, margin: float) -> float:
        voxel_count = float(np.prod(file.plan_region(points, margin)[1]))
        return max(file.peak_read_bytes, file.grid_bytes + _BYTES_PER_REGION_VOXEL * voxel_count)

    total = _LIBRARY_BYTES + estimate_map_bytes(inputs.map_file, *_get_region(inputs, options))
    if inputs.training:
        total += _TRAINING_LIBRARY_BYTES + _BYTES_PER_TRAINING_ATOM * len(inputs.training[1])
        total += estimate_map_bytes(*inputs.training, _TRAINING_MARGIN)
    if inputs.model:
        total += _BYTES_PER_FILE_ATOM * inputs.model.atom_count
        total += _BYTES_PER_PROTEIN_ATOM * len(inputs.model.protein.coordinates)
        return total, _BYTES_PER_BUILD_THREAD
    if options.search == "exhaustive":
        parts = pictorial.create_residue_parts(_get_sequence(options)[0])[0]
        return total + pictorial.estimate_search_bytes(parts, _get_pose_grid(options)), 0
    return total + _SEARCH_BYTES, _BYTES_PER_SEARCH_THREAD


def _choose_thread_count(inputs: _Inputs, options: FitResiduesOptions) -> int:
    """Return the largest thread count within the memory limit; raise InputError if none is."""
    requested_count, limit_gigabytes = get_resource_limits(options, Communicator())
    fixed_bytes, thread_bytes = _estimate_bytes(inputs, options)
    for thread_count in range(requested_count, 0, -1):
        required_gigabytes = (fixed_bytes + thread_count * thread_bytes) / 1e9
        if required_gigabytes <= limit_gigabytes:
            if thread_count < requested_count:
                log.info(f"Reduced the thread count to {thread_count} for {limit_gigabytes:g} GB.")
            return thread_count
    raise InputError(
        f"{inputs.map_file.path}: this job needs about {ceil(100 * required_gigabytes) / 100:g} "
        f"GB, not {limit_gigabytes:g}; give a larger --memory, a cropped map, or a smaller "
        f"{'--model' if inputs.model else '--sphere'}"
    )


def _prepare_target(inputs: _Inputs, options: FitResiduesOptions) -> _Target:
    """Read the maps and compute the match scores. No later step rejects the input."""
    map_file = inputs.map_file
    points, margin = _get_region(inputs, options)
    density = feature_map = map_file.resample_region(points, margin)
    if inputs.model:
        _require_model_in_density(density, points, options.model, map_file)
    if inputs.training:
        training_map, atoms = inputs.training
        training = training_map.resample_region(atoms, _TRAINING_MARGIN)
        _require_model_in_density(training, atoms, options.training_model, training_map)
        with create_executor(1, Communicator()):  # the sums of k-means depend on the thread count
            templates = training.normalize_values(atoms).learn_templates(atoms, options.seed)
        feature_map = density.normalize_values().compute_template_similarity(templates)
    if inputs.model:
        inputs.model.protein.symmetry_operators = map_file.find_symmetry_operators(points)
        return _Target(density, feature_map.compute_match_scores(points), np.empty((0, 3)))
    feature_map = feature_map.equalize_local_contrast()
    match_scores = feature_map.compute_match_scores()
    sites = find_dense_sites(match_scores, points, options.sphere, _MAX_SITE_COUNT)
    if not len(sites):
        low, high = (", ".join(f"{value:.1f}" for value in corner) for corner in map_file.corners)
        raise InputError(
            f"{map_file.path}: has no density in the search region (the map spans {low} to {high} "
            "Å); move or widen the --sphere"
        )
    if len(sites) > _MAX_SITE_COUNT:
        raise InputError(
            f"{map_file.path}: has over {_MAX_SITE_COUNT:,} dense grid points to search; "
            "give a smaller --sphere"
        )
    return _Target(density.normalize_values(), match_scores, sites)


def _require_model_in_density(
    density: Density, atoms: Array, model_path: Path | None, map_file: MapFile
) -> None:
    """Raise InputError unless the median density at `atoms` (A, 3) exceeds the background."""
    sample = density.values[::2, ::2, ::2]
    # In float32, so that rounding gives no contrast in a region of constant value.
    contrast = np.median(density.interpolate_at(atoms).astype(sample.dtype)) - np.median(sample)
    if contrast <= _MIN_MODEL_CONTRAST * sample.std():
        raise InputError(
            f"{model_path}: does not lie in the density of {map_file.path}; fit it into the map, "
            "and check the map's origin, voxel size and contrast"
        )


def _complete_model(model: ModelFile, target: _Target, executor: Executor) -> _Summary:
    """Rebuild the incomplete residues of `model`, and score all its residues."""
    protein = model.protein
    confidence = rebuild_residues(protein, target.match_scores, executor)
    density = target.density.normalize_values(protein.coordinates[protein.index_in_residue < CB])
    means, minima = measure_side_chain_density(protein, density)
    is_supported = (means > _MIN_MEAN_DENSITY) & (minima > _MIN_ATOM_DENSITY)
    q_scores = compute_q_scores(protein.coordinates, density)
    residue_q_scores = np.bincount(protein.residue_indices, q_scores) / np.diff(
        protein.residue_offsets
    )
    is_rotamer_outlier = find_rotamer_outliers(protein)
    entries = [
        {
            "chain": chain_name,
            "number": residue_number,
            "name": protein.residue_names[index],
            "built": bool(model.is_incomplete[index]),
            "score": round(means[index], 3),
            "weakest": round(minima[index], 3),
            "certainty": round(confidence[index], 3) if model.is_incomplete[index] else None,
            "supported": bool(is_supported[index]),
            "q_score": round(float(residue_q_scores[index]), 3),
            "rotamer_outlier": bool(is_rotamer_outlier[index]),
        }
        for index, (chain_name, residue_number) in enumerate(model.residue_ids)
    ]
    # The panels show large residues at evenly spaced ranks, from the best score to the worst.
    ranked = [
        index for index in np.argsort(-means) if len(protein.get_residue_coordinates(index)) > 7
    ]
    ranks = np.unique(np.linspace(0, len(ranked) - 1, _PANEL_COUNT).astype(int))[: len(ranked)]
    indices = [ranked[rank] for rank in ranks]
    panels = [
        (format_residue_caption(entries[index]), protein.get_residue_coordinates(index), density)
        for index in indices
    ]
    validation = {"q_score": round(float(q_scores.mean()), 3), "clashes": _list_clashes(model)}
    return {"residues": entries, **validation}, panels


def _list_clashes(model: ModelFile) -> list[dict[str, Any]]:
    """Return the report's entry for each clash, with atoms named as in "LYS A3 NZ"."""
    protein = model.protein

    def format_atom(atom_index: int) -> str:
        index = protein.residue_indices[atom_index]
        name, (chain_name, number) = protein.residue_names[index], model.residue_ids[index]
        atom_name = get_atom_names(name)[protein.index_in_residue[atom_index]]
        return f"{name} {chain_name}{number} {atom_name}"

    return [
        {"atoms": list(map(format_atom, pair)), "overlap": round(float(overlap), 2)}
        for pair, overlap in zip(*find_clashes(protein))
    ]


def _summarize_hits(hits: list[Hit], density: Density) -> _Summary:
    entries = [
        {
            "score": round(hit.correlation, 3),
            "alpha": hit.protein.coordinates[CA].round(2).tolist(),
            "q_score": round(float(compute_q_scores(hit.protein.coordinates, density).mean()), 3),
        }
        for hit in hits
    ]
    panels = [
        (f"{rank}: {hit.correlation:.2f}", hit.protein.coordinates, density)
        for rank, hit in enumerate(hits[:_PANEL_COUNT], 1)
    ]
    return {"hits": entries}, panels


def find_hits(map_file: MapFile, options: FitResiduesOptions, executor: Executor) -> list[Hit]:
    """Search an open map for `options.sequence`; return the hits, best first, without writing."""
    target = _prepare_target(_read_inputs(map_file, options), options)
    return _search_target(target, options, executor)


def _search_target(target: _Target, options: FitResiduesOptions, executor: Executor) -> list[Hit]:
    sequence = _get_sequence(options)
    density, match_scores, sites = target
    if options.sphere and options.search == "exhaustive":
        parts, atom_indices = pictorial.create_residue_parts(sequence[0])
        coordinates, _ = pictorial.find_best_configuration(
            parts, _get_pose_grid(options), match_scores, options.sphere[3]
        )
        protein = Protein(sequence, coordinates[np.argsort(atom_indices)], np.zeros(1, bool))
        return [refine_hit(protein, match_scores, density)]
    return search_sequence(sequence, match_scores, density, sites, executor)[: options.hits]
