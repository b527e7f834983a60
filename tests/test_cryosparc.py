"""cryoSPARC's datasets as its jobs write them, compared with pyem and cryosparc-tools."""

import mrcfile
import numpy as np
import pytest
from helpers import read_dataset_images, write_posed_variant
from scipy.spatial.transform import Rotation

from scipion_mlf import InputError, convert, reconstruct
from scipion_mlf.algorithms.imaging.poses import convert_eulers_to_rotations
from scipion_mlf.io.alignments import read_euler_angles, read_pixel_origins
from scipion_mlf.io.cryosparc import UID_LABEL, write_cryosparc
from scipion_mlf.io.cryosparc_dataset import read_dataset, read_records, write_dataset
from scipion_mlf.io.labels import ANGLES
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.tests.synthetic import compute_correlation

ROW_COUNT, CLASS_COUNT = 60, 12
MULTI_CLASS_GROUPS = ["alignments3D_multi", "alignments_class_", "alignments_class3D_"]


@pytest.fixture
def fields(rng):
    """The fields of an extraction job, with a pixel size of 2 Å."""
    ranges = {
        "blob/psize_A": (2, 2),
        "blob/sign": (-1, -1),
        "ctf/accel_kv": (300, 300),
        "ctf/cs_mm": (2.7, 2.7),
        "ctf/amp_contrast": (0.1, 0.1),
        "ctf/df1_A": (5000, 30000),
        "ctf/df2_A": (5000, 30000),
        "ctf/df_angle_rad": (-3, 3),
        "ctf/phase_shift_rad": (0, 2),
        "ctf/bfactor": (0, 50),
        "ctf/cross_corr_ctffind4": (0, 1),
        "ctf/ctf_fit_to_A": (3, 9),
        "location/center_x_frac": (0, 1),
        "location/center_y_frac": (0, 1),
        "filament/filament_pose": (-3, 3),
    }
    filament_uids = rng.integers(1, 9, ROW_COUNT).astype("u8")
    return {
        "uid": rng.integers(2**64, size=ROW_COUNT, dtype="u8"),
        "blob/path": np.full(ROW_COUNT, b">J1/extract/stack.mrcs"),
        "blob/idx": np.arange(ROW_COUNT, dtype="u4"),
        "blob/shape": np.full((ROW_COUNT, 2), 32, "u4"),
        "ctf/exp_group_id": rng.choice([3, 8], ROW_COUNT).astype("u4"),
        "location/micrograph_path": np.where(filament_uids < 5, b"J0/a.mrc", b"J0/b.mrc"),
        "location/micrograph_shape": np.full((ROW_COUNT, 2), [4092, 5760], "u4"),
        "filament/filament_uid": filament_uids,
        **{name: rng.uniform(*bounds, ROW_COUNT).astype("f4") for name, bounds in ranges.items()},
    }


def generate_alignments(rng, group):
    """Return the fields of an alignment group, from a job with a pixel size of 4 Å."""
    shape = (ROW_COUNT, CLASS_COUNT)
    values = {
        "pose": rng.normal(size=(*shape, 3)).astype("f4"),
        "shift": rng.normal(size=(*shape, 2)).astype("f4"),
        "psize_A": np.full(shape, 4, "f4"),
        "class_posterior": rng.dirichlet(np.ones(CLASS_COUNT), ROW_COUNT).astype("f4"),
        "class": np.full(shape, np.arange(CLASS_COUNT), "u4"),
        "split": np.full(shape, np.arange(ROW_COUNT)[:, None] % 2, "u4"),
    }
    if group.endswith("_"):
        return {
            f"{group}{index}/{name}": array[:, index]
            for index in range(CLASS_COUNT)
            for name, array in values.items()
        }
    if group.endswith("multi"):
        values["split"] = values["split"][:, 0]
    else:
        values = {name: array[:, 0] for name, array in values.items()}
        values["class"] = rng.integers(CLASS_COUNT, size=ROW_COUNT).astype("u4")
    if group == "alignments2D":
        values["pose"] = values["pose"][:, 0]
    return {f"{group}/{name}": array for name, array in values.items()}


def stack_classes(alignments, name):
    """Return a multi-class field as (N, K, ...)."""
    arrays = [array for key, array in alignments.items() if key.endswith(f"/{name}")]
    return arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=1)


def select_rows(fields, indices):
    return {name: values[indices] for name, values in fields.items()}


def write_job(directory, job_fields, passthrough_fields):
    """Write a job's two files, with their rows in opposite orders, and return the main one."""
    reversed_fields = select_rows(passthrough_fields, np.s_[::-1])
    write_dataset(directory / "J9_passthrough_particles.cs", reversed_fields)
    write_dataset(directory / "J9_particles.cs", {"uid": passthrough_fields["uid"], **job_fields})
    return directory / "J9_particles.cs"


def assert_alignments(rows, poses, shifts):
    expected_rotations = Rotation.from_rotvec(poses).as_matrix()
    np.testing.assert_allclose(
        convert_eulers_to_rotations(read_euler_angles(rows)), expected_rotations, atol=1e-5
    )
    np.testing.assert_allclose(read_pixel_origins(rows), 2 * shifts, atol=1e-5)


@pytest.mark.parametrize("group", MULTI_CLASS_GROUPS)
@pytest.mark.parametrize("has_poses", [True, False])
def test_multi_class_result_gives_the_most_probable_class(tmp_path, rng, fields, group, has_poses):
    own = generate_alignments(rng, group)
    for stale_group in {*MULTI_CLASS_GROUPS, "alignments3D", "alignments2D"} - {group}:
        if has_poses or stale_group not in MULTI_CLASS_GROUPS:
            fields.update(generate_alignments(rng, stale_group))
    posteriors = stack_classes(own, "class_posterior")
    best = np.arange(ROW_COUNT), posteriors.argmax(axis=1)
    expected = [stack_classes(own, name)[best] for name in ("pose", "shift")]
    if not has_poses:
        own = {name: values for name, values in own.items() if name.endswith("posterior")}
        expected = fields["alignments3D/pose"], fields["alignments3D/shift"]
    source = write_job(tmp_path, own, fields)
    convert(source, tmp_path / "merged/particles.cs")
    for path in source, tmp_path / "merged/particles.cs":
        rows = ParticleTable(path).columns
        assert_alignments(rows, *expected)
        np.testing.assert_array_equal(rows.parse_numbers("rlnClassNumber"), best[1] + 1)
        np.testing.assert_allclose(
            rows.parse_numbers("mlfClassProbability"), posteriors[best], atol=1e-6
        )
        np.testing.assert_array_equal(rows.parse_numbers("rlnRandomSubset"), best[0] % 2 + 1)


@pytest.mark.parametrize("stale_group", MULTI_CLASS_GROUPS)
def test_refinement_takes_precedence_over_passthrough_classes(tmp_path, rng, fields, stale_group):
    own = generate_alignments(rng, "alignments3D")
    source = write_job(tmp_path, own, {**fields, **generate_alignments(rng, stale_group)})
    convert(source, tmp_path / "merged/particles.cs")
    for path in source, tmp_path / "merged/particles.cs":
        rows = ParticleTable(path).columns
        assert_alignments(rows, own["alignments3D/pose"], own["alignments3D/shift"])


def test_passthrough_classes_do_not_extend_the_jobs_own(tmp_path, rng, fields):
    own = generate_alignments(rng, "alignments_class_")
    own = {name: values for name, values in own.items() if "_0/" in name or "_1/" in name}
    source = write_job(tmp_path, own, {**fields, **generate_alignments(rng, "alignments_class_")})
    assert set(ParticleTable(source).columns.get_strings("rlnClassNumber")) == {"1", "2"}


def test_per_class_passthrough_files_are_joined(tmp_path, fields):
    write_dataset(tmp_path / "J9_particles.cs", {"uid": fields["uid"]})
    other_job = {**fields, "blob/idx": fields["blob/idx"] + 100}
    write_dataset(tmp_path / "J10_passthrough_particles.cs", other_job)
    for index, indices in enumerate([np.s_[::2], np.s_[:0], np.s_[1::2]]):
        if index:
            with pytest.raises(InputError, match="30 of 60 particles"):
                ParticleTable(tmp_path / "J9_particles.cs")
        path = tmp_path / f"J9_passthrough_particles_class_{index}.cs"
        write_dataset(path, select_rows(fields, indices))
    joined = read_dataset(tmp_path / "J9_particles.cs").fields
    for name, values in fields.items():
        np.testing.assert_array_equal(joined[name], values)
    (tmp_path / "J10_passthrough_particles.cs").rename(tmp_path / "J9_passthrough_particles.cs")
    write_dataset(tmp_path / "J9_passthrough_particles_all_classes.cs", fields)
    with pytest.raises(InputError, match="contradicts another in blob/idx"):
        ParticleTable(tmp_path / "J9_particles.cs")


def test_cs_to_cs_copies_every_field(tmp_path, rng, fields):
    own = generate_alignments(rng, "alignments3D_multi")
    wide = {f"group_{index}/field": rng.random(ROW_COUNT) for index in range(3000)}
    source = write_job(tmp_path, {**own, **wide}, fields)
    convert(source, tmp_path / "selected/particles.cs", from_class=[2, 3])
    is_selected = np.isin(stack_classes(own, "class_posterior").argmax(axis=1), [1, 2])
    expected = select_rows({**fields, **own, **wide}, is_selected)
    actual = read_records(tmp_path / "selected/particles.cs")
    assert set(actual.dtype.names) == set(expected)
    for name, values in expected.items():
        assert (actual[name].dtype, actual[name].tobytes()) == (values.dtype, values.tobytes())


def test_cs_to_cs_takes_new_paths_and_pixel_sizes(tmp_path, rng, fields):
    source = write_job(tmp_path, generate_alignments(rng, "alignments3D_multi"), fields)
    rows = ParticleTable(source).columns
    expected_origins = read_pixel_origins(rows)
    rows.columns["rlnImagePixelSize"] = ["2.5"] * ROW_COUNT
    rows.columns["rlnImageName"] = [f"{row + 1}@/data/a.mrc:mrcs" for row in range(ROW_COUNT)]
    write_cryosparc(tmp_path / "new.cs", rows, np.arange(ROW_COUNT))
    actual = ParticleTable(tmp_path / "new.cs").columns
    assert actual.get_strings("rlnImageName")[1] == "000002@/data/a.mrc"
    assert set(actual.parse_numbers("rlnImagePixelSize")) == {2.5}
    np.testing.assert_allclose(read_pixel_origins(actual), expected_origins, atol=1e-5)


def test_unset_fields_give_no_columns(tmp_path, rng, fields):
    fields.update(generate_alignments(rng, "alignments3D"))
    fields["alignments3D/split"] *= 0
    for name, shape in ("ctf/scale", ()), ("ctf/tilt_A", (2,)), ("ctf/anisomag", (4,)):
        fields[name] = np.zeros((ROW_COUNT, *shape), "f4")
    write_dataset(tmp_path / "a.cs", fields)
    labels = set(ParticleTable(tmp_path / "a.cs").columns.columns)
    assert not labels & {"rlnRandomSubset", "rlnCtfScalefactor", "rlnBeamTiltX", "rlnMagMat00"}


def test_large_filament_uids_stay_distinct(tmp_path, fields):
    fields["filament/filament_uid"] = np.uint64(2**63) + np.arange(ROW_COUNT, dtype="u8") // 20
    write_dataset(tmp_path / "a.cs", fields)
    tubes = ParticleTable(tmp_path / "a.cs").columns.parse_numbers("rlnHelicalTubeID")
    np.testing.assert_array_equal(tubes, np.arange(ROW_COUNT) // 20 + 1)


def test_images_of_both_signs_give_the_same_map(mixture, tmp_path):
    convert(write_posed_variant(mixture, tmp_path), tmp_path / "a.cs")
    reconstruct(tmp_path / "a.cs", tmp_path / "expected")
    fields = dict(read_dataset(tmp_path / "a.cs").fields)
    images = read_dataset_images(mixture)
    fields["blob/sign"] = np.repeat(np.float32([-1, 1]), 300)
    images[300:] *= -1
    mrcfile.write(tmp_path / "particles.mrcs", images, overwrite=True)
    write_dataset(tmp_path / "b.cs", fields)
    reconstruct(tmp_path / "b.cs", tmp_path / "actual")
    maps = (mrcfile.read(tmp_path / name / "map.mrc") for name in ("actual", "expected"))
    assert compute_correlation(*maps) > 0.999


@pytest.mark.parametrize("group", ["alignments2D", "alignments3D", *MULTI_CLASS_GROUPS])
def test_columns_agree_with_pyem(tmp_path, rng, fields, group):
    metadata = pytest.importorskip("pyem.metadata", reason="needs github.com/asarnow/pyem")
    # pyem takes filament_pose for a class's pose if it precedes the alignment fields.
    fields = {**generate_alignments(rng, group), **fields}
    fields["ctf/tilt_A"] = rng.normal(0, 5000, (ROW_COUNT, 2)).astype("f4")
    write_dataset(tmp_path / "source.cs", fields)
    convert(tmp_path / "source.cs", tmp_path / "converted.star")
    convert(tmp_path / "converted.star", tmp_path / "converted.cs")
    rows = ParticleTable(tmp_path / "source.cs").columns
    for name, shift_scale in ("source.cs", 2), ("converted.cs", 1):
        records = np.load(tmp_path / name)
        # The defaults of csparc2star.
        frame = metadata.parse_cryosparc_2_cs(records, swapxy=True, inverty=True)
        frame[["rlnBeamTiltX", "rlnBeamTiltY"]] = metadata.cryosparc_2_cs_ctf_parameters(records)
        assert list(map(str, frame.pop("ucsfUid"))) == rows.get_strings(UID_LABEL)
        assert list(frame.pop("rlnMicrographName")) == rows.get_strings("rlnMicrographName")
        eulers = np.column_stack([frame.get(label, np.zeros(ROW_COUNT)) for label in ANGLES])
        np.testing.assert_allclose(
            convert_eulers_to_rotations(eulers),
            convert_eulers_to_rotations(read_euler_angles(rows)),
            atol=1e-4,
        )
        shifts = np.column_stack([frame.pop("rlnOriginX"), frame.pop("rlnOriginY")])
        np.testing.assert_allclose(shift_scale * shifts, read_pixel_origins(rows), atol=1e-4)
        for label in set(frame.columns) - {*ANGLES, "ucsfImagePath", "ucsfImageIndex"}:
            tolerance = 0.501 if label.startswith("rlnCoordinate") else 1e-4  # pyem rounds them
            np.testing.assert_allclose(
                rows.parse_numbers(label), frame[label], 1e-6, tolerance, err_msg=label
            )


def test_cryosparc_tools_round_trip(tmp_path, rng, fields):
    module = pytest.importorskip("cryosparc.dataset", reason="needs cryosparc-tools")
    write_dataset(tmp_path / "source.cs", {**fields, **generate_alignments(rng, "alignments3D")})
    convert(tmp_path / "source.cs", tmp_path / "converted.star")
    convert(tmp_path / "converted.star", tmp_path / "converted.cs")
    dataset = module.Dataset.load(tmp_path / "converted.cs")
    assert dataset["uid"].tolist() == fields["uid"].tolist()
    assert dataset["blob/path"][0] == "J1/extract/stack.mrcs"
    dataset.save(tmp_path / "saved.cs")
    expected, actual = (ParticleTable(tmp_path / f"{n}.cs").columns for n in ("converted", "saved"))
    assert set(actual.columns) == set(expected.columns)
    assert all(
        actual.get_strings(label) == expected.get_strings(label) for label in expected.columns
    )
    dataset.save(tmp_path / "stream.cs", format=module.CSDAT_FORMAT)
    with pytest.raises(InputError, match="compressed stream format"):
        ParticleTable(tmp_path / "stream.cs")
