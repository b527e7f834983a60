"""Benchmark 3D and 2D classification on simulated particles; no external data are needed.

Purity is the fraction of particles in their class's most frequent state (3D) or view (2D).
Claimed probability is the mean maximum class posterior. Pose error is the median angle to the
true rotation; in 2D, each class's arbitrary in-plane orientation is removed first.
"""

from __future__ import annotations

import argparse
import os
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import compute_purity, measure_relion, print_header, print_row, run_classification
from simulate import draw_views, write_case

from scipion_mlf.algorithms.imaging.poses import compute_rotation_cosines, create_in_plane_rotations
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.particles import ParticleTable

DEFAULT_COUNTS = {"classify_3d": 2000, "classify_2d": 3000}
BOX_SIZE_ANGSTROM = 256.0
DIAMETER_ANGSTROM = 210
SNR = 0.1
VIEW_COUNT = 20


def simulate_case(
    directory: Path, is_3d: bool, particle_count: int, box_size: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Write a molecule with and without a ligand (3D), or in `VIEW_COUNT` views (2D).

    Returns
    -------
    The true class labels (N,) and rotations (N, 3, 3).
    """
    rng = np.random.default_rng(seed)
    molecule = GaussianPhantom.create_random_molecule(rng)
    site = molecule.centers[np.linalg.norm(molecule.centers, axis=1).argmax()]
    states = [molecule, molecule + GaussianPhantom.create_random_cluster(rng, site, 0.05, 5)]
    labels = rng.integers(2 if is_3d else VIEW_COUNT, size=particle_count)
    if is_3d:
        rotations = draw_views(rng, particle_count)
    else:
        in_plane_rotations = create_in_plane_rotations(rng.uniform(0, 360, particle_count))
        rotations = draw_views(rng, VIEW_COUNT)[labels] @ in_plane_rotations
    state_labels = labels if is_3d else np.zeros_like(labels)
    imaging = box_size, BOX_SIZE_ANGSTROM / box_size, DIAMETER_ANGSTROM, SNR
    write_case(directory, rng, states, state_labels, rotations, *imaging)
    return labels, rotations


def score_particles(
    star_path: Path, probability_label: str, labels: np.ndarray, rotations: np.ndarray, is_3d: bool
) -> list[str]:
    """Format the purity, claimed probability and pose error of an output STAR file."""
    table = ParticleTable(star_path)
    order = np.argsort(
        [int(name.split("@")[0]) for name in table.columns.get_strings("rlnImageName")]
    )
    classes = table.columns.parse_numbers("rlnClassNumber")[order]
    estimates = table.read_poses(table.get_min_pixel_size()).rotations[order]
    if not is_3d:
        # Correct poses give one rotation per class; its medoid is the class's frame.
        frames = rotations @ estimates.swapaxes(1, 2)
        for class_number in np.unique(classes):
            members = classes == class_number
            similarity = np.einsum("nij,ij->n", frames[members], np.median(frames[members], axis=0))
            estimates[members] = frames[members][similarity.argmax()] @ estimates[members]
    cosines = compute_rotation_cosines(estimates, rotations, np.eye(3)[None])
    return [
        f"{compute_purity(classes, labels):.3f}",
        f"{table.columns.parse_numbers(probability_label).mean():.3f}",
        f"{np.median(np.degrees(np.arccos(cosines.clip(-1, 1)))):.1f}",
    ]


def run_case(directory: Path, name: str, arguments: argparse.Namespace) -> None:
    """Simulate one case, and print a table row for each program."""
    is_3d = name == "classify_3d"
    particle_count = arguments.count or DEFAULT_COUNTS[name]
    truth = simulate_case(directory, is_3d, particle_count, arguments.box, arguments.seed)
    if is_3d:
        options = "--classes 2 --reference reference.mrc"
        relion_options = (
            "--K 2 --ref reference.mrc --firstiter_cc --ini_high 60 --tau2_fudge 4 "
            "--healpix_order 2"
        )
    else:
        options = f"--classes {VIEW_COUNT}"
        relion_options = f"--K {VIEW_COUNT} --tau2_fudge 2 --psi_step 12"

    run = run_classification(directory, options, thread_count=arguments.threads)
    star_path = run.directory / "particles.star"
    scores = score_particles(star_path, "mlfClassProbability", *truth, is_3d)
    print_row(name, "scipion-mlf", *(f"{value:.1f}" for value in run.cost.values()), *scores)
    if arguments.relion:
        relion_options += (
            f" --iter 25 --particle_diameter {DIAMETER_ANGSTROM} --oversampling 1 "
            "--offset_range 5 --offset_step 2 --pad 2"
        )
        cost = measure_relion(
            directory, relion_options, program=arguments.relion, thread_count=arguments.threads
        )
        star_path = directory / "relion/run_it025_data.star"
        scores = score_particles(star_path, "rlnMaxValueProbDistribution", *truth, is_3d)
        scores[1] = ""  # RELION's probability is joint over class and pose, so not comparable.
        print_row(name, "RELION", *(f"{value:.1f}" for value in cost.values()), *scores)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="classify_3d or classify_2d (default: both)")
    parser.add_argument("--count", type=int, help="particles (default: 2000 in 3D, 3000 in 2D)")
    parser.add_argument("--box", type=int, default=64, help="image edge in pixels (default: 64)")
    parser.add_argument("--seed", type=int, default=0, help="simulation seed (default: 0)")
    parser.add_argument("--threads", type=int, default=1, help="thread count (default: 1)")
    parser.add_argument(
        "--relion",
        nargs="?",
        const=os.environ.get("RELION", "relion_refine"),
        metavar="PROGRAM",
        help="also run RELION (default program: $RELION, or relion_refine on PATH)",
    )
    arguments = parser.parse_args()
    for name in set(arguments.cases) - set(DEFAULT_COUNTS):
        parser.error(f"unknown case {name}; choose from {', '.join(DEFAULT_COUNTS)}")
    if arguments.relion:
        program = shutil.which(arguments.relion)
        if program is None:
            parser.error(f"--relion: {arguments.relion} is not executable; give its path")
        arguments.relion = os.path.abspath(program)
    return arguments


def main() -> None:
    arguments = parse_arguments()
    titles = "wall s", "CPU s", "peak MB", "purity", "claimed probability", "pose error (°)"
    print_header("case", "program", *titles)
    for name in arguments.cases or DEFAULT_COUNTS:
        with TemporaryDirectory() as directory:
            run_case(Path(directory), name, arguments)


if __name__ == "__main__":
    main()
