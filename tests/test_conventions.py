"""The conventions of docs/conventions.md agree with RELION's programs and their output."""

import re
import shutil
from dataclasses import replace
from itertools import product

import mrcfile
import numpy as np
import pytest
from helpers import read_class_numbers, read_result_poses, write_variant

import scipion_mlf
from scipion_mlf.algorithms.em.config import EMConfig
from scipion_mlf.algorithms.em.e_step import run_e_step
from scipion_mlf.algorithms.em.initialization import initialize_from_references
from scipion_mlf.algorithms.em.pose_space import PoseSpace3D
from scipion_mlf.algorithms.em.search.strategies import CoarseToFineSearch
from scipion_mlf.algorithms.em.state import ParticleEstimates
from scipion_mlf.algorithms.imaging.fourier import (
    VolumeGrid,
    get_fourier_sampling,
    interpolate_onto_grid,
    uncenter_origin,
)
from scipion_mlf.algorithms.imaging.masks import SoftMask
from scipion_mlf.algorithms.imaging.point_groups import get_symmetry_operators
from scipion_mlf.algorithms.imaging.poses import compute_rotation_cosines
from scipion_mlf.algorithms.imaging.projection import Projector
from scipion_mlf.io.alignments import format_pose_columns
from scipion_mlf.io.images import read_map
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.jobs.context import open_job
from scipion_mlf.options import ParticleOptions
from scipion_mlf.tests.synthetic import compute_correlation


# The unsuffixed 64-pixel set is excluded: its source map is offset by half a voxel from this one.
@pytest.mark.parametrize(
    ("box_size", "suffix"), [(65, ""), *product([64, 65], ["_centered", "_shifted"])]
)
def test_poses_of_relion_projections_are_recovered(shared_data, tmp_path, box_size, suffix):
    star_path = shared_data / f"formats/relion_projections/rln_proj_{box_size}{suffix}.star"
    with open_job(star_path, ParticleOptions(pixel_size=1), tmp_path, 58) as (data, resources, _):
        true_poses = data.table.read_poses(1)
        particle_count = len(data.particles)
        particles = replace(data.particles, origins=np.zeros((particle_count, 2), np.float32))
        pose_space = PoseSpace3D(get_symmetry_operators("C1"))
        groups = np.zeros(particle_count, int)
        config = EMConfig(data.total_power, pose_space, SoftMask(data.diameter), 1, groups, 20, 0)
        inputs = particles, config, resources.executor
        source = read_map(shared_data / "maps/ribosome_70s_65px.mrc")[0]
        volume = uncenter_origin(interpolate_onto_grid(source, 1 / 65, VolumeGrid(box_size, 3)))[
            None
        ]
        model = initialize_from_references(*inputs, volume, 20)[0]
        estimates = ParticleEstimates.from_particles(particles, 1)
        for iteration in (1, 2):
            estimates, _ = run_e_step(
                *inputs,
                model,
                CoarseToFineSearch(iteration),
                estimates,
                np.arange(particle_count),
                iteration,
            )
    cosines = compute_rotation_cosines(
        estimates.poses.rotations, true_poses.rotations, pose_space.symmetry
    )
    assert np.degrees(np.arccos(cosines.clip(-1, 1))).max() < 1
    # relion_project, unlike RELION's other programs, centres an odd box one pixel past box // 2.
    np.testing.assert_allclose(estimates.poses.origins + box_size % 2, true_poses.origins, atol=0.2)


def test_forward_model_matches_relion_project(run_relion, mixture, tmp_path, rng):
    """Check angles, origins, astigmatism, phase shift, envelope and intensity scale together."""
    optics = {"rlnDefocusU": rng.uniform(2e4, 3e4, 600), "rlnPhaseShift": rng.uniform(0, 120, 600)}
    poses = format_pose_columns(mixture.poses, mixture.pixel_size)
    star_path = write_variant(mixture, tmp_path, rlnCtfBfactor=[300] * 600, **optics, **poses)
    arguments = f"--i {mixture.reference} --angpix {mixture.pixel_size} --ang particles.star"
    run_relion(f"relion_project {arguments} --ctf --o projections", tmp_path)
    sampling, particle_indices = get_fourier_sampling(32, 12), np.arange(600)
    expected = sampling.compute_fft(mrcfile.read(tmp_path / "projections.mrcs"))
    actual = Projector.from_maps(uncenter_origin(mixture.render_volume())[None]).extract_slices(
        0 * particle_indices, mixture.poses.rotations, sampling
    )
    actual *= sampling.compute_shift_phases(mixture.poses.origins) * ParticleTable(
        star_path
    ).read_ctf().evaluate_transfer(particle_indices, sampling, mixture.pixel_size)
    assert np.linalg.norm(
        (actual - expected)[:, 1 : sampling.coefficient_count]
    ) < 0.03 * np.linalg.norm(expected[:, 1 : sampling.coefficient_count])


def test_relion_reconstructs_the_class_map_from_the_output_table(
    run_relion, mixture, finished_run, tmp_path
):
    shutil.copy(mixture.star.with_suffix(".mrcs"), tmp_path)
    run_relion(
        f"relion_reconstruct --i {finished_run}/particles.star --class 2 --ctf --o relion.mrc",
        tmp_path,
    )
    relion_map = VolumeGrid(32, 3).apply_low_pass(mrcfile.read(tmp_path / "relion.mrc"), 10)
    class_map = VolumeGrid(32, 3).apply_low_pass(mrcfile.read(finished_run / "class_002.mrc"), 10)
    state = np.bincount(mixture.labels[read_class_numbers(finished_run) == 2]).argmax()
    assert compute_correlation(relion_map, class_map) > 0.98
    assert (
        compute_correlation(
            relion_map, VolumeGrid(32, 3).apply_low_pass(mixture.render_volume(state), 10)
        )
        > 0.95
    )


def test_relion_applies_the_output_2d_poses(run_relion, tmp_path, mixture):
    shutil.copy(mixture.star.with_suffix(".mrcs"), tmp_path)
    scipion_mlf.classify2d(mixture.star, tmp_path / "out", classes=4, ignore_ctf=True)
    run_relion(
        "relion_stack_create --i out/particles.star --o aligned --apply_transformation", tmp_path
    )
    aligned, averages = (
        mrcfile.read(tmp_path / name) for name in ("aligned.mrcs", "out/classes.mrcs")
    )
    assert np.abs(read_result_poses(tmp_path / "out").origins).mean() > 0.5
    for number, average in enumerate(averages[:4], 1):  # excludes the outlier class
        mean = aligned[read_class_numbers(tmp_path / "out") == number].mean(axis=0)
        assert compute_correlation(mean[5:-5, 5:-5], average[5:-5, 5:-5]) > 0.95


@pytest.mark.parametrize("name", ["C7", "D2", "D3", "T", "O", "I", "I1", "I2", "I3", "I4"])
def test_point_groups_match_relion(run_relion, tmp_path, name):
    output = run_relion(f"relion_refine --sym {name} --print_symmetry_ops", tmp_path)
    blocks = re.findall(r"R\(\d+\)=([-+.\de\s]+)", output)
    expected = np.array([block.split()[:9] for block in blocks], float).reshape(-1, 1, 9)
    distances = np.abs(expected - get_symmetry_operators(name).reshape(-1, 9)).max(axis=2)
    assert distances.shape[0] == distances.shape[1]
    assert distances.min(axis=0).max() < 1e-3


def test_experimental_particles_reconstruct_to_the_reference_map(shared_data, tmp_path):
    source = shared_data / "particles/betagal_empiar10204"
    report = scipion_mlf.reconstruct(source / "particles_with_poses.star", tmp_path, symmetry="D2")
    actual, expected = (
        VolumeGrid(64, 3).apply_low_pass(mrcfile.read(path), 22)[8:-8, 8:-8, 8:-8]
        for path in (tmp_path / "map.mrc", source / "reconstruction_from_poses.mrc")
    )
    assert compute_correlation(actual, expected) > 0.9
    assert report["resolution"] < 8
    assert report["given_halves"]
