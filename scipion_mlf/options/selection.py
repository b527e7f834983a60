"""Options of the job that writes a subset of classified particles."""

from dataclasses import dataclass

from .declaration import JobInput, declare_option
from .utilities import ConvertOptions


@dataclass
class SelectOptions(ConvertOptions):
    """Write the particles of some classes, or those with a high class probability."""

    job = "select"
    job_input = JobInput("particles", "PARTICLES", "Classified particles, or a run's directory.")
    output_help = "The output file: .star, .xmd or .cs, or .mrcs for the images."

    min_probability: float = declare_option(
        0.0,
        "Minimum class probability",
        "Keep only the particles whose class probability is at least this value.",
        limits=(0, 1),
    )
    exclude_junk: bool = declare_option(
        False,
        "Exclude junk",
        "Leave out the outliers, and the classes that the run marked as junk.",
    )
