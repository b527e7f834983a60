"""Benchmark state detection with defaults: python benchmarks/states.py [EXPERIMENT ...]"""

import os
import subprocess
from pathlib import Path

import mrcfile
import numpy as np
from harness import (
    compute_f1,
    compute_purity,
    print_header,
    print_row,
    run_classification,
    run_command,
    run_experiments,
    run_yardstick,
    score_run,
)
from simulate import CrowdedSpecimen, Density, draw_views, read_chains, write_case

from scipion_mlf.algorithms.analysis.partition_metrics import (
    compute_contingency_table,
    compute_matched_accuracy,
)
from scipion_mlf.algorithms.imaging.fourier import uncenter_origin
from scipion_mlf.algorithms.imaging.fsc import compute_fsc
from scipion_mlf.algorithms.imaging.point_groups import get_symmetry_operators
from scipion_mlf.algorithms.imaging.poses import compute_rotation_cosines
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import Table, format_column

SEEDS = [int(seed) for seed in os.environ.get("SEEDS", "0 1 2 3 4").split()]
MEMBRANE_PIXEL_SIZE, MEMBRANE_DIAMETER = 4.0, 140  # Å
OPTIONS_3D = "--reference reference.mrc"


def get_good_classes(run) -> list[dict]:
    return [entry for entry in run.report["classes"] if not entry["junk"]]


def get_junk_mask(run) -> np.ndarray:
    return np.array([entry["junk"] for entry in run.report["classes"]])[run.classes]


def read_true_labels(directory: Path) -> np.ndarray:
    return np.load(directory / "truth/particles.npz")["labels"]


def format_values(values, form: str = ".2f") -> str:
    return ", ".join(format(value, form) for value in values)


def format_calibration(run, states) -> str:
    """Format the accuracy of the particles whose maximum posterior is 0.85 to 0.95."""
    max_posteriors = np.load(run.directory / "posteriors.npy").max(axis=1)
    is_correct = (
        compute_contingency_table(run.classes, states).argmax(axis=1)[run.classes] == states
    )
    in_bin = np.abs(max_posteriors - 0.9) < 0.05
    return f"{is_correct[in_bin].mean():.2f} of {in_bin.sum()}"


def format_relative_cost(directory: Path, run, count: int) -> str:
    fixed_count_run = run_classification(directory, f"{OPTIONS_3D} --classes {count}")
    return f"{run.cost['cpu_seconds'] / fixed_count_run.cost['cpu_seconds']:.2f}"


def detect_minority_states(directory: Path) -> None:
    """Detect three states with fractions of 80, 15 and 5 %."""
    print_header(
        "seed",
        "classes",
        "F1 / ceiling",
        "fraction errors (points)",
        "accuracy at 0.9",
        "cost / K = 3",
    )
    for seed in SEEDS:
        run_yardstick("cases.py", "minority", directory, "--seed", seed)
        run, states = run_classification(directory, OPTIONS_3D), read_true_labels(directory)
        score, matched_states = (
            score_run(directory, run),
            compute_contingency_table(run.classes, states).argmax(axis=1),
        )
        ratios = [score["f1"][state] / best for state, best in score["ceiling"]["f1"].items()]
        fractions = np.bincount(
            matched_states, [entry["share"] for entry in run.report["classes"]], 3
        )
        errors = format_values(100 * (fractions - np.bincount(states) / len(states)), "+.1f")
        print_row(
            seed,
            len(get_good_classes(run)),
            format_values(ratios),
            errors,
            format_calibration(run, states),
            format_relative_cost(directory, run, 3),
        )


def classify_ribosome(directory: Path) -> None:
    """Separate two states of equal size."""
    print_header("seed", "classes", "purity", "accuracy at 0.9", "two seeds agree", "cost / K = 2")
    for seed in SEEDS:
        run_yardstick("cases.py", "ribosome", directory, "--seed", seed)
        run, other = (
            run_classification(directory, f"{OPTIONS_3D} --seed {variant}") for variant in (0, 1)
        )
        purity, agreement_value = (
            compute_purity(run.classes, read_true_labels(directory)),
            compute_matched_accuracy(compute_contingency_table(run.classes, other.classes)),
        )
        figures = (
            f"{purity:.3f}",
            format_calibration(run, read_true_labels(directory)),
            f"{agreement_value:.3f}",
            format_relative_cost(directory, run, 2),
        )
        print_row(seed, f"{len(get_good_classes(run))}, {len(get_good_classes(other))}", *figures)


def classify_single_state(directory: Path) -> None:
    """Count the classes found in a homogeneous data set."""
    print_header("seed", "classes", "outliers")
    for seed in SEEDS:
        run_yardstick("cases.py", "single", directory, "--seed", seed)
        run = run_classification(directory, OPTIONS_3D)
        print_row(seed, len(get_good_classes(run)), get_junk_mask(run).sum())


def classify_imperfect_images(directory: Path) -> None:
    """Classify 50,000 crowded images of one state with unmodelled CTF parameter errors."""
    rng, count = np.random.default_rng(0), 50_000
    run_yardstick("cases.py", "single", directory, "--count", 100)
    state = CrowdedSpecimen(Density(mrcfile.read(directory / "truth/state_1.mrc")), 210 / 4, rng)
    micrograph = np.arange(count) // 50
    contrast = np.exp(rng.normal(0, 0.15, count)[micrograph] + rng.normal(0, 0.1, count))
    unmodeled_columns = {
        "rlnCtfScalefactor": format_column(contrast),
        "rlnCtfBfactor": format_column(rng.uniform(0, 300, count)[micrograph]),
    }
    write_case(
        directory,
        rng,
        [state],
        0 * micrograph,
        draw_views(rng, count),
        64,
        4,
        210,
        0.12,
        **unmodeled_columns,
    )
    blocks = read_star(directory / "particles.star")
    table, errors = blocks["particles"], rng.normal(0, 500, count)
    perturbed_defoci = {
        name: format_column(table.parse_numbers(name) + errors)
        for name in ("rlnDefocusU", "rlnDefocusV")
    }
    retained = {
        name: arguments
        for name, arguments in table.columns.items()
        if name not in unmodeled_columns
    }
    write_star(
        table.path, {**blocks, "particles": Table(table.path, {**retained, **perturbed_defoci})}
    )
    run = run_classification(directory, OPTIONS_3D)
    print_header("classes", "junk and outliers", "CPU s")
    print_row(len(get_good_classes(run)), get_junk_mask(run).sum(), round(run.cost["cpu_seconds"]))


def detect_junk(directory: Path) -> None:
    """Detect the 20 % of empty or contaminated images in the yardstick's `views` case."""
    print_header("seed", "junk F1 in 3D", "good classes", "junk F1 in 2D", "good classes", "CPU s")
    for seed in SEEDS:
        run_yardstick("cases.py", "views", directory, "--seed", seed)
        cells, runs = (
            [],
            [run_classification(directory, arguments) for arguments in (OPTIONS_3D, "")],
        )
        for run in runs:
            cells += [
                f"{compute_f1(get_junk_mask(run), read_true_labels(directory) < 0):.3f}",
                len(get_good_classes(run)),
            ]
        print_row(seed, *cells, format_values((run.cost["cpu_seconds"] for run in runs), ".0f"))


def classify_spiked_images(directory: Path) -> None:
    """Classify experimental images, half of which have a simulated ligand."""
    print_header("seed", "classes", "purity", "ligand left in the empty class")
    for seed in SEEDS:
        run_yardstick("experimental.py", "spiked", directory, "--seed", seed)
        run, states = (
            run_classification(directory, f"{OPTIONS_3D} --symmetry D2"),
            read_true_labels(directory),
        )
        unbound_map, bound = (
            mrcfile.read(directory / f"truth/state_{number}.mrc") for number in (1, 2)
        )
        terms = np.stack(
            [unbound_map.ravel(), (bound - unbound_map).ravel(), np.ones(unbound_map.size)], axis=1
        )
        amounts = [
            np.linalg.lstsq(
                terms, mrcfile.read(run.directory / f"class_{label + 1:03d}.mrc").ravel(), None
            )[0][1]
            for label in compute_contingency_table(states, run.classes).argmax(axis=1)
        ]
        print_row(
            seed,
            len(get_good_classes(run)),
            f"{compute_purity(run.classes, states):.3f}",
            f"{amounts[0] / amounts[1]:.3f}",
        )


def clean_betagal(directory: Path) -> None:
    """Compare maps from all experimental particles and from the good 2D classes."""
    run_yardstick("experimental.py", "betagal", directory)
    true_map = uncenter_origin(mrcfile.read(directory / "truth/state_1.mrc"))
    print_header("seed", "kept", "mean FSC, all picks", "mean FSC, kept")
    for seed in SEEDS:
        run_2d, arguments = (
            run_classification(directory, f"--seed {seed}"),
            f"{OPTIONS_3D} --symmetry D2 --classes 1",
        )
        star = run_2d.directory / "particles.star"
        class_selection = "--from-class " + " ".join(
            str(entry["number"]) for entry in get_good_classes(run_2d)
        )
        means = []
        for selection_options in ("", class_selection):
            output_directory = run_classification(
                directory, f"{arguments} --seed {seed} {selection_options}", star
            ).directory
            # Every particle goes into the map, because the 3D run excludes its own outliers.
            run_command(
                f"reconstruct {output_directory}/particles.star --symmetry D2 "
                f"--threads 1 --out {output_directory}/map",
                directory,
            )
            reconstruction = uncenter_origin(mrcfile.read(output_directory / "map/map.mrc"))
            means.append(f"{compute_fsc(reconstruction, true_map)[1:32].mean():.3f}")
        print_row(seed, np.sum(~get_junk_mask(run_2d)), *means)


def classify_atomic_models(directory: Path) -> None:
    """Classify 4,000 particles of 64 pixels, 40 % of which have additional chains."""
    print_header("specimen", "SNR", "classes", "purity", "claimed probability")
    for name, file, extra, pixel_size, diameter, symmetry in (
        ("GroEL ± GroES", "groel_groes_1gru.pdb.gz", list("OPQRSTU"), 4.5, 230, "C7"),
        ("70S ± tRNAs", "70S_trna_4v5d.cif.gz", ["AV", "AW", "AY"], 5.5, 290, "C1"),
    ):
        parts = read_chains(file)
        whole = np.concatenate(list(parts.values()))
        core_atoms = np.concatenate([atoms for chain, atoms in parts.items() if chain not in extra])
        states = [
            Density.from_atoms(atoms - whole.mean(axis=0), 64, pixel_size)
            for atoms in (core_atoms, whole)
        ]
        for snr in (0.02, 0.05, 0.1, 0.2):
            rng = np.random.default_rng(0)
            labels = (rng.random(4000) < 0.4).astype(int)
            write_case(
                directory, rng, states, labels, draw_views(rng, 4000), 64, pixel_size, diameter, snr
            )
            run = run_classification(directory, f"{OPTIONS_3D} --symmetry {symmetry}")
            figures = compute_purity(run.classes, labels), run.report["confidence"]
            print_row(
                name, snr, len(get_good_classes(run)), *(f"{figure:.3f}" for figure in figures)
            )


def classify_realistic_cases(directory: Path) -> None:
    """Classify sets with many, rare or faint states, or a motion, with the default options."""
    print_header("case", "seed", "classes", "accuracy", "ceiling", "claimed", "lowest F1", "CPU s")
    for case, options in (
        ("assembly --box 64 --count 16000", OPTIONS_3D),
        ("rotary", OPTIONS_3D),
        ("rare --count 40000", OPTIONS_3D),
        ("faint --count 40000", "--keep-poses"),
        ("hinge --count 6000", OPTIONS_3D),
    ):
        name, *sizes = case.split()
        for seed in SEEDS:
            run_yardstick("realistic.py", name, directory, *sizes, "--seed", seed)
            star = "particles.star" if options == OPTIONS_3D else "aligned.star"
            run = run_classification(directory, options, star)
            scores = run_yardstick(
                "score_realistic.py", directory, run.directory / "particles.star"
            )
            figures = scores["accuracy"], scores["ceiling"], scores["confidence"], min(scores["f1"])
            print_row(
                name,
                seed,
                len(get_good_classes(run)),
                *(f"{figure:.3f}" for figure in figures),
                f"{run.cost['cpu_seconds']:.0f}",
            )


def simulate_membrane_protein(directory: Path) -> np.ndarray:
    """Write a crowded pseudo-C4 tetramer in a micelle, and return its rotations."""
    rng, count, box_size = np.random.default_rng(0), 1500, 48
    pixel_size, diameter = MEMBRANE_PIXEL_SIZE, MEMBRANE_DIAMETER
    rod_origins = rng.uniform([2, 2, 0], [24, 24, 0], (5, 3))
    rods = rod_origins + (rng.normal(0, 0.25, (5, 3)) * [1, 1, 0] + [0, 0, 1]) * rng.uniform(
        -28, 28, (220, 5, 1)
    )
    subunit = np.vstack(
        [
            rods.reshape(-1, 3),
            GaussianPhantom.create_random_cluster(rng, np.array([22, 8, 38]), 13, 500).centers,
        ]
    )
    protein = (subunit @ get_symmetry_operators("C4")).reshape(-1, 3)
    domain = GaussianPhantom.create_random_cluster(rng, np.array([24, 14, -40]), 14, 600).centers
    micelle = GaussianPhantom.create_random_cluster(rng, np.zeros(3), 1, 9000).centers * [
        62,
        62,
        24,
    ]
    atoms = np.vstack([protein, domain, micelle[np.hypot(*micelle.T[:2]) > 34]])
    state = CrowdedSpecimen(
        Density.from_atoms(atoms + rng.normal(0, 2, atoms.shape), box_size, pixel_size),
        diameter / pixel_size,
        rng,
    )
    rotations = np.where(
        rng.random((count, 1, 1)) < 0.7, draw_views(rng, count, (75, 105)), draw_views(rng, count)
    )
    write_case(
        directory,
        rng,
        [state],
        np.zeros(count, int),
        rotations,
        box_size,
        pixel_size,
        diameter,
        0.1,
    )
    return rotations


def align_membrane_protein(directory: Path) -> None:
    """Align a membrane protein with 70 % side views."""
    rotations = simulate_membrane_protein(directory)
    pixel_size, diameter = MEMBRANE_PIXEL_SIZE, MEMBRANE_DIAMETER
    run = run_classification(directory, f"{OPTIONS_3D} --low-pass 30")
    relion_command = (
        "relion_refine --i particles.star --o ./relion --ref reference.mrc --ini_high 30 --K 1 "
        f"--iter 10 --particle_diameter {diameter} --firstiter_cc --ctf --flatten_solvent --norm "
        "--zero_mask --scale --tau2_fudge 4 --healpix_order 2 --oversampling 1 --offset_range 5 "
        "--offset_step 2 --pad 2 --pool 30 --preread_images --dont_combine_weights_via_disc "
        "--random_seed 1 --j 1"
    )
    print_header("program", "median error", "within 15°", "median error modulo C4")

    def print_pose_errors(program: str, star: Path) -> None:
        table = ParticleTable(star)
        order = np.argsort(table.columns.get_strings("rlnImageName"))
        estimates = table.read_poses(pixel_size).rotations[order]
        variant, symmetry_errors = (
            np.degrees(
                np.arccos(
                    compute_rotation_cosines(
                        estimates, rotations, get_symmetry_operators(group)
                    ).clip(-1, 1)
                )
            )
            for group in ("C1", "C4")
        )
        print_row(
            program,
            f"{np.median(variant):.1f}°",
            f"{np.mean(variant < 15):.0%}",
            f"{np.median(symmetry_errors):.1f}°",
        )

    print_pose_errors(
        f"scipion-mlf ({len(get_good_classes(run))} class)", run.directory / "particles.star"
    )
    subprocess.run(relion_command.split(), cwd=directory, check=True, stdout=subprocess.DEVNULL)
    print_pose_errors("RELION", directory / "relion_it010_data.star")


if __name__ == "__main__":
    run_experiments(
        detect_minority_states,
        classify_ribosome,
        classify_single_state,
        classify_imperfect_images,
        detect_junk,
        classify_spiked_images,
        clean_betagal,
        classify_atomic_models,
        classify_realistic_cases,
        align_membrane_protein,
    )
