import shutil
import tarfile

import pytest

from seg_uncertainty.metrics.metric import ScoredBatch
from tests.promises.examples import RELEASES, STORED

pytest.register_assert_rewrite("tests.promises.compare")


@pytest.fixture(params=RELEASES)
def stored(request, tmp_path, monkeypatch):
    """A copy of one release's examples, as the current folder."""
    folder = shutil.copytree(STORED / request.param, tmp_path / "stored")
    shutil.unpack_archive(folder / "results.zip", folder)
    with tarfile.open(STORED / f"{request.param}-runs" / "runs.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    monkeypatch.chdir(folder)
    if request.param == "0.1.0":
        # It tied the pixels whose confidence rounds to 1, which are up to a fifth of an example. That
        # correction is undone, so that all else is held to rounding.
        monkeypatch.setattr(ScoredBatch, "other_classes", lambda batch, score: 1 - batch.scores[score])
    return folder
