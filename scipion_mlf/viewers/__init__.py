"""Viewers that need neither Xmipp nor Java. They import numerical libraries only when opened."""

from .classes import MlfClassesViewer, MlfCovarianceViewer, MlfToolViewer
from .maps import MlfMapsViewer, MlfOccupancyViewer, MlfReportViewer, MlfVolumeViewer
from .particles import MlfParticlesViewer
from .refinement import MlfRefinementViewer, MlfSelectionViewer
from .residues import MlfResiduesViewer

__all__ = [
    "MlfClassesViewer",
    "MlfCovarianceViewer",
    "MlfMapsViewer",
    "MlfOccupancyViewer",
    "MlfParticlesViewer",
    "MlfRefinementViewer",
    "MlfReportViewer",
    "MlfResiduesViewer",
    "MlfSelectionViewer",
    "MlfToolViewer",
    "MlfVolumeViewer",
]
