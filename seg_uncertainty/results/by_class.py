"""The results of overlapping classes: an ordinary result folder for each, under one that lists them."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from seg_uncertainty.core.classes import ClassTable
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.job import Fingerprint
from seg_uncertainty.core.result_folders import BY_CLASS, is_result_folder
from seg_uncertainty.results.folder import PAGE, ByClassError, ResultFolder, content_of, write_json
from seg_uncertainty.results.resuming import check_unchanged, refuse_foreign

FORMAT_VERSION = 2


def class_folders(root: Path, names: Sequence[str]) -> dict[str, Path]:
    """Each is named as its class, less what a path cannot hold. Those that would collide get a number."""
    plain = [re.sub(r"[^\w-]+", "_", unicodedata.normalize("NFC", name))[:60] or "_" for name in names]
    counts = Counter(map(str.casefold, plain))
    return {
        name: root / (own if counts[own.casefold()] == 1 else f"{own}.{number}")
        for number, (name, own) in enumerate(zip(names, plain, strict=True), 1)
    }


def listed_classes(root: Path) -> list[str]:
    """The classes that have their results under `root`. Empty for any other folder."""
    folder = ResultFolder(root)
    try:
        folder.read_run_json()
    except ByClassError:
        record = json.loads(folder.run.read_bytes())
        check_format_version(record.get("format_version"), FORMAT_VERSION, folder.run)
        classes = record.get("classes")
        if classes and isinstance(classes, dict):
            return list(classes)
        raise InputError(f"{folder.run} is damaged: it lists no classes") from None
    except InputError:
        pass
    return []


def result_folders(root: Path) -> list[Path]:
    """The folder itself, or else those of its classes."""
    return list(class_folders(root, listed_classes(root)).values()) or [root]


def problem_folders(root: Path, classes: ClassTable) -> list[Path]:
    """Where the results of each of `classes.problems` go."""
    return list(class_folders(root, classes).values()) if classes.overlap else [root]


def list_classes(root: Path, classes: ClassTable, overwrite: bool) -> None:
    """Start or resume any folder above the classes' own. It never takes the place of other results."""
    if not classes.overlap:
        return
    names = classes.names
    folder, earlier = ResultFolder(root), listed_classes(root)
    if not earlier:
        refuse_foreign(folder, overwrite)
    if earlier != list(names) and (earlier or is_result_folder(root) or folder.private.is_dir()):
        raise InputError(f"{root} holds the results of other classes; remove it, or choose another --out")
    if earlier and not overwrite:
        written = json.loads(folder.run.read_bytes()).get("page")
        with suppress(ValidationError):
            check_unchanged(folder, {PAGE: TypeAdapter(Fingerprint).validate_python(written)})
    record_classes(root, names)


def record_classes(root: Path, names: Sequence[str]) -> None:
    """Write the record of the folder above the classes' own, with the content of its page if it has one."""
    folder = ResultFolder(root)
    record = {
        "format": BY_CLASS,
        "format_version": FORMAT_VERSION,
        "classes": {name: path.name for name, path in class_folders(root, names).items()},
        "page": asdict(content_of(folder.page)) if folder.page.is_file() else None,
    }
    write_json(folder.run, record)
