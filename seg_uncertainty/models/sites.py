"""Where dropout goes when the user does not say.

Dropout belongs on deep, wide features with trained layers still to come. Kendall et al. (arXiv 1511.02680)
found that the central stages of an encoder-decoder work best, and shallow features tolerate it badly.
"""

import re

from torch import nn

from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.models import methods
from seg_uncertainty.models.inputs import CONVOLUTIONS, class_names, convolutions
from seg_uncertainty.models.trial import trial_pass

_SMP = "segmentation_models_pytorch"
# For each known class, a pattern over the dotted names inside it.
_KNOWN = {
    "seg_uncertainty.SegNet": r"encoder\.[234]|decoder\.[012]",
    "seg_uncertainty.SegNetBasic": r"encoder\.[23]|decoder\.[01]",
    f"{_SMP}.UnetDecoder": r"blocks\.[012]",
    f"{_SMP}.UnetPlusPlusDecoder": r"blocks\.x_0_[012]",
    f"{_SMP}.MAnetDecoder": r"blocks\.[012]",
    f"{_SMP}.LinknetDecoder": r"blocks\.[012]",
    f"{_SMP}.FPNDecoder": r"p[345]",
    f"{_SMP}.PSPDecoder": r"psp",
    f"{_SMP}.DeepLabV3Decoder": r"aspp\.convs\.\d+",
    f"{_SMP}.DeepLabV3PlusDecoder": r"aspp",
    f"{_SMP}.PANDecoder": r"fpa|gau[23]",
    f"{_SMP}.UPerNetDecoder": r"psp|fpn_conv_blocks\.[01]",
    f"{_SMP}.SegformerDecoder": r"mlp_stage\.[012]",
    f"{_SMP}.DPTDecoder": r"fusion_blocks\.[012]",
    "torchvision.FCN": r"backbone\.layer4|classifier\.2",
    "torchvision.DeepLabV3": r"classifier\.0\.convs\.\d+",
    "torchvision.LRASPP": r"backbone\.16|classifier\.cbr",
    "transformers.SegformerDecodeHead": r"activation",
}
_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
_FINISHING = re.compile(r"Norm|ELU|ReLU|SiLU|Swish|Hardswish|Mish|Tanh|Softplus")
_AUXILIARY = re.compile(r"(^|[._])(aux|auxiliary|classification_head|deep_supervision)", re.IGNORECASE)


def choose_sites(model: nn.Module) -> list[str]:
    """The table's sites for every known network inside `model`, or else those of the general rule."""
    sites = []
    for prefix, module in model.named_modules():
        if pattern := next((_KNOWN[name] for name in class_names(module) if name in _KNOWN), None):
            inside = [name for name, _ in module.named_modules() if re.fullmatch(pattern, name)]
            sites += [f"{prefix}.{name}" if prefix else name for name in inside]
    return sites or _general_sites(model)


def _general_sites(model: nn.Module) -> list[str]:
    """After the last block of each of the three greatest widths, from the widest layer on.

    In an encoder-decoder those are the bottleneck and the two decoder stages that follow it.
    """
    kinds = CONVOLUTIONS if len(convolutions(model)) > 1 else (*CONVOLUTIONS, nn.Linear)
    names = {layer: name for name, layer in model.named_modules()}
    # The order of declaration is only a guess at the order of use: many declare their decoder first.
    trial = trial_pass(model)
    layers = [
        (names[layer], layer)
        for layer in (trial.layers if trial else names)
        if isinstance(layer, kinds)
        and not _AUXILIARY.search(names[layer])
        and not names[layer].endswith("out_proj")
    ]
    if len(layers) < 2:
        raise ModelError(
            f"{type(model).__name__} has no hidden convolution or linear layer to put dropout after; "
            "name the layers with add_dropout(model, where=[...])"
        )
    classifier = layers.pop()[1]
    # Layers as wide as the output are usually part of a head, and 1×1 layers often gates or shortcuts.
    layers = [entry for entry in layers if _width(entry[1]) != _width(classifier)] or layers
    layers = [entry for entry in layers if max(getattr(entry[1], "kernel_size", [1])) > 1] or layers
    widths = [_width(layer) for _, layer in layers]
    last_of_width = {_width(layer): name for name, layer in layers[widths.index(max(widths)) :]}
    chosen = {_end_of_block(model, last_of_width[width], classifier) for width in sorted(last_of_width)[-3:]}
    return [name for name, _ in model.named_modules() if name in chosen]


def _width(layer: nn.Module) -> int:
    return int(getattr(layer, "out_channels", 0) or getattr(layer, "out_features", 0))


def _end_of_block(model: nn.Module, name: str, classifier: nn.Module) -> str:
    """Move from a layer past its norm, activation and shortcut, so that dropout keeps the mean."""
    width = _width(model.get_submodule(name))
    while True:
        outer, _, own = name.rpartition(".")
        parent = model.get_submodule(outer)
        siblings = list(parent._modules)
        inner = [layer for layer in methods.modules(parent) if isinstance(layer, (*CONVOLUTIONS, nn.Linear))]
        one_block = classifier not in inner and all(_width(layer) == width for layer in inner)
        # A wrapper around one module may add anything to its output, such as a skip connection's features.
        wrapper = len(siblings) == 1 and not isinstance(parent, nn.Sequential)
        if not outer or not one_block or wrapper or isinstance(parent, _CONTAINERS):
            break
        name = outer
    if isinstance(parent, nn.Sequential):
        # An activation that is used in several places would bring the dropout to all of them.
        uses = [layer for _, layer in model.named_modules(remove_duplicate=False)]
        for sibling in siblings[siblings.index(own) + 1 :]:
            layer = parent.get_submodule(sibling)
            if not _FINISHING.search(type(layer).__name__) or uses.count(layer) > 1:
                break
            own = sibling
    return f"{outer}.{own}" if outer else own
