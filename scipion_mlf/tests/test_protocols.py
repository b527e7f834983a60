"""Tests of the protocols, run in a Scipion project."""

import shutil
import subprocess
from importlib.util import find_spec
from pathlib import Path
from unittest import skipUnless

import mrcfile
import numpy as np
import pwem
from pwem import emlib
from pwem.emlib.image import ImageHandler
from pwem.emlib.metadata import Row
from pwem.protocols import ProtImportMask
from pyworkflow.object import Pointer, Set
from pyworkflow.protocol import MODE_RESUME
from pyworkflow.tests import BaseTest

from scipion_mlf import convert, protocols, viewers, wizards
from scipion_mlf.algorithms.imaging.masks import compute_pixel_radii
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import format_column
from scipion_mlf.protocols import (
    ProtMlfCl2D,
    ProtMlfClassify2D,
    ProtMlfClassify3D,
    ProtMlfCluster,
    ProtMlfCompare,
    ProtMlfConvert,
    ProtMlfPredict,
    ProtMlfReconstruct,
    ProtMlfStream2D,
    ProtMlfVariance,
)
from scipion_mlf.sets.inputs import write_particles

from .project import ProjectTest, continue_run, get_class_ids, list_members, set_pointer, wait_until
from .slurm import PROGRAMS, run_slurm_cluster
from .synthetic import compute_correlation, create_two_states, draw_top_views, simulate_dataset


def read_aligned_image(particle):
    """Apply a particle's transform with Xmipp; ImageHandler.convert would omit the shifts."""
    from xmipp3.convert import alignmentToRow

    row, table, image = Row(), emlib.MetaData(), emlib.Image()
    row.setValue(emlib.MDL_IMAGE, ImageHandler.locationToXmipp(particle))
    alignmentToRow(particle.getTransform(), row, pwem.ALIGN_2D)
    row_id = table.addObject()
    row.writeToMd(table, row_id)
    image.readApplyGeo(table, row_id)
    return np.array(image.getData())


class TestMlfDiscovery(BaseTest):
    def test_scipion_finds_every_protocol_viewer_and_wizard(self):
        domain = pwem.Domain
        menu_path = Path(protocols.__file__).parents[1] / "protocols.conf"
        discovered = {**domain.getProtocols(), **domain.getViewers(), **domain.getWizards()}
        for module in (protocols, viewers, wizards):
            for name in module.__all__:
                self.assertIs(discovered[name], getattr(module, name))
        for name in protocols.__all__:
            self.assertRegex(" ".join(discovered[name]().citations()), "Scheres|Hintze")
            self.assertIn(name, menu_path.read_text())


class TestMlfConvert(ProjectTest):
    def test_poses_and_ctf_survive_round_trip_through_each_format(self):
        rng = np.random.default_rng(0)
        phase_shifts = {"rlnPhaseShift": ["40"] * 50}
        dataset = simulate_dataset(
            self.data_directory, rng, create_two_states(rng), 50, **phase_shifts
        )
        input_table = ParticleTable(dataset.star)
        input_table.write_star(
            self.data_directory / "posed.star", dataset.poses, dataset.pixel_size, {}
        )
        for name in ("in.star", "in.xmd", "in.cs"):
            convert(self.data_directory / "posed.star", self.data_directory / name)
            run = self.newProtocol(ProtMlfConvert, inputFile=str(self.data_directory / name))
            self.assertTrue(self.launchProtocol(run).outputParticles.hasAlignmentProj())
            write_particles(run.outputParticles, self.data_directory / "round_trip.star")
            output_table = ParticleTable(self.data_directory / "round_trip.star")
            poses = output_table.read_poses(output_table.get_min_pixel_size())
            actual_ctf, expected_ctf = output_table.read_ctf(), input_table.read_ctf()
            np.testing.assert_allclose(poses.rotations, dataset.poses.rotations, atol=1e-4)
            np.testing.assert_allclose(poses.origins, dataset.poses.origins, atol=1e-3)
            np.testing.assert_allclose(actual_ctf.phase_terms, expected_ctf.phase_terms, 1e-4, 1e-2)


class TestMlfStream(ProjectTest):
    def test_streamed_files_are_imported_and_cleaned_across_stop_and_continue(self):
        rng = np.random.default_rng(0)
        states = [
            GaussianPhantom.create_random_molecule(rng),
            GaussianPhantom.create_random_molecule(rng),
            GaussianPhantom(np.empty((0, 3)), 0),
        ]
        dataset = simulate_dataset(
            self.data_directory, rng, states, 700, rotations=draw_top_views(rng, 700)
        )
        blocks = read_star(dataset.star)

        def write_batch(start, stop):
            rows = blocks["particles"][np.arange(start, stop)]
            write_star(self.data_directory / f"batch_{start}.star", {**blocks, "particles": rows})

        def has_particle_count(run, count):
            return len(getattr(run, "outputParticles", ())) == count or run.isFailed()

        write_batch(0, 300)
        import_run = self.newProtocol(
            ProtMlfConvert, inputFile=str(self.data_directory / "batch_*.star")
        )
        self.proj.launchProtocol(import_run)
        wait_until(self.proj, [import_run], lambda run: has_particle_count(run, 300))
        run = self.createRun(ProtMlfStream2D, import_run, firstBatch=200)
        self.proj.launchProtocol(run)
        write_batch(300, 400)
        wait_until(
            self.proj,
            [run],
            lambda run: has_particle_count(run, 400) and hasattr(run, "outputClasses"),
        )
        self.assertTrue(run.outputGoodParticles.isStreamOpen())

        self.proj.stopProtocol(run)
        write_batch(400, 700)
        (self.data_directory / "finished").touch()
        run.runMode.set(MODE_RESUME)
        self.proj.launchProtocol(run)
        wait_until(self.proj, [import_run, run])
        self.assertTrue(run.isFinished(), run.getErrorMessage())
        self.assertTrue(run.outputGoodParticles.isStreamClosed())
        good_labels = dataset.labels[
            [particle.getIndex() - 1 for particle in run.outputGoodParticles]
        ]
        self.assertLess(np.mean(good_labels == 2), 0.02)
        self.assertGreater(len(good_labels), 0.97 * np.sum(dataset.labels < 2))
        class_ids = get_class_ids(run.outputClasses)
        self.assertGreater(dataset.compute_purity(class_ids), 0.97)


class TestMlfClassify2D(ProjectTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        rng = np.random.default_rng(0)
        states = [
            GaussianPhantom.create_random_molecule(rng),
            GaussianPhantom.create_random_molecule(rng),
        ]
        views = draw_top_views(rng, 400, mirrored=True)
        cls.dataset = simulate_dataset(
            cls.data_directory, rng, states, 400, 48, snr=0.5, rotations=views
        )
        cls.import_run = cls.importParticles(cls.dataset)
        run = cls.createRun(ProtMlfClassify2D, cls.import_run, classes=2, mirrors=True)
        cls.classification_run = cls.launchProtocol(run)

    def test_classes_match_shapes_and_members_keep_their_ctf(self):
        run = self.classification_run
        members = list_members(run.outputClasses)
        self.assertGreater(self.dataset.compute_purity(get_class_ids(run.outputClasses)), 0.98)
        self.assertGreater(np.mean([p._mlfClassProbability.get() for p in members]), 0.95)
        input_defoci = [p.getCTF().getDefocusU() for p in self.import_run.outputParticles]
        self.assertEqual([p.getCTF().getDefocusU() for p in members], input_defoci)
        self.assertIn("400 particles in 2 good classes", self.classification_run.summary()[0])
        self.assertIn("2 2D classes", " ".join(self.classification_run.methods()))

    @skipUnless(find_spec("xmipp3"), "needs scipion-em-xmipp")
    def test_xmipp_reproduces_class_averages_from_output_transforms(self):
        # Without CTF correction on either side, the average is the plain mean.
        run = self.createRun(ProtMlfClassify2D, self.import_run, mirrors=True, ignoreCtf=True)
        set_pointer(run.reference, self.classification_run, "outputClasses")
        self.launchProtocol(run)
        is_inside = compute_pixel_radii(48) < 19
        for item in (run.outputClasses[1], run.outputClasses[2]):
            images_by_mirror = {False: [], True: []}
            for particle in item:
                is_mirrored = np.linalg.det(particle.getTransform().getMatrix()[:2, :2]) < 0
                images_by_mirror[is_mirrored].append(read_aligned_image(particle))
            average = ImageHandler().read(item.getRepresentative()).getData()
            for images in images_by_mirror.values():
                self.assertGreater(len(images), 50)
                self.assertGreater(
                    compute_correlation(np.mean(images, 0)[is_inside], average[is_inside]), 0.97
                )

    @skipUnless(find_spec("relion"), "needs scipion-em-relion")
    def test_relion_plugin_exports_poses_of_relion_output(self):
        from relion.convert import writeSetOfParticles

        particles, pixel_size = (
            self.classification_run.outputRelionParticles,
            self.dataset.pixel_size,
        )
        self.assertEqual(
            particles.getIdSet(), self.classification_run.outputGoodParticles.getIdSet()
        )
        writeSetOfParticles(particles, str(path := self.data_directory / "exported.star"))
        actual = ParticleTable(path).read_poses(pixel_size)
        expected = ParticleTable(
            self.classification_run.getResultsDirectory() / "particles.star"
        ).read_poses(pixel_size)
        expected = expected[np.array(sorted(particles.getIdSet())) - 1]
        np.testing.assert_allclose(actual.origins, expected.origins, atol=1e-3)
        np.testing.assert_allclose(actual.rotations, expected.rotations, atol=1e-3)

    def test_spider_images_without_ctf_are_classified(self):
        stack = self.data_directory / "particles.stk"
        ImageHandler().convertStack(str(self.dataset.star.with_suffix(".mrcs")), str(stack))

        def use_spider_stack_without_ctf(particle):
            particle.setFileName(str(stack))
            particle.setCTF(None)

        import_run = self.importParticles(self.dataset, use_spider_stack_without_ctf)
        run = self.createRun(ProtMlfClassify2D, import_run, mirrors=True)
        set_pointer(run.reference, self.classification_run, "outputClasses")
        self.launchProtocol(run)
        class_ids = get_class_ids(run.outputClasses)
        self.assertGreater(self.dataset.compute_purity(class_ids), 0.95)
        self.assertIn("no CTF", " ".join(run.summary()))

    def test_validation_errors_name_the_field(self):
        for values, expected_message in (
            ({"diameter": 900}, "diameter of 900"),
            ({"classes": 500}, "too few"),
            ({"iterations": 0}, "Maximum iterations"),
            ({"classes": "3.5"}, "Number of classes is 3.5"),
        ):
            run = self.createRun(ProtMlfClassify2D, self.import_run, **values)
            self.assertIn(expected_message, " ".join(run.validate()))
        self.assertTrue(self.createRun(ProtMlfReconstruct, self.import_run).validate())

    def test_published_method_runs_and_ignores_hidden_fields(self):
        run = self.createRun(
            ProtMlfClassify2D, self.import_run, method=1, prefilterSnr=3, mirrors=True
        )
        set_pointer(run.reference, self.classification_run, "outputAverages")
        class_ids = get_class_ids(self.launchProtocol(run).outputClasses)
        self.assertGreater(self.dataset.compute_purity(class_ids), 0.98)
        self.assertIn("defocus groups", " ".join(run.methods()))

    def test_two_mpi_ranks_under_slurm_give_identical_classes(self):
        if (
            self.classification_run.getHostConfig().getQueueSystem().getName()
            != "Slurm for scipion-mlf"
        ):
            self.skipTest("needs the hosts.conf of the manual")
        if not all(map(shutil.which, PROGRAMS)):
            self.skipTest(f"needs {', '.join(PROGRAMS)}")
        run = self.createRun(ProtMlfClassify2D, self.import_run, classes=2, mirrors=True)
        run.numberOfThreads.set(1)
        run.numberOfMpi.set(2)
        run.scratch.set(str(self.data_directory / "fast disk"))
        run._useQueue.set(True)
        run.setQueueParams(["main", {"JOB_TIME": "1", "JOB_MEMORY": "2000"}])
        with run_slurm_cluster():
            self.proj.launchProtocol(run)
            job = subprocess.getoutput("scontrol show job")
            wait_until(self.proj, [run])
        self.assertIn("NumTasks=2 CPUs/Task=1", job)
        self.assertIn("2 ranks", Path(run.getStdoutLog()).read_text())
        self.assertTrue((self.data_directory / "fast disk").is_dir())
        self.assertEqual(run.getReport()["classes"], self.classification_run.getReport()["classes"])

    def test_cl2d_separates_shapes_and_its_cores_keep_their_alignment(self):
        purities = []
        for seed in range(3):
            run = self.createRun(ProtMlfCl2D, self.import_run, classes=2, mirrors=True, seed=seed)
            self.assertEqual(self.launchProtocol(run).getReport()["options"]["seed"], seed)
            purities.append(self.dataset.compute_purity(get_class_ids(run.outputClasses)))
        self.assertGreater(np.median(purities), 0.95, purities)
        self.assertGreater(min(purities), 0.93, purities)
        self.assertEqual(len(run.outputCoreParticles), run.getReport()["in_cores"])
        core = run.outputCoreParticles.getFirstItem()
        member = list_members(run.outputClasses)[core.getObjId() - 1]
        np.testing.assert_array_equal(
            core.getTransform().getMatrix(), member.getTransform().getMatrix()
        )

    def test_volumes_are_clustered(self):
        rng = np.random.default_rng(0)
        for index in range(12):
            volume = self.dataset.render_volume(index % 2)
            noisy_volume = volume + rng.normal(0, volume.std(), volume.shape)
            write_mrc(
                self.data_directory / f"volume_{index:02d}.mrc",
                noisy_volume,
                self.dataset.pixel_size,
            )
        volume_import = self.importVolume(
            self.data_directory / "volume_*.mrc", self.dataset.pixel_size
        )
        run = self.createRun(ProtMlfCluster, volume_import, "outputVolumes", classes=2)
        class_ids = get_class_ids(self.launchProtocol(run).outputClasses).tolist()
        self.assertEqual(class_ids, [class_ids[0], 3 - class_ids[0]] * 6)
        self.assertEqual(run.outputAverages.getFirstItem().getDim(), volume.shape)

    def test_failed_run_shows_error_message_of_job(self):
        images = mrcfile.read(self.dataset.star.with_suffix(".mrcs"))
        images[6] = 0
        write_mrc(self.data_directory / "blank.mrcs", images, self.dataset.pixel_size)
        import_run = self.importParticles(
            self.dataset,
            lambda particle: particle.setFileName(str(self.data_directory / "blank.mrcs")),
        )
        run = self.createRun(ProtMlfClassify2D, import_run, classes=2)
        self.proj.launchProtocol(run, wait=True)
        self.assertIn("(row 7) is blank", run.getErrorMessage())


class TestMlfClassify3D(ProjectTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        rng = np.random.default_rng(1)
        cls.dataset = simulate_dataset(cls.data_directory, rng, create_two_states(rng))
        cls.import_run = cls.importParticles(cls.dataset)
        # The reference has a larger box, and a wrong header pixel size that the import overrides.
        padded_volume = np.pad(cls.dataset.render_volume(), 4)
        write_mrc(cls.data_directory / "padded.mrc", padded_volume, 3.0)
        cls.volume_import = cls.importVolume(
            cls.data_directory / "padded.mrc", cls.dataset.pixel_size
        )

    def create_classify3d(self, **values):
        run = self.createRun(ProtMlfClassify3D, self.import_run, **values)
        set_pointer(run.reference, self.volume_import, "outputVolume")
        return run

    def test_states_are_separated_and_class_subset_reconstructs_class_map(self):
        sphere = np.linalg.norm(np.indices((32,) * 3) - 16, axis=0) < 14
        write_mrc(self.data_directory / "mask.mrc", sphere, self.dataset.pixel_size)
        mask = self.newProtocol(
            ProtImportMask,
            maskPath=str(self.data_directory / "mask.mrc"),
            samplingRate=self.dataset.pixel_size,
        )
        run = self.create_classify3d(classes=2)
        set_pointer(run.mask, self.launchProtocol(mask), "outputMask")
        self.launchProtocol(run)
        members = list_members(run.outputClasses)
        self.assertGreater(self.dataset.compute_purity(get_class_ids(run.outputClasses)), 0.95)
        rotations = np.array([p.getTransform().getMatrix()[:3, :3] for p in members])
        self.assertLess(np.median(self.dataset.compute_angular_errors(rotations)), 5)
        self.assertEqual(run.outputVolumes.getSize(), 2)
        for volume in run.outputBestVolume, run.outputVolumes[1]:
            np.testing.assert_allclose(
                volume.getOrigin().getShifts(), -16 * self.dataset.pixel_size
            )

        reconstruction_run = self.launchProtocol(
            self.createRun(ProtMlfReconstruct, self.createSubset(run, 2))
        )
        class_map = mrcfile.read(run.outputVolumes[2].getFileName())
        self.assertGreater(
            compute_correlation(
                mrcfile.read(reconstruction_run.outputVolume.getFileName()), class_map
            ),
            0.98,
        )
        self.assertFalse(reconstruction_run.outputVolume.hasHalfMaps())

        seeded_run = self.create_classify3d()
        set_pointer(seeded_run.reference, run, "outputVolumes")
        self.launchProtocol(seeded_run)
        is_same_class = get_class_ids(run.outputClasses) == get_class_ids(seeded_run.outputClasses)
        self.assertGreater(np.mean(is_same_class), 0.93)

    def test_continue_resumes_iterations_and_restarts_for_changed_class_count(self):
        run = self.launchProtocol(self.create_classify3d(classes=2, iterations=3))
        self.assertIn("before converging", " ".join(run.summary()))
        run.iterations.set(100)
        self.assertTrue(continue_run(self.proj, run).getReport()["converged"])
        self.assertIn("Resuming after iteration 3", Path(run.getStdoutLog()).read_text())
        self.assertEqual(len(list_members(run.outputClasses)), 600)

        run.classes.set(1)
        self.assertIn("in 2 good classes", run.summary()[0])
        self.assertEqual(len(continue_run(self.proj, run).getReport()["classes"]), 1)
        self.assertEqual([item.getSize() for item in run.outputClasses], [600])

    def test_stopped_run_continues_to_result_of_uninterrupted_run(self):
        uninterrupted_run = self.launchProtocol(self.create_classify3d())
        run = self.create_classify3d()
        self.proj.launchProtocol(run)
        wait_until(self.proj, [run], lambda run: run.getReport())
        self.proj.stopProtocol(run)
        self.assertIn("So far", run.summary()[0])
        self.assertEqual(
            continue_run(self.proj, run).getReport()["classes"],
            uninterrupted_run.getReport()["classes"],
        )
        self.assertIn("Resuming", Path(run.getStdoutLog()).read_text())


class TestMlfOutputs(ProjectTest):
    """The data set has two states and pure noise, in two optics groups and two half sets."""

    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        rng = np.random.default_rng(2)
        states = [*create_two_states(rng), GaussianPhantom(np.empty((0, 3)), 0)]
        cls.dataset = simulate_dataset(
            cls.data_directory, rng, states, 900, snr=0.2, shares=[0.55, 0.3, 0.15]
        )

        blocks, ids = read_star(cls.dataset.star), np.arange(900) + 1
        blocks["optics"] = blocks["optics"][np.zeros(2, int)]
        # The images are simulated at 300 kV, so the second group differs only slightly.
        blocks["optics"].columns.update(
            rlnOpticsGroup=["1", "2"], rlnOpticsGroupName=["a", "b"], rlnVoltage=["300", "301"]
        )
        blocks["particles"].columns.update(
            rlnRandomSubset=format_column(1 + ids % 2, "d"),
            rlnOpticsGroup=format_column(1 + (ids > 300), "d"),
        )
        write_star(path := cls.data_directory / "groups.star", blocks)
        cls.import_run = cls.launchProtocol(cls.newProtocol(ProtMlfConvert, inputFile=str(path)))
        volume = cls.importVolume(cls.dataset.reference, cls.dataset.pixel_size)
        cls.classification_run = cls.createRun(
            ProtMlfClassify3D, cls.import_run, leastProbability=0.99
        )
        set_pointer(cls.classification_run.reference, volume, "outputVolume")
        cls.launchProtocol(cls.classification_run)

    def get_true_labels(self, particles):
        return self.dataset.labels[[particle.getObjId() - 1 for particle in particles]]

    def test_outputs_contain_good_confident_and_best_class_particles(self):
        run = self.classification_run
        members = list_members(run.outputClasses)
        self.assertEqual([item._mlfJunk.get() for item in run.outputClasses], [False, False, True])
        self.assertLess(np.mean(self.get_true_labels(run.outputGoodParticles) == 2), 0.01)
        self.assertGreater(np.mean(self.get_true_labels(run.outputBestParticles) == 0), 0.95)
        confident = [
            p for p in members if p.getClassId() < 3 and p._mlfClassProbability.get() >= 0.99
        ]
        self.assertEqual(
            [p.getObjDict() for p in confident], [p.getObjDict() for p in run.outputSureParticles]
        )
        self.assertLess(len(confident), run.outputGoodParticles.getSize())
        self.assertTrue(run.outputGoodParticles.hasAlignmentProj())
        best_map = mrcfile.read(run.outputBestVolume.getFileName())
        major_correlation, minor_correlation = (
            compute_correlation(best_map, self.dataset.render_volume(state)) for state in (0, 1)
        )
        self.assertGreater(major_correlation, max(minor_correlation, 0.85))
        self.assertEqual(run.outputVolumes.getSize(), 2)
        for curve, item in zip(run.outputFSCs, run.outputClasses):
            self.assertAlmostEqual(
                float(curve.calculateResolution()), item._mlfResolution.get(), delta=3
            )

    @skipUnless(find_spec("relion"), "needs scipion-em-relion")
    def test_relion_plugin_exports_poses_optics_groups_and_half_sets(self):
        from relion.convert import writeSetOfParticles

        particles = self.createSubset(self.classification_run, 1, 2).outputParticles
        writeSetOfParticles(particles, str(self.data_directory / "exported.star"))
        write_particles(particles, self.data_directory / "converted.star")
        relion_table, converted_table = (
            ParticleTable(self.data_directory / f"{name}.star")
            for name in ("exported", "converted")
        )
        ids = relion_table.columns.parse_numbers("rlnImageId").astype(int)
        expected_poses = ParticleTable(
            self.classification_run.getResultsDirectory() / "particles.star"
        ).read_poses(self.dataset.pixel_size)
        for table in (relion_table, converted_table):
            poses = table.read_poses(self.dataset.pixel_size)
            np.testing.assert_allclose(
                poses.rotations, expected_poses.rotations[ids - 1], atol=1e-3
            )
            np.testing.assert_allclose(poses.origins, expected_poses.origins[ids - 1], atol=1e-3)
            np.testing.assert_array_equal(table.read_half_sets(), ids % 2)
            np.testing.assert_array_equal(
                table.columns.parse_numbers("rlnVoltage"), 300 + (ids > 300)
            )

    def test_run_focused_by_variance_agrees_with_unfocused_run(self):
        variance_run = self.createRun(
            ProtMlfVariance,
            self.classification_run,
            "outputGoodParticles",
            method=1,
            keepResamples=True,
        )
        self.assertIn("Peak at", self.launchProtocol(variance_run).summary()[0])
        self.assertEqual(len(variance_run.outputEigenvolumes), 3)
        focused_run = self.createRun(
            ProtMlfClassify3D, self.classification_run, "outputGoodParticles", keepPoses=True
        )
        set_pointer(focused_run.focus, variance_run, "outputFocus")
        self.launchProtocol(focused_run)
        comparison_run = self.newProtocol(ProtMlfCompare)
        for run in (self.classification_run, focused_run):
            comparison_run.inputClasses.append(Pointer(run, extended="outputClasses"))
        consensus_classes = [
            item
            for item in self.launchProtocol(comparison_run).outputClasses.iterItems()
            if item.isEnabled()
        ]
        self.assertEqual(len(consensus_classes), 2)
        self.assertGreater(comparison_run.getReport()["pairs"][0]["agreement"], 0.95)
        self.assertGreater(
            np.mean(self.get_true_labels(comparison_run.outputClasses[1]) == 0), 0.97
        )

    def test_streamed_particles_are_predicted_incrementally(self):
        new_dataset = simulate_dataset(
            self.data_directory / "new", np.random.default_rng(3), self.dataset.states, 300, snr=0.2
        )
        import_run = self.importParticles(new_dataset)
        stream = import_run.outputParticles
        second_batch = [particle.clone() for particle in stream][120:]
        for particle in second_batch:
            stream._getMapper().delete(particle)
        stream.setStreamState(Set.STREAM_OPEN)
        stream.write()
        run = self.newProtocol(ProtMlfPredict)
        set_pointer(run.inputParticles, import_run, "outputParticles")
        set_pointer(run.inputClasses, self.classification_run, "outputClasses")
        self.proj.launchProtocol(run)
        wait_until(self.proj, [run], lambda run: hasattr(run, "outputParticles") or run.isFailed())
        self.assertEqual(run.outputParticles.getSize(), 120)
        self.assertTrue(run.outputGoodParticles.isStreamOpen())

        stream.enableAppend()
        for particle in second_batch:
            stream.append(particle)
        stream.setStreamState(Set.STREAM_CLOSED)
        stream.write()
        wait_until(self.proj, [run])
        self.assertTrue(run.isFinished(), run.getErrorMessage())
        best_class = self.classification_run.getReport()["best"]
        class_ids = get_class_ids(run.outputClasses)
        self.assertGreater(
            np.mean(class_ids == np.array([best_class, 3 - best_class, 3])[new_dataset.labels]),
            0.93,
        )
        self.assertEqual(run.outputGoodParticles.getSize(), np.sum(class_ids < 3))
        self.assertTrue(run.outputGoodParticles.isStreamClosed())

    def test_run_without_good_class_fails_and_aborts_dependent_runs(self):
        noise_dataset = simulate_dataset(
            self.data_directory / "noise",
            np.random.default_rng(4),
            self.dataset.states,
            300,
            snr=1e-9,
        )
        first_run = self.createRun(ProtMlfClassify2D, self.importParticles(noise_dataset))
        self.proj.saveProtocol(first_run)
        runs = [first_run]
        for _ in range(2):
            runs.append(self.createRun(ProtMlfClassify2D, runs[-1], "outputGoodParticles"))
            self.proj.saveProtocol(runs[-1])
            self.proj.scheduleProtocol(runs[-1])
        self.proj.launchProtocol(first_run, wait=True)
        self.assertIn("No class is good", first_run.getErrorMessage())
        self.assertEqual(len(list_members(first_run.outputClasses)), 300)
        statuses = [self.proj.getProtocol(run.getObjId()).getStatus() for run in runs[1:]]
        self.assertEqual(statuses, ["aborted"] * 2)
