"""Validation of in-memory inputs, and their conversion to the columns of a STAR file."""

from __future__ import annotations

import re
from numbers import Real
from typing import Any, Iterator, Mapping

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..errors import InputError
from ..io.labels import ANGLES, ORIGINS, PHASE_FLIPPED
from ..io.stacks import MAX_BOX_SIZE, MIN_BOX_SIZE

Array = NDArray[Any]

_CHUNK_VALUE_COUNT = 2**22
_PIXEL_SIZE_LIMITS = (0.01, 1000)  # Å
_MIN_PLAUSIBLE_DEFOCUS = 20  # Å; a smaller maximum suggests micrometres
# By argument: the column, its limits and unit, and the value for images without a CTF, for which
# RELION still requires one.
_MICROSCOPE_PARAMETERS = {
    "voltage": ("rlnVoltage", 10, 3000, "in kV", 300.0),
    "spherical_aberration": ("rlnSphericalAberration", -1, 20, "in mm", 2.7),
    "amplitude_contrast": ("rlnAmplitudeContrast", 0, 1, "as a fraction", 0.1),
}


def iterate_chunks(values: Array) -> Iterator[Array]:
    """Yield consecutive float32 slices along the first axis, which bounds the memory used."""
    chunk_length = max(_CHUNK_VALUE_COUNT // values[0].size, 1)
    for start in range(0, len(values), chunk_length):
        with np.errstate(over="ignore"):  # an overflow is reported as an infinite value
            chunk = np.ascontiguousarray(values[start : start + chunk_length], np.float32)
        yield chunk


def validate_pixel_size(value: Any, name: str) -> float:
    minimum, maximum = _PIXEL_SIZE_LIMITS
    if np.ndim(value):
        raise InputError(f"{name} has shape {np.shape(value)}; give one number in Å")
    number = np.asarray(value).item()
    if not (isinstance(number, Real) and minimum <= float(number) <= maximum):
        raise InputError(f"{name} is {number!r}; give a number from {minimum} to {maximum} Å")
    return float(number)


def validate_images(images: Any, name: str) -> Array:
    """Return `images` as an array (N, n, n) or (N, n, n, n), without copying an array."""
    array = _convert_to_array(images, name)
    if array.ndim not in (3, 4) or len(set(array.shape[1:])) > 1 or not len(array):
        raise InputError(
            f"{name} has shape {array.shape}; give (N, n, n) square images or (N, n, n, n) cubic "
            "volumes, with N at least 1"
        )
    if not MIN_BOX_SIZE <= array.shape[1] <= MAX_BOX_SIZE:
        raise InputError(
            f"{name} has shape {array.shape}; give a box of {MIN_BOX_SIZE} to {MAX_BOX_SIZE} pixels"
        )
    _require_finite(array, name)
    return array


def validate_map(values: Any, name: str, dimensions: tuple[int, ...]) -> Array:
    """Return `values` as a finite array whose number of axes is one of `dimensions`."""
    array = _convert_to_array(values, name)
    if array.ndim not in dimensions or not array.size:
        expected = " or ".join(f"{count}D" for count in dimensions)
        raise InputError(f"{name} has shape {array.shape}; give a non-empty {expected} array")
    _require_finite(array, name)
    return array


def validate_origin(origin: Any, name: str) -> tuple[float, ...]:
    array = _convert_to_array(origin, name)
    if array.shape != (3,):
        raise InputError(f"{name} has shape {array.shape}; give (x, y, z) in Å")
    _require_finite(array, name)
    return tuple(map(float, array))


class TableBuilder:
    """Validates the arguments of `ParticleDataset.from_arrays`, and collects them as columns."""

    def __init__(self, images: Array) -> None:
        self.optics_columns: dict[str, Array] = {}
        self.particle_columns: dict[str, Array] = {}
        self._particle_count, self._box_size = images.shape[:2]
        self._dimensions = images.ndim - 1

    def add_ctf(
        self, defocus: ArrayLike | None, angle: ArrayLike | None, phase_shift: ArrayLike | None
    ) -> None:
        if defocus is None:
            if angle is not None or phase_shift is not None:
                raise InputError("defocus_angle and phase_shift require defocus; give it in Å")
            return
        values = self._parse_numbers(defocus, "defocus", (), (2,))
        if 0 < (maximum := np.abs(values).max()) < _MIN_PLAUSIBLE_DEFOCUS:
            raise InputError(f"defocus is at most {maximum:g}, as if in micrometres; give it in Å")
        defocus_u, defocus_v = values.T if values.ndim == 2 else (values, values)
        self.particle_columns.update(
            rlnDefocusU=defocus_u,
            rlnDefocusV=defocus_v,
            rlnDefocusAngle=self._parse_numbers(0 if angle is None else angle, "defocus_angle", ()),
        )
        if phase_shift is not None:
            shifts = self._parse_numbers(phase_shift, "phase_shift", ())
            self.particle_columns["rlnPhaseShift"] = shifts

    def add_optics(
        self,
        pixel_size: float,
        phase_flipped: bool,
        groups: ArrayLike | None,
        **microscope: ArrayLike | None,
    ) -> None:
        """Create an optics group for each distinct set of values. Call it after `add_ctf`."""
        columns = {}
        for name, (label, minimum, maximum, unit, default) in _MICROSCOPE_PARAMETERS.items():
            value = microscope[name]
            if value is None and "rlnDefocusU" in self.particle_columns:
                raise InputError(f"{name} is required with defocus; give it {unit}")
            values = self._parse_numbers(default if value is None else value, name, ())
            is_valid = (minimum <= values) & (values <= maximum)
            _require_all(is_valid, values, name, f"it {unit}, from {minimum} to {maximum}")
            columns[label] = values
        group_names = self._parse_values(0 if groups is None else groups, "optics_groups")
        keys = np.column_stack([np.unique(group_names, return_inverse=True)[1], *columns.values()])
        _, first_indices, group_indices = np.unique(keys, True, True, axis=0)
        group_numbers = np.arange(len(first_indices)) + 1
        self.particle_columns["rlnOpticsGroup"] = group_indices.ravel() + 1
        self.optics_columns = {
            "rlnOpticsGroup": group_numbers,
            "rlnOpticsGroupName": np.array([f"opticsGroup{number}" for number in group_numbers]),
            **{label: values[first_indices] for label, values in columns.items()},
            "rlnImagePixelSize": np.full(len(group_numbers), pixel_size),
            "rlnImageSize": np.full(len(group_numbers), self._box_size),
            "rlnImageDimensionality": np.full(len(group_numbers), self._dimensions),
        }
        if phase_flipped:
            self.optics_columns[PHASE_FLIPPED] = np.ones(len(group_numbers), int)

    def add_poses(self, euler_angles: ArrayLike | None, shifts: ArrayLike | None) -> None:
        if euler_angles is not None:
            angles = self._parse_numbers(euler_angles, "euler_angles", (3,))
            self.particle_columns.update(zip(ANGLES, angles.T))
        if shifts is not None:
            offsets = self._parse_numbers(shifts, "shifts", (self._dimensions,))
            self.particle_columns.update(zip(ORIGINS, offsets.T))

    def add_groupings(
        self,
        micrograph_names: ArrayLike | None,
        half_sets: ArrayLike | None,
        labels: ArrayLike | None,
    ) -> None:
        if micrograph_names is not None:
            names = self._parse_values(micrograph_names, "micrograph_names")
            self.particle_columns["rlnMicrographName"] = names
        if half_sets is not None:
            values = self._parse_numbers(half_sets, "half_sets", ())
            _require_all(np.isin(values, (0, 1)), values, "half_sets", "0 or 1")
            self.particle_columns["rlnRandomSubset"] = values.astype(int) + 1
        if labels is not None:
            values = self._parse_numbers(labels, "labels", ())
            _require_all((values >= 0) & (values % 1 == 0), values, "labels", "integers from 0")
            self.particle_columns["rlnClassNumber"] = values.astype(int) + 1

    def add_extra_columns(self, columns: Mapping[str, ArrayLike]) -> None:
        for label, values in columns.items():
            name = f"columns[{label!r}]"
            if not re.fullmatch(r"[A-Za-z]\w*", str(label), re.ASCII):
                raise InputError(f"{name} is not a STAR label; give one such as 'rlnCoordinateX'")
            if label in {"rlnImageName", *self.particle_columns, *self.optics_columns}:
                raise InputError(f"{name} is derived from the other arguments; omit it")
            self.particle_columns[label] = self._parse_values(values, name)

    def _parse_numbers(self, values: ArrayLike, name: str, *row_shapes: tuple[int, ...]) -> Array:
        """Return a finite float64 copy of shape (N, *row_shape) for one of `row_shapes`."""
        array = self._broadcast_rows(_convert_to_array(values, name), name, row_shapes)
        _require_finite(array, name)
        return array.astype(float)

    def _parse_values(self, values: ArrayLike, name: str) -> Array:
        """Return a copy (N,) of numbers or single-line strings."""
        array = self._broadcast_rows(_convert_to_array(values, name, "biufUSO"), name, [()])
        if array.dtype.kind in "biuf":
            _require_finite(array, name)
            return array.astype(int if array.dtype.kind == "b" else array.dtype)
        strings = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array.astype(str)
        is_printable = np.array([string.isprintable() for string in strings.tolist()])
        _require_all(is_printable, strings, name, "strings without control characters")
        return strings

    def _broadcast_rows(self, array: Array, name: str, row_shapes: Any) -> Array:
        shapes = [(self._particle_count, *row_shape) for row_shape in row_shapes]
        if array.ndim == 0 and () in row_shapes:
            return np.broadcast_to(array, self._particle_count)
        if array.shape not in shapes:
            expected = " or ".join(map(str, shapes))
            raise InputError(f"{name} has shape {array.shape}; give {expected}, one row per image")
        return array


def _convert_to_array(values: Any, name: str, dtype_kinds: str = "biuf") -> Array:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{name} is not an array ({cause}); give a NumPy array") from None
    if array.dtype.kind not in dtype_kinds:
        raise InputError(
            f"{name} has shape {array.shape} and dtype {array.dtype}; give real numbers"
        )
    return array


def _require_finite(array: Array, name: str) -> None:
    start = 0
    for chunk in iterate_chunks(array):
        is_finite = np.isfinite(chunk).reshape(len(chunk), -1).all(axis=1)
        if not is_finite.all():
            raise InputError(
                f"{name} of shape {array.shape} has a NaN or infinite value at index "
                f"{start + is_finite.argmin()}; give finite float32 values"
            )
        start += len(chunk)


def _require_all(is_valid: Array, values: Array, name: str, expected: str) -> None:
    if not is_valid.all():
        index = is_valid.argmin()
        raise InputError(f"{name} is {values[index].item()!r} at index {index}; give {expected}")
