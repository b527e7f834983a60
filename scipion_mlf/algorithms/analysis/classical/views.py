"""Initial 3D classes from clustering the images of each view (Penczek et al. 2006)."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...backend.executor import Executor
from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...em.config import EMConfig
from ...em.driver import select_subset
from ...em.residual_analysis import WhitenedResidualBatch, scatter_results
from ...em.selection.class_edits import apply_splits
from ...em.selection.split_merge import sample_inliers
from ...em.selection.split_proposals import SplitProposal
from ...em.state import EMState
from ...imaging.fourier import VolumeGrid, get_fourier_sampling, uncenter_origin
from ...imaging.masks import SoftMask
from ...imaging.poses import create_uniform_views
from ...imaging.projection import Projector
from ..variability.consensus import Consensus
from .clustering import cluster_by_kmeans
from .msa import compute_msa
from .vectors import FeatureMask

_IMAGES_PER_VIEW = 60
_MIN_VIEW_COUNT = 20
_CYCLES_PER_DIAMETER = 8
_GENERIC_DIRECTION = np.array([0.2, 0.1, 1])
_PROJECTED_MASK_THRESHOLD = 0.3  # fraction of the maximum


def initialize_from_view_clusters(
    particles: ParticleSource, config: EMConfig, executor: Executor
) -> EMState:
    """Cluster each view's images by k-means inside the projected focus mask.

    Clusters of different views are matched by their mean density there, and reconstructed together.
    """
    consensus = Consensus.from_particles(particles, replace(config, class_count=1), executor)
    state, focus = consensus.state, config.focus_mask or config.mask
    subset = select_subset(config, len(particles), state.subset_size)
    inliers = sample_inliers(config, state, subset)
    requested_shell = round(_CYCLES_PER_DIAMETER / config.mask.diameter_box_fraction)
    max_shell = min(requested_shell, consensus.sampling.max_shell)
    feature_mask = FeatureMask.from_mask(SoftMask(1), max_shell, 2)
    symmetry = config.pose_space.symmetry
    view_count = max(len(inliers) * len(symmetry) // _IMAGES_PER_VIEW, _MIN_VIEW_COUNT)
    # One hemisphere suffices, because opposite views are mirror images.
    views = create_uniform_views(2 * view_count)[:view_count]
    view_indices, in_plane_rotations = _assign_views(
        state.estimates.poses.rotations[inliers], views, symmetry
    )

    def rotate_residuals(residuals: WhitenedResidualBatch) -> list[Array]:
        positions = np.searchsorted(inliers, residuals.batch.particle_indices)
        spectra = residuals.residual * residuals.transfer
        return [feature_mask.rotate_images(spectra, in_plane_rotations[positions])]

    images = np.zeros((len(inliers), *feature_mask.grid.shape), np.float32)
    consensus.map_reduce(inliers, rotate_residuals, scatter_results(images))
    sampling = get_fourier_sampling(feature_mask.grid.size, max_shell)
    focus_values = focus.render_mask(VolumeGrid.from_max_shell(max_shell, 3))
    projector = Projector.from_maps(focus_values[None])
    slices = projector.extract_slices(np.zeros(view_count), views, sampling)
    projected_masks = uncenter_origin(sampling.compute_inverse_fft(slices)[:, None])

    def cluster_views() -> list[SplitProposal]:
        labels = np.zeros(len(inliers), int)
        for view_index in np.flatnonzero(np.bincount(view_indices) > 2 * config.class_count):
            mask = projected_masks[view_index]
            is_inside = mask > _PROJECTED_MASK_THRESHOLD * mask.max()
            vectors = images[view_indices == view_index][:, is_inside]
            density = vectors.mean(axis=1)
            coordinates = compute_msa(vectors, "euclidean", config.class_count).coordinates
            clusters = cluster_by_kmeans(coordinates, config.class_count, config.seed)
            mean_densities = np.bincount(clusters, density) / np.maximum(np.bincount(clusters), 1)
            labels[view_indices == view_index] = np.argsort(np.argsort(mean_densities))[clusters]
        return [
            SplitProposal(0, inliers[labels == label]) for label in range(1, config.class_count)
        ]

    proposals = executor.run_replicated(cluster_views)
    return apply_splits(particles, config, executor, state, inliers, proposals, len(state.history))


def _assign_views(rotations: Array, views: Array, symmetry: Array) -> tuple[Array, Array]:
    """Return each image's nearest view, and the in-plane rotation or mirror into its frame."""
    # The symmetry mate nearest to a direction on no symmetry axis represents each pose.
    mate_indices = np.abs(rotations[:, :, 2] @ (_GENERIC_DIRECTION @ symmetry).T).argmax(axis=1)
    mates = symmetry[mate_indices] @ rotations
    view_indices = np.abs(mates[:, :, 2] @ views[:, :, 2].T).argmax(axis=1)
    left, _, right = np.linalg.svd((views[view_indices].swapaxes(1, 2) @ mates)[:, :2, :2])
    in_plane_rotations = np.zeros_like(rotations)
    in_plane_rotations[:, :2, :2] = left @ right
    in_plane_rotations[:, 2, 2] = np.linalg.det(in_plane_rotations[:, :2, :2])
    return view_indices, in_plane_rotations
