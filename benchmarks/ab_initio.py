"""Benchmark ab initio 3D classification: python benchmarks/ab_initio.py [EXPERIMENT ...]"""

import os
import subprocess
import sys
import time
from pathlib import Path

import mrcfile
import numpy as np
from harness import (
    Run,
    compute_purity,
    create_scipion_home,
    print_header,
    print_row,
    run_experiments,
    run_job,
    run_relion,
    run_yardstick,
)
from simulate import Density, draw_views, read_chains, write_case

import scipion_mlf
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, uncenter_origin
from scipion_mlf.algorithms.imaging.fsc import compute_fsc
from scipion_mlf.algorithms.imaging.masks import SoftMask
from scipion_mlf.algorithms.imaging.superposition import transform_map
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.tests.synthetic import superpose_onto

SEEDS = range(*map(int, os.environ.get("SEEDS", "0 5").split()))


def compute_aligned_fsc(estimate: np.ndarray, truth: np.ndarray, diameter: float) -> np.ndarray:
    """Return the FSC of two origin-first maps after superposing the better handedness."""
    grid = VolumeGrid.from_maps(truth)
    estimate, mask = grid.resample_maps(estimate), SoftMask(diameter).render_mask(grid)
    superposed_maps = (
        superpose_onto(transform_map(estimate, sign * np.eye(3)), truth, diameter)
        for sign in (1, -1)
    )
    return max(
        (compute_fsc(aligned * mask, truth * mask) for aligned in superposed_maps), key=np.sum
    )


def measure_resolution(directory: Path, path: Path) -> float:
    """Return the resolution in Å at which the FSC with the true map falls below 0.5."""
    with mrcfile.open(min(directory.glob("truth/state_*.mrc"))) as file:
        truth, box_size_angstrom = file.data.copy(), len(file.data) * float(file.voxel_size.x)
    diameter = float((directory / "diameter.txt").read_text()) / box_size_angstrom
    fsc = compute_aligned_fsc(
        uncenter_origin(mrcfile.read(path)), uncenter_origin(truth), diameter
    )[: len(truth) // 2]
    return box_size_angstrom / max(np.argmax(np.append(fsc, 0) < 0.5) - 1, 1)


def run_ab_initio(directory: Path, arguments: str) -> Run:
    return run_job(directory, f"classify3d particles.star {arguments}")


def summarize_run(directory: Path, run: Run) -> list[object]:
    best_map_path = run.directory / f"class_{run.report['best']:03d}.mrc"
    good_class_count = sum(not entry["junk"] for entry in run.report["classes"])
    return [
        good_class_count,
        f"{measure_resolution(directory, best_map_path):.1f}",
        round(run.cost["cpu_seconds"]),
    ]


COLUMNS = "seed", "good classes", "FSC 0.5 (Å)", "CPU s"


def reconstruct_betagal(directory: Path) -> None:
    """Reconstruct from all 2,374 experimental particles, with D2 symmetry for odd seeds."""
    run_yardstick("experimental.py", "betagal", directory)
    print_header(*COLUMNS)
    for seed in SEEDS:
        run = run_ab_initio(
            directory, f"--classes 1 --seed {seed} --symmetry {('C1', 'D2')[seed % 2]}"
        )
        print_row(seed, *summarize_run(directory, run))


def reconstruct_single_state(directory: Path) -> None:
    """Reconstruct a different asymmetric complex for each seed."""
    print_header(*COLUMNS)
    for seed in SEEDS:
        run_yardstick("cases.py", "single", directory, "--seed", seed)
        print_row(seed, *summarize_run(directory, run_ab_initio(directory, "--classes 1")))


def compare_relion(directory: Path) -> None:
    """Run RELION's initial model job in C1; $RELION must be a version 5 relion_refine."""
    run_yardstick("experimental.py", "betagal", directory)
    arguments = (
        "--cpu --K 1 --particle_diameter 200 --oversampling 1 --offset_step 2 --grad "
        "--denovo_3dref --iter 200 --sym C1 --pad 1 --tau2_fudge 4 --healpix_order 1 "
        "--offset_range 6 --auto_sampling"
    )
    seconds, classes_by_iteration = run_relion(
        directory, f"{arguments} --grad_write_iter 10", cpu_timeout=900
    )
    last_map_path = directory / f"relion/run_it{max(classes_by_iteration):03d}_class001.mrc"
    print_header("iterations of 200", *COLUMNS[2:])
    print_row(
        max(classes_by_iteration),
        f"{measure_resolution(directory, last_map_path):.1f}",
        round(seconds),
    )


def run_streaming_workflow(directory: Path) -> None:
    """Stream four STAR files through the workflow template; kill and resume its 2D run once."""
    create_scipion_home(directory)
    import psutil
    from pyworkflow.project import Manager
    from pyworkflow.protocol import MODE_RESUME

    from scipion_mlf.tests.project import wait_until

    run_yardstick("experimental.py", "betagal", directory)
    blocks, start_time = read_star(directory / "particles.star"), time.perf_counter()
    batches = iter(
        enumerate(np.array_split(np.arange(len(blocks["particles"])), [1000, 1300, 1900]))
    )

    def write_next_batch() -> None:
        number, particle_indices = next(batches)
        write_star(
            directory / f"batch_{number}.star",
            {**blocks, "particles": blocks["particles"][particle_indices]},
        )

    def wait_for_particles(count: int) -> None:
        wait_until(
            project, [protocol_2d], lambda run: len(getattr(run, "outputParticles", ())) >= count
        )

    write_next_batch()
    template = Path(scipion_mlf.__file__).parent / "templates/picks_to_maps.json.template"
    arguments = [
        "template",
        template,
        "project_name=streaming",
        "--nogui",
        f"particles={directory}/batch_*.star",
    ]
    subprocess.run(
        [sys.executable, "-m", "scipion", *arguments], stdout=subprocess.DEVNULL, check=True
    )
    time.sleep(20)  # Scipion fails a run that is polled before it is scheduled
    project = Manager().loadProject("streaming")
    _, protocol_2d, protocol_3d = sorted(project.getRuns(), key=lambda run: run.getObjId())
    wait_for_particles(1000)
    write_next_batch()
    wait_for_particles(1300)
    write_next_batch()
    wait_until(
        project,
        [protocol_2d],
        lambda run: any(Path(run._getExtraPath()).glob("*/classes_1900/ch*")),
    )
    for process in [
        psutil.Process(protocol_2d.getPid()),
        *psutil.Process(protocol_2d.getPid()).children(True),
    ]:
        process.kill()
    wait_until(project, [protocol_2d], lambda run: project.checkPid(run) or run.isFailed())
    write_next_batch()
    (directory / "finished").touch()
    protocol_2d.runMode.set(MODE_RESUME)
    project.launchProtocol(protocol_2d)
    time.sleep(20)  # otherwise Scipion reads the stale PID and fails the run
    wait_until(project, [protocol_2d, protocol_3d], timeout_seconds=1800)
    assert protocol_2d.isFinished(), protocol_2d.getErrorMessage()
    resolution = measure_resolution(directory, Path(protocol_3d.outputBestVolume.getFileName()))
    print_header("good picks", "3D classes", "FSC 0.5 (Å)", "s")
    sizes = len(protocol_2d.outputGoodParticles), len(protocol_3d.outputVolumes)
    print_row(*sizes, f"{resolution:.1f}", round(time.perf_counter() - start_time))


def write_mixture(directory: Path, seed: int) -> np.ndarray:
    """Write 4,000 images of 64 pixels at an SNR of 0.1: GroEL, ribosomes and 10 % empty."""
    rng, states = np.random.default_rng(seed), []
    for name, chain_prefixes in ("groel_apo_1gr5.pdb.gz", ""), ("70S_trna_4v5d.cif.gz", "AB"):
        chains = [
            atoms
            for chain, atoms in read_chains(name).items()
            if not chain_prefixes or chain[0] in chain_prefixes
        ]
        atoms = np.concatenate(chains)
        states.append(Density.from_atoms(atoms - atoms.mean(axis=0), 64, 5.6))
    states.append(Density(0 * states[0].values))
    labels = rng.choice(3, 4000, p=[0.45, 0.45, 0.1])
    write_case(directory, rng, states, labels, draw_views(rng, len(labels)), 64, 5.6, 290, 0.1)
    return labels


def classify_mixture(directory: Path) -> None:
    """Separate GroEL from ribosomes, with an automatic class count for even seeds."""
    print_header("seed", "--classes", "good classes", "purity", "CPU s")
    for seed in SEEDS:
        labels, class_count = write_mixture(directory, seed), ("auto", 2)[seed % 2]
        run = run_ab_initio(directory, f"--classes {class_count}")
        good_class_count = sum(not entry["junk"] for entry in run.report["classes"])
        print_row(
            seed,
            class_count,
            good_class_count,
            f"{compute_purity(run.classes, labels):.3f}",
            round(run.cost["cpu_seconds"]),
        )


if __name__ == "__main__":
    run_experiments(
        reconstruct_betagal,
        reconstruct_single_state,
        classify_mixture,
        compare_relion,
        run_streaming_workflow,
    )
