"""What a result folder records of its run and of each input. Its tables and page are made from these."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StringConstraints

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.job import Fingerprint
from seg_uncertainty.core.maps import DEFAULT_OPACITY, Map, map_named
from seg_uncertainty.core.options.results import checked_limits
from seg_uncertainty.core.result_folders import FORMAT
from seg_uncertainty.core.windows import Window
from seg_uncertainty.drawing.flat_view import FlatView
from seg_uncertainty.drawing.scales import Scale
from seg_uncertainty.drawing.style import Style

FORMAT_VERSION = 2

# All the objects of one input, with a row for each: `channel`, `missed`, `pixels`, `area`, `start`, `stop`,
# `point`, `doubt` and `false`, of which the last two are NaN where unknown, and any coordinates.
ObjectColumns = dict[str, np.ndarray]
Figure = bool | int | float | None
# It becomes part of a path.
MapName = Annotated[str, StringConstraints(pattern=r"^\w{1,99}$")]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Crop(_Record):
    """A window of a 2D input around a finding, drawn at full resolution. Its files go by its `number`."""

    number: int
    start: list[int]
    stop: list[int]


def _middle_of_box(region: dict[str, Any]) -> list[int]:
    return [sum(ends) // 2 for ends in zip(region.get("start", ()), region.get("stop", ()), strict=False)]


class Region(_Record):
    """A place to look at. Its classes are channel indices, and its box runs along each axis of the input.

    Attributes:
        predicted: For an object, its class, also where the network missed it.
        labelled: For a label error, the class that the mask gives.
        suggested: With a second opinion, the class that both opinions favour.
        kind: An object is `predicted` or `missed`.
        point: The pixel to look at. In a volume it lies on the slice where the region is widest.
        coordinates: Where that pixel lies in the world, by the names of the tables' columns.
        crop: None where the preview shows as much.
        object: An object's number in objects.csv.
    """

    score: float
    pixels: int
    start: list[int]
    stop: list[int]
    predicted: int
    labelled: int | None = None
    suggested: int | None = None
    kind: Literal["doubtful", "unknown", "predicted", "missed"] = "doubtful"
    point: list[int] = Field(default_factory=_middle_of_box)
    coordinates: dict[str, int | float] = {}
    crop: Crop | None = None
    object: int | None = None

    @property
    def window(self) -> Window:
        return tuple(map(slice, self.start, self.stop))

    @property
    def slice(self) -> int | None:
        return self.point[2] if len(self.point) == 3 else None


class Count(_Record):
    """The objects of one class in one input.

    Attributes:
        count: The network's connected pieces.
        estimate: How many there are thought to be. A calibration adds a 90% interval, from `low` to `high`.
        true_count: With a mask, its pieces. Of those the network `found` so many, and so many of its own
            are `false`. `judged` are those of its own that do not lie wholly in the mask's void.
    """

    channel: int
    count: int
    estimate: int
    low: int | None = None
    high: int | None = None
    true_count: int | None = None
    found: int | None = None
    judged: int | None = None
    false: int | None = None


class ClassSums(_Record):
    """Each class's pixels and area in one input: as predicted, as in its mask, and as expected to be true.

    Attributes:
        pixels: Like `area`, it is empty until the labels have been counted.
        true: With a mask, the `(3, K)` counts of `metrics.counts`. `expected` holds a calibration's.
        doubt: The summed doubt of the pixels that are predicted as each class. `peak_doubt` is the greatest.
        hd95: For a volume with a mask, each class's surface distance, where it has one.
        present: Whether the folder's estimate takes each class to be in the input.
    """

    unit: str = "pixels"
    pixels: list[float] = []
    area: list[float] = []
    true: list[list[float]] | None = None
    true_area: list[float] | None = None
    expected: list[list[float]] | None = None
    expected_area: list[float] | None = None
    doubt: list[float] | None = None
    peak_doubt: float = 0.0
    hd95: list[float | None] | None = None
    present: list[bool] | None = None


class Columns(_Record):
    """An input's figures in images.csv. Only those that were given are columns, and None is undefined.

    The mean of each map, the ends of intervals and a feature's own figures are further attributes.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Figure]

    score: float | None = None
    pixels: int
    error_rate: float | None = None
    dice: float | None = None
    image_score: float | None = None
    unfamiliar: bool = False

    @property
    def maps(self) -> list[str]:
        """Those whose mean is known, whether or not they were kept."""
        return [name.removeprefix("mean_") for name in self.__pydantic_extra__ if name.startswith("mean_")]

    def mean(self, map: str) -> float | None:
        return self.get(f"mean_{map}")

    def get(self, name: str) -> Figure:
        return getattr(self, name, None)

    def row(self) -> dict[str, Figure]:
        return self.model_dump(exclude_unset=True)

    def updated(self, figures: Mapping[str, Figure]) -> "Columns":
        return Columns.model_validate({**self.row(), **figures})


class InputFile(_Record):
    """Where a file lay and what it held. `reading` is how a saved output's axes and values were read."""

    path: str
    content: Fingerprint
    reading: str = ""

    def same_as(self, now: "InputFile") -> bool:
        return self.reading == now.reading and self.same_content_as(now)

    def same_content_as(self, now: "InputFile") -> bool:
        """By size and time, where its checksum is not known."""
        if self.content.sha256 is None:
            return (self.content.size, self.content.mtime_ns) == (now.content.size, now.content.mtime_ns)
        return self.content.sha256 == now.content.sha256


class Inputs(_Record):
    """All that an input's results were made from. It has several `images` where each holds a channel."""

    images: list[InputFile]
    masks: list[InputFile] = []
    saved: list[InputFile] = []

    @property
    def files(self) -> list[InputFile]:
        return [*self.images, *self.masks, *self.saved]

    def same_as(self, now: "Inputs") -> bool:
        return _all_same(self.files, now.files)

    def same_images_as(self, now: "Inputs") -> bool:
        return _all_same(self.images, now.images)


def _all_same(before: list[InputFile], now: list[InputFile]) -> bool:
    return len(before) == len(now) and all(map(InputFile.same_as, before, now))


class ImageRecord(_Record):
    """One finished input.

    Attributes:
        file: Its path, as it was given.
        picture: Tells it from other pictures of the same name, and reveals nothing of it. Marks go by this.
        inputs: None where they are not known.
        outputs: Its labels, maps and other data as they were written, by their paths in the folder.
        overlay: As it was last drawn, if that is known.
        full_shape: A slide's shape at full resolution.
        maps: Those that are stored.
        regions_by: The map in which its regions were found.
        label_errors: None without a mask.
        objects: With `--objects`, those that are likeliest to be mistakes. Its state holds them all.
        unlisted: By the kind of list, how many more were found. Of `doubtful` ones there may be yet more.
        counts: With `--objects`, one for each class but the background.
        notes: Whatever the run's `Inspection` keeps of it.
        incomplete: Whether its figures leave out pixels that have data, as one of its `warnings` says.
    """

    format_version: int = FORMAT_VERSION
    name: str
    kind: str
    file: str
    picture: str
    inputs: Inputs | None
    outputs: dict[str, Fingerprint] = {}
    overlay: Fingerprint | None = None
    shape: tuple[int, ...]
    full_shape: tuple[int, ...] | None = None
    view: FlatView
    maps: list[MapName]
    columns: Columns
    sums: ClassSums = ClassSums()
    regions_by: MapName
    regions: list[Region] = []
    label_errors: list[Region] | None = None
    objects: list[Region] = []
    unlisted: dict[str, int] = {}
    counts: list[Count] | None = None
    notes: dict[str, Any] = {}
    warnings: list[str] = []
    incomplete: bool = False

    @property
    def findings(self) -> dict[int, Region]:
        """The regions, label errors and objects, by the number that the tables and the marks give each."""
        return dict(enumerate([*self.regions, *(self.label_errors or []), *self.objects], start=1))

    def with_findings(self, findings: Sequence[Region]) -> Self:
        """With each of the `findings` replaced by its counterpart."""
        regions, objects = len(self.regions), len(findings) - len(self.objects)
        return self.replace(
            regions=list(findings[:regions]),
            label_errors=None if self.label_errors is None else list(findings[regions:objects]),
            objects=list(findings[objects:]),
        )

    @property
    def has_second_opinion(self) -> bool:
        return "novelty" in self.columns.maps or "disagreement" in self.columns.maps

    def to_json(self) -> dict[str, Any]:
        return self.model_dump() | {"columns": self.columns.row()}


class ClassRecord(_Record):
    id: int
    name: str
    color: Annotated[str, StringConstraints(pattern="^#[0-9a-f]{6}$")]


class StyleRecord(_Record):
    map: MapName
    colormap: str
    limits: Literal["auto"] | list[float] | None = None
    opacity: Annotated[float, Field(ge=0, le=1)] = DEFAULT_OPACITY


class Failure(_Record):
    file: str
    error: str


class RequirementRecord(_Record):
    """The outcome of one `--require`. `grounds` goes on from "met" or "not met"."""

    figure: str
    sign: str
    bound: float
    met: bool
    grounds: str


class OwnMap(_Record):
    """A map that one feature adds, described so that the folder can be drawn without that feature."""

    title: Annotated[str, StringConstraints(max_length=199)]
    meaning: str
    limits: Annotated[tuple[float, float], AfterValidator(checked_limits)]
    floor: float = 0.0


def _drawable(scale: Scale) -> Scale:
    checked_limits((scale.low, scale.high))
    if len(scale.title) >= 200 or (scale.log and scale.low <= 0):
        raise ValueError("it cannot be drawn")
    return scale


class RunRecord(_Record):
    """The contents of run.json, whose keys docs/outputs.md explains.

    Attributes:
        inspection: The name of the `Inspection` that made the findings.
        subject: What the findings cast doubt on: the predicted labels, or the masks.
        written: The summaries that are ours, by their paths. One with no fingerprint is ours as it is.
        resume_with: Until it has finished, the options that stand in for those not given on resuming.
        marks_key: Keeps the browser's marks of these results apart from those of others in the same place.
        videos: The frames per second of each video of overlays, by the folder in the names of its frames.
    """

    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    status: Literal["running", "finished"]
    images: int = 0
    failed: list[Failure] = []
    warnings: list[str] = []
    requirements: list[RequirementRecord] = []
    classes: list[ClassRecord]
    void: int
    void_class: int | None = None
    background: int | None = None
    inspection: str
    subject: Literal["labels", "masks"] = "labels"
    maps: list[MapName] = []
    own_maps: dict[MapName, OwnMap] = {}
    ranked_by: MapName = "confidence"
    style: StyleRecord
    scales: dict[MapName, Annotated[Scale, AfterValidator(_drawable)]] = {}
    redraw: bool = False
    stale: list[str] = []
    identity: dict[str, Any]
    code: str | None = None
    device: str | None = None
    settings: dict[str, Any] = {}
    resume_with: dict[str, Any] = {}
    versions: dict[str, str] = {}
    checkpoint_sha256: list[str] | str | None = None
    sampling: dict[str, Any] | None = None
    processes: int = 1
    marks_key: str
    videos: dict[str, Annotated[float, Field(gt=0)]] = {}
    written: dict[str, Fingerprint | None] = {}

    @property
    def finished(self) -> bool:
        return self.status == "finished"

    @property
    def counts_objects(self) -> bool:
        return "objects" in self.identity

    @property
    def class_table(self) -> ClassTable:
        colors = [bytes.fromhex(each.color[1:]) for each in self.classes]
        return ClassTable(
            names=tuple(each.name for each in self.classes),
            ids=tuple(each.id for each in self.classes),
            colors=tuple((red, green, blue) for red, green, blue in colors),
        )

    def map_kind(self, name: str) -> Map:
        if own := self.own_maps.get(name):
            return Map(own.title, own.meaning, own.limits, floor=own.floor)
        return map_named(name)

    def overlay_style(self) -> Style:
        colors = dict(enumerate(self.class_table.palette))
        if self.background is not None:
            del colors[self.class_table.ids.index(self.background)]
        return Style(self.style.map, self.style.colormap, self.scales, self.style.opacity, colors)

    def to_json(self) -> dict[str, Any]:
        """Some keys are there only where they have something to say."""
        return self.model_dump(
            exclude={
                key
                for key in ("void_class", "stale", "redraw", "resume_with", "videos", "requirements")
                if self._is_default(key)
            }
        )

    def _is_default(self, key: str) -> bool:
        return getattr(self, key) == RunRecord.model_fields[key].default
