"""The suggested value and the figure of each wizard. Lengths are in Å."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Circle

from ..algorithms.analysis.symmetry_detection import (
    MIN_SUGGESTION_SCORE,
    compute_symmetry_scores,
    suggest_symmetry,
)
from ..algorithms.backend.kernels import Array
from ..algorithms.em.pose_space import PoseSpace2D, PoseSpace3D
from ..algorithms.imaging.fourier import (
    VolumeGrid,
    center_origin,
    get_max_shell,
    uncenter_origin,
)
from ..algorithms.imaging.point_groups import get_symmetry_operators
from ..algorithms.methods.memory_estimates import estimate_classification_bytes
from ..algorithms.methods.mlf2007.groups import group_by_defocus
from ..algorithms.methods.runtime_estimates import estimate_runtime_seconds
from ..errors import InputError
from ..jobs.em_config import create_em_config
from ..jobs.methods import get_default_low_pass
from ..options import Classify3dOptions
from ..options.common import SymmetryOptions
from ..report import thumbnails
from ..report.figures import draw_image
from .dialog import Preview, Slider
from .inputs import WizardInputs

_PREVIEW_MAX_SHELL = 14  # resolves a particle's outline and excludes most of the noise


def create_diameter_preview(inputs: WizardInputs) -> Preview:
    """Show a circle over low-pass filtered, phase-flipped particle images."""
    particles = inputs.data.particles
    box_size = inputs.box_size_angstrom
    sampling = particles.get_sampling(min(_PREVIEW_MAX_SHELL, get_max_shell(particles.box_size)))
    spectra, ctf = particles.load_spectra(particles.select_sample_indices(10), sampling)
    taper = np.cos(np.pi / 2 * sampling.shell_indices / (sampling.max_shell + 1))
    images = thumbnails.quantize_images(
        sampling.compute_inverse_fft(spectra * np.sign(ctf) * taper)
    )

    def draw_figure(figure: Figure, diameter: float) -> None:
        for axes in _draw_tiles(figure, images, box_size, 5):
            axes.add_patch(Circle((0, 0), diameter / 2, fill=False, color="lime"))

    message = (
        f"The estimated diameter is {inputs.data.diameter_angstrom:.0f} Å. The circle should "
        "just enclose the longest view of a centred particle. Too large is safer than too small."
    )
    minimum = np.ceil(8 * particles.pixel_size)
    slider = Slider("Diameter (Å)", round(inputs.diameter), minimum, int(box_size))
    return Preview("Particle diameter", message, draw_figure, {"diameter": slider})


def create_low_pass_preview(inputs: WizardInputs) -> Preview:
    """Show the references after the initial low-pass filter."""
    dimensions = 3 if hasattr(inputs.protocol, "symmetry") else 2
    box_size = inputs.box_size_angstrom
    references = inputs.read_references(dimensions)[:10]
    if not len(references):
        raise InputError("Select a reference first.")
    symmetry = SymmetryOptions(inputs.protocol.getAttributeValue("symmetry", "C1")).symmetry
    grid = VolumeGrid.from_maps(references)
    default = get_default_low_pass(
        inputs.diameter, dimensions, len(get_symmetry_operators(symmetry))
    )

    def draw_figure(figure: Figure, resolution: float) -> None:
        maps = center_origin(
            grid.apply_low_pass(uncenter_origin(references), box_size / resolution)
        )
        if dimensions == 2:
            _draw_tiles(figure, thumbnails.quantize_images(maps[:, 0]), box_size, 5)
        else:
            _draw_tiles(figure, thumbnails.render_sections(maps[0]), box_size, 3)

    message = (
        f"The run starts from this filtered reference; the default is {default:.0f} Å. Keep only "
        "the resolution needed to orient the particles: more can cause reference bias."
    )
    initial = round(inputs.protocol.lowPass.get() or default)
    nyquist = np.ceil(2 * box_size / grid.size)
    slider = Slider("Low-pass filter (Å)", initial, nyquist, int(box_size / 2))
    return Preview("Initial low-pass filter", message, draw_figure, {"lowPass": slider})


def create_symmetry_preview(inputs: WizardInputs) -> Preview:
    """Show how well each point group fits the consensus map."""
    volume, significance, _ = inputs.compute_consensus()
    grid = VolumeGrid.from_maps(volume)
    diameter_box_fraction = inputs.diameter / inputs.box_size_angstrom
    blurred = center_origin(
        grid.apply_gaussian_blur(uncenter_origin(volume), diameter_box_fraction / 60)
    )
    scores = compute_symmetry_scores(blurred, diameter_box_fraction * grid.size / 2)
    suggested = suggest_symmetry(scores)

    def draw_figure(figure: Figure, selected: str) -> None:
        figure.subplots_adjust(0.08, 0.14, 0.99, 0.97)
        axes = figure.add_subplot()
        colors = ["C1" if name == selected else "C0" for name in scores]
        axes.bar(list(scores), list(scores.values()), color=colors)
        axes.axhline(MIN_SUGGESTION_SCORE, color="grey", linestyle=":")
        axes.set(ylabel="Symmetry score", ylim=(0, 1), xlim=(-1, len(scores)))
        axes.tick_params("x", labelsize=8, rotation=90)

    source = "The reference" if significance is None else "A reconstruction at the input poses"
    message = (
        f"{source} suggests {suggested}, with the axes in RELION's convention. A ligand on only "
        "some subunits breaks the symmetry; use C1 to detect it."
    )
    names = list(dict.fromkeys([suggested, "C1", *scores]))
    return Preview("Symmetry", message, draw_figure, menus={"symmetry": names})


def create_focus_sphere_preview(inputs: WizardInputs) -> Preview:
    """Show the focus sphere on slices of the consensus map and its significant variance."""
    box_size = inputs.box_size_angstrom
    symmetry = SymmetryOptions(inputs.protocol.symmetry.get()).symmetry
    volume, significance, peaks = inputs.compute_consensus(symmetry)
    overlay = np.zeros_like(volume) if significance is None else np.maximum(significance, 0)
    labels = {f"focusSphere{part}": f"{part} (Å)" for part in ("X", "Y", "Z", "Radius")}
    initial = [inputs.protocol.getAttributeValue(name) for name in labels]
    if None in initial:
        initial = [*(peaks[0]["position"] if peaks else (0, 0, 0)), inputs.diameter / 6]

    def draw_figure(figure: Figure, x: float, y: float, z: float, radius: float) -> None:
        offset = np.rint(np.array([z, y, x]) / box_size * len(volume)).astype(int)
        voxel = np.clip(offset + len(volume) // 2, 0, len(volume) - 1).tolist()
        slices = thumbnails.render_overlay(volume, overlay, 1, voxel)[:3]
        tiles = _draw_tiles(figure, slices, box_size, 3)
        for axes, center, title in zip(tiles, [(x, y), (x, z), (y, z)], thumbnails.SECTION_TITLES):
            axes.add_patch(Circle(center, radius, fill=False, color="lime"))
            axes.set_title(title)

    if peaks:
        message = "Red marks significant variance. A new sphere is centred on the highest peak."
    elif significance is None:
        message = "This is the reference. With aligned particles, their variance is also shown."
    else:
        message = "A sample of the particles shows no significant variance."
    half_box = int(box_size / 2)
    sliders = {
        name: Slider(label, round(value), 1 if "Radius" in name else -half_box, half_box)
        for (name, label), value in zip(labels.items(), initial)
    }
    return Preview("Focus sphere", message, draw_figure, sliders)


def create_defocus_groups_preview(inputs: WizardInputs) -> Preview:
    """Show the defocus histogram of the sample, scaled to the whole set and coloured by group."""
    particles = inputs.data.particles
    particle_count = inputs.particle_set.getSize()
    defocus = particles.ctf.defocus / 1e4
    suggested = int(group_by_defocus(particles).max()) + 1

    def draw_figure(figure: Figure, group_count: float) -> None:
        labels = group_by_defocus(particles, int(group_count))
        groups = [defocus[labels == label] for label in np.unique(labels)]
        weights = [np.full(len(group), particle_count / len(defocus)) for group in groups]
        figure.subplots_adjust(0.08, 0.14, 0.99, 0.9)
        axes = figure.add_subplot(xlabel="Defocus (µm)", ylabel="Particles")
        axes.hist(groups, 40, stacked=True, weights=weights)
        axes.set_title(f"{particle_count / group_count:.0f} particles per group")

    message = (
        f"The CTFs suggest about {suggested} groups. More groups model the CTF better, but each "
        "needs about 50 images to estimate its noise. A number set here gives groups of equal size."
    )
    slider = Slider("Groups", suggested, 1, max(min(particle_count // 50, 60), suggested))
    return Preview("Defocus groups", message, draw_figure, {"defocusGroups": slider})


def create_resource_preview(inputs: WizardInputs) -> Preview:
    """Estimate the run time and the peak memory of a classification."""
    options = inputs.protocol.getOptions()
    particle_count = inputs.particle_set.getSize()
    if options.method != "mlf":
        raise InputError("An estimate is available only for the method mlf.")
    is_3d = isinstance(options, Classify3dOptions)
    pose_space: Any = (
        PoseSpace3D(get_symmetry_operators(options.symmetry))
        if is_3d
        else PoseSpace2D(options.mirrors)
    )
    rank_count = max(inputs.protocol.numberOfMpi.get(), 1)
    data = replace(inputs.data, diameter=inputs.diameter / inputs.box_size_angstrom)
    particles = data.particles
    config = create_em_config(data, pose_space, options.get_class_count(), options.max_resolution)
    if is_3d and options.keep_poses:
        config = replace(config, fixed_poses=data.table.read_poses(particles.pixel_size))
    core_count = rank_count * options.threads
    minutes = estimate_runtime_seconds(config, particle_count, particles.box_size, core_count) / 60
    gigabytes = (
        estimate_classification_bytes(particles, config, options.threads, particle_count) / 1e9
    )
    if minutes > 90:
        runtime = f"{minutes / 60:.1f} hours"
    else:
        runtime = f"{max(minutes, 0.1):.{int(minutes < 10)}f} minutes"
    message = (
        f"{particle_count} particles on {core_count} cores need about {runtime}, "
        f"and up to {gigabytes:.1f} GB of memory per process.\n\nThe run time is uncertain by a "
        "factor of three, because the number of iterations to convergence depends on the data."
    )
    return Preview("Run time and memory", message)


def _draw_tiles(figure: Figure, images: Array, box_size: float, column_count: int) -> list[Axes]:
    """Draw each uint8 image on its own axes, whose coordinates are in Å from the centre."""
    figure.subplots_adjust(0.01, 0.01, 0.99, 0.99, 0.03, 0.03)
    size = images.shape[1]
    low, high = (np.array([0, size]) - size // 2 - 0.5) * box_size / size
    for position, image in enumerate(images, 1):
        axes = figure.add_subplot(-(-len(images) // column_count), column_count, position)
        draw_image(axes, image, (low, high, high, low))
        axes.set_axis_off()
    return figure.axes
