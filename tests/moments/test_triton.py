"""The Triton kernels compile, and `auto` takes them only once they have matched plain torch."""

import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import seg_uncertainty as su
from seg_uncertainty.moments import backends
from seg_uncertainty.sampling.masks import DropoutMasks
from tests.sampling.support import evaluator, images, small_net

pytest.importorskip("triton")

from seg_uncertainty.moments import triton_kernels
from seg_uncertainty.sampling import masks_triton

CUDA = torch.device("cuda", 0)
TRIALS = [
    (triton_kernels, ()),
    *((masks_triton, (dtype,)) for dtype in (torch.float32, torch.bfloat16, torch.float16)),
]
on_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)


@pytest.fixture(autouse=True)
def untried():
    backends.trial_failure.cache_clear()
    yield
    backends.trial_failure.cache_clear()


@pytest.mark.slow
def test_every_kernel_compiles_for_sm_90_and_reads_16_bytes_at_a_time(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.moments.compile_triton"]
    done = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels, wide_loads = zip(*map(str.split, done.stdout.splitlines()), strict=True)
    assert kernels == 3 * ("_variance", "_accumulate", *3 * ["_scale_kept"])
    assert "0" not in wide_loads[:5]


@on_triton
@pytest.mark.parametrize(("module", "arguments"), TRIALS)
def test_a_trial_passes_under_any_defaults_and_draws_no_random_number(backend, module, arguments):
    states = [torch.get_rng_state, *[torch.cuda.get_rng_state] * (backend[1].type == "cuda")]
    before = [state() for state in states]
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast(backend[1].type):
            assert backends.trial_failure(module.__name__, backend[1], *arguments) is None
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(torch.equal(state(), old) for state, old in zip(states, before, strict=True))


@on_triton
@pytest.mark.parametrize(
    ("module", "name"),
    [(triton_kernels, "_variance"), (triton_kernels, "_accumulate"), (masks_triton, "_scale_kept")],
)
@pytest.mark.parametrize("fault", ["wrong", "nan", "raises"])
def test_a_trial_quietly_finds_a_faulty_kernel(backend, monkeypatch, module, name, fault):
    launch = module.launch

    def faulty(kernel, programs, device, source, result, *rest):
        launch(kernel, programs, device, source, result, *rest)
        if kernel is getattr(module, name):
            warnings.warn("from the compiler", stacklevel=1)
            if fault == "raises":
                raise subprocess.CalledProcessError(1, "gcc")
            result.view(-1)[-1] += 0.01 if fault == "wrong" else torch.nan

    monkeypatch.setattr(module, "launch", faulty)
    arguments = [torch.float32] if module is masks_triton else []
    with warnings.catch_warnings(record=True, action="always") as caught:
        reason = backends.trial_failure(module.__name__, backend[1], *arguments)
    assert ("gcc" if fault == "raises" else "differ") in reason
    assert not caught


@pytest.mark.parametrize("passes", [True, False])
def test_auto_follows_one_trial_for_each_device(monkeypatch, passes):
    tried = []

    def trial(device):
        tried.append(device.index)
        assert passes

    monkeypatch.setattr(triton_kernels, "trial", trial)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert backends.fused_kernels("auto", CUDA, 100) is None and not tried
    for index in (0, 0, 1):
        found = backends.fused_kernels("auto", torch.device("cuda", index), 10**9)
        assert found is (triton_kernels if passes else None)
    assert tried == [0, 1]


def test_auto_takes_no_kernel_that_is_missing_or_interpreted(monkeypatch):
    monkeypatch.setattr(triton_kernels, "trial", lambda device: None)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert backends.fused_kernels("auto", CUDA, 10**9) is None
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setitem(sys.modules, triton_kernels.__name__, None)
    assert backends.fused_kernels("auto", CUDA, 10**9) is None


def test_where_triton_cannot_launch_auto_gives_the_cpus_maps(gpu, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    model, inputs = small_net(), images(size=(160, 160))
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    with warnings.catch_warnings(action="error"):
        found = evaluator(model, device="cuda").predict(inputs)
    assert backends.trial_failure.cache_info().currsize == 2
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    torch.testing.assert_close(found.variance.cpu(), evaluator(model).predict(inputs).variance)


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_on_a_gpu_dropout_takes_the_kernel_and_gives_the_cpus_values(dtype, monkeypatch):
    masks, values = DropoutMasks.draw(("layer",), 0.3, range(4), None), images(4, (300, 400)).to(dtype)
    expected = masks.scale_kept(values, 1 / 0.7)
    assert backends.trial_failure(masks_triton.__name__, CUDA, dtype) is None
    monkeypatch.delattr(DropoutMasks, "kept")
    assert torch.equal(masks.scale_kept(values.to(CUDA), 1 / 0.7).cpu(), expected)


@on_triton
@pytest.mark.parametrize("count", [8, 9, 10, 20])
def test_the_variance_over_several_blocks_of_pixels_and_of_samples(backend, count):
    samples = torch.rand(count, 2, 2, 700, generator=torch.Generator().manual_seed(0))
    found = su.predictive_variance(samples.to(backend[1]), backend="triton").cpu()
    torch.testing.assert_close(
        found.double(), samples.double().var(0, correction=0).sum(1), rtol=1e-5, atol=0
    )
