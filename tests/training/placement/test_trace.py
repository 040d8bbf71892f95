import pytest
import torch
from torch import nn

from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.sampling.network import NetworkSampler
from seg_uncertainty.training.placement.trace import Trace


def traced(model, channels=2):
    image = torch.rand(1, channels, 32, 32)
    return Trace(NetworkSampler(model.eval(), 0, SamplingOptions(plan=False, output="logits"), image), image)


class Branched(nn.Module):
    """Declared out of order, with parallel branches, a shared activation and a head that is not used."""

    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Conv2d(8, 3, 1), nn.Sequential(nn.Conv2d(4, 1, 1), nn.Conv2d(1, 1, 1))
        self.left, self.right, self.act = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1), nn.Tanh()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))

    def forward(self, images):
        features = self.stem(images)
        self.unused(features)
        return self.head(torch.cat([self.act(self.left(features)), self.act(self.right(features))], dim=1))


def test_sites_end_blocks_that_reach_the_output_and_cost_what_follows_them():
    trace = traced(model := Branched())
    assert trace.sites(10) == [("stem",), ("left", "right")]
    stem, unused, left, right, head = 2 * 4, 4 + 1, 4 * 4 * 9, 4 * 4, 8 * 3
    total = stem + unused + left + right + head
    assert trace.cost(["stem"]) == pytest.approx(1 - stem / total)
    assert trace.cost(["left"]) == trace.cost(["left", "right"]) == pytest.approx(head / total)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_deep_network_gets_a_bounded_number_of_sites_from_end_to_end():
    layers = [layer for _ in range(40) for layer in (nn.Conv2d(2, 2, 1), nn.Tanh())]
    trace = traced(nn.Sequential(*layers, nn.Conv2d(2, 2, 1)))
    sites = trace.sites(12)
    assert len(sites) == 12 and all(int(name) % 2 for (name,) in sites)
    assert {int(10 * trace.cost(site)) for site in sites} == set(range(10))


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(2, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, dropout=0, batch_first=True)

    def forward(self, images):
        tokens = self.embed(images[..., ::4, ::4].flatten(2).mT)
        return self.head(self.layer(tokens)).mT.unflatten(2, (images.shape[2] // 4, -1))


def test_a_network_without_convolutions_has_sites_but_no_channels():
    trace = traced(Tokens())
    assert {("embed",), ("layer",)} <= set(trace.sites(10))
    assert trace.cost(["embed"]) > trace.cost(["layer"]) > 0 and not trace.has_channels(["layer"])
