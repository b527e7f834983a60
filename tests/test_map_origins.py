"""References and masks are positioned by their headers, and output maps overlay them."""

import mrcfile
import numpy as np
import pytest
from helpers import write_posed_variant

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.algorithms.data.common_grid import ImageGrid
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, center_origin
from scipion_mlf.algorithms.imaging.masks import create_sphere_union_mask
from scipion_mlf.io.images import ImageFile, read_map
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.references import MapFrame
from scipion_mlf.tests.synthetic import compute_correlation

PIXEL_SIZE, GRID = 6.25, VolumeGrid(32, 3)
MASK = center_origin(create_sphere_union_mask(np.array([[0.2, -0.1, 0.05]]), 0.12, GRID))
CROP, CROP_START = np.s_[11:25, 7:19, 16:29], np.array([16, 7, 11])
BOX_ORIGINS = {"corner": (0, 0, 0), "center": (-100, -100, -100), "model": (312.5, -62.5, 1000)}


def read_positioned_mask(path, references=()):
    frame = MapFrame.from_inputs(ImageGrid(32, PIXEL_SIZE), 3, references, (0, 0, 0))
    return center_origin(frame.read_mask(path, GRID))


@pytest.mark.parametrize("convention", BOX_ORIGINS)
@pytest.mark.parametrize("field", ["origin", "start", "permuted start"])
def test_cropped_mask_is_restored_to_its_position(mixture, tmp_path, convention, field):
    origin = BOX_ORIGINS[convention] + PIXEL_SIZE * CROP_START
    write_mrc(
        tmp_path / "reference.mrc", mixture.render_volume(), PIXEL_SIZE, BOX_ORIGINS[convention]
    )
    x, y, z = np.rint(origin / PIXEL_SIZE).astype(int)
    values = MASK[CROP].transpose(2, 0, 1) if field == "permuted start" else MASK[CROP]
    with mrcfile.new(tmp_path / "mask.mrc", values.copy()) as file:
        file.voxel_size, header = PIXEL_SIZE, file.header
        if field == "origin":
            header.origin = tuple(origin)
        elif field == "start":
            header.nxstart, header.nystart, header.nzstart = x, y, z
        else:
            header.mapc, header.mapr, header.maps = 2, 3, 1
            header.nxstart, header.nystart, header.nzstart = y, z, x
    positioned = read_positioned_mask(tmp_path / "mask.mrc", [tmp_path / "reference.mrc"])
    np.testing.assert_allclose(positioned, MASK, atol=1e-4)
    if convention == "model":
        with pytest.raises(InputError, match="is outside the box"):
            read_positioned_mask(tmp_path / "mask.mrc")
    else:
        np.testing.assert_allclose(read_positioned_mask(tmp_path / "mask.mrc"), MASK, atol=1e-4)


def test_uncropped_masks_are_positioned_for_any_origin_and_voxel_size(tmp_path):
    path = tmp_path / "mask.mrc"
    for values, origin in [
        *((MASK, origin) for origin in BOX_ORIGINS.values()),
        (np.pad(MASK, 4), (0, 0, 0)),
        (np.pad(MASK, 4), (-25, -25, -25)),
        (np.roll(MASK, -3, axis=2), (3 * PIXEL_SIZE, 0, 0)),
    ]:
        write_mrc(path, values, PIXEL_SIZE, origin)
        np.testing.assert_allclose(read_positioned_mask(path), MASK, atol=1e-4)
    oversampled = center_origin(VolumeGrid(64, 3).create_sphere_mask(0.3, 0.1))
    write_mrc(path, oversampled[::2, ::2], (PIXEL_SIZE / 2, PIXEL_SIZE, PIXEL_SIZE))
    np.testing.assert_allclose(read_positioned_mask(path), oversampled[::2, ::2, ::2], atol=0.03)


def test_maps_overlay_a_cropped_reference_in_subsequent_runs(mixture, tmp_path):
    start, origin = np.array([4, 1, 2]), np.array(BOX_ORIGINS["center"])
    cropped = mixture.render_volume()[2:, 1:-2, 4:]
    write_mrc(tmp_path / "reference.mrc", cropped, PIXEL_SIZE, origin + PIXEL_SIZE * start)
    options = {"reference": tmp_path / "reference.mrc", "classes": 1, "iterations": 5}
    scipion_mlf.classify3d(mixture.star, tmp_path / "run", **options)
    scipion_mlf.reconstruct(tmp_path / "run", tmp_path / "next")
    for path in (tmp_path / "run/class_001.mrc", tmp_path / "next/map.mrc"):
        assert ImageFile.from_path(path).origin == tuple(origin)
        assert compute_correlation(read_map(path)[0], mixture.render_volume()) > 0.85


def test_fixed_pose_job_gives_the_same_result_for_full_and_cropped_masks(mixture, tmp_path):
    write_mrc(tmp_path / "full.mrc", MASK, PIXEL_SIZE)
    write_mrc(tmp_path / "cropped.mrc", MASK[CROP], PIXEL_SIZE, PIXEL_SIZE * CROP_START)
    star_path = write_posed_variant(mixture, tmp_path)
    options = {"subparticles": "none", "diameter": 160}
    full, cropped = (
        scipion_mlf.occupancy(star_path, tmp_path / name, focus=tmp_path / f"{name}.mrc", **options)
        for name in ("full", "cropped")
    )
    np.testing.assert_allclose(cropped["sites"], full["sites"], atol=0.2)
    np.testing.assert_allclose(full["sites"], [[40, -20, 10]], atol=2)


def test_converted_crystallographic_map_is_unchanged_in_gemmi(shared_data, tmp_path):
    import gemmi

    source = shared_data / "formats/mrc/EMD-3001.map"
    scipion_mlf.convert(source, tmp_path / "copy.mrc")
    expected, actual = (
        gemmi.read_ccp4_map(str(path), setup=True).grid for path in (source, tmp_path / "copy.mrc")
    )
    assert actual.spacegroup == expected.spacegroup
    assert actual.unit_cell.parameters == pytest.approx(expected.unit_cell.parameters)
    np.testing.assert_array_equal(actual.array, expected.array)


def test_new_pixel_size_scales_the_origin_of_a_converted_map(tmp_path):
    write_mrc(tmp_path / "map.mrc", MASK, 2, (10, -4, 6))
    scipion_mlf.convert(tmp_path / "map.mrc", tmp_path / "copy.mrc", pixel_size=3)
    copy = ImageFile.from_path(tmp_path / "copy.mrc")
    assert (copy.voxel_size, copy.origin) == ((3, 3, 3), (15, -6, 9))
