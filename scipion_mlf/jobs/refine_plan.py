"""The maps that one refine command computes, and the options that each takes from its input."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import InputError
from ..io.labels import ANGLES
from ..io.particles import ParticleTable
from ..options import RefineOptions
from ..options.refine import INHERITED_SYMMETRY, MIN_REFINED_PARTICLE_COUNT
from .resolution import read_source_report

log = logging.getLogger(__name__)


def plan_refinements(path: Path, options: RefineOptions) -> list[RefineOptions]:
    """Return the options of each refinement of the particle table `path`.

    The classes are those of `options.from_class`, or else the good ones of the run that wrote the
    table. 3D classes get one refinement each, and 2D classes one in all.
    """
    table = ParticleTable(path, options.pixel_size, options.from_class)
    source = read_source_report(path)
    if source.get("unfinished"):
        raise InputError(f"{path.parent}: the run is unfinished; wait for it, or resume it")
    entries = {entry["number"]: entry for entry in source.get("classes", ())}
    class_numbers = table.columns.parse_numbers("rlnClassNumber", 0).astype(int)
    numbers, sizes = (values.tolist() for values in np.unique(class_numbers, return_counts=True))
    has_poses = bool(np.any(table.columns.parse_numbers(ANGLES[1], 0) % 180))
    if not (has_poses or options.reference or options.helix):
        raise InputError(
            f"{path}: has no 3D poses; give --reference, or the result of classify3d, which can "
            "start ab initio"
        )
    is_run = path.name == "particles.star" and set(numbers) <= set(entries)
    groups: list[tuple[tuple[int, ...], dict[str, Any]]]
    if not (options.from_class or is_run):
        entry = entries.get(numbers[0], {}) if len(numbers) == 1 else source
        groups = [((), entry)]
    else:
        is_separate = has_poses and not options.merge_classes
        if not options.from_class:
            min_size = MIN_REFINED_PARTICLE_COUNT if is_separate else 1
            numbers = _select_good_classes(path, entries, dict(zip(numbers, sizes)), min_size)
        subsets = [(number,) for number in numbers] if is_separate else [tuple(numbers)]
        groups = [(subset, entries.get(subset[0], {})) for subset in subsets]
    if len(options.reference) not in (0, 1, len(groups)):
        raise InputError(
            f"{path}: gives {len(groups)} maps to refine, but --reference has "
            f"{len(options.reference)}; give one reference, or one for each class"
        )
    plans = []
    for index, (subset, entry) in enumerate(groups):
        size = int(np.isin(class_numbers, subset).sum())
        if len(groups) > 1 and size < MIN_REFINED_PARTICLE_COUNT:
            raise InputError(
                f"{path}: class {subset[0]} has {size} particles, too few to refine; omit it from "
                "--from-class"
            )
        reference = options.reference[index : index + 1] or options.reference
        plan = replace(options, from_class=subset, reference=reference)
        plans.append(_inherit_options(plan, source if has_poses else {}, entry))
    return plans


def _select_good_classes(
    path: Path, entries: dict[int, dict[str, Any]], sizes: dict[int, int], min_size: int
) -> list[int]:
    good = [number for number in sizes if not entries[number].get("junk")]
    if small := [number for number in good if sizes[number] < min_size]:
        log.warning(
            f"These classes have fewer than {min_size} particles, and are not refined: "
            f"{', '.join(map(str, small))}."
        )
    if len(small) == len(good):
        raise InputError(f"{path}: has no good class to refine; choose classes with --from-class")
    return [number for number in good if number not in small]


def _inherit_options(
    options: RefineOptions, source: dict[str, Any], entry: dict[str, Any]
) -> RefineOptions:
    """Fill in the symmetry and diameter from the `source` report and its class's `entry`."""
    source_options = source.get("options", {})
    if options.symmetry == INHERITED_SYMMETRY:
        # After symmetry expansion, the classes differ in one asymmetric unit.
        is_imposed = not source_options.get("expand") and source.get("job") != "occupancy"
        symmetry = source_options.get("symmetry", "C1") if is_imposed else "C1"
        options = replace(options, symmetry=symmetry)
    if not options.helix:
        helix = (entry["twist"], entry["rise"]) if "twist" in entry else source_options.get("helix")
        options = replace(options, helix=helix)
    if not (options.diameter or options.pixel_size):
        options = replace(options, diameter=source_options.get("diameter"))
    return options
