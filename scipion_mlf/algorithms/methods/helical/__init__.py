"""Helical classification after He and Scheres (2017), as parts for the EM engine."""
