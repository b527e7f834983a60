"""Post-processing recovers the known resolution, B-factor and anisotropy of simulated half maps."""

import re

import mrcfile
import numpy as np
import pytest

import scipion_mlf
from scipion_mlf.algorithms.analysis.postprocess.directional import compute_directional_fsc
from scipion_mlf.algorithms.analysis.postprocess.local_resolution import compute_local_resolution
from scipion_mlf.algorithms.analysis.postprocess.resolution import (
    compute_fsc_curves,
    find_crossing_shell,
)
from scipion_mlf.algorithms.backend.executor import Executor
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, center_origin, uncenter_origin
from scipion_mlf.algorithms.imaging.fsc import compute_fsc
from scipion_mlf.io.mrc import write_mrc

GRID, PIXEL_SIZE, B_FACTOR = VolumeGrid(64, 3), 1.5, 200
BOX_SIZE_ANGSTROM = GRID.size * PIXEL_SIZE
ORIGIN = (-30.0, 12.0, 6.0)


def create_molecule(rng, b_factor=B_FACTOR):
    """Return random point atoms in a ball, whose spectrum is flat but for `b_factor`."""
    atoms = (rng.random(GRID.shape) < 0.2) * (GRID.create_sphere_mask(0.26, 0.001) > 0.5)
    envelope = np.exp(-b_factor / 4 * (GRID.radial_frequency / BOX_SIZE_ANGSTROM) ** 2)
    return GRID.compute_inverse_fft(GRID.compute_fft(atoms.astype(np.float32)) * envelope)


def add_noise(rng, volume, sigma=0.12):
    return (volume + rng.normal(0, sigma, (2, *GRID.shape))).astype(np.float32)


def write_half_maps(directory, half_maps):
    paths = [directory / f"run_half{number}_class001_unfil.mrc" for number in (1, 2)]
    for path, values in zip(paths, center_origin(half_maps)):
        write_mrc(path, values, PIXEL_SIZE, ORIGIN)
    return paths


@pytest.fixture(scope="module")
def truth():
    return create_molecule(np.random.default_rng(1))


@pytest.fixture(scope="module")
def half_paths(truth, tmp_path_factory):
    half_maps = add_noise(np.random.default_rng(2), truth)
    return write_half_maps(tmp_path_factory.mktemp("half_maps"), half_maps)


@pytest.fixture(scope="module")
def result(half_paths):
    return scipion_mlf.postprocess(half_paths, half_paths[0].parent / "out", threads=1)


def test_resolution_is_where_the_map_departs_from_the_truth(result, truth):
    mask = uncenter_origin(result.mask)
    mean_map = np.mean([mrcfile.read(path) for path in result.path.parent.glob("run_half*")], 0)
    true_shell = find_crossing_shell(
        compute_fsc(uncenter_origin(mean_map) * mask, truth * mask), 0.5
    )
    assert BOX_SIZE_ANGSTROM / result["resolution"] == pytest.approx(true_shell, abs=1.1)
    assert result["resolution_limit"] is None
    assert result["warnings"] == []


def test_sharpening_recovers_the_b_factor_and_the_atoms(result, truth):
    assert result["b_factor"] == pytest.approx(-B_FACTOR, rel=0.2)
    cutoff = BOX_SIZE_ANGSTROM / result["resolution"]
    expected = GRID.apply_low_pass(create_molecule(np.random.default_rng(1), 0), cutoff)
    is_inside = GRID.create_sphere_mask(0.2, 0.001) > 0.5
    sharpened, unsharpened = uncenter_origin(result.sharpened_map), truth
    # Even the noise-free map is a worse picture of the atoms, until it is sharpened.
    errors = [np.std((volume - expected)[is_inside]) for volume in (sharpened, unsharpened)]
    assert errors[0] < errors[1]


def test_mask_covers_the_particle_and_keeps_the_header_origin(result):
    mask = uncenter_origin(result.mask)
    assert mask[GRID.create_sphere_mask(0.26, 0.001) > 0.5].min() > 0.99
    assert mask[GRID.create_sphere_mask(0.45, 0.001) < 0.5].max() < 0.05
    for name in "mask", "map_sharpened", "local_resolution":
        with mrcfile.open(result.path / f"{name}.mrc") as file:
            assert file.header.origin.item() == ORIGIN


def test_relion_postprocess_agrees(result, half_paths, run_relion):
    command = f"relion_postprocess --i {half_paths[0].name} --mask out/mask.mrc --o ./relion"
    text = run_relion(f"{command} --angpix {PIXEL_SIZE}", half_paths[0].parent)
    resolution = float(re.search(r"FINAL RESOLUTION:\s+(\S+)", text)[1])
    shells = BOX_SIZE_ANGSTROM / np.array([resolution, result["resolution"]])
    assert abs(shells[0] - shells[1]) < 1.1


def test_phase_randomization_removes_the_correlation_from_a_hard_mask(truth, rng):
    half_maps = add_noise(rng, truth, 0.03)
    half_maps += GRID.apply_low_pass(30 * truth, 5)
    hard_mask = (truth > 0.2).astype(np.float32)
    curves = compute_fsc_curves(half_maps, hard_mask, 0, rng)
    assert curves.masked[-4:].mean() > 0.5
    assert curves.corrected[-4:].mean() < curves.masked[-4:].mean() / 2


def test_local_resolution_distinguishes_a_blurred_region(rng):
    is_left = np.broadcast_to(GRID.coordinates[2] < 0, GRID.shape)
    molecules = [create_molecule(np.random.default_rng(1), value) for value in (150, 600)]
    shells = compute_local_resolution(
        add_noise(rng, np.where(is_left, *molecules)), 24, 31, Executor()
    )
    is_core = GRID.create_sphere_mask(0.22, 0.001) > 0.5
    for b_factor, sign in (150, -1), (600, 1):
        # The SSNR of a half map, 0.16 exp(-B s² / 2) / 0.12², is 1/6 where the FSC is 0.143.
        expected = BOX_SIZE_ANGSTROM * np.sqrt(2 / b_factor * np.log(6 * 0.16 / 0.12**2))
        actual = np.median(shells[is_core & (sign * GRID.coordinates[2] > 0.15)])
        assert actual == pytest.approx(expected, rel=0.2)


def test_missing_cone_is_reported_with_its_direction(truth, rng, result, tmp_path):
    is_measured = np.abs(GRID.frequencies[1]) <= 0.85 * GRID.radial_frequency + 1
    blurred = GRID.compute_inverse_fft(GRID.compute_fft(truth) * is_measured)
    half_maps = [
        scipion_mlf.VoxelMap(v, PIXEL_SIZE) for v in center_origin(add_noise(rng, blurred))
    ]
    report = scipion_mlf.postprocess(half_maps, tmp_path, b_factor=-50, threads=1)
    assert abs(report["directional"]["worst_direction"][1]) > 0.9
    assert "preferred orientation" in " ".join(report["warnings"])
    assert report["b_factor"] == -50
    assert result["directional"]["area_ratio"] > 0.65


def test_identical_maps_are_resolved_in_every_direction(truth):
    directional = compute_directional_fsc(np.stack([truth, truth]), 31, 31)
    np.testing.assert_allclose(directional.curves, 1, atol=1e-4)


@pytest.mark.parametrize(
    ("create_maps", "message"),
    [
        (lambda rng, maps: [maps[0], maps[0]], "has the same values"),
        (lambda rng, maps: [maps[0], maps[1][:32, :32, :32]], "32 voxels of 1.5 Å"),
        (lambda rng, maps: [maps[0][:32], maps[1][:32]], "give a cubic half map"),
        (lambda rng, maps: [maps[0]], "give exactly 2"),
        (lambda rng, maps: add_noise(rng, 0), "no significant FSC"),
    ],
)
def test_invalid_half_maps_are_rejected(create_maps, message, truth, rng, tmp_path):
    maps = [scipion_mlf.VoxelMap(v, PIXEL_SIZE) for v in create_maps(rng, add_noise(rng, truth))]
    with pytest.raises(scipion_mlf.InputError, match=message):
        scipion_mlf.postprocess(maps, tmp_path / "out", threads=1)
    assert not (tmp_path / "out").exists()
