"""Where the images and masks are, and how to read them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import InstanceOf, field_validator, model_validator

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.base import Options, option
from seg_uncertainty.core.options.values import Converted, File, Integers, PathLike
from seg_uncertainty.core.resolution import checked_mpp

if TYPE_CHECKING:
    Classes = Converted[int | PathLike | Sequence[str] | Mapping[int, str] | None, str | ClassTable | None]
    LabelMap = Converted[PathLike | Mapping[Any, int | str] | None, str | None]
    ModelName = Converted[PathLike | None, str | None]
else:
    Classes = str | Annotated[ClassTable, InstanceOf()] | None
    LabelMap = ModelName = str | None

_MAX_WILDCARDS = 6


def _checked_pattern(pattern: str) -> str:
    if not 1 <= pattern.count("*") <= _MAX_WILDCARDS:
        raise ValueError(
            f"a pattern with 1 to {_MAX_WILDCARDS} * for the parts that vary, such as '*_mask.png', in "
            "quotes so that the shell leaves it alone"
        )
    return pattern


def _between_commas(entries: Iterable[Sequence[object]]) -> str:
    """A list or mapping of a config or a keyword, as a flag would have it."""
    entries = list(entries)
    words = [word for entry in entries for word in entry]
    if any(word is None or isinstance(word, list | dict) or "," in str(word) for word in words):
        raise ValueError("a file, where an entry is blank, nested or holds a comma")
    return ",".join("=".join(map(str, entry)) for entry in entries)


class ImageOptions(Options):
    images: File = option(
        "An image, video, slide, scan or DICOM series, or a folder of them, which may be nested.",
        identity=False,
    )
    image_pattern: str | None = option(
        "Take only the images whose path ends like this, such as '*.jpg' or 'images/*_rgb.png'.",
        default=None,
        identity=False,
    )
    every: int | None = option(
        "Take every Nth frame of each video. Default: all frames of a video that is given by itself, "
        "and none of those in a folder.",
        default=None,
        ge=1,
        identity=False,
    )
    no_data: float | None = option(
        "A pixel value that means no data, such as 0, in images that do not declare it. Those pixels are "
        "void. A value of 0, or of 255 in an 8-bit image, counts only where all channels have it. NaN and "
        "the usual fill values, such as -9999, are no data anyway.",
        default=None,
    )
    keep_fill_values: bool | None = option(
        "Treat the usual fill values, such as -9999 and -32768, as real measurements, and not as no data.",
        default=None,
    )
    mpp: float | None = option(
        "Read the images as whole slides, at this many micrometres per pixel, such as 0.5. Default: what the "
        "network was trained at. 0 takes pixels as they are.",
        default=None,
    )
    stored_values: bool | None = option(
        "Feed the numbers that a raster stores, without the scale and offset that it declares. Default: as "
        "in the network's training; if that is not known, the scale and offset are applied.",
        default=None,
    )
    keep_glass: bool | None = option("Segment all of each slide, including its empty glass.", default=None)
    channel_files: Literal["auto", "join", "separate"] = option(
        "Whether grey files named a_0000, a_0001 and on are the channels of one image, or separate images.",
        default="auto",
        identity=False,
    )

    _check_image_pattern = field_validator("image_pattern")(_checked_pattern)
    _check_mpp = field_validator("mpp")(checked_mpp)


class ClassOptions(Options):
    classes: Classes = option(
        "The number of classes with the background, names between commas, or a class table: CSV, JSON, one "
        "name a line, or `R G B name` rows. Default: those that a checkpoint or the annotations name.",
        default=None,
        identity=False,
    )
    ignore: int | None = option(
        "The mask value that means void. Void pixels are left out of training and metrics. 255 and -1 are "
        "void too, unless they are the id of a class. Default: the checkpoint's.",
        default=None,
        identity=False,
    )

    @field_validator("classes", mode="before")
    @classmethod
    def _written_out(cls, classes: Any) -> Any:
        if isinstance(classes, ClassTable | Mapping):
            return ClassTable.of(classes)
        if isinstance(classes, Iterable) and not isinstance(classes, str | bytes):
            return _between_commas([name] for name in classes)
        return classes


class ClassMapOptions(ClassOptions):
    class_map: LabelMap = option(
        "Merge a network's outputs into the classes of --classes. Give a CSV file with the columns output "
        "and class, or pairs such as 'car=vehicle,bus=vehicle,train='. An output with no class is dropped. "
        "Default: the calibration's.",
        default=None,
        identity=False,
    )

    @field_validator("class_map", mode="before")
    @classmethod
    def _as_class_pairs(cls, class_map: Any) -> Any:
        if not isinstance(class_map, Mapping):
            return class_map
        return _between_commas((output, "" if to is None else to) for output, to in class_map.items())


class MaskFormatOptions(Options):
    """How masks are paired and read, wherever they lie."""

    mask_pattern: str | None = option(
        "Take only the masks whose path ends like this, such as '*_gtFine_labelTrainIds.png'. If the file "
        "names do not pair masks with images, the part that * matches is used for that.",
        default=None,
        identity=False,
    )
    mask_encoding: Literal["auto", "ids", "colors", "binary"] = option(
        "What masks hold: class ids (or palette indices), the class table's colours, or a dark background "
        "and a bright foreground. auto decides from all the masks.",
        default="auto",
        identity=False,
    )
    mask_position: Literal["auto", "header", "ignore"] = option(
        "Whether a mask, or a file of --labels, lies where its header says, or lines up with its image as "
        "both are stored. auto follows the header, and refuses a scan's mask whose header may be careless.",
        default="auto",
        identity=False,
    )
    label_map: LabelMap = option(
        "Turn the masks' raw ids into class ids: a CSV or JSON file, pairs such as '7=0,8=1,*=void', or "
        "cityscapes. For annotations, names stand for raw ids: 'car=1,bus=1,*=0'.",
        default=None,
        identity=False,
    )
    class_property: str | None = option(
        "The property that holds the class of each shape in GeoJSON or a GeoPackage. Default: class, or "
        "QuPath's classification. With none, all shapes are one foreground class.",
        default=None,
        identity=False,
    )
    empty_frames: Literal["background", "skip"] | None = option(
        "How to read a frame of a CVAT export that has no shape or tag: as all background, or skip it "
        "because nobody has annotated it yet. The export does not show which is right.",
        default=None,
        identity=False,
    )
    fill_boxes: bool = option(
        "Take the box of a COCO or YOLO object that has no outline as its mask.",
        default=False,
        identity=False,
    )
    skip_lines: bool = option(
        "Leave out annotations that are lines, since they cover no area.", default=False, identity=False
    )
    void_overlaps: bool = option(
        "Where two shapes from select were both edited and now overlap, take those pixels as void.",
        default=False,
        identity=False,
    )

    _check_mask_pattern = field_validator("mask_pattern")(_checked_pattern)

    @field_validator("label_map", mode="before")
    @classmethod
    def _as_pairs(cls, label_map: Any) -> Any:
        return _between_commas(label_map.items()) if isinstance(label_map, Mapping) else label_map

    @model_validator(mode="after")
    def _label_map_needs_ids(self) -> Self:
        if self.label_map and self.mask_encoding not in ("auto", "ids"):
            raise InputError(f"--label-map works on ids; leave out --mask-encoding {self.mask_encoding}")
        return self


class _MaskFolder(Options):
    masks: File = option(
        "The folder of masks or annotations, the mask of a single image, or one file of annotations.",
        identity=False,
    )


class MaskOptions(MaskFormatOptions, _MaskFolder, ClassOptions, ImageOptions):
    """Images, and their masks."""


class OpinionOptions(Options):
    """How the second opinion looks at the images."""

    opinion_model: ModelName = option(
        "The second opinion's encoder: a DINOv2 model's hub name, or its folder. Default: "
        "facebook/dinov2-small, or the one that the calibration names.",
        default=None,
        identity=False,
    )
    bands: Integers = option(
        "One band, or three as red, green and blue, counted from 1, for the overlays and the second opinion. "
        "The network still gets all. Default: the calibration's, or the first.",
        default=(),
    )

    @field_validator("bands")
    @classmethod
    def _one_or_three(cls, bands: tuple[int, ...]) -> tuple[int, ...]:
        if len(bands) not in (0, 1, 3) or min(bands, default=1) < 1:
            raise ValueError("one band or three, counted from 1")
        return bands
