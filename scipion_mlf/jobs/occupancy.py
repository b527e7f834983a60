"""The occupancy of a binding site and its symmetry mates, at the particles' input poses."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

import numpy as np

from ..algorithms.analysis.occupancy.ligand import SymmetryExpandedSites, estimate_occupancy_bytes
from ..algorithms.analysis.occupancy.mixture import SiteAmplitudes
from ..algorithms.analysis.occupancy.sites import Site
from ..algorithms.analysis.variability.consensus import Consensus
from ..algorithms.backend.kernels import Array
from ..algorithms.em.config import RandomStreamId
from ..algorithms.imaging.fourier import VolumeGrid, center_origin
from ..algorithms.imaging.masks import create_sphere_union_mask
from ..algorithms.imaging.poses import Poses
from ..algorithms.methods.reconstruction import Reconstructor
from ..errors import InputError
from ..io.files import write_array
from ..io.results import read_occupancy
from ..io.table import format_column
from ..options import OccupancyOptions
from ..report.occupancy import SITE_COLORING, list_site_maps, render_occupancy_page
from .context import open_job
from .em_config import create_fixed_pose_config
from .job_input import JobInput
from .job_output import JobOutput, Report
from .masks import get_input_grid, restrict_mask
from .occupancy_summary import summarize_occupancy
from .pages import publish_maps
from .subparticles import write_subparticles

_DEFAULT_CYCLES_PER_DIAMETER = 25


def run(path: Path, options: OccupancyOptions, output_directory: Path) -> Report:
    with open_job(path, options, output_directory, options.diameter, needs_poses=True) as job:
        data, resources, output = job
        particles, executor, grid = data.particles, resources.executor, get_input_grid(data)
        mask, mask_source = _read_site_mask(data, options, grid)
        data = _enclose_site(data, mask, mask_source)
        site = _create_site(data, mask, mask_source)
        decoy = options.decoy and _create_site(
            data, data.frame.read_mask(options.decoy, grid), options.decoy
        )
        resolution = options.max_resolution or data.diameter_angstrom / _DEFAULT_CYCLES_PER_DIAMETER
        config = create_fixed_pose_config(data, options.symmetry, resolution)
        symmetry = config.pose_space.symmetry
        if site.covers_multiple_mates(symmetry):
            raise InputError(
                f"{mask_source}: covers several sites that are mates under {options.symmetry}; "
                "give a mask on one of them"
            )
        mates = site.find_mates(symmetry)
        resources.require_memory(
            lambda thread_count: estimate_occupancy_bytes(
                particles, config, thread_count, len(mates)
            )
        )
        with output.lock_directory(data.digests):
            with resources.cache_spectra(data, config.max_allowed_shell):
                consensus = Consensus.from_particles(
                    particles, config, executor, until_converged=True
                )
                rng = config.create_rng(0, RandomStreamId.CONTROL)
                decoy = decoy or site.find_decoy(symmetry, consensus.get_mean_map(grid), rng)
                sites = [site, decoy] if decoy else [site]
                amplitudes, poses = _measure_sites(consensus, sites, mates, options.local_search)
            entries, probabilities = executor.broadcast_from_root(
                summarize_occupancy(consensus, *amplitudes)
            )
            maps = _reconstruct_maps(consensus, site, poses, probabilities)
            if not output.is_root:
                return {}
            for name, masked_site in zip(("site", "decoy"), sites):
                maps[name] = masked_site.region.render_mask(VolumeGrid(particles.box_size, 3))
            output.write_maps(data, {name: center_origin(values) for name, values in maps.items()})
            _write_particles(data, output, probabilities)
            window_size = write_subparticles(
                data.table,
                options,
                consensus,
                site,
                poses,
                maps["map"],
                probabilities,
                output_directory,
            )
            positions = (site.center @ mates * particles.box_size_angstrom).astype(float).round(1)
            report = output.create_report(
                data, **entries, sites=positions.tolist(), window=window_size
            )
            site_maps = list_site_maps(report, read_occupancy(output_directory, report))
            viewer = publish_maps(output_directory, report, site_maps, coloring=SITE_COLORING)
            page = render_occupancy_page(report, output_directory, viewer)
            return output.write_report(report, page)


def _read_site_mask(
    data: JobInput, options: OccupancyOptions, grid: VolumeGrid
) -> tuple[Array, Path]:
    """Return the mask of one site, and the file or flag that error messages name."""
    if options.focus:
        return data.frame.read_mask(options.focus, grid), options.focus
    assert options.focus_sphere
    *center, radius = np.divide(options.focus_sphere, data.particles.box_size_angstrom)
    return create_sphere_union_mask(np.array([center]), radius, grid), Path("--focus-sphere")


def _enclose_site(data: JobInput, mask: Array, path: Path) -> JobInput:
    """Enlarge the diameter to enclose the site, since its estimate can miss a rare ligand."""
    points = _create_site(replace(data, diameter=1), mask, path).points
    required_diameter = 2 * float(np.linalg.norm(points, axis=1).max())
    return replace(data, diameter=max(data.diameter, min(required_diameter, 1)))


def _create_site(data: JobInput, mask: Array, path: Path) -> Site:
    site = Site.from_mask(restrict_mask(data, mask, path))
    if not len(site.points):
        raise InputError(f"{path}: the mask is too small for these images; widen it")
    return site


def _measure_sites(
    consensus: Consensus, sites: list[Site], mates: Array, refines_poses: bool
) -> tuple[list[SiteAmplitudes], Poses]:
    """Return the ligand amplitudes per site, and the poses (N, n) of the first site's mates."""
    particles = consensus.particles
    expanded = SymmetryExpandedSites(consensus, sites, mates)
    if refines_poses:
        expanded.refine_poses()
    amplitudes = [
        SiteAmplitudes.from_statistics(
            statistics, particles.cv_fold_index, consensus.inlier_indices
        )
        for statistics in expanded.compute_statistics(
            expanded.fit_ligands(), np.arange(len(particles))
        )
    ]
    poses = expanded.poses[:, : len(mates)]
    origins = poses.origins + consensus.state.estimates.poses.origins[:, None]
    return amplitudes, Poses(poses.rotations, origins)


def _reconstruct_maps(
    consensus: Consensus, site: Site, poses: Poses, probabilities: Array | None
) -> dict[str, Array]:
    """Weight each copy by its probability, since hard labels would also sort the noise."""
    config, model, indices = consensus.config, consensus.state.model, consensus.inlier_indices
    stabilizer = site.find_stabilizer(config.pose_space.symmetry)
    reconstruct = Reconstructor(
        consensus.particles,
        model.noise,
        model.scale,
        stabilizer,
        config.mask,
        3,
        consensus.executor,
    )
    if probabilities is None:
        return {"map": reconstruct(indices, poses).full_map}
    occupied = reconstruct(indices, poses, copy_weights=probabilities).full_map
    empty = reconstruct(indices, poses, copy_weights=1 - probabilities).full_map
    fraction = probabilities[indices].mean()
    return {"map": fraction * occupied + (1 - fraction) * empty, "filled": occupied, "empty": empty}


def _write_particles(data: JobInput, output: JobOutput, probabilities: Array | None) -> None:
    columns = data.table.get_column_removals("mlfSite")
    if probabilities is not None:
        write_array(output.directory / "sites.npy", probabilities)
        for number, values in enumerate(probabilities.T, 1):
            columns[f"mlfSite{number}"] = format_column(values)
        columns["mlfSitesFilled"] = format_column(probabilities.sum(axis=1))
    output.write_particles(data, None, columns)
