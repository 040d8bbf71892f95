"""Judging and counting each input's objects, and gathering those that a calibration learns from."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from seg_uncertainty.calibration.calibration import Calibration
from seg_uncertainty.calibration.fitting import CalibrationFitter
from seg_uncertainty.calibration.near_copies import group_near_copies
from seg_uncertainty.calibration.objects import (
    CountedImage,
    ObjectCount,
    ObjectEvidence,
    ObjectModel,
    UsualObjects,
    fit_object_model,
)
from seg_uncertainty.calibration.samples import ImageSamples
from seg_uncertainty.core.prediction import Block, BlockConsumer
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.inputs import OpenItem
from seg_uncertainty.data.result_formats import format_of
from seg_uncertainty.findings.objects import (
    is_false,
    is_missed,
    object_layers,
    objects_in_mask,
    predicted_and_missed,
)
from seg_uncertainty.findings.regions import Listed, point_in, region_limit
from seg_uncertainty.results.csv_files import plain
from seg_uncertainty.results.fields import step_for
from seg_uncertainty.results.full_fields import FullFields, LayerStore
from seg_uncertainty.results.records import Count, ImageRecord, ObjectColumns, Region, RunRecord

# An object is listed for review where the network is at least so likely to be wrong about it.
_WORTH_A_LOOK = 0.25
# A calibration learns from no further image's objects once it has so many.
_MOST_LEARNT = 2**20


def with_objects(
    record: ImageRecord, run: RunRecord, source: ImageSource, fields: FullFields, model: ObjectModel | None
) -> tuple[ImageRecord, ObjectColumns]:
    """The record with its counts and its likeliest mistakes, and all its objects."""
    left_out = [
        channel for channel, each in enumerate(run.classes) if each.id in (run.background, run.void_class)
    ]
    judge = model or UsualObjects(opinion="seen" in fields.maps)
    pieces = predicted_and_missed(fields, left_out, source.pixel_size)
    pieces = pieces[np.lexsort([*pieces["start"].T[::-1], is_missed(pieces)])]
    evidence = _evidence(pieces)
    objects = {name: pieces[name] for name in ("pixels", "area", "start", "stop")} | {
        "channel": evidence.channel,
        "missed": evidence.missed,
        "false": is_false(pieces),
        "point": point_in(pieces),
        # Labels alone show no doubt.
        "doubt": judge.doubts(evidence) if run.maps else np.full(len(pieces), np.nan),
    }
    if len(pieces):
        objects |= source.coordinates(objects["point"])
    true = None if fields.target is None else objects_in_mask(fields, left_out, len(run.classes))
    counted = [channel for channel in range(len(run.classes)) if channel not in left_out]
    doubts = np.nan_to_num(objects["doubt"])
    counts = [
        _count(objects, channel, judge.estimate(evidence, doubts, channel), true) for channel in counted
    ]
    if record.columns.unfamiliar:
        counts = [count.replace(low=None, high=None) for count in counts]
    listed, unlisted = _likely_mistakes(objects, region_limit(format_of(source.kind)))
    cut = record.unlisted | ({"object": unlisted} if unlisted else {})
    return record.replace(counts=counts, objects=listed, unlisted=cut), objects


def _count(objects: ObjectColumns, channel: int, estimate: ObjectCount, true: np.ndarray | None) -> Count:
    false = objects["false"][(objects["channel"] == channel) & ~objects["missed"]]
    low, high = estimate.interval or (None, None)
    count = Count(channel=channel, count=len(false), estimate=estimate.count, low=low, high=high)
    if true is None:
        return count
    judged = false[~np.isnan(false)]
    true_count, found = true[:, channel].tolist()
    return count.replace(true_count=true_count, found=found, judged=len(judged), false=int(judged.sum()))


def _likely_mistakes(objects: ObjectColumns, limit: int) -> Listed:
    wrong = np.where(objects["missed"], 1 - objects["doubt"], objects["doubt"])
    # By doubt alone, specks of one pixel would fill the list.
    scores = wrong * objects["pixels"]
    suspects = np.flatnonzero(wrong >= _WORTH_A_LOOK)
    suspects = suspects[np.argsort(-scores[suspects], kind="stable")]
    regions = [
        Region(
            score=plain(scores[index], 4),
            predicted=int(objects["channel"][index]),
            kind="missed" if objects["missed"][index] else "predicted",
            object=index + 1,
            **{name: objects[name][index].tolist() for name in ("pixels", "start", "stop", "point")},
        )
        for index in suspects[:limit].tolist()
    ]
    return Listed(regions, len(suspects) - len(regions))


class ObjectFitter:
    """Keeps the objects of each image that a `CalibrationFitter` takes, and fits an `ObjectModel` to them.

    Any class may later be counted, so the background's pieces are kept too.

    Args:
        scratch: The folder for the temporary files of large inputs.
    """

    def __init__(self, fitter: CalibrationFitter, classes: int, scratch: Path) -> None:
        self._fitter, self._classes, self._scratch = fitter, classes, scratch
        self._images: dict[ImageSamples, tuple[np.ndarray, np.ndarray]] = {}
        self._room = _MOST_LEARNT

    @contextmanager
    def adding(self, image: OpenItem) -> Iterator[BlockConsumer]:
        """Takes the blocks of one input, for the other fitter too."""
        is_large = step_for(format_of(image.source.kind), image.shape) > 1
        with (
            self._fitter.adding(image.shape, image.fed) as fit,
            closing(LayerStore(image.shape, self._scratch if is_large else None)) as store,
        ):

            def take(block: Block) -> None:
                fit(block)
                assert block.target is not None
                classes = {"labels": block.prediction.labels, "target": block.target}
                store.add(block.window, {name: values[0].cpu().numpy() for name, values in classes.items()})
                store.add(block.window, object_layers(block.prediction))

            yield take
            if self._room > 0 and self._fitter.images[-1].labelled.seen:
                fields = store.fields()
                pieces, true = predicted_and_missed(fields, ()), objects_in_mask(fields, (), self._classes)[0]
                self._images[self._fitter.images[-1]] = pieces, true
                self._room -= len(pieces)

    def added_to(self, calibration: Calibration) -> Calibration:
        """The other fitter's calibration, which may have left out the second opinion that the images had."""
        opinion = calibration.second_opinion is not None
        images = list(self._images)
        examples = []
        for first, *_ in group_near_copies([image.sketch for image in images]):
            pieces, true = self._images[images[first]]
            if not opinion:
                pieces = pieces[~is_missed(pieces)]
                pieces["support"] = pieces["confidence"]
            examples.append(CountedImage(_evidence(pieces), is_false(pieces), true))
        return replace(calibration, objects=fit_object_model(examples, UsualObjects(opinion)))


def _evidence(pieces: np.ndarray) -> ObjectEvidence:
    support, confidence = (pieces[name] / pieces["pixels"] for name in ("support", "confidence"))
    return ObjectEvidence(pieces["key"] - 1, is_missed(pieces), pieces["pixels"], support, confidence)
