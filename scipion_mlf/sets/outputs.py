"""Conversion of the output files of the jobs to Scipion's objects."""

from __future__ import annotations

import json
import os
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from typing import Any, Callable, Sequence

import numpy as np
from pwem.constants import ALIGN_PROJ
from pwem.objects import Particle, SetOfClasses, SetOfParticles, Transform

from ..io.filaments import HELICAL_LABELS
from ..io.particles import COPY_LABEL, ParticleTable
from ..io.stacks import ImageStacks
from .attributes import MATRIX, get_database, read_attributes
from .conventions import ALIGNMENT, read_poses_2d, to_projection_matrices
from .inputs import ID, read_image
from .optics import set_image_sizes
from .table_import import create_attribute, fill_particles, get_matrices
from .transforms import convert_poses_to_matrices

__all__ = [
    "ResultAssigner",
    "fill_classes",
    "fill_copies",
    "fill_for_relion",
    "fill_members",
    "fill_particles",
    "fill_refined",
]

PROBABILITY = "_mlfClassProbability"
# Columns whose labels start with one of these become attributes of the particles.
_RESULT_PREFIXES = (
    *("mlfClassProbability", "mlfCoordinate", "mlfCore", "mlfSymmetryOrder", "mlfExample"),
    *(
        "mlfPolarity",
        "mlfSite",
        "mlfPosition",
        "mlfInlierProbability",
        "rlnRandomSubset",
        COPY_LABEL,
        *HELICAL_LABELS,
    ),
)
# These describe an earlier classification. RELION's plugin exports a coordinate's class number too.
_CLASS_STATISTICS = (
    "_rlnMaxValueProbDistribution",
    "_rlnLogLikeliContribution",
    "_rlnNrOfSignificantSamples",
    "_rlnClassNumber",
    PROBABILITY,
    "_mlfCore",
    "_mlfExample",
)


class ResultAssigner:
    """A callback that sets a particle's class, alignment and results from a job's output table.

    Parameters
    ----------
    path
        The table. Its column `mlfScipionId` links each row to a particle.
    pixel_size
        The set's sampling rate in Å, which converts the origins to pixels.
    dimensions
        2 for images, 3 for volumes.

    Attributes
    ----------
    ids
        The id of each row's particle, of shape (N,). Symmetry copies are renumbered from 1.
    stale_attributes
        The attributes of an earlier classification, which are not stored again.
    """

    def __init__(self, path: Path, pixel_size: float, dimensions: int = 2) -> None:
        self.table = table = ParticleTable(path)
        columns = table.columns
        self.ids = np.arange(len(table)) + 1 if COPY_LABEL in columns else columns.parse_numbers(ID)
        self._row_by_id = {int(particle_id): row for row, particle_id in enumerate(self.ids)}
        self._class_numbers = columns.parse_numbers("rlnClassNumber", 1).astype(int).tolist()
        self._matrices = get_matrices(table, pixel_size, dimensions) if table.has_poses else None
        labels = [label for label in columns.columns if label.startswith(_RESULT_PREFIXES)]
        # These objects are reused, because a set stores each particle before it reads the next.
        self._transform = Transform()
        self._results = [
            (f"_{label}", create_attribute(label), columns.parse_numbers(label).tolist())
            for label in labels
        ]
        self.stale_attributes = [name for name in _CLASS_STATISTICS if name[1:] not in labels]

    def __call__(self, particle: Particle, _: None = None) -> None:
        """Update `particle`. If it has no row it gets class 0, which Scipion omits from classes."""
        row = self._row_by_id.get(particle.getObjId())
        particle.setClassId(0 if row is None else self._class_numbers[row])
        if row is not None:
            if self._matrices is not None:
                self._transform.setMatrix(self._matrices[row])
                particle.setTransform(self._transform)
            for owner in filter(None, (particle, getattr(particle, "_coordinate", None))):
                for name in self.stale_attributes:
                    if name in vars(owner):
                        getattr(owner, name).setStore(False)
            for name, attribute, values in self._results:
                attribute.set(values[row])
                setattr(particle, name, attribute)

    def get_class_number(self, particle_id: int) -> int:
        """Return the particle's class number, or 0 if it has no row."""
        row = self._row_by_id.get(particle_id)
        return 0 if row is None else self._class_numbers[row]

    def get_stored_values(self, particle_id: int) -> dict[str, Any]:
        """Return the attributes that a call would set, as a set's database stores them."""
        row = self._row_by_id[particle_id]
        values = {name: column[row] for name, _, column in self._results}
        if self._matrices is not None:
            values[MATRIX] = json.dumps(self._matrices[row].tolist())
        return {**values, "_classId": self._class_numbers[row]}


def fill_classes(
    classes: SetOfClasses, path: Path, update_class: Callable[[Any], None], dimensions: int = 2
) -> None:
    """Assign the enabled images of `classes` to the classes in the job's table at `path`.

    `update_class` is called once for each new class. Scipion creates a class's table from its first
    member. The rows are then copied by SQL, which is several times faster than appending objects.
    """
    assigner = ResultAssigner(path, classes.getSamplingRate(), dimensions)
    source = classes.getImages()
    member_ids, class_items = defaultdict(list), []
    for particle_id in read_attributes(source, ["id"])["id"]:
        member_ids[assigner.get_class_number(particle_id)].append(particle_id)

    def register_class(class_item: Any) -> None:
        update_class(class_item)
        class_items.append(class_item)

    first_ids = ", ".join(str(ids[0]) for ids in member_ids.values())
    classes.classifyItems(assigner, register_class, iterParams={"where": f"id IN ({first_ids})"})
    for class_item in class_items:
        _copy_members(class_item, source, member_ids[class_item.getObjId()], assigner)
        classes.update(class_item)
    classes.write()


def _copy_members(
    class_item: Any, source: Any, ids: Sequence[int], assigner: ResultAssigner
) -> None:
    """Replace the only member of `class_item` by the items `ids` of `source`, with results."""
    (database, columns), (source_database, source_columns) = map(get_database, (class_item, source))
    table = f"{database.tablePrefix}Objects"
    # Scipion gives every member the set's sampling rate, and its acquisition if it has none.
    del source_columns["_samplingRate"]
    first_row = database.connection.execute(f"SELECT * FROM {table}").fetchone()
    defaults = {column: first_row[column] for column in first_row.keys()}  # noqa: SIM118
    copied = {name: name for name in ("id", "label", "comment")}
    copied.update(
        {columns[name]: source_columns[name] for name in columns if name in source_columns}
    )
    source_rows = source_database.connection.execute(
        f"SELECT {', '.join(copied.values())} FROM {source_database.tablePrefix}Objects "
        f"WHERE id IN ({', '.join(map(str, ids))})"
    )

    def create_row(source_row: Sequence[Any]) -> tuple[Any, ...]:
        results = assigner.get_stored_values(source_row[0])
        row = {**defaults, **dict(zip(copied, source_row))}
        row.update((columns[name], value) for name, value in results.items())
        return tuple(row.values())

    database.connection.execute(f"DELETE FROM {table}")
    insertion = f"INSERT INTO {table} VALUES ({', '.join('?' * len(defaults))})"
    database.connection.executemany(insertion, map(create_row, source_rows))
    database.commit()
    class_item._size.set(len(ids))


def fill_copies(particles: SetOfParticles, source: SetOfParticles, path: Path) -> None:
    """Append a particle for each row of the job's table at `path`.

    The table may have several rows for one particle of `source`: symmetry copies or sub-particles.
    """
    assigner = ResultAssigner(path, source.getSamplingRate())
    columns = assigner.table.columns
    row_indices_by_id = defaultdict(list)
    for row, source_id in enumerate(columns.get_strings(ID)):
        row_indices_by_id[int(source_id)].append(row)
    defocus_u, defocus_v = (columns.parse_numbers(f"rlnDefocus{axis}", 0).tolist() for axis in "UV")
    particles.copyInfo(source)
    particles.setAlignment(ALIGN_PROJ)
    if subparticles := ImageStacks(columns) if "rlnImageOriginalName" in columns else None:
        # Sub-particles have one pixel size, even if the optics groups of `source` have several.
        set_image_sizes(
            particles, assigner.table.get_min_pixel_size(), int(subparticles.box_sizes[0])
        )
        assigner = ResultAssigner(path, particles.getSamplingRate())
        stack_name = os.path.relpath(subparticles.files[0].path)
    if PROBABILITY[1:] not in columns:  # The job kept the classes of its input.
        assigner.stale_attributes = []
    for particle in source:
        for row in row_indices_by_id[particle.getObjId()]:
            particle.setObjId(int(assigner.ids[row]))
            assigner(particle)
            if subparticles:
                particle.setLocation(int(subparticles.section_indices[row]) + 1, stack_name)
                if particle.hasCTF():  # The defocus includes the site's height in the particle.
                    particle.getCTF().setDefocusU(defocus_u[row])
                    particle.getCTF().setDefocusV(defocus_v[row])
            particles.append(particle)


def fill_refined(particles: SetOfParticles, source: SetOfParticles, paths: Sequence[Path]) -> None:
    """Append the items of `source` that the job's tables at `paths` list, with their new poses."""
    assigners = [ResultAssigner(path, source.getSamplingRate()) for path in paths]
    particles.copyInfo(source)
    particles.setAlignment(ALIGN_PROJ)
    assigner_by_id = {int(item_id): assigner for assigner in assigners for item_id in assigner.ids}
    for particle in source:
        if assigner := assigner_by_id.get(particle.getObjId()):
            assigner(particle)
            particles.append(particle)


def fill_members(
    particles: SetOfParticles,
    classes: SetOfClasses,
    class_numbers: Sequence[int],
    min_probability: float = 0,
) -> None:
    """Fill `particles` with the members of `class_numbers` that reach `min_probability`.

    Scipion creates the table from one particle. The rows are then copied by SQL, 20 times faster.
    """
    particles.copyInfo(classes.getImages())
    particles.setAlignment(classes[class_numbers[0]].getAlignment())
    particles.append(classes[class_numbers[0]].getFirstItem())
    particles.write()
    particles.close()
    with closing(sqlite3.connect(particles.getFileName())) as database, database:
        database.execute("ATTACH ? AS source", [classes.getFileName()])
        query = "SELECT column_name FROM Classes WHERE label_property = ?"
        (column,) = database.execute(query, [PROBABILITY]).fetchone()
        database.execute("DELETE FROM Objects")
        for number in class_numbers:
            members = f"SELECT * FROM source.Class{number:03d}_Objects WHERE {column} >= ?"
            database.execute(f"INSERT INTO Objects {members}", [min_probability])
    particles.load()


def fill_for_relion(particles: SetOfParticles, source: SetOfParticles) -> None:
    """Copy the enabled particles of an ALIGN_2D set, with the same poses as ALIGN_PROJ.

    RELION's and Xmipp's plugins read an ALIGN_2D translation differently, but agree on this type.
    `source` must be committed to its file.
    """
    attributes = read_attributes(source, ("id", *ALIGNMENT))
    matrices = to_projection_matrices(
        convert_poses_to_matrices(read_poses_2d(attributes, read_image))
    )
    particles.copyInfo(source)
    particles.setAlignment(ALIGN_PROJ)
    particles.setStreamState(SetOfParticles.STREAM_CLOSED)
    particles.write(properties=False)
    particles.close()
    with closing(sqlite3.connect(particles.getFileName())) as database, database:
        with closing(sqlite3.connect(source.getFileName())) as source_database:
            source_database.backup(database)
        query = "SELECT column_name FROM Classes WHERE label_property = ?"
        (column,) = database.execute(query, [MATRIX]).fetchone()
        rows = zip(map(json.dumps, matrices.tolist()), attributes["id"])
        database.executemany(f"UPDATE Objects SET {column} = ? WHERE id = ?", rows)
        database.execute("DELETE FROM Objects WHERE NOT enabled")
    particles.load()
    particles.write()
