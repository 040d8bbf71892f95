"""A stand-in for a GPU: tensors say that they are on `cuda:0`, and the CPU does the arithmetic.

It raises where CUDA would, and counts what a GPU pays for. It shows placement and counts, never speed::

    def test_it(gpu):  # the fixture, which is `with StandIn() as gpu`
        with gpu.counting() as counts:
            torch.ones(3).cuda().sum().item()
        assert (counts.uploads, counts.launches, counts.syncs) == (1, 1, 2)

A tensor is on the device if its storage carries a mark, so views, parameters and gradients need no wrapper.
Threads that start inside the block see the device too. Triton kernels, streams and events do not run.
"""

import importlib.util
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

DEVICE = torch.device("cuda", 0)
_CPU = torch.device("cpu")
_PLACE = {  # a property's value on the device
    Tensor.device.__get__: DEVICE,
    Tensor.is_cuda.__get__: True,
    Tensor.is_cpu.__get__: False,
    Tensor.get_device: 0,
}
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
# The host must wait for these, to learn a value or the size of their result.
_WAIT = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"}
_WAIT |= {"bincount", "_unique2", "unique_dim", "unique_consecutive"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_NO_KERNEL |= {"set_", "resize_", "_local_scalar_dense", "item"}


@dataclass
class Counts:
    uploads: int = 0
    uploaded_bytes: int = 0
    launches: int = 0  # operators that compute on the device; one may be several kernels on a real GPU
    syncs: int = 0  # downloads, blocking uploads, and operators whose result the host needs
    largest: int = 0  # the elements of the largest tensor made
    launched: Counter = field(default_factory=Counter)  # by operator
    waited: Counter = field(default_factory=Counter)  # by cause


class StandIn:
    """`free_bytes` is what the device reports. With `tf32`, convolutions round where torch's flags allow."""

    def __init__(self, free_bytes=2**33, tf32=False):
        self.free_bytes, self.tf32 = free_bytes, tf32
        self.generator = torch.Generator().manual_seed(0)
        self._open = []

    @contextmanager
    def counting(self):
        counts = Counts()
        self._open = [*self._open, counts]
        try:
            yield counts
        finally:
            self._open = [other for other in self._open if other is not counts]

    def wait(self, cause):
        for counts in self._open:
            counts.syncs += 1
            counts.waited[cause] += 1

    def launch(self, name, results):
        for counts in self._open:
            counts.launches += 1
            counts.launched[name] += 1
            counts.largest = max([counts.largest, *(tensor.numel() for tensor in results)])

    def transfer(self, tensor, *, up, blocking=True):
        for counts in self._open if up else ():
            counts.uploads += 1
            counts.uploaded_bytes += tensor.nbytes
        if blocking:
            self.wait("upload" if up else "download")

    def __enter__(self):
        with ExitStack() as stack:
            for owner, name, value in self._patches():
                stack.enter_context(mock.patch.object(owner, name, value))
            stack.enter_context(self._modes())
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._stack.close()

    @contextmanager
    def _modes(self):
        operators = _Operators(self)
        with _Calls(self, operators), operators:
            yield

    def _patches(self):
        cuda = {
            "is_available": lambda: True,
            "device_count": lambda: 1,
            "current_device": lambda: 0,
            "set_device": lambda device: None,
            "device": type("device", (nullcontext,), {}),
            "get_device_name": lambda device=None: "Stand-in GPU",
            "get_device_capability": lambda device=None: (9, 0),
            "is_bf16_supported": lambda *_, **__: True,
            "is_current_stream_capturing": lambda: False,
            "mem_get_info": lambda device=None: (self.free_bytes, self.free_bytes),
            "memory_reserved": lambda device=None: 0,
            "memory_allocated": lambda device=None: 0,
            "synchronize": lambda device=None: self.wait("synchronize"),
            "default_generators": (self.generator,),
            "get_rng_state": lambda device=None: self.generator.get_state(),
            "set_rng_state": lambda state, device=None: self.generator.set_state(state),
            "manual_seed": self.generator.manual_seed,
            "manual_seed_all": self.generator.manual_seed,
        }
        yield from ((torch.cuda, name, value) for name, value in cuda.items())
        # Optimisers ask whether a CUDA graph is being captured.
        yield torch.accelerator, "current_stream", lambda device=None: SimpleNamespace(is_capturing=bool)

        # CUDA's autocast is played by the CPU's.
        start, enabled, dtype = torch.autocast.__init__, torch.is_autocast_enabled, torch.get_autocast_dtype
        yield torch.autocast, "__init__", lambda it, device_type, *a, **k: start(it, "cpu", *a, **k)
        yield torch, "is_autocast_enabled", lambda device_type=None: enabled("cpu")
        yield torch, "get_autocast_dtype", lambda device_type: dtype("cpu")

        # Modes belong to a thread.
        bootstrap = threading.Thread._bootstrap_inner

        def with_modes(thread):
            with self._modes():
                bootstrap(thread)

        yield threading.Thread, "_bootstrap_inner", with_modes

        if importlib.util.find_spec("triton"):
            from triton.runtime.jit import KernelInterface

            yield KernelInterface, "__getitem__", _no_triton


def _no_triton(kernel, grid):
    raise RuntimeError("Triton cannot launch on the stand-in GPU")


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    return [t for item in value for t in _tensors(item)] if isinstance(value, list | tuple) else []


def _marked(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor):
            return False
        return hasattr(tensor.untyped_storage(), "on_standin")


def _mark(value):
    with torch._C.DisableTorchFunction():
        for tensor in _tensors(value):
            tensor.untyped_storage().on_standin = True
    return value


def _is_gpu(device):
    device = DEVICE if device == 0 else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError("CUDA error: invalid device ordinal")
    return device.type == "cuda"


class _Calls(TorchFunctionMode):
    """Answers where a tensor is, and takes `cuda` out of each call before torch can see it."""

    def __init__(self, gpu, operators):
        super().__init__()
        self._gpu, self._operators = gpu, operators

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if not all(issubclass(kind, Tensor) for kind in types) or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        here = any(map(_marked, _tensors((args, kwargs))))
        if here and func in _PLACE:
            return _PLACE[func]
        if here and func in (Tensor.numpy, Tensor.__array__):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if here and func in (Tensor.tolist, Tensor.__repr__):
            return func(self._move(args[0], False))
        if func is Tensor.pin_memory:
            if here:
                raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
            return args[0].clone()
        if func in (Tensor.cpu, Tensor.cuda):
            return self._to(args[0], DEVICE if func is Tensor.cuda else _CPU, **kwargs)
        if func is Tensor.to:
            return self._to(*args, **kwargs)
        if func is Tensor.type_as:
            return self._to(*args)

        kwargs.pop("pin_memory", None)
        wanted = kwargs.get("device")
        there = here if wanted is None else _is_gpu(wanted)
        if there and wanted is not None:
            kwargs["device"] = _CPU
        if func in _FROM_DATA:
            with self._operators.placing(None):
                made = func(*args, **kwargs)
                if isinstance(args[-1], Tensor) and _marked(args[-1]):
                    _mark(made)
            return self._move(made, there)
        with self._operators.placing(there, forced=wanted is not None):
            return func(*args, **kwargs)

    def _to(self, tensor, *args, copy=False, device=None, **kwargs):
        args = args if device is None else (device, *args)
        device, dtype, non_blocking, layout = torch._C._nn._parse_to(*args, **kwargs)
        like = _tensors(args)
        there = _marked(like[0] if like else tensor) if like or device is None else _is_gpu(device)
        if device is not None and device.type == "meta":
            return tensor.to(device, dtype)
        moved = self._move(tensor, there, blocking=not non_blocking)
        with self._operators.placing(there):
            return moved.to(dtype or moved.dtype, copy=copy, memory_format=layout or torch.preserve_format)

    def _move(self, tensor, there, blocking=True):
        if _marked(tensor) == there:
            return tensor
        self._gpu.transfer(tensor, up=there, blocking=blocking)
        with self._operators.placing(None):
            return _mark(tensor.clone()) if there else tensor.clone()


class _Operators(TorchDispatchMode):
    """Passes the mark from inputs to results, refuses a mix, and counts."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self._there, self._forced = gpu, False, False

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    @contextmanager
    def placing(self, there, forced=False):
        """Where tensors made from nothing go or, if `forced`, all results. None turns this mode off."""
        before, (self._there, self._forced) = (self._there, self._forced), (there, forced)
        try:
            yield
        finally:
            self._there, self._forced = before

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if self._there is None:
            return func(*args, **kwargs)
        inputs = _tensors((args, kwargs))
        on_host = [tensor for tensor in inputs if not _marked(tensor)]
        there = len(on_host) < len(inputs) if inputs and not self._forced else self._there
        if not there:
            return func(*args, **kwargs)
        if name == "copy_" and on_host:
            self._gpu.transfer(args[1], up=_marked(args[0]), blocking=not any(args[2:]))
            return func(*args, **kwargs)
        if not self._forced:
            self._check(func, name, args, on_host)
        if name in _WAIT:
            self._gpu.wait(name)
        if name == "convolution" and self._gpu.tf32 and torch.backends.cudnn.conv.fp32_precision == "tf32":
            args = (*map(_to_tf32, args[:2]), *args[2:])
        with self._own_generator() if torch.Tag.nondeterministic_seeded in func.tags else nullcontext():
            result = _mark(func(*args, **kwargs))
        if not (func.is_view or name in _NO_KERNEL or torch.Tag.inplace_view in func.tags):
            self._gpu.launch(name, _tensors(result))
        return result

    def _check(self, func, name, args, on_host):
        if func.namespace == "mkldnn":
            raise NotImplementedError(f"Could not run '{func}' with arguments from the 'CUDA' backend")
        if name == "bincount" and _tensors(args[1:]) and torch.are_deterministic_algorithms_enabled():
            raise RuntimeError("_bincount_cuda does not have a deterministic implementation")
        if name in _INDEXING and _marked(args[0]):
            for index in _tensors(args[1]):
                if not _marked(index):
                    self._gpu.transfer(index, up=True)
                    on_host = [tensor for tensor in on_host if tensor is not index]
                elif index.dtype == torch.bool and (name == "index" or args[2].numel() > 1):
                    self._gpu.wait("boolean index")
        # A tensor without axes may stay on the host, as a number does, unless it is written to.
        written = args[0] if func._schema.is_mutable else None
        if any(tensor.ndim or tensor is written for tensor in on_host):
            raise RuntimeError(
                "Expected all tensors to be on the same device, "
                f"but found at least two devices, cuda:0 and cpu! (in {func})"
            )

    @contextmanager
    def _own_generator(self):
        host = torch.get_rng_state()
        torch.set_rng_state(self._gpu.generator.get_state())
        try:
            yield
        finally:
            self._gpu.generator.set_state(torch.get_rng_state())
            torch.set_rng_state(host)


def _to_tf32(tensor):
    """Rounded to 10 bits of mantissa."""
    if tensor.dtype != torch.float32:
        return tensor
    return ((tensor.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)
