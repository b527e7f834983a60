"""The 2D tilt stacks and the pseudo-subtomograms of RELION 4 and 5.

The simulation follows RELION 5's source: tomogram.cpp, exp_model.cpp and subtomo.cpp.
"""

from itertools import product

import mrcfile
import numpy as np
import pytest
from helpers import read_posteriors
from scipy.spatial.transform import Rotation

import scipion_mlf
from scipion_mlf.algorithms.imaging.fourier import center_origin, get_fourier_sampling
from scipion_mlf.algorithms.imaging.poses import (
    Poses,
    convert_rotations_to_eulers,
    draw_random_rotations,
)
from scipion_mlf.errors import InputError
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import Table
from scipion_mlf.jobs.context import open_job
from scipion_mlf.options import SubtomogramOptions
from scipion_mlf.tests.synthetic import compute_correlation, create_two_states

BOX_SIZE, PIXEL_SIZE, TILT_PIXEL_SIZE, TOMOGRAM_SIZE = 24, 6.0, 2.0, 6000
TILTS = np.linspace(-57, 57, 20)
DOSES = 6.0 * np.argsort(np.argsort(np.abs(TILTS)))
HAND, DEFOCUS = -1, 12_000


def create_table(**columns):
    length = max(np.size(values) for values in columns.values())
    return Table(
        None,
        {
            f"rln{k}": list(map(str, np.broadcast_to(v, length).tolist()))
            for k, v in columns.items()
        },
    )


def format_vector(values):
    return "[" + ",".join(f"{value:g}" for value in values) + "]"


def compute_transfer(defoci, doses, scales):
    """Return RELION's dose-weighted CTFs (T, y, x // 2 + 1), at 300 kV and a Cs of 2.7 mm."""
    s = np.hypot(*np.meshgrid(np.fft.rfftfreq(BOX_SIZE), np.fft.fftfreq(BOX_SIZE))) / PIXEL_SIZE
    wavelength = 0.019687
    defoci, doses, scales = (values[:, None, None] for values in (defoci, doses, scales))
    phase = np.pi * wavelength * s**2 * (defoci - 2.7e7 * wavelength**2 * s**2 / 2)
    critical_dose = 0.245 * (s + 1e-9) ** -1.665 + 2.81
    return scales * np.sin(phase + np.arcsin(0.1)) * np.exp(-0.5 * doses / critical_dose)


def insert_linearly(values, matrices):
    """Return the sum of the planes `values` (T, y, x), as a whole 3D spectrum."""
    kx, ky = np.meshgrid(*[np.fft.fftfreq(BOX_SIZE) * BOX_SIZE] * 2)
    is_inside = np.hypot(kx, ky) < BOX_SIZE / 2
    points = np.column_stack([kx[is_inside], ky[is_inside]]) @ matrices[:, :2]
    total = np.zeros((BOX_SIZE,) * 3, complex)
    for corner in product((0, 1), repeat=3):
        voxels = np.floor(points).astype(int) + corner
        weights = np.prod(1 - np.abs(points - voxels), axis=2)
        np.add.at(total, tuple((voxels % BOX_SIZE).T[::-1]), (weights * values[:, is_inside]).T)
    return total


def render_subtomogram(state, rotation, origin):
    centers = state.centers @ rotation - origin / BOX_SIZE
    return center_origin(type(state)(centers, state.sigma).render_volume(BOX_SIZE))


def simulate_tilt_series(directory, rng, states, count, layout, noise_level=0.0):
    """Write a project in `layout`, and return the path of its particles, and their labels."""
    angles = np.column_stack([0 * TILTS + 7, TILTS, 0 * TILTS + 83])
    rx, ry, rz = (Rotation.from_rotvec(np.radians(angles) * axis) for axis in np.eye(3))
    projections, scales = (rz * ry * rx).as_matrix(), np.cos(np.radians(TILTS))
    rotations, frames = (draw_random_rotations(rng, count) for _ in range(2))
    origins, positions = rng.normal(0, 1, (count, 3)), rng.uniform(-5000, 5000, (count, 3))
    labels, is_visible = np.arange(count) % len(states), rng.random((count, len(TILTS))) < 0.9
    (directory / "Extract").mkdir(parents=True)
    for n, visible in enumerate(is_visible):
        matrices = projections[visible] @ frames[n].T
        poses = Poses(rotations[n] @ matrices.swapaxes(1, 2), (matrices @ origins[n])[:, :2])
        sampling = get_fourier_sampling(BOX_SIZE, BOX_SIZE // 2 - 1)
        spectra = states[labels[n]].compute_projection_spectra(poses, BOX_SIZE)
        images = sampling.compute_inverse_fft(spectra.astype("c8"))
        defoci = DEFOCUS + HAND * projections[visible, 2] @ positions[n]
        transfer = compute_transfer(defoci, DOSES[visible], scales[visible])
        noise = noise_level * rng.standard_normal(images.shape)
        spectra = np.fft.rfft2(images / images.std()) * transfer + np.fft.rfft2(noise)
        images = np.fft.irfft2(spectra * (1 if layout == "plain stacks" else transfer))
        if layout == "volumes":
            spectra = np.fft.fft2(np.fft.ifftshift(images, (1, 2)))
            images = center_origin(np.fft.ifftn(insert_linearly(spectra, matrices)).real)
            squares = np.fft.fft2(np.fft.irfft2(transfer**2))
            weights = [insert_linearly(values, matrices) for values in (squares, squares**0)]
            weights = np.concatenate(weights).real[..., : BOX_SIZE // 2 + 1]
            mrcfile.write(directory / f"Extract/{n}_weights.mrc", weights.astype("f4"))
        suffix = "data.mrc" if layout == "volumes" else "stack2d.mrcs"
        mrcfile.write(directory / f"Extract/{n}_{suffix}", images.astype("f4"))

    def name_columns(pattern, names, values):
        return {pattern.format(name): column for name, column in zip(names, values.T)}

    angle_names = "Rot", "Tilt", "Psi"
    columns = {
        "TomoName": "TS_1",
        "OpticsGroup": 1,
        "ImageName": [f"Extract/{n}_{suffix}" for n in range(count)],
        **name_columns("Angle{}", angle_names, convert_rotations_to_eulers(rotations)),
        **name_columns("TomoSubtomogram{}", angle_names, convert_rotations_to_eulers(frames)),
        **name_columns("Origin{}Angst", "XYZ", origins * PIXEL_SIZE),
    }
    if layout == "volumes":
        columns["CtfImage"] = [f"Extract/{n}_weights.mrc" for n in range(count)]
    else:
        columns["TomoVisibleFrames"] = list(map(format_vector, is_visible))
    tilts = {"DefocusU": DEFOCUS, "DefocusV": DEFOCUS, "DefocusAngle": 0}
    tilts.update(MicrographPreExposure=DOSES, CtfScalefactor=scales)
    tomogram = {"TomoName": "TS_1", "TomoHand": HAND}
    if layout == "matrix stacks":  # RELION 4 and Warp
        pixels = positions / TILT_PIXEL_SIZE + TOMOGRAM_SIZE / 2
        columns.update(name_columns("Coordinate{}", "XYZ", pixels))
        tomogram.update({f"TomoSize{axis}": TOMOGRAM_SIZE for axis in "XYZ"})
        for axis, rows in zip("XYZ", projections.swapaxes(0, 1)):
            tilts[f"TomoProj{axis}"] = [format_vector([*row, 100]) for row in rows]
        blocks = {"global": create_table(**tomogram), "TS_1": create_table(**tilts)}
    else:
        columns.update(name_columns("CenteredCoordinate{}Angst", "XYZ", positions))
        tilts.update(name_columns("Tomo{}", ("XTilt", "YTilt", "ZRot"), angles))
        write_star(directory / "TS_1.star", {"TS_1": create_table(**tilts)})
        blocks = {"global": create_table(**tomogram, TomoTiltSeriesStarFile="TS_1.star")}
    write_star(directory / "tomograms.star", blocks)
    optics = create_table(
        OpticsGroup=1,
        Voltage=300,
        SphericalAberration=2.7,
        AmplitudeContrast=0.1,
        TomoTiltSeriesPixelSize=TILT_PIXEL_SIZE,
        ImagePixelSize=PIXEL_SIZE,
        ImageSize=BOX_SIZE,
        ImageDimensionality=2 + (layout == "volumes"),
        CtfDataAreCtfPremultiplied=int(layout != "plain stacks"),
    )
    path = directory / "Extract/particles.star"
    general = create_table(TomoSubTomosAre2DStacks=int(layout != "volumes"))
    write_star(path, {"general": general, "optics": optics, "particles": create_table(**columns)})
    (directory / "Extract/optimisation_set.star").write_text(
        "data_\n_rlnTomoParticlesFile Extract/particles.star\n"
        "_rlnTomoTomogramsFile tomograms.star\n"
    )
    return path, labels


@pytest.mark.parametrize("layout", ["stacks", "plain stacks", "matrix stacks", "volumes"])
def test_subtomogram_equals_its_transfer_function_times_the_rotated_map(tmp_path, rng, layout):
    state = create_two_states(rng)[0]
    path, _ = simulate_tilt_series(tmp_path, rng, [state], 4, layout)
    with open_job(path, SubtomogramOptions(), tmp_path, 100) as (data, *_):
        sampling = data.particles.get_sampling(9)
        spectra, transfer = data.particles.load_spectra(np.arange(4), sampling)
        poses = data.read_poses()
    correlations = []
    for n in range(4):
        volume = render_subtomogram(state, poses.rotations[n], poses.origins[n])
        expected = transfer[n] * sampling.compute_fft(volume[None])[0]
        is_fine = sampling.shell_indices > 5  # where the CTF depends most on the height
        pair = (values[is_fine].astype("c8").view("f4") for values in (spectra[n], expected))
        correlations.append(compute_correlation(*pair))
    assert np.mean(correlations) > 0.93, "the opposite rlnTomoHand gives about 0.5"


@pytest.mark.parametrize("layout", ["stacks", "volumes"])
def test_noise_of_the_merged_tilts_is_counted_once(tmp_path, rng, layout):
    """A matched filter's variance must be what the likelihood assumes."""
    state = create_two_states(rng)[0]
    path, _ = simulate_tilt_series(tmp_path, rng, [state], 6, layout, noise_level=1000)
    with open_job(path, SubtomogramOptions(), tmp_path, 100) as (data, *_):
        sampling = data.particles.get_sampling(10)
        spectra, transfer, variance = data.particles.load_spectra_and_variance(
            np.arange(6), sampling, data.total_power
        )
    rotations = draw_random_rotations(rng, 60)
    volumes = [render_subtomogram(state, rotation, 0) for rotation in rotations]
    templates = sampling.compute_fft(np.array(volumes)) * sampling.shell_indices**2
    scores = ((spectra * transfer / variance) @ templates.conj().T).real
    expected = (transfer**2 / variance) @ (np.abs(templates) ** 2).T / 2
    assert np.mean(scores**2 / expected) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("layout", ["stacks", "volumes"])
def test_states_and_poses_are_recovered_from_tilt_series(tmp_path, rng, layout):
    states = create_two_states(rng)
    path, labels = simulate_tilt_series(tmp_path, rng, states, 40, layout, noise_level=1)
    reference = center_origin(states[0].render_volume(BOX_SIZE))
    write_mrc(tmp_path / "reference.mrc", reference, PIXEL_SIZE)
    output_directory = tmp_path / "run"
    report = scipion_mlf.classify_subtomograms(
        path.with_name("optimisation_set.star"),
        output_directory,
        reference=tmp_path / "reference.mrc",
        diameter=110,
    )
    assert sum(entry["particles"] > 0 for entry in report["classes"]) == 2
    classes = read_posteriors(output_directory).argmax(axis=1)
    assert len(set(zip(classes, labels))) == 2
    found, true = (ParticleTable(table).read_poses(1, 3) for table in (output_directory, path))
    errors = Rotation.from_matrix(found.rotations @ true.rotations.swapaxes(1, 2))
    assert np.degrees(np.median((errors * errors.mean().inv()).magnitude())) < 3
    assert "general" in read_star(output_directory / "particles.star")
    with open_job(output_directory, SubtomogramOptions(), tmp_path, 100) as (data, *_):
        assert len(data.particles) == 40


@pytest.mark.parametrize(
    ("file_name", "old", "new", "message"),
    [
        ("Extract/optimisation_set.star", None, None, "give --tomograms"),
        ("tomograms.star", "\nTS_1 ", "\nTS_2 ", "lacks the tomogram TS_1"),
        ("Extract/particles.star", "[1,", "[", "a 0 or 1 for each of its tilts"),
        ("Extract/particles.star", "[1,", "[0,", "a 1 for each image of its stack"),
        ("Extract/particles.star", "[1,", "[x,", "a list of numbers"),
    ],
)
def test_inconsistent_tilt_series_is_rejected(tmp_path, rng, file_name, old, new, message):
    path, _ = simulate_tilt_series(tmp_path, rng, create_two_states(rng), 4, "stacks")
    if old:
        (tmp_path / file_name).write_text((tmp_path / file_name).read_text().replace(old, new))
    else:
        (tmp_path / file_name).unlink()
    with pytest.raises(InputError, match=message):
        scipion_mlf.classify_subtomograms(path, tmp_path / "run")
