"""Detection of a map's point group, and of the position of its axes."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from typing import Iterator

import numpy as np
from scipy.spatial.transform import Rotation

from ..backend.executor import Executor
from ..backend.kernels import Array
from ..data.particles import ParticleSource
from ..data.partition import get_half_sets
from ..imaging.backprojection import Backprojector, FourierAccumulator
from ..imaging.fourier import VolumeGrid, compute_power, crop_or_pad_axis, uncenter_origin
from ..imaging.masks import SoftMask
from ..imaging.noise_model import NoiseModel
from ..imaging.point_groups import POLYHEDRAL_GENERATORS, get_symmetry_operators, rotate_group
from ..imaging.poses import Poses, create_in_plane_rotations, draw_random_rotations
from ..imaging.superposition import compute_centroid, find_symmetry_frame, transform_map

MIN_SYMMETRY_SCORE = 0.5  # Below this score, the map lacks the group.
MIN_SUGGESTION_SCORE = 0.8  # Above this score, a group is suggested to the user.
_MAX_SUGGESTED_ORDER = 14  # n of Cn and Dn
_MIN_SEARCH_SCORE = 0.75  # With six free parameters, a smooth asymmetric map reaches 0.7.
_CONCLUSIVE_SCORE = 0.85  # Above this score, no other axes are tried.
_MIN_IMPROVEMENT = 0.1  # of the score, for other axes to replace the conventional ones
_MIN_STANDARD_ERRORS = 3
_MAX_CYCLES_PER_DIAMETER = 8  # This resolves the subunits of a 20-fold ring.
_POINT_COUNT = 2000
_MAX_OPERATOR_COUNT = 8  # A larger group is sampled at random.
_MAX_PARTICLE_COUNT = 3000
_AZIMUTH_STEP_COUNT = 24
_WHITENING_FLOOR = 0.01  # of the power at 1.5 cycles per diameter; noise lies below it
_BASELINE_FLOOR = 0.05  # of the misfit at random rotations, so that a cylinder has every Cn


@dataclass(frozen=True)
class SymmetryAxes:
    """A placement of a point group's axes in a map, and its score.

    Attributes
    ----------
    rotation : (3, 3)
        Takes the conventional axes to the map's.
    center : (3,)
        Intersection (x, y, z) of the axes, in box units.
    score : float
        1 for exact symmetry, and about 0 for rotations that are not symmetries.
    error : float
        Standard error of `score`.
    """

    rotation: Array
    center: Array
    score: float
    error: float

    @property
    def is_absent(self) -> bool:
        """Whether the score is significantly below `MIN_SYMMETRY_SCORE`."""
        return self.score + _MIN_STANDARD_ERRORS * self.error < MIN_SYMMETRY_SCORE


class SymmetryTest:
    """Compares a map's spectrum with its symmetry mates, wherever both are measured.

    Poses that were refined with symmetry may cover one asymmetric unit, so that most of the
    unsymmetrized spectrum is missing. Products of two independent halves remove the noise bias.

    Parameters
    ----------
    half_spectra : (2, z, y, x // 2 + 1)
        Spectra of half maps that are padded to twice the box.
    coverage : (z, y, x // 2 + 1)
        1 where they are measured, and 0 where they are missing.
    diameter : float
        Particle diameter in box units.
    max_shell : float
        Highest frequency to compare, in cycles per unpadded box.
    """

    def __init__(
        self, half_spectra: Array, coverage: Array, diameter: float, max_shell: float
    ) -> None:
        self._diameter = diameter
        self._max_shell = max_shell
        self._mean_spectrum = half_spectra.mean(axis=0) * coverage
        self._table = np.stack([*(half_spectra * coverage), coverage], -1).astype(np.complex64)
        self._grid = grid = VolumeGrid.from_maps(half_spectra)
        rng = np.random.default_rng(0)
        radii = 2 * rng.uniform(1 / diameter, max_shell, _POINT_COUNT)
        self._points = draw_random_rotations(rng, _POINT_COUNT)[:, 2] * radii[:, None]
        self._z_rotations = create_in_plane_rotations(rng.uniform(0, 360, _POINT_COUNT))
        self._random_points = draw_random_rotations(rng, _POINT_COUNT)[:, 2] * radii[:, None]
        covered_power = grid.average_shells(coverage * compute_power(half_spectra).mean(axis=0))
        shell_power = covered_power / (grid.average_shells(coverage) + 1e-20)
        floor = _WHITENING_FLOOR * shell_power[min(round(3 / diameter), len(shell_power) - 1)]
        self._shell_weights = 1 / (shell_power + floor + 1e-30)
        self._point_weights = self._shell_weights[np.rint(radii).astype(int)]
        # Neighboring points are correlated over one cycle per diameter.
        self._independent_fraction = min(2 * (max_shell * diameter) ** 3 / _POINT_COUNT, 1)

    @classmethod
    def from_map(cls, volume: Array, diameter: float) -> SymmetryTest:
        """Create the test for an origin-first `volume` (z, y, x), with `diameter` in box units."""
        max_shell = min(_MAX_CYCLES_PER_DIAMETER / diameter, len(volume) / 2 - 2)
        grid = VolumeGrid.from_max_shell(int(max_shell) + 1, 3)
        padded = grid.resample_maps(volume) * SoftMask(diameter).render_mask(grid)
        for axis in range(3):
            padded = crop_or_pad_axis(padded, 2 * grid.size, axis)
        spectrum = VolumeGrid.from_maps(padded).compute_fft(padded)
        return cls(np.stack([spectrum] * 2), np.ones(spectrum.shape), diameter, max_shell)

    @classmethod
    def from_particles(
        cls,
        particles: ParticleSource,
        noise: NoiseModel,
        poses: Poses,
        diameter: float,
        executor: Executor,
    ) -> SymmetryTest:
        """Create the test for a low-resolution C1 reconstruction from a sample of `particles`."""
        max_shell = min(_MAX_CYCLES_PER_DIAMETER / diameter, particles.max_shell - 1)
        sampling = particles.get_sampling(int(max_shell) + 1)
        grid = VolumeGrid(2 * VolumeGrid.from_max_shell(sampling.max_shell, 3).size, 3)
        backprojector = Backprojector(
            2, grid, sampling, get_symmetry_operators("C1"), executor, padding=2
        )

        def weight_batch(indices: Array) -> tuple[Array, Array]:
            spectra, ctf, variance = particles.load_spectra_and_variance(indices, sampling, noise)
            weights = ctf * sampling.multiplicity / variance
            centered = spectra * sampling.compute_shift_phases(-poses.origins[indices])
            return centered * weights, ctf * weights

        sample_size = _MAX_PARTICLE_COUNT // (1 if particles.dimensions == 2 else 20)
        batches = particles.split_batches(particles.select_sample_indices(sample_size))
        for indices, terms in zip(batches, executor.map(weight_batch, batches)):
            half_sets = get_half_sets(particles.cv_fold_index[indices]).astype(np.intp)
            backprojector.add_slices(half_sets, poses.rotations[indices], *terms)
        sums: FourierAccumulator = backprojector.collect_sums()
        weights = sums.weights.min(axis=0)
        # A self-weighted mean ignores the part of each shell that is missing.
        typical = grid.expand_shells(
            grid.average_shells(weights**2) / (grid.average_shells(weights) + 1e-30)
        )
        return cls(
            sums.solve_spectra(), weights / (weights + 0.2 * typical + 1e-30), diameter, max_shell
        )

    def find_axes(self, name: str) -> SymmetryAxes:
        """Return the best axes for the point group `name`, preferring conventional ones."""
        best = self.evaluate_axes(name, np.eye(3), np.zeros(3))
        for list_candidates, min_score in (
            (_list_conventions, MIN_SYMMETRY_SCORE),
            (self._search_axes, _MIN_SEARCH_SCORE),
        ):
            if best.score > _CONCLUSIVE_SCORE:
                break
            candidates = (self.evaluate_axes(name, *frame) for frame in list_candidates(name))
            candidate = max(candidates, key=lambda axes: axes.score)
            min_improvement = max(_MIN_IMPROVEMENT, _MIN_STANDARD_ERRORS * candidate.error)
            if candidate.score > max(best.score + min_improvement, min_score):
                best = candidate
        return best

    def evaluate_axes(self, name: str, rotation: Array, center: Array) -> SymmetryAxes:
        """Score the worst operator of the point group `name`, placed at `rotation` and `center`.

        The score is 1 - misfit / baseline. The baseline is the misfit after a further random
        rotation about the main axis for Cn and Dn, and about any axis for the other groups.
        """
        operators = np.random.default_rng(0).permutation(get_symmetry_operators(name)[1:])
        base_values, base_coverage = self._sample_halves(self._points @ rotation.T, center)

        def measure_misfit(points: Array) -> tuple[float, float]:
            values, coverage = self._sample_halves(points @ rotation.T, center)
            first, second = values - base_values
            weights = self._point_weights * coverage * base_coverage
            weights = weights / (np.sum(coverage * base_coverage) + 1e-30)
            # The difference between the halves is pure noise, which alone sets the error.
            noise_power = weights * compute_power(first - second) / 2
            variance = np.sum(noise_power**2) / self._independent_fraction
            return float(weights @ (first * second.conj()).real), float(np.sqrt(variance))

        random_misfit, _ = measure_misfit(self._random_points)
        floor = _BASELINE_FLOOR * (max(random_misfit, 0) + _BASELINE_FLOOR)
        results = []
        for operator in operators[:_MAX_OPERATOR_COUNT]:
            mates = self._points @ operator.T
            baseline = random_misfit
            if name[0] in "CD":
                baseline, _ = measure_misfit(np.einsum("nij,nj->ni", self._z_rotations, mates))
            misfit, error = np.divide(measure_misfit(mates), max(baseline, 0) + floor)
            results.append(SymmetryAxes(rotation, center, 1 - float(misfit), float(error)))
            if results[-1].is_absent:
                return results[-1]
        return min(results, key=lambda axes: axes.score + axes.error)

    def _sample_halves(self, points: Array, center: Array) -> tuple[Array, Array]:
        """Return both spectra (2, M), with phases about `center`, and the coverage at `points`."""
        is_negative = points[:, 0] < 0
        coordinates = np.where(is_negative, -points.T, points.T)
        floors = np.floor(coordinates).astype(int)
        fractions = np.array([floors + 1 - coordinates, coordinates - floors], np.float32)
        sums = np.zeros((len(points), 3), np.complex64)
        for x, y, z in product((0, 1), repeat=3):  # Negative indices wrap, as frequencies do.
            weights = fractions[x, 0] * fractions[y, 1] * fractions[z, 2]
            sums += self._table[floors[2] + z, floors[1] + y, floors[0] + x] * weights[:, None]
        coverage = sums[:, 2].real.astype(float)
        values = sums.T[:2] / (coverage + 1e-6)
        phases = np.exp(1j * np.pi * points @ center)
        return np.where(is_negative, values.conj(), values) * phases, coverage

    def _search_axes(self, name: str) -> Iterator[tuple[Array, Array]]:
        """Yield the best axes of the whitened map in real space, and for Dn every azimuth."""
        grid = self._grid
        is_compared = grid.radial_frequency < 2 * self._max_shell
        whitening = grid.expand_shells(np.sqrt(self._shell_weights)) * is_compared
        # Twofold oversampling makes linear interpolation accurate enough.
        volume = VolumeGrid(2 * grid.size, 3).resample_maps(
            grid.compute_inverse_fft(self._mean_spectrum * whitening)
        )
        for axis in range(3):
            volume = crop_or_pad_axis(volume, grid.size, axis)
        centroid = compute_centroid(volume)
        volume = transform_map(volume, np.eye(3), centroid)
        rotation, center, _ = find_symmetry_frame(
            volume, get_symmetry_operators(name), self._diameter
        )
        center = center + centroid
        if name[0] == "C":  # All points on the axis are equivalent; take the nearest to the origin.
            center = center - (center @ rotation[:, 2]) * rotation[:, 2]
        yield from ((conventional, center) for conventional, _ in _list_conventions(name))
        yield rotation, center
        if name[0] == "D":
            azimuths = np.arange(_AZIMUTH_STEP_COUNT) * 180 / int(name[1:]) / _AZIMUTH_STEP_COUNT
            for z_rotation in create_in_plane_rotations(azimuths):
                yield z_rotation, np.zeros(3)
                yield rotation @ z_rotation, center


def compute_symmetry_scores(centered_volume: Array, radius: float) -> dict[str, float]:
    """Return the `SymmetryAxes.score` of each common point group, on RELION's axes.

    `centered_volume` is (z, y, x), and `radius` is the particle's, in voxels.
    """
    test = SymmetryTest.from_map(
        uncenter_origin(centered_volume), 2 * radius / len(centered_volume)
    )
    axial_names = [f"{kind}{n}" for kind in "CD" for n in range(2, _MAX_SUGGESTED_ORDER + 1)]
    return {
        name: test.evaluate_axes(name, np.eye(3), np.zeros(3)).score
        for name in (*axial_names, *POLYHEDRAL_GENERATORS)
    }


def suggest_symmetry(scores: dict[str, float]) -> str:
    """Return the largest point group whose score exceeds `MIN_SUGGESTION_SCORE`, or C1."""
    names = ["C1", *(name for name, score in scores.items() if score > MIN_SUGGESTION_SCORE)]
    return max(names, key=lambda name: len(get_symmetry_operators(name)))


def _list_conventions(name: str) -> Iterator[tuple[Array, Array]]:
    """Yield (rotation, center) for each convention that other programs use for group `name`."""
    group, bases = get_symmetry_operators(name), [np.eye(3)]
    if name[0] == "I":  # I3 and I4 have a five-fold axis on z, and are I2 and I1 tilted about y.
        tilt = np.degrees(np.arctan(2 / (1 + np.sqrt(5))))
        bases += list(Rotation.from_euler("y", [[tilt], [-tilt]], degrees=True).as_matrix())
        bases += [
            base @ create_in_plane_rotations(90) @ other for base in bases[1:] for other in bases
        ]
        bases += [base @ create_in_plane_rotations(180) for base in bases[:3]]
    if name == "T":  # The alternative convention has the two-fold axes on x, y and z.
        two_folds = group[np.isclose(np.trace(group, 0, 1, 2), -1, atol=1e-3)]
        axes = np.linalg.eigh(two_folds)[1][..., -1]
        bases.append(axes * np.sign(np.linalg.det(axes)))
    listed_groups: list[Array] = []
    for base, permutation in product(bases, get_symmetry_operators("O")):
        rotation = permutation @ base
        operators = rotate_group(group, rotation)
        # Two groups are equal if each operator A of one has tr(Aᵀ B) = 3 for some B of the other.
        traces = (np.einsum("gij,hij->gh", operators, other).max(axis=1) for other in listed_groups)
        if not any(trace.min() > 2.999 for trace in traces):
            listed_groups.append(operators)
            yield rotation, np.zeros(3)
