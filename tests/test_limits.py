"""Default threads and memory follow cgroup, Slurm and address-space limits."""

import os
import subprocess
import sys

import pytest

from scipion_mlf.jobs import resources
from scipion_mlf.options import RunOptions
from scipion_mlf.ranks import Communicator

CPU_COUNT = 64
PHYSICAL_GIGABYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
V1_UNLIMITED = 9223372036854771712


@pytest.fixture(autouse=True)
def simulate_unlimited_node(monkeypatch, tmp_path):
    monkeypatch.setattr(resources, "PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setattr(resources, "get_affinity", lambda: set(range(CPU_COUNT)))
    monkeypatch.setattr(os, "cpu_count", lambda: CPU_COUNT)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


def write_files(directory, contents):
    for name, text in contents.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(f"{text}\n")


def get_defaults():
    return resources.get_resource_limits(RunOptions(), Communicator())


def test_node_without_limits_gives_all_cpus_and_memory():
    assert get_defaults() == (CPU_COUNT, PHYSICAL_GIGABYTES)


def test_cgroup_v2_limits_of_parents_apply_and_are_shared_by_tasks(tmp_path, monkeypatch):
    files = {
        "cgroup": "0::/job/step/task",
        "mountinfo": f"30 23 0:26 / {tmp_path}/v2 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate",
        "v2/job/cpu.max": "650000 100000",
        "v2/job/memory.max": 900_000_000,
        "v2/job/step/memory.high": 800_000_000,
        "v2/job/step/task/cpu.max": "max 100000",
        "v2/job/step/task/memory.max": "max",
        "v2/job/step/task/memory.stat": "anon 4096",
        "v2/sibling/memory.max": 1,
    }
    write_files(tmp_path, files)
    assert get_defaults() == (6, 0.8)
    assert resources.get_resource_limits(RunOptions(threads=9, memory=3), Communicator()) == (9, 3)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "8")
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "2")
    assert get_defaults() == (3, 0.4)


def test_cgroup_v1_limits_apply_in_a_container_that_mounts_a_subtree(tmp_path):
    files = {
        "cgroup": "4:memory:/pod/box/task\n3:cpuset:/\n2:cpu,cpuacct:/pod/box/task\n0::/",
        "mountinfo": f"1 0 0:1 /pod/box {tmp_path}/cpu ro - cgroup cgroup rw,cpu,cpuacct\n"
        f"2 0 0:2 /pod/box {tmp_path}/memory ro - cgroup cgroup rw,memory",
        "cpu/cpu.cfs_quota_us": 50_000,
        "cpu/cpu.cfs_period_us": 100_000,
        "cpu/task/cpu.cfs_quota_us": -1,
        "cpu/task/cpu.cfs_period_us": 100_000,
        "memory/memory.limit_in_bytes": 700_000_000,
        "memory/task/memory.limit_in_bytes": V1_UNLIMITED,
    }
    write_files(tmp_path, files)
    assert get_defaults() == (1, 0.7)
    write_files(tmp_path, {"memory/memory.stat": "rss 1\nhierarchical_memory_limit 500000000"})
    assert get_defaults() == (1, 0.5)


@pytest.mark.parametrize(
    ("variables", "expected_threads", "expected_mebibytes"),
    [
        ("CPUS_ON_NODE=8 MEM_PER_NODE=800 NTASKS=4 TASKS_PER_NODE=4", 8, 800),  # a batch script
        ("CPUS_PER_TASK=3 MEM_PER_CPU=100", 3, 300),
        ("CPUS_ON_NODE=8 MEM_PER_CPU=100 MEM_PER_NODE=0", 8, 800),
        ("CPUS_ON_NODE=8 MEM_PER_GPU=300 GPUS_ON_NODE=2", 8, 600),
        ("CPUS_ON_NODE=8 MEM_PER_NODE=800 STEP_NUM_TASKS=4 STEP_TASKS_PER_NODE=4", 2, 200),
        ("CPUS_ON_NODE=1 MEM_PER_CPU=800 STEP_NUM_TASKS=4 STEP_TASKS_PER_NODE=4", 1, 200),
        (
            "CPUS_ON_NODE=8 MEM_PER_CPU=100 STEP_NUM_TASKS=10 STEP_TASKS_PER_NODE=4(x2),2 NODEID=2",
            4,
            400,
        ),
    ],
)
def test_slurm_limits_are_shared_by_the_tasks_on_a_node(
    monkeypatch, variables, expected_threads, expected_mebibytes
):
    for assignment in variables.split():
        monkeypatch.setenv(*f"SLURM_{assignment}".split("="))
    assert get_defaults() == (expected_threads, expected_mebibytes * 2**20 / 1e9)


def test_address_space_limit_bounds_the_memory():
    script = """
import resource
from scipion_mlf.jobs.resources import get_resource_limits
from scipion_mlf.options import RunOptions
from scipion_mlf.ranks import Communicator
resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
print(get_resource_limits(RunOptions(), Communicator())[1])"""
    assert 0.5 < float(subprocess.check_output([sys.executable, "-c", script])) < 1
