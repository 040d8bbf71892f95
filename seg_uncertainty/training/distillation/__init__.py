"""Fitting a distilled head to a sampled teacher, on images without labels."""
