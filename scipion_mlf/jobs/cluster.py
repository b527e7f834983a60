"""Clustering of aligned images, volumes or coordinates, optionally alternated with alignment."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..algorithms.analysis.classical import clustering
from ..algorithms.analysis.classical.clustering import Dendrogram
from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.poses import Poses
from ..errors import InputError
from ..io.files import replace_atomically
from ..io.results import TREE_FILE
from ..options import ClusterOptions
from .classical_context import ClassicalJob, open_classical_job
from .job_output import Report

_INITIAL_ALIGNMENT_ITERATIONS = 6


def run(path: Path, options: ClusterOptions, output_directory: Path) -> Report:
    with open_classical_job(path, options, output_directory) as job:
        if options.rounds and job.data.particles.dimensions == 3:
            raise InputError(f"{path}: volumes cannot be aligned here; leave --rounds out")
        with job.lock_directory():
            poses = _align_to_clusters(job, options) if options.rounds else None
            features = job.compute_features(options, poses)
            labels, tree = _cluster_features(
                features, options, _load_dendrogram(job.source_run, options)
            )
            job.write_coordinates(features)
            if tree and job.output.is_root:
                with replace_atomically(output_directory / TREE_FILE) as temporary_path:
                    np.savez(temporary_path, linkage=tree.linkage, leaf=tree.leaf)
            return job.write_results(labels, options.classes, poses)


def _align_to_clusters(job: ClassicalJob, options: ClusterOptions) -> Poses:
    """Alternate multi-reference alignment with MSA and clustering."""
    _, poses = job.aligner.align_reference_free(_INITIAL_ALIGNMENT_ITERATIONS)
    for round_number in range(1, options.rounds):
        labels, _ = _cluster_features(job.compute_features(options, poses), options, None)
        labels = job.resources.executor.broadcast_from_root(labels)
        averages = job.aligner.compute_averages(labels, poses, options.classes)
        poses = job.aligner.align_images(averages, poses, round_number)[1]
    return poses


def _cluster_features(
    features: Array, options: ClusterOptions, tree: Dendrogram | None
) -> tuple[Array, Dendrogram | None]:
    """Return labels (N,) in order of class size and, for Ward's method, the dendrogram."""
    if options.method == "ward":
        tree = tree or clustering.build_ward_dendrogram(features, options.seed)
        labels = clustering.refine_partition(features, tree.cut_tree(options.classes))
        return clustering.relabel_by_size(labels), tree
    is_kmeans = options.method == "kmeans"
    cluster = clustering.cluster_by_kmeans if is_kmeans else clustering.cluster_by_bisection
    return clustering.relabel_by_size(cluster(features, options.classes, options.seed)), None


def _load_dendrogram(source_run: Path | None, options: ClusterOptions) -> Dendrogram | None:
    """Return the source run's dendrogram, if the options leave its features unchanged."""
    is_changed = options.rounds or options.eigenimages or options.leave_out or options.from_class
    if is_changed or not source_run or not (source_run / TREE_FILE).exists():
        return None
    with np.load(source_run / TREE_FILE) as arrays:
        return Dendrogram(linkage=arrays["linkage"], leaf=arrays["leaf"])
