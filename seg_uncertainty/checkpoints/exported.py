"""What `export` says in an ONNX file's metadata, and how the network is found again in its graph."""

import base64
import hashlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from seg_uncertainty.checkpoints.metadata import Metadata
from seg_uncertainty.core.errors import InputError, check_format_version

FORMAT_VERSION = 1
# Starts the names of the values that enter and leave the network, inside the graph.
INNER = "network:"
_KEY = "seg_uncertainty_export"


@dataclass(frozen=True)
class Exported:
    """The description of a file that `export` wrote.

    `weights` is the hash that the checkpoint's calibrations are bound to, and `calibration` the bytes of one.
    `intact` is false once another program has changed the graph, as by quantising it.
    """

    metadata: Metadata
    weights: str
    calibration: bytes | None = field(repr=False)
    intact: bool = True

    def store(self, model: Any) -> None:
        stored = {
            "format_version": FORMAT_VERSION,
            "weights": self.weights,
            "graph": _digest(model),
            "calibration": self.calibration and base64.b64encode(self.calibration).decode(),
        }
        for key, value in (self.metadata.to_entries() | {_KEY: json.dumps(stored)}).items():
            model.metadata_props.add(key=key, value=value)

    @classmethod
    def of(cls, model: Any, path: Path) -> "Exported | None":
        """None for a model that is not ours."""
        entries = {entry.key: entry.value for entry in model.metadata_props}
        metadata = Metadata.from_entries(entries, path) if _KEY in entries else None
        if metadata is None:
            return None
        try:
            stored = dict(json.loads(entries[_KEY]))
            check_format_version(stored.get("format_version"), FORMAT_VERSION, path)
            calibration = stored["calibration"] and base64.b64decode(stored["calibration"], validate=True)
            return cls(metadata, str(stored["weights"]), calibration, stored["graph"] == _digest(model))
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise InputError(f"the metadata of {path} is damaged; copy or export it again") from error


def inner_ends(model: Any) -> tuple[list[str], list[str]]:
    """The names of the network's input and of its outputs. Only a graph that resizes has an inner input."""
    names = {value.name for value in model.graph.value_info if value.name.startswith(INNER)}
    resized = {INNER + "image"} & names
    return [*resized] or ["image"], sorted(names - resized)


def _digest(model: Any) -> str:
    digest = hashlib.sha256(repr([(node.op_type, *node.output) for node in model.graph.node]).encode())
    for tensor in model.graph.initializer:
        digest.update(tensor.raw_data)
    return digest.hexdigest()
