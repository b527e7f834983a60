"""Helices simulated from PDB 1CGM: python benchmarks/helices.py [EXPERIMENT ...]"""

import os
from pathlib import Path

import numpy as np
from harness import (
    Run,
    compute_purity,
    print_header,
    print_relion_comparison,
    print_row,
    run_experiments,
    run_job,
)
from simulate import Density, read_chains

from scipion_mlf.algorithms.imaging.fourier import get_fourier_sampling, get_max_shell
from scipion_mlf.algorithms.imaging.poses import (
    Poses,
    convert_eulers_to_rotations,
    create_in_plane_rotations,
)
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.simulated import write_simulated_particles
from scipion_mlf.io.star import read_star
from scipion_mlf.io.table import format_column

BOX_SIZE, PIXEL_SIZE, WIDTH = 64, 5.0, 200
TWIST, RISE = 1080 / 49, 70.8 / 49
FILAMENT_COUNT, SEGMENTS_PER_FILAMENT = 50, 20
SEEDS = range(int(os.environ.get("SEEDS", 3)))


class Tube:
    """A filament that spans the image. It is projected in a box of twice the size, then cropped."""

    def __init__(self, twist: float, rise: float = RISE) -> None:
        subunit = np.concatenate(list(read_chains("helix_cgmmv_1cgm.cif.gz").values()))
        steps = np.arange(-200, 200)
        atoms = subunit @ create_in_plane_rotations(steps * twist).swapaxes(1, 2)
        atoms[..., 2] += (steps * rise)[:, None] - subunit[:, 2].mean()
        self.padded_density = Density.from_atoms(atoms.reshape(-1, 3), 2 * BOX_SIZE, PIXEL_SIZE)

    def compute_projection_spectra(self, poses: Poses, box_size: int) -> np.ndarray:
        images = get_fourier_sampling(2 * box_size, box_size - 1).compute_inverse_fft(
            self.padded_density.compute_projection_spectra(poses, 2 * box_size)
        )
        central = np.s_[box_size // 2 : -box_size // 2]
        return get_fourier_sampling(box_size, get_max_shell(box_size)).compute_fft(
            images[:, central, central]
        )


def write_segments(directory: Path, seed: int, twists: list[float], snr: float = 0.1) -> np.ndarray:
    """Return state and polarity labels (2, N). Priors have 3° errors, and half are reversed."""
    directory.mkdir(parents=True, exist_ok=True)
    rng, segment_count = np.random.default_rng(seed), FILAMENT_COUNT * SEGMENTS_PER_FILAMENT
    filament_indices = np.arange(segment_count) // SEGMENTS_PER_FILAMENT
    tubes = [Tube(twist) for twist in twists]
    labels, is_reversed = (
        rng.integers(n, size=FILAMENT_COUNT)[filament_indices] for n in (len(twists), 2)
    )
    psi_prior = rng.uniform(-180, 180, FILAMENT_COUNT)[filament_indices]
    tilt = rng.normal(90, 4, FILAMENT_COUNT)[filament_indices] + rng.normal(0, 1, segment_count)
    psi = psi_prior + 180 * is_reversed + rng.normal(0, 3, segment_count)
    rotations = convert_eulers_to_rotations(
        np.column_stack([rng.uniform(-180, 180, segment_count), tilt, psi])
    )
    columns = {
        "rlnMicrographName": [f"micrograph_{number}.mrc" for number in filament_indices // 5],
        "rlnHelicalTubeID": format_column(filament_indices % 5 + 1, "d"),
        "rlnHelicalTrackLengthAngst": format_column(
            np.arange(segment_count) % SEGMENTS_PER_FILAMENT * 70.8
        ),
        "rlnAngleTiltPrior": ["90"] * segment_count,
        "rlnAnglePsiPrior": format_column(psi_prior),
        "rlnAnglePsiFlipRatio": ["0.5"] * segment_count,
    }
    poses = Poses(rotations, rng.normal(0, 1.5, (segment_count, 2)).astype(np.float32))
    write_simulated_particles(
        directory / "particles.star",
        rng,
        tubes,
        labels,
        poses,
        BOX_SIZE,
        PIXEL_SIZE,
        snr,
        **columns,
    )
    central = (np.s_[BOX_SIZE // 2 : -BOX_SIZE // 2],) * 3
    write_mrc(directory / "reference.mrc", tubes[0].padded_density.values[central], PIXEL_SIZE)
    return np.array([labels, is_reversed])


def run_helical_classification(directory: Path, arguments: str) -> Run:
    return run_job(directory, f"classify3d particles.star {arguments}")


def summarize_run(run: Run, truth: np.ndarray) -> list[object]:
    good_classes = [entry for entry in run.report["classes"] if not entry["junk"]]
    polarity = read_star(run.directory / "particles.star")["particles"].parse_numbers("mlfPolarity")
    return [
        ", ".join(f"{entry['twist']:.3f}" for entry in good_classes),
        ", ".join(f"{entry['rise']:.4f}" for entry in good_classes),
        f"{compute_purity(run.classes, truth[0]):.3f}",
        f"{compute_purity(2 * run.classes + (polarity > 0), truth[1]):.3f}",
        round(run.cost["seconds"]),
    ]


COLUMNS = "twists (°)", "rises (Å)", "purity", "polarity", "s"


def refine_symmetry(directory: Path) -> None:
    """Recover a twist of 22.041° and a rise of 1.4449 Å from 2 % errors, with no reference."""
    print_header("seed", "initial symmetry", *COLUMNS)
    for seed in SEEDS:
        truth = write_segments(case_directory := directory / str(seed), seed, [TWIST])
        twist_factor, rise_factor = 1 + 0.02 * np.array(
            [[1, 1], [-1, 1], [1, -1], [-1, -1]][seed % 4]
        )
        initial_symmetry = f"{twist_factor * TWIST:.3f} {rise_factor * RISE:.4f}"
        print_row(
            seed,
            initial_symmetry,
            *summarize_run(
                run_helical_classification(case_directory, f"--helix {initial_symmetry}"), truth
            ),
        )


def separate_twists(directory: Path) -> None:
    """Separate filaments with twists of 22.041° and 22.3°, from one initial symmetry."""
    print_header("seed", *COLUMNS)
    for seed in SEEDS:
        truth = write_segments(case_directory := directory / str(seed), seed, [TWIST, 22.3])
        print_row(
            seed,
            *summarize_run(run_helical_classification(case_directory, "--helix 22.1 1.45"), truth),
        )


def compare_relion(directory: Path) -> None:
    """Separate two twists (seed 0). Only RELION gets a reference: one true map at 20 Å."""
    labels = write_segments(directory, 0, [TWIST, 22.3])[0]
    arguments = (
        f"--ini_high 20 --particle_diameter 270 --offset_range 5 --dont_check_norm --helix "
        f"--helical_outer_diameter {WIDTH} --helical_nr_asu 49 --helical_z_percentage 0.3 "
        "--helical_twist_initial 22.1 --helical_rise_initial 1.45 --helical_symmetry_search "
        "--helical_twist_min 21.44 --helical_twist_max 22.76 --helical_rise_min 1.41 "
        "--helical_rise_max 1.49 --sigma_tilt 5 --sigma_psi 3.33 --helical_keep_tilt_prior_fixed"
    )
    print_relion_comparison(
        directory,
        run_helical_classification(directory, "--helix 22.1 1.45 --classes 2"),
        labels,
        arguments,
    )


if __name__ == "__main__":
    run_experiments(refine_symmetry, separate_twists, compare_relion)
