"""A continuous motion: a manifold and the subspace that holds it, refined in turn.

Principal components show only the strongest harmonics of a large motion, because a variance is a
second moment. Once the particles are ordered, each further harmonic is a weighted mean of the
residuals, and those that are too weak for PCA still sharpen the positions. One round has 4 steps:

1. Back-project the residuals into bins along the manifold, and combine the bins into harmonics.
2. Project every particle onto these, and onto the derivatives of its own conformation's pose.
3. Refit the manifold in the new subspace.
4. Update the poses and the noise model.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from typing import Iterator

import numpy as np

from ...backend.kernels import Array
from ...data.partition import CV_FOLD_COUNT
from ...em import config as thresholds
from ...em import ppca
from ...em.config import RandomStreamId
from ...em.map_update.shared_basis import combine_basis
from ...em.residual_analysis import WhitenedResidualBatch
from ...em.selection.latent_mixture import LatentData, LatentMixture
from ...imaging.backprojection import Backprojector, FourierAccumulator
from ...imaging.fourier import VolumeGrid, compute_power
from . import nuisances
from .consensus import Consensus
from .covariance import Covariance, DataSplit, compute_gain_ratios, find_principal_axes
from .embedding import Embedding, choose_bin_centers
from .landscape import Landscape
from .manifold import Manifold, get_max_term_count
from .manifold_search import find_manifold, is_continuous, select_smoothness

log = logging.getLogger(__name__)

BIN_COUNT = 96  # along the manifold; at least 4 in a period of the last harmonic
POSE_MAP_COUNT = 24  # conformations that give the derivatives with respect to the pose
_SEARCH_SAMPLE_SIZE = 5000  # particles that choose the kind of manifold
_MIN_VALIDATION_SIZE = 40  # particles; fewer cannot compare the kinds
_FIT_SAMPLE_SIZE = 20_000  # particles that fit it
_LANDSCAPE_SAMPLE_SIZE = 50_000  # particles; a population's sampling error is then 0.2 %
_MAX_ROUND_COUNT = 4
_MIN_ROUND_GAIN = 0.15  # of the held-out log-likelihood; the next round gains a fifth as much
_MIN_TRANSVERSE_VARIANCE = 0.7  # noise variances; an imperfect manifold leaves less


@dataclass(frozen=True)
class Motion:
    """The result of `refine_motion`.

    Attributes
    ----------
    consensus
        Has the refined poses and noise model.
    covariance
        The principal components of the motion and of any variation off the manifold.
    coordinates
        (N, R) posterior means in the basis of `covariance`.
    """

    consensus: Consensus
    covariance: Covariance
    coordinates: Array
    landscape: Landscape
    embedding: Embedding


@dataclass(frozen=True)
class ManifoldFit:
    """A manifold in the subspace `maps` (folds, R, z, y, x), in which the mean G of `data` is I.

    `transverse_axes` (R, T) are the standard deviations of a Gaussian variation off the manifold,
    and `marginal` is `data` with that variation integrated out.
    """

    maps: Array
    data: LatentData
    manifold: Manifold
    transverse_axes: Array
    marginal: LatentData

    @classmethod
    def from_manifold(
        cls, consensus: Consensus, maps: Array, data: LatentData, manifold: Manifold, sample: Array
    ) -> ManifoldFit:
        """Estimate the variation off `manifold` from the particles with the indices `sample`."""
        axes = consensus.executor.run_replicated(_find_transverse_axes, manifold, data[sample])
        return cls(maps, data, manifold, axes, data.marginalize_variation(axes @ axes.T)[0])

    def embed_particles(self, consensus: Consensus) -> Embedding:
        rng = consensus.config.create_rng(1, RandomStreamId.SAMPLE)
        embedding = Embedding.from_particles(self.manifold, self.marginal, consensus.executor, rng)
        remainders = self.marginal.subtract_coordinates(embedding.coordinates)
        offsets = remainders @ self.transverse_axes @ self.transverse_axes.T
        return replace(embedding, coordinates=embedding.coordinates + offsets)


def detect_motion(
    consensus: Consensus, covariance: Covariance, split: DataSplit, is_complete: bool
) -> ManifoldFit | None:
    """Return a manifold of the significant components, unless discrete states fit as well.

    Unless `covariance` `is_complete`, only an unambiguous curve is returned.
    """
    if not covariance.significant_count or len(split.validation_indices) < _MIN_VALIDATION_SIZE:
        return None
    data = LatentData(covariance.overlaps, covariance.grams, consensus.executor)
    whitening = covariance.compute_whitening()
    data = data.change_basis(whitening)
    inverse = np.linalg.pinv(whitening)
    prior = inverse * covariance.eigenvalues @ inverse.T
    sample = split.training_indices[:_SEARCH_SAMPLE_SIZE]
    training, validation = data[sample], data[split.validation_indices]
    rng = consensus.config.create_rng(1, RandomStreamId.SUBSET)

    def search_manifold() -> Manifold | None:
        manifold = find_manifold(training, validation, prior, rng, is_complete)
        return manifold if manifold and is_continuous(manifold, training, validation, rng) else None

    manifold = consensus.executor.run_replicated(search_manifold)
    if manifold is None:
        return None
    maps = combine_basis(covariance.maps, whitening)
    return ManifoldFit.from_manifold(consensus, maps, data, manifold, sample)


def _find_transverse_axes(manifold: Manifold, data: LatentData) -> Array:
    """Return (R, T): the principal axes of the excess variance, scaled to standard deviations."""
    variances, axes = np.linalg.eigh(manifold.mixture.compute_excess_scatter(data).sum(axis=0))
    variances /= len(data)
    is_kept = variances > _MIN_TRANSVERSE_VARIANCE
    return (axes[:, is_kept] * np.sqrt(variances[is_kept])).astype(np.float32)


def refine_motion(
    consensus: Consensus,
    fit: ManifoldFit,
    split: DataSplit,
    rank_range: tuple[int, int],
    refines_poses: bool,
) -> Motion | None:
    """Refine `fit` until the validation particles gain little. Collective.

    The result has between `rank_range[0]` and `rank_range[1]` components. It is None if the better
    subspace resolves the manifold into discrete states.
    """
    executor, input_poses = consensus.executor, consensus.state.estimates.poses
    offsets = np.zeros((len(consensus.particles), nuisances.POSE_PARAMETER_COUNT), np.float32)
    embedding, previous_value = fit.embed_particles(consensus), 0.0
    for round_number in range(1, _MAX_ROUND_COUNT + 1):
        maps = _update_subspace(consensus, fit, embedding, split, rank_range)
        joint, consensus = _project_particles(consensus, maps, fit, embedding, offsets)
        fit, embedding, errors = _refit_manifold(consensus, fit, maps, joint, split)
        del joint  # the largest array of a round
        if refines_poses:
            offsets = executor.broadcast_from_root(errors[:, -offsets.shape[1] :].astype("f4"))
            consensus = consensus.with_poses(nuisances.offset_poses(input_poses, offsets))
        training = fit.data[split.training_indices[:_SEARCH_SAMPLE_SIZE]]
        validation = fit.data[split.validation_indices]
        rng = consensus.config.create_rng(2, RandomStreamId.SUBSET)
        if round_number == 1 and not executor.run_replicated(
            is_continuous, fit.manifold, training, validation, rng
        ):
            return None
        value = executor.run_replicated(fit.manifold.mixture.compute_log_likelihood, validation)
        log.info(
            f"Motion, round {round_number}: {fit.data.rank} components gain "
            f"{value / len(validation):.2f} nats per held-out particle."
        )
        if value < (1 + _MIN_ROUND_GAIN) * previous_value:
            break
        previous_value = value
    return _summarize_motion(consensus, fit, split, rank_range[0])


def _update_subspace(
    consensus: Consensus,
    fit: ManifoldFit,
    embedding: Embedding,
    split: DataSplit,
    rank_range: tuple[int, int],
) -> Array:
    """Return new harmonics of the manifold, followed by the strongest maps across it."""
    min_rank, max_rank = rank_range
    axes = fit.transverse_axes[:, ::-1][:, : max_rank // 2]
    # A larger subspace supports more terms than the manifold has now.
    count = min(
        2 * fit.manifold.term_count - 2, get_max_term_count(len(split.training_indices)) - 1
    )
    count = min(max(count, min_rank), max_rank - axes.shape[1])
    harmonics = _estimate_harmonics(consensus, fit.manifold, embedding, split, count)
    if not axes.size:
        return harmonics
    others = VolumeGrid.from_maps(harmonics).resample_maps(combine_basis(fit.maps, axes))
    return np.hstack([harmonics, others])


def _refit_manifold(
    consensus: Consensus, fit: ManifoldFit, maps: Array, joint: LatentData, split: DataSplit
) -> tuple[ManifoldFit, Embedding, Array]:
    """Return the fit to the `joint` data of `maps`, its embedding, and the nuisances (N, n)."""
    executor, sample = consensus.executor, split.training_indices[:_FIT_SAMPLE_SIZE]
    precisions = executor.run_replicated(
        nuisances.estimate_nuisance_precisions, joint[sample], maps.shape[1]
    )
    blocks = joint.map_chunks(lambda chunk: nuisances.marginalize_nuisances(chunk, precisions))
    overlaps = np.concatenate([block.overlaps for block in blocks])
    data = LatentData(overlaps, np.concatenate([block.grams for block in blocks]), executor)
    del blocks
    whitening = executor.run_replicated(data[sample].compute_whitening)
    data, maps = data.change_basis(whitening), combine_basis(maps, whitening)
    folds = consensus.particles.cv_fold_index
    manifold, fold_offsets = executor.run_replicated(
        _transfer_manifold, fit, data, folds, sample, split.validation_indices
    )
    data = replace(data, overlaps=data.subtract_coordinates(fold_offsets))
    dispersion = executor.run_replicated(
        _estimate_dispersion, manifold, data[split.validation_indices]
    )
    data = LatentData(data.overlaps / dispersion, data.grams / dispersion, executor)
    fit = ManifoldFit.from_manifold(consensus, maps, data, manifold, sample[:_SEARCH_SAMPLE_SIZE])
    embedding = fit.embed_particles(consensus)
    coordinates = (embedding.coordinates + fold_offsets) @ whitening.T
    return fit, embedding, nuisances.infer_nuisances(joint, precisions, coordinates)


def _estimate_dispersion(manifold: Manifold, data: LatentData) -> float:
    """Return the factor by which model errors raise the noise variance in most directions."""
    excess = np.linalg.eigvalsh(manifold.mixture.compute_excess_scatter(data).sum(axis=0))
    return 1 + max(float(excess[(len(excess) - 1) // 2]) / len(data), 0)


def _estimate_harmonics(
    consensus: Consensus, manifold: Manifold, embedding: Embedding, split: DataSplit, count: int
) -> Array:
    """Return held-out maps (folds, `count`, z, y, x) of the smoothest functions on `manifold`."""
    particles, config, sampling = consensus.particles, consensus.config, consensus.sampling
    grid = VolumeGrid.from_max_shell(sampling.max_shell, 3)
    bin_nodes = choose_bin_centers(manifold, np.array([manifold.weights.argmax()]), BIN_COUNT)
    node_bins = manifold.distances[bin_nodes].argmin(axis=0)
    bins = node_bins[embedding.drawn_nodes]
    # Gram-Schmidt under the particles' distribution keeps the functions in order of smoothness.
    membership = (node_bins == np.arange(len(bin_nodes))[:, None]) * manifold.weights
    root_fractions = np.sqrt(membership.sum(axis=1, keepdims=True))
    functions = membership @ manifold.grid.get_basis(count + 1)[0] / root_fractions
    loadings = consensus.executor.run_replicated(np.linalg.qr, functions)[0][:, 1:] / root_fractions

    def weight_residuals(residuals: WhitenedResidualBatch) -> tuple[Array, ...]:
        weights = residuals.transfer * sampling.multiplicity
        return (
            bins[residuals.batch.particle_indices],
            residuals.estimates.poses.rotations,
            residuals.residual * weights,
            residuals.transfer * weights,
        )

    def backproject_batches(
        results: Iterator[tuple[Array, tuple[Array, ...]]],
    ) -> FourierAccumulator:
        symmetry = config.pose_space.symmetry
        backprojector = Backprojector(len(bin_nodes), grid, sampling, symmetry, consensus.executor)
        for _, slices in results:
            backprojector.add_slices(*slices)
        sums = backprojector.collect_sums()
        numerators = np.column_stack([loadings, np.ones(len(loadings))])
        return FourierAccumulator(
            combine_basis(sums.numerator[None], numerators)[0],
            combine_basis(sums.weights[None], np.hstack([numerators, loadings**2]))[0],
        )

    def accumulate_fold(fold: int) -> tuple[Array, Array]:
        indices = np.sort(split.training_indices)
        indices = indices[particles.cv_fold_index[indices] == fold]
        sums = consensus.map_reduce(indices, weight_residuals, backproject_batches)
        rank = loadings.shape[1]
        # An error of the fold's consensus map is common to all its bins.
        numerator = sums[:rank].subtract_model(sums[rank].solve_spectra()).numerator
        return numerator, sums.weights[rank + 1 :]

    sums = FourierAccumulator(*map(np.stack, zip(*map(accumulate_fold, range(CV_FOLD_COUNT)))))
    mixing, model = np.eye(loadings.shape[1]), consensus.state.model
    return ppca.solve_components(
        config, consensus.executor, model, sums, mixing, sampling.max_shell
    )


def _project_particles(
    consensus: Consensus, maps: Array, fit: ManifoldFit, embedding: Embedding, pose_offsets: Array
) -> tuple[LatentData, Consensus]:
    """Return the joint data of `nuisances`, and the consensus with a new noise model.

    The pose parameters are relative to the input poses, `pose_offsets` (N, 5) from the current
    ones. The noise is what remains after each particle's conformation is subtracted.
    """
    particles, config, model = consensus.particles, consensus.config, consensus.state.model
    folds, padding, manifold = particles.cv_fold_index, config.mask.padding, fit.manifold
    nodes = choose_bin_centers(manifold, np.array([manifold.weights.argmax()]), POSE_MAP_COUNT)
    labels = manifold.distances[nodes].argmin(axis=0)[embedding.best_nodes]
    grid = VolumeGrid.from_maps(maps)
    # The conformations stand in for classes, and the last class is the consensus map.
    centers = np.pad(manifold.centers[nodes].T, [(0, 0), (0, 1)])
    conformations = grid.resample_maps(combine_basis(fit.maps, centers))
    conformations += grid.resample_maps(model.maps)
    estimates = consensus.state.estimates
    posteriors = np.eye(len(nodes), dtype=np.float32)[labels]
    posteriors *= np.maximum(estimates.inlier_probability, 1e-6)[:, None]
    state = replace(
        consensus.state,
        model=replace(model, maps=conformations),
        estimates=replace(estimates, posteriors=posteriors),
    )
    get_basis = ppca.create_held_out_projectors(maps, folds, padding)
    rank = maps.shape[1]

    def project_batch(residuals: WhitenedResidualBatch) -> tuple[Array, Array, Array]:
        batch, poses = residuals.batch, ppca.repeat_particle_poses(residuals, rank)
        mean = residuals.projector.extract_slices(
            np.full(len(batch), len(nodes)), poses.rotations[:, 0], batch.sampling
        )
        residual: Array = residuals.residual + residuals.predicted - residuals.transfer * mean
        components = ppca.extract_whitened_slices(residuals, get_basis(residuals), poses)
        vectors = np.hstack([components.view(np.float32), nuisances.get_derivatives(residuals)])
        # The real and the imaginary part each have a noise variance of 1/2.
        grams = 2 * (vectors @ vectors.swapaxes(1, 2))
        overlaps = 2 * (vectors @ residual.view(np.float32)[..., None])
        offsets = pose_offsets[batch.particle_indices, :, None]
        overlaps += grams[:, :, -offsets.shape[1] :] @ offsets
        power = compute_power(residuals.residual) * batch.noise_variance
        power[:, 0] = batch.noise_variance[:, 0]  # the residuals exclude shell 0
        # A CTF of 0 excludes an outlier.
        ctf = batch.ctf * (residuals.estimates.inlier_probability[:, None] > 0.5)
        groups = particles.optics_group[batch.particle_indices]
        return (
            overlaps[..., 0],
            grams,
            model.noise.compute_moments(groups, ctf, power, batch.sampling),
        )

    size = rank + nuisances.NUISANCE_COUNT
    overlaps = np.zeros((len(particles), size), np.float32)
    grams = np.zeros((len(particles), size, size), np.float32)
    moments = np.zeros((5, len(model.noise.additive_power), consensus.sampling.max_shell + 1))

    def collect_batches(results: Iterator[tuple[Array, tuple[Array, ...]]]) -> tuple[Array, ...]:
        for indices, arrays in results:
            overlaps[indices], grams[indices] = arrays[:2]
            moments[...] += arrays[2]
        return overlaps, grams, moments

    replace(consensus, state=state).map_reduce(
        np.arange(len(particles)), project_batch, collect_batches
    )
    min_power = thresholds.MIN_NOISE_FRACTION * config.total_power.additive_power
    model = replace(model, noise=model.noise.fit_moments(moments, min_power))
    consensus = replace(consensus, state=replace(consensus.state, model=model))
    return LatentData(overlaps, grams, consensus.executor), consensus


def _transfer_manifold(
    fit: ManifoldFit, data: LatentData, folds: Array, sample: Array, validation: Array
) -> tuple[Manifold, Array]:
    """Fit the manifold to `data` in a new subspace, starting from the posteriors of `fit`.

    Also returns each particle's offset (N, R): the error of its fold's consensus map.
    """
    training = data[sample]
    posteriors = fit.manifold.mixture.evaluate_particles(fit.marginal[sample])[0]
    manifold = fit.manifold.solve_centers(training, posteriors)
    remainders = training.subtract_coordinates(posteriors.T @ manifold.centers.astype(np.float32))
    is_in_fold = folds[sample] == np.arange(CV_FOLD_COUNT)[:, None]
    offsets = LatentData(remainders, training.grams).solve_centers(is_in_fold)[folds]

    def center_data(indices: Array) -> LatentData:
        subset = data[indices]
        return replace(subset, overlaps=subset.subtract_coordinates(offsets[indices]))

    return select_smoothness(manifold, center_data(sample), center_data(validation)), offsets


def _summarize_motion(
    consensus: Consensus, fit: ManifoldFit, split: DataSplit, min_rank: int
) -> Motion:
    """Deconvolve the density, and keep the principal components that validation supports."""
    executor, manifold = consensus.executor, fit.manifold
    transverse = fit.transverse_axes @ fit.transverse_axes.T

    def rank_components() -> tuple[Array, Array, Array, Array]:
        total = manifold.compute_covariance() + transverse
        factor = np.linalg.cholesky(total + 1e-6 * np.eye(len(total)))
        box_size = consensus.particles.box_size
        basis = factor @ find_principal_axes(combine_basis(fit.maps, factor), box_size)
        inverse = np.linalg.pinv(basis)
        eigenvalues = np.diag(inverse @ factor @ factor.T @ inverse.T)
        gain_ratios = compute_gain_ratios(
            fit.data[split.validation_indices].change_basis(basis),
            LatentMixture(manifold.centers @ inverse.T, manifold.weights),
            inverse @ transverse @ inverse.T,
        )
        # The gain is proportional to the eigenvalue, which gives the equivalent threshold.
        levels = eigenvalues / np.maximum(gain_ratios, 0.1)
        kept = np.lexsort((-eigenvalues, gain_ratios <= 1))[: max(sum(gain_ratios > 1), min_rank)]
        return basis[:, kept], inverse[kept], eigenvalues[kept], levels[kept]

    basis, inverse, eigenvalues, levels = executor.run_replicated(rank_components)
    data = fit.data.change_basis(basis)
    maps = combine_basis(fit.maps, basis)
    covariance = Covariance(maps, eigenvalues, levels, data.overlaps, data.grams)
    sample = np.concatenate(split)[:_LANDSCAPE_SAMPLE_SIZE]
    landscape = executor.run_replicated(Landscape.from_particles, manifold, fit.marginal[sample])
    embedding = replace(fit, manifold=landscape.manifold).embed_particles(consensus)
    coordinates = (embedding.coordinates @ inverse.T).astype(np.float32)
    return Motion(consensus, covariance, coordinates, landscape, embedding)
