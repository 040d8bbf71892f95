import importlib.util
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

# tests/data/formats also runs where only the reading libraries are installed.
torch = importlib.import_module("torch") if importlib.util.find_spec("torch") else None

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# Triton reads this as it decorates a kernel. With a GPU, the same tests run on that.
if torch and not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# For the tests that import ONNX Runtime before the package does.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

DATA = Path(os.environ.get("SEG_UNCERTAINTY_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("realdata") and not DATA.is_dir():
        pytest.skip("needs the public data sets; set SEG_UNCERTAINTY_DATA to their folder")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")


@pytest.fixture(autouse=True)
def seeded():
    """A network's first weights do not depend on which tests ran before."""
    if torch:
        torch.default_generator.manual_seed(0)


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, for tests marked `realdata`."""
    return DATA


@pytest.fixture(params=["einsum", "numba", "triton", pytest.param("einsum on cuda", marks=pytest.mark.cuda)])
def backend(request):
    """A backend's name, and the device to give it tensors on."""
    name = request.param.split()[0]
    if name == "triton" and not importlib.util.find_spec("triton"):
        pytest.skip("needs Triton")
    on_gpu = "cuda" in request.param or (name == "triton" and os.environ.get("TRITON_INTERPRET") != "1")
    return name, torch.device("cuda" if on_gpu else "cpu")


@pytest.fixture
def gpu():
    """A stand-in for a GPU, as `cuda:0`. Beside a real one, the two would share what is cached by device."""
    from tests.gpu.standin import StandIn

    if torch.cuda.is_available():
        pytest.skip("there is a real GPU")
    with StandIn() as standin:
        yield standin
