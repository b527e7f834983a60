"""Symmetry is imposed about the input's axes, and maps keep the reference's handedness."""

import mrcfile
import numpy as np
import pytest
from helpers import read_result_poses, write_posed_variant
from scipy.spatial.transform import Rotation

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.algorithms.imaging.point_groups import get_symmetry_operators, rotate_group
from scipion_mlf.algorithms.imaging.poses import (
    compute_rotation_cosines,
    create_in_plane_rotations,
    draw_random_rotations,
)
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.tests.synthetic import (
    DIAMETER,
    compute_correlation,
    simulate_dataset,
    symmetrize_phantom,
)

OBLIQUE = Rotation.from_rotvec([0.5, -0.3, 0.9]).as_matrix()


def create_oligomer(rng, group, rotation):
    subunit = GaussianPhantom.create_random_cluster(rng, np.array([0.2, 0.1, 0.12]), 0.08, 6)
    return GaussianPhantom(symmetrize_phantom(subunit, group).centers @ rotation.T, subunit.sigma)


@pytest.mark.parametrize(
    ("group", "rotation", "in_asymmetric_unit"),
    [
        ("D3", create_in_plane_rotations(90), False),
        ("D7", create_in_plane_rotations(90), True),
        ("I", create_in_plane_rotations(90), True),
        ("D5", create_in_plane_rotations(13), False),
        ("C4", OBLIQUE, False),
        ("O", np.eye(3), True),
    ],
)
def test_symmetry_is_imposed_about_the_axes_of_the_input_poses(
    tmp_path, rng, group, rotation, in_asymmetric_unit
):
    rotations = draw_random_rotations(rng, 300)
    if in_asymmetric_unit:  # as in the output of a symmetric refinement
        equivalents = rotate_group(get_symmetry_operators(group), rotation) @ rotations[:, None]
        rotations = equivalents[
            np.arange(300), (equivalents[..., 2] @ [0.3, 0.1, 0.9]).argmax(axis=1)
        ]
    state = create_oligomer(rng, group, rotation)
    dataset = simulate_dataset(tmp_path / "input", rng, [state], 300, rotations=rotations)
    correlations = {}
    for name in (group, "C1"):
        scipion_mlf.reconstruct(
            write_posed_variant(dataset, tmp_path), tmp_path / name, symmetry=name
        )
        correlations[name] = compute_correlation(
            mrcfile.read(tmp_path / name / "map.mrc"), dataset.render_volume()
        )
    assert correlations[group] > max(correlations["C1"] + 0.02, 0.9)


def test_reference_with_nonstandard_axes_works_for_classification_and_prediction(tmp_path, rng):
    dataset = simulate_dataset(
        tmp_path / "input", rng, [create_oligomer(rng, "D3", create_in_plane_rotations(90))], 200
    )
    off_center = np.roll(dataset.render_volume(), 2, axis=2)
    write_mrc(dataset.reference, off_center, dataset.pixel_size)
    options = {"reference": dataset.reference, "symmetry": "D3", "classes": 1, "diameter": DIAMETER}
    scipion_mlf.classify3d(dataset.star, tmp_path / "run", low_pass=35, **options)
    scipion_mlf.predict(dataset.star, tmp_path / "predicted", run=tmp_path / "run")
    assert (
        compute_correlation(mrcfile.read(tmp_path / "run/class_001.mrc"), dataset.render_volume())
        > 0.9
    )
    group = rotate_group(get_symmetry_operators("D3"), create_in_plane_rotations(90))
    cosines = compute_rotation_cosines(
        read_result_poses(tmp_path / "predicted").rotations, dataset.poses.rotations, group
    )
    assert np.median(cosines) > np.cos(np.radians(6))


@pytest.mark.parametrize(("actual", "requested"), [("C1", "C3"), ("C7", "C6"), ("C3", "D3")])
def test_symmetry_that_the_input_lacks_is_rejected(tmp_path, rng, actual, requested):
    state = (
        GaussianPhantom.create_random_molecule(rng)
        if actual == "C1"
        else create_oligomer(rng, actual, np.eye(3))
    )
    dataset = simulate_dataset(tmp_path / "input", rng, [state], 400)
    with pytest.raises(InputError, match=f"its poses lacks {requested}"):
        scipion_mlf.reconstruct(
            write_posed_variant(dataset, tmp_path), tmp_path / "out", symmetry=requested
        )
    with pytest.raises(InputError, match=f"reference.mrc: this map lacks {requested}"):
        scipion_mlf.classify3d(
            dataset.star, tmp_path / "out", reference=dataset.reference, symmetry=requested
        )
    assert not (tmp_path / "out").exists()


def test_capsid_has_the_handedness_of_its_reference(tmp_path, rng):
    """At 45 Å the two references are nearly equal, so one of the runs must be mirrored back."""
    direction = rng.normal(size=3)
    subunit = GaussianPhantom.create_random_cluster(
        rng, 0.3 * direction / np.linalg.norm(direction), 0.05, 4
    )
    dataset = simulate_dataset(
        tmp_path / "input", rng, [symmetrize_phantom(subunit, "I")], 100, box=40
    )
    options = {"symmetry": "I", "classes": 1, "diameter": DIAMETER, "low_pass": 45}
    for name, volume in (
        ("original", dataset.render_volume()),
        ("inverted", np.roll(np.flip(dataset.render_volume()), 1, (0, 1, 2))),
    ):
        write_mrc(dataset.reference, volume, dataset.pixel_size)
        scipion_mlf.classify3d(
            dataset.star, tmp_path / name, reference=dataset.reference, **options
        )
        assert compute_correlation(mrcfile.read(tmp_path / name / "class_001.mrc"), volume) > 0.95
    assert (
        np.median(
            dataset.compute_angular_errors(read_result_poses(tmp_path / "original").rotations, "I")
        )
        < 3
    )
