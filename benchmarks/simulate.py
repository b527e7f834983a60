"""Simulate data sets from maps and atomic models, in the yardstick's directory layout."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Sequence

import gemmi
import numpy as np
from harness import get_shared_path
from scipy import ndimage

from scipion_mlf.algorithms.imaging.fourier import (
    VolumeGrid,
    center_origin,
    get_fourier_sampling,
    get_max_shell,
    uncenter_origin,
)
from scipion_mlf.algorithms.imaging.poses import Poses, convert_eulers_to_rotations
from scipion_mlf.algorithms.imaging.projection import Projector
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.simulated import write_simulated_particles
from scipion_mlf.io.table import format_column


class Density:
    """A centered map (z, y, x) with the interface of `GaussianPhantom`."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values.astype(np.float32)

    @classmethod
    def from_atoms(cls, positions: np.ndarray, box_size: int, pixel_size: float) -> Density:
        """Render atoms at `positions` (M, 3), which are (x, y, z) in Å from the box center."""
        edges = [(np.arange(2 * box_size + 1) - box_size - 0.5) * pixel_size / 2] * 3
        oversampled_map = uncenter_origin(np.histogramdd(positions[:, ::-1], edges)[0])
        grid = VolumeGrid(box_size, 3)
        return cls(
            center_origin(
                grid.apply_gaussian_blur(grid.resample_maps(oversampled_map), 0.5 / box_size)
            )
        )

    def render_volume(self, box_size: int) -> np.ndarray:
        return uncenter_origin(self.values)

    def compute_projection_spectra(self, poses: Poses, box_size: int) -> np.ndarray:
        sampling = get_fourier_sampling(box_size, get_max_shell(box_size))
        projector = Projector.from_maps(
            VolumeGrid.from_max_shell(sampling.max_shell, 3).resample_maps(
                self.render_volume(box_size)[None]
            )
        )
        slices = projector.extract_slices(np.zeros(len(poses.origins)), poses.rotations, sampling)
        return slices * sampling.compute_shift_phases(poses.origins)


class CrowdedSpecimen:
    """A specimen whose images each include parts of two adjacent particles."""

    def __init__(self, state: Any, diameter: float, rng: np.random.Generator) -> None:
        """Wrap `state`, whose `diameter` is in pixels."""
        self._state, self._diameter, self._rng = state, diameter, rng
        self.render_volume = state.render_volume

    def compute_projection_spectra(self, poses: Poses, box_size: int) -> np.ndarray:
        sampling = get_fourier_sampling(box_size, get_max_shell(box_size))
        rng = self._rng
        count = len(poses.origins)
        images = np.zeros((count, box_size, box_size), np.float32)
        for _ in range(2):
            offsets = self._diameter * rng.uniform(0.85, 1.3, count)
            offsets = offsets * np.exp(2j * np.pi * rng.random(count))
            neighbor_spectra = self._state.compute_projection_spectra(
                Poses(draw_views(rng, count), 0 * poses.origins), box_size
            )
            for image, neighbor, offset in zip(
                images, sampling.compute_inverse_fft(neighbor_spectra), offsets
            ):
                image += ndimage.shift(neighbor, (offset.imag, offset.real), order=0)
        return self._state.compute_projection_spectra(poses, box_size) + sampling.compute_fft(
            images
        )


def read_chains(name: str) -> dict[str, np.ndarray]:
    """Return the atom positions (M, 3) in Å of each chain of a model."""
    model = gemmi.read_structure(str(get_shared_path("data/maps") / name))[0]
    return {
        chain.name: np.array([atom.pos.tolist() for residue in chain for atom in residue])
        for chain in model
    }


def draw_views(
    rng: np.random.Generator, count: int, tilts: Sequence[float] = (0, 180)
) -> np.ndarray:
    """Draw rotations (count, 3, 3) uniformly within a range of `tilts` in degrees."""
    low, high = np.cos(np.radians(tilts[::-1]))
    rot, psi = rng.uniform(-180, 180, (2, count))
    return convert_eulers_to_rotations(
        np.stack([rot, np.degrees(np.arccos(rng.uniform(low, high, count))), psi], 1)
    )


def format_ctf_columns(defoci: np.ndarray) -> dict[str, list[str]]:
    """Return STAR columns for 200 kV and `defoci` in Å, without astigmatism."""
    values = format_column(defoci)
    return {"rlnDefocusU": values, "rlnDefocusV": values, "rlnVoltage": ["200"] * len(values)}


def write_case(
    directory: Path,
    rng: np.random.Generator,
    states: Sequence[Any],
    labels: np.ndarray,
    rotations: np.ndarray,
    box_size: int,
    pixel_size: float,
    diameter: float,
    snr: float,
    **columns: Sequence[str],
) -> Poses:
    """Write particles with shifts of σ = 2 pixels, and the mean state as reference.mrc."""
    poses = Poses(rotations, rng.normal(0, 2, (len(labels), 2)).astype(np.float32))
    write_simulated_particles(
        directory / "particles.star",
        rng,
        states,
        labels,
        poses,
        box_size,
        pixel_size,
        snr,
        **columns,
    )
    fractions = np.bincount(labels, minlength=len(states)) / len(labels)
    mean = sum(
        fraction * state.render_volume(box_size) for fraction, state in zip(fractions, states)
    )
    write_mrc(directory / "reference.mrc", center_origin(mean), pixel_size)
    (directory / "diameter.txt").write_text(str(diameter))
    return poses
