"""The steps that all maximum-likelihood classifications share: iteration, maps and tables."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Callable, Iterator

import numpy as np

from ..algorithms.em.driver import Method, run_em
from ..algorithms.em.state import EMState, ParticleEstimates
from ..algorithms.imaging.fourier import VolumeGrid
from ..algorithms.methods.class_resolution import validate_classes
from ..algorithms.methods.mlf2007.methods import FixedGridEM
from ..algorithms.methods.reconstruction import Reconstruction, Reconstructor
from ..io.table import format_column
from ..report.summaries import NO_GOOD_CLASS_MESSAGE, get_good_classes
from . import diagnostics
from .checkpoints import ClassificationCheckpoint
from .classes import write_classes
from .em_config import convert_shell_to_resolution
from .helices import format_polarity_columns
from .job_input import Columns, JobInput
from .job_output import JobOutput, Report
from .job_resources import JobResources
from .outlier_diagnosis import check_outlier_fraction
from .progress import Progress
from .resolution import describe_resolution
from .state_summary import get_output_posteriors, summarize_state

log = logging.getLogger(__name__)


class Classification:
    """The final state of a run, with an entry of the report for each class in `classes`.

    If any particle is an outlier, the outliers form one more class, the last. With `pools_states`,
    the largest of several classes that are one state receives their particles.
    """

    def __init__(self, method: Method, state: EMState, pools_states: bool = False) -> None:
        self.method = method
        particles, config = method.particles, method.config
        inputs = particles, config, method.executor
        self._summary = summarize_state(particles, config.pose_space, state)
        if not isinstance(method, FixedGridEM):
            entries = self._summary["classes"]
            pair_tests = diagnostics.add_class_tests(*inputs, state, entries)
            diagnostics.warn_of_same_states(entries, pools_states)
            if pools_states and any("same_as" in entry for entry in entries):
                state = self._pool_same_states(state)
            if pools_states:
                diagnostics.detect_unresolved_variance(*inputs, state, self._summary["classes"])
            if any(entry.get("unresolved") for entry in self._summary["classes"]):
                exponent = method.executor.run_replicated(pair_tests.estimate_inverse_temperature)
                state = self._temper_probabilities(state, round(exponent, 3))
            check_outlier_fraction(*inputs, state)
        self.state = state
        self.labels = get_output_posteriors(state.estimates).argmax(axis=1)
        self.classes = self._summary["classes"]
        diagnostics.detect_confounders(particles, config.pose_space, state, self.classes)
        diagnostics.check_contrast(state.model.maps[0])

    def _pool_same_states(self, state: EMState) -> EMState:
        """Return the state with pooled probabilities, and update the summary to it."""
        tested = self._summary["classes"]
        targets = diagnostics.find_representative_labels(tested)
        state = replace(state, estimates=state.estimates.pool_classes(targets))
        self._summary = summarize_state(self.method.particles, self.method.config.pose_space, state)
        for entry, previous in zip(self._summary["classes"], tested):
            if "same_as" in previous:  # its size has changed, and only its test results still hold
                entry.update({**previous, **entry, "junk": previous["junk"]})
            else:
                entry.update(previous)
        return state

    def _temper_probabilities(self, state: EMState, exponent: float) -> EMState:
        """Return the state with probabilities that allow for the variation within classes."""
        state = replace(state, estimates=state.estimates.temper_posteriors(exponent))
        summary = summarize_state(self.method.particles, self.method.config.pose_space, state)
        # The shares keep their fitted values, which tempering would only draw together.
        for entry, tempered in zip(self._summary["classes"], summary["classes"]):
            entry.update(particles=tempered["particles"], confidence=tempered["confidence"])
        self._summary.update(
            confidence=summary["confidence"],
            certainty=summary["certainty"],
            likelihood_exponent=exponent,
        )
        return state

    def reconstruct_classes(self) -> Iterator[Reconstruction]:
        """Yield each class's map from its own particles, and add its resolution to its entry."""
        particles, model = self.method.particles, self.state.model
        is_fixed_grid = isinstance(self.method, FixedGridEM)
        reconstruct = self._create_reconstructor()
        helices, max_shell = model.priors.constraint_parameters, model.alignment_max_shell
        for label, entry in enumerate(self.classes):
            members = np.flatnonzero(self.labels == label)
            helix = None if helices is None or entry["outliers"] else helices[label]
            result = reconstruct(members, self.state.estimates.poses, max_shell, helix)
            resolution = describe_resolution(
                particles.box_size_angstrom, result.resolved_shell, particles.max_shell, max_shell
            )
            entry.update(
                **resolution,
                resolution_confirmed=resolution["resolution_limit"] != "alignment",
                fsc=result.fsc.round(4).tolist(),
            )
            if is_fixed_grid and len(members):  # the methods of 2007 output their own references
                grid = VolumeGrid.from_maps(result.full_map)
                result = replace(result, full_map=grid.resample_maps(model.maps[0, label]))
            yield result

    def validate_resolutions(self) -> None:
        """Give the good 2D classes at the alignment limit a resolution of their own. Collective."""
        if isinstance(self.method, FixedGridEM):
            return
        particles = self.method.particles
        pending = self.method.executor.broadcast_from_root(
            [
                e["number"] - 1
                for e in get_good_classes(self._summary)
                if not e["resolution_confirmed"]
            ]
        )
        inputs = self.method, self.state, self._create_reconstructor(), self.labels
        for label, max_shell, result in validate_classes(*inputs, pending):
            self.classes[label].update(
                describe_resolution(
                    particles.box_size_angstrom,
                    result.resolved_shell,
                    particles.max_shell,
                    max_shell,
                ),
                resolution_confirmed=True,
                validation_limit=convert_shell_to_resolution(particles, max_shell),
                validation_fsc=result.fsc.round(4).tolist(),
            )

    def _create_reconstructor(self) -> Reconstructor:
        config, model = self.method.config, self.state.model
        return Reconstructor(
            self.method.particles,
            config.total_power if isinstance(self.method, FixedGridEM) else model.noise,
            model.scale,
            config.pose_space.symmetry,
            config.mask,
            config.pose_space.dimensions,
            self.method.executor,
        )

    def write_results(
        self, data: JobInput, output: JobOutput, extra_columns: Columns | None = None
    ) -> Report:
        """Write the particle tables with any `extra_columns`, and return the report."""
        if filaments := data.particles.filaments:
            rotations = self.state.estimates.poses.rotations
            dimensions = self.method.config.pose_space.dimensions
            extra_columns = format_polarity_columns(filaments, rotations, dimensions)
        lineage = write_assignments(data, output, self.state.estimates, extra_columns)
        best = diagnostics.find_best_class(self.classes)
        if best is None:
            log.warning(NO_GOOD_CLASS_MESSAGE)
        diagnostics.check_final_state(self.method.config, self.state, self.classes)
        return output.create_report(data, **self._summary, best=best, lineage=lineage)


def write_assignments(
    data: JobInput,
    output: JobOutput,
    estimates: ParticleEstimates,
    extra_columns: Columns | None = None,
) -> list[str]:
    """Apply `write_classes` to the estimates, with each particle's class probability."""
    posteriors = get_output_posteriors(estimates)
    columns = {
        "mlfClassProbability": format_column(posteriors.max(axis=1)),
        **(extra_columns or {}),
    }
    return write_classes(data, output, posteriors, estimates.poses, columns)


def run_classification(
    data: JobInput,
    resources: JobResources,
    output: JobOutput,
    method: Method,
    create_initial_state: Callable[[], EMState],
    max_iterations: int,
    correct_state: Callable[[EMState], EMState] = lambda state: state,
) -> Classification:
    """Start or resume EM, and make the final pass.

    `correct_state` is applied once after the last iteration, and a change is checkpointed.
    """
    executor = method.executor
    checkpoint = ClassificationCheckpoint(data, output, method.config)
    progress = Progress(executor.rank_count, data.particles.box_size_angstrom)
    with resources.cache_spectra(data, method.config.max_allowed_shell), progress:
        state = run_em(
            method, create_initial_state, max_iterations, checkpoint=checkpoint, progress=progress
        )
        corrected = correct_state(state)
        if executor.broadcast_from_root(corrected is not state):
            state = executor.broadcast_from_root(corrected)
            checkpoint.save_state(state)
        # Classes that have not converged may yet separate.
        pools_states = state.converged and method.config.searches_subspace
        return Classification(method, method.run_final_pass(state, progress), pools_states)
