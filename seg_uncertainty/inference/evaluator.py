"""The Python interface to sampling, scoring and calibrating a network."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.fitting import CalibrationFitter, check_risk
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.core.settings.sampling import SamplingOptions
from seg_uncertainty.inference.batches import LabelledBatches, checked_images
from seg_uncertainty.inference.fields import fill_missing
from seg_uncertainty.inference.pipeline import Pipeline
from seg_uncertainty.inference.sampled import SampledPredictor
from seg_uncertainty.metrics.suite import MetricSuite


class EpistemicEvaluator:
    """Samples a network's random layers, and reduces the samples to maps of uncertainty.

    The model is never moved or changed, and each call uses its current weights. Images are float
    `(B, C, *spatial)`, 2D or 3D, already normalised. A pixel with a NaN in any channel is void: its maps
    are NaN, its label is -1, and no metric counts it. Use an evaluator from one thread at a time.

    Args:
        model: A network, or a list of them as an ensemble.
        samples: The number of passes for each member and flip.
        seed: Fixes the draws. Sample t is one network, applied to every image.
        device: `"auto"` is the model's own device.
        precision: `"fp32"`, `"bf16"` or `"fp16"`, for the network. The moments stay in float32.
        memory_budget: For activations and scratch, as bytes or `"512MiB"`. None is a share of free memory.
        output: What the network returns: `"logits"`, `"probabilities"`, or `"auto"` to find out.
        size_multiple: Inputs are padded to a multiple of this, and results are cropped back.
        draws: `"independent"`, or `"stratified"` to drop each unit in a share p of the samples.
        flips: True adds the left-right flip, and `"all"` every combination of flipped axes.
        tile: A tile's side in pixels, or one for each axis. None tiles only very large inputs.
        overlap: The pixels that neighbouring tiles share, at most half a tile. None is an eighth.
        calibration: From `calibrate` or `load_calibration`. Each call checks that it fits the weights.
        backend: The kernel that reduces the samples. `"einsum"` always works.
        plan: False runs the whole network for each sample, instead of only what differs between samples.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        *,
        samples: int = 20,
        seed: int = 0,
        device: str | torch.device = "auto",
        precision: str = "fp32",
        memory_budget: int | str | None = None,
        output: str = "auto",
        size_multiple: int = 32,
        draws: str = "independent",
        flips: bool | str = False,
        tile: int | Sequence[int] | None = None,
        overlap: int | Sequence[int] | None = None,
        calibration: Calibration | None = None,
        backend: str = "auto",
        plan: bool = True,
    ) -> None:
        if calibration is not None and not isinstance(calibration, Calibration):
            raise InputError(
                f"calibration must be a Calibration, not a {type(calibration).__name__}; "
                "read a file with load_calibration(path)"
            )
        arguments = locals()
        options = SamplingOptions(**{field.name: arguments[field.name] for field in fields(SamplingOptions)})
        self._predictor = SampledPredictor(model, options)
        self._seed, self._tile, self._overlap, self._calibration = seed, tile, overlap, calibration
        self._pipeline(calibration)  # refuses a bad tile now

    def predict(self, images: Tensor) -> Prediction:
        """The segmentation and its maps, detached, on the device that computed them."""
        return self._pipeline(self._calibration).predict(checked_images(images)).prediction

    def sample(self, images: Tensor) -> Iterator[Tensor]:
        """Chunks `(t, B, K, *spatial)` of the probabilities that `predict` reduces. It never tiles."""
        images, valid = fill_missing(checked_images(images), None)
        chunks = self._predictor.sample(images)
        if valid is None:
            return chunks
        return (chunk.masked_fill(~valid.to(chunk.device)[:, None], torch.nan) for chunk in chunks)

    def evaluate(self, loader: Iterable[Any], ignore_index: int | None = 255) -> dict[str, Any]:
        """Score `(images, masks)` batches, pooled over all pixels. The result is shaped like metrics.json.

        Masks hold class indices, as `(B, *spatial)` or `(B, 1, *spatial)`. `ignore_index` is the void label.
        """
        batches, pipeline = LabelledBatches(loader, ignore_index), self._pipeline(self._calibration)
        suite = None
        for images, masks in batches:
            block = pipeline.predict(images, single_pass=True)
            num_classes = block.prediction.probs.shape[1]
            suite = suite or MetricSuite(num_classes)
            suite.update(block.prediction, batches.target(masks, num_classes, block.valid), block.single_pass)
        assert suite is not None
        return suite.compute(ignore=ignore_index)

    def calibrate(
        self, loader: Iterable[Any], *, ignore_index: int | None = 255, risk: float | None = None
    ) -> Calibration:
        """Fit a calibration on held-out `(images, masks)` batches. Pass it as `calibration=` to use it.

        With a `risk`, it also gives label sets that are expected to miss at most that share of an image.
        """
        check_risk(risk)
        batches, pipeline = LabelledBatches(loader, ignore_index), self._pipeline(None)
        fitter = None
        for images, masks in batches:
            block = pipeline.predict(images)
            num_classes = block.prediction.probs.shape[1]
            fitter = fitter or CalibrationFitter(self._predictor.binding(), risk=risk, seed=self._seed)
            fitter.add(block.prediction, batches.target(masks, num_classes, block.valid), block.valid)
        assert fitter is not None
        return fitter.finish()

    def _pipeline(self, calibration: Calibration | None) -> Pipeline:
        # A pipeline checks its calibration once, and the weights may change between our calls.
        return Pipeline(self._predictor, tile=self._tile, overlap=self._overlap, calibration=calibration)
