"""The protocols still offer what they did in release 1353bf2, and its projects still work.

released/project.tar.xz is a project that the release made: an import of 60 simulated particles and
their 2D classification, limited to three iterations. Its paths were then made relative, its logs
emptied and its report.html deleted.
"""

import json
import shutil
from pathlib import Path

import numpy as np
from pyworkflow.project import Manager
from pyworkflow.tests import BaseTest

from scipion_mlf.protocols import ProtMlfClassify3D, ProtMlfConvert

from .project import ProjectTest, continue_run, set_pointer
from .released_protocols import describe_protocol, describe_stored_attributes
from .snapshots import extract_archive, find_regressions
from .synthetic import create_two_states, simulate_dataset

RELEASED_DIRECTORY = Path(__file__).parent / "released"
SNAPSHOT = json.loads((RELEASED_DIRECTORY / "protocols.json").read_text(encoding="utf-8"))
# This field now takes "auto" as well as a number; the changelog has the upgrade step.
SNAPSHOT["protocols"]["ProtMlfCovariance"]["parameters"]["components"].update(
    type="StringParam", default="auto"
)


def get_partition(classes):
    return {frozenset(class_item.getIdSet()) for class_item in classes}


class TestMlfReleasedProject(BaseTest):
    def setUp(self):
        manager, name = Manager(), f"mlf_{self._testMethodName}"
        shutil.rmtree(manager.getProjectPath(name), ignore_errors=True)
        extract_archive(RELEASED_DIRECTORY / "project.tar.xz", manager.getProjectPath(name))
        self.project = manager.loadProject(name)
        self.addCleanup(self.project.closeMapper)
        runs = sorted(self.project.getRuns(), key=lambda run: run.getObjId())
        self.import_run, self.classification_run = runs

    def test_protocols_keep_their_parameters_outputs_steps_and_directories(self):
        actual = {
            name: describe_protocol(name, self.import_run, self.classification_run)
            for name in SNAPSHOT["protocols"]
        }
        self.assertEqual(find_regressions(SNAPSHOT["protocols"], actual), [])

    def test_project_opens_with_its_summary_and_outputs(self):
        run = self.classification_run
        self.assertIsInstance(self.import_run, ProtMlfConvert)
        self.assertTrue(self.import_run.isFinished() and run.isFinished())
        parents = self.project.getRunsGraph().getNode(run.strId()).getParents()
        self.assertEqual([node.getName() for node in parents], [self.import_run.strId()])
        self.assertIn("60 particles in 2 good classes", run.summary()[0])
        self.assertIn("60 particles", " ".join(run.methods()))
        self.assertEqual(run.inputParticles.get().getSize(), 60)
        self.assertEqual([item.getSize() for item in run.outputClasses], [30, 30])
        for images in run.outputGoodParticles, run.outputAverages:
            self.assertEqual(images.getFirstItem().getDim()[:2], (20, 20))

    def test_stored_run_has_gpu_off_and_keeps_its_directory_with_gpu_on(self):
        run = self.classification_run
        self.assertEqual((run.usesGpu(), run.gpuList.get(), run.getGpuList()), (False, "0", []))
        run.useGpu.set(True)
        self.project._storeProtocol(run)
        run = Manager().loadProject(self.project.getShortName()).getProtocol(run.getObjId())
        self.addCleanup(run.getProject().closeMapper)
        self.assertEqual(run.getOptions().gpu, (0,))
        self.assertEqual(run._getOutputDirectory(60), run.getResultsDirectory())

    def test_classification_continues_in_its_directory(self):
        run = self.classification_run
        expected_directory = run.resultsFolder.get()
        expected_partition = get_partition(run.outputClasses)
        run.iterations.set(5)
        continue_run(self.project, run)
        self.assertEqual(run.resultsFolder.get(), expected_directory)
        self.assertGreater(len(run.getReport()["iterations"]), 3)
        self.assertIn("after iteration 3", Path(run.getStdoutLog()).read_text())
        self.assertEqual(get_partition(run.outputClasses), expected_partition)
        actual = describe_stored_attributes(run)
        self.assertEqual(find_regressions(SNAPSHOT["stored attributes"], actual), [])


class TestMlfMirroredOutput(ProjectTest):
    def test_mirrored_maps_are_published_if_the_job_wrote_them(self):
        """An ab initio run is slow, so the file that it would write is added to a short run."""
        rng = np.random.default_rng(0)
        dataset = simulate_dataset(
            self.data_directory, rng, create_two_states(rng)[:1], 100, 20, snr=2
        )
        import_run = self.importParticles(dataset, with_poses=True)
        run = self.newProtocol(
            ProtMlfClassify3D, keepPoses=True, classes=1, iterations=2, diameter=160
        )
        set_pointer(run.inputParticles, import_run, "outputParticles")
        self.assertFalse(hasattr(self.launchProtocol(run), "outputMirrored"))

        mirrored_path = Path(run.resultsFolder.get(), "mirrored_001.mrc")
        shutil.copy(run.outputBestVolume.getFileName(), mirrored_path)
        run.leastProbability.set(0.5)  # This repeats only the output step.
        continue_run(self.proj, run)
        file_names = [volume.getFileName() for volume in run.outputMirrored]
        self.assertEqual(file_names, [str(mirrored_path)])
        self.assertEqual(run.outputMirrored.getSamplingRate(), run.outputVolumes.getSamplingRate())
