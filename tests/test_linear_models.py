"""The linear shortcuts of the E-step agree with projections that are computed in closed form."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from scipion_mlf.algorithms.em.nuisances import linearize_predictions
from scipion_mlf.algorithms.em.search.template_matching import compress_templates, match_templates
from scipion_mlf.algorithms.imaging.fourier import get_fourier_sampling
from scipion_mlf.algorithms.imaging.poses import Poses, draw_random_rotations
from scipion_mlf.algorithms.imaging.projection import Projector
from scipion_mlf.tests.synthetic import create_two_states

BOX_SIZE = 32
SAMPLING = get_fourier_sampling(BOX_SIZE, 10)


def project_state(state, rotations, origins=0.0):
    """Return exact coefficients (N, P), with zeros at the origin and in the padding."""
    poses = Poses(rotations, np.full((len(rotations), 2), origins))
    count = SAMPLING.coefficient_count
    spectra = state.compute_projection_spectra(poses, BOX_SIZE)[:, :count]
    padded = np.pad(spectra, [(0, 0), (0, len(SAMPLING) - count)])
    return (padded * (SAMPLING.shell_indices > 0)).astype(np.complex64)


def compute_power_ratio(values, reference):
    return np.sum(np.abs(values) ** 2) / np.sum(np.abs(reference) ** 2)


def test_compressed_templates_give_the_scores_of_exact_ones(rng):
    state = create_two_states(rng)[0]
    weights = np.sqrt(SAMPLING.shell_indices, dtype="f4")
    slices = project_state(state, draw_random_rotations(rng, 1000))
    templates = compress_templates(np.stack([slices.real.T, slices.imag.T]), weights)
    assert templates.coordinates.shape[1] < SAMPLING.coefficient_count / 2
    images = weights**2 * project_state(state, draw_random_rotations(rng, 20))
    phases = SAMPLING.compute_shift_phases(rng.uniform(-1, 1, (4, 2)))
    scores, _ = match_templates(images, phases, np.zeros((20, 4), "f4"), templates, 1)
    expected = ((images[:, None] * phases) @ slices.conj().T).real.max(axis=1)
    assert np.std(scores[:, 0] - expected) < 0.05 * np.std(expected)


@pytest.mark.parametrize("axis", range(3))
def test_small_pose_error_is_removed_and_a_ligand_is_kept(rng, axis):
    empty, bound = create_two_states(rng)
    rotations = draw_random_rotations(rng, 30)
    projector = Projector.from_maps(empty.render_volume(BOX_SIZE)[None], 4)
    transfer = np.tile(np.sqrt(SAMPLING.shell_indices, dtype="f4"), (30, 1))
    _, nuisances = linearize_predictions(
        projector, SAMPLING, np.zeros(30, int), rotations, transfer, 0 * transfer, np.ones(3)
    )
    rotated = rotations @ Rotation.from_rotvec(0.03 * np.eye(3)[axis]).as_matrix()
    changed = [1.02 * project_state(empty, rotated, 0.05), project_state(bound, rotations)]
    pose_error, ligand = (
        (transfer * (values - project_state(empty, rotations)))[:, None] for values in changed
    )
    assert compute_power_ratio(nuisances.remove_from(pose_error), pose_error) < 0.05
    assert compute_power_ratio(nuisances.remove_from(ligand), ligand) > 0.7
