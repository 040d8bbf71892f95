"""The command `place-dropout`."""

from typing import TYPE_CHECKING

from pydantic import field_validator

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.options.base import option, same_as
from seg_uncertainty.core.options.data import MaskOptions
from seg_uncertainty.core.options.sampling import DeviceOptions, OutputOptions, SamplingOptions, checked_sides
from seg_uncertainty.core.options.sources import ONE_CHECKPOINT_HELP, Checkpoints, Network, NetworkOptions
from seg_uncertainty.core.options.values import File, Integers

if TYPE_CHECKING:
    from seg_uncertainty.checkpoints.checkpoint import Checkpoint


class PlacementOptions(OutputOptions, DeviceOptions, NetworkOptions, MaskOptions):
    checkpoint: Checkpoints = option(ONE_CHECKPOINT_HELP, default=(), max_length=1, identity=False)
    out: File = option("The checkpoint to write, such as placed.safetensors. It must not exist.")
    tile: Integers = option(
        "The side of the crops that are tried, or one for each axis. Default: 224, or 64 for a 3D network; "
        "with --resize, the whole image.",
        default=(),
    )
    plan: bool = same_as(SamplingOptions, "plan")

    _check_tile = field_validator("tile")(checked_sides)


@command(
    PlacementOptions,
    "Try sites and rates of dropout on held-out masks, and save the best.",
    one_of=("checkpoint",),
    first_only=True,
)
def place_dropout(options: PlacementOptions) -> "Checkpoint":
    """Try sites and rates of dropout on held-out masks, save a checkpoint with the best, and return it.

    A network given as `model=` is left as it is: the checkpoint holds a copy, on the CPU.

    >>> data = {"images": "images", "masks": "masks", "classes": ["sky", "road"]}
    >>> su.place_dropout(model=network, normalization="unit", **data, out="placed.safetensors").classes.names
    ('sky', 'road')
    """
    with loading_libraries():
        from seg_uncertainty.training.placement.place_dropout import place_by_trial

    return place_by_trial(options.group(Network), options.group(MaskOptions), options.out)
