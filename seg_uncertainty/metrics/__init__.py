"""Mergeable statistics of fixed size."""
