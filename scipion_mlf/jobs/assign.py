"""Supervised classification of images from labelled examples."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from ..algorithms.analysis.classical.neighbors import classify_by_extended_neighbors
from ..algorithms.backend.kernels import Array
from ..errors import InputError
from ..io.image_matching import compute_image_keys
from ..io.particles import ParticleTable, match_classes
from ..io.table import format_column
from ..options import AssignOptions
from .classical_context import open_classical_job
from .job_output import Report

_MAX_EXAMPLE_COUNT = 5000  # the run time grows with it


def run(path: Path, options: AssignOptions, output_directory: Path) -> Report:
    with open_classical_job(path, options, output_directory) as job:
        example_classes = _read_example_classes(job.data.table, options)
        is_example = example_classes > 0
        example_count = int(is_example.sum())
        class_numbers, example_labels = np.unique(example_classes[is_example], return_inverse=True)
        if len(class_numbers) < 2 or example_count <= options.neighbours:
            raise InputError(
                f"{options.examples or path}: {example_count} of the images are examples, in "
                f"{len(class_numbers)} classes; pick two classes or more, of the input's images"
            )
        with job.lock_directory():
            features = job.compute_features(options)
            training = _sample_examples(example_labels, np.random.default_rng(options.seed))
            labels = np.zeros(len(features), int)
            labels[is_example] = example_labels
            labels[~is_example] = classify_by_extended_neighbors(
                features[is_example][training],
                example_labels[training],
                features[~is_example],
                options.neighbours,
                job.resources.executor,
            )
            job.write_coordinates(features)
            columns = {"mlfExample": format_column(is_example.astype(int), "d")}
            entries = {"sources": class_numbers.tolist(), "examples": example_count}
            return job.write_results(labels, len(class_numbers), None, columns, **entries)


def _sample_examples(labels: Array, rng: np.random.Generator) -> Array:
    """Return the indices of a stratified sample that has at least one example of each class."""
    order = np.lexsort((rng.random(len(labels)), labels))
    class_starts = np.searchsorted(labels[order], np.arange(labels.max() + 1))
    stride = -(-len(order) // _MAX_EXAMPLE_COUNT)
    return order[np.union1d(class_starts, np.arange(0, len(order), stride))]


def _read_example_classes(table: ParticleTable, options: AssignOptions) -> Array:
    """Return (N,): each row's class number if it is an example, otherwise 0."""
    examples = ParticleTable(options.examples).columns if options.examples else table.columns
    numbers = examples.parse_numbers("rlnClassNumber").astype(int)
    if options.picked:
        numbers *= match_classes(examples, options.picked, "--picked")
    image_keys, example_keys = compute_image_keys([table.columns, examples])
    number_by_key = dict(zip(example_keys, numbers.tolist()))
    return np.array([number_by_key.get(key, 0) for key in image_keys])
