"""Overlays, plots and the review page. Reads results, never a model."""
