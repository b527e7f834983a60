"""Benchmark occupancy at true poses: python benchmarks/occupancy.py [EXPERIMENT ...]"""

import json
import os
import shutil
from pathlib import Path
from tempfile import mkdtemp

import mrcfile
import numpy as np
from harness import (
    get_shared_path,
    print_header,
    print_row,
    run_command,
    run_experiments,
    run_relion,
)
from scipy import ndimage
from simulate import Density, draw_views, read_chains, write_case

from scipion_mlf.algorithms.data.common_grid import ImageGrid
from scipion_mlf.algorithms.imaging.fourier import (
    VolumeGrid,
    center_origin,
    get_fourier_sampling,
    get_max_shell,
    uncenter_origin,
)
from scipion_mlf.algorithms.imaging.masks import create_sphere_union_mask
from scipion_mlf.algorithms.imaging.point_groups import get_symmetry_operators
from scipion_mlf.algorithms.imaging.poses import draw_random_rotations
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.stacks import ImageStacks
from scipion_mlf.io.star import write_star
from scipion_mlf.tests.synthetic import PartiallyOccupiedPhantom

BOX_SIZE, PIXEL_SIZE, PARTICLE_COUNT, SNR = 64, 4.0, int(os.environ.get("COUNT", 20_000)), 0.1
SEEDS = range(*map(int, os.environ.get("SEEDS", "0 12").split()))


def create_ligand(rng, body: np.ndarray, pixel_size: float, group: np.ndarray, fraction: float):
    """Return a surface ligand with `fraction` of the body's mass, and its spherical mask."""
    is_body = body > 0.25 * body.max()
    radius = np.cbrt(fraction * is_body.sum() * 3 / (4 * np.pi))
    blurred = ndimage.gaussian_filter(body, radius / 2)
    while True:
        ray = (
            np.arange(0.42 * BOX_SIZE - radius, 0, -0.5)[:, None]
            * draw_random_rotations(rng, 1)[0, 0]
        )
        is_inside = (
            ndimage.map_coordinates(blurred, ray.T[::-1] + BOX_SIZE // 2) > 0.1 * blurred.max()
        )
        center = ray[is_inside.argmax()] if is_inside.any() else np.zeros(3)
        if np.linalg.norm(center @ group[1:] - center, axis=1).min() > 3.5 * radius:
            break
    atoms = np.concatenate(list(read_chains("groel_groes_1gru.pdb.gz").values()))
    atoms = (atoms - rng.choice(atoms)) @ draw_random_rotations(rng, 1)[0]
    atoms = atoms[np.linalg.norm(atoms, axis=1) < 1.15 * radius * pixel_size] + center * pixel_size
    ligand = Density.from_atoms(atoms, BOX_SIZE, pixel_size).values
    mask = create_sphere_union_mask(
        center[None] / BOX_SIZE, (1.15 * radius + 2) / BOX_SIZE, VolumeGrid(BOX_SIZE, 3)
    )
    return Density(ligand * fraction * body[is_body].sum() / ligand.sum()), center_origin(mask)


def load_symmetric_body(symmetry: str) -> Density:
    """Return beta-galactosidase for D2, or GroEL-GroES for C7."""
    if symmetry == "D2":
        values = mrcfile.read(get_shared_path("data/maps/betagal_100px.mrc"))
        return Density(
            center_origin(VolumeGrid(BOX_SIZE, 3).resample_maps(uncenter_origin(values)))
        )
    atoms = np.concatenate(list(read_chains("groel_groes_1gru.pdb.gz").values()))
    atoms -= atoms.mean(axis=0)
    eigenvalues, axes = np.linalg.eigh(atoms.T @ atoms)
    atoms = atoms @ axes[:, np.argsort(np.abs(eigenvalues - np.median(eigenvalues)))]
    return Density.from_atoms(
        (atoms @ get_symmetry_operators("C7")).reshape(-1, 3), BOX_SIZE, PIXEL_SIZE
    )


def simulate_sites(
    directory: Path, seed: int, symmetry: str, occupancy: float, site_correlation: float = 0
):
    """Write a case, and return the mask (N, site count) of occupied sites."""
    rng = np.random.default_rng(seed)
    group = get_symmetry_operators(symmetry)
    body = load_symmetric_body(symmetry)
    ligand, mask = create_ligand(rng, body.values, PIXEL_SIZE, group, 0.01)
    probability = np.full((PARTICLE_COUNT, 1), occupancy)
    if site_correlation:
        probability = rng.beta(
            *(1 / site_correlation - 1) * np.array([occupancy, 1 - occupancy]), (PARTICLE_COUNT, 1)
        )
    is_occupied = rng.random((PARTICLE_COUNT, len(group))) < probability
    specimen = [PartiallyOccupiedPhantom(body, ligand, group, is_occupied)]
    poses = write_case(
        directory,
        rng,
        specimen,
        np.zeros(PARTICLE_COUNT, int),
        draw_views(rng, PARTICLE_COUNT),
        BOX_SIZE,
        PIXEL_SIZE,
        220,
        SNR,
    )
    ParticleTable(directory / "particles.star").write_star(
        directory / "aligned.star", poses, PIXEL_SIZE, {}
    )
    write_mrc(directory / "site.mrc", mask, PIXEL_SIZE)
    return is_occupied


def add_simulated_ligands(
    directory: Path, seed: int, occupancy: float, fraction: float
) -> np.ndarray:
    """Add ligands to the aligned experimental images; return the mask of occupied sites."""
    rng, group = np.random.default_rng(seed), get_symmetry_operators("D2")
    source = get_shared_path("data/particles/betagal_empiar10204")
    table = ParticleTable(source / "particles_with_poses.star")
    body = mrcfile.read(source / "reconstruction_from_poses.mrc")
    pixel_size = table.get_min_pixel_size()
    grid = VolumeGrid(BOX_SIZE, 3)
    sampling = get_fourier_sampling(BOX_SIZE, get_max_shell(BOX_SIZE))
    body = center_origin(grid.apply_low_pass(uncenter_origin(body), BOX_SIZE * pixel_size / 15))
    ligand, mask = create_ligand(rng, body, pixel_size, group, fraction)
    is_occupied, poses = rng.random((len(table), 4)) < occupancy, table.read_poses(pixel_size)
    specimen = PartiallyOccupiedPhantom(Density(body), ligand, group, is_occupied)
    ctf = table.read_ctf().evaluate_transfer(np.arange(len(table)), sampling, pixel_size)
    images = ImageStacks(table.columns).read_images(np.arange(len(table)))
    model = sampling.compute_inverse_fft(
        specimen.body.compute_projection_spectra(poses, BOX_SIZE) * ctf
    )
    images += (
        sampling.compute_inverse_fft(specimen.compute_ligand_spectra(poses, BOX_SIZE) * ctf)
        * np.sum(model * images)
        / np.sum(model**2)
    )
    write_mrc(directory / "particles.mrcs", images, pixel_size)
    table.with_images(directory / "particles.mrcs", ImageGrid(BOX_SIZE, pixel_size)).write_star(
        directory / "aligned.star", None, pixel_size, {}
    )
    write_mrc(directory / "site.mrc", mask, pixel_size)
    return is_occupied


def run_occupancy(directory: Path, symmetry: str, arguments: str = "--subparticles none"):
    output_directory = Path(mkdtemp(dir=directory))
    job = (
        f"occupancy aligned.star --focus site.mrc --symmetry {symmetry} "
        f"--threads 1 --out {output_directory}"
    )
    cost = run_command(f"{job} {arguments}", directory)
    return output_directory, json.loads((output_directory / "report.json").read_text()), cost


COLUMNS = (
    "true %",
    "estimated %",
    "interval",
    "separation",
    "correlation",
    "excess",
    "control excess",
    "s",
)


def format_cells(is_occupied: np.ndarray, report: dict, cost: dict) -> list[object]:
    estimates = ["no variation", "", "", ""]
    if report["varies"]:
        estimates = [
            f"{100 * report['occupancy']:.1f}",
            "{:.1f} to {:.1f}".format(*np.multiply(100, report["interval"])),
            f"{report['separation']:.1f}",
            f"{report['correlation']:.2f} ± {report['correlation_error']:.2f} {report['binding']}",
        ]
    excess = [entry and f"{entry['excess']:.3f}" for entry in (report, report["decoy"])]
    return [f"{100 * is_occupied.mean():.1f}", *estimates, *excess, round(cost["seconds"])]


def estimate_independent_sites(directory: Path) -> None:
    """Estimate occupancy; the seed selects the ligand, site, symmetry and true value."""
    print_header("seed", "symmetry", *COLUMNS)
    for seed in SEEDS:
        symmetry, occupancy = ("D2", "C7")[seed % 2], (0.1, 0.3, 0.7)[seed % 3]
        is_occupied = simulate_sites(directory, seed, symmetry, occupancy)
        print_row(
            seed, symmetry, *format_cells(is_occupied, *run_occupancy(directory, symmetry)[1:])
        )


def compare_relion(directory: Path) -> None:
    """Compare with RELION's focused classification of 2,500 D2 particles at 30 % occupancy."""
    is_occupied = simulate_sites(directory, 0, "D2", 0.3)
    print_header("program", "particles", "true %", "estimated %", "site accuracy", "CPU s")
    table = ParticleTable(directory / "aligned.star")
    for count in PARTICLE_COUNT, 2500:
        blocks = {**table.blocks, "particles": table.blocks["particles"][np.arange(count)]}
        write_star(directory / "aligned.star", blocks)
        output_directory, report, cost = run_occupancy(directory, "D2", "")
        truth = is_occupied[:count]
        accuracy = np.mean((np.load(output_directory / "sites.npy") > 0.5) == truth)
        percentages = (
            f"{100 * value:.1f}" for value in (truth.mean(), report["occupancy"], accuracy)
        )
        print_row("scipion-mlf", count, *percentages, round(cost["cpu_seconds"]))
    shutil.copy(output_directory / "map.mrc", directory)
    copies = ParticleTable(directory / "aligned.star").expand_symmetry(get_symmetry_operators("D2"))
    copies.write_star(directory / "copies.star", None, PIXEL_SIZE, {})
    for tau2_fudge in 4, 20, 100:
        arguments = (
            f"--ref map.mrc --K 2 --iter 25 --tau2_fudge {tau2_fudge} --skip_align "
            "--solvent_mask site.mrc --ini_high 20 --particle_diameter 220 --dont_check_norm"
        )
        seconds, classes = run_relion(directory, arguments, "copies.star")
        predicted = max(
            (classes[25] == n for n in (1, 2)), key=lambda mask: np.mean(mask == truth.ravel())
        )
        fractions = truth.mean(), predicted.mean(), np.mean(predicted == truth.ravel())
        percentages = (f"{100 * value:.1f}" for value in fractions)
        print_row(f"RELION, T = {tau2_fudge}", count, *percentages, round(seconds))


def estimate_cooperative_sites(directory: Path) -> None:
    """Estimate occupancy when the sites of a particle have a correlation of 0.3."""
    print_header("symmetry", *COLUMNS)
    for symmetry in ("D2", "C7"):
        is_occupied = simulate_sites(directory, SEEDS[0], symmetry, 0.3, site_correlation=0.3)
        print_row(symmetry, *format_cells(is_occupied, *run_occupancy(directory, symmetry)[1:]))


def estimate_spiked_sites(directory: Path) -> None:
    """Estimate a simulated ligand's occupancy in 1,492 beta-galactosidase images."""
    print_header("seed", "ligand's mass", *COLUMNS)
    for seed in SEEDS:
        for fraction, occupancy in (0.02, (0.3, 0.5, 0.7)[seed % 3]), (0.02, 0):
            is_occupied = add_simulated_ligands(directory, seed, occupancy, fraction)
            print_row(
                seed,
                f"{fraction:.0%}",
                *format_cells(is_occupied, *run_occupancy(directory, "D2")[1:]),
            )


if __name__ == "__main__":
    run_experiments(
        estimate_independent_sites,
        compare_relion,
        estimate_cooperative_sites,
        estimate_spiked_sites,
    )
