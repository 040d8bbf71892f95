import os
import shutil
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

DATA = Path(os.environ.get("SEG_UNCERTAINTY_DATA", Path(__file__).resolve().parents[2] / "shared" / "data"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
    if item.get_closest_marker("realdata") and not DATA.is_dir():
        pytest.skip("needs the public data sets; set SEG_UNCERTAINTY_DATA to their folder")
    if item.get_closest_marker("browser") and not shutil.which("chromium"):
        pytest.skip("needs chromium on the PATH")


@pytest.fixture(scope="session")
def data():
    """The folder of public data sets, for tests marked `realdata`."""
    return DATA
