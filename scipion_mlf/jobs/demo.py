"""Simulate a complex with and without a ligand, classify it, and compare with the truth."""

from __future__ import annotations

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.analysis.partition_metrics import (
    compute_contingency_table,
    compute_matched_accuracy,
)
from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.fourier import center_origin
from ..algorithms.imaging.poses import Poses, draw_random_rotations
from ..algorithms.imaging.simulation import GaussianPhantom
from ..errors import AlreadyFinishedError
from ..io.mrc import write_mrc
from ..io.run_lock import lock_output_directory
from ..io.simulated import write_simulated_particles
from ..options import Classify3dOptions, DemoOptions
from ..ranks import get_world_communicator
from . import classify3d

log = logging.getLogger(__name__)

_PARTICLE_COUNT = 2000
_BOX_SIZE = 48
_PIXEL_SIZE = 5.0  # Å
_SNR = 0.1
_FRACTIONS = (0.6, 0.3, 0.1)  # without the ligand, with it, and empty


def run(options: DemoOptions, output_directory: Path) -> dict[str, Any]:
    inputs = output_directory / "simulated"
    communicator = get_world_communicator()
    labels = communicator.broadcast_from_root(
        simulate_dataset(inputs, options.seed) if communicator.is_root else np.empty(0)
    )
    classify_options = Classify3dOptions(reference=(inputs / "reference.mrc",), **asdict(options))
    try:
        report = classify3d.run(inputs / "particles.star", classify_options, output_directory)
    except AlreadyFinishedError as finished:
        report = finished.report
    if not communicator.is_root:
        return {}
    predicted = np.load(output_directory / "posteriors.npy").argmax(axis=1)
    purity = compute_matched_accuracy(compute_contingency_table(predicted, labels))
    log.info(f"Accuracy {purity:.1%}; mean class probability {report['confidence']:.1%}.")
    return {**report, "purity": purity}


def simulate_dataset(output_directory: Path, seed: int) -> Array:
    """Write particles.star, its stack and reference.mrc, and return the true labels."""
    rng = np.random.default_rng(seed)
    apo = GaussianPhantom.create_random_molecule(rng)
    outermost = apo.centers[np.linalg.norm(apo.centers, axis=1).argmax()]
    states = [
        apo,
        apo + GaussianPhantom.create_random_cluster(rng, outermost, 0.05, 7),
        GaussianPhantom(np.empty((0, 3)), 0),
    ]
    labels = rng.choice(len(states), _PARTICLE_COUNT, p=_FRACTIONS)
    poses = Poses(
        draw_random_rotations(rng, _PARTICLE_COUNT), rng.normal(0, 1.5, (_PARTICLE_COUNT, 2))
    )
    _, bound, empty = np.bincount(labels) / _PARTICLE_COUNT
    log.info(
        f"Simulating {_PARTICLE_COUNT} picks: {bound:.0%} with a ligand, and {empty:.0%} empty."
    )
    with lock_output_directory(output_directory, {"job": "demo", "seed": seed}):
        if (output_directory / "reference.mrc").exists():  # which is written last
            return labels
        star_path = output_directory / "particles.star"
        write_simulated_particles(
            star_path, rng, states, labels, poses, _BOX_SIZE, _PIXEL_SIZE, _SNR
        )
        reference = center_origin(apo.render_volume(_BOX_SIZE))
        write_mrc(output_directory / "reference.mrc", reference, _PIXEL_SIZE)
    return labels
