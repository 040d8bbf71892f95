"""The command `adapt`."""

from typing import TYPE_CHECKING

from seg_uncertainty.commands.command import command, loading_libraries
from seg_uncertainty.core.options.adaptation import AdaptOptions

if TYPE_CHECKING:
    from seg_uncertainty.checkpoints.checkpoint import Checkpoint


@command(
    AdaptOptions,
    "Fine-tune a network on the suggestions for your images.",
    one_of=("checkpoint",),
    first_only=True,
)
def adapt(options: AdaptOptions) -> "Checkpoint":
    """Fine-tune a network on the second opinion's suggestions, or resume that, and return its checkpoint.

    `adapt.json` in `out` says whether it worked. If the new network is clearly worse, all is written before
    the error is raised. A network given as `model=` is left as it is: a copy is trained.

    >>> data = {"images": "images", "opinion_model": "encoder"}
    >>> su.adapt(checkpoint="run", **data, steps=2, out="adapted").classes.names
    ('sky', 'road')
    """
    with loading_libraries():
        from seg_uncertainty.adaptation.adapt import adapt_network
        from seg_uncertainty.checkpoints.networks import load_trained

    adapt_network(options)
    return load_trained(options.out, options)
