"""Image formation agrees with closed-form expressions and with SciPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from scipion_mlf.algorithms.backend.executor import Executor
from scipion_mlf.algorithms.data.diameter import measure_diameter
from scipion_mlf.algorithms.data.particles import ParticleSource
from scipion_mlf.algorithms.data.partition import assign_cv_folds
from scipion_mlf.algorithms.data.power_spectrum import estimate_total_power
from scipion_mlf.algorithms.imaging.backprojection import Backprojector
from scipion_mlf.algorithms.imaging.ctf import Ctf
from scipion_mlf.algorithms.imaging.fourier import (
    VolumeGrid,
    center_origin,
    get_fourier_sampling,
    get_max_shell,
    interpolate_onto_grid,
)
from scipion_mlf.algorithms.imaging.fsc import find_resolved_shell
from scipion_mlf.algorithms.imaging.point_groups import get_symmetry_operators
from scipion_mlf.algorithms.imaging.poses import (
    Poses,
    convert_eulers_to_rotations,
    convert_rotations_to_eulers,
    draw_random_rotations,
)
from scipion_mlf.algorithms.imaging.projection import Projector
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom, simulate_images

ANGLES = st.floats(-180, 180)


def create_particle_source(images, ctf, pixel_size, groups=None):
    zeros = np.zeros(len(images), int)
    return ParticleSource(
        images.shape[-1],
        pixel_size,
        lambda indices: images[indices].astype(np.float32),
        ctf,
        zeros if groups is None else groups,
        zeros,
        zeros,
        np.zeros((len(images), 2)),
        np.ones(len(images), np.float32),
    )


@given(st.integers(16, 41), st.integers(-7, 7), st.integers(-7, 7))
def test_delta_function_transforms_to_a_plane_wave(box_size, x, y):
    sampling = get_fourier_sampling(box_size, get_max_shell(box_size))
    image = np.zeros((1, box_size, box_size), np.float32)
    image[0, box_size // 2 + y, box_size // 2 + x] = 1
    wave = np.exp(-2j * np.pi * (np.array([x, y]) @ sampling.frequencies) / box_size)
    np.testing.assert_allclose(sampling.compute_fft(image)[0], wave, atol=1e-4)
    np.testing.assert_allclose(
        sampling.compute_shift_phases(np.array([[-x, -y]]))[0], wave, atol=1e-4
    )
    np.testing.assert_allclose(
        sampling.compute_fft(sampling.compute_inverse_fft(wave[None]))[0], wave, atol=1e-4
    )


@given(ANGLES, st.one_of(st.sampled_from([0, 180]), st.floats(0.1, 179.9)), ANGLES)
def test_euler_angles_match_scipy_zyz_and_round_trip(rot, tilt, psi):
    matrix = convert_eulers_to_rotations(np.array([rot, tilt, psi]))
    expected = Rotation.from_euler("ZYZ", [rot, tilt, psi], degrees=True).as_matrix()
    np.testing.assert_allclose(matrix, expected, atol=1e-6)
    np.testing.assert_allclose(
        convert_eulers_to_rotations(convert_rotations_to_eulers(matrix)), expected, atol=1e-4
    )


@pytest.mark.parametrize("box_size", [32, 41])
def test_slices_match_the_closed_form(rng, box_size):
    phantom = GaussianPhantom(GaussianPhantom.create_random_molecule(rng).centers, sigma=0.04)
    poses = Poses(draw_random_rotations(rng, 20), np.zeros((20, 2)))
    sampling = get_fourier_sampling(box_size, get_max_shell(box_size))
    maps = VolumeGrid.from_max_shell(sampling.max_shell, 3).resample_maps(
        phantom.render_volume(box_size)[None]
    )
    slices = Projector.from_maps(maps).extract_slices(np.zeros(20), poses.rotations, sampling)
    expected = phantom.compute_projection_spectra(poses, box_size)
    coefficients = np.s_[:, 1 : sampling.coefficient_count]
    assert np.linalg.norm((slices - expected)[coefficients]) < 0.02 * np.linalg.norm(
        expected[coefficients]
    )


def test_insertion_is_the_adjoint_of_slicing_for_any_thread_count(rng):
    grid = VolumeGrid(48, 3)
    sampling = get_fourier_sampling(64, 22)
    volume_indices = np.arange(10) % 2
    maps = rng.standard_normal((2, *grid.shape), np.float32)
    rotations = draw_random_rotations(rng, 10)
    values = (
        rng.standard_normal((10, 2 * len(sampling)), np.float32).view(np.complex64)
        * sampling.multiplicity
    )
    results = []
    for thread_count in (1, 3):
        backprojector = Backprojector(
            2, grid, sampling, get_symmetry_operators("C1"), Executor(thread_count)
        )
        backprojector.add_slices(volume_indices, rotations, values, np.abs(values))
        results.append(backprojector.collect_sums().numerator)
    np.testing.assert_array_equal(*results)
    slices = Projector(grid.compute_fft(maps), 1).extract_slices(
        volume_indices, rotations, sampling
    )
    volume_inner_product = np.sum(grid.compute_inverse_fft(results[0]) * maps) * grid.size**3
    assert volume_inner_product == pytest.approx(2 * np.vdot(slices, values).real, rel=1e-3)


def test_interpolation_onto_another_grid_preserves_the_map(rng):
    phantom = GaussianPhantom(GaussianPhantom.create_random_molecule(rng).centers, sigma=0.04)
    oversampled = np.pad(center_origin(phantom.render_volume(57)), ((3, 3), (0, 0), (8, 8)))
    expected = center_origin(phantom.render_volume(32)) * (32 / 57) ** 3
    np.testing.assert_allclose(
        interpolate_onto_grid(oversampled, 1 / 57, VolumeGrid(32, 3)),
        expected,
        atol=0.01 * expected.max(),
    )


def test_ctf_modulated_and_additive_noise_are_separated(rng):
    particle_count = 2000
    sampling = get_fourier_sampling(32, 15)
    groups = np.arange(2000) % 2
    defocus = rng.uniform(5e3, 4e4, particle_count)
    ctf = Ctf.from_optics(defocus, defocus, 0, 300, 2.7, 0.1)
    ice, detector = sampling.compute_fft(
        rng.standard_normal((2 * particle_count, 32, 32), np.float32)
    ).reshape(2, particle_count, -1)
    ice *= (
        ctf.evaluate_transfer(np.arange(particle_count), sampling, 3)
        * np.where(groups, 2, 1)[:, None]
    )
    noise = estimate_total_power(
        create_particle_source(sampling.compute_inverse_fft(ice + detector), ctf, 3, groups)
    )
    np.testing.assert_allclose(noise.additive_power[:, 7:] / 32**2, 1, rtol=0.1)
    np.testing.assert_allclose(
        noise.ctf_modulated_power[:, 7:].mean(axis=1) / 32**2, [1, 4], rtol=0.05
    )


@pytest.mark.parametrize("diameter", [0.35, 0.5, 0.65])
def test_measured_diameter_is_a_tight_upper_bound(rng, diameter):
    phantom = GaussianPhantom.create_random_cluster(rng, np.zeros(3), diameter / 2, 300)
    defocus = rng.uniform(8e3, 25e3, 400)
    ctf = Ctf.from_optics(defocus, defocus, 0, 300, 2.7, 0.1)
    spectra = phantom.compute_projection_spectra(
        Poses(draw_random_rotations(rng, 400), rng.normal(0, 1, (400, 2))), 48
    )
    measured = measure_diameter(
        create_particle_source(simulate_images(rng, spectra, ctf, 48, 6, 0.1), ctf, 6)
    )
    assert diameter <= measured <= diameter + 0.25  # shifts and the CTF blur the boundary


def test_copies_of_an_image_share_a_fold_and_input_half_sets_are_preserved(rng):
    image_ids = np.tile(np.arange(100), 3)
    half_sets = np.tile(rng.integers(2, size=100), 3)
    folds = assign_cv_folds(image_ids, half_sets, rng)
    assert (folds.reshape(3, 100) == folds[:100]).all()
    assert (folds // 2 == half_sets).all()
    assert set(folds) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("significance", "expected"),
    [
        ("1111110000", 5),
        ("1111100111000", 9),
        ("11111001000", 4),
        ("11110000111", 3),
        ("0000000", 0),
    ],
)
def test_resolved_shell_bridges_a_ctf_zero_but_ignores_isolated_shells(significance, expected):
    assert find_resolved_shell(np.array([flag == "1" for flag in significance])) == expected
