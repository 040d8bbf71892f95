"""The command `assess`."""

from typing import Any, Literal, Self

from pydantic import model_validator

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.base import Options, flag_of, option, same_as
from seg_uncertainty.core.options.data import LabelMap, MaskOptions
from seg_uncertainty.core.options.values import File, Files, Names, OptionalFile
from seg_uncertainty.core.requirements import ESTIMATED, Requirement

_SOURCES = ("answers", "masks", "points")
_ASSESSED = (*ESTIMATED, "foreground_dice")


class _MaskReading(Options):
    ignore: int | None = option(
        "The value that means void in --masks. Default: that of the results.", default=None
    )
    mask_pattern: str | None = same_as(MaskOptions, "mask_pattern")
    mask_encoding: Literal["auto", "ids", "colors", "binary"] = same_as(MaskOptions, "mask_encoding")
    mask_position: Literal["auto", "header", "ignore"] = same_as(MaskOptions, "mask_position")
    label_map: LabelMap = same_as(MaskOptions, "label_map")
    class_property: str | None = same_as(MaskOptions, "class_property")
    empty_frames: Literal["background", "skip"] | None = same_as(MaskOptions, "empty_frames")
    fill_boxes: bool = same_as(MaskOptions, "fill_boxes")
    skip_lines: bool = same_as(MaskOptions, "skip_lines")


class _Sources(Options):
    check: File = option("The folder that ask wrote. With --points, a result folder.", kw_only=False)
    answers: Files = option(
        "The file that the questions page downloads, or questions.csv or questions.geojson with the answers "
        "filled in. Give one for each person who answered.",
        default=(),
    )
    masks: OptionalFile = option(
        "Answer from these masks, for a trial, and write answers.csv into the check.", default=None
    )
    points: OptionalFile = option(
        "Points that were drawn elsewhere, at random within each predicted class: a CSV file with the "
        "columns name, x, y and answer, or a GeoJSON or GeoPackage of points with the property answer.",
        default=None,
    )
    out: OptionalFile = option(
        "The folder for assessment.json and assessment.html. Default: the check's.", default=None
    )
    coverage: float = option("How often an interval should hold the truth.", default=0.9, ge=0.5, le=0.99)
    require: Names = option(
        "Exit with status 4 unless the figure's whole interval meets this, such as 'miou>=0.5'; "
        "repeat it for more.",
        default=(),
    )
    overwrite: bool = option(
        "Replace the assessment, or with --masks answers.csv, even if it is yours or you have changed it.",
        default=False,
    )


class AssessOptions(_MaskReading, _Sources):
    @property
    def requirements(self) -> list[Requirement]:
        return list(map(Requirement.parse, self.require))

    @property
    def mask_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _MaskReading.model_fields if self.changed(name)}

    @model_validator(mode="after")
    def _asks_what_it_can_give(self) -> Self:
        if sum(map(self.changed, _SOURCES)) != 1:
            raise InputError("give one of --answers, --masks and --points")
        if self.points and not self.out:
            raise InputError("--points needs --out, the folder for the assessment")
        if self.mask_options and not self.masks:
            raise InputError(f"{flag_of(next(iter(self.mask_options)))} is for --masks; leave it out")
        for requirement in self.requirements:
            if requirement.figure not in _ASSESSED:
                raise InputError(
                    f"a spot check gives no {requirement.figure}; require {', '.join(_ASSESSED)}"
                )
        return self


@command(AssessOptions, "Turn the answers of a spot check into figures with intervals.")
def assess(options: AssessOptions) -> dict[str, Any]:
    """Estimate the labels' quality and each class's area, write a page, and return assessment.json.

    Where classes overlap, it returns each class's assessment under `by_class`.

    >>> results = su.predict(checkpoint="run", images="images", out="results")
    >>> _ = su.ask(results, count=50, out="check")
    >>> miou = su.assess("check", masks="masks")["miou"]
    >>> miou["low"] <= miou["value"] <= miou["high"]
    True
    """
    with loading_libraries():
        from seg_uncertainty.spot_check.assess import AnswerSource, Request, assess_folder
        from seg_uncertainty.spot_check.from_answers import AnswerFiles
        from seg_uncertainty.spot_check.from_masks import Masks
        from seg_uncertainty.spot_check.from_points import PointsFile

    source: AnswerSource
    if options.points:
        source = PointsFile(options.points)
    elif options.masks:
        source = Masks(options.masks, options.mask_options, options.overwrite)
    else:
        source = AnswerFiles(options.answers)
    request = Request(options.coverage, options.requirements, options.overwrite)
    return assess_folder(options.check, options.out or options.check, source, request)
