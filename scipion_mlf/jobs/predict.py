"""Assignment of new particles to the classes of a finished run, whose maps stay fixed."""

from __future__ import annotations

import logging
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..algorithms.data.common_grid import ImageGrid
from ..algorithms.em.config import INITIAL_SHIFT_SIGMA, EMConfig
from ..algorithms.em.cross_validation import CrossValidatedEM, create_initial_state
from ..algorithms.em.initialization import adapt_trained_model
from ..algorithms.em.pose_space import PoseSpace, PoseSpace2D, PoseSpace3D
from ..algorithms.em.state import Model
from ..algorithms.methods.memory_estimates import estimate_classification_bytes
from ..errors import InputError
from ..io.checkpoint import load_state
from ..io.run_directory import CHECKPOINT_FILE
from ..io.run_report import read_report
from ..options import PredictOptions
from ..report.page import render_prediction_page
from .classification import write_assignments
from .context import open_job
from .diagnostics import find_representative_labels
from .em_config import create_em_config
from .job_input import JobInput
from .job_output import Report
from .outlier_diagnosis import check_outlier_fraction
from .pose_search import configure_pose_search
from .state_summary import summarize_state

log = logging.getLogger(__name__)

_PRIOR_PSEUDOCOUNT = 100  # particles; weight of the prior on the trained class fractions


def run(path: Path, options: PredictOptions, output_directory: Path) -> Report:
    assert options.run
    source = _read_finished_report(options.run)
    trained = load_state(options.run / CHECKPOINT_FILE)
    class_count = len(trained.tree.paths)
    keep_poses = source["options"].get("keep_poses", False)
    grid = ImageGrid(source["box"], source["pixel_size"])
    with open_job(path, options, output_directory, source["diameter"], keep_poses, grid) as job:
        data, resources, output = job
        data = replace(data, symmetry_rotation=np.array(source.get("symmetry_rotation", np.eye(3))))
        particles = data.particles
        config = replace(
            create_em_config(data, _create_pose_space(data, source["options"]), class_count),
            fixed_poses=data.read_poses() if keep_poses else None,
            max_allowed_shell=trained.model.alignment_max_shell,
        )
        config, trained_model = _restore_pose_search(data, config, trained.model, source["options"])
        resources.require_memory(partial(estimate_classification_bytes, particles, config))
        inputs = particles, config, resources.executor
        with output.lock_directory(data.digests):
            band_limit = source.get("band_limit", 2 * particles.pixel_size)
            trained_max_shell = round(particles.box_size_angstrom / band_limit)
            model, is_inverted = adapt_trained_model(*inputs, trained_model, trained_max_shell)
            if is_inverted:
                log.warning(
                    f"The images' contrast is opposite to that of {options.run}, so its maps are "
                    "inverted for them."
                )
            fractions = np.array([entry["share"] for entry in source["classes"][:class_count]])
            method = CrossValidatedEM(*inputs, _PRIOR_PSEUDOCOUNT * fractions + 1e-3)
            state = replace(create_initial_state(particles, config, model), tree=trained.tree)
            state = method.run_final_pass(state)
            if any("same_as" in entry and not entry["share"] for entry in source["classes"]):
                targets = find_representative_labels(source["classes"])
                state = replace(state, estimates=state.estimates.pool_classes(targets))
            if exponent := source.get("likelihood_exponent"):
                state = replace(state, estimates=state.estimates.temper_posteriors(exponent))
            check_outlier_fraction(*inputs, state, expected_fraction=1 - fractions.sum())
            if not output.is_root:
                return {}
            write_assignments(data, output, state.estimates)
            summary = summarize_state(particles, config.pose_space, state)
            for entry, trained_entry in zip(summary["classes"], source["classes"]):
                entry["junk"] = trained_entry["junk"]
            entries = {key: summary[key] for key in ("confidence", "certainty", "classes")}
            report = output.create_report(data, **entries)
            return output.write_report(report, render_prediction_page(report))


def _read_finished_report(directory: Path) -> Report:
    """Return the report of a run whose classes can be applied to other particles."""
    report = read_report(directory)
    options = report["options"]
    if report.get("unfinished"):
        raise InputError(f"{directory}: that run has not finished; wait for it, or resume it")
    if report["job"] not in ("classify2d", "classify3d") or options["method"] != "mlf":
        raise InputError(
            f"{directory}: holds no classification of images by the method mlf; give one as --run"
        )
    if options.get("helix") or options.get("helical"):
        raise InputError(f"{directory}: holds helical classes; classify new segments from its maps")
    if options.get("expand"):
        raise InputError(
            f"{directory}: holds classes of single sites; classify new particles again"
        )
    return report


def _restore_pose_search(
    data: JobInput, config: EMConfig, model: Model, options: dict[str, Any]
) -> tuple[EMConfig, Model]:
    """Apply the run's search `options`. Particles without poses get a global search."""
    max_degrees = options.get("local_search")
    if max_degrees and not data.has_poses():
        log.info("The particles have no 3D poses, so the run's local search becomes a global one.")
        max_degrees = None
        # The trained prior describes the errors of refined origins, not those of picks.
        shift_sigma = INITIAL_SHIFT_SIGMA * data.diameter * data.particles.box_size
        model = model.replace_priors(shift_sigma=max(shift_sigma, model.priors.shift_sigma))
    relaxed_symmetry = options.get("relax_symmetry", "C1")
    return configure_pose_search(data, config, max_degrees, relaxed_symmetry), model


def _create_pose_space(data: JobInput, options: dict[str, Any]) -> PoseSpace:
    if "mirrors" in options:
        return PoseSpace2D(options["mirrors"])
    return PoseSpace3D(data.get_point_group(options["symmetry"]), tuple(options["view_tilt"]))
