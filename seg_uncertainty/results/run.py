"""One run of `predict` or `evaluate`, as its result folder sees it."""

import platform
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from seg_uncertainty.calibration.held_out import HeldOut
from seg_uncertainty.core.classes import ClassTable, LabelCode
from seg_uncertainty.core.console import counted
from seg_uncertainty.core.errors import warn
from seg_uncertainty.core.hardware import warn_of_other_device
from seg_uncertainty.core.maps import BY_DICE
from seg_uncertainty.core.options.base import Options
from seg_uncertainty.core.options.results import StorageOptions, StyleOptions
from seg_uncertainty.core.result_folders import FOLDERS, folders_for
from seg_uncertainty.core.version import __version__
from seg_uncertainty.data.formats.source import ImageSource
from seg_uncertainty.data.items import Item
from seg_uncertainty.metrics.suite import MetricSuite
from seg_uncertainty.results.folder import ResultFolder, write_json
from seg_uncertainty.results.image_writer import ImageWriter
from seg_uncertainty.results.previews import Look, describe_look, style_record
from seg_uncertainty.results.quality import Quality
from seg_uncertainty.results.ranking import rank_again, sum_again
from seg_uncertainty.results.reader import Results
from seg_uncertainty.results.redraw import redraw
from seg_uncertainty.results.reuse import (
    refuse_foreign,
    refuse_inputs_inside,
    refuse_taken,
    resume_or_clear,
    warn_of_other_files,
)
from seg_uncertainty.results.state import (
    Record,
    files_exist,
    fingerprint,
    read_metric_state,
    read_record,
    saved_fingerprint,
)
from seg_uncertainty.results.suspicion import Suspicion
from seg_uncertainty.results.tables import write_tables

_WARNINGS = 100
_LIBRARIES = ("torch", "torchvision", "segmentation_models_pytorch", "numpy", "numba")


class ResultRun:
    """Starts or resumes a result folder, hands out a writer for each input, and sums up.

    One process holds `running` from before the first image until after `finish`. Any thread or process may
    call `image` meanwhile, each for its own inputs.

    Args:
        identity: Whatever decides the results, as JSON. A folder is resumed only where it is the same.
        style: Not part of the identity: pictures in another style are drawn again.
        storage: Its `rank_by` is not part of it either: finished inputs are ranked again.
    """

    def __init__(
        self,
        out: Path,
        *,
        identity: Mapping[str, Any],
        classes: ClassTable,
        ignore_index: int | None,
        overwrite: bool,
        style: StyleOptions,
        storage: StorageOptions | None = None,
        device: str = "cpu",
        code: str | None = None,
        background: int | None = None,
        held_out: HeldOut | None = None,
    ) -> None:
        void = classes.ids.index(ignore_index) if ignore_index in classes.ids else None
        self._quality = Quality(classes, background, void, held_out)
        style = style if style.map else style.among(["variance"])
        self._storage = storage = storage or StorageOptions()
        self._stale: list[str] = []
        stored = {"keep_maps": sorted(set(storage.keep_maps)), "compact": storage.compact}
        stored["save_probabilities"] = storage.save_probabilities
        self._folder, self._overwrite, self._ignore = ResultFolder(out), overwrite, ignore_index
        self._code, self._style, self._look = LabelCode(classes, ignore_index), style, Look.of(style)
        self._redraw = style.limits == "auto"
        self._run: dict[str, Any] = {
            "identity": {**identity, **{name: value for name, value in stored.items() if value}},
            "classes": [
                {"id": id, "name": name, "color": "#" + bytes(color).hex()}
                for id, name, color in zip(classes.ids, classes.names, classes.palette, strict=True)
            ],
            "void": self._code.void,
            "background": None if background is None else classes.ids[background],
            **({} if void is None else {"void_class": ignore_index}),
            "style": style_record(style),
            "chosen": bool(storage.rank_by) or "map" in style.model_fields_set,
            "device": device,
            "code": code,
        }

    @contextmanager
    def running(self, items: Iterable[Item] = ()) -> Iterator[None]:
        folder = self._folder
        refuse_foreign(folder, self._overwrite)
        refuse_taken(folder, self._run["identity"])
        refuse_inputs_inside(folder, (path for item in items for path in item.paths))
        with folder.locked():
            if earlier := resume_or_clear(folder, self._run, self._overwrite):
                self._stale = earlier.get("stale", [])
                self._redraw |= bool(earlier.get("redraw") or self._stale)
                self._redraw |= earlier["style"] != self._run["style"]
                before = earlier.get("device") or (earlier.get("sampling") or {}).get("device")
                warn_of_other_device(folder.root, before, self._run["device"])
            folder.write_run({"status": "running", **self._run, "redraw": self._redraw} | _stale(self._stale))
            yield

    def is_done(self, item: Item) -> bool:
        """Whether the item's results are all there, and were made from its files as they are now."""
        record = read_record(self._folder, item.name)
        return (
            record is not None
            and (record.image, record.mask) == (fingerprint(*item.files), fingerprint(item.mask))
            and record.saved == saved_fingerprint(item)
            and files_exist(self._folder, record, {*folders_for(self._run["identity"])} - {*FOLDERS})
            and self._other_ranking(record) in (None, *record.maps)
        )

    def pending(self, items: Sequence[Item]) -> list[Item]:
        stale = set(self._stale)
        pending = [item for item in items if item.name in stale or not self.is_done(item)]
        warn_of_other_files(self._folder, pending)
        return pending

    def image(self, item: Item, source: ImageSource) -> ImageWriter:
        return ImageWriter(self._folder, item, source, self._code, self._look, self._storage)

    def pooled_metrics(self, items: Iterable[Item]) -> dict[str, Any] | None:
        """Merged from the stored states in the items' order, so it is the same whoever did each image."""
        suite = MetricSuite(len(self._code.classes))
        for item in items:
            if self.is_done(item) and (state := read_metric_state(self._folder, item.name)):
                suite.merge(MetricSuite.from_state(state))
        return suite.compute(self._code.classes, self._ignore) if suite.images else None

    def finish(
        self,
        items: Sequence[Item],
        *,
        metrics: Mapping[str, Any] | None,
        record: Mapping[str, Any],
        failed: Sequence[Mapping[str, Any]],
        warnings: Mapping[str, None] | None = None,
    ) -> None:
        """Summarise those of the items that are done. `warnings` are the run's, and may still grow."""
        folder, look, results, stale = self._folder, self._look, Results(self._folder.root), list[str]()
        names = self._keep_done(items, len(failed))
        if self._redraw:
            look, _, stale = redraw(results, self._style)
        heard: dict[str, None] = {}

        def records() -> Iterator[Record]:
            for record in filter(None, map(partial(read_record, folder), names)):
                heard.update(dict.fromkeys(record.warnings or ()))
                record = record if record.sums else sum_again(folder, record, self._code)
                ranking = self._other_ranking(record)
                yield rank_again(results, record, ranking, self._code) if ranking else record

        quality, by_dice = self._quality, self._storage.rank_by == BY_DICE
        scored = (
            map(Suspicion(records()).scored, records()) if "audit" in self._run["identity"] else records()
        )
        count = write_tables(folder, scored, self._code.classes, quality, by_dice=by_dice)
        if metrics is not None:
            write_json(folder.root / "metrics.json", {**metrics, **quality.metrics()})
        if estimate := quality.estimate():
            write_json(folder.root / "estimate.json", estimate)
        first = read_record(folder, names[0]) if names else None
        maps, ranked_by = (
            (first.maps, first.ranked_by or first.default_ranking) if first else ([], "variance")
        )
        summary = {
            "images": count,
            "failed": list(failed),
            "maps": maps,
            "ranked_by": BY_DICE if by_dice else ranked_by,
        }
        if quality.estimator:
            summary["best_order"] = BY_DICE if quality.estimator.prefers_dice() else "error_probability"
        summary["warnings"] = _at_most(_WARNINGS, list({**(warnings or {}), **heard}))
        looks = describe_look(folder, self._style, look, maps)
        own = {"status": "finished", **summary, **self._run, **looks, **_stale(stale)}
        folder.write_run({**own, **record, **own})
        folder.tidy()

    def _keep_done(self, items: Sequence[Item], failed: int) -> list[str]:
        """The names of those that are done. The others' results go, unless their files are out of reach."""
        names = []
        for item in items:
            if self.is_done(item):
                names.append(item.name)
            elif all(map(fingerprint, item.paths)):
                self._folder.remove(item.name)
        if (changed := len(items) - len(names) - failed) > 0:
            warn(f"{counted(changed, 'input')} changed or went missing during the run; run it again")
        if others := sorted({*self._folder.names(done=True)} - {*names}):
            warn(
                f"{self._folder.root} also holds earlier results of {counted(len(others), 'input')} outside "
                f"this run or out of its reach (such as {others[0]}); the tables and the report leave them "
                "out, and --overwrite removes them"
            )
        return names

    def _other_ranking(self, record: Record) -> str | None:
        """The map that should rank it, where another does."""
        wanted = self._storage.rank_map or record.default_ranking
        return None if wanted == (record.ranked_by or record.default_ranking) else wanted


def _stale(names: list[str]) -> dict[str, Any]:
    return {"stale": names} if names else {}


def _at_most(count: int, messages: list[str]) -> list[str]:
    rest = len(messages) - count
    return [*messages[:count], f"and {counted(rest, 'more warning')}"] if rest > 0 else messages


def provenance(settings: Options) -> dict[str, Any]:
    """What run.json says of the command and the libraries."""
    versions = {"seg-uncertainty": __version__, "python": platform.python_version()}
    versions |= {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    return {"settings": settings.to_json(), "versions": versions}
