"""The charts of a covariance job: its components, and the landscape of a continuous motion."""

from __future__ import annotations

import numpy as np

from ..algorithms.backend.kernels import Array
from .charts import (
    BLACK,
    BLUE,
    GREY,
    MAX_SCATTER_POINTS,
    PALETTE,
    RED,
    Axis,
    Chart,
    Series,
    create_integer_axis,
    get_color,
)
from .summaries import Report, ReportEntry

_HISTOGRAM_BIN_COUNT = 50


def create_component_charts(report: Report, coordinates: Array, labels: Array) -> list[Chart]:
    """Chart the eigenvalues, and the first two `coordinates` (N, R) by the class `labels` (N,)."""
    numbers, eigenvalues, levels, is_significant = (
        np.array([entry[key] for entry in report["components"]])
        for key in ("number", "eigenvalue", "noise_level", "significant")
    )
    spectrum = [
        Series(numbers, eigenvalues, "bars", color=np.where(is_significant, BLUE, GREY).tolist()),
        Series(
            np.ravel(numbers[:, None] + [-0.45, 0.45, np.nan]),
            levels.repeat(3),
            "dashed",
            color=BLACK,
        ),
    ]
    y_number = min(len(numbers), 2)
    x, y = coordinates[:, [0, y_number - 1]].T
    in_sample = np.arange(len(x)) % -(-len(x) // MAX_SCATTER_POINTS) == 0
    edges = np.histogram_bin_edges(x, _HISTOGRAM_BIN_COUNT, tuple(np.quantile(x, [0.001, 0.999])))
    histograms, points = [], []
    for label, entry in enumerate(report["classes"]):
        in_class, color = labels == label, GREY if entry["junk"] else get_color(label)
        counts = np.histogram(x[in_class], edges)[0]
        histograms.append(
            Series((edges[1:] + edges[:-1]) / 2, counts, "stacked", str(label + 1), color)
        )
        points.append(
            Series(x[in_class & in_sample], y[in_class & in_sample], "points", color=color)
        )
    component_axis, x_axis = create_integer_axis("Component", 1, len(numbers)), Axis("Coordinate 1")
    return [
        Chart("Eigenvalues (dashed: noise level)", spectrum, component_axis),
        Chart("Particles by class", histograms, x_axis),
        Chart("Latent coordinates", points, x_axis, Axis(f"Coordinate {y_number}")),
    ]


def create_landscape_chart(motion: ReportEntry, positions: Array) -> Chart:
    """Chart the report's `motion`. A curve also shows the particles' `positions` (N, 1)."""
    density, frames = np.array(motion["density"]), np.array(motion["frames"])
    modes = np.reshape([mode["position"] for mode in motion["modes"]], (-1, density.ndim))
    if density.ndim == 1:
        density = density / density.mean()
        nodes = (np.arange(len(density)) + 0.5) / len(density)
        counts, edges = np.histogram(positions[:, 0], _HISTOGRAM_BIN_COUNT, (0, 1), density=True)
        series = [
            Series((edges[1:] + edges[:-1]) / 2, counts, "bars", "Estimated positions", "#dddddd"),
            Series(nodes, density, label="Deconvolved density", color=BLUE),
        ]
        top = 1.35 * max(density.max(), counts.max())
        frames = np.column_stack([frames, np.interp(frames[:, 0], nodes, density)])
        modes = np.column_stack([modes, np.interp(modes[:, 0], nodes, density) + 0.16 * top])
        axes = Axis(f"Position along the {motion['shape']}", (0, 1)), Axis("Density", (0, top))
    else:
        x, y = np.transpose(motion["path"])
        series = [Series((), density.T, "image"), Series(x, y, color=RED)]
        axes = Axis("Position 1", (0, 1)), Axis("Position 2", (0, 1))
        modes = modes - [0, 0.05]
    labels = [f"Mode {mode['number']}: {mode['population']:.0%}" for mode in motion["modes"]]
    series += [
        Series(frames[:, 0], frames[:, 1], "points", "Trajectory maps", PALETTE[1]),
        Series(
            frames[[0, -1], 0],
            frames[[0, -1], 1],
            "text",
            color=PALETTE[1],
            texts=["1", str(len(frames))],
        ),
        Series(
            modes[:, 0],
            modes[:, 1],
            "text",
            color=BLACK if density.ndim == 1 else RED,
            texts=labels,
        ),
    ]
    return Chart("Density of conformations", series, *axes)
