"""An ONNX model in ONNX Runtime."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seg_uncertainty.checkpoints.onnx_file import OnnxFile, import_runtime
from seg_uncertainty.checkpoints.session import Session
from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.sampling.provenance import Statistic

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_TYPES = {"float": torch.float32, "float16": torch.float16, "double": torch.float64, "uint8": torch.uint8}
_STATISTICS = {
    "InstanceNormalization": Statistic.NORMALISATION,
    "GroupNormalization": Statistic.NORMALISATION,
    "GlobalAveragePool": Statistic.POOLING,
}


class OnnxSession(Session):
    """Runs a model on the GPU of number `gpu`, if the runtime can."""

    def __init__(self, file: OnnxFile, gpu: int | None, in_channels: int | None) -> None:
        self.sha256, self.endings = file.sha256, file.endings
        kinds = (kind for name, kind in _STATISTICS.items() if name in file.operators)
        self.statistic = next(kinds, Statistic.NONE)
        self.runtime = f"ONNX Runtime {import_runtime().__version__}"
        self._session = _open(file, gpu)
        on_gpu = _CUDA in self._session.get_providers()
        self.device = torch.device("cuda", gpu or 0) if on_gpu else torch.device("cpu")
        self._input = _only_input(self._session.get_inputs())
        super().__init__(self._input.shape, _TYPES[_type_of(self._input)], in_channels)

    def _execute(self, fed: Tensor, names: Sequence[str]) -> dict[str, Any]:
        names = names or list(self.endings)
        try:
            outputs = self._session.run(names, {self._input.name: fed.cpu().numpy()})
        except Exception as error:  # the runtime's errors share no other base
            if re.search("Failed to allocate memory|bad.alloc", str(error)):
                raise MemoryError from error
            raise
        return dict(zip(names, map(_as_tensor, outputs), strict=True))


def has_cuda() -> bool:
    return _CUDA in import_runtime().get_available_providers()


def _open(file: OnnxFile, gpu: int | None) -> Any:
    runtime = import_runtime()
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Torch's threads work between its passes, and would have to share the cores with threads that spin.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.log_severity_level = 4  # each error also comes as an exception
    providers = [_CPU] if gpu is None else [(_CUDA, {"device_id": gpu}), _CPU]
    try:
        session = runtime.InferenceSession(file.content or str(file.path), options, providers=providers)
    except Exception as error:
        raise ModelError(
            f"ONNX Runtime {runtime.__version__} cannot load it ({str(error).strip():.400}); "
            "copy or export it again, or upgrade the runtime"
        ) from error
    session.disable_fallback()  # or a failed pass would move it to the CPU, unannounced
    return session


def _type_of(given: Any) -> str:
    return given.type.removeprefix("tensor(").removesuffix(")")


def _only_input(inputs: Sequence[Any]) -> Any:
    if len(inputs) != 1:
        raise ModelError(
            f"the model has {len(inputs)} inputs ({', '.join(each.name for each in inputs):.200}), and only "
            "an image can be given; export it with the others as constants"
        )
    [image] = inputs
    if _type_of(image) not in _TYPES or len(image.shape) not in (4, 5):
        raise ModelError(
            f"the model takes {image.type} of the shape {image.shape}; export it for float or uint8 images, "
            "with a batch axis, a channel axis and two or three others"
        )
    return image


def _as_tensor(output: Any) -> Any:
    """Only an array of numbers becomes one."""
    is_numeric = isinstance(output, np.ndarray) and output.dtype.kind in "biuf"
    return torch.from_numpy(output) if is_numeric else output
