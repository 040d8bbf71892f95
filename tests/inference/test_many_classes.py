"""Tiles that the number of classes calls for."""

import torch

from seg_uncertainty.inference import tiled as layout
from tests.sampling.support import evaluator, images, small_net


def test_an_input_is_tiled_once_its_classes_are_too_many(monkeypatch):
    monkeypatch.setattr(layout, "AUTO_TILE_VALUES", 80 * 80 * 5)
    monkeypatch.setattr(layout, "_TILE_VALUES", 64 * 64 * 6)
    for classes, tile in ((5, 80), (6, 64)):
        model, image = small_net(classes=classes), images(size=(80, 80))
        found, expected = (evaluator(model, tile=each).predict(image) for each in (None, tile))
        assert torch.equal(found.variance, expected.variance)
