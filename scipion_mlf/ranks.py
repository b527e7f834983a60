"""The processes of a command that `mpirun` or `srun` has started.

With MPI, every rank runs the whole job on its slice of the particles, and only rank 0 logs and
writes. Without MPI, the tasks use a lock file so that each distinct command runs once.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence, TypeVar

from .errors import InputError

Item = TypeVar("Item")

# The task count, task index and tasks per node of Open MPI, MPICH and srun. mpirun comes first
# because it may itself run in a Slurm step. A batch script has no SLURM_STEP_NUM_TASKS.
_LAUNCHER_VARIABLES = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALNRANKS"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", ""),
)
# Equal in all tasks of a launch, and together different in the next launch.
_LAUNCH_ID_VARIABLES = (
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_RESTART_COUNT",
    "PMIX_NAMESPACE",
    "OMPI_MCA_orte_precondition_transports",
)
_PMI_PREFIXES = ("OMPI_COMM_WORLD_", "PMI_", "PMIX_RANK", "I_MPI_PMI_LIBRARY")
_MAX_MESSAGE_LENGTH = 2**24  # values; MPI copies each message and has 32-bit counts


@dataclass(frozen=True)
class Communicator:
    """An MPI communicator; by default, a single process without MPI.

    All ranks must call the collective methods in the same order. Algorithms do not call them
    directly, but through the map-reduce operations of `Executor`.
    """

    rank: int = 0
    rank_count: int = 1
    comm: Any = None  # the mpi4py communicator

    @property
    def is_root(self) -> bool:
        return self.rank == 0

    def get_local_slice(
        self, items: Sequence[Item], partition_index: int = 0, partition_count: int = 1
    ) -> Sequence[Item]:
        """Return this rank's slice of `items`, which are one of several similar-sized partitions.

        If the rank count divides `partition_count`, each partition goes to a single rank, so its
        sums are bit-identical to those of a run without MPI.
        """
        bounds = (
            min(max(rank * partition_count - partition_index * self.rank_count, 0), self.rank_count)
            for rank in (self.rank, self.rank + 1)
        )
        start, stop = (len(items) * bound // self.rank_count for bound in bounds)
        return items[start:stop]

    def gather_all(self, items: Iterable[Item]) -> list[Item]:
        """Return the `items` of all ranks, concatenated in rank order. Collective."""
        return list(chain(*self.comm.allgather(list(items))) if self.comm else items)

    def broadcast_from_root(self, value: Item) -> Item:
        """Return rank 0's `value` on every rank. Collective."""
        return self.comm.bcast(value) if self.comm else value

    def allreduce_sum(self, *arrays: Any) -> None:
        """Replace each C-contiguous array, in place, by its sum over the ranks. Collective."""
        for array in arrays if self.comm else ():
            assert array.flags.c_contiguous
            values = array.reshape(-1).view(array.real.dtype)
            for start in range(0, len(values), _MAX_MESSAGE_LENGTH):
                message = values[start : start + _MAX_MESSAGE_LENGTH]
                self.comm.Allreduce(message.copy(), message)

    def abort_all(self, status: int) -> None:
        """Terminate all ranks, which would otherwise block in their next collective call."""
        if self.comm:
            self.comm.Abort(status)


_world = Communicator()


def get_world_communicator() -> Communicator:
    """Return the communicator that `join_world` has set up."""
    return _world


@dataclass(frozen=True)
class Launch:
    """The tasks that one `mpirun` or `srun` started. By default, a single process."""

    task_count: int = 1
    task_index: int = 0
    local_task_count: int = 1  # on this node
    identifier: str = ""  # empty if the launcher exports none


def read_launch() -> Launch:
    """Return this process's launch, from the environment variables of its launcher."""
    environment = os.environ
    for count_name, index_name, local_count_name in _LAUNCHER_VARIABLES:
        if count_name in environment:
            return Launch(
                int(environment[count_name]),
                int(environment.get(index_name, 0)),
                int(environment.get(local_count_name, 0)) or _count_local_slurm_tasks(),
                " ".join(environment[name] for name in _LAUNCH_ID_VARIABLES if name in environment),
            )
    return Launch()


def _count_local_slurm_tasks() -> int:
    """Return this node's entry of SLURM_STEP_TASKS_PER_NODE, in which `2(x3),1` is 2, 2, 2, 1."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, repeat_count in runs for _ in range(int(repeat_count or 1))]
    return dict(enumerate(counts)).get(int(os.environ.get("SLURM_NODEID", 0)), 1)


def join_world(launch: Launch, command: str) -> str | None:
    """Form the world communicator, if MPI connects the tasks and all have this `command`.

    Returns the reason if several tasks were launched and they remain independent.
    """
    global _world
    _world = Communicator()
    if launch.task_count == 1:
        return None
    # Without a process management interface, Open MPI aborts the process during the import.
    if not any(name.startswith(_PMI_PREFIXES) for name in os.environ):
        return "srun provides no MPI interface (see its --mpi option)"
    try:
        import mpi4py

        mpi4py.rc.thread_level = "funneled"
        from mpi4py import MPI
        from mpi4py.util import pkl5
    except (ImportError, RuntimeError) as error:
        return f"mpi4py cannot be imported ({str(error).splitlines()[0]})"
    comm = pkl5.Intracomm(MPI.COMM_WORLD)
    if comm.size != launch.task_count:
        return f"the MPI library of mpi4py connects only {comm.size} (use that library's mpirun)"
    if len(set(comm.allgather(command))) > 1:
        return "their commands differ"
    _world = Communicator(comm.rank, comm.size, comm)
    return None


def run_once(launch: Launch, command: str, directory: Path, run_command: Callable[[], int]) -> int:
    """Call `run_command` in only one of the tasks that have this `command`; return its status.

    The environment does not distinguish identical tasks from a task farm, so the first task to
    lock the command's file in `directory` runs, and records its exit status there. The others wait,
    because their next command may read the output. The launch's last task removes the file.
    """
    lock_path = directory / f".tasks_{hashlib.sha256(os.fsencode(command)).hexdigest()[:16]}"
    with lock_path.open("a+", encoding="ascii") as lock_file:

        def write_record(status: int, task_indices: list[int]) -> None:
            lock_file.truncate(0)
            lock_file.write(json.dumps([launch.identifier, status, task_indices]))
            lock_file.flush()

        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX)
        except OSError as error:
            raise InputError(
                f"{directory}: has no file locks ({error.strerror}), which {launch.task_count} "
                "tasks without MPI require; start one task, or write to another file system"
            ) from None
        lock_file.seek(0)
        identifier, status, task_indices = json.loads(lock_file.read() or "[null, 0, []]")
        # A task that is already recorded is repeating the command. Without an identifier, a
        # recorded failure may be that of an earlier launch.
        is_repeated = launch.task_index in task_indices or (status and not launch.identifier)
        if identifier != launch.identifier or is_repeated:
            task_indices = []
            write_record(1, [launch.task_index])  # the status if this task is killed
            status = run_command()
        task_indices.append(launch.task_index)
        write_record(status, task_indices)
        if len(task_indices) == launch.task_count:
            lock_path.unlink(missing_ok=True)
    return int(status)
