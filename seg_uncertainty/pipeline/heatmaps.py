"""The `heatmaps` command: a result folder's pictures drawn again from its saved maps, with no model."""

from pathlib import Path

from seg_uncertainty.core.console import counted, say
from seg_uncertainty.core.errors import FilesFailedError, InputError
from seg_uncertainty.core.maps import map_named
from seg_uncertainty.core.options.results import StyleOptions
from seg_uncertainty.report.page import write_report
from seg_uncertainty.results.by_class import class_folders, listed_classes
from seg_uncertainty.results.previews import describe_look
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.redraw import redraw


def redraw_folder(root: Path, settings: StyleOptions) -> None:
    for path in (folders := class_folders(root, listed_classes(root))).values():
        redraw_folder(path, settings)
    if folders:
        return
    # Opened before the lock too, which would leave a file in a folder that is not ours.
    folder = Results(root)._folder
    with folder.locked():
        results = Results(root)
        if (first := next((record for _, record in results._records() if record), None)) is None:
            raise InputError(f"{folder.root} holds no finished image; run predict again")
        for name in first.maps:
            map_named(name)
        settings = settings.among(first.maps)
        records = (record for _, record in results._records() if record)
        if not any(folder.maps(each.name, each.kind, settings.map).exists() for each in records):
            raise InputError(
                f"the maps are gone from {folder.root / 'maps'}; run predict again to restore them"
            )
        # Until the last picture is drawn the folder has two looks. This tells a resumed run so.
        run = {key: value for key, value in results.run.items() if key not in ("redraw", "stale")}
        folder.write_run({**run, "redraw": True})
        (folder.root / "report.html").unlink(missing_ok=True)
        look, drawn, stale = redraw(results, settings)
        run |= {"chosen": True} if "map" in settings.model_fields_set else {}
        run |= {"stale": stale} if stale else {}
        folder.write_run(run | describe_look(folder, settings, look, run.get("maps", [])))
        if run.get("status") == "finished":
            write_report(Results(folder.root))
    say(
        f"Drew {counted(drawn, 'overlay')} of {look.map}, on a scale from "
        f"{look.scale.low:g} to {look.scale.high:g}, in {root / 'overlays'}"
    )
    if stale:
        share = f"{len(stale):,} of {counted(drawn + len(stale), 'overlay')}"
        raise FilesFailedError(f"{share} could not be drawn again, and keep their earlier look")
