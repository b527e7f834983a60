"""The released JSON keys of the EM state, in checkpoint.npz, progress.json and report.json."""

from __future__ import annotations

from typing import Any

from ..algorithms.em.selection.class_tree import ClassTree
from ..algorithms.em.state import IterationRecord
from ..algorithms.imaging.noise_model import NoiseModel

# Each table maps a key in the file to the field that it stores.
_ITERATION_KEYS = {
    "particles": "particle_count",
    "limit": "alignment_max_shell",
    "sharpening": "inverse_temperature",
    "log_likelihood": "log_likelihood",
    "change": "posterior_change",
    "settled": "converged_pose_fraction",
    "confidence": "mean_max_posterior",
    "shares": "class_fractions",
}
_TREE_KEYS = {
    "names": "paths",
    "growing": "splitting_enabled",
    "changed": "last_split_iteration",
    "closed": "rejected_splits",
}


def encode_iteration(record: IterationRecord) -> dict[str, Any]:
    return {key: getattr(record, name) for key, name in _ITERATION_KEYS.items()}


def decode_iteration(values: dict[str, Any]) -> IterationRecord:
    return IterationRecord(**{name: values[key] for key, name in _ITERATION_KEYS.items()})


def encode_tree(tree: ClassTree) -> dict[str, Any]:
    return {key: getattr(tree, name) for key, name in _TREE_KEYS.items()}


def decode_tree(values: dict[str, Any]) -> ClassTree:
    return ClassTree(**{name: values[key] for key, name in _TREE_KEYS.items() if key in values})


def encode_noise(noise: NoiseModel) -> dict[str, Any]:
    return {
        "flat": noise.additive_power.tolist(),
        "transferred": noise.ctf_modulated_power.tolist(),
    }
