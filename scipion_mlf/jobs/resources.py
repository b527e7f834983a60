"""The default thread count and memory limit of a process."""

from __future__ import annotations

import logging
import os
import re
import resource
import socket
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Iterator, NamedTuple

from ..options import RunOptions
from ..ranks import Communicator, read_launch

log = logging.getLogger(__name__)

PROCESS_DIRECTORY = Path("/proc/self")
_SLURM_MEMORY_UNIT = 2**20  # bytes


class Limits(NamedTuple):
    """Upper bounds, infinite where there is none. `cpu_count` may be fractional."""

    cpu_count: float
    memory_bytes: float


def get_affinity() -> set[int]:
    """Return the CPUs that a cpuset, mpirun or `taskset` allows."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def get_resource_limits(options: RunOptions, ranks: Communicator) -> tuple[int, float]:
    """Return the thread count and the memory limit in GB. Collective over `ranks`.

    Each is the value in `options` or else an equal share, among the node's tasks, of the smallest
    limit that applies.
    """
    host, affinity = socket.gethostname(), get_affinity()
    local_affinities = [cpus for name, cpus in ranks.gather_all([(host, affinity)]) if name == host]
    task_count = len(local_affinities) if ranks.rank_count > 1 else read_launch().local_task_count
    cgroup, slurm = read_cgroup_limits(), read_slurm_limits(task_count)
    cpu_count = min(
        len(affinity) / sum(bool(affinity & cpus) for cpus in local_affinities),
        min(os.cpu_count() or 1, cgroup.cpu_count) / task_count,
        slurm.cpu_count,
    )
    thread_count = options.threads or max(int(cpu_count), 1)
    if ranks.rank_count > 1:
        log.info(f"{ranks.rank_count} ranks; threads in the first: {thread_count}.")
        if thread_count > len(affinity):
            log.warning(
                f"A rank's {thread_count} threads are bound to {len(affinity)} of the cores; "
                "give mpirun --bind-to none."
            )
    physical_bytes = os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()
    memory_bytes = min(
        min(physical_bytes, cgroup.memory_bytes) / task_count,
        slurm.memory_bytes,
        _read_address_space_limit(),
    )
    # The minimum over the ranks, since it may determine the number of classes.
    return thread_count, options.memory or min(ranks.gather_all([memory_bytes / 1e9]))


def read_slurm_limits(local_task_count: int) -> Limits:
    """Return one task's share of the Slurm allocation on this node."""

    def read_variable(name: str) -> float:
        return int(os.environ.get(f"SLURM_{name}") or 0) or inf  # --mem=0 requests all memory

    cpu_count = min(
        read_variable("CPUS_PER_TASK"), read_variable("CPUS_ON_NODE") / local_task_count
    )
    mebibytes = min(
        read_variable("MEM_PER_NODE") / local_task_count,
        read_variable("MEM_PER_CPU") * cpu_count,
        read_variable("MEM_PER_GPU") * read_variable("GPUS_ON_NODE") / local_task_count,
    )
    return Limits(cpu_count, mebibytes * _SLURM_MEMORY_UNIT)


def read_cgroup_limits() -> Limits:
    """Return the smallest CPU quota and memory limit of this process's cgroups and their parents.

    joblib's `cpu_count` reads only the root cgroup, and so misses the limits of systemd and Slurm.
    """
    cpu_counts, byte_counts = [inf], [inf]
    for directory in _list_cgroup_directories("cpu"):
        text = _read_files(directory, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if match := re.match(r"(\d+)\s+(\d+)", text):  # no quota is "max" in v2 and -1 in v1
            cpu_counts.append(int(match[1]) / int(match[2]))
    for directory in _list_cgroup_directories("memory"):
        # In v1, memory.stat has the limit of the parents that a container cannot see.
        names = "memory.max", "memory.high", "memory.limit_in_bytes", "memory.stat"
        pattern = r"(?m)^(?:hierarchical_memory_limit )?(\d+)$"
        byte_counts += map(int, re.findall(pattern, _read_files(directory, *names)))
    return Limits(min(cpu_counts), min(byte_counts))


def _list_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its mounted ancestors, in v2 and in v1's `controller`."""
    cgroup_paths = {}
    for line in _read_files(PROCESS_DIRECTORY, "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        cgroup_paths.update(dict.fromkeys(controllers.split(","), Path(path)))  # v2 has the key ""
    mounts = re.findall(
        r"(?m)^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$",
        _read_files(PROCESS_DIRECTORY, "mountinfo"),
    )
    for root, mount_point, file_system, mount_options in mounts:
        if file_system == "cgroup" and controller not in mount_options.split(","):
            continue
        cgroup = cgroup_paths.get(controller if file_system == "cgroup" else "")
        for ancestor in (cgroup, *cgroup.parents) if cgroup else ():
            with suppress(ValueError):  # the ancestor is outside the mounted subtree
                yield mount_point / ancestor.relative_to(root)


def _read_address_space_limit() -> float:
    """Return the bytes that `ulimit -v` leaves for resident memory."""
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    if limit == resource.RLIM_INFINITY:
        return inf
    # Libraries map much address space that never becomes resident.
    virtual_pages, resident_pages = (_read_files(PROCESS_DIRECTORY, "statm") or "0 0").split()[:2]
    return limit - (int(virtual_pages) - int(resident_pages)) * resource.getpagesize()


def _read_files(directory: Path, *names: str) -> str:
    """Return the concatenated text of those files that exist and are readable."""
    text = ""
    for name in names:
        with suppress(OSError):
            text += os.fsdecode((directory / name).read_bytes())
    return text
