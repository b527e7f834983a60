"""MLF2D recovers the ground truth of synthetic data."""

import mrcfile
import numpy as np
import pytest
from helpers import read_class_numbers, read_dataset_images, read_result_poses, write_variant

import scipion_mlf
from scipion_mlf.algorithms.imaging.fourier import get_fourier_sampling
from scipion_mlf.algorithms.imaging.masks import compute_pixel_radii
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.tests.synthetic import (
    DIAMETER,
    compute_correlation,
    create_two_states,
    draw_top_views,
    simulate_dataset,
)


def create_ring(subunit_count):
    angles = 2 * np.pi * np.arange(subunit_count) / subunit_count
    return GaussianPhantom(
        0.25 * np.stack([np.cos(angles), np.sin(angles), 0 * angles], axis=1), 0.045
    )


def test_sixfold_and_sevenfold_rings_are_separated(tmp_path, rng):
    """Reproduce the experiment of Scheres et al. (2007), figure 4."""
    dataset = simulate_dataset(
        tmp_path,
        rng,
        [create_ring(6), create_ring(7)],
        1000,
        snr=0.05,
        rotations=draw_top_views(rng, 1000),
    )
    report = scipion_mlf.classify2d(dataset.star, tmp_path / "out", classes=2)
    purity = dataset.compute_purity(read_class_numbers(tmp_path / "out"))
    assert purity > 0.85
    assert report["confidence"] == pytest.approx(purity, abs=0.04)


@pytest.mark.parametrize("box_size", [32, 45])
def test_mirrored_images_are_aligned_to_one_class(tmp_path, rng, box_size):
    views = draw_top_views(rng, 300, mirrored=True)
    dataset = simulate_dataset(
        tmp_path, rng, [GaussianPhantom.create_random_molecule(rng)], 300, box_size, rotations=views
    )
    scipion_mlf.classify2d(
        dataset.star, tmp_path / "out", classes=1, mirrors=True, diameter=DIAMETER
    )
    # The average has an arbitrary rotation and handedness, which all particles must share.
    frames = read_result_poses(tmp_path / "out").rotations @ views.swapaxes(1, 2)
    assert np.mean(np.linalg.norm(frames - np.median(frames, axis=0), axis=(1, 2)) < 0.2) > 0.95


def test_mirrored_images_form_two_classes_without_the_mirrors_option(tmp_path, rng):
    views = draw_top_views(rng, 400, mirrored=True)
    dataset = simulate_dataset(
        tmp_path, rng, [GaussianPhantom.create_random_molecule(rng)], 400, rotations=views
    )
    dataset.labels = np.arange(400) % 2
    scipion_mlf.classify2d(dataset.star, tmp_path / "out", classes=2, diameter=DIAMETER)
    assert dataset.compute_purity(read_class_numbers(tmp_path / "out")) > 0.97


def test_average_of_off_center_particles_is_centered(tmp_path, rng):
    off_center = GaussianPhantom(
        0.6 * GaussianPhantom.create_random_molecule(rng).centers + [0.12, 0, 0], 0.02
    )
    dataset = simulate_dataset(
        tmp_path, rng, [off_center], 300, 48, rotations=draw_top_views(rng, 300)
    )
    scipion_mlf.classify2d(dataset.star, tmp_path / "out", classes=1, diameter=DIAMETER)
    average = mrcfile.read(tmp_path / "out/classes.mrcs").squeeze()
    mass = np.where(average > 0.15 * average.max(), average, 0)
    assert np.abs(np.sum((np.indices(mass.shape) - 24) * mass, axis=(1, 2)) / mass.sum()).max() < 1


def test_many_classes_do_not_collapse_and_each_contains_one_view(tmp_path, rng):
    dataset = simulate_dataset(
        tmp_path, rng, [GaussianPhantom.create_random_molecule(rng)], 1500, snr=0.2
    )
    report = scipion_mlf.classify2d(dataset.star, tmp_path / "out", classes=20, mirrors=True)
    assert max(entry["share"] for entry in report["classes"]) < 0.15
    classes = read_class_numbers(tmp_path / "out")
    view_directions = dataset.poses.rotations[:, :, 2]
    is_same_class = np.triu(classes[:, None] == classes, 1)
    assert (
        np.degrees(
            np.median(
                np.arccos(np.abs(view_directions @ view_directions.T)[is_same_class].clip(0, 1))
            )
        )
        < 22
    )


def test_references_determine_class_order_and_orientation(tmp_path, rng):
    states = [create_ring(5), create_ring(3)]
    dataset = simulate_dataset(tmp_path, rng, states, 200, rotations=draw_top_views(rng, 200))
    references = np.array([dataset.render_volume(state).sum(axis=0) for state in (0, 1)])
    write_mrc(tmp_path / "references.mrcs", references, dataset.pixel_size)
    scipion_mlf.classify2d(dataset.star, tmp_path / "out", reference=tmp_path / "references.mrcs")
    np.testing.assert_array_equal(read_class_numbers(tmp_path / "out"), dataset.labels + 1)
    is_inside = compute_pixel_radii(32) < 13
    assert (
        compute_correlation(
            mrcfile.read(tmp_path / "out/classes.mrcs")[:, is_inside], references[:, is_inside]
        )
        > 0.95
    )


def test_pure_noise_has_no_confirmed_resolution(mixture, tmp_path, rng):
    star_path = write_variant(mixture, tmp_path, rng.standard_normal((600, 32, 32)))
    report = scipion_mlf.classify2d(star_path, tmp_path / "out", classes=3)
    assert not any(entry["resolution_confirmed"] for entry in report["classes"])


@pytest.mark.parametrize(("particle_count", "class_count"), [(4, 1), (4, 4), (60, 50)])
def test_very_small_datasets_give_normalized_posteriors(tmp_path, rng, particle_count, class_count):
    dataset = simulate_dataset(
        tmp_path, rng, [GaussianPhantom.create_random_molecule(rng)], particle_count
    )
    scipion_mlf.classify2d(dataset.star, tmp_path / "2d", classes=class_count, iterations=12)
    options = {"reference": dataset.reference, "classes": min(class_count, 6), "iterations": 12}
    scipion_mlf.classify3d(dataset.star, tmp_path / "3d", **options)
    for directory in ("2d", "3d"):
        np.testing.assert_allclose(
            np.load(tmp_path / directory / "posteriors.npy").sum(axis=1), 1, atol=1e-5
        )


def test_empty_class_is_reinitialized(tmp_path):
    rng = np.random.default_rng(1)
    dataset = simulate_dataset(
        tmp_path, rng, create_two_states(rng), 200, rotations=draw_top_views(rng, 200)
    )
    scipion_mlf.classify2d(dataset.star, tmp_path / "out", classes=2, diameter=DIAMETER)
    assert dataset.compute_purity(read_class_numbers(tmp_path / "out")) > 0.95


def test_class_below_the_alignment_limit_gets_its_own_resolution(tmp_path, rng):
    states = [GaussianPhantom.create_random_molecule(rng) for _ in range(2)]
    states[1] = GaussianPhantom(np.tile(states[1].centers, (2, 1)), 0.05)  # too dense to be junk
    views = draw_top_views(rng, 300)
    dataset = simulate_dataset(tmp_path, rng, states, 300, rotations=views, shares=[0.8, 0.2])
    result = scipion_mlf.classify2d(dataset.star, tmp_path / "out", classes=2, diameter=DIAMETER)
    blurred, sharp = sorted(result["classes"][:2], key=lambda entry: entry["share"])
    assert sharp["resolution"] <= result["scoring_limit"] < blurred["resolution"]
    assert blurred["resolution_limit"] is None
    assert blurred["resolution"] < blurred["validation_limit"]
    # An FSC of 0.143 corresponds to an SSNR of 1/3 in the average of perfectly aligned members.
    members = result.labels == blurred["number"] - 1
    sampling = get_fourier_sampling(32, 15)
    ctf = (
        ParticleTable(dataset.star)
        .read_ctf()
        .evaluate_transfer(np.flatnonzero(members), sampling, 6.25)
    )
    signal = ctf * states[1].compute_projection_spectra(dataset.poses[members], 32)
    noise = sampling.compute_fft(read_dataset_images(dataset)[members]) - signal
    signal_power, noise_power = (
        sampling.average_shells(np.abs(v) ** 2).mean(axis=0) for v in (signal, noise)
    )
    true_shell = np.flatnonzero(members.sum() * signal_power / noise_power > 1 / 3).max()
    assert 200 / blurred["resolution"] == pytest.approx(true_shell, abs=1.1)
