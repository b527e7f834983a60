"""Synthetic data sets with their ground truth, for all tests and benchmarks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, center_origin
from scipion_mlf.algorithms.imaging.masks import create_sphere_union_mask
from scipion_mlf.algorithms.imaging.point_groups import get_symmetry_operators
from scipion_mlf.algorithms.imaging.poses import (
    Poses,
    compute_rotation_cosines,
    convert_eulers_to_rotations,
    create_in_plane_rotations,
    draw_random_rotations,
)
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.algorithms.imaging.superposition import superpose_maps, transform_map
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.simulated import write_simulated_particles
from scipion_mlf.io.star import write_star
from scipion_mlf.io.table import Table, format_column

BOX_SIZE_ANGSTROM = 200.0
DIAMETER = 160.0  # Å


@dataclass
class SyntheticDataset:
    """The files of a simulated data set, and its ground truth.

    Attributes
    ----------
    star, reference
        Paths of the particle table and of the map of state 0.
    states
        The phantom of each state.
    labels
        (N,) index of each particle's state.
    poses
        The true rotations, and origins in pixels.
    box
        Box size in pixels.
    """

    star: Path
    reference: Path
    states: list
    labels: np.ndarray
    poses: Poses
    box_size: int

    @property
    def pixel_size(self):
        return BOX_SIZE_ANGSTROM / self.box_size

    def render_volume(self, state=0):
        return center_origin(self.states[state].render_volume(self.box_size))

    def compute_purity(self, classes):
        """Return the fraction of particles in the majority state of their class."""
        majority_counts = (
            np.bincount(self.labels[classes == number]).max() for number in set(classes)
        )
        return sum(majority_counts) / len(classes)

    def compute_angular_errors(self, rotations, symmetry="C1"):
        """Return (N,) angles in degrees to the nearest equivalent of the true rotations."""
        cosines = compute_rotation_cosines(
            rotations, self.poses.rotations, get_symmetry_operators(symmetry)
        )
        return np.degrees(np.arccos(np.clip(cosines, -1, 1)))


def create_two_states(rng):
    """Return the phantoms of a molecule without and with a ligand."""
    unbound = GaussianPhantom.create_random_molecule(rng)
    outermost = unbound.centers[np.linalg.norm(unbound.centers, axis=1).argmax()]
    return [unbound, unbound + GaussianPhantom.create_random_cluster(rng, outermost, 0.05, 12)]


def symmetrize_phantom(phantom, symmetry):
    return GaussianPhantom(
        (phantom.centers @ get_symmetry_operators(symmetry)).reshape(-1, 3), phantom.sigma
    )


def draw_top_views(rng, count, mirrored=False):
    rotations = create_in_plane_rotations(rng.uniform(0, 360, count))
    if mirrored:
        rotations[::2] *= np.array([-1, 1, -1])[:, None]
    return rotations


def simulate_dataset(
    directory,
    rng,
    states,
    count=600,
    box=32,
    snr=0.3,
    rotations=None,
    labels=None,
    shares=None,
    **columns,
):
    """Write `count` noisy projections of `states`, their STAR file and a reference.

    By default `rotations` are uniform, and `labels` are drawn with the probabilities `shares`.
    `columns` are additional STAR columns.
    """
    directory.mkdir(parents=True, exist_ok=True)
    labels = rng.choice(len(states), count, p=shares) if labels is None else labels
    rotations = draw_random_rotations(rng, count) if rotations is None else rotations
    poses = Poses(rotations, rng.normal(0, box / 32, (count, 2)).astype(np.float32))
    dataset = SyntheticDataset(
        directory / "particles.star", directory / "reference.mrc", states, labels, poses, box
    )
    write_simulated_particles(
        dataset.star, rng, states, labels, poses, box, dataset.pixel_size, snr, **columns
    )
    write_mrc(dataset.reference, dataset.render_volume(), dataset.pixel_size)
    return dataset


def compute_correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


def simulate_subtomograms(
    directory, rng, states, count, tilts=(-60, 60), snr=0.3, rotations=None, box=24
):
    """Write volumes whose signal and noise are limited to the tilt range `tilts` about y."""
    directory.mkdir(parents=True, exist_ok=True)
    rotations = draw_random_rotations(rng, count) if rotations is None else rotations
    labels = np.arange(count) % len(states)
    poses = Poses(rotations, rng.normal(0, 1, (count, 3)))
    dataset = SyntheticDataset(
        directory / "volumes.star", directory / "reference.mrc", states, labels, poses, box
    )
    grid = VolumeGrid(box, 3)
    names = [f"volume_{row:03d}.mrc" for row in range(count)]
    kz, _, kx = grid.frequencies
    low, high = np.tan(np.radians(tilts))
    wedge = (low * kx <= kz) & (kz <= high * kx)
    for name, label, rotation, origin in zip(names, labels, rotations, poses.origins):
        phantom = GaussianPhantom(states[label].centers @ rotation - origin / box, 0.03)
        volume = phantom.render_volume(box)
        noisy = volume / volume.std() + rng.standard_normal(volume.shape) / np.sqrt(snr)
        write_mrc(
            directory / name,
            center_origin(grid.compute_inverse_fft(grid.compute_fft(noisy) * wedge)),
            dataset.pixel_size,
        )
    optics = {
        "OpticsGroup": 1,
        "ImagePixelSize": dataset.pixel_size,
        "ImageSize": box,
        "Voltage": 300,
    }
    optics.update(ImageDimensionality=3, SphericalAberration=2.7)
    blocks = {
        "optics": Table(directory, {f"rln{name}": [str(value)] for name, value in optics.items()}),
        "particles": Table(directory, {"rlnImageName": names, "rlnOpticsGroup": ["1"] * count}),
    }
    write_star(dataset.star, blocks)
    write_mrc(dataset.reference, dataset.render_volume(), dataset.pixel_size)
    return dataset


class Filament(GaussianPhantom):
    """A polar helix that spans the box. `twist` is in degrees, and `rise` is a box fraction."""

    def __init__(self, twist, rise=0.03):
        steps = np.arange(-18, 19)
        subunit = np.array([[0.18, 0, 0], [0.12, 0.03, 0.04], [0.06, 0.06, 0.06]])
        centers = subunit @ create_in_plane_rotations(steps * twist).swapaxes(1, 2)
        centers[..., 2] += rise * steps[:, None]
        super().__init__(centers.reshape(-1, 3)[np.abs(centers[..., 2]).ravel() < 0.48], 0.02)


def simulate_segments(directory, rng, twists, filament_count=24, segments_per_filament=10, snr=0.5):
    """Write helical segments. Every second filament of a twist is reversed against its prior."""
    directory.mkdir(parents=True, exist_ok=True)
    count = filament_count * segments_per_filament
    filament_indices = np.arange(count) // segments_per_filament
    labels = filament_indices % len(twists)
    is_reversed = filament_indices // len(twists) % 2
    prior = rng.uniform(-180, 180, filament_count)[filament_indices]
    angles = rng.normal([0, 90, 0], [999, 3, 3], (count, 3))
    angles[:, 2] += prior + 180 * is_reversed
    poses = Poses(
        convert_eulers_to_rotations(angles), rng.normal(0, 0.7, (count, 2)).astype(np.float32)
    )
    states = [Filament(twist) for twist in twists]
    dataset = SyntheticDataset(
        directory / "particles.star", directory / "reference.mrc", states, labels, poses, 32
    )
    columns = {
        "rlnHelicalTubeID": format_column(filament_indices + 1, "d"),
        "rlnAnglePsiPrior": format_column(prior),
    }
    write_simulated_particles(
        dataset.star, rng, states, labels, poses, 32, dataset.pixel_size, snr, **columns
    )
    dataset.is_reversed = is_reversed
    return dataset


class PartiallyOccupiedPhantom:
    """A symmetric phantom with a ligand at each site where `is_occupied` (N, sites) is true.

    Each ligand's projection is shifted at random, with deviation `shift_sigma` in pixels.
    """

    def __init__(self, body, ligand, group, is_occupied, shift_sigma=0.0):
        self.body = body
        self.ligand = ligand
        self.group = group
        self.is_occupied = is_occupied
        self.render_volume, self.shift_sigma = body.render_volume, shift_sigma

    def compute_projection_spectra(self, poses, box):
        return self.body.compute_projection_spectra(poses, box) + self.compute_ligand_spectra(
            poses, box
        )

    def compute_ligand_spectra(self, poses, box):
        shifts = np.random.default_rng(0).normal(
            0, self.shift_sigma, (len(self.group), *poses.origins.shape)
        )
        return sum(
            self.ligand.compute_projection_spectra(
                Poses(operator @ poses.rotations, poses.origins + shift), box
            )
            * has_ligand[:, None]
            for operator, has_ligand, shift in zip(self.group, self.is_occupied.T, shifts)
        )


def simulate_occupancy(
    directory, rng, is_occupied, symmetry="D2", size=5, shift_sigma=0.0, snr=0.3, box=32
):
    """Write particles with partly occupied sites, whose ligand consists of `size` Gaussians.

    The result also has `posed` (a STAR file with the true poses), `site` (the first site's
    position as a box fraction) and `mask` (the path of a mask around that site).
    """
    group, site = get_symmetry_operators(symmetry), np.array([0.13, 0.2, 0.14])
    body = symmetrize_phantom(
        GaussianPhantom.create_random_cluster(rng, np.array([0.1, 0.06, 0.08]), 0.14, 30), symmetry
    )
    state = PartiallyOccupiedPhantom(
        body,
        GaussianPhantom.create_random_cluster(rng, site, 0.02 * np.cbrt(size), size),
        group,
        is_occupied,
        shift_sigma,
    )
    dataset = simulate_dataset(directory, rng, [state], len(is_occupied), box, snr)
    dataset.posed = directory / "posed.star"
    dataset.mask = directory / "mask.mrc"
    dataset.site = site
    ParticleTable(dataset.star).write_star(dataset.posed, dataset.poses, dataset.pixel_size, {})
    write_mrc(
        dataset.mask,
        center_origin(create_sphere_union_mask(site[None], 0.1, VolumeGrid(dataset.box_size, 3))),
        dataset.pixel_size,
    )
    return dataset


def superpose_onto(volume, target, diameter):
    """Return `volume` aligned to `target`. Both have the same size and their origin at index 0."""
    return transform_map(volume, *superpose_maps(volume, target, diameter)[1:])
