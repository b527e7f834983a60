"""Readers of a run's results, and writers of modified copies of a synthetic data set."""

import mrcfile
import numpy as np

from scipion_mlf.io.alignments import format_pose_columns
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import read_star, write_star


def read_class_numbers(directory):
    columns = ParticleTable(directory / "particles.star").columns
    return columns.parse_numbers("rlnClassNumber").astype(int)


def read_result_poses(directory):
    table = ParticleTable(directory / "particles.star")
    return table.read_poses(table.get_min_pixel_size())


def read_posteriors(directory):
    return np.load(directory / "posteriors.npy")


def read_dataset_images(dataset):
    return mrcfile.read(dataset.star.with_suffix(".mrcs"))


def write_variant(dataset, directory, images=None, optics=None, **columns):
    """Copy `dataset` to `directory` with other images or columns, and return the STAR path.

    `optics` and `columns` map labels to values. None removes a column.
    """
    directory.mkdir(exist_ok=True)
    blocks = read_star(dataset.star)
    for name, changes in ("optics", optics or {}), ("particles", columns):
        merged = {**blocks[name].columns, **changes}
        blocks[name].columns = {
            label: list(map(str, values)) for label, values in merged.items() if values is not None
        }
    write_star(directory / "particles.star", blocks)
    images = read_dataset_images(dataset) if images is None else images
    with mrcfile.new(directory / "particles.mrcs", overwrite=True) as stack:
        stack.set_data(images.astype(np.float32))
    return directory / "particles.star"


def write_posed_variant(dataset, directory, **columns):
    """Call `write_variant` with the ground-truth poses as additional columns."""
    return write_variant(
        dataset, directory, **format_pose_columns(dataset.poses, dataset.pixel_size), **columns
    )


def write_map_file(directory, values, pixel_size):
    write_mrc(directory / "input.mrc", values, pixel_size)
    return directory / "input.mrc"


def read_columns(star_path):
    return {name: list(values) for name, values in ParticleTable(star_path).columns.columns.items()}


def assert_same_results(first, second):
    for path in [*first.glob("class*"), first / "posteriors.npy", first / "particles.star"]:
        assert path.read_bytes() == (second / path.name).read_bytes(), path.name
