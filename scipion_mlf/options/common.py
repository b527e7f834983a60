"""Options that several jobs share."""

from dataclasses import dataclass
from math import inf
from pathlib import Path
from typing import Any, Optional, Tuple

from ..errors import InputError
from .declaration import Options, Tab, declare_option

_MIN_DIAMETER_PIXELS = 8
POINT_GROUP_PATTERN = (
    "[CD][1-9][0-9]?|T|O|I[1-4]?",
    "Cn or Dn with n below 100, T, O, I or I1 to I4",
)


@dataclass
class RunOptions(Options):
    """Options of every job that writes an output directory."""

    seed: int = declare_option(
        0,
        "Random seed",
        "The same seed gives the same result with any number of threads.",
        limits=(0, 2**31 - 1),
        tab=Tab.COMPUTE,
        expert=True,
    )
    threads: Optional[int] = declare_option(
        None,
        "Threads",
        "Number of threads per process. By default, the CPUs that the machine, cgroups and Slurm "
        "allow are divided among the processes.",
        limits=(1, 1024),
        affects_result=False,
    )
    memory: Optional[float] = declare_option(
        None,
        "Memory limit",
        "Maximum memory per process. The job uses fewer threads to stay within it, and is rejected "
        "at the start if it cannot. By default, the memory that the machine, cgroups and Slurm "
        "allow is divided among the processes.",
        unit="GB",
        limits=(0.01, inf),
        expert=True,
        affects_result=False,
    )


@dataclass
class TableOptions(Options):
    """Options of the jobs that read a particle table."""

    pixel_size: Optional[float] = declare_option(
        None,
        "Pixel size",
        "Overrides the pixel size of the input. Shifts keep their values in pixels.",
        unit="Å",
        limits=(0.01, 1000),
    )
    from_class: Tuple[int, ...] = declare_option(
        (),
        "Input classes",
        "Use only the particles that a previous run assigned to these classes, such as 1 3-5.",
        limits=(1, inf),
    )


@dataclass
class ImageOptions(TableOptions, RunOptions):
    """Options of the jobs that read the particles' images."""

    accepts_volumes = False
    requires_volumes = False

    ignore_ctf: bool = declare_option(
        False,
        "Ignore CTF",
        "Skip CTF correction, even if the input has a CTF.",
        expert=True,
        tab=Tab.CTF,
    )
    phase_flipped: bool = declare_option(
        False,
        "Images are phase-flipped",
        "Treat the images as phase-flipped although the input does not record it.",
    )

    def has_filaments(self) -> bool:
        return False

    def get_expansion_symmetry(self) -> str:
        """Return the point group of symmetry expansion, which is C1 without expansion."""
        return "C1"

    def validate_for_dataset(self, particle_count: int, box_size: int, pixel_size: float) -> None:
        """Raise `InputError` if the options are invalid for a data set of these dimensions."""


@dataclass
class ParticleOptions(ImageOptions):
    """Options of the jobs that mask the particles."""

    diameter: Optional[float] = declare_option(
        None,
        "Particle diameter",
        "Longest dimension of the particle, or the tube diameter of a filament. By default it is "
        "estimated from the images.",
        unit="Å",
        limits=(1, 100_000),
    )

    def validate_for_dataset(self, particle_count: int, box_size: int, pixel_size: float) -> None:
        box_size_angstrom = box_size * pixel_size
        min_diameter = _MIN_DIAMETER_PIXELS * pixel_size
        if self.diameter and not min_diameter <= self.diameter <= 1.001 * box_size_angstrom:
            raise InputError(
                f"a diameter of {self.diameter:g} Å is out of range for a box of "
                f"{box_size_angstrom:g} Å; give --diameter in Å, from {min_diameter:g} to "
                f"{box_size_angstrom:g}"
            )


@dataclass
class IterativeOptions(ParticleOptions):
    """Options of the jobs that make several passes over the images."""

    scratch: Optional[Path] = declare_option(
        None,
        "Scratch directory",
        "A directory on a fast local disk for the cache of Fourier-cropped images. By default, "
        "the output directory.",
        expert=True,
        affects_result=False,
    )


@dataclass
class SymmetryOptions(Options):
    """Options of the jobs that use point-group symmetry."""

    symmetry: str = declare_option(
        "C1",
        "Symmetry",
        "Point group: Cn, Dn, T, O, I or I1 to I4. The symmetry axes are detected from the poses "
        "or the reference; without either, they follow RELION's convention.",
        pattern=POINT_GROUP_PATTERN,
    )


@dataclass
class SymmetryExpansionOptions(SymmetryOptions):
    """Options of the jobs that support symmetry expansion."""

    expand: bool = declare_option(
        False,
        "Symmetry expansion",
        "Replicate each particle at every symmetry-related pose and reconstruct in C1, so that "
        "the asymmetric units may differ. The output has one row per copy.",
        expert=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expand and self.symmetry == "C1":
            raise InputError("--expand has no effect in C1; give the particle's --symmetry")

    def get_expansion_symmetry(self) -> str:
        return self.symmetry if self.expand else "C1"

    def get_imposed_symmetry(self) -> str:
        """Return the point group that is imposed on the maps."""
        return "C1" if self.expand else self.symmetry


def declare_reconstruction_option(methods: Tuple[str, ...] = ()) -> Any:
    return declare_option(
        "fourier",
        "Reconstruction algorithm",
        "fourier is direct Fourier inversion. wlsart is weighted least-squares ART with blob basis "
        "functions, which is slower.",
        choices=("fourier", "wlsart"),
        expert=True,
        methods=methods,
        tab=Tab.OPTIMISATION,
    )


def declare_resolution_option(label: str, help: str, tab: Tab = Tab.OPTIMISATION) -> Any:
    return declare_option(None, label, help, unit="Å", limits=(0.1, 1000), expert=True, tab=tab)


def declare_gpu_option() -> Any:
    return declare_option(
        (),
        "GPU IDs",
        "The CUDA GPUs to use, such as 0, or 0 1 for the MPI ranks of a node to take in turn. A "
        "process uses one GPU. Results then differ between runs by rounding errors. The GPU code "
        "has not yet run on a device; each run first checks it against the CPU.",
        limits=(0, 1023),
        affects_result=False,
        methods=("mlf",),
    )


def declare_mirrors_option() -> Any:
    return declare_option(
        False,
        "Include mirrors",
        "Allow a class to contain both a view and its mirror image.",
        tab=Tab.SAMPLING,
    )


def declare_helix_option() -> Any:
    return declare_option(
        None,
        "Helical symmetry",
        "For helical segments: the initial twist in degrees, positive if right-handed, and rise "
        "in Å. Both are refined for each class. No reference is required.",
        limits=(-180, 10_000),
        component_names=("Twist", "Rise"),
        tab=Tab.HELIX,
        expert=True,
        methods=("mlf",),
    )


def declare_helix_search_option() -> Any:
    return declare_option(
        3.0,
        "Helical search range",
        "Range of the first search around the initial twist and rise. With 0, both are fixed.",
        unit="percent",
        limits=(0, 20),
        tab=Tab.HELIX,
        expert=True,
        methods=("mlf",),
    )


def validate_helix(helix: Optional[Tuple[float, float]]) -> None:
    if helix and not (0 < abs(helix[0]) <= 180 and helix[1] > 0):
        raise InputError(
            f"--helix is {helix[0]:g} {helix[1]:g}; give a non-zero twist within ±180° and a "
            "positive rise"
        )


def validate_helical_rise(helix: Optional[Tuple[float, float]], box_size_angstrom: float) -> None:
    if helix and not box_size_angstrom / 2000 < helix[1] < box_size_angstrom / 3:
        raise InputError(
            f"a rise of {helix[1]:g} Å is out of range for a box of {box_size_angstrom:g} Å; "
            "give --helix in Å, and a box of at least three rises"
        )
