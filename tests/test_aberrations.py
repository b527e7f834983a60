"""Beam tilt, Zernike aberrations and anisotropic magnification, against RELION's programs."""

from types import SimpleNamespace

import mrcfile
import numpy as np
import pytest

import scipion_mlf
from scipion_mlf.algorithms.data.common_grid import ImageGrid
from scipion_mlf.algorithms.imaging.fourier import center_origin
from scipion_mlf.algorithms.imaging.fsc import compute_fsc
from scipion_mlf.algorithms.imaging.masks import compute_pixel_radii
from scipion_mlf.algorithms.imaging.poses import Poses, draw_random_rotations
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.alignments import format_pose_columns
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import write_star
from scipion_mlf.io.table import Table, format_column

BOX_SIZE, PIXEL_SIZE, COUNT = 32, 1.2, 400
DEFOCUS = np.linspace(400, 1300, COUNT)  # Å; more would delocalise the signal out of the box
MATRIX = np.array([[1.09, 0.08], [-0.02, 0.93]])
ABERRATIONS = {
    "tilt": {"rlnBeamTiltX": 1.2, "rlnBeamTiltY": -0.8},
    # relion_ctf_refine moves the coma terms into the tilt, and RELION 3.1 overwrites them.
    "odd": {"rlnOddZernike": "[1,-2,40,0,0,-30]"},
    "even": {"rlnEvenZernike": "[0.3,6,0,-5,40,0,1,0,-60]"},
    "magnification": {f"rlnMagMat{i}{j}": value for (i, j), value in np.ndenumerate(MATRIX)},
}


def select_optics(names):
    return {label: value for name in names for label, value in ABERRATIONS[name].items()}


def write_table(path, poses, optics):
    values = {
        "rlnOpticsGroup": 1,
        "rlnOpticsGroupName": "first",
        "rlnVoltage": 300,
        "rlnSphericalAberration": 2.7,
        "rlnAmplitudeContrast": 0.1,
        "rlnImagePixelSize": PIXEL_SIZE,
        "rlnImageSize": BOX_SIZE,
        "rlnImageDimensionality": 2,
        **optics,
    }
    columns = {
        "rlnImageName": [f"{number}@images.mrcs" for number in range(1, COUNT + 1)],
        "rlnOpticsGroup": ["1"] * COUNT,
        "rlnDefocusU": format_column(DEFOCUS + 50),
        "rlnDefocusV": format_column(DEFOCUS - 50),
        "rlnDefocusAngle": ["30"] * COUNT,
        **format_pose_columns(poses, PIXEL_SIZE),
    }
    optics_table = Table(path, {label: [str(value)] for label, value in values.items()})
    write_star(path, {"optics": optics_table, "particles": Table(path, columns)})
    return path


def simulate_aberrated_images(phantom, poses, names):
    """Return exact projections, with the terms of the `ABERRATIONS` in `names` written out."""
    k = np.array(np.meshgrid(*[np.fft.fftfreq(BOX_SIZE)] * 2)).reshape(2, -1)  # cycles per pixel
    specimen_k = MATRIX @ k if "magnification" in names else k
    x, y = specimen_k / PIXEL_SIZE
    s2, wavelength = x * x + y * y, 0.0196876
    astigmatism = 50 * ((x * x - y * y) * np.cos(np.pi / 3) + 2 * x * y * np.sin(np.pi / 3))
    chi = np.pi * wavelength * (DEFOCUS[:, None] * s2 + astigmatism)
    chi += np.arcsin(0.1) - np.pi / 2 * 2.7e7 * wavelength**3 * s2**2
    phase = 2 * np.pi * poses.origins @ k
    if "even" in names:
        chi -= 0.3 + 6 * 2 * x * y - 5 * (x * x - y * y) + (6 * s2**2 - 6 * s2 + 1)
        chi -= 40 * ((x + 1j * y) ** 4).imag - 60 * ((x + 1j * y) ** 4).real
    if "odd" in names:
        phase += y - 2 * x
        phase += 40 * ((x + 1j * y) ** 3).imag - 30 * ((x + 1j * y) ** 3).real
    if "tilt" in names:
        phase -= 2 * np.pi * 2.7e7 * wavelength**2 * s2 * (1.2e-3 * x - 0.8e-3 * y)
    positions = BOX_SIZE * phantom.centers @ poses.rotations[:, :, :2]
    spectra = sum(np.exp(-2j * np.pi * atom @ specimen_k) for atom in positions.swapaxes(0, 1))
    envelope = np.exp(-2 * (np.pi * phantom.sigma * BOX_SIZE * PIXEL_SIZE) ** 2 * s2)
    spectra *= envelope * np.sin(chi) * np.exp(1j * phase)
    images = np.fft.ifft2(spectra.reshape(COUNT, BOX_SIZE, BOX_SIZE)).real
    return np.fft.fftshift(images, axes=(1, 2))


def write_case(directory, names):
    rng = np.random.default_rng(0)
    phantom = GaussianPhantom.create_random_cluster(rng, np.zeros(3), 0.28, 25)
    poses = Poses(draw_random_rotations(rng, COUNT), rng.normal(0, 1.5, (COUNT, 2)))
    images = simulate_aberrated_images(phantom, poses, names)
    images = images / images.std() + rng.normal(0, 1.5, images.shape)
    write_mrc(directory / "images.mrcs", images, PIXEL_SIZE)
    path = write_table(directory / "all.star", poses, select_optics(names))
    truth = center_origin(phantom.render_volume(BOX_SIZE))
    return SimpleNamespace(path=path, poses=poses, truth=truth)


@pytest.fixture(scope="module")
def aberrated(tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("aberrated"), ABERRATIONS)


def compute_outer_fsc(first, second):
    mask = np.clip(13 - compute_pixel_radii(BOX_SIZE, 3), 0, 3)
    return compute_fsc(first * mask, second * mask)[10:15].mean()


def reconstruct_map(path, directory):
    return scipion_mlf.reconstruct(path, directory, diameter=28, threads=1).map


def test_relion_recovers_the_map_from_the_simulated_images(aberrated, run_relion):
    """This pins the conventions of the simulation, and so of the following tests."""
    run_relion("relion_reconstruct --i all.star --o relion.mrc --ctf", aberrated.path.parent)
    volume = mrcfile.read(aberrated.path.with_name("relion.mrc"))
    assert compute_outer_fsc(volume, aberrated.truth) > 0.9


def test_aberrated_images_give_the_map_of_perfect_ones(aberrated, tmp_path):
    perfect = write_case(tmp_path, ())
    expected, actual = (
        compute_outer_fsc(reconstruct_map(case.path, tmp_path / name), case.truth)
        for name, case in (("perfect", perfect), ("aberrated", aberrated))
    )
    assert actual > expected - 0.02 > 0.9


@pytest.mark.parametrize("name", ABERRATIONS)
def test_each_correction_is_needed(name, aberrated, tmp_path):
    optics = select_optics(set(ABERRATIONS) - {name})
    path = write_table(aberrated.path.with_name(f"{name}.star"), aberrated.poses, optics)
    assert compute_outer_fsc(reconstruct_map(path, tmp_path), aberrated.truth) < 0.9


def test_refined_origins_are_written_for_the_stored_images(aberrated, tmp_path):
    result = scipion_mlf.refine(aberrated.path, tmp_path, diameter=28, local_search=10, threads=1)
    errors = result.poses.shifts / PIXEL_SIZE - aberrated.poses.origins
    # The origins in the corrected images differ from these by up to 9 % of their size.
    slopes = np.linalg.lstsq(aberrated.poses.origins, errors, rcond=None)[0]
    assert np.abs(slopes).max() < 0.02
    assert compute_outer_fsc(result.map, aberrated.truth) > 0.9


def test_images_that_a_job_writes_are_not_corrected_twice(aberrated, tmp_path):
    table = ParticleTable(aberrated.path).with_images(tmp_path / "new.mrcs", ImageGrid(16, 1.2))
    assert set(select_optics(ABERRATIONS)) & set(table.columns.columns) == {"rlnEvenZernike"}


@pytest.mark.parametrize(
    ("label", "value"),
    [("rlnMagMat00", "0"), ("rlnOddZernike", "[1,x]"), ("rlnEvenZernike", "[nan]")],
)
def test_invalid_optics_values_are_rejected(label, value, aberrated, tmp_path):
    path = write_table(aberrated.path.with_name(f"{label}.star"), aberrated.poses, {label: value})
    with pytest.raises(scipion_mlf.InputError, match=f"{label} is .* in row 1; give"):
        reconstruct_map(path, tmp_path)
