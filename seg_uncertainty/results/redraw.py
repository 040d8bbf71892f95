"""Drawing a result folder's pictures again from its saved maps."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np

from seg_uncertainty.core.console import note, progress_bar
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.results import StyleOptions
from seg_uncertainty.drawing.flat_view import FlatView
from seg_uncertainty.drawing.scales import fitted_scale
from seg_uncertainty.results.previews import Look, draw_heatmaps, saved_backdrop
from seg_uncertainty.results.reader import Results


def redraw(results: Results, style: StyleOptions) -> tuple[Look, int, list[str]]:
    """Draw every finished input again. Returns the look, how many were drawn, and those that could not be.

    Their pictures stay, since they may be all that is left of them.
    """
    folder, look, drawn, stale = results._folder, Look.of(style), 0, []
    if style.limits == "auto":
        look = replace(look, scale=fitted_scale(style.map, _all_values(results, style.map)))
    total = len(folder.names(done=True)) or None
    for name, record in progress_bar(results._records(), desc="overlays", total=total):
        try:
            if record is None:
                raise InputError(f"{folder.state(name)} is damaged; run predict again to restore it")
            maps, view = results._reduced_maps(record, record.maps), FlatView(**record.sheet)
            picture = saved_backdrop(folder, record, view, results.run)
        except InputError as error:
            note(f"error: {error}")
            stale.append(name)
        else:
            draw_heatmaps(folder, name, view, picture, maps, look)
            drawn += 1
    return look, drawn, stale


def _all_values(results: Results, map: str) -> Iterator[np.ndarray]:
    for _, record in results._records():
        with suppress(InputError):  # reported when its turn comes to be drawn
            yield from (maps[map] for _, maps in (results._map_blocks(record, [map]) if record else ()))
