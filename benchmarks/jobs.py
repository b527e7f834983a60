"""Every job as a command, a Python call and a protocol: python benchmarks/jobs.py EXPERIMENT

The figures are CPU seconds and peak megabytes, on one thread. A protocol's figures include
loading its project. Run this under Scipion's Python. JOBS names the jobs (default: all).
"""

import os
import sys
from functools import partial
from pathlib import Path

import numpy as np
from harness import create_scipion_home, measure_process, print_header, print_row, run_experiments

from scipion_mlf.algorithms.imaging.poses import (
    Poses,
    create_in_plane_rotations,
    draw_random_rotations,
)
from scipion_mlf.algorithms.methods.conical_tilt import compute_tilted_rotations
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.io.table import format_column
from scipion_mlf.options import JOBS
from scipion_mlf.tests import peptides, synthetic

STAR, REFERENCE, MASK = "sites/posed.star", "sites/reference.mrc", "sites/mask.mrc"
# Each job's protocol, input and options. An upper-case name is that job's output directory.
RUNS = {
    "convert": ("Convert", STAR, {}),
    "classify2d": ("Classify2D", STAR, {"classes": 10}),
    "classify3d": ("Classify3D", STAR, {"reference": REFERENCE, "symmetry": "D2", "classes": 2}),
    "predict": ("Predict", STAR, {"run": "CLASSIFY3D"}),
    "compare": ("Compare", "CLASSIFY2D CLASSIFY3D", {}),
    "reconstruct": ("Reconstruct", STAR, {"symmetry": "D2"}),
    "variance": ("Variance", STAR, {}),
    "covariance": ("Covariance", STAR, {}),
    "occupancy": ("Occupancy", STAR, {"focus": MASK, "symmetry": "D2"}),
    "align2d": ("Align2D", STAR, {}),
    "msa": ("Msa", STAR, {}),
    "cluster": ("Cluster", STAR, {}),
    "cl2d": ("Cl2D", STAR, {"classes": 8}),
    "som": ("Som", STAR, {}),
    "spectra": ("Spectra", STAR, {}),
    "assign": ("Assign", STAR, {"examples": "CLUSTER", "picked": "1 2"}),
    "classify-subtomograms": ("Subtomograms", "volumes/volumes.star", {"classes": 2}),
    "conical-tilt": (None, "pairs/particles.star", {"untilted": "pairs/untilted.star", "tilt": 55}),
    "fit-residues": ("FitResidues", "map.mrc", {"model": "start.pdb"}),
}
LAUNCH_SCRIPT = """import sys
from pyworkflow.project import Manager
project = Manager().loadProject("jobs")
run = project.getProtocol(int(sys.argv[1]))
project.launchProtocol(run, wait=True)
assert run.isFinished(), run.getErrorMessage()"""


def write_inputs(directory: Path, count: int, box_size: int) -> float:
    """Write the inputs of every job, and return the images' pixel size in Å."""
    rng = np.random.default_rng(7)
    dataset = synthetic.simulate_occupancy(
        directory / "sites", rng, rng.random((count, 4)) < 0.4, box=box_size, snr=0.1
    )
    states, class_indices = synthetic.create_two_states(rng), np.arange(count) // 100
    synthetic.simulate_subtomograms(
        directory / "volumes", rng, states, count // 25, box=box_size // 2 + 8
    )
    psi = create_in_plane_rotations(rng.uniform(0, 360, count))
    angles = (np.full(count, 55), np.zeros((count, 2)))
    rotations = draw_random_rotations(rng, count)[class_indices] @ compute_tilted_rotations(
        psi, *angles
    )
    pairs = synthetic.simulate_dataset(
        directory / "pairs", rng, states, count, box_size, 0.1, rotations, class_indices % 2
    )
    untilted_poses = Poses(psi, np.zeros((count, 2)))
    classes = {"rlnClassNumber": format_column(class_indices + 1, "d")}
    ParticleTable(pairs.star).write_star(
        directory / "pairs/untilted.star", untilted_poses, dataset.pixel_size, classes
    )
    peptides.write_peptide(directory, rng, "".join(rng.choice(list("ADEFKLSVWY"), count // 100)))
    peptides.write_stripped_model(
        directory / "fitted.pdb", directory / "start.pdb", ("N", "CA", "C", "O"), rng
    )
    return dataset.pixel_size


class Project:
    def __init__(self, directory: Path, pixel_size: float) -> None:
        create_scipion_home(directory)
        from pwem import protocols as imports
        from pyworkflow.project import Manager

        from scipion_mlf.protocols import ProtMlfConvert

        Manager().createProject("jobs")
        self.project, self.directory = Manager().loadProject("jobs"), directory
        import_volume = partial(self._run_import, imports.ProtImportVolumes)
        with_origin = {
            "setOrigCoord": True,
            **dict(zip("xyz", -peptides.read_map_origin(directory / "map.mrc"))),
        }
        voxel_size = ParticleTable(directory / "volumes/volumes.star").get_min_pixel_size()
        self.objects = {
            STAR: self._run_import(ProtMlfConvert, inputFile=STAR),
            REFERENCE: import_volume(filesPath=REFERENCE, samplingRate=pixel_size),
            MASK: self._run_import(imports.ProtImportMask, maskPath=MASK, samplingRate=pixel_size),
            "volumes/volumes.star": import_volume(
                filesPath="volumes/volume_*.mrc", samplingRate=voxel_size
            ),
            "map.mrc": import_volume(
                filesPath="map.mrc", samplingRate=peptides.VOXEL_SIZE, **with_origin
            ),
            "start.pdb": self._run_import(
                imports.ProtImportPdb, inputPdbData=1, pdbFile="start.pdb"
            ),
        }

    def _run_import(self, protocol_class, **values):
        paths = {
            name: str(self.directory / value)
            for name, value in values.items()
            if isinstance(value, str)
        }
        run = self.project.newProtocol(protocol_class, **{**values, **paths})
        self.project.launchProtocol(run, wait=True)
        return run, next(run.iterOutputAttributes())[0]

    def save_protocol(self, job: str) -> int:
        from pyworkflow.object import Pointer

        from scipion_mlf import protocols

        protocol_name, source, options = RUNS[job]
        run = self.project.newProtocol(
            getattr(protocols, f"ProtMlf{protocol_name}"), numberOfThreads=1
        )
        field = {"convert": "inputFile", "fit-residues": "inputVolume"}.get(job, "inputParticles")
        if job == "compare":
            run.inputClasses.extend(
                Pointer(self._get_protocol(name), extended="outputClasses")
                for name in source.split()
            )
        for name, value in {field: source, **options}.items() if job != "compare" else ():
            target = getattr(run, {"run": "inputClasses"}.get(name, name))
            if isinstance(target, Pointer):
                owner, output = self.objects.get(value) or (
                    self._get_protocol(value),
                    "outputClasses",
                )
                target.set(owner)
                target.setExtended(output)
            else:
                target.set(str(self.directory / value) if job == "convert" else value)
        self.project.saveProtocol(run)
        self.objects[job] = run
        return run.getObjId()

    def _get_protocol(self, name: str):
        return self.project.getProtocol(self.objects[name.lower()].getObjId())


def time_jobs(directory: Path, count: int, box_size: int) -> None:
    project = Project(directory, write_inputs(directory, count, box_size))
    print_header("job", "command", "Python", "protocol", "MB: command", "Python", "protocol")
    for job in os.environ.get("JOBS", " ".join(RUNS)).split():
        protocol_name, source, options = RUNS[job]
        parameters = {**options, **({} if job == "convert" else {"threads": 1})}
        inputs, arguments = source.split(), JOBS[job](**parameters).to_argv()
        output_paths = (job.upper(), f"{job}_call") if job != "convert" else ("a.cs", "b.cs")
        arguments += ["--out"] * (job != "convert") + [output_paths[0]]
        input_argument = inputs if job == "compare" else inputs[0]
        name = job.replace("-", "_")
        call = (
            f"import scipion_mlf; scipion_mlf.{name}"
            f"({input_argument!r}, {output_paths[1]!r}, **{parameters!r})"
        )
        commands = [["-m", "scipion_mlf", job, *inputs, *arguments], ["-c", call]]
        commands += (
            [["-c", LAUNCH_SCRIPT, str(project.save_protocol(job))]] if protocol_name else []
        )
        usages = [measure_process([sys.executable, *command], directory) for command in commands]
        costs = [(usage["cpu_seconds"], usage["megabytes"]) for usage in usages]
        seconds, megabytes = ([*column, ""][:3] for column in np.round(costs, 1).T.tolist())
        print_row(job, *seconds, *(size and round(size) for size in megabytes))


def time_small_inputs(directory: Path) -> None:
    """Time the jobs on 500 images of 32 pixels, 20 volumes of 24 voxels and 5 residues."""
    time_jobs(directory, 500, 32)


def time_large_inputs(directory: Path) -> None:
    """Time the jobs on 3,000 images of 64 pixels, 120 volumes of 40 voxels and 30 residues."""
    time_jobs(directory, 3000, 64)


if __name__ == "__main__":
    assert len(sys.argv) == 2, "Scipion reads its home once, so name exactly one experiment"
    run_experiments(time_small_inputs, time_large_inputs)
