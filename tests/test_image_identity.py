"""Image paths resolve to the correct stack, images are matched, and duplicates share a fold."""

import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest
from helpers import read_dataset_images, write_posed_variant, write_variant

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.algorithms.backend.executor import Executor
from scipion_mlf.io.alignments import format_pose_columns
from scipion_mlf.io.dataset import load_dataset
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.stacks import ImageStacks
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import Table
from scipion_mlf.options import ImageOptions
from scipion_mlf.tests.synthetic import compute_correlation, simulate_dataset


def read_images(path):
    table = ParticleTable(Path(path))
    return ImageStacks(table.columns).read_images(np.arange(len(table)))


@pytest.mark.parametrize("working_directory", [".", "other", "other/deeper"])
def test_stack_with_the_same_name_in_another_directory_is_not_read(
    mixture, tmp_path, monkeypatch, working_directory
):
    star_path = write_variant(mixture, tmp_path / "input")
    for directory in ("", "other", "other/deeper"):
        write_variant(mixture, tmp_path / directory, -read_dataset_images(mixture))
    monkeypatch.chdir(tmp_path / working_directory)
    relative_path = Path(*[".."] * len(Path(working_directory).parts), "input", star_path.name)
    scipion_mlf.msa(relative_path, "run")
    scipion_mlf.convert("run", "converted.star")
    for table in (relative_path, "run", "converted.star"):
        np.testing.assert_array_equal(read_images(table), read_dataset_images(mixture))


@pytest.mark.parametrize("stack_name", ["particles.mrcs", "particles.mrc"])
@pytest.mark.parametrize("output_directory", ["run", "../outside"])
def test_relion_reads_a_result_from_the_working_directory(
    mixture, run_relion, tmp_path, monkeypatch, stack_name, output_directory
):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    names = [f"{number}@{stack_name}" for number in range(1, 601)]
    star_path = write_posed_variant(mixture, Path("input"), rlnImageName=names)
    Path("input/particles.mrcs").rename(f"input/{stack_name}")
    scipion_mlf.classify3d(star_path, output_directory, keep_poses=True, classes=1, iterations=1)
    run_relion(
        f"relion_reconstruct --i {output_directory}/class_001.star --o map.mrc --ctf", Path()
    )
    expected = mrcfile.read(f"{output_directory}/class_001.mrc")
    assert compute_correlation(mrcfile.read("map.mrc"), expected) > 0.9


def test_relion_classifies_the_result_of_a_stack_without_a_table(
    mixture, run_relion, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    scipion_mlf.classify2d(mixture.star.with_suffix(".mrcs"), tmp_path, classes=6, iterations=1)
    options = "--iter 1 --K 1 --skip_align --particle_diameter 160 --dont_check_norm"
    run_relion(f"relion_refine --i particles.star --o ./next {options}", tmp_path)
    assert len(ParticleTable(tmp_path / "next_it001_data.star")) == 600


def test_image_names_relative_to_a_relion_project_are_preserved(mixture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [f"{number:06d}@Extract/particles.mrcs" for number in range(1, 601)]
    scipion_mlf.msa(write_variant(mixture, Path("Extract"), rlnImageName=names), "Class2D/job")
    assert ParticleTable(Path("Class2D/job")).columns.get_strings("rlnImageName") == names


@pytest.mark.parametrize("has_stacks", [True, False])
def test_unrelated_sets_with_equal_names_are_not_matched(mixture, tmp_path, rng, has_stacks):
    classes = {"rlnClassNumber": ["1", "2"] * 300}
    first = write_variant(mixture, tmp_path / "first", **classes)
    second = simulate_dataset(tmp_path / "second", rng, mixture.states, **classes).star
    if not has_stacks:
        second.with_suffix(".mrcs").unlink()
    with pytest.raises(InputError, match=r"no image in common|are not the same"):
        scipion_mlf.compare([first, second], tmp_path / "out")
    with pytest.raises(InputError, match=r"0 of the images|are not the same"):
        scipion_mlf.assign(first, tmp_path / "out", examples=second)


def test_copies_of_a_project_are_matched_with_or_without_their_stacks(mixture, tmp_path):
    first = write_variant(mixture, tmp_path / "first", rlnClassNumber=[1, 2] * 300)
    second = shutil.copytree(first.parent, tmp_path / "second")
    assert scipion_mlf.compare([first, second], tmp_path / "a")["particles"] == 600
    (second / "particles.mrcs").unlink()
    assert scipion_mlf.compare([first, second], tmp_path / "b")["particles"] == 600


@pytest.mark.parametrize(
    "criterion", ["coordinates", "binned coordinates", "poses", "exact copies"]
)
def test_duplicate_picks_share_a_fold_and_other_particles_keep_their_half_set(
    mixture, tmp_path, rng, criterion
):
    original_indices = rng.choice(600, 150, replace=False)
    source_indices = np.concatenate([np.arange(600), original_indices])
    shifts = rng.integers(-5, 6, (750, 2)) * (np.arange(750) >= 600)[:, None]
    shifts *= criterion != "exact copies"
    padded = rng.normal(0, read_dataset_images(mixture).std(), (750, 48, 48))
    padded[:, 8:40, 8:40] = read_dataset_images(mixture)[source_indices]
    images = [image[8 + y : 40 + y, 8 + x : 40 + x] for image, (x, y) in zip(padded, shifts)]
    blocks = read_star(write_variant(mixture, tmp_path, np.array(images)))
    half_sets = rng.integers(2, size=750)
    columns = {"rlnImageName": [f"{n}@particles.mrcs" for n in range(1, 751)]}
    columns["rlnRandomSubset"] = half_sets + 1
    if "coordinates" in criterion:
        positions = 40 * np.column_stack(np.divmod(source_indices % 50, 7)) + shifts
        positions *= 6 if "binned" in criterion else 1
        columns.update(rlnCoordinateX=positions[:, 0], rlnCoordinateY=positions[:, 1])
    if criterion == "poses":
        columns.update(format_pose_columns(mixture.poses[source_indices], mixture.pixel_size))
    rows = blocks["particles"][source_indices]
    rows.columns.update({name: list(map(str, values)) for name, values in columns.items()})
    write_star(tmp_path / "picks.star", {**blocks, "particles": Table(tmp_path, rows.columns)})

    dataset = load_dataset(ParticleTable(tmp_path / "picks.star"), ImageOptions(), Executor())
    folds = dataset.particles.cv_fold_index
    np.testing.assert_array_equal(folds[600:], folds[original_indices])
    np.testing.assert_array_equal(folds[:600] // 2, half_sets[:600])
    np.testing.assert_array_equal(dataset.table.read_half_sets(), folds // 2)


def test_cs_export_assigns_half_sets_by_filament(mixture, tmp_path):
    tubes = np.arange(600) // 10
    scipion_mlf.convert(
        write_posed_variant(mixture, tmp_path, rlnHelicalTubeID=tubes + 1), tmp_path / "a.cs"
    )
    half_sets = np.load(tmp_path / "a.cs")["alignments3D/split"].reshape(60, 10)
    assert half_sets.mean() == 0.5
    assert not np.ptp(half_sets, axis=1).any()


def test_result_records_corrections_and_drops_stale_statistics(mixture, tmp_path):
    stale = {"rlnMaxValueProbDistribution": [0.5] * 600, "rlnLogLikeliContribution": [9] * 600}
    star_path = write_posed_variant(mixture, tmp_path, rlnCoordinateX=range(600), **stale)
    options = {"keep_poses": True, "classes": 1, "iterations": 1, "phase_flipped": True}
    scipion_mlf.classify3d(
        star_path, tmp_path / "run", pixel_size=2 * mixture.pixel_size, **options
    )
    result = ParticleTable(tmp_path / "run")
    assert result.read_ctf().phase_flipped.all()
    assert result.get_min_pixel_size() == 2 * mixture.pixel_size
    np.testing.assert_allclose(
        result.read_origins(result.get_min_pixel_size()), mixture.poses.origins, atol=1e-4
    )
    assert set(result.columns.columns) & {*stale, "rlnCoordinateX"} == {"rlnCoordinateX"}
