"""The overlap of classifications of the same particles, and their consensus classes."""

from __future__ import annotations

import itertools
import time
from collections import Counter
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from ..algorithms.analysis import partition_metrics
from ..algorithms.backend.kernels import Array
from ..errors import InputError
from ..io.image_matching import ImageKey, compute_image_keys
from ..io.particles import ParticleTable
from ..io.run_identity import compute_file_digest
from ..io.run_lock import lock_output_directory
from ..io.run_report import create_report_header, write_report
from ..io.table import format_column
from ..options import CompareOptions
from ..report.page import render_comparison_page


def run(*runs: Path, options: CompareOptions, output_directory: Path) -> dict[str, Any]:
    start_time = time.perf_counter()
    if len(runs) < 2:
        raise InputError("a comparison needs two runs or more; name another")
    tables = [ParticleTable(run) for run in runs]
    lookups = list(map(_index_rows, compute_image_keys([table.columns for table in tables])))
    common_keys = [key for key in lookups[0] if all(key in lookup for lookup in lookups)]
    if not common_keys:
        raise InputError(f"{runs[-1]}: the runs have no image in common; give runs on one set")
    row_indices = np.array([[lookup[key] for key in common_keys] for lookup in lookups])
    class_numbers, run_labels = zip(*map(_read_labels, tables, row_indices))
    combinations, labels = partition_metrics.find_consensus_classes(np.array(run_labels))
    classes = []
    for label, size in enumerate(np.bincount(labels).tolist()):
        is_disputed = label == len(combinations)
        sources = zip(class_numbers, () if is_disputed else combinations[label])
        classes.append(
            {
                "number": label + 1,
                "particles": size,
                "share": size / len(labels),
                "disputed": is_disputed,
                "sources": [int(numbers[index]) for numbers, index in sources],
            }
        )
    excluded_count = len(set().union(*lookups)) - len(common_keys)
    warning = f"{excluded_count} particles are not in every run, and are left out."
    identity = {"job": options.job, "runs": [compute_file_digest(table.path) for table in tables]}
    with lock_output_directory(output_directory, identity):
        columns = {"rlnClassNumber": format_column(labels + 1, "d"), "mlfLineage": []}
        common_rows = tables[0].select_rows(row_indices[0])
        common_rows.write_star(output_directory / "particles.star", None, 0, columns)
        report = {
            **create_report_header(options, tables[0].path, start_time),
            "runs": [
                {"input": str(run), "classes": numbers.tolist()}
                for run, numbers in zip(runs, class_numbers)
            ],
            "particles": len(common_keys),
            "warnings": [warning] if excluded_count else [],
            "pairs": list(_compare_pairs(run_labels)),
            "classes": classes,
        }
        write_report(output_directory, report, render_comparison_page(report))
    return report


def _read_labels(table: ParticleTable, row_indices: Array) -> tuple[Array, Array]:
    """Return the distinct class numbers of these rows, and each row's index into them."""
    numbers = table.columns.parse_numbers("rlnClassNumber")[row_indices]
    return np.unique(numbers.astype(int), return_inverse=True)


def _compare_pairs(run_labels: Sequence[Array]) -> Iterator[dict[str, Any]]:
    for first, second in itertools.combinations(range(len(run_labels)), 2):
        counts = partition_metrics.compute_contingency_table(run_labels[first], run_labels[second])
        yield {
            "runs": [first + 1, second + 1],
            "overlap": counts.tolist(),
            "agreement": partition_metrics.compute_matched_accuracy(counts),
            "adjusted_rand": partition_metrics.compute_adjusted_rand_index(counts),
        }


def _index_rows(keys: list[ImageKey]) -> dict[tuple[ImageKey, int], int]:
    """Map each image, and which copy of that image it is, to its row index."""
    copy_counts: Counter[ImageKey] = Counter()
    row_indices = {}
    for row_index, key in enumerate(keys):
        copy_counts[key] += 1
        row_indices[key, copy_counts[key]] = row_index
    return row_indices
