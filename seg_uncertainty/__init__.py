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
    from seg_uncertainty.core.errors import SegUncertaintyError, SegUncertaintyWarning
    from seg_uncertainty.core.prediction import Prediction
    from seg_uncertainty.drawing.overlay import overlay
    from seg_uncertainty.inference.evaluator import EpistemicEvaluator
    from seg_uncertainty.models.bayesian import kl_divergence, make_bayesian
    from seg_uncertainty.models.dropout import add_dropout, dropout_sites, remove_dropout
    from seg_uncertainty.models.factory import create_model
    from seg_uncertainty.models.noise import add_noise_head, noise_loss
    from seg_uncertainty.moments.variance import predictive_variance

_HOMES = {
    "Calibration": "calibration.calibration",
    "Checkpoint": "checkpoints.checkpoint",
    "EpistemicEvaluator": "inference.evaluator",
    "Prediction": "core.prediction",
    "SegUncertaintyError": "core.errors",
    "SegUncertaintyWarning": "core.errors",
    "add_dropout": "models.dropout",
    "add_noise_head": "models.noise",
    "create_model": "models.factory",
    "dropout_sites": "models.dropout",
    "kl_divergence": "models.bayesian",
    "load_calibration": "calibration.calibration",
    "load_checkpoint": "checkpoints.checkpoint",
    "make_bayesian": "models.bayesian",
    "noise_loss": "models.noise",
    "overlay": "drawing.overlay",
    "predictive_variance": "moments.variance",
    "remove_dropout": "models.dropout",
    "save_checkpoint": "checkpoints.checkpoint",
}

__all__ = [
    "Calibration",
    "Checkpoint",
    "EpistemicEvaluator",
    "Prediction",
    "SegUncertaintyError",
    "SegUncertaintyWarning",
    "__version__",
    "add_dropout",
    "add_noise_head",
    "create_model",
    "dropout_sites",
    "kl_divergence",
    "load_calibration",
    "load_checkpoint",
    "make_bayesian",
    "noise_loss",
    "overlay",
    "predictive_variance",
    "regression",
    "remove_dropout",
    "save_checkpoint",
]


def __getattr__(name: str) -> Any:
    if name == "regression":
        return importlib.import_module(f"{__name__}.regression")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
