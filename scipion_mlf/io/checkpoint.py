"""Checkpoints: EM states as NumPy archives. The keys in this module are a released format."""

from __future__ import annotations

import json
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any, Iterator
from zipfile import BadZipFile

import numpy as np

from ..algorithms.em.selection.class_tree import ClassTree
from ..algorithms.em.state import EMState, Model, ParticleEstimates, Priors
from ..algorithms.imaging.backprojection import FourierAccumulator
from ..algorithms.imaging.noise_model import NoiseModel
from ..algorithms.imaging.poses import Poses
from ..errors import InputError
from .files import replace_atomically
from .state_schema import decode_iteration, decode_tree, encode_iteration, encode_tree


def save_state(path: Path, state: EMState, intensity_exponent: int = 0) -> None:
    """Write `state`, whose images were multiplied by 2 ** -`intensity_exponent`, atomically."""
    _write_archive(path, _encode_state(state, intensity_exponent))


def load_state(path: Path, intensity_exponent: int | None = None) -> EMState:
    """Read a state, with maps and noise rescaled to `intensity_exponent` if that is given."""
    with _read_archive(path) as arrays:
        return _decode_state(arrays, intensity_exponent)


def save_trial_states(path: Path, states: list[EMState], intensity_exponent: int) -> None:
    """Write several states to one archive, with keys of the form "maps.0"."""
    arrays = {
        f"{key}.{index}": values
        for index, state in enumerate(states)
        for key, values in _encode_state(state, intensity_exponent).items()
    }
    _write_archive(path, arrays)


def load_trial_states(path: Path, intensity_exponent: int) -> list[EMState]:
    """Read what `save_trial_states` has written."""
    with _read_archive(path) as arrays:
        trials: dict[int, dict[str, Any]] = {}
        for name, values in arrays.items():
            key, index = name.split(".")
            trials.setdefault(int(index), {})[key] = values
        return [_decode_state(trials[index], intensity_exponent) for index in range(len(trials))]


def _write_archive(path: Path, arrays: dict[str, Any]) -> None:
    np.savez(buffer := BytesIO(), **arrays)
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getbuffer())


@contextmanager
def _read_archive(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the arrays. An error in reading or decoding them becomes an `InputError`."""
    try:
        with path.open("rb") as file:
            yield dict(np.load(file))
    except (BadZipFile, ValueError, KeyError, EOFError):
        raise InputError(f"{path}: is damaged; delete it to start the run again") from None


def _encode_state(state: EMState, intensity_exponent: int) -> dict[str, Any]:
    model = state.model
    priors = model.priors
    parameters = priors.constraint_parameters
    scalars = {
        "intensity_exponent": intensity_exponent,
        "limit": model.alignment_max_shell,
        "shift_sigma": priors.shift_sigma,
        "outliers": priors.outlier_fraction,
        "helices": None if parameters is None else parameters.tolist(),
        "tree": encode_tree(state.tree),
        "subset": state.subset_size,
        "sharpening": state.inverse_temperature,
        "converged": state.converged,
        "signal": None if model.signal_power is None else model.signal_power.tolist(),
        "history": [encode_iteration(record) for record in state.history],
    }
    arrays = {
        "scalars": json.dumps(scalars),
        "maps": model.maps,
        "noise": [model.noise.additive_power, model.noise.ctf_modulated_power],
        "scale": model.scale,
        "family": priors.class_group,
        "shares": priors.class_fractions,
        "directions": priors.direction_density,
        "posteriors": state.estimates.posteriors,
        "rotations": state.estimates.poses.rotations,
        "origins": state.estimates.poses.origins,
        "settled": state.estimates.pose_converged,
        "margin": state.estimates.inlier_log_ratio,
    }
    if sums := state.running_sums:
        arrays.update(running_data=sums.numerator, running_weights=sums.weights)
    return arrays


def _decode_state(arrays: dict[str, Any], intensity_exponent: int | None) -> EMState:
    """Decode a state. The keys that have defaults here are absent from older checkpoints."""
    scalars = json.loads(str(arrays["scalars"]))
    shift = 0  # of the binary exponent of an amplitude
    if intensity_exponent is not None:
        shift = scalars.get("intensity_exponent", 0) - intensity_exponent
    priors = Priors(
        arrays["family"],
        arrays["shares"],
        arrays["directions"],
        scalars["shift_sigma"],
        scalars.get("outliers", 0.0),
        np.array(scalars["helices"]) if scalars.get("helices") else None,
    )
    model = Model(
        np.ldexp(arrays["maps"], shift),
        scalars["limit"],
        NoiseModel(*np.ldexp(arrays["noise"], 2 * shift)),
        arrays["scale"],
        priors,
        np.ldexp(scalars["signal"], 2 * shift) if scalars.get("signal") else None,
    )
    estimates = ParticleEstimates(
        arrays["posteriors"],
        Poses(arrays["rotations"], arrays["origins"]),
        arrays["settled"],
        arrays.get("margin", np.zeros_like(model.scale)),
    )
    tree = ClassTree.from_class_count(model.class_count)
    running_sums = None
    if "running_data" in arrays:
        running_sums = FourierAccumulator(
            arrays["running_data"] * 2.0**-shift, np.ldexp(arrays["running_weights"], -2 * shift)
        )
    return EMState(
        model,
        estimates,
        scalars["subset"],
        scalars["sharpening"],
        decode_tree(scalars["tree"]) if "tree" in scalars else tree,
        [decode_iteration(record) for record in scalars["history"]],
        scalars["converged"],
        running_sums,
    )
