"""Files of `torch.export` and TorchScript. They are programs, so they load only if the user trusts them."""

import hashlib
import io
import math
import warnings
import zipfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seg_uncertainty.checkpoints.onnx_file import TRAINING_MODE
from seg_uncertainty.checkpoints.session import Session
from seg_uncertainty.checkpoints.tensors import EXPORTED_PROGRAM, program_kind, read_weights
from seg_uncertainty.core.errors import ModelError
from seg_uncertainty.core.hardware import is_out_of_memory
from seg_uncertainty.core.options.sampling import USUAL_SIZE_MULTIPLE
from seg_uncertainty.models.outputs import entries_of
from seg_uncertainty.sampling.provenance import Origin, Provenance, Statistic, tensors_in

_TYPES = (torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.uint8)


class _Program(NamedTuple):
    module: nn.Module
    call: Callable[[Tensor], Any]
    shape: Sequence[object]
    dtype: torch.dtype
    longest_side: int | None = None


class ProgramSession(Session):
    """Runs a program in torch. Its first run is watched, to see how each output is made."""

    def __init__(self, path: Path, device: torch.device, in_channels: int | None, *, trusted: bool) -> None:
        content = read_weights(path)
        kind = program_kind(io.BytesIO(content))
        if not trusted:
            raise ModelError(
                f"it is a {kind} program, and loading that can run code; if you trust where it came from, "
                "add --trust-code (trust_code=True in Python)"
            )
        self.sha256, self.device = hashlib.sha256(content).hexdigest(), device
        self.runtime = f"{kind} in torch {torch.__version__}"
        self.endings, self.statistic = {}, Statistic.NONE
        try:
            with warnings.catch_warnings(action="ignore"):
                if kind == EXPORTED_PROGRAM:
                    self._program = _load_exported(content, device)
                else:
                    self._program = _load_script(content, device, in_channels)
        except Exception as error:  # a damaged archive can fail in almost any way
            if isinstance(error, ModelError) or is_out_of_memory(error):
                raise
            raise ModelError(
                f"torch {torch.__version__} cannot load this {kind} program "
                f"({' '.join(str(error).split()):.300}); copy it again, or export it with this release"
            ) from error
        shape, dtype = self._program.shape, self._program.dtype
        if dtype not in _TYPES or len(shape) not in (4, 5):
            raise ModelError(
                f"the model takes {dtype} of the shape {tuple(shape)}; export it for float or uint8 images, "
                "with a batch axis, a channel axis and two or three others"
            )
        super().__init__(shape, dtype, in_channels)
        self.longest_side = self._program.longest_side

    @torch.no_grad()
    def _execute(self, fed: Tensor, names: Sequence[str]) -> dict[str, Any]:
        fed = fed.to(self.device, copy=True)  # the program may write into its input
        outputs = _by_name(self._program.call(fed)) if self.endings else self._watched(fed)
        return {name: outputs[name] for name in names or outputs}

    def _watched(self, fed: Tensor) -> dict[str, Any]:
        buffers = list(self._program.module.buffers())
        before = [buffer.clone() for buffer in buffers]
        gpus = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(gpus), Provenance(str, self.device) as provenance:
            provenance.mark(fed, Origin(of_image=True))
            outputs = _by_name(self._program.call(fed))
        origins = {
            name: provenance.origin(part) for name, part in outputs.items() if isinstance(part, Tensor)
        }
        if any(origin.layers for origin in origins.values()):
            raise ModelError(f"the model is random, so its results could not be repeated; {TRAINING_MODE}")
        if not all(map(torch.equal, buffers, before)):
            raise ModelError(f"the model changes as it runs, as batch norm does in training; {TRAINING_MODE}")
        self.endings = {name: origins.get(name, Origin()).activation for name in outputs}
        self.statistic = max((origin.statistic for origin in origins.values()), default=Statistic.NONE)
        return outputs


def _by_name(output: Any) -> dict[str, Any]:
    """The parts of a nested output, by dotted name. Those of a tuple are named by their index."""
    parts = {}
    for key, part in (entries_of(output) or {"out": output}).items():
        if entries_of(part):
            parts.update({f"{key}.{name}": inner for name, inner in _by_name(part).items()})
        else:
            parts[str(key)] = part
    return parts


def _load_exported(content: bytes, device: torch.device) -> _Program:
    from torch.export.passes import move_to_device_pass

    program = move_to_device_pass(torch.export.load(io.BytesIO(content)), device)
    names = program.graph_signature.user_inputs
    inputs = [node.meta.get("val") for node in program.graph.nodes if node.name in names]
    if len(names) != 1 or not inputs or not isinstance(inputs[0], Tensor):
        raise ModelError(
            f"the model has {len(names)} inputs ({', '.join(map(str, names)):.200}), and only an image can "
            "be given; export it with the others as constants"
        )
    module = program.module()

    def call(images: Tensor) -> Any:
        arguments, keywords = program.call_spec.in_spec.unflatten([images])
        return module(*arguments, **keywords)

    shape: Sequence[Any] = inputs[0].shape
    free = [length.node.expr for length in shape[1:] if isinstance(length, torch.SymInt)]
    limits = [float(bounds.upper) for side, bounds in program.range_constraints.items() if side in free]
    longest = min(filter(math.isfinite, limits), default=None)
    return _Program(module, call, shape, inputs[0].dtype, None if longest is None else int(longest))


def _load_script(content: bytes, device: torch.device, in_channels: int | None) -> _Program:
    module = torch.jit.load(io.BytesIO(content), device).eval()

    def call(images: Tensor) -> Any:
        # The optimiser would compile anew for each size, and round the first passes otherwise.
        with torch.jit.optimized_execution(False):
            return module(images)

    if (example := _traced_example(content, device)) is not None:
        return _Program(module, call, _free_axes(call, example), example.dtype)
    # A frozen module keeps its weights as constants of its graph.
    constants = (node.output().toIValue() for node in module.graph.findAllNodes("prim::Constant"))
    weights = [*module.parameters(), *(each for each in constants if isinstance(each, Tensor))]
    kernels = [weight for weight in weights if weight.ndim in (4, 5) and weight.is_floating_point()]
    # One with a first axis of 1 is more likely a mean, or an embedding of positions.
    first = next((kernel for kernel in kernels if len(kernel) > 1), next(iter(kernels), None))
    if first is None:
        return _Program(module, call, (None, in_channels, None, None), torch.float32)
    return _Program(
        module, call, (None, in_channels or first.shape[1], *[None] * (first.ndim - 2)), first.dtype
    )


def _traced_example(content: bytes, device: torch.device) -> Tensor | None:
    """A blank input like the one that the module was traced with, if its file remembers that."""
    # Asked for the shapes of any other file, torch would print a warning that no filter catches.
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if not any(name.endswith("/traced_inputs.pkl") for name in archive.namelist()):
            return None
    with suppress(RuntimeError):
        restored = torch.jit.load(io.BytesIO(content), "cpu", _restore_shapes=True)
        kinds = [value.type() for value in restored.graph.inputs()][1:]
        if len(kinds) == 1 and isinstance(kinds[0], torch.TensorType) and kinds[0].sizes():
            return torch.zeros(kinds[0].sizes() or (), dtype=kinds[0].dtype(), device=device)
    return None


@torch.no_grad()
def _free_axes(call: Callable[[Tensor], Any], example: Tensor) -> list[int | None]:
    """Its shape, with None where other lengths work too. Tracing fixes a length without saying so."""

    def output_shapes(shape: Sequence[int]) -> list[torch.Size] | None:
        try:
            return [part.shape for part in tensors_in(call(example.new_zeros(shape)))]
        except (RuntimeError, torch.jit.Error):
            return None

    shape: list[Any] = list(example.shape)
    if len(shape) not in (4, 5):
        return shape
    traced = output_shapes(shape)
    if shape[0] == 1 or output_shapes([1, *shape[1:]]):
        shape[0] = None
    channel_axis = len(shape) - 1 if shape[-1] < shape[1] else 1
    sides = [axis for axis in range(1, len(shape)) if axis != channel_axis]
    other = list(example.shape)
    for axis in sides:
        other[axis] += 2 * USUAL_SIZE_MULTIPLE - other[axis] % USUAL_SIZE_MULTIPLE
    found = output_shapes(other)
    if traced and found and all(old != new for old, new in zip(traced, found, strict=True) if len(old) > 2):
        return [None if axis in sides else length for axis, length in enumerate(shape)]
    return shape
