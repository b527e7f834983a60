"""The GPU path gives the CPU's results. Only the last test needs a GPU."""

import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import reduce
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import strict_device
from strict_device import StrictBackend, traffic

import scipion_mlf
from scipion_mlf.algorithms.backend import cuda
from scipion_mlf.algorithms.backend.arrays import register_backend
from scipion_mlf.algorithms.backend.executor import Executor
from scipion_mlf.algorithms.data.device_cache import DeviceSpectrumCache
from scipion_mlf.algorithms.em.e_step import run_e_step
from scipion_mlf.algorithms.em.map_update.consensus_difference import update_maps
from scipion_mlf.algorithms.em.pose_space import PoseSpace2D, PoseSpace3D
from scipion_mlf.algorithms.em.search.strategies import CoarseToFineSearch
from scipion_mlf.algorithms.methods.device_check import SimulatedProblem
from scipion_mlf.cli import main
from scipion_mlf.jobs import gpu
from scipion_mlf.tests.synthetic import (
    DIAMETER,
    create_two_states,
    draw_top_views,
    simulate_dataset,
)

POSE_SPACES = PoseSpace2D(mirrors=True), PoseSpace3D(PoseSpace2D.symmetry)
register_backend(StrictBackend())


def run_device_e_step(problem, indices):
    executor = Executor()
    executor.attach_device(StrictBackend())
    inputs = problem.particles, problem.config, executor, problem.model
    return executor, run_e_step(*inputs, CoarseToFineSearch(1, 4), problem.truth, indices, 1)[1]


def has_gpu():
    try:
        with cuda.open_gpu(0):
            return True
    except scipion_mlf.InputError:
        return False


@pytest.fixture
def strict_gpu(monkeypatch):
    monkeypatch.setattr(cuda, "open_gpu", lambda index: nullcontext(StrictBackend()))


@pytest.fixture(scope="module")
def launches():
    """A small launch of every portable kernel, for class averages and for maps."""
    pytest.importorskip("numba_cuda")
    results = []
    for pose_space in POSE_SPACES:
        strict_device.launched_kernels.clear()
        run_device_e_step(SimulatedProblem.from_size(pose_space, 16, 8), np.array([0, 4]))
        results += [(*key, values) for key, values in strict_device.launched_kernels.items()]
    source = "".join(path.read_text() for path in Path(scipion_mlf.__file__).parent.rglob("*.py"))
    assert len({dispatcher for dispatcher, *_ in results}) == source.count("@PortableKernel")
    return results


def test_every_kernel_agrees_with_the_cpu_in_the_cuda_simulator(launches, tmp_path):
    path = tmp_path / "launches.pickle"
    path.write_bytes(pickle.dumps([(d.py_func.__module__, d.__name__, a) for d, _, a in launches]))
    script = Path(__file__).with_name("simulate_cuda.py")
    environment = {**os.environ, "NUMBA_ENABLE_CUDASIM": "1"}
    subprocess.run([sys.executable, script, path], env=environment, check=True)
    for (dispatcher, _, inputs), (*_, outputs) in zip(launches, pickle.loads(path.read_bytes())):
        dispatcher(*(expected_outputs := deepcopy(inputs)))
        assert pickle.dumps(expected_outputs) != pickle.dumps(deepcopy(inputs))
        for expected, actual in zip(expected_outputs, outputs):
            tolerance = 1e-4 * np.nanmax(np.abs(expected))
            np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=dispatcher.__name__)


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)])
def test_every_kernel_compiles_for_cuda(launches, capability, monkeypatch):
    from scipion_mlf.algorithms.backend import cuda_kernels

    # numba asks the current device for the target of device functions, even if one is given.
    target = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: target)
    typeof = import_module("numba.cuda.typing.typeof").typeof
    for (dispatcher, _), arguments in {launch[:2]: launch[2] for launch in launches}.items():
        function = cuda_kernels.rebind_function(dispatcher)
        signature = tuple(map(typeof, arguments))
        code, _ = cuda_kernels.cuda.compile_ptx(function, signature, fastmath=True, cc=capability)
        assert ".target sm_{}{}".format(*capability) in code


@pytest.mark.parametrize("pose_space", POSE_SPACES, ids=["2D", "3D"])
def test_traffic_is_per_batch_and_excludes_cached_images(pose_space):
    problem = SimulatedProblem.from_size(pose_space, 32, 1024)
    particles = problem.particles
    sampling = particles.get_sampling().to_backend(StrictBackend())
    cache = DeviceSpectrumCache(
        len(particles), sampling, particles.compute_fft, particles.compute_fft
    )
    cache(np.arange(len(particles)), sampling)
    converged = replace(problem.truth, pose_converged=np.ones(len(particles), bool))
    problem = replace(problem, particles=replace(particles, cache=cache), truth=converged)
    counts = []
    for count in 4, 4, 1024:  # one batch per fold; the first run copies constants
        traffic.clear()
        run_device_e_step(problem, np.arange(count))
        counts.append(traffic.copy())
    _, few, many = counts
    assert many["launches"] == few["launches"] <= 4 * 20
    assert many["synchronisations"] == few["synchronisations"] <= 4 * 8
    for direction in "bytes to device", "bytes to host":
        assert many[direction] - few[direction] < 1024 * 600  # an image has 4,096 bytes


def test_images_that_do_not_fit_the_device_are_streamed(rng):
    particles = SimulatedProblem.from_size(POSE_SPACES[0], 32, 64).particles
    sampling = particles.get_sampling().to_backend(StrictBackend(free_bytes=200_000))
    cache = DeviceSpectrumCache(64, sampling, particles.compute_fft, particles.compute_fft)
    indices, smaller = rng.permutation(64)[:40], sampling.with_size(32, 9)
    for _ in range(2):
        traffic.clear()
        actual = cache(indices, smaller).get()
        np.testing.assert_allclose(actual, particles.compute_fft(indices, smaller.host), atol=1e-3)
    assert 0.3 < traffic["bytes to device"] / actual.nbytes < 0.9


def compare_with_cpu_run(job, dataset, directory, **options):
    results = [
        job(dataset.star, directory / name, diameter=DIAMETER, classes=2, gpu=indices, **options)
        for name, indices in (("cpu", ()), ("gpu", 0))
    ]
    cpu_purity, gpu_purity = (dataset.compute_purity(r.posteriors.argmax(axis=1)) for r in results)
    assert gpu_purity > 0.9
    assert gpu_purity == pytest.approx(cpu_purity, abs=0.01)


def test_classify2d_runs_on_strict_arrays(strict_gpu, tmp_path, rng):
    rotations = draw_top_views(rng, 300)
    dataset = simulate_dataset(tmp_path, rng, create_two_states(rng), 300, rotations=rotations)
    compare_with_cpu_run(scipion_mlf.classify2d, dataset, tmp_path)


def test_classify3d_runs_on_strict_arrays(
    strict_gpu, classify_mixture, mixture, finished_run, tmp_path
):
    traffic.clear()
    result = classify_mixture(tmp_path, gpu=0, threads=2)
    expected = mixture.compute_purity(np.load(finished_run / "posteriors.npy").argmax(axis=1))
    assert mixture.compute_purity(result.posteriors.argmax(axis=1)) == pytest.approx(
        expected, abs=0.01
    )
    assert traffic["launches"] > 1000


@pytest.mark.parametrize(
    "options",
    [
        {"keep_poses": True, "focus_sphere": (0, 0, 0, 60), "phase_flipped": True},
        {"local_search": 10, "scale": "particle"},
    ],
)
def test_search_modes_run_on_strict_arrays(strict_gpu, finished_run, tmp_path, options):
    common = {"diameter": DIAMETER, "classes": 1, "iterations": 1, **options}
    expected, actual = (
        scipion_mlf.classify3d(finished_run, tmp_path / name, gpu=indices, **common)
        for name, indices in (("cpu", ()), ("gpu", 0))
    )
    assert actual["iterations"][0]["log_likelihood"] == pytest.approx(
        expected["iterations"][0]["log_likelihood"], rel=1e-3
    )


def test_shared_basis_is_updated_on_strict_arrays():
    problem = SimulatedProblem.from_size(POSE_SPACES[1], 16, 64)
    weights = np.linspace([1, 0], [0, 1], 6, dtype=np.float32)
    maps = np.einsum("jk,fk...->fj...", weights, problem.model.maps)
    model = replace(problem.model, maps=maps).replace_priors(
        class_group=np.zeros(6, int), class_fractions=np.full(6, 1 / 6)
    )
    truth = replace(problem.truth, posteriors=np.full((64, 6), 1 / 6, np.float32))
    device, statistics = run_device_e_step(
        replace(problem, model=model, truth=truth), np.arange(64)
    )
    statistics = replace(statistics, accumulators=statistics.accumulators.to_host())
    expected, actual = (
        update_maps(problem.config, executor, model.priors, statistics, maps)[0]
        for executor in (Executor(), device)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3 * expected.max())


def test_cupy_has_every_function_that_the_device_path_calls():
    cupy = pytest.importorskip("cupy")
    for dimensions in 2, 3:
        gpu.verify_device(StrictBackend(), dimensions)
    for name in strict_device.used_functions:
        module = import_module("cupyx.scipy") if name.startswith("fft.") else cupy
        import_module("cupyx.scipy.fft")
        assert callable(reduce(getattr, name.split("."), module))


@pytest.mark.parametrize(
    "kernel_name", ["insert_slices", "_accumulate_normal_equations", "_score_objects"]
)
def test_faulty_device_is_refused(monkeypatch, mixture, tmp_path, kernel_name):
    class FaultyBackend(StrictBackend):
        def launch_kernel(self, dispatcher, arguments):
            super().launch_kernel(dispatcher, arguments)
            if dispatcher.__name__ == kernel_name:
                arguments[0 if kernel_name == "insert_slices" else -1].storage *= 1.02

    monkeypatch.setattr(cuda, "open_gpu", lambda index: nullcontext(FaultyBackend()))
    register_backend(FaultyBackend())
    try:
        with pytest.raises(scipion_mlf.InputError, match="differ from the CPU's"):
            scipion_mlf.classify3d(mixture.star, tmp_path / "run", gpu=0)
    finally:
        register_backend(StrictBackend())
    assert not (tmp_path / "run").exists()


def test_rounding_errors_of_a_device_are_accepted(rng):
    class RoundingBackend(StrictBackend):
        def launch_kernel(self, dispatcher, arguments):
            super().launch_kernel(dispatcher, arguments)
            if (
                isinstance(output := getattr(arguments[-1], "storage", None), np.ndarray)
                and output.dtype.kind == "f"
            ):
                output *= 1 + 1e-6 * rng.standard_normal(output.shape)

    register_backend(RoundingBackend())
    try:
        errors = [gpu.verify_device(RoundingBackend(), dimensions) for dimensions in (2, 3)]
    finally:
        register_backend(StrictBackend())
    assert 0 < max(errors) < 1e-4


def test_missing_gpu_is_refused_with_the_cause(capsys):
    assert main(["check-gpu", "--gpu", "1023"]) == 2
    message = capsys.readouterr().err
    assert any(cause in message for cause in ("not installed", "no CUDA GPU", "no GPU 1023"))


def test_real_gpu_gives_the_cpu_result(mixture, tmp_path):
    if not has_gpu():
        pytest.skip("needs a CUDA GPU")
    compare_with_cpu_run(scipion_mlf.classify3d, mixture, tmp_path, reference=mixture.reference)
