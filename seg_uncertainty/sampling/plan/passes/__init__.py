"""Exact rewrites of the repeated part of a graph. Each does nothing where its conditions fail."""
