"""Variance and covariance of the density, from particles at fixed poses."""
