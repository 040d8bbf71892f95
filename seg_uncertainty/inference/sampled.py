"""The predictor that samples a network, and reduces the samples as they come."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.errors import InputError, ModelError, warn
from seg_uncertainty.core.hardware import (
    MAX_ELEMENTS,
    PRECISIONS,
    computes_natively,
    resolve_device,
    usable_bytes,
)
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.prediction import Prediction, derive_prediction, from_tensors, tensors_of
from seg_uncertainty.inference.member import Member
from seg_uncertainty.inference.predictor import Description, Predictor
from seg_uncertainty.inference.weights import WeightsHash
from seg_uncertainty.models.inspection import spatial_dims
from seg_uncertainty.moments.streaming import Moments
from seg_uncertainty.sampling.network import NetworkSampler, OnePass, group_size, in_groups
from seg_uncertainty.sampling.plain import NOTHING_RANDOM
from seg_uncertainty.sampling.sampler import Ensemble, Flips, Sampler, added_up, flip_axes

_CPU_SAMPLE_BYTES = 2**27
# A batch of this size hides the cost of its launches. A larger one would only take the caller's memory.
_BATCH_IMAGES, _BATCH_PIXELS = 64, 2**22


class SampledPredictor(Predictor):
    """Samples a network, or an ensemble of them. Use it from one thread at a time."""

    _class_map: ClassMap | None = None

    def __init__(self, model: nn.Module | Sequence[nn.Module], options: SamplingOptions) -> None:
        # A ModuleList with a `forward` of its own is one network.
        if isinstance(model, nn.ModuleList) and type(model).forward is nn.Module.forward:
            model = list(model)
        models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        if not models or not all(isinstance(member, nn.Module) for member in models):
            raise ModelError(f"model must be an nn.Module or a list of them; got {type(model).__name__}")
        if options.one_pass:
            options = options.replace(samples=1, draws="independent")
        self._options, self._budget, precision = options, options.memory_budget, options.precision
        self._once = options.samples * len(models) < 2 and options.flips == "none"
        if self._once and not options.one_pass:
            raise InputError(
                "one sample has no variance: ask for at least two samples, an ensemble or flips, or for "
                "--one-pass (one_pass=True)"
            )
        self._members = [Member(member, index, self._options) for index, member in enumerate(models)]
        self.dims = spatial_dims(self._members[0].model)
        self._weights = WeightsHash([member.model for member in self._members])
        self._device = None if options.device == "auto" else resolve_device(options.device)
        if not computes_natively(self.device, PRECISIONS[precision]):
            warn(f"{self.device} has no {precision} arithmetic, so fp32 would be faster")

    @property
    def device(self) -> torch.device:
        device = self._device or self._members[0].device or torch.device("cpu")
        if device.type not in ("cpu", "cuda"):
            raise ModelError(f"the model is on {device}, which is not supported; pass device='cpu'")
        return device

    @property
    def _problems(self) -> int:
        return self.networks[0].output_reader.problems

    @property
    def _classes(self) -> int:
        return len(self._class_map.classes) if self._class_map else self.networks[0].output_reader.classes

    def with_class_map(self, class_map: ClassMap) -> "SampledPredictor":
        self._class_map = class_map
        return self

    def batch_size(self, images: Tensor) -> int:
        self._sampler(images)
        most = min(_BATCH_IMAGES, _BATCH_PIXELS // images.shape[2:].numel())
        return group_size(self.networks, images.shape[2:], most)

    def predict(self, images: Tensor) -> Prediction:
        """Reduce the samples of the `(B, C, *spatial)` images, as many at once as the budget allows."""
        reduce = partial(self._reduce, self._sampler(images), images)
        fields: dict[str, Tensor] = {}
        for group, (prediction, finite) in in_groups(self.networks, images, reduce):
            self._check(finite, group.start)
            if len(finite) == len(images):
                return prediction
            for name, value in tensors_of(prediction).items():
                if name not in fields:
                    fields[name] = value.new_empty((len(images) * self._problems, *value.shape[1:]))
                fields[name][group.start * self._problems : group.stop * self._problems] = value
            del prediction, value
        return from_tensors(fields)

    def _reduce(self, sampler: Sampler, images: Tensor, group: slice) -> tuple[Prediction, Tensor]:
        return reduce_samples(sampler, self._placed(images[group]), self._options.backend, self._problems)

    def sample(self, images: Tensor) -> Iterator[Tensor]:
        """The `(t, B, K, *spatial)` probabilities that `predict` reduces, a few samples at a time."""
        sampler = self._sampler(images)
        return self._samples(sampler, images.detach().clone())

    def _samples(self, sampler: Sampler, images: Tensor) -> Iterator[Tensor]:
        shape = (len(images), self._classes, *images.shape[2:])
        room = usable_bytes(self._budget, self.device, _CPU_SAMPLE_BYTES) // 2
        step = max(1, min(room // 4, MAX_ELEMENTS) // torch.Size(shape).numel())
        for start in range(0, sampler.count, step):
            samples = range(sampler.count)[start : start + step]
            result = torch.empty((len(samples), *shape), dtype=torch.float32, device=self.device)
            fill = partial(self._fill, result, sampler, samples, images)
            for group, finite in in_groups(self.networks, images, fill):
                self._check(finite, group.start)
            yield result

    def _fill(self, result: Tensor, sampler: Sampler, samples: range, images: Tensor, group: slice) -> Tensor:
        """Write a group's probabilities into `result`. Returns which of its images had finite logits."""
        done, finite = 0, []
        for logits, _ in sampler.chunks(self._placed(images[group]), samples):
            by_sample = logits.unflatten(0, (-1, group.stop - group.start))
            result[done : done + len(by_sample), group] = by_sample.softmax(dim=2)
            finite.append(finite_rows(logits).view(len(by_sample), -1))
            done += len(by_sample)
        return torch.cat(finite).all(dim=0)

    def single_pass(self, images: Tensor) -> Tensor | None:
        """`(B, K, *spatial)` probabilities of the first member: unflipped, no dropout, mean weights."""
        if self._once:
            return None
        self._sampler(images)
        first = self.networks[0]

        def run(group: slice) -> Tensor:
            logits = first.single_pass(self._placed(images[group])).logits
            return self._class_map.add_up(logits) if self._class_map else logits

        probs = []
        for group, logits in in_groups([first], images, run):
            self._check(finite_rows(logits, self._problems), group.start)
            probs.append(logits.softmax(dim=1))
        return torch.cat(probs).contiguous()

    def binding(self) -> Binding:
        networks, options = self.networks, self._options
        layers = ["; ".join(f"{name}: {kind}" for name, kind in self._sampled(n).items()) for n in networks]
        draws = options.draws if networks[0].is_random else "independent"
        return Binding(
            weights=self._weights.hexdigest(),
            dropout=" | ".join(layers),
            samples=networks[0].count,
            draws=draws,
            flips=options.flips,
            spec=InputSpec.of_output(options),
        )

    def record(self) -> dict[str, Any]:
        members = [
            {
                "random_layers": self._sampled(network),
                "output": "probabilities" if network.output_reader.probabilities else "logits",
                "runs_in": "graph plan" if network.planner.plan else "plain loop",
                "not_captured_because": network.planner.reason,
            }
            for network in self.networks
        ]
        return {"device": str(self.device), "members": members}

    def _describe(self, image: Tensor) -> Description:
        self._sampler(image)
        first = self.networks[0]
        return Description(self._classes, maps_of(not self._once, first.loop.probe.has_noise), self._problems)

    def _sampled(self, network: NetworkSampler) -> dict[str, str]:
        """The layers that draw, with their kinds and rates."""
        return {} if self._options.one_pass else network.loop.probe.layers

    @property
    def networks(self) -> list[NetworkSampler]:
        """The sampler of each member. Valid after the first prediction."""
        return [member.sampler for member in self._members if member.sampler]

    def _sampler(self, images: Tensor) -> Sampler:
        networks = [member.sampler_for(images, self.device) for member in self._members]
        if len({bool(self._sampled(network)) for network in networks}) > 1:
            raise ModelError(
                "the ensemble mixes random members with fixed ones, which would weigh them unequally: "
                "use add_dropout on all members or on none"
            )
        if len(classes := {network.output_reader.outputs for network in networks}) > 1:
            raise ModelError(f"the ensemble's members have different numbers of classes: {sorted(classes)}")
        if len({network.loop.probe.has_noise for network in networks}) > 1:
            raise ModelError("only some of the ensemble's members have a data-noise head; all or none must")
        members: Sequence[Sampler] = list(map(OnePass, networks)) if self._options.one_pass else networks
        unflipped = added_up(Ensemble(members), self._class_map)
        sampler = Flips(unflipped, flip_axes(self._options.flips, images.ndim - 2))
        if sampler.count < 2 and not self._once:
            raise ModelError(NOTHING_RANDOM)
        return sampler

    def _placed(self, images: Tensor) -> Tensor:
        # Every call goes on to wait for its check of the logits, so the upload need not wait too.
        return images.detach().to(self.device, non_blocking=images.is_cpu)

    def _check(self, finite: Tensor, first: int) -> None:
        """`finite` has a flag for each image from number `first` on."""
        if not all(flags := finite.tolist()):
            index = first + flags.index(False)
            is_half = self._options.precision == "fp16"
            overflow = "; fp16 may have overflowed, so try bf16 or fp32" if is_half else ""
            raise InputError(
                f"the network gives NaN or infinite logits for image {index}: "
                f"check the image, its normalisation and the weights{overflow}"
            )


def reduce_samples(
    sampler: Sampler, images: Tensor, backend: str, problems: int = 1
) -> tuple[Prediction, Tensor]:
    """The prediction, and which images had finite logits. One sample gives no map that needs several."""
    if sampler.count == 1:
        [(logits, noise)] = sampler.chunks(images, range(1))
        aleatoric = {} if noise is None else {"aleatoric": noise[:, 0].contiguous()}
        probs = logits.contiguous().softmax(dim=1)
        return derive_prediction(probs, **aleatoric), finite_rows(logits, problems)
    moments = None
    for logits, noise in sampler.chunks(images, range(sampler.count)):
        moments = moments or Moments(logits.shape[1:], logits.device, backend, len(images) * problems)
        moments.update(logits, noise)
        del logits, noise
    assert moments is not None
    return moments.compute(), moments.finite().view(-1, problems).all(dim=1)


def maps_of(several: bool, has_noise: bool) -> tuple[str, ...]:
    """The maps that `reduce_samples` gives for one sample or for several."""
    maps = ["entropy", "confidence"]
    if several:
        maps += ["variance", "mutual_information"]
    if has_noise:
        maps.append("aleatoric")
    return tuple(maps)


def finite_rows(logits: Tensor, problems: int = 1) -> Tensor:
    by_image = logits.unflatten(0, (-1, problems))
    others = tuple(range(1, by_image.ndim))
    return by_image.amax(dim=others).isfinite() & by_image.amin(dim=others).isfinite()
