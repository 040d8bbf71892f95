"""Noticing that weights have changed, also through `.data` or NumPy, which leave no trace but the values."""

from collections.abc import Iterable, Iterator
from functools import cache
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from seg_uncertainty.moments.backends import SMALL, load

_ROW = 2**11
_WORDS_AT_ONCE = 2**23


def fingerprint(tensors: Iterable[tuple[str, Tensor]]) -> object:
    """A value that changes with any name, shape or bit. Each tensor is read once, on its own device.

    The bits are multiplied by random keys and summed, so a change goes unseen with a chance near 2⁻³¹.
    It is no defence against a change that was made to collide.
    """
    forms: list[object] = []
    words: dict[torch.device, list[Tensor]] = {}
    for name, tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_quantized:
            return object()  # equal to nothing, so these always count as changed
        forms.append((name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device))
        if tensor.numel():
            words.setdefault(tensor.device, []).append(_words(tensor.detach()))
    return forms, [_sums(parts, device) for device, parts in words.items()]


def _words(tensor: Tensor) -> Tensor:
    """Its bits as flat int32, in the order of its memory."""
    if not tensor.is_contiguous():
        tensor = tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).contiguous()
    # Unlike `view`, this also gives a single element the stride that a change of dtype needs.
    flat = tensor.as_strided([tensor.numel()], [1])
    size = tensor.element_size()
    aligned = flat.nbytes % 4 == 0 and flat.storage_offset() * size % 4 == 0
    return flat.view(torch.int32) if aligned else flat.view(torch.uint8).int()


def _sums(parts: list[Tensor], device: torch.device) -> list[int]:
    if device.type == "cpu" and sum(part.numel() for part in parts) >= SMALL:
        kernels = load("seg_uncertainty.sampling.fingerprint_numba")
        if isinstance(kernels, ModuleType):
            keys = _keys(device).numpy().astype("uint32")
            return [kernels.checksum(part.numpy().view("uint32"), keys) for part in parts]
    rows = (F.pad(run, (0, -len(run) % _ROW)).view(-1, _ROW) for run in _runs(parts))
    return torch.cat([(some * _keys(device)).sum(dim=1) for some in rows]).tolist()


def _runs(parts: list[Tensor]) -> Iterator[Tensor]:
    """Joined, so that a GPU gets few launches, and in pieces, so that it needs little memory."""
    run: list[Tensor] = []
    size = 0
    for piece in (piece for part in parts for piece in part.split(_WORDS_AT_ONCE)):
        if size + len(piece) > _WORDS_AT_ONCE:
            yield torch.cat(run)
            run, size = [], 0
        run.append(piece)
        size += len(piece)
    yield torch.cat(run)


@cache
def _keys(device: torch.device) -> Tensor:
    """Odd, of 32 bits, as int64."""
    generator = torch.Generator().manual_seed(0)
    keys = torch.randint(2**32, (_ROW,), generator=generator, device="cpu")
    return (keys | 1).to(device)
