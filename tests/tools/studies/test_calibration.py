"""python -m tools.studies calibration, on made-up scenes whose class is a noisy brightness."""

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.inference.sampled import SampledPredictor
from tools.studies import calibration as tool


def save(pixels, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)


@pytest.mark.slow
def test_the_figures_on_exchangeable_scenes(tmp_path):
    generator = np.random.default_rng(0)
    for split, count in (("val", 80), ("test", 100)):
        for index in range(count):
            mask = generator.integers(0, 2, (4, 4)).repeat(8, axis=0).repeat(8, axis=1)
            save(generator.normal(100 + 55 * mask, 30), tmp_path / f"camvid/{split}/{index}.png")
            mask[0] = 11
            save(mask, tmp_path / f"camvid/{split}annot/{index}.png")
    for name, pattern in tool.FOREIGN.items():
        save(np.full((40, 30), 250), tmp_path / name / pattern.replace("*", "x"))
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.Dropout(0.2), nn.Conv2d(16, 2, 1, bias=False))
    with torch.no_grad():
        model[0].weight.fill_(1)
        model[0].bias.fill_(-1.5)
        model[2].weight.copy_(torch.tensor([-0.2, 0.2]).view(2, 1, 1, 1))
    su.save_checkpoint(model, tmp_path / "model.safetensors", classes=2, normalization="unit")
    checkpoint = su.load_checkpoint(tmp_path / "model.safetensors", model=model)

    figures = tool.measure(checkpoint, tmp_path, SampledPredictor(model, SamplingOptions(samples=4)), 0, None)

    # Two normal distributions 55 apart with a deviation of 30 are told apart with probability Φ(55 / 60).
    assert figures["pixel_accuracy"] == pytest.approx(0.82, abs=0.01)
    detection, sets = figures["error_detection"], figures["label_sets"]
    assert detection["error_probability"]["ap"] > detection["single_pass"]["ap"] + 0.2
    assert max(figures["against_scikit_learn"]["largest_gap"].values()) < 0.002
    assert sets["halvings"]["mean_risk"] == pytest.approx((0.05 * 51 - 1) / 50, abs=0.002)
    assert sets["halvings"]["mean_size"] == pytest.approx(sets["validation_to_test"]["mean_size"], abs=0.1)
    assert figures["image_score"]["all"] | {"mean_variance_auroc": None} == {
        "images": 4,
        "auroc": 1,
        "flagged": 4,
        "mean_variance_auroc": None,
    }
