"""The command `select`."""

from typing import Any, Literal

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.options.base import Options, option
from seg_uncertainty.core.options.values import File, OptionalFile


class SelectOptions(Options):
    results: File = option("A result folder.", kw_only=False)
    count: int = option("How many images, or tiles of large rasters, to choose.", ge=1)
    out: File = option("The folder for selected.csv and any export. Its other files are left alone.")
    to: Literal["cvat", "label-studio", "coco", "yolo", "geojson", "slicer"] | None = option(
        "Also write their labels, or the suggestions, and marks on the doubtful places, for this program.",
        default=None,
    )
    marks: OptionalFile = option(
        "The marks.csv of the review page. What is marked 'fix' or 'wrong label' comes first, and what is "
        "marked 'fine' is left out.",
        default=None,
    )
    varied: bool = option(
        "Choose those that show each class in the most varied ways, and not those with the most errors.",
        default=False,
    )
    tile: int = option(
        "The longest side of the tiles that a larger raster or slide is cut into.",
        default=1024,
        ge=64,
        le=8192,
    )
    overwrite: bool = option(
        "Replace an earlier export in --out, with any corrections in it, or a selected.csv of yours.",
        default=False,
    )


@command(SelectOptions, "Choose which images to correct, and write them for an annotation tool.")
def select(options: SelectOptions) -> list[dict[str, Any]]:
    """Choose the images or tiles to correct, write them for a tool, and return the rows of selected.csv.

    >>> results = su.predict(checkpoint="run", images="images", out="results")
    >>> [row["rank"] for row in su.select(results, count=2, to="coco", out="next")]
    [1, 2]
    """
    with loading_libraries():
        from seg_uncertainty.handoff.select import select_for_labelling

    return select_for_labelling(
        options.results,
        options.out,
        count=options.count,
        to=options.to,
        marks=options.marks,
        tile=options.tile,
        varied=options.varied,
        overwrite=options.overwrite,
    )
