"""From an image to its variance map: time and memory, against the textbook loop.

It includes baal and torch-uncertainty if they are installed. docs/performance.md gives the method.
"""

import argparse
import copy
import itertools
import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial

import torch

import seg_uncertainty as su
from seg_uncertainty.core.hardware import computes_natively
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.models.distilled import DistilledHead, set_head
from seg_uncertainty.training.distillation.teacher import Teacher
from tools import header, row
from tools.benchmarks.contenders import (
    MODELS,
    Make,
    Run,
    build,
    contenders,
    ours,
    textbook,
    textbook_variance,
)
from tools.benchmarks.measure import added_mib, in_new_process, interleaved, seconds

# A peer may put all samples in one batch up to this many pixels, which takes about 6 GB for the U-Net.
_BATCH_PIXELS = 4_000_000
_STORED_SAMPLES = (20, 2, 19, 256, 512)
_SMALL_IMAGE = (64, 64)


def on_new_images(run: Run, size: Sequence[int], device: str) -> Callable[[], torch.Tensor]:
    """Two images in turn, since a cache would answer the first pass over a repeated one."""
    images = itertools.cycle(torch.randn(2, 1, 3, *size, device=device))
    return lambda: run(next(images))


def _entrants(samples: int, options: Namespace) -> dict[str, dict[str, Make]]:
    found = contenders(batched=samples * math.prod(options.size) <= _BATCH_PIXELS)
    found["ours"] = {"fp32": ours}
    if computes_natively(torch.device(options.device), torch.bfloat16):
        found["ours, bf16"] = {"bf16": partial(ours, precision="bf16")}
    return found


def race(options: Namespace) -> None:
    """Each library runs all its settings once, and its fastest one is then timed."""
    names = list(_entrants(1, options))
    header(
        "Model",
        "T",
        *(f"{name} (s)" for name in names),
        *(f"Over {name}" for name in names if "ours" not in name),
    )
    for name, samples in itertools.product(options.models, options.samples):
        model, jobs, chosen = build(name).to(options.device), {}, {}
        if options.channels_last:
            model.to(memory_format=torch.channels_last)
        for library, settings in _entrants(samples, options).items():
            trials = {}
            for setting, make in settings.items():
                # Two samples warm the caches of torch, which all settings share.
                assert on_new_images(make(model, 2), options.size, options.device)().mean() > 0, library
                trials[setting] = on_new_images(make(model, samples), options.size, options.device)
                if options.device != "cpu":
                    # cuDNN chooses its kernels at the first batch of each size.
                    seconds(trials[setting])
            if len(trials) > 1 or "ours" in library:
                chosen[library] = min(trials, key=lambda setting: seconds(trials[setting]))
            jobs[library] = trials[chosen.get(library, next(iter(trials)))]
        times = interleaved(jobs, options.rounds)
        notes = {library: f", {setting}" for library, setting in chosen.items() if "ours" not in library}
        ratios = (
            " / ".join(f"{times[library] / times[own]:.1f}×" for own in names if "ours" in own)
            for library in names
            if "ours" not in library
        )
        row([name, samples, *(f"{times[library]:.3g}{notes.get(library, '')}" for library in names), *ratios])


def _peak(make: Make, name: str, samples: int, options: Namespace) -> float:
    model = build(name).to(options.device)
    # A small image first loads the code, which is not the job's memory.
    make(model, 2)(torch.randn(1, 3, 96, 96, device=options.device))
    return added_mib(on_new_images(make(model, samples), options.size, options.device), options.device)


def memory(options: Namespace) -> None:
    """MiB that one image adds to the peak, each in a new process. The peers loop, which takes least."""
    makers = {library: settings["loop"] for library, settings in contenders(batched=False).items()}
    makers |= {"ours": ours, f"ours, {options.budget}": partial(ours, memory_budget=options.budget)}
    header("Model", "T", *(f"{library} (MiB)" for library in makers))
    for name, samples in itertools.product(options.models, options.samples):
        peaks = (in_new_process(_peak, make, name, samples, options) for make in makers.values())
        row([name, samples, *(f"{peak:.0f}" for peak in peaks)])


def sizes(options: Namespace) -> None:
    """A folder in which every size differs, from a new evaluator, so that the capture is counted."""
    header("Model", "T", "Images", "Plain loop (s)", "Graph plan (s)", "Speed")
    images = [torch.randn(1, 3, 70 + 23 * n, 330 - 19 * n, device=options.device) for n in range(12)]
    for name, samples in itertools.product(options.models, options.samples):
        model = build(name).to(options.device)
        ours(model, 2)(torch.randn(1, 3, 96, 96, device=options.device))

        def folder(plan: bool, model: torch.nn.Module = model, samples: int = samples) -> None:
            list(map(ours(model, samples, plan=plan), images))

        plan, plain = interleaved({way: partial(folder, way) for way in (True, False)}, 1).values()
        row([name, samples, len(images), f"{plain:.2f}", f"{plan:.2f}", f"{plain / plan:.1f}×"])


def calibrated(options: Namespace) -> None:
    """What a calibration adds to a call on a small image, where checking the weights weighs most."""
    header("Model", "T", "Size", "Uncalibrated (ms)", "Calibrated (ms)", "Time over uncalibrated")
    images = torch.randn(4, 3, *_SMALL_IMAGE, device=options.device)
    for name, samples in itertools.product(options.models, options.samples):
        make = partial(su.EpistemicEvaluator, build(name).to(options.device), samples=samples)
        plain = make()
        evaluators = plain, make(calibration=plain.calibrate([(images, images.argmax(1))]))
        jobs = {index: partial(evaluator.predict, images[:1]) for index, evaluator in enumerate(evaluators)}
        interleaved(jobs, 2)
        without, with_ = interleaved(jobs, 5 * options.rounds).values()
        times = (f"{1000 * time:.1f}" for time in (without, with_))
        row([name, samples, "×".join(map(str, _SMALL_IMAGE)), *times, f"{with_ / without:.2f}×"])


def _scratch(device: str) -> float:
    samples = torch.rand(_STORED_SAMPLES, device=device)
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
    """`predictive_variance` on stored samples: time, and scratch memory."""
    samples = torch.randn(_STORED_SAMPLES, device=options.device).softmax(2)
    jobs = {"textbook formula": partial(textbook_variance, samples), "sum()": samples.sum}
    jobs["the formula as running sums"] = partial(_elementwise, samples)
    for backend in ("einsum", "numba" if options.device == "cpu" else "triton"):
        jobs[backend] = partial(su.predictive_variance, samples, backend=backend)
    interleaved(jobs, 1)
    times = interleaved(jobs, 3 * options.rounds)
    header(
        f"{'×'.join(map(str, _STORED_SAMPLES))} samples",
        "Time (ms)",
        "Speed over the formula",
        "Time over sum()",
    )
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


def distilled(options: Namespace) -> None:
    """What a distilled head costs. It has random weights, and the ordinary pass ends in its softmax."""
    header(
        "Model",
        "T",
        "Distilled, an approximation (s)",
        "Time over one ordinary pass",
        "Time over --one-pass",
        "Speed over our samples",
        "Speed over the textbook loop",
    )
    for name, samples in itertools.product(options.models, options.samples):
        model = build(name).to(options.device)
        image, student = torch.randn(1, 3, *options.size, device=options.device), copy.deepcopy(model)
        head = DistilledHead(Teacher([student], SamplingOptions(plan=False), image).head_record(image))
        for weight in head.parameters():
            torch.nn.init.normal_(weight, std=0.05)
        set_head(student, head)
        runs = [
            ours(student, samples),
            torch.no_grad()(lambda image, model=model: model(image).softmax(1)),
            su.EpistemicEvaluator(model, one_pass=True).predict,
        ]
        quick = {index: on_new_images(run, options.size, options.device) for index, run in enumerate(runs)}
        slow = {
            make: on_new_images(make(model, samples), options.size, options.device)
            for make in (ours, textbook)
        }
        interleaved(quick | slow, 1)
        own, *passes = interleaved(quick, 5 * options.rounds).values()
        again, *loops = interleaved({0: quick[0], **slow}, options.rounds).values()
        ratios = [f"{own / time:.2f}×" for time in passes] + [f"{time / again:.1f}×" for time in loops]
        row([name, samples, f"{own:.3g}", *ratios])


PARTS = {part.__name__: part for part in (race, memory, sizes, variance, calibrated, distilled)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("part", nargs="?", default="race", choices=PARTS, help="what to measure")
    parser.add_argument("--models", nargs="+", default=["unet"], choices=MODELS, help="the networks")
    parser.add_argument("--samples", nargs="+", type=int, default=[20], help="the values of T")
    parser.add_argument("--size", nargs=2, type=int, default=[352, 480], help="multiples of 32")
    parser.add_argument("--rounds", type=int, default=5, help="the timed turns of each library")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--channels-last", action="store_true", help="race: give all a channels-last model")
    parser.add_argument("--budget", default="256MiB", help="memory: the budget to try")


def run(options: argparse.Namespace) -> None:
    height, width = options.size
    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads, {height}×{width}")
    if options.part in ("race", "memory") and len(contenders(batched=False)) < 3:
        print("To include baal and torch-uncertainty: pip install '.[peers]'")
    PARTS[options.part](options)
