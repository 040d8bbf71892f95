"""Where the images and masks are, and how to read them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.option import Checked, option
from seg_uncertainty.core.resolution import checked_mpp

_MAX_WILDCARDS = 6


def _check_pattern(flag: str, pattern: str | None) -> None:
    if pattern is not None and not 1 <= pattern.count("*") <= _MAX_WILDCARDS:
        raise InputError(
            f"{flag} needs 1 to {_MAX_WILDCARDS} * for the parts that vary, such as '*_mask.png', in quotes "
            f"so that the shell leaves it alone; got {pattern[:60]!r}"
        )


@dataclass(frozen=True, kw_only=True)
class ImageOptions(Checked):
    images: Path = option("An image, slide, scan or DICOM series, or a folder of them, which may be nested.")
    image_pattern: str | None = option(
        "Take only the images whose path ends like this, such as '*.jpg' or 'images/*_rgb.png'.", None
    )
    no_data: float | None = option(
        "A pixel value that means no data, such as -9999, in images that do not declare it. Those pixels "
        "are void. 0, and 255 in 8 bits, must be in all channels. NaN is always no data.",
        None,
    )
    mpp: float | None = option(
        "Read the images as whole slides, at this many micrometres per pixel, such as 0.5. Default: what the "
        "network was trained at. 0 takes pixels as they are.",
        None,
    )

    def _check(self) -> None:
        checked_mpp(self.mpp)
        _check_pattern("--image-pattern", self.image_pattern)


@dataclass(frozen=True, kw_only=True)
class MaskOptions(ImageOptions):
    masks: Path | None = option(
        "The folder of masks or annotations, the mask of a single image, or one file of annotations.", None
    )
    mask_pattern: str | None = option(
        "Take only the masks whose path ends like this, such as '*_gtFine_labelTrainIds.png'. Where names "
        "do not pair, what * stands for does.",
        None,
    )
    classes: str | None = option(
        "The number of classes with the background, names between commas, or a class table: CSV, JSON, "
        "one name a line, or `R G B name` rows. Needed unless a checkpoint or the annotations name them.",
        None,
    )
    ignore: int | None = option(
        "The void label, left out of training and metrics. 255 and -1 are void wherever they are no class.",
        None,
    )
    mask_encoding: Literal["auto", "ids", "colors", "binary"] = option(
        "What masks hold: class ids (or palette indices), the class table's colours, or a dark background "
        "and a bright foreground. auto decides from all the masks.",
        "auto",
    )
    label_map: str | None = option(
        "Turn the masks' raw ids into class ids: a CSV or JSON file, pairs such as '7=0,8=1,*=void', or "
        "cityscapes. For annotations, names stand for raw ids: 'car=1,bus=1,*=0'.",
        None,
    )
    class_property: str | None = option(
        "The property that holds the class of each shape in GeoJSON or a GeoPackage. Without it, all shapes "
        "are one foreground class.",
        None,
    )

    def _check(self) -> None:
        _check_pattern("--mask-pattern", self.mask_pattern)
        if self.label_map and self.mask_encoding not in ("auto", "ids"):
            raise InputError(f"--label-map works on ids; leave out --mask-encoding {self.mask_encoding}")
