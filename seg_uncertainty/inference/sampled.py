"""Images in, samples reduced to a `Prediction` out. Tiles and calibration are built on top of this."""

import hashlib
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.budget import usable_bytes
from seg_uncertainty.core.errors import InputError, ModelError, SegUncertaintyWarning
from seg_uncertainty.core.hardware import PRECISIONS, computes_natively, resolve_device
from seg_uncertainty.core.prediction import Prediction, tensors_of
from seg_uncertainty.core.settings.sampling import SamplingOptions
from seg_uncertainty.inference.member import Member
from seg_uncertainty.moments.streaming import Moments
from seg_uncertainty.sampling.ensemble import Ensemble
from seg_uncertainty.sampling.flips import Flips, flip_axes
from seg_uncertainty.sampling.network import NetworkSampler
from seg_uncertainty.sampling.plain import NOTHING_RANDOM
from seg_uncertainty.sampling.sampler import Sampler

_CPU_SAMPLE_BYTES = 2**27


class SampledPredictor:
    """Samples a network, or an ensemble of them. Use it from one thread at a time."""

    def __init__(self, model: nn.Module | Sequence[nn.Module], options: SamplingOptions) -> None:
        # A ModuleList with a `forward` of its own is one network.
        if isinstance(model, nn.ModuleList) and type(model).forward is nn.Module.forward:
            model = list(model)
        models: list[Any] = list(model) if isinstance(model, list | tuple) else [model]
        if not models or not all(isinstance(member, nn.Module) for member in models):
            raise ModelError(f"model must be an nn.Module or a list of them; got {type(model).__name__}")
        self._options, self._budget, precision = options, options.budget, options.precision
        if options.samples * len(models) < 2 and options.flips == "none":
            raise InputError("one sample has no variance: ask for at least two samples, an ensemble or flips")
        self._members = [Member(member, index, self._options) for index, member in enumerate(models)]
        self._device = None if options.device == "auto" else resolve_device(options.device)
        if not computes_natively(self.device, PRECISIONS[precision]):
            message = f"{self.device} has no {precision} arithmetic, so fp32 would be faster"
            warnings.warn(message, SegUncertaintyWarning, stacklevel=3)

    @property
    def device(self) -> torch.device:
        device = self._device or self._members[0].device or torch.device("cpu")
        if device.type not in ("cpu", "cuda"):
            raise ModelError(f"the model is on {device}, which is not supported; pass device='cpu'")
        return device

    def predict(self, images: Tensor) -> Prediction:
        """Reduce the samples of each of the `(B, C, *spatial)` images."""
        sampler = self._sampler(images)
        fields: dict[str, Tensor] = {}
        for index in range(len(images)):
            moments = None
            for logits, noise in sampler.chunks(self._image(images, index), range(sampler.count)):
                moments = moments or Moments(logits.shape[1:], logits.device, self._options.backend)
                moments.update(logits, noise)
                del logits, noise
            assert moments is not None
            self._check(moments.is_finite(), index)
            if len(images) == 1:
                return moments.compute()
            for name, value in tensors_of(moments.compute()).items():
                if name not in fields:
                    fields[name] = value.new_empty((len(images), *value.shape[1:]))
                fields[name][index] = value[0]
        return Prediction(**fields)

    def sample(self, images: Tensor) -> Iterator[Tensor]:
        """The `(t, B, K, *spatial)` probabilities that `predict` reduces, a few samples at a time."""
        sampler = self._sampler(images)
        return self._samples(sampler, images.detach().clone())

    def _samples(self, sampler: Sampler, images: Tensor) -> Iterator[Tensor]:
        shape = (len(images), self._networks()[0].boundary.classes, *images.shape[2:])
        room = usable_bytes(self._budget, self.device, _CPU_SAMPLE_BYTES) // 2
        step = max(1, room // (4 * torch.Size(shape).numel()))
        for start in range(0, sampler.count, step):
            samples = range(sampler.count)[start : start + step]
            result = torch.empty((len(samples), *shape), dtype=torch.float32, device=self.device)
            for index in range(len(images)):
                done = 0
                for logits, _ in sampler.chunks(self._image(images, index), samples):
                    result[done : done + len(logits), index] = self._softmax(logits, index)
                    done += len(logits)
            yield result

    def single_pass(self, images: Tensor) -> Tensor:
        """`(B, K, *spatial)` probabilities of the first member: unflipped, no dropout, mean weights."""
        self._sampler(images)
        first = self._networks()[0]
        passes = (first.single_pass(self._image(images, index)).logits for index in range(len(images)))
        return torch.cat([self._softmax(logits, index) for index, logits in enumerate(passes)]).contiguous()

    def binding(self) -> Binding:
        """What a calibration of this predictor is bound to. Valid after the first prediction."""
        digest = hashlib.sha256()
        for member in self._members:
            for name, tensor in sorted(member.model.state_dict().items()):
                if isinstance(tensor, Tensor):
                    digest.update(f"{name}{tuple(tensor.shape)}".encode())
                    digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        networks, options = self._networks(), self._options
        layers = [
            "; ".join(f"{name}: {kind}" for name, kind in n.loop.probe.layers.items()) for n in networks
        ]
        draws = options.draws if networks[0].is_random else "independent"
        return Binding(digest.hexdigest(), " | ".join(layers), networks[0].count, draws, str(options.flips))

    def record(self) -> dict[str, Any]:
        """How each member was sampled, as JSON. Valid after the first prediction."""
        members = [
            {
                "random_layers": network.loop.probe.layers,
                "output": "probabilities" if network.boundary.probabilities else "logits",
                "runs_in": "graph plan" if network.planner.plan else "plain loop",
                "not_captured_because": network.planner.reason,
            }
            for network in self._networks()
        ]
        return {"device": str(self.device), "members": members}

    def _networks(self) -> list[NetworkSampler]:
        return [member.sampler for member in self._members if member.sampler]

    def _sampler(self, images: Tensor) -> Sampler:
        image = self._image(images, 0)
        networks = [member.sampler_for(image) for member in self._members]
        if len({network.is_random for network in networks}) > 1:
            raise ModelError(
                "the ensemble mixes random members with fixed ones, which would weigh them unequally: "
                "use add_dropout on all members or on none"
            )
        if len(classes := {network.boundary.classes for network in networks}) > 1:
            raise ModelError(f"the ensemble's members have different numbers of classes: {sorted(classes)}")
        if len({network.loop.probe.has_noise for network in networks}) > 1:
            raise ModelError("only some of the ensemble's members have a data-noise head; all or none must")
        sampler = Flips(Ensemble(networks), flip_axes(str(self._options.flips), images.ndim - 2))
        if sampler.count < 2:
            raise ModelError(NOTHING_RANDOM)
        return sampler

    def _image(self, images: Tensor, index: int) -> Tensor:
        return images[index : index + 1].detach().to(self.device)

    def _softmax(self, logits: Tensor, index: int) -> Tensor:
        self._check(bool(logits.isfinite().all()), index)
        return logits.softmax(dim=1)

    def _check(self, finite: bool, index: int) -> None:
        if not finite:
            overflow = "; fp16 may have overflowed, so try bf16 or fp32" * (self._options.precision == "fp16")
            raise InputError(
                f"the network gives NaN or infinite logits for image {index}: "
                f"check the image, its normalisation and the weights{overflow}"
            )
