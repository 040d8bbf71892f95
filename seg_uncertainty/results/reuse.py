"""Starting a run in a folder that may hold files, without mixing them in or destroying them."""

import json
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from seg_uncertainty.core.console import counted
from seg_uncertainty.core.errors import InputError, NewerFormatError, warn
from seg_uncertainty.core.result_folders import FOLDERS, folders_for, our_folders
from seg_uncertainty.data.items import Item
from seg_uncertainty.results.folder import LATER_SUMMARIES, SUMMARIES, ByClassError, ResultFolder
from seg_uncertainty.results.state import fingerprint, read_record


def refuse_foreign(folder: ResultFolder, overwrite: bool) -> None:
    """Refuse a newer folder, and one that we never wrote to if it has files where ours would go."""
    if folder.root.exists() and not folder.root.is_dir():
        raise InputError(f"{folder.root} is a file; give a folder as --out")
    try:
        folder.read_run()
        return
    except InputError as error:
        if isinstance(error, ByClassError):
            raise InputError(f"{folder.root} holds results of --multilabel; choose another --out") from None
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


def refuse_taken(folder: ResultFolder, identity: Mapping[str, Any]) -> None:
    """Refuse to start on a name that only some runs write, where the user has something of that name."""
    names = {*folders_for(identity)} - {*our_folders(folder.root)}
    with suppress(InputError):
        names |= set() if "background" in folder.read_run() else {*LATER_SUMMARIES}
    for name in sorted(names):
        if _holds_files(path := folder.root / name):
            raise InputError(
                f"{path} exists, and is not of the results there; move it, or choose another --out"
            )


def _holds_files(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def refuse_inputs_inside(folder: ResultFolder, inputs: Iterable[Path]) -> None:
    """Earlier labels that were corrected in place, and are now given as masks, must not be cleared away."""
    ours = tuple(os.path.realpath(folder.root / name) + os.sep for name in our_folders(folder.root))
    for path in inputs:
        if os.path.realpath(path).startswith(ours):
            raise InputError(f"{path} is an input, and results would replace it; choose another --out")


def resume_or_clear(folder: ResultFolder, run: Mapping[str, Any], overwrite: bool) -> dict[str, Any] | None:
    """Return the record of the earlier run that this one continues, or clear the folder and return None."""
    unmarked = [(entry["name"], entry["kind"]) for entry in folder.unmarked()]
    if overwrite or not (unmarked or folder.names(done=True)):
        earlier = None
    else:
        try:
            earlier = folder.read_run()
        except InputError as error:
            cause = str(error) if folder.run.exists() else f"{folder.root} holds results but no run.json"
            raise InputError(f"{cause}; add --overwrite to start the folder again") from None
        changes = _differences(_compared(earlier), _compared(json.loads(json.dumps(run, default=str))))
        if earlier.get("code", run.get("code")) != run.get("code"):  # release 0.1 did not record it
            changes.append("the network's code changed")
        if changes:
            raise InputError(
                f"{folder.root} holds results made with other settings or weights ({'; '.join(changes)}); "
                "choose another --out, or add --overwrite to replace them"
            )
    for name, kind in unmarked:
        folder.mark(name, kind)
    folder.remove_summaries()
    kept = set(folder.names(done=True)) if earlier else set()
    for name in {*folder.names(), *folder.names(done=True)} - kept:
        folder.remove(name)
    folder.tidy()
    return earlier


def warn_of_other_files(folder: ResultFolder, pending: Iterable[Item]) -> None:
    """Say so before results are replaced by those of another file. One that was only moved is the same."""
    replaced = []
    for item in pending:
        record, now = read_record(folder, item.name), fingerprint(item.image)
        if record and record.image and now and record.image[0] != now[0] and record.image[1:3] != now[1:]:
            replaced.append(record.image[0])
    if replaced:
        warn(
            f"{folder.root} holds results of {counted(len(replaced), 'other file')} with the same names, "
            f"such as {replaced[0]}, and this run replaces them; another --out would keep them"
        )


def _compared(run: Mapping[str, Any]) -> dict[str, Any]:
    return {"classes": run.get("classes"), "void": run.get("void"), **run.get("identity", {})}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    changes = []
    for key in {**old, **new}:
        before, now = old.get(key), new.get(key)
        if before == now:
            continue
        if isinstance(before, dict) and isinstance(now, dict):
            changes += _differences(before, now) or [key]
        else:
            values = f"was {json.dumps(before)}, now {json.dumps(now)}"
            changes.append(f"{key} {values if len(values) <= 80 else 'changed'}")
    return changes
