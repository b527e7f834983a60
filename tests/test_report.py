"""report.html works offline in Chromium, and shows the maps, members and figures of its run.

If MLF_SCREENSHOTS names a directory, a screenshot of each page is saved in it.
"""

import io
import json
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from scipion_mlf.algorithms.imaging.poses import Poses, create_in_plane_rotations
from scipion_mlf.cli import build_parser
from scipion_mlf.io.dataset import open_images
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.run_report import read_report
from scipion_mlf.io.stacks import ImageStacks
from scipion_mlf.report.charts import Chart, Series, create_resolution_axis
from scipion_mlf.report.chimerax import format_chimerax_script
from scipion_mlf.report.classification import render_classification_page
from scipion_mlf.report.html import render_template
from scipion_mlf.report.map_viewer import LOCAL_RESOLUTION, DisplayMap, create_map_viewer
from scipion_mlf.report.members import Members, render_members
from scipion_mlf.report.next_steps import list_classification_steps
from scipion_mlf.tests.synthetic import create_two_states, simulate_dataset

CHROMIUM_FLAGS = [
    *("--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
    "--enable-unsafe-swiftshader",  # WebGL without a GPU
]
PIXEL_SIZE, BLOB_SIGMA = 4.0, 14.0  # Å
FRAME_CENTERS = [(x, 12, -20) for x in (-24, 0, 24)]  # Å
MARKUP = '</script><img src="x" id="injected"><b>'


def create_blob(center, box_size=32, pixel_size=PIXEL_SIZE):
    """Return a Gaussian with a peak of 1 at `center` (x, y, z in Å)."""
    offsets = (np.indices([box_size] * 3)[::-1].T - box_size // 2) * pixel_size - center
    return np.exp(-np.sum(offsets**2, axis=-1).T / (2 * BLOB_SIGMA**2)).astype(np.float32)


@pytest.fixture(scope="module")
def open_page():
    """Return a function that opens a local file. Errors and other requests fail the module."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (executable := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    problems = []
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=executable, args=CHROMIUM_FLAGS)
        context = browser.new_context(offline=True, viewport={"width": 1200, "height": 1000})
        context.set_default_timeout(120_000)

        def open_file(path):
            page = context.new_page()
            page.on("pageerror", problems.append)
            page.on("console", lambda item: item.type == "error" and problems.append(item.text))
            page.on("request", lambda item: item.url.startswith("http") and problems.append(item))
            page.goto(path.as_uri())
            wait_for_drawing(page)
            assert not problems
            return page

        yield open_file
        browser.close()
    assert not problems


@pytest.fixture(scope="module")
def run_page(open_page, finished_run):
    return open_page(finished_run / "report.html")


@pytest.fixture(scope="module")
def movie_page(open_page, finished_run, tmp_path_factory):
    """A page with a moving blob whose overlay is 5 + x / 40, and with markup in every text."""
    x = np.broadcast_to((np.arange(32) - 16) * PIXEL_SIZE, [32] * 3)
    maps = [DisplayMap(MARKUP, create_blob(center), overlay=5 + x / 40) for center in FRAME_CENTERS]
    viewer = create_map_viewer(maps, PIXEL_SIZE, coloring=LOCAL_RESOLUTION, is_movie=True)
    report = {**read_report(finished_run), "input": MARKUP, "warnings": [MARKUP]}
    page = render_template(
        "reconstruct",
        {**report, "resolution": 9, "given_halves": True},
        next_steps=[(MARKUP, MARKUP)],
        viewer=viewer,
        fsc_chart=Chart(MARKUP, [Series([0, 1], [0, 1], label=MARKUP)]),
    )
    path = tmp_path_factory.mktemp("movie") / "report.html"
    path.write_text(page, encoding="utf-8")
    return open_page(path)


def wait_for_drawing(page):
    page.wait_for_function("() => !document.querySelector('[aria-busy=true]')")


def capture_scene(page, name):
    """Return the RGB pixels of the 3D view."""
    wait_for_drawing(page)
    if directory := os.environ.get("MLF_SCREENSHOTS"):
        page.screenshot(path=Path(directory, f"report_{name}.png"))
    image = Image.open(io.BytesIO(page.locator(".scene").screenshot()))
    return np.array(image.convert("RGB")).astype(int)[40:]  # without Plotly's buttons


def read_surface(page):
    """Return the vertices (V, 3), triangles (T, 3) and overlay values (V,) of the map's surface."""
    wait_for_drawing(page)
    keys = "x", "y", "z", "i", "j", "k", "intensity"
    script = "(scene, keys) => keys.map((key) => scene.data[0][key])"
    *columns, values = page.locator(".scene").evaluate(script, keys)
    return np.transpose(columns[:3]), np.transpose(columns[3:]), np.array(values)


def test_dragging_turns_the_map_and_other_controls_keep_the_view(run_page):
    is_covered = capture_scene(run_page, "initial").min(axis=2) < 250
    assert 0.05 < is_covered.mean() < 0.8
    box = run_page.locator(".scene").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    run_page.mouse.move(x, y)
    run_page.mouse.down()
    run_page.mouse.move(x + 120, y + 60, steps=3)
    run_page.mouse.up()
    eye = "Object.values(document.querySelector('.scene').layout.scene.camera.eye)"
    run_page.wait_for_function(f"() => {eye}.every((value) => value !== 0)")
    is_turned = capture_scene(run_page, "turned").min(axis=2) < 250
    assert np.mean(is_covered != is_turned) > 0.02
    run_page.locator(".switch button").first.click()
    assert np.mean(is_turned != (capture_scene(run_page, "kept").min(axis=2) < 250)) < 0.005


def test_switching_class_shows_its_difference_through_the_ligand(run_page, finished_run):
    classes = read_report(finished_run)["classes"]
    entry = next(entry for entry in classes if "difference_from" in entry)
    colored_fractions = []
    run_page.check("[name=transparent]")  # the ligand may be behind the map
    for number in entry["difference_from"], entry["number"]:
        run_page.locator(".switch button", has_text=f"Class {number}").click()
        pixels = capture_scene(run_page, f"class_{number}")
        colored_fractions.append(np.mean(np.ptp(pixels, axis=2) > 60))
        assert f"{classes[number - 1]['share']:.1%}" in run_page.inner_text(".caption")
    assert colored_fractions[0] == 0
    assert colored_fractions[1] > 0.002
    apo, bound = (state.render_volume(32) for state in create_two_states(np.random.default_rng(1)))
    voxel = np.unravel_index(np.fft.fftshift(bound - apo).argmax(), apo.shape)
    pixel_size = read_report(finished_run)["pixel_size"]
    captions = run_page.locator(".slices figcaption").all_inner_texts()
    positions = [int(caption.split()[2]) for caption in captions]  # z, y, x
    np.testing.assert_allclose(
        positions, (np.array(voxel) - 16) * pixel_size, atol=1.6 * pixel_size
    )


def test_gained_density_colors_the_surface_around_it(run_page):
    """The overlay becomes the map itself, which exceeds the threshold only inside its surface."""
    run_page.uncheck("[name=transparent]")
    run_page.locator(".map-viewer").evaluate(
        """({ viewer }) => {
            const { overlay, grid } = viewer.maps[1];
            overlay.grid = grid;
            overlay.threshold = 3 * viewer.getLevel(viewer.maps[1]);
            viewer.coloring.minThreshold = 0;
            viewer.selectMap(1);
        }"""
    )
    red, _, blue = capture_scene(run_page, "gain").T
    assert np.mean(red > blue + 60) > 0.02


def test_gallery_totals_the_selection_and_shows_members(run_page, finished_run):
    classes = read_report(finished_run)["classes"]
    run_page.click("[name=none]")
    run_page.check(".gallery input[value='2']")
    assert f": {classes[1]['particles']} particles" in run_page.inner_text("[name=total]")
    assert shlex.split(run_page.inner_text("[name=command]"))[2:] == [
        *(str(finished_run), "selected.star", "--from-class", "2")
    ]
    run_page.click("[name=members][value='2']")
    captions = run_page.locator(".members:visible figcaption").all_inner_texts()
    rows, probabilities = np.array([caption.split(":") for caption in captions], float).T
    posteriors = np.load(finished_run / "posteriors.npy")[rows.astype(int) - 1]
    assert posteriors.argmax(axis=1).tolist() == [1] * 24
    np.testing.assert_allclose(probabilities, posteriors[:, 1], atol=0.006)
    member = run_page.locator(".members:visible figure div").first
    width, deviations = member.bounding_box()["width"], []
    run_page.fill("[name=zoom]", "2")
    assert member.bounding_box()["width"] == pytest.approx(2 * width)
    for contrast in "0.5", "1":
        run_page.fill("[name=contrast]", contrast)
        deviations.append(np.std(Image.open(io.BytesIO(member.screenshot())).convert("L")))
    assert deviations[1] > 1.5 * deviations[0]


def test_fsc_chart_has_angstrom_ticks_and_a_labelled_threshold(run_page, finished_run):
    chart = run_page.locator("h2:text('FSC') + .charts .chart").first
    chart.scroll_into_view_if_needed()
    chart.locator("g.xtick").first.wait_for()
    assert chart.locator(".shape-label-text").text_content() == "FSC = 0.143"
    assert chart.locator(".xtitle").text_content() == "Resolution (Å)"
    labels = np.array(chart.locator("g.xtick").all_text_contents(), float)
    ticks, curve = chart.evaluate("(chart) => [chart.layout.xaxis.tickvals, chart.data[0].y]")
    np.testing.assert_allclose(1 / labels, ticks)
    largest = max(read_report(finished_run)["classes"], key=lambda entry: entry["share"])
    np.testing.assert_allclose(curve, largest["fsc"][1:])


def test_contour_slider_gives_the_analytic_surface(movie_page):
    for slider_value in "-1", "0.7":
        movie_page.fill("[name=level]", slider_value)
        vertices, triangles, values = read_surface(movie_page)
        level = float(movie_page.inner_text("[name=levelValue]"))
        radius = BLOB_SIGMA * np.sqrt(-2 * np.log(level))
        offsets = vertices - FRAME_CENTERS[0]
        np.testing.assert_allclose(np.linalg.norm(offsets, axis=1), radius, atol=PIXEL_SIZE / 5)
        # The signed volume is that of the sphere only if the surface is closed and oriented.
        volume = np.linalg.det(offsets[triangles]).sum() / 6
        assert volume == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.1)
        np.testing.assert_allclose(values, 5 + vertices[:, 0] / 40, atol=0.02)
    pixels = capture_scene(movie_page, "local_resolution")
    assert np.mean(np.ptp(pixels, axis=2) > 60) > 0.02
    movie_page.uncheck("[name=colored]")
    assert np.ptp(capture_scene(movie_page, "uncolored"), axis=2).max() < 20


def test_scale_bar_has_its_labelled_length(movie_page):
    bar = movie_page.locator(".scale-bar").first
    slice_width = movie_page.locator(".slices canvas").first.bounding_box()["width"]
    length = bar.bounding_box()["width"] / slice_width * 32 * PIXEL_SIZE
    assert length == pytest.approx(float(bar.inner_text().split()[0]), rel=0.01)


def test_movie_plays_its_frames(movie_page):
    movie_page.fill("[name=frame]", "2")
    np.testing.assert_allclose(read_surface(movie_page)[0].mean(axis=0), FRAME_CENTERS[2], atol=0.5)
    movie_page.click("[name=play]")
    movie_page.wait_for_function("() => document.querySelector('[name=frame]').value === '0'")
    movie_page.click("[name=play]")
    center = FRAME_CENTERS[int(movie_page.input_value("[name=frame]"))]
    np.testing.assert_allclose(read_surface(movie_page)[0].mean(axis=0), center, atol=0.5)


def test_markup_in_names_stays_text(movie_page):
    movie_page.locator(".chart").scroll_into_view_if_needed()
    for selector in ".caption", ".warning", "code", "small", ".gtitle", ".legendtext":
        assert MARKUP in movie_page.locator(selector).first.text_content()
    assert movie_page.locator("#injected").count() == 0


def test_page_of_sixteen_large_maps_is_below_15_megabytes(finished_run, rng):
    report = read_report(finished_run)
    entry = next(entry for entry in report["classes"] if "difference_from" in entry)
    report["classes"] = [{**entry, "number": number} for number in range(1, 17)]
    volume = create_blob((20, -8, 0), 100, 1.28)
    maps = (DisplayMap("Class", volume, overlay=volume) for _ in range(16))
    viewer = create_map_viewer(maps, 1.28)
    noise = rng.integers(0, 256, (24, 64, 64), np.uint8)
    members = dict.fromkeys(range(1, 17), Members(np.arange(24), np.ones(24), noise))
    page = render_classification_page(
        report, finished_run, rng.random((16, 400, 400)), members, viewer
    )
    assert len(page.encode()) < 15e6
    # Downsampling keeps the grey scale, so that the level also applies to the file.
    assert viewer["maps"][0]["size"] < 100
    assert viewer["maps"][0]["high"] == pytest.approx(1, abs=0.02)
    np.testing.assert_allclose(viewer["maps"][0]["feature"], (20, -8, 0), atol=1.5)


def test_initial_view_shows_the_widest_side_above_the_noise(rng):
    centers = [(x, 0, z) for x in (-20, 20) for z in (-20, 20)]
    signal = sum(map(create_blob, centers))
    volume = signal + rng.normal(0, 0.1, signal.shape)
    viewer = create_map_viewer([DisplayMap("Map", volume)], PIXEL_SIZE)
    is_inside = volume > viewer["maps"][0]["level"]
    assert is_inside[signal > 0.8].all()
    assert is_inside[signal < 0.01].mean() < 1e-4
    assert viewer["viewAxis"] == 1


def test_members_of_a_2d_class_are_aligned(tmp_path, rng):
    rotations = create_in_plane_rotations(rng.uniform(0, 360, 12))
    rotations[::3] = np.diag([-1, 1, -1]) @ rotations[::3]  # mirrors, which have a tilt of 180°
    state = create_two_states(rng)[0]
    dataset = simulate_dataset(tmp_path, rng, [state], 12, rotations=rotations, snr=100)
    table = ParticleTable(dataset.star)
    particles = open_images(table, ImageStacks(table.columns, False))
    particles = replace(particles, ctf=table.read_ctf())
    projection = np.fft.fftshift(state.render_volume(particles.box_size)).sum(axis=0)

    def compute_correlations(poses):
        images = render_members(particles, poses, np.arange(12), rotates=True)
        return np.corrcoef(projection.ravel(), images.reshape(12, -1))[0, 1:]

    aligned = compute_correlations(dataset.poses)
    assert aligned.min() > 0.75  # the CTF's amplitudes remain in the images
    assert (
        aligned.mean()
        > 0.1 + compute_correlations(Poses(rotations[::-1], dataset.poses.origins)).mean()
    )


def test_chimerax_script_opens_the_maps_at_the_levels_of_the_page(finished_run):
    script = (finished_run / "maps.cxc").read_text()
    file_names = re.findall(r"^open (\S*)", script, re.M)
    assert [name[:-8] for name in file_names] == ["class", "class", "difference"]
    assert all((finished_run / name).exists() for name in file_names)
    page = (finished_run / "report.html").read_text(encoding="utf-8")
    viewer = json.loads(re.search(r'>({"coloring".*)</script>', page)[1])
    assert f"volume #102 style surface level {viewer['maps'][1]['level']:.4g} " in script
    assert not re.search("^close", script, re.M), "that would discard the user's unsaved work"
    assert "vseries true" in format_chimerax_script({**viewer, "isMovie": True})


@pytest.mark.parametrize("job", ["classify2d", "classify3d"])
def test_recommended_commands_parse_and_select_the_good_classes(finished_run, job):
    report = read_report(finished_run)
    entry = {**report["classes"][0], "unresolved": True}
    classes = [{**entry, "number": number, "junk": number == 4} for number in range(1, 6)]
    directory = Path("/data/a run's $(name)")
    steps = list_classification_steps({**report, "job": job, "classes": classes}, directory)
    assert len(steps) >= 2
    for _, command in steps:
        argv = shlex.split(command)[1:]
        assert build_parser().parse_args(argv).job == argv[0]
        assert argv[1] == str(directory)
        assert "--from-class" not in argv or "--from-class 1-3 5" in command


@pytest.mark.parametrize("pixel_size", [0.4, 1.06, 3.54, 15])
def test_resolution_axis_has_several_ticks_up_to_nyquist(pixel_size):
    ticks = create_resolution_axis(pixel_size).ticks
    assert len(ticks) >= 4
    assert 0.55 < max(ticks) * 2 * pixel_size <= 1
