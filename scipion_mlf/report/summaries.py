"""Text summaries of report.json, shared by report.html and Scipion's summary panel.

Scipion imports this module with its forms, so it must not import a numerical library or Jinja2.
"""

from __future__ import annotations

from typing import Any, Dict

Report = Dict[str, Any]  # the content of report.json
ReportEntry = Dict[str, Any]  # an item of one of its lists, such as `classes` or `residues`

NO_GOOD_CLASS_MESSAGE = "No class is good: all particles are outliers or junk."
_LIMIT_NAMES = {"nyquist": "Nyquist", "alignment": "alignment", "reference": "reference"}


def get_good_classes(report: Report) -> list[ReportEntry]:
    """Return the report's entries for the classes that are neither empty nor junk."""
    return [entry for entry in report["classes"] if entry["particles"] and not entry["junk"]]


def has_motion_analysis(report: Report) -> bool:
    """Return whether a classification passes a continuum to covariance, in `motion/`."""
    options = report["options"]
    is_enabled = not (options.get("skip_motion", True) or options.get("helix"))
    return is_enabled and any("continuum" in entry for entry in report["classes"])


def get_resolution_limit(entry: ReportEntry) -> str | None:
    """Return what limits the resolution of a class or a report, or None if it may be quoted."""
    # Runs of the first release record only whether the resolution exceeds the alignment limit.
    default = None if entry.get("resolution_confirmed", True) else "alignment"
    return entry.get("resolution_limit", default)


def format_resolution(entry: ReportEntry) -> str:
    """Format the resolution of a class or a report, as in "7.1 Å (Nyquist limit)"."""
    limit = get_resolution_limit(entry)
    return f"{entry['resolution']:.1f} Å" + (f" ({_LIMIT_NAMES[limit]} limit)" if limit else "")


def format_class_status(entry: ReportEntry) -> str:
    """Return "empty", "merged", "outliers", "junk" or the resolution."""
    if not entry["particles"]:
        return "merged" if "same_as" in entry else "empty"
    if entry["junk"]:
        return "outliers" if entry["outliers"] else "junk"
    return format_resolution(entry) if "resolution" in entry else ""


def format_class_details(entry: ReportEntry) -> str:
    """Format a class's size, status and helical symmetry."""
    parts = f"{entry['share']:.1%}", format_class_status(entry), format_helical_symmetry(entry)
    return ", ".join(filter(None, parts))


def format_class_summary(entry: ReportEntry) -> str:
    return f"Class {entry['number']}: {format_class_details(entry)}"


def format_classification_findings(report: Report) -> list[str]:
    """State what a finished classification found, one sentence per item."""
    entries = sorted(get_good_classes(report), key=lambda entry: -entry["share"])
    lines = [NO_GOOD_CLASS_MESSAGE]
    if entries:
        fraction = sum(entry["share"] for entry in entries)
        subject = f"{len(entries)} good classes have" if entries[1:] else "One good class has"
        lines = [f"{subject} {fraction:.1%} of the {report['particles']} particles."]
        lines += ["The rest are junk or outliers."] * (fraction < 0.9995)
        best = report["classes"][report["best"] - 1]
        if entries[1:]:
            lines.append(
                f"Their sizes range from {entries[-1]['share']:.1%} to {entries[0]['share']:.1%}, "
                f"and class {best['number']} has the best resolution, {format_resolution(best)}."
            )
        else:
            lines.append(f"Its resolution is {format_resolution(best)}.")
    ending = "converged" if report["converged"] else "stopped"
    lines.append(
        f"The run {ending} after {len(report['iterations'])} iterations, with a mean class "
        f"probability of {report['confidence']:.2f}."
    )
    if report["options"].get("method", "mlf") != "mlf":
        lines.append(
            "This method overestimates it, because it scores each particle against maps that "
            "include it."
        )
    return lines


def format_helical_symmetry(entry: ReportEntry) -> str:
    """Return a class's twist and rise, or "" if it is not helical."""
    return f"twist {entry['twist']:.3f}°, rise {entry['rise']:.3f} Å" if "twist" in entry else ""


def format_symmetry_order(order: int) -> str:
    """Name the order of a rotational symmetry; 0 means that no harmonic dominates."""
    return f"{order}-fold" if order else "unclear"


def format_classical_summary(report: Report) -> str:
    """Summarise an alignment, MSA, rotational spectra or clustering job in one sentence."""
    inputs = f"{report['particles']} {'images' if report['dimensions'] == 2 else 'volumes'}"
    if "shares" in report:
        ratios = report["shares"]
        return f"{len(ratios)} components explain {sum(ratios):.1%} of the variance of {inputs}."
    if "orders" in report:
        fractions = (
            f"{entry['share']:.1%} {format_symmetry_order(order)}"
            for entry, order in zip(report["classes"], report["orders"])
        )
        return f"{inputs}: {', '.join(fractions)}."
    class_count = sum(bool(entry["particles"]) for entry in report["classes"])
    text = f"{inputs} are in {class_count} class{'es' * (class_count != 1)}"
    if "examples" in report:
        text += f", learnt from {report['examples']} training examples"
    if "in_cores" in report:
        text += f", {report['in_cores']} of them in the class cores"
    return f"{text}."


def format_residue_caption(entry: ReportEntry) -> str:
    """Format a residue's name, chain, number and score, as in "LYS A3: 0.12"."""
    return "{name} {chain}{number}: {score:.2f}".format(**entry)


def format_residue_fit_summary(report: Report) -> str:
    """Summarise the search hits or the built residues of a fit-residues job."""
    if "hits" in report:
        hits = report["hits"]
        return f"The best of {len(hits)} hits has a map correlation of {hits[0]['score']:.2f}."
    residues = report["residues"]
    built_count = sum(entry["built"] for entry in residues)
    unsupported_count = sum(not entry["supported"] for entry in residues)
    text = (
        f"{built_count} of {len(residues)} residues were built. "
        f"The density does not support {unsupported_count}."
    )
    if "q_score" in report:  # absent from runs of the first release
        outlier_count = sum(entry["rotamer_outlier"] for entry in residues)
        text += (
            f" Mean Q-score: {report['q_score']:.2f}; clashes: {len(report['clashes'])}; "
            f"rotamer outliers: {outlier_count}."
        )
    return text


def format_occupancy_summary(report: Report) -> list[str]:
    """Summarise an occupancy job, one sentence per item."""
    if report["varies"]:
        lower, upper = report["interval"]
        lines = [
            f"The occupancy is {report['occupancy']:.1%} "
            f"(95% interval: {lower:.1%} to {upper:.1%}, including sampling error).",
            f"Occupied and empty sites are {report['separation']:.1f} standard deviations apart.",
        ]
        if binding := report["binding"]:
            lines.append(
                f"Binding {'appears' if binding == 'independent' else 'is'} {binding}: the "
                f"correlation between two sites of a particle is {report['correlation']:.2f} ± "
                f"{report['correlation_error']:.2f}."
            )
    else:
        lines = [
            "The site shows no significant variance: it is always empty, always occupied, or its "
            "signal is too weak."
        ]
    if control := report["decoy"]:
        lines.append(
            f"The control site (decoy) shows {'' if control['varies'] else 'no '}significant "
            "variance."
        )
    return lines
