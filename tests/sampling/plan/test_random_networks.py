"""The plan equals the plain loop on networks drawn at random."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from seg_uncertainty.sampling.plan import ordinary
from tests.sampling.support import batch_norm, checked_plan, conv, images, sampled

WIDTH = 4


class RandomNet(nn.Module):
    """A chain of steps. Each may read any earlier value, so that values have several users."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.rng = rng = random.Random(seed)
        self.layers = nn.ModuleList()
        self.stem, self.dropout, self.head = conv(3, WIDTH), nn.Dropout(0.3), conv(2 * WIDTH, 3)
        kinds = (
            self.convolution,
            self.decoder,
            self.transposed,
            self.activation,
            self.drop,
            self.add,
            self.pool,
        )
        self.steps = [rng.choice(kinds)(index) for index in range(rng.randint(3, 9))]
        self.steps.insert(rng.randint(0, 2), lambda values: self.dropout(values[-1]))

    def forward(self, images):
        values = [self.stem(images)]
        for step in self.steps:
            values.append(step(values))
        return self.head(torch.cat([values[-1], resized(values[1], values[-1])], dim=1))

    def own(self, layer):
        self.layers.append(layer)
        return layer

    def block(self, inputs):
        rng = self.rng
        shared = [layer for layer in self.layers if getattr(layer, "inputs", None) == inputs]
        if shared and rng.random() < 0.3:
            return rng.choice(shared)
        size, dilation = rng.choice([1, 3, 3, 3, 5]), rng.choice([1, 1, 1, 2])
        mode = rng.choice(["zeros"] * 5 + ["reflect", "replicate", "circular"])
        layer = nn.Conv2d(
            inputs,
            WIDTH,
            size,
            padding=rng.choice(["same", dilation * (size // 2)]),
            dilation=dilation,
            groups=rng.choice([1, 1, 1, 2, 4]),
            bias=rng.random() < 0.5,
            padding_mode=mode,
        )
        norm = rng.choice([batch_norm(WIDTH), batch_norm(WIDTH, affine=False), nn.GroupNorm(2, WIDTH), None])
        activation = rng.choice([nn.ReLU(), nn.ReLU(inplace=True), nn.LeakyReLU(0.2, inplace=True), None])
        block = nn.Sequential(*(part for part in (layer, norm, activation) if part is not None))
        block.inputs = inputs
        return self.own(block)

    def convolution(self, index):
        block = self.block(WIDTH)
        return lambda values: block(values[-1])

    def decoder(self, index):
        skip, first = self.rng.randint(0, index), self.rng.random() < 0.7
        mode = self.rng.choice(["nearest", "nearest", "nearest-exact", "bilinear", "bicubic"])
        factor, joins = self.rng.choice([2, 2, 2, 1.5]), self.rng.random() < 0.7
        block = self.block(2 * WIDTH if joins else WIDTH)

        def step(values):
            value = F.interpolate(F.max_pool2d(values[-1], 2, ceil_mode=True), scale_factor=factor, mode=mode)
            parts = [value, resized(values[skip], value)]
            return block(torch.cat(parts if first else parts[::-1], 1) if joins else value)

        return step

    def transposed(self, index):
        groups, extra = self.rng.choice([1, 2]), self.rng.choice([0, 1])
        layer = nn.ConvTranspose2d(WIDTH, WIDTH, 3, 2, 1, output_padding=extra, groups=groups)
        block = self.own(nn.Sequential(conv(WIDTH, WIDTH, stride=2), layer, batch_norm(WIDTH), nn.ReLU()))
        return lambda values: block(values[-1])

    def activation(self, index):
        function = self.rng.choice([F.leaky_relu_, torch.relu_, torch.tanh, lambda value: value.mul_(0.9)])
        source = self.rng.randint(0, index)
        return lambda values: resized(function(values[source]), values[-1]) + values[-1]

    def drop(self, index):
        fresh = self.rng.choice([nn.Dropout, nn.Dropout2d])(0.25, inplace=self.rng.random() < 0.5)
        layer = self.dropout if self.rng.random() < 0.3 else self.own(fresh)
        return lambda values: layer(values[-1])

    def add(self, index):
        source, backwards = self.rng.randint(0, index), self.rng.random() < 0.5

        def step(values):
            target, other = (values[source], values[-1]) if backwards else (values[-1], values[source])
            target += resized(other, target)
            return target

        return step

    def pool(self, index):
        return lambda values: values[-1] * torch.sigmoid(values[-1].mean((2, 3), keepdim=True))


def resized(value, like):
    return F.interpolate(value, size=like.shape[2:])


@pytest.mark.parametrize(
    "seed", [*range(30), *(pytest.param(s, marks=pytest.mark.slow) for s in range(30, 400))]
)
@pytest.mark.filterwarnings("ignore:the network returns")
def test_plan_equals_plain_loop(seed, monkeypatch):
    # Some of these networks round their sizes down so often that they lose a border.
    monkeypatch.setattr("seg_uncertainty.sampling.output_reader.refuse_cropping", lambda *_: None)
    calls = checked_plan(RandomNet(seed).eval(), images(size=(36, 40)), images(size=(45, 38), seed=2))
    assert "drop" in calls


@pytest.mark.parametrize("seed", range(30))
@pytest.mark.filterwarnings("ignore:the network returns")
def test_a_planned_single_pass_equals_the_network(seed, monkeypatch):
    monkeypatch.setattr("seg_uncertainty.sampling.output_reader.refuse_cropping", lambda *_: None)
    monkeypatch.setattr(ordinary, "_LEAST_PLANNED_PIXELS", 0)
    network, image = RandomNet(seed).eval(), images(size=(45, 38), seed=2)
    expected = sampled(network, one_pass=True, plan=False).predict(image).probs
    predictor = sampled(network, one_pass=True)
    predictor.predict(images(size=(36, 40)))
    monkeypatch.setattr(predictor.networks[0].loop, "run", None)  # so that only the plan can answer
    torch.testing.assert_close(predictor.predict(image).probs, expected, atol=1e-4, rtol=0)
