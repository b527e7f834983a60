"""Optics groups, which sets store as the text of a STAR table in `opticsGroupInfo`.

RELION's plugin reads the table of the set's acquisition. Each imported particle also stores its own
group's row, because Scipion's union of sets keeps only the first set's table.
"""

from __future__ import annotations

import re
from collections import Counter
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Dict, Iterable, Sequence

import numpy as np
from pwem.objects import SetOfParticles

from ..algorithms.data.common_grid import PIXEL_SIZE_TOLERANCE
from ..errors import InputError
from ..io.image_paths import strip_format_tag
from ..io.images import IMAGE_SUFFIXES, ImageFile
from ..io.labels import CTF_CORRECTED, DEFAULT_MICROSCOPE, PHASE_FLIPPED, PREMULTIPLIED
from ..io.particles import ParticleTable
from ..io.star import read_star, write_star
from ..io.table import Table
from .attributes import Attributes

OpticsGroup = Dict[str, str]  # one row of an optics table

NUMBER, NAME = "rlnOpticsGroup", "rlnOpticsGroupName"
PIXEL_SIZE, BOX_SIZE = "rlnImagePixelSize", "rlnImageSize"
MICROSCOPE = tuple(DEFAULT_MICROSCOPE)
_ACQUISITION = tuple(
    f"_acquisition._{name}" for name in ("voltage", "sphericalAberration", "amplitudeContrast")
)
OPTICS_ATTRIBUTES = "_rlnOpticsGroup", "_acquisition.opticsGroupInfo", "_filename", *_ACQUISITION

_FLAGS = PHASE_FLIPPED, CTF_CORRECTED, PREMULTIPLIED
# The value that is equivalent to a missing column.
_NEUTRAL_VALUES = {
    **dict.fromkeys((*_FLAGS, "rlnBeamTiltX", "rlnBeamTiltY", "rlnMagMat01", "rlnMagMat10"), "0"),
    **dict.fromkeys(("rlnMagMat00", "rlnMagMat11"), "1"),
    **dict.fromkeys(("rlnOddZernike", "rlnEvenZernike"), "[0]"),
}
# Tables without an optics block have these in each row.
_ROW_LABELS = (
    *(NUMBER, NAME, *MICROSCOPE, *_NEUTRAL_VALUES),
    *("rlnMicrographPixelSize", "rlnMicrographOriginalPixelSize"),
)
_REMEDY = (
    "import the STAR file with this plugin's 'import particles', or process each optics group as a "
    "set of its own"
)


def get_table_groups(
    table: ParticleTable, pixel_size: float, box_size: int
) -> tuple[list[OpticsGroup], list[int]]:
    """Return the optics groups that a table uses, and each row's index into them."""
    block_labels = table.blocks["optics"].columns if "optics" in table.blocks else ()
    labels = [
        label for label in dict.fromkeys((*block_labels, *_ROW_LABELS)) if label in table.columns
    ]
    default = None if "rlnDefocusU" in table.columns else 0
    table.columns.parse_columns(MICROSCOPE, default)  # validates
    keys = zip(*map(table.columns.get_strings, labels)) if labels else [()] * len(table)
    index_by_key: dict[tuple[str, ...], int] = {}
    indices = [index_by_key.setdefault(key, len(index_by_key)) for key in keys]
    sizes = _format_sizes(pixel_size, box_size)
    groups = [{**DEFAULT_MICROSCOPE, **dict(zip(labels, key)), **sizes} for key in index_by_key]
    return groups, indices


def get_set_groups(
    particles: SetOfParticles, attributes: Attributes
) -> tuple[list[OpticsGroup], list[int]]:
    """Return a set's optics groups, and the number for each row of its `OPTICS_ATTRIBUTES`."""
    keys = list(zip(*(attributes[name] for name in OPTICS_ATTRIBUTES)))
    distinct_keys = list(dict.fromkeys(keys))
    set_groups = parse_groups(particles.getAcquisition().opticsGroupInfo.get())
    text_counts = Counter(number for number, _ in {key[:2] for key in distinct_keys})
    acquisition = particles.getAcquisition()
    set_microscope = [acquisition.getAttributeValue(name.split(".")[1]) for name in _ACQUISITION]
    groups: list[OpticsGroup] = []
    number_by_key, number_by_group = {}, {}
    for key in distinct_keys:
        number, text, file_name, *microscope = key
        own_groups = parse_groups(text)
        # Particles that describe one number differently come from a union of sets.
        is_union = bool(own_groups) and text_counts[number] > 1
        source = own_groups if is_union or not set_groups else set_groups
        if number is None and len(own_groups) == 1 and len(source) > 1:
            source = own_groups
        group = _select_group(source, number, file_name)
        if len(own_groups) == 1:  # the flags describe the image, whichever set it is in
            own_flags = {flag: own_groups[0].get(flag, "0") for flag in _FLAGS}
            group = {**own_groups[0], **group, **own_flags}
        # An acquisition can be edited, but that of a set with several groups is only the first's.
        for label, own_value, set_value in zip(MICROSCOPE, microscope, set_microscope):
            if len(source) < 2 or label not in group:
                group[label] = str(set_value if own_value is None else own_value)
        group.update(_get_sizes(particles, source, group, file_name))
        if particles.isPhaseFlipped():
            group[PHASE_FLIPPED] = "1"
        if particles.isAmplitudeCorrected():
            group[CTF_CORRECTED] = "1"
        if number is not None and group.get(NUMBER) != str(number):
            group.update({NUMBER: str(number), NAME: f"opticsGroup{number}"})
        if (cache_key := tuple(group.items())) not in number_by_group:
            number_by_group[cache_key] = int(register_group(groups, group)[NUMBER])
        number_by_key[key] = number_by_group[cache_key]
    return groups, [number_by_key[key] for key in keys]


def register_group(groups: list[OpticsGroup], group: OpticsGroup) -> OpticsGroup:
    """Return the member of `groups` that equals `group`, which is appended if there is none.

    A new group keeps its number and name unless another group has them.
    """
    name = re.sub(r"\s", "_", group.get(NAME, f"opticsGroup{group.get(NUMBER, 1)}"))
    values = _get_significant_values(group)
    for other in groups:
        has_same_name = other[NAME] in (name, f"{name}_{other[NUMBER]}")
        if has_same_name and _get_significant_values(other) == values:
            return other
    numbers = [int(other[NUMBER]) for other in groups]
    number = int(float(group.get(NUMBER, 1)))
    if number in numbers or number < 1:
        number = max(numbers, default=0) + 1
    if any(other[NAME] == name for other in groups):
        name = f"{name}_{number}"
    groups.append({**group, NUMBER: str(number), NAME: name})
    return groups[-1]


def create_optics_table(groups: Sequence[OpticsGroup], path: Path) -> Table:
    """Return `groups` by number. A column that some lack is kept if it has a neutral value."""
    groups = sorted(groups, key=lambda group: int(group[NUMBER]))
    columns: dict[str, Sequence[str]] = {}
    for label in dict.fromkeys((NUMBER, NAME, *(label for group in groups for label in group))):
        if label in _FLAGS:
            if any(flags := [has_flag(group, label) for group in groups]):
                columns[label] = [str(int(flag)) for flag in flags]
        elif label in _NEUTRAL_VALUES or all(label in group for group in groups):
            neutral_value = _get_neutral_value(label, groups)
            columns[label] = _unify_types(group.get(label, neutral_value) for group in groups)
    return Table(path, columns)


def has_flag(group: OpticsGroup, label: str) -> bool:
    return _parse_value(group.get(label, "0")) != 0


def format_groups(groups: Sequence[OpticsGroup]) -> str:
    """Return the text for `opticsGroupInfo`."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "optics.star")
        write_star(path, {"optics": create_optics_table(groups, path)})
        return path.read_text("utf-8", "replace")


@lru_cache(maxsize=1024)
def parse_groups(text: str | None) -> list[OpticsGroup]:
    """Return the rows of an `opticsGroupInfo`. They are cached, so callers must not modify them."""
    if not text:
        return []
    with TemporaryDirectory() as directory:
        path = Path(directory, "opticsGroupInfo.star")
        path.write_text(text, "utf-8")
        columns = read_star(path)["optics"].columns
    return [dict(zip(columns, values)) for values in zip(*columns.values())]


def set_image_sizes(particles: SetOfParticles, pixel_size: float, box_size: int) -> None:
    """Record that the images of every optics group now have these sizes."""
    particles.setSamplingRate(pixel_size)
    text = particles.getAcquisition().opticsGroupInfo
    sizes = _format_sizes(pixel_size, box_size)
    if groups := parse_groups(text.get()):
        text.set(format_groups([{NAME: f"opticsGroup{g[NUMBER]}", **g, **sizes} for g in groups]))


def _select_group(groups: Sequence[OpticsGroup], number: int | None, file_name: str) -> OpticsGroup:
    """Return a copy of a particle's group, or an empty one if `groups` does not describe it.

    The readers of RELION's and Xmipp's plugins drop the `number`. The sizes in the stack's header
    may still identify the group.
    """
    if len(groups) < 2:
        return dict(*groups)
    if number is not None:
        return next((dict(group) for group in groups if int(group[NUMBER]) == number), {})
    if file := _open_stack(file_name):
        for label, value in (BOX_SIZE, file.shape[-1]), (PIXEL_SIZE, file.pixel_size):
            groups = [group for group in groups if _is_close(group.get(label), value)] or groups
    first, *others = map(_get_significant_values, groups)
    differing = {
        label
        for other in others
        for label in (*first, *other)
        if not _is_close(first.get(label), other.get(label))
    }
    if conflicts := sorted(differing & {*MICROSCOPE, *_FLAGS, PIXEL_SIZE}):
        raise InputError(
            f"The set's optics groups differ in {', '.join(conflicts)}, but its particles have no "
            f"_rlnOpticsGroup, which another plugin dropped; {_REMEDY}."
        )
    return {label: value for label, value in groups[0].items() if label not in differing}


def _get_sizes(
    particles: SetOfParticles, groups: Sequence[OpticsGroup], group: OpticsGroup, file_name: str
) -> OpticsGroup:
    """Return the size columns for one `group` of `groups`.

    Other plugins resample a set without updating its optics table, so the table only counts
    where its groups differ. The set's sampling rate is that of the first group.
    """
    pixel_size, box_size = particles.getSamplingRate(), particles.getXDim()
    pixel_sizes = [float(other[PIXEL_SIZE]) for other in groups if PIXEL_SIZE in other]
    has_several_boxes = len({other.get(BOX_SIZE) for other in groups}) > 1
    if file := _open_stack(file_name) if has_several_boxes else None:
        box_size = file.shape[-1]
    if PIXEL_SIZE in group and len(set(pixel_sizes)) > 1:
        is_resampled = not any(_is_close(pixel_size, size) for size in pixel_sizes)
        if has_several_boxes and (is_resampled or not _is_close(group.get(BOX_SIZE), box_size)):
            raise InputError(
                "The set's optics groups differ in pixel size and box size, and its images were "
                f"resized afterwards, so their pixel sizes are unknown; {_REMEDY}."
            )
        scale = pixel_size / pixel_sizes[0] if is_resampled else 1
        pixel_size = scale * float(group[PIXEL_SIZE])
    elif file and _has_other_voxel_size(file, particles):
        raise InputError(
            f"{file.path} has {file.pixel_size:g} Å per pixel, unlike the set's first stack, "
            "but the "
            f"import gave every optics group {pixel_size:g} Å; {_REMEDY}."
        )
    return _format_sizes(pixel_size, box_size)


def _has_other_voxel_size(file: ImageFile, particles: SetOfParticles) -> bool:
    first_file = _open_stack(particles.getFirstItem().getFileName())
    sizes = file.pixel_size, first_file.pixel_size if first_file else 0
    return not {0, 1} & set(sizes) and not _is_close(*sizes)  # 0 and 1 mean unknown


def _open_stack(file_name: str) -> ImageFile | None:
    path = Path(strip_format_tag(file_name))
    return ImageFile.from_path(path) if path.suffix in IMAGE_SUFFIXES else None


def _format_sizes(pixel_size: float, box_size: int) -> OpticsGroup:
    return {
        PIXEL_SIZE: str(float(pixel_size)),
        BOX_SIZE: str(box_size),
        "rlnImageDimensionality": "2",
    }


def _get_significant_values(group: OpticsGroup) -> dict[str, float | str]:
    """Return the parsed values, without the number, the name and neutral values."""
    return {
        label: _parse_value(value)
        for label, value in group.items()
        if label not in (NUMBER, NAME)
        and not (label in _NEUTRAL_VALUES and _is_neutral(label, value))
    }


def _is_neutral(label: str, value: str) -> bool:
    expected = float(_NEUTRAL_VALUES[label].strip("[]"))
    return all(_parse_value(term) == expected for term in value.strip("[]").split(","))


def _get_neutral_value(label: str, groups: Sequence[OpticsGroup]) -> str:
    """RELION expects equally long coefficient lists in all groups."""
    value = _NEUTRAL_VALUES.get(label, "")
    if value.startswith("["):
        return "[0" + ",0" * max(group.get(label, "").count(",") for group in groups) + "]"
    return value


def _unify_types(values: Iterable[str]) -> list[str]:
    """RELION's plugin takes a column's type from its first row, so 0 must not precede 0.5."""
    texts = list(values)
    parsed = list(map(_parse_value, texts))
    is_float = all(isinstance(value, float) for value in parsed)
    is_integer = all(text.lstrip("-").isdecimal() for text in texts)
    return list(map(str, parsed)) if is_float and not is_integer else texts


def _parse_value(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _is_close(first: float | str | None, second: float | str | None) -> bool:
    values = _parse_value(str(first)), _parse_value(str(second))
    if isinstance(values[0], float) and isinstance(values[1], float):
        return bool(np.isclose(values[0], values[1], PIXEL_SIZE_TOLERANCE, 0))
    return values[0] == values[1]
