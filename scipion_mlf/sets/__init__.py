"""Conversion between Scipion's objects and the jobs' files.

Protocols import these modules inside their steps, because importing numba would slow the GUI.
"""
