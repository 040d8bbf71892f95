"""Fitting a calibration on predictions that are already there."""

from seg_uncertainty.calibration.fitting import CalibrationFitter
from seg_uncertainty.core.binding import Binding

BINDING = Binding(
    weights="0" * 64, dropout="head: Dropout(0.5)", samples=10, draws="independent", flips="none"
)


def fit(prediction, target, **options):
    fitter = CalibrationFitter(**options)
    fitter.add(prediction, target)
    return fitter.finish(BINDING)
