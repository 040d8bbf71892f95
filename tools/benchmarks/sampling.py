"""From an image to its variance map: time and memory, against the other libraries."""

import itertools
import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial

import torch

from benchmarks.contenders import Make, Run, build, contenders, ours
from benchmarks.measure import added_mib, header, in_new_process, interleaved, row, seconds
from seg_uncertainty.core.hardware import computes_natively

# A peer may put all samples in one batch up to this many pixels, which takes about 6 GB for the U-Net.
_BATCH_PIXELS = 4_000_000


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
