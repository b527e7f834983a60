"""The charts and report.html of a refinement or a post-processing."""

from __future__ import annotations

from typing import Any

from .charts import Chart, create_fsc_chart
from .html import render_template
from .refinement_summary import format_refinement_summary
from .statistics import create_convergence_charts, create_view_chart
from .summaries import Report


def create_resolution_charts(report: Report) -> list[Chart]:
    """Chart the global and directional FSCs of one map, or the FSC of each refined class."""
    grid = report["box"], report["pixel_size"]
    if entries := report.get("refined_classes"):
        curves = {f"Class {entry['number']}": entry["fsc"] for entry in entries}
        return [create_fsc_chart(curves, *grid, "Corrected FSC")]
    directional = report["directional"]
    curves = {
        "Corrected": report["fsc"],
        "Masked": report["fsc_masked"],
        "Unmasked": report["fsc_unmasked"],
        "Phase-randomised": report["fsc_randomized"],
    }
    conical_curves = {
        "Global": report["fsc"],
        "Best direction": directional["best_fsc"],
        "Worst direction": directional["worst_fsc"],
    }
    title = f"Directional FSC (area ratio {directional['area_ratio']:.2f})"
    return [create_fsc_chart(curves, *grid), create_fsc_chart(conical_curves, *grid, title)]


def create_alignment_charts(report: Report) -> list[Chart]:
    """Chart the log-likelihood and the alignment limit by iteration, and the final views."""
    charts = create_convergence_charts(report)[:2]
    return (
        [*charts, create_view_chart("Particles", report["views"])] if "views" in report else charts
    )


def render_refinement_page(report: Report, viewer: dict[str, Any]) -> str:
    """Render the page whose maps are in `viewer`."""
    return render_template(
        "refine",
        report,
        summary=" ".join(format_refinement_summary(report)),
        viewer=viewer,
        resolution_charts=create_resolution_charts(report),
        alignment_charts=create_alignment_charts(report) if "views" in report else [],
    )
