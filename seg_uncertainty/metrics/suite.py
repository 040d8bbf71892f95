"""All the metrics of `metrics.json`, as one mergeable object.

`MetricSuite.compute` returns strict JSON. Figures are fractions, and None where they are undefined::

    {
      "images": int, "pixels": int,                  # labelled pixels
      "unpredicted_pixels": int,                     # those of them that have no prediction, and so are wrong
      "miou", "mean_dice", "pixel_accuracy",
      "class_accuracy",                              # the mean of the classes' recalls
      "iou": {"ID": float}, "dice": {"ID": float},   # by the user's class id; None for an absent class
      "nll", "brier", "ece",
      "reliability": {"edges": [16], "pixels": [15], "confidence": [15], "accuracy": [15]},
      "error_detection": {
        SCORE: {"auroc", "ap", "aurc", "ause", "risk_coverage": {"coverage": [50], "risk": [50]}}
      },                                             # the curves are empty when no pixel is labelled
      "classes": [{"id", "name", "absent", "pixels", "predicted_pixels",
                   "iou", "dice", "precision", "recall", "mean_variance"}],
      "confusion": [[K] * K],                        # pixels: a row for each true class, in that order
      "single_pass": {"miou", "pixel_accuracy"},              # of the ordinary pass, where it was given
      "suggestions": {"miou", "mean_dice", "pixel_accuracy"}, # only with a second opinion
      "calibrated": {"nll", "brier", "ece", "reliability"},   # only with a calibration
      "label_sets": {"risk", "mean_size"},                    # only with one that was fitted with a risk
    }

SCORE is the name of each map of the prediction, and `single_pass` where that was given.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, warn
from seg_uncertainty.core.limits import MAX_CONFUSION_CLASSES
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.metrics.detection import ErrorDetection
from seg_uncertainty.metrics.metric import Metric, ScoredBatch, checked_labels
from seg_uncertainty.metrics.migrations import STATE_VERSION, upgraded
from seg_uncertainty.metrics.overlap import Confusion, Overlap, SinglePassOverlap, SuggestionOverlap
from seg_uncertainty.metrics.probability import ProbabilityQuality, SetQuality

_NOTABLE_LOSS = 0.01  # of mIoU


class MetricSuite:
    """Pools every metric over images. Without `scores`, the first batch or state decides which are judged."""

    def __init__(self, num_classes: int, scores: Sequence[str] = ()) -> None:
        self.num_classes = num_classes
        self.images = 0
        self._scores: list[str] = []
        self._overlap = Overlap(num_classes)
        self._single_pass = SinglePassOverlap(num_classes)
        # Keyed by where each metric's figures go in the result.
        self.metrics: dict[str, Metric] = {
            "overlap": self._overlap,
            "probability": ProbabilityQuality("probs"),
        }
        if num_classes <= MAX_CONFUSION_CLASSES:
            self.metrics["confusion"] = Confusion(num_classes)
        self._judge(list(scores))

    def update(
        self,
        prediction: Prediction,
        target: Tensor,
        single_pass: Tensor | None = None,
        *,
        images: int | None = None,
    ) -> None:
        """Count a batch.

        Args:
            target: Integer `(B, *spatial)`, channel indices or VOID. It must be VOID where the image has no
                data: a pixel that has a label and no prediction counts as wrong.
            single_pass: `(B, K, *spatial)`, the probabilities of one ordinary forward pass.
            images: How many images the batch adds: B by default, and 0 for a further block of the last ones.
        """
        self._check_classes(prediction.probs.shape[1])
        batch = ScoredBatch(
            prediction, checked_labels(prediction, target), single_pass, same_image=images == 0
        )
        self._judge(list(batch.scores))
        for metric in self.metrics.values():
            metric.update(batch)
        self.images += len(target) if images is None else images

    def compute(self, classes: ClassTable | None = None, ignore: int | None = None) -> dict[str, Any]:
        """The contents of `metrics.json`. Without `classes`, ids are channel indices. `ignore` is void's."""
        classes = classes or ClassTable.of(self.num_classes)
        self._check_classes(len(classes))
        void = classes.ids.index(ignore) if ignore in classes.ids else None
        overlap = self._overlap.compute(void)
        rows = [
            {"id": class_id, "name": name, **row}
            for class_id, name, row in zip(classes.ids, classes.names, overlap.pop("classes"), strict=True)
        ]
        figures = {
            "images": self.images,
            **overlap,
            "iou": {str(row["id"]): row["iou"] for row in rows},
            "dice": {str(row["id"]): row["dice"] for row in rows},
            **self.metrics["probability"].compute(),
            "error_detection": {score: self.metrics[score].compute() for score in self._scores},
            "classes": rows,
        }
        # A stored state may lack these two, and figures of only some of the images would mislead.
        if "confusion" in self.metrics:
            counted = self.metrics["confusion"].compute()
            if counted["pixels"] == overlap["pixels"] - overlap["unpredicted_pixels"]:
                figures["confusion"] = counted["confusion"]
        ordinary = self._single_pass.compute(void)
        if "single_pass" in self._scores and ordinary["pixels"] == overlap["pixels"]:
            figures["single_pass"] = {key: ordinary[key] for key in ("miou", "pixel_accuracy")}
            _warn_of_sampling_cost(overlap["miou"] or 0, ordinary["miou"] or 0)

        suggested = self.metrics.get("suggestions")
        if isinstance(suggested, Overlap):
            found = suggested.compute(void)
            figures["suggestions"] = {key: found[key] for key in ("miou", "mean_dice", "pixel_accuracy")}
        for name in ("calibrated", "label_sets"):
            if name in self.metrics:
                figures[name] = self.metrics[name].compute()
        return figures

    @property
    def scores(self) -> list[str]:
        """The names of the maps that are judged as finders of errors."""
        return list(self._scores)

    def sums(self) -> dict[str, np.ndarray]:
        """Every metric's own arrays, not copies. Their shapes depend only on the classes and the scores."""
        return {
            f"{name}.{key}": values
            for name, metric in self.metrics.items()
            for key, values in metric.sums.items()
        }

    def state(self) -> dict[str, np.ndarray]:
        """Plain arrays, for `numpy.savez` or another process."""
        state = {
            "header": np.array([STATE_VERSION, self.num_classes, self.images]),
            "scores": np.array(self._scores, dtype=str),
        }
        for name, metric in self.metrics.items():
            state |= {f"{name}.{key}": values for key, values in metric.state().items()}
        return state

    def add_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Add the images that another suite's `state` has counted. Other keys beside its own are ignored."""
        try:
            state = upgraded(state)
            _, classes, images = state["header"].tolist()
            self._check_classes(classes)
            if scores := state["scores"].tolist():
                self._judge(scores)
            elif not images:
                return  # it has counted nothing, and lacks the metrics that the scores bring
            for name, metric in self.metrics.items():
                keys = (key for key in state if key.startswith(f"{name}."))
                metric.restore({key.removeprefix(f"{name}."): state[key] for key in keys})
        except InputError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise InputError("a stored metric state is damaged; run again with --overwrite") from error
        self.images += images

    def _judge(self, scores: list[str]) -> None:
        """Add the metrics that these scores call for. Scores over different pixels would not compare."""
        if self._scores:
            if scores != self._scores:
                odd = ", ".join(sorted(set(scores) ^ set(self._scores)))
                raise InputError(f"only some of the images have {odd}; evaluate all with the same settings")
            return
        self._scores = list(scores)
        self.metrics |= {score: ErrorDetection(score) for score in scores}
        if "single_pass" in scores:
            self.metrics["single_pass_overlap"] = self._single_pass
        if "error_probability" in scores:
            self.metrics["calibrated"] = ProbabilityQuality("calibrated_probs")
        if "disagreement" in scores or {"novelty", "error_probability"} <= {*scores}:
            self.metrics["suggestions"] = SuggestionOverlap(self.num_classes)
        if "set_size" in scores:
            self.metrics["label_sets"] = SetQuality()

    def _check_classes(self, count: int) -> None:
        if count != self.num_classes:
            raise InputError(f"the metrics count {self.num_classes} classes and were given {count}")


def _warn_of_sampling_cost(sampled_miou: float, ordinary_miou: float) -> None:
    loss = ordinary_miou - sampled_miou
    if loss > _NOTABLE_LOSS:
        warn(
            f"sampling costs {100 * loss:.1f} points of mIoU ({sampled_miou:.3f} against "
            f"{ordinary_miou:.3f} for one ordinary pass); if you added dropout, lower its rate or, "
            "unless classes overlap, let `place-dropout` find sites and a rate that cost less"
        )
