"""Time a protocol's input and output conversion: python benchmarks/conversion.py"""

import time
from pathlib import Path

import numpy as np
from harness import create_scipion_home, print_header, print_row, run_experiments

PARTICLE_COUNT, CLASS_COUNT, BOX_SIZE = 100_000, 4, 16


def time_conversion(directory: Path) -> None:
    """Convert 100,000 particles for a 3D classification, and its four classes back."""
    create_scipion_home(directory)
    from pwem.objects import SetOfClasses3D, SetOfParticles

    from scipion_mlf.algorithms.imaging.poses import Poses, draw_random_rotations
    from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
    from scipion_mlf.io.particles import ParticleTable
    from scipion_mlf.io.simulated import write_simulated_particles
    from scipion_mlf.io.table import format_column
    from scipion_mlf.sets.inputs import write_particles
    from scipion_mlf.sets.outputs import fill_classes, fill_members, fill_particles

    rng, star_path = np.random.default_rng(0), directory / "simulated.star"
    poses = Poses(
        draw_random_rotations(rng, PARTICLE_COUNT), np.zeros((PARTICLE_COUNT, 2), np.float32)
    )
    phantom = GaussianPhantom.create_random_cluster(rng, np.zeros(3), 0.1, 2)
    write_simulated_particles(
        star_path, rng, [phantom], np.zeros(PARTICLE_COUNT, int), poses, BOX_SIZE, 5.0, 0.1
    )
    particles = SetOfParticles(filename=str(directory / "particles.sqlite"))
    fill_particles(particles, ParticleTable(star_path))
    particles.write()

    start_time = time.perf_counter()
    write_particles(particles, directory / "input.star")
    input_seconds = time.perf_counter() - start_time

    results = {
        "rlnClassNumber": format_column(rng.integers(CLASS_COUNT, size=PARTICLE_COUNT) + 1, "d"),
        "mlfClassProbability": format_column(rng.uniform(0.8, 1, PARTICLE_COUNT)),
    }
    ParticleTable(directory / "input.star").write_star(
        directory / "output.star", poses, 5.0, results
    )
    start_time, class_numbers = time.perf_counter(), range(1, CLASS_COUNT + 1)
    classes = SetOfClasses3D(filename=str(directory / "classes.sqlite"))
    classes.setImages(particles)
    fill_classes(
        classes, directory / "output.star", lambda class_item: class_item.setAlignmentProj()
    )
    for name, numbers, min_probability in (
        ("good", class_numbers, 0),
        ("confident", class_numbers, 0.9),
        ("best", [1], 0),
    ):
        fill_members(
            SetOfParticles(filename=str(directory / name)), classes, numbers, min_probability
        )
    output_seconds = time.perf_counter() - start_time
    print_header("in, s", "out, s", "both, s")
    print_row(
        *(
            f"{seconds:.1f}"
            for seconds in (input_seconds, output_seconds, input_seconds + output_seconds)
        )
    )


if __name__ == "__main__":
    run_experiments(time_conversion)
