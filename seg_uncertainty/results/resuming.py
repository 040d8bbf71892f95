"""Starting a run in a folder that may hold files, without mixing them in or destroying them."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from seg_uncertainty.core.errors import InputError, NewerFormatError
from seg_uncertainty.core.job import REMEDY, Fingerprint, check_replaceable, differences
from seg_uncertainty.core.result_folders import FOLDERS, folders_for, our_folders
from seg_uncertainty.data.formats import files_of
from seg_uncertainty.data.items import Item
from seg_uncertainty.results.folder import SUMMARIES, ByClassError, ResultFolder, content_of
from seg_uncertainty.results.records import ImageRecord, InputFile, Inputs, RunRecord

# The entry of a run's identity that tells which answers taught its second opinion.
ANSWERS = "answers_checksum"
_KEEP_IT = "move it elsewhere to keep it, or add --overwrite"


class InputFingerprints:
    """Tells what an item's files hold now. It reads each file once, however many items share it."""

    def __init__(self) -> None:
        self._known: dict[str, Fingerprint] = {}

    def of(self, item: Item, earlier: Inputs | None = None) -> Inputs | None:
        """None if one is out of reach. Files that are untouched since `earlier` are not read."""
        for file in earlier.files if earlier else ():
            self._known.setdefault(file.path, file.content)
        try:
            return Inputs(
                images=[self._file(path) for path in item.files],
                masks=[self._file(path) for path in item.mask_files],
                saved=[
                    self._file(path, f"{each.axes} {each.values}")
                    for each in item.saved
                    for path in each.files
                ],
            )
        except OSError:
            return None

    def _file(self, path: Path, reading: str = "") -> InputFile:
        place = str(path.resolve())
        self._known[place] = Fingerprint.of(*(files_of(path) or [path]), known=self._known.get(place))
        return InputFile(path=place, content=self._known[place], reading=reading)


def picture_key(name: str, inputs: Inputs) -> str:
    """See `ImageRecord.picture`. It starts with a letter, so that no spreadsheet takes it for a number."""
    content = [name, *(file.content.sha256 for file in inputs.images)]
    return "p" + hashlib.sha256(ascii(content).encode()).hexdigest()[:16]


def refuse_foreign(folder: ResultFolder, overwrite: bool) -> None:
    """Refuse a newer folder, and one that we never wrote to if it has files where ours would go."""
    if folder.root.exists() and not folder.root.is_dir():
        raise InputError(f"{folder.root} is a file; give a folder as --out")
    try:
        folder.read_run()
        return
    except ByClassError:
        raise InputError(
            f"{folder.root} holds results of overlapping classes; choose another --out"
        ) from None
    except InputError as error:
        # A later release may keep its results where we would see none, and start afresh.
        if isinstance(error, NewerFormatError) and not overwrite:
            raise InputError(f"{error}, or choose another --out") from None
        if folder.private.is_dir():
            return
    # Not even --overwrite reaches into these: a data set's labels/ is its ground truth.
    for name in FOLDERS:
        if _holds_files(path := folder.root / name):
            raise InputError(f"{path} exists, and {folder.root} is not a result folder; choose another --out")
    for name in (folder.run.name, *SUMMARIES):
        if not overwrite and (folder.root / name).exists():
            raise InputError(
                f"{folder.root / name} would be replaced; choose another --out, or add --overwrite"
            )


def refuse_taken(folder: ResultFolder, identity: Mapping[str, object]) -> None:
    """Refuse to start where the user has put something under a name that the earlier run did not use."""
    names = {*folders_for(identity)} - {*our_folders(folder.root)}
    with suppress(InputError):
        names |= {*SUMMARIES} - {*folder.read_run().written}
    for name in sorted(names):
        if _holds_files(path := folder.root / name):
            raise InputError(
                f"{path} exists, and is not of the results there; move it, or choose another --out"
            )


def refuse_inputs_inside(folder: ResultFolder, inputs: Iterable[Path]) -> None:
    """Earlier labels that were corrected in place, and are now given as masks, must not be cleared away."""
    ours = tuple(os.path.realpath(folder.root / name) + os.sep for name in our_folders(folder.root))
    for path in inputs:
        if os.path.realpath(path).startswith(ours):
            raise InputError(f"{path} is an input, and results would replace it; choose another --out")


def _holds_files(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def earlier_run(folder: ResultFolder) -> RunRecord | None:
    """The record of the run whose results the folder holds. None if it holds none."""
    if not (folder.names(done=True) or folder.listed_kinds()):
        return None
    try:
        return folder.read_run()
    except InputError as error:
        cause = str(error) if folder.run.exists() else f"{folder.root} holds results but no run.json"
        raise InputError(f"{cause}; add --overwrite to start the folder again") from None


def check_same_run(folder: ResultFolder, earlier: RunRecord, run: RunRecord) -> None:
    def compared(each: RunRecord) -> dict[str, object]:
        return each.model_dump(include={"inspection", "classes", "void"}) | each.identity

    changes = differences(compared(earlier), compared(run))
    if earlier.code not in (None, run.code):
        changes.append("the network's code changed")
    if changes:
        raise InputError(
            f"{folder.root} holds results made with other settings or weights ({'; '.join(changes)}); "
            "choose another --out, or add --overwrite to replace them"
        )


def has_new_answers(earlier: RunRecord, run: RunRecord) -> bool:
    return run.identity.get(ANSWERS) not in (None, earlier.identity.get(ANSWERS))


def check_taught_again(
    folder: ResultFolder, earlier: RunRecord, run: RunRecord, items: Iterable[Item]
) -> None:
    """New answers replace the maps of the same run on the same inputs, and nothing else."""
    changed = {name: run.identity.get(name) for name in (ANSWERS, "keep_maps")}
    check_same_run(folder, earlier.replace(identity=earlier.identity | changed), run)
    if others := sorted({*folder.names(done=True)} - {item.name for item in items}):
        raise InputError(
            f"{folder.root} also holds results of other inputs, such as {others[0]}, which these answers "
            f"would leave out of date; {REMEDY}"
        )


def check_same_picture(folder: ResultFolder, record: ImageRecord, item: Item, now: Inputs) -> None:
    """Refuse to replace results unless they are of this picture, or of what its file held before."""
    before = record.inputs
    if before is None:
        if record.file != str(item.image):
            raise _of_another_file(folder, record.file, item)
        return
    for old, new in zip(before.files, now.files, strict=False):
        if old.content.sha256 is None and not old.same_content_as(new):
            raise InputError(
                f"{new.path} differs in size or time from the file that {folder.root} has results of, and "
                f"that is all that the folder knows of it; {REMEDY}"
            )
    if before.images[0].path != now.images[0].path and not before.same_images_as(now):
        raise _of_another_file(folder, before.images[0].path, item)


def _of_another_file(folder: ResultFolder, earlier: str, item: Item) -> InputError:
    return InputError(
        f"{folder.root} holds results of {earlier}, and those of {item.image}, another picture with the "
        "same name, would replace them; choose another --out, or add --overwrite"
    )


def changed_files(folder: ResultFolder, written: Mapping[str, Fingerprint | None]) -> list[Path]:
    """Those that were changed after we wrote them. One that a power cut left empty holds nothing to lose."""
    changed = []
    for name, content in written.items():
        path = folder.root / name
        if content and os.path.isfile(path) and path.stat().st_size and not content.matches(path):
            changed.append(path)
    return changed


def check_unchanged(folder: ResultFolder, written: Mapping[str, Fingerprint | None]) -> None:
    if changed := changed_files(folder, written):
        raise InputError(f"{changed[0]} has changed since it was written, and would be replaced; {_KEEP_IT}")


def check_overlay_unchanged(folder: ResultFolder, record: ImageRecord) -> None:
    check_unchanged(folder, {folder.overlay(record.name).relative_to(folder.root).as_posix(): record.overlay})


def refuse_existing(paths: Iterable[Path]) -> None:
    """For the files of an input that has no results in the folder."""
    for path in paths:
        check_replaceable(path, None, _KEEP_IT)


def files_exist(folder: ResultFolder, record: ImageRecord, folders: Iterable[str]) -> bool:
    """Whether the input has its files in these subfolders. One that a power cut left empty is missing."""
    name, kind = record.name, record.kind
    paths = {folder.labels(name, kind), folder.overlay(name)}
    paths |= {folder.maps(name, kind, map) for map in record.maps}
    paths |= {folder.preview(name, layer) for layer in ("image", "thumbnail", "labels", *record.maps)}
    paths |= {folder.optional(each, name, kind) for each in folders if each not in FOLDERS}
    return all(path.is_file() and path.stat().st_size for path in paths)


def stateless_records(folder: ResultFolder, run: RunRecord) -> Iterator[ImageRecord]:
    """The listed inputs whose state is lost, as in copies that leave hidden files out, or is damaged."""
    lost = {name for name in folder.listed_kinds() if folder.read_record(name) is None}
    if lost:
        yield from (record for record in folder.read_listing(run) if record.name in lost)


def with_contents(folder: ResultFolder, record: ImageRecord) -> ImageRecord:
    """Know by its content each output that is known only by its size and time, and still has those."""
    outputs = dict(record.outputs)
    for name, known in record.outputs.items():
        if known.sha256 is None and known.matches(folder.root / name):
            outputs[name] = content_of(folder.root / name)
    return record.replace(outputs=outputs)


def clear(folder: ResultFolder, *, keep_done: bool) -> None:
    """Remove the summaries, and the results of each input that is not to be kept."""
    own_maps: Iterable[str] = ()
    with suppress(InputError):
        run = folder.read_run()
        own_maps = run.own_maps
        names = [*folder.names(), *folder.listed_kinds()]
        for video in run.videos.keys() & {name.rpartition("/")[0] for name in names}:
            folder.overlay_video(video).unlink(missing_ok=True)
    for name, kind in folder.listed_kinds().items():
        folder.mark(name, kind)
    folder.remove_summaries()
    done = {*folder.names(done=True)}
    for name in {*folder.names(), *done}:
        if not (keep_done and name in done):
            folder.remove(name, own_maps)
    folder.tidy()
