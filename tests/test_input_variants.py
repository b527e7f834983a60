"""Variations that microscopes and other programs introduce into the input do not change results."""

import mrcfile
import numpy as np
import pytest
from helpers import (
    read_class_numbers,
    read_dataset_images,
    read_posteriors,
    write_posed_variant,
    write_variant,
)

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.algorithms.imaging.fourier import get_fourier_sampling
from scipion_mlf.algorithms.imaging.poses import convert_eulers_to_rotations
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import Table
from scipion_mlf.tests.synthetic import (
    DIAMETER,
    compute_correlation,
    create_two_states,
    draw_top_views,
    simulate_dataset,
)


def test_inverted_contrast_gives_the_same_2d_classes_and_a_warning(tmp_path, rng):
    dataset = simulate_dataset(
        tmp_path, rng, create_two_states(rng), 200, rotations=draw_top_views(rng, 200)
    )
    inverted_path = write_variant(dataset, tmp_path / "inverted", -read_dataset_images(dataset))
    for star_path, name in (dataset.star, "a"), (inverted_path, "b"):
        report = scipion_mlf.classify2d(star_path, tmp_path / name, classes=2, diameter=DIAMETER)
        assert ("darker than their solvent" in str(report["warnings"])) == (
            star_path == inverted_path
        )
        assert dataset.compute_purity(read_class_numbers(tmp_path / name)) > 0.95
    averages = [mrcfile.read(tmp_path / name / "classes.mrcs") for name in "ab"]
    assert compute_correlation(*averages) < -0.99


def test_inverted_shuffled_unnormalized_stacks_with_an_odd_box_are_classified(
    classify_mixture, tmp_path, rng
):
    dataset = simulate_dataset(tmp_path, rng, create_two_states(rng), box=33)
    images, order = 100 - read_dataset_images(dataset), rng.permutation(600)
    images[7] *= 1e6
    for number, stack_images in enumerate(np.split(images, 30)):
        mrcfile.write(tmp_path / f"{number}.mrcs", stack_images)
    blocks = read_star(dataset.star)
    blocks["particles"] = rows = blocks["particles"][order]
    rows.columns["rlnImageName"] = [f"{row % 20 + 1}@{row // 20}.mrcs" for row in order]
    write_star(dataset.star, blocks)
    report = classify_mixture(tmp_path / "out", dataset.star, reference=dataset.reference)
    assert "darker than their solvent" in str(report["warnings"])
    assert dataset.compute_purity(read_class_numbers(tmp_path / "out")[np.argsort(order)]) > 0.9
    assert (
        compute_correlation(mrcfile.read(tmp_path / "out/class_001.mrc"), dataset.render_volume())
        < -0.8
    )


def test_duplicate_optics_groups_are_merged_and_conflicting_ones_are_rejected(
    classify_mixture, mixture, finished_run, tmp_path
):
    doubled_optics = {
        name: [*values, *values]
        for name, values in read_star(mixture.star)["optics"].columns.items()
    }
    groups = np.arange(600) % 2 + 1
    star_path = write_variant(
        mixture, tmp_path, None, {**doubled_optics, "rlnOpticsGroup": [1, 2]}, rlnOpticsGroup=groups
    )
    classify_mixture(tmp_path / "out", star_path)
    np.testing.assert_array_equal(read_posteriors(tmp_path / "out"), read_posteriors(finished_run))
    with pytest.raises(InputError, match="a unique number"):
        ParticleTable(
            write_variant(mixture, tmp_path, optics={**doubled_optics, "rlnVoltage": [200, 300]})
        )


def test_preferred_orientation_and_empty_shells_give_no_false_variance(tmp_path, rng):
    views = convert_eulers_to_rotations(rng.uniform([0, 0, 0], [360, 25, 360], (400, 3)))
    dataset = simulate_dataset(
        tmp_path / "input", rng, create_two_states(rng)[:1], 400, rotations=views
    )
    star_path = write_posed_variant(dataset, tmp_path)
    sampling = get_fourier_sampling(32, 9)
    mrcfile.write(
        star_path.with_suffix(".mrcs"),
        sampling.compute_inverse_fft(sampling.compute_fft(read_dataset_images(dataset))),
        True,
    )
    assert scipion_mlf.variance(star_path, tmp_path / "out", diameter=DIAMETER)["peaks"] == []
    variance = mrcfile.read(tmp_path / "out/variance.mrc")
    assert np.isfinite(variance).all()
    assert not variance[:3, :3, :3].any()


def test_surplus_classes_preserve_state_fractions_at_fixed_poses(tmp_path, rng):
    unbound, bound = create_two_states(rng)
    other = unbound + type(unbound).create_random_cluster(rng, -bound.centers[-1], 0.05, 12)
    dataset = simulate_dataset(
        tmp_path / "input", rng, [unbound, bound, other], 900, shares=[0.5, 0.3, 0.2]
    )
    output_directory = tmp_path / "out"
    report = scipion_mlf.classify3d(
        write_posed_variant(dataset, tmp_path), output_directory, keep_poses=True, classes=5
    )
    classes, state_fractions = read_class_numbers(output_directory), np.zeros(3)
    for entry in report["classes"]:
        member_labels = dataset.labels[classes == entry["number"]]
        assert entry["particles"] == len(member_labels)
        state_fractions[np.bincount(member_labels, minlength=3).argmax()] += entry["share"]
    np.testing.assert_allclose(state_fractions, np.bincount(dataset.labels) / 900, atol=0.05)


def test_stack_with_invalid_map_id_and_machine_stamp_is_read(mixture, tmp_path):
    star_path = write_variant(mixture, tmp_path)
    with star_path.with_suffix(".mrcs").open("r+b") as file:
        file.seek(208)
        file.write(b"MAP\0" + bytes(4))
    scipion_mlf.convert(star_path, tmp_path / "copy.mrcs")
    np.testing.assert_array_equal(
        mrcfile.read(tmp_path / "copy.mrcs"), read_dataset_images(mixture)
    )


def test_phase_flip_flag_is_converted_or_the_conversion_is_rejected(mixture, tmp_path):
    star_path = write_variant(mixture, tmp_path, optics={"rlnCtfDataArePhaseFlipped": [1]})
    scipion_mlf.convert(star_path, tmp_path / "flipped.xmd")
    assert ParticleTable(tmp_path / "flipped.xmd").read_ctf().phase_flipped.all()
    with pytest.raises(InputError, match="flipped twice"):
        scipion_mlf.convert(star_path, tmp_path / "flipped.cs")


def test_compare_matches_relative_and_absolute_stack_paths(finished_run, tmp_path):
    scipion_mlf.convert(finished_run / "particles.star", tmp_path / "absolute.star")
    assert "@/" in (tmp_path / "absolute.star").read_text()
    report = scipion_mlf.compare([finished_run, tmp_path / "absolute.star"], tmp_path / "out")
    assert (report["particles"], report["pairs"][0]["agreement"]) == (600, 1)


def test_multi_page_table_preserves_every_row(tmp_path):
    values = [f"word {number}" for number in range(10_000)]
    write_star(tmp_path / "long.star", {"": Table(tmp_path, {"a": values, "b": values[::-1]})})
    table = read_star(tmp_path / "long.star")[""]
    assert (table.get_strings("a"), table.get_strings("b")) == (values, values[::-1])
    assert table[np.array([9999, 4096])].get_strings("a") == [values[9999], values[4096]]
