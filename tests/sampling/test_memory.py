"""Scratch stays within the budget, and does not grow with the number of samples."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import seg_uncertainty as su
from tests.sampling.support import evaluator, images, small_net


def peak_bytes(function):
    """The most that `function` held at once, as torch's allocator reports it."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        function()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_variance_of_stored_samples_keeps_to_its_budget(dtype):
    samples, result = torch.rand(20, 2, 5, 100, 100, dtype=dtype), 4 * 2 * 100 * 100
    peak = peak_bytes(lambda: su.predictive_variance(samples, backend="einsum", memory_budget=2**19))
    assert result < peak <= result + 2**19


@pytest.mark.parametrize("plan", [True, False])
def test_ten_times_the_samples_take_no_more_memory(plan):
    def peak(samples):
        sampler = evaluator(small_net(), samples=samples, memory_budget="1MiB", plan=plan)
        inputs = images(size=(48, 48))
        sampler.predict(inputs)
        return peak_bytes(lambda: sampler.predict(inputs))

    assert peak(80) <= 1.1 * peak(8)
