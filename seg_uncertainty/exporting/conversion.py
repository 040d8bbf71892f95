"""From a module to an ONNX model of free batch and size, which is then held to the package's own maps."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.onnx_file import INNER, MAX_ONNX_BYTES, OnnxFile
from seg_uncertainty.checkpoints.onnx_session import OnnxSession
from seg_uncertainty.core.errors import ModelError, import_extra
from seg_uncertainty.core.prediction import Prediction
from seg_uncertainty.exporting.graph import outputs_of
from seg_uncertainty.sampling.network import first_accepted
from seg_uncertainty.sampling.switch import isolated

# The size that is traced. It needs padding, and its sides stay unequal and above 1 at a stride of 32.
EXAMPLES = {2: (75, 101), 3: (35, 67, 99)}
# For the weights. The rest is left to the graph.
_MOST_BYTES = MAX_ONNX_BYTES - 2**24
_OPSET = 18
_AXES = ("depth", "height", "width")
TOLERANCE = 1e-3
# Batches and sizes, by the number of spatial axes. None of them is the traced one.
SHAPES: dict[int, list[tuple[int, ...]]] = {
    2: [(1, 64, 96), (3, 45, 37), (1, 131, 70)],
    3: [(1, 32, 32, 32), (3, 9, 21, 13), (1, 37, 18, 35)],
}
# Where two classes tie, rounding picks the label or the runner-up.
_TIES = 1e-3
# Rounding can also pick another winner of a pooling. That strikes some inputs, and a real fault all.
_TRIES = 4


def check_size(network: nn.Module) -> None:
    if (size := sum(tensor.nbytes for tensor in (*network.parameters(), *network.buffers()))) > _MOST_BYTES:
        raise ModelError(f"the weights take {size / 2**30:.1f} GiB, and one ONNX file holds less than 2")


def convert(graph: nn.Module, example: Tensor) -> Any:
    """The `ModelProto`. Outputs with `INNER` names keep those, and are outputs no longer."""
    import_extra("onnxscript", "onnx")
    free = {0: "batch", **dict(enumerate(_AXES[5 - example.ndim :], 2))}
    with isolated(example.device):
        names = list(graph(example[:1]))
    try:
        with isolated(example.device), _quietly():
            program = torch.onnx.export(
                graph,
                (example,),
                input_names=["image"],
                output_names=names,
                dynamic_shapes=[free],
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        raise ModelError(
            f"torch cannot export this network to ONNX with a free size ({reason:.300}); "
            "if it depends on the size, give --resize"
        ) from error
    assert program is not None
    model = program.model_proto
    for output in [each for each in model.graph.output if each.name.startswith(INNER)]:
        model.graph.value_info.append(output)
        model.graph.output.remove(output)
    # The exporter's notes hold stack traces, with the paths of this machine.
    for part in (model.graph, *model.graph.node, *model.graph.value_info):
        part.ClearField("metadata_props")
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter reports its own workings, as warnings, logs and prints."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def noise(batch: int, channels: int, *spatial: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(batch, channels, *spatial, generator=generator, dtype=torch.float32, device="cpu")


def check_export(path: Path, predict: Callable[[Tensor], Prediction]) -> None:
    session = OnnxSession(OnnxFile.read(path, whole=True), None, None)
    for batch, *spatial in SHAPES[len(session.sides)]:
        images = (noise(batch, session.channels, *spatial, seed=seed) for seed in range(_TRIES))
        if all(fault := _fault(session, each, outputs_of(predict(each))) for each in images):
            raise ModelError(
                f"on images of {' by '.join(map(str, spatial))} in batches of {batch}, the ONNX model's "
                f"{fault}; the network may branch on its input's size, which --resize would fix"
            )


def _fault(session: OnnxSession, images: Tensor, expected: dict[str, Tensor]) -> str | None:
    size = tuple(images.shape[2:])
    found = first_accepted(lambda _: session.run(images, list(expected)), [size], size, images)
    for name, values in expected.items():
        if found[name].shape != values.shape:
            return f"{name} has the shape {tuple(found[name].shape)}"
        apart = ~torch.isclose(found[name].double(), values.double(), TOLERANCE, TOLERANCE)
        if (share := float(apart.double().mean())) > _TIES:
            return f"{name} is more than {TOLERANCE} from ours in {share:.1%} of its values"
    return None
