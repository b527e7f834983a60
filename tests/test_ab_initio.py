"""Ab initio reconstruction recovers the map and its symmetry axes, and separates molecules."""

import mrcfile
import numpy as np
import pytest
from helpers import assert_same_results, read_class_numbers

import scipion_mlf
from scipion_mlf.algorithms.imaging.fourier import uncenter_origin
from scipion_mlf.algorithms.imaging.point_groups import get_symmetry_operators
from scipion_mlf.algorithms.imaging.poses import draw_random_rotations
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.algorithms.imaging.superposition import find_symmetry_frame, transform_map
from scipion_mlf.algorithms.methods import ab_initio
from scipion_mlf.jobs.checkpoints import AbInitioCheckpoint
from scipion_mlf.tests.synthetic import (
    DIAMETER,
    compute_correlation,
    simulate_dataset,
    superpose_onto,
    symmetrize_phantom,
)


@pytest.mark.parametrize("symmetry", ["C2", "D7", "O"])
def test_symmetry_frame_of_a_rotated_map_is_recovered(rng, symmetry):
    phantom = symmetrize_phantom(
        GaussianPhantom.create_random_cluster(rng, np.array([0.15, 0.1, 0.1]), 0.12, 8), symmetry
    )
    rotated = GaussianPhantom(
        phantom.centers @ draw_random_rotations(rng, 1)[0] + 0.01, 0.03
    ).render_volume(32)
    rotation, center, _ = find_symmetry_frame(rotated, get_symmetry_operators(symmetry), 0.8)
    aligned = transform_map(rotated, rotation, center)
    assert (
        min(
            compute_correlation(aligned, transform_map(aligned, operator))
            for operator in get_symmetry_operators(symmetry)
        )
        > 0.97
    )


def test_symmetric_map_is_recovered_in_one_of_the_two_hands(tmp_path, rng):
    state = symmetrize_phantom(
        GaussianPhantom.create_random_cluster(rng, np.array([0.15, 0, 0]), 0.2, 25), "C3"
    )
    dataset = simulate_dataset(tmp_path, rng, [state], 500)
    report = scipion_mlf.classify3d(dataset.star, tmp_path / "out", symmetry="C3", classes=1)
    expected, prefixes = state.render_volume(32), ("class", "mirrored")
    maps = [
        uncenter_origin(mrcfile.read(tmp_path / f"out/{prefix}_001.mrc")) for prefix in prefixes
    ]
    worse, better = sorted(
        compute_correlation(superpose_onto(volume, expected, 0.8), expected) for volume in maps
    )
    assert better > max(0.9, worse + 0.05)
    assert ["do not determine the hand" in text for text in report["warnings"]] == [True]


def test_different_molecules_and_junk_are_separated(tmp_path, rng):
    ring = symmetrize_phantom(
        GaussianPhantom.create_random_cluster(rng, np.array([0.22, 0, 0]), 0.08, 15), "C6"
    )
    states = [
        GaussianPhantom.create_random_molecule(rng),
        ring,
        GaussianPhantom(np.empty((0, 3)), 0),
    ]
    dataset = simulate_dataset(tmp_path, rng, states, 700, shares=[0.5, 0.4, 0.1])
    report = scipion_mlf.classify3d(dataset.star, tmp_path / "out", classes=2, diameter=DIAMETER)
    assert [entry["junk"] for entry in report["classes"]] == [False, False, True]
    assert dataset.compute_purity(read_class_numbers(tmp_path / "out")) > 0.97


def test_mask_without_a_reference_is_rejected(tmp_path):
    with pytest.raises(scipion_mlf.InputError, match="cannot be positioned ab initio"):
        scipion_mlf.classify3d("particles.star", tmp_path, mask="mask.mrc")


def test_interrupted_ab_initio_stage_resumes_to_the_same_result(mixture, tmp_path, monkeypatch):
    constants = {
        "_POOL_SIZE": 80,
        "_MINI_BATCH_SIZE": 40,
        "_VALIDATION_SIZE": 40,
        "_ITERATION_COUNT": 4,
        "_CYCLES_RANGE": (6, 6),  # a constant grid, so that the running sums are used
        "_MAX_START_COUNT": 3,
    }
    for name, value in constants.items():
        monkeypatch.setattr(ab_initio, name, value)
    save_state = AbInitioCheckpoint.save_state
    saved_positions = []

    def save_and_interrupt_once(checkpoint, states):
        save_state(checkpoint, states)
        saved_positions.append((len(states), len(states[-1].history)))
        if len(saved_positions) == 6:
            raise KeyboardInterrupt

    def run_classification(name):
        scipion_mlf.classify3d(
            mixture.star, tmp_path / name, classes=1, iterations=1, diameter=DIAMETER
        )

    monkeypatch.setattr(AbInitioCheckpoint, "save_state", save_and_interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        run_classification("resumed")
    assert (tmp_path / "resumed/checkpoint_ab_initio.npz").exists()
    run_classification("resumed")
    assert saved_positions == [(trial, step) for trial in (1, 2, 3) for step in (1, 2, 3, 4)]
    assert not (tmp_path / "resumed/checkpoint_ab_initio.npz").exists()
    run_classification("uninterrupted")
    assert_same_results(tmp_path / "resumed", tmp_path / "uninterrupted")
