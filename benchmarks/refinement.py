"""Gold-standard refinement: accuracy, honesty, agreement with RELION, and memory."""

from __future__ import annotations

import gzip
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import mrcfile
import numpy as np
from harness import (
    get_shared_path,
    measure_process,
    print_header,
    print_row,
    run_command,
    run_experiments,
    run_yardstick,
)

from scipion_mlf.algorithms.imaging.poses import (
    Poses,
    compute_rotation_cosines,
    draw_random_rotations,
)
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.simulated import write_simulated_particles
from scipion_mlf.report.summaries import format_resolution

SEED = int(os.environ.get("SEED", 1))
APOFERRITIN_OPTIONS = "--reference reference.mrc --symmetry O --diameter 140 --low-pass 30"


def run_refinement(directory: Path, arguments: str, name: str) -> dict[str, Any]:
    """Refine into `directory`/`name` on one thread, and return the report with its cost."""
    cost = run_command(f"refine {arguments} --threads 1 --out {name}", directory)
    return {**json.loads((directory / name / "report.json").read_text()), **cost}


def run_relion_postprocess(half_path: Path, mask_path: Path, pixel_size: float) -> float:
    """Return the resolution in Å that relion_postprocess gives. It finds the second half map."""
    command = (
        f"relion_postprocess --i {half_path} --mask {mask_path} --angpix {pixel_size} --o ./pp"
    )
    text = subprocess.check_output(command.split(), cwd=half_path.parent, text=True)
    return float(re.findall(r"FINAL RESOLUTION:\s+(\S+)", text)[0])


def copy_apoferritin(directory: Path) -> None:
    """Write the data set in float32, which RELION 3.1 needs."""
    source = get_shared_path("data/particles/apoferritin_empiar10026")
    (directory / "particles.star").write_bytes((source / "particles.star").read_bytes())
    write_mrc(directory / "particles.mrcs", mrcfile.read(source / "particles.mrcs"), 1.345)
    reference_path = directory / "reference.mrc"
    reference_path.write_bytes(gzip.decompress((source / "emd_2788.map.gz").read_bytes()))
    write_mrc(reference_path, mrcfile.read(reference_path), 1.345)


def refine_simulation(directory: Path) -> None:
    """The yardstick's `highres` from its 60 Å reference, against the true map and poses."""
    run_yardstick("realistic.py", "highres", directory, "--seed", SEED, "--threads", 1)
    arguments = "particles.star --reference reference.mrc --diameter 165"
    report = run_refinement(directory, arguments, "refined")
    run_command("reconstruct aligned.star --diameter 165 --threads 1 --out true", directory)
    refined, ideal = (
        run_yardstick("score_realistic.py", directory, directory / table, directory / volume)
        for table, volume in (
            ("refined/particles.star", "refined/map.mrc"),
            ("aligned.star", "true/map.mrc"),
        )
    )
    print_header("claimed Å", "true Å", "Å at the true poses", "pose error", "CPU s")
    figures = refined["resolution"][0], ideal["resolution"][0], refined["angular_error"][0]
    print_row(report["resolution"], *figures, round(report["cpu_seconds"]))


def refine_noise(directory: Path) -> None:
    """The apoferritin command on images of pure noise, with and without symmetry."""
    copy_apoferritin(directory)
    images = np.random.default_rng(SEED).standard_normal((483, 132, 132))
    write_mrc(directory / "particles.mrcs", images, 1.345)
    print_header("symmetry", "low-pass Å", "claimed")
    for symmetry, low_pass in ("O", 30), ("C1", 60):
        arguments = (
            f"particles.star {APOFERRITIN_OPTIONS} --symmetry {symmetry} --low-pass {low_pass}"
        )
        report = run_refinement(directory, arguments, symmetry)
        print_row(symmetry, low_pass, format_resolution(report))


def refine_real_particles(directory: Path) -> None:
    """Real images, with relion_postprocess on the same half maps and mask."""
    copy_apoferritin(directory)
    betagal = get_shared_path("data/particles/betagal_empiar10204")
    cases = {
        "apoferritin": f"particles.star {APOFERRITIN_OPTIONS}",
        "beta-galactosidase": f"{betagal}/particles_all.star --symmetry D2 --diameter 200 "
        f"--reference {betagal}/reconstruction_from_poses.mrc",
    }
    print_header("data", "particles", "outliers", "resolution", "relion_postprocess Å", "CPU s")
    for name, arguments in cases.items():
        report = run_refinement(directory, arguments, name)
        relion_resolution = run_relion_postprocess(
            directory / name / "map_half1.mrc", directory / name / "mask.mrc", report["pixel_size"]
        )
        counts, seconds = (report["particles"], report["outliers"]), round(report["cpu_seconds"])
        print_row(name, *counts, format_resolution(report), f"{relion_resolution:.2f}", seconds)


def compare_with_auto_refine(directory: Path) -> None:
    """RELION's auto-refine on the apoferritin images, to its end, measured in the same mask."""
    copy_apoferritin(directory)
    report = run_refinement(directory, f"particles.star {APOFERRITIN_OPTIONS}", "refined")
    command = (
        "mpirun --oversubscribe --bind-to none -n 3 relion_refine_mpi --i particles.star --o ./run "
        "--auto_refine --split_random_halves --ref reference.mrc --firstiter_cc --ini_high 30 "
        "--sym O --ctf --particle_diameter 140 --flatten_solvent --zero_mask --oversampling 1 "
        "--healpix_order 2 --auto_local_healpix_order 4 --offset_range 5 --offset_step 2 --norm "
        "--scale --low_resol_join_halves 40 --preread_images --dont_combine_weights_via_disc"
    )
    cost = measure_process(command.split(), directory)
    resolution = run_relion_postprocess(
        directory / "run_half1_class001_unfil.mrc", directory / "refined/mask.mrc", 1.345
    )
    print_header("program", "resolution Å", "CPU s")
    print_row("scipion-mlf", report["resolution"], round(report["cpu_seconds"]))
    print_row("RELION", f"{resolution:.2f}", round(cost["cpu_seconds"]))


def compare_regularizations(directory: Path) -> None:
    """The simulated membrane protein of states.py, with each kind of regularisation."""
    from states import simulate_membrane_protein

    rotations = simulate_membrane_protein(directory)
    print_header("regularisation", "resolution", "mean FSC", "pose error", "within 15°")
    for name in "adaptive", "uniform":
        options = f"--reference reference.mrc --diameter 140 --low-pass 30 --regularization {name}"
        report = run_refinement(directory, f"particles.star {options}", name)
        found = ParticleTable(directory / name).read_poses(1).rotations
        cosines = compute_rotation_cosines(found, rotations, np.eye(3)[None])
        errors = np.degrees(np.arccos(cosines.clip(-1, 1)))
        print_row(
            name,
            format_resolution(report),
            f"{np.mean(report['fsc']):.3f}",
            f"{np.median(errors):.1f}°",
            f"{np.mean(errors < 15):.0%}",
        )


def measure_large_box(directory: Path) -> None:
    """Peak memory at 400 px, in one iteration that is made to start at Nyquist."""
    rng, count, path = np.random.default_rng(SEED), 300, directory / "particles.star"
    phantom = GaussianPhantom.create_random_cluster(rng, np.zeros(3), 0.3, 12)
    phantom.sigma = 0.002
    poses = Poses(draw_random_rotations(rng, count), np.zeros((count, 2), np.float32))
    write_simulated_particles(path, rng, [phantom], np.zeros(count, int), poses, 400, 1, 0.1)
    ParticleTable(path).write_star(directory / "posed.star", poses, 1, {})
    arguments = "posed.star --diameter 300 --local-search 1 --low-pass 2 --iterations 1 --memory 16"
    report = run_refinement(directory, arguments, "refined")
    print_header("aligned to Å", "peak GB", "CPU s")
    gigabytes = report["megabytes"] * 2**20 / 1e9
    print_row(report["scoring_limit"], f"{gigabytes:.1f}", round(report["cpu_seconds"]))


if __name__ == "__main__":
    run_experiments(
        refine_simulation,
        refine_noise,
        refine_real_particles,
        compare_with_auto_refine,
        compare_regularizations,
        measure_large_box,
    )
