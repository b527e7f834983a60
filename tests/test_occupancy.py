"""Occupancy analysis recovers randomly occupied sites, and detects no variation where none is."""

import mrcfile
import numpy as np
import pytest
from helpers import read_class_numbers
from scipy.special import softmax
from scipy.stats import binomtest

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.algorithms.analysis.occupancy.counts import sample_occupancy_posterior
from scipion_mlf.algorithms.analysis.occupancy.ligand import SiteStatistics
from scipion_mlf.algorithms.analysis.occupancy.mixture import (
    OccupancyFit,
    ProfileLikelihood,
    SiteAmplitudes,
)
from scipion_mlf.algorithms.analysis.occupancy.sites import Site
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, center_origin
from scipion_mlf.algorithms.imaging.masks import SoftMask, create_sphere_union_mask
from scipion_mlf.algorithms.imaging.point_groups import get_symmetry_operators
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.star import read_star
from scipion_mlf.tests.synthetic import (
    BOX_SIZE_ANGSTROM,
    DIAMETER,
    compute_correlation,
    simulate_occupancy,
)


def run_occupancy(dataset, output_directory, **options):
    defaults = {
        "focus": dataset.mask,
        "symmetry": "D2",
        "diameter": DIAMETER,
        "subparticles": "none",
    }
    return scipion_mlf.occupancy(dataset.posed, output_directory, **{**defaults, **options})


@pytest.fixture(scope="module")
def partial_occupancy(tmp_path_factory):
    """The data set, ground truth, output directory and report at an occupancy of 0.3."""
    rng = np.random.default_rng(0)
    directory = tmp_path_factory.mktemp("partial_occupancy")
    is_occupied = rng.random((600, 4)) < 0.3
    dataset = simulate_occupancy(directory, rng, is_occupied)
    return (
        dataset,
        is_occupied,
        directory / "out",
        run_occupancy(dataset, directory / "out", subparticles="subtracted"),
    )


def simulate_scores(rng, is_occupied, amplitude):
    """Return the matched-filter scores of sites whose projections overlap at random."""
    views = rng.standard_normal((*is_occupied.shape, 12)) / np.sqrt(12)
    images = amplitude * is_occupied[:, None] @ views + rng.standard_normal(
        (len(is_occupied), 1, 12)
    )
    return SiteStatistics(np.sum(images * views, axis=2), views @ views.swapaxes(1, 2))


@pytest.mark.parametrize("occupancy", [0.15, 0.7])
def test_occupancy_is_estimated_from_overlapping_modes(rng, occupancy):
    is_occupied = rng.random((20_000, 4)) < occupancy
    amplitudes = SiteAmplitudes.from_statistics(
        simulate_scores(rng, is_occupied, 1.8), np.zeros(20_000, int), np.arange(20_000)
    )
    profile = ProfileLikelihood(amplitudes, None)
    low, high = profile.compute_interval(0)
    assert occupancy - 0.05 < low < occupancy < high < occupancy + 0.05
    assert profile.fit.amplitude == pytest.approx(1.8, rel=0.1)
    correlation, error = amplitudes.estimate_correlation(profile.fit)
    assert abs(correlation) < 3 * error < 0.1


def test_interval_of_separate_modes_is_the_binomial_one(rng):
    is_occupied = rng.random((300, 4)) < 0.3
    amplitudes = SiteAmplitudes.from_statistics(
        simulate_scores(rng, is_occupied, 12), np.zeros(300, int), np.arange(300)
    )
    expected = binomtest(int(is_occupied.sum()), is_occupied.size).proportion_ci(method="wilson")
    interval = ProfileLikelihood(amplitudes, None).compute_interval(0)
    np.testing.assert_allclose(interval, expected, atol=0.004)


def test_sampled_posterior_matches_exact_enumeration(rng):
    is_occupied = rng.random((3000, 3)) < rng.choice([0.1, 0.9], (3000, 1))
    overlaps, grams = simulate_scores(rng, is_occupied, 2.5)
    centered_scores = SiteStatistics(overlaps - 1.25 * grams.sum(axis=2), grams)
    posterior = sample_occupancy_posterior(
        centered_scores, OccupancyFit(0.5, 1.25, 1, 0, -9), np.arange(3000), rng
    )
    true_histogram = np.bincount(is_occupied.sum(axis=1)) / 3000
    np.testing.assert_allclose(posterior.histogram, true_histogram, atol=0.03)
    patterns = np.indices((2, 2, 2)).reshape(3, -1).T
    log_likelihoods = 2.5 * overlaps @ patterns.T - 2.5**2 / 2 * np.sum(
        patterns @ grams * patterns, axis=2
    )
    expected = (
        softmax(
            log_likelihoods + np.log(true_histogram / [1, 3, 3, 1])[patterns.sum(axis=1)], axis=1
        )
        @ patterns
    )
    assert np.abs(posterior.probabilities - expected).mean() < 0.02


@pytest.mark.parametrize(
    ("position", "expected_count"), [((0.2, 0.1, 0.1), 6), ((0, 0, 0.2), 2), ((0.2, 0, 0), 3)]
)
def test_site_on_a_symmetry_axis_has_fewer_copies(position, expected_count):
    site = Site.from_mask(
        SoftMask(0.8, create_sphere_union_mask(np.array([position]), 0.08, VolumeGrid(32, 3)))
    )
    positions = position @ site.find_mates(get_symmetry_operators("D3"))
    assert len(positions) == len(np.unique(positions.round(3) + 0.0, axis=0)) == expected_count


@pytest.mark.parametrize(
    ("position", "symmetry"), [((0.2, 0.1, 0.1), "D2"), ((0.16, 0, 0), "C7"), ((0, 0, 0), "C1")]
)
def test_control_site_has_the_same_size_and_overlaps_no_site(rng, position, symmetry):
    group, grid = get_symmetry_operators(symmetry), VolumeGrid(32, 3)
    site = Site.from_mask(SoftMask(0.8, create_sphere_union_mask(np.array([position]), 0.07, grid)))
    control_site = site.find_decoy(group, grid.create_sphere_mask(0.3, 0.1), rng)
    assert len(control_site.points) == pytest.approx(len(site.points), rel=0.15)
    assert np.linalg.norm(position @ group - control_site.center, axis=1).min() > 0.13


def test_occupancy_and_site_probabilities_are_recovered(partial_occupancy):
    _, is_occupied, output_directory, report = partial_occupancy
    low, high = report["interval"]
    assert 0.24 < low < is_occupied.mean() < high < 0.36
    assert (report["binding"], report["decoy"]["varies"]) == ("independent", False)
    probabilities = np.load(output_directory / "sites.npy")
    accuracy = np.mean((probabilities > 0.5) == is_occupied)
    assert accuracy > 0.85
    assert np.maximum(probabilities, 1 - probabilities).mean() == pytest.approx(accuracy, abs=0.03)


def test_difference_map_and_subparticles_show_the_ligand(partial_occupancy):
    dataset, _, output_directory, report = partial_occupancy
    ligand = dataset.states[0].ligand
    difference = mrcfile.read(output_directory / "filled.mrc") - mrcfile.read(
        output_directory / "empty.mrc"
    )
    is_near_site = (
        center_origin(create_sphere_union_mask(dataset.site[None], 0.2, VolumeGrid(32, 3))) > 0.5
    )
    assert (
        compute_correlation(
            difference[is_near_site], center_origin(ligand.render_volume(32))[is_near_site]
        )
        > 0.8
    )
    window_size = report["window"]
    scipion_mlf.reconstruct(
        output_directory / "subparticles.star", output_directory / "site", from_class=1, diameter=90
    )
    centered_ligand = type(ligand)(
        ligand.centers - np.array(report["sites"][0]) / BOX_SIZE_ANGSTROM, ligand.sigma
    )
    central_region = (np.s_[16 - window_size // 2 : 16 + window_size // 2],) * 3
    assert (
        compute_correlation(
            mrcfile.read(output_directory / "site/map.mrc"),
            center_origin(centered_ligand.render_volume(32))[central_region],
        )
        > 0.7
    )


def test_correlated_sites_are_reported_as_cooperative(tmp_path, rng):
    is_occupied = rng.random((500, 4)) < rng.choice([0.1, 0.9], (500, 1))
    report = run_occupancy(simulate_occupancy(tmp_path, rng, is_occupied), tmp_path / "out")
    assert report["binding"] == "cooperative"
    assert report["correlation"] == pytest.approx(0.64, abs=0.15)
    np.testing.assert_allclose(
        report["histogram"], np.bincount(is_occupied.sum(axis=1)) / 500, atol=0.08
    )


def test_full_occupancy_shows_no_variation(tmp_path, rng):
    report = run_occupancy(simulate_occupancy(tmp_path, rng, np.ones((400, 4))), tmp_path / "out")
    assert (report["varies"], report["occupancy"]) == (False, None)


def test_local_search_improves_the_separation_of_a_flexible_subunit(tmp_path, rng):
    is_occupied = rng.random((400, 4)) < 0.7
    dataset = simulate_occupancy(tmp_path, rng, is_occupied, size=20, shift_sigma=0.7)
    fixed, searched = (
        run_occupancy(dataset, tmp_path / str(is_enabled), local_search=is_enabled)
        for is_enabled in (False, True)
    )
    assert searched["occupancy"] == pytest.approx(is_occupied.mean(), abs=0.03)
    assert searched["separation"] > fixed["separation"]


def test_mask_that_covers_all_sites_is_rejected(partial_occupancy, tmp_path):
    dataset = partial_occupancy[0]
    mask = create_sphere_union_mask(
        dataset.site @ get_symmetry_operators("D2"), 0.08, VolumeGrid(32, 3)
    )
    write_mrc(tmp_path / "all.mrc", center_origin(mask), dataset.pixel_size)
    with pytest.raises(InputError, match="give a mask on one of them"):
        run_occupancy(dataset, tmp_path / "out", focus=tmp_path / "all.mrc")


def test_expanded_copies_are_classified_per_site(partial_occupancy, tmp_path):
    dataset, is_occupied = partial_occupancy[:2]
    options = {"symmetry": "D2", "expand": True, "diameter": DIAMETER}
    scipion_mlf.classify3d(
        dataset.posed, tmp_path / "3d", keep_poses=True, focus=dataset.mask, **options
    )
    report = scipion_mlf.covariance(
        dataset.posed, tmp_path / "cov", components=2, focus=dataset.mask, **options
    )
    assert [entry["significant"] for entry in report["components"]] == [True, False]
    for name in ("3d", "cov"):
        assert (
            abs(np.corrcoef(read_class_numbers(tmp_path / name), is_occupied.ravel())[0, 1]) > 0.65
        )
    copies = read_star(tmp_path / "3d/particles.star")["particles"]
    assert copies.get_strings("mlfCopy")[:5] == list("12341")
    peaks = scipion_mlf.variance(dataset.posed, tmp_path / "variance", **options)["peaks"]
    positions = np.array([peak["position"] for peak in peaks[:4]]) / BOX_SIZE_ANGSTROM
    distances = np.linalg.norm(
        positions[:, None] - dataset.site @ get_symmetry_operators("D2"), axis=2
    )
    assert distances.min(axis=0).max() < 0.06
