"""Options of gold-standard refinement and of post-processing."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional, Tuple

from ..errors import InputError
from .classify import ClassifyOptions
from .common import (
    RunOptions,
    SymmetryOptions,
    declare_gpu_option,
    declare_helix_option,
    declare_helix_search_option,
    declare_resolution_option,
    validate_helical_rise,
    validate_helix,
)
from .declaration import Content, JobInput, Tab, declare_option

INHERITED_SYMMETRY = "auto"
MIN_REFINED_PARTICLE_COUNT = 20  # five per fold


def _declare_b_factor_option() -> Any:
    return declare_option(
        None,
        "Sharpening B-factor",
        "Negative values sharpen. By default it is fitted to the Guinier plot beyond 10 Å.",
        unit="Å²",
        limits=(-2000, 2000),
        tab=Tab.POSTPROCESSING,
        expert=True,
    )


@dataclass
class RefineOptions(SymmetryOptions, ClassifyOptions):
    """Refine the map of each class with independent half sets, and post-process it."""

    job = "refine"

    reference: Tuple[Path, ...] = declare_option(
        (),
        "Reference map",
        "The initial map, or one for each class, with any box size, pixel size and greyscale. "
        "Without it, the run starts from the input's poses.",
        content=Content.MAP,
        tab=Tab.REFERENCE,
    )
    symmetry: str = declare_option(
        INHERITED_SYMMETRY,
        "Symmetry",
        "Point group: Cn, Dn, T, O, I or I1 to I4. With auto, it is that of the run that wrote "
        "the input, or else C1. The axes are detected from the reference or the poses.",
    )
    mask: Optional[Path] = declare_option(
        None,
        "Solvent mask",
        "A soft mask that is 1 inside the particle, for the alignment and the FSC. By default, "
        "the FSC's mask is made from the refined map.",
        content=Content.MAP,
        tab=Tab.MASKS,
    )
    merge_classes: bool = declare_option(
        False,
        "Merge classes",
        "Refine one map from the particles of all selected 3D classes, which must share a frame.",
        expert=True,
    )
    local_search: Optional[float] = declare_option(
        None,
        "Local angular search range",
        "Align each particle only within this angle of its input orientation, and near its input "
        "origin.",
        unit="degrees",
        limits=(0.1, 30),
        tab=Tab.SAMPLING,
        expert=True,
    )
    regularization: str = declare_option(
        "adaptive",
        "Regularisation",
        "adaptive filters the alignment references by their local signal, which suppresses "
        "micelles and mobile parts. uniform filters them by the global FSC.",
        choices=("adaptive", "uniform"),
        tab=Tab.OPTIMISATION,
        expert=True,
    )
    max_resolution: Optional[float] = declare_resolution_option(
        "Resolution limit for alignment",
        "Alignment uses no data beyond this resolution; the output maps are not limited by it. By "
        "default, alignment extends as far as the FSC of the half sets is significant.",
    )
    low_pass: Optional[float] = declare_resolution_option(
        "Initial low-pass filter",
        "The initial map is filtered to this resolution, up to which the half sets are not "
        "independent. By default, a reference is filtered to the smaller of 60 Å and 1/3 of the "
        "particle diameter (1/7 for point groups of order 12 or more), and the map of the input "
        "poses to 1/7 of the diameter.",
        Tab.REFERENCE,
    )
    helix: Optional[Tuple[float, float]] = declare_helix_option()
    helix_search: float = declare_helix_search_option()
    b_factor: Optional[float] = _declare_b_factor_option()
    gpu: Tuple[int, ...] = declare_gpu_option()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.symmetry.lower() == INHERITED_SYMMETRY:
            self.symmetry = INHERITED_SYMMETRY
        else:
            self.symmetry = SymmetryOptions.get_declaration("symmetry").parse_value(self.symmetry)
        validate_helix(self.helix)
        if self.helix and (self.local_search or self.symmetry[0] in "TOI"):
            raise InputError(
                "--helix supports no --local-search, and no --symmetry other than Cn or Dn"
            )

    def get_class_count(self) -> int:
        return 1

    def has_filaments(self) -> bool:
        return bool(self.helix)

    def validate_for_dataset(self, particle_count: int, box_size: int, pixel_size: float) -> None:
        if particle_count < MIN_REFINED_PARTICLE_COUNT:
            raise InputError(
                f"{particle_count} particles are too few to refine; give at least "
                f"{MIN_REFINED_PARTICLE_COUNT}"
            )
        super().validate_for_dataset(particle_count, box_size, pixel_size)
        validate_helical_rise(self.helix, box_size * pixel_size)


@dataclass
class PostprocessOptions(RunOptions):
    """Mask and sharpen a map, and measure its global, local and directional resolution."""

    job = "postprocess"
    job_input = JobInput(
        "half_maps",
        "HALF",
        "The two unfiltered half maps of a gold-standard refinement.",
        Content.DENSITY,
        is_repeated=True,
    )
    output_help = "The output directory."

    mask: Optional[Path] = declare_option(
        None,
        "Solvent mask",
        "A soft mask that is 1 inside the particle. By default it is made from the half maps.",
        content=Content.DENSITY,
    )
    b_factor: Optional[float] = _declare_b_factor_option()
    pixel_size: Optional[float] = declare_option(
        None,
        "Calibrated pixel size",
        "Overrides the pixel size of the half maps and, in proportion, that of the mask.",
        unit="Å",
        limits=(0.01, 1000),
        expert=True,
    )
