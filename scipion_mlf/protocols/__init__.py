"""Scipion protocols. Each converts its inputs, runs a job in a subprocess and converts results."""

from .ab_initio import ProtMlfAbInitio
from .classical import (
    ProtMlfAlign2D,
    ProtMlfAssign,
    ProtMlfCl2D,
    ProtMlfCluster,
    ProtMlfMsa,
    ProtMlfSom,
    ProtMlfSpectra,
)
from .classify import ProtMlfClassify2D, ProtMlfClassify3D
from .compare import ProtMlfCompare
from .convert import ProtMlfConvert
from .covariance import ProtMlfCovariance
from .occupancy import ProtMlfOccupancy
from .postprocess import ProtMlfPostprocess
from .predict import ProtMlfPredict
from .reconstruct import ProtMlfReconstruct
from .refine import ProtMlfRefine
from .residues import ProtMlfFitResidues
from .selection import ProtMlfSelect
from .simulate import ProtMlfSimulate
from .stream2d import ProtMlfStream2D
from .tomography import ProtMlfConicalTilt, ProtMlfSubtomograms
from .variance import ProtMlfVariance

__all__ = [
    "ProtMlfAbInitio",
    "ProtMlfAlign2D",
    "ProtMlfAssign",
    "ProtMlfCl2D",
    "ProtMlfClassify2D",
    "ProtMlfClassify3D",
    "ProtMlfCluster",
    "ProtMlfCompare",
    "ProtMlfConicalTilt",
    "ProtMlfConvert",
    "ProtMlfCovariance",
    "ProtMlfFitResidues",
    "ProtMlfMsa",
    "ProtMlfOccupancy",
    "ProtMlfPostprocess",
    "ProtMlfPredict",
    "ProtMlfReconstruct",
    "ProtMlfRefine",
    "ProtMlfSelect",
    "ProtMlfSimulate",
    "ProtMlfSom",
    "ProtMlfSpectra",
    "ProtMlfStream2D",
    "ProtMlfSubtomograms",
    "ProtMlfVariance",
]
