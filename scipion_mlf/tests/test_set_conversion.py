"""The converters between sets and tables, checked against RELION's and Xmipp's plugins."""

import shutil
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from tempfile import mkdtemp
from unittest import skipUnless

import mrcfile
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from pwem.constants import ALIGN_2D, ALIGN_PROJ
from pwem.objects import SetOfClasses2D, SetOfParticles, Transform, Volume
from pwem.protocols import ProtUnionSet
from pyworkflow.object import Float, Integer, Pointer

from scipion_mlf import InputError
from scipion_mlf.algorithms.imaging.simulation import GaussianPhantom
from scipion_mlf.io.alignments import format_pose_columns
from scipion_mlf.io.labels import ANGLES, ORIGINS
from scipion_mlf.io.mrc import write_mrc
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import Table, format_column
from scipion_mlf.sets.geometry import add_helical_columns
from scipion_mlf.sets.inputs import write_classes, write_examples, write_image, write_particles
from scipion_mlf.sets.origins import overlay_reference
from scipion_mlf.sets.outputs import (
    ResultAssigner,
    fill_classes,
    fill_copies,
    fill_for_relion,
    fill_members,
    fill_particles,
)

from .project import ProjectTest
from .synthetic import draw_top_views, simulate_dataset

requires_plugins = skipUnless(
    find_spec("relion") and find_spec("xmipp3"), "needs scipion-em-relion and scipion-em-xmipp"
)

ROW_COUNT = 120
PIXEL_SIZE = 6.25
PREMULTIPLIED = "rlnCtfDataAreCtfPremultiplied"
OPTICS = {
    "rlnOpticsGroup": [1, 2],
    "rlnOpticsGroupName": ["krios", "arctica"],
    "rlnVoltage": [300, 200],
    "rlnSphericalAberration": [2.7, 2.7],
    "rlnAmplitudeContrast": [0.1, 0.07],
    "rlnImagePixelSize": [PIXEL_SIZE] * 2,
    "rlnImageSize": [32] * 2,
    "rlnImageDimensionality": [2] * 2,
    "rlnBeamTiltX": [0.0, 0.25],
    "rlnOddZernike": ["[1.5,2]", "[3,-4]"],
    "rlnMtfFileName": ["k3.star", "falcon.star"],
    "rlnCtfDataArePhaseFlipped": [1, 1],
    "rlnCtfDataAreCtfCorrected": [1, 0],
    PREMULTIPLIED: [0, 1],
}


class ConversionTest(ProjectTest):
    """Provides top views of one molecule, with their true poses."""

    def setUp(self):
        self.directory = Path(mkdtemp())
        self.addCleanup(shutil.rmtree, self.directory)
        self.file_numbers = count()
        self.dataset = self.simulate_dataset("first", seed=0)

    def simulate_dataset(self, name, seed, mirrored=False):
        rng = np.random.default_rng(seed)
        states = [GaussianPhantom.create_random_molecule(rng)]
        rotations = draw_top_views(rng, ROW_COUNT, mirrored)
        return simulate_dataset(self.directory / name, rng, states, ROW_COUNT, rotations=rotations)

    def get_new_path(self, suffix):
        return self.directory / f"{next(self.file_numbers)}{suffix}"

    def create_set(self, set_class=SetOfParticles):
        return set_class(filename=str(self.get_new_path(".sqlite")))

    def write_table(self, optics=None, rows=slice(None), dataset=None, **columns):
        """Return the path of the data set's table with its poses, `columns` and `optics`."""
        dataset, path = dataset or self.dataset, self.get_new_path(".star")
        blocks = read_star(dataset.star)
        stack = dataset.star.with_suffix(".mrcs")
        columns = {
            **blocks["particles"].columns,
            "rlnImageName": [f"{row + 1}@{stack}" for row in range(ROW_COUNT)],
            **format_pose_columns(dataset.poses, PIXEL_SIZE),
            **(
                {"rlnOpticsGroup": np.resize(optics["rlnOpticsGroup"], ROW_COUNT)} if optics else {}
            ),
            **columns,
        }
        for name, values in ("optics", optics or blocks["optics"].columns), ("particles", columns):
            blocks[name] = Table(
                path, {key: list(map(str, column)) for key, column in values.items()}
            )
        blocks["particles"] = blocks["particles"][np.arange(ROW_COUNT)[rows]]
        write_star(path, blocks)
        return path

    def import_tables(self, *paths):
        particles = self.create_set()
        for path in paths:
            fill_particles(particles, ParticleTable(path))
            particles.write()
        return particles

    def export_for_job(self, particles, where="1"):
        write_particles(particles, path := self.get_new_path(".star"), where)
        return ParticleTable(path)

    def read_with_relion(self, path, alignment=ALIGN_2D, **options):
        from relion.convert import readSetOfParticles

        readSetOfParticles(
            str(path), particles := self.create_set(), alignType=alignment, **options
        )
        return particles

    def export_with_relion(self, particles):
        from relion.convert import writeSetOfParticles

        writeSetOfParticles(particles, str(path := self.get_new_path(".star")))
        return ParticleTable(path)

    def pass_through_xmipp(self, source):
        """Return the set that a protocol of Xmipp's plugin would rebuild from its metadata."""
        from xmipp3.convert import readSetOfParticles, writeSetOfParticles

        writeSetOfParticles(source, str(path := self.get_new_path(".xmd")))
        (particles := self.create_set()).copyInfo(source)
        readSetOfParticles(str(path), particles, alignType=source.getAlignment())
        return particles

    def join_sets(self, *sources):
        """Return the output of Scipion's protocol 'join sets'."""
        protocol = self.newProtocol(ProtUnionSet)
        self.proj.saveProtocol(protocol)
        protocol.makePathsAndClean()
        for source in sources:
            source.write()
            self.proj.mapper.store(source)
            protocol.inputSets.append(Pointer(source))
        protocol.createOutputStep()
        return protocol.outputSet

    def create_classes(self, particles, **columns):
        """Return classes from a job's result with alternating class numbers."""
        table, path = self.export_for_job(particles), self.get_new_path(".star")
        numbers = format_column(np.arange(len(table)) % 2 + 1, "d")
        table.write_star(path, None, PIXEL_SIZE, {"rlnClassNumber": numbers, **columns})
        (classes := self.create_set(SetOfClasses2D)).setImages(particles)
        fill_classes(classes, path, lambda item: item.setAlignment2D())
        return classes

    def assert_rejected(self, message_pattern):
        # `scipion3 tests` runs without pytest.
        return self.assertRaisesRegex(InputError, message_pattern)  # noqa: PT027

    def assert_columns_equal(self, actual, expected, labels):
        for label in labels:
            columns = [table.columns.get_strings(label) for table in (actual, expected)]
            try:
                assert_allclose(*np.array(columns, float), atol=1e-3, err_msg=label)
            except ValueError:
                self.assertEqual(*columns, label)

    def assert_poses_equal(self, table, expected):
        poses = table.read_poses(PIXEL_SIZE)
        assert_allclose(poses.origins, expected.origins, atol=1e-3)
        assert_allclose(poses.rotations, expected.rotations, atol=1e-4)


class TestImportedColumns(ConversionTest):
    def write_full_table(self, optics=OPTICS):
        rng = np.random.default_rng(1)
        self.row_columns = {
            **{f"rlnCoordinate{axis}": rng.uniform(0, 4000, ROW_COUNT) for axis in "XYZ"},
            "rlnMicrographName": [f"Movies/{row // 7}.mrc" for row in range(ROW_COUNT)],
            "rlnClassNumber": rng.integers(1, 5, ROW_COUNT),
            "rlnRandomSubset": rng.integers(1, 3, ROW_COUNT),
            "rlnCtfBfactor": rng.uniform(0, 50, ROW_COUNT),
            "rlnCtfScalefactor": rng.uniform(0.5, 1, ROW_COUNT),
            "rlnPhaseShift": rng.uniform(0, 90, ROW_COUNT),
            **{label: rng.uniform(10, 170, ROW_COUNT) for label in ANGLES},
            **{label: rng.normal(0, 9, ROW_COUNT) for label in ORIGINS},
        }
        return self.write_table(optics, **self.row_columns)

    def test_a_job_receives_every_imported_column(self):
        path = self.write_full_table()
        actual = self.export_for_job(self.import_tables(path))
        self.assert_columns_equal(actual, ParticleTable(path), [*OPTICS, *self.row_columns])

    @requires_plugins
    def test_relions_writer_exports_the_imported_columns(self):
        # The plugin takes a column's type from its first row.
        path = self.write_full_table({**OPTICS, "rlnBeamTiltX": [0, 0.25]})
        expected = ParticleTable(path)
        actual = self.export_with_relion(self.import_tables(path))
        unsupported = "rlnCoordinate", "rlnClassNumber"
        labels = [label for label in self.row_columns if not label.startswith(unsupported)]
        self.assert_columns_equal(actual, expected, [*OPTICS, *labels])
        for label in "rlnCoordinateX", "rlnCoordinateY":
            assert_allclose(actual.columns.parse_numbers(label), self.row_columns[label], atol=0.5)

    @requires_plugins
    def test_a_job_receives_the_columns_of_relions_reader(self):
        expected = ParticleTable(path := self.write_full_table())
        particles = self.read_with_relion(path, ALIGN_PROJ, extraLabels=["rlnOpticsGroup"])
        labels = [*OPTICS, *ANGLES, *ORIGINS, "rlnCtfBfactor", "rlnCtfScalefactor"]
        self.assert_columns_equal(self.export_for_job(particles), expected, labels)

    @requires_plugins
    def test_optics_and_coordinates_survive_xmipps_writer_and_reader(self):
        optics = {label: values[1:] for label, values in OPTICS.items()}
        optics["rlnCtfDataAreCtfCorrected"] = [1]
        expected = ParticleTable(path := self.write_full_table(optics))
        actual = self.export_for_job(self.pass_through_xmipp(self.import_tables(path)))
        self.assert_columns_equal(actual, expected, [*optics, *ANGLES, *ORIGINS])
        assert_allclose(
            actual.columns.parse_numbers("rlnCoordinateX"),
            self.row_columns["rlnCoordinateX"],
            atol=0.5,
        )

    def test_micrograph_names_are_kept_without_coordinates(self):
        actual = self.export_for_job(self.import_tables(path := self.write_table()))
        self.assert_columns_equal(actual, ParticleTable(path), ["rlnMicrographName"])

    def test_flags_in_a_table_without_an_optics_block_are_kept(self):
        table, path = ParticleTable(self.write_table(OPTICS)), self.get_new_path(".star")
        write_star(path, {"": table.columns})
        actual = self.export_for_job(self.import_tables(path))
        self.assert_columns_equal(actual, table, [PREMULTIPLIED, "rlnVoltage", "rlnBeamTiltX"])

    def test_class_members_equal_those_that_scipion_appends(self):
        particles = self.import_tables(self.write_full_table())
        (disabled := particles[5].clone()).setEnabled(False)
        path = self.get_new_path(".star")
        results = {"rlnClassNumber": ["1", "3", "0"] * 40, "mlfClassProbability": ["0.5"] * 120}
        self.export_for_job(particles).write_star(path, self.dataset.poses, PIXEL_SIZE, results)
        particles.update(disabled)
        actual, expected = self.create_set(SetOfClasses2D), self.create_set(SetOfClasses2D)
        actual.setImages(particles)
        fill_classes(actual, path, lambda item: None)
        expected.setImages(particles)
        expected.classifyItems(ResultAssigner(path, PIXEL_SIZE))
        expected.write()
        self.assertEqual(actual.getUniqueValues("_size"), [40, 39])
        members = [
            [(item.getObjId(), item.getObjDict()) for item in classes.iterClassItems()]
            for classes in (actual, expected)
        ]
        self.assertEqual(*members)

    def test_new_classes_have_no_statistics_of_an_earlier_classification(self):
        source = self.import_tables(self.write_full_table())
        (particles := self.create_set()).copyInfo(source)
        stale = "_rlnMaxValueProbDistribution", "_rlnLogLikeliContribution", "_mlfCore"
        for particle in source:
            for name in stale:
                setattr(particle, name, Float(0.5))
            particle._rlnNrOfSignificantSamples = Integer(7)
            particle._rlnClassNumber = Integer(9)
            particle.getCoordinate()._rlnClassNumber = Integer(9)
            particles.append(particle)
        classes = self.create_classes(particles, mlfClassProbability=["1"] * ROW_COUNT)
        fill_members(members := self.create_set(), classes, [1, 2])
        names = " ".join(members.getFirstItem().getObjDict())
        for name in (*stale, "_rlnNrOfSignificantSamples", "_rlnClassNumber"):
            self.assertNotIn(name, names)
        labels = [*OPTICS, *ORIGINS, "rlnCoordinateX", "rlnRandomSubset"]
        self.assert_columns_equal(self.export_for_job(members), self.export_for_job(source), labels)


class TestOpticsGroups(ConversionTest):
    def write_batches(self):
        """Return two tables whose group 1 differs, and which share group 2 and a micrograph."""
        other = {**OPTICS, "rlnVoltage": [120, 200], PREMULTIPLIED: [1, 1], "rlnMagMat00": [1.1, 1]}
        return self.write_table(OPTICS, slice(60)), self.write_table(other, slice(60, None))

    def assert_batches_are_separate(self, table):
        assert_array_equal(table.columns.parse_numbers("rlnOpticsGroup"), [1, 2] * 30 + [3, 2] * 30)
        assert_array_equal(
            table.columns.parse_numbers("rlnVoltage"), [300, 200] * 30 + [120, 200] * 30
        )
        assert_array_equal(table.columns.parse_numbers(PREMULTIPLIED), [0, 1] * 30 + [1, 1] * 30)
        assert_array_equal(table.columns.parse_numbers("rlnMagMat00"), [1, 1] * 30 + [1.1, 1] * 30)
        self.assertEqual(len(set(table.columns.get_strings("rlnOpticsGroupName"))), 3)

    def test_streamed_files_keep_their_groups_separate(self):
        first, second = self.write_batches()
        particles = self.import_tables(first, second, first)
        self.assert_batches_are_separate(self.export_for_job(particles))
        self.assertEqual(len(particles.getUniqueValues("_micId")), 3)
        if find_spec("relion"):
            self.assert_batches_are_separate(self.export_with_relion(particles))

    def test_a_union_of_imports_keeps_its_groups_separate(self):
        particles = self.join_sets(*map(self.import_tables, self.write_batches()))
        self.assert_batches_are_separate(self.export_for_job(particles))

    def test_a_streamed_file_with_other_columns_is_rejected(self):
        second = self.write_table(rows=slice(60, None), rlnCtfBfactor=[9] * ROW_COUNT)
        with self.assert_rejected("lack rlnCtfBfactor"):
            self.import_tables(self.write_table(rows=slice(60)), second)

    def test_a_stream_without_optics_tables_can_be_continued(self):
        source = self.import_tables(self.write_table(OPTICS, slice(60)))
        (particles := self.create_set()).copyInfo(source)
        particles.getAcquisition().opticsGroupInfo.set(None)
        for particle in source:
            particle = particle.clone()
            del particle._rlnMicrographName
            particle.getAcquisition().opticsGroupInfo.set(None)
            particles.append(particle)
        fill_particles(particles, expected := ParticleTable(self.write_table(OPTICS)))
        labels = ["rlnVoltage", "rlnDefocusU", *ORIGINS[:2]]
        self.assert_columns_equal(self.export_for_job(particles), expected, labels)

    def write_mixed_table(self, box_size, **optics):
        """Return a table whose second group has `box_size` pixels of 4 Å."""
        stack = self.get_new_path(".mrcs")
        write_mrc(stack, np.random.default_rng(0).random((ROW_COUNT, box_size, box_size)), 4)
        stacks = self.dataset.star.with_suffix(".mrcs"), stack
        sizes = {"rlnImagePixelSize": [PIXEL_SIZE, 4.0], "rlnImageSize": [32, box_size]}
        return self.write_table(
            {**OPTICS, **sizes, **optics},
            rlnImageName=[f"{row + 1}@{stacks[row % 2]}" for row in range(ROW_COUNT)],
        )

    def test_an_import_of_several_sizes_is_rejected(self):
        with self.assert_rejected("pixel size ranges from 4 to 6.25"):
            self.import_tables(self.write_mixed_table(32))
        with self.assert_rejected("box size ranges from 32 to 48"):
            self.import_tables(self.write_mixed_table(48, rlnImagePixelSize=[4, 4]))

    @requires_plugins
    def test_each_group_of_relions_reader_keeps_its_sizes(self):
        expected = ParticleTable(path := self.write_mixed_table(48))
        for labels in ["rlnOpticsGroup"], []:
            actual = self.export_for_job(self.read_with_relion(path, extraLabels=labels))
            self.assert_columns_equal(actual, expected, [*OPTICS, *ORIGINS[:2]])

    @requires_plugins
    def test_groups_that_cannot_be_assigned_are_rejected(self):
        path = self.write_table(OPTICS)
        for particles in (
            self.read_with_relion(path),
            self.pass_through_xmipp(self.import_tables(path)),
        ):
            with self.assert_rejected("rlnVoltage.*no _rlnOpticsGroup"):
                self.export_for_job(particles)

    @requires_plugins
    def test_subparticles_of_several_sizes_have_the_jobs_common_size(self):
        source = self.read_with_relion(self.write_mixed_table(48), extraLabels=["rlnOpticsGroup"])
        write_mrc(stack := self.get_new_path(".mrcs"), np.ones((ROW_COUNT, 16, 16)), 4)
        path = self.write_table(
            {**OPTICS, "rlnImagePixelSize": [4, 4], "rlnImageSize": [16, 16]},
            rlnImageName=[f"{row + 1}@{stack}:mrcs" for row in range(ROW_COUNT)],
            rlnImageOriginalName=["original"] * ROW_COUNT,
            mlfScipionId=range(1, ROW_COUNT + 1),
        )
        fill_copies(subparticles := self.create_set(), source, path)
        actual = self.export_for_job(subparticles)
        self.assert_columns_equal(actual, ParticleTable(path), [*OPTICS, *ORIGINS[:2]])
        self.assertTrue(stack.samefile(subparticles.getFirstItem().getFileName()))

    def test_a_changed_sampling_rate_overrides_the_optics_table(self):
        particles = self.import_tables(self.write_table(OPTICS))
        particles.setSamplingRate(3.0)
        assert_array_equal(
            self.export_for_job(particles).columns.parse_numbers("rlnImagePixelSize"), 3
        )


@requires_plugins
class TestShifts2D(ConversionTest):
    def replace_images_with_noise(self):
        noise = np.random.default_rng(0).standard_normal((ROW_COUNT, 32, 32))
        write_mrc(self.dataset.star.with_suffix(".mrcs"), noise, PIXEL_SIZE)

    def create_sets(self, path):
        """Return the same alignments as RELION's plugin, Xmipp's and this one store them."""
        imported = self.import_tables(path)
        return self.read_with_relion(path), self.pass_through_xmipp(imported), imported

    def test_sets_of_each_plugin_are_read_correctly(self):
        for particles in self.create_sets(self.write_table()):
            self.assertTrue(particles.hasAlignment2D())
            self.assert_poses_equal(self.export_for_job(particles), self.dataset.poses)

    def test_convention_is_inferred_from_matrices_if_images_are_noise(self):
        self.replace_images_with_noise()
        for particles in self.create_sets(self.write_table()):
            self.assert_poses_equal(self.export_for_job(particles), self.dataset.poses)
            for row in range(8):
                batch = self.export_for_job(particles, f"id IN ({row + 1})")
                self.assert_poses_equal(batch, self.dataset.poses[row : row + 1])

    def test_convention_is_inferred_from_images_if_matrices_were_rebuilt(self):
        relion_set, _, imported = self.create_sets(self.write_table())
        exported_path = self.export_with_relion(imported).path
        for particles in self.pass_through_xmipp(relion_set), self.read_with_relion(exported_path):
            self.assert_poses_equal(self.export_for_job(particles), self.dataset.poses)

    def test_ambiguous_shifts_are_rejected(self):
        self.replace_images_with_noise()
        relion_set, xmipp_set, _ = self.create_sets(self.write_table())
        with self.assert_rejected("joins 2D alignments"):
            self.export_for_job(self.join_sets(relion_set, xmipp_set))
        path = self.write_table(rlnAnglePsi=np.linspace(-80, -10, ROW_COUNT))
        with self.assert_rejected("Neither the matrices nor the images"):
            self.export_for_job(self.read_with_relion(path))

    def test_a_union_of_relions_alignments_and_ours_is_read_correctly(self):
        relion_set, _, imported = self.create_sets(self.write_table())
        expected = self.dataset.poses[np.tile(np.arange(ROW_COUNT), 2)]
        self.assert_poses_equal(self.export_for_job(self.join_sets(relion_set, imported)), expected)

    def test_classes_of_relions_plugin_are_read_correctly(self):
        path = self.write_table(rlnClassNumber=[1] * ROW_COUNT)
        (classes := self.create_set(SetOfClasses2D)).setImages(self.read_with_relion(path))
        classes.classifyItems()
        write_classes(classes, path := self.get_new_path(".star"))
        self.assert_poses_equal(ParticleTable(path), self.dataset.poses)

    def test_relions_writer_exports_the_set_for_relion_correctly(self):
        dataset = self.simulate_dataset("mirrored", seed=1, mirrored=True)
        expected = ParticleTable(path := self.write_table(dataset=dataset))
        fill_for_relion(particles := self.create_set(), self.import_tables(path))
        exported = self.export_with_relion(particles)
        for table in exported, self.export_for_job(self.pass_through_xmipp(particles)):
            self.assert_poses_equal(table, dataset.poses)
        for label in ANGLES:  # RELION's 2D jobs read only psi.
            angles = [table.columns.parse_numbers(label)[1::2] for table in (exported, expected)]
            assert_allclose(*angles, atol=1e-3)

    def test_the_output_of_relions_writer_can_be_imported(self):
        exported = self.export_with_relion(self.read_with_relion(self.write_table()))
        actual = self.export_for_job(self.import_tables(exported.path))
        self.assert_poses_equal(actual, self.dataset.poses)


class TestParticleIdentity(ConversionTest):
    def get_example_classes(self, classes, particles):
        path = self.get_new_path(".star")
        write_examples(classes, particles, self.export_for_job(particles).path, path)
        return ParticleTable(path).columns.parse_numbers("rlnClassNumber")

    def test_examples_are_matched_by_image_and_not_by_id(self):
        classes = self.create_classes(self.import_tables(self.write_table()))
        renumbered = self.import_tables(self.write_table(rows=slice(None, None, -1)))
        assert_array_equal(self.get_example_classes(classes, renumbered), [2, 1] * 60)
        unrelated = self.import_tables(self.simulate_dataset("second", seed=1).star)
        with self.assert_rejected("none of the input's images"):
            self.get_example_classes(classes, unrelated)

    def test_examples_match_filtered_images_of_the_same_picks(self):
        picks = {"rlnCoordinateX": range(ROW_COUNT), "rlnCoordinateY": range(ROW_COUNT)}
        classes = self.create_classes(self.import_tables(self.write_table(**picks)))
        images = mrcfile.read(self.dataset.star.with_suffix(".mrcs"))
        write_mrc(stack := self.get_new_path(".mrcs"), 2 * images, PIXEL_SIZE)
        names = [f"{row + 1}@{stack}" for row in range(ROW_COUNT)]
        filtered = self.import_tables(self.write_table(rlnImageName=names, **picks))
        assert_array_equal(self.get_example_classes(classes, filtered), [1, 2] * 60)

    def test_helical_columns_match_a_copied_stack_but_not_another_of_the_same_name(self):
        source = self.write_table(rlnHelicalTubeID=range(ROW_COUNT))
        shutil.copytree(self.dataset.star.parent, self.directory / "copy")
        path = self.export_for_job(self.import_tables(self.directory / "copy/particles.star")).path
        add_helical_columns(path, source)
        assert_array_equal(
            ParticleTable(path).columns.parse_numbers("rlnHelicalTubeID"), range(120)
        )
        unrelated = self.import_tables(self.simulate_dataset("second", seed=1).star)
        with self.assert_rejected("has no row for image 1"):
            add_helical_columns(self.export_for_job(unrelated).path, source)


class TestVolumeOrigins(ConversionTest):
    def create_volume(self, box_size=16, scipion_origin=None, **header):
        """Return a volume of 2 Å per voxel in both Scipion and its header."""
        with mrcfile.new(path := self.get_new_path(".mrc")) as file:
            file.set_data(np.ones((box_size,) * 3, np.float32))
            file.voxel_size = 2
            for name, value in header.items():
                setattr(file.header, name, value)
        volume = Volume(location=str(path))
        volume.setSamplingRate(2)
        if scipion_origin:
            volume.setOrigin(Transform())
            volume.setShiftsInOrigin(*scipion_origin)
        return volume

    def test_the_written_header_has_the_volumes_position(self):
        starts = {"nxstart": 1, "nystart": 2, "nzstart": 3}
        for options, pixel_size, expected in (
            ({}, 2, (0, 0, 0)),
            ({"scipion_origin": (-16, -16, -16)}, 2, (0, 0, 0)),
            ({"scipion_origin": (-16, -16, -16), "origin": (4, 6, 8)}, 2, (4, 6, 8)),
            ({"scipion_origin": (1, 2, 3), "origin": (4, 6, 8)}, 2, (1, 2, 3)),
            ({"origin": (4, 6, 8), **starts}, 3, (6, 9, 12)),
            (starts, 3, (3, 6, 9)),
            ({**starts, "mapc": 3, "mapr": 1, "maps": 2}, 2, (4, 6, 2)),
        ):
            write_image(
                self.create_volume(**options), pixel_size, path := self.get_new_path(".mrc")
            )
            with mrcfile.open(path) as file:
                assert_allclose(file.header.origin.tolist(), expected, err_msg=str(options))

    def test_an_output_of_a_larger_box_overlays_the_reference(self):
        for options, output_header, expected in (
            ({}, (0, 0, 0), (-20, -20, -20)),
            ({"origin": (10, 20, 30)}, (6, 16, 26), (-20, -20, -20)),
            ({"scipion_origin": (10, 20, 30)}, (6, 16, 26), (6, 16, 26)),
            ({"scipion_origin": (0, 0, 0)}, (0, 0, 0), (-4, -4, -4)),
        ):
            output = self.create_volume(20, origin=output_header)
            overlay_reference(output, self.create_volume(**options), 2)
            assert_allclose(output.getShiftsFromOrigin(), expected, err_msg=str(options))
