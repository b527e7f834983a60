"""Options of the occupancy job."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple

from ..errors import InputError
from .common import (
    IterativeOptions,
    SymmetryOptions,
    declare_resolution_option,
)
from .declaration import Content, Tab, declare_option

_MIN_OCCUPANCY_PARTICLES = 100


@dataclass
class OccupancyOptions(SymmetryOptions, IterativeOptions):
    """Estimate the occupancy of a binding site and its symmetry mates at the input poses."""

    job = "occupancy"

    focus: Optional[Path] = declare_option(
        None,
        "Site mask",
        "A mask that is 1 at one binding site of the ligand or subunit. Required, unless a site "
        "sphere is given.",
        content=Content.MAP,
    )
    focus_sphere: Optional[Tuple[float, float, float, float]] = declare_option(
        None,
        "Site sphere",
        "A sphere around one binding site, instead of a site mask. Its coordinates are relative to "
        "the centre of the box.",
        unit="Å",
        limits=(-100_000, 100_000),
        component_names=("X", "Y", "Z", "Radius"),
    )
    local_search: bool = declare_option(
        False,
        "Local alignment",
        "Align each site within a few degrees. For a flexible subunit that is large enough to "
        "align.",
        tab=Tab.OPTIMISATION,
    )
    subparticles: str = declare_option(
        "subtracted",
        "Sub-particles",
        "Extract a re-centred sub-particle at every site, with or without signal subtraction of "
        "the rest of the particle.",
        choices=("subtracted", "plain", "none"),
        tab=Tab.OUTPUT,
    )
    window: Optional[float] = declare_option(
        None,
        "Sub-particle box size",
        "By default, twice the diameter of the site mask.",
        unit="Å",
        limits=(1, 100_000),
        expert=True,
        tab=Tab.OUTPUT,
    )
    decoy: Optional[Path] = declare_option(
        None,
        "Control mask",
        "A negative control: a region where nothing binds. By default, the site mask is moved to "
        "a comparable position.",
        expert=True,
        content=Content.MAP,
    )
    max_resolution: Optional[float] = declare_resolution_option(
        "Resolution limit",
        "Resolution of the mean map; the sites are measured 25% further in spatial frequency. By "
        "default, 1/25 of the particle diameter.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.focus or self.focus_sphere):
            raise InputError(
                "--focus is missing; give a mask that covers one binding site, or --focus-sphere"
            )
        if self.focus and self.focus_sphere:
            raise InputError("--focus and --focus-sphere are mutually exclusive; omit one")
        if self.focus_sphere and self.focus_sphere[3] <= 0:
            raise InputError(
                f"the radius of --focus-sphere is {self.focus_sphere[3]:g}; give a positive one"
            )

    def validate_for_dataset(self, particle_count: int, box_size: int, pixel_size: float) -> None:
        super().validate_for_dataset(particle_count, box_size, pixel_size)
        half_box = box_size * pixel_size / 2
        if self.focus_sphere and math.hypot(*self.focus_sphere[:3]) >= half_box:
            raise InputError(
                f"the centre of --focus-sphere is outside the box; give it in Å from the box's "
                f"centre, within {half_box:g}"
            )
        if particle_count < _MIN_OCCUPANCY_PARTICLES:
            raise InputError(
                f"{particle_count} particles are too few; give at least {_MIN_OCCUPANCY_PARTICLES}"
            )
