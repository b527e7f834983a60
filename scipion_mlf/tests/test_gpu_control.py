"""Scipion's GPU control sets the job's --gpu and the request to the queue. No GPU is needed."""

import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np

from scipion_mlf import protocols
from scipion_mlf.protocols import ProtMlfClassify2D, ProtMlfClassify3D, ProtMlfStream2D

from .project import ProjectTest, wait_until
from .slurm import PROGRAMS, run_slurm_cluster
from .synthetic import create_two_states, simulate_dataset

GPU_PROTOCOLS = ProtMlfClassify2D, ProtMlfClassify3D, ProtMlfStream2D


def enable_queue(run):
    run._useQueue.set(True)
    run.setQueueParams(["main", {"JOB_TIME": "1", "JOB_MEMORY": "2000"}])


def get_gpu_arguments(command):
    """Return the values of --gpu in the shell `command`, or None if it lacks the flag."""
    _, flag, remainder = command.partition(" --gpu ")
    return shlex.split(remainder.partition("--")[0]) if flag else None


class JobIntercepted(Exception):
    """Ends a step at the point where it would start its job."""


class TestMlfGpuControl(ProjectTest):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        rng = np.random.default_rng(0)
        dataset = simulate_dataset(cls.data_directory, rng, create_two_states(rng), 200, 20)
        cls.import_run = cls.importParticles(dataset)

    def create_saved_run(self, protocol_class=ProtMlfClassify2D, **values):
        run = self.createRun(protocol_class, self.import_run, classes=2, **values)
        self.proj.saveProtocol(run)
        return run

    def require_manual_hosts_file(self, run):
        if run.getHostConfig().getQueueSystem().getName() != "Slurm for scipion-mlf":
            self.skipTest("needs the hosts.conf of the manual")

    def capture_command(self, run):
        """Execute the steps of `run` up to its first job, and return that job's arguments."""
        run.makePathsAndClean()
        Path(run.getStderrLog()).touch()
        run._steps = []
        run._insertAllSteps()
        with patch.object(run, "runJob", side_effect=JobIntercepted) as run_job:
            for step in run._steps[:2]:  # the conversion and the job, or the one streaming step
                with suppress(JobIntercepted):
                    step._runFunc()
        run_job.assert_called_once()
        self.proj.mapper.commit()
        return run_job.call_args.args[1]

    def test_only_alignment_protocols_have_the_control_and_no_form_has_a_plain_field(self):
        expected_classes = (*GPU_PROTOCOLS, protocols.ProtMlfAbInitio, protocols.ProtMlfRefine)
        for name in protocols.__all__:
            protocol = getattr(protocols, name)()
            self.assertEqual(protocol.allowsGpu(), type(protocol) in expected_classes, name)
            self.assertFalse(protocol.usesGpu() or protocol.hasAttribute("gpu"), name)

    def test_control_adds_gpu_flag_and_changes_no_other_argument(self):
        for protocol_class in GPU_PROTOCOLS:
            run = self.create_saved_run(protocol_class, gpuList="3, 1-2")
            cpu_command = self.capture_command(run)
            self.assertIsNone(get_gpu_arguments(cpu_command))
            run.useGpu.set(True)
            gpu_command = self.capture_command(run)
            self.assertEqual(get_gpu_arguments(gpu_command), ["3", "1", "2"])
            self.assertEqual(gpu_command.replace(" --gpu 3 1 2", ""), cpu_command)

    def test_queue_gets_count_of_distinct_ids_and_job_gets_ids_from_zero(self):
        for use_gpu, gpu_list, expected_arguments in (
            (False, "2 3", None),
            (False, "all", None),
            (True, "3", ["0"]),
            (True, "5 5 2 2", ["0", "1"]),
        ):
            run = self.create_saved_run(useGpu=use_gpu, gpuList=gpu_list)
            enable_queue(run)
            self.assertEqual(run.getSubmitDict()["GPU_COUNT"], len(expected_arguments or ()))
            self.assertEqual(get_gpu_arguments(self.capture_command(run)), expected_arguments)

    def test_invalid_control_fails_validation_only_if_it_is_on(self):
        for protocol_class, values, expected_message in (
            (ProtMlfClassify2D, {"method": 1}, 'mlf-2007 does not run on a GPU; set "GPU IDs"'),
            (ProtMlfClassify2D, {"method": 2}, 'to No, or "Method" to mlf'),
            (ProtMlfClassify3D, {"gpuList": "all"}, "GPU IDs is all; give an integer"),
            (ProtMlfClassify3D, {"gpuList": None}, '"GPU IDs" is empty'),
            (ProtMlfStream2D, {"gpuList": " "}, '"GPU IDs" is empty'),
        ):
            run = self.create_saved_run(protocol_class, **values)
            self.assertEqual(run.validate(), [])
            run.useGpu.set(True)
            self.assertIn(expected_message, " ".join(run.validate()))
            self.assertEqual(run.getGpuList(), [])

    def test_run_on_missing_gpu_fails_with_cause_in_one_line(self):
        run = self.create_saved_run(useGpu=True, gpuList="1023")
        self.proj.launchProtocol(run, wait=True)
        self.assertTrue(run.isFailed())
        causes = '"GPU IDs" needs \\w+, which is not installed|no CUDA GPU|there is no GPU 1023'
        self.assertRegex(run.getErrorMessage(), rf"\A.*Protocol failed: ({causes}).*\Z")

    def test_cpu_run_requests_no_gpu_from_slurm(self):
        run = self.create_saved_run()
        self.require_manual_hosts_file(run)
        enable_queue(run)
        command = run.getHostConfig().getSubmitCommand() % run.getSubmitDict()
        expanded_argv = subprocess.getoutput(f"echo {command}").split()
        self.assertEqual(expanded_argv, ["sbatch", run.getSubmitDict()["JOB_SCRIPT"]])

    def test_slurm_allocates_gpus_and_mpi_ranks_get_renumbered_ids(self):
        run = self.create_saved_run(useGpu=True, gpuList="4 6")
        self.require_manual_hosts_file(run)
        if not all(map(shutil.which, PROGRAMS)):
            self.skipTest(f"needs {', '.join(PROGRAMS)}")
        run.numberOfThreads.set(1)
        run.numberOfMpi.set(2)
        enable_queue(run)
        with run_slurm_cluster(gpu_count=2):
            self.proj.launchProtocol(run)
            job = subprocess.getoutput("scontrol show job")
            self.assertRegex(job, "TresPerNode=gres.gpu.2")
            wait_until(self.proj, [run])
        self.assertRegex(Path(run.getStdoutLog()).read_text(), "mpirun -np 2 .* --gpu 0 1 ")
        # The job itself succeeds only on a machine with two GPUs.
        self.assertTrue(run.isFinished() or "GPU" in run.getErrorMessage(), run.getErrorMessage())
