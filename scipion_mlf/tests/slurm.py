"""A single-node Slurm cluster that listens only on loopback and uses a private MUNGE key."""

import getpass
import os
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "mpirun")

CONFIGURATION_TEMPLATE = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={directory}/munge
SlurmUser={user}
SlurmdUser={user}
StateSaveLocation={directory}
SlurmdSpoolDir={directory}
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000 {gpu_settings}
PartitionName=main Nodes=ALL State=UP
"""


def _find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "Slurm did not start within the timeout of 60 s"
        time.sleep(0.2)


@contextmanager
def run_slurm_cluster(gpu_count=0):
    """Run the cluster, and set SLURM_CONF so that Slurm's commands use it within the context.

    The node has `gpu_count` GPUs, at most 2, for which Slurm accepts any device files.
    """
    with ExitStack() as stack:

        def start_daemon(command):
            daemon = stack.enter_context(subprocess.Popen(command.split()))
            stack.callback(daemon.terminate)

        directory = Path(stack.enter_context(TemporaryDirectory()))
        host = socket.gethostname().partition(".")[0]
        directory.chmod(0o711)
        (directory / "key").touch(0o600)
        (directory / "key").write_bytes(os.urandom(128))
        settings = {"host": host, "directory": directory, "user": getpass.getuser()}
        settings["gpu_settings"] = f"Gres=gpu:{gpu_count}\nGresTypes=gpu" if gpu_count else ""
        device_paths = ("/dev/null", "/dev/zero")[:gpu_count]
        (directory / "gres.conf").write_text("".join(f"Name=gpu File={p}\n" for p in device_paths))
        text = CONFIGURATION_TEMPLATE.format(
            ports=[_find_free_port(), _find_free_port()], **settings
        )
        (directory / "slurm.conf").write_text(text)
        stack.callback(os.environ.pop, "SLURM_CONF")
        os.environ["SLURM_CONF"] = str(directory / "slurm.conf")
        file_flags = " ".join(
            f"--{kind}-file={directory}/{kind}" for kind in ("key", "pid", "seed")
        )
        start_daemon(f"munged --foreground --socket={directory}/munge {file_flags}")
        _wait_until((directory / "munge").exists)
        start_daemon("slurmctld -D")
        start_daemon("slurmd -D")
        _wait_until(lambda: "idle" in subprocess.getoutput("sinfo"))
        yield
