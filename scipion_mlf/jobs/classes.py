"""The particle tables of a job that assigns classes."""

from __future__ import annotations

import numpy as np

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.poses import Poses
from ..io.files import write_array
from ..io.star import write_star
from ..io.table import format_column
from .job_input import Columns, JobInput
from .job_output import JobOutput


def write_classes(
    data: JobInput,
    output: JobOutput,
    posteriors: Array,
    poses: Poses | None,
    extra_columns: Columns,
) -> list[str]:
    """Write `posteriors` (N, K), particles.star and a table for each class.

    Returns the lineages of the classes that --from-class selected from earlier runs.
    """
    write_array(output.directory / "posteriors.npy", posteriors)
    table, labels = data.table, posteriors.argmax(axis=1)
    class_numbers = format_column(labels + 1, "d")
    parents: list[str] = []
    if output.options.from_class:
        label = "mlfLineage" if "mlfLineage" in table.columns else "rlnClassNumber"
        parents = table.columns.get_strings(label)
    columns = {
        "rlnClassNumber": class_numbers,
        "mlfLineage": list(map("/".join, zip(parents, class_numbers))) or class_numbers,
        **extra_columns,
    }
    blocks = output.write_particles(data, poses, columns)
    for stale_path in output.directory.glob("class_???.star"):
        stale_path.unlink()
    # One sort makes each class a range of rows, which is much faster than a selection per class.
    sorted_rows = blocks[table.block_name][np.argsort(labels, kind="stable")]
    for number, rows in enumerate(sorted_rows.split_rows(np.bincount(labels).tolist()), 1):
        if len(rows):
            path = output.directory / f"class_{number:03d}.star"
            write_star(path, {**blocks, table.block_name: rows})
    return sorted(set(parents))
