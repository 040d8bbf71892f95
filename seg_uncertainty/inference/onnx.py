"""The predictors that run ONNX models and programs. Members and flips are their samples.

A member is one such model: padded to a size that it takes, and read as logits.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.checkpoints.onnx_file import INNER, TRAINING_MODE, Exported
from seg_uncertainty.checkpoints.session import Session
from seg_uncertainty.core.binding import Binding
from seg_uncertainty.core.class_map import ClassMap
from seg_uncertainty.core.console import note
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.normalization import Normalization
from seg_uncertainty.core.options.sampling import USUAL_SIZE_MULTIPLE, SamplingOptions
from seg_uncertainty.core.prediction import Prediction, derive_prediction
from seg_uncertainty.inference.distilled import HEAD_UNUSED
from seg_uncertainty.inference.predictor import Description, Predictor
from seg_uncertainty.inference.sampled import maps_of, reduce_samples
from seg_uncertainty.models.distilled import DISTILLED_MAPS
from seg_uncertainty.models.outputs import OutputKey, chosen_output
from seg_uncertainty.sampling.network import first_accepted
from seg_uncertainty.sampling.output_reader import OutputReader, refuse_misreading
from seg_uncertainty.sampling.output_shape import (
    has_classes_last,
    is_pyramid,
    refuse_instances,
    refuse_queries,
)
from seg_uncertainty.sampling.padding import STEPS, pad_to, padded_sizes, warn_of_padding
from seg_uncertainty.sampling.plain import agrees
from seg_uncertainty.sampling.provenance import Statistic
from seg_uncertainty.sampling.sampler import AddedUp, Chunk, Ensemble, Flips, Sampler, flip_axes

# The sides differ, so that an output's axes can be told apart.
_TRIAL = {2: (64, 96), 3: (32, 32, 64)}
_USUAL_NAMES = ("out", "logits", "probs")
_NOISE = "log_variance"
NOT_FINITE = "the model gives NaN or infinite values: check the image and its normalisation"


class OnnxMember:
    """Runs a model once. Trial passes on noise show which output is the segmentation, and what it holds."""

    count = 1

    def __init__(
        self, session: Session, options: SamplingOptions, scaling: Normalization, sigmoids: bool = False
    ) -> None:
        self.session, self._multiple = session, options.size_multiple or USUAL_SIZE_MULTIPLE
        example, outputs = self._trial(scaling)
        self._statistic = session.statistic
        spatial = tuple(example.shape[2:])
        self.output = self._choose(outputs, options.output_key, spatial)
        self.has_noise = _NOISE in outputs and self.output != _NOISE
        found, ending = outputs[self.output], session.endings[self.output]
        self._classes_last = has_classes_last(found.shape, spatial, usually=session.channels_last)
        values = self._classes_first(found)
        if not values.isfinite().all():
            raise ModelError("it gives NaN or infinite values; check its weights and the normalisation")
        _refuse_labels(values, ending, len(spatial), options.output)
        # A softmax in half precision or 8 bits sums to 1 only roughly, whatever type it is handed over in.
        rounded = values.half() if ending == "softmax" else values
        self.output_reader = OutputReader.of(rounded, ending, spatial, options.output, sigmoids)
        if not agrees(self._run(example)["out"], values):
            raise ModelError(f"the model is random: two passes on one input differ; {TRAINING_MODE}")
        guessed = options.output == "auto" and not self.output_reader.probabilities
        refuse_misreading(lambda images: self._run(images)["out"], example, values, guessed_logits=guessed)
        # Padding would move a statistic of the whole image, so such a model gets the least that it takes.
        is_free = options.size_multiple is None and not any(session.sides)
        self._sparing = bool(self._statistic) and is_free and values.shape[-len(spatial) :] == spatial

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        logits, noise = zip(*map(self._read, images.split(self.session.batch or 1)), strict=True)
        yield Chunk(_joined(logits, images), _joined(noise, images) if self.has_noise else None)

    def _read(self, images: Tensor) -> Chunk:
        def attempt(size: Sequence[int]) -> tuple[dict[str, Tensor], Sequence[int]]:
            outputs = self._run(pad_to(images, size))
            if self._sparing and outputs["out"].shape[-len(size) :] != tuple(size):
                raise ValueError("its output does not cover the input")
            return outputs, size

        spatial = images.shape[2:]
        sizes = self._sizes(spatial)
        if self._sparing:
            smaller = (next(padded_sizes(spatial, step)) for step in STEPS)
            sizes = list(dict.fromkeys([*smaller, *sizes]))
        outputs, size = first_accepted(attempt, sizes, sizes[0], images)
        if warn_of_padding(self._statistic, spatial, size):
            self._statistic = Statistic.NONE
        return self.output_reader.read(outputs, size, spatial)

    def _run(self, images: Tensor) -> dict[str, Tensor]:
        outputs = self.session.run(images, [self.output, *[_NOISE] * self.has_noise])
        return dict(zip(("out", _NOISE), map(self._classes_first, outputs.values()), strict=False))

    def _classes_first(self, values: Tensor) -> Tensor:
        return values.movedim(-1, 1) if self._classes_last else values

    def _sizes(self, spatial: Sequence[int]) -> list[tuple[int, ...]]:
        """The sizes to try, in turn. A fixed side has no choice."""
        pairs = (zip(self.session.sides, size, strict=True) for size in padded_sizes(spatial, self._multiple))
        return list(dict.fromkeys(tuple(fixed or free for fixed, free in sides) for sides in pairs))

    def _trial(self, scaling: Normalization) -> tuple[Tensor, dict[str, Any]]:
        session = self.session

        def attempt(size: Sequence[int]) -> tuple[Tensor, dict[str, Any]]:
            pixels = np.random.default_rng(0).integers(0, 256, (*size, session.channels), np.uint8)
            scaled = pixels.astype(np.float32) if session.dtype == torch.uint8 else scaling.apply(pixels)
            example = torch.from_numpy(scaled).movedim(-1, 0)[None]
            return example, session.run(example)

        sizes = self._sizes(
            [session.within_limit(side, self._multiple) for side in _TRIAL[len(session.sides)]]
        )
        try:
            return first_accepted(attempt, sizes, sizes[0], torch.empty(1, session.channels))
        except ModelError as error:
            raise ModelError(
                f"{error}; if it takes only some sizes, give --size-multiple, or export it with a fixed size"
            ) from error

    def _choose(self, outputs: dict[str, Any], key: OutputKey, spatial: tuple[int, ...]) -> str:
        """The output that `key` names; or else one of a usual name, or the first that could be a map."""
        refuse_instances(outputs, spatial)
        if key is not None:
            chosen = chosen_output({name: name for name in outputs}, key)
            name = chosen if isinstance(chosen, str) else chosen["out"]
        else:
            refuse_queries(tuple(outputs.values()), spatial)
            maps = [
                name
                for name, values in outputs.items()
                if isinstance(values, Tensor) and values.is_floating_point() and values.ndim > len(spatial)
                if self.session.endings[name] != "labels" and name != _NOISE
            ]
            usual = [name for name in _USUAL_NAMES if name in maps]
            name = [*usual, *maps, *outputs][0]
            if len(maps) > 1 and not usual and not is_pyramid([outputs[each].shape[1:] for each in maps]):
                raise ModelError(
                    f"the model has several outputs ({', '.join(maps):.200}); say which is the segmentation, "
                    f"such as --output-key {name} (output_key= in Python)"
                )
        if not isinstance(outputs[name], Tensor):
            raise ModelError(f"the output {name} is not an array of numbers; --output-key takes another")
        return name


def _refuse_labels(values: Tensor, ending: str | None, dims: int, output: str) -> None:
    """Labels may be handed over as floats. Unless the graph shows that, `--output` can deny it."""
    one_channel = values.ndim == dims + 1 or (values.ndim == dims + 2 and values.shape[1] == 1)
    guessed = one_channel and ending is None and output == "auto"
    are_labels = guessed and not values.frac().any() if values.is_floating_point() else one_channel
    if are_labels or ending == "labels":
        raise ModelError(
            "the model returns only labels, which hold no uncertainty; export it without the last argmax or "
            "threshold, take another output with --output-key, or save its labels to files and give them as "
            "--labels DIR, with a second opinion"
        )


def _joined(parts: tuple[Any, ...], images: Tensor) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(parts)).to(images.device)


class ExportedMember:
    """Runs an exported network once. Its graph pads and gives logits, so there is nothing to find out."""

    count, output = 1, INNER + "logits"

    def __init__(self, session: Session, exported: Exported) -> None:
        self.session, self.exported = session, exported
        self.output_reader = OutputReader(False, len(exported.metadata.classes))
        self.has_noise = INNER + "aleatoric" in session.endings

    def run(self, images: Tensor) -> dict[str, Tensor]:
        """The `logits`, and each map that does not follow from them."""
        size, names = tuple(images.shape[2:]), list(self.session.endings)
        outputs = first_accepted(lambda _: self.session.run(images, names), [size], size, images)
        return {name.removeprefix(INNER): values.to(images.device) for name, values in outputs.items()}

    def chunks(self, images: Tensor, samples: range) -> Iterator[Chunk]:
        outputs = self.run(images)
        yield Chunk(outputs["logits"], outputs["aleatoric"][:, None] if self.has_noise else None)


AnyMember = OnnxMember | ExportedMember


class OnnxPredictor(Predictor):
    """Runs each member once for each flip, and reduces their logits on `device`. The members must agree."""

    def __init__(self, members: Sequence[AnyMember], options: SamplingOptions, device: torch.device) -> None:
        self._members, self._options, self._device = members, options, device
        self.dims = len(members[0].session.sides)
        self._sampler = Flips(Ensemble(members), flip_axes(options.flips, self.dims))
        self._first: Sampler = members[0]
        self._classes = members[0].output_reader.classes

    def with_class_map(self, class_map: ClassMap) -> "OnnxPredictor":
        self._sampler = replace(self._sampler, inner=AddedUp(self._sampler.inner, class_map))
        self._first = AddedUp(self._first, class_map)
        self._classes = len(class_map.classes)
        return self

    def predict(self, images: Tensor) -> Prediction:
        return self._reduce(self._sampler, images)

    def batch_size(self, images: Tensor) -> int:
        return max(member.session.batch or 1 for member in self._members)

    def single_pass(self, images: Tensor) -> Tensor | None:
        return self._reduce(self._first, images).probs if self._sampler.count > 1 else None

    def binding(self) -> Binding:
        weights = repr([(member.session.sha256, member.output) for member in self._members]).encode()
        spec = InputSpec.of_output(self._options)
        return Binding(hashlib.sha256(weights).hexdigest(), "", 1, "independent", self._options.flips, spec)

    def record(self) -> dict[str, Any]:
        members = [
            {
                "input": str(member.session),
                "output_name": member.output,
                "output": "probabilities" if member.output_reader.probabilities else "logits",
                "runs_in": member.session.runtime,
            }
            for member in self._members
        ]
        return {"device": str(self._members[0].session.device), "members": members}

    def _describe(self, image: Tensor) -> Description:
        first = self._members[0]
        return Description(
            self._classes, maps_of(self._sampler.count > 1, first.has_noise), first.output_reader.problems
        )

    def _reduce(self, sampler: Sampler, images: Tensor) -> Prediction:
        prediction, finite = reduce_samples(
            sampler, images.to(self._device), self._options.backend, self._members[0].output_reader.problems
        )
        if not finite.all():
            raise InputError(NOT_FINITE)
        return prediction


class ExportedPredictor(OnnxPredictor):
    """Stands in for its checkpoint's one pass: it has the same maps, and takes the same calibrations."""

    def __init__(self, member: ExportedMember, options: SamplingOptions, device: torch.device) -> None:
        super().__init__([member], options, device)
        self._member, self._head = member, member.exported.metadata.distilled
        if self._head and options.flips != "none":
            raise InputError("a distilled network runs once; leave out --flips")

    def with_class_map(self, class_map: ClassMap) -> OnnxPredictor:
        if self._head:
            note(HEAD_UNUSED)
        self._head = None
        return super().with_class_map(class_map)

    def predict(self, images: Tensor) -> Prediction:
        if not self._head:
            return super().predict(images)
        maps = self._member.run(images.to(self._device))
        if not all(values.isfinite().all() for values in maps.values()):
            raise InputError(NOT_FINITE)
        return derive_prediction(maps.pop("logits").softmax(dim=1), **maps)

    def binding(self) -> Binding:
        exported = self._member.exported
        return replace(
            super().binding(), weights=exported.weights, spec=InputSpec(**exported.metadata.spec.reading)
        )

    def record(self) -> dict[str, Any]:
        return super().record() | ({"distilled": self._head.notice} if self._head else {})

    def _describe(self, image: Tensor) -> Description:
        description = super()._describe(image)
        return description.with_maps(*DISTILLED_MAPS) if self._head else description
