"""Particle data: images on demand, their optics, and their partition into subsets."""
