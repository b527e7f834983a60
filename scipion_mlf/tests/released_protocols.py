"""Descriptions of the protocols, in the form of the snapshot.

released/protocols.json holds what these functions returned for release 1353bf2. Never regenerate
it from later code: it lists what users' projects and workflows rely on.
"""

import json
import re
from pathlib import Path

from pwem.objects.data_tiltpairs import ParticlesTiltPair
from pyworkflow.object import Pointer, PointerList

from scipion_mlf import protocols
from scipion_mlf.objects import MlfCoordinates

from .snapshots import join_names


def describe_protocol(name, import_run, classification_run):
    """Return a protocol's label, parameters, outputs and steps.

    The steps are those for default values and the outputs of the stored project's two runs. Their
    arguments include the hash that names the results directory.
    """
    protocol = getattr(protocols, name)()
    description = {
        "label": protocol._label,
        "parameters": {
            key: _describe_parameter(parameter)
            for key, parameter in protocol._definition.iterParams()
            if hasattr(protocol, key)
        },
        "outputs": {key: value.__name__ for key, value in protocol._possibleOutputs.items()},
    }
    if name == "ProtMlfConicalTilt":
        pairs = ParticlesTiltPair()
        pairs.setTilted(import_run.outputParticles)
        pairs.setObjId(1)
        protocol.inputParticles.set(pairs)
    elif hasattr(protocol, "inputParticles"):
        protocol.inputParticles.copy(Pointer(import_run, extended="outputParticles"))
    classes = Pointer(classification_run, extended="outputClasses")
    for key in "inputClasses", "examples":
        if isinstance(pointer := getattr(protocol, key, None), PointerList):
            pointer.append(classes)
        elif pointer is not None:
            pointer.copy(classes)
    if name == "ProtMlfClassify2D":
        protocol.reference.copy(classes)
    protocol.setWorkingDir("run")
    protocol._insertAllSteps()
    description["steps"] = [
        re.sub("[0-9a-f]{32}", "UUID", f"{step.funcName.get()} {step.argsStr.get()}")
        for step in protocol._steps
    ]
    return json.loads(json.dumps(description))


def _describe_parameter(parameter):
    description = {"type": type(parameter).__name__, "default": parameter.default.get()}
    if hasattr(parameter, "choices"):
        description["choices"] = parameter.choices
    if hasattr(parameter, "pointerClass"):
        description["class names"] = join_names(re.findall(r"\w+", parameter.pointerClass.get()))
    return description


def describe_stored_attributes(classification_run):
    """Return the attributes that the databases hold for a run, its outputs and their items.

    Those of the other protocols' outputs are found in the source, which avoids running them all.
    """
    description = {
        "run names": join_names(name for name, _ in classification_run.getAttributesToStore()),
        "MlfCoordinates names": join_names(name for name, _ in MlfCoordinates().getAttributes()),
    }
    for name, output in classification_run.iterOutputAttributes():
        description[f"{name} names"] = join_names(output.getFirstItem().getObjDict())
    paths = Path(protocols.__file__).parent.glob("*.py")
    source = "".join(path.read_text(encoding="utf-8") for path in paths)
    pattern = r"\.(_mlf\w+|resultsFolder|classesFolder)\b"
    return {**description, "source names": join_names(re.findall(pattern, source))}
