"""`occupancy --focus-sphere` measures a site without a mask file."""

import numpy as np
import pytest

import scipion_mlf
from scipion_mlf import InputError
from scipion_mlf.io.images import read_map
from scipion_mlf.tests.synthetic import DIAMETER, simulate_occupancy


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    rng = np.random.default_rng(3)
    is_occupied = rng.random((300, 4)) < 0.4
    return simulate_occupancy(
        tmp_path_factory.mktemp("sites"), rng, is_occupied, size=10
    ), is_occupied


def test_sphere_recovers_the_occupied_sites(sites, tmp_path):
    dataset, is_occupied = sites
    mask, pixel_size = read_map(dataset.mask)
    points = (np.argwhere(mask > 0.5)[:, ::-1] - len(mask) // 2) * pixel_size
    center = points.mean(axis=0)
    sphere = (*center, np.linalg.norm(points - center, axis=1).max())
    report = scipion_mlf.occupancy(
        dataset.posed, tmp_path, focus_sphere=sphere, symmetry="D2", diameter=DIAMETER, threads=1
    )
    np.testing.assert_allclose(report["sites"][0], center, atol=pixel_size / 2)
    assert report["occupancy"] == pytest.approx(is_occupied.mean(), abs=0.04)
    assert np.mean((np.load(tmp_path / "sites.npy") > 0.5) == is_occupied) > 0.93
    assert "open filled.mrc" in (tmp_path / "maps.cxc").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"focus_sphere": (0, 0, 0, 0)}, "radius of --focus-sphere is 0"),
        ({"focus_sphere": (500, 0, 0, 20)}, "outside the box"),
        ({"focus_sphere": (3, 3, 3, 0.1)}, "--focus-sphere: the mask"),
        ({"focus_sphere": (0, 0, 0, 20), "focus": "site.mrc"}, "mutually exclusive"),
    ],
)
def test_invalid_sphere_is_rejected(sites, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        scipion_mlf.occupancy(sites[0].posed, tmp_path / "out", diameter=DIAMETER, **options)
    assert not (tmp_path / "out").exists()
