"""Every file format gives the same particles, as checked against Xmipp's library and RELION."""

import gzip
import shutil
from pathlib import Path

import mrcfile
import numpy as np
import pytest
from helpers import read_dataset_images, read_posteriors, write_posed_variant, write_variant
from numpy.lib.recfunctions import repack_fields

import scipion_mlf
from scipion_mlf import InputError, convert
from scipion_mlf.algorithms.imaging.poses import Poses, convert_eulers_to_rotations
from scipion_mlf.cli import main
from scipion_mlf.io.cryosparc import UID_LABEL
from scipion_mlf.io.images import ImageFile, read_map
from scipion_mlf.io.labels import CTF_FLAGS
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.stacks import ImageStacks
from scipion_mlf.io.xmipp import read_xmipp, write_xmipp
from scipion_mlf.sets.transforms import convert_matrices_to_poses
from scipion_mlf.tests.synthetic import compute_correlation, draw_top_views


@pytest.fixture
def emlib():
    pytest.importorskip("xmipp3", reason="needs scipion-em-xmipp")
    from pwem import emlib

    return emlib


def assert_same_poses(first, second):
    np.testing.assert_allclose(first.rotations, second.rotations, atol=1e-4)
    np.testing.assert_allclose(first.origins, second.origins, atol=1e-3)


def read_poses_with_xmipp(emlib, path, is_2d):
    import pwem
    from pwem.emlib.metadata import iterRows
    from xmipp3.convert import rowToAlignment

    alignment_type = pwem.ALIGN_2D if is_2d else pwem.ALIGN_PROJ
    rows = iterRows(emlib.MetaData(str(path)))
    return convert_matrices_to_poses(
        np.array([rowToAlignment(row, alignment_type).getMatrix() for row in rows])
    )


@pytest.mark.parametrize(
    "name",
    [
        *(f"formats/xmipp_images/singleImage{suffix}" for suffix in (".spi", "_swap.spi", ".img")),
        *(
            f"formats/xmipp_images/small{suffix}"
            for suffix in ("Stack.stk", "Stack.hed", "Volume.vol")
        ),
        "formats/mrc/sav_nat_part_stk.mrcs",
        "maps/worm_hemoglobin.spi",
    ],
)
def test_images_match_those_read_by_xmipp(shared_data, emlib, name):
    actual = ImageFile.from_path(shared_data / name).read_sections()
    expected = emlib.Image(str(shared_data / name))
    np.testing.assert_array_equal(actual.squeeze(), expected.getData().squeeze())


def test_em_map_is_converted_to_mrc(shared_data, tmp_path):
    source = shared_data / "formats/em/human_ribo_21A.em"
    convert(source, tmp_path / "map.mrc", pixel_size=21)
    values, pixel_size = read_map(tmp_path / "map.mrc")
    np.testing.assert_array_equal(values.ravel(), np.fromfile(source, "<f4", offset=512))
    assert (values.shape, pixel_size) == ((32, 32, 32), 21)


@pytest.mark.parametrize("dtype", ["i1", "<i2", ">i2", "<u2", "<f2", ">f4"])
def test_every_mrc_mode_and_byte_order_is_read(tmp_path, rng, dtype):
    values = rng.integers(100, size=(3, 16, 16))
    mrcfile.write(tmp_path / "stack.mrcs", values.astype(dtype))
    np.testing.assert_array_equal(
        ImageFile.from_path(tmp_path / "stack.mrcs").read_sections(), values
    )


@pytest.mark.parametrize("suffix", [".spi", ".hed", ".em", ".cs", ".xmd"])
@pytest.mark.parametrize("byte_count", [0, 3, 5000])
def test_invalid_file_content_is_rejected_with_the_file_name(tmp_path, rng, suffix, byte_count):
    (tmp_path / f"input{suffix}").write_bytes(rng.bytes(byte_count))
    with pytest.raises(InputError, match="input"):
        ParticleTable(tmp_path / f"input{suffix}")


@pytest.mark.parametrize("name", ["ml2d_final_images.xmd", "input_particles.xmd.gz"])
def test_xmipp_alignments_match_the_xmipp_plugin(shared_data, emlib, tmp_path, name):
    source = (shared_data / "formats/xmipp" / name).read_bytes()
    is_2d = name.startswith("ml2d")
    # The second file has no mirrored rows, so the flip flag is set in some of them.
    text = source if is_2d else gzip.decompress(source).replace(b"\t1\t0\t00001", b"\t1\t1\t00001")
    (path := tmp_path / "input.xmd").write_bytes(b"# XMIPP_STAR_1 *\n" + text)
    assert_same_poses(ParticleTable(path).read_poses(1), read_poses_with_xmipp(emlib, path, is_2d))


@pytest.mark.parametrize("is_2d", [False, True])
def test_xmipp_reads_converted_alignments(mixture, emlib, tmp_path, rng, is_2d):
    poses = Poses(draw_top_views(rng, 600, True), mixture.poses.origins) if is_2d else mixture.poses
    ParticleTable(mixture.star).write_star(tmp_path / "posed.star", poses, mixture.pixel_size, {})
    convert(tmp_path / "posed.star", tmp_path / "posed.xmd")
    assert_same_poses(read_poses_with_xmipp(emlib, tmp_path / "posed.xmd", is_2d), poses)


@pytest.mark.parametrize("name", ["relion5.star", "one_loop.star"])
def test_xmipp_rewrites_a_converted_file_without_losing_a_column(
    shared_data, emlib, tmp_path, name
):
    convert(shared_data / "formats/star" / name, tmp_path / "written.xmd")
    emlib.MetaData(str(tmp_path / "written.xmd")).write(str(tmp_path / "rewritten.xmd"))
    expected, actual = (
        ParticleTable(tmp_path / f"{n}.xmd").columns for n in ("written", "rewritten")
    )
    assert set(actual.columns) == set(expected.columns)
    for label in expected.columns:
        if actual.get_strings(label) != expected.get_strings(label):
            # Xmipp truncates coordinates to integers.
            tolerance = 1 if label.startswith("rlnCoordinate") else 1e-4
            np.testing.assert_allclose(
                actual.parse_numbers(label),
                expected.parse_numbers(label),
                atol=tolerance,
                err_msg=label,
            )


def test_xmipp_preserves_the_ctf_flags(mixture, emlib, tmp_path):
    source = write_variant(mixture, tmp_path, optics={label: [1] for label in CTF_FLAGS})
    write_xmipp(tmp_path / "written.xmd", ParticleTable(source).columns)
    emlib.MetaData(str(tmp_path / "written.xmd")).write(str(tmp_path / "rewritten.xmd"))
    optics = read_xmipp(tmp_path / "rewritten.xmd")["optics"]
    assert [optics.get_strings(label) for label in CTF_FLAGS] == [["1"]] * 3


def test_selection_file_excludes_disabled_images(shared_data, tmp_path):
    directory = shutil.copytree(shared_data / "formats/xmipp", tmp_path / "xmipp")
    lines = (directory / "all-1z5s-projections.sel").read_text().replace("1.spi 1", "1.spi -1")
    (tmp_path / "xmipp/subset.sel").write_text(lines, newline="\r\n")
    convert(directory / "subset.sel", tmp_path / "subset.mrcs", pixel_size=2)
    images = [read_map(directory / f"1z5s-projection-{number}.spi")[0][0] for number in (0, 2)]
    np.testing.assert_array_equal(mrcfile.read(tmp_path / "subset.mrcs"), images)


def test_ctf_is_read_from_the_ctf_model_file(shared_data, tmp_path):
    model = shared_data / "formats/xmipp/micrograph.ctfparam"
    (tmp_path / "old.xmd").write_text(f"data_\nloop_\n_image\n_ctfModel\n1@a.stk {model}\n")
    assert ParticleTable(tmp_path / "old.xmd").read_ctf().defocus == [(15133.5 + 14364) / 2]


@pytest.mark.parametrize(
    ("name", "eulers", "origin", "defocus_angle"),
    [
        # The first row of each file, in pyem's conventions.
        ("P12_J24_001_particles", [-157.8085, 118.791, 34.6833], [33.4364, -5.393], -78.1311),
        ("J2_particles_exported", [0, 0, 337.9592], [0, 16.14], 49.3683),
    ],
)
def test_cryosparc_alignments_and_uids_round_trip(
    shared_data, tmp_path, name, eulers, origin, defocus_angle
):
    source = shared_data / f"formats/cryosparc/cryosparc_{name}.cs"
    convert(source, tmp_path / "particles.star")
    table = ParticleTable(tmp_path / "particles.star")
    assert_same_poses(
        table.read_poses(1)[0], Poses(convert_eulers_to_rotations(np.array(eulers)), origin)
    )
    assert table.columns.parse_numbers("rlnDefocusAngle")[0] == pytest.approx(
        defocus_angle, abs=1e-3
    )
    convert(table.path, tmp_path / "back.cs")
    original, restored = np.load(source), np.load(tmp_path / "back.cs")
    assert restored["uid"].tolist() == original["uid"].tolist()
    # A 2D classification has no half sets, so the conversion assigns them.
    unequal_fields = {"blob/path", "alignments2D/split"}
    for field in set(original.dtype.names) & set(restored.dtype.names) - unequal_fields:
        if not field.endswith("pose"):
            np.testing.assert_allclose(restored[field], original[field], atol=1e-3, err_msg=field)
    assert_same_poses(ParticleTable(tmp_path / "back.cs").read_poses(1), table.read_poses(1))


def test_passthrough_fields_are_matched_by_uid(mixture, tmp_path, rng):
    convert(write_posed_variant(mixture, tmp_path), tmp_path / "complete.cs")
    records = np.load(tmp_path / "complete.cs")
    job_fields = [name for name in records.dtype.names if name.startswith(("uid", "align"))]
    passthrough_fields = [name for name in records.dtype.names if not name.startswith("align")]
    with (tmp_path / "J5_003_particles.cs").open("wb") as file:
        np.save(file, repack_fields(records[job_fields][100:]))
    with pytest.raises(InputError, match="passthrough"):
        ParticleTable(tmp_path / "J5_003_particles.cs")
    with (tmp_path / "J5_passthrough_particles.cs").open("wb") as file:
        np.save(file, repack_fields(records[passthrough_fields][rng.permutation(600)]))
    table = ParticleTable(tmp_path / "J5_003_particles.cs")
    assert table.columns.get_strings(UID_LABEL)[0] == "101"
    np.testing.assert_array_equal(
        ImageStacks(table.columns).read_images(np.arange(500)), read_dataset_images(mixture)[100:]
    )


@pytest.mark.parametrize("suffix", [".xmd", ".cs"])
def test_converted_tables_give_the_same_classes_and_relion_accepts_the_output(
    classify_mixture, mixture, finished_run, run_relion, tmp_path, suffix
):
    converted_path = tmp_path / f"converted/particles{suffix}"
    assert main(["convert", str(mixture.star), str(converted_path)]) == 0
    classify_mixture(tmp_path, converted_path, scale="none")
    labels = read_posteriors(tmp_path).argmax(axis=1)
    assert np.mean(labels == read_posteriors(finished_run).argmax(axis=1)) > 0.97
    run_relion(
        "relion_refine --i class_002.star --o ./next --ref class_002.mrc --ctf --iter 1 --K 1 "
        "--skip_align --particle_diameter 160 --ini_high 20 --firstiter_cc",
        tmp_path,
    )
    assert len(ParticleTable(tmp_path / "next_it001_data.star")) == np.sum(labels == 1)
    class_map, relion_map = (
        read_map(tmp_path / n)[0] for n in ("class_002.mrc", "next_it001_class001.mrc")
    )
    assert compute_correlation(class_map, relion_map) > 0.85


def test_stack_without_a_table_is_classified(tmp_path):
    stack = Path(__file__).parent / "format_1/particles.mrcs"
    scipion_mlf.classify2d(stack, tmp_path, classes=2, pixel_size=6.25)
    agreement = np.mean(read_posteriors(tmp_path).argmax(axis=1) == np.arange(100) % 2)
    assert max(agreement, 1 - agreement) > 0.95
    assert ParticleTable(tmp_path / "particles.star").get_min_pixel_size() == 6.25


def test_corrected_pixel_size_is_written(mixture, tmp_path):
    convert(write_variant(mixture, tmp_path), tmp_path / "corrected.star", pixel_size=6)
    assert ParticleTable(tmp_path / "corrected.star").get_min_pixel_size() == 6


def test_convert_does_not_overwrite_its_input(mixture):
    with pytest.raises(InputError, match="overwritten"):
        convert(mixture.star, mixture.star.with_suffix(".mrcs"))
