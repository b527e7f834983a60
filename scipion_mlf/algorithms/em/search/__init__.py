"""Pose searches of the E-step."""
