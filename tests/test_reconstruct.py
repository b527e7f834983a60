"""Reconstruction at fixed poses recovers the map, its intensity scale and its resolution."""

import mrcfile
import numpy as np
import pytest
from helpers import write_variant

import scipion_mlf
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid, uncenter_origin
from scipion_mlf.algorithms.imaging.fsc import compute_fsc
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.algorithms.methods import reconstruction
from scipion_mlf.io.alignments import format_pose_columns
from scipion_mlf.tests.synthetic import compute_correlation, simulate_dataset


def simulate_and_reconstruct(directory, rng, box_size, snr, **columns):
    dataset = simulate_dataset(
        directory / "input", rng, [GaussianPhantom.create_random_molecule(rng)], 800, box_size, snr
    )
    star_path = write_variant(
        dataset, directory, **format_pose_columns(dataset.poses, dataset.pixel_size), **columns
    )
    return dataset, scipion_mlf.reconstruct(star_path, directory / "out")


@pytest.mark.parametrize(
    ("box_size", "max_padded_size", "min_correlation"),
    [(40, 320, 0.985), (41, 320, 0.985), (40, 50, 0.98), (41, 0, 0.97)],
)
def test_map_matches_the_ground_truth_and_its_intensity_scale(
    tmp_path, rng, monkeypatch, box_size, max_padded_size, min_correlation
):
    monkeypatch.setattr(reconstruction, "_MAX_PADDED_SIZE", max_padded_size)
    dataset, _ = simulate_and_reconstruct(tmp_path, rng, box_size, snr=2)
    actual = mrcfile.read(tmp_path / "out/map.mrc")
    # The images contain no signal beyond shell 19.
    expected = VolumeGrid(box_size, 3).apply_low_pass(dataset.render_volume(), 19.5)
    assert compute_correlation(actual, expected) > min_correlation
    assert np.sum(actual * expected) / np.sum(expected**2) == pytest.approx(1, abs=0.1)


def test_reported_resolution_matches_the_fsc_against_the_ground_truth(tmp_path, rng):
    dataset, report = simulate_and_reconstruct(tmp_path, rng, 64, snr=0.05)
    fsc = compute_fsc(
        uncenter_origin(mrcfile.read(tmp_path / "out/map.mrc")),
        uncenter_origin(dataset.render_volume()),
    )
    shell = round(64 * dataset.pixel_size / report["resolution"])
    assert fsc[shell - 2] > 0.4 > fsc[shell + 2]


def test_half_maps_follow_the_input_half_sets(tmp_path, rng):
    half_sets = np.where(np.arange(800) < 760, 1, 2)
    dataset, report = simulate_and_reconstruct(
        tmp_path, rng, 32, snr=0.1, rlnRandomSubset=half_sets
    )
    large_half, small_half = (
        compute_correlation(
            mrcfile.read(tmp_path / f"out/map_half{n}.mrc"), dataset.render_volume()
        )
        for n in (1, 2)
    )
    assert report["given_halves"]
    assert large_half > small_half + 0.2


def test_wlsart_matches_direct_fourier_inversion(tmp_path, rng):
    dataset, fourier_report = simulate_and_reconstruct(tmp_path, rng, 32, snr=2)
    report = scipion_mlf.reconstruct(
        fourier_report["input"], tmp_path / "art", reconstruction="wlsart"
    )
    actual = mrcfile.read(tmp_path / "art/map.mrc")
    expected = VolumeGrid(32, 3).apply_low_pass(dataset.render_volume(), 15.5)
    assert compute_correlation(actual, expected) > 0.95
    assert np.sum(actual * expected) / np.sum(expected**2) == pytest.approx(1, abs=0.1)
    assert report["resolution"] == pytest.approx(fourier_report["resolution"], rel=0.1)
