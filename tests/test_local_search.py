"""--local-search refines the input poses, and --relax-symmetry resolves a pseudo-symmetry."""

import json
from dataclasses import replace

import mrcfile
import numpy as np
import pytest
from helpers import (
    assert_same_results,
    read_class_numbers,
    read_result_poses,
    write_map_file,
    write_posed_variant,
)
from scipy.spatial.transform import Rotation

import scipion_mlf
from scipion_mlf.algorithms.em.search import hierarchical
from scipion_mlf.algorithms.imaging.fourier import center_origin
from scipion_mlf.algorithms.imaging.point_groups import (
    find_coset_representatives,
    get_symmetry_operators,
)
from scipion_mlf.algorithms.imaging.poses import Poses
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.run_identity import compute_run_identity
from scipion_mlf.options import Classify3dOptions
from scipion_mlf.tests.synthetic import (
    DIAMETER,
    compute_correlation,
    simulate_dataset,
    symmetrize_phantom,
)

LIGAND_POSITION = np.array([0.13, 0.22, 0.16])  # box fractions


def run_classification(star_path, output_directory, **options):
    defaults = {"classes": 1, "diameter": DIAMETER, "threads": 1}
    return scipion_mlf.classify3d(star_path, output_directory, **{**defaults, **options})


def perturb_poses(dataset, directory, degrees, pixels=0.5, symmetry="C1"):
    """Write a table whose poses are a random mate of the true ones, rotated by exactly `degrees`.

    Returns its path, and `dataset` with those poses.
    """
    rng = np.random.default_rng(0)
    count = len(dataset.labels)
    axes = rng.standard_normal((count, 3))
    vectors = np.radians(degrees) * axes / np.linalg.norm(axes, axis=1, keepdims=True)
    mates = rng.choice(get_symmetry_operators(symmetry), count)
    poses = Poses(
        mates @ dataset.poses.rotations @ Rotation.from_rotvec(vectors).as_matrix(),
        dataset.poses.origins + rng.normal(0, pixels, (count, 2)),
    )
    perturbed = replace(dataset, poses=poses)
    return write_posed_variant(perturbed, directory), perturbed


def compute_errors(dataset, directory, symmetry="C1"):
    return dataset.compute_angular_errors(read_result_poses(directory).rotations, symmetry)


@pytest.fixture(scope="module")
def local_run(mixture, tmp_path_factory):
    """The input table and output directory of a run from poses that are wrong by 8°."""
    directory = tmp_path_factory.mktemp("local_run")
    star_path, _ = perturb_poses(mixture, directory / "input", 8)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(hierarchical, "GlobalGridSearch")
        run_classification(star_path, directory / "out", local_search=15, classes="auto")
    return star_path, directory / "out"


def test_local_search_recovers_poses_and_states_in_the_input_frame(mixture, local_run):
    _, directory = local_run
    class_numbers = read_class_numbers(directory)
    assert np.sum(np.bincount(class_numbers) > 30) == 2
    assert mixture.compute_purity(class_numbers) > 0.95
    assert np.median(compute_errors(mixture, directory)) < 4
    assert np.median(np.abs(read_result_poses(directory).origins - mixture.poses.origins)) < 0.2
    number = np.bincount(class_numbers[mixture.labels == 0]).argmax()
    unbound_map = mrcfile.read(directory / f"class_{number:03d}.mrc")
    assert compute_correlation(unbound_map, mixture.render_volume(0)) > 0.88
    assert not list(directory.glob("mirrored*"))


def test_poses_stay_within_the_range_of_the_input_poses(mixture, tmp_path):
    star_path, perturbed = perturb_poses(mixture, tmp_path / "input", 10)
    run_classification(star_path, tmp_path / "out", local_search=4)
    assert compute_errors(perturbed, tmp_path / "out").max() < 4.05
    assert np.median(compute_errors(mixture, tmp_path / "out")) < 8


def test_wide_range_recovers_poses_from_a_reference(mixture, tmp_path):
    star_path, _ = perturb_poses(mixture, tmp_path / "input", 22, pixels=1.5)
    run_classification(star_path, tmp_path / "out", local_search=30, reference=mixture.reference)
    assert np.quantile(compute_errors(mixture, tmp_path / "out"), 0.9) < 8


@pytest.mark.parametrize("has_poses", [True, False])
def test_predict_applies_a_local_run_with_or_without_poses(mixture, local_run, tmp_path, has_poses):
    star_path, directory = local_run
    scipion_mlf.predict(star_path if has_poses else mixture.star, tmp_path, run=directory)
    assert np.mean(read_class_numbers(tmp_path) == read_class_numbers(directory)) > 0.95
    assert np.median(compute_errors(mixture, tmp_path)) < 4


def simulate_pseudosymmetric(
    directory, group, site_indices=(0,), shares=(0, 1), count=360, snr=0.3
):
    """Simulate a body of point group `group`, in state 1 with a ligand at `site_indices`.

    The result also has `ligands`, the phantom of the ligand at each site.
    """
    rng = np.random.default_rng(2)
    operators = get_symmetry_operators(group)
    subunit = GaussianPhantom(np.zeros((0, 3)), 0.02)
    for center in [0.2, 0.02, -0.1], [0.1, 0.1, 0.04], [0.18, -0.06, 0.14]:
        subunit += GaussianPhantom.create_random_cluster(rng, np.array(center), 0.08, 10)
    body = symmetrize_phantom(subunit, group)
    ligand = GaussianPhantom.create_random_cluster(rng, LIGAND_POSITION, 0.04, 10)
    ligands = [GaussianPhantom(ligand.centers @ operator.T, 0.02) for operator in operators]
    bound = sum((ligands[index] for index in site_indices), body)
    dataset = simulate_dataset(directory, rng, [body, bound], count, snr=snr, shares=shares)
    dataset.ligands = ligands
    return dataset


def measure_occupancies(dataset, map_path):
    """Return the ligand's amplitude at each site, relative to that of the body."""
    phantoms = [dataset.states[0], *dataset.ligands]
    volumes = [center_origin(phantom.render_volume(dataset.box_size)) for phantom in phantoms]
    regressors = np.reshape([*volumes, np.ones_like(volumes[0])], (len(volumes) + 1, -1))
    amplitudes = np.linalg.lstsq(regressors.T, mrcfile.read(map_path).ravel(), rcond=None)[0]
    return amplitudes[1:-1] / amplitudes[0]


def assert_symmetry_broken(dataset, directory, group, class_number=1):
    """Assert a ligand at one site and poses that agree with it, and return that site's index."""
    occupancies = measure_occupancies(dataset, directory / f"class_{class_number:03d}.mrc")
    site_index = occupancies.argmax()
    assert occupancies == pytest.approx(np.eye(len(occupancies))[site_index], abs=0.15)
    rotations = get_symmetry_operators(group)[site_index].T @ read_result_poses(directory).rotations
    assert np.mean(dataset.compute_angular_errors(rotations)[dataset.labels == 1] < 15) > 0.9
    return site_index


@pytest.fixture(scope="module")
def tetramer(tmp_path_factory):
    return simulate_pseudosymmetric(tmp_path_factory.mktemp("tetramer"), "C4")


@pytest.fixture(scope="module")
def relaxed_run(tetramer, tmp_path_factory):
    """The input table and output directory of a run from the poses of a C4 refinement."""
    directory = tmp_path_factory.mktemp("relaxed_run")
    star_path, _ = perturb_poses(tetramer, directory / "input", 4, symmetry="C4")
    run_classification(star_path, directory / "out", local_search=10, relax_symmetry="C4")
    return star_path, directory / "out"


def test_relaxation_breaks_the_symmetry_from_symmetric_poses(tetramer, relaxed_run):
    assert_symmetry_broken(tetramer, relaxed_run[1], "C4")
    assert json.loads((relaxed_run[1] / "report.json").read_text())["warnings"] == []


def test_symmetry_is_broken_in_one_iteration_and_resumes_identically(
    tetramer, relaxed_run, tmp_path
):
    """Without a seed, EM needs about five iterations here, and stalls for a weaker ligand."""
    star_path, directory = relaxed_run
    options = {"local_search": 10, "relax_symmetry": "C4", "threads": 2}
    run_classification(star_path, tmp_path, iterations=1, **options)
    assert_symmetry_broken(tetramer, tmp_path, "C4")
    run_classification(star_path, tmp_path, **options)
    assert_same_results(directory, tmp_path)


@pytest.mark.parametrize("has_poses", [True, False])
def test_predict_resolves_the_mates_of_a_relaxed_run(tetramer, relaxed_run, tmp_path, has_poses):
    star_path, directory = relaxed_run
    scipion_mlf.predict(star_path if has_poses else tetramer.star, tmp_path, run=directory)
    trained = replace(tetramer, poses=read_result_poses(directory))
    assert np.mean(compute_errors(trained, tmp_path) < 15) > 0.9


def test_global_search_breaks_the_symmetry_of_a_symmetric_reference(tetramer, tmp_path):
    options = {"reference": tetramer.reference, "relax_symmetry": "C4", "iterations": 2}
    run_classification(tetramer.star, tmp_path, **options)
    assert_symmetry_broken(tetramer, tmp_path, "C4")


def test_ligand_stays_at_the_site_of_the_reference(tetramer, relaxed_run, tmp_path):
    volume = (tetramer.states[0] + tetramer.ligands[2]).render_volume(tetramer.box_size)
    reference = write_map_file(tmp_path, center_origin(volume), tetramer.pixel_size)
    options = {"local_search": 10, "relax_symmetry": "C4", "reference": reference}
    run_classification(relaxed_run[0], tmp_path / "out", iterations=1, **options)
    assert assert_symmetry_broken(tetramer, tmp_path / "out", "C4") == 2


def test_kept_poses_change_only_to_their_mates(tetramer, tmp_path):
    star_path, _ = perturb_poses(tetramer, tmp_path / "input", 0, 0, "C4")
    run_classification(star_path, tmp_path / "out", keep_poses=True, relax_symmetry="C4")
    assert_symmetry_broken(tetramer, tmp_path / "out", "C4")
    assert compute_errors(tetramer, tmp_path / "out", "C4").max() < 0.3


def test_bound_and_unbound_particles_are_separated(tmp_path):
    dataset = simulate_pseudosymmetric(tmp_path, "C3", shares=(0.5, 0.5), count=500)
    star_path, _ = perturb_poses(dataset, tmp_path / "input", 4, symmetry="C3")
    directory = tmp_path / "out"
    run_classification(star_path, directory, local_search=10, relax_symmetry="C3", classes=2)
    class_numbers = read_class_numbers(directory)
    assert dataset.compute_purity(class_numbers) > 0.9
    bound_number = np.bincount(class_numbers[dataset.labels == 1]).argmax()
    assert_symmetry_broken(dataset, directory, "C3", bound_number)


@pytest.mark.parametrize(
    ("site_indices", "symmetry"), [((0, 1, 2), "C1"), ((0, 2), "C2")], ids=["vacancy", "subgroup"]
)
def test_other_occupancy_patterns_are_resolved(tmp_path, site_indices, symmetry):
    dataset = simulate_pseudosymmetric(tmp_path, "C4", site_indices)
    star_path, _ = perturb_poses(dataset, tmp_path / "input", 4, symmetry="C4")
    options = {"local_search": 10, "relax_symmetry": "C4", "symmetry": symmetry}
    run_classification(star_path, tmp_path / "out", iterations=2, **options)
    occupancies = measure_occupancies(dataset, tmp_path / "out/class_001.mrc")
    expected = np.isin(range(4), site_indices)
    assert np.sort(occupancies) == pytest.approx(np.sort(expected).astype(float), abs=0.15)


def test_symmetric_particles_stay_symmetric_with_a_warning(tmp_path):
    dataset = simulate_pseudosymmetric(tmp_path, "C4", range(4))
    star_path, _ = perturb_poses(dataset, tmp_path / "input", 4, symmetry="C4")
    report = run_classification(star_path, tmp_path / "out", local_search=10, relax_symmetry="C4")
    assert any("no asymmetry was seeded" in warning for warning in report["warnings"])
    occupancies = measure_occupancies(dataset, tmp_path / "out/class_001.mrc")
    assert occupancies == pytest.approx(np.ones(4), abs=0.15)


@pytest.mark.parametrize(
    ("group", "subgroup"), [("C4", "C1"), ("D3", "C3"), ("O", "D2"), ("I3", "C5")]
)
def test_mates_and_the_imposed_group_generate_the_relaxed_group_once(group, subgroup):
    operators, imposed = map(get_symmetry_operators, (group, subgroup))
    products = (imposed[:, None] @ find_coset_representatives(operators, imposed)).reshape(-1, 9)
    matches = products @ operators.reshape(-1, 9).T > 2.999
    assert matches.sum(axis=0).tolist() == [1] * len(operators)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"local_search": 0}, "--local-search.* from 0.1 to 30 degrees"),
        ({"local_search": 5, "keep_poses": True}, "--local-search and --keep-poses"),
        ({"local_search": 5, "helix": (20, 5)}, "--local-search and --helix"),
        ({"local_search": 5, "view_tilt": (60, 120)}, "--local-search and --view-tilt"),
        ({"local_search": 5, "symmetry": "C2", "expand": True}, "--local-search and --expand"),
        ({"local_search": 5, "method": "gem"}, "--local-search has no effect on the method gem"),
        ({"relax_symmetry": "C4", "method": "mlf-2007"}, "--relax-symmetry has no effect"),
        ({"relax_symmetry": "X4"}, "--relax-symmetry.* give Cn or Dn"),
        ({"relax_symmetry": "C4", "helix": (20, 5)}, "--relax-symmetry and --helix"),
        ({"relax_symmetry": "C4", "symmetry": "C2", "expand": True}, "and --expand"),
        ({"relax_symmetry": "C4", "seeding": "views"}, "--relax-symmetry and --seeding"),
        ({"relax_symmetry": "C4", "symmetry": "c4"}, "set --symmetry to C1"),
        ({"relax_symmetry": "C4", "symmetry": "C3"}, "C3 is not a proper subgroup"),
        ({"relax_symmetry": "D2", "view_tilt": (0, 60)}, "omit --view-tilt"),
        ({"local_search": 5}, "has no 3D poses"),
    ],
)
def test_invalid_input_is_rejected(mixture, tmp_path, options, message):
    with pytest.raises(scipion_mlf.InputError, match=message):
        run_classification(mixture.star, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_2d_alignments_and_asymmetric_particles_are_rejected(mixture, local_run, tmp_path):
    identities = np.tile(np.eye(3), (len(mixture.labels), 1, 1))
    unrotated = replace(mixture, poses=Poses(identities, mixture.poses.origins))
    with pytest.raises(scipion_mlf.InputError, match="these are 2D alignments"):
        run_classification(
            write_posed_variant(unrotated, tmp_path), tmp_path / "out", local_search=5
        )
    with pytest.raises(scipion_mlf.InputError, match=r"lacks C4 .* correct --relax-symmetry"):
        run_classification(local_run[0], tmp_path / "out", local_search=15, relax_symmetry="C4")


def test_options_enter_the_run_identity_only_if_they_are_set():
    assert compute_run_identity(Classify3dOptions(relax_symmetry="c1")) == {"job": "classify3d"}
    identity = compute_run_identity(Classify3dOptions(local_search=5, relax_symmetry="c4"))
    assert identity == {"job": "classify3d", "local_search": 5, "relax_symmetry": "C4"}
