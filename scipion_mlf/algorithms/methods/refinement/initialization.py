"""The start of a refinement from the particles' input poses."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from ...backend.kernels import Array
from ...em.initialization import create_initial_model
from ...em.map_update.rebuild import rebuild_maps
from ...em.selection.class_tree import ClassTree
from ...em.state import EMState, ParticleEstimates
from ...imaging.fourier import VolumeGrid
from ...imaging.poses import Poses
from .method import GoldStandardEM


def initialize_from_poses(
    method: GoldStandardEM, poses: Poses, low_pass_shell: int, helix: Array | None = None
) -> EMState:
    """Return the state whose maps are those of `poses` (N,), filtered to `low_pass_shell`.

    The poses remain only as proposals of the search, so the halves lose any finer noise that an
    earlier alignment made them share. `helix` is (twist in degrees, rise in box units).
    """
    particles, config = method.particles, method.config
    max_shell = min(low_pass_shell, config.max_allowed_shell)
    grid = VolumeGrid.from_max_shell(max_shell, 3)
    model = create_initial_model(particles, config, np.zeros((1, *grid.shape)), max_shell)
    if helix is not None:
        model = model.replace_priors(constraint_parameters=helix[None])
    estimates = ParticleEstimates.from_particles(particles, 1, poses)
    estimates.posteriors[:] = 1
    state = EMState(model, estimates, method.initial_subset_size, 1, ClassTree.from_class_count(1))
    indices = method.select_particles(state, 1)
    maps, _ = rebuild_maps(particles, config, method.executor, model, estimates, indices)
    maps = VolumeGrid.from_maps(maps).apply_low_pass(maps, max_shell)
    return replace(state, model=replace(model, maps=maps))
