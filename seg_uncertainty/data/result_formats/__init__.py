"""How each kind of input has its labels and maps written, in its own geometry, and read back."""

from seg_uncertainty.core.errors import InputError
from seg_uncertainty.data.result_formats.base import Maps, ResultFiles, ResultFormat, WriteBands, WriteWindow
from seg_uncertainty.data.result_formats.picture import PictureResults
from seg_uncertainty.data.result_formats.raster import RasterResults
from seg_uncertainty.data.result_formats.scan import (
    MetaImageResults,
    NiftiResults,
    NrrdResults,
    SeriesResults,
)
from seg_uncertainty.data.result_formats.slide import SlideResults

__all__ = ["RESULT_FORMATS", "Maps", "ResultFiles", "ResultFormat", "WriteBands", "WriteWindow", "format_of"]

# By the `kind` of an `ImageSource`, which a result folder stores.
RESULT_FORMATS: dict[str, ResultFormat] = {
    "picture": PictureResults(),
    "raster": RasterResults(),
    "slide": SlideResults(),
    "volume": NiftiResults(),
    "series": SeriesResults(),
    "nrrd": NrrdResults(),
    "metaimage": MetaImageResults(),
}


def format_of(kind: str) -> ResultFormat:
    if kind not in RESULT_FORMATS:
        raise InputError(f"this release cannot read results of the kind {kind!r}; upgrade seg-uncertainty")
    return RESULT_FORMATS[kind]
