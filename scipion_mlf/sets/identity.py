"""Matching the particles of two sets. Neither an id nor a file name identifies a particle."""

from __future__ import annotations

from pathlib import Path
from typing import Iterable

import numpy as np

from ..algorithms.backend.kernels import Array
from ..io.image_matching import ImageKey, compute_image_keys
from ..io.image_paths import strip_format_tag
from ..io.images import IMAGE_SUFFIXES
from ..io.table import Table
from .attributes import DEFOCUS, LOCATION, MICROGRAPH_NAME, POSITION, Attributes

_PICK = MICROGRAPH_NAME, *POSITION, DEFOCUS[0]
IDENTITY = "id", *LOCATION, *_PICK


def match_particles(queries: Attributes, candidates: Attributes) -> Array:
    """Return for each query the index of the same particle in `candidates`, or -1.

    Both contain the attributes `IDENTITY`. Two particles are the same if they have the same image,
    or else the same micrograph, coordinates and defocus, as after filtering.
    """
    file_keys = _compute_file_keys([*queries["_filename"], *candidates["_filename"]])

    def get_keys(particles: Attributes) -> list[list[tuple]]:
        images = [
            (max(index, 1), file_keys[file_name])
            for index, file_name in zip(*(particles[name] for name in LOCATION))
        ]
        picks = list(zip(*(particles[name] for name in _PICK)))
        # Symmetry copies share their image and pick, so a match with an equal id comes first.
        image_ids, pick_ids = (
            [(*key, particle_id) for key, particle_id in zip(keys, particles["id"])]
            for keys in (images, picks)
        )
        return [image_ids, images, pick_ids, picks]

    matches = np.full(len(queries["id"]), -1)
    for query_keys, candidate_keys in zip(get_keys(queries), get_keys(candidates)):
        index_by_key = {key: index for index, key in enumerate(candidate_keys) if None not in key}
        matches = np.where(matches < 0, [index_by_key.get(key, -1) for key in query_keys], matches)
    return matches.astype(int)


def _compute_file_keys(file_names: Iterable[str]) -> dict[str, ImageKey]:
    """Map each name to a key that is equal for links to one file and for copies of it.

    A file in a format that only Scipion reads is identified by its resolved path alone.
    """
    paths = {name: Path(strip_format_tag(name)) for name in set(file_names)}
    keys: dict[str, ImageKey] = {name: path.resolve() for name, path in paths.items()}
    if names := [name for name, path in paths.items() if path.suffix in IMAGE_SUFFIXES]:
        # The names are relative to the project, which is the working directory.
        table = Table(Path("set.star"), {"rlnImageName": [f"1@{name}" for name in names]})
        keys.update(zip(names, compute_image_keys([table])[0]))
    return keys
