"""The density that varies at a site, and its amplitude at each site of each particle.

This is probabilistic PCA with one component, which all symmetry mates of the site share. The rest
of the particle is subtracted, and a particle's sites are scored jointly because they overlap in
projection.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple, Sequence

import numpy as np

from ...backend.kernels import Array
from ...data.particles import ParticleSource
from ...data.partition import CV_FOLD_COUNT
from ...em import ppca
from ...em.config import EMConfig, RandomStreamId
from ...em.e_step import get_reconstruction_max_shell
from ...em.residual_analysis import WhitenedResidualBatch, scatter_results
from ...em.search.candidates import copy_poses, create_candidates
from ...em.search.local import optimize_poses
from ...imaging.contrast import detect_contrast_sign
from ...imaging.fourier import VolumeGrid
from ...imaging.poses import Poses
from ...methods.memory_estimates import estimate_classification_bytes
from ..variability.consensus import Consensus
from .sites import Site

_SITES_PER_ITERATION = (12_000, 12_000, 12_000, 24_000, 60_000)  # upper bounds
_INITIAL_SNR = 0.3  # the mean Gram diagonal to which the initial ligand is scaled
_ROTATION_SIGMA = np.radians(3)  # of a site's pose about the particle's
_SHIFT_SIGMA = 0.02  # diameters
_POSE_STEP_COUNT = 3


class SiteStatistics(NamedTuple):
    """The overlaps g and Gram matrices G (see `em.ppca`) of a ligand at n symmetry mates."""

    overlaps: Array  # (N, n)
    grams: Array  # (N, n, n)


class SymmetryExpandedSites:
    """S sites at each of their n symmetry mates, in every particle.

    Parameters
    ----------
    sites
        The site of interest, and optionally a decoy.
    mates
        (n, 3, 3) rotations from `Site.find_mates`.

    Attributes
    ----------
    poses
        (N, S n), site by site, with origins relative to the particle's.
    """

    def __init__(self, consensus: Consensus, sites: Sequence[Site], mates: Array) -> None:
        self._consensus = consensus
        self._sites = sites
        self._mate_count = len(mates)
        self._max_shell = consensus.sampling.max_shell
        self._grid = VolumeGrid.from_max_shell(self._max_shell, 3)
        self._masks = np.stack([site.region.render_mask(self._grid) for site in sites])
        self._consensus_maps = self._grid.resample_maps(consensus.state.model.maps[:, 0])
        self._mates = np.tile(mates, (len(sites), 1, 1))
        # The consensus map inside the masks; set once the sites have poses of their own.
        self._get_site_projector: ppca.ProjectorLookup | None = None
        self.poses = self._expand_poses(consensus.state.estimates.poses)

    def refine_poses(self) -> None:
        """Optimise each site's pose locally, against the consensus map inside its mask."""
        particles, config = self._consensus.particles, self._consensus.config
        get_projector = self._create_projectors(self._consensus_maps[:, None] * self._masks)
        site_indices = np.arange(len(self._sites)).repeat(self._mate_count)
        diameter = config.mask.diameter_box_fraction * particles.box_size

        def optimize_batch(residuals: WhitenedResidualBatch) -> tuple[Array, Array]:
            batch = residuals.batch
            poses = self.poses[batch.particle_indices]
            projector = get_projector(residuals)
            coefficient_count = len(batch.alignment_sampling)
            # Adding a site's projection back leaves an image of that site alone.
            images = residuals.residual[:, None] + ppca.extract_whitened_slices(
                residuals, projector, poses
            )
            images = images[..., :coefficient_count] * (batch.transfer != 0)[:, None]
            transfer = batch.transfer.repeat(len(site_indices), 0)
            site_batch = replace(batch, whitened=images.reshape(transfer.shape), transfer=transfer)
            candidates = create_candidates(np.tile(site_indices, (len(batch), 1)), poses)
            candidates = candidates.reshape(-1, 1)
            for _ in range(_POSE_STEP_COUNT):
                optimize_poses(
                    candidates,
                    site_batch,
                    projector,
                    coefficient_count,
                    prior_origins=poses.origins.reshape(-1, 2),
                    shift_sigma=_SHIFT_SIGMA * diameter,
                    angular_step=_ROTATION_SIGMA * np.sqrt(2 * np.pi),
                    diameter=diameter,
                )
            poses = copy_poses(candidates.reshape(len(batch), -1))
            return poses.rotations, poses.origins

        refined = Poses(0 * self.poses.rotations, 0 * self.poses.origins)
        reduce = scatter_results(refined.rotations, refined.origins)
        self._consensus.map_reduce(np.arange(len(particles)), optimize_batch, reduce)
        self.poses = refined
        self._get_site_projector = get_projector

    def fit_ligands(self) -> Array:
        """Return the held-out variable density (folds, S, z, y, x), signed like the consensus."""
        rng = self._consensus.config.create_rng(0, RandomStreamId.SEEDS)
        order = rng.permutation(self._consensus.inlier_indices)
        blurred_masks = self._grid.apply_gaussian_blur(self._masks, 0.25 * self._sites[0].radius)
        ligands = np.stack([blurred_masks * self._masks] * CV_FOLD_COUNT)
        grams = np.concatenate(
            [site.grams for site in self.compute_statistics(ligands, np.sort(order[:64]))]
        )
        snr = np.diagonal(grams, axis1=1, axis2=2).mean()
        ligands *= np.float32(np.sqrt(_INITIAL_SNR / (snr + 1e-30)))
        for site_count in _SITES_PER_ITERATION:
            ligands = self._update_ligands(
                ligands, np.sort(order[: site_count // self._mate_count])
            )
        signs = np.array([detect_contrast_sign(ligand) for ligand in ligands.mean(axis=0)], "f4")
        return ligands * (detect_contrast_sign(self._consensus_maps) * signs)[:, None, None, None]

    def compute_statistics(self, ligands: Array, particle_indices: Array) -> list[SiteStatistics]:
        """Return each site's statistics; the decoy's exclude what the first site can explain."""
        site_count, mate_count = len(self._sites), self._mate_count
        overlaps = np.zeros((site_count, len(particle_indices), mate_count), np.float32)
        grams = np.zeros((*overlaps.shape, mate_count), np.float32)
        get_projector = self._create_projectors(ligands)

        def project_batch(residuals: WhitenedResidualBatch) -> tuple[Array, ...]:
            poses = self.poses[residuals.batch.particle_indices]
            basis = ppca.project_basis(
                self._correct_residuals(residuals), get_projector(residuals), poses
            )
            return _separate_sites(basis, mate_count)

        self._consensus.map_reduce(
            particle_indices, project_batch, scatter_results(*overlaps, *grams)
        )
        return list(map(SiteStatistics, overlaps, grams))

    def _update_ligands(self, ligands: Array, particle_indices: Array) -> Array:
        """Run one iteration of probabilistic PCA, with one component in each site's mask."""
        consensus = self._consensus
        config, executor, state = consensus.config, consensus.executor, consensus.state
        shape = len(self._sites), self._mate_count
        get_projector = self._create_projectors(ligands)

        def score_batch(residuals: WhitenedResidualBatch) -> ppca.ScoredBatch:
            poses = self.poses[residuals.batch.particle_indices]
            scored = ppca.infer_scores(
                self._correct_residuals(residuals), get_projector(residuals), poses
            )
            # An error of the consensus map is common to all residuals, and is not variability.
            scores = scored.scores.reshape(-1, *shape)
            scores = scores - scores.mean(axis=(0, 2), keepdims=True)
            return scored._replace(scores=scores.reshape(len(scores), -1))

        accumulators, score_products, noise_covariance = ppca.accumulate_statistics(
            consensus.particles,
            config,
            executor,
            state,
            particle_indices,
            score_batch,
            volume_count=len(self._sites),
            slice_count=len(self._mates),
            symmetry=config.pose_space.symmetry[:1],
        )
        score_variances, noise_variances = (
            np.diag(sums).reshape(shape).mean(axis=1) / len(particle_indices) + 1e-20
            for sums in (score_products.sum(axis=0), noise_covariance)
        )
        components = [
            ppca.solve_components(
                replace(config, focus_mask=site.region),
                executor,
                state.model,
                accumulators[:, index, None],
                ppca.compute_nystrom_matrix(
                    score_variances[index, None, None], noise_variances[index, None, None]
                ),
                self._max_shell,
            )
            for index, site in enumerate(self._sites)
        ]
        return np.concatenate(components, axis=1)

    def _correct_residuals(self, residuals: WhitenedResidualBatch) -> WhitenedResidualBatch:
        """Subtract each site's consensus density at its refined pose instead of the particle's."""
        if self._get_site_projector is None:
            return residuals
        rigid, refined = (
            ppca.extract_whitened_slices(residuals, self._get_site_projector(residuals), poses)
            for poses in (
                self._expand_poses(residuals.estimates.poses),
                self.poses[residuals.batch.particle_indices],
            )
        )
        return replace(residuals, residual=residuals.residual + np.sum(rigid - refined, axis=1))

    def _expand_poses(self, particle_poses: Poses) -> Poses:
        rotations = self._mates @ particle_poses.rotations[:, None]
        return Poses(rotations, np.zeros((*rotations.shape[:2], 2), np.float32))

    def _create_projectors(self, maps: Array) -> ppca.ProjectorLookup:
        particles, config = self._consensus.particles, self._consensus.config
        return ppca.create_held_out_projectors(maps, particles.cv_fold_index, config.mask.padding)


def _separate_sites(basis: ppca.ProjectedBasis, mate_count: int) -> tuple[Array, ...]:
    """Return each site's overlaps, then each site's Gram matrices.

    The decoy's are Schur complements, which marginalise over the amplitudes of the first site.
    """
    overlaps, grams = basis.overlaps.astype(float), basis.grams.astype(float)
    if overlaps.shape[1] == mate_count:
        return overlaps, grams
    site, decoy = np.s_[:mate_count], np.s_[mate_count:]
    regression = grams[:, decoy, site] @ invert_grams(grams[:, site, site])
    decoy_overlaps = overlaps[:, decoy] - (regression @ overlaps[:, site, None])[..., 0]
    decoy_grams = grams[:, decoy, decoy] - regression @ grams[:, site, decoy]
    return overlaps[:, site], decoy_overlaps, grams[:, site, site], decoy_grams


def invert_grams(grams: Array) -> Array:
    """Invert `grams` (N, n, n), with a ridge for views in which two sites coincide."""
    ridge = 1e-4 * np.trace(grams, axis1=1, axis2=2) / grams.shape[1] + 1e-20
    return np.linalg.inv(grams + ridge[:, None, None] * np.eye(grams.shape[1]))


def estimate_occupancy_bytes(
    particles: ParticleSource, config: EMConfig, thread_count: int, mate_count: int
) -> float:
    """Estimate the memory of a classification, the batches' slices and the Gram matrices."""
    max_shell = get_reconstruction_max_shell(config.max_allowed_shell, particles.box_size)
    slice_bytes = (thread_count + 1) * particles.batch_size * mate_count * 150 * max_shell**2
    gram_bytes = (56 * mate_count**2 + 700 * mate_count) * len(particles)
    config = replace(config, class_count=4)
    return estimate_classification_bytes(particles, config, thread_count) + slice_bytes + gram_bytes
