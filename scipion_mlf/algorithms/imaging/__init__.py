"""Image formation and its inverse.

docs/conventions.md defines the axes, signs and units. The docstrings of this package share these
terms:

box units
    Lengths as fractions of the box edge, which do not depend on how the box is sampled.
shell
    A spatial frequency in cycles per box, rounded to an integer, in 2D and in 3D. Shell s has a
    resolution of ``box_size_angstrom / s`` Å.
origin-first, centered
    Layouts of a real array: the origin is at index 0, as the FFT has it, or at index
    ``size // 2``, as files have it. Maps are origin-first and images are centered, unless stated.
N, P, G
    The numbers of particles, of coefficients in a `FourierSampling`, and of symmetry operators.
"""
