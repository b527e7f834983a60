"""Options of the demo, conversion and comparison jobs."""

from dataclasses import dataclass

from .common import RunOptions, TableOptions
from .declaration import Content, JobInput


@dataclass
class DemoOptions(RunOptions):
    """Simulate particles in two states and some empty picks, and classify them."""

    job = "demo"
    job_input = None
    default_output = "mlf_demo"


@dataclass
class ConvertOptions(TableOptions):
    """Convert particles to .star, .xmd or .cs, their images to .mrcs, or a map to .mrc."""

    job = "convert"
    job_input = JobInput(
        "source", "IN", "Particles or a map, in any supported format.", Content.PARTICLES_OR_DENSITY
    )
    output_help = "The output file, whose suffix determines the format."


@dataclass
class CompareOptions(RunOptions):
    """Measure the overlap of classifications, and find their consensus classes."""

    job = "compare"
    job_input = JobInput(
        "runs",
        "RUN",
        "Two or more classifications, each an output directory or a table with rlnClassNumber.",
        is_repeated=True,
    )
