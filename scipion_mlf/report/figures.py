"""Matplotlib figures of charts and of map sections, and the layouts that all figures share."""

from __future__ import annotations

from typing import Any, Iterable, Sequence, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..algorithms.backend.kernels import Array
from . import thumbnails
from .charts import BLACK, Chart, create_fsc_chart, get_color, get_point_size
from .summaries import Report, format_class_status

FIGURE_WIDTH_INCHES = 11.1
_DIFFERENCE_THRESHOLD_SIGMA = 3
_SCALE_BAR_LENGTHS = (2, 5, 10, 20, 50, 100, 200, 500)  # Å


def draw_charts(charts: Sequence[Chart]) -> Figure:
    """Draw charts in rows of up to four."""
    column_count = max(len(charts), 1) if len(charts) <= 4 else 3
    row_count = max(-(-len(charts) // column_count), 1)
    is_narrow = len(charts) == 1 and not charts[0].is_diagram
    size = 6.5 if is_narrow else FIGURE_WIDTH_INCHES, 3.3 if row_count == 1 else 2.4 * row_count
    figure = Figure(figsize=size, layout="tight")
    for position, chart in enumerate(charts, 1):
        draw_chart(figure.add_subplot(row_count, column_count, position), chart)
    return figure


def draw_chart(axes: Axes, chart: Chart) -> None:
    """Draw on `axes` what `charts.convert_to_plotly` has the browser draw."""
    stack_height = 0
    for index, series in enumerate(chart.series):
        x, y = np.asarray(series.x, float), np.asarray(series.y, float)
        style: dict[str, Any] = {"color": series.color or get_color(index), "label": series.label}
        if series.kind in ("line", "dashed"):
            axes.plot(x, y, "--" if series.kind == "dashed" else "-", linewidth=1.1, **style)
        elif series.kind == "points":
            axes.scatter(x, y, 0.5 * get_point_size(series) ** 2, linewidths=0, **style)
        elif series.kind == "bars":
            axes.bar(x, y, 0.9 * (np.diff(x).min() if len(x) > 1 else 1), **style)
        elif series.kind == "stacked":
            axes.fill_between(x, stack_height, stack_height + y, linewidth=0, **style)
            stack_height = stack_height + y
        elif series.kind == "text":
            for text_x, text_y, text in zip(x, y, series.texts):
                axes.text(text_x, text_y, text, size=8, ha="center", va="top", color=style["color"])
        else:
            extent: Any = (*chart.x_axis.limits, *chart.y_axis.limits)
            image = axes.imshow(y, vmin=0, origin="lower", extent=extent, aspect="auto")
            cast(Figure, axes.figure).colorbar(image, ax=axes, pad=0.02)
        if series.errors is not None:
            axes.errorbar(x, y, series.errors, fmt="none", color=BLACK, linewidth=0.8)
    for level, label in chart.thresholds.items():
        axes.axhline(level, color=BLACK, linestyle=":", linewidth=0.8)
        axes.text(0.02, level, label, size=8, va="bottom", transform=axes.get_yaxis_transform())
    if chart.shaded_range:
        axes.axvspan(*chart.shaded_range, color="0.93", zorder=0)
    for axis, settings in (axes.xaxis, chart.x_axis), (axes.yaxis, chart.y_axis):
        axis.set_label_text(settings.label)
        if settings.ticks is not None:
            axis.set_ticks(list(settings.ticks), list(settings.ticks.values()), parse_math=False)
    axes.set(xlim=chart.x_axis.limits, ylim=chart.y_axis.limits)
    axes.set_title(chart.title, size=10, parse_math=False)
    if any(series.label for series in chart.series):
        axes.legend(fontsize=7, ncol=1 + (len(chart.series) > 4))
    if chart.is_diagram:
        axes.set_axis_off()


def plot_half_map_fsc(report: Report) -> Figure:
    """Plot the FSC of a reconstruction."""
    return draw_charts([create_fsc_chart({"": report["fsc"]}, report["box"], report["pixel_size"])])


def plot_class_sections(report: Report, class_sections: Sequence[Array]) -> Figure:
    """Show the sections (6, N, N) of each class except the outliers, on a common grey scale."""
    captions = [
        f"Class {entry['number']}\n{entry['share']:.1%}\n"
        + format_class_status(entry).replace(" (", "\n(")
        for entry in report["classes"]
        if not entry["outliers"]
    ]
    rows = thumbnails.quantize_sections(np.array(class_sections[: len(captions)]))
    return plot_section_rows(captions, rows, report["box"] * report["pixel_size"])


def plot_difference_maps(report: Report, differences: Iterable[tuple[int, Array, Array]]) -> Figure:
    """Show each class's significant differences over the map that it is compared with.

    The slices pass through the largest difference.

    Each item of `differences` is a class number, the subtracted map (N, N, N), and the
    difference map (N, N, N) in standard deviations.
    """
    captions, rows = [], []
    for number, subtracted_map, z_scores in differences:
        captions.append(
            f"Class {number} − class {report['classes'][number - 1]['difference_from']}\n"
            f"red: +{_DIFFERENCE_THRESHOLD_SIGMA}σ\nblue: −{_DIFFERENCE_THRESHOLD_SIGMA}σ"
        )
        voxel = thumbnails.find_peak_voxel(z_scores)
        rows.append(
            thumbnails.render_overlay(subtracted_map, z_scores, _DIFFERENCE_THRESHOLD_SIGMA, voxel)
        )
    return plot_section_rows(captions, rows, report["box"] * report["pixel_size"])


def plot_map_sections(volume: Array, *, pixel_size: float = 0) -> Figure:
    """Show the central slices and the projections of a centred map (N, N, N)."""
    return plot_section_rows([""], [thumbnails.render_sections(volume)], len(volume) * pixel_size)


def plot_section_rows(captions: Sequence[str], rows: Any, box_size_angstrom: float = 0) -> Figure:
    """Show captioned rows of uint8 sections, each grey (6, N, N) or RGB (6, N, N, 3).

    With `box_size_angstrom`, the first section has a scale bar.
    """
    tile_inches = FIGURE_WIDTH_INCHES / 6.8
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, tile_inches * (len(rows) + 0.2)))
    axes = figure.add_axes((0, 0, 1, 1))
    for row, (caption, images) in enumerate(zip(captions, rows)):
        axes.text(-0.78, row + 0.5, caption, va="center", fontsize=8.5)
        for column, image in enumerate(images):
            draw_image(axes, image, (column, column + 0.97, row + 0.97, row))
    for column, title in enumerate(thumbnails.SECTION_TITLES):
        axes.text(column, -0.05, title, color="0.3")
    if box_size_angstrom:
        length = max((x for x in _SCALE_BAR_LENGTHS if x < 0.35 * box_size_angstrom), default=1)
        axes.hlines(0.92, 0.05, 0.05 + 0.97 * length / box_size_angstrom, "white", linewidth=2.5)
        axes.text(0.05, 0.88, f"{length} Å", color="white", fontsize=8.5)
    axes.set(xlim=(-0.8, 6), ylim=(len(rows), -0.2))
    axes.set_axis_off()
    return figure


def plot_tiles(images: Any, captions: Sequence[str], column_count: int) -> Figure:
    """Show captioned uint8 images in rows of `column_count`."""
    row_count, grid_width = -(-len(images) // column_count), max(column_count, 4)
    figure = Figure(figsize=(FIGURE_WIDTH_INCHES, FIGURE_WIDTH_INCHES / grid_width * row_count))
    axes = figure.add_axes((0, 0, 1, 1))
    for index, (image, caption) in enumerate(zip(images, captions)):
        row, column = divmod(index, column_count)
        draw_image(axes, image, (column, column + 0.86, row + 0.86, row))
        axes.text(column, row + 0.875, caption, va="top", fontsize=min(9, 70 / column_count))
    axes.set(xlim=(0, grid_width), ylim=(row_count, 0))
    axes.set_axis_off()
    return figure


def draw_image(axes: Axes, pixels: Array, extent: tuple[float, float, float, float]) -> None:
    """Draw a uint8 image, without rescaling its values, at (left, right, bottom, top)."""
    axes.imshow(pixels, "gray", vmin=0, vmax=255, extent=extent, interpolation="bilinear")
