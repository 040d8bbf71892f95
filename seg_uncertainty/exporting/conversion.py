"""From a module to an ONNX model whose batch and size are free."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.exported import INNER
from seg_uncertainty.core.errors import ModelError, import_extra
from seg_uncertainty.sampling.switch import isolated

# The size that is traced. It needs padding, and its sides stay unequal and above 1 at a stride of 32.
EXAMPLES = {2: (75, 101), 3: (35, 67, 99)}
# A protobuf holds 2 GiB.
_MOST_BYTES = 2**31 - 2**24
_OPSET = 18
_AXES = ("depth", "height", "width")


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
