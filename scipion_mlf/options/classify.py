"""Options of the maximum-likelihood classification jobs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple

from ..errors import InputError
from .common import (
    POINT_GROUP_PATTERN,
    ImageOptions,
    IterativeOptions,
    SymmetryExpansionOptions,
    SymmetryOptions,
    declare_gpu_option,
    declare_helix_option,
    declare_helix_search_option,
    declare_mirrors_option,
    declare_reconstruction_option,
    declare_resolution_option,
    validate_helical_rise,
    validate_helix,
)
from .declaration import RANGE_COMPONENTS, Content, JobInput, Tab, declare_option

_MIN_PARTICLE_COUNT = 4  # one per cross-validation fold
_FIXED_GRID_METHODS = ("mlf-2007", "gem", "white-noise")


@dataclass
class ClassifyOptions(IterativeOptions):
    """Options of every maximum-likelihood classification."""

    method = "mlf"

    iterations: Optional[int] = declare_option(
        None,
        "Maximum iterations",
        "The run stops earlier if it converges. By default 100, or 25 for the 2007 methods in 3D.",
        limits=(1, 10_000),
        expert=True,
        affects_result=False,
        tab=Tab.OPTIMISATION,
    )
    max_resolution: Optional[float] = declare_resolution_option(
        "Resolution limit for alignment",
        "Alignment and classification use no data beyond this resolution; the output maps are not "
        "limited by it. By default, 1/50 of the particle diameter.",
    )
    scale: str = declare_option(
        "micrograph",
        "Intensity scale correction",
        "Estimate one signal scale factor per micrograph, one per particle, or none.",
        choices=("micrograph", "particle", "none"),
        expert=True,
        methods=("mlf",),
        tab=Tab.OPTIMISATION,
    )
    low_pass: Optional[float] = declare_resolution_option(
        "Initial low-pass filter",
        "The references are filtered to this resolution. By default, the smaller of 60 Å and 1/3 "
        "of the particle diameter; the fraction is 1/7 for point groups of order 12 or more, and "
        "1/10 for 2D averages.",
        Tab.REFERENCE,
    )

    def get_class_count(self) -> Optional[int]:
        """Return the number of classes, or None if the run determines it."""
        raise NotImplementedError

    def get_max_iterations(self) -> int:
        return self.iterations or 100

    def validate_for_dataset(self, particle_count: int, box_size: int, pixel_size: float) -> None:
        super().validate_for_dataset(particle_count, box_size, pixel_size)
        min_count = max(self.get_class_count() or 0, _MIN_PARTICLE_COUNT)
        if particle_count < min_count:
            alternative = ", or fewer --classes" if min_count > _MIN_PARTICLE_COUNT else ""
            raise InputError(
                f"{particle_count} particles are too few; give at least {min_count}{alternative}"
            )
        box_size_angstrom = box_size * pixel_size
        for flag, value in ("--low-pass", self.low_pass), ("--max-resolution", self.max_resolution):
            if value and value > box_size_angstrom / 2:
                raise InputError(
                    f"a resolution of {value:g} Å is too low for alignment in a box of "
                    f"{box_size_angstrom:g} Å; give a {flag} below {box_size_angstrom / 2:g}"
                )


@dataclass
class ProjectionOptions(ClassifyOptions):
    """Options of the classification of 2D images, which the 2007 methods also support."""

    method: str = declare_option(
        "mlf",
        "Method",
        "mlf is recommended. The others are the fixed-grid algorithms as published in 2007.",
        choices=("mlf", *_FIXED_GRID_METHODS),
        expert=True,
    )
    gpu: Tuple[int, ...] = declare_gpu_option()
    defocus_groups: Optional[str] = declare_option(
        None,
        "Defocus groups",
        "The number of groups, or the STAR column that identifies them. By default they are "
        "derived from the CTF parameters.",
        expert=True,
        methods=_FIXED_GRID_METHODS,
        tab=Tab.CTF,
    )
    angular_step: Optional[float] = declare_option(
        None,
        "Angular sampling",
        "Step of the orientation grid. By default 5 in 2D and 10 in 3D.",
        unit="degrees",
        limits=(1, 45),
        expert=True,
        methods=_FIXED_GRID_METHODS,
        tab=Tab.SAMPLING,
    )
    shift_range: Optional[float] = declare_option(
        None,
        "Offset search range",
        "Range of the translational search around the previous offset, by default 3 pixels. gem "
        "searches around the input offset, by default 6 pixels.",
        unit="Å",
        limits=(0.01, 1000),
        expert=True,
        methods=_FIXED_GRID_METHODS,
        tab=Tab.SAMPLING,
    )
    ssnr_damping: float = declare_option(
        1.0,
        "SSNR damping",
        "Multiplies the estimated spectral signal-to-noise ratio. A smaller factor limits the "
        "resolution more.",
        limits=(0.001, 1),
        expert=True,
        methods=("mlf-2007",),
        tab=Tab.OPTIMISATION,
    )
    prefilter_snr: Optional[float] = declare_option(
        None,
        "Wiener pre-filter SNR",
        "Pre-filter the images with a Wiener filter for this signal-to-noise ratio. By default, "
        "the filter is the inverse of the CTF.",
        limits=(0.001, 1e6),
        expert=True,
        methods=("gem",),
        tab=Tab.CTF,
    )


@dataclass
class Classify2dOptions(ProjectionOptions):
    """Align particles and classify them in 2D."""

    job = "classify2d"

    classes: Optional[int] = declare_option(
        None,
        "Number of classes",
        "With auto, the number is determined from the data; with references it is their number, "
        "and the 2007 methods use 50.",
        limits=(1, 1000),
        none_alias="auto",
        tab=Tab.OPTIMISATION,
    )
    mirrors: bool = declare_mirrors_option()
    reference: Tuple[Path, ...] = declare_option(
        (),
        "Reference averages",
        "Initialise the classes from these images instead of random subsets.",
        expert=True,
        content=Content.AVERAGES,
        tab=Tab.REFERENCE,
    )
    helical: bool = declare_option(
        False,
        "Helical segments",
        "Restrict each segment's in-plane angle to its filament's direction, with one polarity "
        "per filament.",
        methods=("mlf",),
        tab=Tab.HELIX,
    )

    def has_filaments(self) -> bool:
        return self.helical

    def get_class_count(self) -> Optional[int]:
        """With references this is a lower bound, because a file may contain several images."""
        return self.classes or len(self.reference) or (None if self.method == "mlf" else 50)


@dataclass
class MapOptions(SymmetryOptions, ClassifyOptions):
    """Options of the 3D classification of images or subtomograms."""

    reference: Tuple[Path, ...] = declare_option(
        (),
        "Reference maps",
        "One or more initial maps, with any box size, pixel size and greyscale. Without a "
        "reference, the run starts ab initio.",
        content=Content.MAP,
        tab=Tab.REFERENCE,
    )
    classes: Optional[int] = declare_option(
        None,
        "Number of classes",
        "With auto, the number is determined from the data; with several references it is their "
        "number, and the 2007 methods use 4.",
        limits=(1, 64),
        none_alias="auto",
        tab=Tab.OPTIMISATION,
    )
    mask: Optional[Path] = declare_option(
        None,
        "Solvent mask",
        "A map that is 1 inside the particle and 0 in the solvent.",
        expert=True,
        content=Content.MAP,
        tab=Tab.MASKS,
    )
    focus: Optional[Path] = declare_option(
        None,
        "Focus mask",
        "For focused classification: only the region where this mask is 1 distinguishes the "
        "classes. The output maps show the whole particle.",
        methods=("mlf",),
        content=Content.MAP,
        tab=Tab.MASKS,
    )
    focus_sphere: Optional[Tuple[float, float, float, float]] = declare_option(
        None,
        "Focus sphere",
        "A spherical focus mask, with its symmetry mates. Its coordinates are relative to the "
        "centre of the box.",
        unit="Å",
        limits=(-100_000, 100_000),
        component_names=("X", "Y", "Z", "Radius"),
        methods=("mlf",),
        tab=Tab.MASKS,
    )
    keep_poses: bool = declare_option(
        False,
        "Skip alignment",
        "Classify the particles at their input poses. No reference is required.",
        methods=("mlf",),
        tab=Tab.SAMPLING,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.focus and self.focus_sphere:
            raise InputError("--focus and --focus-sphere are mutually exclusive; omit one")
        if self.classes and self.classes < len(self.reference):
            raise InputError(
                f"{len(self.reference)} references cannot initialise {self.classes} classes; "
                f"set --classes to at least {len(self.reference)}"
            )

    def get_class_count(self) -> Optional[int]:
        return self.classes or (len(self.reference) if len(self.reference) > 1 else None)


@dataclass
class Classify3dOptions(SymmetryExpansionOptions, MapOptions, ProjectionOptions):
    """Align particles and classify them in 3D, from a reference map or ab initio."""

    job = "classify3d"

    seeding: str = declare_option(
        "variance",
        "Class initialisation",
        "variance finds the classes in a subspace of the residual variance. views clusters the "
        "images of each viewing direction by k-means inside the projected focus mask; it requires "
        "skipping alignment and a focus, and creates 2 classes by default.",
        choices=("variance", "views"),
        expert=True,
        methods=("mlf",),
        tab=Tab.OPTIMISATION,
    )
    local_search: Optional[float] = declare_option(
        None,
        "Local angular search range",
        "Align each particle only within this angle of its input orientation, and near its input "
        "origin. The maps keep the frame and hand of the input poses. No reference is required.",
        unit="degrees",
        limits=(0.1, 30),
        expert=True,
        methods=("mlf",),
        tab=Tab.SAMPLING,
    )
    relax_symmetry: str = declare_option(
        "C1",
        "Relax symmetry",
        "The point group of a pseudo-symmetry that a ligand or subunit breaks. It is not imposed "
        "on the maps; each particle is scored at all poses that it relates.",
        pattern=POINT_GROUP_PATTERN,
        expert=True,
        methods=("mlf",),
        tab=Tab.SAMPLING,
    )
    view_tilt: Tuple[float, float] = declare_option(
        (0, 180),
        "Tilt angle range",
        "Limits the search to these angles between the beam and the map's z axis.",
        unit="degrees",
        limits=(0, 180),
        component_names=RANGE_COMPONENTS,
        expert=True,
        tab=Tab.SAMPLING,
    )
    helix: Optional[Tuple[float, float]] = declare_helix_option()
    helix_search: float = declare_helix_search_option()
    reconstruction: str = declare_reconstruction_option(_FIXED_GRID_METHODS)
    skip_motion: bool = declare_option(
        False,
        "Skip motion analysis",
        "Do not run covariance on the particles of classes that form a continuum. By default, its "
        "results are written to the subdirectory motion.",
        expert=True,
        affects_result=False,
        tab=Tab.OPTIMISATION,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._validate_pose_search()
        has_focus = self.focus or self.focus_sphere
        if self.helix and (has_focus or self.symmetry[0] not in "CD"):
            raise InputError("--helix supports no focus, and no --symmetry other than Cn or Dn")
        validate_helix(self.helix)
        if self.is_ab_initio() and self.method != "mlf":
            raise InputError(f"the method {self.method} cannot start ab initio; give --reference")
        if self.is_ab_initio() and (has_focus or self.mask):
            raise InputError("a mask or a focus cannot be positioned ab initio; give --reference")
        if self.expand and not (self.keep_poses and has_focus):
            raise InputError("--expand requires --keep-poses and either --focus or --focus-sphere")
        if self.seeding == "views" and not (self.keep_poses and has_focus and not self.reference):
            raise InputError(
                "--seeding views requires --keep-poses and either --focus or --focus-sphere, and "
                "accepts no --reference"
            )

    def _validate_pose_search(self) -> None:
        is_relaxed = self.relax_symmetry != "C1"
        has_tilt_limit = self.view_tilt != (0, 180)
        for flag, is_given in (
            ("--keep-poses", self.keep_poses),
            ("--helix", self.helix),
            ("--expand", self.expand),
            ("--view-tilt", has_tilt_limit),
        ):
            if self.local_search and is_given:
                raise InputError(f"--local-search and {flag} are mutually exclusive; omit one")
        for flag, is_given in (
            ("--helix", self.helix),
            ("--expand", self.expand),
            ("--seeding views", self.seeding == "views"),
        ):
            if is_relaxed and is_given:
                raise InputError(f"--relax-symmetry and {flag} are mutually exclusive; omit one")
        if is_relaxed and self.relax_symmetry == self.symmetry:
            raise InputError(
                f"--symmetry {self.symmetry} imposes the point group of --relax-symmetry; set "
                "--symmetry to C1 or another subgroup"
            )
        if has_tilt_limit and self.relax_symmetry[0] != "C":
            raise InputError(
                f"the mates of a pose under --relax-symmetry {self.relax_symmetry} have other "
                "tilt angles; omit --view-tilt"
            )

    def get_class_count(self) -> Optional[int]:
        method_default = None if self.method == "mlf" else 4
        return super().get_class_count() or (2 if self.seeding == "views" else method_default)

    def has_filaments(self) -> bool:
        return bool(self.helix)

    def uses_input_poses(self) -> bool:
        return bool(self.keep_poses or self.local_search)

    def is_ab_initio(self) -> bool:
        """Return whether no reference, input poses or helical symmetry gives an initial map."""
        return not (self.reference or self.uses_input_poses() or self.helix)

    def validate_for_dataset(self, particle_count: int, box_size: int, pixel_size: float) -> None:
        super().validate_for_dataset(particle_count, box_size, pixel_size)
        validate_helical_rise(self.helix, box_size * pixel_size)

    def get_max_iterations(self) -> int:
        return self.iterations or (100 if self.method == "mlf" else 25)


@dataclass
class SubtomogramOptions(MapOptions):
    """Align and classify subtomograms that have a missing wedge or cone."""

    job = "classify-subtomograms"
    job_input = JobInput(
        "volumes",
        "VOLUMES",
        "Subtomograms: a STAR file of volumes or 2D tilt stacks, an optimisation set, or a "
        "directory of cubic volumes.",
    )
    accepts_volumes = True
    requires_volumes = True

    tomograms: Optional[Path] = declare_option(
        None,
        "Tomograms",
        "RELION's tomograms.star, which 2D tilt stacks need. By default it is the one that the "
        "optimisation set beside the particles names.",
    )
    tilt_range: Optional[Tuple[float, float]] = declare_option(
        None,
        "Tilt range",
        "Used for volumes that have neither their own range nor a 3D CTF. By default it is "
        "estimated from the volumes.",
        unit="degrees",
        limits=(-90, 90),
        component_names=RANGE_COMPONENTS,
        expert=True,
        tab=Tab.MISSING_DATA,
    )
    missing: str = declare_option(
        "wedge",
        "Missing region",
        "wedge is for single-axis, two-wedges for dual-axis and cone for conical tilt series. The "
        "beam is along z.",
        choices=("wedge", "two-wedges", "cone", "none"),
        expert=True,
        tab=Tab.MISSING_DATA,
    )
    tilt_axis: float = declare_option(
        0.0,
        "Tilt axis angle",
        "Measured from y towards x.",
        unit="degrees",
        limits=(-180, 180),
        expert=True,
        tab=Tab.MISSING_DATA,
    )


@dataclass
class ConicalTiltOptions(IterativeOptions):
    """Reconstruct a map for each 2D class of untilted images by random conical tilt."""

    job = "conical-tilt"
    job_input = JobInput("tilted", "TILTED", "The tilted particles, in any supported format.")

    untilted: Optional[Path] = declare_option(
        None,
        "Untilted classes",
        "The particles.star of a 2D classification, in the same row order as the tilted "
        "particles. Required.",
        content=Content.PARTICLES,
    )
    tilt: Optional[float] = declare_option(
        None,
        "Tilt angle",
        "Used if the table has no rlnMicrographTiltAngle. Its sign sets the maps' handedness.",
        unit="degrees",
        limits=(-80, 80),
    )
    tilt_axes: Tuple[float, float] = declare_option(
        (0, 0),
        "Tilt axis angles",
        "Angle of the tilt axis in each micrograph of a pair, from y towards x. Used if the tables "
        "have no mlfTiltAxis.",
        unit="degrees",
        limits=(-360, 360),
        component_names=("Untilted", "Tilted"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.untilted:
            raise InputError("--untilted is missing; give the untilted images' 2D classification")
        if self.from_class:
            raise InputError("--from-class would break the row order of the tilt pairs; omit it")


@dataclass
class PredictOptions(ImageOptions):
    """Assign new particles to the classes of a finished run."""

    job = "predict"

    run: Optional[Path] = declare_option(
        None,
        "Classification run",
        "The output directory of a finished 2D or 3D classification. Required.",
        content=Content.RUN,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.run:
            raise InputError("--run is missing; give the output directory of a classification")
