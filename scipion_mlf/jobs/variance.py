"""The 3D variance map of particles at their input poses."""

from __future__ import annotations

from pathlib import Path

from ..algorithms.analysis.variability.bootstrap import Bootstrap, estimate_bootstrap_bytes
from ..algorithms.analysis.variability.consensus import Consensus
from ..algorithms.analysis.variability.variance_map import estimate_direct_variance
from ..algorithms.imaging.fourier import VolumeGrid, center_origin
from ..algorithms.methods.memory_estimates import estimate_classification_bytes
from ..io.mrc import write_mrc
from ..options import VarianceOptions
from .context import open_job
from .em_config import create_fixed_pose_config
from .job_output import Report
from .maps import write_eigenvolumes
from .variability_pages import create_variance_page

_EIGENVOLUME_COUNT = 3


def run(path: Path, options: VarianceOptions, output_directory: Path) -> Report:
    with open_job(path, options, output_directory, options.diameter, needs_poses=True) as job:
        data, resources, output = job
        particles = data.particles
        config = create_fixed_pose_config(data, options.get_imposed_symmetry())
        is_bootstrap = options.method == "bootstrap"
        stored_count = options.resamples if options.keep_resamples else 0
        bootstrap_bytes = estimate_bootstrap_bytes(config, stored_count) if is_bootstrap else 0
        resources.require_memory(
            lambda thread_count: (
                estimate_classification_bytes(particles, config, thread_count) + bootstrap_bytes
            )
        )
        cache = resources.cache_spectra(data, config.max_allowed_shell)
        with output.lock_directory(data.digests), cache:
            consensus = Consensus.from_particles(particles, config, resources.executor)
            entries = {}
            if is_bootstrap:
                bootstrap = Bootstrap(consensus, options.resamples, options.keep_resamples)
                result = bootstrap.estimate_variance()
                entries["resamples"] = bootstrap.resample_count
            else:
                expansion = data.get_point_group(options.get_expansion_symmetry())
                result = estimate_direct_variance(consensus, expansion)
            if not output.is_root:
                return {}
            if options.keep_resamples:
                resamples = center_origin(bootstrap.compute_resampled_maps())
                voxel_size = particles.box_size_angstrom / bootstrap.grid.size
                write_mrc(output_directory / "resamples.mrc", resamples, voxel_size)
                write_eigenvolumes(data, output, bootstrap.compute_eigenvolumes(_EIGENVOLUME_COUNT))
            mean = center_origin(consensus.get_mean_map(VolumeGrid(particles.box_size, 3)))
            maps = {"map": mean, "variance": result.variance, "significance": result.significance}
            if result.peaks:
                maps["focus"] = result.create_focus_mask(data.diameter)
            output.write_maps(data, maps)
            peaks = [
                {
                    "position": (position * particles.box_size_angstrom).round(1).tolist(),
                    "significance": z_score,
                }
                for position, z_score in result.peaks
            ]
            report = output.create_report(
                data, level=round(result.z_threshold, 2), peaks=peaks, **entries
            )
            return output.write_report(report, create_variance_page(output_directory, report))
