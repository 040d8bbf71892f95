"""Adding dropout to a finished network without changing its code or its `state_dict` keys.

Each site gets a forward hook that calls an ordinary dropout module. That module is also registered in the
network, so that `train()`, `eval()` and the sampler reach it.
"""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

import torch
from torch import nn

from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.models import methods
from seg_uncertainty.models.inspection import (
    CONVOLUTIONS,
    Network,
    check_network,
    class_names,
    convolutions,
    spatial_dims,
    trial_pass,
    uncompiled,
    unwrap,
)

_CHILD = "added_dropout"
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_CHANNEL_DROPOUT = {2: nn.Dropout2d, 3: nn.Dropout3d}
_SMP = "segmentation_models_pytorch"
# For each known class, a pattern over the dotted names inside it.
_KNOWN_SITES = {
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
    # UPerNet's and BEiT's head, and the pixel decoders of Mask2Former and MaskFormer.
    "seg_uncertainty.HuggingFaceNetwork": (
        r"network\.(decode_head\.(bottleneck|psp_modules\.bottleneck|fpn_convs\.[12])"
        r"|model\.pixel_level_module\.decoder\.(input_projections\.\d|fpn\.(stem|layers\.[01])))"
    ),
}
_FINISHING = re.compile(r"Norm|ELU|ReLU|SiLU|Swish|Hardswish|Mish|Tanh|Softplus")
_AUXILIARY = re.compile(r"(^|[._])(aux|auxiliary|classification_head|deep_supervision)", re.IGNORECASE)


class DropOutput:
    """A hook that drops a module's output. Unlike a closure, it survives deepcopy and pickle."""

    def __init__(self, dropout: Any, kind: str) -> None:
        self.dropout = dropout
        self.kind = kind

    def __call__(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if isinstance(output, list):  # a pyramid of feature maps
            return [self.dropout(features) for features in output]
        if isinstance(output, Mapping):
            return type(output)(**{key: self.dropout(features) for key, features in output.items()})
        if isinstance(output, tuple):  # the features, then such things as pooling indices
            items = (self.dropout(output[0]), *output[1:])
            return type(output)(*items) if hasattr(output, "_fields") else items
        return self.dropout(output)


def add_dropout(
    model: Network, p: float = 0.2, *, where: str | Iterable[str] | None = None, kind: str = "element"
) -> Network:
    """Put dropout on the outputs of some of a network's modules, in place, and return the network.

    The `state_dict` keys do not change, and neither does the output in eval mode. At a site that already
    has added dropout, the new setting replaces the old.

    Args:
        model: Any network.
        p: The chance of dropping a unit, at least 0 and below 1.
        where: Dotted names from `model.named_modules()`. None takes `dropout_sites(model)`.
        kind: `"element"` drops single values; `"channel"` drops whole feature maps.

    >>> su.add_dropout(network, p=0.1, where="1") is network
    True
    """
    check_rate(p)
    if kind not in ("element", "channel"):
        raise InputError(f"the kind of dropout must be 'element' or 'channel', not {kind!r}")
    if where is None:
        where = dropout_sites(model)
    names = [where] if isinstance(where, str) else list(where)
    if not names:
        raise InputError("where= names no layer; leave it out to use dropout_sites(model)")
    # Every name is checked first, so that a wrong one leaves the network as it was.
    sites = [_site(model, name) for name in names]
    hosts = [_host(site) for site in sites]
    for site, host in zip(sites, hosts, strict=True):
        _detach(site)
        dropout = _dropout_class(model, site, kind)(float(p)).train(site.training)
        child = _CHILD
        while hasattr(host, child):
            child += "_"
        host.add_module(child, dropout)
        site.register_forward_hook(DropOutput(dropout, kind))
    return model


def dropout_sites(model: nn.Module) -> list[str]:
    """The dotted names of the modules after which `add_dropout` puts dropout by default.

    >>> su.dropout_sites(su.create_model("segnet-basic", num_classes=2))
    ['encoder.2', 'encoder.3', 'decoder.0', 'decoder.1']
    """
    _check_module(model)
    return _default_sites(model)


def remove_dropout(model: Network) -> Network:
    """Undo `add_dropout`, in place, and return the network. Dropout in the network's own code stays.

    >>> su.remove_dropout(su.add_dropout(network, where="1")) is network
    True
    """
    _check_module(model)
    for site in list(methods.modules(model)):
        _detach(site)
    return model


def added_dropout(model: nn.Module) -> list[dict[str, Any]]:
    """The `site`, `p` and `kind` of each added dropout, as JSON."""
    return [
        {"site": uncompiled(name), "p": hook.dropout.p, "kind": hook.kind}
        for name, site in model.named_modules()
        for _, hook in _hooks(site)
    ]


def check_rate(p: object) -> None:
    if not isinstance(p, Real) or p < 0 or not p < 1:
        raise InputError(f"a dropout rate must be at least 0 and below 1, such as 0.2; got {p!r}")


def _check_module(model: nn.Module) -> None:
    check_network(model)
    if any(isinstance(module, torch.jit.ScriptModule) for module in methods.modules(model)):
        raise ModelError("dropout cannot be added to TorchScript; load the weights into the Python model")


def _site(model: nn.Module, name: str) -> nn.Module:
    _check_module(model)
    if not isinstance(name, str):
        raise InputError(f"where= takes dotted names such as 'decoder.blocks.0', not a {type(name).__name__}")
    for root in (model, unwrap(model)):
        try:
            site = root.get_submodule(name)
        except AttributeError:
            continue
        if site is root:
            raise ModelError("dropout on the whole network would drop its logits; name a layer inside it")
        if type(site).forward is nn.Module.forward:
            raise ModelError(f"{name} only holds layers and is never called; name one of the layers in it")
        return site
    near = difflib.get_close_matches(name, [known for known, _ in model.named_modules() if known], cutoff=0)
    raise ModelError(f"the network has no layer named {name!r}; the nearest names are {', '.join(near)}")


def _host(site: nn.Module) -> nn.Module:
    """The module that owns a site's dropout: one that will not run it as one more of its children."""
    code = getattr(type(site).forward, "__code__", None)
    walks = {"children", "named_children", "_modules"} & set(code.co_names if code else ())
    if not walks and not isinstance(site, _CONTAINERS):
        return site
    children = list(methods.children(site))
    if not children:
        raise ModelError(f"dropout cannot follow an empty {type(site).__name__}; name the layer before it")
    return _host(children[-1])


def _dropout_class(model: nn.Module, site: nn.Module, kind: str) -> type[nn.Module]:
    layers = convolutions(site) or convolutions(model)
    if kind == "element" or isinstance(site, nn.Linear) or not layers:
        return nn.Dropout  # a linear layer's units are its channels
    if all(len(layer.kernel_size) == 1 for layer in layers.values()):
        return nn.Dropout1d
    return _CHANNEL_DROPOUT[spatial_dims(site if convolutions(site) else model)]


def _hooks(site: nn.Module) -> Iterator[tuple[int, DropOutput]]:
    return ((key, hook) for key, hook in list(site._forward_hooks.items()) if isinstance(hook, DropOutput))


def _detach(site: nn.Module) -> None:
    for key, hook in _hooks(site):
        del site._forward_hooks[key]
        for host in list(methods.modules(site)):
            for name, child in list(host.named_children()):
                if child is hook.dropout:
                    delattr(host, name)


def _default_sites(model: nn.Module) -> list[str]:
    """The table's sites for every known network inside `model`, or else those of the general rule.

    Dropout belongs on deep, wide features with trained layers still to come. Kendall et al. found that the
    central stages of an encoder-decoder work best, and shallow ones tolerate it badly (arXiv 1511.02680).
    """
    sites = []
    for prefix, module in model.named_modules():
        pattern = next((_KNOWN_SITES[name] for name in class_names(module) if name in _KNOWN_SITES), None)
        if pattern:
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
        if not outer or not one_block or wrapper or isinstance(parent, nn.ModuleList | nn.ModuleDict):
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
