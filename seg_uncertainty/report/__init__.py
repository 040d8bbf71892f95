"""Plots, the review page and the terminal's summary. It reads `Results`, never a model."""
