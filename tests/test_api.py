"""The Python API: signatures, in-memory inputs, results and docs/api.md."""

import inspect
import json
import pickle
import re
import subprocess
import sys
import typing
from pathlib import Path

import mrcfile
import numpy as np
import pytest

import scipion_mlf
from scipion_mlf import ClassificationResult, InputError, ParticleDataset, VoxelMap
from scipion_mlf.algorithms.imaging.poses import convert_eulers_to_rotations
from scipion_mlf.api import runner
from scipion_mlf.api.readers import read_column
from scipion_mlf.api.stub import STUB_PATH, format_stub
from scipion_mlf.options import JOBS

REPOSITORY_ROOT = Path(__file__).parents[1]
NOISE_IMAGES = np.random.default_rng(0).standard_normal((8, 16, 16))
MICROSCOPE = {"voltage": 300, "spherical_aberration": 2.7, "amplitude_contrast": 0.1}


@pytest.fixture(scope="module")
def result(finished_run):
    return ClassificationResult.from_directory(finished_run)


@pytest.fixture(scope="module")
def dataset(mixture, result):
    """The particles of `mixture`, in memory."""
    return ParticleDataset.from_arrays(
        mrcfile.read(mixture.star.with_suffix(".mrcs")),
        result["pixel_size"],
        defocus=np.column_stack([result.read_column(f"rlnDefocus{axis}") for axis in "UV"]),
        defocus_angle=result.read_column("rlnDefocusAngle"),
        micrograph_names=result.read_column("rlnMicrographName"),
        **MICROSCOPE,
    )


def create_posed_noise(seed=0):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 180, (20, 3))
    return ParticleDataset.from_arrays(rng.standard_normal((20, 16, 16)), 4, euler_angles=angles)


def snapshot_files(directory):
    files = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


@pytest.mark.parametrize("job_name", JOBS)
def test_every_option_is_a_typed_and_documented_keyword(job_name):
    function = getattr(scipion_mlf, job_name.replace("-", "_"))
    parameters = inspect.signature(function).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.kind is p.KEYWORD_ONLY}
    assert defaults == {option.name: option.default for option in JOBS[job_name].get_declarations()}
    assert all(f"\n{name} : " in function.__doc__ for name in parameters)
    assert pickle.loads(pickle.dumps(function)) is function
    if sys.version_info >= (3, 10):
        assert issubclass(typing.get_type_hints(function)["return"], scipion_mlf.JobResult)


def test_stub_matches_the_declarations():
    assert STUB_PATH.read_text(encoding="utf-8") == format_stub(), "python -m scipion_mlf.api.stub"


def test_unknown_keyword_raises_type_error(tmp_path):
    with pytest.raises(TypeError, match=r"classify3d\(\) .* keyword argument 'clases'"):
        scipion_mlf.classify3d("particles.star", tmp_path, clases=2)


def test_invalid_option_is_rejected_before_numpy_is_imported(tmp_path):
    code = """import contextlib, sys, scipion_mlf
with contextlib.suppress(scipion_mlf.InputError):
    scipion_mlf.classify3d(particles="particles.star", out="out", classes=0)
print(*sys.modules)"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=REPOSITORY_ROOT)
    assert not {"numpy", "pwem"} & set(output.split())


def test_result_is_the_report_dictionary(result, finished_run):
    report = json.loads((finished_run / "report.json").read_text())
    assert isinstance(result, dict)
    assert result == report
    assert json.loads(json.dumps(result)) == report
    assert "classes" in result
    assert result.get("absent") is None
    restored = pickle.loads(pickle.dumps(result))
    assert (restored, restored.path) == (report, finished_run)


def test_result_arrays_match_the_output_files(result, finished_run):
    assert np.array_equal(result.labels, result.posteriors.argmax(axis=1))
    assert len(result.maps) == result.posteriors.shape[1]
    assert np.array_equal(result.maps[1], mrcfile.read(finished_run / "class_002.mrc"))
    poses = result.poses
    assert poses.shifts[:, 1] == pytest.approx(result.read_column("rlnOriginYAngst"), abs=1e-4)
    assert poses.rotation_matrices == pytest.approx(
        convert_eulers_to_rotations(poses.euler_angles), abs=1e-5
    )


def test_resumed_run_on_arrays_equals_the_run_on_files(
    classify_mixture, mixture, dataset, result, tmp_path
):
    reference = mrcfile.read(mixture.reference)
    assert not classify_mixture(tmp_path, dataset, reference=reference, iterations=2)["converged"]
    staged_files = snapshot_files(tmp_path / "inputs")
    resumed = classify_mixture(tmp_path, dataset, reference=reference.copy())
    assert snapshot_files(tmp_path / "inputs") == staged_files
    assert np.array_equal(resumed.posteriors, result.posteriors)
    assert np.array_equal(resumed.maps, result.maps)
    comparison = scipion_mlf.compare([resumed, result], tmp_path / "comparison")
    assert comparison["pairs"][0]["agreement"] == 1
    assert len(comparison.labels) == len(dataset)


def test_results_chain_through_the_classical_jobs(dataset, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = {"diameter": 160, "threads": 1}
    references = dataset.images[:2]
    aligned = scipion_mlf.align2d(dataset, "aligned", reference=references, iterations=1, **options)
    monkeypatch.chdir(tmp_path.parent)  # the results and their images must still be found
    mask = np.ones(references.shape[1:], bool)
    analysis = scipion_mlf.msa(aligned, tmp_path / "msa", components=3, mask=mask, **options)
    clusters = scipion_mlf.cluster(analysis, tmp_path / "cluster", classes=4, **options)
    assert aligned.maps.shape == references.shape
    assert analysis.eigenimages.shape == (3, *mask.shape)
    assert np.array_equal(clusters.coordinates, analysis.coordinates)
    assert set(clusters.labels) == {0, 1, 2, 3}


def test_other_data_leaves_an_existing_run_unchanged(tmp_path):
    first = scipion_mlf.reconstruct(create_posed_noise(), tmp_path, diameter=50)
    files = snapshot_files(tmp_path)
    assert scipion_mlf.reconstruct(create_posed_noise(), tmp_path, diameter=50) == first
    with pytest.raises(InputError, match="another run"):
        scipion_mlf.reconstruct(create_posed_noise(seed=1), tmp_path, diameter=50)
    with pytest.raises(InputError, match="another run"):
        scipion_mlf.reconstruct(create_posed_noise(), tmp_path, diameter=40)
    assert snapshot_files(tmp_path) == files
    assert first.map.shape == first.half_maps[1].shape == (16, 16, 16)


def test_concurrent_call_is_rejected_and_interruption_keeps_the_inputs(tmp_path, monkeypatch):
    def call_again_and_interrupt(*arguments):
        with pytest.raises(InputError, match="another run is using"):
            scipion_mlf.reconstruct(create_posed_noise(), tmp_path)
        raise KeyboardInterrupt

    monkeypatch.setattr(runner, "run_job", call_again_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        scipion_mlf.reconstruct(create_posed_noise(), tmp_path)
    assert len(list(tmp_path.glob("inputs/*/particles.*"))) == 2


def test_dataset_writes_its_metadata_as_relion_columns(tmp_path):
    parities = np.arange(8) % 2
    dataset = ParticleDataset.from_arrays(
        NOISE_IMAGES,
        1.5,
        defocus=12_000,
        phase_shift=90,
        phase_flipped=True,
        half_sets=parities,
        labels=2 * parities,
        micrograph_names=["movie 1.mrc"] * 8,
        columns={"rlnHelicalTubeID": np.arange(8)},
        **{**MICROSCOPE, "voltage": 200 + 100 * parities},
    )
    table_path = dataset.write(tmp_path / "dataset")
    for label, expected in {
        "rlnDefocusV": 12_000,
        "rlnPhaseShift": 90,
        "rlnCtfDataArePhaseFlipped": 1,
        "rlnVoltage": 200 + 100 * parities,
        "rlnOpticsGroup": parities + 1,
        "rlnRandomSubset": parities + 1,
        "rlnClassNumber": 2 * parities + 1,
        "rlnMicrographName": "movie 1.mrc",
        "rlnHelicalTubeID": np.arange(8),
    }.items():
        assert np.all(read_column(table_path, label) == expected), label
    with pytest.raises(InputError, match="not an empty directory"):
        dataset.write(tmp_path / "dataset")


def test_convert_keeps_staged_files_only_for_a_table(tmp_path):
    table = scipion_mlf.convert(ParticleDataset.from_arrays(NOISE_IMAGES, 2), tmp_path / "a.star")
    stack = scipion_mlf.convert(table, tmp_path / "b.mrcs")
    assert np.array_equal(mrcfile.read(stack.path), NOISE_IMAGES.astype(np.float32))
    scipion_mlf.convert(VoxelMap(NOISE_IMAGES, 2.5, origin=(1, 2, 3)), tmp_path / "c.mrc")
    with mrcfile.open(tmp_path / "c.mrc") as file:
        assert (file.voxel_size.x, file.header.origin.item()) == (2.5, (1, 2, 3))
    assert {path.name for path in tmp_path.iterdir()} == {"a.star", "a_inputs", "b.mrcs", "c.mrc"}


def test_volumes_in_memory_are_accepted(tmp_path):
    volumes = np.random.default_rng(0).standard_normal((6, 16, 16, 16))
    analysis = scipion_mlf.msa(volumes, tmp_path, pixel_size=4, components=2)
    assert analysis.eigenimages.shape == (2, 16, 16, 16)
    with pytest.raises(InputError, match="contains no poses"):
        _ = analysis.poses


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": NOISE_IMAGES[0]}, "images has shape (16, 16); give (N, n, n)"),
        ({"images": NOISE_IMAGES[:, :8]}, "images has shape (8, 8, 16); give (N, n, n) square"),
        ({"images": NOISE_IMAGES[:0]}, "images has shape (0, 16, 16)"),
        ({"images": NOISE_IMAGES[:, :8, :8]}, "give a box of 16 to 2048"),
        ({"images": NOISE_IMAGES * 1j}, "dtype complex128; give real numbers"),
        ({"images": NOISE_IMAGES * 1e300}, "NaN or infinite value at index 0"),
        ({"images": [NOISE_IMAGES[0], NOISE_IMAGES[0, :8]]}, "images is not an array"),
        ({"pixel_size": 0}, "pixel_size is 0; give a number from"),
        ({"pixel_size": [1, 2]}, "pixel_size has shape (2,)"),
        ({"defocus": [1e4] * 7}, "defocus has shape (7,); give (8,) or (8, 2)"),
        ({"defocus": 1.5}, "micrometres"),
        ({"defocus": 1e4}, "voltage is required with defocus"),
        ({"voltage": 300_000}, "voltage is 300000.0 at index 0; give it in kV"),
        ({"phase_shift": 90}, "require defocus"),
        ({"euler_angles": np.zeros((8, 3, 3))}, "euler_angles has shape (8, 3, 3); give (8, 3)"),
        ({"shifts": np.full((8, 2), np.nan)}, "shifts of shape (8, 2) has a NaN"),
        ({"half_sets": [1, 2] * 4}, "half_sets is 2.0 at index 1; give 0 or 1"),
        ({"labels": -1}, "give integers from 0"),
        ({"micrograph_names": "a\nb"}, "without control characters"),
        ({"columns": {"rlnImageSize": 3}}, "derived from the other arguments"),
        ({"columns": {"a b": 3}}, "not a STAR label"),
    ],
)
def test_invalid_dataset_argument_is_named(arguments, message):
    with pytest.raises(InputError, match=re.escape(message)):
        ParticleDataset.from_arrays(**{"images": NOISE_IMAGES, "pixel_size": 2, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"particles": NOISE_IMAGES}, "particles is an array of shape (8, 16, 16) without a pixel"),
        ({"particles": {"job": "classify3d"}}, "particles has the type dict"),
        ({"reference": np.ones((16, 16))}, "reference has shape (16, 16); give a non-empty 3D"),
        ({"reference": np.ones((2, 8, 8, 8))}, "reference[0] has shape (8, 8, 8), but the"),
        ({"reference": VoxelMap(NOISE_IMAGES, -1)}, "reference.voxel_size is -1"),
        ({"mask": VoxelMap(NOISE_IMAGES, 4, (0, 0))}, "mask.origin has shape (2,)"),
        ({"mask": np.full((16, 16, 16), 7)}, "mask: "),
        ({"classes": np.ones((9, 9))}, "is an array of shape (9, 9); give an integer"),
    ],
)
def test_invalid_job_argument_is_named_and_leaves_no_files(tmp_path, arguments, message):
    defaults = {"particles": create_posed_noise(), "keep_poses": True, "diameter": 50}
    with pytest.raises(InputError, match=re.escape(message)):
        scipion_mlf.classify3d(out=tmp_path / "parent/out", **{**defaults, **arguments})
    assert not list(tmp_path.iterdir())


def test_map_array_takes_the_grid_of_a_particle_file(mixture, tmp_path):
    with pytest.raises(InputError, match="the particles' box is 32 pixels"):
        scipion_mlf.classify3d(mixture.star, tmp_path, reference=np.ones((16, 16, 16)))


def test_result_is_rejected_as_a_map(mixture, result, tmp_path):
    with pytest.raises(InputError, match=r"reference is a job's result; give .*maps\[0\]"):
        scipion_mlf.classify3d(mixture.star, tmp_path, reference=result)


def test_density_array_requires_a_voxel_size(tmp_path):
    with pytest.raises(InputError, match=r"density is an array .* give VoxelMap"):
        scipion_mlf.fit_residues(NOISE_IMAGES, tmp_path, sequence="K")


def test_api_page_lists_every_public_name():
    page = (REPOSITORY_ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for name in scipion_mlf.__all__ if f"`{name}" not in page] == ["__version__"]


def test_api_page_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (REPOSITORY_ROOT / "docs/api.md").read_text(encoding="utf-8")
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), namespace)
    demo = namespace["demo"]
    assert demo.posteriors.shape == (2000, 3)
    assert demo.maps.shape == (3, 48, 48, 48)
    assert np.mean(namespace["prediction"].labels == demo.labels[:400]) > 0.9
    assert not Path("rejected").exists()
