"""An ONNX file: its checksum, what its graph says that no trial pass would show, and what `export` noted."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from seg_uncertainty.checkpoints.metadata import Metadata
from seg_uncertainty.checkpoints.tensors import ONNX_START, read_weights
from seg_uncertainty.core.errors import InputError, ModelError, check_format_version, import_extra

FORMAT_VERSION = 1
# Starts the names of the values that enter and leave the network, inside the graph.
INNER = "network:"
_KEY = "seg_uncertainty_export"
# The most that a protobuf can hold.
MAX_ONNX_BYTES = 2**31 - 1
TRAINING_MODE = (
    "export it again after model.eval(), or give the PyTorch weights, whose dropout can be sampled "
    "reproducibly"
)
_ENDINGS = {
    "Softmax": "softmax",
    "Sigmoid": "sigmoid",
    "HardSigmoid": "sigmoid",
    "Clip": "clamp",
    **dict.fromkeys(("ArgMax", "Hardmax", "OneHot", "Round", "Equal", "Greater", "GreaterOrEqual"), "labels"),
}
# Probabilities are still probabilities after these, and labels are labels.
_REARRANGE = (
    *("Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "Gather"),
    *("Concat", "Pad", "Resize", "Upsample", "QuantizeLinear", "DequantizeLinear"),
)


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


def is_onnx(path: Path) -> bool:
    """By its name, or by how it starts. A safetensors file may start alike, and has a brace at byte 8."""
    if path.suffix.lower() == ".onnx":
        return True
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return False
    with path.open("rb") as file:
        start = file.read(9)
    return bool(re.match(ONNX_START, start)) and start[8:] != b"{"


def import_runtime() -> ModuleType:
    # Its official builds report to their maker unless this is set before they start.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    return import_extra("onnxruntime", "onnx")


@dataclass(frozen=True)
class OnnxFile:
    """A model that was exported for inference.

    `sha256` covers its external data too. `endings` says how each output was made: by "softmax", "sigmoid"
    or "clamp", as "labels", or None. `content` is None where the runtime must find files beside it.
    """

    path: Path
    content: bytes | None = field(repr=False)
    sha256: str
    endings: dict[str, str | None]
    operators: frozenset[str]
    exported: Exported | None

    @classmethod
    def read(cls, path: Path, *, whole: bool = False) -> "OnnxFile":
        """Of a file that `export` wrote it keeps only the network, unless the `whole` is wanted.

        The maps and the calibration are then ours to apply, which knows of tiles and of pixels without data.
        """
        onnx = _import_onnx()
        if os.path.isfile(path) and (size := os.path.getsize(path)) > MAX_ONNX_BYTES:
            raise InputError(
                f"{path} takes {size / 2**30:.1f} GiB, and the limit of an ONNX file is 2 GiB; export it "
                "again with its weights as external data"
            )
        content = read_weights(path)
        try:
            model = onnx.load_model_from_string(content)
        except Exception:  # each implementation of protobuf has its own errors
            model = None
        if model is None or not model.graph.output:
            raise InputError(f"{path} is damaged or cut short, or is no ONNX model; copy or export it again")
        parts = list(_parts(model))
        nodes = [part for part in parts if isinstance(part, onnx.NodeProto)]
        tensors = [part for part in parts if isinstance(part, onnx.TensorProto)]
        if layer := _in_training_mode(nodes, tensors):
            raise ModelError(f"{path} was exported in training mode, with its {layer} live; {TRAINING_MODE}")
        entries = (entry for tensor in tensors if tensor.data_location for entry in tensor.external_data)
        external = sorted({entry.value for entry in entries if entry.key == "location"})
        digest = hashlib.sha256(content)
        for location in external:
            digest.update(_digest_beside(path, location))
        exported = Exported.of(model, path)
        if exported and exported.intact and not whole:
            model = onnx.utils.Extractor(model).extract_model(*inner_ends(model))
            content = model.SerializeToString()
        makers = {name: node for node in model.graph.node for name in node.output}
        endings = {output.name: _ending(output.name, makers) for output in model.graph.output}
        operators = frozenset(node.op_type for node in nodes)
        return cls(path, None if external else content, digest.hexdigest(), endings, operators, exported)


def _import_onnx() -> ModuleType:
    import_runtime()
    try:
        import onnx
    except ImportError as error:
        # The extra would install onnxruntime over the user's onnxruntime-gpu.
        raise InputError("ONNX Runtime is installed, but onnx is not; run pip install onnx") from error
    return onnx


def _parts(message: Any) -> Iterator[Any]:
    """Every message inside, also in branches and functions. Tensors are not opened."""
    for about, value in message.ListFields():
        if about.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield part
                if about.message_type.name != "TensorProto":
                    yield from _parts(part)


def _in_training_mode(nodes: list[Any], tensors: list[Any]) -> str | None:
    """The runtime may drop a live dropout as it optimises, so comparing two passes is not enough."""
    constants = {tensor.name: tensor for tensor in tensors}
    for node in nodes:
        if node.op_type == "Constant" and node.output and node.attribute:
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Identity" and node.output and node.input and node.input[0] in constants:
            constants[node.output[0]] = constants[node.input[0]]

    def is_zero(name: str) -> bool:
        found = constants.get(name)
        return found is not None and not any((*found.raw_data, *found.int32_data, *found.float_data))

    for node in nodes:
        # Its inputs are the data, the rate, and whether it is training.
        if node.op_type == "Dropout" and any(node.input[2:]) and not any(map(is_zero, node.input[1:])):
            return "dropout"
    norms = (node for node in nodes if node.op_type == "BatchNormalization")
    live = any(given.name == "training_mode" and given.i for node in norms for given in node.attribute)
    return "batch norm" if live else None


def _ending(name: str, makers: dict[str, Any]) -> str | None:
    for _ in makers:  # a damaged graph may have a cycle
        if (node := makers.get(name)) is None:
            break
        if node.op_type not in _REARRANGE or not node.input:
            return _ENDINGS.get(node.op_type)
        name = node.input[0]
    return None


def _digest_beside(path: Path, location: str) -> bytes:
    data = path.parent / str(location)
    if os.path.isabs(location) or ".." in Path(str(location)).parts or not os.path.isfile(data):
        raise InputError(
            f"{path} keeps its weights in {location!s:.200}, which is not a file in its folder; "
            "copy the two together, and keep that name"
        )
    with data.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
