"""The measurements of tools/gpu_check.py. Each stands alone, and gives one number."""

import copy
import importlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

import seg_uncertainty as su
from seg_uncertainty.core.hardware import resolve_device, without_tf32
from seg_uncertainty.moments.backends import trial_failure
from seg_uncertainty.sampling.masks import DropoutMasks
from seg_uncertainty.second_opinion.encoder import Encoder
from tools.benchmarks.contenders import CLASSES, Run, build, ours, variance_of
from tools.benchmarks.data import tiny_network, write_encoder, write_pictures
from tools.benchmarks.measure import interleaved, seconds

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MASKS = "seg_uncertainty.sampling.masks_triton"
# A kernel is called this often between two waits for the device, so that its launch is hidden.
_CALLS = 10
_PICTURES = 16


def trials(device: str) -> int:
    """The number of trials that `backend="auto"` runs, if all pass."""
    place = resolve_device(device)
    failures = [trial_failure("seg_uncertainty.moments.triton_kernels", place)]
    failures += [trial_failure(_MASKS, place, dtype) for dtype in DTYPES.values()]
    if any(failures):
        raise RuntimeError("; ".join(dict.fromkeys(filter(None, failures))))
    return len(failures)


def kernel_seconds(task: str, way: str, count: int, size: Sequence[int], rounds: int, device: str) -> float:
    """A `task` on float32 samples. The `way` is a backend, or a plain "read" or "copy"."""
    samples = torch.rand(count, 1, CLASSES, *size, device=device)
    job: Callable[[], object]
    if way in ("read", "copy"):
        job = samples.sum if way == "read" else partial(torch.mul, samples, 2)
    elif task == "variance":
        job = partial(su.predictive_variance, samples, backend=way)
    elif task == "moments":
        module = {"einsum": "einsum", "triton": "triton_kernels"}[way]
        accumulate = importlib.import_module(f"seg_uncertainty.moments.{module}").accumulate
        logits = samples[:, 0].flatten(2)
        job = partial(accumulate, logits, 0, *map(torch.zeros_like, (logits[0], logits[0], logits[0, 0])))
    else:
        masks = DropoutMasks.draw(("layer",), 0.5, range(count), None)
        job = partial(importlib.import_module(_MASKS).scale_kept, masks, samples, 2.0)

    def calls() -> None:
        for _ in range(_CALLS):
            job()

    seconds(job)
    return interleaved({way: calls}, rounds)[way] / _CALLS


def sampling_seconds(
    name: str, precision: str, way: str, count: int, size: Sequence[int], rounds: int, device: str
) -> float:
    """From an image on the device to its variance map. The `way` is "ours", "looped" or "batched"."""
    model, image = copy.deepcopy(_network(name)).to(device), _image(size).to(device)
    run = (
        ours(model, count, precision=precision) if way == "ours" else _textbook(model, count, precision, way)
    )
    # The first calls capture the graph, compile the kernels and fill the allocator's cache.
    for _ in range(2):
        variance = run(image)
    if not (variance.isfinite().all() and variance.mean() > 0):
        raise ArithmeticError("the variance is not finite, or is 0")
    return interleaved({way: partial(run, image)}, rounds)[way]


def map_error(name: str, count: int, size: Sequence[int], device: str) -> float:
    """The device's mean distance from the CPU's maps over another seed's, for the map where that is most.

    Rounding can change which pixel wins SegNet's pooling, so a fixed tolerance would not do.
    """

    def predict(**options: object) -> su.Prediction:
        return su.EpistemicEvaluator(_network(name), samples=count, **options).predict(_image(size))

    expected, other_seed = predict(), predict(seed=1)
    with without_tf32(torch.device(device)):
        found = predict(device=device)

    def distance(prediction: su.Prediction, field: str) -> Tensor:
        return (getattr(prediction, field).cpu() - getattr(expected, field)).abs().mean()

    fields = ("probs", "variance", "entropy", "mutual_information")
    return float(torch.stack([distance(found, f) / distance(other_seed, f) for f in fields]).max())


def encoder_seconds(size: Sequence[int], rounds: int, device: str) -> float:
    """For each picture of a batch, with an encoder of the default size."""
    with TemporaryDirectory() as folder:
        write_encoder(Path(folder), width=384, depth=12)
        encoder = Encoder(folder, resolve_device(device))
    pictures = torch.rand(_PICTURES, 3, *size)
    job = partial(encoder.features, pictures, (size[0] // encoder.patch, size[1] // encoder.patch))
    seconds(job)
    return interleaved({"encoder": job}, rounds)["encoder"] / _PICTURES


def folder_run(command: str, size: Sequence[int], device: str) -> tuple[float, float]:
    """The seconds of a whole `evaluate --second-opinion` or `audit`, and the share of pixels that are wrong.

    The network and the encoder are tiny, so this shows that all runs there, and what the rest costs.
    """
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_encoder(folder / "encoder")
        write_pictures(folder, _PICTURES, (size[0], size[1]))
        options: dict[str, Any] = {name: folder / name for name in ("images", "masks", "out")}
        options |= {"opinion_model": folder / "encoder", "classes": 3, "device": device}
        if command == "evaluate":
            torch.manual_seed(0)
            options |= {"model": tiny_network(), "samples": 4, "second_opinion": True}
        elapsed = seconds(partial(getattr(su, command), **options))
        return elapsed, fmean(row["error_rate"] for row in su.open_results(folder / "out").images)


def _textbook(model: nn.Module, count: int, precision: str, way: str) -> Run:
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d):
            module.train()

    @torch.no_grad()
    def run(image: Tensor) -> Tensor:
        with torch.autocast(image.device.type, torch.bfloat16, enabled=precision == "bf16"):
            batches = [image] * count if way == "looped" else [image.repeat(count, 1, 1, 1)]
            outputs = [model(batch) for batch in batches]
        logits = torch.cat(outputs) if way == "looped" else outputs[0]
        return variance_of(logits[:, None].float(), 2, 0)

    return run


@cache
def _network(name: str) -> nn.Module:
    """Random weights, with batch norm fitted so that the logits are neither flat nor huge."""
    model = build(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 128, 128))
    return model.eval()


def _image(size: Sequence[int]) -> Tensor:
    return torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(1))
