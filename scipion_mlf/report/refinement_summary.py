"""Text summaries of a refinement or a post-processing. Scipion imports this with its forms."""

from __future__ import annotations

from .summaries import Report, format_helical_symmetry, format_resolution


def format_refinement_summary(report: Report) -> list[str]:
    """Summarise a finished run, one sentence per item."""
    if entries := report.get("refined_classes"):
        return [
            f"Class {entry['number']}: {format_resolution(entry)} from {entry['particles']} "
            "particles."
            for entry in entries
        ]
    kind = "gold-standard resolution" if report["job"] == "refine" else "resolution"
    best, median, worst = report["local_resolution"]
    lines = [
        f"The {kind} is {format_resolution(report)}, at FSC = 0.143.",
        f"The local resolution is {median:.1f} Å, and from {best:.1f} to {worst:.1f} Å in 90% of "
        "the mask.",
        "The resolution is too low to fit a B-factor, so the map is only weighted by its FSC."
        if report["b_factor"] is None
        else f"The map is sharpened with a B-factor of {report['b_factor']:.0f} Å².",
    ]
    if report.get("outliers"):
        lines.append(f"{report['outliers']} of {report['particles']} particles are outliers.")
    if helix := format_helical_symmetry(report):
        lines.append(f"The helix has {helix}.")
    return lines
