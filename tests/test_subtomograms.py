"""Subtomogram classification with missing wedges, and random conical tilt reconstruction."""

import mrcfile
import numpy as np
import pytest
from helpers import read_posteriors

import scipion_mlf
from scipion_mlf.algorithms.data.wedges import WEDGE_SHAPES, MissingWedges
from scipion_mlf.algorithms.imaging.fourier import center_origin, get_fourier_sampling
from scipion_mlf.algorithms.imaging.poses import (
    Poses,
    convert_eulers_to_rotations,
    create_in_plane_rotations,
    draw_random_rotations,
)
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.table import format_column
from scipion_mlf.tests.synthetic import (
    DIAMETER,
    compute_correlation,
    create_two_states,
    simulate_dataset,
    simulate_subtomograms,
)


@pytest.mark.parametrize(
    ("shape", "fraction"),
    [("wedge", 1 / 2), ("cone", np.sqrt(0.5)), ("two-wedges", 2 / 3), ("none", 1)],
)
def test_sampled_fraction_of_fourier_space_matches_the_wedge_shape(shape, fraction):
    sampling = get_fourier_sampling(128, 50, 3)
    wedges = MissingWedges(
        np.array([WEDGE_SHAPES.index(shape)]), np.array([[-45, 45]]), np.array([30])
    )
    transfer = wedges.evaluate_transfer(np.arange(1), sampling, 1)[0, : sampling.coefficient_count]
    assert fraction - 0.025 < transfer.mean() <= fraction


def test_tilt_range_and_states_are_recovered_from_a_directory_without_a_reference(
    tmp_path, rng, caplog
):
    dataset = simulate_subtomograms(
        tmp_path / "data", rng, create_two_states(rng), 48, tilts=(-40, 64)
    )
    dataset.reference.unlink()
    with caplog.at_level("INFO", "scipion_mlf"):
        report = scipion_mlf.classify_subtomograms(dataset.star.parent, tmp_path / "run")
    (message,) = (line for line in caplog.messages if "estimated tilt range" in line)
    tilt_range = [float(token.rstrip("°.")) for token in message.split()[-3::2]]
    np.testing.assert_allclose(tilt_range, [-40, 64], atol=3)
    assert len(report["classes"]) == 2
    assert dataset.compute_purity(read_posteriors(tmp_path / "run").argmax(axis=1)) == 1


def test_one_structure_with_two_wedge_orientations_gives_one_class_and_relion_poses(
    tmp_path, rng, run_relion
):
    """`tilt_range` has the opposite sign convention, which the job must detect."""
    rotations = convert_eulers_to_rotations(
        np.array([[0, 0, 0], [0, 90, 0]] * 16) + rng.normal(0, 8, (32, 3))
    )
    dataset = simulate_subtomograms(
        tmp_path,
        rng,
        [GaussianPhantom.create_random_molecule(rng)],
        32,
        (-35, 65),
        rotations=rotations,
    )
    options = {"reference": dataset.reference, "tilt_range": (-65, 35), "diameter": DIAMETER}
    report = scipion_mlf.classify_subtomograms(dataset.star, tmp_path / "run", **options)
    assert len(report["classes"]) == 1
    poses = ParticleTable(tmp_path / "run/particles.star").read_poses(dataset.pixel_size, 3)
    assert dataset.compute_angular_errors(poses.rotations).max() < 8
    assert np.abs(poses.origins - dataset.poses.origins).max() < 0.7
    run_relion("relion_reconstruct --i run/particles.star --o relion.mrc --3d_rot", tmp_path)
    class_map, relion_map = (
        mrcfile.read(tmp_path / name) for name in ("run/class_001.mrc", "relion.mrc")
    )
    assert (
        compute_correlation(
            class_map,
            center_origin(GaussianPhantom(dataset.states[0].centers, 0.03).render_volume(24)),
        )
        > 0.85
    )
    assert compute_correlation(class_map, relion_map) > 0.9


@pytest.mark.parametrize("is_half_spectrum", [False, True])
def test_input_3d_ctf_is_corrected(tmp_path, rng, is_half_spectrum):
    dataset = simulate_subtomograms(
        tmp_path, rng, [GaussianPhantom.create_random_molecule(rng)], 16, (-89, 89)
    )
    kz, ky, kx = np.ix_(*[np.fft.fftfreq(24, 1 / 24)] * 3)
    ctf = np.cos(np.sqrt(kz**2 + ky**2 + kx**2) / 2) * (np.abs(kz) <= 2 * np.abs(ky))
    write_mrc(tmp_path / "ctf.mrc", ctf[..., :13] if is_half_spectrum else np.fft.fftshift(ctf), 1)
    for path in tmp_path.glob("volume_*"):
        write_mrc(
            path, np.fft.ifftn(np.fft.fftn(mrcfile.read(path)) * ctf).real, dataset.pixel_size
        )
    ParticleTable(dataset.star).write_star(
        dataset.star, dataset.poses, dataset.pixel_size, {"rlnCtfImage": ["ctf.mrc"] * 16}
    )
    options = {"keep_poses": True, "classes": 1, "diameter": DIAMETER, "iterations": 2}
    scipion_mlf.classify_subtomograms(dataset.star, tmp_path / "run", **options)
    assert (
        compute_correlation(mrcfile.read(tmp_path / "run/class_001.mrc"), dataset.render_volume())
        > 0.8
    )


def test_images_are_rejected_as_volumes(mixture, tmp_path):
    with pytest.raises(scipion_mlf.InputError, match="give cubic volumes"):
        scipion_mlf.classify_subtomograms(mixture.star, tmp_path)


def test_conical_tilt_maps_are_centered_and_classified_by_state(tmp_path, rng):
    states, class_indices = create_two_states(rng), np.arange(720) // 45
    class_views = draw_random_rotations(rng, 16)
    psi = create_in_plane_rotations(rng.uniform(0, 360, 720))
    # The stage tilts by 55° about an axis that lies 20° and 30° from y in the two images.
    stage = (
        create_in_plane_rotations(np.array(-20))
        @ convert_eulers_to_rotations(np.array([0, 55, 0]))
        @ create_in_plane_rotations(np.array(30))
    )
    dataset = simulate_dataset(
        tmp_path,
        rng,
        states,
        720,
        32,
        1,
        class_views[class_indices] @ psi @ stage,
        class_indices % 2,
    )
    untilted = tmp_path / "untilted.star"
    untilted_poses = Poses(psi, np.zeros((720, 2)))
    classes = {"rlnClassNumber": format_column(class_indices + 1, "d")}
    ParticleTable(dataset.star).write_star(untilted, untilted_poses, dataset.pixel_size, classes)
    options = {"untilted": untilted, "tilt": 55, "tilt_axes": (20, 30), "diameter": DIAMETER}
    scipion_mlf.conical_tilt(dataset.star, tmp_path / "maps", **options)
    poses = ParticleTable(tmp_path / "maps/particles.star").read_poses(dataset.pixel_size)
    # Each map has an arbitrary offset, so the error is the residual after fitting that offset.
    axes = poses.rotations[:45, :, :2].swapaxes(1, 2)
    errors = (poses.origins - dataset.poses.origins)[:45]
    assert np.linalg.lstsq(axes.reshape(90, 3), errors.ravel(), None)[1] / 90 < 0.3**2
    volumes = tmp_path / "maps/volumes.star"
    options = {"classes": 2, "diameter": DIAMETER}
    scipion_mlf.classify_subtomograms(volumes, tmp_path / "run", **options)
    labels = read_posteriors(tmp_path / "run").argmax(axis=1)
    assert np.array_equal(labels == labels[0], np.arange(16) % 2 == 0)
