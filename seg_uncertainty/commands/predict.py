"""The command `predict`."""

from typing import TYPE_CHECKING

from seg_uncertainty.commands.command import SOURCES, command, loading_libraries
from seg_uncertainty.core.options.run import PredictOptions

if TYPE_CHECKING:
    from seg_uncertainty.results.reader import Results


@command(PredictOptions, "Write labels, uncertainty maps and a review page for images.", one_of=SOURCES)
def predict(options: PredictOptions) -> "Results":
    """Write labels, uncertainty maps and a review page for images, or resume that, and open the folder.

    Give a `checkpoint`, or a network as `model=`, or both, to load the one into a copy of the other.
    In their place, `probabilities` or `labels` name a folder of saved outputs.
    If some files fail, or a figure falls short of `require`, all else is done before the error is raised.

    >>> results = su.predict(model=network, normalization="unit", images="images", out="mapped")
    >>> results.images[0]["rank"]
    1
    """
    with loading_libraries():
        from seg_uncertainty.pipeline.predict import predict_folder

    return predict_folder(options)
