"""Options of the jobs that use the particles' input poses."""

from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Sequence, Tuple

from ..errors import InputError
from .classify import Classify3dOptions
from .common import (
    IterativeOptions,
    ParticleOptions,
    SymmetryExpansionOptions,
    SymmetryOptions,
    declare_reconstruction_option,
    declare_resolution_option,
)
from .declaration import Content, Tab, declare_option

_MIN_PARTICLES_PER_COMPONENT = 25
_MAX_COMPONENT_COUNT = 32


@dataclass
class ReconstructOptions(SymmetryOptions, ParticleOptions):
    """Reconstruct a map and its half maps from particles at their input poses."""

    job = "reconstruct"

    reconstruction: str = declare_reconstruction_option()


@dataclass
class VarianceOptions(SymmetryExpansionOptions, IterativeOptions):
    """Compute a 3D variance map from particles at their input poses."""

    job = "variance"

    method: str = declare_option(
        "direct",
        "Method",
        "direct uses each image's residual, and is faster and more sensitive. bootstrap compares "
        "reconstructions from resampled particles.",
        choices=("direct", "bootstrap"),
    )
    resamples: int = declare_option(
        500,
        "Bootstrap maps",
        "Minimum number of resampled reconstructions. More of them reveal weaker variance.",
        limits=(50, 10_000),
        methods=("bootstrap",),
    )
    keep_resamples: bool = declare_option(
        False,
        "Save bootstrap maps",
        "Also write the resampled reconstructions and their three leading eigenvolumes.",
        methods=("bootstrap",),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.expand and self.method == "bootstrap":
            raise InputError(
                "symmetry-expanded copies cannot be resampled independently; omit --expand, or "
                "give --method direct"
            )


@dataclass
class CovarianceOptions(SymmetryExpansionOptions, IterativeOptions):
    """Find the principal components of 3D variability, with any continuous motion or classes."""

    job = "covariance"

    components: Optional[int] = declare_option(
        None,
        "Number of components",
        "Number of eigenvolumes to estimate. With auto, as many as raise the likelihood of "
        f"held-out particles, up to {_MAX_COMPONENT_COUNT}.",
        limits=(1, _MAX_COMPONENT_COUNT),
        none_alias="auto",
        tab=Tab.OPTIMISATION,
    )
    classes: Optional[int] = declare_option(
        None,
        "Number of classes",
        "With auto, the number of components above the noise level, plus one; for a continuous "
        "motion, at most five segments.",
        limits=(1, 50),
        none_alias="auto",
        tab=Tab.OPTIMISATION,
    )
    focus: Optional[Path] = declare_option(
        None,
        "Focus mask",
        "Restricts the variability to the region where this mask is 1.",
        content=Content.MAP,
        tab=Tab.MASKS,
    )
    series: int = declare_option(
        1,
        "Component for volume series",
        "The volume series follows the component with this number.",
        tab=Tab.OUTPUT,
        limits=(1, _MAX_COMPONENT_COUNT),
    )
    max_resolution: Optional[float] = declare_resolution_option(
        "Resolution limit",
        "Resolution of the mean map; the eigenvolumes extend 25% further in spatial frequency. By "
        "default, 1/16 of the particle diameter.",
    )
    method: str = declare_option(
        "low-rank",
        "Method",
        "low-rank estimates the leading components only. dense estimates the full covariance of "
        "64 blob basis functions, so it suits a small focus mask.",
        choices=("low-rank", "dense"),
        expert=True,
    )
    frames: int = declare_option(
        20,
        "Trajectory maps",
        "Number of maps along a continuous motion.",
        limits=(2, 60),
        tab=Tab.OUTPUT,
        expert=True,
    )
    keep_poses: bool = declare_option(
        False,
        "Keep input poses",
        "Do not refine each pose against the particle's own conformation along a continuous "
        "motion. Symmetry-expanded copies always keep their poses.",
        tab=Tab.SAMPLING,
        expert=True,
    )

    @classmethod
    def from_classification(
        cls, options: Classify3dOptions, class_numbers: Sequence[int], diameter: float
    ) -> "CovarianceOptions":
        """Return the options for the classes `class_numbers` in the output of a 3D classification.

        That output has any symmetry copies as rows, and records the pixel size and phase flipping.
        """
        return cls(
            from_class=tuple(class_numbers),
            diameter=diameter,
            symmetry=options.get_imposed_symmetry(),
            focus=options.focus,
            keep_poses=options.keep_poses or options.expand,
            ignore_ctf=options.ignore_ctf,
            seed=options.seed,
            threads=options.threads,
            memory=options.memory,
            scratch=options.scratch,
        )

    def get_component_range(self, particle_count: int) -> Tuple[int, int]:
        """Return the smallest and the largest number of components."""
        if self.components:
            return self.components, self.components
        max_count = min(particle_count // _MIN_PARTICLES_PER_COMPONENT, _MAX_COMPONENT_COUNT)
        return self.series, max(max_count, self.series)

    def validate_for_dataset(self, particle_count: int, box_size: int, pixel_size: float) -> None:
        super().validate_for_dataset(particle_count, box_size, pixel_size)
        if self.components and self.series > self.components:
            raise InputError(
                f"there is no component {self.series}; give a --series up to {self.components}"
            )
        component_count = self.components or self.series
        min_count = max(_MIN_PARTICLES_PER_COMPONENT * component_count, self.classes or 0)
        if particle_count < min_count:
            raise InputError(
                f"{particle_count} particles are too few; give at least {min_count}, or fewer "
                "--components"
            )
