"""Upper estimates of the peak memory of one process, in bytes."""

from __future__ import annotations

from ..backend.executor import get_max_task_count
from ..data.particles import ParticleSource
from ..em.batching import choose_batch_size
from ..em.config import MAX_SUBSPACE_RANK, SEED_COMPONENT_COUNT, SPLIT_SAMPLE_SIZE, EMConfig
from ..em.e_step import MIN_VALIDATION_SHELL_COUNT
from ..imaging.fourier import VolumeGrid, get_max_shell
from ..imaging.projection import get_projector_size
from .mlf2007.methods import FixedGridEM
from .reconstruction import get_padded_size

_LIBRARY_BYTES = 0.25e9
_BYTES_PER_PARTICLE = 2500  # mostly the text of its table row
_BYTES_PER_THREAD = 0.06e9
_RESIDUAL_BYTES = 150  # per coefficient of a batch, over its drawn poses and the pending batches
_GRAM_BYTES = 20  # per element of a particle's Gram matrix, with its working copies
_RESPONSE_BYTES = 1e5  # per particle: its blob responses at every site, and their copies


def estimate_reconstruction_bytes(
    particles: ParticleSource, dimensions: int, thread_count: int
) -> float:
    base = _estimate_base_bytes(len(particles), thread_count)
    return base + _estimate_padded_map_bytes(particles.box_size, dimensions)


def estimate_classification_bytes(
    particles: ParticleSource, config: EMConfig, thread_count: int, particle_count: int = 0
) -> float:
    """Assume the highest allowed resolution. A `particle_count` overrides that of `particles`."""
    dimensions = config.pose_space.dimensions
    class_count = config.class_count
    particle_count = particle_count or len(particles)
    max_shell = min(
        config.max_allowed_shell + MIN_VALIDATION_SHELL_COUNT, get_max_shell(particles.box_size)
    )
    size = VolumeGrid.from_max_shell(max_shell, dimensions).size
    voxel_count = size**dimensions
    coefficient_count = len(particles.get_sampling(max_shell))
    batch_size = choose_batch_size(particles.get_sampling(max_shell), particle_count)
    batches = thread_count * _RESIDUAL_BYTES * batch_size * coefficient_count
    # The projectors of two folds overlap in time, and each has a consensus map.
    projectors = 8 * (class_count + 1) * get_projector_size(size, config.mask.padding) ** dimensions
    task_count = min(thread_count, get_max_task_count(voxel_count))
    e_step = projectors + batches + voxel_count * (22 * class_count + 30 * task_count)
    m_step = voxel_count * (28 * class_count + 110 + 60 * task_count)
    maps = 40 * class_count * voxel_count  # those of the last iteration, and the accumulators
    has_3d_splits = dimensions == 3 and class_count > 1
    responses = _RESPONSE_BYTES * has_3d_splits * min(particle_count, SPLIT_SAMPLE_SIZE)
    if has_3d_splits and config.searches_subspace:
        rank = min(class_count - 1, MAX_SUBSPACE_RANK) + SEED_COMPONENT_COUNT
        responses += _GRAM_BYTES * rank**2 * particle_count
    posteriors = 24 * class_count * particle_count
    peak = max(
        maps + max(responses, e_step, m_step),
        _estimate_padded_map_bytes(particles.box_size, dimensions),
    )
    return _estimate_base_bytes(particle_count, thread_count) + posteriors + peak


def estimate_refinement_bytes(
    particles: ParticleSource, config: EMConfig, thread_count: int
) -> float:
    """Assume that the resolution reaches its bound."""
    postprocessing = estimate_postprocessing_bytes(particles.box_size, thread_count)
    return max(estimate_classification_bytes(particles, config, thread_count), postprocessing)


def estimate_postprocessing_bytes(box_size: int, thread_count: int) -> float:
    task_count = min(thread_count, get_max_task_count(box_size**3))
    return _estimate_base_bytes(0, thread_count) + box_size**3 * (70 + 40 * task_count)


def estimate_fixed_grid_bytes(method: FixedGridEM) -> float:
    config = method.config
    grid = method.grid
    thread_count = method.executor.thread_count
    pixel_count = VolumeGrid.from_max_shell(config.max_allowed_shell, 2).size ** 2
    reference_count = config.class_count * len(grid.views)
    template_count = reference_count * len(grid.in_plane_rotations)
    templates_per_thread = template_count if method.is_exhaustive else min(template_count, 2048)
    search = reference_count * 170 * pixel_count + template_count * (
        3000 + 12 * len(method.transfer)
    )
    search += thread_count * templates_per_thread * (20 * pixel_count + 8 * len(grid.shifts) + 2200)
    maps = _estimate_padded_map_bytes(method.particles.box_size, config.pose_space.dimensions)
    return _estimate_base_bytes(len(method.particles), thread_count) + max(search, maps)


def estimate_art_bytes(particles: ParticleSource, symmetry_order: int) -> float:
    """Count what wlsART holds: each image of a half set, with a residual per symmetry operator."""
    return len(particles) / 2 * 0.4 * particles.box_size**2 * (44 + 28 * symmetry_order)


def _estimate_base_bytes(particle_count: int, thread_count: int) -> float:
    return _LIBRARY_BYTES + _BYTES_PER_PARTICLE * particle_count + _BYTES_PER_THREAD * thread_count


def _estimate_padded_map_bytes(box_size: int, dimensions: int) -> float:
    return 45.0 * get_padded_size(box_size, dimensions) ** dimensions
