"""The inputs of an E-step, with the model that generated the data."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from scipion_mlf.algorithms.data.partition import CV_FOLD_COUNT
from scipion_mlf.algorithms.em.config import EMConfig
from scipion_mlf.algorithms.em.state import Model, Priors
from scipion_mlf.algorithms.imaging.fourier import VolumeGrid
from scipion_mlf.algorithms.imaging.masks import SoftMask
from scipion_mlf.jobs.context import open_job
from scipion_mlf.options import ParticleOptions
from scipion_mlf.tests.synthetic import (
    DIAMETER,
)

BOX_SIZE, MAX_SHELL, SHIFT_SIGMA = 32, 8, 1.0


@contextmanager
def open_e_step_inputs(dataset, pose_space, class_groups):
    """Yield the particles, configuration, executor and ground-truth model of `dataset`."""
    with open_job(dataset.star, ParticleOptions(), dataset.star.parent, DIAMETER) as (
        data,
        resources,
        _,
    ):
        particle_count = len(data.particles)
        particles = replace(
            data.particles, normalization_factor=np.ones(particle_count, np.float32)
        )
        mask, groups = SoftMask(data.diameter), np.zeros(particle_count, int)
        config = EMConfig(data.total_power, pose_space, mask, 2, groups, MAX_SHELL, 0)
        maps = np.array([state.render_volume(2 * BOX_SIZE) for state in dataset.states])
        if pose_space.dimensions == 2:
            maps = maps.sum(axis=1, keepdims=True)
        maps = VolumeGrid(BOX_SIZE, pose_space.dimensions).resample_maps(maps)
        uniform_density = np.ones((max(class_groups) + 1, len(pose_space.view_directions)))
        priors = Priors(np.array(class_groups), np.array([0.5, 0.5]), uniform_density, SHIFT_SIGMA)
        model = Model(
            np.stack([maps] * CV_FOLD_COUNT),
            MAX_SHELL,
            data.total_power,
            particles.normalization_factor,
            priors,
        )
        yield particles, config, resources.executor, model
