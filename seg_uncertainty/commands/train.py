"""The command `train`."""

from typing import TYPE_CHECKING

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.options.training import TrainOptions

if TYPE_CHECKING:
    from seg_uncertainty.checkpoints.checkpoint import Checkpoint


@command(TrainOptions, "Train or fine-tune a network that can be sampled.")
def train(options: TrainOptions) -> "Checkpoint":
    """Train or fine-tune a network that can be sampled, or resume that, and return its checkpoint.

    A network given as `model=` is left as it is: a copy is trained.

    >>> data = {"images": "images", "masks": "masks", "classes": ["sky", "road"]}
    >>> su.train(model=network, **data, steps=2, out="trained").classes.names
    ('sky', 'road')
    """
    with loading_libraries():
        from seg_uncertainty.checkpoints.networks import load_trained
        from seg_uncertainty.training.train import train_network

    train_network(options)
    return load_trained(options.out, options)
