"""How an audit differs from other runs: what it finds in each mask, how it ranks them, and what it says."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from seg_uncertainty.auditing.disputes import LABEL_DOUBT, disputed_patches, disputes_of, with_label_doubt
from seg_uncertainty.auditing.shifts import is_shifted, shift_in_words, shift_of
from seg_uncertainty.auditing.suspicion import FEWEST_MASKS, STANDS_OUT, Suspicion
from seg_uncertainty.core.console import counted, say
from seg_uncertainty.data.listing import some
from seg_uncertainty.findings.order import Order
from seg_uncertainty.findings.regions import RegionSearch, doubtful_regions
from seg_uncertainty.pipeline.inspection import Findings, Inspection
from seg_uncertainty.report.next_step import NextStep, select_command
from seg_uncertainty.report.page import PageParts, RegionList
from seg_uncertainty.results.folder import PAGE
from seg_uncertainty.results.full_fields import FullFields
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord, OwnMap

if TYPE_CHECKING:  # `heatmaps` needs no torch
    from seg_uncertainty.core.prediction import Block

_NAMED, _POOR_IOU = 3, 0.3
_MAP = OwnMap(
    title="doubt of the mask, nats",
    meaning="The logarithm of how much more probable another class is than the one in the mask.",
    limits=(0.0, 6.0),
    floor=1.0,
)


class Audit(Inspection):
    """Holds each prediction against its mask, and doubts the mask."""

    name = "audit"
    subject = "masks"
    own_maps = {LABEL_DOUBT: _MAP}  # noqa: RUF012

    def order(self, rank_by: str | None, maps: Sequence[str], *, prefers_dice: bool) -> Order:
        return Order(LABEL_DOUBT, LABEL_DOUBT)

    def extended(self, block: "Block") -> "Block":
        return with_label_doubt(block)

    def find(self, fields: FullFields, search: RegionSearch) -> Findings:
        return Findings(
            doubtful_regions(fields, search),
            label_errors=disputed_patches(fields, search.limit),
            columns=shift_of(fields),
            notes={"disputes": disputes_of(fields)},
        )

    def scored(self, records: Callable[[], Iterator[ImageRecord]]) -> Iterator[ImageRecord]:
        return map(Suspicion(records()).scored, records())

    def page_parts(self, results: Results) -> PageParts:
        note = (
            "Patches that look like another class than the mask gives, scored by their squared doubt, summed."
        )
        errors = RegionList("label-error", "Likely errors in the masks", note, "label_errors.csv")
        return PageParts(
            _verdict(results),
            "suspicion",
            [errors],
            judges_maps=False,
            beside="truth",
            remark=_remark,
            next_step=NextStep(
                "Which masks need mending?",
                "Open the first images below, press 3 where the mask is wrong, and download the marks.",
                [select_command(results, "--marks", "marks.csv")],
            ),
        )

    def print_summary(self, results: Results, out: Path) -> None:
        for line in (*_verdict(results), f"Review them in {out / PAGE}"):
            say(line)


def _remark(record: ImageRecord) -> str | None:
    return f"This mask seems shifted by {shift_in_words(record)}." if is_shifted(record) else None


def _verdict(results: Results) -> list[str]:
    """The first sentence is the headline."""
    metrics = results.metrics
    if not (metrics and metrics["pixels"]):
        return ["The masks are all void, so there is nothing to audit.", "Check the masks and --ignore."]
    names, high, shifts = [], 0, []
    for record in results.records():
        if record.columns.score is not None:
            names.append(record.name)
            high += record.columns.score >= STANDS_OUT
            if is_shifted(record):
                shifts.append(f"The mask of {record.name} seems shifted by {shift_in_words(record)}.")
    masks = counted(len(names), "mask")
    if len(names) < FEWEST_MASKS:
        sentences = [
            f"Masks are compared with one another, and {masks} cannot show what is usual.",
            f"Give {FEWEST_MASKS} or more, and better dozens. The disputed places are in label_errors.csv.",
        ]
    else:
        advice = f" Look first at {', '.join(names[: min(high, _NAMED)])}." if high else ""
        sentences = [
            f"{high:,} of {masks} {'stands' if high == 1 else 'stand'} out from the others.",
            f"A mask stands out at a suspicion of {STANDS_OUT} or more. A typical one has about 1.{advice}",
        ]
    sentences += shifts[:_NAMED]
    if len(shifts) > _NAMED:
        sentences.append(f"In all, {len(shifts):,} masks seem shifted; images.csv says how far.")
    if "probabilities" in results.run_record.identity:
        sentences.append(
            "Each mask is compared with the saved output of a network, which must not have been trained on "
            "these masks."
        )
    else:
        sentences.append(
            "Each mask is compared with a second opinion that learnt from other images of the set."
        )
    sentences.append(
        f"It agrees with {metrics['pixel_accuracy']:.1%} of the scored pixels, at an mIoU of "
        f"{metrics['miou']:.3f}. Where it does not, either may be wrong."
    )
    if poor := [row["name"] for row in metrics["classes"] if row["pixels"] and row["iou"] < _POOR_IOU]:
        sentences.append(
            f"It is poor at finding {some(poor, 10)}, with an IoU under {_POOR_IOU}: there, right masks may "
            "stand out and wrong ones pass."
        )
    return sentences
