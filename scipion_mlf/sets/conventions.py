"""The two meanings of the translation in a matrix of an ALIGN_2D set.

Scipion, Xmipp's plugin and this plugin rotate an image and then shift it: M = [R | R·origin].
RELION's plugin stores M = [R | origin]. No attribute records which one applies, and attributes
would outlive the matrix that they describe, so the matrices and the images are examined.
"""

from __future__ import annotations

import json
import logging
from typing import Callable, Tuple

import numpy as np
from scipy import ndimage

from ..algorithms.backend.kernels import Array
from ..algorithms.imaging.poses import Poses
from ..errors import InputError
from .attributes import LOCATION, MATRIX, Attributes
from .transforms import MATRIX_DECIMALS, convert_matrices_to_poses

log = logging.getLogger(__name__)

ImageReader = Callable[[Tuple[int, str]], Array]
ALIGNMENT = MATRIX, "_classId", *LOCATION
SAMPLE_SIZE = 1000  # particles that decide the convention of a set

_NEGLIGIBLE_SHIFT_PIXELS = 0.05
_MIN_SAMPLE_SIZE = 20
_MIN_Z_SCORE = 4.0
_SAMPLES_PER_AXIS = 48
_MARKER_TILT_RADIANS = 1e-9
_IDENTITY_JSON = json.dumps(np.eye(4).tolist())
_REMEDY = (
    "import the alignments from their STAR or .xmd file with this plugin's 'import particles', "
    "or use the particles from before the alignment"
)


def parse_matrices(texts: list[str | None]) -> Array:
    """Return (N, 4, 4) from the stored JSON. A missing matrix is the identity."""
    return np.array([json.loads(text or _IDENTITY_JSON) for text in texts], float).reshape(-1, 4, 4)


def read_poses_2d(particles: Attributes, read_image: ImageReader) -> Poses:
    """Return the poses of an ALIGN_2D set from its attributes `ALIGNMENT`; origins are (N, 3).

    The images decide the convention if they favour one significantly, because a protocol may
    rebuild another plugin's matrices without realigning. Otherwise the plugin that built the
    matrices decides. Raises InputError if neither does.
    """
    matrices = parse_matrices(particles[MATRIX])
    poses, translations = convert_matrices_to_poses(matrices, 3), matrices[:, :3, 3]
    in_plane = matrices[:, :2, :2]
    is_foreign = (in_plane != in_plane.round(MATRIX_DECIMALS)).any(axis=(1, 2))
    differences = np.linalg.norm((poses.origins - translations)[:, :2], axis=1)
    is_affected = is_foreign & (differences > _NEGLIGIBLE_SHIFT_PIXELS)
    fits_relion = is_foreign & _match_relion_reader(matrices)
    # For psi from -90° to 0°, both plugins build the same bits.
    fits_both = fits_relion & (in_plane[:, 0] > 0).all(axis=1)
    has_relion, has_other = (fits_relion & ~fits_both).any(), (is_foreign & ~fits_relion).any()

    is_unrotated = fits_relion & has_relion
    if has_relion and has_other:
        if (is_affected & fits_both).any():
            raise InputError(
                "The set joins 2D alignments by RELION's plugin and by another plugin, which store "
                f"shifts differently, and some cannot be attributed to either; {_REMEDY}."
            )
    elif is_affected.any():
        row_indices = np.flatnonzero(is_affected)
        z_score = _compare_conventions(particles, row_indices, poses, translations, read_image)
        if abs(z_score) >= _MIN_Z_SCORE:
            is_unrotated = is_foreign & (z_score > 0)
        elif not (has_relion or has_other):
            raise InputError(
                "Neither the matrices nor the images show whether the 2D shifts are those of "
                f"RELION's plugin (before rotation) or of Xmipp's (after rotation); {_REMEDY}."
            )
    if is_unrotated.any():
        log.info(f"{is_unrotated.sum()} 2D shifts are read in the convention of RELION's plugin.")
    return Poses(poses.rotations, np.where(is_unrotated[:, None], translations, poses.origins))


def to_projection_matrices(matrices: Array) -> Array:
    """Return 2D alignments (N, 4, 4) as ALIGN_PROJ matrices, which RELION's plugin exports right.

    At a tilt of exactly 0 it would write the in-plane angle to rlnAngleRot, which RELION ignores
    in 2D. A negligible tilt makes it write rlnAnglePsi. Mirrored rows have a tilt of 180° already.
    """
    tilt = np.eye(4)
    tilt[0, 2], tilt[2, 0] = _MARKER_TILT_RADIANS, -_MARKER_TILT_RADIANS
    return np.where(matrices[:, 2:3, 2:3] > 0, tilt @ matrices, matrices)


def _match_relion_reader(matrices: Array) -> Array:
    """Return (N,) whether each matrix has the signed zeros that RELION's plugin produces.

    Both plugins call `euler_matrix` with a tilt of 0, RELION's with the angle last and Xmipp's
    with the angle first. The products 0·sin and 0·cos, which keep their factor's sign, therefore
    fill the third column in one and the third row in the other. Sets store the sign of a zero.
    """
    cosine, sine = matrices[:, 0, 0], matrices[:, 0, 1]
    zeros = np.hstack([matrices[:, :2, 2], matrices[:, 2, :2]])
    positive = np.zeros(len(matrices), bool)
    expected_signs = np.column_stack([cosine > 0, sine < 0, positive, positive])
    is_rotation = np.abs(np.linalg.det(matrices[:, :2, :2]) - 1) < 1e-12
    return is_rotation & ((zeros == 0) & (np.signbit(zeros) == expected_signs)).all(axis=1)


def _compare_conventions(
    particles: Attributes,
    row_indices: Array,
    poses: Poses,
    translations: Array,
    read_image: ImageReader,
) -> float:
    """Return a z-score that is positive if unrotated shifts superpose the selected images better.

    Each aligned image is scored by its inner product with the sum of the others of its class.
    """
    class_ids = np.array([class_id or 0 for class_id in particles["_classId"]])[row_indices]
    _, class_indices, class_sizes = np.unique(class_ids, return_inverse=True, return_counts=True)
    # The largest classes give the most pairs of images.
    sample = np.lexsort((class_indices, -class_sizes[class_indices]))[:SAMPLE_SIZE]
    if len(sample) < _MIN_SAMPLE_SIZE:
        return 0.0
    aligned = np.array(
        [
            _align_image(
                read_image((particles["_index"][row], particles["_filename"][row])),
                poses.rotations[row, :2, :2],
                np.array([translations[row, :2], poses.origins[row, :2]]),
            )
            for row in row_indices[sample]
        ]
    )
    sums = np.zeros((len(class_sizes), *aligned.shape[1:]))
    np.add.at(sums, class_indices[sample], aligned)
    scores = np.einsum("nhp,nhp->nh", aligned, sums[class_indices[sample]] - aligned)
    score_differences = scores[:, 0] - scores[:, 1]
    # Each pair contributes to two scores, which at most doubles the standard error.
    standard_error = 2 * score_differences.std() / np.sqrt(len(score_differences))
    return float(score_differences.mean() / standard_error) if standard_error > 0 else 0.0


def _align_image(image: Array, rotation: Array, origins: Array) -> Array:
    """Return (H, P) normalised samples of the central disc, for H `origins` (H, 2) in pixels."""
    image = np.nan_to_num(np.squeeze(image).astype(float), posinf=0, neginf=0)
    box_size = len(image)
    smoothed = ndimage.gaussian_filter(image - image.mean(), box_size / _SAMPLES_PER_AXIS / 2)
    points = np.indices((_SAMPLES_PER_AXIS,) * 2).reshape(2, -1).T / _SAMPLES_PER_AXIS - 0.5
    points = box_size * points[np.linalg.norm(points, axis=1) < 0.42]
    xy = points @ rotation - origins[:, None] + box_size // 2
    samples = ndimage.map_coordinates(smoothed, [xy[..., 1], xy[..., 0]], order=1)
    return samples / (smoothed.std() or 1)
