"""Merged, filtered, CTF-processed and rescaled images give the result of unprocessed ones."""

import mrcfile
import numpy as np
import pytest
from helpers import (
    read_class_numbers,
    read_dataset_images,
    read_result_poses,
    write_posed_variant,
    write_variant,
)

import scipion_mlf
from scipion_mlf.algorithms.imaging.fourier import get_fourier_sampling
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.run_report import read_report
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import Table
from scipion_mlf.tests.synthetic import compute_correlation, simulate_dataset, symmetrize_phantom

SAMPLING = get_fourier_sampling(32, 15)


def apply_filter(images, response):
    """Multiply by `response`, defined on `SAMPLING`. Frequencies beyond it are set to zero."""
    return SAMPLING.compute_inverse_fft(SAMPLING.compute_fft(images) * response)


def evaluate_ctfs(dataset):
    return (
        ParticleTable(dataset.star)
        .read_ctf()
        .evaluate_transfer(np.arange(600), SAMPLING, dataset.pixel_size)
    )


def assert_classified(mixture, directory):
    assert mixture.compute_purity(read_class_numbers(directory)) > 0.9
    assert np.mean(read_class_numbers(directory) <= 2) > 0.97
    assert np.median(mixture.compute_angular_errors(read_result_poses(directory).rotations)) < 7


@pytest.mark.parametrize(
    ("response", "max_shell"),
    [
        (SAMPLING.shell_indices <= 10, 10),
        (np.exp(-((SAMPLING.shell_indices / 5) ** 2)), 15),
        (1 / np.sqrt(1 + (SAMPLING.shell_indices / 9) ** 16), 15),
        ((SAMPLING.shell_indices >= 2) & (SAMPLING.shell_indices <= 11), 11),
    ],
    ids=["sharp", "gaussian", "butterworth", "band-pass"],
)
def test_filtered_images_are_classified_within_their_band(
    classify_mixture, mixture, finished_run, tmp_path, response, max_shell
):
    report = classify_mixture(
        tmp_path / "out",
        write_variant(mixture, tmp_path, apply_filter(read_dataset_images(mixture), response)),
    )
    assert_classified(mixture, tmp_path / "out")
    filtered, unfiltered = (
        min(entry["resolution"] for entry in run_report["classes"])
        for run_report in (report, read_report(finished_run))
    )
    assert filtered >= max(200 / max_shell - 0.01, unfiltered)


def test_premultiplied_images_give_the_same_classes_and_map(classify_mixture, mixture, tmp_path):
    images = apply_filter(read_dataset_images(mixture), evaluate_ctfs(mixture))
    optics = {"rlnCtfDataAreCtfPremultiplied": [1]}
    classify_mixture(tmp_path / "out", write_variant(mixture, tmp_path, images, optics))
    assert_classified(mixture, tmp_path / "out")
    star_path = write_posed_variant(mixture, tmp_path / "posed", images=images, optics=optics)
    scipion_mlf.reconstruct(star_path, tmp_path / "a")
    scipion_mlf.reconstruct(write_posed_variant(mixture, tmp_path / "unprocessed"), tmp_path / "b")
    assert (
        compute_correlation(*(mrcfile.read(tmp_path / name / "map.mrc") for name in "ab")) > 0.995
    )


def test_ctf_corrected_images_are_not_corrected_again(mixture, tmp_path):
    ctfs = evaluate_ctfs(mixture)
    images = apply_filter(read_dataset_images(mixture), ctfs / (ctfs**2 + 0.02))
    star_path = write_posed_variant(
        mixture, tmp_path, images=images, optics={"rlnCtfDataAreCtfCorrected": [1]}
    )
    scipion_mlf.reconstruct(star_path, tmp_path / "flagged")
    scipion_mlf.reconstruct(star_path, tmp_path / "ignored", ignore_ctf=True)
    flagged, ignored = (
        mrcfile.read(tmp_path / name / "map.mrc") for name in ("flagged", "ignored")
    )
    np.testing.assert_array_equal(flagged, ignored)
    assert compute_correlation(flagged, mixture.render_volume()) > 0.85


@pytest.mark.parametrize("factor", [1e-35, 2e-4, 5e3, 1e35])
@pytest.mark.filterwarnings("ignore:::mrcfile", "ignore:::numpy")
def test_any_intensity_scale_gives_the_same_classes(
    classify_mixture, mixture, finished_run, tmp_path, factor
):
    images = read_dataset_images(mixture).astype(float)
    classify_mixture(
        tmp_path / "out", write_variant(mixture, tmp_path, factor * images / images.std())
    )
    assert np.mean(read_class_numbers(tmp_path / "out") == read_class_numbers(finished_run)) > 0.97


@pytest.mark.parametrize("noise_ratio", [0.5, 0.05])
def test_high_snr_images_without_a_ctf_are_not_outliers(
    classify_mixture, tmp_path, rng, noise_ratio
):
    state = GaussianPhantom(
        symmetrize_phantom(
            GaussianPhantom.create_random_cluster(rng, np.array([0.12, 0.1, 0.2]), 0.06, 8), "D3"
        ).centers,
        0.045,
    )
    dataset = simulate_dataset(tmp_path / "input", rng, [state], 200)
    noiseless = SAMPLING.compute_inverse_fft(state.compute_projection_spectra(dataset.poses, 32))
    defocus = dict.fromkeys(["rlnDefocusU", "rlnDefocusV", "rlnDefocusAngle"])
    star_path = write_variant(
        dataset, tmp_path, rng.normal(noiseless, noise_ratio * noiseless.std()), **defocus
    )
    report = classify_mixture(
        tmp_path / "out", star_path, reference=dataset.reference, symmetry="D3", classes=1
    )
    assert report["classes"][0]["particles"] >= 196
    assert not report["classes"][0]["junk"]


@pytest.mark.parametrize(("box_size", "padding"), [(40, 0), (32, 4), (25, 1)])
def test_merged_sets_are_classified_on_a_common_grid(
    classify_mixture, mixture, tmp_path, rng, box_size, padding
):
    other = simulate_dataset(tmp_path / "other", rng, mixture.states, 300, box_size)
    images = read_dataset_images(other)
    padded = rng.normal(0, images.std(), (300, *[box_size + 2 * padding] * 2)).astype(np.float32)
    padded[:, padding : padding + box_size, padding : padding + box_size] = images
    mrcfile.write(tmp_path / "other.mrcs", padded)
    first = read_star(write_variant(mixture, tmp_path))
    second = read_star(other.star)
    second["optics"].columns.update(rlnOpticsGroup=["2"], rlnImageSize=[str(padded.shape[1])])
    second["particles"].columns.update(
        rlnOpticsGroup=["2"] * 300,
        rlnImageName=[f"{number}@other.mrcs" for number in range(1, 301)],
        rlnMicrographName=[
            f"b{name}" for name in second["particles"].get_strings("rlnMicrographName")
        ],
    )
    first["particles"] = first["particles"][np.arange(300)]
    merged = {
        name: Table(
            tmp_path,
            {
                label: [*table.columns[label], *second[name].columns[label]]
                for label in table.columns
            },
        )
        for name, table in first.items()
    }
    write_star(tmp_path / "merged.star", merged)

    report = classify_mixture(tmp_path / "out", tmp_path / "merged.star")
    assert (report["box"], report["pixel_size"]) == (max(box_size, 32), 200 / max(box_size, 32))
    labels = np.concatenate([mixture.labels[:300], other.labels])
    agreement = np.mean(read_class_numbers(tmp_path / "out") - 1 == labels)
    assert max(agreement, 1 - agreement) > 0.93
    expected = np.vstack(
        [mixture.pixel_size * mixture.poses.origins[:300], other.pixel_size * other.poses.origins]
    )
    errors = np.linalg.norm(ParticleTable(tmp_path / "out").read_origins(1) - expected, axis=1)
    assert max(np.median(errors[:300]), np.median(errors[300:])) < 2.5


@pytest.mark.parametrize("preprocessing", ["finer pixels", "inverted", "filtered"])
def test_predict_adapts_to_other_preprocessing(mixture, finished_run, tmp_path, rng, preprocessing):
    dataset = simulate_dataset(
        tmp_path / "input", rng, mixture.states, 100, 48 if "finer" in preprocessing else 32
    )
    images = (
        -read_dataset_images(dataset)
        if preprocessing == "inverted"
        else read_dataset_images(dataset)
    )
    images = (
        apply_filter(images, SAMPLING.shell_indices <= 10)
        if preprocessing == "filtered"
        else images
    )
    scipion_mlf.predict(
        write_variant(dataset, tmp_path, images), tmp_path / "out", run=finished_run
    )
    assert dataset.compute_purity(read_class_numbers(tmp_path / "out")) > 0.9
    assert np.mean(read_class_numbers(tmp_path / "out") <= 2) > 0.95


@pytest.mark.parametrize(
    ("cause", "expected"),
    [("empty", "they are empty"), ("specimen", "another specimen"), ("size", "the pixel size")],
)
def test_outlier_warning_reports_the_cause(mixture, finished_run, tmp_path, rng, cause, expected):
    state = {
        "empty": mixture.states[0],
        "specimen": symmetrize_phantom(
            GaussianPhantom.create_random_cluster(rng, np.array([0.3, 0, 0]), 0.04, 6), "C5"
        ),
        "size": GaussianPhantom(0.5 * mixture.states[0].centers, 0.5 * mixture.states[0].sigma),
    }[cause]
    dataset = simulate_dataset(tmp_path, rng, [state], 150, snr=1e-9 if cause == "empty" else 0.3)
    report = scipion_mlf.predict(dataset.star, tmp_path / "out", run=finished_run)
    (warning,) = (text for text in report["warnings"] if "are outliers, because" in text)
    assert expected in warning


def test_empty_picks_do_not_suggest_another_magnification(mixture, finished_run, tmp_path, rng):
    dataset = simulate_dataset(tmp_path / "input", rng, mixture.states, 150)
    images = read_dataset_images(dataset).copy()
    empty = simulate_dataset(tmp_path / "empty", rng, mixture.states, 60, snr=1e-9)
    noise = read_dataset_images(empty)
    images[:60] = noise * images.std() / noise.std()
    star_path = write_variant(dataset, tmp_path, images)
    report = scipion_mlf.predict(star_path, tmp_path / "out", run=finished_run)
    assert report["classes"][-1]["share"] > 0.2
    assert "pixel size" not in " ".join(report["warnings"])
