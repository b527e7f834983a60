"""The figures of the variance and covariance jobs in Scipion's viewers."""

from __future__ import annotations

from typing import Sequence

import numpy as np
from matplotlib.figure import Figure

from ..algorithms.analysis.variability.covariance import CovarianceResults
from ..algorithms.backend.kernels import Array
from . import figures, thumbnails
from .covariance_charts import create_component_charts
from .summaries import Report

_MAX_EIGENVOLUME_ROWS = 8
_SERIES_ROW_COUNT = 5
_EIGENVOLUME_THRESHOLD = 0.2  # fraction of the peak amplitude below which no colour is drawn


def plot_variance_sections(
    report: Report, mean_map: Array, variance: Array, significance: Array
) -> Figure:
    """Show the significant variance and the variance map, sliced through the highest peak.

    The maps are centred (N, N, N), and `significance` is in standard errors.
    """
    voxel = np.unravel_index(significance.argmax(), mean_map.shape) if report["peaks"] else None
    rows = [
        thumbnails.render_overlay(mean_map, np.maximum(significance, 0), report["level"], voxel),
        thumbnails.render_sections(variance, voxel),
    ]
    return figures.plot_section_rows(
        ["Mean map\nred: significant\nvariance", "Variance"], rows, _get_box_angstrom(report)
    )


def plot_eigenvolume_sections(report: Report, results: CovarianceResults) -> Figure:
    """Show each leading eigenvolume over the mean map, sliced through its peak."""
    captions, rows = [], []
    for entry, volume in zip(report["components"][:_MAX_EIGENVOLUME_ROWS], results.eigenvolumes):
        legend = "red: positive\nblue: negative" if entry["significant"] else "not significant"
        captions.append(f"Component {entry['number']}\n{legend}")
        threshold = _EIGENVOLUME_THRESHOLD * np.abs(volume).max()
        rows.append(
            thumbnails.render_overlay(
                results.mean, volume, threshold, thumbnails.find_peak_voxel(volume)
            )
        )
    return figures.plot_section_rows(captions, rows, _get_box_angstrom(report))


def plot_eigenvalues_and_coordinates(report: Report, results: CovarianceResults) -> Figure:
    """Plot the eigenvalues, and the particles' first two latent coordinates by class."""
    return figures.draw_charts(create_component_charts(report, results.coordinates, results.labels))


def plot_volume_series(report: Report, results: CovarianceResults) -> Figure:
    """Show five maps along the component that the `series` option selects."""
    number = min(report["options"]["series"], len(results.eigenvolumes))
    eigenvolume = results.eigenvolumes[number - 1]
    low, high = report["components"][number - 1]["range"]
    coordinates = np.linspace(low, high, _SERIES_ROW_COUNT)
    voxel = thumbnails.find_peak_voxel(eigenvolume)
    offsets = np.multiply.outer(coordinates, thumbnails.compute_sections(eigenvolume, voxel))
    rows = thumbnails.quantize_sections(thumbnails.compute_sections(results.mean, voxel) + offsets)
    captions = [f"Component {number}\nat {coordinate:.2g}" for coordinate in coordinates]
    return figures.plot_section_rows(captions, rows, _get_box_angstrom(report))


def plot_trajectory_sections(maps: Sequence[Array]) -> Figure:
    """Show five evenly spaced trajectory `maps`, sliced through the voxel that varies most."""
    indices = np.unique(np.linspace(0, len(maps) - 1, _SERIES_ROW_COUNT).round().astype(int))
    voxel = thumbnails.find_peak_voxel(np.std([maps[index] for index in indices], axis=0))
    sections = np.array([thumbnails.compute_sections(maps[index], voxel) for index in indices])
    captions = [f"Map {index + 1}" for index in indices]
    return figures.plot_section_rows(captions, thumbnails.quantize_sections(sections))


def _get_box_angstrom(report: Report) -> float:
    return float(report["box"] * report["pixel_size"])
