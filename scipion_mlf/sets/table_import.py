"""Importing a particle table into a Scipion set."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Sequence

from pwem.constants import ALIGN_2D, ALIGN_PROJ
from pwem.objects import Acquisition, Coordinate, CTFModel, Particle, SetOfParticles, Transform
from pyworkflow.object import Float, Integer, String

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.poses import Poses, convert_eulers_to_rotations
from ..errors import InputError
from ..io.filaments import TUBE_LABEL
from ..io.labels import ANGLES, DEFOCUS_LABELS, ORIGINS, PIXEL_ORIGINS
from ..io.particles import COPY_LABEL, ParticleTable
from ..io.stacks import ImageStacks
from . import optics
from .attributes import DEFOCUS, MICROGRAPH_NAME, POSITION, Attributes, read_attributes
from .inputs import COORDINATE_LABELS, EXACT_POSITION, MICROGRAPH, PRESERVED_LABELS
from .transforms import MATRIX_DECIMALS, convert_poses_to_matrices

_INTEGER_LABELS = ("rlnRandomSubset", COPY_LABEL, TUBE_LABEL)
_MAGNIFICATION = 50_000  # unused, but Scipion ignores an acquisition without one


def create_attribute(label: str) -> Any:
    """Return an empty Scipion scalar of the type of the STAR column `label`."""
    return Integer() if label in _INTEGER_LABELS else Float()


def get_matrices(table: ParticleTable, pixel_size: float, dimensions: int = 2) -> Array:
    """Return the alignments (N, 4, 4), with any Z origin. A missing angle is 0."""
    if ORIGINS[2] in table.columns or PIXEL_ORIGINS[2] in table.columns:
        dimensions = 3
    eulers = table.columns.parse_columns(ANGLES, 0)
    poses = Poses(convert_eulers_to_rotations(eulers), table.read_origins(pixel_size, dimensions))
    return convert_poses_to_matrices(poses).round(MATRIX_DECIMALS)


def fill_particles(particles: SetOfParticles, table: ParticleTable) -> None:
    """Append the rows of `table` whose images are not in `particles` yet.

    Raises InputError if the rows differ from each other or from the earlier particles in a
    property of which a set has only one value.
    """
    columns = table.columns
    stacks = ImageStacks(columns)
    table.fill_pixel_sizes(stacks)
    pixel_sizes = table.get_pixel_sizes()
    _require_uniform_size(table, pixel_sizes, stacks.box_sizes)
    pixel_size, box_size = float(pixel_sizes[0]), int(stacks.box_sizes[0])
    table_groups, group_indices = optics.get_table_groups(table, pixel_size, box_size)
    flips = {optics.has_flag(group, optics.PHASE_FLIPPED) for group in table_groups}
    if len(flips) > 1:
        raise InputError(
            f"{table.path}: only some images are phase-flipped; import them separately"
        )
    is_flipped = flips.pop()
    has_ctf = columns.has_any(DEFOCUS_LABELS)

    # Scipion would read a stack named .mrc as a volume.
    file_names = [
        f"{file.path}:mrcs" if file.path.suffix == ".mrc" else str(file.path)
        for file in stacks.files
    ]
    values: Attributes = {
        "_index": (stacks.section_indices + 1).tolist(),
        "_filename": [file_names[file_index] for file_index in stacks.file_indices],
    }
    new_row_indices: Sequence[int] = range(len(table))
    particle = _create_particle(table, has_ctf)
    if particles.getSize():
        earlier = particles.getUniqueValues(list(values))
        locations = set(zip(earlier["_index"], earlier["_filename"]))
        new_row_indices = [
            row for row, key in enumerate(zip(*values.values())) if key not in locations
        ]
        if not new_row_indices:
            return
        _require_compatible(particles, table, (box_size, pixel_size, is_flipped, has_ctf))
        particle = _match_attributes(particles.getFirstItem(), particle, table)

    earlier_optics = read_attributes(particles, optics.OPTICS_ATTRIBUTES, distinct=True)
    groups, _ = optics.get_set_groups(particles, earlier_optics)
    table_groups = [optics.register_group(groups, group) for group in table_groups]
    acquisitions = [_create_acquisition([group]) for group in table_groups]
    values["_rlnOpticsGroup"] = [table_groups[index][optics.NUMBER] for index in group_indices]
    values["_micId"] = _get_micrograph_ids(particles, table, stacks)
    values.update(_get_row_values(table, particle, values["_micId"]))
    if particle.hasTransform():
        matrices = get_matrices(table, pixel_size)
        is_projection = particles.hasAlignmentProj() or matrices[:, :2, 2].round(5).any()
        particles.setAlignment(ALIGN_PROJ if is_projection else ALIGN_2D)
    particles.setSamplingRate(pixel_size)
    particles.setHasCTF(has_ctf)
    particles.setIsPhaseFlipped(is_flipped)
    particles.setIsAmplitudeCorrected(all(optics.has_flag(g, optics.CTF_CORRECTED) for g in groups))
    particles.setAcquisition(_create_acquisition(groups))

    # One object is reused for all rows, because a set stores each particle as it is appended.
    stored = particle.getObjDict()
    setters = [(attrgetter(name)(particle).set, values[name]) for name in values if name in stored]
    for row in new_row_indices:
        for set_value, column in setters:
            set_value(column[row])
        if has_ctf:
            particle.getCTF().standardize()
        if particle.hasTransform():
            particle.getTransform().setMatrix(matrices[row])
        particle.setAcquisition(acquisitions[group_indices[row]])
        particle.setObjId(None)
        particles.append(particle)


def _require_uniform_size(table: ParticleTable, pixel_sizes: Array, box_sizes: Array) -> None:
    """Other plugins apply a set's sampling rate to all optics groups, so several are rejected."""
    for name, sizes, unit, tolerance in (
        ("pixel size", pixel_sizes, "Å", optics.PIXEL_SIZE_TOLERANCE),
        ("box size", box_sizes, "pixels", 0),
    ):
        if sizes.max() > sizes.min() * (1 + tolerance):
            raise InputError(
                f"{table.path}: the {name} ranges from {sizes.min():g} to {sizes.max():g} {unit}, "
                "but a Scipion set has only one; import each size from a file of its own, then "
                "resize and join the sets, or give this file to a job on the command line"
            )


def _require_compatible(
    particles: SetOfParticles, table: ParticleTable, properties: tuple[int, float, bool, bool]
) -> None:
    """`properties` are the box size, pixel size, phase flip and presence of a CTF in `table`."""
    box_size, pixel_size, is_flipped, has_ctf = properties
    if (box_size, round(pixel_size, 3), is_flipped, has_ctf) != (
        particles.getXDim(),
        round(particles.getSamplingRate(), 3),
        bool(particles.isPhaseFlipped()),
        particles.hasCTF(),
    ):
        raise InputError(
            f"{table.path}: its box size, pixel size or CTF correction differs from the "
            "earlier files; import them separately"
        )


def _match_attributes(first: Particle, particle: Particle, table: ParticleTable) -> Particle:
    """Return a template for the rows of `table`, with the attributes of a set's `first` item."""
    stored, available = set(first.getObjDict()), set(particle.getObjDict())
    # Earlier versions stored no optics table and fewer attributes; their sets keep that schema.
    is_legacy = not first.getAcquisition().opticsGroupInfo.get()
    differing = stored - available if is_legacy else stored ^ available
    if names := sorted({name.partition(".")[0].lstrip("_") for name in differing}):
        raise InputError(
            f"{table.path}: either it or the earlier files lack {', '.join(names)}; "
            "import it separately"
        )
    return first.clone()


def _create_particle(table: ParticleTable, has_ctf: bool) -> Particle:
    """Return a particle with an empty attribute for each value of a row."""
    columns = table.columns
    particle = Particle()
    particle.setAcquisition(Acquisition())
    particle._rlnOpticsGroup = Integer()
    if has_ctf:
        particle.setCTF(CTFModel(phaseShift=0))
    if columns.has_any((*ANGLES, *ORIGINS, *PIXEL_ORIGINS)):
        particle.setTransform(Transform())
    if all(label in columns for label in COORDINATE_LABELS):
        particle.setCoordinate(coordinate := Coordinate())
        coordinate._mlfExactX, coordinate._mlfExactY = Float(), Float()
    elif "rlnMicrographName" in columns:
        particle._rlnMicrographName = String()
    for label in PRESERVED_LABELS:
        if label in columns:
            setattr(particle, f"_{label}", create_attribute(label))
    return particle


def _get_row_values(
    table: ParticleTable, particle: Particle, micrograph_ids: list[int]
) -> Attributes:
    """Return the values of the optional attributes of `particle`, for every row."""
    columns = table.columns
    labels = {f"_{label}": label for label in PRESERVED_LABELS}
    labels["_classId"] = "rlnClassNumber"
    values = {
        name: columns.parse_numbers(label).tolist()
        for name, label in labels.items()
        if label in columns
    }
    if particle.hasCTF():
        for name, label in zip(DEFOCUS, DEFOCUS_LABELS):
            values[name] = columns.parse_numbers(label).tolist()
        values["_ctfModel._phaseShift"] = columns.parse_numbers("rlnPhaseShift", 0).tolist()
    if particle.hasCoordinate():
        values["_coordinate._micId"] = micrograph_ids
        for name, exact_name, label in zip(POSITION, EXACT_POSITION, COORDINATE_LABELS):
            values[exact_name] = columns.parse_numbers(label).tolist()
            values[name] = list(map(round, values[exact_name]))
    if "rlnMicrographName" in columns:
        name = MICROGRAPH_NAME if particle.hasCoordinate() else "_rlnMicrographName"
        values[name] = columns.get_strings("rlnMicrographName")
    return values


def _get_micrograph_ids(
    particles: SetOfParticles, table: ParticleTable, stacks: ImageStacks
) -> list[int]:
    """Return each row's micrograph id. A name that earlier particles have keeps its id."""
    earlier = read_attributes(particles, MICROGRAPH, distinct=True)
    last_id = max(filter(None, earlier["_micId"]), default=0)
    ids = (table.read_micrograph_indices(stacks) + last_id + 1).tolist()
    if "rlnMicrographName" not in table.columns:
        return ids
    id_by_name = dict(zip(earlier[MICROGRAPH_NAME], earlier["_micId"]))
    id_by_name.update(zip(earlier["_rlnMicrographName"], earlier["_micId"]))
    return list(map(id_by_name.get, table.columns.get_strings("rlnMicrographName"), ids))


def _create_acquisition(groups: Sequence[optics.OpticsGroup]) -> Acquisition:
    """Return an acquisition with the table of `groups` and the microscope of the first."""
    first = min(groups, key=lambda group: int(group[optics.NUMBER]))
    voltage, aberration, contrast = (float(first[label]) for label in optics.MICROSCOPE)
    acquisition = Acquisition(
        magnification=_MAGNIFICATION,
        voltage=voltage,
        sphericalAberration=aberration,
        amplitudeContrast=contrast,
    )
    acquisition.opticsGroupInfo.set(optics.format_groups(groups))
    return acquisition
