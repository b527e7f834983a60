"""Analyses at fixed poses, and the classical classification methods."""
