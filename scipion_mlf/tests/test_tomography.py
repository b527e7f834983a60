"""Tests of the protocols on subtomograms, tilt pairs and helical segments."""

from importlib.util import find_spec
from unittest import skipUnless

import numpy as np
from pwem.objects import Particle, SetOfClasses2D, SetOfParticles, Transform
from pwem.objects.data_tiltpairs import (
    Angles,
    CoordinatesTiltPair,
    ParticlesTiltPair,
    SetOfAngles,
    TiltPair,
)

from scipion_mlf.algorithms.analysis.partition_metrics import (
    compute_contingency_table,
    compute_matched_accuracy,
)
from scipion_mlf.algorithms.imaging.poses import (
    Poses,
    create_in_plane_rotations,
    draw_random_rotations,
)
from scipion_mlf.algorithms.methods.conical_tilt import compute_tilted_rotations
from scipion_mlf.protocols import ProtMlfClassify2D, ProtMlfConicalTilt, ProtMlfSubtomograms
from scipion_mlf.sets.transforms import convert_matrices_to_poses, convert_poses_to_matrices

from .project import ProjectTest, get_class_ids, list_members, set_pointer
from .synthetic import create_two_states, simulate_dataset, simulate_segments, simulate_subtomograms


class TestMlfTomography(ProjectTest):
    @skipUnless(find_spec("tomo"), "needs scipion-em-tomo")
    def test_subtomograms_pass_tilt_range_and_receive_classes_and_poses(self):
        from tomo.objects import SetOfClassesSubTomograms, SetOfSubTomograms
        from tomo.protocols import ProtImportSubTomograms

        rng = np.random.default_rng(0)
        dataset = simulate_subtomograms(
            self.data_directory / "volumes", rng, create_two_states(rng), 32, (-45, 45)
        )
        import_run = self.newProtocol(
            ProtImportSubTomograms,
            filesPath=str(dataset.star.parent),
            filesPattern="volume_*.mrc",
            samplingRate=dataset.pixel_size,
            acquisitionAngleMin=-45,
            acquisitionAngleMax=45,
        )
        run = self.createRun(
            ProtMlfSubtomograms, self.launchProtocol(import_run), "outputSubTomograms", classes="2"
        )
        set_pointer(
            run.reference, self.importVolume(dataset.reference, dataset.pixel_size), "outputVolume"
        )
        self.launchProtocol(run)
        self.assertIn(
            "mlfTiltMax", (run.getResultsDirectory() / "input/particles.star").read_text()
        )
        self.assertIsInstance(run.outputClasses, SetOfClassesSubTomograms)
        self.assertIsInstance(run.outputGoodParticles, SetOfSubTomograms)
        members = sorted(list_members(run.outputClasses), key=lambda item: item.getBaseName())
        self.assertEqual(
            dataset.compute_purity(np.array([item.getClassId() for item in members])), 1
        )
        poses = convert_matrices_to_poses(
            np.array([item.getTransform().getMatrix() for item in members]), 3
        )
        self.assertLess(dataset.compute_angular_errors(poses.rotations).max(), 8)
        self.assertLess(np.abs(poses.origins - dataset.poses.origins).max(), 1)

    def test_conical_tilt_maps_are_classified_by_state(self):
        rng = np.random.default_rng(0)
        class_indices = np.arange(600) // 50
        psi = create_in_plane_rotations(rng.uniform(0, 360, 600))
        angles = np.tile([70.0, 80, 55], (600, 1))  # untilted axis, tilted axis, tilt
        rotations = draw_random_rotations(rng, 12)[class_indices] @ compute_tilted_rotations(
            psi, angles[:, 2], angles[:, :2]
        )
        dataset = simulate_dataset(
            self.data_directory / "pairs",
            rng,
            create_two_states(rng),
            600,
            32,
            1,
            rotations,
            class_indices % 2,
        )
        import_run = self.importParticles(dataset, lambda particle: particle.setMicId(1))
        # The protocol reads only the ids of the untilted particles, so one set serves as both.
        images = import_run.outputParticles
        directory = import_run._getPath()
        angle_set = SetOfAngles.create(directory)
        coordinates = CoordinatesTiltPair.create(directory)
        angle_set.append(Angles(objId=1))
        (micrograph_angles := angle_set[1]).setAngles(*angles[0])
        angle_set.update(micrograph_angles)
        angle_set.write()
        coordinates.setAngles(angle_set)
        pairs = ParticlesTiltPair.create(directory)
        classes = SetOfClasses2D.create(directory)
        for set_particles in pairs.setUntilted, pairs.setTilted:
            set_particles(copy := SetOfParticles(filename=images.getFileName()))
            copy.loadAllProperties()
        pairs.setCoordsPair(coordinates)
        pairs.append(TiltPair(Particle(), Particle()))
        matrices = convert_poses_to_matrices(Poses(psi, np.zeros((600, 2))))

        def assign_class_and_pose(particle, _):
            particle.setClassId(int(class_indices[particle.getIndex() - 1]) + 1)
            particle.setTransform(Transform(matrices[particle.getIndex() - 1]))

        classes.setImages(images)
        classes.classifyItems(updateItemCallback=assign_class_and_pose)
        import_run._defineOutputs(
            outputCoordinates=coordinates, outputPairs=pairs, outputClasses=classes
        )
        self.proj._storeProtocol(import_run)
        tilt_run = self.createRun(ProtMlfConicalTilt, import_run, "outputPairs")
        set_pointer(tilt_run.inputClasses, import_run, "outputClasses")
        self.launchProtocol(tilt_run)
        run = self.createRun(ProtMlfSubtomograms, tilt_run, "outputVolumes", classes="2")
        set_pointer(
            run.reference, self.importVolume(dataset.reference, dataset.pixel_size), "outputVolume"
        )
        self.launchProtocol(run)
        self.assertIn("cone", (run.getResultsDirectory() / "input/particles.star").read_text())
        class_ids = get_class_ids(run.outputClasses)
        self.assertEqual(
            compute_matched_accuracy(compute_contingency_table(class_ids, np.arange(12) % 2)), 1
        )

    def test_helical_columns_are_read_from_star_file(self):
        dataset = simulate_segments(
            self.data_directory / "segments", np.random.default_rng(0), [65]
        )

        def remove_helical_columns(particle):
            del particle._rlnHelicalTubeID, particle._rlnAnglePsiPrior

        options = {
            "helical": True,
            "helicalTable": str(dataset.star),
            "classes": "3",
            "diameter": 95,
        }
        import_run = self.importParticles(dataset, remove_helical_columns)
        run = self.launchProtocol(self.createRun(ProtMlfClassify2D, import_run, **options))
        members = list_members(run.outputClasses)
        self.assertEqual([item._rlnHelicalTubeID.get() for item in members[::10]], [*range(1, 25)])
        polarities = np.array([int(item._mlfPolarity.get() > 0) for item in members])
        self.assertGreater(
            compute_matched_accuracy(compute_contingency_table(polarities, dataset.is_reversed)),
            0.9,
        )
