"""Tests of the workflow templates, started by `scipion template` without a display."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import skipUnless

import mrcfile
import numpy as np
from pyworkflow.project import Manager

import scipion_mlf
from scipion_mlf.algorithms.analysis.partition_metrics import (
    compute_contingency_table,
    compute_matched_accuracy,
)
from scipion_mlf.algorithms.imaging.masks import compute_pixel_radii
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.jobs import demo
from scipion_mlf.protocols import ProtMlfPostprocess, ProtMlfSelect
from scipion_mlf.viewers import MlfRefinementViewer

from .project import ProjectTest, list_members, run_to_completion, set_pointer, wait_until
from .synthetic import compute_correlation, create_two_states, simulate_dataset

TEMPLATE_DIRECTORY = Path(scipion_mlf.__file__).parent / "templates"


@skipUnless(find_spec("scipion"), "needs scipion-app")
class TestMlfTemplates(ProjectTest):
    """The workflows run concurrently, because each mostly waits for Scipion's scheduler."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        rng = np.random.default_rng(0)
        states = [*create_two_states(rng), GaussianPhantom(np.empty((0, 3)), 0)]
        cls.dataset = dataset = simulate_dataset(
            cls.data_directory, rng, states, 900, shares=[0.5, 0.35, 0.15]
        )
        ParticleTable(dataset.star).write_star(
            cls.data_directory / "posed.star", dataset.poses, dataset.pixel_size, {}
        )
        reference_fields = [
            f"reference={dataset.reference}",
            f"voxel={dataset.pixel_size}",
            "symmetry=C1",
        ]
        fields = {
            "demo": [],
            "picks_to_refined_maps": [f"particles={dataset.star}", *reference_fields],
            "variance_and_focus": [f"particles={cls.data_directory / 'posed.star'}"],
        }
        environment = {name: value for name, value in os.environ.items() if name != "DISPLAY"}
        processes = []
        for name, field_values in fields.items():
            if Manager().hasProject(f"mlf_{name}"):
                Manager().deleteProject(f"mlf_{name}")
            arguments = [
                "template",
                TEMPLATE_DIRECTORY / f"{name}.json.template",
                f"project_name=mlf_{name}",
            ]
            command = [sys.executable, "-m", "scipion", *arguments, "--nogui", *field_values]
            processes.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE))
        # The command exits before its scheduler, and Scipion marks a run as failed if it is polled
        # before it is scheduled. The pipe closes only when the scheduler has also exited.
        for process in processes:
            stdout, _ = process.communicate(timeout=600)
            assert process.returncode == 0, stdout

    def wait_for_runs(self, name):
        """Return the project of a template, and its runs once they have all finished."""
        project = Manager().loadProject(f"mlf_{name}")
        runs = sorted(project.getRuns(), key=lambda run: run.getObjId())
        wait_until(project, runs, lambda run: run.isFinished() or run.isFailed())
        self.assertEqual([run.getErrorMessage() for run in runs if run.isFailed()], [])
        return project, runs

    def wait_for_final_classes(self, name):
        """Return the class ids and the stack indices of the last classification's particles."""
        runs = [run for run in self.wait_for_runs(name)[1] if hasattr(run, "outputClasses")]
        self.assertEqual(runs[-1].outputVolumes.getSize(), 2)
        members = list_members(runs[-1].outputClasses)
        return np.array([(p.getClassId(), p.getIndex() - 1) for p in members]).T

    def test_demo_template_recovers_states(self):
        classes, stack_indices = self.wait_for_final_classes("demo")
        true_labels = demo.simulate_dataset(self.data_directory / "demo", 0)[stack_indices]
        self.assertGreater(np.mean(classes - 1 == true_labels), 0.95)

    def test_cleaning_template_removes_noise_images_and_recovers_states(self):
        classes, stack_indices = self.wait_for_final_classes("picks_to_refined_maps")
        true_labels = self.dataset.labels[stack_indices]
        self.assertLess(np.mean(true_labels == 2), 0.01)
        self.assertGreater(len(stack_indices), 0.95 * np.sum(self.dataset.labels < 2))
        self.assertGreater(
            compute_matched_accuracy(compute_contingency_table(classes, true_labels)), 0.95
        )

    def test_cleaning_template_is_the_start_of_the_refining_one(self):
        cleaning, refining = (
            (TEMPLATE_DIRECTORY / f"{name}.json.template").read_text("utf-8").partition("\n")[2]
            for name in ("clean_and_classify", "picks_to_refined_maps")
        )
        self.assertTrue(refining.startswith(cleaning.rstrip("\n]")))

    def test_refining_template_gives_each_state_a_map_with_half_maps(self):
        project, (*_, classification, refinement) = self.wait_for_runs("picks_to_refined_maps")
        states = set()
        for volume in refinement.outputVolumes:
            values = mrcfile.read(volume.getFileName()) * (compute_pixel_radii(32, 3) < 14)
            correlations = [
                compute_correlation(values, self.dataset.render_volume(n)) for n in (0, 1)
            ]
            self.assertGreater(max(correlations), 0.9)
            self.assertEqual(len(volume.getHalfMaps(asList=True)), 2)
            states.add(np.argmax(correlations))
        self.assertEqual(states, {0, 1})
        particles = refinement.outputParticles
        self.assertEqual(particles.getSize(), classification.outputGoodParticles.getSize())
        self.assertEqual({particle._rlnRandomSubset.get() for particle in particles}, {1, 2})
        self.assertIn("C1 symmetry", " ".join(refinement.methods()))
        self.assertIn("independent half sets", " ".join(refinement.methods()))

        postprocessing = project.newProtocol(ProtMlfPostprocess, numberOfThreads=1)
        set_pointer(postprocessing.inputVolume, refinement, "outputVolume")
        set_pointer(postprocessing.mask, refinement, "outputMask")
        run_to_completion(project, postprocessing)
        self.assertEqual(
            postprocessing.getReport()["resolution"], refinement.getReport()["resolution"]
        )
        self.assertEqual(postprocessing.outputFSCs.getSize(), 4)
        for run in refinement, postprocessing:
            panels = MlfRefinementViewer(project=project, protocol=run)._get_panels()
            for label in set(panels) - {"Maps in ChimeraX"}:
                self.assertTrue(panels[label](run.getResultsDirectory(), run.getReport()).axes)

        selection = project.newProtocol(ProtMlfSelect, fromClass="2", minProbability=0.99)
        set_pointer(selection.inputClasses, classification, "outputClasses")
        run_to_completion(project, selection)
        expected = [
            particle.getObjId()
            for particle in classification.outputClasses[2]
            if particle._mlfClassProbability.get() >= 0.99
        ]
        self.assertEqual(selection.outputParticles.getIdSet(), set(expected))

    def test_variance_template_recovers_states(self):
        classes, stack_indices = self.wait_for_final_classes("variance_and_focus")
        self.assertGreater(
            compute_matched_accuracy(
                compute_contingency_table(classes, self.dataset.labels[stack_indices])
            ),
            0.95,
        )
