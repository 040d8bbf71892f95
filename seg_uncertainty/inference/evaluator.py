"""The Python interface to sampling, scoring and calibrating a network."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import torch
from pydantic import field_validator
from torch import Tensor, nn

from seg_uncertainty.calibration.calibration import Calibration, check_problems
from seg_uncertainty.calibration.fitting import CalibrationFitter
from seg_uncertainty.core.classes import VOID
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.input_spec import InputSpec
from seg_uncertainty.core.options.base import option
from seg_uncertainty.core.options.keywords import initialized_by
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.core.options.sources import TileOptions, checked_resize
from seg_uncertainty.core.options.values import OptionalIntegers
from seg_uncertainty.core.prediction import Block, Prediction
from seg_uncertainty.core.resize_rule import Resize, ResizeRule
from seg_uncertainty.core.resizing import resize_images
from seg_uncertainty.core.windows import Window, part_of
from seg_uncertainty.inference.distilled import network_predictor
from seg_uncertainty.inference.loop import predict_each
from seg_uncertainty.inference.overlapping import share_blocks
from seg_uncertainty.inference.predictor import AsOneBlock, Predictor, WithSinglePass, fill_missing
from seg_uncertainty.inference.stack import stack
from seg_uncertainty.inference.tiled import TileLayout
from seg_uncertainty.metrics.metric import FOREGROUND_255, channel_target, mask_labels
from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.models.inspection import refuse_sigmoids
from seg_uncertainty.second_opinion.opinion import OpinionModel


class EvaluatorOptions(TileOptions, SamplingOptions):
    model: Any = option(
        "A network, or a list of them as an ensemble. A distilled network runs once, and is not sampled.",
        kw_only=False,
    )
    resize: OptionalIntegers = option(
        "The network sees images at this side, or one for each axis. Results have their own size.",
        default=None,
    )
    calibration: Any = option(
        "From `calibrate` or `load_calibration`. Each call checks that it fits the weights.", default=None
    )

    @field_validator("resize", mode="wrap")
    @classmethod
    def _sides_or_rule(cls, resize: Any, as_sides: Callable[[Any], Any]) -> Resize | None:
        """A checkpoint's `resize` may be a rule."""
        return resize if isinstance(resize, ResizeRule) else checked_resize(as_sides(resize))


class EpistemicEvaluator:
    """Samples a network's random layers, and reduces the samples to maps of uncertainty.

    The model is never moved or changed, and each call uses its current weights. Images are float
    `(B, C, *spatial)`, 2D or 3D, already normalised. A pixel with a NaN in any channel is void: its maps
    are NaN, its label is -1, and no metric counts it. It runs on the model's own device unless `device` names
    another. Use an evaluator from one thread at a time.

    >>> prediction = su.EpistemicEvaluator(network, samples=4).predict(torch.randn(1, 3, 16, 16))
    >>> prediction.variance.shape
    torch.Size([1, 16, 16])
    """

    @initialized_by(EvaluatorOptions)
    def __init__(self, options: EvaluatorOptions) -> None:
        model, calibration = options.model, options.calibration
        if calibration is not None and not isinstance(calibration, Calibration):
            raise InputError(
                f"calibration must be a Calibration, not a {type(calibration).__name__}; "
                "read a file with load_calibration(path)"
            )
        given = InputSpec(resize=options.resize).over(InputSpec.of_output(options))
        spec = given.over(calibration.binding.spec if calibration else None)
        self._source = network_predictor(model, options.replace(**spec.reading))
        self._class_map = spec.class_map
        if spec.class_map:
            self._source = self._source.with_class_map(spec.class_map)
        self._layout = TileLayout(options.tile or None, options.overlap or None)
        members: Any = model if isinstance(model, list | tuple | nn.ModuleList) else [model]
        for member in members:
            refuse_sigmoids(member, "an evaluator")
        if calibration:
            check_problems(calibration, 1)
        self._seed, self._calibration = options.seed, calibration
        self._opinion_model: OpinionModel | None = None
        self._resize = spec.fitted_to(self._source.dims).resize

    def predict(self, images: Tensor) -> Prediction:
        """The segmentation and its maps, detached, on the device that computed them."""
        return self._wrapped(self._source).predict(checked_images(images))

    def sample(self, images: Tensor) -> Iterator[Tensor]:
        """Chunks `(t, B, K, *spatial)` of the probabilities that `predict` reduces. It never tiles.

        With `resize` they have that size, and no pixel is void.
        """
        images, void = fill_missing(checked_images(images))
        if self._resize:
            images, void = resize_images(images, self._resize), None
        chunks = self._source.sample(images)
        if void is None:
            return chunks
        return (chunk.masked_fill(void.to(chunk.device)[:, None], torch.nan) for chunk in chunks)

    def evaluate(self, loader: Iterable[Any], ignore_index: int | None = 255) -> dict[str, Any]:
        """Score `(images, masks)` batches, pooled over all pixels. The result is shaped like metrics.json.

        Masks hold class indices, as `(B, *spatial)` or `(B, 1, *spatial)`. `ignore_index` marks void pixels.
        """
        suite = None

        def add(batch: Batch, blocks: Iterator[Block]) -> None:
            nonlocal suite
            [(_, prediction, target)] = blocks
            assert target is not None
            suite = suite or MetricSuite(prediction.probs.shape[1])
            suite.update(prediction, target, prediction.single_pass_probs)

        predictor = AsOneBlock(self._wrapped(WithSinglePass(self._source)))
        predict_each(predictor, LabelledBatches(loader, ignore_index), add)
        assert suite is not None
        return suite.compute(ignore=ignore_index)

    def calibrate(
        self, loader: Iterable[Any], *, ignore_index: int | None = 255, risk: float | None = None
    ) -> Calibration:
        """Fit a calibration on held-out `(images, masks)` batches. Pass it as `calibration=` to use it.

        With a `risk`, it also gives label sets that are expected to miss at most that share of an image.
        """
        fitter = CalibrationFitter(risk, self._seed)
        predictor = AsOneBlock(stack(self._source, self._layout, self._resize))
        batches = LabelledBatches(loader, ignore_index)
        predict_each(
            predictor,
            batches,
            lambda batch, blocks: share_blocks(blocks, [fitter.adding(batch.shape, batch.read)]),
        )
        binding = predictor.binding()
        return fitter.finish(replace(binding, spec=replace(binding.spec, class_map=self._class_map)))

    def _wrapped(self, source: Predictor) -> Predictor:
        # Made for each call: it checks its calibration once, and the weights may change between our calls.
        if self._calibration and (opinion := self._calibration.second_opinion):
            device = self._source.device
            if self._opinion_model is None or self._opinion_model.device != device:
                encoder = opinion.load_encoder(None, device)
                self._opinion_model = OpinionModel(opinion, encoder)
        opinions = [self._opinion_model] if self._opinion_model else []
        return stack(source, self._layout, self._resize, opinions, self._calibration)


def checked_images(images: Any) -> Tensor:
    """As a plain tensor: a subclass, such as MONAI's, would follow every operation."""
    if not isinstance(images, Tensor) or not images.is_floating_point():
        found = images.dtype if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"images must be a float tensor, normalised as in training; got {found}")
    if images.ndim not in (4, 5) or not images.numel():
        raise InputError(
            "images must have the shape (B, C, H, W) or (B, C, D, H, W), with no empty axis; "
            f"got {tuple(images.shape)}. For one image, use images[None]"
        )
    return images.as_subclass(Tensor)


class Batch:
    """A loader's batch, as an input of the loop. `labels` gives its targets for a number of classes."""

    picture = resampled = None

    def __init__(self, images: Tensor, labels: Callable[[int], Tensor]) -> None:
        self.shape, self._images, self._labels = tuple(images.shape[2:]), images, labels

    def read(self, window: Window) -> Tensor:
        return part_of(self._images, window)

    def target(self, window: Window, classes: int) -> Tensor:
        return part_of(self._labels(classes), window)

    def no_data(self, block: Block) -> Tensor:
        return block.prediction.labels == VOID


class LabelledBatches:
    """One pass over `(images, masks)` batches. What only the whole set can show is checked at its end."""

    def __init__(self, loader: Iterable[Any], ignore_index: int | None) -> None:
        if ignore_index is not None and not isinstance(ignore_index, Integral):
            raise InputError(f"ignore_index must be a whole number or None; got {ignore_index!r}")
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise InputError(f"the loader must yield (images, masks) batches; got a {type(loader).__name__}")
        self._loader, self._ignore = loader, ignore_index
        self._count = 0
        self._saw_one = self._saw_255 = False

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._loader:
            if not isinstance(batch, Sequence) or len(batch) < 2:
                raise InputError(
                    f"the loader must yield (images, masks) pairs; batch {self._count} is a "
                    f"{type(batch).__name__} that is not one"
                )
            images = checked_images(batch[0])
            masks = mask_labels(
                batch[1], images.shape[:1] + images.shape[2:], f"the masks of batch {self._count}"
            )
            yield Batch(images, partial(self._target, masks))
            self._count += 1
        if not self._count:
            raise InputError("the loader is empty; it must yield at least one (images, masks) batch")
        if self._saw_255 and not self._saw_one:
            raise InputError(FOREGROUND_255)

    def _target(self, masks: Tensor, num_classes: int) -> Tensor:
        if num_classes == 2:
            self._saw_one |= bool((masks == 1).any())
            self._saw_255 |= bool((masks == 255).any())
        return channel_target(masks, num_classes, self._ignore, f"the masks of batch {self._count}")
