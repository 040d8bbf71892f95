"""The folder of a training run. It holds one run, which is resumed or left alone unless told otherwise."""

import json
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import safetensors.torch
from torch import Tensor

from seg_uncertainty.core.atomic import PARTIAL_PREFIX, write_bytes, write_text
from seg_uncertainty.core.errors import InputError, check_format_version
from seg_uncertainty.core.hardware import warn_of_other_device
from seg_uncertainty.core.job import locked
from seg_uncertainty.core.version import __version__

FORMAT_VERSION = 1

_ASIDE = f"{PARTIAL_PREFIX}run"
_REMEDY = "choose another --out, or add --overwrite to start again"


class TrainingFolder:
    """A run's files. `train.json` says which run it is; `state.safetensors` exists until it has finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.model, self.table, self.curve = (
            path / "model.safetensors",
            path / "history.csv",
            path / "loss.png",
        )
        self._record, self._state = path / "train.json", path / "state.safetensors"
        self._identity: dict[str, Any] = {}
        self._is_ours, self._device = False, "cpu"

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path, ".train.lock")

    def inspect(self, identity: dict[str, Any], overwrite: bool, device: str = "cpu") -> str:
        """`"new"`, `"unfinished"` or `"finished"` for the run `identity`. Changes nothing on disk."""
        self._identity, self._device = json.loads(json.dumps(identity, default=str)), device
        present = [path for path in self._files if path.exists()]
        if overwrite or not present:
            return "new"
        if self._record not in present:
            raise InputError(f"{present[0]} exists, and no train.json says which run made it; {_REMEDY}")
        record = self._read_record()
        for name, now in self._identity.items():
            # A setting that the record lacks is newer than the run, so it was off. Its code is not known.
            if (then := record["identity"].get(name, now if name == "code_checksum" else None)) != now:
                change = "differs" if name.endswith("checksum") else f"was {then}, and is now {now}"
                what = name.replace("_", " ")
                raise InputError(f"{self.path} holds another run ({what} {change}); {_REMEDY}")
        if record.get("finished") is True and self.model in present:
            return "finished"
        warn_of_other_device(self.path, record.get("device"), device)
        self._is_ours = True
        return "unfinished" if self._state in present else "new"

    def recorded_identity(self) -> dict[str, Any] | None:
        """Of the run that the folder holds. `inspect` says what is wrong where there is none."""
        with suppress(OSError, InputError):
            return dict(self._read_record()["identity"])
        return None

    @contextmanager
    def saving(self) -> Iterator["TrainingFolder"]:
        """Where to write a save. The first goes aside, and replaces an earlier run only once it is whole."""
        if self._is_ours:
            yield self
            return
        aside = TrainingFolder(self.path / _ASIDE)
        aside._identity, aside._device = self._identity, self._device
        try:
            yield aside
            aside._write_record(finished=False)
            # In this order, a kill leaves a model, and never one run's state under another's record.
            self._state.unlink(missing_ok=True)
            for old in (self._record, self.model, self.table, self.curve, self._state):
                if (new := aside.path / old.name).exists():
                    new.replace(old)
            self._is_ours = True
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
            raise InputError(f"{self._state} is damaged or fits another network; {_REMEDY}") from error

    def finish(self) -> None:
        self._write_record(finished=True)
        self._state.unlink(missing_ok=True)

    @property
    def _files(self) -> tuple[Path, ...]:
        return (self.model, self._state, self.table, self.curve, self._record)

    def _read_record(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record.read_bytes())
        except (ValueError, RecursionError):
            record = None
        if isinstance(record, dict) and "format_version" in record:
            check_format_version(record["format_version"], FORMAT_VERSION, self._record)
            if isinstance(record.get("identity"), dict):
                return record
        raise InputError(f"{self._record} is damaged or is not our file; {_REMEDY}")

    def _write_record(self, finished: bool) -> None:
        record = {"format_version": FORMAT_VERSION, "version": __version__, "finished": finished}
        write_text(
            self._record,
            json.dumps({**record, "device": self._device, "identity": self._identity}, indent=2) + "\n",
        )
