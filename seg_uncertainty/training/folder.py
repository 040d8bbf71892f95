"""The folder of a training run. It holds one run, which is resumed or left alone unless told otherwise."""

import json
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Literal

import safetensors.torch
from pydantic import BaseModel, StrictBool
from torch import Tensor

from seg_uncertainty.core.atomic import PARTIAL_PREFIX, write_bytes, write_text
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.hardware import warn_of_other_device
from seg_uncertainty.core.job import REMEDY, Fingerprint, Identity, check_replaceable, check_same_job, locked
from seg_uncertainty.core.version import __version__
from seg_uncertainty.training.migrations import FORMAT_VERSION, upgraded


class TrainingRecord(BaseModel):
    """The content of `train.json`.

    Attributes:
        identity: The options, classes and checksums that a resumed run must share.
        given: The options that the command gave. The others had their defaults.
        code_checksum: Of the user's code behind the network, where that is known.
        channel_files: Whether an image's channels were joined from several files.
        encoder_normalization: How the encoder was taken to have been fed in its pretraining.
        written: For each file that a save replaces, what the last two saves wrote; None if not known.
    """

    format_version: int = FORMAT_VERSION
    version: str = __version__
    finished: StrictBool = False
    device: str | None
    identity: Identity
    given: list[str]
    code_checksum: str | None
    channel_files: StrictBool
    encoder_normalization: Identity | None
    written: dict[str, list[Fingerprint]] | None = None


class TrainingFolder:
    """A run's files. `train.json` says which run it is; `state.safetensors` exists until it has finished."""

    _record: TrainingRecord  # of this run, from `begin` on

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.table = path / "history.csv"
        self.curve = path / "loss.png"
        self._results = (self.model, self.table, self.curve)
        self._record_file = path / "train.json"
        self._state = path / "state.safetensors"
        self.files = (*self._results, self._record_file, self._state)
        self._holds_this_run = False

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path, ".train.lock")

    def read_record(self) -> TrainingRecord | None:
        """Of the run that the folder holds, or None. Files of ours without a record are refused."""
        if not self._record_file.exists():
            for path in (*self._results, self._state):
                if path.exists():
                    raise InputError(f"{path} exists, and no train.json says which run made it; {REMEDY}")
            return None
        try:
            stored = json.loads(self._record_file.read_bytes())
            check_format_version(stored["format_version"], FORMAT_VERSION, self._record_file)
            return TrainingRecord.model_validate(upgraded(stored))
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError):
            raise InputError(f"{self._record_file} is damaged or is not our file; {REMEDY}") from None

    def begin(
        self, record: TrainingRecord, earlier: TrainingRecord | None
    ) -> Literal["new", "unfinished", "finished"]:
        """How far the run of `record` has come here. Refuses an `earlier` run that is another one.

        Nothing on disk changes before the first save.
        """
        self._record = record
        if earlier is None:
            return "new"
        code = record.code_checksum
        check_same_job(
            self.path,
            {**earlier.identity, "code_checksum": earlier.code_checksum or code},
            {**record.identity, "code_checksum": code},
        )
        if earlier.finished and self.model.exists():
            return "finished"
        if earlier.written is not None:
            for path in self._results:
                check_replaceable(path, _written_version(path, earlier.written.get(path.name, [])))
        warn_of_other_device(self.path, earlier.device, record.device or "cpu")
        record.written = {path.name: [Fingerprint.of(path)] for path in self._results if path.exists()}
        self._holds_this_run = True
        return "unfinished" if self._state.exists() else "new"

    @contextmanager
    def saving(self) -> Iterator["TrainingFolder"]:
        """A folder to write a save into. It replaces the one before only once it is whole."""
        aside = TrainingFolder(self.path / f"{PARTIAL_PREFIX}run")
        try:
            yield aside
            self._record.written = self._fingerprints(aside)
            aside._write_record(self._record)
            # In this order, a kill leaves a model, and never one run's state under another's record.
            if not self._holds_this_run:
                self._state.unlink(missing_ok=True)
            for path in (self._record_file, *self._results, self._state):
                new = aside.path / path.name
                if new.exists():
                    new.replace(path)
            self._holds_this_run = True
        except OSError as error:
            if error.filename:
                error.filename = str(error.filename).replace(str(aside.path), str(self.path))
            raise
        finally:
            shutil.rmtree(aside.path, ignore_errors=True)

    def write_state(self, tensors: dict[str, Tensor]) -> None:
        # Copies, because safetensors refuses tied weights and channels-last strides.
        copies = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}
        write_bytes(self._state, safetensors.torch.save(copies))

    @contextmanager
    def reading_state(self) -> Iterator[dict[str, Tensor]]:
        try:
            yield safetensors.torch.load(self._state.read_bytes())
        except (safetensors.SafetensorError, LookupError, RuntimeError, ValueError) as error:
            raise InputError(f"{self._state} is damaged or fits another network; {REMEDY}") from error

    def finish(self) -> None:
        self._record.finished = True
        self._write_record(self._record)
        self._state.unlink(missing_ok=True)

    def _fingerprints(self, aside: "TrainingFolder") -> dict[str, list[Fingerprint]]:
        """Of the save before and the new one, since a kill between two moves leaves some files of each."""
        before = self._record.written or {}
        return {
            path.name: [*before.get(path.name, [])[-1:], Fingerprint.of(path)]
            for path in aside._results  # noqa: SLF001
            if path.exists()
        }

    def _write_record(self, record: TrainingRecord) -> None:
        write_text(self._record_file, json.dumps(record.model_dump(), indent=2) + "\n")


def _written_version(path: Path, versions: list[Fingerprint]) -> Fingerprint | None:
    """The version that the file matches, or else any."""
    matching = [version for version in versions if version.matches(path)]
    return next(iter(matching or versions), None)
