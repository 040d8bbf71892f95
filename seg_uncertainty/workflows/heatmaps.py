"""The `heatmaps` command: a result folder's pictures drawn again from its saved maps, with no model."""

from seg_uncertainty.core.console import ExitStatus, counted, say
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.settings.heatmaps import HeatmapSettings
from seg_uncertainty.report.page import write_report
from seg_uncertainty.results.folder import ResultFolder
from seg_uncertainty.results.redraw import check_map, describe_look, finished_records, redraw
from seg_uncertainty.results.reuse import locked


def heatmaps(settings: HeatmapSettings) -> int:
    folder = ResultFolder(settings.folder)
    folder.read_run()  # before the lock, which would leave a file in a folder that is not ours
    with locked(folder):
        run = folder.read_run()
        if (first := next(finished_records(folder), None)) is None:
            raise InputError(f"{folder.root} holds no finished image; run predict again")
        check_map(settings.map, first.maps)
        # Until the last picture is drawn the folder has two looks. This tells a resumed run so.
        folder.write_run({**run, "redraw": True})
        (folder.root / "report.html").unlink(missing_ok=True)
        look, drawn, failed = redraw(folder, settings)
        run.pop("redraw", None)
        folder.write_run(run | describe_look(folder, settings, look, run.get("maps", [])))
        if run.get("status") == "finished":
            write_report(folder.root)
    say(
        f"Drew {counted(drawn, 'overlay')} of {look.map}, on a scale from "
        f"{look.scale.low:g} to {look.scale.high:g}, in {folder.root / 'overlays'}"
    )
    return ExitStatus.FILES_FAILED if failed else ExitStatus.DONE
