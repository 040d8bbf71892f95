"""The command `evaluate`."""

from typing import TYPE_CHECKING

from seg_uncertainty.commands.command import SOURCES, command, loading_libraries
from seg_uncertainty.core.options.run import EvaluateOptions

if TYPE_CHECKING:
    from seg_uncertainty.results.reader import Results


@command(EvaluateOptions, "Predict, and score the labels and the maps against masks.", one_of=SOURCES)
def evaluate(options: EvaluateOptions) -> "Results":
    """As `predict`, and score the labels and the maps against masks.

    >>> results = su.evaluate(checkpoint="run", images="images", masks="masks", out="scored")
    >>> sorted(results.metrics["error_detection"])
    ['confidence', 'entropy', 'mutual_information', 'single_pass', 'variance']
    """
    with loading_libraries():
        from seg_uncertainty.pipeline.predict import predict_folder

    return predict_folder(options)
