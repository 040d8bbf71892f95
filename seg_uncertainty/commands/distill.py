"""The command `distill`."""

from typing import TYPE_CHECKING

from pydantic import field_validator

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.limits import MAX_SAMPLES
from seg_uncertainty.core.options.base import option, same_as
from seg_uncertainty.core.options.data import ClassOptions, ImageOptions
from seg_uncertainty.core.options.sampling import (
    ArithmeticOptions,
    DeviceOptions,
    FlipOptions,
    OutputOptions,
    SamplingOptions,
    checked_sides,
)
from seg_uncertainty.core.options.sources import CheckpointOptions, Network, NetworkOptions
from seg_uncertainty.core.options.training import MAX_STEPS
from seg_uncertainty.core.options.values import File, Integers

if TYPE_CHECKING:
    from seg_uncertainty.checkpoints.checkpoint import Checkpoint


MAX_CROPS = 10_000


class DistillOptions(
    ArithmeticOptions,
    FlipOptions,
    OutputOptions,
    DeviceOptions,
    NetworkOptions,
    CheckpointOptions,
    ClassOptions,
    ImageOptions,
):
    out: File = option("The checkpoint to write, such as distilled.safetensors. It must not exist.")
    tile: Integers = option(
        "The side of the crops that are sampled, or one for each axis. Default: 512, or 64 for a 3D "
        "network; with --resize, the whole image.",
        default=(),
    )
    crops: int | None = option(
        "How many crops the head learns from. Default: 32 million pixels, or fewer if the images are few.",
        default=None,
        ge=1,
        le=MAX_CROPS,
    )
    samples: int = option(
        "The passes for each crop, counted for each ensemble member and flip.",
        default=10,
        ge=1,
        le=MAX_SAMPLES,
    )
    steps: int | None = option(
        "The steps of the fit. Default: 300 to 4,000, by the pixels.", default=None, ge=1, le=MAX_STEPS
    )
    one_pass: bool = option(
        "Learn only how an ensemble's members or the flips disagree, with no dropout.", default=False
    )
    plan: bool = same_as(SamplingOptions, "plan")

    _check_tile = field_validator("tile")(checked_sides)


@command(
    DistillOptions,
    "Teach a small head to give the sampled maps from one pass.",
    one_of=("checkpoint",),
    first_only=True,
)
def distill(options: DistillOptions) -> "Checkpoint":
    """Fit a head that gives the sampled maps from one pass, save the checkpoint, and return it.

    It needs no masks, and resumes. A network given as `model=` is left as it is.

    >>> student = su.distill(checkpoint="run", images="images", crops=2, steps=2, out="distilled.safetensors")
    >>> su.EpistemicEvaluator(student.model).predict(torch.randn(1, 3, 16, 16)).variance.shape
    torch.Size([1, 16, 16])
    """
    with loading_libraries():
        from seg_uncertainty.training.distillation.distill import distill_network

    teacher, images = options.group(Network), options.group(ImageOptions)
    return distill_network(teacher, images, options.out, options.crops, options.steps)
