"""The base class of tests that need a Scipion project, and helpers for its runs and sets."""

import time
from pathlib import Path

import numpy as np
from pwem.objects import SetOfParticles, Transform
from pwem.protocols import ProtImportParticles, ProtImportVolumes, ProtUserSubSet
from pyworkflow.object import Set
from pyworkflow.protocol import MODE_RESUME
from pyworkflow.tests import BaseTest, setupTestProject

from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.sets.outputs import fill_particles
from scipion_mlf.sets.transforms import convert_poses_to_matrices

from .synthetic import DIAMETER


def set_pointer(pointer, protocol, output_name):
    pointer.set(protocol)
    pointer.setExtended(output_name)


def list_members(classes):
    """Return copies of the particles of all `classes`, sorted by object id."""
    particles = [particle.clone() for class_item in classes for particle in class_item]
    return sorted(particles, key=lambda particle: particle.getObjId())


def get_class_ids(classes):
    """Return the class id of each particle of `classes`, sorted by object id."""
    return np.array([particle.getClassId() for particle in list_members(classes)])


def update_run(project, run):
    """Reload `run` from its own database, as the project window does when it refreshes."""
    # Scipion's timestamp check would miss a change made during the previous update.
    run.lastUpdateTimeStamp.set(None)
    project._updateProtocol(run)
    project.mapper.commit()  # An open transaction would block every other writer of the project.


def wait_until(project, runs, condition=lambda run: not run.isActive(), timeout_seconds=600):
    """Poll until `condition` holds for each of `runs`; fail after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    for run in runs:
        update_run(project, run)
        while not condition(run):
            assert time.monotonic() < deadline, f"{run.getRunName()} is still {run.getStatus()}"
            time.sleep(0.5)
            update_run(project, run)


def run_to_completion(project, run):
    project.launchProtocol(run, wait=True)
    assert run.isFinished(), f"{run.getErrorMessage()}\n{Path(run.getStderrLog()).read_text()}"
    return run


def continue_run(project, run):
    """Run a protocol again in Scipion's Continue mode, and return it when it has finished."""
    for _, output in run.iterOutputAttributes(Set):
        output.close()  # This process would otherwise keep reading the replaced file.
    run.runMode.set(MODE_RESUME)
    return run_to_completion(project, run)


class ProjectTest(BaseTest):
    """A test case with one project per class. Its methods follow BaseTest's camelCase."""

    @classmethod
    def setUpClass(cls):
        setupTestProject(cls)
        cls.data_directory = Path(cls.proj.path, "data")

    @classmethod
    def launchProtocol(cls, run):
        return run_to_completion(cls.proj, run)

    @classmethod
    def importParticles(cls, dataset, edit_particle=lambda particle: None, with_poses=False):
        """Return the finished import of `dataset`, with `edit_particle` applied to each item."""
        paths = [dataset.star.with_name(f"{name}.sqlite") for name in ("original", "edited")]
        for path in paths:
            path.unlink(missing_ok=True)
        original, edited = (SetOfParticles(filename=str(path)) for path in paths)
        fill_particles(original, ParticleTable(dataset.star))
        edited.copyInfo(original)
        for particle, matrix in zip(original, convert_poses_to_matrices(dataset.poses)):
            particle = particle.clone()
            edit_particle(particle)
            if with_poses:
                particle.setTransform(Transform(matrix))
                edited.setAlignmentProj()
            edited.append(particle)
        edited.write()
        edited.close()
        run = cls.newProtocol(
            ProtImportParticles,
            importFrom=ProtImportParticles.IMPORT_FROM_SCIPION,
            sqliteFile=str(paths[1]),
            samplingRate=dataset.pixel_size,
        )
        return cls.launchProtocol(run)

    @classmethod
    def importVolume(cls, path, pixel_size):
        run = cls.newProtocol(ProtImportVolumes, filesPath=str(path), samplingRate=pixel_size)
        return cls.launchProtocol(run)

    @classmethod
    def createRun(cls, protocol_class, source_run, output_name="outputParticles", **values):
        """Return a protocol, not yet launched, whose input is an output of `source_run`."""
        run = cls.newProtocol(protocol_class, numberOfThreads=2, **{"diameter": DIAMETER, **values})
        set_pointer(run.inputParticles, source_run, output_name)
        return run

    def createSubset(self, source_run, *class_ids):
        """Return a finished subset run with the particles of some classes of `source_run`."""
        selection_path = Path(f"Logs/selection_{source_run.getObjId()}.txt")
        selection_path.write_text("".join(f"{class_id} " for class_id in class_ids))
        run = self.newProtocol(
            ProtUserSubSet, sqliteFile=f"{selection_path},", outputClassName="SetOfParticles"
        )
        set_pointer(run.inputObject, source_run, "outputClasses")
        return self.launchProtocol(run)
