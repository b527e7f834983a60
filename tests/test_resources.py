"""Full or read-only disks, the spectrum cache and the memory limit do not change results."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_same_results

from scipion_mlf import InputError
from scipion_mlf.algorithms.imaging.fourier import get_fourier_sampling
from scipion_mlf.io.particle_formats import MAX_PARTICLE_COUNT
from scipion_mlf.io.particles import ParticleTable
from scipion_mlf.jobs.context import open_job
from scipion_mlf.options import ParticleOptions
from scipion_mlf.tests.synthetic import DIAMETER

SMALL_DISK_SCRIPT = """
import shutil, subprocess, sys
from scipion_mlf.cli import main

data, disk, backup, command = sys.argv[1:]
for arguments in f"--bind -o ro {data} {data}", f"-t tmpfs none {disk}":
    subprocess.run(["mount", *arguments.split()], check=True)
statuses = [main([*command.split(), "--out", f"{data}/out"])]
for kilobytes in 300, 1500, 2200, 50_000:
    subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)
    statuses.append(main([*command.split(), "--out", disk]))
shutil.copytree(disk, backup)
print(statuses)
"""


def test_run_on_read_only_data_resumes_after_repeated_disk_full_errors(
    mixture, finished_run, tmp_path
):
    if subprocess.getstatusoutput(f"unshare -rm mount -t tmpfs none {tmp_path}")[0]:
        pytest.skip("needs a private mount namespace")
    (tmp_path / "disk").mkdir()
    options = f"--reference {mixture.reference} --classes 2 --diameter {DIAMETER}"
    directories = mixture.star.parent, tmp_path / "disk", tmp_path / "backup"
    argv = ["unshare", "-rm", sys.executable, "-c", SMALL_DISK_SCRIPT, *directories]
    command = f"classify3d {mixture.star} {options}"
    process = subprocess.run([*argv, command], capture_output=True, text=True)
    assert process.stdout.endswith("[2, 1, 1, 1, 0]\n"), process.stdout + process.stderr
    rejection, *failures = process.stderr.splitlines()
    assert "Read-only file system; give another --out" in rejection
    assert all("could not be written" in line for line in failures)
    assert_same_results(tmp_path / "backup", finished_run)


def test_cache_returns_the_spectra_without_rereading_the_images(mixture, tmp_path, rng):
    with open_job(mixture.star, ParticleOptions(), tmp_path, DIAMETER) as (data, resources, _):
        particles = data.particles
        with resources.cache_spectra(data, 8):
            for max_shell in (4, 5, 9, 6, 12, 15):
                indices = rng.permutation(600)[:400]
                sampling = get_fourier_sampling(32, max_shell)
                cached = particles.load_spectra(indices, sampling)[0]
                np.testing.assert_array_equal(cached, particles.compute_fft(indices, sampling))
            assert not any(tmp_path.iterdir())
            before = particles.load_spectra(indices, get_fourier_sampling(32, 12))[0]
            particles.normalization_factor[:] = 0
            np.testing.assert_array_equal(
                particles.load_spectra(indices, get_fourier_sampling(32, 12))[0], before
            )


def test_memory_limit_and_scratch_directory_do_not_change_the_result(
    classify_mixture, finished_run, tmp_path, caplog
):
    with caplog.at_level("INFO"):
        classify_mixture(tmp_path / "out", threads=16, memory=0.6, scratch=tmp_path / "scratch/run")
    assert "memory limit of 0.6 GB allows" in caplog.text
    assert_same_results(tmp_path / "out", finished_run)
    assert not any((tmp_path / "scratch/run").iterdir())


def test_excessive_particle_count_is_rejected_before_reading(tmp_path):
    (tmp_path / "huge.star").write_text("data_\nloop_\n_rlnImageName\n" + "a\n" * 21_000_000)
    np.lib.format.open_memmap(tmp_path / "huge.cs", "w+", [("uid", "u8")], (21_000_000,))
    for name in ("huge.star", "huge.cs"):
        with pytest.raises(InputError, match=f"over {MAX_PARTICLE_COUNT:,} particles"):
            ParticleTable(tmp_path / name)
