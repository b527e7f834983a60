"""The results of a classical job, for display."""

from __future__ import annotations

from typing import NamedTuple

from ...backend.kernels import Array


class ClassicalResults(NamedTuple):
    """Images are (count, y, x), central slices for volumes. Results that a job lacks are empty."""

    averages: Array
    eigenimages: Array
    coordinates: Array  # (N, d)
    labels: Array  # (N,), from 0
    linkage: Array
