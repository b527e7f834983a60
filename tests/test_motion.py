"""Curves, surfaces, landscapes, trajectory maps and poses recover simulated continuous motions."""

import json

import mrcfile
import numpy as np
import pytest
from helpers import write_posed_variant, write_variant
from scipy.spatial.transform import Rotation

import scipion_mlf
from scipion_mlf.algorithms.analysis.variability import nuisances
from scipion_mlf.algorithms.analysis.variability.landscape import Landscape
from scipion_mlf.algorithms.analysis.variability.manifold_search import find_manifold, is_continuous
from scipion_mlf.algorithms.em.selection.latent_mixture import LatentData
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.alignments import format_pose_columns
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.jobs.classify3d import select_moving_classes
from scipion_mlf.tests.synthetic import DIAMETER, compute_correlation, simulate_dataset

STEP_COUNT = 36  # of the simulated rotation


def observe_points(points, rng):
    """Return the data of `points` (N, R), each seen through its own random projection."""
    count, rank = points.shape
    projections = rng.standard_normal((count, 3 * rank, rank)) / np.sqrt(3 * rank)
    images = projections @ points[..., None] + rng.standard_normal((count, 3 * rank, 1))
    adjoints = projections.swapaxes(1, 2)
    return LatentData(
        (adjoints @ images)[..., 0].astype("f4"), (adjoints @ projections).astype("f4")
    )


def fit_points(points, rng):
    """Return the selected manifold, whether it is continuous, and the data."""
    points = points - points.mean(axis=0)
    data = observe_points(points, rng)
    training, validation = data[600:], data[:600]
    manifold = find_manifold(training, validation, np.cov(points.T), rng)
    return manifold, is_continuous(manifold, training, validation, rng), data


def create_arc(angles):
    return np.column_stack([6 * np.cos(angles), 6 * np.sin(angles), 2 * np.cos(2 * angles)])


@pytest.mark.parametrize("degrees", [120, 290, 360])
def test_uniform_motion_is_a_curve_of_the_true_topology_without_modes(rng, degrees):
    manifold, is_motion, data = fit_points(
        create_arc(np.radians(rng.uniform(0, degrees, 3000))), rng
    )
    assert is_motion
    assert (manifold.grid.dimensions, manifold.grid.is_closed) == (1, degrees == 360)
    landscape = Landscape.from_particles(manifold, data)
    assert landscape.modes == []
    steps = np.diff(create_arc(np.radians(np.linspace(0, degrees, 500))), axis=0)
    path = manifold.centers[landscape.find_path()]
    length = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
    assert length == pytest.approx(np.linalg.norm(steps, axis=1).sum(), rel=0.12)


def test_gaussian_motion_has_one_mode_at_its_mean(rng):
    points = create_arc(rng.normal(1, 0.4, 3000))
    manifold, is_motion, data = fit_points(points, rng)
    assert is_motion
    (mode,) = Landscape.from_particles(manifold, data).modes
    x, y, _ = manifold.centers[mode.node] + points.mean(axis=0)
    assert np.arctan2(y, x) == pytest.approx(1, abs=0.2)


def test_overlapping_preferred_positions_have_the_true_populations(rng):
    is_first = rng.random(5000) < 0.7
    angles = np.where(is_first, 0.7, 1.5) + rng.normal(0, 0.16, 5000)
    angles = np.where(rng.random(5000) < 0.25, rng.uniform(0, 2.2, 5000), angles)
    manifold, is_motion, data = fit_points(create_arc(angles), rng)
    assert is_motion
    modes = Landscape.from_particles(manifold, data).modes
    expected = np.mean(angles < 1.13)  # the minimum of the true density
    assert [mode.population for mode in modes] == pytest.approx([expected, 1 - expected], abs=0.03)
    assert 0.003 < modes[0].population_error < 0.03


def test_two_independent_motions_are_a_surface_whose_path_follows_the_dense_valley(rng):
    x = np.where(rng.random(4000) < 0.5, rng.normal(0, 1.3, 4000) + rng.choice([-6, 6], 4000), 0)
    x = np.where(x == 0, rng.uniform(-6, 6, 4000), x)
    y = 0.1 * x**2 + rng.normal(0, 2, 4000)
    points = np.column_stack([x, y, 0.05 * x * y])
    manifold, is_motion, data = fit_points(points, rng)
    assert is_motion
    assert manifold.grid.dimensions == 2
    landscape = Landscape.from_particles(manifold, data)
    assert [mode.population for mode in landscape.modes] == pytest.approx([0.5, 0.5], abs=0.15)
    x, y, _ = (manifold.centers[landscape.find_path()] + points.mean(axis=0)).T
    assert np.ptp(x) > 9
    assert np.abs(y - 0.1 * x**2).max() < 1.7  # a straight path would be off by 3


@pytest.mark.parametrize(
    "states",
    [
        [[0, 0, 0], [2, 0, 0]],
        [[0, 0, 0], [6, 0, 0], [0, 5, 0], [6, 5, 0]],
        4 * np.indices((2, 2, 2)).reshape(3, -1).T,
    ],
    ids=["overlapping", "two_ligands", "three_ligands"],
)
def test_discrete_states_are_no_motion(rng, states):
    assert not fit_points(np.array(states, float)[rng.integers(len(states), size=3000)], rng)[1]


def test_nuisances_have_the_true_variances_and_are_integrated_out_exactly(rng):
    points = rng.standard_normal((20_000, 4)) * [5, 5, 1.5, 0]
    joint = observe_points(points, rng)
    precisions = nuisances.estimate_nuisance_precisions(joint, 2)
    np.testing.assert_allclose(1 / precisions, [1.5**2, 0], atol=0.2)
    expected = joint.marginalize_variation(np.diag([0, 0, *(1 / precisions)]))[0]
    actual = nuisances.marginalize_nuisances(joint, precisions)
    np.testing.assert_allclose(actual.overlaps, expected.overlaps[:, :2], atol=1e-3)
    np.testing.assert_allclose(actual.grams, expected.grams[:, :2, :2], atol=1e-3)


def create_rotating_arm(rng, angles):
    body = GaussianPhantom.create_random_molecule(rng)
    arm = GaussianPhantom.create_random_cluster(rng, np.array([0.13, 0, 0.2]), 0.05, 30).centers
    rotations = (Rotation.from_euler("z", angle, True) for angle in angles)
    return [body + GaussianPhantom(rotation.apply(arm), 0) for rotation in rotations]


@pytest.fixture(scope="module")
def rotation_run(tmp_path_factory):
    """A full turn of an arm, analysed from poses with errors of about 3°."""
    rng, directory = np.random.default_rng(0), tmp_path_factory.mktemp("rotation")
    states = create_rotating_arm(rng, np.arange(STEP_COUNT) * 360 / STEP_COUNT)
    dataset = simulate_dataset(directory / "input", rng, states, 1200, snr=0.4)
    poses = nuisances.offset_poses(dataset.poses, rng.normal(0, [0.03] * 3 + [0.15] * 2, (1200, 5)))
    path = write_variant(dataset, directory, **format_pose_columns(poses, dataset.pixel_size))
    report = scipion_mlf.covariance(path, directory / "out", diameter=DIAMETER, frames=8)
    return dataset, poses, directory / "out", report


def test_full_turn_is_a_closed_curve_on_which_the_particles_are_in_order(rotation_run):
    dataset, _, output_directory, report = rotation_run
    assert (report["motion"]["shape"], report["motion"]["modes"]) == ("closed curve", [])
    assert sum(entry["significant"] for entry in report["components"]) > 6
    positions = np.load(output_directory / "positions.npy")[:, 0]
    columns = ParticleTable(output_directory / "particles.star").columns
    np.testing.assert_allclose(columns.parse_numbers("mlfPosition1"), positions, atol=1e-4)
    phases = np.exp(2j * np.pi * (positions - np.outer([1, -1], dataset.labels) / STEP_COUNT))
    phases = max(phases, key=lambda values: abs(values.mean()))
    assert np.median(np.abs(np.angle(phases / phases.mean(), deg=True))) < 5
    assert "<h2>Trajectory</h2>" in (output_directory / "report.html").read_text()


def test_trajectory_maps_show_the_arm_better_than_the_linear_series(rotation_run):
    dataset, _, output_directory, _ = rotation_run
    states = np.array([dataset.render_volume(state) for state in range(STEP_COUNT)])
    mean = mrcfile.read(output_directory / "map.mrc")

    def match_states(pattern):
        """Return each map's correlations with the states, after subtracting their means."""
        maps = [mrcfile.read(path) - mean for path in sorted(output_directory.glob(pattern))]
        return np.array(
            [[compute_correlation(m, s) for s in states - states.mean(0)] for m in maps]
        )

    correlations = match_states("trajectory_???.mrc")
    assert correlations.max(axis=1).min() > max(0.8, match_states("series_*.mrc").max() + 0.1)
    steps = np.diff(correlations.argmax(axis=1)) % STEP_COUNT
    assert np.minimum(steps, STEP_COUNT - steps) == pytest.approx([STEP_COUNT / 8] * 7, abs=1.6)
    first, second = (mrcfile.read(output_directory / f"trajectory_001_half{n}.mrc") for n in (1, 2))
    assert 0.5 < compute_correlation(first, second) < 0.999


def test_poses_are_refined_towards_the_truth(rotation_run):
    dataset, poses, output_directory, _ = rotation_run
    refined = ParticleTable(output_directory / "particles.star").read_poses(dataset.pixel_size, 2)
    before, after = (
        np.median(dataset.compute_angular_errors(p.rotations)) for p in (poses, refined)
    )
    assert after < 0.8 * before
    before, after = (np.std(p.origins - dataset.poses.origins) for p in (poses, refined))
    assert after < 0.8 * before


def test_handover_includes_adjacent_segments_but_no_distinct_state():
    links = [(2, 0.1, [1, 2]), (1, 0.1, [1, 2]), (2, 0.15, []), (3, 0.9, [])]
    links += [(6, 0.1, [5, 6]), (5, 0.1, [5, 6])]
    entries = [
        {"number": number, "share": 1 / number, "junk": False, "nearest": nearest, "gain": gain}
        for number, (nearest, gain, _) in enumerate(links, 1)
    ]
    assert select_moving_classes(entries, shares_frame=True) == []
    for entry, (_, _, group) in zip(entries, links):
        entry.update({"continuum": group} if group else {})
    assert select_moving_classes(entries, shares_frame=True) == [1, 2, 3, 5, 6]
    assert select_moving_classes(entries, shares_frame=False) == [1, 2, 3]


def test_classify3d_hands_a_continuum_over_and_resumes_that_analysis(tmp_path, rng):
    states = create_rotating_arm(rng, np.linspace(-25, 25, 25))
    dataset = simulate_dataset(tmp_path / "input", rng, states, 600)
    path, directory = write_posed_variant(dataset, tmp_path), tmp_path / "out"
    options = {"keep_poses": True, "classes": 2, "diameter": DIAMETER}
    scipion_mlf.classify3d(path, directory, skip_motion=True, **options)
    # So few particles cannot establish a continuum, which test_model_selection.py covers.
    report = json.loads((directory / "report.json").read_text())
    for entry in report["classes"][:2]:
        entry["continuum"] = [1, 2]
    (directory / "report.json").write_text(json.dumps(report))
    scipion_mlf.classify3d(path, directory, skip_motion=True, **options)
    assert not (directory / "motion").exists()
    scipion_mlf.classify3d(path, directory, **options)
    assert json.loads((directory / "report.json").read_text()) == report
    motion = json.loads((directory / "motion/report.json").read_text())["motion"]
    assert (motion["shape"], motion["rotation_change"], motion["modes"]) == ("open curve", 0, [])
    table = ParticleTable(directory / "motion/particles.star").columns
    indices = [int(name.partition("@")[0]) - 1 for name in table.get_strings("rlnImageName")]
    positions = table.parse_numbers("mlfPosition1")
    assert abs(compute_correlation(positions, dataset.labels[indices])) > 0.9
