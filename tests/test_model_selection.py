"""Selection of the class count, junk detection, and the diagnostics of a classification."""

import mrcfile
import numpy as np
import pytest
from helpers import (
    read_class_numbers,
    read_dataset_images,
    read_posteriors,
    read_result_poses,
    write_map_file,
    write_posed_variant,
    write_variant,
)

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.algorithms.em.selection.continuum import compute_continuum_log_ratio
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, center_origin
from scipion_mlf.algorithms.imaging.masks import create_sphere_union_mask
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.star import read_star
from scipion_mlf.tests.synthetic import (
    BOX_SIZE_ANGSTROM,
    DIAMETER,
    create_two_states,
    draw_top_views,
    simulate_dataset,
)

EMPTY_PHANTOM = GaussianPhantom(np.empty((0, 3)), 0)
LEFT_SITE, RIGHT_SITE = np.array([-0.24, 0, 0.1]), np.array([0.24, 0.05, -0.1])


def get_good_classes(report):
    return [entry for entry in report["classes"] if not entry["junk"]]


def read_junk_flags(report, directory):
    return np.array([entry["junk"] for entry in report["classes"]])[
        read_class_numbers(directory) - 1
    ]


def classify_at_fixed_poses(dataset, directory, **options):
    star_path = write_posed_variant(dataset, directory / "posed")
    return scipion_mlf.classify3d(
        star_path, directory / "out", keep_poses=True, diameter=DIAMETER, **options
    )


@pytest.fixture(scope="module")
def two_sites(tmp_path_factory):
    """Ligands bind independently at LEFT_SITE (states 1 and 3) and RIGHT_SITE (states 2 and 3)."""
    rng = np.random.default_rng(2)
    core, left, right = (
        GaussianPhantom.create_random_molecule(rng),
        *(
            GaussianPhantom.create_random_cluster(rng, site, 0.05, 12)
            for site in (LEFT_SITE, RIGHT_SITE)
        ),
    )
    states = [core, core + left, core + right, core + left + right]
    return simulate_dataset(tmp_path_factory.mktemp("two_sites"), rng, states, 1600)


def test_homogeneous_dataset_gives_one_class(classify_mixture, tmp_path, rng):
    dataset = simulate_dataset(tmp_path, rng, [GaussianPhantom.create_random_molecule(rng)], 1000)
    report = classify_mixture(
        tmp_path / "out", dataset.star, reference=dataset.reference, classes="auto"
    )
    assert [entry["particles"] for entry in get_good_classes(report)] == [
        pytest.approx(1000, abs=5)
    ]


def test_rare_state_and_junk_are_detected_automatically(classify_mixture, tmp_path, rng):
    states = [*create_two_states(rng), EMPTY_PHANTOM, GaussianPhantom.create_random_molecule(rng)]
    dataset = simulate_dataset(tmp_path, rng, states, 2000, shares=[0.75, 0.1, 0.12, 0.03])
    report = classify_mixture(
        tmp_path / "out", dataset.star, reference=dataset.reference, classes=None
    )
    assert np.mean(read_junk_flags(report, tmp_path / "out") == (dataset.labels > 1)) > 0.97
    common, rare = sorted(get_good_classes(report), key=lambda entry: -entry["share"])
    assert rare["share"] == pytest.approx(np.mean(dataset.labels == 1), abs=3 * rare["share_error"])
    assert rare["share_error"] < 0.01
    assert rare["gain"] > 5 * rare["gain_error"]
    assert report["best"] == common["number"]
    z_scores = mrcfile.read(tmp_path / f"out/difference_00{rare['number']}.mrc")
    ligand = dataset.render_volume(1) - dataset.render_volume(0)
    assert z_scores[ligand > ligand.max() / 2].min() > 3
    assert np.mean(np.abs(z_scores[ligand < ligand.max() / 100]) > 3) < 0.01


def test_two_sites_give_four_classes_at_fixed_poses(two_sites, tmp_path):
    report = classify_at_fixed_poses(two_sites, tmp_path)
    assert len(get_good_classes(report)) == 4
    assert two_sites.compute_purity(read_class_numbers(tmp_path / "out")) > 0.95
    assert (
        two_sites.compute_angular_errors(read_result_poses(tmp_path / "out").rotations).max() < 0.1
    )
    assert not report["warnings"]


@pytest.mark.parametrize("option_name", ["focus", "focus_sphere"])
def test_focus_classifies_by_one_site_and_outputs_full_maps(two_sites, tmp_path, option_name):
    mask = write_map_file(
        tmp_path,
        center_origin(create_sphere_union_mask(LEFT_SITE[None], 0.14, VolumeGrid(32, 3))),
        two_sites.pixel_size,
    )
    focus = {"focus": mask, "focus_sphere": (*BOX_SIZE_ANGSTROM * LEFT_SITE, 28)}[option_name]
    assert (
        len(get_good_classes(classify_at_fixed_poses(two_sites, tmp_path, **{option_name: focus})))
        == 2
    )
    agreement = np.mean(read_class_numbers(tmp_path / "out") - 1 == two_sites.labels % 2)
    assert max(agreement, 1 - agreement) > 0.96
    right_ligand = two_sites.render_volume(2) - two_sites.render_volume(0)
    for path in tmp_path.glob("out/class_00[12].mrc"):
        excess = mrcfile.read(path) - two_sites.render_volume(0)
        assert np.sum(excess * right_ligand) / np.sum(right_ligand**2) == pytest.approx(
            0.5, abs=0.15
        )


def test_focus_outside_the_particle_is_rejected(two_sites, tmp_path):
    with pytest.raises(InputError, match="lies outside the particle"):
        classify_at_fixed_poses(two_sites, tmp_path, focus_sphere=(150, 150, 150, 20))


def test_subclassification_records_the_lineage(two_sites, tmp_path):
    classify_at_fixed_poses(two_sites, tmp_path, focus_sphere=(*BOX_SIZE_ANGSTROM * LEFT_SITE, 28))
    options = {"keep_poses": True, "diameter": DIAMETER, "from_class": 2}
    report = scipion_mlf.classify3d(tmp_path / "out/particles.star", tmp_path / "next", **options)
    states = two_sites.labels[read_class_numbers(tmp_path / "out") == 2]
    agreement = np.mean(read_class_numbers(tmp_path / "next") - 1 == states // 2)
    assert max(agreement, 1 - agreement) > 0.95
    assert report["lineage"] == ["2"]
    lineage = read_star(tmp_path / "next/particles.star")["particles"].get_strings("mlfLineage")
    assert {"2/1", "2/2"} <= set(lineage)


def test_surplus_classes_are_reported_as_the_same_state(mixture, tmp_path):
    report = classify_at_fixed_poses(mixture, tmp_path, classes=4)
    assert "same state" in " ".join(report["warnings"])
    classes = read_class_numbers(tmp_path / "out")
    class_states = {
        class_number: round(mixture.labels[classes == class_number].mean())
        for class_number in set(classes)
    }
    large_classes = {
        entry["number"]: entry for entry in get_good_classes(report) if entry["particles"] > 30
    }
    for number, entry in large_classes.items():
        equivalent = {
            other
            for other in large_classes
            if other != number and class_states[other] == class_states[number]
        }
        assert set(entry.get("same_as", ())) & set(large_classes) == equivalent


def test_continuous_domain_motion_is_reported_as_a_continuum(tmp_path, rng):
    core = GaussianPhantom.create_random_molecule(rng)
    domain = GaussianPhantom.create_random_cluster(rng, LEFT_SITE, 0.06, 25).centers
    states = [
        core + GaussianPhantom(domain + np.array([0, y, 0]), 0.02)
        for y in np.linspace(-0.06, 0.06, 25)
    ]
    dataset = simulate_dataset(tmp_path, rng, states, 2500)
    report = classify_at_fixed_poses(dataset, tmp_path, skip_motion=True)
    assert 2 <= len(get_good_classes(report)) <= 5
    assert all(entry.get("continuum") for entry in get_good_classes(report))
    assert "continuum" in " ".join(report["warnings"])


@pytest.mark.parametrize("error", [0.1, 0.25])
def test_continuum_log_ratio_distinguishes_uniform_from_bimodal(rng, error):
    noise, errors = rng.normal(0, error, 3000), np.full(3000, error)
    assert compute_continuum_log_ratio(rng.uniform(-0.5, 1.5, 3000) + noise, errors) > 4
    assert compute_continuum_log_ratio((rng.random(3000) < 0.3) + noise, errors) < 1


def test_confounding_by_micrograph_is_reported(mixture, tmp_path, rng):
    star_path = write_posed_variant(
        mixture,
        tmp_path / "posed",
        rlnMicrographName=10 * mixture.labels + rng.integers(10, size=600),
    )
    report = scipion_mlf.classify3d(star_path, tmp_path / "out", keep_poses=True, classes=2)
    assert [entry["follows"] for entry in get_good_classes(report)] == [["micrograph"]] * 2
    assert "micrograph explains" in " ".join(report["warnings"])


def test_pure_noise_gives_no_good_class(classify_mixture, mixture, tmp_path, rng):
    star_path = write_variant(mixture, tmp_path, rng.standard_normal((600, 32, 32)))
    for report in (
        classify_mixture(tmp_path / "3d", star_path, classes=None),
        scipion_mlf.classify2d(star_path, tmp_path / "2d"),
    ):
        assert report["best"] is None
        assert "No class is good" in " ".join(report["warnings"])


def test_high_snr_views_without_a_matching_class_are_not_junk(tmp_path, rng):
    dataset = simulate_dataset(
        tmp_path, rng, [GaussianPhantom.create_random_molecule(rng)], 600, snr=2
    )
    report = scipion_mlf.classify2d(dataset.star, tmp_path / "run", classes=4, diameter=DIAMETER)
    assert sum(entry["share"] for entry in report["classes"] if entry["junk"]) < 0.02


def test_2d_classification_detects_three_shapes_and_empty_picks(tmp_path, rng):
    shapes = [*(GaussianPhantom.create_random_molecule(rng) for _ in range(3)), EMPTY_PHANTOM]
    dataset = simulate_dataset(tmp_path, rng, shapes, 1200, rotations=draw_top_views(rng, 1200))
    report = scipion_mlf.classify2d(dataset.star, tmp_path / "out", diameter=DIAMETER)
    assert len(get_good_classes(report)) == 3
    assert dataset.compute_purity(read_class_numbers(tmp_path / "out")) > 0.97
    assert np.mean(read_junk_flags(report, tmp_path / "out") == (dataset.labels == 3)) > 0.97


def test_run_with_class_splitting_resumes_to_the_same_result(two_sites, tmp_path):
    classify_at_fixed_poses(two_sites, tmp_path)
    expected = read_posteriors(tmp_path / "out")
    (tmp_path / "out").rename(tmp_path / "uninterrupted")
    for max_iterations in (6, 11, 100):
        classify_at_fixed_poses(two_sites, tmp_path, iterations=max_iterations)
    np.testing.assert_array_equal(read_posteriors(tmp_path / "out"), expected)


def test_variance_peaks_at_both_sites(two_sites, tmp_path):
    report = scipion_mlf.variance(
        write_posed_variant(two_sites, tmp_path), tmp_path / "out", diameter=DIAMETER
    )
    peaks = sorted(peak["position"] for peak in report["peaks"][:2])
    assert (
        np.abs(np.array(peaks) - BOX_SIZE_ANGSTROM * np.array([LEFT_SITE, RIGHT_SITE])).max() < 10
    )
    variance, focus = (mrcfile.read(tmp_path / f"out/{name}.mrc") for name in ("variance", "focus"))
    ligands = two_sites.render_volume(3) - two_sites.render_volume(0)
    assert np.corrcoef(variance.ravel(), ligands.ravel())[0, 1] > 0.7
    assert focus[ligands > ligands.max() / 3].min() > 0.9
    assert focus.mean() < 0.1


def test_homogeneous_dataset_has_no_significant_variance(tmp_path, rng):
    dataset = simulate_dataset(tmp_path, rng, [GaussianPhantom.create_random_molecule(rng)], 1500)
    report = scipion_mlf.variance(
        write_posed_variant(dataset, tmp_path / "posed"), tmp_path / "out"
    )
    assert not report["peaks"]
    z_scores = mrcfile.read(tmp_path / "out/significance.mrc")
    assert z_scores[z_scores != 0].std() == pytest.approx(1, abs=0.3)


def test_compare_consensus_is_independent_of_row_order(mixture, tmp_path):
    first = np.repeat([1, 2], 300)
    second = np.repeat([7, 3, 5, 7], [290, 160, 140, 10])
    columns = {**read_star(mixture.star)["particles"].columns, "rlnClassNumber": second}
    reversed_columns = {label: values[::-1] for label, values in columns.items()}
    star_paths = [
        write_variant(mixture, tmp_path / "a", rlnClassNumber=first),
        write_variant(mixture, tmp_path / "b", **reversed_columns),
    ]
    report = scipion_mlf.compare(star_paths, tmp_path / "out")
    assert report["pairs"][0]["overlap"] == [[10, 0, 290], [150, 140, 10]]
    assert report["pairs"][0]["agreement"] == pytest.approx(440 / 600)
    assert [entry["sources"] for entry in report["classes"]] == [[1, 7], [2, 3], [2, 5], []]
    expected = np.repeat([1, 4, 2, 3, 4], [290, 10, 150, 140, 10])
    np.testing.assert_array_equal(read_class_numbers(tmp_path / "out"), expected)


@pytest.mark.parametrize("particle_count", [1, 400])
def test_predict_assigns_new_particles_to_existing_classes(
    mixture, finished_run, tmp_path, rng, particle_count
):
    dataset = simulate_dataset(
        tmp_path / "input", rng, mixture.states, particle_count, shares=[0.15, 0.85]
    )
    star_path = write_variant(dataset, tmp_path, 1e3 * read_dataset_images(dataset))
    report = scipion_mlf.predict(star_path, tmp_path / "out", run=finished_run)
    class_numbers = [
        np.bincount(read_class_numbers(finished_run)[mixture.labels == state]).argmax()
        for state in (0, 1)
    ]
    accuracy = np.mean(
        read_class_numbers(tmp_path / "out") == np.take(class_numbers, dataset.labels)
    )
    assert accuracy > 0.95
    assert report["confidence"] == pytest.approx(accuracy, abs=0.04)
    assert (
        np.median(dataset.compute_angular_errors(read_result_poses(tmp_path / "out").rotations)) < 6
    )


def test_predict_rejects_a_small_box_and_a_directory_without_results(
    mixture, finished_run, tmp_path, rng
):
    dataset = simulate_dataset(tmp_path, rng, mixture.states, 10, box=40)
    with pytest.raises(InputError, match=r"40 pixels of 4 Å.*at least 200 Å"):
        scipion_mlf.predict(dataset.star, tmp_path / "out", run=finished_run, pixel_size=4)
    with pytest.raises(InputError, match="contains no results"):
        scipion_mlf.predict(mixture.star, tmp_path / "out", run=tmp_path)
