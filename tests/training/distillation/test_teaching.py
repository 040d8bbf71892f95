"""The layers that the head reads, the teacher's maps, and the loss."""

import math

import pytest
import torch
from torch import nn

import seg_uncertainty as su
from seg_uncertainty.core.options.sampling import SamplingOptions
from seg_uncertainty.models.distilled import DistilledHead
from seg_uncertainty.training.distillation.fit import HeadFit, deviance
from seg_uncertainty.training.distillation.teacher import Teacher


class Permute(nn.Module):
    def __init__(self, *order):
        super().__init__()
        self.order = order

    def forward(self, values):
        return values.permute(self.order)


def channels_last():
    """At 32×32 its permuted features have the shape of ordinary ones."""
    stem, back = nn.Conv2d(3, 8, 4, 4), Permute(0, 3, 1, 2)
    return nn.Sequential(stem, Permute(0, 2, 3, 1), nn.Dropout(), nn.Linear(8, 3), back)


def shared_layer():
    relu = nn.ReLU(inplace=True)
    return nn.Sequential(
        nn.Conv2d(3, 4, 1),
        relu,
        nn.Conv2d(4, 6, 2, (2, 1), (0, 1)),
        relu,
        nn.Dropout(),
        nn.Conv2d(6, 1, (1, 2)),
    )


def unet():
    return su.create_model("unet", num_classes=3, pretrained=False)


def scripted():
    return nn.Sequential(nn.Dropout(), torch.jit.script(nn.Conv2d(3, 4, 1)))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (channels_last, {"0": (4, 4)}),
        (shared_layer, {"0": (1, 1)}),
        (unet, {f"decoder.blocks.{index}": (16 >> index,) * 2 for index in range(4)} | {"decoder": (1, 1)}),
        (scripted, {"0": (1, 1)}),
    ],
)
def test_it_reads_the_last_map_at_each_stride_and_fits_at_any_size(make, expected):
    generator = torch.Generator().manual_seed(0)
    images = [torch.randn(1, 3, *size, generator=generator) for size in [(32, 32), (5, 70), (33, 17)]]
    teacher = Teacher([make().eval()], SamplingOptions(samples=2, plan=False), images[0])
    record = teacher.head_record(images[0])
    assert {tap.layer: tap.stride for tap in record.taps} == expected
    examples = [teacher.example(image, record.taps, 0) for image in images]
    fit = HeadFit(record, examples, 2, 0, torch.device("cpu"))
    fit.step()
    assert all(each.grad.isfinite().all() for each in fit.head.parameters())


def test_two_samples_for_each_crop_have_the_variance_of_endless_ones():
    """The only logit is 0 or 4, so the variance has a closed form."""
    network, image = nn.Sequential(nn.Dropout(0.5)).eval(), torch.full((1, 1, 128, 128), 2.0)
    teacher = Teacher([network], SamplingOptions(samples=2, output="logits"), image)
    first, second = (teacher.example(image, (), seed)["maps"][0, 0] for seed in (1, 2))
    assert first.mean() == pytest.approx(math.tanh(2) ** 2 / 8, rel=0.03)
    assert (first == second).float().mean() == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_the_loss_is_least_at_the_mean_of_skewed_noise(seed):
    noisy = 0.01 * torch.randn(500, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)) ** 4
    guesses = noisy.mean() * torch.logspace(-1, 1, 201, dtype=torch.float64)
    assert deviance(guesses[:, None], noisy).mean(dim=1).argmin() == 100


def test_the_maps_keep_their_bounds_whatever_the_weights():
    image, generator = torch.zeros(1, 3, 8, 8), torch.Generator().manual_seed(0)
    record = Teacher([channels_last()], SamplingOptions(plan=False), image).head_record(image)
    head = DistilledHead(record).requires_grad_(False)
    for each in head.parameters():
        each.normal_(generator=generator)
    logits = torch.randn(4, 3, 9, 7, generator=generator) * torch.tensor([0, 1, 30, 1e30]).view(4, 1, 1, 1)
    maps = head.maps(logits, [head.project(0, torch.randn(4, 8, 3, 2, generator=generator))])
    assert maps["variance"].min() >= 0 and maps["variance"].max() <= 2 / 3 + 1e-6
    assert maps["mutual_information"].min() >= 0 and maps["mutual_information"].max() <= 1.0987
