"""Conversions between .star, .xmd and .cs keep every column, and RELION accepts the results."""

import shutil
from itertools import product

import mrcfile
import numpy as np
import pytest
from helpers import read_dataset_images, write_posed_variant, write_variant
from scipy.ndimage import gaussian_filter

from scipion_mlf import InputError, convert
from scipion_mlf.algorithms.imaging.poses import convert_eulers_to_rotations
from scipion_mlf.io.alignments import read_euler_angles, read_pixel_origins
from scipion_mlf.io.cryosparc import UID_LABEL, write_cryosparc
from scipion_mlf.io.labels import ANGLES, CTF_FLAGS, ORIGINS, PIXEL_ORIGINS
from scipion_mlf.io.particle_formats import read_blocks
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import write_star
from scipion_mlf.io.table import Table
from scipion_mlf.io.xmipp import write_xmipp
from scipion_mlf.tests.synthetic import compute_correlation

ROW_COUNT = 24
SUFFIXES = (".star", ".xmd", ".cs")
ALIGNMENT_LABELS = {
    "none": (),
    "psi": ANGLES[2:],
    "shifts": ORIGINS[:2],
    "pixel shifts": PIXEL_ORIGINS[:2],
    "2d": (ANGLES[2], *ORIGINS[:2]),
    "mirrored": (*ANGLES, *ORIGINS[:2]),
    "angles": ANGLES,
    "3d": (*ANGLES, *ORIGINS[:2]),
    "volumes": (*ANGLES, *ORIGINS),
}


def generate_rows(rng, path, alignment):
    """Return rows in three optics groups, with a random subset of the optional columns."""

    def draw_floats(low, high):
        return rng.uniform(low, high, ROW_COUNT).round(4)

    def draw_group_floats(low, high):
        return draw_floats(low, high)[groups]

    def draw_integers(low, high):
        return rng.integers(low, high, ROW_COUNT)

    groups = rng.choice([2, 5, 6], ROW_COUNT)
    prefix = "" if alignment == "volumes" else "000007@"
    columns = {
        "rlnImageName": [f"{prefix}Extract/é {row}.mrcs" for row in range(ROW_COUNT)],
        "rlnOpticsGroup": groups,
        "rlnOpticsGroupName": [f"grid {group}" for group in groups],
        "rlnImagePixelSize": draw_group_floats(0.5, 4),
        "rlnImageSize": 32 * groups,
        "rlnImageDimensionality": np.full(ROW_COUNT, 3 if alignment == "volumes" else 2),
        "rlnVoltage": draw_group_floats(100, 300),
        "rlnSphericalAberration": draw_group_floats(0.1, 3) * rng.integers(2),
        "rlnAmplitudeContrast": draw_group_floats(0, 0.2),
        "rlnDefocusU": draw_floats(5000, 30000),
        "rlnDefocusV": draw_floats(5000, 30000),
        "rlnDefocusAngle": draw_floats(-180, 180),
        "rlnRandomSubset": np.arange(ROW_COUNT) % 2 + 1,
        **{label: draw_floats(-180, 180) for label in ALIGNMENT_LABELS[alignment]},
    }
    if alignment == "mirrored":
        columns["rlnAngleTilt"] = 180 * draw_integers(0, 2)
    optional_column_sets = [
        {"rlnPhaseShift": draw_floats(0, 180)},
        {"rlnCtfBfactor": draw_floats(-50, 50), "rlnCtfScalefactor": draw_floats(-1, 2)},
        {"rlnCtfFigureOfMerit": draw_floats(0, 1), "rlnCtfMaxResolution": draw_floats(2, 9)},
        {"rlnBeamTiltX": draw_group_floats(-1, 1), "rlnBeamTiltY": draw_floats(-1, 1)},
        {f"rlnMagMat{index}": draw_group_floats(0, 1) for index in ("00", "01", "10", "11")},
        {"rlnEvenZernike": [f"[{group},0.5]" for group in groups]},
        {"rlnMicrographName": [f"Movies/{index}.mrc" for index in draw_integers(0, 4)]},
        {"rlnMicrographPixelSize": draw_group_floats(0.5, 2)},
        {f"rlnCoordinate{axis}": draw_floats(0, 4000) for axis in "XYZ"},
        {"mlfMicrographWidth": 5760 + groups, "mlfMicrographHeight": 4092 + groups},
        {"rlnClassNumber": draw_integers(rng.integers(2), 4)},
        {"mlfClassProbability": draw_floats(0, 1)},
        {"rlnMaxValueProbDistribution": draw_floats(0, 1)},
        {"rlnLogLikeliContribution": draw_floats(1e4, 1e5)},
        {
            "rlnHelicalTubeID": draw_integers(1, 4),
            "rlnHelicalTrackLengthAngst": draw_floats(0, 900),
        },
        {"rlnAnglePsiPrior": draw_floats(-180, 180), "rlnAngleTiltPrior": draw_floats(80, 100)},
        {UID_LABEL: np.uint64(2**64 - 1) - draw_integers(0, rng.choice([9, 10**9])).astype("u8")},
        {"myNote": rng.choice(["", "a b", "#1", "plain"], ROW_COUNT)},
    ]
    for optional_columns in optional_column_sets:
        if rng.random() < 0.6:
            columns.update(optional_columns)
    return Table(path, {label: list(map(str, values)) for label, values in columns.items()})


def write_and_read(rows, path):
    if path.suffix == ".cs":
        write_cryosparc(path, rows, np.arange(len(rows)))
    elif path.suffix == ".xmd":
        write_xmipp(path, rows)
    else:
        write_star(path, {"particles": rows})
    return ParticleTable(path).columns


def assert_same_rows(actual, expected):
    for label in set(expected.columns) - {*ANGLES, *ORIGINS, *PIXEL_ORIGINS}:
        if label in (UID_LABEL, "myNote", "rlnEvenZernike") or label.endswith("Name"):
            assert actual.get_strings(label) == expected.get_strings(label)
        else:
            tolerance = 1e-3 if label.startswith("rlnCoordinate") else 1e-5
            np.testing.assert_allclose(
                actual.parse_numbers(label),
                expected.parse_numbers(label),
                1e-6,
                tolerance,
                err_msg=label,
            )
    if read_euler_angles(expected) is None:
        assert read_euler_angles(actual) is None
    else:
        rotations = (
            convert_eulers_to_rotations(read_euler_angles(rows)) for rows in (actual, expected)
        )
        np.testing.assert_allclose(*rotations, atol=1e-5)
    origins = (read_pixel_origins(rows) for rows in (actual, expected))
    np.testing.assert_allclose(*(0 if item is None else item for item in origins), atol=1e-4)


@pytest.mark.parametrize("alignment", ALIGNMENT_LABELS)
def test_every_pair_of_formats_keeps_every_column(tmp_path, alignment):
    for index, suffixes in enumerate(3 * list(product(SUFFIXES, repeat=2))):
        rng = np.random.default_rng([index, *alignment.encode()])
        rows = expected = generate_rows(rng, tmp_path / "source.star", alignment)
        for step, suffix in enumerate(suffixes):
            rows = write_and_read(rows, tmp_path / f"{index}_{step}{suffix}")
            assert_same_rows(rows, expected)


@pytest.mark.parametrize("label", CTF_FLAGS)
def test_ctf_flags_reach_the_optics_table_or_are_rejected(tmp_path, rng, label):
    rows = generate_rows(rng, tmp_path / "source.star", "3d")
    rows.columns[label] = ["0"] + ["1"] * (ROW_COUNT - 1)
    assert write_and_read(rows, tmp_path / "a.xmd").get_strings(label) == rows.get_strings(label)
    assert label in read_blocks(tmp_path / "a.xmd")["optics"]
    with pytest.raises(InputError, match=f"{label}.*twice"):
        write_and_read(rows, tmp_path / "a.cs")


@pytest.mark.parametrize(
    ("alignment", "group"),
    [("none", "2D"), ("shifts", "2D"), ("2d", "2D"), ("mirrored", "3D"), ("3d", "3D")],
)
def test_cs_output_has_one_alignment_group_with_both_halves(tmp_path, rng, alignment, group):
    write_and_read(generate_rows(rng, tmp_path / "source.star", alignment), tmp_path / "a.cs")
    records = np.load(tmp_path / "a.cs")
    assert [name for name in records.dtype.names if "/pose" in name] == [f"alignments{group}/pose"]
    assert set(records[f"alignments{group}/split"]) == {0, 1}


def test_cs_locations_use_the_micrograph_header(mixture, tmp_path):
    mrcfile.write(tmp_path / "m.mrc", np.zeros((40, 80), "f4"))
    columns = {"rlnMicrographName": "m.mrc", "rlnCoordinateX": 20, "rlnCoordinateY": 4}
    source = write_variant(mixture, tmp_path, **{k: [value] * 600 for k, value in columns.items()})
    convert(source, tmp_path / "a.cs")
    record = np.load(tmp_path / "a.cs")[0]
    assert record["location/micrograph_shape"].tolist() == [40, 80]
    assert record["location/center_x_frac"] == 0.25
    assert record["location/center_y_frac"] == pytest.approx(0.9)


def test_xmipp_labels_and_defaults(tmp_path):
    labels = "image ref ref3d pMax logLikelihood ctfDefocusU xcoor ycoor samplingRate shiftX"
    header = "".join(f"_{label}\n" for label in labels.split())
    (tmp_path / "a.xmd").write_text(f"data_\nloop_\n{header}1@a.stk 812 2 0.5 -40 9000 0 0 0 3\n")
    [rows] = read_blocks(tmp_path / "a.xmd").values()
    assert rows.get_strings("rlnImageName") == ["1@a.stk"]
    assert {
        label: rows.parse_numbers(label)[0] for label in set(rows.columns) - {"rlnImageName"}
    } == {
        "ref": 812,
        "rlnClassNumber": 2,
        "rlnMaxValueProbDistribution": 0.5,
        "rlnLogLikeliContribution": -40,
        "rlnDefocusU": 9000,
        "rlnDefocusV": 9000,
        "rlnDefocusAngle": 0,
        "rlnOriginX": 3,
        "rlnOriginY": 0,
    }


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n  \n"])
@pytest.mark.parametrize(
    "lines",
    [
        ["; a comment", "loop_1.spi 1", "b.spi -1", "my image.spi"],
        ["data_", "loop_", " _image", " _enabled", "loop_1.spi 1", "b.spi -1", "'my image.spi' 1"],
    ],
)
def test_selection_files_are_read_with_any_line_ending(tmp_path, lines, newline):
    (tmp_path / "a.SEL").write_bytes(newline.join(lines).encode("utf-8-sig"))
    names = ParticleTable(tmp_path / "a.SEL").columns.get_strings("rlnImageName")
    assert names == ["loop_1.spi", "my image.spi"]


@pytest.mark.parametrize("suffix", [".star", ".xmd", ".sel", ".cs"])
def test_empty_files_are_rejected(tmp_path, suffix):
    (tmp_path / f"empty{suffix}").touch()
    with pytest.raises(InputError, match="empty"):
        ParticleTable(tmp_path / f"empty{suffix}")


def run_relion_refine(run_relion, directory, reference, options):
    shutil.copy(reference, directory / "reference.mrc")
    run_relion(
        "relion_refine --i converted.star --o ./next --ref reference.mrc --iter 1 --skip_align "
        f"--particle_diameter 160 --dont_check_norm {options}",
        directory,
    )
    assert (directory / "next_it001_class001.mrc").exists()


@pytest.mark.parametrize(
    ("suffix", "removed_labels"),
    [
        (".cs", ()),
        (".xmd", ()),
        # As Xmipp's own files are, with and without samplingRate.
        (".xmd", ("rlnImageSize", "rlnImageDimensionality", "rlnOpticsGroup")),
        (".xmd", ("rlnImageSize", "rlnImageDimensionality", "rlnOpticsGroup", "rlnImagePixelSize")),
    ],
)
def test_relion_accepts_converted_tables(mixture, run_relion, tmp_path, suffix, removed_labels):
    groups = {"rlnOpticsGroup": [7] * 600, "optics": {"rlnOpticsGroup": [7]}}
    convert(write_posed_variant(mixture, tmp_path, **groups), tmp_path / f"source{suffix}")
    if removed_labels:
        rows = ParticleTable(tmp_path / "source.xmd").columns
        origins = read_pixel_origins(rows).T.astype(str).tolist()
        removed_labels = (*removed_labels, *ORIGINS, "rlnOpticsGroupName")
        columns = {k: column for k, column in rows.columns.items() if k not in removed_labels}
        columns.update(zip(PIXEL_ORIGINS, origins))
        write_xmipp(tmp_path / "source.xmd", Table(rows.path, columns))
    convert(
        tmp_path / f"source{suffix}", tmp_path / "converted.star", pixel_size=mixture.pixel_size
    )
    for name in "particles", "converted":
        run_relion(f"relion_reconstruct --i {name}.star --o {name}.mrc --ctf", tmp_path)
    expected, actual = (mrcfile.read(tmp_path / f"{n}.mrc") for n in ("particles", "converted"))
    # RELION's outermost shell changes with the last digit of an angle, so the maps are smoothed.
    assert compute_correlation(gaussian_filter(actual, 1), gaussian_filter(expected, 1)) > 0.9999
    run_relion_refine(run_relion, tmp_path, tmp_path / "converted.mrc", "--ctf")


def test_relion_accepts_a_converted_selection_file(mixture, run_relion, tmp_path):
    for index, image in enumerate(read_dataset_images(mixture)[:20]):
        mrcfile.write(tmp_path / f"{index}.mrc", image)
    (tmp_path / "a.sel").write_text("".join(f"{index}.mrc 1\n" for index in range(20)))
    convert(tmp_path / "a.sel", tmp_path / "converted.star", pixel_size=mixture.pixel_size)
    run_relion("relion_reconstruct --i converted.star --o map.mrc", tmp_path)
    run_relion_refine(run_relion, tmp_path, mixture.reference, "")
