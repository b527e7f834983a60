"""Descriptions of the commands, Python calls and output files, in the form of the snapshot.

released/interface.json holds what these functions returned for release 1353bf2. Never regenerate
it from later code: it lists what users' scripts rely on.
"""

import inspect
import json
import re
from pathlib import Path

import gemmi
import numpy as np

import scipion_mlf
from scipion_mlf.cli import build_parser, main
from scipion_mlf.options import JOBS
from scipion_mlf.tests.peptides import write_peptide, write_stripped_model
from scipion_mlf.tests.snapshots import extract_archive, join_names
from scipion_mlf.tests.synthetic import (
    create_two_states,
    simulate_occupancy,
    simulate_segments,
    simulate_subtomograms,
)

RELEASED_DIRECTORY = Path(__file__).parent / "released"

_WITH_REFERENCE = "states/particles.star --reference states/reference.mrc --diameter 160"
# The arguments of each case. "runs/NAME" is the output directory of the case NAME.
CASES = {
    "classify2d": "classify2d states/particles.star --classes 2 --iterations 3 --diameter 160",
    "classify3d": f"classify3d {_WITH_REFERENCE} --classes 2 --iterations 7",
    "mlf-2007": f"classify3d {_WITH_REFERENCE} --method mlf-2007 --classes 1 --iterations 1 "
    "--angular-step 45",
    "expand": "classify3d sites/posed.star --keep-poses --focus sites/mask.mrc --symmetry D2 "
    "--expand --classes 1 --iterations 1",
    "helix": "classify3d helix/particles.star --helix 40 6 --helix-search 0 --classes 1 "
    "--iterations 1 --diameter 100",
    "classify-subtomograms": "classify-subtomograms volumes/volumes.star --classes 1 "
    "--iterations 1 --reference volumes/reference.mrc --diameter 160",
    "conical-tilt": "conical-tilt states/particles.star --tilt 50 --diameter 160 "
    "--untilted runs/classify2d/particles.star",
    "predict": "predict states/particles.star --run runs/classify3d",
    "compare": "compare runs/classify2d runs/classify3d",
    "reconstruct": "reconstruct states/posed.star",
    "variance": "variance states/posed.star",
    "bootstrap": "variance states/posed.star --method bootstrap --resamples 50 --keep-resamples",
    "covariance": "covariance states/posed.star --components 2",
    "occupancy": "occupancy sites/posed.star --focus sites/mask.mrc --symmetry D2",
    "align2d": "align2d states/particles.star",
    "msa": "msa runs/align2d",
    "cluster": "cluster runs/msa --classes 2",
    "som": "som runs/msa --grid 3x2",
    "assign": "assign runs/msa --examples runs/cluster/particles.star",
    "cl2d": "cl2d states/particles.star --classes 2 --iterations 2",
    "spectra": "spectra states/particles.star",
    "fit-residues": "fit-residues peptide/map.mrc --model peptide/backbone.pdb",
}


def describe_commands():
    """Return the usage of each command, with the arity, default and choices of each flag."""
    (subparsers,) = (action for action in build_parser()._actions if action.dest == "job")
    commands = {}
    for name, parser in subparsers.choices.items():
        flags = {flag: action for action in parser._actions for flag in action.option_strings}
        commands[name] = command = {
            "positional": [action.nargs for action in parser._actions if not action.option_strings]
        }
        if "--out" in flags:
            command["--out"] = {"default": flags["--out"].default}
        for option in JOBS[name].get_declarations() if name in JOBS else ():
            command[option.flag] = {"nargs": flags[option.flag].nargs, "default": option.default}
            if option.choices:
                command[option.flag]["choices"] = option.choices
    return json.loads(json.dumps(commands))


def describe_functions():
    """Return the positional parameters of each job's Python function."""
    functions = {}
    for job in JOBS:
        name = job.replace("-", "_")
        parameters = inspect.signature(getattr(scipion_mlf, name)).parameters.values()
        functions[name] = [
            parameter.name
            for parameter in parameters
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        ]
    return functions


def write_inputs(directory):
    """Write the input files of `CASES` into `directory`."""
    extract_archive(RELEASED_DIRECTORY / "runs.tar.xz", directory / "states")
    rng = np.random.default_rng(0)
    simulate_occupancy(directory / "sites", rng, rng.random((150, 4)) < 0.4, size=10, snr=1, box=24)
    simulate_segments(directory / "helix", rng, [40], 8, 6)
    simulate_subtomograms(directory / "volumes", rng, create_two_states(rng), 8, box=16)
    (peptide := directory / "peptide").mkdir()
    write_peptide(peptide, rng, "ASV")
    write_stripped_model(
        peptide / "fitted.pdb", peptide / "backbone.pdb", ("N", "CA", "C", "O"), rng
    )


def run_case(name):
    """Run a case and those that it depends on, in the working directory; return its output."""
    output_directory = Path("runs", name)
    if not output_directory.exists():
        for dependency in re.findall(r"runs/(\w+)", CASES[name]):
            run_case(dependency)
        assert main([*CASES[name].split(), "--out", str(output_directory), "--threads", "1"]) == 0
    return output_directory


def describe_outputs(directory):
    """Return a run's file names, and the keys or columns in its JSON, NPZ and STAR files.

    The number of a class or component in a file name is replaced by ###.
    """
    description, file_names = {}, []
    for path in sorted(directory.glob("[!.]*")):
        file_names.append(name := re.sub(r"\d{3}", "###", path.name))
        if path.suffix == ".json":
            description[name] = _describe_keys([json.loads(path.read_text(encoding="utf-8"))])
        elif path.suffix == ".star":
            description[name] = {
                f"data_{block.name.strip()} names": join_names(
                    tag[1:] for item in block if item.loop for tag in item.loop.tags
                )
                for block in gemmi.cif.read_string(path.read_text(encoding="utf-8"))
            }
        elif path.suffix == ".npz":
            with np.load(path) as arrays:
                description[name] = {"names": join_names(arrays)}
                if "scalars" in arrays:
                    scalars = json.loads(str(arrays["scalars"]))
                    description[name]["scalars"] = _describe_keys([scalars])
    return {"file names": join_names(file_names), **description}


def _describe_keys(values):
    """Return the keys of the JSON objects in `values`, recursively. Lists are flattened."""
    objects = list(_iterate_objects(values))
    keys = sorted({key for item in objects for key in item})
    nested = {key: _describe_keys([item.get(key) for item in objects]) for key in keys}
    return {"key names": join_names(keys), **{k: v for k, v in nested.items() if v["key names"]}}


def _iterate_objects(value):
    if isinstance(value, dict):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_objects(item)
