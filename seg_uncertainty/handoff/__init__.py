"""Choosing what to label next, and writing it for other programs. It reads `Results`, never a model."""
