"""What the classical jobs share: their input as feature vectors, and their class averages."""

from __future__ import annotations

import logging
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ContextManager, Iterator

import numpy as np

from ..algorithms.analysis.classical.alignment import Aligner
from ..algorithms.analysis.classical.msa import MsaResult, compute_msa
from ..algorithms.analysis.classical.vectors import FeatureMask, reduce_to_in_plane_poses
from ..algorithms.backend.kernels import Array
from ..algorithms.em.pose_space import PoseSpace2D
from ..algorithms.imaging.fourier import VolumeGrid, center_origin
from ..algorithms.imaging.poses import Poses, create_in_plane_rotations
from ..algorithms.methods.memory_estimates import estimate_reconstruction_bytes
from ..errors import InputError
from ..io.files import write_array
from ..io.mrc import write_mrc
from ..io.results import COORDINATES_FILE, read_classical_results
from ..io.run_identity import compute_file_digest
from ..io.run_report import read_report
from ..options import ClassicalOptions, FeatureOptions, MsaOptions
from ..report.classical import render_classical_page
from .classes import write_classes
from .context import open_job
from .em_config import convert_shell_to_resolution, create_em_config
from .job_input import Columns, JobInput
from .job_output import JobOutput, Report
from .job_resources import JobResources
from .masks import read_mask
from .reconstruct import create_reconstructor

log = logging.getLogger(__name__)

_DEFAULT_CYCLES_PER_DIAMETER = 12
_MAX_MASK_GRID_SIZE = 96
_MSA_OPTIONS = ("components", "metric", "mask", "max_resolution")


@dataclass(frozen=True)
class ClassicalJob:
    """`source_run` is the directory of the run whose coordinates are the input, if any."""

    data: JobInput
    resources: JobResources
    output: JobOutput
    source_run: Path | None
    aligner: Aligner
    feature_mask: FeatureMask

    def lock_directory(self) -> ContextManager[None]:
        return self.output.lock_directory(self.data.digests)

    def cache_spectra(self) -> ContextManager[None]:
        return self.resources.cache_spectra(self.data, self.aligner.config.max_allowed_shell)

    def read_poses(self) -> Poses:
        """Return the input's in-plane poses, with zeros for missing columns."""
        table, particles = self.data.table, self.data.particles
        if table.has_poses:
            return reduce_to_in_plane_poses(table.read_poses(particles.pixel_size))
        rotations = create_in_plane_rotations(table.columns.parse_numbers("rlnAnglePsi", 0))
        return Poses(rotations, particles.origins.copy())

    def extract_vectors(self, poses: Poses | None = None) -> Array:
        """Return the masked images (N, d), aligned by `poses` or else by the input's."""
        particles = self.data.particles
        if not poses and particles.dimensions == 2 and "rlnAnglePsi" not in self.data.table.columns:
            log.warning("The images have no poses, and are used unaligned; see align2d.")
        return self.feature_mask.extract_vectors(
            particles, poses or self.read_poses(), self.resources.executor
        )

    def run_msa(self, options: MsaOptions, poses: Poses | None = None) -> MsaResult:
        return compute_msa(self.extract_vectors(poses), options.metric, options.components)

    def compute_features(self, options: FeatureOptions, poses: Poses | None = None) -> Array:
        """Return (N, d): the selected coordinates of the source run, or of an MSA at `poses`."""
        if self.source_run and poses is None:
            stored = np.load(self.source_run / COORDINATES_FILE)
            coordinates = stored[self.data.table.source_indices]
        else:
            coordinates = self.run_msa(options, poses).coordinates
        indices = _select_coordinate_indices(options, coordinates.shape[1])
        return self.resources.executor.broadcast_from_root(coordinates[:, indices])

    def compute_class_averages(self, labels: Array, poses: Poses, class_count: int) -> Array:
        """Return centred averages (K, z, y, x). Those of images are corrected for the CTF."""
        particles, executor = self.data.particles, self.resources.executor
        reconstruct = create_reconstructor(self.data, PoseSpace2D.symmetry, 2, executor)

        def average_particles(indices: Array) -> Array:
            if particles.dimensions == 2:
                return center_origin(reconstruct(indices, poses).full_map)
            total = np.zeros([particles.box_size] * 3, np.float32)
            for batch in particles.split_batches(indices):
                total += particles.read_raw_images(batch).sum(axis=0)
            return total / max(len(indices), 1)

        return np.array(
            [average_particles(np.flatnonzero(labels == k)) for k in range(class_count)]
        )

    def write_images(self, images: Array, stack_name: str, map_prefix: str) -> None:
        """Write centred `images` (K, z, y, x) as one stack in 2D, or as numbered maps in 3D."""
        particles = self.data.particles
        if particles.dimensions == 2:
            write_mrc(self.output.directory / stack_name, images[:, 0], particles.pixel_size)
        else:
            self.output.write_numbered_maps(self.data, map_prefix, images)

    def write_coordinates(self, coordinates: Array) -> None:
        if self.output.is_root:
            write_array(self.output.directory / COORDINATES_FILE, coordinates)

    def write_results(
        self,
        labels: Array,
        class_count: int,
        poses: Poses | None = None,
        columns: Columns | None = None,
        **entries: Any,
    ) -> Report:
        """Write the classes at new `poses`, or else at the input's, and the report. Collective."""
        labels = self.resources.executor.broadcast_from_root(labels)
        averages = self.compute_class_averages(labels, poses or self.read_poses(), class_count)
        if not self.output.is_root:
            return {}
        self.write_images(averages, "classes.mrcs", "class")
        posteriors = np.eye(class_count, dtype=np.float32)[labels]
        write_classes(self.data, self.output, posteriors, poses, columns or {})
        classes = [
            {"number": number, "share": size / len(labels), "particles": size, "junk": False}
            for number, size in enumerate(np.bincount(labels, minlength=class_count).tolist(), 1)
        ]
        return self.write_report(classes=classes, **entries)

    def write_report(self, **entries: Any) -> Report:
        particles, options = self.data.particles, self.output.options
        # Coordinates keep their kind only if all are used: part of a spectrum is not a spectrum.
        is_changed = any(
            getattr(options, name, ()) for name in ("eigenimages", "leave_out", "rounds")
        )
        source = read_report(self.source_run) if self.source_run and not is_changed else {}
        report = self.output.create_report(
            self.data,
            dimensions=particles.dimensions,
            finest_detail=convert_shell_to_resolution(particles, self.feature_mask.max_shell),
            **{"coordinates": source.get("coordinates", "MSA"), **entries},
        )
        results = read_classical_results(self.output.directory, report)
        return self.output.write_report(report, render_classical_page(report, results))


@contextmanager
def open_classical_job(
    path: Path, options: ClassicalOptions, output_directory: Path
) -> Iterator[ClassicalJob]:
    """Load the input. A run's directory supplies its table, its diameter and any coordinates."""
    is_run = (path / "report.json").is_file()
    diameter = options.diameter or (read_report(path).get("diameter") if is_run else None)
    with open_job(path, options, output_directory, diameter) as (data, resources, output):
        particles = data.particles
        source_run = None
        if isinstance(options, FeatureOptions):
            coordinate_count = options.components
            if (coordinates_path := path / COORDINATES_FILE).is_file():
                source_run = path
                _reject_msa_options(options, path)
                coordinate_count = np.load(coordinates_path, "r").shape[1]
                digest = compute_file_digest(coordinates_path, data.digests["particles"].encode())
                data = replace(data, digests={**data.digests, "particles": digest})
            _select_coordinate_indices(options, coordinate_count)  # validates before any long work
        resolution = options.max_resolution or data.diameter_angstrom / _DEFAULT_CYCLES_PER_DIAMETER
        config = create_em_config(
            data, PoseSpace2D(getattr(options, "mirrors", False)), 1, resolution
        )
        grid = VolumeGrid(min(particles.box_size, _MAX_MASK_GRID_SIZE), particles.dimensions)
        mask = read_mask(data, getattr(options, "mask", None), grid) or config.mask
        feature_mask = FeatureMask.from_mask(mask, config.max_allowed_shell, particles.dimensions)
        shape = len(particles), int(feature_mask.is_inside.sum())
        msa_bytes = 0 if source_run else 8 * shape[0] * shape[1] + 24 * min(shape) ** 2
        resources.require_memory(
            lambda thread_count: (
                estimate_reconstruction_bytes(particles, 2, thread_count) + msa_bytes
            )
        )
        aligner = Aligner(particles, config, resources.executor)
        yield ClassicalJob(data, resources, output, source_run, aligner, feature_mask)


def _select_coordinate_indices(options: FeatureOptions, count: int) -> list[int]:
    """Return the indices, of `count` coordinates, that --eigenimages and --leave-out select."""
    if (highest := max((0, *options.eigenimages, *options.leave_out))) > count:
        raise InputError(f"there is no eigenimage {highest}; give numbers from 1 to {count}")
    numbers = set(options.eigenimages or range(1, count + 1)) - set(options.leave_out)
    if not numbers:
        raise InputError("every eigenimage is left out; give fewer to --leave-out")
    return [number - 1 for number in sorted(numbers)]


def _reject_msa_options(options: FeatureOptions, source_run: Path) -> None:
    """Reject options that stored coordinates would ignore. --rounds computes new coordinates."""
    for option in options.get_declarations():
        is_set = getattr(options, option.name) != option.default
        if option.name in _MSA_OPTIONS and is_set and not getattr(options, "rounds", 0):
            raise InputError(
                f"{source_run}: its coordinates are computed already; leave {option.flag} out"
            )
