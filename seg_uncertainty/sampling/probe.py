"""Finding, by running it, which layers of a network are random and what its output is."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.hardware import is_out_of_memory
from seg_uncertainty.models import methods
from seg_uncertainty.models.outputs import main_output
from seg_uncertainty.sampling.draws import Draws, Seed
from seg_uncertainty.sampling.output_shape import refuse_instances, refuse_queries, refuse_several
from seg_uncertainty.sampling.provenance import Origin, Provenance, Statistic
from seg_uncertainty.sampling.switch import Root, is_dropout, preserved, switched, watched


@dataclass(frozen=True)
class ProbeResult:
    """What one small pass showed."""

    layers: dict[str, str]  # each random layer that reaches the output, with its kind and rate
    opaque: frozenset[str]  # those that draw from torch's generator
    training: frozenset[nn.Module]  # the modules to put in training mode
    functional: frozenset[nn.Module]  # those of them whose only randomness is a dropout function
    unseen: frozenset[nn.Module]  # dropout layers that did not run
    rows: tuple[tuple[str, int], ...]  # see `Draws.rows`
    writes_buffers: bool
    output: Tensor
    has_noise: bool
    activation: str | None
    statistic: Statistic
    bytes_per_value: float  # the peak of live activations, for each value of the input
    largest_per_value: float  # the elements of the largest activation, likewise
    branches_on_samples: bool
    branches_on_images: bool
    unpools: bool


def layer_names(root: Root) -> dict[nn.Module, str]:
    """The dotted names that the user knows. The network itself, like its root, is ""."""
    return {module: name.removeprefix("model").removeprefix(".") for name, module in root.named_modules()}


def find_random_layers(root: Root, example: Tensor) -> ProbeResult:
    """Switch everything on to see who draws, then only those, to see whose draws reach the output."""
    names = layer_names(root)
    dropouts = {module for module in names if is_dropout(module)}
    candidates = {module for module in names if not getattr(module, "track_running_stats", False)}
    try:
        first = _observe(root, example, candidates)[0]
    except Exception as error:
        if is_out_of_memory(error):
            raise
        # In training mode some networks want targets, or a larger batch.
        leaves = {module for module in candidates if not any(methods.children(module))}
        first = _observe(root, example, leaves | dropouts)[0]

    drawing = first.rates.keys() | first.provenance.drawing
    training = dropouts | {module for module in candidates if names[module] in drawing}
    seen, returned = _observe(root, example, training)
    spatial = tuple(example.shape[2:])
    refuse_instances(returned, spatial)
    refuse_queries(returned, spatial)
    if root.key is None:
        refuse_several(returned, spatial)
    output, noise = main_output(returned)
    origin = seen.provenance.origin(output)
    reached = origin.layers | (frozenset() if noise is None else seen.provenance.origin(noise).layers)
    opaque = reached & seen.provenance.drawing
    for module, name in names.items():
        if name in opaque and module is not root:
            seen.rates.setdefault(name, []).append(_describe(module))
    others = {module for module in training - dropouts if names[module] in reached}
    return ProbeResult(
        layers={name: ", ".join(dict.fromkeys(seen.rates[name])) for name in sorted(reached)},
        opaque=opaque,
        training=frozenset(dropouts | others),
        functional=frozenset(module for module in others if names[module] not in opaque),
        unseen=frozenset(m for m in dropouts if getattr(m, "p", 0) and names[m] not in seen.rates),
        rows=tuple(entry for entry in seen.rows if entry[0] in reached),
        writes_buffers=seen.writes_buffers,
        output=output,
        has_noise=noise is not None,
        activation=origin.activation,
        statistic=origin.statistic,
        bytes_per_value=seen.provenance.peak_bytes / example.numel() + example.element_size(),
        largest_per_value=max(seen.provenance.largest / example.numel(), 1),
        branches_on_samples=seen.provenance.reads_random_values,
        branches_on_images=seen.provenance.reads_image_values,
        unpools=seen.provenance.unpools,
    )


class _Observer(Draws):
    """Notes each dropout call and marks its result as random, but drops nothing."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(Seed(), range(1), (), (), device)
        self.provenance = Provenance(lambda: self.stack[-1], device)
        self.rates: dict[str, list[str]] = {}
        self.writes_buffers = False

    def drop(self, values: Tensor, layer: str, kind: str, p: float, inplace: bool) -> Tensor:
        if p == 0:
            return values
        self.rates.setdefault(layer, []).append(f"{kind} dropout p={p:g}")
        self.rows.append((layer, values.shape[:1].numel()))
        result = values if inplace else values.clone()
        origin = self.provenance.origin(values)
        self.provenance.mark(result, replace(origin, layers=origin.layers | {layer}, activation=None))
        return result

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        # These read a tensor's values without an operator.
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__):
            self.provenance.reads_image_values |= self.provenance.origin(args[0]).of_image
        return super().__torch_function__(func, types, args, kwargs)


def _observe(root: Root, example: Tensor, training: Collection[nn.Module]) -> tuple[_Observer, Any]:
    names = layer_names(root)
    observer = _Observer(example.device)
    images = example.clone()
    observer.provenance.mark(images, Origin(of_image=True))
    before = dict(root.named_buffers())
    with preserved(root, copy_buffers=True):
        with (
            switched(names, training),
            watched(names, observer.enter, observer.leave),
            observer,
            observer.provenance,
        ):
            output = root(images)
        # By value, because batch norm and writes through `.data` leave a tensor's version as it was.
        observer.writes_buffers = not all(
            name not in before or _same(buffer, before[name]) for name, buffer in root.named_buffers()
        )
    return observer, output


def _same(found: Tensor, expected: Tensor) -> bool:
    return found.layout != torch.strided or torch.equal(found, expected.to(found))


def _describe(module: nn.Module) -> str:
    """The class of an opaque layer, and its float attributes, among which is its rate if it has one."""
    rates = [f"{key}={value:g}" for key, value in sorted(vars(module).items()) if isinstance(value, float)]
    return " ".join([type(module).__name__, *rates])
