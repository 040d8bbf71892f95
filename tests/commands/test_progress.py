import errno
import io
import sys
from pathlib import Path

import pytest
import torch

from seg_uncertainty.core.console import progress_bar
from seg_uncertainty.core.errors import InputError, ModelError
from seg_uncertainty.core.prediction import Block
from seg_uncertainty.data.items import Item
from seg_uncertainty.pipeline import progress as module
from seg_uncertainty.pipeline.progress import Progress

ITEM = Item("a", Path("in/a.png"))


def half_an_image(progress):
    list(progress.follow([Block((slice(0, 5), slice(0, 10)), None)], (10, 10)))
    progress.close()


def test_a_log_gets_plain_lines_and_a_short_run_none(monkeypatch, capsys):
    half_an_image(Progress("sampling", 2))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(module, "_LOG_SECONDS", 0)
    half_an_image(Progress("sampling", 2))
    printed = capsys.readouterr().err
    assert "\r" not in printed and printed.splitlines()[-1].startswith("sampling: 0.5 of 2 images")


def test_a_terminal_gets_a_bar(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    half_an_image(Progress("sampling", 2))
    assert "0.0/2 images" in capsys.readouterr().err


def test_a_notebook_gets_a_bar_too(monkeypatch):
    cell = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", cell)
    half_an_image(Progress("sampling", 2))
    assert list(progress_bar([1], desc="training")) == [1]
    assert "0.0/2 images" in cell.getvalue() and "training" in cell.getvalue()


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (InputError("in/a.png is cut short"), "in/a.png is cut short"),
        (ModelError("the network needs 224×224"), "in/a.png: the network needs 224×224"),
        (torch.OutOfMemoryError("CUDA out of memory"), "in/a.png: out of memory; lower --memory-budget"),
        (OSError(errno.ENAMETOOLONG, "File name too long"), "in/a.png: File name too long"),
    ],
)
def test_a_fault_of_one_image_is_recorded_with_its_name(error, reason):
    progress = Progress("sampling", 1)
    with progress.guard(ITEM):
        raise error
    assert progress.failed["a"].startswith(reason)


@pytest.mark.parametrize("error", [OSError(errno.EACCES, "Permission denied"), RuntimeError("device lost")])
def test_any_other_fault_ends_the_run(error):
    with pytest.raises(type(error)), Progress("sampling", 1).guard(ITEM):
        raise error
