"""Wizards that preview a form parameter on the input data and suggest a value for it."""

from .fields import (
    MlfDefocusWizard,
    MlfDiameterWizard,
    MlfEigenimagesWizard,
    MlfEstimateWizard,
    MlfFocusWizard,
    MlfLowPassWizard,
    MlfSymmetryWizard,
)

__all__ = [
    "MlfDefocusWizard",
    "MlfDiameterWizard",
    "MlfEigenimagesWizard",
    "MlfEstimateWizard",
    "MlfFocusWizard",
    "MlfLowPassWizard",
    "MlfSymmetryWizard",
]
