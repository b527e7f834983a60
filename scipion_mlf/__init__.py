"""Classify cryo-EM particles into structural states by maximum likelihood in Fourier space.

Each job is a function that takes files or in-memory data, writes an output directory and returns
a `JobResult`.
"""

from typing import TYPE_CHECKING, Any

from .api.data import ParticleDataset, VoxelMap
from .api.functions import (
    align2d,
    assign,
    cl2d,
    classify2d,
    classify3d,
    classify_subtomograms,
    cluster,
    compare,
    conical_tilt,
    convert,
    covariance,
    demo,
    fit_residues,
    msa,
    occupancy,
    postprocess,
    predict,
    reconstruct,
    refine,
    select,
    som,
    spectra,
    variance,
)
from .api.results import (
    ClassificationResult,
    ClusteringResult,
    ConicalTiltResult,
    CovarianceResult,
    JobResult,
    LabelResult,
    MsaResult,
    OccupancyResult,
    ParticlePoses,
    ParticleResult,
    PostprocessResult,
    PredictionResult,
    ReconstructionResult,
    RefinementResult,
    ResidueFitResult,
    VarianceResult,
)
from .errors import InputError
from .version import __version__

__all__ = [
    "ClassificationResult",
    "ClusteringResult",
    "ConicalTiltResult",
    "CovarianceResult",
    "InputError",
    "JobResult",
    "LabelResult",
    "MsaResult",
    "OccupancyResult",
    "ParticleDataset",
    "ParticlePoses",
    "ParticleResult",
    "PostprocessResult",
    "PredictionResult",
    "ReconstructionResult",
    "RefinementResult",
    "ResidueFitResult",
    "VarianceResult",
    "VoxelMap",
    "__version__",
    "align2d",
    "assign",
    "cl2d",
    "classify2d",
    "classify3d",
    "classify_subtomograms",
    "cluster",
    "compare",
    "conical_tilt",
    "convert",
    "covariance",
    "demo",
    "fit_residues",
    "msa",
    "occupancy",
    "postprocess",
    "predict",
    "reconstruct",
    "refine",
    "select",
    "som",
    "spectra",
    "variance",
]

# Scipion's plugin loader reads these two names, and Plugin.
_logo = "logo.png"
_references = ["Scheres2007"]

# A type checker that sees a module's __getattr__ accepts every misspelt name.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import Scipion on the first access to Plugin, so that the command starts without it."""
        if name == "Plugin":
            from .plugin import Plugin

            return Plugin
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
