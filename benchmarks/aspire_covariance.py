"""Estimate ASPIRE's dense covariance: python aspire_covariance.py STAR BOX

Saves the first eigenvolume as aspire.npy, and prints the CPU seconds. Requires ASPIRE.
"""

import sys
import time

import numpy as np
from aspire.basis import FBBasis3D
from aspire.covariance import CovarianceEstimator
from aspire.noise import WhiteNoiseEstimator
from aspire.reconstruction import MeanEstimator
from aspire.source import RelionSource

box_size = int(sys.argv[2])
source = RelionSource(sys.argv[1], n_workers=1).downsample(box_size).cache()
basis = FBBasis3D(box_size, dtype=source.dtype)
mean_estimator = MeanEstimator(source, basis=basis)
mean, noise = mean_estimator.estimate(), WhiteNoiseEstimator(source).estimate()
covariance = CovarianceEstimator(source, basis, mean_kernel=mean_estimator.kernel).estimate(
    mean, noise
)
eigenvector = np.linalg.eigh(covariance.reshape(box_size**3, -1))[1][:, -1]
np.save("aspire.npy", eigenvector.reshape([box_size] * 3).T)  # ASPIRE's axis order is x, y, z
print(time.process_time())
