"""Find where a segmentation model should not be trusted.

The names in `__all__` are the public interface; every other module is private. They load on first use,
so that importing the package does not import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from seg_uncertainty.core.version import __version__

if TYPE_CHECKING:
    from seg_uncertainty import regression
    from seg_uncertainty.calibration.calibration import Calibration, load_calibration
    from seg_uncertainty.checkpoints.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
    from seg_uncertainty.commands.adapt import adapt
    from seg_uncertainty.commands.ask import ask
    from seg_uncertainty.commands.assess import assess
    from seg_uncertainty.commands.audit import audit
    from seg_uncertainty.commands.calibrate import calibrate
    from seg_uncertainty.commands.compare import compare
    from seg_uncertainty.commands.distill import distill
    from seg_uncertainty.commands.evaluate import evaluate
    from seg_uncertainty.commands.export import export
    from seg_uncertainty.commands.heatmaps import heatmaps
    from seg_uncertainty.commands.place_dropout import place_dropout
    from seg_uncertainty.commands.predict import predict
    from seg_uncertainty.commands.segmenter import Segmenter
    from seg_uncertainty.commands.select import select
    from seg_uncertainty.commands.train import train
    from seg_uncertainty.core.errors import SegUncertaintyError, SegUncertaintyWarning
    from seg_uncertainty.core.prediction import Prediction
    from seg_uncertainty.drawing.overlay import overlay
    from seg_uncertainty.inference.evaluator import EpistemicEvaluator
    from seg_uncertainty.metrics.validation import UncertaintyMetrics
    from seg_uncertainty.models.architectures import create_model
    from seg_uncertainty.models.bayesian import kl_divergence, make_bayesian
    from seg_uncertainty.models.dropout import add_dropout, dropout_sites, remove_dropout
    from seg_uncertainty.models.noise import add_noise_head, noise_loss
    from seg_uncertainty.moments.variance import predictive_variance
    from seg_uncertainty.results.reader import Results, open_results

_HOMES = {
    "commands.adapt": ("adapt",),
    "commands.ask": ("ask",),
    "commands.assess": ("assess",),
    "commands.audit": ("audit",),
    "commands.calibrate": ("calibrate",),
    "commands.compare": ("compare",),
    "commands.distill": ("distill",),
    "commands.evaluate": ("evaluate",),
    "commands.export": ("export",),
    "commands.heatmaps": ("heatmaps",),
    "commands.place_dropout": ("place_dropout",),
    "commands.predict": ("predict",),
    "commands.segmenter": ("Segmenter",),
    "commands.select": ("select",),
    "commands.train": ("train",),
    "calibration.calibration": ("Calibration", "load_calibration"),
    "checkpoints.checkpoint": ("Checkpoint", "load_checkpoint", "save_checkpoint"),
    "core.errors": ("SegUncertaintyError", "SegUncertaintyWarning"),
    "core.prediction": ("Prediction",),
    "drawing.overlay": ("overlay",),
    "inference.evaluator": ("EpistemicEvaluator",),
    "metrics.validation": ("UncertaintyMetrics",),
    "models.bayesian": ("kl_divergence", "make_bayesian"),
    "models.dropout": ("add_dropout", "dropout_sites", "remove_dropout"),
    "models.architectures": ("create_model",),
    "models.noise": ("add_noise_head", "noise_loss"),
    "moments.variance": ("predictive_variance",),
    "results.reader": ("Results", "open_results"),
}

__all__ = [
    "Calibration",
    "Checkpoint",
    "EpistemicEvaluator",
    "Prediction",
    "Results",
    "SegUncertaintyError",
    "SegUncertaintyWarning",
    "Segmenter",
    "UncertaintyMetrics",
    "__version__",
    "adapt",
    "add_dropout",
    "add_noise_head",
    "ask",
    "assess",
    "audit",
    "calibrate",
    "compare",
    "create_model",
    "distill",
    "dropout_sites",
    "evaluate",
    "export",
    "heatmaps",
    "kl_divergence",
    "load_calibration",
    "load_checkpoint",
    "make_bayesian",
    "noise_loss",
    "open_results",
    "overlay",
    "place_dropout",
    "predict",
    "predictive_variance",
    "regression",
    "remove_dropout",
    "save_checkpoint",
    "select",
    "train",
]


def __getattr__(name: str) -> Any:
    if name == "regression":
        return importlib.import_module(f"{__name__}.regression")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
