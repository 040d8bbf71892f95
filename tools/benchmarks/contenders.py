"""The networks, and each library's way from an image to its variance map."""

import copy
import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import seg_uncertainty as su

Run = Callable[[Tensor], Tensor]
Make = Callable[[nn.Module, int], Run]

CLASSES = 11
MODELS = ("unet", "unet-resnet34", "segnet", "segnet-basic", "fpn")


def build(name: str) -> nn.Module:
    """Random weights, and ordinary dropout modules that every library can find."""
    torch.manual_seed(0)
    if name.startswith("unet"):
        encoder = name.partition("-")[2] or "tu-resnet18"
        model = su.create_model("unet", num_classes=CLASSES, encoder=encoder, dropout=0)
        for block in list(model.decoder.blocks)[:3]:
            block.conv2.append(nn.Dropout(0.5))
    elif name == "fpn":
        model = su.create_model("fpn", num_classes=CLASSES, dropout=0)
    else:
        model = su.create_model(name, num_classes=CLASSES, dropout=0)
        for site in su.dropout_sites(model):
            model.set_submodule(site, _ThenDropout(model.get_submodule(site)))
    return model.eval()


class _ThenDropout(nn.Module):
    """In place of the hooks of `add_dropout`, which would not follow baal's swap of dropout modules."""

    def __init__(self, stage: nn.Module) -> None:
        super().__init__()
        self.stage, self.dropout = stage, nn.Dropout(0.5)

    def forward(self, *inputs: Any) -> Any:
        output = self.stage(*inputs)
        return (self.dropout(output[0]), *output[1:]) if isinstance(output, tuple) else self.dropout(output)


def textbook_variance(maps: Any) -> Tensor:
    """The mean of the squares less the square of the mean, over T maps of shape `(B, K, H, W)`."""
    mean = sum(maps) / len(maps)
    squares = sum(torch.einsum("bchw,bchw->bhw", p, p) for p in maps) / len(maps)
    return squares - torch.einsum("bchw,bchw->bhw", mean, mean)


def textbook(model: nn.Module, samples: int) -> Run:
    model = copy.deepcopy(model)
    for module in model.modules():
        if isinstance(module, nn.Dropout | nn.Dropout2d):
            module.train()
    return torch.no_grad()(lambda image: textbook_variance([model(image).softmax(1) for _ in range(samples)]))


def variance_of(logits: Tensor, class_axis: int, sample_axis: int) -> Tensor:
    """The least work that turns logits into a variance map."""
    probs = logits.softmax(class_axis)
    mean = probs.mean(sample_axis)
    return (probs.square_().mean(sample_axis) - mean.square_()).sum(1)


def baal(model: nn.Module, samples: int, *, cache: bool, replicate: bool) -> Run:
    from baal.bayesian import caching_utils, dropout
    from baal.modelwrapper import ModelWrapper, TrainingArgs

    patched = dropout.MCDropoutModule(copy.deepcopy(model))
    wrapper = ModelWrapper(
        caching_utils.MCCachingModule(patched) if cache else patched,
        TrainingArgs(replicate_in_memory=replicate, use_cuda=False),
    )
    wrapper.eval()
    return lambda image: variance_of(wrapper.predict_on_batch(image, samples), 1, -1)


def torch_uncertainty(model: nn.Module, samples: int, *, on_batch: bool) -> Run:
    from torch_uncertainty.methods import mc_dropout

    wrapped = mc_dropout(copy.deepcopy(model), samples, on_batch=on_batch, task="segmentation").eval()
    return torch.no_grad()(lambda image: variance_of(wrapped(image).unflatten(0, (samples, -1)), 2, 0))


def ours(model: nn.Module, samples: int, **options: Any) -> Run:
    evaluator = su.EpistemicEvaluator(model, samples=samples, **options)
    return lambda image: evaluator.predict(image).variance


def contenders(batched: bool) -> dict[str, dict[str, Make]]:
    """The settings to try for each installed library. `batched` allows all T samples in one batch."""
    found: dict[str, dict[str, Make]] = {"textbook": {"loop": textbook}}
    if importlib.util.find_spec("baal"):
        found["baal"] = {
            "cached": partial(baal, cache=True, replicate=False),
            "loop": partial(baal, cache=False, replicate=False),
        }
        if batched:
            found["baal"]["batched"] = partial(baal, cache=False, replicate=True)
    if importlib.util.find_spec("torch_uncertainty"):
        found["torch-uncertainty"] = {"loop": partial(torch_uncertainty, on_batch=False)}
        if batched:
            found["torch-uncertainty"]["batched"] = partial(torch_uncertainty, on_batch=True)
    return found
