"""Options of the job that fits amino acid residues into a map."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Optional, Tuple

from ..errors import InputError
from .common import RunOptions
from .declaration import Content, JobInput, Tab, declare_option

_MAX_SEQUENCE_LENGTH = 12
_MAX_EXHAUSTIVE_RADIUS = 3  # Å


@dataclass
class FitResiduesOptions(RunOptions):
    """Build a model's missing atoms into a map, or search a map for a residue or a peptide."""

    job = "fit-residues"
    job_input = JobInput("density", "MAP", "The map: an MRC, CCP4 or MTZ file.", Content.DENSITY)

    model: Optional[Path] = declare_option(
        None,
        "Atomic model",
        "A PDB or mmCIF file. Every residue with missing atoms is built; its C-alpha suffices.",
    )
    sequence: Optional[str] = declare_option(
        None,
        "Sequence",
        f"Up to {_MAX_SEQUENCE_LENGTH} one-letter codes to search for, instead of a model.",
    )
    sphere: Optional[Tuple[float, float, float, float]] = declare_option(
        None,
        "Search sphere",
        "The region that contains the C-alpha of the largest residue in the sequence. By default, "
        "the whole map is searched.",
        unit="Å",
        limits=(-100_000, 100_000),
        component_names=("X", "Y", "Z", "Radius"),
        tab=Tab.SAMPLING,
    )
    hits: int = declare_option(
        10,
        "Maximum hits",
        "Maximum number of matches that a search reports.",
        limits=(1, 100),
        tab=Tab.SAMPLING,
    )
    search: str = declare_option(
        "pruned",
        "Search algorithm",
        "exhaustive is the published dynamic programming on a full grid. It is slower and less "
        "accurate, and is limited to one residue in a sphere of radius up to "
        f"{_MAX_EXHAUSTIVE_RADIUS} Å.",
        choices=("pruned", "exhaustive"),
        expert=True,
        tab=Tab.SAMPLING,
    )
    training_map: Optional[Path] = declare_option(
        None,
        "Training map",
        "Atoms are scored with templates learned from this map and its model, instead of the "
        "density value.",
        expert=True,
        content=Content.DENSITY,
        tab=Tab.REFERENCE,
    )
    training_model: Optional[Path] = declare_option(
        None,
        "Training model",
        "The solved atomic model of the training map.",
        expert=True,
        tab=Tab.REFERENCE,
    )
    columns: Optional[str] = declare_option(
        None,
        "MTZ columns",
        "Amplitude and phase labels, such as FWT,PHWT. By default, those of a 2mFo-DFc map.",
        expert=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        sequence = "".join((self.sequence or "").upper().split())
        self.sequence = sequence or None
        if bool(self.model) == bool(sequence):
            raise InputError("give either a --model to complete or a --sequence to search for")
        if not re.fullmatch(f"[ACDEFGHIKLMNPQRSTVWY]{{0,{_MAX_SEQUENCE_LENGTH}}}", sequence):
            raise InputError(
                f"--sequence is {sequence}; give up to {_MAX_SEQUENCE_LENGTH} one-letter amino "
                "acid codes"
            )
        if self.model and (self.sphere or self.search != "pruned"):
            raise InputError("--sphere and --search have no effect with --model; omit them")
        if self.sphere and self.sphere[3] <= 0:
            raise InputError(f"--sphere has a radius of {self.sphere[3]:g} Å; give a positive one")
        is_small_sphere = self.sphere and self.sphere[3] <= _MAX_EXHAUSTIVE_RADIUS
        if self.search == "exhaustive" and not (is_small_sphere and len(sequence) == 1):
            raise InputError(
                "an exhaustive search requires a --sequence of one residue and a --sphere of "
                f"radius up to {_MAX_EXHAUSTIVE_RADIUS} Å"
            )
        if bool(self.training_map) != bool(self.training_model):
            raise InputError("templates require both --training-map and --training-model")
        if self.columns and len(self.get_column_labels()) != 2:
            raise InputError(f"--columns is {self.columns}; give an amplitude and a phase label")

    def get_column_labels(self) -> Tuple[str, ...]:
        """Return the MTZ column labels, or an empty tuple for the default."""
        return tuple((self.columns or "").replace(",", " ").split())
