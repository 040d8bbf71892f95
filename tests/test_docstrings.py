"""Each public name has an example in its docstring, and the example is true.

An example may assume `su`, `torch`, a tiny two-class `network` with dropout, and a current folder with
`images/`, `masks/` and a checkpoint folder `run` of the classes sky and road. That of `adapt` also
has a tiny `encoder`.
"""

import doctest
import shutil
import warnings

import pytest
import torch
from torch import nn

import seg_uncertainty as su
from tests.second_opinion.encoders import tiny_encoder
from tests.training.toy import write_pairs


@pytest.fixture(scope="module")
def users_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    write_pairs(folder, shape=(16, 16), classes=2)
    model = su.create_model("segnet-basic", num_classes=2)
    su.save_checkpoint(model, folder / "run/model.safetensors", classes=["sky", "road"], normalization="unit")
    return folder


class Checker(doctest.OutputChecker):
    """Compares the last line only: before it come the lines that a command prints."""

    def check_output(self, want, got, flags):
        return not want or super().check_output(want, got.splitlines(keepends=True)[-1] if got else "", flags)


SLOW = ("adapt", "export")
NAMES = [name for name in su.__all__ if name not in ("__version__", *SLOW)]


@pytest.mark.parametrize("name", [*NAMES, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_the_examples_of_a_public_name_run(name, users_files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(users_files, tmp_path / "here"))
    if name == "adapt":
        tiny_encoder("encoder")
    tests = {test.name: test for test in doctest.DocTestFinder().find(getattr(su, name), name, globs={})}
    assert name in tests and tests[name].examples, f"the docstring of {name} needs an example"
    for test in tests.values():
        torch.manual_seed(0)
        network = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.ReLU(), nn.Dropout(0.2), nn.Conv2d(4, 2, 1))
        test.globs |= {"su": su, "torch": torch, "network": network}
        report = []
        with warnings.catch_warnings():
            result = doctest.DocTestRunner(Checker(), False, doctest.ELLIPSIS).run(test, out=report.append)
        assert not result.failed, "".join(report)
