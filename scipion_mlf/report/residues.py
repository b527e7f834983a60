"""Figures and report.html of the fit-residues job."""

from __future__ import annotations

from typing import Sequence

import numpy as np
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from ..algorithms.backend.kernels import Array
from ..algorithms.model_fitting.density import Density
from .charts import BLUE, RED, Axis, Chart, Series, create_integer_axis
from .html import render_template
from .summaries import Report, format_residue_fit_summary

_MAX_BOND_LENGTH_ANGSTROM = 1.95
_SLAB_HALF_DEPTH_ANGSTROM = 1.5
_MARGIN_ANGSTROM = 2.5


def render_residue_fit_page(report: Report, fits: Sequence[tuple[str, Array, Density]]) -> str:
    """Render the page of a fit-residues job; `fits` is as in `plot_fits_in_density`."""
    return render_template(
        "fit_residues",
        report,
        summary=format_residue_fit_summary(report),
        fit_plot=fits and plot_fits_in_density(fits),
        charts="hits" not in report and create_score_charts(report),
    )


def create_score_charts(report: Report) -> list[Chart]:
    """Chart each search hit's map correlation, or each residue's density and Q-score."""
    if "hits" in report:
        hits = report["hits"]
        bars = Series(np.arange(len(hits)) + 1, [hit["score"] for hit in hits], "bars")
        return [Chart("Map correlation", [bars], create_integer_axis("Hit", 1, len(hits)))]
    residues = report["residues"]
    ticks = np.unique(np.linspace(0, len(residues) - 1, 8).astype(int))
    x_axis = Axis(ticks={tick: "{chain}{number}".format(**residues[tick]) for tick in ticks})

    def create_chart(title: str, key: str, is_flagged: list[bool]) -> Chart:
        values = [entry[key] for entry in residues]
        colors = [RED if flag else BLUE for flag in is_flagged]
        return Chart(title, [Series(range(len(values)), values, "points", "", colors)], x_axis)

    title = "Side-chain density, relative to main chain (red: unsupported)"
    charts = [create_chart(title, "score", [not entry["supported"] for entry in residues])]
    if "q_score" in report:
        is_outlier = [entry["rotamer_outlier"] for entry in residues]
        charts.append(create_chart("Q-score (red: rotamer outlier)", "q_score", is_outlier))
    return charts


def plot_fits_in_density(fits: Sequence[tuple[str, Array, Density]]) -> Figure:
    """Draw sets of atoms in their principal plane, over a maximum projection of the density.

    Each item of `fits` is a caption, atom coordinates (A, 3) in Å, and a density that is scaled
    to 1 at the main chain.
    """
    row_count = -(-len(fits) // 3)
    column_count = min(len(fits), 3)
    figure = Figure(figsize=(3.7 * column_count, 3.2 * row_count), layout="tight")
    padding = np.array([_MARGIN_ANGSTROM, _MARGIN_ANGSTROM, _SLAB_HALF_DEPTH_ANGSTROM])
    for position, (caption, atoms, density) in enumerate(fits, 1):
        center = atoms.mean(axis=0)
        principal_axes = np.linalg.svd(atoms - center, full_matrices=False)[2]
        local_atoms = (atoms - center) @ principal_axes.T
        half_sizes = np.abs(local_atoms).max(axis=0) + padding
        x, y, z = (np.arange(-size, size, max(0.2, half_sizes[0] / 60)) for size in half_sizes)
        points = np.stack(np.meshgrid(x, y, z), axis=-1)

        # Each pixel projects only a slab at the depth of its nearest atom, so that the density of
        # neighbouring residues does not hide the fit.
        offsets = points[:, :, :1, :2] - local_atoms[:, :2]
        nearest_atom = np.linalg.norm(offsets, axis=3).argmin(axis=2)
        in_slab = np.abs(z - local_atoms[nearest_atom, 2:]) < _SLAB_HALF_DEPTH_ANGSTROM
        projection = np.where(
            in_slab, density.interpolate_at(center + points @ principal_axes), -1
        ).max(axis=2)
        distances = np.linalg.norm(local_atoms[:, None] - local_atoms, axis=2)
        bonds = local_atoms[np.argwhere(np.triu(distances < _MAX_BOND_LENGTH_ANGSTROM, 1)), :2]

        axes = figure.add_subplot(row_count, column_count, position)
        axes.pcolormesh(x, y, projection, cmap="Blues", vmin=0, vmax=1.8, shading="gouraud")
        axes.contour(x, y, projection, [0.35], colors="grey", linewidths=0.6)
        axes.add_collection(LineCollection(bonds, colors="darkorange", linewidths=2.2))
        axes.set(aspect="equal", xticks=[], yticks=[])
        axes.set_title(caption, parse_math=False)
    return figure
