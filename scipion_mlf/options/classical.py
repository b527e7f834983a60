"""Options of the classical alignment, MSA and clustering jobs."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Optional, Tuple

from ..errors import InputError
from .common import ParticleOptions, declare_mirrors_option, declare_resolution_option
from .declaration import Content, JobInput, declare_option, get_particle_table_path

_MIN_IMAGE_COUNT = 4


def _declare_classes_option(default: int, help: str) -> Any:
    return declare_option(default, "Number of classes", help, limits=(1, 999))


def _declare_iterations_option(help: str) -> Any:
    return declare_option(10, "Maximum iterations", help, limits=(1, 1000), expert=True)


@dataclass
class ClassicalOptions(ParticleOptions):
    """Options of every classical job."""

    job_input = JobInput("images", "IMAGES", "Particles, in any supported format.")

    max_resolution: Optional[float] = declare_resolution_option(
        "Resolution limit",
        "Images are compared up to this resolution; the class averages are not limited by it. By "
        "default, 1/12 of the particle diameter.",
    )

    def validate_for_dataset(self, particle_count: int, box_size: int, pixel_size: float) -> None:
        super().validate_for_dataset(particle_count, box_size, pixel_size)
        min_count = max(getattr(self, "classes", 0), _MIN_IMAGE_COUNT)
        if particle_count < min_count:
            raise InputError(f"{particle_count} images are too few; give at least {min_count}")


@dataclass
class Align2dOptions(ClassicalOptions):
    """Centre images, or align them by cross-correlation with or without references."""

    job = "align2d"

    method: str = declare_option(
        "align",
        "Method",
        "align estimates rotations and shifts. centre estimates only shifts.",
        choices=("align", "centre"),
    )
    reference: Tuple[Path, ...] = declare_option(
        (),
        "Reference averages",
        "Each reference initialises one class. Without references, the images are aligned to "
        "their own average.",
        methods=("align",),
        content=Content.AVERAGES,
    )
    mirrors: bool = declare_mirrors_option()
    iterations: int = _declare_iterations_option(
        "With 1, the images are aligned only to the input references."
    )


@dataclass
class Cl2dOptions(ClassicalOptions):
    """Align and classify images by CL2D: hierarchical class splitting with correntropy."""

    job = "cl2d"

    classes: int = _declare_classes_option(16, "Number of classes at the last level.")
    mirrors: bool = declare_mirrors_option()
    iterations: int = _declare_iterations_option("Applies to each level of the hierarchy.")


@dataclass
class SpectraOptions(ClassicalOptions):
    """Compute the rotational power spectra of images, and classify them by symmetry order."""

    job = "spectra"

    highest_order: int = declare_option(
        15, "Highest harmonic", "Highest rotational order in the spectra.", limits=(3, 60)
    )


@dataclass
class MsaOptions(ClassicalOptions):
    """Compute the eigenimages of aligned images or volumes, and each one's coordinates (MSA)."""

    job = "msa"
    job_input = JobInput(
        "images", "IMAGES", "Aligned particles, or volumes in a table or a directory."
    )
    accepts_volumes = True

    components: int = declare_option(
        25, "Number of components", "Number of eigenimages to compute.", limits=(1, 500)
    )
    metric: str = declare_option(
        "modulation",
        "Metric",
        "modulation down-weights images and pixels of high power. chi-square treats the pixel "
        "values as counts.",
        choices=("modulation", "euclidean", "chi-square"),
        expert=True,
    )
    mask: Optional[Path] = declare_option(
        None,
        "Mask",
        "Only pixels where the mask is 1 are analysed. By default, a circle of the particle "
        "diameter.",
        content=Content.MASK,
    )


@dataclass
class FeatureOptions(MsaOptions):
    """Options of the jobs that use MSA coordinates, which they compute if the input has none."""

    job_input = JobInput(
        "images",
        "IMAGES",
        "Aligned particles, volumes, or the output directory of an msa or spectra run.",
    )

    components: int = declare_option(
        15,
        "Number of components",
        "Number of eigenimages to compute if the input has no coordinates.",
        limits=(1, 500),
        expert=True,
    )
    eigenimages: Tuple[int, ...] = declare_option(
        (),
        "Eigenimages to use",
        "Eigenimage numbers, or harmonic orders for rotational spectra. By default, all.",
        limits=(1, 500),
    )
    leave_out: Tuple[int, ...] = declare_option(
        (),
        "Eigenimages to exclude",
        "Numbers of the eigenimages whose coordinates are ignored.",
        limits=(1, 500),
        expert=True,
    )


@dataclass
class ClusterOptions(FeatureOptions):
    """Cluster aligned images, volumes or their MSA coordinates into classes."""

    job = "cluster"

    classes: int = _declare_classes_option(
        10, "If the input is a finished ward run, its dendrogram is cut at this number."
    )
    method: str = declare_option(
        "ward",
        "Method",
        "ward is agglomerative clustering, followed by reassignment of single images. divisive "
        "splits the whole set recursively.",
        choices=("ward", "divisive", "kmeans"),
    )
    rounds: int = declare_option(
        0,
        "Alignment rounds",
        "Number of cycles of alignment to the current class averages, MSA and clustering.",
        limits=(0, 100),
        expert=True,
    )


@dataclass
class SomOptions(FeatureOptions):
    """Arrange images, volumes, spectra or MSA coordinates on a self-organising map."""

    job = "som"

    grid: str = declare_option(
        "10x5",
        "Grid size",
        "Number of columns and rows of the map.",
        pattern=(
            "([1-9]|[12][0-9]|30)x([1-9]|[12][0-9]|30)",
            "columns and rows up to 30, such as 7x7",
        ),
    )
    method: str = declare_option(
        "kerdensom",
        "Method",
        "kerdensom fits a smooth kernel density estimate. kohonen updates the map online, one "
        "image at a time.",
        choices=("kerdensom", "kohonen"),
    )

    def get_grid_shape(self) -> Tuple[int, int]:
        """Return the number of columns and the number of rows."""
        column_count, row_count = map(int, self.grid.split("x"))
        return column_count, row_count


@dataclass
class AssignOptions(FeatureOptions):
    """Assign unlabelled images to selected classes by Extended Nearest Neighbour."""

    job = "assign"

    examples: Optional[Path] = declare_option(
        None,
        "Examples",
        "A table or an output directory with class labels for some of the images. By default, the "
        "input's own labels.",
        content=Content.PARTICLES,
    )
    picked: Tuple[int, ...] = declare_option(
        (),
        "Training classes",
        "Numbers of the classes whose images are the labelled examples. By default, all.",
        limits=(1, 100_000),
    )
    neighbours: int = declare_option(
        3,
        "Number of neighbours",
        "Number of nearest neighbours per image.",
        limits=(1, 100),
        expert=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.examples = self.examples and get_particle_table_path(self.examples)
        if not self.examples and not self.picked:
            raise InputError("no labelled examples are specified; give --examples or --picked")
