"""What a run looks for in its results, and how it reports that. A feature that differs here subclasses it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.findings.order import Order, choose_order
from seg_uncertainty.findings.regions import (
    Listed,
    RegionSearch,
    doubtful_regions,
    label_errors,
    unknown_objects,
)
from seg_uncertainty.report.page import PageParts, usual_parts, write_report
from seg_uncertainty.report.scorecard import checked_scorecard
from seg_uncertainty.report.summary import print_summary
from seg_uncertainty.results.full_fields import FullFields
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import Figure, ImageRecord, OwnMap
from seg_uncertainty.results.spot_check import remove_outdated_spot_check

if TYPE_CHECKING:  # `heatmaps` needs no torch
    from seg_uncertainty.core.prediction import Block


@dataclass(frozen=True)
class Findings:
    """What was found in one input. `columns` join images.csv, and `notes` are JSON for `scored`."""

    doubtful: Listed
    unknown: Listed = Listed([])  # noqa: RUF009
    label_errors: Listed | None = None
    columns: Mapping[str, Figure] = field(default_factory=dict)
    notes: Mapping[str, Any] = field(default_factory=dict)

    def added_to(self, record: ImageRecord) -> ImageRecord:
        lists = {"doubtful": self.doubtful, "unknown": self.unknown, "label-error": self.label_errors}
        return record.replace(
            regions=[*self.doubtful.regions, *self.unknown.regions],
            label_errors=self.label_errors.regions if self.label_errors else None,
            unlisted={kind: found.unlisted for kind, found in lists.items() if found and found.unlisted},
            notes=dict(self.notes),
        )


class Inspection:
    """Looks for the model's errors, as `predict` and `evaluate` do. Its methods are in the order of use.

    Attributes:
        name: Stored in run.json. A folder is resumed, and drawn again, only by the inspection of that name.
        subject: What the findings cast doubt on. If it is the masks, they stand as the suggestions.
        own_maps: Those that `extended` adds. If there are any, no others are stored.
    """

    name: ClassVar[str] = "uncertainty"
    subject: ClassVar[Literal["labels", "masks"]] = "labels"
    own_maps: ClassVar[Mapping[str, OwnMap]] = {}

    def order(self, rank_by: str | None, maps: Sequence[str], *, prefers_dice: bool) -> Order:
        return choose_order(rank_by, maps, prefers_dice=prefers_dice)

    def extended(self, block: "Block") -> "Block":
        """The block as it is stored. The metrics have seen it by now."""
        return block

    def find(self, fields: FullFields, search: RegionSearch) -> Findings:
        return Findings(
            doubtful_regions(fields, search),
            unknown_objects(fields, search),
            None if fields.target is None else label_errors(fields, search.limit),
        )

    def scored(self, records: Callable[[], Iterator[ImageRecord]]) -> Iterator[ImageRecord]:
        """The records with any figures that depend on all of them, which may replace the score."""
        return records()

    def page_parts(self, results: Results) -> PageParts:
        return usual_parts(results, checked_scorecard(results))

    def print_summary(self, results: Results, out: Path) -> None:
        print_summary(results, out)


def write_page(root: Path, inspection: Inspection) -> Path:
    results = Results(root)
    remove_outdated_spot_check(results)
    try:
        parts = inspection.page_parts(results)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{root / 'metrics.json'} is damaged; delete it, and run evaluate again") from error
    return write_report(results, parts)
