import shutil

import pytest

from tests.promises.examples import STORED


@pytest.fixture(params=sorted(path.name for path in STORED.iterdir() if path.is_dir()))
def stored(request, tmp_path, monkeypatch):
    """A copy of one release's examples, as the current folder."""
    folder = shutil.copytree(STORED / request.param, tmp_path / "stored")
    shutil.unpack_archive(folder / "results.zip", folder)
    monkeypatch.chdir(folder)
    return folder
