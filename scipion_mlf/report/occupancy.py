"""Charts, maps and report.html of the occupancy job."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any, Mapping

import numpy as np

from ..algorithms.backend.kernels import Array
from . import thumbnails
from .charts import BLACK, BLUE, GREY, RED, Axis, Chart, Series, create_integer_axis
from .html import render_template
from .map_viewer import Coloring, DisplayMap
from .next_steps import format_command
from .summaries import Report, format_occupancy_summary

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SITE_COLORING = Coloring("Ligand and masks")


def create_occupancy_charts(report: Report) -> list[Chart]:
    """Chart the ligand amplitudes at the site and its control, and occupied sites per particle."""
    bin_edges = report["reading_range"] * np.linspace(-1, 1, len(report["readings"]) + 1)
    bin_centers = (bin_edges[1:] + bin_edges[:-1]) / 2
    noise_fractions = np.exp(-(bin_centers**2) / 2) * np.diff(bin_edges) / np.sqrt(2 * np.pi)

    def create_histogram(title: str, entry: Report) -> Chart:
        counts = entry["readings"]
        fits = zip(entry.get("fitted", ()), ("empty", "occupied"), (BLUE, RED))
        series = [
            Series(bin_centers, counts, "bars", color=GREY),
            Series(bin_centers, noise_fractions * sum(counts), "dashed", "noise only", BLACK),
            *(Series(bin_centers, curve, "line", label, color) for curve, label, color in fits),
        ]
        return Chart(title, series, Axis("Ligand amplitude (noise σ)"))

    charts = [create_histogram("Site", report)]
    if report["decoy"]:
        charts.append(create_histogram("Control site (decoy)", report["decoy"]))
    if report["varies"]:
        observed, binomial = 100 * np.array([report["histogram"], report["binomial"]])
        site_counts = np.arange(len(observed))
        series = [
            Series(site_counts, observed, "bars", "observed"),
            Series(site_counts, binomial, "points", "independent binding", BLACK),
        ]
        x_axis = create_integer_axis("Occupied sites", 0, len(observed) - 1)
        charts.append(Chart("Particles (%)", series, x_axis))
    return charts


def list_site_maps(report: Report, maps: Mapping[str, Array]) -> list[DisplayMap]:
    """Return the maps to display, with their slices through the first site.

    `maps` holds the job's centred maps and masks (N, N, N), by file stem.
    """
    site = report["sites"][0]
    masks = maps["site"] - maps.get("decoy", 0)
    caption = "the site mask is red" + " and the control mask blue" * ("decoy" in maps)
    consensus = DisplayMap("Consensus", maps["map"], "map.mrc", caption, masks, "site.mrc", site)
    if not report["varies"]:
        return [consensus]
    difference, caption = maps["filled"] - maps["empty"], "red is the gain over the empty site"
    return [
        DisplayMap("Occupied", maps["filled"], "filled.mrc", caption, difference, feature=site),
        DisplayMap("Empty", maps["empty"], "empty.mrc", feature=site),
        consensus,
    ]


def plot_site_sections(report: Report, maps: Mapping[str, Array]) -> Figure:
    """Show the maps of `list_site_maps` as sections."""
    from .figures import plot_section_rows

    site_xyz = np.rint(np.divide(report["sites"][0], report["pixel_size"])) + report["box"] // 2
    voxel = tuple(site_xyz[::-1].astype(int))
    signed_mask = maps["site"] - maps.get("decoy", 0)
    rows = [thumbnails.render_overlay(maps["map"], 0.7 * signed_mask, 0.35, voxel)]
    captions = ["Consensus map\nred: site\nblue: control site"]
    if report["varies"]:
        # The consensus map is included only because it contributes to the grey scale.
        images = [
            thumbnails.compute_sections(maps[name], voxel) for name in ("map", "filled", "empty")
        ]
        rows.extend(thumbnails.quantize_sections(np.array(images))[1:])
        rows.append(thumbnails.render_sections(maps["filled"] - maps["empty"], voxel))
        captions += ["Occupied", "Empty", "Occupied − empty"]
    return plot_section_rows(captions, rows, report["box"] * report["pixel_size"])


def render_occupancy_page(report: Report, directory: Path, viewer: dict[str, Any]) -> str:
    """Render the page of the run in `directory`; `viewer` has the maps of `list_site_maps`."""
    next_steps = []
    if report["varies"] and report["window"]:
        arguments = "--from-class", 1, "--out", "occupied"
        command = format_command("reconstruct", directory / "subparticles.star", *arguments)
        next_steps.append(("Reconstruct the sub-particles of the occupied sites.", command))
    if not report["varies"]:
        command = format_command("variance", directory, "--out", "variance")
        next_steps.append(("Find the regions in which the particles do vary.", command))
    return render_template(
        "occupancy",
        report,
        summary=" ".join(format_occupancy_summary(report)),
        next_steps=next_steps,
        charts=create_occupancy_charts(report),
        viewer=viewer,
    )


def plot_occupancy_histograms(report: Report) -> Figure:
    from .figures import draw_charts

    return draw_charts(create_occupancy_charts(report))
