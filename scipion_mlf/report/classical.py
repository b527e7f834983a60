"""Galleries, charts and report.html of the classical jobs: alignment, MSA, spectra, clustering."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Sequence

import numpy as np
from scipy.cluster.hierarchy import dendrogram

from ..algorithms.analysis.classical.results import ClassicalResults
from . import thumbnails
from .charts import (
    BLUE,
    MAX_SCATTER_POINTS,
    Axis,
    Chart,
    Series,
    create_integer_axis,
    get_color,
)
from .html import render_template
from .summaries import Report, format_classical_summary, format_symmetry_order

_DEFAULT_COLUMN_COUNT = 8
_SPECTRUM_TILE_PIXELS = 128


class TileGrid(NamedTuple):
    """Captioned uint8 images, in rows of `column_count`."""

    images: Any
    captions: Sequence[str]
    column_count: int


def create_average_tiles(report: Report, results: ClassicalResults) -> TileGrid:
    """Show the class averages; those of a self-organising map are arranged on its grid."""
    sizes = [entry["particles"] for entry in report["classes"]]
    images = thumbnails.quantize_images(results.averages, results.averages[np.flatnonzero(sizes)])
    captions = [f"{name} ({size})" for name, size in zip(_format_class_names(report), sizes)]
    return TileGrid(images, captions, report.get("grid", [_DEFAULT_COLUMN_COUNT])[0])


def create_eigenimage_tiles(report: Report, results: ClassicalResults) -> TileGrid:
    """Show the eigenimages with their explained variance."""
    images = [thumbnails.quantize_signed_image(image) for image in results.eigenimages]
    captions = [f"{number}: {ratio:.1%}" for number, ratio in enumerate(report["shares"], 1)]
    return TileGrid(images, captions, _DEFAULT_COLUMN_COUNT)


def create_spectrum_tiles(report: Report, results: ClassicalResults) -> TileGrid:
    """Show the mean rotational spectrum of each class as an image of bars, one per harmonic."""
    spectra = np.array(
        [
            results.coordinates[results.labels == label].sum(axis=0) / max(entry["particles"], 1)
            for label, entry in enumerate(report["classes"])
        ]
    )
    fractions = (np.arange(_SPECTRUM_TILE_PIXELS) + 0.5) / _SPECTRUM_TILE_PIXELS
    harmonics, offsets = np.divmod(fractions * spectra.shape[1], 1)
    heights = spectra[:, harmonics.astype(int)] / spectra.max() * (offsets < 0.8)
    images = np.where(fractions[::-1, None] < heights[:, None], 70, 240).astype(np.uint8)
    captions = [
        f"{name}: peak at {spectrum.argmax() + 1}" if spectrum.any() else ""
        for spectrum, name in zip(spectra, _format_class_names(report))
    ]
    return TileGrid(images, captions, report.get("grid", [_DEFAULT_COLUMN_COUNT])[0])


def create_coordinate_charts(report: Report, results: ClassicalResults) -> list[Chart]:
    """Chart the variance of each coordinate, and the particles along the three largest."""
    variances = results.coordinates.var(axis=0)
    bars = Series(np.arange(len(variances)) + 1, variances, "bars")
    charts = [Chart("Variance", [bars], create_integer_axis("Coordinate", 1, len(variances)))]
    stride = -(-len(results.coordinates) // MAX_SCATTER_POINTS)
    points = results.coordinates[::stride]
    colors = list(map(get_color, results.labels[::stride])) or BLUE
    x_index, *y_indices = np.resize(np.argsort(-variances), 3)
    for y_index in y_indices:
        series = Series(points[:, x_index], points[:, y_index], "points", color=colors)
        x_axis, y_axis = (Axis(f"Coordinate {index + 1}") for index in (x_index, y_index))
        charts.append(Chart("Particles", [series], x_axis, y_axis))
    return charts


def create_dendrogram_charts(report: Report, results: ClassicalResults) -> list[Chart]:
    """Chart the last merges of a hierarchical clustering, and the cut that gives the classes."""
    class_count = len(report["classes"])
    heights = np.pad(results.linkage[:, 2], 1, "edge")
    cut_height = float(heights[max(len(heights) - class_count - 1, 0) :][:2].mean())
    tree = dendrogram(results.linkage, max(60, 2 * class_count), "lastp", no_plot=True)
    x, y = (
        np.pad(tree[key], [(0, 0), (0, 1)], constant_values=np.nan).ravel()
        for key in ("icoord", "dcoord")
    )
    title = "Last merges of Ward's linkage"
    thresholds = {cut_height: f"{class_count} classes"}
    return [Chart(title, [Series(x, y)], Axis(ticks={}), Axis("Distance", (0, None)), thresholds)]


def select_figures(report: Report) -> dict[str, Callable[[Report, ClassicalResults], Any]]:
    """Return the functions that apply to a job, by title. Each gives a `TileGrid` or charts."""
    job = report["job"]
    has_coordinates = job not in ("align2d", "cl2d")
    has_spectra = has_coordinates and report["coordinates"] == "spectra"
    candidates = {
        "Class averages": (create_average_tiles, job != "msa"),
        "Eigenimages": (create_eigenimage_tiles, job == "msa"),
        "Rotational spectra": (create_spectrum_tiles, has_spectra),
        "Coordinates": (create_coordinate_charts, has_coordinates),
        "Dendrogram": (create_dendrogram_charts, report["options"].get("method") == "ward"),
    }
    return {title: create for title, (create, is_applicable) in candidates.items() if is_applicable}


def render_classical_page(report: Report, results: ClassicalResults) -> str:
    """Render the page of a classical job."""
    figures = {title: create(report, results) for title, create in select_figures(report).items()}
    summary = format_classical_summary(report)
    return render_template("classical", report, summary=summary, figures=figures)


def _format_class_names(report: Report) -> list[str]:
    names = [str(entry["number"]) for entry in report["classes"]]
    if orders := report.get("orders"):
        return [f"{name}: {format_symmetry_order(order)}" for name, order in zip(names, orders)]
    return names
