"""Fitting of amino acid residues into density maps, by pictorial structures.

Coordinates are (x, y, z) in Å. Costs and match scores are log-probabilities in nats. In array
shapes, R counts residues and A counts atoms.
"""
