"""Ligand occupancy at the symmetry-related sites of a particle."""
