"""Bayesian weights and the noise head as a user meets them: through the evaluator and checkpoints."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import seg_uncertainty as su


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class EncoderDecoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(
            nn.Conv2d(2, 64, 3, 2, 1),
            nn.BatchNorm2d(64),
            nn.ReLU(),
            nn.Conv2d(64, 8, 3, padding=1),
            nn.ReLU(),
        )
        self.decoder = nn.Sequential(nn.ConvTranspose2d(8, 4, 2, 2), nn.ReLU(), nn.Conv2d(4, 2, 1))

    def forward(self, images):
        return self.decoder(self.encoder(images))


def pointwise(dropout=0.0):
    return nn.Sequential(nn.Conv2d(2, 32, 1), nn.ReLU(), nn.Dropout(dropout), nn.Conv2d(32, 2, 1))


def scenes(count, side=8):
    """The class is the sign of channel 0, but 30% of the labels are flipped where channel 1 is positive."""
    images = torch.randn(count, 2, side, side)
    images[:, 1].sign_()
    flipped = (torch.rand(count, side, side) < 0.3) & (images[:, 1] > 0)
    return images, ((images[:, 0] > 0) ^ flipped).long()


def fit(model, loss, steps):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(steps):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    return model


def predict(model, images, **options):
    return su.EpistemicEvaluator(model, size_multiple=2, **options).predict(images)


def test_conversion_hardly_moves_the_mean_probabilities_of_a_trained_network():
    model, (images, labels) = EncoderDecoder(), scenes(32)
    fit(model, lambda: F.cross_entropy(model(images), labels), 60)
    expected = model.eval()(images[:4]).softmax(dim=1)
    assert expected.max() > 0.95
    prediction = predict(su.make_bayesian(model), images[:4])
    assert (prediction.probs - expected).abs().max() < 0.02
    assert prediction.variance.max() > 0


def test_every_sample_has_its_own_weights_and_uses_them_for_every_image():
    model, image = su.make_bayesian(EncoderDecoder(), sigma_share=0.3), scenes(1)[0]
    samples = torch.cat(list(su.EpistemicEvaluator(model, samples=6).sample(torch.cat([image, image]))))
    assert torch.equal(samples[:, 0], samples[:, 1])
    assert torch.pdist(samples.flatten(1)).min() > 1e-3


@pytest.mark.filterwarnings("error::seg_uncertainty.SegUncertaintyWarning")
def test_with_a_bayesian_decoder_the_encoder_runs_once():
    model, image = su.make_bayesian(EncoderDecoder(), "decoder", sigma_share=0.3).eval(), scenes(1, 32)[0]

    def operations(function, *arguments):
        with FlopCounterMode(display=False) as counter:
            function(*arguments)
        return counter.get_total_flops()

    encoder, whole = operations(model.encoder, image), operations(model, image)
    evaluator = su.EpistemicEvaluator(model, samples=10, backend="einsum")
    found = evaluator.predict(image)
    assert operations(evaluator.predict, image) == pytest.approx(encoder + 10 * (whole - encoder), rel=0.2)
    torch.testing.assert_close(found.variance, predict(model, image, samples=10, plan=False).variance)


def test_a_deep_copy_gives_the_same_maps_and_the_original_is_unchanged():
    model, images = su.make_bayesian(EncoderDecoder(), sigma_share=0.3), scenes(2)[0]
    twin = copy.deepcopy(model)
    assert torch.equal(predict(model, images).variance, predict(twin.eval(), images).variance)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    assert all(module.training for module in model.modules())


@pytest.mark.slow
def test_a_new_process_gives_the_same_maps_from_the_checkpoint(tmp_path):
    model = su.add_noise_head(su.create_model("segnet-basic", num_classes=3, dropout=0))
    su.make_bayesian(model, ["decoder", "classifier"], sigma_share=0.3, prior="mixture")
    su.save_checkpoint(model, tmp_path / "model.safetensors", classes=3, normalization="unit")
    images = torch.rand(1, 3, 32, 32)
    expected = su.EpistemicEvaluator(model, samples=3, seed=5).predict(images)
    torch.save((images, expected.variance, expected.aleatoric), tmp_path / "maps.pt")
    script = """
import torch, seg_uncertainty as su
images, variance, aleatoric = torch.load("maps.pt")
model = su.load_checkpoint("model.safetensors").model
found = su.EpistemicEvaluator(model, samples=3, seed=5).predict(images)
assert variance.min() > 0
torch.testing.assert_close((found.variance, found.aleatoric), (variance, aleatoric), rtol=1e-3, atol=0)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_aleatoric_is_higher_where_the_labels_were_made_noisy():
    model = su.add_noise_head(pointwise(dropout=0.1))

    def loss():
        images, labels = scenes(8)
        return su.noise_loss(model(images), labels)

    images = scenes(8)[0]
    prediction, noisy = predict(fit(model, loss, 200), images), images[:, 1] > 0
    assert prediction.aleatoric[noisy].median() > 5 * prediction.aleatoric[~noisy].median()
    # The mean over the predicted noise must give back the share of labels that were left as they were.
    assert prediction.confidence[noisy].median().item() == pytest.approx(0.7, abs=0.06)


def test_mutual_information_falls_as_the_training_set_grows():
    def trained_on(count):
        model, (images, labels) = su.make_bayesian(pointwise(), sigma_share=0.1), scenes(count, 4)

        def loss():
            return F.cross_entropy(model(images), labels) + su.kl_divergence(model) / labels.numel()

        return fit(model, loss, 400)

    images = scenes(4)[0]
    few, some, many = (predict(trained_on(count), images).mutual_information.mean() for count in (1, 12, 144))
    assert few > 1.5 * some > 1.5**2 * many > 0


@pytest.mark.cuda
def test_bayesian_weights_and_the_noise_head_train_and_sample_on_cuda():
    model = su.make_bayesian(su.add_noise_head(pointwise().cuda()), sigma_share=0.1, prior="mixture")
    images, labels = (tensor.cuda() for tensor in scenes(32))
    fit(model, lambda: su.noise_loss(model(images), labels) + su.kl_divergence(model) / labels.numel(), 200)
    first, second = predict(model, images[:2]), predict(model, images[:2])
    assert (first.labels == (images[:2, 0] > 0)).float().mean() > 0.85
    assert first.aleatoric.is_cuda
    torch.testing.assert_close(first.variance, second.variance)
