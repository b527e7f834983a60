"""Valid input variants are read correctly, and invalid input gives a one-line error."""

import gzip
import shutil

import mrcfile
import numpy as np
import pytest
from helpers import (
    read_columns,
    read_dataset_images,
    read_posteriors,
    write_map_file,
    write_variant,
)
from hypothesis import given
from hypothesis import strategies as st

from scipion_mlf import InputError
from scipion_mlf.cli import main
from scipion_mlf.io.images import read_map
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.stacks import ImageStacks
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import Table
from scipion_mlf.options import ConvertOptions


@pytest.fixture
def run_rejected_job(mixture, tmp_path, capsys):
    """Return a function that runs a job, asserts status 2 and no output, and returns the error."""

    def run_job(star_path=mixture.star, *options, reference=mixture.reference, job="classify3d"):
        flags = ["--reference", reference] if job == "classify3d" and reference else []
        assert (
            main(list(map(str, [job, star_path, "--out", tmp_path / "out", *flags, *options]))) == 2
        )
        assert not (tmp_path / "out").exists()
        (message,) = capsys.readouterr().err.splitlines()
        return message

    return run_job


@pytest.mark.parametrize(
    ("value", "expected"), [(np.nan, "NaN"), (np.inf, "infinite"), (3, "is blank")]
)
@pytest.mark.filterwarnings("ignore:::mrcfile", "ignore:::numpy")
def test_invalid_image_is_reported(run_rejected_job, mixture, tmp_path, value, expected):
    images = read_dataset_images(mixture)
    images[(41, 5, 5) if value != 3 else 41] = value
    message = run_rejected_job(write_variant(mixture, tmp_path, images))
    assert "000042@particles.mrcs" in message
    assert expected in message


@pytest.mark.parametrize(
    "column", ["rlnImageName", "rlnDefocusU", "rlnDefocusV", "rlnDefocusAngle"]
)
def test_missing_column_is_reported(run_rejected_job, mixture, tmp_path, column):
    assert f"{column} is missing" in run_rejected_job(
        write_variant(mixture, tmp_path, **{column: None})
    )


@pytest.mark.parametrize(
    ("optics", "expected"),
    [
        ({"rlnVoltage": None}, "rlnVoltage is missing"),
        ({"rlnVoltage": [300000]}, "kilovolts"),
        ({"rlnAmplitudeContrast": [10]}, "fraction"),
        ({"rlnImageSize": [64]}, "which is 32"),
        ({"rlnImagePixelSize": ["6,25"]}, "'6,25' in row 1"),
        ({"rlnImagePixelSize": None}, "--pixel-size"),
        ({"rlnOpticsGroup": [2]}, "a group of the optics table"),
        ({"rlnCtfDataAreCtfPremultiplied": ["yes"]}, "Premultiplied"),
    ],
)
def test_invalid_optics_are_reported(run_rejected_job, mixture, tmp_path, optics, expected):
    assert expected in run_rejected_job(write_variant(mixture, tmp_path, optics=optics))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--diameter 500", "box of 200 Å"),
        ("--diameter nan", "--diameter"),
        ("--classes 0", "from 1 to 64"),
        ("--classes two", "an integer"),
        ("--from-class 4-2", "ascending range"),
        ("--symmetry D", "Cn or Dn"),
        ("--view-tilt 120 60", "smaller first"),
        ("--low-pass 150", "below 100"),
        ("--memory 0.1", "needs about"),
    ],
)
def test_invalid_options_are_reported(run_rejected_job, mixture, options, expected):
    assert expected in run_rejected_job(mixture.star, *options.split())


def test_missing_truncated_or_mismatched_stacks_are_reported(run_rejected_job, mixture, tmp_path):
    star_path = write_variant(mixture, tmp_path)
    stack = tmp_path / "particles.mrcs"
    stack.write_bytes(stack.read_bytes()[:100_000])
    assert "specifies 2458624 bytes but it has 100000" in run_rejected_job(star_path)
    stack.write_text("not a stack")
    assert "not an image file in MRC format" in run_rejected_job(star_path)
    stack.unlink()
    assert "the file particles.mrcs is missing" in run_rejected_job(star_path)
    assert "from 1 to 599" in run_rejected_job(
        write_variant(mixture, tmp_path, read_dataset_images(mixture)[:599])
    )
    mrcfile.write(tmp_path / "wide.mrcs", np.ones((1, 40, 40), np.float32))
    names = ["1@particles.mrcs"] * 599 + ["1@wide.mrcs"]
    assert "which is 40 in" in run_rejected_job(
        write_variant(mixture, tmp_path, rlnImageName=names)
    )


def test_missing_or_truncated_tables_are_reported(run_rejected_job, mixture, tmp_path):
    assert "No such file" in run_rejected_job(tmp_path / "none.star")
    assert "RELION STAR" in run_rejected_job(shutil.copy(mixture.reference, tmp_path / "map.star"))
    assert "rlnAngleRot is missing" in run_rejected_job(job="reconstruct")
    (tmp_path / "short.star").write_text(mixture.star.read_text()[:-30])
    assert "truncated" in run_rejected_job(tmp_path / "short.star")


def test_2d_alignments_and_3d_masks_are_rejected_where_they_do_not_apply(
    run_rejected_job, mixture, tmp_path
):
    angles = {"rlnAngleRot": [0] * 600, "rlnAngleTilt": [0] * 600, "rlnAnglePsi": range(600)}
    assert "2D alignments" in run_rejected_job(
        write_variant(mixture, tmp_path, **angles), job="reconstruct"
    )
    mask = write_map_file(tmp_path, np.ones((32, 32, 32)), mixture.pixel_size)
    assert "give a 2D mask" in run_rejected_job(mixture.star, "--mask", mask, job="msa")


def test_table_is_not_converted_to_a_map(mixture, tmp_path, capsys):
    assert main(["convert", str(mixture.star), str(tmp_path / "map.mrc")]) == 2
    assert "is a particle table" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("value", "expected"),
    [("2-4", (2, 3, 4)), ("1:3", (1, 2, 3)), (["1,", "4", "-", "5"], (1, 4, 5)), ("2 7", (2, 7))],
)
def test_class_lists_expand_their_ranges(value, expected):
    assert ConvertOptions(from_class=value).from_class == expected


def test_class_range_may_include_an_empty_class_and_table_may_be_gzipped(mixture, tmp_path):
    star_path = write_variant(mixture, tmp_path, rlnClassNumber=[1, 2, 4] * 200)
    gzip_path = tmp_path / "particles.star.gz"
    gzip_path.write_bytes(gzip.compress(star_path.read_bytes()))
    assert len(ParticleTable(gzip_path, classes=range(2, 5))) == 400
    with pytest.raises(InputError, match="no particle is in class 3"):
        ParticleTable(gzip_path, classes=[1, 3])
    gzip_path.write_bytes(gzip_path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cannot be decompressed"):
        ParticleTable(gzip_path)


def test_invalid_references_and_masks_are_reported(run_rejected_job, mixture, tmp_path):
    assert "--reference" in run_rejected_job(mixture.star, "--method", "gem", reference=None)
    assert "No such file" in run_rejected_job(reference=tmp_path / "none.mrc")
    assert "2D images" in run_rejected_job(reference=mixture.star.with_suffix(".mrcs"))
    assert "blank" in run_rejected_job(
        reference=write_map_file(tmp_path, np.zeros((32, 32, 32)), 6)
    )
    assert "pixel size" in run_rejected_job(
        reference=write_map_file(tmp_path, np.pad(mixture.render_volume(), 8), 0)
    )
    assert "from 0 to 1" in run_rejected_job(
        mixture.star, "--mask", write_map_file(tmp_path, 50 * mixture.render_volume(), 6)
    )


@pytest.mark.parametrize(
    "reformat_text",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(" ", "\t").replace("\n", " \n  "),
        lambda text: text.replace("\n\n", "\n").rstrip(),
        lambda text: text.replace("\n000007@", "\n\n# a note\n000007@"),
        lambda text: text.replace("000009@particles.mrcs", '"000009@particles.mrcs"'),
    ],
)
def test_whitespace_comments_and_quotes_do_not_change_a_table(mixture, tmp_path, reformat_text):
    (tmp_path / "saved.star").write_bytes(reformat_text(mixture.star.read_text()).encode())
    assert read_columns(tmp_path / "saved.star") == read_columns(mixture.star)


@given(st.lists(st.text("aé _#'$@/data_loop", max_size=8), min_size=1, max_size=5))
def test_arbitrary_strings_round_trip_through_a_table(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "strings.star"
    write_star(path, {"particles": Table(path, {"myColumn": values})})
    assert list(read_star(path)["particles"].get_strings("myColumn")) == values


def test_image_names_resolve_in_any_order_and_against_parent_directories(mixture, tmp_path, rng):
    images, order = read_dataset_images(mixture), rng.permutation(600)[:200]
    (tmp_path / "Extract/é 1").mkdir(parents=True)
    mrcfile.write(tmp_path / "Extract/é 1/a.mrcs", images[:300].astype(">f4"))
    mrcfile.write(tmp_path / "Extract/é 1/b.mrc", images[300:].astype(np.float16))
    names = [
        f"{row % 300 + 1}@Extract/é 1/{'a.mrcs' if row < 300 else 'b.mrc:mrcs'}" for row in order
    ]
    stacks = ImageStacks(Table(tmp_path / "Select/job/particles.star", {"rlnImageName": names}))
    np.testing.assert_allclose(
        stacks.read_images(np.arange(200)), images[order], rtol=1e-3, atol=1e-6
    )


def test_relion_3_0_table_gives_the_same_result(classify_mixture, mixture, finished_run, tmp_path):
    columns = dict(ParticleTable(mixture.star).columns.columns)
    del columns["rlnImagePixelSize"], columns["rlnOpticsGroup"]
    columns.update(rlnDetectorPixelSize=["12.5"] * 600, rlnMagnification=["20000"] * 600)
    write_star(tmp_path / "old.star", {"": Table(tmp_path, columns)})
    shutil.copy(mixture.star.with_suffix(".mrcs"), tmp_path)
    classify_mixture(tmp_path / "out", tmp_path / "old.star")
    np.testing.assert_array_equal(read_posteriors(tmp_path / "out"), read_posteriors(finished_run))
    output_rows = read_star(tmp_path / "out/particles.star")[""]
    np.testing.assert_allclose(
        6.25 * output_rows.parse_numbers("rlnOriginX"),
        output_rows.parse_numbers("rlnOriginXAngst"),
        atol=1e-4,
    )


def test_map_with_permuted_axes_is_read_in_zyx_order(mixture, tmp_path):
    with mrcfile.new(tmp_path / "permuted.mrc", mixture.render_volume().transpose(2, 0, 1)) as file:
        file.header.maps, file.header.mapr, file.header.mapc = 1, 3, 2
    np.testing.assert_array_equal(read_map(tmp_path / "permuted.mrc")[0], mixture.render_volume())
