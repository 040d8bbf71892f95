"""One ordinary pass of a predictor that does more: beside its prediction, or in its place."""

from dataclasses import replace

from torch import Tensor

from seg_uncertainty.core.prediction import Prediction, derive_prediction
from seg_uncertainty.inference.predictor import Wrapper


class WithSinglePass(Wrapper):
    """Adds the baseline that the metrics hold the maps against."""

    def predict(self, images: Tensor) -> Prediction:
        return replace(self.inner.predict(images), _single_pass=self.inner.single_pass(images))


class OnlySinglePass(Wrapper):
    """The cheapest way to see that a predictor works."""

    def predict(self, images: Tensor) -> Prediction:
        probs = self.inner.single_pass(images)
        return self.inner.predict(images) if probs is None else derive_prediction(probs)
