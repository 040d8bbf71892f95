"""The `heatmaps` command: a result folder's pictures drawn again from its saved maps, with no model."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from seg_uncertainty.core.console import counted, say
from seg_uncertainty.core.errors import FilesFailedError, InputError
from seg_uncertainty.core.job import check_replaceable
from seg_uncertainty.core.maps import map_named
from seg_uncertainty.core.options.results import StyleOptions
from seg_uncertainty.pipeline.inspection import Inspection, write_page
from seg_uncertainty.report.overlay_video import write_overlay_videos
from seg_uncertainty.report.previews import draw_color_bars, redraw, with_style
from seg_uncertainty.results.by_class import result_folders
from seg_uncertainty.results.folder import LISTING, PAGE, ResultFolder
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.records import ImageRecord, RunRecord
from seg_uncertainty.results.resuming import check_overlay_unchanged, check_unchanged


def redraw_folder(
    path: Path, options: StyleOptions, overwrite: bool, inspections: Sequence[Inspection]
) -> None:
    """`inspections` are all those that may have made a folder."""
    roots = result_folders(path)
    with ExitStack() as locks:
        for root in roots:
            # Opened before the lock too, which would leave a file in a folder that is not ours.
            locks.enter_context(Results(root).folder.locked())
        runs = [_restyled(Results(root), options, overwrite) for root in roots]
        known = {each.name: each for each in inspections}
        if unknown := {run.inspection for run in runs} - {*known}:
            raise InputError(f"this release cannot draw results of the kind {min(unknown)!r}")
        for root, run in zip(roots, runs, strict=True):
            _draw(root, run, known[run.inspection])


def _restyled(results: Results, options: StyleOptions, overwrite: bool) -> RunRecord:
    """The folder's run in the new style, once it is clear that it can be drawn and that nothing is lost."""
    folder, run = results.folder, results.run_record
    records: list[ImageRecord] = []
    for name in results.stored_names():
        with suppress(InputError):  # reported when its turn comes to be drawn
            records.append(results.record(name))
    if not records:
        raise InputError(f"{folder.root} holds no finished image; run predict again")
    if options.map and not records[0].maps:
        map_named(options.map, ())
    restyled = with_style(run.replace(maps=records[0].maps), options, run)
    shown = (folder.maps(each.name, each.kind, restyled.style.map) for each in records)
    if restyled.maps and not any(path.exists() for path in shown):
        raise InputError(f"the maps are gone from {folder.root / 'maps'}; run predict again to restore them")
    if not overwrite:
        for name in (PAGE, LISTING, *_video_files(run)):
            if name in run.written:
                check_unchanged(folder, {name: run.written[name]})
            else:
                check_replaceable(folder.root / name, None, "move it elsewhere, or add --overwrite")
        # After a redrawing that was cut off, an overlay may be newer than its record.
        for record in [] if run.redraw else records:
            check_overlay_unchanged(folder, record)
    return restyled


def _video_files(run: RunRecord) -> list[str]:
    """As `written` names them."""
    return [ResultFolder("").overlay_video(video).as_posix() for video in run.videos]


def _draw(root: Path, run: RunRecord, inspection: Inspection) -> None:
    results = Results(root)
    folder, earlier = results.folder, results.run_record
    rewritten = dict.fromkeys([LISTING, *_video_files(earlier)])
    # Until the last picture is drawn the folder has two styles. This tells a resumed run so.
    folder.write_run(earlier.replace(redraw=True, written=earlier.written | rewritten))
    folder.page.unlink(missing_ok=True)
    redrawn = redraw(results, run)
    run = redrawn.run.replace(redraw=False, stale=redrawn.stale)
    draw_color_bars(folder, run)
    if run.finished:
        folder.write_listing(
            record.replace(overlay=redrawn.overlays.get(record.name, record.overlay)).to_json()
            for record in results.records()
        )
        videos = write_overlay_videos(folder, run.videos, (record.name for record in results.records()))
        run = run.replace(written=run.written | folder.fingerprints([folder.listing, *videos]))
    folder.write_run(run)
    if run.finished:
        write_page(root, inspection)
    drawn = len(redrawn.overlays)
    stale = len(redrawn.stale)
    scale = run.scales.get(run.style.map)
    on_scale = f" on a scale from {scale.low:g} to {scale.high:g}," if scale else ""
    say(f"Drew {counted(drawn, 'overlay')} of {run.style.map},{on_scale} in {root / 'overlays'}")
    if stale:
        share = f"{stale:,} of {counted(drawn + stale, 'overlay')}"
        raise FilesFailedError(f"{share} could not be drawn again, and keep their earlier look")
