"""Small networks, and the float64 answers that sampling is held to."""

import warnings

import torch
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.inference.sampled import SampledPredictor


class Net(nn.Module):
    """A network made of a function `forward(net, images)` and the layers that it uses."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, images):
        return self.function(self, images)


def conv(inputs, outputs, size=3, **options):
    return nn.Conv2d(inputs, outputs, size, **{"padding": size // 2, **options})


def batch_norm(channels, kind=nn.BatchNorm2d, **options):
    """With statistics far enough from the identity that a wrong fold shows."""
    layer = kind(channels, **options)
    for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
        if tensor is not None:
            nn.init.uniform_(tensor, 0.5, 1.5)
    return layer


def small_net(random_layer=None, classes=3, seed=0):
    torch.manual_seed(seed)
    middle = nn.Dropout(0.5) if random_layer is None else random_layer
    return nn.Sequential(conv(3, 8), batch_norm(8), nn.ReLU(), middle, conv(8, classes)).eval()


def images(batch=1, size=(8, 12), channels=3, seed=1):
    return torch.randn(batch, channels, *size, generator=torch.Generator().manual_seed(seed))


def evaluator(model, **options):
    return su.EpistemicEvaluator(model, **{"samples": 4, "size_multiple": 1, **options})


def sampled(model, **options):
    """The predictor inside an evaluator."""
    return SampledPredictor(model, SamplingOptions(**{"samples": 4, "size_multiple": 1, **options}))


def samples_of(model, inputs, **options):
    return torch.cat(list(evaluator(model, **options).sample(inputs)))


def float64_maps(samples):
    """The design's definitions, from `(T, B, K, *spatial)` probabilities."""
    samples = samples.double()
    probs, class_variance = samples.mean(0), samples.var(0, correction=0)
    entropy = torch.special.entr(probs).sum(1)
    expected_entropy = torch.special.entr(samples).sum(2).mean(0)
    return {
        "probs": probs,
        "class_variance": class_variance,
        "variance": class_variance.sum(1),
        "confidence": probs.amax(1),
        "entropy": entropy,
        "expected_entropy": expected_entropy,
        "mutual_information": entropy - expected_entropy,
    }


def assert_reduces(prediction, samples, atol=3e-6):
    for name, expected in float64_maps(samples).items():
        found = getattr(prediction, name)
        assert found.dtype == torch.float32
        torch.testing.assert_close(found.double(), expected, atol=atol, rtol=0, msg=name)
    assert prediction.variance.min() >= 0


def checked_plan(model, *inputs, **options):
    """Require that `model` is captured, and that its plan equals the plain loop. Gives the repeated calls."""
    options = {"samples": 3, "size_multiple": 1, **options}
    planned, plain = (
        SampledPredictor(model, SamplingOptions(**options)),
        SampledPredictor(model, SamplingOptions(plan=False, **options)),
    )
    for batch in inputs or [images()]:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "the network cannot be captured")
            found = torch.cat(list(planned.sample(batch)))
        torch.testing.assert_close(found, torch.cat(list(plain.sample(batch))), atol=1e-4, rtol=0)
    nodes = planned.networks[0].planner.plan.graph.nodes
    return [getattr(node.target, "__name__", node.target) for node in nodes if node.meta["facts"].random]
