"""Gold-standard refinement recovers poses and maps, and claims only the resolution that it has."""

import json
from contextlib import nullcontext

import mrcfile
import numpy as np
import pytest
from helpers import read_class_numbers, write_variant
from scipy.spatial.transform import Rotation
from strict_device import StrictBackend

import scipion_mlf
from scipion_mlf.algorithms.backend import cuda
from scipion_mlf.algorithms.backend.arrays import register_backend
from scipion_mlf.algorithms.backend.executor import Executor
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, center_origin, uncenter_origin
from scipion_mlf.algorithms.imaging.fsc import compute_fsc
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.algorithms.methods.refinement.half_maps import filter_locally
from scipion_mlf.algorithms.methods.refinement.registration import register_maps
from scipion_mlf.cli import main
from scipion_mlf.io.checkpoint import load_state
from scipion_mlf.jobs.refine_plan import plan_refinements
from scipion_mlf.options import RefineOptions
from scipion_mlf.tests.synthetic import (
    BOX_SIZE_ANGSTROM,
    DIAMETER,
    compute_correlation,
    simulate_dataset,
    simulate_segments,
    superpose_onto,
    symmetrize_phantom,
)


def run_refinement(dataset, directory, star_path=None, **options):
    defaults = {"reference": dataset.reference, "diameter": DIAMETER, "threads": 1}
    return scipion_mlf.refine(star_path or dataset.star, directory, **{**defaults, **options})


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """400 particles with C2 symmetry, whose noise limits the resolution before Nyquist does."""
    rng = np.random.default_rng(3)
    phantom = symmetrize_phantom(GaussianPhantom.create_random_molecule(rng), "C2")
    phantom.sigma = 0.028
    return simulate_dataset(tmp_path_factory.mktemp("refine"), rng, [phantom], 400, snr=0.3)


@pytest.fixture(scope="module")
def result(dataset):
    return run_refinement(dataset, dataset.star.parent / "out", symmetry="C2", low_pass=40)


def test_poses_and_resolution_match_the_truth(dataset, result):
    errors = dataset.compute_angular_errors(result.poses.rotation_matrices, "C2")
    assert np.median(errors) < 8
    truth = dataset.states[0].render_volume(dataset.box_size)
    aligned = center_origin(superpose_onto(truth, uncenter_origin(result.map), 0.8))
    fsc = compute_fsc(np.mean(result.half_maps, axis=0) * result.mask, aligned * result.mask)
    assert result["converged"]
    assert result["resolution_limit"] is None
    # An FSC of c with the truth implies c² / (2 - c²) between the halves, ± 0.07 in these shells.
    assert result["fsc"] == pytest.approx((fsc**2 / (2 - fsc**2))[:16], abs=0.14)
    claimed_shell = round(BOX_SIZE_ANGSTROM / result["resolution"])
    assert fsc[claimed_shell] > 0.4
    assert fsc[claimed_shell + 1] < 0.6
    assert claimed_shell > 9


def test_written_half_sets_reproduce_the_half_maps(result, tmp_path):
    repeated = scipion_mlf.reconstruct(
        result, tmp_path, symmetry="C2", diameter=DIAMETER, threads=1
    )
    noise, repeated_noise = (np.subtract(*item.half_maps) for item in (result, repeated))
    assert compute_correlation(noise, repeated_noise) > 0.9
    assert repeated["resolution_limit"] is None


def test_postprocess_repeats_the_resolution(result, tmp_path):
    half_paths = [result.path / f"map_half{number}.mrc" for number in (1, 2)]
    repeated = scipion_mlf.postprocess(half_paths, tmp_path, mask=result.path / "mask.mrc")
    assert repeated["fsc"] == pytest.approx(result["fsc"], abs=0.002)


def test_pure_noise_claims_nothing_beyond_the_low_pass(dataset, rng, tmp_path):
    star_path = write_variant(dataset, tmp_path, rng.standard_normal((400, 32, 32)))
    report = run_refinement(dataset, tmp_path / "out", star_path, low_pass=40, iterations=6)
    assert report["resolution"] >= 40
    assert report["resolution_limit"] == "reference"
    assert "may show only that reference" in " ".join(report["warnings"])


def test_resumed_run_with_more_threads_equals_an_uninterrupted_one(dataset, result, tmp_path):
    options = {"symmetry": "C2", "low_pass": 40}
    count = len(result["iterations"]) - 1
    assert not run_refinement(dataset, tmp_path, iterations=count, threads=2, **options)[
        "converged"
    ]
    run_refinement(dataset, tmp_path, **options)
    for name in "map.mrc", "map_sharpened.mrc":
        assert (tmp_path / name).read_bytes() == (result.path / name).read_bytes()


def test_strict_device_gives_the_map_of_the_cpu(dataset, result, tmp_path, monkeypatch):
    register_backend(StrictBackend())
    monkeypatch.setattr(cuda, "open_gpu", lambda index: nullcontext(StrictBackend()))
    report = run_refinement(dataset, tmp_path, symmetry="C2", low_pass=40, gpu=0, iterations=3)
    for actual, expected in zip(report["iterations"], result["iterations"]):
        assert actual["log_likelihood"] == pytest.approx(expected["log_likelihood"], rel=0.01)


def test_adaptive_filter_keeps_detail_only_where_both_folds_have_it(rng):
    grid = VolumeGrid(48, 3)
    is_ordered = np.broadcast_to(grid.coordinates[2] > 0, grid.shape)
    signal = 1.5 * rng.standard_normal(grid.shape) * is_ordered
    signal = grid.apply_low_pass(signal, 20)
    spectra = grid.compute_fft((signal + rng.standard_normal((2, *grid.shape))).astype(np.float32))
    fsc = compute_fsc(*grid.compute_inverse_fft(spectra)).clip(0, 1)
    adaptive, uniform = (
        np.mean((grid.compute_inverse_fft(values) - signal) ** 2)
        for values in (filter_locally(spectra, 23), spectra * grid.expand_shells(fsc))
    )
    assert adaptive < 0.8 * uniform


def test_every_good_class_of_a_run_is_refined(mixture, finished_run, tmp_path):
    result = scipion_mlf.refine(finished_run, tmp_path, threads=1)
    numbers = read_class_numbers(finished_run)
    assert list(result.class_results) == [1, 2]
    ligand = mixture.render_volume(1) - mixture.render_volume(0)
    densities = {}
    for number, item in result.class_results.items():
        assert item["particles"] == np.sum(numbers == number)
        assert item["diameter"] == DIAMETER
        state = np.bincount(mixture.labels[numbers == number]).argmax()
        densities[state] = np.sum(item.map * ligand) / np.linalg.norm(item.map)
        assert compute_correlation(item.map * item.mask, mixture.render_volume(state)) > 0.9
    assert densities[1] > 1.5 * densities[0]
    assert scipion_mlf.refine(finished_run, tmp_path) == json.loads(json.dumps(result))


def test_plan_inherits_symmetry_and_skips_junk(finished_run, tmp_path):
    report = json.loads((finished_run / "report.json").read_text())
    report["options"]["symmetry"] = "C3"
    report["classes"][0]["junk"] = True
    report["classes"][1].update(twist=30, rise=6)
    (tmp_path / "report.json").write_text(json.dumps(report))
    path = tmp_path / "particles.star"
    path.write_bytes((finished_run / "particles.star").read_bytes())
    (plan,) = plan_refinements(path, RefineOptions())
    assert (plan.from_class, plan.symmetry, plan.helix) == ((2,), "C3", (30, 6))
    (plan,) = plan_refinements(
        path, RefineOptions(from_class="1-2", merge_classes=True, symmetry="c1")
    )
    assert (plan.from_class, plan.symmetry) == ((1, 2), "C1")


def test_helix_is_refined_from_an_approximate_symmetry(rng, tmp_path):
    segments = simulate_segments(tmp_path, rng, [50])
    report = scipion_mlf.refine(
        segments.star, tmp_path / "out", helix=(49.5, 6.05), diameter=100, threads=1
    )
    assert report["twist"] == pytest.approx(50, abs=0.2)
    assert report["rise"] == pytest.approx(6, abs=0.05)
    assert report["resolution"] < 17
    assert report["warnings"] == []
    assert np.ptp(report.read_column("rlnRandomSubset").reshape(24, 10), axis=1).max() == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "has no 3D poses; give --reference"),
        ("--symmetry Q7", "is Q7; give Cn"),
        ("--reference REF --local-search 5", "rlnAngleRot is missing"),
        ("--reference REF REF", "give one reference, or one for each class"),
    ],
)
def test_invalid_input_exits_with_one_line(arguments, message, dataset, tmp_path, capsys):
    argv = arguments.replace("REF", str(dataset.reference)).split()
    assert main(["refine", str(dataset.star), "--out", str(tmp_path / "out"), *argv]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_classification_writes_half_maps_whose_mean_is_the_class(finished_run, tmp_path):
    half_paths = [finished_run / f"class_001_half{number}.mrc" for number in (1, 2)]
    report = scipion_mlf.postprocess(half_paths, tmp_path, threads=1)
    source = scipion_mlf.ClassificationResult.from_directory(finished_run)
    assert report["shared_resolution"] == source["scoring_limit"]
    assert report["resolution_limit"] in ("alignment", "nyquist")
    mean_map = np.mean(list(map(mrcfile.read, half_paths)), axis=0)
    assert compute_correlation(mean_map * report.mask, source.maps[0] * report.mask) > 0.95


def test_drifted_maps_are_registered(rng):
    phantom = GaussianPhantom.create_random_molecule(rng)
    steps = Rotation.from_rotvec([[0, 0, 1.5], [1, -1, 0]], degrees=True).as_matrix()
    maps = np.array(
        [
            GaussianPhantom(phantom.centers @ step + shift, 0.025).render_volume(32)
            for step, shift in zip(steps, ([0.004, 0, 0], [0, 0, 0.003]))
        ]
    )
    registered = register_maps(maps, 12, Executor())
    assert np.std(np.subtract(*registered)) < 0.2 * np.std(np.subtract(*maps))


def test_scoring_maps_stay_stable_at_nyquist(mixture, tmp_path):
    """Beyond the last shell, nothing corrects the map that each iteration adds back."""
    result = run_refinement(mixture, tmp_path, low_pass=13, iterations=3)
    maps = load_state(result.path / "checkpoint.npz").model.maps[:, 0]
    grid = VolumeGrid.from_maps(maps)
    power = grid.average_shells(np.abs(grid.compute_fft(maps)) ** 2)
    assert np.all(power[:, 17] < 0.05 * power[:, 14])
