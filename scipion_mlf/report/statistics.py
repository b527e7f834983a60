"""The charts of a classification, which need only its report.json."""

from __future__ import annotations

from typing import Callable

import numpy as np

from .charts import (
    BLACK,
    BLUE,
    GREY,
    RED,
    Axis,
    Chart,
    Series,
    create_fsc_chart,
    create_integer_axis,
    create_shell_series,
    get_color,
)
from .summaries import Report

_MAX_FSC_CURVES = 8
_MAX_LABELLED_LEAVES = 24
_MAX_LISTED_PARENTS = 6
_MIN_NOISE_POWER = 1e-3  # relative to that at Nyquist
_FROM_ZERO = Axis(limits=(0, None))


def create_convergence_charts(report: Report) -> list[Chart]:
    """Chart log-likelihood, alignment limit, class changes and class sizes by iteration."""
    iterations = report["iterations"]
    numbers = np.arange(1, len(iterations) + 1)
    inverse_temperatures, log_likelihoods, limits, changes = (
        np.array([entry[key] for entry in iterations])
        for key in ("sharpening", "log_likelihood", "limit", "change")
    )
    fractions = np.zeros((max(len(entry["shares"]) for entry in iterations), len(numbers)))
    for index, entry in enumerate(iterations):
        fractions[: len(entry["shares"]), index] = entry["shares"]
    step_edges = np.add.outer(numbers, [-0.5, 0.5]).ravel()
    x_axis = create_integer_axis("Iteration", 1, len(numbers))

    def create_marked_line(x: np.ndarray, y: np.ndarray) -> list[Series]:
        return [Series(x, y, kind, color=BLUE) for kind in ("line", "points")]

    # An annealed log-likelihood is on a different scale, so it is left out of the line.
    annealed = inverse_temperatures != 1
    return [
        Chart(
            "Log-likelihood" + " (grey: annealed)" * bool(annealed.any()),
            [
                *create_marked_line(numbers[~annealed], log_likelihoods[~annealed]),
                Series(numbers[annealed], log_likelihoods[annealed], "points", color=GREY),
            ],
            x_axis,
        ),
        Chart("Alignment limit (Å)", create_marked_line(numbers, limits), x_axis, _FROM_ZERO),
        Chart(
            "Changes of class (%)",
            create_marked_line(numbers[1:], 100 * changes[1:].round(5)),
            x_axis,
            _FROM_ZERO,
        ),
        Chart(
            "Class distribution (%)",
            [Series(step_edges, 100 * row.repeat(2), "stacked") for row in fractions],
            x_axis,
            Axis(limits=(0, 100)),
        ),
    ]


def create_class_charts(report: Report) -> list[Chart]:
    """Chart class sizes, the histogram of maximum class posteriors, and defocus by class."""
    classes, histogram = report["classes"], report["certainty"]
    numbers, fractions, errors = (
        np.array([entry[key] for entry in classes]) for key in ("number", "share", "share_error")
    )
    colors = [GREY if entry["junk"] else BLUE for entry in classes]
    quartiles_angstrom = np.array([entry.get("defocus", [np.nan] * 3) for entry in classes])
    quartiles = quartiles_angstrom.T / 1e4
    class_axis = create_integer_axis("Class", 1, len(classes))
    bin_centers = (np.arange(len(histogram)) + 0.5) / len(histogram)
    sizes = Series(numbers, 100 * fractions, "bars", color=colors, errors=[100 * errors] * 2)
    defocus = Series(numbers, quartiles[1], "points", "", colors, np.diff(quartiles, axis=0))
    return [
        Chart("Class distribution (%; grey: junk)", [sizes], class_axis),
        Chart(
            "Particles",
            [Series(bin_centers, histogram, "bars")],
            Axis("Maximum class probability", (0, 1)),
        ),
        Chart("Defocus (µm): median and quartiles", [defocus], class_axis),
    ]


def create_spectrum_charts(report: Report) -> list[Chart]:
    """Chart the FSC and SSNR of the largest good classes, and the noise spectra.

    An unfinished run has no per-class FSC, so the FSC of its current references is charted.
    """
    classes = [entry for entry in report["classes"] if "fsc" in entry and not entry["junk"]]
    classes.sort(key=lambda entry: -entry["share"])
    curves = {str(entry["number"]): entry["fsc"] for entry in classes[:_MAX_FSC_CURVES]}
    curves = curves or {"all": report["shared_fsc"]}
    box_size_angstrom = report["box"] * report["pixel_size"]
    fsc_chart = create_fsc_chart(
        curves, report["box"], report["pixel_size"], "FSC", report["scoring_limit"]
    )
    clipped_curves = (np.clip(curve, 1e-4, 0.9999) for curve in curves.values())
    ssnr_series = [
        create_shell_series(np.log10(2 * fsc / (1 - fsc)), box_size_angstrom)
        for fsc in clipped_curves
    ]
    additive, ctf_modulated = (np.array(report["noise"][key]) for key in ("flat", "transferred"))
    noise_series = [
        create_shell_series(
            np.log10(np.maximum(power / additive[:, -1].mean(), _MIN_NOISE_POWER)),
            box_size_angstrom,
            kind=kind,
            color=get_color(group),
        )
        for group_powers, kind in ((additive, "line"), (additive + ctf_modulated, "dashed"))
        for group, power in enumerate(group_powers)
    ]
    x_axis = fsc_chart.x_axis
    return [
        fsc_chart,
        Chart(
            "SSNR (log₁₀)",
            ssnr_series,
            x_axis,
            Axis(limits=(-1.5, None)),
            {0: "SSNR = 1"},
            fsc_chart.shaded_range,
        ),
        Chart(
            "Noise at CTF zeros (dashed: at maxima)", noise_series, x_axis, Axis("Power (log₁₀)")
        ),
    ]


def create_view_chart(title: str, counts: list[list[float]]) -> Chart:
    """Chart an equal-area histogram of viewing directions, by cosine of the tilt and azimuth."""
    tilt_ticks = {float(np.cos(np.radians(tilt))): str(tilt) for tilt in (0, 60, 90, 120, 180)}
    return Chart(
        title,
        [Series((), counts, "image")],
        Axis("Rot (°)", (-180, 180), {angle: str(angle) for angle in range(-180, 181, 90)}),
        Axis("Tilt (°)", (-1, 1), tilt_ticks),
    )


def create_view_charts(report: Report) -> list[Chart]:
    """Chart the viewing directions of each good class."""
    return [
        create_view_chart(f"Class {entry['number']}: particles", entry["views"])
        for entry in report["classes"]
        if "views" in entry and not entry["junk"]
    ]


def create_hierarchy_charts(report: Report) -> list[Chart]:
    """Chart the tree of the class splits that cross-validation accepted."""
    entries_by_path = {
        tuple(int(part) for part in entry["path"].split("/") if part): entry
        for entry in report["classes"]
        if not entry["outliers"]
    }
    leaves = sorted(entries_by_path)
    segments: list[tuple[float, float]] = []

    def add_subtree(path: tuple[int, ...]) -> tuple[float, float]:
        """Add the lines below the node at `path`; return its x and its particle fraction."""
        if entry := entries_by_path.get(path):
            return leaves.index(path), entry["share"]
        depth = len(path)
        children = dict.fromkeys(leaf[: depth + 1] for leaf in leaves if leaf[:depth] == path)
        child_x, fractions = np.transpose([add_subtree(child) for child in children])
        x, y = child_x.mean(), -depth - 0.3
        for end in child_x:
            segments.extend([(x, y + 0.3), (x, y), (end, y), (end, y - 0.7), (np.nan, np.nan)])
        return x, fractions.sum()

    _, root_fraction = add_subtree(())
    line_x, line_y = np.reshape(segments, (-1, 2)).T
    series = [Series(line_x, line_y, color=GREY)]
    shows_fractions = len(leaves) <= _MAX_LABELLED_LEAVES
    for x, path in enumerate(leaves):
        entry = entries_by_path[path]
        label = f"{entry['number']}" + f"\n{entry['share']:.1%}" * shows_fractions
        color = RED if entry["junk"] else BLACK
        series.append(Series([x], [-len(path) - 0.04], "text", color=color, texts=[label]))
    lineage = report.get("lineage", ())
    is_short = len(lineage) <= _MAX_LISTED_PARENTS
    parents = f"class {', '.join(lineage)}" if is_short else f"{len(lineage)} classes"
    root_label = f"From {parents} of earlier runs" if lineage else "All except outliers"
    margin, depth = max(6 - len(leaves) / 2, 0.7), max(map(len, leaves))
    x_axis = Axis(limits=(-margin, len(leaves) - 1 + margin))
    y_axis = Axis(limits=(-1.3 * depth - 0.3, 0.1))
    return [Chart(f"{root_label}: {root_fraction:.1%}", series, x_axis, y_axis, is_diagram=True)]


# The groups of charts, by title.
CLASSIFICATION_CHARTS: dict[str, Callable[[Report], list[Chart]]] = {
    "Class hierarchy": create_hierarchy_charts,
    "Class distribution, probabilities and defocus": create_class_charts,
    "FSC, SSNR and noise": create_spectrum_charts,
    "Angular distribution": create_view_charts,
    "Convergence": create_convergence_charts,
}
