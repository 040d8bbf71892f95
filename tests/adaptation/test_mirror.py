"""The agreement of labels with those of the mirror image."""

import pytest
import torch
from sklearn.metrics import normalized_mutual_info_score

from seg_uncertainty.adaptation.mirror import is_steadier, mirror_agreement
from seg_uncertainty.core.prediction import derive_prediction
from seg_uncertainty.inference.predictor import Predictor


class Of(Predictor):
    def __init__(self, logits):
        self.logits = logits

    def predict(self, images):
        return derive_prediction(self.logits(images).softmax(dim=1))


def crops(*shape):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(1, 3, *shape, generator=generator) for _ in range(3)]


@pytest.mark.parametrize("shape", [(8, 10), (4, 5, 6)])
def test_it_is_the_normalised_mutual_information(shape):
    def lopsided(images):
        return images + 0.5 * images.roll(1, dims=-1)

    images = torch.cat(crops(*shape))
    plain = lopsided(images).argmax(dim=1)
    mirrored = lopsided(images.flip(-1)).argmax(dim=1).flip(-1)
    expected = normalized_mutual_info_score(plain.flatten(), mirrored.flatten())
    assert mirror_agreement(Of(lopsided), crops(*shape)) == pytest.approx(expected)


def test_one_class_everywhere_is_no_agreement():
    assert mirror_agreement(Of(torch.zeros_like), crops(8, 8)) == 0


def test_classes_that_change_sides_agree():
    def by_side(images):
        logits = torch.zeros_like(images)
        logits[:, 1, :, 4:] = 1
        return logits

    assert mirror_agreement(Of(by_side), crops(8, 8)) == pytest.approx(1)


def test_only_a_clear_rise_to_a_fair_agreement_counts():
    assert is_steadier(0.5, 0.8)
    assert not is_steadier(0.8, 0.81)
    assert not is_steadier(0.0, 0.15)
