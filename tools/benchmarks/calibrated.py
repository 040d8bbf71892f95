"""What a calibration adds to a call on a small image, where checking the weights weighs most."""

import itertools
from argparse import Namespace
from functools import partial

import torch

import seg_uncertainty as su
from benchmarks.contenders import build
from benchmarks.measure import header, interleaved, row

SIZE = (64, 64)


def calibrated(options: Namespace) -> None:
    header("Model", "T", "Size", "Uncalibrated (ms)", "Calibrated (ms)", "Time over uncalibrated")
    images = torch.randn(4, 3, *SIZE, device=options.device)
    for name, samples in itertools.product(options.models, options.samples):
        make = partial(su.EpistemicEvaluator, build(name).to(options.device), samples=samples)
        plain = make()
        evaluators = plain, make(calibration=plain.calibrate([(images, images.argmax(1))]))
        jobs = {index: partial(evaluator.predict, images[:1]) for index, evaluator in enumerate(evaluators)}
        interleaved(jobs, 2)
        without, with_ = interleaved(jobs, 5 * options.rounds).values()
        times = (f"{1000 * time:.1f}" for time in (without, with_))
        row([name, samples, "×".join(map(str, SIZE)), *times, f"{with_ / without:.2f}×"])
