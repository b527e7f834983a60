"""Subtomograms and conical tilt maps: python benchmarks/tomography.py [EXPERIMENT ...]"""

import os
from pathlib import Path

import numpy as np
from harness import (
    Run,
    compute_purity,
    get_shared_path,
    print_header,
    print_relion_comparison,
    print_row,
    run_command,
    run_experiments,
    run_job,
)
from PIL import Image, ImageSequence
from scipy import ndimage
from simulate import Density, draw_views, read_chains, write_case

from scipion_mlf.algorithms.imaging.masks import compute_pixel_radii
from scipion_mlf.algorithms.imaging.poses import Poses, create_in_plane_rotations
from scipion_mlf.algorithms.methods.conical_tilt import compute_tilted_rotations
from scipion_mlf.io.alignments import format_pose_columns
from scipion_mlf.io.images import read_map
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import Table, format_column

BOX_SIZE, PIXEL_SIZE = 32, 9.0
SEEDS = range(int(os.environ.get("SEEDS", 3)))


def load_groel_states(box_size: int = BOX_SIZE, pixel_size: float = PIXEL_SIZE) -> list[Density]:
    """Return maps of PDB 1GR5 and 1GRU, each centered on its centroid."""
    names = "groel_apo_1gr5.pdb.gz", "groel_groes_1gru.pdb.gz"
    models = [np.concatenate(list(read_chains(name).values())) for name in names]
    return [
        Density.from_atoms(atoms - atoms.mean(axis=0), box_size, pixel_size) for atoms in models
    ]


def write_subtomograms(directory, rng, states, labels, rotations, snr):
    """Apply a ±60° tilt range about y in a doubled box, then crop. `snr` is over the crop."""
    directory.mkdir(parents=True)
    kz, _, kx = np.ix_(*[np.fft.fftfreq(2 * BOX_SIZE)] * 2, np.fft.rfftfreq(2 * BOX_SIZE))
    wedge = np.abs(kz) <= kx * np.tan(np.pi / 3)
    crop = (np.s_[BOX_SIZE // 2 : -BOX_SIZE // 2],) * 3
    for number, (label, rotation) in enumerate(zip(labels, rotations)):
        padded = np.pad(
            transform_volume(states[label].values, rotation, rng.normal(0, 1.5, 3)), BOX_SIZE // 2
        )
        signal, noise = (
            np.fft.irfftn(np.fft.rfftn(values) * wedge)[crop]
            for values in (padded, rng.standard_normal(padded.shape))
        )
        volume = signal / signal.std() + noise / noise.std() / np.sqrt(snr)
        write_mrc(directory / f"{number:04d}.mrc", volume, PIXEL_SIZE)


def run_subtomogram_classification(
    directory: Path, arguments: str, volumes: str = "volumes"
) -> Run:
    return run_job(directory, f"classify-subtomograms {volumes} {arguments}")


def get_good_classes(run: Run) -> list[dict]:
    return [entry for entry in run.report["classes"] if entry["particles"] and not entry["junk"]]


def write_groel_case(directory: Path, seed: int, snr: float = 0.1) -> np.ndarray:
    rng = np.random.default_rng(seed)
    labels = rng.integers(2, size=200)
    write_subtomograms(
        directory / "volumes", rng, load_groel_states(), labels, draw_views(rng, 200), snr
    )
    return labels


def classify_groel(directory: Path) -> None:
    """Classify 200 subtomograms of GroEL and GroEL-GroES with default options."""
    print_header("SNR", "seed", "classes", "purity", "confidence", "iterations", "s")
    for snr in 0.1, 0.02:
        for seed in SEEDS:
            labels = write_groel_case(case_directory := directory / f"{snr}_{seed}", seed, snr)
            run = run_subtomogram_classification(case_directory, "")
            scores = (
                f"{compute_purity(run.classes, labels):.3f}",
                f"{run.report['confidence']:.3f}",
            )
            iteration_count, seconds = len(run.report["iterations"]), round(run.cost["seconds"])
            print_row(snr, seed, len(get_good_classes(run)), *scores, iteration_count, seconds)


def check_wedge_bias(directory: Path) -> None:
    """Count the classes of one structure in two orientations relative to the missing wedge."""
    print_header("seed", "classes", "s")
    for seed in SEEDS:
        rng, case_directory = np.random.default_rng(seed), directory / str(seed)
        rotations = np.concatenate([draw_views(rng, 100, (0, 10)), draw_views(rng, 100, (85, 95))])
        write_subtomograms(
            case_directory / "volumes", rng, load_groel_states(), np.ones(200, int), rotations, 0.1
        )
        run = run_subtomogram_classification(case_directory, "")
        print_row(seed, len(get_good_classes(run)), round(run.cost["seconds"]))


def merge_conical_tilt_maps(directory: Path) -> None:
    """Merge 40 maps of two states, each from 100 tilt pairs at 55° and an SNR of 0.1."""
    print_header(
        "seed", "classes", "purity", "correlation: one map", "merged", "s: maps", "merging"
    )
    for seed in SEEDS:
        rng = np.random.default_rng(seed)
        case_directory = directory / str(seed)
        states = load_groel_states()
        case_directory.mkdir()
        labels, class_indices = rng.permutation(40) % 2, np.arange(4000) // 100
        psi, axes = rng.uniform(-180, 180, 4000), np.tile([80.0, 75.0], (4000, 1))
        class_views = draw_views(rng, 40)
        rotations = class_views[class_indices] @ compute_tilted_rotations(
            create_in_plane_rotations(psi), np.full(4000, 55), axes
        )
        write_case(
            case_directory,
            rng,
            states,
            labels[class_indices],
            rotations,
            BOX_SIZE,
            PIXEL_SIZE,
            240,
            0.1,
        )
        columns = read_star(case_directory / "particles.star")["particles"].columns
        estimate = Poses(
            create_in_plane_rotations(psi + rng.normal(0, 3, 4000)), np.zeros((4000, 2))
        )
        columns = {
            **columns,
            **format_pose_columns(estimate, PIXEL_SIZE),
            "rlnClassNumber": format_column(class_indices + 1, "d"),
        }
        write_star(case_directory / "untilted.star", {"particles": Table(case_directory, columns)})
        arguments = (
            "particles.star --untilted untilted.star --tilt 55 --tilt-axes 80 75 --threads 1"
        )
        cost = run_command(f"conical-tilt {arguments} --out maps", case_directory)
        run = run_subtomogram_classification(case_directory, "", "maps/volumes.star")
        # The first map's pose transforms the merged map to the true frame.
        rotation_matrix = (
            ParticleTable(run.directory / "particles.star").read_poses(PIXEL_SIZE, 3).rotations[0]
        )
        merged = run.directory / f"class_{run.classes[0] + 1:03d}.mrc"
        truth = states[labels[0]].values
        print_row(
            seed,
            len(get_good_classes(run)),
            f"{compute_purity(run.classes, labels):.3f}",
            format(
                compute_max_correlation(
                    read_map(case_directory / "maps/class_001.mrc")[0], truth, class_views[0]
                ),
                ".2f",
            ),
            format(
                compute_max_correlation(
                    read_map(merged)[0], truth, class_views[0] @ rotation_matrix.T
                ),
                ".2f",
            ),
            round(cost["seconds"]),
            round(run.cost["seconds"]),
        )


def transform_volume(
    volume: np.ndarray, rotation: np.ndarray, origin: np.ndarray = 0
) -> np.ndarray:
    rotation_matrix, center = rotation[::-1, ::-1], np.full(3, len(volume) // 2)
    return ndimage.affine_transform(
        volume, rotation_matrix, center - rotation_matrix @ (center + origin)
    )


def compute_max_correlation(estimate: np.ndarray, truth: np.ndarray, rotation: np.ndarray) -> float:
    """Return the correlation with the rotated `truth`, maximised over integer shifts."""
    a, b = ((v - v.mean()) / v.std() for v in (estimate, transform_volume(truth, rotation)))
    return np.fft.irfftn(np.fft.rfftn(a) * np.fft.rfftn(b).conj()).max() / a.size


def write_microtubule_case(directory: Path, box_size: int = 36) -> np.ndarray:
    """Extract subtomograms every 3 voxels along y; return their protofilament counts."""
    (directory / "volumes").mkdir(parents=True)
    labels = []
    for protofilament_count in 13, 14:
        with Image.open(
            get_shared_path(f"data/tomo/microtubule/{protofilament_count}pf_MT.tif")
        ) as file:
            tomogram = np.array([np.array(page) for page in ImageSequence.Iterator(file)], "f4")
        tomogram -= tomogram.mean()
        wall = np.abs(np.hypot(*np.mgrid[-15:16, -15:16]) - 11) < 2
        for y in range(box_size // 2, tomogram.shape[1] - box_size // 2, 3):
            slab = tomogram[:, y - box_size // 2 : y + box_size // 2]
            correlation = ndimage.correlate(slab.mean(axis=1), wall - wall.mean(), mode="constant")
            z, x = np.unravel_index(correlation.argmax(), correlation.shape)
            subtomogram = np.pad(slab, [[box_size // 2] * 2, [0, 0], [box_size // 2] * 2])[
                z : z + box_size, :, x : x + box_size
            ]
            write_mrc(directory / f"volumes/{len(labels):04d}.mrc", subtomogram, 10.52)
            labels.append(protofilament_count)
    return np.array(labels)


def compute_cross_section(volume: np.ndarray) -> np.ndarray:
    """Project along the tube axis: the direction of the smoothed map's smallest gradient."""
    gradients = np.reshape(
        np.gradient(ndimage.gaussian_filter(volume, 2))[::-1], (3, *volume.shape)
    )
    inner_gradients = gradients[:, compute_pixel_radii(len(volume), 3) < 0.4 * len(volume)]
    axes, center = np.linalg.eigh(inner_gradients @ inner_gradients.T)[1][:, ::-1], len(volume) // 2
    return transform_volume(volume, axes)[center - 8 : center + 8].mean(axis=0)


def count_protofilaments(volume: np.ndarray) -> int:
    """Return the strongest angular harmonic of the tube wall, from 9 to 19."""
    section, center = compute_cross_section(volume), len(volume) // 2
    rings = np.arange(9, 14)[:, None] * np.exp(2j * np.pi * np.arange(128) / 128)
    centers = center + np.mgrid[-3:3:0.25, -3:3:0.25].reshape(2, -1, 1, 1)
    polar = ndimage.map_coordinates(section, centers + np.stack([rings.real, rings.imag])[:, None])
    harmonics = np.abs(np.fft.rfft(polar[polar.mean(axis=(1, 2)).argmax()].mean(axis=0)))
    return 9 + int(harmonics[9:20].argmax())


def classify_microtubules(directory: Path) -> None:
    """Classify experimental subtomograms from cylindra (H. Liu, BSD-3-Clause)."""
    labels = write_microtubule_case(directory)
    print_header("seed", "options", "subtomograms", "purity", "protofilaments counted", "s")
    for seed in SEEDS:
        for arguments in "--classes 2", "":
            run = run_subtomogram_classification(
                directory, f"--tilt-range -60 60 --seed {seed} {arguments}"
            )
            paths = (
                run.directory / f"class_{entry['number']:03d}.mrc"
                for entry in get_good_classes(run)
            )
            counts = [count_protofilaments(read_map(path)[0]) for path in paths]
            score = f"{compute_purity(run.classes, labels):.3f}"
            seconds = round(run.cost["seconds"])
            print_row(seed, arguments, len(labels), score, counts, seconds)


def compare_relion(directory: Path) -> None:
    """Classify GroEL (seed 0). Only RELION gets a reference: the sum of the true maps."""
    labels = write_groel_case(directory, 0)
    file_names = [f"volumes/{number:04d}.mrc" for number in range(200)]
    kz, _, kx = np.ix_(*[np.arange(BOX_SIZE) - BOX_SIZE // 2] * 3)
    write_mrc(
        directory / "wedge.mrc",
        np.tile(np.abs(kz) <= np.abs(kx) * 3**0.5, (1, BOX_SIZE, 1)),
        PIXEL_SIZE,
    )
    write_mrc(
        directory / "reference.mrc", sum(state.values for state in load_groel_states()), PIXEL_SIZE
    )
    optics = {"rlnOpticsGroup": 1, "rlnOpticsGroupName": "all", "rlnVoltage": 300}
    optics.update(
        rlnSphericalAberration=2.7, rlnAmplitudeContrast=0.1, rlnImagePixelSize=PIXEL_SIZE
    )
    optics.update(rlnImageSize=BOX_SIZE, rlnImageDimensionality=3)
    rows = {"rlnCtfImage": "wedge.mrc", "rlnMicrographName": "all.mrc", "rlnOpticsGroup": "1"}
    blocks = {
        "optics": Table(directory, {name: [str(value)] for name, value in optics.items()}),
        "particles": Table(
            directory,
            {"rlnImageName": file_names, **{label: [value] * 200 for label, value in rows.items()}},
        ),
    }
    write_star(directory / "particles.star", blocks)
    arguments = "--ini_high 60 --particle_diameter 260 --offset_range 5 --dont_check_norm"
    print_relion_comparison(
        directory,
        run_subtomogram_classification(directory, "--classes 2", "particles.star"),
        labels,
        arguments,
    )


if __name__ == "__main__":
    run_experiments(
        classify_groel,
        check_wedge_bias,
        merge_conical_tilt_maps,
        classify_microtubules,
        compare_relion,
    )
