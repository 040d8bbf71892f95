"""What a distilled head costs. Its maps are an approximation, which tools/measure_distillation.py scores."""

import copy
import itertools
from argparse import Namespace

import torch

import seg_uncertainty as su
from benchmarks.contenders import build, ours, textbook
from benchmarks.measure import header, interleaved, row
from benchmarks.sampling import on_new_images
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.models.distilled import DistilledHead, set_head
from seg_uncertainty.training.distillation.teacher import Teacher


def distilled(options: Namespace) -> None:
    """The head has random weights, like the networks. The ordinary pass ends in its softmax."""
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
