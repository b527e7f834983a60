"""A description of 2D charts that does not depend on the library that draws them.

The browser draws them with Plotly for report.html, which costs the job no rendering time.
`figures.draw_charts` draws the same charts with Matplotlib for Scipion's windows.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from html import escape
from typing import Any, Mapping, Sequence

import numpy as np

PALETTE = (
    *("#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd"),
    *("#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"),
    *("#aec7e8", "#ffbb78", "#98df8a", "#ff9896", "#c5b0d5"),
    *("#c49c94", "#f7b6d2", "#c7c7c7", "#dbdb8d", "#9edae5"),
)
BLUE, RED, GREY, BLACK = PALETTE[0], PALETTE[3], "#aaaaaa", "#333333"
FSC_THRESHOLD = 0.143
MAX_SCATTER_POINTS = 5000
_RESOLUTION_TICKS_ANGSTROM = (500, 200, 100, 50, 30, 20, 15, 12, 10, 8, 6, 5, 4, 3, 2.5, 2, 1.5, 1)
_MIN_TICK_SPACING = 0.09  # fraction of the axis


@dataclass(frozen=True)
class Series:
    """Values `y` (n,) at `x` (n,).

    Attributes
    ----------
    kind
        "line", "dashed", "points", "bars", "stacked" (areas that add up), "text" (`texts`, each
        below its point), or "image", for which `y` is (rows, columns) and fills the axes' ranges.
        NaN interrupts a line.
    label
        The legend entry, if any.
    color
        One colour, or for points and bars one per value. By default, the next of `PALETTE`.
    errors : (2, n), optional
        The extent of the error bars below and above each point or bar.
    """

    x: Any
    y: Any
    kind: str = "line"
    label: str = ""
    color: str | Sequence[str] = ""
    errors: Any = None
    texts: Sequence[str] = ()


@dataclass(frozen=True)
class Axis:
    """An axis. `ticks` maps positions to labels, and a limit of None is automatic."""

    label: str = ""
    limits: tuple[float | None, float | None] = (None, None)
    ticks: Mapping[float, str] | None = None


@dataclass(frozen=True)
class Chart:
    """One pair of axes.

    Attributes
    ----------
    thresholds
        Horizontal lines: their labels by y.
    shaded_range
        An interval of x with a grey background.
    is_diagram
        Whether the chart has no axes and takes a whole row.
    """

    title: str
    series: Sequence[Series]
    x_axis: Axis = Axis()
    y_axis: Axis = Axis()
    thresholds: Mapping[float, str] = field(default_factory=dict)
    shaded_range: tuple[float, float] | None = None
    is_diagram: bool = False


def get_color(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def create_integer_axis(label: str, first: int, last: int) -> Axis:
    """Create an axis for the integers from `first` to `last`, with at most ten ticks."""
    steps = (factor * 10**exponent for exponent in range(9) for factor in (1, 2, 5))
    step = next(step for step in steps if last - first < 10 * step)
    ticks = range(-(-first // step) * step, last + 1, step)
    return Axis(label, (first - 0.6, last + 0.6), {tick: str(tick) for tick in ticks})


def create_resolution_axis(pixel_size: float) -> Axis:
    """Create an axis that is linear in spatial frequency up to Nyquist, and labelled in Å."""
    nyquist_frequency = 0.5 / pixel_size
    ticks, previous = {}, 0.0
    for resolution in _RESOLUTION_TICKS_ANGSTROM:
        if previous + _MIN_TICK_SPACING * nyquist_frequency <= 1 / resolution <= nyquist_frequency:
            previous = 1 / resolution
            ticks[previous] = f"{resolution:g}"
    return Axis("Resolution (Å)", (0, nyquist_frequency), ticks)


def create_shell_series(values: Any, box_size_angstrom: float, **style: Any) -> Series:
    """Create a line of one value per Fourier shell against frequency in 1/Å, without shell 0."""
    return Series(np.arange(1, len(values)) / box_size_angstrom, np.asarray(values)[1:], **style)


def create_fsc_chart(
    curves: Mapping[str, Any],
    box_size: int,
    pixel_size: float,
    title: str = "Half-map FSC",
    alignment_limit: float | None = None,
) -> Chart:
    """Chart FSC `curves`, which have one value per shell from 0, by legend label.

    The shells up to `alignment_limit`, in Å, are shaded.
    """
    return Chart(
        title + (" (shaded: used for alignment)" if alignment_limit else ""),
        [
            create_shell_series(curve, box_size * pixel_size, label=label)
            for label, curve in curves.items()
        ],
        create_resolution_axis(pixel_size),
        Axis("FSC", (-0.1, 1.03)),
        {FSC_THRESHOLD: f"FSC = {FSC_THRESHOLD}"},
        (0, 1 / alignment_limit) if alignment_limit else None,
    )


def convert_to_plotly(chart: Chart) -> dict[str, Any]:
    """Return the JSON figure for plotly.js. Texts are escaped, because Plotly interprets tags."""
    shapes: list[dict[str, Any]] = [
        {
            **{"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": y, "y1": y},
            "line": {"color": BLACK, "width": 1, "dash": "dot"},
            "label": {
                "text": _escape_text(label),
                "textposition": "start",
                "yanchor": "bottom",
                "padding": 4,
            },
        }
        for y, label in chart.thresholds.items()
    ]
    if chart.shaded_range:
        x0, x1 = chart.shaded_range
        shapes.append(
            {
                **{"type": "rect", "yref": "paper", "x0": x0, "x1": x1, "y0": 0, "y1": 1},
                **{"fillcolor": "#eeeeee", "line": {"width": 0}, "layer": "below"},
            }
        )
    return {
        "data": [_convert_series(chart, index) for index in range(len(chart.series))],
        "layout": {
            "title": {"text": _escape_text(chart.title)},
            "xaxis": _convert_axis(chart.x_axis, not chart.is_diagram),
            "yaxis": _convert_axis(chart.y_axis, not chart.is_diagram),
            "shapes": shapes,
            "showlegend": any(series.label for series in chart.series),
        },
    }


def _convert_series(chart: Chart, index: int) -> dict[str, Any]:
    series = chart.series[index]
    color = series.color or get_color(index)
    if series.kind == "image":
        x_edges, y_edges = (
            np.interp(range(count + 1), (0, count), np.array(axis.limits, float))
            for axis, count in zip((chart.x_axis, chart.y_axis), np.shape(series.y)[::-1])
        )
        return {
            **{"type": "heatmap", "z": _convert_values(series.y), "colorscale": "Viridis"},
            **{"x": _convert_values(x_edges), "y": _convert_values(y_edges)},
            **{"zmin": 0, "zmax": float(np.max(series.y)), "colorbar": {"thickness": 10}},
        }
    trace = {
        "x": _convert_values(series.x),
        "y": _convert_values(series.y),
        "name": _escape_text(series.label),
        "showlegend": bool(series.label),
    }
    if series.errors is not None:
        below, above = _convert_values(series.errors)
        trace["error_y"] = {"array": above, "arrayminus": below, "color": BLACK, "thickness": 1}
    styles: dict[str, dict[str, Any]] = {
        "line": {"mode": "lines", "line": {"color": color, "width": 1.5}},
        "dashed": {"mode": "lines", "line": {"color": color, "width": 1.5, "dash": "dash"}},
        "points": {"mode": "markers", "marker": {"color": color, "size": get_point_size(series)}},
        "bars": {"type": "bar", "marker": {"color": color}},
        "stacked": {"mode": "none", "stackgroup": "all", "fillcolor": color},
        "text": {
            **{"mode": "text", "textposition": "bottom center", "textfont": {"color": color}},
            **{"text": list(map(_escape_text, series.texts)), "hoverinfo": "skip"},
        },
    }
    return {**trace, **styles[series.kind]}


def get_point_size(series: Series) -> int:
    """Return the diameter of a series' markers in pixels."""
    return 6 if len(series.x) <= 100 else 3


def _convert_axis(axis: Axis, is_visible: bool) -> dict[str, Any]:
    settings: dict[str, Any] = {"title": {"text": _escape_text(axis.label)}, "visible": is_visible}
    if axis.limits != (None, None):
        settings["range"] = [None if limit is None else float(limit) for limit in axis.limits]
    if axis.ticks is not None:
        settings["tickvals"] = list(map(float, axis.ticks))
        settings["ticktext"] = list(map(_escape_text, axis.ticks.values()))
    return settings


def _convert_values(values: Any) -> list[Any]:
    """Return nested lists with five significant digits, and None for values that are not finite."""
    return [
        _convert_values(value)
        if isinstance(value, list)
        else (float(f"{value:.5g}") if math.isfinite(value) else None)
        for value in np.asarray(values, float).tolist()
    ]


def _escape_text(text: str) -> str:
    return escape(text, quote=False).replace("\n", "<br>")
