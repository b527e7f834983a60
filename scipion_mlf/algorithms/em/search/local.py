"""Local pose search: Gauss-Newton steps, and the Laplace approximation of the posterior mass.

The objective is the negative log-likelihood Σ |r|² (Scheres et al. 2007, eq. 3) plus Gaussian
priors on the pose, where r is the whitened residual and J the Jacobian of the model with respect to
the pose parameters. One trilinear interpolation gives both a slice and its gradient, so a step
costs little more than one likelihood evaluation; a grid of the same accuracy needs hundreds.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ...backend.arrays import to_host
from ...backend.kernels import CHUNK_SIZE, Array, PortableKernel, kernel
from ...backend.lanes import (
    add_atomically,
    iterate_chunks,
    iterate_items,
    local_array,
    make_scratch_dtype,
)
from ...imaging.fourier import compute_phasor
from ...imaging.interpolation import INTERPOLATION_WORKSPACE, interpolate_chunk, locate_chunk
from ...imaging.projection import Projector
from ...imaging.vector3 import cross_product, dot_product, get_column, get_row
from ..batch import Batch
from .candidates import PoseCandidates

# Bounds on the ratio of the true curvature of the objective to its Gauss-Newton approximation.
_MIN_CURVATURE_RATIO, _MAX_CURVATURE_RATIO = 0.4, 2

# Per-thread state of one candidate's least-squares problem, sized for six pose parameters.
_NORMAL_EQUATIONS = make_scratch_dtype(
    ("columns", np.float32, (7, 2 * CHUNK_SIZE)),  # [J r] for one chunk: real, then imaginary parts
    ("gram", np.float32, (7, 7)),  # lower triangle of [J r]ᵀ [J r], summed over the chunks
    ("residual_curvature", np.float32),  # trace over the shifts of the term that JᵀJ omits
    ("matrix", np.float32, (3, 3)),  # the rotation times the projector's padding factor
)


def optimize_poses(
    candidates: PoseCandidates,
    batch: Batch,
    projector: Projector,
    coefficient_count: int,
    prior_origins: Array,
    shift_sigma: float,
    angular_step: float,
    diameter: float,
) -> None:
    """Apply one Gauss-Newton step to each candidate, and estimate the posterior mass around it.

    The rotation has a Gaussian prior that is centred on its starting grid point and has the volume
    of one grid cell. That keeps the candidates spread over a flat posterior, and has no effect on
    a sharp one.

    Parameters
    ----------
    candidates : (B, M)
        `rotation`, `origin`, `rotation_offset`, `precision_cholesky` and `log_mass` are updated in
        place. Unused slots are skipped.
    batch
        The B whitened particles.
    projector
        The volumes that `candidates.volume_index` refers to.
    coefficient_count
        Number of Fourier coefficients to use, from the lowest frequency; a multiple of
        `CHUNK_SIZE`.
    prior_origins : (B, D)
        Mean of the Gaussian prior on the origin, in pixels.
    shift_sigma
        Standard deviation of that prior, in pixels.
    angular_step
        Spacing of the orientation grid, in radians.
    diameter
        Particle diameter in pixels.
    """
    sampling = batch.alignment_sampling
    last_index = min(coefficient_count, sampling.coefficient_count) - 1
    wavelength = sampling.box_size / sampling.host.shell_indices[last_index]
    repeats = 3, sampling.dimensions
    prior_precision = np.repeat([2 * np.pi / angular_step**2, 1 / shift_sigma**2], repeats)
    # The linearisation holds while the particle's edge moves less than about half a wavelength.
    trust_radius = np.repeat([wavelength / diameter, wavelength / 3], repeats)
    # The order by volume keeps one of them at a time in the cache.
    rows, slots = np.nonzero(candidates.volume_index >= 0)
    order = np.argsort(candidates.volume_index[rows, slots], kind="stable")
    rows, slots = rows[order], slots[order]
    systems = sampling.backend.xp.zeros((len(rows), 7, 7), np.float32)
    precision = tuple(prior_precision.tolist())
    _accumulate_normal_equations(
        rows,
        candidates.volume_index[rows, slots],
        candidates.rotation[rows, slots] * np.float32(projector.padding),
        candidates.origin[rows, slots],
        batch.whitened,
        batch.transfer,
        sampling.points,
        coefficient_count,
        *projector.flat_spectra_and_shape,
        np.float32(1 / sampling.box_size),
        precision,
        systems,
    )
    _step_poses(
        rows,
        slots,
        to_host(systems).astype(float),
        (candidates.rotation, candidates.origin, candidates.rotation_offset),
        candidates.precision_cholesky,
        candidates.log_prior,
        candidates.log_mass,
        prior_origins,
        precision,
        tuple(trust_radius.tolist()),
    )


@PortableKernel
def _accumulate_normal_equations(
    rows: Array,
    volume_indices: Array,
    matrices: Array,
    origins: Array,
    whitened: Array,
    transfer: Array,
    frequencies: Array,
    coefficient_count: int,
    volumes: Array,
    volume_shape: tuple[int, ...],
    inverse_box_size: Any,
    prior_precision: tuple[float, ...],
    systems: Array,
) -> None:
    """Add each candidate's `gram` to `systems` (C, 7, 7), with `residual_curvature` at [0, 6].

    A tuple's length is part of its type, so `prior_precision` makes the number of pose parameters
    a compile-time constant, and images and subtomograms each get specialised code.
    """
    workspace = local_array(1, INTERPOLATION_WORKSPACE)[0]
    system = local_array(1, _NORMAL_EQUATIONS)[0]
    depth, size, _ = volume_shape
    column_count = len(prior_precision) + 1
    for index in iterate_items(len(rows)):
        for i in range(3):
            for j in range(3):
                system.matrix[i, j] = matrices[index, i, j]
        for i in range(7):
            for j in range(7):
                system.gram[i, j] = 0
        system.residual_curvature = 0
        n, shift = rows[index], (origins[index, 0], origins[index, 1], origins[index, -1])
        for start in iterate_chunks(0, coefficient_count):
            locate_chunk(workspace, frequencies, start, system.matrix, depth, size)
            interpolate_chunk(workspace, volumes[volume_indices[index]], depth)
            chunk = frequencies, start, whitened[n, start:], transfer[n, start:]
            _linearize_chunk(system, workspace, chunk, shift, inverse_box_size, prior_precision)
            # A 2D class average has no out-of-plane rotations, which are parameters 0 and 1.
            if depth > 1:
                _accumulate_gram(system, 0, column_count)
            else:
                _accumulate_gram(system, 2, column_count)
        for i in range(column_count):
            for j in range(i + 1):
                add_atomically(systems, (index, i, j), system.gram[i, j])
        add_atomically(systems, (index, 0, 6), system.residual_curvature)


@kernel
def _step_poses(
    rows: Array,
    slots: Array,
    systems: Array,
    poses: Any,
    cholesky: Array,
    log_prior: Array,
    log_mass: Array,
    prior_origins: Array,
    precision: tuple[float, ...],
    trust_radius: tuple[float, ...],
) -> None:
    rotation, origin, rotation_offset = poses
    step = np.empty(6)
    for index in range(len(rows)):
        n, slot = rows[index], slots[index]
        pose = rotation[n, slot], origin[n, slot], rotation_offset[n, slot]
        log_mass[n, slot] = log_prior[n, slot] + _step_pose(
            systems[index], step, pose, cholesky[n, slot], prior_origins[n], precision, trust_radius
        )


@kernel
def _linearize_chunk(
    system: Any, workspace: Any, chunk: Any, shift: Any, inverse_box_size: Any, prior_precision: Any
) -> None:
    """Fill `system.columns` from the interpolated slice, and add to the residual curvature.

    `prior_precision` supplies only its length, the number of pose parameters.
    """
    frequencies, start, whitened, transfer = chunk
    parameter_count = len(prior_precision)
    value, gradient, columns = workspace.value, workspace.gradient, system.columns
    kx, ky, kz = frequencies[0, start:], frequencies[1, start:], frequencies[2, start:]
    matrix = system.matrix
    x_axis, y_axis, z_axis = get_column(matrix, 0), get_column(matrix, 1), get_column(matrix, 2)
    sx, sy, sz = (
        shift[0] * inverse_box_size,
        shift[1] * inverse_box_size,
        shift[2] * inverse_box_size,
    )
    phase_scale = np.float32(2 * np.pi) * inverse_box_size  # radians per pixel at frequency 1
    curvature = np.float32(0)
    for i in range(CHUNK_SIZE):
        t, real, imaginary = transfer[i], whitened[i].real, whitened[i].imag
        tkx, tky, tkz = kx[i] * t, ky[i] * t, kz[i] * t
        phase_cycles = kx[i] * sx + ky[i] * sy
        tk_squared = tkx * kx[i] + tky * ky[i]
        if parameter_count == 6:
            phase_cycles = phase_cycles + kz[i] * sz
            tk_squared = tk_squared + tkz * kz[i]
        cosine, sine = compute_phasor(phase_cycles)
        centered = real * cosine + imaginary * sine, imaginary * cosine - real * sine
        quadrature = -phase_scale * value[1, i], phase_scale * value[0, i]
        for part in range(2):
            slope = gradient[3 * part, i], gradient[3 * part + 1, i], gradient[3 * part + 2, i]
            dx, dy, dz = (
                dot_product(slope, x_axis),
                dot_product(slope, y_axis),
                dot_product(slope, z_axis),
            )
            row = part * CHUNK_SIZE + i
            residual = centered[part] - t * value[part, i]
            # The derivatives with respect to the rotation are t · k × gradient.
            about_x, about_y = tky * dz, -tkx * dz
            if parameter_count == 6:
                about_x, about_y = about_x - tkz * dy, about_y + tkz * dx
                columns[5, row] = tkz * quadrature[part]
            columns[0, row], columns[1, row], columns[2, row] = (
                about_x,
                about_y,
                tkx * dy - tky * dx,
            )
            columns[3, row], columns[4, row] = tkx * quadrature[part], tky * quadrature[part]
            columns[parameter_count, row] = residual
            curvature += tk_squared * value[part, i] * residual
    system.residual_curvature += phase_scale * phase_scale * curvature


@kernel
def _accumulate_gram(system: Any, first_column: int, column_count: int) -> None:
    columns = system.columns
    for i in range(first_column, column_count):
        for j in range(first_column, i + 1):
            total = np.float32(0)
            for row in range(2 * CHUNK_SIZE):
                total += columns[i, row] * columns[j, row]
            system.gram[i, j] += total


@kernel
def _step_pose(
    gram: Array,
    step: Array,
    pose: Any,
    cholesky: Array,
    prior_origin: Array,
    precision: Any,
    trust_radius: Any,
) -> float:
    """Solve (2 JᵀJ + Λ) step = 2 Jᵀr - Λ offset, and apply the step within the trust region.

    Λ is the diagonal prior `precision`, and offset is the pose minus its prior mean. The factor of
    the left-hand matrix is written to `cholesky`. Return the log of the Laplace integral around
    the new pose, up to a constant and without the candidate's `log_prior`.
    """
    _, origin, rotation_offset = pose
    residual_curvature, count = gram[0, 6], len(precision)
    # JᵀJ is the curvature at zero residual. A poor match has a broader peak, and ignoring that
    # would penalise it twice. The exact curvature is cheap to compute for the shifts, so their
    # ratio of exact to approximate curvature is applied to all parameters.
    shift_curvature = 1e-20
    for i in range(3, count):
        shift_curvature += gram[i, i]
    ratio = 1 + residual_curvature / shift_curvature
    ratio = min(max(ratio, _MIN_CURVATURE_RATIO), _MAX_CURVATURE_RATIO)
    for i in range(count):
        for j in range(i + 1):
            gram[i, j] *= ratio

    # Cholesky factorisation, fused with the forward substitution.
    log_peak_volume = 0.0
    for i in range(count):
        for j in range(i + 1):
            entry = 2 * gram[i, j]
            for k in range(j):
                entry -= cholesky[i, k] * cholesky[j, k]
            cholesky[i, j] = (
                entry / cholesky[j, j] if j < i else math.sqrt(max(entry, 0) + precision[i])
            )
        offset = rotation_offset[i] if i < 3 else origin[i - 3] - prior_origin[i - 3]
        step[i] = 2 * gram[count, i] - precision[i] * offset
        for k in range(i):
            step[i] -= cholesky[i, k] * step[k]
        step[i] /= cholesky[i, i]
        log_peak_volume -= math.log(cholesky[i, i])
    _back_substitute(cholesky, step, count)
    squared_norm = 0.0
    for i in range(count):
        squared_norm += (step[i] / trust_radius[i]) ** 2

    # The quadratic model predicts the objective at the new pose, which saves an interpolation.
    objective = gram[count, count]
    for i in range(count):
        step[i] /= max(math.sqrt(squared_norm), 1)
        objective += step[i] * (gram[i, i] * step[i] - 2 * gram[count, i])
        for j in range(i):
            objective += 2 * gram[i, j] * step[i] * step[j]
    _update_pose(pose, step, count)
    for i in range(count - 3):
        objective += (
            precision[3] * (origin[i] - prior_origin[i]) ** 2 - math.log(precision[3])
        ) / 2
    return log_peak_volume - objective


def sample_poses(candidates: PoseCandidates, normal_variates: Array) -> None:
    """Replace each candidate's pose by a sample from its Laplace approximation, in place.

    Parameters
    ----------
    candidates : (N,)
        Candidates that have not been through `optimize_poses` have no covariance and do not move.
    normal_variates : (N, D + 3) float64
        Standard normal variates, which are overwritten.
    """
    pose_arrays = candidates.rotation, candidates.origin, candidates.rotation_offset
    _sample_poses(*pose_arrays, candidates.precision_cholesky, normal_variates)


@kernel
def _sample_poses(
    rotation: Array, origin: Array, rotation_offset: Array, cholesky: Array, steps: Array
) -> None:
    for n in range(len(steps)):
        if cholesky[n, 0, 0] > 0:
            _back_substitute(cholesky[n], steps[n], cholesky.shape[1])
            _update_pose((rotation[n], origin[n], rotation_offset[n]), steps[n], cholesky.shape[1])


@kernel
def _back_substitute(cholesky: Array, values: Array, parameter_count: int) -> None:
    """Overwrite `values` with the solution x of `cholesky.T @ x = values`."""
    for i in range(parameter_count - 1, -1, -1):
        for k in range(i + 1, parameter_count):
            values[i] -= cholesky[k, i] * values[k]
        values[i] /= cholesky[i, i]


@kernel
def _update_pose(pose: Any, step: Array, parameter_count: int) -> None:
    """Rotate about the image axes by the Cayley transform of `step[:3]`, and shift by the rest."""
    rotation, origin, rotation_offset = pose
    x, y, z = step[0], step[1], step[2]
    factor = 1 / (1 + (x * x + y * y + z * z) / 4)
    for i in range(3):
        row = get_row(rotation, i)
        first_order = cross_product(row, (x, y, z))
        second_order = cross_product(first_order, (x, y, z))
        for j in range(3):
            rotation[i, j] = row[j] + factor * (first_order[j] + second_order[j] / 2)
        rotation_offset[i] += step[i]
    for i in range(parameter_count - 3):
        origin[i] += step[3 + i]
