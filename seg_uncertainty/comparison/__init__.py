"""Saying which of two result folders is better."""
