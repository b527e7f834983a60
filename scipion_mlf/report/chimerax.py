"""The ChimeraX script that shows the maps of a job as report.html does."""

from __future__ import annotations

from typing import Any

from .charts import get_color

CHIMERAX_SCRIPT = "maps.cxc"
_FIRST_MODEL_ID = 101  # leaves the models that are open already unchanged
_POSITIVE_COLOR, _NEGATIVE_COLOR, _MAP_COLOR = "#e0301e", "#2882ff", "#c8c8c8"


def format_chimerax_script(viewer: dict[str, Any]) -> str:
    """Return commands that open the files of a `create_map_viewer`, contoured and coloured.

    ChimeraX resolves the file names against the directory of the script.
    """
    maps = [entry for entry in viewer["maps"] if entry["file"]]
    lines = [f"# Open with: chimerax {CHIMERAX_SCRIPT}"]
    if viewer["isMovie"]:
        file_names = " ".join(entry["file"] for entry in maps)
        lines += [
            f"open {file_names} vseries true id {_FIRST_MODEL_ID}",
            f"volume #{_FIRST_MODEL_ID} style surface level {maps[0]['level']:.4g} "
            f"color {_MAP_COLOR} step 1",
            f"vseries slider #{_FIRST_MODEL_ID}",
        ]
    else:
        lines += _format_map_commands(maps, viewer["coloring"]["isSigned"])
    return "\n".join([*lines, "set bgColor white", "lighting soft", "view", ""])


def _format_map_commands(maps: list[dict[str, Any]], is_signed: bool) -> list[str]:
    """Return commands that show the first map. The overlays are numbered after the maps."""
    lines = []
    for number, entry in enumerate(maps, _FIRST_MODEL_ID):
        color = get_color(number - _FIRST_MODEL_ID) if len(maps) > 1 else _MAP_COLOR
        lines += [
            f"open {entry['file']} id {number}",
            f"volume #{number} style surface level {entry['level']:.4g} color {color} step 1",
        ]
    hidden_numbers = list(range(_FIRST_MODEL_ID + 1, _FIRST_MODEL_ID + len(maps)))
    overlays = [
        (number, entry["overlay"])
        for number, entry in enumerate(maps, _FIRST_MODEL_ID)
        if entry["overlay"] and entry["overlay"]["file"]
    ]
    for overlay_number, (number, overlay) in enumerate(overlays, _FIRST_MODEL_ID + len(maps)):
        lines.append(f"open {overlay['file']} id {overlay_number}")
        if is_signed:
            level = f"{overlay['threshold']:.4g}"
            lines.append(
                f"volume #{overlay_number} style surface level -{level} color {_NEGATIVE_COLOR} "
                f"level {level} color {_POSITIVE_COLOR} step 1"
            )
        else:
            low, high = overlay["range"]
            lines.append(
                f"color sample #{number} map #{overlay_number} palette blue-white-red "
                f"range {low:.4g},{high:.4g}" + " key true" * (number == _FIRST_MODEL_ID)
            )
        if number > _FIRST_MODEL_ID or not is_signed:
            hidden_numbers.append(overlay_number)
    return lines + [f"volume #{number} hide" for number in hidden_numbers]
