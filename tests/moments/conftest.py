import importlib.util
import os

import pytest
import torch

# Triton reads this as it decorates a kernel. With a GPU, the same tests run on that.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


@pytest.fixture(params=["einsum", "numba", "triton", pytest.param("einsum on cuda", marks=pytest.mark.cuda)])
def backend(request):
    """A backend's name, and the device to give it tensors on."""
    name = request.param.split()[0]
    if name == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    on_gpu = "cuda" in request.param or (name == "triton" and os.environ.get("TRITON_INTERPRET") != "1")
    return name, torch.device("cuda" if on_gpu else "cpu")
