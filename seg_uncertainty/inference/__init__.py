"""From a model and tensors to a `Prediction`. Takes objects, never paths."""
