"""Plans and batches are checked in full float32, and the user's settings survive."""

import dataclasses
import subprocess
import sys

import pytest
import torch
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.sampling.plan import passes
from tests.sampling import support
from tests.sampling.support import conv, images, sampled, small_net


@pytest.mark.slow
@pytest.mark.filterwarnings("error:the network cannot be captured")
def test_segnet_keeps_its_plan_and_its_batches_under_tf32(gpu):
    gpu.tf32 = True
    torch.manual_seed(0)
    model = su.create_model("segnet-basic", num_classes=5)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model(images(2, (64, 64)))
    predictor = sampled(model, device="cuda")
    assert predictor.batch_size(images(size=(64, 64))) > 1
    assert predictor.networks[0].planner.batches
    assert torch.backends.cudnn.allow_tf32


def test_a_plan_that_is_wrong_by_a_thousandth_is_refused(gpu, monkeypatch):
    def wrong_fold(*arguments):
        kernel = fold(*arguments)
        return dataclasses.replace(kernel, weight=kernel.weight * 1.001, bias=kernel.bias * 1.001)

    gpu.tf32, fold = True, passes._fold
    model = small_net().extend([support.batch_norm(3), conv(3, 3)])
    predictor = sampled(model, device="cuda")
    predictor.predict(images())
    assert predictor.record()["members"][0]["runs_in"] == "graph plan"
    monkeypatch.setattr(passes, "_fold", wrong_fold)
    with pytest.warns(su.SegUncertaintyWarning, match="does not reproduce"):
        sampled(model, device="cuda").predict(images())


SETTINGS = """
import torch
from seg_uncertainty.core.hardware import without_tf32
b = torch.backends

def state():
    found = [part.fp32_precision for part in (b, b.cudnn, b.cudnn.conv, b.cudnn.rnn, b.cuda.matmul)]
    for old in (b.cudnn, b.cuda.matmul):
        try:
            found.append(old.allow_tf32)
        except RuntimeError:
            found.append("mixed")
    return found

def inherited():
    before, b.fp32_precision = b.fp32_precision, "ieee"
    found, b.fp32_precision = state(), before
    return found

for change in [
    "pass",
    "b.fp32_precision = 'tf32'",
    "b.fp32_precision = 'none'; b.cuda.matmul.allow_tf32 = True",
    "b.cudnn.allow_tf32 = False; torch.set_float32_matmul_precision('medium')",
    "b.cudnn.fp32_precision = 'tf32'",
    "b.cudnn.conv.fp32_precision = 'tf32'; b.cudnn.rnn.fp32_precision = 'ieee'",
]:
    exec(change)
    before = state(), inherited()
    with without_tf32(torch.device("cuda")):
        assert state()[2:5] == ["ieee"] * 3, change
    assert (state(), inherited()) == before, change
"""


@pytest.mark.slow
def test_both_kinds_of_setting_come_back():
    """In a process of its own, because torch has no way back to a setting that was never given."""
    result = subprocess.run([sys.executable, "-c", SETTINGS], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
