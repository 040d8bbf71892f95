"""The runs of `predict` that `adapt` makes with the networks in its folder."""

import io
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

from seg_uncertainty.core.console import without_setup_notes
from seg_uncertainty.core.errors import FilesFailedError
from seg_uncertainty.core.options.run import PredictOptions
from seg_uncertainty.core.options.sources import DropoutOptions
from seg_uncertainty.pipeline.predict import predict_folder
from seg_uncertainty.results.reader import Results

# The network's file in the folder holds any dropout that the flags added.
NO_ADDED_DROPOUT = dict(DropoutOptions())
ONE_PASS: dict[str, Any] = {"one_pass": True, "flips": "none"}


def labels_only(options: PredictOptions) -> PredictOptions:
    """The network alone, as it would be deployed."""
    return options.replace(**ONE_PASS, calibration=None, answers=None, compact=True)


def with_network(options: PredictOptions, checkpoint: Path) -> PredictOptions:
    return options.replace(checkpoint=(checkpoint,), **NO_ADDED_DROPOUT)


def predict_quietly(options: PredictOptions, checkpoint: Path, out: Path) -> Results:
    """Without its summary. Files that fail are reported at the end."""
    options = with_network(options, checkpoint).replace(out=out, overwrite=False)
    with redirect_stdout(io.StringIO()), without_setup_notes(), suppress(FilesFailedError):
        predict_folder(options)
    return Results(out)
