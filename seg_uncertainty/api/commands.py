"""A function for each command. Its flags are keywords, and where it would exit with an error, this raises.

A call runs in the caller's process alone, also under torchrun.
"""

from pathlib import Path
from typing import Any, Unpack

from seg_uncertainty.api import keywords
from seg_uncertainty.api.arguments import documented, settings_from
from seg_uncertainty.auditing import audit as auditing
from seg_uncertainty.calibration.calibration import Calibration, load_calibration
from seg_uncertainty.checkpoints.checkpoint import Checkpoint
from seg_uncertainty.checkpoints.networks import load_trained
from seg_uncertainty.comparison import compare as comparing
from seg_uncertainty.core.errors import InputError
from seg_uncertainty.core.options.audit import AuditOptions
from seg_uncertainty.core.options.compare import CompareOptions
from seg_uncertainty.core.options.distill import DistillOptions
from seg_uncertainty.core.options.export import ExportOptions
from seg_uncertainty.core.options.heatmaps import HeatmapOptions
from seg_uncertainty.core.options.placement import PlacementOptions
from seg_uncertainty.core.options.run import CalibrateOptions, EvaluateOptions, PredictOptions
from seg_uncertainty.core.options.select import SelectOptions
from seg_uncertainty.core.options.train import TrainOptions
from seg_uncertainty.exporting import export as exporting
from seg_uncertainty.handoff import select as selecting
from seg_uncertainty.inference.predictor import Predictor
from seg_uncertainty.pipeline import calibrate as calibrating
from seg_uncertainty.pipeline import heatmaps as redrawing
from seg_uncertainty.pipeline import predict as predicting
from seg_uncertainty.results.reader import Results, open_results
from seg_uncertainty.training.distillation import distill as distilling
from seg_uncertainty.training.placement import place_dropout as placing


@documented(TrainOptions)
def train(**options: Unpack[keywords.Train]) -> Checkpoint:
    """Train or fine-tune a network that can be sampled, or resume that, and return its checkpoint.

    A network given as `model=` is left as it is: a copy is trained.

    >>> data = {"images": "images", "masks": "masks", "classes": ["sky", "road"]}
    >>> su.train(model=network, **data, steps=2, out="trained").classes.names
    ('sky', 'road')
    """
    from seg_uncertainty.training import train as training  # albumentations takes seconds to load

    settings = settings_from(TrainOptions, options)
    training.train(settings)
    return load_trained(settings.out, settings)


@documented(PredictOptions)
def predict(**options: Unpack[keywords.Predict]) -> Results:
    """Write labels, uncertainty maps and a review page for images, or resume that, and open the folder.

    Give a `checkpoint`, or a network as `model=`, or both, to load the one into a copy of the other.
    In their place, `probabilities` or `labels` name what a model has saved.
    If some files fail, or a figure falls short of `require`, all else is done before the error is raised.

    >>> results = su.predict(model=network, normalization="unit", images="images", out="mapped")
    >>> results.images[0]["rank"]
    1
    """
    return _results(PredictOptions, dict(options))


@documented(EvaluateOptions)
def evaluate(**options: Unpack[keywords.Evaluate]) -> Results:
    """As `predict`, and score the labels and the maps against masks.

    >>> results = su.evaluate(checkpoint="run", images="images", masks="masks", out="scored")
    >>> sorted(results.metrics["error_detection"])
    ['confidence', 'entropy', 'mutual_information', 'single_pass', 'variance']
    """
    if options.get("masks") is None:
        raise TypeError("missing the keyword 'masks'")
    return _results(EvaluateOptions, dict(options))


@documented(CalibrateOptions)
def calibrate(**options: Unpack[keywords.Calibrate]) -> Calibration:
    """Fit a temperature, an error map and label sets on held-out masks, save them, and return them.

    >>> data = {"checkpoint": "run", "images": "images"}
    >>> calibration = su.calibrate(**data, masks="masks", out="calibration.safetensors")
    >>> su.predict(**data, calibration="calibration.safetensors", out="calibrated").run["ranked_by"]
    'error_probability'
    """
    settings, predictor = _with_predictor(CalibrateOptions, dict(options))
    calibrating.calibrate(settings, predictor)
    return load_calibration(settings.out)


@documented(PlacementOptions)
def place_dropout(**options: Unpack[keywords.Placement]) -> Checkpoint:
    """Try sites and rates of dropout on held-out masks, save a checkpoint with the best, and return it.

    A network given as `model=` is left as it is: the checkpoint holds a copy, on the CPU.

    >>> data = {"images": "images", "masks": "masks", "classes": ["sky", "road"]}
    >>> su.place_dropout(model=network, normalization="unit", **data, out="placed.safetensors").classes.names
    ('sky', 'road')
    """
    return placing.place_dropout(settings_from(PlacementOptions, options))


@documented(DistillOptions)
def distill(**options: Unpack[keywords.Distill]) -> Checkpoint:
    """Fit a head that gives the sampled maps from one pass, save the checkpoint, and return it.

    It needs no masks, and resumes. A network given as `model=` is left as it is.

    >>> student = su.distill(checkpoint="run", images="images", crops=2, steps=2, out="distilled.safetensors")
    >>> su.EpistemicEvaluator(student.model).predict(torch.randn(1, 3, 16, 16)).variance.shape
    torch.Size([1, 16, 16])
    """
    return distilling.distill(settings_from(DistillOptions, options))


@documented(ExportOptions)
def export(**options: Unpack[keywords.Export]) -> Path:
    """Write one ONNX file that gives the labels and the maps from one pass, check it, and return its path.

    >>> path = su.export(model=network, classes=["sky", "road"], normalization="unit", out="model.onnx")
    >>> su.predict(checkpoint=path, images="images", out="from_onnx").map("0", "entropy").shape
    (16, 16)
    """
    exporting.export(settings := settings_from(ExportOptions, options))
    return settings.out


@documented(HeatmapOptions)
def heatmaps(folder: keywords.PathLike | Results, **options: Unpack[keywords.Style]) -> Results:
    """Draw a result folder's overlays and page again from its maps, with no model.

    >>> results = su.predict(checkpoint="run", images="images", out="results")
    >>> su.heatmaps(results, map="entropy").run["style"]["map"]
    'entropy'
    """
    path = folder.path if isinstance(folder, Results) else folder
    redrawing.heatmaps(settings := settings_from(HeatmapOptions, {"folder": path, **options}))
    return open_results(settings.folder)


@documented(CompareOptions)
def compare(
    a: keywords.PathLike | Results, b: keywords.PathLike | Results, **options: Unpack[keywords.Compare]
) -> dict[str, Any]:
    """Say which of two result folders is better, write a page, and return the contents of comparison.json.

    >>> data = {"checkpoint": "run", "images": "images", "masks": "masks", "samples": 2}
    >>> first, second = (su.evaluate(**data, seed=seed, out=f"seed{seed}") for seed in (0, 1))
    >>> su.compare(first, second, out="compared")["basis"]
    'measured'
    """
    first, second = (each.path if isinstance(each, Results) else each for each in (a, b))
    return comparing.compare(settings_from(CompareOptions, {"a": first, "b": second, **options}))


@documented(AuditOptions)
def audit(**options: Unpack[keywords.Audit]) -> Results:
    """Find the wrong masks in a labelled set, or resume that, and open the folder. The likeliest come first.

    It needs no model, or takes the `probabilities` of one that was not trained on these masks.

    >>> _ = su.predict(checkpoint="run", images="images", save_probabilities=True, out="saved")
    >>> results = su.audit(images="images", masks="masks", probabilities="saved/probabilities", out="audited")
    >>> results.images[0]["suspicion"] >= results.images[1]["suspicion"]
    True
    """
    if options.get("masks") is None:
        raise TypeError("missing the keyword 'masks'")
    auditing.audit(settings := settings_from(AuditOptions, options))
    return Results(settings.out)


@documented(SelectOptions)
def select(results: keywords.PathLike | Results, **options: Unpack[keywords.Select]) -> list[dict[str, Any]]:
    """Choose the images or tiles to label next, write them for a tool, and return the rows of selected.csv.

    >>> results = su.predict(checkpoint="run", images="images", out="results")
    >>> [row["rank"] for row in su.select(results, count=2, to="coco", out="next")]
    [1, 2]
    """
    path = results.path if isinstance(results, Results) else results
    return selecting.select(settings_from(SelectOptions, {"results": path, **options}))


def _results(kind: type, options: dict[str, Any]) -> Results:
    settings, predictor = _with_predictor(kind, options)
    predicting.predict(settings, predictor, alone=True)
    return open_results(settings.out)


def _with_predictor(kind: type, options: dict[str, Any]) -> tuple[Any, Predictor | None]:
    predictor = options.pop("model") if isinstance(options.get("model"), Predictor) else None
    if predictor and (options.get("probabilities") or options.get("labels")):
        raise InputError("give one source of predictions, not model= and saved outputs")
    return settings_from(kind, options), predictor
