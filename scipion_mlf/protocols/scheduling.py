"""Aborting scheduled runs, which Scipion leaves waiting if their input is never created."""

from __future__ import annotations

from pyworkflow.project import Project
from pyworkflow.protocol import Protocol


def abort_dependent_runs(protocol: Protocol, output_names: set[str]) -> None:
    """Abort the scheduled runs that depend, directly or not, on these outputs of `protocol`."""
    # A run has only a snapshot of the project from its launch, so the live database is opened.
    project = Project(protocol.getProject().getDomain(), protocol.getProject().path)
    project.load(chdir=False, loadAllConfig=True)
    output_ids = {f"{protocol.strId()}.{name}" for name in output_names}
    # getRunsGraph would store every active run, and so compete with the window for the write lock.
    runs = project.mapper.selectAllBatch(objectFilter=lambda item: isinstance(item, Protocol))
    queue = [
        node
        for node in project.getGraphFromRuns(runs).getNode(protocol.strId()).getChildren()
        if output_ids & {pointer.getUniqueId() for _, pointer in node.run.iterInputAttributes()}
    ]
    while queue:
        node = queue.pop(0)
        if node.run.isScheduled():
            protocol.info(f"Aborting {node.run.getRunName()}: its input will not be created.")
            project.stopProtocol(project.getProtocol(node.run.getObjId()))
            queue += node.getChildren()
    project.closeMapper()
