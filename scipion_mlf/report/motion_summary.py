"""The text summary of a continuous motion, which needs no numerical library."""

from __future__ import annotations

from .summaries import ReportEntry


def format_motion_summary(motion: ReportEntry) -> list[str]:
    """Return one line on the report's `motion`, and one on each of its modes."""
    article = "an" if motion["shape"].startswith("open") else "a"
    lines = [
        f"The particles lie on {article} {motion['shape']}, each within "
        f"{max(motion['position_error']):.1%} of its extent."
    ]
    for mode in motion["modes"]:
        position = ", ".join(f"{value:.2f}" for value in mode["position"])
        lines.append(
            f"Mode {mode['number']} at {position}: {mode['population']:.1%} "
            f"± {100 * mode['population_error']:.1f} of the particles."
        )
    return lines if motion["modes"] else [*lines, "No position is significantly preferred."]
