"""What a run of `adapt` learns from and what it is scored on. Nothing is in both."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from seg_uncertainty.adaptation.suggestions import ReferenceSet
from seg_uncertainty.core.console import counted, note
from seg_uncertainty.core.errors import InputError, about
from seg_uncertainty.core.options.adaptation import AdaptOptions
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.data.answers import Answer, read_answers, with_names
from seg_uncertainty.data.content import are_among, content_ids
from seg_uncertainty.data.items import Item
from seg_uncertainty.data.masks import decide_masks
from seg_uncertainty.data.pairing import find_items
from seg_uncertainty.pipeline.pipeline import Pipeline

# One answer in so many is kept from the teacher, where there is nothing else to score on.
_KEPT_BACK = 3
# The share of the scoring answers that may be left out for being among those that teach.
_MOST_SHARED = 0.05


@dataclass(frozen=True)
class AdaptInputs:
    """`images` are those to adapt to, less any validation images."""

    images: list[Item]
    references: ReferenceSet | None
    teaching_answers: list[Answer]
    scoring_answers: list[Answer]

    def identity(self) -> dict[str, str]:
        """Of all that teaches. Images count by their content, so they may move."""
        references = self.references.items if self.references else []
        return {
            "images_checksum": _checksum(sorted(content_ids(self.images))),
            "references_checksum": _checksum(sorted(content_ids(references))),
            "answers_checksum": _checksum(self.teaching_answers),
        }


def read_inputs(
    options: AdaptOptions, pipeline: Pipeline, items: list[Item], earlier: Mapping[str, object] | None = None
) -> AdaptInputs:
    """Mistakes in any of the files show here, before the long work.

    A run that goes on from an `earlier` identity is taught by the same answers, whatever now scores it.
    """
    references = None
    if options.reference_images:
        with about("the references"):
            references = _labelled(options, pipeline, options.reference_images, options.reference_masks)
    images = items
    if options.val_images:
        with about("the validation images"):
            validation = _labelled(options, pipeline, options.val_images, options.val_masks).items
        _check_unseen(validation, pipeline, references)
        images = _without(items, validation)

    teaching = _answers(options.answers, pipeline, items)
    scoring = _untaught(_answers(options.val_answers, pipeline, items), teaching)
    scored = {item.name for item in items} - {item.name for item in images}
    teaching = [answer for answer in teaching if answer.name not in scored]
    # Consecutive answers are a balanced sample of their check.
    count = len(teaching) // _KEPT_BACK
    if not (options.val_images or options.val_answers):
        scoring, teaching = teaching[:count], teaching[count:]
    elif earlier and earlier.get("answers_checksum") == _checksum(teaching[count:]):
        teaching = teaching[count:]
    if options.answers and not teaching:
        raise InputError(f"all answers in {options.answers} are about --val-images; ask about other images")
    return AdaptInputs(images, references, teaching, scoring)


def _untaught(scoring: list[Answer], teaching: list[Answer]) -> list[Answer]:
    """Two separate checks may share a few points by chance."""
    taught = {(each.name, each.index) for each in teaching}
    others = [each for each in scoring if (each.name, each.index) not in taught]
    shared = len(scoring) - len(others)
    if shared > _MOST_SHARED * len(scoring):
        raise InputError(
            f"--answers and --val-answers share {counted(shared, 'point')}, and what teaches cannot "
            "also score; ask again with another --seed, or leave out --val-answers to score on a third of "
            "--answers"
        )
    if shared:
        note(f"left out of --val-answers, since --answers has them too: {counted(shared, 'point')}")
    return others


def _labelled(options: AdaptOptions, pipeline: Pipeline, images: Path, masks: Path | None) -> ReferenceSet:
    source = pipeline.source
    folders = options.group(MaskOptions).replace(images=images, masks=masks)
    found = pipeline.inputs(find_items(folders))
    items = [replace(item, mpp=pipeline.mpp).read_for(source.spec) for item in found]
    return ReferenceSet(items, decide_masks(items, folders, source.classes, source.ignore))


def _check_unseen(validation: list[Item], pipeline: Pipeline, references: ReferenceSet | None) -> None:
    """A network scores too well on an image whose mask it has learnt from, even by way of its teacher."""
    seen = {
        "trained the network": pipeline.source.trained_on,
        "are among the references": content_ids(references.items if references else []),
        "taught the calibration": pipeline.calibration.by_class[0].fitted_on if pipeline.calibration else (),
    }
    for how, ids in seen.items():
        if not ids:
            continue
        copies = [
            item for item, is_copy in zip(validation, are_among(validation, ids), strict=True) if is_copy
        ]
        if copies:
            raise InputError(
                f"{len(copies):,} of the --val-images {how}, such as {copies[0].image}, so their scores "
                "would mislead; give other images"
            )


def _without(items: list[Item], validation: list[Item]) -> list[Item]:
    copies = are_among(items, content_ids(validation))
    others = [item for item, is_copy in zip(items, copies, strict=True) if not is_copy]
    if not others:
        raise InputError("all --images are --val-images too, so none is left to learn from; give others")
    if len(others) < len(items):
        note(f"kept out of training, to be scored: {counted(len(items) - len(others), 'image')}")
    return others


def _answers(path: Path | None, pipeline: Pipeline, items: list[Item]) -> list[Answer]:
    if path is None:
        return []
    names = {item.name for item in items}
    answers = with_names(read_answers(path, pipeline.source.classes, pipeline.source.ignore), names)
    known = [answer for answer in answers if answer.name in names]
    if not known:
        raise InputError(
            f"{path} is about other images, such as {answers[0].name[:100]}; give the --images that `ask` "
            "drew its points from"
        )
    if len(known) < len(answers):
        note(f"left out of {path}: {counted(len(answers) - len(known), 'answer')} about other images")
    return known


def _checksum(values: Iterable[object]) -> str:
    return hashlib.sha256(ascii(list(values)).encode()).hexdigest()
