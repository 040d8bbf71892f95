"""The command `heatmaps`."""

from typing import TYPE_CHECKING

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.options.base import option
from seg_uncertainty.core.options.results import StyleOptions
from seg_uncertainty.core.options.values import File

if TYPE_CHECKING:
    from seg_uncertainty.results.reader import Results


class HeatmapOptions(StyleOptions):
    folder: File = option("A result folder of predict, evaluate or audit.", kw_only=False)
    overwrite: bool = option("Also replace overlays, or a page, that you have changed.", default=False)


@command(HeatmapOptions, "Redraw a result folder's overlays from its maps, with no network.")
def heatmaps(options: HeatmapOptions) -> "Results":
    """Draw a result folder's overlays and page again from its maps, with no network.

    >>> results = su.predict(checkpoint="run", images="images", out="results")
    >>> su.heatmaps(results, map="entropy").run["style"]["map"]
    'entropy'
    """
    with loading_libraries():
        from seg_uncertainty.auditing.inspection import Audit
        from seg_uncertainty.pipeline.heatmaps import redraw_folder
        from seg_uncertainty.pipeline.inspection import Inspection
        from seg_uncertainty.results.reader import open_results

    redraw_folder(options.folder, options.group(StyleOptions), options.overwrite, [Inspection(), Audit()])
    return open_results(options.folder)
