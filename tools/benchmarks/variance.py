"""`predictive_variance` on stored samples: time, and scratch memory."""

from argparse import Namespace
from functools import partial

import torch

import seg_uncertainty as su
from benchmarks.contenders import textbook_variance
from benchmarks.measure import added_mib, header, in_new_process, interleaved, row

SHAPE = (20, 2, 19, 256, 512)


def _scratch(device: str) -> float:
    samples = torch.rand(SHAPE, device=device)
    job = partial(su.predictive_variance, backend="einsum", memory_budget="16MiB")
    job(samples[..., :1, :8])
    return added_mib(lambda: job(samples), device) - samples[0, :, 0].nbytes / 2**20


def _elementwise(samples: torch.Tensor) -> torch.Tensor:
    """The formula as running sums, without the matrix products that make its einsums slow."""
    total, squares = torch.zeros_like(samples[0]), torch.zeros_like(samples[0])
    for sample in samples:
        total += sample
        squares.addcmul_(sample, sample)
    return squares.addcmul_(total, total, value=-1 / len(samples)).sum(1) / len(samples)


def variance(options: Namespace) -> None:
    samples = torch.randn(SHAPE, device=options.device).softmax(2)
    jobs = {"textbook formula": partial(textbook_variance, samples), "sum()": samples.sum}
    jobs["the formula as running sums"] = partial(_elementwise, samples)
    for backend in ("einsum", "numba" if options.device == "cpu" else "triton"):
        jobs[backend] = partial(su.predictive_variance, samples, backend=backend)
    interleaved(jobs, 1)
    times = interleaved(jobs, 3 * options.rounds)
    header(f"{'×'.join(map(str, SHAPE))} samples", "Time (ms)", "Speed over the formula", "Time over sum()")
    for name, time in times.items():
        row(
            [
                name,
                f"{1000 * time:.1f}",
                f"{times['textbook formula'] / time:.1f}×",
                f"{time / times['sum()']:.2f}",
            ]
        )
    scratch = in_new_process(_scratch, options.device)
    print(f"\neinsum at a budget of 16 MiB adds {scratch:.1f} MiB beyond its result.")
