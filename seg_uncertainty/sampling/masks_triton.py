"""`DropoutMasks.scale_kept` as one CUDA kernel, with the CPU's bits: the mask is never stored."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from seg_uncertainty.moments.triton_kernels import launch
from seg_uncertainty.sampling.masks import MULTIPLIERS, DropoutMasks

_BLOCK = 1024


def scale_kept(masks: DropoutMasks, values: Tensor, scale: float) -> Tensor:
    """Rows may be any distance apart, also 0. The kernel walks each one in the order of its memory."""
    # The units of a contiguous image are numbered with the channels last, but lie in a plane for each.
    row = values[0]
    planar = not row.is_contiguous() and row.movedim(-1, 0).is_contiguous()
    planes = values.shape[-1] if planar else 1
    source = values.movedim(-1, 1) if planar else values
    if not source[0].is_contiguous():
        source = source.contiguous()
    result = source.new_empty(source.shape)

    thresholds = np.full((len(values), 1), masks.threshold, np.uint32)
    table = np.concatenate([masks.keys, thresholds, masks.turns], axis=1).view(np.int32)
    uploaded = torch.from_numpy(table).to(values.device, non_blocking=True)
    length = row.numel() // planes
    sizes = source.stride(0), planes, length, masks.turns.shape[1], *MULTIPLIERS, _BLOCK
    programs = len(values) * planes * triton.cdiv(length, _BLOCK)
    launch(_scale_kept, programs, values.device, source, result, uploaded, float(scale), *sizes)
    return result.movedim(1, -1) if planar else result


def trial(device: torch.device, dtype: torch.dtype) -> None:
    """Raise unless the kernel gives torch's values on `device`, in both layouts and both kinds of draws."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, 3, 1200, generator=generator, dtype=dtype, device="cpu").to(device)
    for layout, strata in ((values, None), (values.movedim(1, -1), 3)):
        masks = DropoutMasks.draw(("trial",), 0.3, range(2), strata)
        expected = (layout * masks.kept(layout.shape[1:], device)).mul_(1 / 0.7)
        if not torch.equal(scale_kept(masks, layout, 1 / 0.7), expected):
            raise ArithmeticError("the kernel differs from torch")


@triton.jit(do_not_specialize=["planes"])
def _scale_kept(
    source: tl.tensor,
    result: tl.tensor,
    table: tl.tensor,
    scale: tl.tensor,
    row_stride: tl.tensor,
    planes: tl.tensor,
    length: tl.tensor,
    ORDERS: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    THIRD: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of `table` holds two keys, the threshold and ORDERS turns. Offsets are int64, hashes uint32."""
    blocks = (length - 1) // BLOCK + 1
    line = tl.program_id(0) // blocks
    row, plane = (line // planes).to(tl.int64), (line % planes).to(tl.int64)
    place = (tl.program_id(0) % blocks).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < length
    values = tl.load(source + row * row_stride + plane * length + place, mask=inside, other=0.0)

    words = table + row * (3 + ORDERS)
    h = place.to(tl.uint32) * planes.to(tl.uint32) + (plane.to(tl.uint32) + tl.load(words).to(tl.uint32))
    h = (h ^ (h >> 16)) * FIRST + tl.load(words + 1).to(tl.uint32)
    h = (h ^ (h >> 16)) * SECOND
    h = (h ^ (h >> 16)) * THIRD
    h ^= h >> 16
    if ORDERS:
        h += tl.load(words + 3 + (h & (ORDERS - 1)).to(tl.int32)).to(tl.uint32)
    factor = tl.where(h >= tl.load(words + 2).to(tl.uint32), scale, 0.0)

    if values.dtype == tl.bfloat16:
        # Converted by hand, to nearest and ties to even, because the interpreter's cast would truncate.
        wide = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True) * factor
        bits = wide.to(tl.uint32, bitcast=True)
        bits = tl.where(wide == wide, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        scaled = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        scaled = (values.to(tl.float32) * factor).to(values.dtype)
    tl.store(result + line.to(tl.int64) * length + place, scaled, mask=inside)
