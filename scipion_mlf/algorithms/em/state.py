"""What EM estimates: the model Θ (Scheres et al. 2007, eq. 2) and the per-particle posteriors."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, Iterable

import numpy as np

from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..imaging.backprojection import FourierAccumulator
from ..imaging.noise_model import NoiseModel
from ..imaging.poses import Poses
from .pose_space import PoseSpace
from .selection.class_tree import ClassTree


@dataclass(frozen=True)
class Priors:
    """The prior f(κ, φ | Θ) on class and pose.

    The classes of a group share a reference frame, a consensus map and a global search.

    Attributes
    ----------
    class_group
        (K,) index of each class's group.
    class_fractions
        (K,) mixture weights, which sum to 1.
    direction_density
        (G, D) density at the pose space's view directions, relative to a uniform one.
    shift_sigma
        Standard deviation of the origins in pixels.
    outlier_fraction
        Prior probability of belonging to no class; 0 disables the outlier model.
    constraint_parameters
        (K, n) parameters of `EMConfig.map_constraint`, or None for unconstrained maps.
    """

    class_group: Array
    class_fractions: Array
    direction_density: Array
    shift_sigma: float
    outlier_fraction: float = 0.0
    constraint_parameters: Array | None = None

    @property
    def group_indicator(self) -> Array:
        """(G, K), true where the class belongs to the group."""
        return self.class_group == np.arange(len(self.direction_density))[:, None]

    @property
    def group_members(self) -> Array:
        """(G, M) class indices of each group, padded with -1."""
        indicator = self.group_indicator
        order = np.argsort(~indicator, axis=1, kind="stable")[:, : indicator.sum(axis=1).max()]
        return np.where(np.take_along_axis(indicator, order, 1), order, -1)

    @property
    def within_group_fractions(self) -> Array:
        """(G, K) mixture weights, normalised within each group."""
        fractions = self.group_indicator * self.class_fractions
        return (fractions / fractions.sum(axis=1, keepdims=True)).astype(np.float32)

    def select_classes(self, labels: Any) -> Priors:
        """Take the groups and constraint parameters at `labels`; the caller sets the fractions."""
        parameters = self.constraint_parameters
        return replace(
            self,
            class_group=self.class_group[labels],
            constraint_parameters=None if parameters is None else parameters[labels],
        )

    def compute_log_density(self, groups: Array, rotations: Array, pose_space: PoseSpace) -> Array:
        """Return the log prior of `groups` and the view directions of `rotations`, broadcast."""
        nearest = (rotations[..., 2] @ pose_space.view_directions.T).argmax(axis=-1)
        group_fractions = self.group_indicator @ self.class_fractions
        table = np.log(group_fractions[:, None] * self.direction_density)
        return table.astype(np.float32)[groups, nearest]


@dataclass(frozen=True)
class Model:
    """The parameters Θ.

    Attributes
    ----------
    maps
        (folds, K, z, y, x). With several folds, each fold's maps exclude its own particles.
    alignment_max_shell
        The highest Fourier shell in the likelihood.
    scale
        (N,) intensity scale of each particle's signal.
    signal_power
        (shells,) power of the classes, for methods with a Wiener filter.
    fsc
        (shells,) FSC of the consensus maps, for reports only; checkpoints omit it.
    """

    maps: Array
    alignment_max_shell: int
    noise: NoiseModel
    scale: Array
    priors: Priors
    signal_power: Array | None = None
    fsc: Array | None = None

    @property
    def class_count(self) -> int:
        return len(self.priors.class_group)

    def replace_priors(self, **changes: Any) -> Model:
        return replace(self, priors=replace(self.priors, **changes))


@dataclass(frozen=True)
class ParticleEstimates:
    """The result of each particle's most recent E-step.

    Attributes
    ----------
    posteriors
        (N, K). A row sums to the inlier probability, and is zero before the first evaluation.
    poses
        The MAP pose in the most probable class.
    pose_converged
        (N,) whether that pose held the posterior twice in a row, which skips the global search.
    inlier_log_ratio
        (N,) log-likelihood ratio of the classes to the outlier model.
    """

    posteriors: Array
    poses: Poses
    pose_converged: Array
    inlier_log_ratio: Array

    @classmethod
    def from_particles(
        cls, particles: ParticleSource, class_count: int, poses: Poses | None = None
    ) -> ParticleEstimates:
        """Return unassigned estimates, at `poses` or else unrotated at the expected origins."""
        count = len(particles)
        identities = np.tile(np.eye(3, dtype=np.float32), (count, 1, 1))
        return cls(
            np.zeros((count, class_count), np.float32),
            poses or Poses(identities, particles.origins.copy()),
            np.zeros(count, bool),
            np.zeros(count, np.float32),
        )

    def __getitem__(self, indices: Array) -> ParticleEstimates:
        return ParticleEstimates(
            self.posteriors[indices],
            self.poses[indices],
            self.pose_converged[indices],
            self.inlier_log_ratio[indices],
        )

    def apply_updates(
        self, updates: Iterable[tuple[Array, ParticleEstimates]]
    ) -> ParticleEstimates:
        """Return a copy in which each pair (particle indices, estimates) replaces its rows."""
        updated = self[np.arange(len(self.posteriors))]
        for indices, estimates in updates:
            updated.posteriors[indices] = estimates.posteriors
            updated.poses.rotations[indices] = estimates.poses.rotations
            updated.poses.origins[indices] = estimates.poses.origins
            updated.pose_converged[indices] = estimates.pose_converged
            updated.inlier_log_ratio[indices] = estimates.inlier_log_ratio
        return updated

    def pool_classes(self, targets: Array) -> ParticleEstimates:
        """Return estimates in which the probability of class k belongs to class `targets[k]`."""
        count = self.posteriors.shape[1]
        return replace(
            self, posteriors=self.posteriors @ np.eye(count, dtype="f4")[targets[:count]]
        )

    def temper_posteriors(self, inverse_temperature: float) -> ParticleEstimates:
        """Return estimates whose class likelihoods are raised to `inverse_temperature`."""
        fractions = self.posteriors.mean(axis=0)
        weights = fractions ** (1 - inverse_temperature) * self.posteriors**inverse_temperature
        scale = self.inlier_probability / np.maximum(weights.sum(axis=1), 1e-30)
        return replace(self, posteriors=(weights * scale[:, None]).astype(np.float32))

    def reset_convergence(self, is_reset: Array | bool = True) -> ParticleEstimates:
        """Return estimates whose poses get a global search again wherever `is_reset`."""
        return replace(self, pose_converged=self.pose_converged & np.logical_not(is_reset))

    @property
    def is_assigned(self) -> Array:
        return self.posteriors.any(axis=1)

    @property
    def inlier_probability(self) -> Array:
        return np.minimum(self.posteriors.sum(axis=1), 1)

    @property
    def posteriors_with_outliers(self) -> Array:
        """(N, K + 1), with the outlier probability last."""
        return np.column_stack([self.posteriors, 1 - self.inlier_probability])

    @property
    def labels(self) -> Array:
        return self.posteriors.argmax(axis=1)


@dataclass(frozen=True)
class IterationRecord:
    """Statistics of one iteration, over the particles that it evaluated."""

    particle_count: int
    alignment_max_shell: int
    inverse_temperature: float
    log_likelihood: float  # per particle, as a ratio against pure noise
    posterior_change: float  # mean probability that moved between classes
    converged_pose_fraction: float
    mean_max_posterior: float
    class_fractions: list[float]


@dataclass(frozen=True)
class EMState:
    """Everything that is needed to resume a run."""

    model: Model
    estimates: ParticleEstimates
    subset_size: int  # particles in the next iteration
    inverse_temperature: float  # exponent on the likelihood
    tree: ClassTree
    history: list[IterationRecord] = field(default_factory=list)
    converged: bool = False
    running_sums: FourierAccumulator | None = None  # of earlier mini-batches, in online EM

    def limit_resolution(self, max_shell: int) -> EMState:
        """Return the state with an alignment limit of at most `max_shell`."""
        max_shell = min(self.model.alignment_max_shell, max_shell)
        return replace(self, model=replace(self.model, alignment_max_shell=max_shell))
