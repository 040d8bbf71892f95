"""Class weights leave the areas of a finished network as they are in the masks."""

import numpy as np
import pytest
import torch
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.training.class_bias import PixelRows, matching_offsets
from seg_uncertainty.training.history import History
from seg_uncertainty.training.train import train_network
from tests.training import toy


def plain(num_classes):
    return nn.Sequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, num_classes, 1))


def one_logit():
    return plain(1)


def with_sigmoid():
    return plain(1).append(nn.Sigmoid())


def without_last_bias():
    return nn.Sequential(nn.Conv2d(1, 4, 1), nn.Conv2d(4, 2, 1, bias=False))


def two_outputs():
    return plain(2)


@pytest.fixture(autouse=True)
def no_curve(monkeypatch):
    monkeypatch.setattr(History, "write_curve", lambda *_: None)


def noisy_pair(seed):
    """A twentieth of the pixels is brighter, by three times the noise."""
    rng = np.random.default_rng(seed)
    mask = (rng.random((192, 192)) < 0.05).astype(np.uint8)
    return rng.normal(90 + 45.0 * mask, 15).clip(0, 255).astype(np.uint8), mask


def area_and_dice(folder, name, **changes):
    """Of a trained network, on a picture that it has not seen."""
    toy.save_pair(folder, "a", *noisy_pair(0))
    still = {"scale": (1, 1), "brightness": 0, "dropout": 0.0, "crop": (32,), "steps": 80}
    still |= {"learning_rate": 0.1, "model_factory": f"{__name__}:{name}", "overwrite": True}
    train_network(toy.settings(folder, classes="2", class_weights="median-frequency", **still | changes))
    checkpoint = su.load_checkpoint(folder / "run", globals()[name]())
    image, mask = noisy_pair(1)
    evaluator = su.EpistemicEvaluator(checkpoint.model, one_pass=True, backend="einsum")
    labels = evaluator.predict(checkpoint.preprocess(image)).labels[0].numpy()
    return labels.sum() / mask.sum(), 2 * (labels * mask).sum() / (labels.sum() + mask.sum())


def test_the_area_is_right_and_dice_is_no_worse(tmp_path):
    skewed_area, skewed_dice = area_and_dice(tmp_path, "two_outputs", match_areas=False)
    area, dice = area_and_dice(tmp_path, "two_outputs")
    assert skewed_area > 1.8
    assert area == pytest.approx(1, abs=0.08) and dice > skewed_dice


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("one_logit", {}),
        ("with_sigmoid", {}),
        ("two_outputs", {"noise_head": True}),
        ("two_outputs", {"method": "bayes-by-backprop"}),
    ],
)
def test_every_form_of_output_is_corrected(tmp_path, name, changes):
    assert area_and_dice(tmp_path, name, **changes)[0] == pytest.approx(1, abs=0.08)


def test_a_network_without_a_last_bias_is_corrected_in_its_loss(tmp_path):
    assert area_and_dice(tmp_path, "without_last_bias")[0] == pytest.approx(1, abs=0.2)


def test_offsets_undo_a_known_skew_of_several_classes():
    generator = torch.Generator().manual_seed(0)
    truth = torch.multinomial(torch.tensor([0.9, 0.09, 0.01, 0]), 200_000, True, generator=generator)
    logits = 4 * torch.eye(4)[truth] + torch.randn(len(truth), 4, generator=generator)
    logits += torch.tensor([0, 1.0, 2.0, -9.0])
    rows = PixelRows.drawn(logits.T[None], truth[None], 30_000, generator)
    offsets = matching_offsets(rows, limit=9)
    assert len(rows.truth) < 31_000 and offsets[0] == offsets[3] == 0
    found = (logits + offsets).argmax(dim=1).bincount() / truth.bincount()
    assert found.tolist() == pytest.approx([1, 1, 1], abs=0.05)
    assert matching_offsets(rows, limit=0.5).abs().max() == 0.5


def test_labels_that_are_right_stay_so():
    truth = torch.tensor([0] * 9 + [1])
    rows = PixelRows(3 * torch.eye(2)[truth], truth, torch.ones(10).double())
    assert not matching_offsets(rows, limit=9).any()
