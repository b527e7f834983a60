"""Each job's options, declared once for the command line, Python, the Scipion form and the docs.

Scripts, run records and Scipion projects store the field names, and Scipion stores a choice by its
index. Never rename a field or reorder its choices.
"""

from typing import Dict, Type

from .classical import (
    Align2dOptions,
    AssignOptions,
    Cl2dOptions,
    ClassicalOptions,
    ClusterOptions,
    FeatureOptions,
    MsaOptions,
    SomOptions,
    SpectraOptions,
)
from .classify import (
    Classify2dOptions,
    Classify3dOptions,
    ClassifyOptions,
    ConicalTiltOptions,
    MapOptions,
    PredictOptions,
    ProjectionOptions,
    SubtomogramOptions,
)
from .common import ImageOptions, ParticleOptions, RunOptions
from .declaration import Option, Options
from .fixed_pose import CovarianceOptions, ReconstructOptions, VarianceOptions
from .occupancy import OccupancyOptions
from .refine import PostprocessOptions, RefineOptions
from .residues import FitResiduesOptions
from .selection import SelectOptions
from .utilities import CompareOptions, ConvertOptions, DemoOptions

__all__ = [
    "JOBS",
    "Align2dOptions",
    "AssignOptions",
    "Cl2dOptions",
    "ClassicalOptions",
    "Classify2dOptions",
    "Classify3dOptions",
    "ClassifyOptions",
    "ClusterOptions",
    "CompareOptions",
    "ConicalTiltOptions",
    "ConvertOptions",
    "CovarianceOptions",
    "DemoOptions",
    "FeatureOptions",
    "FitResiduesOptions",
    "ImageOptions",
    "MapOptions",
    "MsaOptions",
    "OccupancyOptions",
    "Option",
    "Options",
    "ParticleOptions",
    "PostprocessOptions",
    "PredictOptions",
    "ProjectionOptions",
    "ReconstructOptions",
    "RefineOptions",
    "RunOptions",
    "SelectOptions",
    "SomOptions",
    "SpectraOptions",
    "SubtomogramOptions",
    "VarianceOptions",
]

JOBS: Dict[str, Type[Options]] = {
    options_class.job: options_class
    for options_class in (
        DemoOptions,
        Classify2dOptions,
        Classify3dOptions,
        RefineOptions,
        PostprocessOptions,
        SubtomogramOptions,
        ConicalTiltOptions,
        ReconstructOptions,
        VarianceOptions,
        CovarianceOptions,
        OccupancyOptions,
        Align2dOptions,
        MsaOptions,
        ClusterOptions,
        Cl2dOptions,
        SomOptions,
        SpectraOptions,
        AssignOptions,
        FitResiduesOptions,
        PredictOptions,
        CompareOptions,
        SelectOptions,
        ConvertOptions,
    )
}
