"""The classical methods agree with SciPy or brute force, and recover synthetic ground truth."""

import mrcfile
import numpy as np
import pytest
from helpers import read_class_numbers, read_result_poses, write_map_file, write_posed_variant
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, pdist

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.algorithms.analysis.classical import clustering, som
from scipion_mlf.algorithms.analysis.classical.cl2d import compute_robust_merits, find_class_cores
from scipion_mlf.algorithms.analysis.classical.msa import compute_msa
from scipion_mlf.algorithms.analysis.classical.neighbors import classify_by_extended_neighbors
from scipion_mlf.algorithms.analysis.partition_metrics import (
    compute_adjusted_rand_index,
    compute_contingency_table,
)
from scipion_mlf.algorithms.backend.executor import Executor
from scipion_mlf.algorithms.imaging.poses import compute_rotation_cosines
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.tests.synthetic import (
    BOX_SIZE_ANGSTROM,
    DIAMETER,
    compute_correlation,
    create_two_states,
    draw_top_views,
    simulate_dataset,
    symmetrize_phantom,
)

SEEDS = st.integers(0, 1000)


def create_ring(order, radius=0.25):
    return symmetrize_phantom(GaussianPhantom(np.array([[radius, 0, 0]]), 0.04), f"C{order}")


def simulate_top_views(directory, rng, states, mirrored=False):
    return simulate_dataset(
        directory / "input", rng, states, 400, rotations=draw_top_views(rng, 400, mirrored)
    )


def is_same_partition(first, second):
    return compute_adjusted_rand_index(compute_contingency_table(first, second)) == 1


def compute_within_class_variance(points, labels):
    return sum(
        np.var(points[labels == label], 0).sum() * np.sum(labels == label) for label in set(labels)
    )


@pytest.fixture(scope="module")
def rings(tmp_path_factory):
    return simulate_top_views(
        tmp_path_factory.mktemp("rings"), np.random.default_rng(0), [create_ring(6), create_ring(7)]
    )


@pytest.fixture(scope="module")
def msa_run(rings):
    output_directory = rings.star.with_name("msa")
    scipion_mlf.msa(
        write_posed_variant(rings, output_directory.with_name("posed")),
        output_directory,
        components=8,
        diameter=DIAMETER,
    )
    return output_directory


@given(SEEDS, st.integers(4, 60), st.integers(1, 5))
def test_ward_linkage_and_cuts_match_scipy(seed, point_count, dimension_count):
    points = (
        np.random.default_rng(seed)
        .standard_normal((point_count, dimension_count))
        .astype(np.float32)
    )
    actual, expected = clustering.build_ward_dendrogram(points, 0), hierarchy.ward(points)
    np.testing.assert_allclose(actual.linkage, expected, rtol=1e-6)
    assert is_same_partition(actual.cut_tree(3), hierarchy.cut_tree(expected, 3).ravel())


def test_ward_on_a_large_set_uses_grouped_leaves_and_recovers_the_clusters(rng, monkeypatch):
    monkeypatch.setattr(clustering, "MAX_LEAF_COUNT", 1000)
    labels = rng.choice(3, 6000, p=[0.9, 0.08, 0.02])
    tree = clustering.build_ward_dendrogram(
        np.float32(12 * np.eye(3)[labels] + rng.standard_normal((6000, 3))), 0
    )
    assert len(tree.linkage) < 3000
    assert is_same_partition(tree.cut_tree(3), labels)


@given(SEEDS)
def test_moving_elements_reaches_a_local_minimum_of_the_variance(seed):
    points = np.random.default_rng(seed).standard_normal((20, 2)).astype(np.float32)
    labels = clustering.refine_partition(points, np.arange(20) % 3)
    moves = (
        np.where(np.arange(20) == row, label, labels) for row in range(20) for label in range(3)
    )
    assert (
        min(compute_within_class_variance(points, moved) for moved in moves)
        > compute_within_class_variance(points, labels) - 1e-4
    )


@given(SEEDS, st.integers(1, 4))
def test_extended_nearest_neighbor_maximizes_class_coherence(seed, neighbor_count):
    points = np.random.default_rng(seed).standard_normal((30, 2))
    labels = np.arange(22) % 5 % 3

    def compute_coherence(query, label):
        all_points = np.vstack([points[:22], query])
        all_labels = np.append(labels, label)
        is_same_class = (
            all_labels[np.argsort(cdist(all_points, all_points))[:, 1 : neighbor_count + 1]]
            == all_labels[:, None]
        )
        return sum(is_same_class[all_labels == class_index].mean() for class_index in range(3))

    for query, label in zip(
        points[22:],
        classify_by_extended_neighbors(
            points[:22], labels, points[22:], neighbor_count, Executor()
        ),
    ):
        assert compute_coherence(query, label) == pytest.approx(
            max(compute_coherence(query, other_label) for other_label in range(3))
        )


@pytest.mark.parametrize("shape", [(12, 5), (5, 12)])
@pytest.mark.parametrize("metric", ["euclidean", "chi-square", "modulation"])
def test_msa_coordinates_preserve_the_distances_of_each_metric(rng, metric, shape):
    values = rng.random(shape)
    values -= values.min()
    row_weights, column_weights = {
        "euclidean": lambda: map(np.ones, shape),
        "chi-square": lambda: (values.sum(axis=axis) for axis in (1, 0)),
        "modulation": lambda: (np.linalg.norm(values, axis=axis) for axis in (1, 0)),
    }[metric]()
    expected = pdist(values / row_weights[:, None], "seuclidean", V=column_weights)
    analysis = compute_msa(values.astype(np.float32), metric, 25)
    ratios = pdist(analysis.coordinates) / expected
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=1e-3)
    assert analysis.explained_variance_ratio.sum() == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("train_som", [som.fit_kohonen_map, som.fit_kerdensom])
def test_som_nodes_are_ordered_along_a_curved_surface(rng, train_som):
    angles, heights = rng.uniform(0, np.pi, 3000), rng.uniform(0, 1, 3000)
    points = np.column_stack([np.cos(angles), np.sin(angles), heights]).astype(np.float32)
    row, column = np.divmod(som.find_nearest_nodes(points, train_som(points, (9, 3), rng)), 9)
    assert abs(compute_correlation(column, angles)) > 0.97
    assert abs(compute_correlation(row, heights)) > 0.85


def test_robust_assignment_compensates_for_a_class_score_offset(rng):
    labels, classes = np.arange(200) % 2, np.tile([0, 1], (200, 1))
    scores = (classes == labels[:, None]) + [3, 0] + rng.normal(0, 0.2, (200, 2))
    assert not scores.argmax(axis=1).any()
    assert np.mean(compute_robust_merits(classes, scores, labels).argmax(axis=1) == labels) > 0.97


@pytest.mark.parametrize("method", ["ward", "divisive", "kmeans"])
def test_each_clustering_method_separates_the_rings(rings, msa_run, tmp_path, method):
    scipion_mlf.cluster(msa_run, tmp_path / "a", classes=2, method=method)
    classes = read_class_numbers(tmp_path / "a")
    assert rings.compute_purity(classes) > 0.98
    state = rings.labels[classes == 1][0]
    assert (
        compute_correlation(
            mrcfile.read(tmp_path / "a/classes.mrcs")[0], rings.render_volume(state).sum(0)
        )
        > 0.9
    )
    if method == "ward":
        scipion_mlf.cluster(tmp_path / "a", tmp_path / "b", classes=5)
        assert (tmp_path / "a/tree.npz").read_bytes() == (tmp_path / "b/tree.npz").read_bytes()
        assert len(set(read_class_numbers(tmp_path / "b"))) == 5


def test_selected_som_nodes_label_the_remaining_particles(rings, msa_run, tmp_path):
    scipion_mlf.som(msa_run, tmp_path / "map", grid="4X2")
    assert rings.compute_purity(read_class_numbers(tmp_path / "map")) > 0.98
    report = scipion_mlf.assign(tmp_path / "map", tmp_path / "all", picked="1 8")
    assert report["examples"] < 200
    assert rings.compute_purity(read_class_numbers(tmp_path / "all")) > 0.98


def test_rotational_spectra_detect_the_symmetry_order_and_align_the_rings(rings, tmp_path):
    report = scipion_mlf.spectra(rings.star, tmp_path, diameter=DIAMETER)
    orders = ParticleTable(tmp_path / "particles.star").columns.parse_numbers("mlfSymmetryOrder")
    assert report["orders"][:2] == [6, 7]
    assert np.mean(orders == 6 + rings.labels) > 0.9
    for order, average in zip((6, 7), mrcfile.read(tmp_path / "classes.mrcs")):
        assert np.load(tmp_path / "coordinates.npy")[orders == order].mean(0).argmax() + 1 == order
        assert find_dominant_order(average) == order
        assert average.max() > 0.6 * rings.render_volume(order - 6).sum(axis=0).max()


def find_dominant_order(image):
    angles = np.linspace(0, 2 * np.pi, 64, endpoint=False)
    circle = ndimage.map_coordinates(image, 16 + 8 * np.array([np.sin(angles), np.cos(angles)]))
    return np.abs(np.fft.rfft(circle))[1:].argmax() + 1


def test_eigenimages_of_centered_rings_show_their_symmetry(tmp_path, rng):
    dataset = simulate_top_views(tmp_path, rng, [create_ring(7)])
    scipion_mlf.align2d(dataset.star, tmp_path / "centered", method="centre", diameter=DIAMETER)
    poses = read_result_poses(tmp_path / "centered")
    assert np.median(np.abs(poses.origins - dataset.poses.origins)) < 0.3
    scipion_mlf.msa(tmp_path / "centered", tmp_path / "msa", components=4)
    first, second = mrcfile.read(tmp_path / "msa/eigenimages.mrcs")[:2]
    assert (find_dominant_order(first), find_dominant_order(second)) == (7, 7)


def test_separate_eigenimages_capture_and_classify_size_and_ligand(tmp_path, rng):
    ligand = GaussianPhantom(np.zeros((1, 3)), 0.04)
    states = [
        phantom
        for radius in (0.22, 0.28)
        for phantom in (create_ring(12, radius), create_ring(12, radius) + ligand + ligand)
    ]
    dataset = simulate_top_views(tmp_path, rng, states)
    scipion_mlf.msa(
        write_posed_variant(dataset, tmp_path), tmp_path / "msa", components=6, diameter=DIAMETER
    )
    eigenimages = mrcfile.read(tmp_path / "msa/eigenimages.mrcs")
    for state in (1, 2):
        difference = np.sum(dataset.render_volume(state) - dataset.render_volume(0), axis=0)
        correlations = [abs(compute_correlation(image, difference)) for image in eigenimages]
        assert max(correlations) > 0.8
        output_directory = tmp_path / str(state)
        scipion_mlf.cluster(
            tmp_path / "msa", output_directory, classes=2, eigenimages=[np.argmax(correlations) + 1]
        )
        assert (
            abs(compute_correlation(read_class_numbers(output_directory), dataset.labels & state))
            > 0.9
        )


def test_multireference_alignment_recovers_classes_and_poses(tmp_path, rng):
    dataset = simulate_top_views(tmp_path, rng, create_two_states(rng), mirrored=True)
    stack = np.array([dataset.render_volume(state).sum(axis=0) for state in (0, 1)])
    write_mrc(tmp_path / "references.mrcs", 7 * stack, dataset.pixel_size)
    options = {"reference": tmp_path / "references.mrcs", "mirrors": True, "diameter": DIAMETER}
    scipion_mlf.align2d(dataset.star, tmp_path / "out", iterations=1, **options)
    assert np.mean(read_class_numbers(tmp_path / "out") == dataset.labels + 1) > 0.9
    cosines = compute_rotation_cosines(
        read_result_poses(tmp_path / "out").rotations, dataset.poses.rotations, np.eye(3)[None]
    )
    assert np.median(cosines) > np.cos(np.radians(4))


@pytest.mark.parametrize(("job", "options"), [("cl2d", {}), ("cluster", {"rounds": 2})])
def test_unaligned_rings_are_separated(rings, tmp_path, job, options):
    getattr(scipion_mlf, job)(rings.star, tmp_path, classes=2, diameter=DIAMETER, **options)
    assert rings.compute_purity(read_class_numbers(tmp_path)) > 0.97


def test_class_core_excludes_outliers(rng):
    vectors = rng.standard_normal((200, 30)).astype(np.float32)
    vectors[:4, 0] += 15
    is_core = find_class_cores(vectors, np.arange(200) % 2)
    assert not is_core[:4].any()
    assert is_core[4:].mean() > 0.95


def test_msa_of_a_volume_directory_is_restricted_to_the_mask(mixture, tmp_path, rng):
    (tmp_path / "volumes").mkdir()
    for number in range(20):
        volume = mixture.render_volume(number % 2)
        noisy = volume + rng.normal(0, volume.std(), volume.shape)
        noisy[:4] += 5 * volume.std() * (number < 10)
        write_mrc(tmp_path / f"volumes/{number:02d}.mrc", noisy, mixture.pixel_size)
    mask = write_map_file(
        tmp_path, np.ones((32, 32, 32)) * (np.arange(32) > 5)[:, None, None], mixture.pixel_size
    )
    scipion_mlf.msa(tmp_path / "volumes", tmp_path / "msa", mask=mask)
    eigenvolume = mrcfile.read(tmp_path / "msa/eigenvolume_001.mrc")
    assert (
        compute_correlation(eigenvolume, mixture.render_volume(1) - mixture.render_volume(0)) > 0.6
    )
    scipion_mlf.cluster(tmp_path / "msa", tmp_path / "out", classes=2)
    assert is_same_partition(read_class_numbers(tmp_path / "out"), np.arange(20) % 2)


def test_focused_per_view_seeding_initializes_the_3d_classes(mixture, tmp_path):
    site = BOX_SIZE_ANGSTROM * mixture.states[1].centers[-12:].mean(axis=0)
    options = {"keep_poses": True, "focus_sphere": (*site, 20), "diameter": DIAMETER}
    report = scipion_mlf.classify3d(
        write_posed_variant(mixture, tmp_path), tmp_path / "out", seeding="views", **options
    )
    assert report["iterations"][4]["change"] < 0.3  # random initialisation gives about 0.5
    assert mixture.compute_purity(read_class_numbers(tmp_path / "out")) > 0.93


@pytest.mark.parametrize(
    ("job", "options", "expected"),
    [
        ("cluster", {"eigenimages": 9}, "from 1 to 8"),
        ("cluster", {"eigenimages": 1, "leave_out": 1}, "every eigenimage"),
        ("cluster", {"metric": "euclidean"}, "computed already"),
        ("som", {"grid": "7"}, "as 7x7"),
        ("assign", {}, "no labelled examples"),
        ("assign", {"picked": "1 2"}, "rlnClassNumber is missing"),
    ],
)
def test_invalid_options_are_rejected(msa_run, tmp_path, job, options, expected):
    with pytest.raises(InputError, match=expected):
        getattr(scipion_mlf, job)(msa_run, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
