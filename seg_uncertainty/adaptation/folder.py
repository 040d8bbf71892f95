"""The folder of `adapt`: a training folder, with what came before and after the training."""

import json
import os
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Literal

from pydantic import StrictBool

from seg_uncertainty.adaptation.verification import Outcome
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.job import Identity, check_same_job, locked
from seg_uncertainty.core.version import __version__
from seg_uncertainty.results.folder import write_json
from seg_uncertainty.training.folder import TrainingFolder

FORMAT_VERSION = 1


class AdaptRecord(Outcome):
    """The content of `adapt.json`. docs/formats.md lists the keys."""

    format: Literal["seg-uncertainty adaptation"] = "seg-uncertainty adaptation"
    format_version: int = FORMAT_VERSION
    version: str = __version__
    finished: StrictBool = False
    teacher: Literal["network", "answers", "calibration"]
    images: int
    renewed_batch_norm: StrictBool = False
    weights: str | None = None
    identity: Identity
    given: list[str]


class AdaptFolder:
    """`adapt.json` is written first, and from then on the paths that are named here are this run's."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.training = TrainingFolder(path)
        self.record = path / "adapt.json"
        self.original = path / "original.safetensors"
        self.renewed = path / "renewed.safetensors"
        self.trial = path / ".renewal"
        self.answers = path / "teacher-answers.csv"
        self.teacher = path / "teacher"
        self.scores = path / "scores"
        self.weights = path / "weights"
        self._contents = (
            *self.training.files,
            self.trial,
            *(self.original, self.renewed, self.answers, self.teacher, self.scores, self.weights),
        )

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path, ".adapt.lock")

    def check_apart_from(self, inputs: Iterable[Path], images: Path) -> None:
        """Refuse inputs that a run may replace, and a folder whose pictures would be taken for inputs."""
        if self.path.resolve().is_relative_to(images.resolve()):
            raise InputError(f"--out {self.path} lies inside --images; choose another --out")
        for path in inputs:
            if any(path.resolve().is_relative_to(own.resolve()) for own in self._contents):
                raise InputError(f"adapt would replace {path}, which it reads; choose another --out")

    def read_record(self) -> AdaptRecord | None:
        """None for a new folder. Anything in our way that is not ours is refused, even with `--overwrite`."""
        if not self.record.exists():
            for path in filter(os.path.lexists, self._contents):
                raise InputError(f"{path} exists, and was not written by adapt; choose another --out")
            return None
        try:
            stored = json.loads(self.record.read_bytes())
            check_format_version(stored["format_version"], FORMAT_VERSION, self.record)
            return AdaptRecord.model_validate(stored)
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError):
            raise InputError(f"{self.record} is damaged or is not our file; choose another --out") from None

    def begin(self, record: AdaptRecord, earlier: AdaptRecord | None, *, overwrite: bool) -> None:
        if earlier is not None and not overwrite:
            check_same_job(self.path, earlier.identity, record.identity)
            return
        if earlier is not None:
            # A kill among the removals must not leave the earlier figures standing.
            self.write_record(record.model_copy(update={"identity": earlier.identity}))
        for path in self._contents:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
        self.write_record(record)

    def write_record(self, record: AdaptRecord) -> None:
        write_json(self.record, record.model_dump())
