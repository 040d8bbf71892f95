"""One run of `predict` or `evaluate`, as its result folder sees it."""

import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.console import counted, waiting
from seg_uncertainty.core.errors import SegUncertaintyWarning
from seg_uncertainty.core.label_code import LabelCode
from seg_uncertainty.core.settings.heatmaps import StyleSettings
from seg_uncertainty.data.images import ImageSource
from seg_uncertainty.data.pairing import Item
from seg_uncertainty.report.page import write_report
from seg_uncertainty.results.folder import ResultFolder, write_json
from seg_uncertainty.results.image_writer import ImageWriter
from seg_uncertainty.results.redraw import describe_look, fixed_look, redraw, style_record
from seg_uncertainty.results.regions import ranking_map
from seg_uncertainty.results.reuse import locked, refuse_foreign, refuse_inputs_inside, resume_or_clear
from seg_uncertainty.results.state import files_exist, fingerprint, read_metric_state, read_record
from seg_uncertainty.results.tables import write_tables


class ResultRun:
    """One process holds `claimed` from before the first image until after `finish`.

    Any thread or process may call `image` meanwhile, each for its own inputs.

    Args:
        identity: Whatever decides the results, as JSON. A folder is resumed only where it is the same.
        style: Not part of the identity: pictures in another style are drawn again.
    """

    def __init__(
        self,
        out: Path,
        *,
        identity: Mapping[str, Any],
        classes: ClassTable,
        ignore_index: int | None,
        overwrite: bool,
        style: StyleSettings,
    ) -> None:
        self._folder, self._overwrite = ResultFolder(out), overwrite
        self._code, self._style, self._look = LabelCode(classes, ignore_index), style, fixed_look(style)
        self._redraw = style.limits == "auto"
        self._run = {
            "identity": dict(identity),
            "classes": [
                {"id": id, "name": name, "color": "#" + bytes(color).hex()}
                for id, name, color in zip(classes.ids, classes.names, classes.palette, strict=True)
            ],
            "void": self._code.void,
            "style": style_record(style),
        }

    @contextmanager
    def claimed(self, items: Iterable[Item] = ()) -> Iterator[None]:
        folder = self._folder
        refuse_foreign(folder, self._overwrite)
        refuse_inputs_inside(folder, (path for item in items for path in (item.image, item.mask) if path))
        with locked(folder):
            if earlier := resume_or_clear(folder, self._run, self._overwrite):
                self._redraw |= earlier.get("redraw", False) or earlier.get("style") != self._run["style"]
            folder.write_run({"status": "running", **self._run, "redraw": self._redraw})
            yield

    def is_done(self, item: Item) -> bool:
        """Whether the item's results are all there, and were made from its files as they are now."""
        record = read_record(self._folder, item.name)
        return (
            record is not None
            and (record.image, record.mask) == (fingerprint(item.image), fingerprint(item.mask))
            and files_exist(self._folder, record)
        )

    @contextmanager
    def image(self, item: Item, source: ImageSource) -> Iterator[ImageWriter]:
        """Unless the writer's `finish` succeeds, the item is left with no results, old or new."""
        folder = self._folder
        folder.remove(item.name)
        folder.mark(item.name, source.kind)
        stack = ExitStack()
        writer = ImageWriter(stack, folder, item, source, self._code, self._look)
        try:
            yield writer
        finally:
            if not writer.finished:
                with suppress(OSError):
                    stack.__exit__(_Abandoned, _Abandoned(), None)
                    folder.remove(item.name)

    def metric_states(self, items: Iterable[Item]) -> Iterator[dict[str, np.ndarray]]:
        """Those of the items that are done and have one."""
        return filter(None, (read_metric_state(self._folder, i.name) for i in items if self.is_done(i)))

    def finish(
        self,
        items: Sequence[Item],
        *,
        metrics: Mapping[str, Any] | None,
        record: Mapping[str, Any],
        failed: Sequence[Mapping[str, Any]],
    ) -> Path:
        """Summarise those of the items that are done, and return the report's path."""
        folder, look, names = self._folder, self._look, []
        for item in items:
            if self.is_done(item):
                names.append(item.name)
            else:
                folder.remove(item.name)
        if (changed := len(items) - len(names) - len(failed)) > 0:
            _warn(f"{counted(changed, 'input')} changed or went missing during the run; run it again")
        if others := sorted({*folder.names(done=True)} - {*names}):
            _warn(
                f"{folder.root} also holds earlier results of {counted(len(others), 'input')} outside "
                f"this run (such as {others[0]}); the tables and the report leave them out, and "
                "--overwrite removes them"
            )
        if self._redraw:
            look, *_ = redraw(folder, self._style)
        count = write_tables(
            folder, filter(None, (read_record(folder, n) for n in names)), self._code.classes
        )
        if metrics is not None:
            write_json(folder.root / "metrics.json", metrics)
        first = read_record(folder, names[0]) if names else None
        maps = first.maps if first else []
        summary = {"images": count, "failed": list(failed), "maps": maps, "ranked_by": ranking_map(maps)}
        looks = describe_look(folder, self._style, look, maps)
        own = {"status": "finished", **summary, **self._run, **looks}
        folder.write_run({**own, **record, **own})
        folder.tidy()
        with waiting("writing the report"):
            return write_report(folder.root)


def _warn(message: str) -> None:
    warnings.warn(message, SegUncertaintyWarning, stacklevel=3)


class _Abandoned(Exception):
    """Tells the files that are still open not to move into place."""
