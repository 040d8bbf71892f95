"""Ensembles and flips, alone and with dropout."""

import pytest
import torch
from torch import nn

import seg_uncertainty as su
from tests.sampling.support import assert_reduces, conv, evaluator, images, samples_of, small_net


def fixed(seed=0, classes=3):
    return small_net(nn.Identity(), classes, seed)


def test_an_ensemble_of_fixed_networks_gives_their_variance():
    members, inputs = [fixed(seed) for seed in range(3)], images(2)
    expected = torch.stack([member(inputs).softmax(1) for member in members]).detach()
    assert torch.equal(samples_of(members, inputs).argmax(2), expected.argmax(2))
    assert_reduces(evaluator(members).predict(inputs), expected)


@pytest.mark.parametrize("flips", [True, "all"])
def test_flips_of_a_pointwise_network_give_no_variance(flips):
    assert evaluator(conv(3, 4, 1), flips=flips, size_multiple=32).predict(images()).variance.max() < 1e-12


def test_flips_are_mirrored_back():
    model, inputs = fixed(), images()
    expected = torch.stack([model(inputs), model(inputs.flip(-1)).flip(-1)]).softmax(2).detach()
    assert_reduces(evaluator(model, flips=True).predict(inputs), expected)


class Sides(nn.Module):
    """Bright pixels are class 1 in the first half of `axis`, and class 2 in the second."""

    def __init__(self, axis):
        super().__init__()
        self.axis = axis

    def forward(self, x):
        bright = x[:, 0] > 0
        first = (torch.ones_like(x[:, 0]).cumsum(self.axis) <= x.shape[self.axis] / 2) & bright
        return 5.0 * torch.stack([~bright, first, bright & ~first], dim=1)


@pytest.mark.parametrize(("axis", "flips"), [(-1, True), (-2, "all")])
def test_flips_are_refused_where_they_swap_two_classes(axis, flips):
    image = torch.zeros(1, 3, 32, 32)
    image[..., 4:28, 4:28] = 1
    with pytest.raises(su.SegUncertaintyError, match=r"outputs 1 and 2 change places.*--flips"):
        evaluator(Sides(axis), flips=flips).predict(image)


def test_flips_along_another_axis_keep_classes_of_a_side():
    image = torch.zeros(1, 3, 32, 32)
    image[..., 4:28, 4:28] = 1
    assert torch.equal(evaluator(Sides(-2), flips=True).predict(image).labels, Sides(-2)(image).argmax(1))


def test_dropout_members_and_flips_multiply_and_each_member_has_its_own_masks():
    members = [small_net(), small_net()]
    samples = samples_of(members, images(), samples=3, flips=True)
    assert len(samples.unique(dim=0)) == 12
    assert_reduces(evaluator(members, samples=3, flips=True).predict(images()), samples)


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([fixed(), small_net()], "mixes random members"),
        ([fixed(), fixed(classes=4)], "numbers of classes"),
        ([], "nn.Module"),
    ],
)
def test_members_that_do_not_fit_together_are_refused(members, message):
    with pytest.raises(su.SegUncertaintyError, match=message):
        evaluator(members).predict(images())
