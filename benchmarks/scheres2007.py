"""Simulate the experiments of Scheres et al. (2007).

Usage: python benchmarks/scheres2007.py [EXPERIMENT ...]
"""

from itertools import combinations
from pathlib import Path

import mrcfile
import numpy as np
from harness import (
    compute_f1,
    compute_purity,
    print_header,
    print_row,
    run_classification,
    run_experiments,
    run_yardstick,
)
from simulate import Density, draw_views, format_ctf_columns, read_chains, write_case

from scipion_mlf.algorithms.imaging.point_groups import get_symmetry_operators
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.star import read_star, write_star

# The paper damped the SSNR for its phantoms and for T-antigen.
DAMPED_METHOD = "mlf-2007 --ssnr-damping 0.25"
SEEDS = range(5)


def format_mean_and_std(values) -> str:
    return f"{np.mean(values):.2f} ± {np.std(values):.2f}"


def get_class_fractions(run) -> np.ndarray:
    return np.sort([entry["share"] for entry in run.report["classes"] if not entry["outliers"]])[
        ::-1
    ]


def format_percentages(fractions) -> str:
    return ", ".join(f"{100 * fraction:.0f}" for fraction in fractions)


def count_likelihood_decreases(run) -> str:
    """Format the number of iterations in which the log-likelihood decreased."""
    steps = np.diff([iteration["log_likelihood"] for iteration in run.report["iterations"]])
    return f"{np.sum(steps < 0)} of {len(steps)}"


def find_matching_class(run, members) -> np.ndarray:
    """Return the particle mask of the class with the highest F1 against `members`."""
    return max(
        (run.classes == label for label in set(run.classes)),
        key=lambda mask: compute_f1(mask, members),
    )


def compute_defocus_variance_ratio(classes, defoci) -> float:
    """Return the between-class fraction of the defocus variance."""
    means = np.bincount(classes, defoci) / np.maximum(np.bincount(classes), 1)
    return means[classes].var() / defoci.var()


def classify_phantoms(directory: Path) -> None:
    """Figure 4: classify rings of six or seven spheres, with three CTFs and with one."""
    methods = (DAMPED_METHOD, "white-noise", "mlf")
    print_header("SNR", "CTFs", *methods)
    for snr in (0.02, 0.04, 0.06, 0.1, 0.15, 0.25):
        run_yardstick("cases.py", "rings", directory, "--snr", snr)
        states = np.load(directory / "truth/particles.npz")["labels"]
        blocks = read_star(directory / "particles.star")
        table = blocks["particles"]
        is_central_defocus = table.parse_numbers("rlnDefocusU") == 25e3
        table.columns = {
            name: np.array(column)[is_central_defocus] for name, column in table.columns.items()
        }
        write_star(directory / "single_ctf.star", blocks)
        for ctf_count, star, truth in (
            (3, "particles.star", states),
            (1, "single_ctf.star", states[is_central_defocus]),
        ):
            assignments = [
                [
                    run_classification(
                        directory, f"--classes 2 --method {method_name} --seed {seed}", star
                    ).classes
                    for seed in SEEDS
                ]
                for method_name in methods
            ]
            purities = [
                format_mean_and_std([compute_purity(classes, truth) for classes in runs])
                for runs in assignments
            ]
            print_row(snr, ctf_count, *purities)

    run_yardstick("cases.py", "rings", directory, "--snr", 0.15)
    print_header("K", *(f"sizes (%), {method}" for method in (DAMPED_METHOD, "mlf")))
    for class_count in (3, 5):
        fractions = [
            [
                get_class_fractions(
                    run_classification(
                        directory, f"--classes {class_count} --method {method_name} --seed {seed}"
                    )
                )
                for seed in SEEDS
            ]
            for method_name in (DAMPED_METHOD, "mlf")
        ]
        print_row(class_count, *(format_percentages(np.mean(runs, axis=0)) for runs in fractions))


def compare_gem(directory: Path) -> None:
    """Compare the classes of generalised EM with those of mlf-2007, on the phantoms."""
    print_header("SNR", "labels that agree", "gem's likelihood decreases")
    for snr in (0.06, 0.1, 0.25):
        run_yardstick("cases.py", "rings", directory, "--snr", snr)
        gem_run, damped_run = (
            run_classification(directory, f"--classes 2 --method {method}")
            for method in ("gem", DAMPED_METHOD)
        )
        agreement = np.mean(gem_run.classes == damped_run.classes)
        print_row(
            snr,
            f"{max(agreement, 1 - agreement):.3f}",
            count_likelihood_decreases(gem_run),
        )


def classify_mcm(directory: Path) -> None:
    """Figure 3: classify top views of hexamers (60 %), heptamers (25 %) and junk."""
    rng, count = np.random.default_rng(0), 4042
    subunit = GaussianPhantom.create_random_cluster(rng, np.zeros(3), 0.085, 30).centers
    rings = [
        GaussianPhantom(
            ((subunit + np.array([0.033 * n, 0, 0])) @ get_symmetry_operators(f"C{n}")).reshape(
                -1, 3
            ),
            0.025,
        )
        for n in (6, 7)
    ]
    junk = [
        GaussianPhantom(GaussianPhantom.create_random_molecule(rng).centers, 0.04)
        for _ in range(30)
    ]
    labels = rng.choice(32, count, p=[0.6, 0.25, *[0.005] * 30])
    defoci = np.linspace(11e3, 51e3, 9)[np.arange(count) * 9 // count]
    states = np.minimum(labels, 2)
    parameters = draw_views(rng, count, (0, 0)), 40, 5.6, 150, 0.1
    write_case(directory, rng, rings + junk, labels, *parameters, **format_ctf_columns(defoci))
    print_header(
        "method", "K", "sizes (%)", "F1 of heptamers", "defocus explained", "overlap with K = 3"
    )
    for method in ("mlf-2007", "white-noise", "mlf"):
        runs = {
            class_count: run_classification(directory, f"--classes {class_count} --method {method}")
            for class_count in (3, 5, 7)
        }
        for class_count, run in runs.items():
            heptamer_mask = find_matching_class(run, states == 1)
            baseline_mask = find_matching_class(runs[3], states == 1)
            scores = (
                compute_f1(heptamer_mask, states == 1),
                compute_defocus_variance_ratio(run.classes, defoci),
                compute_f1(heptamer_mask, baseline_mask),
            )
            print_row(
                method,
                class_count,
                format_percentages(get_class_fractions(run)),
                *(f"{score:.2f}" for score in scores),
            )


def classify_antigen(directory: Path) -> None:
    """Figure 2: classify side views of a hexamer (PDB 1SVM), half of them with DNA."""
    rng, count, box_size, pixel_size = np.random.default_rng(0), 7718, 40, 5.6
    atoms = np.concatenate(list(read_chains("sv40_ltag_1svm.cif.gz").values()))
    atoms -= atoms.mean(axis=0)
    atoms = atoms @ np.linalg.svd(atoms, full_matrices=False)[2].T  # the thinnest axis becomes z
    atoms = (atoms[::6] @ get_symmetry_operators("C6")).reshape(-1, 3) - [0, 0, 30]
    rod = rng.uniform(
        [-10, -10, 5], [10, 10, 80], (1500, 3)
    )  # as many atoms as 23 base pairs scatter
    rod = rod[np.hypot(rod[:, 0], rod[:, 1]) < 10]
    states = [
        Density.from_atoms(positions, box_size, pixel_size)
        for positions in (atoms, np.vstack([atoms, rod]))
    ]
    labels, defoci = np.arange(count) % 2, np.linspace(15e3, 40e3, 8)[np.arange(count) * 8 // count]
    parameters = draw_views(rng, count, (50, 130)), box_size, pixel_size, 190, 0.1
    write_case(directory, rng, states, labels, *parameters, **format_ctf_columns(defoci))
    site = states[1].values - states[0].values
    site = site > site.max() / 2
    print_header(
        "method", "purity", "rod beyond 3σ", "defocus explained", "likelihood decreases", "CPU s"
    )
    common_options = (
        "--reference reference.mrc --low-pass 56 --symmetry C6 --view-tilt 50 130 --classes 2"
    )
    for method in (
        DAMPED_METHOD,
        f"{DAMPED_METHOD} --reconstruction wlsart",
        "gem",
        "white-noise",
        "mlf",
    ):
        run = run_classification(directory, f"{common_options} --method {method}")
        difference = np.subtract(*map(mrcfile.read, sorted(run.directory.glob("class_00[12].mrc"))))
        difference *= np.sign(difference[site].mean()) / difference.std()
        scores = (
            compute_purity(run.classes, labels),
            np.mean(difference[site] > 3),
            compute_defocus_variance_ratio(run.classes, defoci),
        )
        print_row(
            method,
            *(f"{value:.2f}" for value in scores),
            count_likelihood_decreases(run),
            round(run.cost["cpu_seconds"]),
        )


def classify_ribosome(directory: Path) -> None:
    """Figure 1: classify 20,000 70S ribosomes, 25 % of them ratcheted with a bound factor."""
    rng, count = np.random.default_rng(0), 20_000
    run_yardstick("cases.py", "ribosome", directory, "--count", 100)
    states = [Density(mrcfile.read(directory / f"truth/state_{number}.mrc")) for number in (1, 2)]
    is_bound = rng.random(count) < 0.25
    defoci = np.linspace(11e3, 38e3, 9)[np.arange(count) * 9 // count]
    parameters = draw_views(rng, count), 64, 5.6, 300, 0.1
    write_case(
        directory, rng, states, is_bound.astype(int), *parameters, **format_ctf_columns(defoci)
    )
    print_header(
        "method",
        "K",
        "sizes (%)",
        "purity",
        "F1 of the bound class",
        "likelihood decreases",
        "CPU s",
    )
    for method in ("mlf", "mlf-2007"):
        assignments = {}
        for class_count in (2, 4, 6):
            run = run_classification(
                directory,
                f"--reference reference.mrc --low-pass 80 --classes {class_count} "
                f"--method {method}",
            )
            assignments[class_count] = find_matching_class(run, is_bound)
            scores = (
                f"{value:.2f}"
                for value in (
                    compute_purity(run.classes, is_bound),
                    compute_f1(assignments[class_count], is_bound),
                )
            )
            print_row(
                method,
                class_count,
                format_percentages(get_class_fractions(run)),
                *scores,
                count_likelihood_decreases(run),
                round(run.cost["cpu_seconds"]),
            )
        for a, b in combinations(assignments, 2):
            print_row(
                method,
                f"{a} and {b}",
                f"bound classes overlap by {compute_f1(assignments[a], assignments[b]):.2f}",
            )


def compare_relion(directory: Path) -> None:
    print_header("method", "purity", "poses (degrees)", "CPU s", "times faster than RELION")
    result = run_yardstick("race.py", "ribosome", options="--method mlf-2007")
    scores = (result["ours"][name] for name in ("purity", "angular_error", "cpu_seconds"))
    print_row("mlf-2007", *scores, result["times_faster"])


if __name__ == "__main__":
    run_experiments(
        classify_phantoms,
        compare_gem,
        classify_mcm,
        classify_antigen,
        classify_ribosome,
        compare_relion,
    )
