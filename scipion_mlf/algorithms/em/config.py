"""The configuration of an EM run, and the thresholds of the engine with units and reasons."""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import TYPE_CHECKING

import numpy as np

from ..backend.kernels import Array
from ..imaging.masks import SoftMask
from ..imaging.noise_model import NoiseModel
from ..imaging.poses import Poses
from .pose_space import InputPosePrior, PoseSpace

if TYPE_CHECKING:
    from .map_update.constraint import MapConstraint
    from .search.hierarchical import HierarchicalPoseSearch


class RandomStreamId(IntEnum):
    """Identifiers of independent random streams, one for each use of random numbers."""

    SEARCH, GRID, SEEDS, SUBSET, REVISIT, CONTROL, SAMPLE = range(7)


@dataclass(frozen=True)
class EMConfig:
    """The settings that stay fixed during a run.

    Attributes
    ----------
    total_power
        Power spectrum of the images. Log-likelihoods are ratios against noise of this power.
    pose_space
        Dimensions, symmetry and allowed poses of the classes.
    mask
        Soft mask around the particle, with its diameter as a fraction of the box edge.
    class_count
        K, or its upper bound if `selects_class_count`.
    scale_groups
        (N,) labels. Particles with one label share an intensity scale.
    max_allowed_shell
        Upper bound of `Model.alignment_max_shell`.
    focus_mask
        The region in which classes may differ; by default, all of `mask`.
    fixed_poses
        Poses (N,) for classification without alignment.
    search_class
        A subclass to use in place of `HierarchicalPoseSearch`.
    map_constraint
        Imposed on the maps of models that have `Priors.constraint_parameters`.
    pose_prior
        The prior of `InputPriorSearch`, which keeps each particle near its input pose.
    relaxed_symmetry
        Rotations (G, 3, 3) of a point group that contains the pose space's and is not imposed.
    """

    total_power: NoiseModel
    pose_space: PoseSpace
    mask: SoftMask
    class_count: int
    scale_groups: Array
    max_allowed_shell: int
    seed: int
    selects_class_count: bool = False
    focus_mask: SoftMask | None = None
    fixed_poses: Poses | None = None
    search_class: type[HierarchicalPoseSearch] | None = None
    map_constraint: MapConstraint | None = None
    pose_prior: InputPosePrior | None = None
    relaxed_symmetry: Array | None = None

    @property
    def searches_subspace(self) -> bool:
        """Whether classes are found in a subspace. Those without a consensus map are split."""
        return self.pose_space.shares_consensus_map and not self.map_constraint

    def create_rng(self, random_key: int, stream: RandomStreamId) -> np.random.Generator:
        """Return a generator that depends only on its arguments and the seed, for resumability."""
        return np.random.default_rng([self.seed, random_key, int(stream)])


# --- Initialisation
INITIAL_SHIFT_SIGMA = 0.07  # diameters; the typical centring error of picks
INITIAL_RESOLUTION_FRACTION = 0.7  # of the global search's; random-subset maps have no more signal
INITIAL_OUTLIER_FRACTION = 0.02  # of the particles; small, since the M-step can raise it
SAME_GROUP_CORRELATION = 0.9  # references that correlate more can share a frame and a search
SCALE_FIT_SAMPLE_SIZE = 128  # particles; enough for one scalar
SCALE_STEP_RANGE = (0.3, 3)  # factors per step; a misaligned sample gives a biased scale
MIN_NOISE_FIT_PARTICLES = 200  # fewer give a worse noise spectrum than the trained one
CONTRAST_INVERSION_Z = 4  # standard errors; in doubt, a reference keeps its contrast

# --- Schedule
PILOT_SUBSET_SIZE = 1500  # particles; enough while a single 3D map gains resolution quickly
PILOT_RESOLUTION_FRACTION = 0.8  # of the coarse limit; the first full subset then reaches it
INITIAL_SUBSET_SIZE = 5000  # particles; enough for the low-resolution iterations
MIN_SUBSET_SIZE_PER_CLASS = 100  # particles; fewer give no usable class average
SUBSET_GROWTH_FACTOR = 4  # each subset halves the noise amplitude of the maps
INITIAL_INVERSE_TEMPERATURE = 4.0  # exponent; separates 2D classes that start nearly identical
ANNEALING_DECAY = 0.8  # factor per iteration; returns that exponent to 1 in seven iterations
MIN_ITERATIONS = 4  # per subset; the convergence tests compare this many records
MAX_CONSENSUS_ITERATIONS = 25  # so that splitting starts even if the likelihood keeps rising
CONSENSUS_GAIN_TOLERANCE = 0.02  # relative, per iteration; poses are then good enough to split
ALIGNED_CONSENSUS_GAIN_TOLERANCE = 0.05  # the same, once the poses are certain at the coarse limit
CONVERGENCE_GAIN_TOLERANCE = 0.005  # relative, over two iterations; the search's sampling noise
POSTERIOR_CHANGE_TOLERANCE = 0.004  # mean probability per particle; also sampling noise
ALIGNED_CHANGE_TOLERANCE = 0.02  # the same, with certain poses; less for classes under 10 %
ALIGNED_GAIN_TOLERANCE = 0.005  # relative, per iteration; below it, that only polishes the poses
POSTERIOR_CHANGE_PLATEAU = 0.9  # ratio of successive changes; above it they no longer decay
SPLIT_TRIAL_ITERATIONS = {2: 3, 3: 4}  # by dimensions; new classes need these to separate
COARSE_CYCLES = 25  # per diameter, until the 3D states are known; finer shells are costly
SEARCH_INTERVAL = 3  # iterations between state searches, in which the poses adapt
RESEEDING_ITERATIONS = (12, 20)  # late enough that an empty class will not refill by itself

# --- Pose search
DRAW_COUNT = 24  # grid poses per particle; bounds the cost of a flat posterior
ANNEALED_DRAW_COUNT = 12  # an annealed posterior has few peaks
FINAL_DRAW_COUNT = 64  # the final pass runs once, and its posteriors are the output
PRUNE_THRESHOLD = 12  # nats below the best candidate; refinement rarely makes up more
MIN_CLASS_POSTERIOR = 3e-4  # of the best; a less probable class waits for the next realignment
MIN_PRUNED_CLASS_COUNT = 5  # with fewer classes, it is cheap to score all of them
REALIGNED_FRACTION = 0.15  # of converged poses per iteration, so that none stays in a wrong peak
DECISIVE_REALIGNED_FRACTION = 0.04  # the same for 3D particles that fit as well as most
DOUBTFUL_FIT_RATIO = 0.5  # of the median inlier log-ratio; a wrong peak scores less
SHIFT_SEARCH_RADIUS = 0.9  # wavelengths around the previous shift; covers one correlation peak
WIDE_SEARCH_RADIUS = 0.28  # diameters; four times INITIAL_SHIFT_SIGMA
WIDE_SEARCH_RESOLUTION_FRACTION = 0.6  # of the global search's; keeps the two costs similar
WIDE_SEARCH_PERIOD = 3  # iterations; shifts are seldom lost once they are found
MAX_SEARCH_FACTOR = 1.3  # on the grid's resolution for sharp maps; a third as many misses as with 1
ALIGNMENT_TO_SEARCH_RATIO = 2  # of the resolutions; the local stages then cost more than the grid
FINE_SEARCH_FACTOR = 1.6  # on the resolution for outliers; the cost grows with its fifth power
MIN_REALIGNED_OUTLIER_FRACTION = 0.02  # of the particles; fewer can wait for the final pass
MAX_STABLE_POSTERIOR_CHANGE = 0.04  # per particle; beyond it, a class may be taking a new shape
REALIGNMENT_DRAW_COUNT = 96  # grid poses per outlier; a third as many misses as with DRAW_COUNT
MIN_SEPARATE_CLASS_POWER = 0.06  # of the consensus; a class that differs more is often misaligned
MAX_SEPARATE_CLASS_COUNT = 3  # each costs one more global search
REALIGNMENT_TRIAL_SIZE = 100  # outliers; enough to tell misaligned particles from junk
MIN_RECOVERY_RATE = 0.15  # of those; below it the realignment is not worth its cost
POSE_CONVERGENCE_PROBABILITY = 0.99  # within one grid step, so that other poses are negligible
LOCAL_PRIOR_SIGMA = 0.5  # of a local search's range, whose edge thus costs only 2 nats
LOCAL_COARSE_STEP_COUNT = 2  # extra Gauss-Newton steps; they replace the grid of shifts
MIN_ASYMMETRY_Z = 4.5  # standard errors; 3,000 sites exceed it by chance in 1 % of the runs

# --- Back-projection and M-step
BACKPROJECTED_DRAW_COUNT = 6  # poses per particle; bounds the cost of back-projection
BACKPROJECTION_PRUNE_THRESHOLD = 4  # nats below the best candidate, where weights are under 2 %
MIN_NOISE_FRACTION = 1e-3  # of the total power; the model error, even for noise-free images
MIN_RELATIVE_CLASS_FRACTION = 0.005  # of 1 / K, so that an empty class can recover
MIN_SHIFT_SIGMA = 0.015  # diameters, so that the prior cannot freeze the shifts
SCALE_RANGE = (0.2, 5)  # factors; a group outside this range is a failed fit
DIRECTION_SMOOTHING_DEGREES = 15  # about the spacing of the tabulated view directions
UNIFORM_DIRECTION_WEIGHT = 0.2  # of the direction prior, so that no view is ruled out

# --- Outlier model
DECISIVE_INLIER_LOG_RATIO = 15  # nats; junk and misaligned particles stay far below
OUTLIER_FRACTION_RANGE = (1e-4, 0.5)  # above a half, a poor initial map would lose all particles
MIN_INLIER_PROBABILITY = 1e-4  # keeps the maps defined if every image is an outlier
OUTLIER_AMPLITUDES = (0.5, 1, 2)  # relative to a particle; contaminants may be fainter or denser
SMOOTH_OUTLIER_CYCLES = 5  # per diameter; the bandwidth of a featureless blob
RADIAL_MEAN_CYCLES = 8  # per diameter; the rotational average has negligible power beyond

# --- Difference maps
REGRESSION_WINDOW_SIGMA = 0.06  # diameters; about the size of a domain that moves as a unit
REGRESSION_RIDGE = 0.05  # of a regressor's typical power; the fit fades where the map is flat
LOCAL_POWER_SIGMA = 0.027  # diameters; small enough to isolate a ligand
MIN_DIFFERENCE_FSC = 0.05  # so that the difference of a new class can grow
MIN_LOCAL_FILTER_GAIN = 0.05  # likewise, in real space
DIFFERENCE_REGULARIZATION = 0.08  # of the Wiener term; a local feature's SNR exceeds its shell's
LOCAL_NOISE_FACTOR = 1.5  # so that fluctuations of the local power do not count as signal

# --- Residual variance
DEFOCUS_DIFFERENCE_STEP = 3.0  # Å² of the CTF's quadratic term, about 50 Å of defocus; still linear
BLOB_SIGMAS = (1 / 27, 1 / 16)  # diameters; the sizes of a ligand and of a domain
SITE_SPACING = 1.25  # blob sigmas; a feature between two sites is still detected
MAX_COVARIANCE_MODES = 80  # smooth patterns; more would mostly add noise
PARTICLES_PER_MODE = 10  # needed to estimate the variance of a mode

# --- State search
SUBSPACE_CYCLES = 13  # per diameter, plus the unaligned shells; twice as many inside a focus mask
SEED_COMPONENT_COUNT = 6  # new components per search; a further search adds more
WINDOW_RADIUS = 0.11  # diameters; holds a ligand or a small domain, and 57 sites
WINDOW_SPACING = 0.13  # diameters; a feature lies mostly inside at least one window
MAX_SUBSPACE_RANK = 24  # components carried over; the Gram matrices grow with its square
SUBSPACE_ITERATIONS = (3, 8)  # least and most; a rare state's component shows in the third
SUBSPACE_GAIN_TOLERANCE = 0.02  # relative, per iteration; EM then refines the class maps
VALIDATION_FRACTION = 0.2  # of the particles, which test the components
TRIAL_COMPONENT_GAIN = 3  # nats; a component with less by the third iteration is abandoned
MIN_COMPONENT_GAIN = 7  # nats; by Markov's inequality, noise gains this with probability 0.001
MODEL_ERROR_GAIN = 0.002  # nats per particle; what a 9 % error in the noise variance gains
# Validation particles are part of the mean map, whose noise the residuals of all others contain.
CONSENSUS_LEAKAGE = 600  # nats × particles; about twice what one state gains with 32 subtomograms
TRIAL_CLASS_GAIN = 3  # nats beyond one per component; generous, since validation follows
MIN_CLASS_GAIN = 12  # likewise; the best class that is fitted to noise gains about 5
GAUSSIAN_MERGE_LOSS = 3  # likewise; Akaike's criterion with a margin
MIN_VALIDATED_CLASS_GAIN = 2  # nats; a class that is fitted to noise loses on validation particles
TINY_CLASS_FACTOR = 0.25  # of `PoseSpace.min_class_size`; so few particles give no usable map
MAX_SEGMENT_DISTANCE = 3.5  # noise sigmas; points that are fitted to a motion lie closer
MIN_SEGMENT_COSINE = 0.25  # between successive steps; independent subunits give right angles
MAX_SEGMENT_COUNT = 5  # classes per continuum; enough to show the motion
MIN_SHARED_BASIS_CLASS_COUNT = 5  # with fewer, each class map is free of the subspace
MAX_CLASS_VARIANCE = 1.0  # noise variances; single particles resolve a wider distribution

# --- Splits and merges
SPLIT_FRACTION_RANGE = (0.08, 0.5)  # of the parent; a smaller class is too noisy to grow
MIN_SPLIT_EXCESS_Z = 6  # standard errors of variance; 3D trials are costly, 2D ones are not gated
SPLIT_SAMPLE_SIZE = 8000  # particles; bounds the memory of their responses
VARIANCE_TEST_SAMPLE_SIZE = 4000  # particles; only a large variance is worth a warning
MERGE_TEST_SAMPLE_SIZE = 20_000  # particles; more cannot resolve gains below MIN_SPLIT_GAIN
MERGE_TEST_Z = 3  # standard errors; a false positive rate of about 0.1 %
MIN_SPLIT_GAIN = 0.01  # nats per particle; a very large set would otherwise split indefinitely
# A fold's noise leaks into its own maps through the labels of the other folds, so splitting a
# single state gains up to about half of the smaller of these two bounds.
NULL_GAIN_PER_PARTICLE = 0.1  # nats
NULL_GAIN_TOTAL = 250  # nats
MAX_POSE_BIAS_GAIN = 0.5  # nats per particle; fixing uncertain poses cannot produce more
MIN_CONVERGED_POSE_FRACTION = 0.8  # of the particles; above it that bias is negligible
MIN_2D_SPLIT_GAIN = 0.2  # nats per particle; leakage between folds gives less
ANNEALED_INLIER_LOG_RATIO = 15  # nats; fainter 2D classes separate only when annealed up to this
DUPLICATE_TEST_SAMPLE_SIZE = 100  # particles; enough for the sign of a median
MAX_SPLIT_RETRY_ITERATION = 30  # ends a cycle of splits that each yield a duplicate
QUALITY_REFERENCE_QUANTILE = 0.75  # represents good particles even if half are junk
MIN_QUALITY_REFERENCE = 3  # nats; a lower inlier log-ratio cannot serve as the reference
JUNK_QUALITY = 0.4  # of that reference; such a class is closer to the outlier model

# --- Continuum test
CONTINUUM_SAMPLE_SIZE = 4000  # particles; with more, any model error would be significant
CONTINUUM_OUTLIER_DENSITY = 1e-3  # per unit coordinate; bounds the influence of one particle
MIN_CONTINUUM_FRACTION = 0.1  # of the particles; fewer may be misaligned ones
MIN_CONTINUUM_LOG_RATIO = 3  # held-out nats per connected group; discrete classes lose about 1
