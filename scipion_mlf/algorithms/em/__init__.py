"""Maximum-likelihood classification in Fourier space (Scheres et al. 2007) by EM.

Array shapes use N particles, B particles of a batch, K classes, G class groups and P Fourier
coefficients. Lengths that are not in pixels are fractions of the box edge or of the diameter.
"""
