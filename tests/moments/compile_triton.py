"""Compile each Triton launch for an H100 in place of running it. It needs a process without the interpreter.

Prints a line for each launch: the kernel, and its PTX's loads of 16 bytes.
"""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from seg_uncertainty.moments import triton_kernels
from seg_uncertainty.sampling import masks_triton
from seg_uncertainty.sampling.masks import DropoutMasks


def compile_only(kernel, programs, device, *arguments):
    ptx = kernel.warmup(*arguments, grid=(programs,), enable_fp_fusion=False).asm["ptx"]
    assert ".target sm_90" in ptx
    print(kernel.__name__, ptx.count("ld.global.v4"))


def main():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    triton_kernels.launch = masks_triton.launch = compile_only
    # Triton compiles anew for a size of 1, a multiple of 16, and one that needs 64 bits.
    for pixels in (4096, 1, 2**31 + 1):
        samples = torch.empty(2, 1, 3, pixels, device="meta")
        state = samples[0, 0], samples[0, 0], samples[0, 0, 0]
        triton_kernels.variance(samples, samples[0, :, 0])
        triton_kernels.accumulate(samples[:, 0], 0, *state)
        for dtype, strata in ((torch.float32, None), (torch.bfloat16, 2), (torch.float16, None)):
            masks = DropoutMasks.draw(("layer",), 0.5, range(2), strata)
            masks_triton.scale_kept(masks, samples.to(dtype).movedim(2, -1), 2.0)


if __name__ == "__main__":
    main()
